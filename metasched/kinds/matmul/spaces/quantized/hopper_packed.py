"""Which `wgmma` kernels are worth trying for packed weights, and how often."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from heapq import nsmallest
from itertools import product
from typing import cast

from metasched.codegen.hopper.pipeline import WGMMA_ROWS, ConsumerLayout
from metasched.integers import ceil_div
from metasched.kinds.matmul.spaces.gpu import inputs_of
from metasched.kinds.matmul.spaces.hopper import Hopper
from metasched.kinds.matmul.spaces.hopper.estimate import least_cycles
from metasched.kinds.matmul.spaces.hopper.geometries import variants
from metasched.kinds.matmul.spaces.hopper.kernel import hopper_program
from metasched.kinds.matmul.spaces.hopper.plan import wants_lean_epilogue
from metasched.kinds.matmul.spaces.hopper.space import sketch_of
from metasched.kinds.matmul.spaces.invariance import order_is_fixed
from metasched.kinds.matmul.spaces.quantized.hopper_packed_estimate import estimated_cycles
from metasched.kinds.matmul.spaces.quantized.hopper_packed_kernel import PackedBlock, PackedPlan
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch
from metasched.spaces.sampling_weights import favour_fastest
from metasched.target import Target
from metasched.workload import Matmul

_LAYOUTS = [
    ConsumerLayout(warpgroups, blocks, pingpong)
    for warpgroups, pingpong in ((1, False), (2, False), (3, False), (4, False), (2, True))
    for blocks in (1, 2)
]
_GEOMETRIES, _SKETCHES = 40, 64


class HopperPacked(Hopper):
    name = "hopper_packed"
    quantized = True

    def share(self, workload: Matmul, target: Target) -> float:
        if target.arch != "sm_90a" or not workload.weights:
            return 0
        # Up to 16 rows `decode` is as near to the memory's rate, and starts sooner.
        return 12.0 if workload.m > 32 else 2.0 if workload.m > 16 else 0.08

    def plan(self, workload: Matmul, target: Target, decisions: Decisions) -> PackedPlan:
        return PackedPlan(workload, target, inputs_of(workload), **decisions)

    def sketches(self, workload: Matmul, target: Target) -> list[Sketch]:
        usual = (plan for each in _geometries(workload, target) for plan in _best_variants(each, 1))
        promising = favour_fastest(_estimated(usual), _GEOMETRIES, 1)
        plans = (plan for geometry, _ in promising for plan in _best_variants(geometry, 2))
        return [_sketch(plan, weight) for plan, weight in favour_fastest(_estimated(plans), _SKETCHES, 12)]

    def features(self, workload: Matmul, target: Target, decisions: Decisions) -> dict[str, float]:
        cycles = estimated_cycles(self.plan(workload, target, decisions))
        estimate = math.log(cycles / least_cycles(workload, target))
        return super().features(workload, target, decisions) | {"estimate": estimate}

    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program:
        return hopper_program(self.plan(workload, target, decisions), name, PackedBlock)


def _widths(m: int) -> list[int]:
    """The narrowest for each count of tiles. Narrow ones fill the GPU unsplit, but decode more often."""
    least = 96 if m > 512 else 48 if m > 128 else 32
    candidates = range(256, min(least, m) - 1, -16 if m > 512 else -8)
    return sorted({ceil_div(m, tile_n): tile_n for tile_n in candidates}.values())


def _geometries(workload: Matmul, target: Target) -> Iterator[PackedPlan]:
    inputs, in_order = inputs_of(workload), order_is_fixed(workload)
    for tile_n, layout, resident in product(_widths(workload.m), _LAYOUTS, (1, 2, 3, 4)):
        if layout.tile_m - WGMMA_ROWS >= workload.n or layout.warpgroups * resident > 6:
            continue
        plan = PackedPlan(
            *(workload, target, inputs, 1, layout.warpgroups, layout.blocks, tile_n, int(layout.pingpong)),
            blocks_per_sm=resident,
            lean_epilogue=int(wants_lean_epilogue(workload)),
            depth=1,
        )
        tiles, slots = plan.order.count, plan.resident_clusters
        plan = replace(plan, group=plan.order.rows)
        if plan.obstacle() or (layout.pingpong and tiles <= slots):
            continue
        forms = [plan] * (tiles > slots - target.cores)
        if forms and tile_n >= 32 and plan.order.rows > 1:
            forms.append(replace(plan, cluster_rows=2, group=ceil_div(plan.order.rows, 2)))
        for parts in () if in_order else range(2, min(8, slots // tiles, plan.steps // 2) + 1):
            if tiles * parts > max(slots - target.cores, min(target.cores // 2, 4 * tiles)):
                forms += [replace(plan, split_k=parts, push=1), replace(plan, global_split=parts)]
        if not in_order and tiles % slots and plan.steps >= 8 and resident == 1:
            forms += [replace(plan, stream_k=waves) for waves in ((1, 2) if tiles > slots else (1,))]
        yield from (each for each in forms if not each.obstacle())


def _best_variants(geometry: PackedPlan, count: int) -> list[PackedPlan]:
    return nsmallest(count, cast(Iterator[PackedPlan], variants(geometry)), estimated_cycles)


def _estimated(plans: Iterable[PackedPlan]) -> Iterator[tuple[PackedPlan, float]]:
    return ((plan, estimated_cycles(plan)) for plan in plans)


def _sketch(plan: PackedPlan, weight: float) -> Sketch:
    sketch = sketch_of(plan, weight)
    choices = dict(sketch.choices)
    choices["depth"] = {
        depth: weight
        for depth, weight in ((1, 0.5), (2, 1.0), (4, 0.5))
        if not replace(plan, depth=depth).obstacle()
    }
    if plan.skips_columns:
        choices["group"] = {plan.order.rows: 1.0}
    return Sketch({name: value for name, value in sketch.fixed.items() if name != "depth"}, choices, weight)
