"""What `metasched.matmul` asks of its source, and what it does when that fails."""

import sqlite3
import subprocess
import sys

import numpy as np
import pytest
from untimed import tuned_without_a_race, won_by_the_library

import metasched
from metasched import Database, Matmul
from metasched.dispatch import counting, product, selection


def multiply(m, n, k, **options):
    result = metasched.matmul(np.ones((m, k), np.float32), np.ones((k, n), np.float32), **options)
    np.testing.assert_array_equal(result, np.full((m, n), k))


def coverage_of(n):
    return {
        each.workload.m: (each.hits, each.misses, each.kernel)
        for each in metasched.coverage()
        if each.workload.n == n
    }


def test_a_weight_is_asked_for_and_warned_of_once(cpu, db, caplog, monkeypatch):
    tuned_without_a_race(Matmul(4, 101, 3, min_m=2), cpu, db)
    won_by_the_library(Matmul(5, 101, 3), cpu, db)
    opened, original = [], Database.__init__
    monkeypatch.setattr(Database, "__init__", lambda *given: opened.append(given) or original(*given))
    for m in [*range(1, 8), 1, 3, 3]:
        multiply(m, 101, 3, db=db)
    assert len(opened) == 1
    assert caplog.messages == [
        f"1x101x3 f32 nn is not tuned for cpu; "
        f"run: metasched tune 1x101x3 --out-dtype float32 --target cpu --db {db}"
    ]
    name = metasched.load(Matmul(4, 101, 3, min_m=2), cpu, db).name
    hits = {2: (1, 0, name), 3: (3, 0, name), 4: (1, 0, name), 5: (1, 0, None)}
    assert coverage_of(101) == hits | {1: (0, 2, None), 6: (0, 1, None), 7: (0, 1, None)}


def test_tables_stay_bounded(db):
    with metasched.quiet():
        for _ in range(3):
            multiply(1, 102, 1, db=db)
        for m in range(2, selection.MOST_REMEMBERED + 100):
            multiply(m, 2, 1, db=db)
    assert max(len(product._routes), len(counting._tallies)) <= selection.MOST_REMEMBERED
    assert coverage_of(102) == {1: (0, 3, None)}


def test_refresh_sees_what_another_process_stored(cpu, tmp_path, monkeypatch):
    db = tmp_path / "tuning.db"
    monkeypatch.setenv("METASCHED_DB", str(db))
    metasched.refresh()
    multiply(4, 103, 3)
    tuned_without_a_race(Matmul(4, 103, 3), cpu, db)  # it stores no race, so nothing is announced
    multiply(4, 103, 3)
    assert coverage_of(103) == {4: (0, 2, None)}
    metasched.refresh()
    multiply(4, 103, 3)
    assert coverage_of(103) == {4: (1, 2, metasched.load(Matmul(4, 103, 3), cpu).name)}
    monkeypatch.undo()
    metasched.refresh()


@pytest.mark.parametrize("fault", ["down", "not a database", "unbuildable"])
def test_the_library_takes_over_with_one_warning(fault, cpu, db, caplog):
    n = 104 + len(fault)
    tuned_without_a_race(Matmul(8, n, 3, min_m=1), cpu, db)
    if fault == "unbuildable":
        with sqlite3.connect(db) as connection:
            connection.execute("UPDATE trials SET space = 'gone'")
    elif fault == "down":
        db = f"postgresql://user:secret@/none?host={db}.sockets"
    else:
        with open(db, "w") as file:
            file.write("a list of shapes, by mistake\n" * 100)
    with metasched.quiet():
        for m in (1, 2, 2):
            multiply(m, n, 3, db=db)
    (message,) = caplog.messages
    assert ("'gone' is not built in" if fault == "unbuildable" else "no tuned kernels are used") in message
    assert "secret" not in message


def run_program(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120, **environment
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done


def test_no_home_folder_is_needed():
    script = """
import os, pwd
for name in ("HOME", "METASCHED_DB", "METASCHED_CACHE", "XDG_DATA_HOME", "XDG_CACHE_HOME"):
    os.environ.pop(name, None)
pwd.getpwuid = {}.__getitem__  # as in a container that runs under a number with no account
import metasched, numpy as np
for n in (2, 3):
    print(metasched.matmul(np.ones((1, 4)), np.ones((4, n))).sum())
"""
    done = run_program(script)
    assert done.stdout.split() == ["8.0", "12.0"]
    assert done.stderr.count("\n") == 1 and "METASCHED_DB" in done.stderr


def test_a_thread_may_make_the_first_call_after_the_main_one_has_returned(cpu, db):
    tuned_without_a_race(Matmul(4, 105, 3), cpu, db)
    script = f"""
import threading
def late():
    threading.main_thread().join()
    import metasched, numpy as np
    print(metasched.matmul(np.ones((4, 3), "f"), np.ones((3, 105), "f"), db={db!r}).sum())
    print(metasched.coverage()[0].kernel)
threading.Thread(target=late).start()
"""
    done = run_program(script)
    assert (done.stdout.split(), done.stderr) == (
        ["1260.0", metasched.load(Matmul(4, 105, 3), cpu, db).name],
        "",
    )
