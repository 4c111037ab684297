"""Workloads and targets as rows: how they are keyed, created and found."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from metasched.database.schema import library_searches, races, targets, trials, workloads
from metasched.errors import InputError
from metasched.hardware import resolve_target
from metasched.integers import whole_number
from metasched.records import digest
from metasched.target import Target
from metasched.workload import KINDS, LAYOUTS, Workload, dtype_of, workload_from_description

_SIZES = ("batch", "m", "n", "k")
_COLUMNS = (*_SIZES, "dtype", "out_dtype", "layout")


@dataclass(frozen=True)
class Subject:
    """A stored workload on a stored target."""

    workload_id: int
    target_id: int
    workload: Workload
    target: Target

    def owns(self, table: sa.Table) -> sa.ColumnElement[bool]:
        return sa.and_(table.c.workload_id == self.workload_id, table.c.target_id == self.target_id)


def workload_key(workload: Workload) -> str:
    return digest(workload.describe(defaults=False))


def insert_unless_present(connection: sa.Connection, table: sa.Table, **values: Any) -> int | None:
    """The new row's id, or None if a unique constraint says that another writer was first."""
    try:
        with connection.begin_nested():
            return int(connection.execute(table.insert().values(**values).returning(table.c.id)).scalar_one())
    except IntegrityError:
        return None


def _row_id(connection: sa.Connection, table: sa.Table, key: str, values: Mapping[str, Any]) -> int:
    find = sa.select(table.c.id).where(table.c.key == key)
    found = connection.scalar(find) or insert_unless_present(connection, table, key=key, **values)
    return found or int(connection.execute(find).scalar_one())


def subject_ids(connection: sa.Connection, workload: Workload, target: Target) -> dict[str, int]:
    """Creates the two rows if they are new."""
    description = workload.describe()
    copies = {name: description.get(name) for name in ("kind", *_COLUMNS)}
    workload_row = {"description": workload.describe(defaults=False), **copies}
    target_row = {"description": target.describe(), **target.identity()}
    return {
        "workload_id": _row_id(connection, workloads, workload_key(workload), workload_row),
        "target_id": _row_id(connection, targets, digest(target.identity()), target_row),
    }


def conditions(
    workload: Workload | None, target: str | Target | None, filters: Mapping[str, Any]
) -> list[sa.ColumnElement[bool]]:
    """On the `workloads` and `targets` tables. A filter that is None does not apply."""
    found: list[sa.ColumnElement[bool]] = [workloads.c.kind.in_(KINDS)]
    if workload is not None:
        if not isinstance(workload, Workload):
            raise InputError(f"a workload is a metasched.Matmul, not {workload!r}")
        found.append(workloads.c.key == workload_key(workload))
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
    if name != "layout":
        return dtype_of(value).name
    if str(value).lower() not in LAYOUTS:
        raise InputError(f"unknown layout {value!r}; use one of {', '.join(LAYOUTS)}")
    return value.lower()


def _target_condition(target: str | Target) -> sa.ColumnElement[bool]:
    """`cpu` and `cuda` match every device of that kind, so that they work on a machine without one."""
    name = "" if isinstance(target, Target) else str(target).strip().lower()
    if isinstance(target, Target) or name == "auto" or re.fullmatch(r"cuda:[0-9]+", name):
        return targets.c.key == digest(resolve_target(target).identity())
    if name in ("cpu", "cuda"):
        return targets.c.kind == name
    if re.fullmatch(r"(cuda:)?sm_\w+", name):
        arch = name.removeprefix("cuda:")
        return targets.c.arch.in_([arch, f"{arch}a"])
    # Part of a model's name, or a whole target as we print it.
    model = re.sub(r"^(cpu|cuda):\s*| \([^()]*\)$", "", name)
    return sa.func.lower(targets.c.model).contains(model, autoescape=True)


def find_subjects(connection: sa.Connection, where: list[sa.ColumnElement[bool]]) -> list[Subject]:
    """Those that match and have any result, in the order in which their workloads were first stored."""
    has_results = sa.or_(
        *(
            sa.exists().where(table.c.workload_id == workloads.c.id, table.c.target_id == targets.c.id)
            for table in (trials, races, library_searches)
        )
    )
    query = (
        sa.select(workloads.c.id, targets.c.id, workloads.c.description, targets.c.description)
        .select_from(workloads.join(targets, sa.true()))
        .where(has_results, *where)
        .order_by(workloads.c.id, targets.c.id)
    )
    return [
        Subject(workload_id, target_id, workload_from_description(workload), Target.from_description(target))
        for workload_id, target_id, workload, target in connection.execute(query)
    ]
