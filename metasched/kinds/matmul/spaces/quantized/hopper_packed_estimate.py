"""A rough time for a `wgmma` kernel with packed weights. It weights the sampling.

Times are cycles, and rates are bytes or sums a cycle. The constants are rounded from a fit to trials.
"""

from metasched.codegen.packed_fragments import MMA_K
from metasched.codegen.stream_k import MOST_PARTS
from metasched.integers import ceil_div
from metasched.kinds.matmul.spaces.quantized.hopper_packed_kernel import PackedPlan

_LAUNCH, _MULTICAST_LAUNCH = 5700, 600
_MEMORY_RATE, _L2_RATE = 2100, 120  # of the whole device, and into one multiprocessor
_FRAGMENT, _STEP, _LOAD_LATENCY = 28, 90, 850  # to decode 16 of K in a warp, and for a stage's barriers
_STAGED_RATE, _DIRECT_RATE = 16, 6
_SPLIT_LATENCY, _SPLIT_RATE = 250, 3
_EXCHANGE_LATENCY, _EXCHANGE_RATE = 4300, 22


def _slowest(*times: float) -> float:
    """A soft maximum: limits that are nearly equal hold each other up."""
    return float(sum(time**4 for time in times) ** 0.25)


def estimated_cycles(plan: PackedPlan) -> float:
    """The busiest multiprocessor's."""
    cores, launched = plan.target.cores, plan.clusters * plan.cluster.size
    blocks = plan.order.count * plan.cluster.size * plan.global_split
    waves = ceil_div(blocks, plan.resident_clusters * plan.cluster.size)
    neighbours = min(plan.blocks_per_sm, ceil_div(launched, cores))
    tiles = ceil_div(blocks, cores) if plan.cluster.size <= 2 else waves * neighbours
    share, sharers = tiles / plan.parts, plan.global_split
    if plan.stream_k:
        share, sharers = blocks / launched * neighbours, min(MOST_PARTS, ceil_div(launched, blocks) + 1)
    summing = share * plan.workload.k / MMA_K * _fragment_cycles(plan, neighbours)
    # Blocks that are at different places along K read memory more slowly.
    reading = plan.workload.bytes_moved / _MEMORY_RATE * (1.15 if plan.stream_k else 1)
    area = plan.tile_m * plan.tile_n
    storing = area / (_STAGED_RATE if plan.staging else _DIRECT_RATE) / plan.split_k
    cycles = _LAUNCH + _slowest(summing, reading) + storing * (1 if plan.pingpong else tiles)
    sums = plan.pairs * area * neighbours
    if plan.split_k > 1:
        cycles += _SPLIT_LATENCY * plan.split_k + sums / _SPLIT_RATE
    if plan.exchange:
        cycles += _EXCHANGE_LATENCY + sharers * sums / _EXCHANGE_RATE
    return cycles + _MULTICAST_LAUNCH * (plan.cluster_rows > 1)


def _fragment_cycles(plan: PackedPlan, neighbours: int) -> float:
    """For 16 of K in one block. A `wgmma` takes half a cycle a column."""
    instructions = plan.wgmma_blocks * plan.layout.per_tile
    alone = (plan.wgmma_blocks * (plan.tile_n / 6 + _FRAGMENT / 2) + _STEP / plan.slabs) / neighbours
    shared = plan.tile_n * plan.tile_k * 2 * (plan.cluster_rows > 1) / 3
    fetching = (plan.stage_bytes - shared) * MMA_K / plan.tile_k / _L2_RATE
    waiting = _LOAD_LATENCY * MMA_K / ((plan.stages - 1) * plan.tile_k * neighbours)
    # At the chip's power limit, data moved costs time even when it is hidden.
    return (
        _slowest(instructions * plan.tile_n / 2, instructions * _FRAGMENT, alone, fetching, waiting)
        + 0.06 * fetching
    )
