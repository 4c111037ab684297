"""The ways to multiply a chunk's rows by their groups' matrices, from one float32 temporary into another.

A task takes a strip of columns through every run of the chunk. So the threads have equal work however
skewed the routing is, and one thread makes each sum, in a fixed order.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from metasched.codegen.emit import Expr, cpu_loop
from metasched.codegen.packed import PackedTile
from metasched.codegen.tir_math import widened
from metasched.integers import ceil_div
from metasched.kinds.grouped.spaces.loops import Matrix, array, i64, named, put, sizes_that_occur, tiles
from metasched.kinds.grouped.spaces.sorting import Chunk
from metasched.kinds.matmul.spaces.quantized.cpu_decode import DecodingKernel
from metasched.workload import GroupedMatmul, Matmul
from metasched.workload.formats import TILE_ROWS
from metasched.workload.routed import Product, Routed

Buffers = dict[str, Any]
Element = Callable[[Expr, Expr], Expr]


class Multiplier(Protocol):
    @property
    def lanes(self) -> int: ...

    def __call__(
        self, workload: Routed, product: Product, buffers: Buffers, chunk: Chunk, a: Matrix, c: Matrix
    ) -> None: ...


def row_tiles(rows: int) -> list[int]:
    """Most runs are short, so what is left of one gets tiles too, and not single rows."""
    return [rows, *(size for size in (4, 2, 1) if size < rows)]


@contextmanager
def strips(n: int, width: int) -> Iterator[tuple[Expr, Expr]]:
    """Each task's first column, and its columns."""
    with cpu_loop(ceil_div(n, width), T.parallel) as strip:
        yield strip * width, named(tirx.min(n - strip * width, i64(width)))


@contextmanager
def _tile(rows: int, vectors: int, lanes: int) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Unrolled, so that the sums stay in registers. Yields a row, a vector, and a lane."""
    with (
        cpu_loop(rows, T.unroll) as row,
        cpu_loop(vectors, T.unroll) as vector,
        cpu_loop(lanes, T.vectorized) as lane,
    ):
        yield row, vector, lane


def outer_products(
    shape: tuple[int, int], lanes: int, depth: Expr, left: Element, right: Element, start: Element
) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Sums `start(i, j) + left(i, k) * right(k, j)` over k for one tile, then yields i, j and the sum."""
    (rows, width), lanes = shape, min(lanes, shape[1])
    sums = Matrix(array(rows * width, on_stack=True), rows, width)
    with _tile(rows, width // lanes, lanes) as (i, vector, lane):
        sums[i, vector * lanes + lane] = start(i, vector * lanes + lane)
    with cpu_loop(depth) as k, _tile(rows, width // lanes, lanes) as (i, vector, lane):
        j = vector * lanes + lane
        sums[i, j] = left(i, k) * right(k, j) + sums[i, j]
    with _tile(rows, width // lanes, lanes) as (i, vector, lane):
        yield i, vector * lanes + lane, sums[i, vector * lanes + lane]


def column_tiles(n: int, vectors: int, lanes: int) -> Sequence[int]:
    return sizes_that_occur(n, (vectors * lanes, lanes, 1))


@dataclass(frozen=True)
class Dot:
    """For weights stored [N,K]: vectors run along K in both factors, so no weight is ever copied."""

    lanes: int
    tile_rows: int
    tile_columns: int
    strip_tiles: int

    def __call__(
        self, workload: Routed, product: Product, buffers: Buffers, chunk: Chunk, a: Matrix, c: Matrix
    ) -> None:
        name, n, k = product

        def weight(group: Expr, column: Expr, first: Expr, j: Expr, start: Expr, lane: Expr) -> Expr:
            value = widened(buffers[name][first + j * k + start + lane], workload.in_type)
            if not (isinstance(workload, GroupedMatmul) and workload.in_type.scaled):
                return value
            # No vector crosses the edge of a block of scales.
            height, width = workload.scale_height, workload.scale_width(k)
            row = group * ceil_div(n, height) + (column + j) // height
            return value * buffers["scale_b"][row * ceil_div(k, width) + start // width]

        with strips(n, self.strip_tiles * self.tile_columns) as strip, chunk.runs() as (group, *run):
            for i, rows in tiles(run[0], run[1], row_tiles(self.tile_rows)):
                for j, width in tiles(*strip, sizes_that_occur(n, (self.tile_columns, 1))):
                    first_row, weights = named(i), partial(weight, group, j, named((group * n + j) * k))
                    for row, column, total in self._sums(a, first_row, weights, (rows, width), k):
                        c[first_row + row, j + column] = total

    def _sums(
        self, a: Matrix, first_row: Expr, weight: Callable[..., Expr], shape: tuple[int, int], k: int
    ) -> Iterator[tuple[Expr, Expr, Expr]]:
        (rows, width), lanes = shape, self.lanes
        sums = array(rows * width * lanes, on_stack=True)

        def add(i: Expr, j: Expr, start: Expr, lane: Expr) -> None:
            place = (i * width + j) * lanes + lane
            put(sums, place, weight(j, start, lane) * a[first_row + i, start + lane] + sums[place])

        with _tile(rows, width, lanes) as (i, j, lane):
            put(sums, (i * width + j) * lanes + lane, 0.0)
        with cpu_loop(k // lanes) as step, _tile(rows, width, lanes) as (i, j, lane):
            add(i, j, step * lanes, lane)
        for half in (lanes >> halvings for halvings in range(1, lanes.bit_length())):
            with _tile(rows, width, half) as (i, j, lane):
                place = (i * width + j) * lanes + lane
                put(sums, place, sums[place] + sums[place + half])
        if k % lanes:
            with cpu_loop(k % lanes) as rest, _tile(rows, width, 1) as (i, j, _):
                add(i, j, k - k % lanes + rest, 0)
        with _tile(rows, width, 1) as (i, j, _):
            yield i, j, sums[(i * width + j) * lanes]


@dataclass(frozen=True)
class Outer:
    """For weights stored [K,N]. K goes by in blocks: short ones stream whole rows, long ones reuse sums."""

    lanes: int
    tile_rows: int
    tile_vectors: int
    strip_tiles: int
    block_depth: int

    def __call__(
        self, workload: Routed, product: Product, buffers: Buffers, chunk: Chunk, a: Matrix, c: Matrix
    ) -> None:
        b, (_, n, k) = buffers[product.operand], product
        width = self.strip_tiles * self.tile_vectors * self.lanes
        with strips(n, width) as strip, chunk.runs() as (group, first, count):
            with cpu_loop(count) as i, cpu_loop(strip[1]) as j:
                c[first + i, strip[0] + j] = 0.0
            with cpu_loop(ceil_div(k, self.block_depth)) as block:
                start = block * self.block_depth
                depth = named(tirx.min(k - start, i64(self.block_depth)))
                for j, columns in tiles(*strip, column_tiles(n, self.tile_vectors, self.lanes)):
                    weights = named((group * k + start) * n + j)
                    for i, rows in tiles(first, count, row_tiles(self.tile_rows)):
                        self._add_tile(a, b, c, (named(i), j, start), (rows, columns), depth, weights, n)

    def _add_tile(
        self,
        a: Matrix,
        b: Any,
        c: Matrix,
        origin: tuple[Expr, Expr, Expr],
        shape: tuple[int, int],
        depth: Expr,
        first_weight: Expr,
        pitch: int,
    ) -> None:
        row, column, start = origin
        for i, j, total in outer_products(
            shape,
            self.lanes,
            depth,
            left=lambda i, k: a[row + i, start + k],
            right=lambda k, j: b[first_weight + k * pitch + j].astype("float32"),
            start=lambda i, j: c[row + i, column + j],
        ):
            c[row + i, column + j] = total


@dataclass(frozen=True)
class Decode:
    """For packed weights: the quantised matmul's kernel, on each run in turn."""

    lanes: int
    rows: int
    panel: int

    def __call__(
        self, workload: Routed, product: Product, buffers: Buffers, chunk: Chunk, a: Matrix, c: Matrix
    ) -> None:
        b, (_, n, k) = buffers[product.operand], product
        dense = Matmul(
            *(a.rows, n, k, 1, workload.dtype, "float32", "nt"),
            lda=a.pitch,
            ldc=c.pitch,
            min_m=1,
            weights=workload.weights,
            scaling=workload.scaling or "tensor",
        )
        kernel = DecodingKernel(
            dense, {"a": a.buffer}, c.buffer, chunk.rows, self.panel, self.rows, self.lanes
        )
        kernel.prepare()
        with cpu_loop(n // TILE_ROWS, T.parallel) as index, chunk.runs() as (group, first, count):
            tile = PackedTile(kernel.packing, b, group * (n // TILE_ROWS) + index)
            kernel.multiply_tile(tile, index, first, count)
