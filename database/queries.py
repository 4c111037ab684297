"""Reads records, races and counts."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from metasched.blame import disqualifies, is_machine_fault
from metasched.database.schema import library_searches, race_entries, races, targets, trials, workloads
from metasched.database.tasks import (
    DESCRIPTIONS,
    HAS_RESULTS,
    Conditions,
    StoredTask,
    find_tasks,
    first_of,
    pairs,
    task_of,
)
from metasched.records import (
    Baseline,
    LibrarySearch,
    Measurement,
    Race,
    RaceEntry,
    Record,
    Role,
    Status,
    Summary,
    Timing,
    VendorCall,
)
from metasched.workload import Workload, workload_from_description

# Rows in one statement. It bounds memory, the number of parameters, and how long SQLite's writers wait.
PAGE = 1000

_OK = trials.c.status == Status.OK.value
USABLE = sa.and_(_OK, trials.c.verified == sa.true(), trials.c.seconds.is_not(None))
UNVERIFIED = sa.and_(_OK, trials.c.verified == sa.false())
# Failed before the checks could say whether its result is right.
FAILED_UNCHECKED = trials.c.status.not_in([Status.OK.value, Status.WRONG_RESULT.value])
FASTEST_FIRST = trials.c.seconds, trials.c.id
# By time, because an import gives old races new ids.
LATEST_FIRST = races.c.created_at.desc(), races.c.id.desc()


# `Timing.of`, in SQL.
TIMING = sa.case(
    *((trials.c.method.contains(each.phrase), each.value) for each in Timing), else_=Timing.BACK_TO_BACK.value
)
# Times of unlike methods are never compared, so in one order each method's trials stay together.
BY_TIMING = sa.case({each.value: place for place, each in enumerate(Timing)}, value=TIMING)


def big(number: int) -> sa.ColumnElement[int]:
    """A caller's id, which PostgreSQL would refuse to compare if it were too large for the column."""
    return sa.literal(number, sa.BigInteger)


def in_utc(moment: datetime) -> datetime:
    """SQLite drops the zone, and PostgreSQL answers in the server's."""
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def record_of(row: Any, task: StoredTask) -> Record:
    return Record(
        id=row.id,
        workload=task.workload,
        target=task.target,
        space=row.space,
        decisions=row.decisions,
        status=Status(row.status),
        seconds=row.seconds,
        error=row.error,
        method=row.method,
        strategy=row.strategy,
        versions=row.versions,
        created_at=in_utc(row.created_at),
        trace=row.trace,
        verified=row.verified,
    )


def records_of(_: sa.Connection, rows: Sequence[Any], tasks: list[StoredTask]) -> list[Record]:
    return [record_of(row, task) for row, task in zip(rows, tasks, strict=True)]


def fastest_trials(
    connection: sa.Connection, task: StoredTask, count: int, which: sa.ColumnElement[bool] = USABLE
) -> list[Record]:
    query = sa.select(trials).where(task.owns(trials), which).order_by(BY_TIMING, *FASTEST_FIRST).limit(count)
    return [record_of(row, task) for row in connection.execute(query)]


def doubtful_trials(connection: sa.Connection, task: StoredTask) -> list[Record]:
    failed = task.owns(trials), FAILED_UNCHECKED
    raced = sa.exists().where(race_entries.c.trial_id == trials.c.id).label("raced")
    rows = connection.execute(sa.select(trials, raced).where(*failed).order_by(trials.c.id)).all()
    none_works = not fastest_trials(connection, task, 1)

    def doubtful(row: Any) -> bool:
        outcome = Measurement(Status(row.status), error=row.error)
        if is_machine_fault(outcome) or (none_works and outcome.status is Status.TIMEOUT):
            return True
        return row.raced and not disqualifies(outcome)

    return [record_of(row, task) for row in rows if doubtful(row)]


def kernel_keys(connection: sa.Connection, task: StoredTask) -> set[str]:
    return set(connection.scalars(sa.select(trials.c.kernel_key).where(task.owns(trials))).all())


def count_trials(connection: sa.Connection, task: StoredTask) -> int:
    return int(connection.execute(sa.select(sa.func.count()).where(task.owns(trials))).scalar_one())


def entry_of(row: Any) -> RaceEntry:
    vendor = VendorCall(row.vendor_name, Role(row.role), row.vendor_options) if row.vendor_name else None
    by_m = {int(m): seconds for m, seconds in (row.seconds_by_m or {}).items()}
    checks = row.relative_error, row.verified
    return RaceEntry(
        row.seconds, row.cold_seconds, *checks, row.trial_id, vendor, row.back_to_back_seconds, by_m
    )


# A kernel that has failed a check since its race is out of it.
STILL_IN = sa.or_(
    race_entries.c.trial_id.is_(None),
    sa.select(USABLE).where(trials.c.id == race_entries.c.trial_id).scalar_subquery(),
)


def latest_race_id(connection: sa.Connection, task: StoredTask) -> int | None:
    query = sa.select(races.c.id).where(task.owns(races)).order_by(*LATEST_FIRST).limit(1)
    race_id: int | None = connection.scalar(query)
    return race_id


def latest_race(connection: sa.Connection, task: StoredTask) -> Race | None:
    race_id = latest_race_id(connection, task)
    return None if race_id is None else race_of(connection, race_id)


def race_of(connection: sa.Connection, race_id: int) -> Race:
    race = connection.execute(sa.select(races).where(races.c.id == race_id)).one()
    query = sa.select(race_entries).where(race_entries.c.race_id == race_id, STILL_IN)
    entries = tuple(map(entry_of, connection.execute(query.order_by(race_entries.c.id))))
    return Race(entries, race.method, race.trials, race.versions)


_LATEST = first_of(races, *LATEST_FIRST)
_ANY_WORKS = first_of(trials, *FASTEST_FIRST, where=USABLE)
# No index has this order, so it is taken only where no race decides.
_FASTEST = sa.case(
    (_LATEST.is_(None), first_of(trials, BY_TIMING, *FASTEST_FIRST, where=USABLE)), else_=_ANY_WORKS
)
# The columns of `pairs` that `winners_of` needs. `fastest` is NULL where no kernel works.
CONTENDERS = *DESCRIPTIONS, _FASTEST.label("fastest"), _LATEST.label("race")


def best_records(connection: sa.Connection, where: Conditions, limit: int | None) -> list[Record]:
    """The lowest time ever seen is partly luck, so the latest race decides; the trials only before any."""
    found = connection.execute(pairs([*where, _ANY_WORKS.is_not(None)], *CONTENDERS).limit(limit)).all()
    return [
        record
        for start in range(0, len(found), PAGE)
        for record in winners_of(connection, found[start : start + PAGE])
    ]


def _leaders(connection: sa.Connection, race_ids: Collection[int]) -> dict[tuple[int, str], Any]:
    """The fastest entry by race and role. Whole races would take several times as long to decode."""
    entry = race_entries.c
    columns = entry.race_id, entry.role, entry.trial_id, entry.vendor_name, entry.seconds, races.c.method
    query = sa.select(*columns).join(races).where(entry.race_id.in_(race_ids), STILL_IN)
    rows = connection.execute(query.order_by(entry.seconds.desc(), entry.id.desc())).all() if race_ids else ()
    return {(row[0], row[1]): row for row in rows}


def winners_of(connection: sa.Connection, found: Sequence[Any]) -> list[Record]:
    leaders = _leaders(connection, [row.race for row in found if row.race is not None])
    winners = [leaders.get((row.race, Role.GENERATED)) for row in found]
    ids = [won.trial_id if won else row.fastest for row, won in zip(found, winners, strict=True)]
    stored = {row.id: row for row in connection.execute(sa.select(trials).where(trials.c.id.in_(ids))).all()}
    records = []
    for row, won, trial_id in zip(found, winners, ids, strict=True):
        record = record_of(stored[trial_id], task_of(row))
        if won:
            vendor = leaders.get((row.race, Role.DEFAULT))
            baseline = Baseline(vendor.vendor_name, vendor.seconds) if vendor else None
            record = replace(
                record, seconds=won.seconds, method=won.method, provisional=False, baseline=baseline
            )
        records.append(record)
    return records


def tasks_after(connection: sa.Connection, trial_id: int) -> sa.ColumnElement[bool] | None:
    """Selects those that follow this trial's in the order of `pairs`. None if there is no such trial."""
    query = sa.select(trials.c.workload_id, trials.c.target_id).where(trials.c.id == big(trial_id))
    if (last := connection.execute(query).first()) is None:
        return None
    later = sa.or_(workloads.c.id > last.workload_id, targets.c.id > last.target_id)
    return sa.and_(workloads.c.id >= last.workload_id, later)


def summaries(connection: sa.Connection, where: Conditions) -> list[Summary]:
    tasks = find_tasks(connection, where)
    return [
        summary
        for start in range(0, len(tasks), PAGE)
        for summary in counted(connection, tasks[start : start + PAGE])
    ]


def counted(connection: sa.Connection, tasks: list[StoredTask]) -> list[Summary]:
    def counts(table: sa.Table, *by: sa.ColumnElement[Any]) -> Any:
        keys = table.c.workload_id, table.c.target_id, *by
        query = sa.select(*keys, sa.func.count()).where(
            table.c.workload_id.in_({task.workload_id for task in tasks}),
            table.c.target_id.in_({task.target_id for task in tasks}),
        )
        return connection.execute(query.group_by(*keys).order_by(*keys))

    by_status: dict[tuple[int, int], Counter[str]] = defaultdict(Counter)
    unverified: Counter[tuple[int, int]] = Counter()
    for workload_id, target_id, status, verified, count in counts(trials, trials.c.status, trials.c.verified):
        by_status[workload_id, target_id][status] += count
        unverified[workload_id, target_id] += count * (status == Status.OK and not verified)
    raced = {(workload_id, target_id): count for workload_id, target_id, count in counts(races)}
    return [
        Summary(task.workload, task.target, dict(by_status[key]), raced.get(key, 0), unverified[key])
        for task in tasks
        for key in [(task.workload_id, task.target_id)]
    ]


def stored_workloads(connection: sa.Connection, where: Conditions) -> list[Workload]:
    query = pairs([*where, HAS_RESULTS], workloads.c.description)
    descriptions = {row.workload_id: row.description for row in connection.execute(query)}
    return [workload_from_description(description) for description in descriptions.values()]


def search_of(row: Any) -> LibrarySearch:
    best = VendorCall(row.vendor_name, Role.SEARCHED, row.vendor_options) if row.vendor_name else None
    return LibrarySearch(best, row.tried)


def library_search(connection: sa.Connection, task: StoredTask, library: str) -> LibrarySearch | None:
    this = task.owns(library_searches), library_searches.c.library == library
    row = connection.execute(sa.select(library_searches).where(*this)).first()
    return None if row is None else search_of(row)
