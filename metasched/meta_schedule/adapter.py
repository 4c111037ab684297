"""Our SQL database as a MetaSchedule `Database`."""

import logging
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, cast

import tvm
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from metasched.database.store import Database, Location
from metasched.errors import BuildError, InputError, TargetError
from metasched.hardware import resolve_target
from metasched.kinds.function.spaces.space import tvm_target
from metasched.kinds.function.wrapping import prim_func, wrap
from metasched.meta_schedule.conversion import foreign_trial, tuning_record
from metasched.meta_schedule.targets import device_of
from metasched.records import Record
from metasched.spaces.base import trace_to_json
from metasched.target import Target
from metasched.version import check_tvm
from metasched.workload import Function

log = logging.getLogger("metasched")


@derived_object
class SQLDatabase(ms.database.PyDatabase):  # type: ignore[misc]
    """For `tune_tir(database=...)`, and as the context of Relax's `MetaScheduleApplyDatabase`.

    Records that it is given are stored as unverified. A query gets the best verified kernel for its target,
    or else, unless `verified_only`, the fastest unverified one. `target`, one of ours or of TVM's, names the
    device where a TVM target cannot, and is the one for `get_top_k`, which is told none.
    """

    def __init__(self, db: Database | Location = None, target: Any = None, *, verified_only: bool = False):
        check_tvm()
        self._named = None if target is None else _resolved(target)
        self._verified_only = verified_only
        self._being_tuned: Target | None = None
        self._warned: set[str] = set()
        self.database = db if isinstance(db, Database) else Database(db)
        if self.database is not db:
            weakref.finalize(self, self.database.close)

    def has_workload(self, mod: Any) -> bool:
        return any(self.database.trials(each, limit=1) for each in self._equal_functions(mod))

    def commit_workload(self, mod: Any) -> Any:
        """A function is stored with its first record."""
        return ms.database.Workload(mod)

    def commit_tuning_record(self, record: Any) -> None:
        times = [float(seconds.value) for seconds in record.run_secs or ()]
        try:
            device = self._device() if record.target is None else device_of(record.target, self._named)
            trial = foreign_trial(wrap(record.workload.mod), device, trace_to_json(record.trace), times)
        except (BuildError, InputError) as error:
            # One odd function must not end the tuning of a whole model.
            self._warn(f"a record is not stored: {error}")
            return
        trial.store(self.database)
        self._being_tuned = device

    def get_top_k(self, workload: Any, top_k: int) -> list[Any]:
        if top_k < 0:
            raise InputError(f"top_k must be at least 0, not {top_k}")
        # The caller replays the traces on its own function, so they must know its blocks by their names.
        function, device = _wrapped(workload.mod), self._device()
        if function is None or top_k == 0:
            return []
        found = self.database.fastest_trials(function, device, top_k) + self._unverified(
            function, device, top_k
        )
        return self._converted(sorted(found, key=lambda record: record.seconds or 0)[:top_k], workload.mod)

    def get_all_tuning_records(self) -> list[Any]:
        return self._converted(
            each for function in self._functions() for each in self.database.trials(function)
        )

    def __len__(self) -> int:
        return sum(each.trials for function in self._functions() for each in self.database.stats(function))

    def query_tuning_record(self, mod: Any, target: Any, workload_name: str | None = None) -> Any:
        try:
            device = device_of(target, self._named)
        except TargetError:
            return None
        stored = []
        for function in self._equal_functions(mod):
            for each in self._like(device, function):
                if best := self.database.best(function, each):
                    return next(iter(self._converted([best], mod, target)), None)
                stored.append((function, each))
        unverified = (record for pair in stored for record in self._unverified(*pair, 1))
        fastest = min(unverified, key=lambda record: (record.target != device, record.seconds), default=None)
        return next(iter(self._converted([fastest], mod, target)), None) if fastest else None

    def _device(self) -> Target:
        current = tvm.target.Target.current(allow_none=True)
        if current is not None:
            return device_of(current, self._named)
        return self._named or self._being_tuned or resolve_target("auto")

    def _like(self, device: Target, function: Function) -> list[Target]:
        """TVM knows a GPU by its architecture alone, so other models of that one serve too."""
        others = self.database.stats(function, "cuda") if device.kind == "cuda" else []
        return [
            device,
            *(each.target for each in others if each.target.sm == device.sm and each.target != device),
        ]

    def _unverified(self, function: Function, device: Target, count: int) -> list[Record]:
        return [] if self._verified_only else self.database.unverified_trials(function, device, count)

    def _functions(self) -> list[Function]:
        stored = cast(list[Function], self.database.workloads(kind=Function.kind))
        return [each for each in stored if each.tvm_version == tvm.__version__]

    def _equal_functions(self, mod: Any) -> Iterator[Function]:
        """The function itself, then those that differ from it in names only."""
        if (function := _wrapped(mod)) is None:
            return
        yield function
        shapes = [each.shape for each in function.parameters]
        for other in self._functions():
            similar = other != function and [each.shape for each in other.parameters] == shapes
            if similar and tvm_ffi.structural_equal(prim_func(other), prim_func(function)):
                yield other

    def _converted(self, records: Iterable[Record], like: Any = None, target: Any = None) -> list[Any]:
        converted = []
        for record in records:
            try:
                converted.append(tuning_record(record, target or tvm_target(record.target), like))
            except (BuildError, InputError) as error:
                self._warn(f"trial {record.id} is left out: {error}")
        return converted

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


def _wrapped(mod: Any) -> Function | None:
    try:
        return wrap(mod)
    except InputError:
        return None


def _resolved(target: Any) -> Target:
    if isinstance(target, dict) or target == "llvm":
        target = tvm.target.Target(target)
    return device_of(target) if isinstance(target, tvm.target.Target) else resolve_target(target, True)
