"""Writes records as JSON Lines, which can be imported, or trials as CSV."""

import csv
import functools
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import IO, Any

import sqlalchemy as sa

from metasched.database.connection import Connections
from metasched.database.paging import Selection, stream
from metasched.database.queries import in_utc, records_of
from metasched.database.schema import library_searches, race_entries, races, trials
from metasched.database.tasks import TASKS_IN_MEMORY, StoredTask, workload_key
from metasched.database.transfer.files import file_path, new_file
from metasched.database.transfer.lines import (
    ENTRY_FIELDS,
    RESULT_FIELDS,
    Fields,
    without_empty_additions,
    write_line,
)
from metasched.errors import InputError
from metasched.records import Record
from metasched.workload import Workload

_FORMATS = ("jsonl", "csv")
_WORKLOAD_COLUMNS = ("kind", "batch", "m", "n", "k", "dtype", "out_dtype", "layout")
_CSV_HEADER = (
    *("id", "workload", *_WORKLOAD_COLUMNS, "target", "status", "verified", "seconds", "tflops"),
    *("space", "decisions", "error", "method", "strategy", "versions", "created_at"),
)


@dataclass(frozen=True)
class Exported:
    trials: int
    races: int = 0
    library_searches: int = 0


def export(
    connections: Connections,
    file: str | os.PathLike[str] | IO[str],
    selection: Selection,
    form: str | None,
    overwrite: bool,
) -> Exported:
    path = file_path(file) if isinstance(file, str | os.PathLike) else None
    if form is None:
        form = "csv" if path and path.name.lower().removesuffix(".gz").endswith(".csv") else "jsonl"
    if form.lower() not in _FORMATS:
        raise InputError(f"unknown format {form!r}; use {' or '.join(_FORMATS)}")
    out: Any
    with new_file(path, overwrite) if path else nullcontext(file) as out:
        if form.lower() == "csv":
            return _write_csv(connections, selection, out)
        return _JsonLines(connections, out).write(selection)


def _cell(value: Any) -> Any:
    if isinstance(value, dict | bool):
        return json.dumps(value)
    # A spreadsheet would run such text as a formula.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def _csv_row(record: Record) -> list[Any]:
    facts = record.to_json()
    facts |= {name: facts["workload"].get(name) for name in _WORKLOAD_COLUMNS}
    facts["workload"] = str(record.workload)
    return [_cell(facts[name]) for name in _CSV_HEADER]


def _write_csv(connections: Connections, selection: Selection, out: IO[str]) -> Exported:
    writer, count = csv.writer(out), 0
    writer.writerow(_CSV_HEADER)
    for record in stream(connections, selection, records_of):
        writer.writerow(_csv_row(record))
        count += 1
    return Exported(count)


def _own_fields(kind: str, row: Any, **given: Any) -> Fields:
    values = row._asdict() | given | {"created_at": in_utc(row.created_at).isoformat()}
    return {name: values[name] for name in RESULT_FIELDS[kind]}


def _entries_by_race(connection: sa.Connection, rows: Sequence[Any]) -> dict[int, list[Fields]]:
    """An entry names its trial by the kernel's key, because ids differ between databases."""
    key = sa.select(trials.c.kernel_key).where(trials.c.id == race_entries.c.trial_id).scalar_subquery()
    query = sa.select(race_entries, key.label("kernel_key")).order_by(race_entries.c.id)
    found = defaultdict(list)
    for entry in connection.execute(query.where(race_entries.c.race_id.in_([row.id for row in rows]))):
        found[entry.race_id].append(
            without_empty_additions({name: getattr(entry, name) for name in ENTRY_FIELDS})
        )
    return found


def _decode(
    kind: str, connection: sa.Connection, rows: Sequence[Any], tasks: list[StoredTask]
) -> list[tuple[StoredTask, Fields]]:
    entries = _entries_by_race(connection, rows) if kind == "race" else {}
    return [
        (task, _own_fields(kind, row, entries=entries.get(row.id, [])))
        for row, task in zip(rows, tasks, strict=True)
    ]


class _JsonLines:
    def __init__(self, connections: Connections, out: IO[str]) -> None:
        self._connections, self._out = connections, out
        self._described: dict[tuple[int, int], Fields] = {}
        self._defined: set[int] = set()

    def write(self, selection: Selection) -> Exported:
        if selection.rows:
            # With only some of the trials, a race would lack its entries.
            return Exported(self._write_all("trial", selection))
        # A race that is stored during the export may name a trial that came too late for it.
        last = self._connections.read(
            lambda connection: connection.scalar(sa.select(sa.func.max(races.c.id)))
        )
        return Exported(
            self._write_all("trial", selection),
            self._write_all("race", Selection(races, selection.tasks, [races.c.id <= (last or 0)])),
            self._write_all("library_search", Selection(library_searches, selection.tasks)),
        )

    def _write_all(self, kind: str, selection: Selection) -> int:
        count = 0
        for task, fields in stream(self._connections, selection, functools.partial(_decode, kind)):
            self._out.write(write_line(kind, self._task_fields(task) | fields))
            count += 1
        return count

    def _task_fields(self, task: StoredTask) -> Fields:
        if (ids := (task.workload_id, task.target_id)) not in self._described:
            if len(self._described) > TASKS_IN_MEMORY:
                self._described.clear()
            workload = self._workload_field(task.workload_id, task.workload)
            self._described[ids] = {"workload": workload, "target": task.target.describe()}
        return self._described[ids]

    def _workload_field(self, workload_id: int, workload: Workload) -> Fields:
        """What is too long to print, such as a function's IR, gets one line, to which the others refer."""
        printed, stored = workload.describe(), workload.describe(defaults=False)
        if stored.keys() <= printed.keys():
            return printed
        if workload_id not in self._defined:
            self._defined.add(workload_id)
            self._out.write(write_line("workload", {"workload": stored}))
        return printed | {"key": workload_key(workload)}
