"""Imports the two JSON files that MetaSchedule leaves in its work folder."""

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from metasched.database.store import Database, Location, opened
from metasched.errors import InputError, MetaschedError, TuningError
from metasched.hardware import resolve_target
from metasched.meta_schedule.trials import FAILED_SECONDS, ForeignTrial
from metasched.target import Target
from metasched.version import check_tvm
from metasched.workers.worker import Worker
from metasched.workload import Function

WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"
# The first trace for tensor cores loads TVM's intrinsics.
_LINE_SECONDS = 300


@dataclass
class FolderImport:
    imported: int = 0
    duplicates: int = 0  # kernels that were stored already, or that came twice
    problems: list[str] = field(default_factory=list)  # one for each record that was left out


def import_folder(
    path: str | os.PathLike[str], database: Database | Location, target: str | Target | None = None
) -> FolderImport:
    """Stores every usable record as unverified. `path` is the folder, or either of its files.

    `target` is the device on which they were measured. By default each record's TVM target decides.
    """
    folder = _folder(Path(path))
    named = None if target is None else resolve_target(target, allow_absent=True)
    check_tvm()
    outcome, known = FolderImport(), dict[tuple[Function, Target], set[str]]()
    with closing(_Reader(folder / WORKLOADS, named)) as reader, opened(database) as store:
        for number, line in _lines(folder / RECORDS):
            try:
                trial = reader.trial(line)
            except TuningError:
                raise  # the fault is this machine's
            except MetaschedError as error:
                outcome.problems.append(f"{folder / RECORDS}, line {number}: {error}")
                continue
            if (task := (trial.workload, trial.target)) not in known:
                known[task] = store.kernel_keys(*task)
            if trial.key in known[task]:
                outcome.duplicates += 1
            else:
                trial.store(store)
                known[task].add(trial.key)
                outcome.imported += 1
    return outcome


def _folder(path: Path) -> Path:
    folder = path.parent if path.name in (WORKLOADS, RECORDS) else path
    for name in (WORKLOADS, RECORDS):
        if not os.path.isfile(folder / name):
            raise InputError(f"there is no {name} in {folder}; give the work_dir of a MetaSchedule run")
    return folder


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    try:
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace") as text:
            yield from ((number, line) for number, line in enumerate(text, 1) if line.strip())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


class _Reader:
    def __init__(self, workloads: Path, named: Target | None) -> None:
        self._workloads, self._named = list(_lines(workloads)), named
        self._functions: dict[int, Function | str] = {}  # or why there is none
        self._worker = Worker("metasched.meta_schedule.line_reader:LineReader")

    def trial(self, line: str) -> ForeignTrial:
        """From `[the workload's position, [trace, times, target, arguments]]`."""
        try:
            position, (trace, times, target, _) = json.loads(line)
        except (RecursionError, TypeError, ValueError) as error:
            raise InputError("it is cut short, or is no MetaSchedule record") from error
        if type(position) is not int or not 0 <= position < len(self._workloads):
            raise InputError(
                f"it is for workload {position!r:.20}, and {WORKLOADS} has {len(self._workloads)}"
            )
        trial: ForeignTrial = self._ask(
            "trial", self._function(position), trace, _times(times), target, self._named
        )
        return trial

    def _function(self, position: int) -> Function:
        if position not in self._functions:
            number, line = self._workloads[position]
            try:
                self._functions[position] = self._ask("function", line)
            except TuningError:
                raise
            except MetaschedError as error:
                self._functions[position] = (
                    f"its workload, on line {number} of {WORKLOADS}, is unusable: {error}"
                )
        if isinstance(function := self._functions[position], str):
            raise InputError(function)
        return function

    def _ask(self, *request: Any) -> Any:
        return self._worker.call(*request, timeout=_LINE_SECONDS)

    def close(self) -> None:
        self._worker.stop()


def _times(times: Any) -> list[float]:
    if not isinstance(times, list) or not times or not all(type(t) in (int, float) and t > 0 for t in times):
        raise InputError(f"it has no time in seconds, but {json.dumps(times):.60}")
    if max(times) >= FAILED_SECONDS:
        raise InputError("MetaSchedule could not build or run this kernel")
    return times
