"""A real, throw-away PostgreSQL server on loopback.

A test file gets the fixtures with `pytest_plugins = ["postgres"]`. PYTEST_DONT_REWRITE
"""

import atexit
import itertools
import os
import pwd
import random
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
from processes import children_of, survivors

USER = "tuner"
_PATIENCE = 120
# Below the ports that the kernel gives to clients, one of which could take ours during an outage.
_PORTS = range(15000, 32000)


def find_binaries():
    """The folder of `initdb` and `postgres`, or None. Debian keeps them off the PATH."""
    on_path = [Path(found).resolve().parent for found in [shutil.which("initdb")] if found]
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    return next((folder for folder in on_path + debian if (folder / "postgres").exists()), None)


def unavailable(reason):
    """Skips a test, except where everything is meant to be installed."""
    if os.environ.get("METASCHED_TEST_EVERYTHING") == "1":
        pytest.fail(f"{reason}, and METASCHED_TEST_EVERYTHING is set")
    pytest.skip(reason)


def _free_port():
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := random.SystemRandom().choice(_PORTS)))
            return port


class Postgres:
    """`with Postgres() as server:` starts one, and removes it with its data afterwards.

    It keeps its port and data over `kill`, `stop` and `start`. `settings` go to the server. Without fsync,
    commits survive the death of the server, but not that of the machine.
    """

    def __init__(self, **settings):
        self.binaries = find_binaries()
        if self.binaries is None:
            unavailable("PostgreSQL is not installed (apt-get install postgresql)")
        self.password = f"secret{secrets.token_hex(8)}"
        self.port = _free_port()
        self._settings = {"fsync": "off", "max_connections": 200, "shared_buffers": "32MB"} | settings
        self._process, self._numbers = None, itertools.count()
        # Not under pytest's folder, which no other user may enter.
        self.folder = Path(tempfile.mkdtemp(prefix="metasched-postgres-"))
        self._account = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        atexit.register(self.remove)
        (self.folder / "password").write_text(self.password)
        (self.folder / "password").chmod(0o644)
        options = ["--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8", "--no-locale", "--no-sync"]
        if self._spawn("initdb", "-D", "data", "-U", USER, *options).wait(_PATIENCE):
            raise RuntimeError(f"initdb failed:\n{self.log}")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.remove()

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    @property
    def running(self):
        return self._process is not None and self._process.poll() is None

    def _spawn(self, program, *arguments):
        with (self.folder / "log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            command = [self.binaries / program, *arguments]
            return subprocess.Popen(command, cwd=self.folder, **streams, **self._account)

    def url(self, name="postgres"):
        return f"postgresql+psycopg://{USER}:{self.password}@127.0.0.1:{self.port}/{name}"

    def connect(self, url=None):
        """A psycopg connection that commits each statement."""
        import psycopg

        return psycopg.connect((url or self.url()).replace("+psycopg", ""), autocommit=True)

    def start(self):
        """Returns once the server answers."""
        import psycopg

        if self.running:
            return
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        options = [f"--{name}={value}" for name, value in (settings | self._settings).items()]
        self._process = self._spawn("postgres", "-D", "data", *options)
        end = time.monotonic() + _PATIENCE
        while self.running and time.monotonic() < end:
            with suppress(psycopg.OperationalError), self.connect():
                return
            time.sleep(0.05)
        self.kill()
        raise RuntimeError(f"PostgreSQL did not start:\n{self.log}")

    def kill(self):
        """`kill -9` of the server and all its processes."""
        if not self.running:
            return
        self._process.send_signal(signal.SIGSTOP)  # so that it starts no more of them
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        backends = children_of(self._process.pid)
        for pid in backends:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        survivors(backends)

    def stop(self):
        """An orderly shutdown, which disconnects the clients."""
        if self.running:
            self._process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_PATIENCE)
            self.kill()

    def restart(self):
        self.stop()
        self.start()

    def new_database(self):
        """The URL of an empty database, password included."""
        name = f"test_{next(self._numbers)}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def remove(self):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)
        atexit.unregister(self.remove)


@pytest.fixture(scope="session")
def postgres_session():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres(postgres_session):
    """A running server. A test may kill it: the tests that share it run one at a time."""
    postgres_session.start()
    return postgres_session


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_database()


@pytest.fixture(params=["sqlite", "postgresql"])
def any_db(request, tmp_path):
    """The location of an empty database, once of each kind."""
    return str(tmp_path / "any.db") if request.param == "sqlite" else request.getfixturevalue("postgres_url")
