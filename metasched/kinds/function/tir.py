"""A function's TIR: the module that its spaces schedule, and the kernel that a schedule becomes."""

from dataclasses import replace
from typing import Any

from metasched.kinds.function.accesses import Body
from metasched.kinds.function.compiling import compile_function
from metasched.kinds.function.indices import Indices
from metasched.kinds.function.spaces.recorded import apply_trace
from metasched.kinds.function.wrapping import function_module, prim_func, wrap
from metasched.runtime.artifact import Artifact
from metasched.spaces.base import Program
from metasched.target import Target
from metasched.workload import Function, OperandRole

__all__ = ["compile_program", "module_of", "replay", "wrap"]

module_of = function_module


def replay(workload: Function, trace_json: str) -> Any:
    return apply_trace(function_module(workload), trace_json)


def compile_program(program: Program, workload: Function, target: Target) -> Artifact:
    return replace(compile_function(program, workload, target), index_limits=_index_limits(workload))


def _index_limits(workload: Function) -> dict[str, int]:
    """Found here, so that a call can be checked against them without TVM."""
    if not any(each.role in (OperandRole.INDEX, OperandRole.SCALAR) for each in workload.operands.values()):
        return {}
    function = prim_func(workload)
    bounds = Indices(function, Body(function)).required_bounds()
    pairs = zip(workload.operands, function.params, strict=True)
    return {name: bounds[variable][1] for name, variable in pairs if variable in bounds}
