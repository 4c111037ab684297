"""A rough time for a Hopper kernel. It weights the sampling, and the cost model starts from it.

Times are cycles and rates are bytes a cycle. The constants are rounded from a fit to trials on an H200.
"""

from metasched.codegen.hopper.tma import FETCH_BYTES
from metasched.codegen.inputs import Input
from metasched.codegen.shared_tile import ROW_BYTES
from metasched.codegen.stream_k import most_parts, shared_tiles
from metasched.integers import ceil_div
from metasched.kinds.matmul.spaces.hopper.plan import Plan
from metasched.spaces.sampling_weights import slowest
from metasched.target import Target
from metasched.workload import Matmul

LAUNCH_CYCLES, _CLUSTER_LAUNCH = 2800, 150
_MEMORY_RATE = 2400  # of the whole device
_L2_RATE, _FILL_RATE = 80, 90  # into one multiprocessor, and into its shared memory
_LOAD_LATENCY, _MULTICAST_LATENCY = 900, 200
_SHORTEST_STEP = 150  # a stage's barriers and the start of a wgmma
_STAGED_RATE, _DIRECT_RATE, _PEER_RATE = 40, 7, 10
_SPLIT_BARRIERS, _SPLIT_LATENCY = 300, 330
_EXCHANGE_LATENCY, _PART_LATENCY, _EXCHANGE_RATE = 700, 300, 48
_UNSHARED_RATE = 5300  # of the whole L2, when neighbouring blocks read different lines


def least_cycles(workload: Matmul, target: Target) -> float:
    """The time if nothing were wasted. A multiprocessor multiplies 4096 bytes of products a cycle."""
    multiplying = workload.flops / 2 * workload.in_type.size / (4096 * target.cores)
    return LAUNCH_CYCLES + max(multiplying, workload.bytes_moved / _MEMORY_RATE)


def estimated_cycles(plan: Plan) -> float:
    waves = ceil_div(plan.order.count * plan.global_split, plan.resident_clusters)
    neighbours = ceil_div(
        min(plan.order.count, plan.resident_clusters) * plan.cluster.size, plan.target.cores
    )
    slabs = ceil_div(ceil_div(plan.depth_with_lead * plan.workload.in_type.size, ROW_BYTES), plan.parts)
    tiles, summing, storing = waves * neighbours, slabs * _slab_cycles(plan, neighbours), _store_cycles(plan)
    if plan.pingpong or neighbours > 1:
        busy = tiles * max(summing, (summing + storing) / 2) + min(summing, storing)
    else:
        busy = tiles * (summing + storing)
    passing = _exchange_cycles(plan, plan.global_split) if plan.global_split > 1 else 0
    if plan.stream_k:
        shared = shared_tiles(plan.order.count, plan.clusters, plan.stream_k)
        sharers = min(plan.clusters, shared * most_parts(plan.steps))
        busy = ((plan.order.count - shared) // plan.clusters + shared / sharers) * summing + waves * storing
        passing = _exchange_cycles(plan, 1 + ceil_div(sharers, shared))
    passing += _SPLIT_LATENCY * (plan.split_k - 1)
    working = slowest(busy, plan.workload.bytes_moved / _MEMORY_RATE)
    if plan.stream_k or plan.split_k > 1:
        working = max(working, _unshared_bytes(plan) / _UNSHARED_RATE)
    return LAUNCH_CYCLES + _CLUSTER_LAUNCH * (plan.cluster.size > 1) + working + passing


def _exchange_cycles(plan: Plan, tiles: int) -> float:
    """The time to write one tile of sums and read the others."""
    return _EXCHANGE_LATENCY + tiles * (
        _PART_LATENCY + plan.pairs * plan.tile_m * plan.tile_n * 4 / _EXCHANGE_RATE
    )


def _unshared_bytes(plan: Plan) -> float:
    """What is fetched by blocks whose neighbours are at another place along K."""
    tiles = (
        shared_tiles(plan.order.count, plan.clusters, plan.stream_k) if plan.stream_k else plan.order.count
    )
    rows = sum(min(tile.extent, tile.source.extent) / load.sharers for load, tile in plan.loads)
    return tiles * plan.cluster.multicast * rows * plan.workload.k * plan.workload.in_type.size


def _slab_cycles(plan: Plan, neighbours: int) -> float:
    # A wgmma takes half a cycle a column, unless reading its operands takes longer.
    instructions = 4 * plan.wgmma_blocks * plan.layout.per_tile
    reading = instructions * (16 + plan.wgmma_n / 4)
    multiplying = max(instructions * plan.wgmma_n / 2, reading)
    if plan.promote:
        # Nothing multiplies while a consumer adds up its sums, unless another has work in flight.
        multiplying *= 1.15 if plan.layout.per_tile * neighbours > 1 else 1.5
    fetching = sum(
        min(tile.byte_count / plan.slabs, tile.source.extent * ROW_BYTES)
        * (0.5 + 0.5 / load.sharers)
        * (1 if _starts_on_a_boundary(plan, tile.source) else 1.6)
        / _L2_RATE
        for load, tile in plan.loads
    )
    filling = plan.stage_bytes / plan.slabs / _FILL_RATE
    latency = _LOAD_LATENCY + _MULTICAST_LATENCY * (plan.cluster.multicast > 1)
    waiting = latency / ((plan.stages - 1) * plan.slabs * neighbours)
    # Under load the chip runs at its power limit, so data moved costs time even when it is hidden.
    power = 0.06 * fetching + 0.1 * reading
    return slowest(multiplying, fetching, filling, waiting, _SHORTEST_STEP / plan.slabs / neighbours) + power


def _starts_on_a_boundary(plan: Plan, source: Input) -> bool:
    return source.stored.rows_aligned(FETCH_BYTES) or (plan.interleave > 1 and source == plan.inputs.a)


def _store_cycles(plan: Plan) -> float:
    workload = plan.workload
    elements = min(plan.tile_m, plan.extents[0]) * min(plan.tile_n, plan.extents[1])
    rate = _DIRECT_RATE / (1 + plan.swap - plan.wide_store)
    if plan.staging:
        filled = (1 if plan.wide_store else 0.4) if plan.swap else min(1, plan.store_row_bytes / ROW_BYTES)
        rate = _STAGED_RATE * filled**0.5
    instructions = sum(2 if step.exact else 14 for step in workload.steps) + 8 * bool(workload.gate)
    storing = 100 + elements * (workload.out_type.size / rate + instructions / 128)
    if plan.split_k == 1:
        return storing
    return (
        storing / plan.split_k
        + _SPLIT_BARRIERS
        + plan.pairs * plan.tile_m * plan.tile_n * 4 / (_PEER_RATE * (1 + plan.push))
    )
