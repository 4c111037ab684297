"""The output as a kernel sees it: the fused epilogue, and guarded writes to C."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from tvm import tirx
from tvm.script import tirx as script

from metasched.codegen.emit import WARP, Expr, Thread, all_of, ptx, ptx_value, strided, variable, when
from metasched.codegen.shared_tile import ROW_BYTES
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.tir_math import apply_epilogue, apply_gate
from metasched.codegen.values import (
    VECTOR_BYTES,
    GpuMath,
    global_address,
    load_words,
    pack,
    store_words,
    unpack,
    wide,
)
from metasched.integers import ceil_div
from metasched.workload import DType, Operand, Step
from metasched.workload.epilogue import Op

_DIRECT_GELU = Step(Op("gelu", lambda functions, x: functions.gelu(x)))
_TRANSPOSE = "movmatrix.sync.aligned.m8n8.trans.b16"


def can_turn(c: Operand) -> bool:
    """A lane then writes four 16-bit elements at once."""
    return c.dtype.size == 2 and c.columns % 4 == 0 and c.rows_aligned(8)


@dataclass(frozen=True)
class Epilogue:
    """All that happens between the sums and memory."""

    steps: tuple[Step, ...]
    operands: tuple[Operand, ...]  # what the steps read
    dtype: DType  # in which they are computed
    c: Operand  # where the results go
    relu_on_store: bool = False  # a last step that `steps` leaves out
    gate: str | None = None  # the activation with which pairs of sums are joined before the steps
    turned: bool = False  # under `swap_ab`, fragments are transposed in registers before they are stored

    def gated(self, gate: Expr, up: Expr) -> Expr:
        assert self.gate
        return apply_gate(self.gate, GpuMath(self.dtype), gate, up)

    def lean(self) -> Self:
        """The same in fewer instructions: gelu takes a formula of its own, and a final relu costs none."""
        steps = tuple(
            _DIRECT_GELU if step.op.name == "gelu" and self.dtype.name == "float32" else step
            for step in self.steps
        )
        if steps and steps[-1].op.name == "relu" and self.c.dtype.is_float and self.c.dtype.size == 2:
            return replace(self, steps=steps[:-1], relu_on_store=True)
        return replace(self, steps=steps)

    def pack(self, values: Sequence[Expr]) -> list[Expr]:
        """The words to store for finished values."""
        return pack(values, self.c.dtype, self.relu_on_store)


@dataclass(frozen=True)
class Output:
    """Rows and columns are the kernel's: with `swap_ab` it computes the transpose of C.

    A *run* is a few neighbouring columns of one row, and starts on a multiple of its length.
    """

    epilogue: Epilogue
    thread: Thread
    swap_ab: bool
    reach: tuple[int, int]  # the rows and columns that all tiles together cover

    def _edge(self, tile: Tile, axis: int) -> Expr:
        """Where the rows or the columns end; None if no tile reaches past that."""
        extent = self.epilogue.c.columns if axis != self.swap_ab else tile.valid_rows
        return None if isinstance(extent, int) and self.reach[axis] <= extent else extent

    def inside(self, tile: Tile, row: Expr, column: Expr) -> Expr:
        edges = zip((row, column), (self._edge(tile, 0), self._edge(tile, 1)), strict=True)
        return all_of(*(at < edge for at, edge in edges if edge is not None))

    def address(self, operand: Operand, tile: Tile, row: Expr, column: Expr) -> Expr:
        m, n = (column, row) if self.swap_ab else (row, column)
        offset = operand.offset(wide(tile.group), wide(m), wide(n))
        return global_address(self.thread.addresses[operand.name], offset, operand.dtype.size)

    def vector_length(self, operand: Operand, most: int) -> int:
        """How many elements of a run one access can take, with none of them past the edge."""
        length = 1 if self.swap_ab else min(most, VECTOR_BYTES // operand.dtype.size)
        while operand.columns % length or not operand.rows_aligned(length * operand.dtype.size):
            length //= 2
        return length

    def finish(
        self,
        tile: Tile,
        rows: Sequence[Expr],
        column: Expr,
        sums: Sequence[Sequence[Expr]],
        at_hand: Mapping[str, list[list[Expr]]] | None = None,
    ) -> list[list[Expr]]:
        """Applies the epilogue to one run in each of `rows`. An operand's runs may be `at_hand` already."""
        loaded = dict(at_hand or {})
        for operand in self.epilogue.operands:
            if operand.name not in (at_hand or {}):
                loaded[operand.name] = self.load_runs(operand, tile, rows, column, len(sums[0]))
        functions = GpuMath(self.epilogue.dtype)
        return [
            [
                apply_epilogue(
                    self.epilogue.steps, functions, total, {n: runs[r][c] for n, runs in loaded.items()}
                )
                for c, total in enumerate(run)
            ]
            for r, run in enumerate(sums)
        ]

    def load_runs(
        self, operand: Operand, tile: Tile, rows: Sequence[Expr], column: Expr, count: int
    ) -> list[list[Expr]]:
        length = self.vector_length(operand, count)
        stored = (operand.columns, operand.rows) if self.swap_ab else (operand.rows, operand.columns)

        def clamp(index: Expr, axis: int, span: int) -> Expr:
            # Reading the edge again needs no branch, and what lies past the edge is never stored.
            edge = self._edge(tile, axis)
            return index if edge is None else tirx.min(index, edge - span)

        def load_run(row: Expr) -> list[Expr]:
            run: list[Expr] = []
            for first in range(0, count if stored[1] > 1 else 1, length):
                at = self.address(operand, tile, clamp(row, 0, 1), clamp(column + first, 1, length))
                run += unpack(load_words("global", at, length * operand.dtype.size), operand.dtype, length)
            return run * (count // len(run))

        return [load_run(row) for row in rows] if stored[0] > 1 else [load_run(rows[0])] * len(rows)

    def write(self, tile: Tile, row: Expr, column: Expr, run: Sequence[Expr]) -> None:
        c = self.epilogue.c
        length = self.vector_length(c, len(run))
        for first in range(0, len(run), length):
            words = self.epilogue.pack(run[first : first + length])
            with when(self.inside(tile, row, column + first)):
                store_words(
                    "global", self.address(c, tile, row, column + first), words, length * c.dtype.size
                )

    def finish_and_write(
        self, tile: Tile, rows: Sequence[Expr], column: Expr, sums: Sequence[Sequence[Expr]]
    ) -> None:
        self.write_runs(tile, rows, column, self.finish(tile, rows, column, sums))

    def write_runs(
        self, tile: Tile, rows: Sequence[Expr], column: Expr, runs: Sequence[Sequence[Expr]]
    ) -> None:
        if self.epilogue.turned:
            for upper in range(0, len(rows), 2):
                self._write_turned(tile, rows[upper], column, [*runs[upper], *runs[upper + 1]])
            return
        for row, run in zip(rows, runs, strict=True):
            self.write(tile, row, column, run)

    def _write_turned(self, tile: Tile, row: Expr, column: Expr, fragment: Sequence[Expr]) -> None:
        """A whole warp calls this. Four lanes then write 32 bytes of a row of C, which is one sector."""
        lane, odd = self.thread.lane, self.thread.lane % 2 == 1
        upper, lower = (ptx_value(_TRANSPOSE, "uint32", word) for word in self.epilogue.pack(fragment))
        sent = tirx.Select(odd, upper, lower)
        theirs = variable("theirs", script.tvm_warp_shuffle(0xFFFFFFFF, sent, lane ^ 1, WARP, WARP))
        words = [tirx.Select(odd, theirs, upper), tirx.Select(odd, lower, theirs)]
        place = row - lane // 4 + lane % 2 * 8 + lane // 2 % 2 * 4, column - lane % 4 * 2 + lane // 4
        with when(self.inside(tile, *place)):
            store_words("global", self.address(self.epilogue.c, tile, *place), words, 8)

    def prefetch(self, tile: Tile, rows: int, columns: int, worker: Expr, workers: int) -> None:
        """Starts the epilogue's operands towards L2, so that the main loop hides their latency."""
        height, width = (columns, rows) if self.swap_ab else (rows, columns)  # as C is stored
        for operand in self.epilogue.operands:
            per_line = ROW_BYTES // operand.dtype.size
            lines = ceil_div(min(width, operand.columns), per_line)
            with strided("line", worker, min(height, operand.rows) * lines, workers) as line:
                m, n = line // lines, line % lines * per_line
                row, column = tile.row + (n if self.swap_ab else m), tile.column + (m if self.swap_ab else n)
                with when(self.inside(tile, row, column)):
                    ptx("prefetch.global.L2", self.address(operand, tile, row, column))
