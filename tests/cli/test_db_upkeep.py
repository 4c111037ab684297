"""`metasched db export`, `import` and `prune`, as real commands."""

import json
import os
import subprocess
from contextlib import suppress

import tir_functions
from processes import COMMAND, run, run_json
from stock_tuning import tune_tir
from stored import exported, fill, take

from metasched import Database
from metasched.database import Imported


def test_records_pass_through_pipes_and_faults_are_named(db, tmp_path):
    with Database(db) as database:
        text = exported(fill(database))
    assert run("db", "export", "-", "--db", db).stdout == text
    _, *rows = run("db", "list", "--db", db).stdout.splitlines()
    assert [" unverified " in row for row in rows] == [number == 3 for number in range(7)]
    assert r"\nsecond line \u2028 \x1b[31m" in rows[-1]

    copy = tmp_path / "copy.db"
    done = run("db", "import", "-", "--db", copy, "--json", input=text + "{\n")
    assert (done.returncode, json.loads(done.stdout)[0]["imported"]) == (2, 11)
    assert done.stderr.startswith("line 13: it is not JSON")
    assert run_json("db", "prune", "64x64x64", "--keep", 1, "--db", copy) == [
        {"kept": 2, "trials": 2, "races": 1}
    ]

    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*COMMAND, "db", "export", "-", "--db", db], stdout=full, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr.count(b"\n")) == (1, 1)
    assert b"No space left" in done.stderr
    done = run("db", "import", "missing.jsonl", "--db", tmp_path / "new.db")
    assert (done.returncode, (tmp_path / "new.db").exists()) == (2, False)


def test_pruning_asks_first_on_a_terminal(db):
    with Database(db) as database:
        fill(database)
    for answer, left in ((b"n\n", 7), (b"y\n", 4)):
        keyboard, terminal = os.openpty()
        os.write(keyboard, answer)
        command = [*COMMAND, "db", "prune", "--keep", "1", "--db", db]
        subprocess.run(command, stdin=terminal, stdout=terminal, stderr=terminal, timeout=300)
        os.close(terminal)
        shown = b""
        with suppress(OSError), open(keyboard, "rb", buffering=0) as screen:
            while part := screen.read(4096):
                shown += part
        assert b"Delete 3 trials and 1 race, leaving 4?" in shown
        with Database(db) as database:
            assert len(database.trials()) == left


def test_the_command_takes_a_meta_schedule_folder(tmp_path, db):
    (folder := tmp_path / "work_dir").mkdir()
    tune_tir(tir_functions.embedding, folder, "json", 1)
    (done,) = run_json("db", "import", folder, "--db", db)
    assert (done["imported"], done["unverified"]) == (1, 1)
    with (records := folder / "database_tuning_record.json").open("a") as file:
        file.write("[0,\n")
    again = run("db", "import", records, "--target", "cpu", "--db", db)
    assert again.returncode == 2
    assert "1 already stored" in again.stderr and "line 2: it is cut short" in again.stderr
    with Database(db) as database, Database(":memory:") as scratch:
        assert take(scratch, exported(database)) == Imported(trials=1, unverified=1)
        assert scratch.trials() == database.trials()
