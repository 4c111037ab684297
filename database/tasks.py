"""Workloads and targets as rows: how they are keyed, created and found."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from metasched.database.engines import insert_new, inserted_id, storable
from metasched.database.schema import library_searches, races, targets, trials, workloads
from metasched.errors import InputError
from metasched.hardware import resolve_target
from metasched.integers import whole_number
from metasched.records import digest
from metasched.target import Target
from metasched.workload import KINDS, LAYOUTS, Workload, as_workload, dtype_of, workload_from_description

_SIZES = ("batch", "m", "n", "k")
_COLUMNS = ("kind", *_SIZES, "dtype", "out_dtype", "layout")
# While rows stream past, so many are kept decoded.
TASKS_IN_MEMORY = 4096

Conditions = list[sa.ColumnElement[bool]]


@dataclass(frozen=True)
class StoredTask:
    """A stored workload on a stored target."""

    workload_id: int
    target_id: int
    workload: Workload
    target: Target

    @property
    def ids(self) -> dict[str, int]:
        return {"workload_id": self.workload_id, "target_id": self.target_id}

    def owns(self, table: sa.Table) -> sa.ColumnElement[bool]:
        return sa.and_(table.c.workload_id == self.workload_id, table.c.target_id == self.target_id)


def workload_key(workload: Workload) -> str:
    return digest(workload.describe(defaults=False))


def target_key(target: Target) -> str:
    return digest(target.identity())


def insert_unless_present(connection: sa.Connection, table: sa.Table, **values: Any) -> int | None:
    """The new row's id, or None if a unique constraint says that another writer was first."""
    return inserted_id(connection, insert_new(connection, table).values(**values))


def _row_id(connection: sa.Connection, table: sa.Table, key: str, values: Mapping[str, Any]) -> int:
    find = sa.select(table.c.id).where(table.c.key == key)
    found = connection.scalar(find) or insert_unless_present(connection, table, key=key, **values)
    return found or int(connection.execute(find).scalar_one())


def store_workload(connection: sa.Connection, workload: Workload) -> int:
    description = workload.describe()
    copies = {name: description.get(name) for name in _COLUMNS}
    row = {"description": workload.describe(defaults=False), **copies}
    return _row_id(connection, workloads, workload_key(workload), row)


def store_task(connection: sa.Connection, workload: Workload, target: Target) -> StoredTask:
    """Creates the two rows if they are new."""
    workload_id = store_workload(connection, workload)
    row = {"description": target.describe(), **target.identity(), "model": storable(target.model)}
    return StoredTask(workload_id, _row_id(connection, targets, target_key(target), row), workload, target)


def conditions(
    workload: Workload | None, target: str | Target | None, filters: Mapping[str, Any]
) -> Conditions:
    """On the `workloads` and `targets` tables. A filter that is None does not apply."""
    found: Conditions = [workloads.c.kind.in_(KINDS)]
    if workload is not None:
        found.append(workloads.c.key == workload_key(as_workload(workload)))
    if target is not None:
        found.append(_target_condition(target))
    for name, value in filters.items():
        if name not in _COLUMNS:
            raise InputError(f"unknown filter {name!r}; use {', '.join(_COLUMNS)}")
        if value is not None:
            found.append(workloads.c[name] == _normalised(name, value))
    return found


def _normalised(name: str, value: Any) -> Any:
    if name in _SIZES:
        return whole_number(name, value)
    if name == "kind":
        if value not in KINDS:
            raise InputError(f"unknown kind {value!r}; use one of {', '.join(KINDS)}")
        return value
    if name != "layout":
        return dtype_of(value).name
    if str(value).lower() not in LAYOUTS:
        raise InputError(f"unknown layout {value!r}; use one of {', '.join(LAYOUTS)}")
    return value.lower()


def _target_condition(target: str | Target) -> sa.ColumnElement[bool]:
    """`cpu` and `cuda` match every device of that kind, so that they work on a machine without one."""
    name = "" if isinstance(target, Target) else storable(str(target)).strip().lower()
    if isinstance(target, Target) or name == "auto" or re.fullmatch(r"cuda:[0-9]+", name):
        return targets.c.key == target_key(resolve_target(target))
    if name in ("cpu", "cuda"):
        return targets.c.kind == name
    if re.fullmatch(r"(cuda:)?sm_\w+", name):
        arch = name.removeprefix("cuda:")
        return targets.c.arch.in_([arch, f"{arch}a"])
    # Part of a model's name, or a whole target as we print it.
    model = re.sub(r"^(cpu|cuda):\s*| \([^()]*\)$", "", name)
    return sa.func.lower(targets.c.model).contains(model, autoescape=True)


def first_of(
    table: sa.Table, *order: sa.ColumnElement[Any], where: sa.ColumnElement[bool] | None = None
) -> sa.ScalarSelect[Any]:
    """In a query from `pairs`, the id of each pair's first row in `table`.

    With the `order` of an index this is one probe for a pair. PostgreSQL may answer EXISTS by a whole scan.
    """
    query = sa.select(table.c.id).where(
        table.c.workload_id == workloads.c.id, table.c.target_id == targets.c.id
    )
    query = query if where is None else query.where(where)
    return query.order_by(*order).limit(1).correlate(workloads, targets).scalar_subquery()


def pairs(where: Conditions, *columns: sa.ColumnElement[Any]) -> sa.Select[Any]:
    """Every matching workload on every matching target, in the order in which they were first stored."""
    ids = workloads.c.id.label("workload_id"), targets.c.id.label("target_id")
    query = sa.select(*ids, *columns).select_from(workloads.join(targets, sa.true()))
    return query.where(*where).order_by(workloads.c.id, targets.c.id)


DESCRIPTIONS = workloads.c.description.label("workload"), targets.c.description.label("target")
HAS_RESULTS = sa.func.coalesce(
    first_of(trials, trials.c.kernel_key),
    first_of(races, races.c.created_at),
    first_of(library_searches, library_searches.c.library),
).is_not(None)


def task_of(row: Any) -> StoredTask:
    """From a row of `pairs` with `DESCRIPTIONS`."""
    workload, target = workload_from_description(row.workload), Target.from_description(row.target)
    return StoredTask(row.workload_id, row.target_id, workload, target)


def find_tasks(connection: sa.Connection, where: Conditions) -> list[StoredTask]:
    """Those that match and have any result."""
    return [task_of(row) for row in connection.execute(pairs([*where, HAS_RESULTS], *DESCRIPTIONS))]


class TaskCache:
    """Gives rows their tasks, and decodes each only once while it is in use."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], StoredTask] = {}

    def of_rows(self, connection: sa.Connection, rows: Sequence[Any]) -> list[StoredTask]:
        if len(self._known) > TASKS_IN_MEMORY:
            self._known.clear()
        keys = [(row.workload_id, row.target_id) for row in rows]
        if missing := set(keys) - self._known.keys():
            workload_ids, target_ids = map(set, zip(*missing, strict=True))
            where: Conditions = [workloads.c.id.in_(workload_ids), targets.c.id.in_(target_ids)]
            for row in connection.execute(pairs(where, *DESCRIPTIONS)):
                if (key := (row.workload_id, row.target_id)) in missing:
                    self._known[key] = task_of(row)
        return [self._known[key] for key in keys]
