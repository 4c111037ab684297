"""Compiles a scheduled TIR function. Its kernel takes one address for each parameter, named by its slot."""

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from metasched.compiler.cuda import compile_for_gpu
from metasched.compiler.llvm import compile_for_cpu
from metasched.errors import BuildError
from metasched.integers import round_up
from metasched.runtime.artifact import WORKSPACE, Artifact
from metasched.spaces.base import Program
from metasched.target import Target
from metasched.workload import Function

_TEMPORARY_ALIGNMENT = 256


def compile_function(program: Program, workload: Function, target: Target) -> Artifact:
    ((name, function),) = program.functions.items()
    if target.kind == "cpu":
        return compile_for_cpu(Program({name: taking_addresses(function, workload.slots)}), target)
    launches = _as_launches(function, name, workload.slots)
    # Most schedules for tensor cores lower only with this, and reductions across threads only without.
    tensor_cores = any(buffer.scope().startswith("wmma") for buffer in function.body.block.alloc_buffers)
    with tvm.transform.PassContext(config={"tirx.merge_static_smem": tensor_cores}):
        artifact = compile_for_gpu(launches, target)
    known = {buffer.name for each in launches.functions.values() for buffer in each.params}
    if unknown := {argument for launch in artifact.launches for argument in launch.arguments} - known:
        raise BuildError(f"the schedule computes {', '.join(sorted(unknown))} on the host, between launches")
    return artifact


def taking_addresses(function: Any, slots: list[str]) -> Any:
    """For the CPU."""
    buffers, body = _with_named_buffers(function.body, dict(zip(function.params, slots, strict=True)))
    pointers = [
        tirx.Var(f"{each.name}_address", tvm.ir.PointerType(tvm.ir.PrimType(str(each.dtype)), "global"))
        for each in buffers
    ]
    declarations = [tirx.DeclBuffer(each, data=at) for each, at in zip(buffers, pointers, strict=True)]
    return tirx.PrimFunc(pointers, tirx.SeqStmt([*declarations, body]), attrs=function.attrs)


def _with_named_buffers(body: Any, names: dict[Any, str]) -> tuple[list[Any], Any]:
    """A number becomes a buffer of one element. No buffer is assumed to be aligned beyond its elements."""
    buffers, replacements = [], {}
    for variable, name in names.items():
        is_number = isinstance(variable.ty, tvm.ir.PrimType)
        shape, dtype = ((1,), str(variable.ty.dtype)) if is_number else (variable.shape, str(variable.dtype))
        buffers.append(tirx.decl_buffer(shape, dtype, name, data_alignment=_size(dtype), layout=None))
        replacements[variable] = buffers[-1][0] if is_number else buffers[-1]
    return buffers, tvm_ffi.structural_map(body, (tvm.ir.Var, lambda each: replacements.get(each, each)))


def _size(dtype: Any) -> int:
    return int(tvm.DataType(str(dtype)).itemsize)


def _as_launches(function: Any, name: str, slots: list[str]) -> Program:
    """Each outermost loop nest is a launch. What passes between them is `workspace_<offset>`."""
    root, names, size = function.body.block, dict(zip(function.params, slots, strict=True)), 0
    for buffer in root.alloc_buffers:
        if buffer.scope() == "global":
            names[buffer] = f"{WORKSPACE}_{size}"
            size += round_up(math.prod(map(int, buffer.shape)) * _size(buffer.dtype), _TEMPORARY_ALIGNMENT)
    on_chip = [buffer for buffer in root.alloc_buffers if buffer not in names]
    buffers, body = _with_named_buffers(root.body, names)
    nests, functions = list(body.seq) if isinstance(body, tirx.SeqStmt) else [body], {}
    for number, nest in enumerate(nests, 1):
        block = s_tir.SBlock([], [], [], "root", nest, alloc_buffers=on_chip, annotations=root.annotations)
        piece = tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, block), attrs=function.attrs)
        functions[name if number == len(nests) else f"{name}_step{number}"] = piece
    return Program(functions, workspace_bytes=size)
