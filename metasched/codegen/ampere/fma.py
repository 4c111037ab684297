"""A warp's share of a tile on the CUDA cores: each lane keeps an outer product in registers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from metasched.codegen.emit import (
    WARP,
    Expr,
    assign,
    cast,
    loop,
    ptx_value,
    registers,
    u32,
    unrolled,
    variable,
)
from metasched.codegen.output import Output
from metasched.codegen.shared_tile import SharedTile, Stage
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.values import VECTOR_BYTES, load_words, unpack


@dataclass(frozen=True)
class _Side:
    """The rows (or columns) of one lane. Every read of shared memory is a whole vector."""

    tile: SharedTile
    lanes: int
    lane: Expr
    count: int

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.tile.source.size

    @property
    def run(self) -> int:
        """How many neighbouring rows a lane owns."""
        return 1 if self.tile.k_major else self.vector

    def position(self, index: Expr) -> Expr:
        """How far the lane's `index`-th row lies from its first."""
        return index // self.run * (self.run * self.lanes) + index % self.run

    def load(self, name: str, start: Expr, k: int) -> Expr:
        """The lane's rows at one vector's worth of K, as `values[k * count + index]`."""
        dtype, vector = self.tile.source.stored.dtype, self.vector
        values = registers(name, vector * self.count, dtype.name)
        for depth in range(self.run):
            for index in range(0, self.count, self.run):
                words = load_words(
                    "shared", self.tile.moved(start, self.position(index), k + depth), VECTOR_BYTES
                )
                step = self.count if self.tile.k_major else 1
                for place, value in enumerate(unpack(words, dtype, vector)):
                    assign(values[depth * self.count + index + place * step], value)
        return values


@dataclass(frozen=True)
class FmaOrder:
    """How a warp shares out and orders its multiply-adds."""

    lanes_down: int  # the lanes form lanes_down x (32 / lanes_down)
    unroll: int  # elements of K in one pass of the inner loop
    by_column: bool  # a lane's columns are the outer loop
    serpentine: bool  # every other inner loop runs backwards
    # A vector along K puts even and odd k in different register banks, and a sum that shares its factors'
    # bank costs a cycle. With 2, each parity has sums of its own, which can lie in the other bank.
    sum_sets: int


class WarpFma:
    """Multiplies the buffers `a` and `b`, for the `shape` of the tile that starts at `corner`."""

    def __init__(
        self, stage: Stage, lane: Expr, corner: tuple[Expr, Expr], shape: tuple[int, int], order: FmaOrder
    ) -> None:
        self.order, self.dtype = order, stage.buffers["a"].source.stored.dtype
        down, across = order.lanes_down, WARP // order.lanes_down
        self.rows = _Side(stage.buffers["a"], down, lane // across, shape[0] // down)
        self.columns = _Side(stage.buffers["b"], across, lane % across, shape[1] // across)
        self.count = self.rows.count * self.columns.count
        self.sums = registers("sums", self.count * order.sum_sets, self.dtype.name)
        with unrolled("i", self.count * order.sum_sets) as index:
            assign(self.sums[index], 0)
        self.places = [
            variable("place", u32(side.tile.offset(first + side.lane * side.run, 0)))
            for side, first in zip((self.rows, self.columns), corner, strict=True)
        ]

    def multiply(
        self, addresses: Mapping[str, Expr], after_reads: Callable[[int], None] = lambda k: None
    ) -> None:
        """`after_reads` is called for each vector of K, with its place in a pass."""
        rows, columns, unroll = self.rows, self.columns, self.order.unroll
        with loop("pass", rows.tile.tile_k // unroll) as count:
            starts = [
                variable("start", side.tile.moved(addresses[name] + place, 0, count * unroll))
                for side, name, place in zip((rows, columns), "ab", self.places, strict=True)
            ]
            for first in range(0, unroll, rows.vector):
                a, b = rows.load("a", starts[0], first), columns.load("b", starts[1], first)
                after_reads(first)
                with unrolled("k", rows.vector) as k:
                    self._outer_product(a, b, k)

    def _outer_product(self, a: Expr, b: Expr, k: Expr) -> None:
        """The order decides which operands the hardware can reuse, and which meet in one register bank."""
        rows, columns, by_column = self.rows.count, self.columns.count, self.order.by_column
        slow, fast = (columns, rows) if by_column else (rows, columns)
        with unrolled("outer", slow) as outer, unrolled("inner", fast) as inner:
            if self.order.serpentine:
                inner = inner + outer % 2 * (fast - 1 - 2 * inner)
            i, j = (inner, outer) if by_column else (outer, inner)
            total = self.sums[k % self.order.sum_sets * self.count + i * columns + j]
            assign(total, total + a[k * rows + i] * b[k * columns + j])

    def fold(self) -> None:
        """Leaves the totals in the first set of sums, and in registers that a vector store may choose."""
        with unrolled("i", self.count) as index:
            total, two_sets = self.sums[index], self.order.sum_sets == 2
            assign(total, total + self.sums[self.count + index] if two_sets else self._released(total))

    def _released(self, total: Expr) -> Expr:
        """Adds zero. A vector store would otherwise tie each sum to the register bank of its own factor."""
        return ptx_value("add.rn.f32", "float32", total, cast(0, "float32")) if self.dtype.is_float else total

    def store(self, output: Output, tile: Tile) -> None:
        rows, columns = self.rows, self.columns
        mine = [tile.row + rows.lane * rows.run + rows.position(i) for i in range(rows.count)]
        with unrolled("run", columns.count // columns.run) as run:
            first = run * columns.run
            sums = [
                [self._released(self.sums[i * columns.count + first + j]) for j in range(columns.run)]
                for i in range(rows.count)
            ]
            column = tile.column + columns.lane * columns.run + columns.position(first)
            output.finish_and_write(tile, mine, column, sums)
