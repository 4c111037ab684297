"""A function's loads and stores in the order of execution, in terms of its loop variables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

# These hand memory to code that we cannot see into. Any call that is not pure does so too.
_OPAQUE_CALLS = ("address_of", "buffer_data", "tvm_access_ptr")


class Unsupported(Exception):
    """Its text completes "the function ...", and ends in the remedy."""


@dataclass(frozen=True)
class Access:
    buffer: Any
    indices: tuple[Any, ...]
    value: Any  # None for a load
    conditions: tuple[Any, ...]
    loops: tuple[Any, ...]  # the variables of those around it

    @property
    def is_store(self) -> bool:
        return self.value is not None


@dataclass(frozen=True)
class _Scope:
    conditions: tuple[Any, ...] = ()
    loops: tuple[Any, ...] = ()
    runs: int = 1

    def given(self, condition: Any) -> "_Scope":
        always = isinstance(condition, tirx.IntImm) and condition.value
        return self if always else replace(self, conditions=(*self.conditions, condition))


def operator_name(call: Any) -> str:
    return str(getattr(call.op, "name", "")).rpartition(".")[2]


def find_all(root: Any, *kinds: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kinds, found.append))
    return found


class Body:
    """Raises `Unsupported` for what cannot be tuned or checked."""

    def __init__(self, function: Any) -> None:
        self.accesses: list[Access] = []
        self.loops: dict[Any, range] = {}
        self.longest_reduction = 1
        self.stores_run = 0
        self._bound: dict[Any, Any] = {}
        self._statement(function.body, _Scope())

    def of(self, buffer: Any) -> list[Access]:
        return [access for access in self.accesses if access.buffer.same_as(buffer)]

    def visits_all(self, buffer: Any, indices: Sequence[Any]) -> bool:
        """Whether the subscripts are loops of their own, each over its whole axis."""
        axes = [
            (index, int(size)) for index, size in zip(indices, buffer.shape, strict=True) if int(size) > 1
        ]
        return len({index for index, size in axes if self.loops.get(index) == range(size)}) == len(axes)

    def _resolved(self, expression: Any) -> Any:
        return tvm_ffi.structural_map(expression, (tvm.ir.Var, lambda var: self._bound.get(var, var)))

    def _statement(self, statement: Any, scope: _Scope) -> None:
        match statement:
            case tirx.SeqStmt():
                for each in statement.seq:
                    self._statement(each, scope)
            case tirx.For():
                self._loop(statement, scope)
            case s_tir.SBlockRealize():
                self._block(statement, scope)
            case tirx.IfThenElse():
                condition = self._read(statement.condition, scope)
                self._statement(statement.then_case, scope.given(condition))
                self._statement(statement.else_case, scope.given(tirx.Not(condition)))
            case tirx.BufferStore():
                *indices, value = (self._read(each, scope) for each in (*statement.indices, statement.value))
                self.accesses.append(
                    Access(statement.buffer, tuple(indices), value, scope.conditions, scope.loops)
                )
                self.stores_run += scope.runs
            case tirx.Bind():
                self._bound[statement.var] = self._read(statement.value, scope)
            case tirx.AttrStmt() if statement.attr_key != "thread_extent":
                self._statement(statement.body, scope)
            case tirx.Evaluate():
                self._read(statement.value, scope)
            case None | tirx.AllocBuffer():
                pass
            case _:
                kind = type(statement).__name__
                raise Unsupported(f"holds a {kind} statement; write it as fixed loops over blocks")

    def _loop(self, loop: Any, scope: _Scope) -> None:
        if loop.kind == tirx.ForKind.THREAD_BINDING:
            raise Unsupported("is already scheduled for a GPU; pass the unscheduled function")
        if not all(isinstance(each, tirx.IntImm) for each in (loop.min, loop.extent)):
            raise Unsupported(f"is dynamic: the loop over {loop.loop_var.name} has no fixed length; fix it")
        self.loops[loop.loop_var] = range(loop.min.value, loop.min.value + loop.extent.value)
        self._statement(
            loop.body, _Scope(scope.conditions, (*scope.loops, loop.loop_var), scope.runs * loop.extent.value)
        )

    def _block(self, realize: Any, scope: _Scope) -> None:
        block = realize.block
        if block.match_buffers:
            raise Unsupported(f"has match_buffer in its block {block.name_hint}; index the buffer itself")
        scope = scope.given(self._read(realize.predicate, scope))
        for axis, value in zip(block.iter_vars, realize.iter_values, strict=True):
            self._bound[axis.var] = self._read(value, scope)
        summed = [axis.dom.extent for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]
        length = math.prod(extent.value for extent in summed if isinstance(extent, tirx.IntImm))
        self.longest_reduction = max(self.longest_reduction, length)
        self._statement(block.init, replace(scope, runs=scope.runs // max(length, 1)))
        self._statement(block.body, scope)

    def _read(self, expression: Any, scope: _Scope) -> Any:
        for call in find_all(expression, tvm.ir.Call):
            if not _is_transparent(call):
                name = operator_name(call) or "another function"
                raise Unsupported(f"calls {name}, whose effects cannot be checked; use loads and stores")
        resolved = self._resolved(expression)
        self._note_loads(resolved, scope)
        return resolved

    def _note_loads(self, expression: Any, scope: _Scope) -> None:
        def note(node: Any) -> Any:
            if isinstance(node, tvm.ir.TensorLoad):
                self.accesses.append(
                    Access(node.source, tuple(node.indices), None, scope.conditions, scope.loops)
                )
            elif operator_name(node) == "if_then_else":
                condition, chosen, otherwise = node.args
                self._note_loads(condition, scope)
                self._note_loads(chosen, scope.given(condition))
                self._note_loads(otherwise, scope.given(tirx.Not(condition)))
                return tvm_ffi.WalkResult.SKIP
            return tvm_ffi.WalkResult.ADVANCE

        tvm_ffi.structural_walk(expression, ((tvm.ir.TensorLoad, tvm.ir.Call), note), order="pre")


def _is_transparent(call: Any) -> bool:
    if not isinstance(call.op, tvm.ir.Op) or operator_name(call) in _OPAQUE_CALLS:
        return False
    effect = call.op.get_attr("TCallEffectKind")
    return effect is not None and int(effect) <= int(tirx.CallEffectKind.Pure.value)
