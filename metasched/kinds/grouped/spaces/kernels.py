"""Whole CPU kernels. They sort, gather and scatter; a `Multiplier` does the products in between."""

from collections.abc import Callable
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from metasched.codegen.emit import Expr, cast, cpu_loop
from metasched.codegen.parameters import with_pointer_parameters
from metasched.codegen.tir_math import TirMath, widened
from metasched.integers import ceil_div
from metasched.kinds.grouped.gating import gated
from metasched.kinds.grouped.spaces.loops import (
    Matrix,
    columns,
    i64,
    named,
    sizes_that_occur,
    tiles,
    worth_threads,
)
from metasched.kinds.grouped.spaces.products import (
    Buffers,
    Multiplier,
    column_tiles,
    outer_products,
    row_tiles,
)
from metasched.kinds.grouped.spaces.sorting import bounds_of, chunks, sort_by_expert
from metasched.kinds.grouped.tir import parameters
from metasched.workload import DTYPES, Experts, GroupedMatmul
from metasched.workload.routed import Routed

_SCATTER_COLUMNS = 128  # of one task: whole cache lines, so that no two threads write to one


_MATH = TirMath(DTYPES["float32"])


def function_of(workload: Routed, emit: Callable[[Buffers, Expr], None]) -> Any:
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_attr({"tirx.noalias": True})
        emit(*parameters(workload))
    return with_pointer_parameters(builder.get())


def _store(workload: Routed, buffers: Buffers, at: Expr, value: Expr) -> None:
    T.buffer_store(buffers[workload.output.name], _MATH.for_store(value, workload.output.dtype), [at])


def grouped_rows(workload: GroupedMatmul, multiply: Multiplier, size: int, buffers: Buffers, m: Expr) -> None:
    n, k, lanes = workload.n, workload.k, multiply.lanes
    bounds, a, c = (
        bounds_of(buffers["ends"], workload.groups, m),
        Matrix.allocate(size, k),
        Matrix.allocate(size, n),
    )
    with chunks(bounds, workload.groups, size) as chunk:
        with cpu_loop(chunk.rows, worth_threads(size * k)) as i:
            for j in columns(k, lanes):
                a[i, j] = widened(buffers["a"][(chunk.first + i) * k + j], workload.in_type)
            if workload.in_type.scaled:
                width = workload.scale_width(k)
                row = 0 if workload.scaling == "tensor" else chunk.first + i
                with cpu_loop(k) as j:
                    a[i, j] = a[i, j] * buffers["scale_a"][row * ceil_div(k, width) + j // width]
        multiply(workload, workload.products[0], buffers, chunk, a, c)
        with cpu_loop(chunk.rows, worth_threads(size * n)) as i:
            for j in columns(n, lanes):
                _store(workload, buffers, (chunk.first + i) * n + j, c[i, j])
    last = named(bounds[i64(workload.groups)])
    with cpu_loop((m - last) * n) as at:  # the rows of no group
        _store(workload, buffers, last * n + at, cast(0, "float32"))


def weight_gradient(
    workload: GroupedMatmul, lanes: int, tile: tuple[int, int], strip: int, buffers: Buffers, m: Expr
) -> None:
    """Layout `tn`. A task takes `strip` tiles' rows of every group's matrix; `tile` is rows and vectors."""
    n, k, height = workload.n, workload.k, strip * tile[0]
    bounds = bounds_of(buffers["ends"], workload.groups, m)

    def emit_tile(
        group: Expr, first: Expr, count: Expr, row: Expr, column: Expr, shape: tuple[int, int]
    ) -> None:
        for i, j, total in outer_products(
            shape,
            lanes,
            count,
            left=lambda i, r: buffers["a"][(first + r) * n + row + i].astype("float32"),
            right=lambda r, j: buffers["b"][(first + r) * k + column + j].astype("float32"),
            start=lambda i, j: 0.0,
        ):
            _store(workload, buffers, (group * n + row + i) * k + column + j, total)

    with cpu_loop(ceil_div(n, height) * workload.groups, T.parallel) as task:
        top, group = named(task // workload.groups * height), named(task % workload.groups)
        first, rows = named(bounds[group]), named(tirx.min(n - top, i64(height)))
        count = named(bounds[group + 1] - first)
        for j, width in tiles(i64(0), i64(k), column_tiles(k, tile[1], lanes)):
            for i, size in tiles(top, rows, sizes_that_occur(n, row_tiles(tile[0]))):
                emit_tile(group, first, count, i, j, (size, width))


def experts_layer(workload: Experts, multiply: Multiplier, size: int, buffers: Buffers, tokens: Expr) -> None:
    """A token's results are added in the order of its experts' numbers, whatever the threads do."""
    hidden, inner, top_k, lanes = workload.hidden, workload.inner, workload.top_k, multiply.lanes
    first, second = workload.products
    order = sort_by_expert(buffers["ids"], workload.experts, tokens * top_k, workload.slots)
    # `outer` holds a chunk's inputs, and then its results.
    outer, gate_up, activations = (Matrix.allocate(size, width) for width in (hidden, 2 * inner, inner))
    total, over_tokens = Matrix.allocate(workload.tokens, hidden), worth_threads(workload.tokens * hidden)

    def biased(sums: Matrix, product: int, expert: Expr, i: Expr, j: Expr) -> Expr:
        name, n, _ = workload.products[product]
        if not workload.bias:
            return sums[i, j]
        return sums[i, j] + buffers[f"{name}_bias"][expert * n + j].astype("float32")

    with cpu_loop(tokens, over_tokens) as token:
        for j in columns(hidden, lanes):
            total[token, j] = 0.0
    with chunks(order.bounds, workload.experts, size) as chunk:

        def routed(i: Expr) -> tuple[Expr, Expr, Expr]:
            slot = named(i64(order.slots[chunk.first + i]))
            return slot, named(slot // top_k), named(i64(order.experts[slot]))

        with cpu_loop(chunk.rows, worth_threads(size * hidden)) as i:
            _, token, _ = routed(i)
            for j in columns(hidden, lanes):
                outer[i, j] = buffers["x"][token * hidden + j]
        multiply(workload, first, buffers, chunk, outer, gate_up)
        with cpu_loop(chunk.rows, worth_threads(4 * size * inner)) as i:
            *_, expert = routed(i)
            for j in columns(inner, lanes):
                places = (2 * j, 2 * j + 1) if workload.interleaved else (j, inner + j)
                gate, up = (biased(gate_up, 0, expert, i, place) for place in places)
                activations[i, j] = gated(workload.gate, _MATH, gate, up)
        multiply(workload, second, buffers, chunk, activations, outer)
        with cpu_loop(ceil_div(hidden, _SCATTER_COLUMNS), worth_threads(size * hidden)) as strip:
            left = strip * _SCATTER_COLUMNS
            width = named(tirx.min(hidden - left, i64(_SCATTER_COLUMNS)))
            with cpu_loop(chunk.rows) as i:
                slot, token, expert = routed(i)
                weight = named(buffers["routing_weights"][slot])
                for start, count in tiles(left, width, sizes_that_occur(hidden, (lanes, 1))):
                    with cpu_loop(count, T.vectorized) as lane:
                        j = start + lane
                        total[token, j] = weight * biased(outer, 1, expert, i, j) + total[token, j]
    with cpu_loop(tokens, over_tokens) as token:
        for j in columns(hidden, lanes):
            _store(workload, buffers, token * hidden + j, total[token, j])
