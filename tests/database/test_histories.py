"""Reading many workloads for a report, and what has changed since."""

from dataclasses import replace

from made_up import H100, store

from metasched import Database, Matmul, Status
from metasched.database import queries
from metasched.database.histories import all_results, results_by_key, results_since, revision
from metasched.records import Measurement

pytest_plugins = ["postgres"]


def test_pages_agree_with_the_plain_queries_and_changes_are_found(any_db, monkeypatch):
    monkeypatch.setattr(queries, "PAGE", 2)
    with Database(any_db) as database:
        store(database, Matmul(1, 8, 8), ["crash", "crash"])
        for m in (2, 3, 4):
            (record, _) = store(database, Matmul(m, 8, 8), [m * 1e-6, "timeout"], vendor=m % 2 * 1e-6)
        store(database, Matmul(2, 8, 8), [9e-6], target=replace(H100, cores=114))
        found = list(all_results(database, histories=True))
        assert [each.summary for each in found] == database.stats()
        assert [each.best for each in found] == [None, *database.best_records()]
        for each in found:
            task = each.summary.workload, each.summary.target
            assert each.history.race == database.latest_race(*task)
            times = [time and time[0] for time in each.history.times]
            assert times == [trial.seconds for trial in database.trials(*task)]
            assert results_by_key(database, each.key) == each

        seen = revision(database)
        assert list(results_since(database, seen)) == []
        store(database, Matmul(1, 8, 8), [1e-6], text="later")
        assert [each.best.space for each in results_since(database, seen)] == ["later"]
        database.disqualify(record.id, Measurement(Status.WRONG_RESULT))
        assert results_since(database, seen) is None
