"""A workload as a TIR function: the module on which every space is traced.

Its blocks hide layout, pitch and dtype from the schedules:

    load_a[b, i, k], load_b[b, k, j]    the inputs, widened to the accumulator's type
    product[b, i, j]                    their sum over k
    store                               the epilogue, and the write to C

With a gate the batch is the pair of weights, and `store` joins its two sums. With a norm, `squares[i]`
sums over a row of A, `scales[i]` follows from that, and `load_a` applies it and the norm's weights.
"""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from metasched.codegen.emit import when
from metasched.codegen.packed import PackedTile
from metasched.codegen.parameters import OLD_C
from metasched.codegen.tir_math import TirMath, apply_epilogue, apply_gate, inverse_rms, storage_type, widened
from metasched.compiler.cuda import compile_for_gpu
from metasched.compiler.llvm import compile_for_cpu
from metasched.runtime.artifact import ROWS, Artifact
from metasched.spaces.base import Program
from metasched.target import Target
from metasched.workload import Matmul, Operand
from metasched.workload.formats import TILE_ROWS
from metasched.workload.quantized import SCALE_BLOCK

# More than any schedule adds to an extent to fill its last tile.
_PADDING = 512


def index_type(workload: Matmul) -> str:
    """64-bit indices are slower, so they are used only where 32 bits could overflow."""
    m, n, k = (extent + min(_PADDING, 64 * extent) for extent in (workload.m, workload.n, workload.k))
    padded = batch_extent(workload) * max(m * n, m * k, n * k)
    reach = max(operand.span + _PADDING * operand.pitch for operand in workload.operands.values())
    return "int64" if max(padded, reach) >= 2**30 else "int32"


def batch_extent(workload: Matmul) -> int:
    return workload.batch * len(workload.weight_names)


@functools.lru_cache(maxsize=16)
def matmul_module(workload: Matmul) -> Any:
    index = index_type(workload)
    batch, m, n, k = (
        tirx.IntImm(index, e) for e in (batch_extent(workload), workload.m, workload.n, workload.k)
    )
    wide = workload.accumulator.name
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_name("main")
        T.func_attr({"tirx.noalias": True})
        read, written = operand_buffers(workload, index)
        last_row = T.arg(ROWS, tirx.Var(ROWS, "int64")).astype(index) - 1 if workload.min_m else None

        def element(name: str, b: Any, row: Any, column: Any) -> Any:
            row, column = (
                (column, row) if name in ("a", "b", "up") and workload.transposed(name) else (row, column)
            )
            return read[name][workload.operands[name].offset(b, row, column)]

        def loaded(name: str, b: Any, row: Any, column: Any) -> Any:
            if workload.quantized:
                return _quantized_input(
                    workload, read, name, *((row, column) if name == "a" else (column, row))
                )
            return widened(element(name, b, row, column), workload.in_type)

        def existing(row: Any) -> Any:
            """Past a run-time M the last row is read again, which needs no branch."""
            return row if last_row is None else tirx.min(row, last_row)

        with T.sblock("root"):
            left = _temporary("left", (batch, m, k), wide)
            right = _temporary("right", (batch, k, n), wide)
            total = _temporary("total", (batch, m, n), wide)
            if workload.norm:
                squares, scales = (_temporary(name, (m,), wide) for name in ("squares", "scales"))
                with _block("squares", reduce_last=True, i=m, k=k) as (i, r):
                    with T.init():
                        T.buffer_store(squares, tirx.const(0, wide), [i])
                    x = loaded("a", 0, existing(i), r)
                    T.buffer_store(squares, squares[i] + x * x, [i])
                with T.serial(m) as row, T.sblock("scales"):
                    i = T.axis.spatial(m, row, index)
                    T.buffer_store(scales, inverse_rms(squares[i], workload.k, workload.norm), [i])
            with _block("load_a", b=batch, i=m, k=k) as at:
                x = loaded("a", at[0], existing(at[1]), at[2])
                T.buffer_store(
                    left, x * scales[at[1]] * read["norm"][at[2]].astype(wide) if workload.norm else x, at
                )
            with _block("load_b", b=batch, k=k, j=n) as at:
                x = loaded("b", *at)
                T.buffer_store(
                    right, tirx.Select(at[0] == 0, x, loaded("up", *at)) if workload.gate else x, at
                )
            with _block("product", reduce_last=True, b=batch, i=m, j=n, k=k) as (b, i, j, r):
                with T.init():
                    T.buffer_store(total, tirx.const(0, wide), [b, i, j])
                T.buffer_store(total, total[b, i, j] + left[b, i, r] * right[b, r, j], [b, i, j])
            with _block("store", b=tirx.IntImm(index, workload.batch), i=m, j=n) as (b, i, j):
                sums = [total[2 * b + side, i, j] for side in (0, 1)] if workload.gate else [total[b, i, j]]
                elements = {each.name: element(each.name, b, i, j) for each in workload.epilogue_operands}
                functions = TirMath(workload.epilogue_type)
                value = apply_gate(workload.gate, functions, *sums) if workload.gate else sums[0]
                value = functions.for_store(
                    apply_epilogue(workload.steps, functions, value, elements), workload.out_type
                )
                offset = workload.operands["c"].offset(b, i, j)
                with when(True if last_row is None else i <= last_row):
                    T.buffer_store(written["c"], value, [offset])
    return tvm.IRModule({"main": builder.get()})


def operand_buffers(workload: Matmul, index: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Declares the function's parameters, and returns those to read from and those to write to."""
    written = {name: operand_buffer(name, operand, index) for name, operand in workload.operands.items()}
    old = {"c": operand_buffer(OLD_C, workload.operands["c"], index)} if workload.accumulate else {}
    return written | old, written


def _quantized_input(workload: Matmul, buffers: dict[str, Any], name: str, across: Any, k: Any) -> Any:
    """An element of A or B in float32, with the scales that cannot wait until after the sum."""
    operand = workload.operands[name]
    if operand.packed:
        return PackedTile(operand.packed, buffers[name], across // TILE_ROWS).weight(across % TILE_ROWS, k)
    value = widened(buffers[name][operand.offset(0, across, k)], workload.in_type)
    if workload.scaling != "block" or workload.weights:  # no schedule can round A; its spaces do that first
        return value
    scales, row = workload.operands[f"scale_{name}"], across if name == "a" else across // SCALE_BLOCK
    return value * buffers[scales.name][scales.offset(0, row, k // SCALE_BLOCK)]


def operand_buffer(name: str, operand: Operand, index: str) -> Any:
    # TVM assumes 64-byte alignment unless told otherwise, and users' arrays rarely have it.
    shape = (tirx.IntImm(index, operand.span),)
    return T.arg(name, T.buffer(shape, storage_type(operand.dtype), align=operand.dtype.size, layout=None))


def _temporary(name: str, shape: tuple[Any, ...], dtype: str) -> Any:
    return IRBuilder.name(name, T.sblock_alloc_buffer(shape, dtype, layout=None))


@contextmanager
def _block(name: str, reduce_last: bool = False, **extents: Any) -> Iterator[list[Any]]:
    kinds = "S" * (len(extents) - 1) + ("R" if reduce_last else "S")
    with T.grid(*extents.values()) as loops, T.sblock(name):
        IRBuilder.name_many(list(extents), loops)
        axes = T.axis.remap(kinds, loops, str(loops[0].ty.dtype))
        yield list(IRBuilder.name_many([f"v{axis}" for axis in extents], axes))


@dataclass(frozen=True)
class Blocks:
    """The blocks of a matmul's schedule, which padding replaces."""

    load_a: Any
    load_b: Any
    product: Any
    store: Any


def pad_to_tiles(sch: Any, workload: Matmul, rows: int, columns: int, depth: int) -> Blocks:
    """Rounds M, N and K up to whole tiles. The loads fill in zeros, and the store skips the excess."""
    ragged_m, ragged_n, ragged_k = workload.m % rows, workload.n % columns, workload.k % depth
    product = sch.get_sblock("product")
    if ragged_m or ragged_n or ragged_k:
        sch.pad_einsum(product, [1, rows, columns, depth])

    def load(name: str, buffer: str, padded: int) -> Any:
        if not padded:
            return sch.get_sblock(name)
        sch.compute_inline(sch.get_sblock(name))
        return sch.get_sblock(f"{buffer}_pad")

    load_a, load_b = (
        load("load_a", "left", ragged_m or ragged_k),
        load("load_b", "right", ragged_k or ragged_n),
    )
    if ragged_m or ragged_n:
        sch.compute_inline(sch.get_sblock("total_pad"))
    return Blocks(load_a, load_b, product, sch.get_sblock("store"))


def tile_loops(workload: Matmul, batch: Any, *tiles: Any) -> tuple[list[Any], list[Any]]:
    """The loops over tiles, and those that go inside a tile: both sums of a gate must end up in one."""
    return ([*tiles], [batch]) if workload.gate else ([batch, *tiles], [])


module_of = matmul_module


def replay(workload: Matmul, trace_json: str) -> Any:
    sch = s_tir.Schedule(matmul_module(workload), error_render_level="none")
    s_tir.Trace.apply_json_to_schedule(json.loads(trace_json), sch)
    return sch


def compile_program(program: Program, workload: Matmul, target: Target) -> Artifact:
    return compile_for_cpu(program, target) if target.kind == "cpu" else compile_for_gpu(program, target)
