"""A rough time for a Hopper kernel. It weights the sampling, and the cost model starts from it.

Times are cycles and rates are bytes a cycle. The constants are rounded from a fit to trials on an H200.
"""

from metasched.codegen.hopper.stream_k import most_parts, shared_tiles
from metasched.codegen.shared_tile import ROW_BYTES
from metasched.integers import ceil_div
from metasched.kinds.matmul.spaces.hopper.plan import Plan
from metasched.target import Target
from metasched.workload import Matmul

_LAUNCH, _CLUSTER_LAUNCH = 2800, 150
_MEMORY_RATE = 2400  # of the whole device
_L2_RATE, _FILL_RATE = 75, 140  # into one multiprocessor, and into its shared memory
_LOAD_LATENCY, _MULTICAST_LATENCY = 1500, 250
_SHORTEST_STEP = 250  # a stage's barriers and the start of a wgmma
_STAGED_RATE, _DIRECT_RATE, _PEER_RATE = 32, 5, 16
_SPLIT_BARRIERS = 400
_EXCHANGE_LATENCY, _EXCHANGE_RATE = 1000, 128


def _slowest(*times: float) -> float:
    """A soft maximum: limits that are nearly equal hold each other up."""
    return float(sum(time**4 for time in times) ** 0.25)


def least_cycles(workload: Matmul, target: Target) -> float:
    """The time if nothing were wasted. A multiprocessor multiplies 4096 bytes of products a cycle."""
    multiplying = workload.flops / 2 * workload.in_type.size / (4096 * target.cores)
    return _LAUNCH + max(multiplying, workload.bytes_moved / _MEMORY_RATE)


def estimated_cycles(plan: Plan) -> float:
    waves = ceil_div(plan.order.count, plan.resident_clusters)
    neighbours = ceil_div(
        min(plan.order.count, plan.resident_clusters) * plan.cluster.size, plan.target.cores
    )
    slabs = ceil_div(ceil_div(plan.workload.k * plan.workload.in_type.size, ROW_BYTES), plan.split_k)
    tiles, summing, storing = waves * neighbours, slabs * _slab_cycles(plan, neighbours), _store_cycles(plan)
    if plan.pingpong or neighbours > 1:
        busy = tiles * max(summing, (summing + storing) / 2) + min(summing, storing)
    else:
        busy = tiles * (summing + storing)
    if plan.stream_k:
        busy = _stream_k_cycles(plan, summing, storing)
    start = _LAUNCH + _CLUSTER_LAUNCH * (plan.cluster.size > 1)
    return start + _slowest(busy, plan.workload.bytes_moved / _MEMORY_RATE)


def _stream_k_cycles(plan: Plan, summing: float, storing: float) -> float:
    """A block writes one tile of partial sums, and reads those of every other block that shares a tile."""
    tiles = plan.order.count
    shared = shared_tiles(tiles, plan.clusters, plan.stream_k)
    sharers = min(plan.clusters, shared * most_parts(plan.steps))
    passing = (1 + ceil_div(sharers, shared)) * (
        _EXCHANGE_LATENCY + plan.tile_m * plan.tile_n * 4 / _EXCHANGE_RATE
    )
    whole = (tiles - shared) // plan.clusters
    return (whole + shared / sharers) * summing + ceil_div(tiles, plan.clusters) * storing + passing


def _slab_cycles(plan: Plan, neighbours: int) -> float:
    # A wgmma takes half a cycle a column, unless reading its operands takes longer.
    instructions = 4 * plan.blocks * plan.layout.per_tile
    reading = instructions * (16 + plan.tile_n / 4)
    multiplying = max(instructions * plan.tile_n / 2, reading)
    if plan.promote:
        # Nothing multiplies while a consumer adds up its sums, unless another has work in flight.
        multiplying *= 1.15 if plan.layout.per_tile * neighbours > 1 else 1.5
    fetching = sum(
        min(tile.byte_count / plan.slabs, tile.source.extent * ROW_BYTES)
        * (0.5 + 0.5 / load.sharers)
        * (1 if tile.source.stored.rows_aligned(ROW_BYTES) else 1.6)  # a row then straddles two lines
        / _L2_RATE
        for load, tile in plan.loads
    )
    filling = plan.stage_bytes / plan.slabs / _FILL_RATE
    latency = _LOAD_LATENCY + _MULTICAST_LATENCY * (plan.cluster.multicast > 1)
    waiting = latency / ((plan.stages - 1) * plan.slabs * neighbours)
    # Under load the chip runs at its power limit, so data moved costs time even when it is hidden.
    power = 0.06 * fetching + 0.1 * reading
    return _slowest(multiplying, fetching, filling, waiting, _SHORTEST_STEP / plan.slabs / neighbours) + power


def _store_cycles(plan: Plan) -> float:
    workload = plan.workload
    elements = min(plan.tile_m, plan.extents[0]) * min(plan.tile_n, plan.extents[1])
    rate = _DIRECT_RATE / (1 + plan.swap)
    if plan.staging:
        rate = _STAGED_RATE * min(1, plan.store_row_bytes / ROW_BYTES) ** 0.5
    instructions = sum(2 if step.exact else 14 for step in workload.steps)
    storing = 100 + elements * (workload.out_type.size / rate + instructions / 128)
    if plan.split_k == 1:
        return storing
    return storing / plan.split_k + _SPLIT_BARRIERS + plan.tile_m * plan.tile_n * 4 / _PEER_RATE
