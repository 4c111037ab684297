"""What a report needs of each workload's trials, without their decisions and traces."""

import re
from dataclasses import dataclass

import sqlalchemy as sa

from metasched.database import queries
from metasched.database.schema import targets, trials, workloads
from metasched.database.store import Database
from metasched.database.tasks import StoredTask, conditions, find_tasks, target_key, workload_key
from metasched.records import Race, Status, Timing
from metasched.target import Target
from metasched.workload import Workload


@dataclass(frozen=True)
class History:
    times: list[
        float | None
    ]  # of every trial in order; None unless it passed our checks and was timed as the best
    failures: list[tuple[str, str | None, int]]  # status, message and count, the most frequent first
    race: Race | None


def task_key(workload: Workload, target: Target) -> str:
    """Short enough for a link, and the same in every database."""
    return f"{workload_key(workload)[:16]}-{target_key(target)[:8]}"


def find_task(database: Database, key: str) -> StoredTask | None:
    if not (parts := re.fullmatch(r"([0-9a-f]{16})-([0-9a-f]{8})", key)):
        return None
    where = [
        *conditions(None, None, {}),
        workloads.c.key.startswith(parts[1]),
        targets.c.key.startswith(parts[2]),
    ]
    return next(iter(database._connections.read(lambda connection: find_tasks(connection, where))), None)


def history(database: Database, workload: Workload, target: Target) -> History:
    def read(connection: sa.Connection, task: StoredTask) -> History:
        own, count = task.owns(trials), sa.func.count()
        race, fastest = queries.latest_race(connection, task), queries.fastest_trials(connection, task, 1)
        timings = [Timing.of(each.method) for each in fastest]
        alike = sa.and_(queries.USABLE, queries.TIMING.in_([each.value for each in timings]))
        times = sa.select(sa.case((alike, trials.c.seconds))).where(own).order_by(trials.c.id)
        cause = trials.c.status, trials.c.error
        failures = sa.select(*cause, count).where(own, trials.c.status != Status.OK.value).group_by(*cause)
        return History(
            list(connection.scalars(times)),
            [(row[0], row[1], row[2]) for row in connection.execute(failures.order_by(count.desc(), *cause))],
            race,
        )

    return database._about(workload, target, read) or History([], [], None)
