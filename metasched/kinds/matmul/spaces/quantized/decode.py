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
from metasched.kinds.matmul.spaces.quantized.decode_kernel import Plan, decode_program
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.sampling_weights import evenly, favour_fastest
from metasched.target import Target
from metasched.workload import Matmul
from metasched.workload.formats import Packing

_STRUCTURE = ("tiles", "octets", "warps", "chunk", "ahead")
_REGISTER_FILE, _MOST_REGISTERS, _MOST_WARPS = 65536, 255, 48  # of a multiprocessor, a thread, and resident
_LATENCY, _BYTES_A_CYCLE = 900, 20  # of device memory, as one multiprocessor sees it


class Decode(Space):
    name = "decode"
    quantized = True
    fuses = ("norm", "gate")
    defaults: ClassVar[Decisions] = {"lean": 0}

    def share(self, workload: Matmul, target: Target) -> float:
        applies = target.sm >= 80 and bool(workload.weights)
        return float(applies and not breaks_invariance(self.name, workload, target))

    def sketches(self, workload: Matmul, target: Target) -> list[Sketch]:
        choices = {"pdl": pdl_choices(workload, {0: 1.0, 1: 1.0, 2: 0.3}) if target.sm >= 90 else {0: 1.0}}
        estimates = (
            (plan, _cycles(plan, target)) for plan in _plans(workload) if not _obstacle(plan, target)
        )
        return [
            Sketch(
                {name: getattr(plan, name) for name in _STRUCTURE} | {"lean": 1},
                choices
                | {"blocks_per_sm": evenly((1, min(_resident(plan, target), _blocks_a_core(plan, target))))},
                weight,
            )
            for plan, weight in favour_fastest(estimates, keep=48, sharpness=6)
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
        least = workload.bytes_moved / (target.cores * _BYTES_A_CYCLE) + 2 * _LATENCY
        return tiling_features(workload, target, tile, blocks, _resident(plan, target) * target.cores) | {
            "estimate": math.log(_cycles(plan, target) / least),
            "steps": plan.chunks / plan.warps,
            "registers": _registers(plan),
            "shared_fill": plan.shared_bytes / target.shared_bytes,
        }

    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program:
        return decode_program(Plan(workload, **decisions), name)


def _plans(workload: Matmul) -> Iterator[Plan]:
    sizes = (1, 2, 3, 4), (1, 2, 4, 8), (1, 2, 4, 8, 16), (64, 128, 256), (0, 1)
    for structure in itertools.product(*sizes):
        plan = Plan(workload, *structure)
        if (
            plan.steps >= 1
            and plan.steps <= plan.packing.steps
            and plan.tiles <= plan.packing.tiles
            and plan.octets // 2 * FRAGMENT_COLUMNS < workload.m
            and plan.warps < 2 * plan.chunks
            and (plan.warps < plan.chunks or not plan.ahead)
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
    if _registers(plan) > min(_MOST_REGISTERS, _REGISTER_FILE // (plan.warps * WARP)) - 8:
        return "the weights in flight, the activations and the sums do not fit in registers"
    if plan.shared_bytes > target.shared_bytes:
        return "the warps' activations do not fit in shared memory"
    if order_is_fixed(plan.workload) and (plan.warps, plan.chunk) != _invariant_split(plan.packing):
        return OTHER_ORDER
    return "too many blocks" if plan.down * plan.across > MAX_TILES else None


def _resident(plan: Plan, target: Target) -> int:
    """The blocks that one multiprocessor holds."""
    by_registers = _REGISTER_FILE // (_registers(plan) * plan.warps * WARP)
    by_memory = target.shared_bytes // (plan.shared_bytes + 1024)
    return max(1, min(by_registers, by_memory, _MOST_WARPS // plan.warps, 24))


def _blocks_a_core(plan: Plan, target: Target) -> int:
    return ceil_div(plan.down * plan.across, target.cores)


def _cycles(plan: Plan, target: Target) -> float:
    """The busiest multiprocessor's: its bytes, its instructions, and its waits for memory, in part hidden."""
    blocks, rounds = _blocks_a_core(plan, target), ceil_div(plan.chunks, plan.warps)
    weights = 4 * plan.streams * plan.packing.tile_words
    memory = blocks * (weights / min(plan.down, 2) + plan.rows * plan.workload.k) / _BYTES_A_CYCLE
    per_chunk = 30 + plan.chunk / 16 * (plan.streams * (16 + 6 * plan.octets) + 4 * plan.octets)
    issue = blocks * plan.warps * (rounds * per_chunk + 60 + 20 * plan.streams * plan.octets) / 4
    round_trip = max(_LATENCY, 2 * per_chunk) if plan.ahead else _LATENCY + 2 * per_chunk
    waits = ceil_div(blocks, _resident(plan, target)) * (rounds * round_trip + _LATENCY / 2)
    return math.hypot(memory, issue, waits) + _LATENCY
