"""The contract of `Database`, on SQLite and on PostgreSQL."""

import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from folders import SUPPORT
from stored import CPU, H100, H200, WORKLOAD, add, race

from metasched import Database, InputError, Matmul, Status
from metasched.database import Pruned
from metasched.database.locations import database_url
from metasched.database.schema import REVISION, VERSION_TABLE, metadata, races
from metasched.records import Baseline, LibrarySearch, Measurement, Role, VendorCall

pytest_plugins = ["postgres"]


@pytest.fixture
def database(any_db):
    with Database(any_db) as database:
        yield database


def test_the_latest_race_decides_the_best(database):
    assert database.best(WORKLOAD, H100) is None
    lucky, steady, _ = add(database, 1, 1.0), add(database, 2, 2.0), add(database, 3, None)
    assert database.best(WORKLOAD, H100) == lucky
    assert lucky.provisional

    race(database, [(lucky, 0.5), (steady, 0.6)], vendor=0.7)
    latest = race(database, [(lucky, 4.0), (steady, 3.0)], vendor=1.5)
    add(database, 4, 0.1)
    best = database.best(WORKLOAD, H100)
    assert (best.id, best.seconds, best.provisional) == (steady.id, 3.0, False)
    assert (best.baseline, best.speedup) == (Baseline("cuBLAS", 1.5), 0.5)
    assert database.latest_race(WORKLOAD, H100) == latest
    assert len(database.trials()) == 4

    database.disqualify(steady.id, Measurement(Status.WRONG_RESULT, error="flaky"))
    assert database.best(WORKLOAD, H100).id == lucky.id


def test_queries_respect_the_target(database):
    ids = {target: add(database, 1, 1.0, target).id for target in (H100, H200, CPU, replace(CPU, cores=8))}

    def found(target):
        return [record.id for record in database.best_records(target=target)]

    for target, trial_id in ids.items():
        assert database.best(WORKLOAD, target).id == trial_id
    assert database.best(WORKLOAD, replace(H100, index=3, cache_bytes=1)).id == ids[H100]
    assert database.best(WORKLOAD, "cpu") is None  # the stored CPUs are not this one
    assert found("cuda") == found("sm_90") == found("cuda:sm_90a") == [ids[H100], ids[H200]]
    assert found("h200") == found(str(H200)) == [ids[H200]]
    assert found("%") == found("A100") == []
    with pytest.raises(InputError, match="several targets"):
        database.best(WORKLOAD, "nvidia")


def test_filters_and_counts(database):
    first, failed = add(database, 1, 1.0), add(database, 2, None)
    other = add(database, 1, 1.0, workload=Matmul(64, 64, 32))
    assert database.trials() == [first, failed, other]
    assert database.trials(status="failed") == database.trials(status=Status.TIMEOUT) == [failed]
    assert database.trials(dtype="f32") == database.trials(k=32, layout="NN") == [other]
    assert database.trials(WORKLOAD, H100, limit=1) == [first]
    assert database.trials(space="other") == []
    assert [dict(summary.by_status) for summary in database.stats()] == [{"ok": 1, "timeout": 1}, {"ok": 1}]
    for bad in ({"status": "fine"}, {"colour": 1}, {"layout": "x"}, {"limit": 0}):
        with pytest.raises(InputError):
            database.trials(**bad)


def test_a_kernel_is_stored_once(database):
    assert add(database, 1, 1.0) == add(database, 1, 2.0)
    assert len(database.kernel_keys(WORKLOAD, H100)) == database.count_trials(WORKLOAD, H100) == 1
    assert database.count_trials(WORKLOAD, H200) == 0


def test_library_searches_are_kept_for_each_version(database):
    found = LibrarySearch(VendorCall("cuBLASLt #3", Role.SEARCHED, {"algorithm": 3}), 8)
    database.add_library_search(WORKLOAD, H100, "13.0", LibrarySearch(None, 0))
    database.add_library_search(WORKLOAD, H100, "13.1", found)
    searches = [database.library_search(WORKLOAD, H100, version) for version in ("13.0", "13.1", "14")]
    assert searches == [LibrarySearch(None, 0), found, None]


def test_migrations_build_the_declared_schema(database, any_db):
    engine = sa.create_engine(database_url(any_db))
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert context.get_current_revision() == REVISION
        assert compare_metadata(context, metadata) == []
    engine.dispose()


def test_paths_urls_and_the_environment_name_one_database(tmp_path, monkeypatch):
    path = tmp_path / "new folder" / "100% mine?.db"
    with Database(path) as database:
        record = add(database, 1, 1.0)
    monkeypatch.setenv("METASCHED_DB", str(path))
    (plain := tmp_path / "plain.db").write_bytes(path.read_bytes())
    for location in (None, str(path), f"sqlite:///{plain}"):
        with Database(location) as database:
            assert database.trials() == [record]


def test_unverified_trials_wait_for_our_check(database):
    claim = partial(add, database, verified=False)
    slow, liar, honest = claim(1, 0.3), claim(2, 0.1), claim(3, 0.2)
    assert (slow.verified, slow.verdict, slow.to_json()["verified"]) == (False, "unverified", False)
    assert database.best(WORKLOAD, H100) is None
    assert database.unverified_trials(WORKLOAD, H100, 2) == [liar, honest]
    assert database.unverified_trials(WORKLOAD, CPU, 2) == []

    assert (
        database.confirm(liar.id, Measurement(Status.WRONG_RESULT, error="zeros")).verdict == "wrong_result"
    )
    assert database.confirm(liar.id, Measurement(Status.OK, 0.1)).verdict == "wrong_result"
    confirmed = database.confirm(honest.id, Measurement(Status.OK, 0.9))
    assert (confirmed.verified, confirmed.seconds) == (True, 0.9)
    assert database.best(WORKLOAD, H100) == claim(3, 0.01) == confirmed
    assert database.trials(status="unverified") == [slow]
    assert [(each.trials, each.unverified) for each in database.stats()] == [(3, 1)]

    assert add(database, 1, 0.5) == replace(slow, seconds=0.5, verified=True)
    with pytest.raises(InputError, match="no trial"):
        database.confirm(2**40, Measurement(Status.OK, 1.0))


@pytest.mark.parametrize("shapes", [2, 20])  # through the indexes, and by one pass
def test_pages_cover_everything_once(database, shapes, monkeypatch):
    monkeypatch.setattr("metasched.database.paging.PAGE", 5)
    monkeypatch.setattr("metasched.database.queries.PAGE", 3)
    stored = [
        add(database, number, None if m == 1 else 2.0 - number, target, Matmul(m, 8, 8))
        for number in range(2)
        for target in (H200, H100)
        for m in range(1, shapes + 1)
    ]

    def paged(query, limit, **filters):
        found = []
        while page := query(after=found[-1].id if found else None, limit=limit, **filters):
            assert len(page) <= limit
            found += page
        return found

    assert database.trials() == paged(database.trials, 7) == paged(database.trials, 5) == stored
    working = [record for record in stored if record.seconds and record.target == H100]
    assert paged(database.trials, 2, status="ok", target="h100") == working
    best = sorted(
        (record for record in stored if record.seconds == 1.0), key=lambda record: record.workload.m
    )
    assert database.best_records() == paged(database.best_records, 3) == best
    assert [summary.trials for summary in database.stats()] == [2] * 2 * shapes
    assert database.workloads("h100") == [Matmul(m, 8, 8) for m in range(1, shapes + 1)]

    add(database, 9, 0.1, best[0].target, best[0].workload)
    assert database.best_records(after=best[0].id) == best[1:]
    assert database.trials(after=2**40) == []
    with pytest.raises(InputError, match="first page"):
        database.best_records(after=2**40)


def test_any_text_can_be_stored(database):
    failure = Measurement(Status.CRASH, error="nul \0, stray \udcff, é 😀", method="\0")
    database.add_trial(WORKLOAD, H100, "space", {"\0\udcff": 1}, failure, trace="\0", strategy="s" * 99)
    (record,) = database.trials()
    assert (record.error, record.decisions) == (r"nul \x00, stray \udcff, é 😀", {"\0\udcff": 1})
    assert database.trials(target="\0\udcff") == database.trials(space="\0\udcff") == []
    with pytest.raises(InputError, match="at most 64"):
        database.add_trial(WORKLOAD, H100, "s" * 65, {}, failure, trace="", strategy="test")


def test_a_race_is_the_latest_even_if_another_clock_is_ahead(database):
    first, second = add(database, 1, 1.0), add(database, 2, 2.0)
    race(database, [(first, 1.0)], vendor=1.0)
    with database._connections.writing() as connection:
        connection.execute(races.update().values(created_at=datetime.now(UTC) + timedelta(days=1)))
    race(database, [(first, 3.0), (second, 2.0)], vendor=1.0)
    assert database.best(WORKLOAD, H100).id == second.id


def test_pruning_keeps_the_best(database):
    lucky, quick, steady, slow, _ = (
        add(database, n, time) for n, time in enumerate([1.0, 2.0, 3.0, 4.0, None])
    )
    claimed = add(database, 9, 0.1, verified=False)
    elsewhere = [add(database, n, 1.0 + n, H200) for n in range(3)]
    race(database, [(lucky, 1.0), (quick, 2.0)], vendor=1.0)
    race(database, [(lucky, 5.0), (steady, 3.0)], vendor=1.5)
    before, best = database.trials(), database.best_records()

    assert database.prune(1, dry_run=True) == Pruned(kept=2, trials=7, races=1)
    assert database.trials() == before
    assert database.prune(5, target="h100") == Pruned(kept=5, trials=1, races=0)
    assert database.trials() == [lucky, quick, steady, slow, claimed, *elsewhere]
    assert database.prune(3) == Pruned(kept=6, trials=2, races=0)
    assert database.trials() == [lucky, quick, steady, *elsewhere]
    assert database.prune(1, WORKLOAD, H100) == Pruned(kept=1, trials=2, races=1)
    assert database.trials() == [steady, *elsewhere]
    assert database.best_records() == best
    with pytest.raises(InputError, match="keep must be at least 1"):
        database.prune(0)

    race(database, [(lucky, 0.5), (steady, 2.5)], vendor=1.5)  # it began before the pruning
    assert database.best(WORKLOAD, H100).seconds == 2.5


WRITERS = """
import multiprocessing, sys
import alembic.command, psycopg, sqlalchemy.dialects.postgresql  # once, and not in each writer
from stored import CPU, add, race
from metasched import Database, Matmul

def write(number):
    barrier.wait()
    with Database(sys.argv[1]) as database:
        race(database, [(add(database, 0, 1.0), 1.0 + number)], vendor=1.0)  # all store this one kernel
        for n in range(5):
            add(database, 5 * number + n, 1.0, CPU, Matmul(1, 1, 1 + n % 3))

context = multiprocessing.get_context("fork")
barrier = context.Barrier(32)
writers = [context.Process(target=write, args=[number]) for number in range(32)]
for writer in writers:
    writer.start()
for writer in writers:
    writer.join()
sys.exit(any(writer.exitcode for writer in writers))
"""


def test_32_processes_create_and_write_one_database_together(any_db):
    script = f"import sys; sys.path.append({str(SUPPORT)!r})\n{WRITERS}"
    done = subprocess.run([sys.executable, "-c", script, any_db], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    with Database(any_db) as database:
        assert sorted(record.decisions["number"] for record in database.trials(target=CPU)) == list(
            range(160)
        )
        assert [(each.trials, each.races) for each in database.stats(target=H100)] == [(1, 32)]


def test_queries_take_a_prim_func():
    from tir_functions import row_sum

    from metasched.workload import as_workload

    with Database(":memory:") as database:
        record = add(database, 1, 1.0, H100, as_workload(row_sum()))
        assert database.best(row_sum(), H100).id == record.id
        assert [each.id for each in database.trials(row_sum())] == [record.id]
        assert database.trials(row_sum(rows=8)) == []
