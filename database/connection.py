"""Opens a database, brings its schema up to date, and runs transactions on it."""

import logging
import random
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, IntegrityError

from metasched.database.engines import create_engine, take_turn, transaction_options
from metasched.database.failures import RESTORE, DatabaseUnavailableError, explained
from metasched.database.locations import database_url, split_secrets, sqlite_file, url_name
from metasched.database.schema import OLD_REVISION, REVISION, VERSION_TABLE, VIEW_OF_OLD_REVISION, metadata
from metasched.errors import DatabaseError, MetaschedError, NotADatabaseError, summary

__all__ = ["PATIENCE_SECONDS", "Connections", "database_url", "sqlite_file", "url_name"]

PATIENCE_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 2.0
_NOT_ALLOWED = re.compile("read-?only|permission denied|must be owner")
_MIGRATING = threading.Lock()

T = TypeVar("T")
log = logging.getLogger("metasched")


class Connections:
    """`reading` and `writing` are single transactions. `read` and `write` repeat one through an outage."""

    def __init__(self, url: sa.URL, patience: float = PATIENCE_SECONDS) -> None:
        self.name, self._patience = url_name(url), patience
        self._secrets = [secret for secret in (url.password, *split_secrets(url)[1].values()) if secret]
        self._engine = create_engine(url)
        # A database in memory is one connection, which threads must take in turns.
        self._turn = threading.RLock() if isinstance(self._engine.pool, sa.StaticPool) else nullcontext()
        try:
            with self._transaction(writes=False, verb="open") as connection:
                found = self._revision(connection)
            if found != REVISION:
                self._upgrade(found)
        except DatabaseError as error:
            self.close()
            raise NotADatabaseError(str(error)) from None

    def _revision(self, connection: sa.Connection) -> str | None:
        tables = set(sa.inspect(connection).get_table_names())
        if VERSION_TABLE in tables:
            found = connection.scalar(
                sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE))
            )
            if not isinstance(found, str):
                raise DatabaseError(f"{self.name} is damaged: its schema has no revision; {RESTORE}")
            return found
        # A server's database may be shared with other programs, unless their tables have our names.
        if tables if connection.dialect.name == "sqlite" else tables & metadata.tables.keys():
            raise DatabaseError(f"{self.name} is another program's database; choose another")
        return None

    def _upgrade(self, found: str | None) -> None:
        try:
            if found is not None or not self._create():
                self._migrate(found)
        except DatabaseError as error:
            if found != OLD_REVISION or not _NOT_ALLOWED.search(str(error)):
                raise
            # In PostgreSQL the name is bound before the view exists, and in SQLite when it is used.
            view = VIEW_OF_OLD_REVISION.format(schema="main." * (self._engine.dialect.name == "sqlite"))

            @sa.event.listens_for(self._engine, "connect")
            def create_view(connection: Any, _: Any) -> None:
                connection.execute(view)
                connection.commit()

            self._engine.dispose()

    def _create(self) -> bool:
        """Spares a first run the import of Alembic. False if another release was first."""
        with self._transaction(writes=True, verb="create") as connection:
            take_turn(connection)
            if (found := self._revision(connection)) is not None:
                return found == REVISION
            self._check_encoding(connection)
            metadata.create_all(connection, checkfirst=False)
            version = sa.Table(
                VERSION_TABLE, sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
            )
            version.create(connection)
            connection.execute(version.insert().values(version_num=REVISION))
        return True

    def _migrate(self, found: str | None) -> None:
        # Alembic is slow to import, and most commands find the schema current.
        from alembic import command
        from alembic.config import Config
        from alembic.script import ScriptDirectory

        config = Config()
        config.set_main_option(
            "script_location", str(Path(__file__).parent / "migrations").replace("%", "%%")
        )
        known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}

        def refuse_newer(revision: str | None) -> None:
            if revision is not None and revision not in known:
                raise DatabaseError(
                    f"{self.name} has schema {revision}, from a newer release; upgrade metasched"
                )

        refuse_newer(found)
        # Alembic keeps the migration in progress in a global.
        with _MIGRATING, self._transaction(writes=True, verb="upgrade") as connection:
            take_turn(connection)
            refuse_newer(self._revision(connection))
            config.attributes["connection"] = connection
            command.upgrade(config, "head")

    def _check_encoding(self, connection: sa.Connection) -> None:
        if connection.dialect.name == "postgresql":
            encoding = connection.scalar(sa.text("SHOW server_encoding"))
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise DatabaseError(f"{self.name} can hold only {encoding}; create it with ENCODING 'UTF8'")

    @contextmanager
    def _transaction(self, writes: bool, verb: str) -> Iterator[sa.Connection]:
        options = transaction_options(self._engine, writes)
        try:
            with (
                self._turn,
                self._engine.connect() as connection,
                connection.execution_options(**options).begin(),
            ):
                yield connection
        except IntegrityError:
            raise
        except DBAPIError as error:
            raise explained(error.orig or error, f"{verb} {self.name}", self._secrets) from None
        except UnicodeError as error:
            # Drivers raise it for a damaged schema's text, and for a host's name.
            cause = f"its name or its text cannot be decoded ({error.__class__.__name__})"
            raise DatabaseError(f"cannot {verb} {self.name}: {cause}; if it is damaged, {RESTORE}") from None

    def reading(self) -> AbstractContextManager[sa.Connection]:
        return self._transaction(writes=False, verb="read")

    def writing(self) -> AbstractContextManager[sa.Connection]:
        return self._transaction(writes=True, verb="write to")

    def read(self, work: Callable[[sa.Connection], T]) -> T:
        """`work` may run more than once."""
        try:
            return self._patiently(self.reading, work)
        except MetaschedError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            # SQLite has no checksums, so damage inside a row shows only when the row is decoded.
            cause = f"a record is damaged ({summary(error, 100)})"
            raise DatabaseError(f"cannot read {self.name}: {cause}; {RESTORE}") from error

    def write(self, work: Callable[[sa.Connection], T]) -> T:
        """`work` must be harmless to repeat, even after a commit: the answer to that can get lost."""
        return self._patiently(self.writing, work)

    def _patiently(
        self,
        transaction: Callable[[], AbstractContextManager[sa.Connection]],
        work: Callable[[sa.Connection], T],
    ) -> T:
        deadline, pause = None, 0.05
        while True:
            try:
                with transaction() as connection:
                    return work(connection)
            except DatabaseUnavailableError as error:
                first, deadline = deadline is None, deadline or time.monotonic() + self._patience
                if time.monotonic() >= deadline:
                    raise
                if first:
                    log.warning("%s. Trying again for %.0f s", error, self._patience)
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def tidy(self, shrink: bool) -> None:
        """After many rows came or went. The work is done by then, so a failure here is only logged."""
        try:
            if self._engine.dialect.name == "postgresql":
                # Until it has statistics, the planner takes a large table for a small one.
                with self.writing() as connection:
                    connection.exec_driver_sql(f"ANALYZE {', '.join(metadata.tables)}")
            elif shrink:
                with closing(self._engine.raw_connection()) as raw:  # VACUUM cannot run in a transaction
                    raw.cursor().execute("VACUUM")
        except (DatabaseError, sqlite3.Error) as error:
            log.warning("%s is up to date, but could not be tidied: %s", self.name, error)

    def close(self) -> None:
        self._engine.dispose()
