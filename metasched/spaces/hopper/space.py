"""Which Hopper kernels are worth trying for a workload, and how often."""

import itertools
from collections.abc import Iterator
from dataclasses import fields, replace

from metasched.integers import ceil_div
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.gpu.fragments import FRAGMENT_ROWS, staging_row_bytes, tma_can_store
from metasched.spaces.gpu.inputs import Inputs
from metasched.spaces.gpu.shared_tile import ROW_BYTES
from metasched.spaces.gpu.tile_order import group_choices
from metasched.spaces.hopper.estimate import estimated_cycles
from metasched.spaces.hopper.kernel import hopper_program
from metasched.spaces.hopper.plan import Plan
from metasched.spaces.sampling_weights import evenly, favour_fastest
from metasched.target import Target
from metasched.workload import Matmul

_WIDTHS = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256)
_CREWS = ((1, 0), (2, 0), (3, 0), (2, 1))  # consumers, pingpong
_CLUSTERS = (  # rows, columns, split_k; more than 8 blocks is not portable
    *((rows, 1, 1) for rows in (1, 2, 4)),
    *((1, columns, 1) for columns in (2, 4)),
    *((1, 1, split) for split in range(2, 9)),
)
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
        estimates = ((plan, estimated_cycles(plan)) for plan in _geometries(workload, target))
        sketches = []
        for geometry, weight in favour_fastest(estimates, keep=48, sharpness=14):
            variants = list(_memory_variants(geometry))
            total = sum(share for _, share in variants)
            sketches += [_sketch(plan, weight * share / total) for plan, share in variants]
        return sketches

    def reject(self, workload: Matmul, target: Target, decisions: Decisions) -> str | None:
        return Plan(workload, target, _inputs(workload), **decisions).obstacle()

    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program:
        return hopper_program(Plan(workload, target, _inputs(workload), **decisions), name)


def _inputs(workload: Matmul) -> Inputs:
    return Inputs.plan(workload, need_k_major=workload.in_type.size != 2)  # wgmma transposes 16 bits only


def _geometries(workload: Matmul, target: Target) -> Iterator[Plan]:
    inputs = _inputs(workload)
    for swap in (0, 1) if workload.m < min(workload.n, 257) else (0,):
        height, width = (workload.n, workload.m) if swap else (workload.m, workload.n)
        # Of the widths that need equally many tiles: the narrowest, and those with full-width stores.
        narrowest = {ceil_div(width, columns): columns for columns in reversed(_WIDTHS)}.values()
        widths = [w for w in _WIDTHS if w in narrowest or (w % 64 == 0 and w - 64 < width and not swap)]
        for columns, (consumers, pingpong), blocks in itertools.product(widths, _CREWS, (1, 2)):
            base = Plan(workload, target, inputs, swap, consumers, blocks, columns, pingpong)
            if base.tile_rows - 64 >= height:
                continue
            for (rows, across, split), resident in itertools.product(_CLUSTERS, (1, 2)):
                plan = replace(
                    base,
                    cluster_rows=rows,
                    cluster_columns=across,
                    split_k=split,
                    blocks_per_sm=resident,
                    stages=3,
                    promote=int(workload.in_type.scaled),
                )
                if _sensible(plan) and not plan.obstacle():
                    yield plan


def _sensible(plan: Plan) -> bool:
    height, width = plan.extents
    one_wave = plan.order.count <= plan.resident_clusters
    return (
        (plan.cluster_rows - 1) * plan.tile_rows < height
        and (plan.cluster_columns - 1) * plan.tile_columns < width
        and not (plan.pingpong and one_wave)
        and (one_wave or (plan.split_k == 1 and plan.multicast <= 2))
    )


def _memory_variants(geometry: Plan) -> Iterator[tuple[Plan, float]]:
    """Ways to share out shared memory, each with its most stages and a weight."""
    workload = geometry.workload
    row_bytes = staging_row_bytes(workload, geometry.tile_columns)
    stagings = {0: 1.0}
    if row_bytes and not geometry.swap and geometry.split_k == 1:
        parts = geometry.blocks * geometry.tile_columns * workload.out_type.size // row_bytes
        # Buffers worth 4 KiB a warp keep TMA busy; more of them free the consumers sooner.
        enough = 4096 // (FRAGMENT_ROWS * row_bytes)
        buffers = (min(parts, enough), min(parts, 2 * enough)) if tma_can_store(workload) else (1,)
        stagings = {0: 0.1, **evenly(buffers)}
    deep = geometry.stage_bytes <= 32 << 10 and geometry.steps >= 4 * geometry.split_k
    for slabs, staging in itertools.product((1, 2) if deep else (1,), stagings):
        plan = replace(geometry, slabs=slabs, staging=staging)
        useful = ceil_div(plan.steps, plan.split_k) * ceil_div(plan.order.count, plan.clusters)
        for stages in range(max(2, min(useful, _MAX_STAGES)), 1, -1):
            if not replace(plan, stages=stages).obstacle():
                fed = 1.0 if stages >= useful else {2: 0.02, 3: 0.4}.get(stages, 1.0)
                yield replace(plan, stages=stages), stagings[staging] * fed / slabs
                break


def _sketch(plan: Plan, weight: float) -> Sketch:
    workload, steps = plan.workload, ceil_div(plan.steps, plan.split_k)
    fewer = {count: 0.5 for count in (plan.stages * 3 // 4, plan.stages // 2) if count >= 3}
    # L2 holds about this many steps for every block with room to spare.
    room = plan.target.cache_bytes // 4 // (plan.clusters * plan.cluster * plan.stage_bytes)
    choices: dict[str, dict[int, float]] = {
        "stages": {plan.stages: 2.0, **fewer},
        "group": group_choices(plan.order.rows, plan.order.columns, plan.resident_clusters),
        "pdl": {0: 0.1, 1: 1.0, 2: 0.5},
        "prefetch": evenly(min(count, steps) for count in (0, max(1, room // 2), max(1, room))),
        "stream_input": {0: 1.0, 1: 1.0 if min(plan.order.rows, plan.order.columns) <= 2 else 0.2},
    }
    if plan.staging and tma_can_store(workload):
        choices["stream_output"] = evenly((0, 1))
    if plan.promote:
        longest = min(_MAX_UNPROMOTED_SLABS // plan.slabs, ceil_div(workload.k, ROW_BYTES * plan.slabs))
        choices["promote"] = {interval: float(interval) for interval in range(1, longest + 1)}
    fixed = {name: getattr(plan, name) for name in _DECISIONS if name not in choices}
    return Sketch(fixed, choices, weight)
