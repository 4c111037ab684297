"""A warp's share of a tile on the CUDA cores: each lane keeps an outer product in registers."""

from dataclasses import dataclass

from metasched.spaces.async_copy.plan import Plan
from metasched.spaces.gpu.emit import (
    WARP,
    Expr,
    Thread,
    assign,
    cast,
    loop,
    ptx_value,
    registers,
    u32,
    unrolled,
    variable,
)
from metasched.spaces.gpu.output import Output
from metasched.spaces.gpu.shared_tile import SharedTile
from metasched.spaces.gpu.tile_order import Origin
from metasched.spaces.gpu.values import VECTOR_BYTES, load_words, unpack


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
        """Neighbouring rows that a lane owns."""
        return 1 if self.tile.source.k_major else self.vector

    def position(self, index: Expr) -> Expr:
        """Of the lane's `index`-th row, from its first."""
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
                step = self.count if self.tile.source.k_major else 1
                for place, value in enumerate(unpack(words, dtype, vector)):
                    assign(values[depth * self.count + index + place * step], value)
        return values


class WarpFma:
    def __init__(self, plan: Plan, thread: Thread, corner: tuple[Expr, Expr]) -> None:
        self.plan = plan
        down, across = plan.lanes_down, WARP // plan.lanes_down
        self.rows = _Side(plan.tiles[0], down, thread.lane // across, plan.warp_rows // down)
        self.columns = _Side(plan.tiles[1], across, thread.lane % across, plan.warp_columns // across)
        self.sums = registers("sums", self.rows.count * self.columns.count, plan.workload.accumulator.name)
        with unrolled("i", self.rows.count * self.columns.count) as index:
            assign(self.sums[index], 0)
        self.places = [
            variable("place", u32(side.tile.offset(first + side.lane * side.run, 0)))
            for side, first in zip((self.rows, self.columns), corner, strict=True)
        ]

    def multiply(self, memories: list[Expr]) -> None:
        rows, columns, unroll = self.rows, self.columns, self.plan.unroll
        with loop("pass", rows.tile.depth // unroll) as count:
            starts = [
                variable("start", side.tile.moved(memory + place, 0, count * unroll))
                for side, memory, place in zip((rows, columns), memories, self.places, strict=True)
            ]
            for first in range(0, unroll, rows.vector):
                a, b = rows.load("a", starts[0], first), columns.load("b", starts[1], first)
                with unrolled("k", rows.vector) as k:
                    self._outer_product(a, b, k)

    def _outer_product(self, a: Expr, b: Expr, k: Expr) -> None:
        """The order decides which operands the hardware can reuse, and which meet in one register bank."""
        rows, columns, by_column = self.rows.count, self.columns.count, self.plan.by_column
        slow, fast = (columns, rows) if by_column else (rows, columns)
        with unrolled("outer", slow) as outer, unrolled("inner", fast) as inner:
            if self.plan.serpentine:
                inner = inner + outer % 2 * (fast - 1 - 2 * inner)
            i, j = (inner, outer) if by_column else (outer, inner)
            total = self.sums[i * columns + j]
            assign(total, total + a[k * rows + i] * b[k * columns + j])

    def _released(self, total: Expr) -> Expr:
        """Adds zero. A vector store would otherwise tie each sum to the register bank of its own factor."""
        is_float = self.plan.workload.accumulator.is_float
        return ptx_value("add.rn.f32", "float32", total, cast(0, "float32")) if is_float else total

    def store(self, output: Output, origin: Origin) -> None:
        rows, columns = self.rows, self.columns
        mine = [origin.row + rows.lane * rows.run + rows.position(i) for i in range(rows.count)]
        with unrolled("run", columns.count // columns.run) as run:
            first = run * columns.run
            sums = [
                [self._released(self.sums[i * columns.count + first + j]) for j in range(columns.run)]
                for i in range(rows.count)
            ]
            column = origin.column + columns.lane * columns.run + columns.position(first)
            output.finish_and_write(origin.batch, mine, column, sums)
