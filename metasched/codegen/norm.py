"""RMSNorm as the prologue of a product: a small kernel that normalises A into the workspace.

With dependent launch the product starts beside it, and requests its weights meanwhile. That hides the
norm, which every block of the product would otherwise have to repeat.
"""

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

from tvm.script import tirx as script

from metasched.codegen.emit import (
    WARP,
    Expr,
    Grid,
    Thread,
    assign,
    await_previous_kernel,
    build_kernel,
    ptx,
    strided,
    sync_block,
    u32,
    variable,
    when,
)
from metasched.codegen.tir_math import inverse_rms
from metasched.codegen.values import VECTOR_BYTES, global_address, load_words, pack, store_words, unpack, wide
from metasched.integers import round_up
from metasched.runtime.artifact import ROWS
from metasched.workload import Operand

_MOST_THREADS = 512


@dataclass(frozen=True)
class RmsNorm:
    source: Operand
    weights: Operand
    result: Operand
    epsilon: float
    run_time_rows: bool

    @property
    def _length(self) -> int:
        """The elements of one access."""
        return math.gcd(VECTOR_BYTES // self.source.dtype.size, self.source.columns, self.source.pitch)

    @property
    def _threads(self) -> int:
        return min(_MOST_THREADS, round_up(self.source.columns // self._length, WARP))

    def kernel(self, pdl: int) -> Any:
        """A block for each row."""
        shared_bytes = self._threads // WARP * self.source.dtype.accumulator.size
        grid = Grid(self.source.rows, self._threads, shared_bytes, dependent=bool(pdl))
        buffers = [self.source.name, self.weights.name, self.result.name, *[ROWS] * self.run_time_rows]
        return build_kernel(grid, buffers, [], lambda thread: self._normalise(thread, pdl))

    def _normalise(self, thread: Thread, pdl: int) -> None:
        dtype, length, columns = self.source.dtype, self._length, self.source.columns

        def address(operand: Operand, column: Expr) -> Expr:
            offset = operand.offset(0, wide(thread.block), 0) + wide(column)
            return global_address(thread.addresses[operand.name], offset, dtype.size)

        def load(operand: Operand, column: Expr) -> list[Expr]:
            return unpack(load_words("global", address(operand, column), length * dtype.size), dtype, length)

        each_access = functools.partial(
            strided, "column", thread.index * length, columns, self._threads * length
        )
        with each_access() as column:
            ptx("prefetch.global.L2", address(self.weights, column))
        # The product may start at once. It waits for this kernel, and so for the one before.
        await_previous_kernel(2 * bool(pdl))
        with when(not self.run_time_rows or thread.block < thread.rows(self.source.rows)):
            squares = variable("squares", 0, dtype.accumulator.name)
            with each_access() as column:
                assign(squares, sum((x * x for x in load(self.source, column)), squares))
            scale = variable("scale", inverse_rms(self._block_sum(thread, squares), columns, self.epsilon))
            with each_access() as column:
                pairs = zip(load(self.source, column), load(self.weights, column), strict=True)
                words = pack([x * scale * weight for x, weight in pairs], dtype)
                store_words("global", address(self.result, column), words, length * dtype.size)

    def _block_sum(self, thread: Thread, value: Expr) -> Expr:
        dtype = self.source.dtype.accumulator
        sum_over_warp(value)
        with when(thread.lane == 0):
            store_words(
                "shared", thread.shared + u32(thread.warp * dtype.size), pack([value], dtype), dtype.size
            )
        sync_block()
        places = (thread.shared + u32(warp * dtype.size) for warp in range(self._threads // WARP))
        parts = [unpack(load_words("shared", at, dtype.size), dtype, 1)[0] for at in places]
        return functools.reduce(operator.add, parts)


def sum_over_warp(value: Expr) -> None:
    """Leaves the sum of this variable over the lanes in lane 0's."""
    for distance in (16, 8, 4, 2, 1):
        assign(value, value + script.tvm_warp_shuffle_down(0xFFFFFFFF, value, distance, WARP, WARP))
