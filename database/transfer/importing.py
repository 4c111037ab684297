"""Reads an export in batches. A damaged line is named, and costs no other."""

import json
import os
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import IO

import sqlalchemy as sa

from metasched.database.connection import Connections
from metasched.database.queries import PAGE
from metasched.database.schema import workloads
from metasched.database.tasks import TASKS_IN_MEMORY, store_workload
from metasched.database.transfer.files import numbered_lines
from metasched.database.transfer.lines import Fields, read_line
from metasched.database.transfer.merging import Owner, Result, merge
from metasched.errors import InputError, MetaschedError, summary
from metasched.target import Target
from metasched.workload import Workload, workload_from_description

PROBLEMS_KEPT = 100
_BATCH_CHARACTERS = 8 << 20
_REMEDY = "`db import` reads the JSON Lines of `metasched db export`, or a TVM MetaSchedule folder"


@dataclass(frozen=True)
class Imported:
    """`trials`, `races` and `library_searches` count the new ones."""

    trials: int = 0
    races: int = 0
    library_searches: int = 0
    unverified: int = 0  # among the new trials
    updated: int = 0  # stored trials that took the file's verdict
    duplicates: int = 0
    left_out: int = 0  # races and library searches that are not believed
    damaged: int = 0
    problems: list[str] = field(default_factory=list)  # the first damaged lines, each with its reason
    restored: int = 0  # stored trials that had failed through no fault of their own, and work again

    @property
    def imported(self) -> int:
        return self.trials + self.races + self.library_searches


def _workload(description: Fields) -> Workload:
    try:
        return workload_from_description(description)
    except (MetaschedError, TypeError, ValueError, KeyError, AttributeError, OverflowError) as error:
        raise InputError(f"its workload cannot be read: {summary(error, 200)}") from None


class Importer:
    def __init__(self, connections: Connections, trusted: bool) -> None:
        self._connections, self._trusted = connections, trusted
        self._counts: Counter[str] = Counter()
        self._problems: list[tuple[int, str]] = []
        self._owners: dict[str, Owner] = {}
        self._batch: list[Result] = []
        self._batch_characters = 0
        self._recognised = False
        self.raced: set[Workload] = set()  # those whose best kernel may have changed

    def run(self, source: str | os.PathLike[str] | IO[bytes]) -> Imported:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the input"
        try:
            # Races wait until the end, so that their trials may come in any order.
            with tempfile.SpooledTemporaryFile(_BATCH_CHARACTERS, "w+", encoding="utf-8") as postponed:
                for number, text in numbered_lines(source, name):
                    self._take(number, text, postponed)
                    if not self._recognised and len(self._problems) >= PROBLEMS_KEPT:
                        break
                postponed.seek(0)
                for line in postponed:
                    digits, _, text = line.partition(" ")
                    self._take(int(digits), text, None)
        except OSError as error:
            raise MetaschedError(
                f"cannot write a temporary file: {error.strerror}; free some space, and import again"
            ) from None
        if self._problems and not self._recognised:
            number, reason = self._problems[0]
            raise InputError(
                f"{name} holds no record that can be imported: line {number}: {reason}. {_REMEDY}"
            )
        self._commit()
        if self._counts["trials"] >= PAGE:
            self._connections.tidy(shrink=False)
        problems = [f"line {number}: {reason}" for number, reason in sorted(self._problems)]
        return Imported(**self._counts, problems=problems)

    def _take(self, number: int, text: str | InputError, postponed: IO[str] | None) -> None:
        try:
            if isinstance(text, InputError):
                raise text
            kind, fields, believed = read_line(text, self._trusted)
            if kind == "workload":
                self._commit()  # so that workloads keep their order
                self._connections.write(partial(store_workload, workload=_workload(fields["workload"])))
            elif kind != "trial" and not believed:
                self._counts["left_out"] += 1
            elif kind == "race" and postponed:
                postponed.write(f"{number} {text}\n")
            else:
                self._batch.append(Result(number, kind, self._owner(fields), fields, believed))
                self._batch_characters += len(text)
        except InputError as error:
            self._complain(number, str(error))
            return
        self._recognised = True
        if len(self._batch) >= PAGE or self._batch_characters >= _BATCH_CHARACTERS:
            self._commit()

    def _complain(self, number: int, reason: str) -> None:
        self._counts["damaged"] += 1
        if len(self._problems) < PROBLEMS_KEPT:
            self._problems.append((number, reason[:300]))

    def _owner(self, fields: Fields) -> Owner:
        described, target = fields["workload"], fields["target"]
        if (key := json.dumps([described, target])) not in self._owners:
            if len(self._owners) > TASKS_IN_MEMORY:
                self._owners.clear()
            workload = _workload(self._definition(described["key"]) if "key" in described else described)
            self._owners[key] = Owner(workload, Target.from_description(target))
        return self._owners[key]

    def _definition(self, key: object) -> Fields:
        query = sa.select(workloads.c.description).where(workloads.c.key == key)
        valid = isinstance(key, str) and key.isascii() and key.isalnum()
        found: Fields | None = self._connections.read(lambda each: each.scalar(query)) if valid else None
        if found is None:
            raise InputError("its workload is defined neither by an earlier line nor in the database")
        return found

    def _commit(self) -> None:
        if not self._batch:
            return
        merged = self._connections.write(partial(merge, results=self._batch))
        for owner, task in merged.tasks.items():
            owner.task = task
        for number, reason in merged.problems:
            self._complain(number, reason)
        self._counts += merged.counts
        self.raced |= {result.owner.workload for result in self._batch if result.kind == "race"}
        self.raced |= {owner.workload for owner in merged.restored}
        self._batch, self._batch_characters = [], 0
