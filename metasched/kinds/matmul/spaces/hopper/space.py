"""Which Hopper kernels are worth trying for a workload, and how often."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from functools import partial
from heapq import nsmallest
from itertools import islice
from typing import ClassVar

from metasched.codegen.inputs import Inputs
from metasched.codegen.output import can_turn
from metasched.codegen.shared_tile import ROW_BYTES
from metasched.codegen.stores import tma_can_store
from metasched.codegen.tile_scheduler import group_choices
from metasched.integers import ceil_div
from metasched.kinds.matmul.spaces.gemv import Gemv
from metasched.kinds.matmul.spaces.gpu import can_pair, inputs_of, pdl_choices, tiling_features
from metasched.kinds.matmul.spaces.hopper.estimate import estimated_cycles, least_cycles
from metasched.kinds.matmul.spaces.hopper.geometries import geometries, variants
from metasched.kinds.matmul.spaces.hopper.interleaving import interleaved, periods
from metasched.kinds.matmul.spaces.hopper.kernel import hopper_program
from metasched.kinds.matmul.spaces.hopper.plan import MAX_UNPROMOTED_SLABS, Plan
from metasched.kinds.matmul.spaces.invariance import order_is_fixed
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.sampling_weights import evenly, favour_fastest
from metasched.target import Target
from metasched.workload import Matmul

_GEOMETRIES, _VARIANTS, _SKETCHES = 64, 3, 128
_NO_DECISIONS = ("workload", "target", "inputs")


class Hopper(Space):
    name = "hopper"
    fuses: ClassVar[tuple[str, ...]] = ("norm", "gate")
    defaults: ClassVar[Decisions] = dict.fromkeys(
        ("stream_k", "push", "trim", "early", "lean_epilogue", "store_columns", "block_copy", "preload"), 0
    ) | {"global_split": 1, "wide_store": 0}

    def share(self, workload: Matmul, target: Target) -> float:
        dtype = workload.product_type
        # wgmma exists on sm_90a alone, and has no float64 form.
        has_wgmma = target.arch == "sm_90a" and dtype.tensor_core_sm is not None and dtype.size < 8
        return float(has_wgmma and can_pair(workload) and not _left_to_gemv(workload, target))

    def plan(self, workload: Matmul, target: Target, decisions: Decisions) -> Plan:
        batch = interleaved(workload, decisions.get("interleave", 1))
        return Plan(batch, target, _inputs(batch), **decisions)

    def geometries(self, workload: Matmul, target: Target) -> Iterable[Plan]:
        for period in sorted(periods(workload)):
            batch = interleaved(workload, period)
            yield from geometries(batch, target, _inputs(batch), partial(Plan, interleave=period))

    def sketches(self, workload: Matmul, target: Target) -> list[Sketch]:
        typical = (
            plan for geometry in self.geometries(workload, target) for plan in islice(variants(geometry), 1)
        )
        promising = favour_fastest(crowded(typical, 0.01), _GEOMETRIES, 1)
        plans = (
            plan
            for geometry, _ in promising
            for plan in nsmallest(_VARIANTS, variants(geometry), estimated_cycles)
        )
        return [
            sketch_of(plan, weight) for plan, weight in favour_fastest(crowded(plans, 0.004), _SKETCHES, 24)
        ]

    def reject(self, workload: Matmul, target: Target, decisions: Decisions) -> str | None:
        if decisions.get("interleave", 1) not in periods(workload):
            return "these rows cannot be interleaved so"
        return self.plan(workload, target, decisions).obstacle()

    def features(self, workload: Matmul, target: Target, decisions: Decisions) -> dict[str, float]:
        plan = self.plan(workload, target, decisions)
        order, sides = plan.order, (plan.tile_m, plan.tile_n)
        tile = sides[::-1] if plan.swap else sides
        blocks, resident = (
            order.count * plan.cluster.size * plan.global_split,
            plan.resident_clusters * plan.cluster.size,
        )
        down = min(plan.group, order.rows)
        across = min(order.columns, ceil_div(plan.clusters, down))
        wave_rows = down * plan.tile_m * plan.cluster_rows + across * plan.tile_n * plan.cluster_columns
        tiling = tiling_features(plan.workload, target, tile, blocks, resident)
        if plan.stream_k:
            tiling |= {"wave_fill": 1, "blocks_a_core": plan.clusters * plan.cluster.size / target.cores}
        return tiling | {
            "estimate": math.log(estimated_cycles(plan) / least_cycles(workload, target)),
            "family": plan.family,
            "steps": plan.steps / plan.parts,
            "bytes_in_flight": (plan.stages - 1) * plan.stage_bytes,
            "shared_fill": plan.shared_bytes / target.shared_bytes,
            "registers": plan.registers_needed,
            "multicast": plan.cluster.multicast,
            "reuse": min(order.rows, order.columns),
            "wave_in_l2": wave_rows * workload.k * workload.in_type.size / target.cache_bytes,
            "prefetched": plan.prefetch * plan.parts / plan.steps,
            "store_bytes": plan.store_row_bytes * bool(plan.staging),
        }

    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program:
        return hopper_program(self.plan(workload, target, decisions), name)


def _left_to_gemv(workload: Matmul, target: Target) -> bool:
    """In a chain of one-row products, `gemv` is as fast, and a kernel of this space would slow the next.

    That starts while our stages still fill the multiprocessor, and so keeps a small L1 to its end.
    """
    fills_the_gpu = workload.n >= 8 * target.cores and not workload.quantized
    return workload.constant and workload.m == 1 and fills_the_gpu and Gemv().share(workload, target) > 0


def _inputs(workload: Matmul) -> Inputs:
    # wgmma transposes 16-bit elements only.
    return inputs_of(workload, k_major=None if workload.in_type.size == 2 else True)


def crowded(plans: Iterable[Plan], penalty: float) -> Iterator[tuple[Plan, float]]:
    """Estimates that grow by `penalty` for each better plan of the same family, so that no family is lost."""
    better = Counter[int]()
    for plan, cycles in sorted(((plan, estimated_cycles(plan)) for plan in plans), key=lambda pair: pair[1]):
        yield plan, cycles * (1 + penalty * better[plan.family])
        better[plan.family] += 1


def sketch_of(plan: Plan, weight: float) -> Sketch:
    workload, order, steps = plan.workload, plan.order, plan.steps // plan.parts
    read_once = min(order.rows, order.columns) == 1
    choices: dict[str, dict[int, float]] = {
        # With a short K, a shallow pipeline can start sooner.
        "stages": {count: 0.25 for count in (plan.stages * 3 // 4, 4) if 3 <= count < plan.stages}
        | {plan.stages: 1.0},
        "group": group_choices(order.rows, order.columns, plan.resident_clusters),
        "pdl": pdl_choices(workload, {0: 0.5, 1: 1.0, 2: 0.5}),
        # A few steps cover the time to set up. More pay where many blocks wait for the same cold data.
        "prefetch": {min(count, steps): 0.1 if read_once else 0.4 for count in (plan.stages, 12)}
        | {min(count, steps): weight for count, weight in ((0, 0.4), (4, 0.3), (1, 0.5), (2, 1.0))},
        "early": {0: 0.4, 1: 1.0},
        "lookahead": evenly((0, 1) if plan.stages < steps else (0,)),
        "l2_promotion": {128: 1.0, 256: 0.6},
        "stream_input": {0: 1.0, 1: 1.0 if read_once else 0.2},
    }
    if plan.can_preload:
        del choices["early"], choices["lookahead"]
        choices["preload"] = {min(4, plan.stages): 0.4} | {plan.stages: 1.0}
        # A's first loads queue behind the weights', and requests into L2 keep memory busy meanwhile.
        choices["prefetch"] = {0: 0.3} | {min(count, steps): weight for count, weight in ((2, 0.5), (4, 1.0))}
    if plan.staging and tma_can_store(workload.operands["c"]):
        # A line that two tiles share would go to memory half written.
        choices["stream_output"] = {0: 1.0, 1: 1.0 if workload.operands["c"].rows_aligned(ROW_BYTES) else 0.1}
    if plan.swap and not plan.stores_wide and can_turn(workload.operands["c"]):
        choices["wide_store"] = {0: 0.3, 1: 1.0}
    if plan.layout.per_tile == 2 and order.count > plan.clusters and not plan.exchange:
        choices["skew"] = evenly(skew for skew in (0, 1, 2) if not replace(plan, skew=skew).obstacle())
    if plan.promote and not order_is_fixed(workload):
        longest = min(MAX_UNPROMOTED_SLABS // plan.slabs, plan.steps)
        choices["promote"] = {interval: float(interval**2) for interval in range(1, longest + 1)}
    names = (item.name for item in fields(plan) if item.name not in _NO_DECISIONS)
    fixed = {name: getattr(plan, name) for name in names if name not in choices}
    if plan.interleave == 1:
        del fixed["interleave"]  # so the kernel keeps the key under which it may be stored
    # This costs nothing where it applies, so it is not left to chance.
    fixed["block_copy"] = int(plan.inputs.can_copy_in_blocks)
    return Sketch(fixed, choices, weight)
