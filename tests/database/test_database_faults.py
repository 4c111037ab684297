"""Outages, full disks, damage and wrong locations: a clear message, nothing lost, and no password shown."""

import logging
import os
import pwd
import random
import resource
import select
import socket
import sqlite3
import tempfile
import threading
import traceback
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
import sqlalchemy as sa
from oracle import assert_computes
from processes import run, run_json
from stored import H100, WORKLOAD, add, race

import metasched
from metasched import Database, InputError, Matmul
from metasched.database import DatabaseUnavailableError
from metasched.database.schema import VERSION_TABLE
from metasched.errors import DatabaseError

pytest_plugins = ["postgres"]


def test_a_search_outlasts_a_killed_server_and_its_records_move(postgres, postgres_url, cpu, db, tmp_path):
    workload, reported, revival = Matmul(48, 40, 56), [], threading.Timer(1.0, postgres.start)

    def note(progress):
        if progress.trial:
            reported.append(progress.trial)
            if len(reported) == 2:
                postgres.kill()
                revival.start()
        elif progress.phase == "racing":
            revival.join()
            postgres.restart()

    result = metasched.tune(workload, cpu, trials=4, db=postgres_url, progress=note)
    assert "automatic recovery" in postgres.log
    with Database(postgres_url) as database:
        assert database.trials() == reported
        assert [(each.trials, each.races) for each in database.stats()] == [(4, 1)]

    assert run("db", "export", tmp_path / "all.jsonl", "--db", postgres_url).returncode == 0
    assert run_json("db", "import", tmp_path / "all.jsonl", "--db", db)[0]["imported"] == 5
    (best,) = run_json("db", "best", "--db", db)
    assert best == result.best.to_json() | {"id": best["id"]}
    assert_computes(metasched.load(workload, cpu, db, vendor=False))
    assert metasched.tune(workload, cpu, trials=4, db=db).best.to_json() == best  # nothing is run again


def test_a_long_outage_ends_in_an_error_and_the_database_recovers(postgres, postgres_url):
    with Database(postgres_url, patience=0.3) as database:
        first = add(database, 1, 1.0)
        postgres.kill()
        with pytest.raises(DatabaseUnavailableError, match="check that the server is up"):
            add(database, 2, 1.0)
        with pytest.raises(DatabaseError, match=r"cannot open .*Connection refused"):
            Database(postgres_url, patience=10**6)
        postgres.start()
        assert database.trials() == [first]


def test_a_silent_server_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(DatabaseError, match="timeout"):
        Database(f"postgresql://user@127.0.0.1:{silent.getsockname()[1]}/name?connect_timeout=2")


class Relay:
    """Stands between one client and the server, and can cut the line before or after a COMMIT."""

    def __init__(self, server_port):
        self.cut, self._server_port = None, server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                with client, socket.create_connection(("127.0.0.1", self._server_port)) as server:
                    self._carry(client, server)

    def _carry(self, client, server):
        while data := (sender := select.select([client, server], [], [])[0][0]).recv(1 << 16):
            if self.cut and sender is client and b"COMMIT\0" in data:
                if self.cut == "after":
                    server.sendall(data)
                    server.recv(1 << 16)
                self.cut = None
                return
            (server if sender is client else client).sendall(data)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


@pytest.mark.parametrize("cut", ["before", "after"])
def test_a_commit_without_an_answer_is_stored_once(cut, postgres, postgres_url):
    with closing(Relay(postgres.port)) as relay:
        with Database(postgres_url.replace(f":{postgres.port}/", f":{relay.port}/")) as database:
            relay.cut = cut
            record = add(database, 1, 1.0)
            assert relay.cut is None
            relay.cut = cut
            stored = race(database, [(record, 2.0)], vendor=1.0)
            assert relay.cut is None
            assert [(each.trials, each.races) for each in database.stats()] == [(1, 1)]
            assert database.latest_race(WORKLOAD, H100) == stored


def test_every_spelling_of_a_url_works_and_shows_no_password(postgres, postgres_url, caplog):
    for name in (None, "sqlalchemy", "psycopg"):
        caplog.set_level(logging.DEBUG, name)
    rest = postgres_url.partition("://")[2]
    as_parameter = f"postgresql://{rest.replace(f':{postgres.password}', '')}?password={postgres.password}"
    for number, url in enumerate([postgres_url, f"postgresql://{rest}", f"postgres://{rest}", as_parameter]):
        with Database(url) as database:
            assert add(database, number, 1.0).id == number + 1
            assert postgres.password not in f"{database!r} {vars(database._connections._engine)}"
    assert "INSERT" in caplog.text
    assert postgres.password not in caplog.text


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql://tuner:hunter2@HOST/postgres", "password authentication failed"),
        ("postgresql://tuner@HOST/postgres?password=hunter2", "password authentication failed"),
        ("postgresql://tuner:hunter2@HOST/postgres?colour=red", "invalid connection option"),
        ("postgresql://tuner:hunter2@HOST/postgres?connect_timeout=soon", "connect_timeout"),
        ("postgresql://tuner:x@hunter2@HOST/postgres", "%40"),
        ("postgresql://HOST/postgres?password=x@hunter2", "%40"),
        ("postgresql://tuner:hunter2@127.0.0.1:port/name", "cannot read the database URL"),
        ("postgresql://tuner:hunter2/name", "cannot read the database URL"),
        ("postgresql:/tuner:hunter2@HOST/name", "cannot read the database URL"),
        ("tuner:hunter2@HOST/name", "cannot read the database URL"),
        ("user=tuner password=hunter2", "cannot read the database URL"),
        ("mysql://tuner:hunter2@HOST/name", "use PostgreSQL or a SQLite file"),
        ("sqlite://tuner:hunter2@HOST/name", "has no host"),
    ],
)
def test_errors_hide_passwords(url, message, postgres, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message) as raised:
        Database(url.replace("HOST", f"127.0.0.1:{postgres.port}"))
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + repr(raised.value)
    assert not any(tmp_path.iterdir())


def test_a_server_database_that_is_not_ours_is_refused(postgres, postgres_url):
    with postgres.connect(postgres_url) as connection:
        connection.execute("CREATE TABLE trials (patient TEXT)")
        with pytest.raises(InputError, match="another program"):
            Database(postgres_url)
        connection.execute("ALTER TABLE trials RENAME TO patients")
        Database(postgres_url).close()
        connection.execute(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
        connection.execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    refused = {postgres_url: "newer release", postgres.url("latin"): "UTF8", postgres.url("no"): "not exist"}
    for url, message in refused.items():
        with pytest.raises(InputError, match=message):
            Database(url)


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


def altered(statement):
    def make(path):
        Database(path).close()
        run_sql(path, statement)

    return make


def cut_short(path):
    Database(path).close()
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("my notes, which are no database\n" * 20), "not a database"),
        (lambda path: path.write_text("\n"), "not a database"),
        (lambda path: path.write_text("hi"), "not a database"),
        (lambda path: run_sql(path, "CREATE TABLE trials (patient TEXT)"), "another program"),
        (altered(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"), "newer release"),
        (altered(f"DELETE FROM {VERSION_TABLE}"), "damaged.*restore it"),
        (cut_short, "damaged.*restore it"),
    ],
)
def test_other_files_are_refused_and_left_alone(make, message, tmp_path):
    make(path := tmp_path / "file")
    before = path.read_bytes()
    with pytest.raises(InputError, match=message):
        Database(path)
    assert path.read_bytes() == before


def test_damage_anywhere_in_a_file_gives_results_or_a_clear_error(db):
    with Database(db) as database:
        race(database, [(add(database, number, 1.0 + number), 1.0) for number in range(20)], vendor=1.0)
    intact, chance, refusals = Path(db).read_bytes(), random.Random(0), 0
    in_use = [offset for offset, byte in enumerate(intact) if byte]
    for _ in range(60):
        start = chance.choice(in_use)
        damage = chance.randbytes(chance.choice([1, 4, 64]))
        Path(db).write_bytes(intact[:start] + damage + intact[start + len(damage) :])
        try:
            with Database(db) as database:
                for found in (*database.best_records(), *database.trials(), *database.stats()):
                    found.to_json()
                database.export_records(os.devnull)
        except metasched.MetaschedError:
            refusals += 1
    assert refusals > 5


@contextmanager
def read_only_file():
    """Root may write anything, so it looks through another user's eyes."""
    with tempfile.TemporaryDirectory() as folder:
        with Database(path := Path(folder, "tuning.db")) as database:
            add(database, 1, 1.0)
        path.chmod(0o444)
        path.parent.chmod(0o555)
        user = os.geteuid()
        os.seteuid(user or pwd.getpwnam("nobody").pw_uid)
        try:
            yield path
        finally:
            os.seteuid(user)


def assert_read_only(location):
    with Database(location) as database:
        assert database.best(WORKLOAD, H100).seconds == 1.0
        assert database.export_records(os.devnull).trials == 1
        with pytest.raises(DatabaseError, match="read-only; get write access"):
            add(database, 2, 0.5)
        assert len(database.trials()) == 1


def test_a_read_only_file_can_be_queried():
    with read_only_file() as path:
        assert_read_only(path)
        assert_read_only(f"sqlite:///file:{path}?mode=ro&uri=true")
        with pytest.raises(InputError, match="permissions"):
            Database(path.with_name("new.db"))


def test_a_read_only_server_can_be_queried(postgres_url):
    with Database(postgres_url) as database:
        add(database, 1, 1.0)
    assert_read_only(f"{postgres_url}?options=-c default_transaction_read_only%3Don")


def test_a_full_database_keeps_what_it_has(db):
    with Database(db) as database:
        stored = []

        @sa.event.listens_for(database._connections._engine, "checkout")
        def allow_no_growth(connection, *_):
            connection.execute("PRAGMA max_page_count = 1")  # SQLite then reports what it does on a full disk

        with pytest.raises(DatabaseError, match="disk is full; free some space"):
            for number in range(1000):
                stored.append(add(database, number, 1.0))
    with Database(db) as database:
        assert stored
        assert database.trials() == stored


def test_writes_that_the_system_refuses_change_nothing(db, tmp_path):
    with Database(db) as database:
        for number in range(100):
            add(database, number, 1.0)
        database.export_records(export := tmp_path / "all.jsonl")
    Database(other := tmp_path / "other.db").close()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def run_within(size, *arguments):
        done = run(
            "db", *arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        )
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        return done.stderr

    assert "nothing was changed" in run_within(
        export.stat().st_size // 2, "export", export, "--force", "--db", db
    )
    assert "neither full nor faulty" in run_within(other.stat().st_size, "import", export, "--db", other)
    with Database(other) as database:
        assert database.trials() == []
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
