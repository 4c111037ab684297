"""How SQLite and PostgreSQL are set up, and where their SQL differs."""

import os
from typing import Any

import sqlalchemy as sa
from sqlalchemy.pool import StaticPool

from metasched.database.locations import IN_MEMORY, split_secrets, sqlite_file, url_name
from metasched.errors import NotADatabaseError

_LOCK_WAIT_SECONDS = 60
# Without these, libpq waits for minutes or hours on a host that has gone silent.
_POSTGRES_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
    "client_encoding": "utf8",
    "fallback_application_name": "metasched",
}
_TURN_LOCK = int.from_bytes(b"metasche")


def create_engine(url: sa.URL) -> sa.Engine:
    try:
        return _sqlite(url) if url.get_backend_name() == "sqlite" else _postgres(url)
    except (sa.exc.ArgumentError, ValueError) as error:
        if isinstance(error, NotADatabaseError):
            raise
    raise NotADatabaseError(f"cannot open {url_name(url)}: check the parameters after the ? of its URL")


def _postgres(url: sa.URL) -> sa.Engine:
    url, secrets = split_secrets(url)
    given = {*url.query, *(["connect_timeout"] if "PGCONNECT_TIMEOUT" in os.environ else [])}
    defaults = {name: value for name, value in _POSTGRES_DEFAULTS.items() if name not in given}
    try:
        engine = sa.create_engine(url, connect_args=defaults | secrets, pool_pre_ping=True, max_overflow=-1)
    except ImportError:
        raise NotADatabaseError(
            f"cannot open {url_name(url)}: its driver is missing; pip install 'metasched[postgres]'"
        ) from None

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.execute("SET jit = off")  # compiling one of our queries takes longer than running it
        connection.commit()

    return engine


def _sqlite(url: sa.URL) -> sa.Engine:
    if file := sqlite_file(url):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            # SQLite takes a file of one byte for an empty database, and would overwrite it.
            foreign = file.exists() and (not file.is_file() or file.stat().st_size == 1)
        except OSError as error:
            raise NotADatabaseError(f"cannot create {file}: {error.strerror}; choose another path") from None
        if foreign:
            raise NotADatabaseError(f"{file} is not a database; choose another path")
    pool = {"poolclass": StaticPool} if url.database in IN_MEMORY else {"max_overflow": -1}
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


def transaction_options(engine: sa.Engine, writes: bool) -> dict[str, Any]:
    """A reader sees one state of the database throughout, as it always does in SQLite."""
    if engine.dialect.name == "sqlite":
        return {"writes": writes}
    return {"isolation_level": "READ COMMITTED" if writes else "REPEATABLE READ"}


def take_turn(connection: sa.Connection) -> None:
    """Waits for every other transaction that has called this. SQLite's writers take turns anyway."""
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.literal(_TURN_LOCK, sa.BigInteger))))


def insert_new(connection: sa.Connection, table: sa.Table) -> sa.Insert:
    """Skips a row for which a unique constraint says that another writer was first."""
    if connection.dialect.name == "sqlite":
        from sqlalchemy.dialects import sqlite

        return sqlite.insert(table).on_conflict_do_nothing()
    from sqlalchemy.dialects import postgresql

    return postgresql.insert(table).on_conflict_do_nothing()


def inserted_id(connection: sa.Connection, insert: sa.Insert) -> int | None:
    """Runs it. None if the row was skipped. SQLite has RETURNING only from 3.35, and RHEL 9 ships 3.34."""
    if connection.dialect.name == "sqlite":
        result = connection.execute(insert)
        return result.lastrowid if result.rowcount else None
    row_id: int | None = connection.scalar(insert.returning(insert.table.c.id))
    return row_id


def storable(text: str) -> str:
    """PostgreSQL refuses NUL, and both refuse the surrogates that stand for undecodable bytes."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
