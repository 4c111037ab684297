"""What a report needs of each workload, without the decisions and traces of its trials.

Workloads are read a page at a time, with a few queries for the page. Each page is one transaction, so all
that is said of a workload is of one moment, and no writer waits for long.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from metasched.database import queries
from metasched.database.schema import race_entries, races, targets, trials, workloads
from metasched.database.store import Database
from metasched.database.tasks import (
    HAS_RESULTS,
    Conditions,
    StoredTask,
    conditions,
    pairs,
    task_of,
)
from metasched.records import Race, RaceEntry, Record, Status, Summary, Timing


@dataclass(frozen=True)
class History:
    # Of every trial in order: its screening time and how that was taken, or None unless it passed our checks.
    times: list[tuple[float, Timing] | None]
    failures: list[tuple[str, str | None, int]]  # status, message and count, the most frequent first
    race: Race | None


@dataclass(frozen=True)
class Results:
    """Of a workload on a target."""

    key: str  # short enough for a link, and the same in every database
    summary: Summary
    best: Record | None
    history: History | None  # if it was asked for


class Revision(NamedTuple):
    """How far the stored results have got."""

    last_trial: int
    last_race: int
    trials: int
    usable: int
    races: int


def all_results(database: Database, target: str | None = None, histories: bool = False) -> Iterator[Results]:
    return _in_pages(database, conditions(None, target, {}), histories)


def results_by_key(database: Database, key: str) -> Results | None:
    """With its history."""
    if not (parts := re.fullmatch(r"([0-9a-f]{16})-([0-9a-f]{8})", key)):
        return None
    where = workloads.c.key.startswith(parts[1]), targets.c.key.startswith(parts[2])
    return next(_in_pages(database, [*conditions(None, None, {}), *where], histories=True), None)


def revision(database: Database, up_to: Revision | None = None) -> Revision:
    """With `up_to`, what is left now of the rows that it counted."""

    def read(connection: sa.Connection) -> Revision:
        count, usable = sa.func.count(), sa.func.count().filter(queries.USABLE)
        of_trials = sa.select(sa.func.coalesce(sa.func.max(trials.c.id), 0), count, usable)
        of_races = sa.select(sa.func.coalesce(sa.func.max(races.c.id), 0), count)
        if up_to:
            of_trials = of_trials.where(trials.c.id <= queries.big(up_to.last_trial))
            of_races = of_races.where(races.c.id <= queries.big(up_to.last_race))
        last_trial, *counts = connection.execute(of_trials).one()
        last_race, race_count = connection.execute(of_races).one()
        return Revision(last_trial, last_race, counts[0], counts[1], race_count)

    return database._connections.read(read)


def results_since(database: Database, seen: Revision) -> Iterator[Results] | None:
    """Of the workloads with newer trials or races. None if older ones have changed, as by pruning."""
    if revision(database, seen) != seen:
        return None
    touched = sa.union(
        sa.select(trials.c.workload_id).where(trials.c.id > queries.big(seen.last_trial)),
        sa.select(races.c.workload_id).where(races.c.id > queries.big(seen.last_race)),
    )
    return _in_pages(database, [*conditions(None, None, {}), workloads.c.id.in_(touched)], histories=False)


def _in_pages(database: Database, where: Conditions, histories: bool) -> Iterator[Results]:
    read = database._connections.read
    ids = read(lambda connection: sorted(set(connection.scalars(pairs([*where, HAS_RESULTS])))))
    for start in range(0, len(ids), queries.PAGE):
        page = [*where, workloads.c.id.in_(ids[start : start + queries.PAGE])]
        yield from read(partial(_results, where=page, histories=histories))


def _results(connection: sa.Connection, where: Conditions, histories: bool) -> list[Results]:
    keys = workloads.c.key.label("workload_key"), targets.c.key.label("target_key")
    rows = connection.execute(pairs([*where, HAS_RESULTS], *queries.CONTENDERS, *keys)).all()
    winners = iter(queries.winners_of(connection, [row for row in rows if row.fastest]))
    bests = [next(winners) if row.fastest else None for row in rows]
    # Decoding a workload is the dearest step, and a winner has its own already.
    tasks = [
        StoredTask(row.workload_id, row.target_id, best.workload, best.target) if best else task_of(row)
        for row, best in zip(rows, bests, strict=True)
    ]
    pasts = _histories(connection, rows) if histories else [None] * len(rows)
    return [
        Results(f"{row.workload_key[:16]}-{row.target_key[:8]}", summary, best, past)
        for row, summary, best, past in zip(
            rows, queries.counted(connection, tasks), bests, pasts, strict=True
        )
    ]


def _histories(connection: sa.Connection, tasks: Sequence[Any]) -> Sequence[History]:
    """For rows of `pairs` that have their latest `race`."""
    owner = trials.c.workload_id, trials.c.target_id
    screened = sa.case((queries.USABLE, trials.c.seconds)), queries.TIMING
    query = sa.select(*owner, *screened, trials.c.status, trials.c.error).where(
        trials.c.workload_id.in_({task.workload_id for task in tasks}),
        trials.c.target_id.in_({task.target_id for task in tasks}),
    )
    times: dict[Any, list[tuple[float, Timing] | None]] = defaultdict(list)
    failures: dict[Any, Counter[tuple[str, str | None]]] = defaultdict(Counter)
    timings = {each.value: each for each in Timing}
    for workload_id, target_id, seconds, timing, status, error in connection.execute(
        query.order_by(trials.c.id)
    ):
        times[workload_id, target_id].append(None if seconds is None else (seconds, timings[timing]))
        if status != Status.OK:
            failures[workload_id, target_id][status, error] += 1
    raced = _races(connection, [task.race for task in tasks if task.race])
    return [
        History(
            times[task.workload_id, task.target_id],
            [(*cause, count) for cause, count in failures[task.workload_id, task.target_id].most_common()],
            raced.get(task.race),
        )
        for task in tasks
    ]


def _races(connection: sa.Connection, ids: list[int]) -> dict[int, Race]:
    entries: dict[int, list[RaceEntry]] = defaultdict(list)
    query = sa.select(race_entries).where(race_entries.c.race_id.in_(ids), queries.STILL_IN)
    for row in connection.execute(query.order_by(race_entries.c.id)):
        entries[row.race_id].append(queries.entry_of(row))
    return {
        row.id: Race(tuple(entries[row.id]), row.method, row.trials, row.versions)
        for row in connection.execute(sa.select(races).where(races.c.id.in_(ids)))
    }
