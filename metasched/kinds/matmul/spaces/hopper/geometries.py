"""Lists the tiles, clusters and uses of shared memory that could suit a workload."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, product

from metasched.codegen.fragments import FRAGMENT_ROWS
from metasched.codegen.hopper.pipeline import WGMMA_ROWS, ConsumerLayout
from metasched.codegen.inputs import Inputs
from metasched.codegen.stores import plain_staging_columns, staging_row_bytes, tma_can_store
from metasched.integers import ceil_div, round_up
from metasched.kinds.matmul.spaces.hopper.plan import MAX_UNPROMOTED_SLABS, Plan
from metasched.kinds.matmul.spaces.invariance import order_is_fixed
from metasched.target import Target
from metasched.workload import Matmul

_CONSUMER_LAYOUTS = [
    ConsumerLayout(warpgroups, blocks, pingpong)
    for warpgroups, pingpong in ((1, False), (2, False), (3, False), (2, True))
    for blocks in (1, 2)
]
_CLUSTERS = (  # rows, columns, split_k; more than 8 blocks is not portable
    *((rows, 1, 1) for rows in (1, 2, 4)),
    *((1, columns, 1) for columns in (2, 4)),
    *((1, 1, split) for split in range(2, 9)),
)
_MAX_STAGES = 16
_DEEPEST_STAGE_BYTES = {2: 64 << 10, 4: 48 << 10}  # by slabs
_HOPELESS = 1.25  # tiles that take so much longer than the best over several waves are not estimated


def geometries(workload: Matmul, target: Target, inputs: Inputs) -> Iterator[Plan]:
    in_order = order_is_fixed(workload)
    promote = workload.in_type.scaled * (MAX_UNPROMOTED_SLABS if in_order else 1)
    for swap in (0, 1) if workload.m < min(workload.n, 257) else (0,):
        height, width = (workload.n, workload.m) if swap else (workload.m, workload.n)
        for layout, tile_n in _tiles(workload.batch, height, width, target.cores, bool(swap)):
            sizes = (swap, layout.warpgroups, layout.blocks, tile_n, int(layout.pingpong))
            make = partial(Plan, workload, target, inputs, *sizes, promote=promote)
            if (base := make()).obstacle():
                continue
            for (rows, columns, split), resident in product(_CLUSTERS, (1, 2)):
                too_many = base.order.count * split > target.cores * resident
                if (split > 1 and in_order) or (too_many and (split > 1 or rows * columns > 2)):
                    continue
                trim = not swap and inputs.a.k_major and round_up(height, 8 * columns) < WGMMA_ROWS
                plan = make(rows, columns, split, resident, trim=int(trim), push=int(split > 1))
                if _sensible(plan) and not plan.obstacle():
                    yield plan
                    if not in_order and split == 1 and (tile_n % 64 == 0 or tile_n >= width):
                        yield from _streamed(plan)


def _tiles(batch: int, height: int, width: int, cores: int, swap: bool) -> list[tuple[ConsumerLayout, int]]:
    # Of the widths that need equally many tiles: the narrowest multiples of 8 and 16, and those of 64,
    # whose stores fill whole lines.
    widths = {tile_n for tile_n in (64, 128, 192, 256) if tile_n - 64 < width and not swap}
    for candidates in (range(256, 0, -8), (*range(256, 16, -16), 24, 16, 8)):
        widths.update({ceil_div(width, tile_n): tile_n for tile_n in candidates}.values())

    def cost(layout: ConsumerLayout, tile_n: int) -> tuple[int, float]:
        """The tiles, and the time of their waves. A small tile is bound by its loads."""
        count = batch * ceil_div(height, layout.tile_m) * ceil_div(width, tile_n)
        waves = ceil_div(count, cores) if tile_n % 64 else max(1, count / cores)  # stream-K evens them out
        return count, waves * max(layout.tile_m * tile_n, 56 * (layout.tile_m + tile_n))

    costs = {
        (layout, tile_n): cost(layout, tile_n)
        for tile_n, layout in product(sorted(widths), _CONSUMER_LAYOUTS)
        if layout.tile_m - WGMMA_ROWS < height
    }
    # The largest tiles may not fit in registers, so they set no standard.
    least = min(time for (layout, tile_n), (_, time) in costs.items() if layout.tile_m * tile_n <= 128 * 128)
    return [tile for tile, (count, time) in costs.items() if count <= 2 * cores or time <= _HOPELESS * least]


def _streamed(plan: Plan) -> Iterator[Plan]:
    """Stream-K forms of a plan whose last wave is partial."""
    tiles, resident = plan.order.count, plan.resident_clusters
    if tiles % resident and plan.steps >= 8 and plan.blocks_per_sm == 1 and plan.cluster.multicast <= 2:
        plans = (replace(plan, stream_k=waves) for waves in ((1, 2) if tiles > resident else (1,)))
        yield from (each for each in plans if not each.obstacle())


def _sensible(plan: Plan) -> bool:
    height, width = plan.extents
    one_wave = plan.order.count <= plan.resident_clusters
    return (
        (plan.cluster_rows - 1) * plan.tile_m < height
        and (plan.cluster_columns - 1) * plan.tile_n < width
        and not (plan.pingpong and one_wave)
        and (one_wave or (plan.split_k == 1 and plan.cluster.multicast <= 2))
    )


def variants(geometry: Plan) -> Iterator[Plan]:
    """Ways to share out shared memory, the usual one first, each with as many stages as fit or help."""
    for slabs, (staging, store_columns) in product(_depths(geometry), _stagings(geometry)):
        promote = ceil_div(geometry.promote, slabs)
        plan = replace(geometry, slabs=slabs, staging=staging, store_columns=store_columns, promote=promote)
        useful = ceil_div(plan.steps, plan.split_k) * ceil_div(plan.order.count, plan.clusters)
        room = plan.shared_limit - (plan.barriers_offset - plan.staging_offset)
        most = min(useful, _MAX_STAGES, room // plan.stage_bytes)
        fitting = (replace(plan, stages=stages) for stages in range(max(2, most), 1, -1))
        yield from islice((each for each in fitting if not each.obstacle()), 1)


def _depths(geometry: Plan) -> Iterator[int]:
    """Small tiles may take several slabs a stage, if a block still has a few steps to do."""
    yield 1
    fewest_steps = 4 if geometry.stream_k else 2 * geometry.split_k
    for slabs, most_bytes in _DEEPEST_STAGE_BYTES.items():
        fits = slabs * geometry.stage_bytes <= most_bytes and geometry.steps >= slabs * fewest_steps
        if fits and (slabs <= MAX_UNPROMOTED_SLABS or not geometry.promote):
            yield slabs


def _stagings(geometry: Plan) -> Iterator[tuple[int, int]]:
    """Values of `staging` and `store_columns`."""
    c, tile_n = geometry.workload.operands["c"], geometry.tile_n
    plain = plain_staging_columns(c, tile_n)
    for columns, row_bytes in ((plain, plain * c.dtype.size), (0, staging_row_bytes(c.dtype, tile_n))):
        if row_bytes and not geometry.swap and geometry.split_k == 1:
            parts = geometry.blocks * tile_n * c.dtype.size // row_bytes
            # Buffers worth 4 KiB a warp keep TMA busy; more of them free the consumers sooner.
            enough = max(1, 4096 // (FRAGMENT_ROWS * row_bytes))
            buffers = {min(parts, enough), min(parts, 2 * enough)} if tma_can_store(c) else {1}
            yield from ((count, columns) for count in sorted(buffers))
    yield 0, 0
