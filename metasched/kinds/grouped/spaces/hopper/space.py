"""Which kernels are worth trying for rows that are sorted by group, and how often."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from metasched.codegen.hopper.run_store import CHUNK_ROWS
from metasched.codegen.shared_tile import ROW_BYTES
from metasched.codegen.values import VECTOR_BYTES
from metasched.integers import round_up
from metasched.kinds.grouped.spaces.hopper.estimate import (
    LAUNCH_CYCLES,
    MEMORY_RATE,
    estimated_cycles,
    group_sizes,
    runs,
)
from metasched.kinds.grouped.spaces.hopper.kernel import Block
from metasched.kinds.grouped.spaces.hopper.plan import Plan, Product
from metasched.kinds.grouped.spaces.hopper.programs import Assembly
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.sampling_weights import favour_fastest
from metasched.target import Target
from metasched.workload import Experts
from metasched.workload.routed import Routed

_MOST_STAGES, _MOST_WIDTHS = 12, 3
_SHARPNESS = 20
_CLUSTERS = ((1, 1), (2, 1), (1, 2))


class HopperGrouped(Space):
    """A layer's two products have decisions of their own, named `gate_up_...` and `down_...`."""

    name, takes = "hopper_grouped", Routed
    plan_type: ClassVar[type[Plan]] = Plan
    block_type: ClassVar[type[Block]] = Block
    # Consumers, their blocks, and whether they take turns.
    layouts: ClassVar[tuple[tuple[int, int, int], ...]] = (
        (1, 1, 0),
        (1, 2, 0),
        (2, 1, 0),
        (2, 2, 0),
        (2, 1, 1),
        (2, 2, 1),
        (3, 1, 0),
        (3, 2, 0),
    )

    def share(self, workload: Any, target: Target) -> float:
        if (
            target.arch != "sm_90a"
            or not self.suits(workload)
            or workload.layout == "tn"
            or not self.reads(workload)
        ):
            return 0
        # With a row or two an expert, `mma.sync` is as fast, and may need no sort.
        return 1.0 if workload.slots < workload.group_count else 6.0

    def reads(self, workload: Any) -> bool:
        """TMA needs rows that start on 16-byte boundaries."""
        extents = [each.k for each in workload.products] + [
            each.n for each in workload.products if workload.layout == "nn"
        ]
        return workload.in_type.size == 2 and all(2 * extent % VECTOR_BYTES == 0 for extent in extents)

    def assembly(self, workload: Any, gather: int) -> Assembly:
        return Assembly(workload, bool(gather), self.plan_type.multiplies_fp8)

    def plans(self, workload: Any, target: Target, decisions: Decisions) -> list[Plan]:
        names = self.plan_type.decision_names()
        return [
            self.plan_type(product, target, **{name: decisions[_key(product, name)] for name in names})
            for product in self.assembly(workload, decisions.get("gather", 0)).products
        ]

    def sketches(self, workload: Any, target: Target) -> list[Sketch]:
        layer, found = isinstance(workload, Experts), []
        for gather in (0, 1) if layer else (0,):
            best = [
                self._promising(each, target, 7 if layer else 24)
                for each in self.assembly(workload, gather).products
            ]
            for plans in itertools.product(*best):
                cycles = sum(time for _, time in plans) + _copy_cycles(workload, gather)
                found.append((({"gather": gather} if layer else {}, [plan for plan, _ in plans]), cycles))
        return [self._sketch(*each, weight) for each, weight in favour_fastest(found, 48, _SHARPNESS)]

    def reject(self, workload: Any, target: Target, decisions: Decisions) -> str | None:
        if target.arch != "sm_90a" or workload.layout == "tn" or not self.reads(workload):
            return "wgmma and TMA cannot take these operands"
        return next(filter(None, (plan.obstacle() for plan in self.plans(workload, target, decisions))), None)

    def features(self, workload: Any, target: Target, decisions: Decisions) -> dict[str, float]:
        plans = self.plans(workload, target, decisions)
        cycles = sum(map(estimated_cycles, plans)) + _copy_cycles(workload, decisions.get("gather", 0))
        least = LAUNCH_CYCLES + max(
            workload.flops / (4096 * target.cores), workload.bytes_moved / MEMORY_RATE
        )
        return {"estimate": math.log(cycles / least)}

    def lower(self, workload: Any, target: Target, decisions: Decisions, name: str) -> Program:
        assembly = self.assembly(workload, decisions.get("gather", 0))
        return assembly.program(self.plans(workload, target, decisions), self.block_type, name)

    def _promising(self, product: Product, target: Target, count: int) -> list[tuple[Plan, float]]:
        """The estimate ranks best among kernels that share out the work alike, so each way gets its turn."""
        timed = sorted(
            ((plan, estimated_cycles(plan)) for plan in self.geometries(product, target)),
            key=lambda pair: pair[1],
        )
        better, crowded = Counter[Any](), []
        for plan, cycles in timed:
            family = plan.layout, plan.cluster_rows, plan.cluster_columns
            crowded.append((plan, cycles * (1 + 0.02 * better[family])))
            better[family] += 1
        return sorted(crowded, key=lambda pair: pair[1])[:count]

    def geometries(self, product: Product, target: Target) -> Iterator[Plan]:
        longest = max(group_sizes(product.workload))
        for columns, cluster in itertools.product(range(CHUNK_ROWS, 257, CHUNK_ROWS), _CLUSTERS):
            longest_run = longest / cluster[1]
            if not min(longest_run / 2, 96) <= columns <= round_up(math.ceil(1.2 * longest_run), CHUNK_ROWS):
                continue
            if max(cluster) > 1 and longest < Plan.narrow_width:
                continue  # memory is the limit, and multicast saves only L2's time
            shared = _run_decisions(product, columns, cluster, self.plan_type.narrow_width)
            for layout, resident, own in itertools.product(
                self.layouts, (1, 2), self.structures(product, columns)
            ):
                plan = self.plan_type(
                    product,
                    target,
                    layout[0],
                    layout[1],
                    columns,
                    pingpong=layout[2],
                    blocks_per_sm=resident,
                    **shared,
                    **own,
                )
                # The main loop holds a stage until it has the next, so a third must be on its way.
                if not replace(plan, stages=3).obstacle():
                    yield _deepest(plan)

    def structures(self, product: Product, columns: int) -> list[dict[str, int]]:
        """Further decisions that change what fits."""
        longer = columns <= 96 and product.k * product.source.size > ROW_BYTES
        return [{"slabs": slabs} for slabs in ((1, 2) if longer else (1,))]

    def _sketch(self, fixed: Decisions, plans: list[Plan], weight: float) -> Sketch:
        fixed, choices = dict(fixed), dict[str, dict[int, float]]()
        for plan in plans:
            own = _choices(plan)
            choices |= {_key(plan.product, name): values for name, values in own.items()}
            fixed |= {
                _key(plan.product, name): getattr(plan, name)
                for name in plan.decision_names()
                if name not in own
            }
        return Sketch(fixed, choices, weight)


def _key(product: Product, decision: str) -> str:
    return f"{product.name}_{decision}" if product.routing and decision != "pdl" else decision


def _copy_cycles(workload: Routed, gather: int) -> float:
    if gather or not isinstance(workload, Experts):
        return 0
    return LAUNCH_CYCLES + workload.slots * workload.hidden * workload.in_type.size / MEMORY_RATE


def _run_decisions(product: Product, columns: int, cluster: tuple[int, int], narrow: int) -> dict[str, int]:
    """Widths and boxes that suit the lengths of the routing's runs."""
    found = runs(product.workload, columns, cluster[1])
    count = sum(share for _, share in found)
    # Each further width takes time to compile, so it must serve a fair share of the runs.
    narrower = (columns - index * CHUNK_ROWS for index in range(1, _MOST_WIDTHS))
    wanted = [w for w in narrower if w >= narrow and sum(n for rows, n in found if rows <= w) > count / 5]
    box = min(max(sum(rows * share for rows, share in found) / count / 3, 8), 64)
    return {
        "cluster_rows": cluster[0],
        "cluster_columns": cluster[1],
        "widths": 1 + len(wanted),
        "box_rows": min(
            (rows for rows in range(8, columns + 1, 8) if columns % rows == 0),
            key=lambda rows: abs(rows - box),
        ),
    }


def _deepest(plan: Plan) -> Plan:
    """With the most stages that fit, and then the most room for the output."""
    stagings = [(2, 2), (2, 1), (1, 1)][plan.tile_columns == CHUNK_ROWS :] if plan.product.can_stage else []
    for stages in range(min(plan.shared_limit // plan.stage_bytes, _MOST_STAGES), 1, -1):
        for buffers, chunks in stagings or [(0, 1)]:
            if not (found := replace(plan, stages=stages, staging=buffers, store_chunks=chunks)).obstacle():
                return found
    return plan


def _choices(plan: Plan) -> dict[str, dict[int, float]]:
    product = plan.product
    found = runs(product.workload, plan.tile_columns, plan.cluster_columns)
    read_once = sum(share for _, share in found) < 1.2 * product.workload.busy_groups
    choices = {"stream_input": {0: 0.3, 1: 1.0} if read_once else {0: 1.0, 1: 0.2}}
    if plan.staging and product.output.stored.data_bytes > plan.target.cache_bytes / 2:
        choices["stream_output"] = {0: 0.5, 1: 1.0}
    if product.ends_ready:
        choices["prefetch"] = {0: 0.3, min(plan.stages, plan.steps): 1.0}
    if not replace(plan, skew=1).obstacle() and plan.tile_columns > plan.narrow_width:
        choices["skew"] = {0: 0.5, 1: 1.0}
    return choices | plan.choices()
