"""A block's product element by element, for float32 and for rows that are not whole vectors. It is slow."""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from metasched.codegen.emit import Expr, Thread, assign, cast, registers, strided, unrolled, variable, when
from metasched.codegen.packed import PackedTile
from metasched.codegen.values import global_address, load_words, wide
from metasched.kinds.grouped.spaces.mma.plan import ProductPlan, Tiling
from metasched.kinds.grouped.spaces.mma.runs import Matrix, Run, Scales, Sums, load_element, weight_row
from metasched.workload import DTYPES
from metasched.workload.formats import TILE_ROWS

# 32 columns, each with 8 threads that take turns along K. Nothing is staged.
TILING = Tiling(tiles=2, across=1, deep=8, chunk=1, stages=0)


class _Words:
    """Global memory, as the buffer that `PackedTile` reads."""

    def __init__(self, address: Expr) -> None:
        self.address = address

    def __getitem__(self, index: Expr) -> Any:
        return load_words("global", global_address(self.address, index, 4), 4)[0]


class CudaCores:
    def __init__(self, plan: ProductPlan, thread: Thread, run: Run) -> None:
        self.plan, self.thread, self.run = plan, thread, run
        # Neighbouring threads read neighbouring weights.
        self.part, self.column = thread.index % TILING.deep, thread.index // TILING.deep
        if plan.workload.layout == "nn":
            self.part, self.column = thread.index // plan.columns, thread.index % plan.columns

    def request_weights(self) -> None:
        pass

    def _weight(self, half: int, k: Expr) -> Expr:
        plan, (operand, n, depth), group = self.plan, self.plan.product, wide(self.run.group)
        row, dtype = weight_row(plan, self.run, half, self.column), plan.workload.in_type
        if packing := plan.packing:
            first = (group * n + wide(row)) // TILE_ROWS * packing.tile_words
            words = _Words(variable("tile", global_address(self.thread.addresses[operand], first, 4)))
            return variable("weight", PackedTile(packing, words, 0).weight(row % TILE_ROWS, k))
        if plan.workload.layout == "nn":
            at = Matrix(operand, n, dtype).address(self.thread, group * depth + wide(k), row)
        else:
            at = Matrix(operand, depth, dtype).address(self.thread, group * n + wide(row), k)
        return self._scaled(load_element(at, dtype), lambda scales: scales.of_column(self.column), k)

    def _scaled(self, element: Expr, first: Callable[[Scales], Expr], k: Expr) -> Expr:
        if not self.plan.workload.in_type.scaled:
            return element
        scales = Scales(self.plan, self.thread, self.run)
        scale = load_element(global_address(first(scales), k // scales.width, 4), DTYPES["float32"])
        return variable("scaled", element * scale)

    def multiply(self) -> None:
        plan, run, dtype = self.plan, self.run, self.plan.workload.in_type
        sums = registers("sums", plan.halves * plan.rows, "float32")
        starts = registers("starts", plan.rows, "uint64")
        with unrolled("row", plan.rows) as row:
            assign(starts[row], run.activations(row))
            for half in range(plan.halves):
                assign(sums[half * plan.rows + row], cast(0, "float32"))
        with strided("k", self.part, plan.product.k, TILING.deep) as k:
            weights = [self._weight(half, k) for half in range(plan.halves)]
            with unrolled("row", plan.rows) as row:
                stored = load_element(global_address(starts[row], k, dtype.size), dtype)
                activation = self._scaled(stored, lambda scales: scales.of_row(row), k)
                for half, weight in enumerate(weights):
                    total = sums[half * plan.rows + row]
                    assign(total, total + activation * weight)
        shared = Sums(plan, self.thread)
        for half in range(plan.halves):
            finish = shared.finisher(run, self.part, half, self.column)
            with unrolled("row", plan.rows) as row, when(tirx.convert(row < run.rows)):
                shared.put(0, self.part, row, half, self.column, finish(sums[half * plan.rows + row]))
