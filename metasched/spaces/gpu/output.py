"""The output as a kernel sees it: the fused epilogue, and guarded writes to C."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from metasched.integers import ceil_div
from metasched.spaces.gpu.emit import Expr, Thread, all_of, ptx, strided, when
from metasched.spaces.gpu.shared_tile import ROW_BYTES
from metasched.spaces.gpu.tile_order import Origin
from metasched.spaces.gpu.values import (
    VECTOR_BYTES,
    GpuMath,
    global_address,
    load_words,
    pack,
    store_words,
    unpack,
    wide,
)
from metasched.spaces.tir_math import apply_epilogue
from metasched.workload import Matmul, Operand


@dataclass(frozen=True)
class Output:
    """Rows and columns are the kernel's: with `swap` it computes the transpose of C.

    A *run* is a few neighbouring columns of one row, and starts on a multiple of its length.
    """

    workload: Matmul
    thread: Thread
    swap: bool
    reach: tuple[int, int]  # the rows and columns that all tiles together cover

    @property
    def extents(self) -> tuple[Expr, Expr]:
        m = self.thread.rows(self.workload.m)
        return (self.workload.n, m) if self.swap else (m, self.workload.n)

    def _has_edge(self, axis: int) -> bool:
        extent = self.extents[axis]
        return not isinstance(extent, int) or self.reach[axis] > extent

    def inside(self, row: Expr, column: Expr) -> Expr:
        return all_of(
            *(at < self.extents[axis] for axis, at in enumerate((row, column)) if self._has_edge(axis))
        )

    def address(self, operand: Operand, batch: Expr, row: Expr, column: Expr) -> Expr:
        m, n = (column, row) if self.swap else (row, column)
        offset = operand.offset(wide(batch), wide(m), wide(n))
        return global_address(self.thread.addresses[operand.name], offset, operand.dtype.size)

    def vector_length(self, operand: Operand, most: int) -> int:
        """How many elements of a run one access can take, with none of them past the edge."""
        length = 1 if self.swap else min(most, VECTOR_BYTES // operand.dtype.size)
        while operand.columns % length or not operand.rows_aligned(length * operand.dtype.size):
            length //= 2
        return length

    def finish(
        self, batch: Expr, rows: Sequence[Expr], column: Expr, sums: Sequence[Sequence[Expr]]
    ) -> list[list[Expr]]:
        """Applies the epilogue to one run in each of `rows`."""
        loaded = {
            operand.name: self._load(operand, batch, rows, column, len(sums[0]))
            for operand in self.workload.epilogue_operands
        }
        functions = GpuMath(self.workload.epilogue_type)
        return [
            [
                apply_epilogue(self.workload, functions, total, {n: runs[r][c] for n, runs in loaded.items()})
                for c, total in enumerate(run)
            ]
            for r, run in enumerate(sums)
        ]

    def _load(
        self, operand: Operand, batch: Expr, rows: Sequence[Expr], column: Expr, count: int
    ) -> list[list[Expr]]:
        length = self.vector_length(operand, count)
        stored = (operand.columns, operand.rows) if self.swap else (operand.rows, operand.columns)

        def clamp(index: Expr, axis: int, span: int) -> Expr:
            # Reading the edge again needs no branch, and what lies past the edge is never stored.
            return tirx.min(index, self.extents[axis] - span) if self._has_edge(axis) else index

        def load_run(row: Expr) -> list[Expr]:
            run: list[Expr] = []
            for first in range(0, count if stored[1] > 1 else 1, length):
                at = self.address(operand, batch, clamp(row, 0, 1), clamp(column + first, 1, length))
                run += unpack(load_words("global", at, length * operand.dtype.size), operand.dtype, length)
            return run * (count // len(run))

        return [load_run(row) for row in rows] if stored[0] > 1 else [load_run(rows[0])] * len(rows)

    def write(self, batch: Expr, row: Expr, column: Expr, run: Sequence[Expr]) -> None:
        c = self.workload.operands["c"]
        length = self.vector_length(c, len(run))
        for first in range(0, len(run), length):
            words = pack(run[first : first + length], c.dtype)
            with when(self.inside(row, column + first)):
                store_words(
                    "global", self.address(c, batch, row, column + first), words, length * c.dtype.size
                )

    def finish_and_write(
        self, batch: Expr, rows: Sequence[Expr], column: Expr, sums: Sequence[Sequence[Expr]]
    ) -> None:
        for row, run in zip(rows, self.finish(batch, rows, column, sums), strict=True):
            self.write(batch, row, column, run)

    def prefetch(self, origin: Origin, rows: int, columns: int, worker: Expr, workers: int) -> None:
        """Starts the epilogue's operands towards L2, so that the main loop hides their latency."""
        height, width = (columns, rows) if self.swap else (rows, columns)  # as C is stored
        for operand in self.workload.epilogue_operands:
            per_line = ROW_BYTES // operand.dtype.size
            lines = ceil_div(min(width, operand.columns), per_line)
            with strided("line", worker, min(height, operand.rows) * lines, workers) as line:
                m, n = line // lines, line % lines * per_line
                row, column = origin.row + (n if self.swap else m), origin.column + (m if self.swap else n)
                with when(self.inside(row, column)):
                    ptx("prefetch.global.L2", self.address(operand, origin.batch, row, column))
