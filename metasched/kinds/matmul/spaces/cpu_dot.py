"""CPU, small M or N: dot products that run along the inputs' own rows, with nothing packed."""

import itertools
from collections.abc import Mapping
from typing import Any

from metasched.kinds.matmul.spaces.invariance import OTHER_ORDER, breaks_invariance
from metasched.kinds.matmul.tir import tile_loops
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.run_time_rows import mark_skippable
from metasched.spaces.sampling_weights import evenly, favour_fastest
from metasched.spaces.scheduling import divisors_among, finish
from metasched.target import Target
from metasched.workload import Matmul


def _lanes(workload: Matmul, target: Target) -> int:
    """The widest vector that divides K."""
    widest = target.vector_bytes // workload.accumulator.size
    return max(lanes for lanes in divisors_among(workload.k, (1, 2, 4, 8, 16)) if lanes <= widest)


class CpuDot(Space):
    name = "cpu_dot"
    fuses = ("norm", "gate")

    def share(self, workload: Matmul, target: Target) -> float:
        if breaks_invariance(self.name, workload, target):
            return 0
        along_k = all(workload.k_contiguous(name) or workload.operands[name].pitch == 1 for name in "ab")
        if target.kind != "cpu" or not along_k or not 2 <= _lanes(workload, target) < workload.k:
            return 0
        # The packed space fills its vectors from M or N, and wastes them when one is narrow.
        narrowest = min(workload.m, workload.n)
        return 4.0 if narrowest < 8 else 0.3 if narrowest <= 32 else 0

    def sketches(self, workload: Matmul, target: Target) -> list[Sketch]:
        estimates = []
        sides = (divisors_among(extent, range(1, 9)) for extent in (workload.m, workload.n))
        for rows, columns in itertools.product(*sides):
            if (
                rows * columns * len(workload.weight_names) + min(rows, columns) + 1
                <= target.vector_registers
            ):
                # Loads a multiply-add, and the wait for too few independent sums.
                cost = 2 + (rows + columns + max(0, 8 - rows * columns) / 4) / (rows * columns)
                estimates.append(({"tile_rows": rows, "tile_columns": columns}, cost))
        unrolls = evenly(divisors_among(workload.k // _lanes(workload, target), (1, 2, 4)))
        return [
            Sketch(fixed, {"unroll": unrolls}, weight) for fixed, weight in favour_fastest(estimates, 8, 4)
        ]

    def reject(self, workload: Matmul, target: Target, decisions: Decisions) -> str | None:
        return OTHER_ORDER if breaks_invariance(self.name, workload, target) else None

    def schedule(self, sch: Any, workload: Matmul, target: Target, values: Mapping[str, Any]) -> None:
        for load in ("load_a", "load_b"):
            sch.compute_inline(sch.get_sblock(load))
        product = sch.get_sblock("product")
        _, lane = sch.split(sch.get_loops(product)[-1], [None, _lanes(workload, target)])
        lanes = sch.rfactor(lane, factor_axis=3)

        b, i, j, k, lane = sch.get_loops(lanes)
        row_tile, row = sch.split(i, [None, values["tile_rows"]])
        column_tile, column = sch.split(j, [None, values["tile_columns"]])
        k, k_unrolled = sch.split(k, [None, values["unroll"]])
        # The larger input is outermost, so that it is read from memory once.
        tiles = (column_tile, row_tile) if workload.n >= workload.m else (row_tile, column_tile)
        outer, pair = tile_loops(workload, b, *tiles)
        sch.reorder(*outer, k, k_unrolled, *pair, row, column, lane)
        for block in (sch.get_sblock("product"), sch.get_sblock("store")):
            sch.reverse_compute_at(block, tiles[1], preserve_unit_loops=True)
        sch.parallel(task := sch.fuse(*outer))
        for loop in (k_unrolled, *pair, row, column):
            sch.unroll(loop)
        sch.vectorize(lane)
        sch.decompose_reduction(lanes, k)
        mark_skippable(sch, workload, task)

    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program:
        return Program({name: finish(self.scheduled(workload, target, decisions))})
