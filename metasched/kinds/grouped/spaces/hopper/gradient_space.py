"""Which kernels are worth trying for the weights' gradient, and how often."""

import itertools
import math
from dataclasses import fields, replace
from typing import Any

from metasched.codegen.hopper.pipeline import WGMMA_ROWS
from metasched.codegen.shared_tile import ROW_BYTES
from metasched.codegen.values import VECTOR_BYTES
from metasched.integers import ceil_div
from metasched.kinds.grouped.spaces.hopper.estimate import (
    L2_RATE,
    LAUNCH_CYCLES,
    MEMORY_RATE,
    STORE_RATE,
    group_sizes,
)
from metasched.kinds.grouped.spaces.hopper.gradient import GradientPlan, gradient_program
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.sampling_weights import favour_fastest, slowest
from metasched.target import Target
from metasched.workload.routed import Routed

_MOST_STAGES = 12


class HopperGroupedGradient(Space):
    name, takes = "hopper_grouped_gradient", Routed

    def share(self, workload: Any, target: Target) -> float:
        if target.arch != "sm_90a" or not self.suits(workload) or workload.layout != "tn":
            return 0
        aligned = all(2 * extent % VECTOR_BYTES == 0 for extent in (workload.n, workload.k))
        return 6.0 * (workload.in_type.size == 2 and aligned)

    def sketches(self, workload: Any, target: Target) -> list[Sketch]:
        found = []
        clusters = ((1, 1), (2, 1), (1, 2))
        for *tile, cluster, rows, staging in itertools.product(
            (1, 2), (64, 128, 192, 256), (0, 1), clusters, (16, 32, 64), (2, 4)
        ):
            plan = GradientPlan(workload, target, tile[0], tile[1], tile[2], *cluster, rows, staging=staging)
            if not plan.obstacle():
                deeper = (replace(plan, stages=stages) for stages in range(_MOST_STAGES, 1, -1))
                plan = next(each for each in deeper if not each.obstacle())
                found.append((plan, _estimated_cycles(plan)))
        return [_sketch(plan, weight) for plan, weight in favour_fastest(found, 40, 20)]

    def reject(self, workload: Any, target: Target, decisions: Decisions) -> str | None:
        if not self.share(workload, target):
            return "wgmma and TMA cannot take these operands"
        return GradientPlan(workload, target, **decisions).obstacle()

    def features(self, workload: Any, target: Target, decisions: Decisions) -> dict[str, float]:
        least = LAUNCH_CYCLES + max(
            workload.flops / (4096 * target.cores), workload.bytes_moved / MEMORY_RATE
        )
        return {"estimate": math.log(_estimated_cycles(GradientPlan(workload, target, **decisions)) / least)}

    def lower(self, workload: Any, target: Target, decisions: Decisions, name: str) -> Program:
        return gradient_program(GradientPlan(workload, target, **decisions), name)


def _sketch(plan: GradientPlan, weight: float) -> Sketch:
    choices = {"stream_output": {0: 0.5, 1: 1.0}}
    names = [item.name for item in fields(plan)][2:]
    return Sketch({name: getattr(plan, name) for name in names if name not in choices}, choices, weight)


def _estimated_cycles(plan: GradientPlan) -> float:
    workload, tiling = plan.workload, plan.tiling
    busy = sum(count * ceil_div(size, plan.step_rows) for size, count in group_sizes(workload).items())
    steps = (busy + workload.groups - workload.busy_groups) / workload.groups
    instructions = plan.step_rows // 16 * tiling.tile_m // WGMMA_ROWS
    reading = instructions * (16 + tiling.tile_n / 4)
    fetching = (
        sum(plan.stage.buffers[name].byte_count * (1 + 1 / count) / 2 for name, count in plan.sharers.items())
        / L2_RATE
    )
    limits = (
        instructions * tiling.tile_n / 2,
        reading + plan.stage.byte_count / ROW_BYTES,
        fetching,
        1400 / (plan.stages - 1),
        150,
    )
    summing = steps * (slowest(*limits) + 0.06 * fetching + 0.1 * reading + 10)
    storing = 400 + tiling.tile_m * tiling.tile_n * workload.output.dtype.size / STORE_RATE * (
        1 - 0.05 * plan.staging
    )
    tile = max(summing, (summing + storing) / 2) + 0.2 * storing if plan.pingpong else summing + storing
    return LAUNCH_CYCLES + slowest(
        ceil_div(tiling.order.count, tiling.clusters) * tile, workload.bytes_moved / MEMORY_RATE
    )
