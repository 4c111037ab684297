"""What a block works on, and how its sums become results. The multiplying in between is somebody else's."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from metasched.codegen.emit import Expr, Thread, i32, strided, sync_block, u32, variable, when
from metasched.codegen.tir_math import widened
from metasched.codegen.values import GpuMath, global_address, load_words, pack, store_words, unpack, wide
from metasched.integers import ceil_div
from metasched.kinds.grouped.gating import gated
from metasched.kinds.grouped.spaces.mma.plan import ProductPlan
from metasched.workload import DTYPES, DType, Experts, GroupedMatmul

_SUMS = DTYPES["float32"]


@dataclass(frozen=True)
class Matrix:
    """Dense rows in an operand, or `offset` bytes into the workspace."""

    buffer: str
    columns: int
    dtype: DType
    offset: int = 0

    def address(self, thread: Thread, row: Expr, column: Expr = 0) -> Expr:
        start = global_address(thread.addresses[self.buffer], self.offset, 1)
        return global_address(start, wide(row) * self.columns + wide(column), self.dtype.size)


@dataclass(frozen=True)
class Run:
    """`rows` rows of one group from `first` on, and the first of the block's columns."""

    group: Expr
    column: Expr
    first: Expr
    rows: Expr
    activations: Callable[[Expr], Expr]  # the address of its i-th row. Any i is safe
    active: Expr = True  # if not, nothing is read and the sums count as zeros
    weight: Expr = None  # multiplies its results


class Multiplier(Protocol):
    """A thread's part in a block's product. It ends with `Sums.put` for each of its sums."""

    def __init__(self, plan: ProductPlan, thread: Thread, run: Run) -> None:
        """Reads no activations."""

    def request_weights(self) -> None:
        """May be called first, while the activations are not yet ready."""

    def multiply(self) -> None: ...


def weight_row(plan: ProductPlan, run: Run, half: int, column: Expr) -> Expr:
    """A row of the group's matrix. Past the last it is read again, for sums that are never stored."""
    row = run.column + column
    return half * plan.half_n + (tirx.min(row, plan.half_n - 1) if plan.half_n % plan.columns else row)


def load_element(address: Expr, dtype: DType, space: str = "global") -> Expr:
    """In float32."""
    words = load_words(space, address, dtype.size)
    if dtype.scaled:
        return variable("element", widened(words[0], dtype))
    return variable("element", unpack(words, dtype, 1)[0])


class Scales:
    """The addresses of the first scales along K, for fp8 inputs. Any row and any column is safe."""

    def __init__(self, plan: ProductPlan, thread: Thread, run: Run) -> None:
        assert isinstance(plan.workload, GroupedMatmul)
        self.plan, self.thread, self.run, self.workload = plan, thread, run, plan.workload
        self.width = self.workload.scale_width(self.workload.k)
        self.blocks = ceil_div(self.workload.k, self.width)

    def of_row(self, row: Expr) -> Expr:
        own = self.run.first + tirx.min(row, self.run.rows - 1)
        return Matrix("scale_a", self.blocks, _SUMS).address(
            self.thread, 0 if self.workload.scaling == "tensor" else own
        )

    def of_column(self, column: Expr) -> Expr:
        height = self.workload.scale_height
        own = wide(weight_row(self.plan, self.run, 0, column) // height)
        row = wide(self.run.group) * ceil_div(self.workload.n, height) + own
        return Matrix("scale_b", self.blocks, _SUMS).address(self.thread, row)


class Sums:
    """The sums meet in shared memory, where K's parts are added and a row's columns become neighbours."""

    def __init__(self, plan: ProductPlan, thread: Thread) -> None:
        self.plan, self.thread = plan, thread

    def _address(self, team: Expr, part: Expr, row: Expr, column: Expr) -> Expr:
        plan = self.plan
        offset = team * plan.team_bytes + (part * plan.rows + row) * plan.sum_row_bytes + 4 * column
        return self.thread.shared + u32(offset)

    def finisher(self, run: Run, part: Expr, half: int, column: Expr) -> Callable[[Expr], Expr]:
        """What becomes of a column's sums. Its bias is loaded now, so that the main loop hides the wait."""
        plan, name, bias = self.plan, f"{self.plan.product.operand}_bias", None
        if name in plan.workload.operands:
            dtype, row = plan.workload.in_type, weight_row(plan, run, half, column)
            at = Matrix(name, plan.product.n, dtype).address(self.thread, run.group, row)
            bias = load_words("global", at, dtype.size)

        def finish(total: Expr) -> Expr:
            zero = tirx.const(0, "float32")
            if bias:
                total = total + tirx.Select(
                    tirx.convert(part == 0), unpack(bias, plan.workload.in_type, 1)[0], zero
                )
            return total if run.weight is None else tirx.Select(run.active, total * run.weight, zero)

        return finish

    def put(self, team: Expr, part: Expr, row: Expr, half: int, column: Expr, total: Expr) -> None:
        at = self._address(team, part, row, half * self.plan.columns + column)
        store_words("shared", at, pack([total], _SUMS), 4)

    def _total(self, row: Expr, column: Expr, count: int) -> list[Expr]:
        """In a fixed order, so results repeat exactly."""
        plan, first = self.plan, variable("first", self._address(0, 0, row, column))
        offsets = (
            team * plan.team_bytes + part * plan.rows * plan.sum_row_bytes
            for team in range(plan.teams)
            for part in range(plan.tiling.deep)
        )
        parts = [unpack(load_words("shared", first + u32(at), 4 * count), _SUMS, count) for at in offsets]
        return [variable("total", functools.reduce(operator.add, each)) for each in zip(*parts, strict=True)]

    def store(self, into: Matrix, run: Run) -> None:
        plan, workload, pair = self.plan, self.plan.workload, 1 + self.plan.interleaved
        length = 4 // pair
        while into.columns % length:
            length //= 2
        vectors = plan.columns // pair // length
        sync_block()
        with strided("at", self.thread.index, run.rows * vectors, plan.threads) as at:
            row, own = i32(u32(at) // u32(vectors)), i32(u32(at) % u32(vectors)) * length
            column = run.column // pair + own
            with when(plan.half_n % plan.columns == 0 or column < into.columns):
                values = self._total(row, pair * own, pair * length)
                if plan.gated and isinstance(workload, Experts):
                    gates, ups = values[::2], values[1::2]
                    if not plan.interleaved:
                        gates, ups = values, self._total(row, plan.columns + own, length)
                    values = [
                        gated(workload.gate, GpuMath(_SUMS), *each) for each in zip(gates, ups, strict=True)
                    ]
                at_row = into.address(self.thread, run.first + row, column)
                store_words("global", at_row, pack(values, into.dtype), length * into.dtype.size)
