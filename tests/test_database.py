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
from metasched.database.schema import REVISION, VERSION_TABLE, metadata
from metasched.records import Baseline, LibrarySearch, Measurement, Race, RaceEntry, Role, VendorCall

WORKLOAD = Matmul(64, 64, 64, dtype="bf16", layout="nt")
H100 = Target("cuda", "NVIDIA H100 80GB HBM3", "sm_90a", 132, cache_bytes=50 << 20)
H200 = replace(H100, model="NVIDIA H200")
CPU = Target("cpu", "Some CPU", "avx2", 4)
CUBLAS = VendorCall("cuBLAS", Role.DEFAULT)


@pytest.fixture
def database(db):
    with Database(db) as database:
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


def test_migrations_build_the_declared_schema(database, db):
    engine = sa.create_engine(f"sqlite:///{db}")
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
