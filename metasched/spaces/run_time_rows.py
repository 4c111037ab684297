"""Lets a scheduled kernel skip the tiles that lie wholly past a run-time M."""

from typing import Any

import tvm_ffi
from tvm import tirx

from metasched.runtime.artifact import ROWS
from metasched.workload import Matmul

_MARK = "metasched_skip_past_m"


def mark_skippable(sch: Any, workload: Matmul, *loops: Any) -> None:
    """Each iteration of these loops must work only for the rows of C that it reads from A or stores."""
    for loop in loops if workload.min_m else ():
        sch.annotate(loop, _MARK, 1)


def skip_rows_past_m(loop: Any) -> Any:
    """A marked loop, which tests its first row before it does an iteration."""
    if _MARK not in loop.annotations:
        return loop
    starts, bounded = [], []

    def note_test(test: Any) -> None:
        if _uses_m(test.b):
            bounded.append(test)

    tvm_ffi.structural_walk(
        loop.body,
        [(tirx.For, lambda inner: starts.append(inner)), (tirx.LE, note_test), (tirx.Min, note_test)],
    )

    def at_start(variable: Any) -> Any:
        return next((inner.min for inner in starts if inner.loop_var.same_as(variable)), variable)

    # Rows rise with every inner loop, so the first is the least.
    body = loop.body
    if bounded:
        first_row = tvm_ffi.structural_map(bounded[-1].a, (tirx.Var, at_start))
        body = tirx.IfThenElse(first_row <= bounded[-1].b, body, None)
    notes = {name: value for name, value in loop.annotations.items() if name != _MARK}
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, loop.thread_binding, notes)


def _uses_m(expression: Any) -> bool:
    names: list[str] = []
    tvm_ffi.structural_walk(expression, (tirx.Var, lambda variable: names.append(variable.name)))
    return ROWS in names
