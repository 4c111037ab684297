"""A rough time for a Hopper kernel's geometry. It ranks geometries for sampling, and nothing else."""

from metasched.integers import ceil_div
from metasched.spaces.gpu.shared_tile import ROW_BYTES
from metasched.spaces.hopper.plan import Plan

# Bytes a cycle: from L2 into one multiprocessor, and from device memory into all of them.
_L2_RATE = 48
_MEMORY_RATE = 1700
_LOAD_LATENCY = 1200
_LAUNCH = 2500


def estimated_cycles(plan: Plan) -> float:
    workload, columns = plan.workload, plan.tile_columns
    slabs = ceil_div(ceil_div(workload.k * workload.in_type.size, ROW_BYTES), plan.split_k)
    instructions = 4 * plan.blocks * plan.consumers_a_tile

    # One slab of K. A wgmma takes half a cycle a column, unless reading its operands takes longer.
    reading = instructions * (16 + columns / 4)
    multiplying = max(instructions * columns / 2, reading)
    real = [min(tile.extent, tile.source.extent) * ROW_BYTES for tile in plan.tiles]
    fetching = sum(count / sharers for count, sharers in zip(real, plan.sharers, strict=True)) / _L2_RATE
    filling = plan.stage_bytes / plan.slabs / 128
    # Under load the chip runs at its power limit, so data moved costs time even when it is hidden.
    slab = max(multiplying, fetching, filling, 60) + 0.12 * fetching + 0.08 * reading

    elements = min(plan.tile_rows, plan.extents[0]) * min(columns, plan.extents[1])
    arithmetic = sum(2 if step.exact else 14 for step in workload.steps)
    storing = 200 + elements * (workload.out_type.size / (12 if plan.swap else 64) + arithmetic / 100)
    if plan.split_k > 1:
        storing = storing / plan.split_k + 700 + plan.tile_rows * columns * 4 / 24

    waves = ceil_div(plan.order.count, plan.resident_clusters)
    blocks = min(plan.order.count, plan.resident_clusters) * plan.cluster
    neighbours = ceil_div(blocks, plan.target.cores)
    tiles, summing = waves * neighbours, slabs * slab
    if plan.pingpong or neighbours > 1:
        busy = tiles * max(summing, (summing + storing) / 2) + min(summing, storing)
    else:
        busy = tiles * (summing + storing)

    # Memory runs at full rate only while enough bytes are on their way.
    in_flight = blocks * plan.shared_limit * sum(real) / (plan.stage_bytes / plan.slabs)
    memory = workload.bytes_moved / min(_MEMORY_RATE, in_flight / _LOAD_LATENCY)
    return float(_LAUNCH + max(busy, memory) + 0.2 * min(busy, memory) + 150 * (plan.cluster > 1))
