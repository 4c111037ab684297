"""Stores trials, races and library searches. Each write is harmless to repeat."""

import math
import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from metasched.database.engines import inserted_id, storable, take_turn
from metasched.database.queries import UNVERIFIED, big, in_utc, record_of
from metasched.database.schema import library_searches, race_entries, races, trials
from metasched.database.tasks import StoredTask, insert_unless_present, store_task
from metasched.errors import InputError
from metasched.records import (
    Decisions,
    LibrarySearch,
    Measurement,
    Race,
    Record,
    Status,
    VendorCall,
    kernel_key,
)
from metasched.target import Target
from metasched.version import tool_versions
from metasched.workload import Workload

NAME_LENGTH = 64  # of a space, a strategy or a library, as in the schema
OUTCOME = ("status", "seconds", "verified", "error", "method")

Row = dict[str, Any]


def short_name(name: str) -> str:
    return storable(name)[:NAME_LENGTH]


def _finite(value: float | None) -> float | None:
    """SQLite would store NaN as NULL, and PostgreSQL as it is."""
    return float(value) if value is not None and math.isfinite(value) else None


def outcome_columns(measurement: Measurement, verified: bool = True) -> Row:
    return {
        "status": measurement.status.value,
        "seconds": _finite(measurement.seconds),
        "verified": verified and measurement.status is Status.OK,
        "error": measurement.error and storable(measurement.error),
        "method": measurement.method and storable(measurement.method),
    }


def trial_columns(space: str, decisions: Decisions, trace: str, strategy: str) -> Row:
    if short_name(space) != space:
        raise InputError(f"a space's name is text of at most {NAME_LENGTH} characters; rename {space!r}")
    return {
        "kernel_key": kernel_key(space, decisions),
        "space": space,
        "decisions": dict(decisions),
        "trace": storable(trace),
        "strategy": short_name(strategy),
        "versions": tool_versions(),
        "created_at": datetime.now(UTC),
    }


def _vendor_columns(call: VendorCall | None) -> Row:
    return {"vendor_name": call and storable(call.name), "vendor_options": call and dict(call.options)}


def add_trial(connection: sa.Connection, task: StoredTask, row: Row, checked: bool) -> Record:
    insert_unless_present(connection, trials, **task.ids, **row)
    query = sa.select(trials).where(task.owns(trials), trials.c.kernel_key == row["kernel_key"])
    stored = connection.execute(query).one()
    if checked and stored.status == Status.OK and not stored.verified:
        set_outcome(connection, stored.id, {name: row[name] for name in OUTCOME}, UNVERIFIED)
        stored = connection.execute(query).one()
    return record_of(stored, task)


def set_outcome(
    connection: sa.Connection, trial_id: int, outcome: Row, *only_if: sa.ColumnElement[bool]
) -> None:
    connection.execute(trials.update().where(trials.c.id == big(trial_id), *only_if).values(outcome))


def has_race(connection: sa.Connection, task: StoredTask, moment: datetime) -> bool:
    """Among those of one workload and target, a race is identified by its microsecond."""
    query = sa.select(races.c.id).where(task.owns(races), races.c.created_at == moment)
    return connection.scalar(query.limit(1)) is not None


def insert_race(connection: sa.Connection, task: StoredTask, race: Race, moment: datetime) -> None:
    """The caller has taken its turn, and has not found the race."""
    row = {"trials": race.trials, "method": storable(race.method), "versions": dict(race.versions)}
    race_id = inserted_id(connection, races.insert().values(task.ids | row | {"created_at": moment}))
    entries = [
        {
            "race_id": race_id,
            "role": entry.role.value,
            "trial_id": entry.trial_id,
            "seconds": entry.seconds,
            "cold_seconds": _finite(entry.cold_seconds),
            "relative_error": _finite(entry.relative_error),
            "verified": entry.verified,
            "back_to_back_seconds": _finite(entry.back_to_back_seconds),
            "seconds_by_m": {str(m): seconds for m, seconds in entry.seconds_by_m.items()} or None,
            **_vendor_columns(entry.vendor),
        }
        for entry in race.entries
    ]
    if entries:
        connection.execute(race_entries.insert(), entries)


class NewRace:
    """Stores a race as the latest, once, however often it is called."""

    def __init__(self, workload: Workload, target: Target, race: Race) -> None:
        self._workload, self._target, self._race = workload, target, race
        self._moment: datetime | None = None

    def __call__(self, connection: sa.Connection) -> None:
        take_turn(connection)  # this also waits for an earlier attempt that the server is still committing
        task = store_task(connection, self._workload, self._target)
        if self._moment is not None and has_race(connection, task, self._moment):
            return
        self._moment = datetime.now(UTC)
        latest = connection.scalar(sa.select(sa.func.max(races.c.created_at)).where(task.owns(races)))
        if latest is not None and in_utc(latest) >= self._moment:
            # Another machine's clock is ahead. The step is random, so that races in two copies differ.
            self._moment = in_utc(latest) + timedelta(microseconds=random.SystemRandom().randrange(1, 10**6))
        # A finalist may have been pruned while it raced.
        named = [entry.trial_id for entry in self._race.entries if entry.trial_id is not None]
        query = sa.select(trials.c.id, task.owns(trials)).where(trials.c.id.in_(named))
        stored = {None, *(trial_id for trial_id, own in connection.execute(query) if own)}
        entries = tuple(entry for entry in self._race.entries if entry.trial_id in stored)
        insert_race(connection, task, replace(self._race, entries=entries), self._moment)


def add_library_search(
    connection: sa.Connection, task: StoredTask, library: str, search: LibrarySearch, moment: datetime
) -> bool:
    """False if one was stored already."""
    row = {"library": short_name(library), "tried": search.tried, "created_at": moment}
    row |= task.ids | _vendor_columns(search.best)
    return insert_unless_present(connection, library_searches, **row) is not None
