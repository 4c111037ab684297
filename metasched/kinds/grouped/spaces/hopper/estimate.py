"""A rough time for a grouped product's kernel on the workload's routing. It weights the sampling.

Times are cycles and rates are bytes a cycle. The constants are rounded from trials on an H100 and an H200.
"""

import functools
from collections import Counter

import numpy as np

from metasched.codegen.hopper.pipeline import WGMMA_ROWS
from metasched.codegen.shared_tile import ROW_BYTES
from metasched.integers import ceil_div
from metasched.kinds.grouped.spaces.hopper.plan import Plan
from metasched.spaces.sampling_weights import slowest
from metasched.workload.routed import Routed

LAUNCH_CYCLES = 3000
MEMORY_RATE = 2500  # of the whole device
L2_RATE = 70  # into one multiprocessor, while all are loading
STORE_RATE = 40
_LOAD_LATENCY, _TILE_LATENCY, _SHORTEST_STEP = 1400, 400, 150
_GATHER_CYCLES = 7  # for 128 bytes of one row
_QUANTILES = 16


@functools.lru_cache(maxsize=64)
def group_sizes(workload: Routed) -> dict[int, float]:
    """Typical numbers of rows in a group that has any, and how many groups each stands for."""
    chances = np.tile(workload.chances, ceil_div(1024, workload.group_count))
    drawn = np.random.default_rng(0).binomial(workload.rows[-1], chances)
    sizes, found = np.sort(drawn[drawn > 0] if drawn.any() else np.ones(1)), Counter[int]()
    # Parts with equal shares of the rows, so that a few large groups are not lost among many small ones.
    parts = (sizes.cumsum() - 1) * _QUANTILES // sizes.sum()
    for part in np.unique(parts):
        found[round(sizes[parts == part].mean())] += int((parts == part).sum())
    return {size: count * workload.busy_groups / len(sizes) for size, count in found.items()}


def runs(workload: Routed, tile_columns: int, cluster_columns: int) -> list[tuple[float, float]]:
    """Typical lengths of a run, and how many clusters' runs each stands for."""
    parts = (
        (size, count, ceil_div(size, tile_columns * cluster_columns))
        for size, count in group_sizes(workload).items()
    )
    return [(size / (cut * cluster_columns), count * cut) for size, count, cut in parts]


def estimated_cycles(plan: Plan) -> float:
    product, workload = plan.product, plan.product.workload
    found = runs(workload, plan.tile_columns, plan.cluster_columns)
    count = sum(share for _, share in found)
    tile = sum(share * _tile_cycles(plan, rows) for rows, share in found) / count
    waves = count * plan.tiling.weight_tiles / (plan.target.cores // plan.cluster)
    memory = product.weights.data_bytes * workload.busy_groups / workload.group_count
    # Blocks that need the same weights drift apart, so some of them find those gone from L2.
    memory *= 1 + min(count / workload.busy_groups - 1, 1) / 6
    memory *= 1 + 0.015 / plan.slabs + 0.005 * plan.blocks_per_sm  # memory prefers few, long streams
    memory += product.source.stored.data_bytes + product.output.stored.data_bytes
    # The last wave may leave most multiprocessors idle, and a few cannot draw all that memory can give.
    whole, last = divmod(waves, 1)
    streaming = memory / MEMORY_RATE / waves
    return LAUNCH_CYCLES + whole * slowest(tile, streaming) + slowest(tile * (last > 0.01), last * streaming)


def _tile_cycles(plan: Plan, rows: float) -> float:
    """With two blocks on a multiprocessor, half of what a tile takes."""
    product, tile_m = plan.product, plan.layout.tile_m
    width = next((each for each in plan.instruction_widths if each >= rows), plan.tile_columns)
    instructions = 4 * plan.slabs * tile_m // WGMMA_ROWS
    run_bytes = (
        (rows if product.gather else ceil_div(int(rows + 0.99), plan.box_rows) * plan.box_rows)
        * ROW_BYTES
        * plan.slabs
    )
    loaded = plan.weight_bytes + run_bytes
    fetching = (
        (plan.weight_bytes * (1 + 1 / plan.cluster_columns) + run_bytes * (1 + 1 / plan.cluster_rows))
        / 2
        / L2_RATE
    )
    multiplying, reading = plan.instruction_cycles(width)
    gathering = product.gather * rows * plan.slabs * _GATHER_CYCLES / plan.blocks_per_sm
    waiting = _LOAD_LATENCY / ((plan.stages - 1) * plan.blocks_per_sm)
    step = slowest(
        instructions * multiplying,
        instructions * reading + loaded / ROW_BYTES,
        fetching,
        gathering,
        waiting,
        _SHORTEST_STEP,
    )
    # Under load the chip runs at its power limit, so data moved costs time even when it is hidden.
    summing = plan.steps * (step + 0.06 * fetching + 0.1 * instructions * reading)
    outputs = rows * plan.output_width * plan.layout.per_tile
    rate = STORE_RATE if plan.staging else STORE_RATE / 6
    storing = _TILE_LATENCY + outputs * (product.output.size / rate + bool(product.gate) / 8)
    summing *= 1.01 if plan.cluster > 1 else 1  # the two blocks wait for each other
    hidden = plan.pingpong or plan.blocks_per_sm > 1
    return max(summing, (summing + storing) / 2) + 0.2 * storing if hidden else summing + storing
