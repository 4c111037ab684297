"""Reads records and races of one workload and target."""

from dataclasses import replace
from datetime import UTC
from typing import Any

import sqlalchemy as sa

from metasched.database.schema import race_entries, races, trials
from metasched.database.subjects import Subject
from metasched.records import Race, RaceEntry, Record, Role, Status, VendorCall

USABLE = sa.and_(trials.c.status == Status.OK.value, trials.c.verified)


def record_of(row: Any, subject: Subject) -> Record:
    return Record(
        id=row.id,
        workload=subject.workload,
        target=subject.target,
        space=row.space,
        decisions=row.decisions,
        status=Status(row.status),
        seconds=row.seconds,
        error=row.error,
        method=row.method,
        strategy=row.strategy,
        versions=row.versions,
        created_at=row.created_at if row.created_at.tzinfo else row.created_at.replace(tzinfo=UTC),
        trace=row.trace,
    )


def fastest_trials(connection: sa.Connection, subject: Subject, count: int) -> list[Record]:
    query = sa.select(trials).where(subject.owns(trials), USABLE).order_by(trials.c.seconds).limit(count)
    return [record_of(row, subject) for row in connection.execute(query)]


def latest_race(connection: sa.Connection, subject: Subject) -> Race | None:
    """Without the kernels that have failed a check since."""
    race = connection.execute(
        sa.select(races).where(subject.owns(races)).order_by(races.c.id.desc()).limit(1)
    ).first()
    if race is None:
        return None
    query = (
        sa.select(race_entries)
        .outerjoin(trials)
        .where(race_entries.c.race_id == race.id, sa.or_(race_entries.c.trial_id.is_(None), USABLE))
        .order_by(race_entries.c.id)
    )
    entries = tuple(
        RaceEntry(
            seconds=row.seconds,
            cold_seconds=row.cold_seconds,
            relative_error=row.relative_error,
            verified=row.verified,
            trial_id=row.trial_id,
            vendor=VendorCall(row.vendor_name, Role(row.role), row.vendor_options)
            if row.vendor_name
            else None,
        )
        for row in connection.execute(query)
    )
    return Race(entries, race.method, race.trials, race.versions)


def best_record(connection: sa.Connection, subject: Subject) -> Record | None:
    """The lowest time ever seen is partly luck, so the latest race decides; the trials only before any."""
    race = latest_race(connection, subject)
    winner = race.fastest(Role.GENERATED) if race else None
    if race is None or winner is None:
        return next(iter(fastest_trials(connection, subject, 1)), None)
    record = record_of(
        connection.execute(sa.select(trials).where(trials.c.id == winner.trial_id)).one(), subject
    )
    return replace(
        record, seconds=winner.seconds, method=race.method, provisional=False, baseline=race.baseline
    )
