"""The module on which the spaces are traced, and how their programs are compiled."""

import functools
import json
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from metasched.kinds.matmul.tir import compile_program as compile_program
from metasched.kinds.matmul.tir import operand_buffer
from metasched.runtime.artifact import ROWS
from metasched.workload.routed import Routed


def parameters(workload: Routed) -> tuple[dict[str, Any], Any]:
    """Declares the function's parameters. Returns the operands' flat buffers, and the call's rows."""
    buffers = {name: operand_buffer(name, each, "int64") for name, each in workload.operands.items()}
    if workload.run_time_extents:
        return buffers, T.arg(ROWS, tirx.Var(ROWS, "int64"))
    return buffers, tirx.const(workload.rows[-1], "int64")


@functools.lru_cache(maxsize=16)
def module_of(workload: Routed) -> Any:
    """The signature and a root block, on which a trace notes its decisions.

    No schedule primitive can tile a loop whose bounds are data, so the spaces emit their loops themselves.
    """
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_name("main")
        parameters(workload)
        with T.sblock("root"):
            T.evaluate(0)
    return tvm.IRModule({"main": builder.get()})


def replay(workload: Routed, trace_json: str) -> Any:
    sch = s_tir.Schedule(module_of(workload), error_render_level="none")
    s_tir.Trace.apply_json_to_schedule(json.loads(trace_json), sch)
    return sch
