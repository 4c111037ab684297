"""CUDA cores: a tiled shared-memory schedule for any GPU, dtype, layout and shape."""

import itertools
from collections.abc import Mapping
from typing import Any

from metasched.integers import ceil_div
from metasched.kinds.matmul.spaces.invariance import OTHER_ORDER, breaks_invariance
from metasched.kinds.matmul.tir import pad_to_tiles, tile_loops
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.sampling_weights import evenly, favour_fastest
from metasched.spaces.scheduling import finish
from metasched.target import Target
from metasched.workload import Matmul

_STATIC_SHARED_BYTES = 48 << 10  # what every GPU gives a block without being asked for more
_MAX_BLOCKS = 2**31 - 1  # along x; the other grid axes stop at 65,535, so they are not used
_VECTOR_BYTES = 16


class CudaCores(Space):
    name = "cuda_cores"
    fuses = ("norm", "gate")

    def share(self, workload: Matmul, target: Target) -> float:
        """Small, because every other GPU space is faster where it applies."""
        return 0.005 if target.kind == "cuda" and not breaks_invariance(self.name, workload, target) else 0

    def sketches(self, workload: Matmul, target: Target) -> list[Sketch]:
        def sides(extent: int) -> list[int]:
            return [side for side in (8, 16, 32, 64, 128) if side == 8 or side < 2 * extent]

        estimates = []
        for rows, columns, depth in itertools.product(
            sides(workload.m), sides(workload.n), sides(workload.k)
        ):
            fixed = {"tile_rows": rows, "tile_columns": columns, "tile_depth": depth}
            if depth <= 32 and _shared_bytes(workload, fixed) <= _STATIC_SHARED_BYTES:
                waves = ceil_div(_blocks(workload, fixed), target.cores)
                step = depth * (rows * columns + 24 * (rows + columns)) + 20_000
                estimates.append((fixed, waves * ceil_div(workload.k, depth) * step))
        return [
            Sketch(
                fixed,
                {
                    "threads_down": _thread_counts(fixed["tile_rows"]),
                    "threads_across": _thread_counts(fixed["tile_columns"]),
                    "unroll": evenly((2, 8)),
                },
                weight,
            )
            # Each takes long to trace, and from sm_80 on they are hardly ever drawn.
            for fixed, weight in favour_fastest(estimates, keep=2 if target.sm >= 80 else 8, sharpness=4)
        ]

    def reject(self, workload: Matmul, target: Target, decisions: Decisions) -> str | None:
        if breaks_invariance(self.name, workload, target):
            return OTHER_ORDER
        threads = decisions["threads_down"] * decisions["threads_across"]
        sums = decisions["tile_rows"] * decisions["tile_columns"] * len(workload.weight_names) // threads
        if not 32 <= threads <= 512:
            return "a block needs a whole warp, and past 512 threads each has too few registers"
        if sums * workload.accumulator.size > 256 + 256 * (threads <= 256):
            return "the sums do not fit in registers"
        if _blocks(workload, decisions) > _MAX_BLOCKS:
            return "too many blocks"
        return None

    def schedule(self, sch: Any, workload: Matmul, target: Target, values: Mapping[str, Any]) -> None:
        rows, columns, depth = values["tile_rows"], values["tile_columns"], values["tile_depth"]
        down, across = values["threads_down"], values["threads_across"]
        blocks = pad_to_tiles(sch, workload, rows, columns, depth)
        # With K outermost in shared memory, a thread reads its rows as one vector too.
        sch.transform_layout(blocks.load_a, ("write", 0), lambda b, i, k: (b, k, i))
        b, i, j, k = sch.get_loops(blocks.product)
        block_row, i = sch.split(i, [None, rows])
        block_column, j = sch.split(j, [None, columns])
        y, i = sch.split(i, [down, None])
        x, j = sch.split(j, [across, None])
        k_tile, k = sch.split(k, [None, depth])
        k, k_unrolled = sch.split(k, [None, values["unroll"]])
        outer, pair = tile_loops(workload, b, block_row, block_column)
        sch.reorder(*outer, y, x, k_tile, k, k_unrolled, *pair, i, j)
        sch.bind(tile := sch.fuse(*outer), "blockIdx.x")
        sch.bind(y, "threadIdx.y")
        sch.bind(x, "threadIdx.x")

        for name, load in (("a", blocks.load_a), ("b", blocks.load_b)):
            sch.set_scope(load, 0, "shared")
            sch.compute_at(load, k_tile, preserve_unit_loops=True)
            first, second = sch.get_loops(load)[-2:]
            if workload.transposed(name):
                first, second = second, first
                sch.reorder(first, second)  # neighbouring threads read neighbouring addresses
            turn, load_y, load_x = sch.split(sch.fuse(first, second), [None, down, across])
            sch.bind(load_y, "threadIdx.y")
            sch.bind(load_x, "threadIdx.x")
            sch.annotate(turn, "pragma_unroll", 1)
            if workload.k_contiguous(name):
                # Such a load writes down a column, and padding spreads a column over the banks.
                sch.storage_align(load, 0, -2, 32, _VECTOR_BYTES // workload.accumulator.size)

        sch.set_scope(blocks.product, 0, "local")
        sch.reverse_compute_at(blocks.store, x, preserve_unit_loops=True)
        if workload.norm:  # the threads of a block share out its rows
            sch.set_scope(scales := sch.get_sblock("scales"), 0, "shared")
            sch.compute_at(scales, tile, preserve_unit_loops=True)
            _, row_y, row_x = sch.split(sch.get_loops(scales)[-1], [None, down, across])
            sch.set_scope(squares := sch.get_sblock("squares"), 0, "local")
            sch.compute_at(squares, row_x, preserve_unit_loops=True)
            sch.bind(row_y, "threadIdx.y")
            sch.bind(row_x, "threadIdx.x")
        for loop in (k_unrolled, *pair, i, j, *sch.get_loops(blocks.store)[-2:]):
            sch.annotate(loop, "pragma_unroll", 1)
        sch.decompose_reduction(blocks.product, k_tile)

    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program:
        return Program({name: finish(self.scheduled(workload, target, decisions))})


def _thread_counts(side: int) -> dict[int, float]:
    """Threads along one side of a tile. Four or eight elements each balance reuse against registers."""
    return {side // each: weight for each, weight in ((1, 0.2), (2, 0.4), (4, 1), (8, 1)) if side >= 2 * each}


def _blocks(workload: Matmul, fixed: Decisions) -> int:
    down, across = ceil_div(workload.m, fixed["tile_rows"]), ceil_div(workload.n, fixed["tile_columns"])
    return workload.batch * down * across


def _shared_bytes(workload: Matmul, fixed: Decisions) -> int:
    padded = sum(max(fixed[side], 32) + 4 for side in ("tile_rows", "tile_columns"))
    of_norm = fixed["tile_rows"] * workload.accumulator.size * bool(workload.norm)
    return padded * fixed["tile_depth"] * len(workload.weight_names) * workload.accumulator.size + of_norm
