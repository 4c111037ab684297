"""Lists the tiles, clusters and uses of shared memory that could suit a workload."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product

from metasched.codegen.fragments import FRAGMENT_ROWS
from metasched.codegen.hopper.pipeline import WGMMA_ROWS, ConsumerLayout
from metasched.codegen.inputs import Inputs
from metasched.codegen.shared_tile import ROW_BYTES
from metasched.codegen.stores import staging_row_bytes, tma_can_store, transposed_staging_columns
from metasched.codegen.stream_k import MOST_PARTS
from metasched.integers import ceil_div, round_up
from metasched.kinds.matmul.spaces.hopper.estimate import LAUNCH_CYCLES, least_cycles
from metasched.kinds.matmul.spaces.hopper.plan import MAX_UNPROMOTED_SLABS, Plan, wants_lean_epilogue
from metasched.kinds.matmul.spaces.invariance import order_is_fixed
from metasched.target import Target
from metasched.workload import Matmul

_CONSUMER_LAYOUTS = [
    ConsumerLayout(warpgroups, blocks, pingpong)
    for warpgroups, pingpong in ((1, False), (2, False), (3, False), (2, True))
    for blocks in (1, 2)
]
_MULTICASTS = ((1, 1), (2, 1), (4, 1), (1, 2), (1, 4))
_SPLITS = list(range(1, 9))  # a cluster of more than 8 blocks is not portable
_MAX_STAGES = 16
_DEEPEST_STAGE_BYTES = {2: 64 << 10, 4: 48 << 10}  # by slabs
_ONE_WAVE = 2**21  # elements of C, in tiles of 128 x 128
_HOPELESS = 1.3  # times the best first guess

_Planner = Callable[..., Plan]


@dataclass(frozen=True)
class _Tile:
    swap: int
    layout: ConsumerLayout
    tile_n: int
    count: int
    cycles: float  # a first guess at the time of one


def geometries(
    workload: Matmul, target: Target, inputs: Inputs, plan_type: _Planner = Plan, swaps: Sequence[int] = ()
) -> Iterator[Plan]:
    in_order, cores, tiles = order_is_fixed(workload), target.cores, list(_tiles(workload, swaps))
    splits = [1] if in_order else _SPLITS

    def guess(tile: _Tile, parts: int) -> float:
        """Plans take time to make, so this rules out most tiles first. With 0 parts, stream-K evens out."""
        share = (
            ceil_div(tile.count * parts, cores) / parts if parts else max(tile.count / cores, 1 / MOST_PARTS)
        )
        adding_up = 0 if parts == 1 else tile.layout.tile_m * tile.tile_n / 4
        return max(floor, LAUNCH_CYCLES + share * tile.cycles + adding_up)

    # The largest tiles may not fit in registers, so they set no standard.
    floor, small = (
        least_cycles(workload, target),
        [t for t in tiles if t.layout.tile_m * t.tile_n * len(workload.weight_names) <= 128 * 128],
    )
    limit = _HOPELESS * min(
        guess(tile, parts) for tile in small for parts in splits if parts == 1 or tile.count * parts <= cores
    )
    for tile in tiles:
        hopeful = [
            parts
            for parts in splits
            if (parts == 1 or tile.count * parts <= 2 * cores) and guess(tile, parts) <= limit
        ]
        if hopeful or (not in_order and tile.tile_n % 64 == 0 and guess(tile, 0) <= limit):
            yield from _arrangements(workload, target, inputs, tile, hopeful, plan_type)


def _tiles(workload: Matmul, swaps: Sequence[int]) -> Iterator[_Tile]:
    slabs = ceil_div(workload.k * workload.in_type.size, ROW_BYTES)
    pairs = len(workload.weight_names)
    for swap in swaps or ((0, 1) if _worth_swapping(workload) else (0,)):
        height, width = (workload.n, workload.m) if swap else (workload.m, workload.n)
        # Of the widths that need equally many tiles: the narrowest multiples of 8 and 16, and those of 64,
        # whose stores fill whole lines.
        widths = {tile_n for tile_n in (64, 128, 192, 256) if tile_n - 64 < width and not swap}
        for candidates in (range(256, 0, -8), (*range(256, 16, -16), 24, 16, 8)):
            widths.update({ceil_div(width, tile_n): tile_n for tile_n in candidates}.values())
        for tile_n, layout in product(sorted(widths), _CONSUMER_LAYOUTS):
            rows, columns = (layout.tile_m * pairs, tile_n) if swap else (layout.tile_m, tile_n * pairs)
            if layout.tile_m - WGMMA_ROWS < height and columns <= 256:
                count = workload.batch * ceil_div(height, layout.tile_m) * ceil_div(width, tile_n)
                # A small tile is bound by its loads, and not by the tensor cores.
                slab = max(rows * columns / 32, 1.4 * (min(rows, height * pairs**swap) + columns))
                yield _Tile(swap, layout, tile_n, count, slabs * slab)


def _arrangements(
    workload: Matmul, target: Target, inputs: Inputs, tile: _Tile, splits: list[int], plan_type: _Planner
) -> Iterator[Plan]:
    """The tile in clusters of every kind. `splits` are the counts of parts along K that may pay."""
    in_order, layout = order_is_fixed(workload), tile.layout
    make = partial(
        plan_type,
        *(
            workload,
            target,
            inputs,
            tile.swap,
            layout.warpgroups,
            layout.blocks,
            tile.tile_n,
            int(layout.pingpong),
        ),
        promote=workload.in_type.scaled * (MAX_UNPROMOTED_SLABS if in_order else 1),
        lean_epilogue=int(wants_lean_epilogue(workload)),
    )
    if make().obstacle():
        return
    clusters = [*((*shape, 1) for shape in _MULTICASTS), *((1, 1, split) for split in splits if split > 1)]
    for (rows, columns, split), resident in product(clusters, (1, 2)):
        whole = split > 1 or 1 in splits
        cuts = not in_order and split == resident == 1 and rows * columns <= 2
        if not (whole or cuts) or (
            tile.count * split > target.cores * resident and (split > 1 or rows * columns > 2)
        ):
            continue
        trim = not tile.swap and inputs.a.k_major and round_up(workload.m, 8 * columns) < WGMMA_ROWS
        plan = make(rows, columns, split, resident, trim=int(trim), push=int(split > 1))
        if _sensible(plan) and not plan.obstacle():
            yield from [plan] * whole
            yield from (each for each in (_cut_along_k(plan) if cuts else ()) if not each.obstacle())


def _worth_swapping(workload: Matmul) -> bool:
    """A tile's columns come in steps of 8 and its rows in steps of 64, so swapping suits an awkward M."""
    if workload.m < min(workload.n, 257):
        return True
    staged = transposed_staging_columns(workload.operands["c"], 64)
    # A B that is stored along N is loaded 64 columns at a time, which limits the tiles that fill one wave.
    few_tiles = workload.batch * workload.m * workload.n <= _ONE_WAVE and not workload.k_contiguous("b")
    return (
        bool(staged) and not workload.min_m and (few_tiles or round_up(workload.m, 128) > 1.02 * workload.m)
    )


def _cut_along_k(plan: Plan) -> Iterator[Plan]:
    """Forms of a plan that fill its partial wave."""
    tiles, resident = plan.order.count, plan.resident_clusters
    if (parts := min(resident // tiles, plan.steps // 4, _SPLITS[-1])) > 1:
        yield replace(plan, global_split=parts)
    if tiles % resident and plan.steps >= 8 and (plan.tile_n % 64 == 0 or plan.tile_n >= plan.extents[1]):
        yield from (replace(plan, stream_k=waves) for waves in ((1, 2) if tiles > resident else (1,)))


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
        useful = ceil_div(plan.steps, plan.parts) * ceil_div(plan.order.count, plan.clusters)
        room = plan.shared_limit - (plan.barriers_offset - plan.staging_offset)
        most = min(useful, _MAX_STAGES, room // plan.stage_bytes)
        fitting = (replace(plan, stages=stages) for stages in range(max(2, most), 1, -1))
        yield from islice((each for each in fitting if not each.obstacle()), 1)


def _depths(geometry: Plan) -> Iterator[int]:
    """Small tiles may take several slabs a stage, if a block still has a few steps to do."""
    yield 1
    fewest_steps = 4 if geometry.stream_k else 2 * geometry.parts
    for slabs, most_bytes in _DEEPEST_STAGE_BYTES.items():
        fits = slabs * geometry.stage_bytes <= most_bytes and geometry.steps >= slabs * fewest_steps
        if fits and (slabs <= MAX_UNPROMOTED_SLABS or not geometry.promote):
            yield slabs


def _stagings(geometry: Plan) -> Iterator[tuple[int, int]]:
    """Values of `staging` and `store_columns`."""
    c, tile_n = geometry.workload.operands["c"], geometry.tile_n
    special, swizzled = (
        geometry.special_store_columns,
        0 if geometry.swap else staging_row_bytes(c.dtype, tile_n),
    )
    for columns, row_bytes in ((special, special * c.dtype.size), (0, swizzled)):
        if row_bytes and geometry.split_k == 1:
            parts = geometry.blocks * tile_n * c.dtype.size // row_bytes
            # Buffers worth 4 KiB a warp keep TMA busy; more of them free the consumers sooner.
            enough = max(1, 4096 // (FRAGMENT_ROWS * row_bytes))
            buffers = {min(parts, enough), min(parts, 2 * enough)} if tma_can_store(c) else {1}
            yield from ((count, columns) for count in sorted(buffers))
    yield 0, 0
