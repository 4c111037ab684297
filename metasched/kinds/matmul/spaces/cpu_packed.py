"""CPU: packed panels, a register tile, cache blocks and one task a block.

One operand is read as vectors (the *columns* of a tile) and the other one element at a time (its
*rows*). With `swap`, A gives the vectors, which suits a small M or a B that is stored transposed.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from metasched.integers import ceil_div, round_up
from metasched.kinds.matmul.tir import pad_to_tiles, tile_loops
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.run_time_rows import mark_skippable
from metasched.spaces.sampling_weights import favour_fastest
from metasched.spaces.scheduling import divisors_among, finish
from metasched.target import Target
from metasched.workload import Matmul

# Two multiply-add units with a latency of four cycles need eight independent sums to stay busy.
_SUMS_IN_FLIGHT = 8


class CpuPacked(Space):
    name = "cpu_packed"
    fuses = ("norm", "gate")

    def share(self, workload: Matmul, target: Target) -> float:
        return float(target.kind == "cpu")

    def sketches(self, workload: Matmul, target: Target) -> list[Sketch]:
        estimates = ((fixed, _cycles(workload, target, fixed)) for fixed in _structures(workload, target))
        return [
            Sketch(fixed, _block_choices(workload, target, fixed), weight)
            for fixed, weight in favour_fastest(estimates, keep=32, sharpness=12)
        ]

    def schedule(self, sch: Any, workload: Matmul, target: Target, values: Mapping[str, Any]) -> None:
        swap, depth = values["swap"], values["block_depth"]
        rows, columns = values["tile_rows"], values["tile_columns"]
        lanes = min(columns, _lanes(workload, target))
        blocks = pad_to_tiles(sch, workload, *((columns, rows) if swap else (rows, columns)), depth)
        product = blocks.product
        load_rows, load_columns = (blocks.load_b, blocks.load_a) if swap else (blocks.load_a, blocks.load_b)
        row_input, column_input = "ba" if swap else "ab"
        if values["pack_columns"]:
            # A panel holds one tile's columns for every k, in the order in which they are read.
            sch.transform_layout(
                load_columns,
                ("write", 0),
                (lambda b, i, k: (b, i // columns, k, i % columns))
                if swap
                else (lambda b, k, j: (b, j // columns, k, j % columns)),
            )
        if values["pack_rows"] and swap and workload.k_contiguous(row_input):
            sch.transform_layout(load_rows, ("write", 0), lambda b, k, j: (b, j, k))

        b, i, j, k = sch.get_loops(product)
        row_tiles, row = sch.split(j if swap else i, [None, rows])
        column_tiles, vector, lane = sch.split(i if swap else j, [None, columns // lanes, lanes])
        row_block, row_tile = sch.split(row_tiles, [None, values["block_tiles"]])
        column_block, panel = sch.split(column_tiles, [None, values["block_panels"]])
        whole_k = depth >= workload.k
        *k_block, k = [k] if whole_k else sch.split(k, [None, depth])
        k, k_unrolled = sch.split(k, [None, values["unroll"]])
        outer, pair = tile_loops(workload, b, column_block, row_block)
        sch.reorder(*outer, *k_block, row_tile, panel, *pair, k, k_unrolled, row, vector, lane)
        task = sch.fuse(*outer)

        for load, source, packed, place in (
            (load_columns, column_input, values["pack_columns"], task if whole_k else k_block[0]),
            (load_rows, row_input, values["pack_rows"], row_tile),
        ):
            if packed:
                sch.compute_at(load, place, preserve_unit_loops=True)
            else:
                sch.compute_inline(load)
                continue
            first, second = sch.get_loops(load)[-2:]
            across, along_k = (first, second) if source == "a" else (second, first)
            if load is load_columns:
                _copy_panels(sch, across, along_k, columns, lanes, workload.k_contiguous(source))
            elif workload.k_contiguous(source):
                sch.reorder(across, along_k)
                sch.vectorize(sch.split(along_k, [None, _lanes(workload, target)])[1])
            else:
                sch.reorder(along_k, across)

        # With K in one block a tile is final at once, and goes from registers straight to C.
        sch.reverse_compute_at(blocks.store, panel if whole_k else task, preserve_unit_loops=True)
        store_row, store_column = sch.get_loops(blocks.store)[-2:]
        if swap:
            sch.vectorize(sch.split(store_column, [None, min(rows, lanes)])[1])
        else:
            store_vector, store_lane = sch.split(store_column, [None, lanes])
            sch.vectorize(store_lane)
            if whole_k and not workload.steps:
                sch.unroll(store_row)
                sch.unroll(store_vector)
        if swap:
            sch.transform_layout(product, ("write", 0), lambda b, i, j: (b, j, i))

        sch.parallel(task)
        for loop in (k_unrolled, row, vector):
            sch.unroll(loop)
        sch.vectorize(lane)
        sch.decompose_reduction(product, k if whole_k else k_block[0])
        mark_skippable(sch, workload, task, panel if swap else row_tile)

    def features(self, workload: Matmul, target: Target, decisions: Decisions) -> dict[str, float]:
        height, width = _extents(workload, decisions["swap"])
        rows, columns = (
            decisions["tile_rows"] * decisions["block_tiles"],
            decisions["tile_columns"] * decisions["block_panels"],
        )
        tasks = workload.batch * ceil_div(height, rows) * ceil_div(width, columns)
        balance = workload.batch * height * width / (round_up(tasks, target.cores) * rows * columns)
        least = workload.m * workload.n * workload.k / (2 * _lanes(workload, target))
        return {
            "estimate": math.log(_cycles(workload, target, decisions) / least),
            "balance": balance,
            "registers": decisions["tile_rows"]
            * ceil_div(decisions["tile_columns"], _lanes(workload, target)),
            "panels_in_l2": columns
            * decisions["block_depth"]
            * workload.accumulator.size
            / target.cache_bytes,
            "panel_reuse": math.log2(rows),
            "row_reuse": math.log2(columns),
        }

    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program:
        return Program({name: finish(self.scheduled(workload, target, decisions))})


def _copy_panels(sch: Any, across: Any, along_k: Any, columns: int, lanes: int, transposing: bool) -> None:
    panel, vector, lane = sch.split(across, [None, columns // lanes, lanes])
    if transposing:
        sch.reorder(panel, vector, along_k, lane)  # few source rows at a time, so that they stay in L1
    else:
        sch.reorder(along_k, panel, vector, lane)
    sch.vectorize(lane)


def _lanes(workload: Matmul, target: Target) -> int:
    return target.vector_bytes // workload.accumulator.size


def _extents(workload: Matmul, swap: int) -> tuple[int, int]:
    return (workload.n, workload.m) if swap else (workload.m, workload.n)


def _structures(workload: Matmul, target: Target) -> Iterator[dict[str, int]]:
    lanes = _lanes(workload, target)
    widened = workload.in_type != workload.accumulator
    for swap in (0, 1) if workload.m > 1 else (0,):
        height, width = _extents(workload, swap)
        narrow = 1 << (width - 1).bit_length()
        widths = [narrow] if narrow <= lanes else [lanes * v for v in (1, 2, 3, 4, 5, 6, 8)]
        for columns, rows in itertools.product(widths, (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)):
            vectors = ceil_div(columns, lanes)
            # The sums, one row of column vectors and one broadcast value must all stay in registers.
            if (
                (rows + 1) * vectors + 1 > target.vector_registers
                or rows > height
                or columns >= width + lanes
            ):
                continue
            for depth in _depths(workload, target, columns):
                ragged_k = workload.k % depth != 0
                scattered = workload.k_contiguous("a" if swap else "b")
                # Only a packed copy can hold the zeros that fill an edge tile.
                for pack_rows, pack_columns in itertools.product(
                    (1,) if height % rows or ragged_k or widened else (0, 1),
                    (1,) if width % columns or ragged_k or scattered else (0, 1),
                ):
                    yield {
                        "swap": swap,
                        "tile_rows": rows,
                        "tile_columns": columns,
                        "block_depth": depth,
                        "pack_rows": pack_rows,
                        "pack_columns": pack_columns,
                    }


def _depths(workload: Matmul, target: Target, columns: int) -> list[int]:
    """K whole where a panel of it fits L2, and in even blocks of about 512 where K is long."""
    depths = [workload.k] if workload.k * columns * workload.accumulator.size <= target.cache_bytes else []
    if workload.k >= 1024 or not depths:
        least = ceil_div(workload.k, 512)
        blocks = next((count for count in range(least, 2 * least) if workload.k % count == 0), least)
        depths.append(ceil_div(workload.k, blocks))
    return sorted(set(depths))


def _cycles(workload: Matmul, target: Target, fixed: Decisions) -> float:
    lanes, size = _lanes(workload, target), workload.accumulator.size
    height, width = _extents(workload, fixed["swap"])
    rows, columns, depth = fixed["tile_rows"], fixed["tile_columns"], fixed["block_depth"]
    vectors, k = ceil_div(columns, lanes), workload.k
    row_input, column_input = "ba" if fixed["swap"] else "ab"
    # A step is bound by its multiply-adds, by its loads, or by the 32 bytes a cycle that L2 gives.
    step = max(max(rows * vectors, _SUMS_IN_FLIGHT) / 2, (rows + vectors) / 2, columns * size / 32)
    step += 0.04 * (rows + vectors)
    if not fixed["pack_columns"] and depth * width * size > 32 << 10 and width > columns:
        step *= 1.25  # strided rows crowd into few cache sets
    if not fixed["pack_rows"] and not workload.k_contiguous(row_input):
        step *= 1.25
    tile = k * step + (20 + rows * vectors) * ceil_div(k, depth) + fixed["swap"] * rows * columns
    total = ceil_div(height, rows) * ceil_div(width, columns) * tile
    if fixed["pack_columns"]:
        total += round_up(width, columns) * k * (1 if workload.k_contiguous(column_input) else 3 / lanes)
    # Rows come from beyond L2 once for every block of panels that fits in it.
    passes = ceil_div(width, max(columns, target.cache_bytes // 2 // (depth * size)))
    copy = (2 / lanes if workload.k_contiguous(row_input) else 1) if fixed["pack_rows"] else 0
    return float(total + passes * height * k * (copy + 0.5 / lanes))


def _block_choices(workload: Matmul, target: Target, fixed: Decisions) -> dict[str, dict[int, float]]:
    height, width = _extents(workload, fixed["swap"])
    rows, columns, depth = fixed["tile_rows"], fixed["tile_columns"], fixed["block_depth"]
    tiles, panels, size = ceil_div(height, rows), ceil_div(width, columns), workload.accumulator.size
    most_panels = max(1, target.cache_bytes * 3 // 4 // (depth * columns * size))
    panel_counts = {ceil_div(panels, ceil_div(panels, n)) for n in (1, 2, 3, 4, 6, 8, 16) if n <= most_panels}
    # A block of partial sums is kept while K goes by in blocks, so it must not grow with M.
    most_tiles = tiles if depth >= workload.k else ceil_div(1024, rows)
    cuts = {1, 2, 4, target.cores, ceil_div(target.cores, workload.batch * panels)}
    tile_counts = {ceil_div(tiles, ceil_div(tiles, most_tiles) * cut) for cut in cuts}

    def cycles(block_tiles: int, block_panels: int) -> float:
        tasks = workload.batch * ceil_div(tiles, block_tiles) * ceil_div(panels, block_panels)
        # Every task packs its own panels and reads its own rows.
        overhead = 1 + 3 / (block_tiles * rows) + 4 / (block_panels * columns)
        return ceil_div(tasks, target.cores) * block_tiles * block_panels * overhead

    by_tiles = ((n, min(cycles(n, other) for other in panel_counts)) for n in sorted(tile_counts))
    by_panels = ((n, min(cycles(other, n) for other in tile_counts)) for n in sorted(panel_counts))
    return {
        "block_tiles": dict(favour_fastest(by_tiles, keep=4, sharpness=20)),
        "block_panels": dict(favour_fastest(by_panels, keep=5, sharpness=10)),
        "unroll": {count: 1.0 for count in divisors_among(depth, (1, 2, 4)) if count == 1 or count < depth},
    }
