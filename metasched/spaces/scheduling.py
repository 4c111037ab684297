"""Steps that the schedule-based spaces share."""

import math
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from metasched.codegen.parameters import with_pointer_parameters
from metasched.spaces.run_time_rows import skip_rows_past_m

_STACK_ELEMENTS = 1024


def finish(function: Any) -> Any:
    """Lowers the blocks of a scheduled function, and gives it the calling convention of our kernels."""
    passes = s_tir.transform
    lowered = tvm.transform.Sequential(
        [
            passes.LowerInitBlock(),
            passes.PlanAndUpdateBufferAllocationLocation(),
            passes.ConvertBlocksToOpaque(),
            passes.LiftThreadBinding(),
            passes.CompactBufferAllocation(),
            passes.UnifyThreadBinding(),
            passes.LowerOpaqueBlock(),
        ]
    )(tvm.IRModule({"main": function}))["main"]
    body = tvm_ffi.structural_map(lowered.body, (tirx.For, skip_rows_past_m))
    body = tvm_ffi.structural_map(
        body, [(tirx.For, _vectorise_whole_vectors), (tirx.AllocBuffer, _keep_on_stack)]
    )
    return with_pointer_parameters(lowered.with_body(body))


def _keep_on_stack(allocation: Any) -> Any:
    """From 1 KiB up TVM takes temporaries from the heap, and LLVM then keeps a tile out of registers."""
    buffer = allocation.buffer
    if buffer.scope() != "global" or math.prod(map(int, buffer.shape)) > _STACK_ELEMENTS:
        return allocation
    return tirx.AllocBuffer(
        buffer, annotations={**allocation.annotations, "disable_lower_builtin": tirx.const(1)}
    )


def _vectorise_whole_vectors(loop: Any) -> Any:
    """TVM turns a vector loop with an edge test into scalars. This keeps the scalars for the edge alone.

    Edge tests are upper bounds on rising indices, so they hold in every lane if they hold in the last.
    """
    if loop.kind != tirx.ForKind.VECTORIZED:
        return loop
    tests = []

    def drop_guard(guard: Any) -> Any:
        tests.append(guard.condition)
        return guard.then_case

    def drop_fill(call: Any) -> Any:
        if not call.op.same_as(tirx.if_then_else(tirx.Var("test", "bool"), 0, 1).op):
            return call
        tests.append(call.args[0])
        return call.args[1]

    unguarded = tvm_ffi.structural_map(loop.body, [(tirx.IfThenElse, drop_guard), (tvm.ir.Call, drop_fill)])
    if not tests:
        return loop
    lane, last = loop.loop_var, loop.min + loop.extent - 1
    whole = _substitute(tirx.all(*tests), lane, last)
    scalar = tirx.Var(lane.name, lane.ty)
    return tirx.IfThenElse(
        whole,
        tirx.For(lane, loop.min, loop.extent, tirx.ForKind.VECTORIZED, unguarded),
        tirx.For(scalar, loop.min, loop.extent, tirx.ForKind.SERIAL, _substitute(loop.body, lane, scalar)),
    )


def _substitute(node: Any, variable: Any, value: Any) -> Any:
    return tvm_ffi.structural_map(node, (tirx.Var, lambda found: value if found.same_as(variable) else found))


def divisors_among(extent: int, candidates: Sequence[int]) -> list[int]:
    return [candidate for candidate in candidates if extent % candidate == 0]
