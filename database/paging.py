"""Reads any number of rows in flat memory, a page to a transaction, so that no writer waits for long."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import sqlalchemy as sa

from metasched.database.connection import Connections
from metasched.database.engines import storable
from metasched.database.queries import PAGE, UNVERIFIED, big
from metasched.database.schema import trials
from metasched.database.tasks import Conditions, StoredTask, TaskCache, pairs
from metasched.errors import InputError
from metasched.records import Status

# Up to this many tasks are quicker to read through their indexes than by one pass over the table.
_FEW_TASKS = 16

T = TypeVar("T")


@dataclass(frozen=True)
class Selection:
    table: sa.Table
    tasks: Conditions  # on workloads and targets
    rows: Conditions = field(default_factory=list)  # on the table itself


def trial_conditions(status: str | None, space: str | None) -> Conditions:
    by_status = {each.value: trials.c.status == each.value for each in Status}
    by_status |= {"failed": trials.c.status != Status.OK.value, "unverified": UNVERIFIED}
    if status is not None and status not in by_status:
        raise InputError(f"unknown status {status!r}; use one of {', '.join(by_status)}")
    found = [] if status is None else [by_status[status]]
    return found if space is None else [*found, trials.c.space == storable(space)]


def _page(connection: sa.Connection, selection: Selection, after: int, count: int) -> Sequence[Any]:
    table = selection.table
    wanted = [*selection.rows, table.c.id > big(after)]
    tasks, everything = (
        connection.execute(pairs(where).limit(_FEW_TASKS + 1)).all() for where in (selection.tasks, [])
    )
    if len(tasks) == len(everything):  # many, or all there are
        # IS TRUE keeps planners from a join, after which every page would sort all the rows that are left.
        matching = pairs(selection.tasks).order_by(None).subquery()
        for name in ("workload_id", "target_id"):
            wanted.append(table.c[name].in_(sa.select(matching.c[name])).is_(sa.true()))
        query = sa.select(table).where(*wanted).limit(count)
    else:
        ids: list[int] = []
        for task in tasks:
            own = table.c.workload_id == task.workload_id, table.c.target_id == task.target_id
            ids += connection.scalars(
                sa.select(table.c.id).where(*own, *wanted).order_by(table.c.id).limit(count)
            ).all()
        query = sa.select(table).where(table.c.id.in_(sorted(ids)[:count]))
    return connection.execute(query.order_by(table.c.id)).all()


def stream(
    connections: Connections,
    selection: Selection,
    decode: Callable[[sa.Connection, Sequence[Any], list[StoredTask]], list[T]],
    after: int = 0,
    limit: int | None = None,
) -> Iterator[T]:
    """What `decode` makes of each row and its task, in the order of the ids."""
    cache = TaskCache()

    def read(connection: sa.Connection) -> tuple[Sequence[Any], list[T]]:
        rows = _page(connection, selection, after, count)
        return rows, decode(connection, rows, cache.of_rows(connection, rows))

    while count := PAGE if limit is None else min(PAGE, limit):
        rows, decoded = connections.read(read)
        yield from decoded
        if len(rows) < count:
            return
        after, limit = rows[-1].id, limit and limit - count
