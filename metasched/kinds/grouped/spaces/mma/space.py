"""Which kernels are worth trying for grouped products and layers on sm_80 and later, and how often."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from metasched.codegen.tile_scheduler import MAX_TILES
from metasched.codegen.values import VECTOR_BYTES
from metasched.kinds.grouped.spaces.mma import estimate
from metasched.kinds.grouped.spaces.mma.cuda_cores import TILING, CudaCores
from metasched.kinds.grouped.spaces.mma.kernels import Layer, grouped_program, most_blocks
from metasched.kinds.grouped.spaces.mma.plan import ProductPlan, Tiling
from metasched.kinds.grouped.spaces.mma.runs import Multiplier
from metasched.kinds.grouped.spaces.mma.tensor_cores import TensorCores
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.sampling_weights import favour_fastest
from metasched.target import Target
from metasched.workload import Experts, Workload
from metasched.workload.formats import TILE_ROWS
from metasched.workload.routed import Routed

_PREFIXES = ("", "down_")  # of each product's decisions
_RUN_ROWS = (8, 16, 24, 32, 48, 64, 96, 128)
_TILINGS = [
    Tiling(*each)
    for each in itertools.product(
        (1, 2, 4), (1, 2, 4, 8), (1, 2, 4, 8), (64, 128, 192, 256, 384, 512), (2, 3, 4, 6)
    )
    if each[1] * each[2] <= 8
]
_MOST_UNROLLED = 4096  # sums times K in a stage: 256 instructions, which keeps compiling quick
_LAUNCH_CYCLES = 2500  # of a sort or a weighted sum between dependent launches


def pdl_choices(target: Target) -> dict[str, dict[int, float]]:
    return {"pdl": {1: 1.0} if target.sm >= 90 else {0: 1.0}}


def suits_tensor_cores(workload: Routed, target: Target) -> bool:
    """They must know its type, and `cp.async` needs rows of whole vectors."""
    dtype, extents = workload.in_type, [each.k for each in workload.products]
    if workload.layout != "nt":
        extents += [each.n for each in workload.products]
    apart = isinstance(workload, Experts) and bool(workload.weights) and not workload.interleaved
    if apart and workload.products[1].k % TILE_ROWS:  # up would start inside a packed tile
        return False
    known = dtype.size <= 2 and target.sm >= (dtype.tensor_core_sm or 0)
    return known and all(dtype.size * extent % VECTOR_BYTES == 0 for extent in extents)


def _program(
    plans: list[ProductPlan], multiplier: type[Multiplier], decisions: Decisions, name: str
) -> Program:
    workload, pdl = plans[0].workload, decisions["pdl"]
    if isinstance(workload, Experts):
        direct = bool(decisions.get("direct"))
        return Layer(workload, plans[0], plans[1], multiplier, direct, pdl).program(name)
    return grouped_program(plans[0], multiplier, pdl, name)


def _plan(workload: Routed, product: int, tiling: Tiling, rows: int, direct: bool) -> ProductPlan:
    teams = workload.fan_out if direct and product else 1
    return ProductPlan(workload, workload.products[product], tiling, rows, teams)


def _plans(workload: Routed, decisions: Decisions) -> list[ProductPlan]:
    plans = []
    for index, prefix in enumerate(_PREFIXES[: len(workload.products)]):
        tiling = Tiling(*(decisions[prefix + name] for name in Tiling._fields))
        plan = _plan(workload, index, tiling, decisions["rows"], bool(decisions.get("direct")))
        plans.append(
            replace(
                plan,
                blocks_per_sm=decisions[f"{prefix}blocks_per_sm"],
                stream_input=decisions["stream_input"],
            )
        )
    return plans


def decisions_for(
    workload: Routed, tilings: Sequence[Tiling], rows: int, direct: bool, target: Target
) -> Decisions:
    found = {"rows": rows} | ({"direct": int(direct)} if isinstance(workload, Experts) else {})
    for index, (prefix, tiling) in enumerate(zip(_PREFIXES, tilings, strict=False)):
        found |= {prefix + name: value for name, value in tiling._asdict().items()}
        found[f"{prefix}blocks_per_sm"] = estimate.resident(
            _plan(workload, index, tiling, rows, direct), target
        )
    return found


def _is_wasteful(plan: ProductPlan) -> bool:
    """Half of the block would have nothing to do, or a stage would never be used."""
    tiling = plan.tiling
    return (
        (plan.columns >= 2 * plan.half_n and plan.columns > TILE_ROWS)
        or (plan.tile_k >= 2 * plan.product.k and (tiling.deep > 1 or tiling.chunk > 128))
        or (tiling.chunk % 3 == 0 and plan.product.k % 192 > 0)
        or plan.halves * tiling.tiles * plan.octets * tiling.chunk > _MOST_UNROLLED
        or tiling.stages > plan.steps + 1
    )


def ranked_tilings(
    workload: Routed, product: int, rows: int, direct: bool, target: Target
) -> list[tuple[Tiling, float]]:
    """With their cycles, from the fastest."""
    plans = (_plan(workload, product, tiling, rows, direct) for tiling in _TILINGS)
    possible = (plan for plan in plans if not _is_wasteful(plan) and not estimate.obstacle(plan, target))
    return sorted(
        ((plan.tiling, estimate.cycles(plan, target, direct)) for plan in possible), key=lambda pair: pair[1]
    )


def _shortlist(ranked: list[tuple[Tiling, float]], count: int) -> list[tuple[Tiling, float]]:
    """At most two for each arrangement of warps, since the estimate is too crude to choose among those."""
    found: list[tuple[Tiling, float]] = []
    for tiling, cycles in ranked:
        if len(found) < count and sum(other[:3] == tiling[:3] for other, _ in found) < 2:
            found.append((tiling, cycles))
    return found


def _routes(workload: Routed) -> list[tuple[int, bool]]:
    """The longest run, and whether the sort is left out."""
    mean = workload.slots / workload.busy_groups
    useful = [rows for rows in _RUN_ROWS if min(mean, 64) <= 1.5 * rows and rows <= 3 * mean + 8]
    unsorted = isinstance(workload, Experts) and mean < 2
    return [(rows, False) for rows in useful] + [(1, True)] * unsorted


@functools.lru_cache(maxsize=32)
def _structures(workload: Routed, target: Target, shared_bytes: int) -> list[tuple[Decisions, float]]:
    """`shared_bytes` is only here because targets compare without it."""
    found, layer = [], isinstance(workload, Experts)
    for rows, direct in _routes(workload):
        products = range(len(workload.products))
        lists = [
            _shortlist(ranked_tilings(workload, each, rows, direct, target), 8 if layer else 24)
            for each in products
        ]
        for chosen in itertools.product(*lists):
            cycles = sum(each for _, each in chosen) + 2 * _LAUNCH_CYCLES * (layer and not direct)
            found.append(
                (decisions_for(workload, [tiling for tiling, _ in chosen], rows, direct, target), cycles)
            )
    return favour_fastest(found, keep=128, sharpness=10)


def _choices(workload: Routed, target: Target, fixed: Decisions) -> dict[str, dict[int, float]]:
    read_once = workload.slots / workload.busy_groups <= fixed["rows"]
    return pdl_choices(target) | {"stream_input": {1: 1.0, 0: 0.05} if read_once else {0: 1.0, 1: 0.3}}


class _GpuSpace(Space):
    takes = Routed

    def suits(self, workload: Workload) -> bool:
        return isinstance(workload, Routed) and workload.layout != "tn"


class GroupedMma(_GpuSpace):
    name = "grouped_mma"

    def share(self, workload: Any, target: Target) -> float:
        if not self.suits(workload) or target.sm < 80 or not suits_tensor_cores(workload, target):
            return 0
        # It is at its best where the weights' bytes are the floor. With more rows, `wgmma` is faster.
        rows = workload.slots / workload.busy_groups
        return 6.0 if rows <= 10 else 2.0 if rows <= 40 else 0.3

    def sketches(self, workload: Any, target: Target) -> list[Sketch]:
        structures = _structures(workload, target, target.shared_bytes)
        return [Sketch(fixed, _choices(workload, target, fixed), weight) for fixed, weight in structures]

    def reject(self, workload: Any, target: Target, decisions: Decisions) -> str | None:
        for plan in _plans(workload, decisions):
            if reason := estimate.obstacle(plan, target):
                return reason
            if most_blocks(plan) > MAX_TILES:
                return "too many blocks"
        return None

    def features(self, workload: Any, target: Target, decisions: Decisions) -> dict[str, float]:
        plans, direct = _plans(workload, decisions), bool(decisions.get("direct"))
        times = [estimate.cycles(plan, target, direct) for plan in plans]
        found = {"estimate": math.log(sum(times) / estimate.least_cycles(workload, target))}
        for prefix, plan in zip(_PREFIXES, plans, strict=False):
            found[f"{prefix}blocks_a_core"] = estimate.resident(plan, target)
            found[f"{prefix}steps"] = plan.steps
        return found

    def lower(self, workload: Any, target: Target, decisions: Decisions, name: str) -> Program:
        return _program(_plans(workload, decisions), TensorCores, decisions, name)


class GroupedCudaCores(_GpuSpace):
    """For all that `grouped_mma` cannot take."""

    name = "grouped_cuda_cores"

    def share(self, workload: Any, target: Target) -> float:
        return float(self.suits(workload) and target.sm >= 80 and not suits_tensor_cores(workload, target))

    def sketches(self, workload: Any, target: Target) -> list[Sketch]:
        # A run costs its rows' loads and multiply-adds, and about four rows' worth for its weights.
        costs = ((rows, estimate.expected_runs(workload, rows) * (rows + 4)) for rows in (1, 2, 4, 8, 16))
        return [Sketch({}, {"rows": dict(favour_fastest(costs, 3, 4))} | pdl_choices(target))]

    def lower(self, workload: Any, target: Target, decisions: Decisions, name: str) -> Program:
        plans = [ProductPlan(workload, product, TILING, decisions["rows"]) for product in workload.products]
        return _program(plans, CudaCores, decisions, name)
