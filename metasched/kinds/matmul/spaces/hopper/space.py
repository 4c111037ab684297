"""Which Hopper kernels are worth trying for a workload, and how often."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import islice, product

from metasched.codegen.fragments import FRAGMENT_ROWS
from metasched.codegen.inputs import Inputs
from metasched.codegen.shared_tile import ROW_BYTES
from metasched.codegen.stores import staging_row_bytes, tma_can_store
from metasched.codegen.tile_scheduler import group_choices
from metasched.integers import ceil_div
from metasched.kinds.matmul.spaces.gpu import inputs_of, tiling_features
from metasched.kinds.matmul.spaces.hopper.estimate import estimated_cycles, least_cycles
from metasched.kinds.matmul.spaces.hopper.kernel import hopper_program
from metasched.kinds.matmul.spaces.hopper.plan import Plan
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.sampling_weights import evenly, favour_fastest
from metasched.target import Target
from metasched.workload import Matmul

_WIDTHS = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256)
_CONSUMER_LAYOUTS = ((1, 0), (2, 0), (3, 0), (2, 1))  # consumers, pingpong
_CLUSTERS = (  # rows, columns, split_k; more than 8 blocks is not portable
    *((rows, 1, 1) for rows in (1, 2, 4)),
    *((1, columns, 1) for columns in (2, 4)),
    *((1, 1, split) for split in range(2, 9)),
)
_GEOMETRIES, _SKETCHES = 64, 128
_MAX_STAGES = 16
_MAX_UNPROMOTED_SLABS = 2
_DECISIONS = [item.name for item in fields(Plan) if item.name not in ("workload", "target", "inputs")]


class Hopper(Space):
    name = "hopper"

    def share(self, workload: Matmul, target: Target) -> float:
        dtype = workload.product_type
        # wgmma exists on sm_90a alone, and has no float64 form.
        return float(target.arch == "sm_90a" and dtype.tensor_core_sm is not None and dtype.size < 8)

    def sketches(self, workload: Matmul, target: Target) -> list[Sketch]:
        typical = (
            plan for geometry in _geometries(workload, target) for plan in islice(_variants(geometry), 1)
        )
        promising = favour_fastest(((plan, estimated_cycles(plan)) for plan in typical), _GEOMETRIES, 1)
        estimates = (
            (plan, estimated_cycles(plan)) for geometry, _ in promising for plan in _variants(geometry)
        )
        return [_sketch(plan, weight) for plan, weight in favour_fastest(estimates, _SKETCHES, sharpness=24)]

    def reject(self, workload: Matmul, target: Target, decisions: Decisions) -> str | None:
        return Plan(workload, target, _inputs(workload), **decisions).obstacle()

    def features(self, workload: Matmul, target: Target, decisions: Decisions) -> dict[str, float]:
        plan = Plan(workload, target, _inputs(workload), **decisions)
        order, sides = plan.order, (plan.tile_m, plan.tile_n)
        tile = sides[::-1] if plan.swap else sides
        blocks, resident = order.count * plan.cluster.size, plan.resident_clusters * plan.cluster.size
        down = min(plan.group, order.rows)
        across = min(order.columns, ceil_div(plan.clusters, down))
        wave_rows = down * plan.tile_m * plan.cluster_rows + across * plan.tile_n * plan.cluster_columns
        return tiling_features(workload, target, tile, blocks, resident) | {
            "estimate": math.log(estimated_cycles(plan) / least_cycles(workload, target)),
            "steps": plan.steps / plan.split_k,
            "bytes_in_flight": (plan.stages - 1) * plan.stage_bytes,
            "shared_fill": plan.shared_bytes / target.shared_bytes,
            "registers": plan.registers_needed,
            "multicast": plan.cluster.multicast,
            "reuse": min(order.rows, order.columns),
            "wave_in_l2": wave_rows * workload.k * workload.in_type.size / target.cache_bytes,
            "prefetched": plan.prefetch * plan.split_k / plan.steps,
            "store_bytes": staging_row_bytes(workload.out_type, plan.tile_n) * bool(plan.staging),
        }

    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program:
        return hopper_program(Plan(workload, target, _inputs(workload), **decisions), name)


def _inputs(workload: Matmul) -> Inputs:
    # wgmma transposes 16-bit elements only.
    return inputs_of(workload, k_major=None if workload.in_type.size == 2 else True)


def _geometries(workload: Matmul, target: Target) -> Iterator[Plan]:
    inputs = _inputs(workload)
    for swap in (0, 1) if workload.m < min(workload.n, 257) else (0,):
        height, width = (workload.n, workload.m) if swap else (workload.m, workload.n)
        # Of the widths that need equally many tiles: the narrowest, and those with full-width stores.
        narrowest = {ceil_div(width, columns): columns for columns in reversed(_WIDTHS)}.values()
        widths = [w for w in _WIDTHS if w in narrowest or (w % 64 == 0 and w - 64 < width and not swap)]
        for columns, (consumers, pingpong), blocks in product(widths, _CONSUMER_LAYOUTS, (1, 2)):
            base = Plan(workload, target, inputs, swap, consumers, blocks, columns, pingpong)
            if base.tile_m - 64 >= height:
                continue
            for (rows, across, split), resident in product(_CLUSTERS, (1, 2)):
                plan = replace(
                    base,
                    cluster_rows=rows,
                    cluster_columns=across,
                    split_k=split,
                    blocks_per_sm=resident,
                    promote=int(workload.in_type.scaled),
                )
                if _sensible(plan) and not plan.obstacle():
                    yield plan


def _sensible(plan: Plan) -> bool:
    height, width = plan.extents
    one_wave = plan.order.count <= plan.resident_clusters
    return (
        (plan.cluster_rows - 1) * plan.tile_m < height
        and (plan.cluster_columns - 1) * plan.tile_n < width
        and not (plan.pingpong and one_wave)
        and (one_wave or (plan.split_k == 1 and plan.cluster.multicast <= 2))
    )


def _variants(geometry: Plan) -> Iterator[Plan]:
    """Ways to share out shared memory, the usual one first, each with as many stages as fit or help."""
    workload = geometry.workload
    row_bytes = staging_row_bytes(workload.out_type, geometry.tile_n)
    stagings = [0]
    if row_bytes and not geometry.swap and geometry.split_k == 1:
        parts = geometry.blocks * geometry.tile_n * workload.out_type.size // row_bytes
        # Buffers worth 4 KiB a warp keep TMA busy; more of them free the consumers sooner.
        enough = 4096 // (FRAGMENT_ROWS * row_bytes)
        buffers = (
            {min(parts, enough), min(parts, 2 * enough)} if tma_can_store(workload.operands["c"]) else {1}
        )
        stagings = [*sorted(buffers), 0]
    deep = (
        replace(geometry, slabs=1).stage_bytes <= 32 << 10
        and workload.k * workload.in_type.size >= 4 * ROW_BYTES * geometry.split_k
    )
    for slabs, staging in product((1, 2) if deep else (1,), stagings):
        plan = replace(geometry, slabs=slabs, staging=staging, stages=2)
        useful = ceil_div(plan.steps, plan.split_k) * ceil_div(plan.order.count, plan.clusters)
        most = min(useful, _MAX_STAGES, plan.shared_limit // plan.stage_bytes)
        fitting = (replace(plan, stages=stages) for stages in range(max(2, most), 1, -1))
        yield from islice((each for each in fitting if not each.obstacle()), 1)


def _sketch(plan: Plan, weight: float) -> Sketch:
    workload, order, steps = plan.workload, plan.order, plan.steps // plan.split_k
    read_once = min(order.rows, order.columns) == 1
    choices: dict[str, dict[int, float]] = {
        "stages": {plan.stages: 1.0} | ({plan.stages * 3 // 4: 0.15} if plan.stages >= 4 else {}),
        "group": group_choices(order.rows, order.columns, plan.resident_clusters),
        "pdl": {0: 0.05, 1: 1.0, 2: 0.5},
        # Prefetching pays where many blocks would each wait for the same cold data.
        "prefetch": {min(count, steps): 0.2 if read_once else 0.6 for count in (plan.stages, 16)} | {0: 1.0},
        "lookahead": evenly((0, 1) if plan.stages < steps else (0,)),
        "l2_promotion": {128: 1.0, 256: 0.6},
        "stream_input": {0: 1.0, 1: 1.0 if read_once else 0.2},
    }
    if plan.staging and tma_can_store(workload.operands["c"]):
        # A line that two tiles share would go to memory half written.
        choices["stream_output"] = {0: 1.0, 1: 1.0 if workload.operands["c"].rows_aligned(ROW_BYTES) else 0.1}
    if plan.layout.per_tile == 2 and order.count > plan.clusters:
        choices["skew"] = evenly(skew for skew in (0, 1, 2) if not replace(plan, skew=skew).obstacle())
    if plan.promote:
        longest = min(_MAX_UNPROMOTED_SLABS // plan.slabs, plan.steps)
        choices["promote"] = {interval: float(interval**2) for interval in range(1, longest + 1)}
    fixed = {name: getattr(plan, name) for name in _DECISIONS if name not in choices}
    return Sketch(fixed, choices, weight)
