"""Opens a database, brings its schema up to date, and turns its failures into clear errors."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError
from sqlalchemy.pool import StaticPool

from metasched.database.schema import REVISION, VERSION_TABLE
from metasched.errors import DatabaseError, NotADatabaseError

_LOCK_WAIT_SECONDS = 60
_IN_MEMORY = (None, "", ":memory:")


def database_url(location: str | os.PathLike[str]) -> sa.URL:
    text = os.fspath(location)
    if "://" not in text:
        return sa.URL.create(
            "sqlite", database=text if text == ":memory:" else os.path.abspath(Path(text).expanduser())
        )
    try:
        return sa.make_url(text)
    except (ArgumentError, ValueError):
        # Not quoted, because it may hold a password.
        raise NotADatabaseError("cannot read the database URL; write dialect://user@host/name") from None


def sqlite_file(url: sa.URL) -> Path | None:
    is_file = url.get_backend_name() == "sqlite" and url.database not in _IN_MEMORY and "uri" not in url.query
    return Path(str(url.database)) if is_file else None


def url_name(url: sa.URL) -> str:
    return str(sqlite_file(url) or url.set(query={}).render_as_string(hide_password=True))


class Connections:
    def __init__(self, url: sa.URL) -> None:
        self.name = url_name(url)
        self._engine = self._create_engine(url)
        try:
            with self.reading() as connection:
                current = self._revision(connection) == REVISION
            if not current:
                self._migrate()
        except DatabaseError as error:
            self.close()
            raise NotADatabaseError(str(error)) from error

    def _create_engine(self, url: sa.URL) -> sa.Engine:
        if url.get_backend_name() != "sqlite":
            try:
                return sa.create_engine(url, pool_pre_ping=True)
            except (ArgumentError, ImportError) as error:
                raise NotADatabaseError(f"cannot open {self.name}: its driver is missing ({error})") from None
        if file := sqlite_file(url):
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise NotADatabaseError(f"cannot create the folder of {file}: {error.strerror}") from error
            # SQLite takes a file of one byte for an empty database, and would overwrite it.
            if file.is_dir() or (file.exists() and file.stat().st_size == 1):
                raise NotADatabaseError(f"{file} is not a database; choose another path")
        pool = {"poolclass": StaticPool} if url.database in _IN_MEMORY else {}
        engine = sa.create_engine(
            url, connect_args={"timeout": _LOCK_WAIT_SECONDS, "check_same_thread": False}, **pool
        )

        @sa.event.listens_for(engine, "connect")
        def configure(connection: Any, _: Any) -> None:
            connection.isolation_level = None  # the driver would leave schema changes outside transactions
            connection.execute("PRAGMA foreign_keys = ON")

        @sa.event.listens_for(engine, "begin")
        def begin(connection: sa.Connection) -> None:
            # A writer takes its lock first: SQLite does not wait for one that a reader wants later.
            writes = connection.get_execution_options().get("writes")
            connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

        return engine

    def _revision(self, connection: sa.Connection) -> str | None:
        tables = sa.inspect(connection).get_table_names()
        if VERSION_TABLE in tables:
            return connection.scalar(sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE)))
        if tables and connection.dialect.name == "sqlite":
            raise DatabaseError(f"{self.name} is another program's database; choose another path")
        return None

    def _migrate(self) -> None:
        # Alembic is slow to import, and most commands find the schema current.
        from alembic import command
        from alembic.config import Config
        from alembic.script import ScriptDirectory

        config = Config()
        config.set_main_option(
            "script_location", str(Path(__file__).parent / "migrations").replace("%", "%%")
        )
        known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
        with self.writing() as connection:
            if (found := self._revision(connection)) is not None and found not in known:
                raise DatabaseError(
                    f"{self.name} has schema {found}, from a newer release; upgrade metasched"
                )
            config.attributes["connection"] = connection
            command.upgrade(config, "head")

    @contextmanager
    def _transaction(self, writes: bool) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect().execution_options(writes=writes) as connection, connection.begin():
                yield connection
        except IntegrityError:
            raise
        except DBAPIError as error:
            cause = " ".join(str(error.orig).split())
            raise DatabaseError(f"cannot {'write to' if writes else 'read'} {self.name}: {cause}") from error

    def reading(self) -> AbstractContextManager[sa.Connection]:
        return self._transaction(writes=False)

    def writing(self) -> AbstractContextManager[sa.Connection]:
        return self._transaction(writes=True)

    def close(self) -> None:
        self._engine.dispose()
