import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from metasched import Database, InputError, Matmul, Status, Target
from metasched.database.locations import database_url
from metasched.database.schema import REVISION, VERSION_TABLE, metadata
from metasched.records import Baseline, LibrarySearch, Measurement, Race, RaceEntry, Role, VendorCall

pytest_plugins = ["postgres"]

WORKLOAD = Matmul(64, 64, 64, dtype="bf16", layout="nt")
H100 = Target("cuda", "NVIDIA H100 80GB HBM3", "sm_90a", 132, cache_bytes=50 << 20)
H200 = replace(H100, model="NVIDIA H200")
CPU = Target("cpu", "Some CPU", "avx2", 4)
CUBLAS = VendorCall("cuBLAS", Role.DEFAULT)


@pytest.fixture
def database(any_db):
    with Database(any_db) as database:
        yield database


def add(database, number, seconds, target=H100, workload=WORKLOAD):
    outcome = Measurement(Status.OK, seconds) if seconds else Measurement(Status.TIMEOUT, error="too slow")
    return database.add_trial(
        workload, target, "space", {"number": number}, outcome, trace="[]", strategy="test"
    )


def race(database, times, vendor):
    entries = [RaceEntry(seconds, None, 0.0, True, trial_id=record.id) for record, seconds in times]
    stored = Race((*entries, RaceEntry(vendor, 9.0, 0.01, False, vendor=CUBLAS)), "race", 3, {"vendor": "13"})
    database.add_race(WORKLOAD, H100, stored)
    return stored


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
    assert len(database.kernel_keys(WORKLOAD, H100)) == 1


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


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


def from_the_future(path):
    Database(path).close()
    run_sql(path, f"UPDATE {VERSION_TABLE} SET version_num = '9999'")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("my notes, which are no database\n" * 20), "not a database"),
        (lambda path: path.write_text("\n"), "not a database"),
        (lambda path: run_sql(path, "CREATE TABLE trials (patient TEXT)"), "another program"),
        (from_the_future, "newer release"),
    ],
)
def test_other_files_are_refused_and_left_alone(make, message, tmp_path):
    make(path := tmp_path / "file")
    before = path.read_bytes()
    with pytest.raises(InputError, match=message):
        Database(path)
    assert path.read_bytes() == before


def test_errors_hide_passwords():
    for url in ("nonesuch://user:secret@localhost/name", "postgresql://user:secret@localhost:port/name"):
        with pytest.raises(InputError) as raised:
            Database(url)
        assert "secret" not in str(raised.value)


def test_processes_create_and_write_one_file_together(db):
    script = (
        "import sys, metasched as ms\n"
        "from metasched.records import Measurement\n"
        "with ms.Database(sys.argv[1]) as db:\n"
        "    for n in range(20):\n"
        "        db.add_trial(ms.Matmul(1, 1, 1 + n % 3), ms.Target('cpu', 'x', 'y', 1), sys.argv[2],\n"
        "            {'n': n}, Measurement(ms.Status.OK, 1.0), trace='', strategy='test')\n"
    )
    writers = [subprocess.Popen([sys.executable, "-c", script, db, str(number)]) for number in range(6)]
    assert [writer.wait(120) for writer in writers] == [0] * 6
    with Database(db) as database:
        assert len(database.trials()) == 120


def test_unverified_trials_wait_for_our_check(database):
    def claim(number, seconds):
        timed = Measurement(Status.OK, seconds)
        return database.add_trial(
            WORKLOAD, H100, "space", {"number": number}, timed, trace="[]", strategy="test", verified=False
        )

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
