"""A rough time for a `wgmma` kernel with packed weights. It weights the sampling.

Times are cycles, and rates are bytes or sums a cycle. The constants are rounded from a fit to trials.
"""

from metasched.codegen.packed_fragments import MMA_K
from metasched.codegen.stream_k import MOST_PARTS
from metasched.integers import ceil_div
from metasched.kinds.matmul.spaces.quantized.hopper_packed_kernel import PackedPlan
from metasched.spaces.sampling_weights import slowest

_LAUNCH, _MULTICAST_LAUNCH = 6500, 900
_MEMORY_RATE, _L2_RATE = 2300, 120  # of the whole device, and into one multiprocessor
_FRAGMENT, _GROUP = 23.5, 9  # for a warp to decode 16 of K, and the scales of a group
_STEP, _LOAD_LATENCY = 80, 1300
_STAGED_RATE, _DIRECT_RATE = 80, 16
_SPLIT_LATENCY, _SPLIT_RATE = 170, 4.5
_EXCHANGE_LATENCY, _EXCHANGE_RATE = 3300, 20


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
    cycles = _LAUNCH + slowest(summing, reading) + storing * (1 if plan.pingpong else tiles)
    sums = plan.pairs * area * neighbours
    if plan.split_k > 1:
        cycles += _SPLIT_LATENCY * plan.split_k + sums / _SPLIT_RATE
    if plan.exchange:
        cycles += _EXCHANGE_LATENCY + sharers * sums / _EXCHANGE_RATE
    return cycles + _MULTICAST_LAUNCH * (plan.cluster_rows > 1)


def _fragment_cycles(plan: PackedPlan, neighbours: int) -> float:
    """For 16 of K in one block. A `wgmma` takes half a cycle a column."""
    instructions, group = plan.wgmma_blocks * plan.layout.per_tile, plan.form.group
    # A warp decodes little while its own `wgmma` reads its registers.
    reading = plan.tile_n * 0.23
    decoding = instructions * (_FRAGMENT + reading + (_GROUP * MMA_K / group if group else 0))
    alone = (plan.wgmma_blocks * (reading + 3) + _STEP / plan.slabs) / neighbours
    fetching = plan.stage_bytes * MMA_K / plan.tile_k / _L2_RATE
    waiting = _LOAD_LATENCY * MMA_K / ((plan.stages - 1) * plan.tile_k * neighbours)
    # At the chip's power limit, data moved costs time even when it is hidden.
    power = 0.05 * fetching * (1 + 1 / plan.cluster_rows) / 2
    return slowest(instructions * plan.tile_n / 2, decoding, alone, fetching, waiting) + power
