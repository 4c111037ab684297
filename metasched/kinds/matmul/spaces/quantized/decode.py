"""Which decode kernels are worth trying for packed weights, and how often."""

import itertools
import math
from collections.abc import Iterator
from typing import ClassVar

from metasched.codegen.emit import WARP
from metasched.codegen.fragments import FRAGMENT_COLUMNS
from metasched.codegen.packed_fragments import lane_words
from metasched.codegen.tile_scheduler import MAX_TILES
from metasched.integers import ceil_div, round_up
from metasched.kinds.matmul.spaces.gpu import pdl_choices, tiling_features
from metasched.kinds.matmul.spaces.invariance import OTHER_ORDER, breaks_invariance, order_is_fixed
from metasched.kinds.matmul.spaces.quantized.decode_kernel import decode_program
from metasched.kinds.matmul.spaces.quantized.decode_plan import Plan
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.occupancy import MOST_REGISTERS, REGISTER_FILE, resident_blocks
from metasched.spaces.sampling_weights import favour_fastest, slowest
from metasched.target import Target
from metasched.workload import Matmul
from metasched.workload.formats import Packing

_STRUCTURE = ("tiles", "octets", "warps", "chunk", "ahead", "lean", "stages")
_MOST_BLOCKS = 24  # in a multiprocessor
_LAUNCH, _WAVE, _LATENCY = 3000, 3400, 470  # cycles
_MEMORY_RATE, _L2_RATE = 18, 32  # bytes a cycle, for one multiprocessor


class Decode(Space):
    name = "decode"
    quantized = True
    fuses = ("norm", "gate")
    defaults: ClassVar[Decisions] = {"lean": 0, "stages": 0}

    def share(self, workload: Matmul, target: Target) -> float:
        applies = target.sm >= 80 and bool(workload.weights)
        return float(applies and not breaks_invariance(self.name, workload, target))

    def sketches(self, workload: Matmul, target: Target) -> list[Sketch]:
        choices = {"pdl": pdl_choices(workload, {0: 0.4, 1: 1.0, 2: 0.3}) if target.sm >= 90 else {0: 1.0}}
        estimates = (
            (plan, _cycles(plan, target)) for plan in _plans(workload) if not _obstacle(plan, target)
        )
        return [
            Sketch(
                {name: getattr(plan, name) for name in _STRUCTURE},
                choices
                | {
                    "blocks_per_sm": {1: 0.3}
                    | {min(_resident(plan, target), _blocks_a_core(plan, target)): 1.0}
                },
                weight,
            )
            for plan, weight in favour_fastest(estimates, keep=48, sharpness=12)
        ]

    def reject(self, workload: Matmul, target: Target, decisions: Decisions) -> str | None:
        plan = Plan(workload, **decisions)
        short_sums = plan.packing.format.code == "e2m1" and not plan.lean
        if breaks_invariance(self.name, workload, target) or (order_is_fixed(workload) and short_sums):
            return OTHER_ORDER
        return _obstacle(plan, target)

    def features(self, workload: Matmul, target: Target, decisions: Decisions) -> dict[str, float]:
        plan = Plan(workload, **decisions)
        tile, blocks = (plan.octets * FRAGMENT_COLUMNS, plan.columns), plan.down * plan.across
        least = workload.bytes_moved / (target.cores * _MEMORY_RATE) + _LAUNCH
        return tiling_features(workload, target, tile, blocks, _resident(plan, target) * target.cores) | {
            "estimate": math.log(_cycles(plan, target) / least),
            "steps": plan.chunks / plan.warps,
            "registers": _registers(plan),
            "shared_fill": plan.shared_bytes / target.shared_bytes,
        }

    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program:
        return decode_program(Plan(workload, **decisions), name)


def _plans(workload: Matmul) -> Iterator[Plan]:
    sizes = itertools.product((1, 2, 3, 4), (1, 2, 4, 8), (1, 2, 4, 8, 16), (64, 128, 256))
    depths = (0, 0), (1, 0), (0, 1), (0, 2), (0, 3)
    for size, (ahead, stages) in itertools.product(sizes, depths):
        plan = Plan(workload, *size, ahead, lean=1, stages=stages)
        if (
            plan.steps >= 1
            and plan.steps <= plan.packing.steps
            and plan.tiles <= plan.packing.tiles
            and plan.octets // 2 * FRAGMENT_COLUMNS < workload.m
            and plan.warps < 2 * plan.chunks
            and max(ahead, stages - 1, bool(stages)) * plan.warps < plan.chunks
        ):
            yield plan


def _registers(plan: Plan) -> int:
    weights = sum(lane_words(plan.packing.format)) * plan.streams * plan.steps * (1 + plan.ahead)
    return round_up(30 + weights + plan.octets * (plan.chunk // 8 + 4 * plan.streams + 4), 8)


def _invariant_split(packing: Packing) -> tuple[int, int]:
    """The warps and the chunk alone decide the order of a sum, so under `invariant` K fixes them."""
    chunk = 128 if packing.k > 64 else packing.format.step
    return 8 if packing.k >= 8 * chunk else 1, chunk


def _obstacle(plan: Plan, target: Target) -> str | None:
    if plan.ahead and plan.stages:
        return "weights are requested ahead in one way only"
    if _registers(plan) > min(MOST_REGISTERS, REGISTER_FILE // (plan.warps * WARP)) - 8:
        return "the weights in flight, the activations and the sums do not fit in registers"
    if plan.shared_bytes > target.shared_bytes:
        return "the warps' activations do not fit in shared memory"
    if order_is_fixed(plan.workload) and (plan.warps, plan.chunk) != _invariant_split(plan.packing):
        return OTHER_ORDER
    return "too many blocks" if plan.down * plan.across > MAX_TILES else None


def _resident(plan: Plan, target: Target) -> int:
    return min(resident_blocks(target, plan.warps * WARP, _registers(plan), plan.shared_bytes), _MOST_BLOCKS)


def _blocks_a_core(plan: Plan, target: Target) -> int:
    return ceil_div(plan.down * plan.across, target.cores)


def _cycles(plan: Plan, target: Target) -> float:
    """The busiest multiprocessor's. The constants are rounded from a fit to trials."""
    blocks, form = _blocks_a_core(plan, target), plan.packing.format
    resident = min(blocks, _resident(plan, target))
    fragment = 7.5 + 7.2 * plan.octets + (160 / form.group if form.group else 0) + 1.2 * bool(plan.stages)
    per_chunk = 4 + plan.chunk / 16 * (plan.streams * fragment + 6 * plan.octets)
    issuing = blocks * (plan.chunks * per_chunk + plan.warps * (20 + 110 * plan.streams * plan.octets)) / 4
    # Blocks that run together share their activations in L1, unless stages have taken its room.
    activations = plan.rows * plan.workload.k * (1 if plan.stages else 0.16 + 0.84 / resident)
    fetching = blocks * (4 * plan.streams * plan.packing.tile_words + activations) / _L2_RATE
    round_trip = _LATENCY + 1.6 * per_chunk
    if plan.ahead or plan.stages:
        round_trip = max(_LATENCY / max(plan.stages, 1), 1.6 * per_chunk)
    waiting = ceil_div(blocks, resident) * (ceil_div(plan.chunks, plan.warps) * round_trip + _WAVE)
    # What is in flight when the last bytes arrive has yet to be multiplied.
    tail = per_chunk * max(resident * plan.warps / 4, 1) * (0.48 + 0.22 * plan.stages)
    reading = plan.workload.bytes_moved / (target.cores * _MEMORY_RATE)
    return _LAUNCH + slowest(issuing, fetching, waiting, reading) + tail
