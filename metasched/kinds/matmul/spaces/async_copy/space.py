"""Which `cp.async` kernels are worth trying for a workload."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from metasched.codegen.emit import WARP
from metasched.codegen.inputs import Directions
from metasched.codegen.stores import staging_row_bytes
from metasched.codegen.stream_k import MOST_PARTS, shared_tiles
from metasched.codegen.tile_scheduler import group_choices
from metasched.integers import ceil_div, round_up
from metasched.kinds.matmul.spaces.async_copy.kernel import async_copy_program
from metasched.kinds.matmul.spaces.async_copy.plan import BOTH_INPUTS, SMALLER_INPUT, Plan, turned_inputs
from metasched.kinds.matmul.spaces.gpu import inputs_of, pdl_choices, tiling_features
from metasched.kinds.matmul.spaces.invariance import OTHER_ORDER, breaks_invariance, order_is_fixed
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.sampling_weights import evenly, favour_fastest
from metasched.target import Target
from metasched.workload import Matmul

_GEOMETRY = ("warps_down", "warps_across", "warp_rows", "warp_columns", "blocks_per_sm", "global_split")
_SPLITS = (2, 3, 4, 5, 6, 8, 12)
_START_CYCLES, _LOAD_RATE = 1500, 40  # of a block; bytes a cycle into one multiprocessor
_WASTE = 1.08  # a smaller loss to the last wave would not pay for adding up parts
_STREAM_K_WASTE = 1.02  # it adds up fewer parts
_REUSE = 256
_LONGEST_LOOP = 2048  # multiply-adds; more take seconds to compile


def _has_long_k(workload: Matmul, target: Target) -> bool:
    return workload.in_type.size == 8 and target.sm >= 90


def _worth_cutting(plan: Plan, waste: float) -> bool:
    """Whether K may be cut, and the last wave of tiles leaves so many multiprocessors idle."""
    tiles = plan.order.count
    return round_up(tiles, plan.target.cores) > waste * tiles and not order_is_fixed(plan.workload)


def _streamed(plan: Plan) -> Iterator[Plan]:
    """Its stream-K form, if each block gets a few steps."""
    streamed = replace(plan, stream_k=1)
    long_enough = plan.steps >= 8 and plan.order.count * plan.steps >= 4 * streamed.blocks
    if long_enough and _worth_cutting(plan, _STREAM_K_WASTE) and not streamed.obstacle():
        yield streamed


def _splits(plan: Plan) -> Iterator[Plan]:
    """Its forms with equal parts, each of which has a few steps."""
    tiles, cores = plan.order.count, plan.target.cores
    if plan.workload.accumulator.size == 4 and _worth_cutting(plan, _WASTE):
        most = min(plan.steps // 4, 2 * cores * plan.blocks_per_sm // tiles)
        yield from (replace(plan, global_split=parts) for parts in _SPLITS if parts <= most)


class _AsyncCopySpace(Space):
    tensor_cores: ClassVar[bool]
    sketch_count: ClassVar[int] = 16
    # The sides must be powers of two, because `SharedTile.moved` relies on it.
    warp_tiles: ClassVar[tuple[tuple[int, int], ...]]

    @abstractmethod
    def _products_a_cycle(self, workload: Matmul) -> float:
        """Roughly how many multiply-adds one multiprocessor does in a cycle."""

    @abstractmethod
    def _own_choices(self, plan: Plan) -> dict[str, dict[int, float]]: ...

    def _plan(self, workload: Matmul, target: Target, decisions: Decisions) -> Plan:
        k_major: Directions = None
        if self.tensor_cores and workload.in_type.size in (1, 4):
            k_major = True  # `ldmatrix` transposes 16-bit elements only
        if which := decisions.get("transpose"):
            a, b = turned_inputs(workload, which)
            k_major = (False if a else None, False if b else None)
        return Plan(workload, target, inputs_of(workload, k_major), self.tensor_cores, **decisions)

    def sketches(self, workload: Matmul, target: Target) -> list[Sketch]:
        estimates = [(plan, self._cycles(plan)) for plan in self._geometries(workload, target)]
        uncut = [plan for plan, _ in estimates if not plan.exchange and plan.can_stream]
        streamed = [(each, self._cycles(each)) for plan in uncut for each in _streamed(plan)]
        # The estimate is rough, so the best whole tiles stay however good the split ones look.
        whole = favour_fastest((each for each in estimates if not each[0].exchange), self.sketch_count, 10)
        chosen = {plan: weight / 2 for plan, weight in whole} | dict(
            favour_fastest(estimates, self.sketch_count, 10)
        )
        chosen |= favour_fastest(streamed, self.sketch_count, 10)
        sketches = []
        for plan, weight in chosen.items():
            deepest = min(5, plan.steps + 1)
            stages = [count for count in range(2, deepest + 1) if not replace(plan, stages=count).obstacle()]
            choices = {
                "stages": {count: 0.4 if count == 2 else 1.0 for count in stages},
                "group": group_choices(
                    plan.order.rows, plan.order.columns, target.cores * plan.blocks_per_sm
                ),
                "pdl": pdl_choices(workload, {0: 0.2, 1: 1.0}) if target.sm >= 90 else {0: 1.0},
                **self._own_choices(plan),
            }
            fixed = {name: getattr(plan, name) for name in _GEOMETRY}
            if plan.can_stream:
                fixed["stream_k"] = plan.stream_k
            copying = self._plan(workload, target, fixed | {"transpose": max(choices.get("transpose", [0]))})
            fixed["block_copy"] = int(copying.inputs.can_copy_in_blocks)
            sketches.append(Sketch(fixed, choices, weight))
        return sketches

    def _geometries(self, workload: Matmul, target: Target) -> Iterator[Plan]:
        least_rows, least_columns = self.warp_tiles[0]
        for (rows, columns), down, across in itertools.product(self.warp_tiles, (1, 2, 4, 8), (1, 2, 4, 8)):
            # A tile may exceed the matrix only if it is the smallest there is.
            too_tall = down * rows >= 2 * max(workload.m, least_rows)
            too_wide = across * columns >= 2 * max(workload.n, least_columns)
            if down * across > 16 or too_tall or too_wide:
                continue
            for resident in sorted({1, 2, 3, max(1, 16 // (down * across))}):
                geometry = dict(zip(_GEOMETRY, (down, across, rows, columns, resident, 1), strict=True))
                plan = self._plan(workload, target, geometry)
                if not plan.obstacle():
                    yield plan
                    yield from _splits(plan)

    def _cycles(self, plan: Plan) -> float:
        rows, columns = plan.tile_m, plan.tile_n
        warps = plan.threads // WARP
        multiplying = rows * columns * plan.tile_k / self._products_a_cycle(plan.workload)
        reading = warps * (plan.warp_rows + plan.warp_columns)  # a row of a stage takes one cycle
        loading = plan.stage_bytes / _LOAD_RATE
        step = max(multiplying, reading, loading) + 0.3 * (reading + loading)
        if not self.tensor_cores:
            step += 0.7 * reading  # reads and multiply-adds compete for issue slots
            step *= 1 + 0.12 * sum(each.k_major for each in plan.stage.buffers.values())  # bank conflicts
        tiles = ceil_div(plan.blocks, plan.target.cores)
        resident = min(tiles, plan.blocks_per_sm)
        # Four schedulers need two warps each to cover latencies; other blocks cover a block's start and end.
        idle = max(1, 4 / (warps * resident)) * (1.1 if warps * resident < 8 else 1)
        summing = ceil_div(plan.steps, plan.global_split) * step * idle
        parts, pieces = plan.global_split, 1
        if plan.stream_k:
            share, shared = plan.order.count / plan.blocks, shared_tiles(plan.order.count, plan.blocks, 1)
            summing, pieces = summing * share, math.ceil(share) + 1
            parts = 1 + min(ceil_div(plan.blocks, shared or plan.blocks), MOST_PARTS)
        adding_up = (
            parts * (600 + rows * columns * plan.workload.accumulator.size / 64) if plan.exchange else 0
        )
        copied = 2 * sum(source.stored.data_bytes for source, _ in plan.inputs.copies)
        copying = copied and 2 * _START_CYCLES + copied / _LOAD_RATE / plan.target.cores
        return (
            copying + tiles * (summing + pieces * (_START_CYCLES + rows * columns / 8) / resident) + adding_up
        )

    def _estimate(self, plan: Plan) -> float:
        """The logarithm of the time over the least that this space could take, plus what its share says."""
        workload, target = plan.workload, plan.target
        multiplying = workload.flops / 2 / self._products_a_cycle(workload) / target.cores
        least = _START_CYCLES + max(multiplying, workload.bytes_moved / _LOAD_RATE / target.cores)
        return math.log(self._cycles(plan) / least) - 0.2 * math.log(self.share(workload, target) or 1)

    def reject(self, workload: Matmul, target: Target, decisions: Decisions) -> str | None:
        if breaks_invariance(self.name, workload, target):
            return OTHER_ORDER
        plan = self._plan(workload, target, decisions)
        reorders = plan.exchange or plan.sum_sets > 1 or plan.long_k != _has_long_k(workload, target)
        if order_is_fixed(workload) and reorders:
            return OTHER_ORDER
        return plan.obstacle()

    def features(self, workload: Matmul, target: Target, decisions: Decisions) -> dict[str, float]:
        plan = self._plan(workload, target, decisions)
        tile, resident = (plan.tile_m, plan.tile_n), target.cores * plan.blocks_per_sm
        return tiling_features(workload, target, tile, plan.blocks, resident) | {
            "estimate": self._estimate(plan),
            "family": (plan.global_split > 1) + 2 * plan.stream_k,
            "steps": plan.steps * plan.order.count / plan.blocks,
            "bytes_in_flight": (plan.stages - 1) * plan.stage_bytes,
            "registers": plan.registers,
            "warps_a_core": plan.threads // WARP * plan.blocks_per_sm,
        }

    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program:
        return async_copy_program(self._plan(workload, target, decisions), name)


class AsyncMma(_AsyncCopySpace):
    name = "mma"
    defaults: ClassVar[Decisions] = {"block_copy": 0, "global_split": 1, "stream_k": 0}
    fuses = ("norm",)
    tensor_cores = True
    warp_tiles = ((16, 16), (16, 32), (32, 16), (16, 64), (32, 32), (32, 64), (64, 32), (64, 64))

    def share(self, workload: Matmul, target: Target) -> float:
        first_sm = workload.product_type.tensor_core_sm
        if first_sm is None or target.sm < first_sm or breaks_invariance(self.name, workload, target):
            return 0
        # wgmma is half as fast again, but its tiles have 64 rows and start slowly.
        small = workload.m * workload.n < 64 * 64 or workload.flops < 2**27
        # Hopper's `mma.sync` has no fp8 of its own, and converts to float16 first.
        competes = workload.in_type.size == 8 or (small and not workload.in_type.scaled)
        return 1.0 if target.arch != "sm_90a" or competes else 0.02

    def _products_a_cycle(self, workload: Matmul) -> float:
        return 128 if workload.in_type.size == 8 else 2048 / workload.in_type.size

    def _own_choices(self, plan: Plan) -> dict[str, dict[int, float]]:
        workload = plan.workload
        has_long_k = _has_long_k(workload, plan.target)
        return {
            "staging": evenly((0, 1) if staging_row_bytes(workload.out_type, plan.warp_columns) else (0,)),
            "slabs": {1: 1.0, 2: 0.6} if plan.steps >= 8 else {1: 1.0},
            "overlap": evenly((0, 1) if plan.steps > 1 else (0,)),
            "long_k": evenly((1,) if has_long_k and order_is_fixed(workload) else range(1 + has_long_k)),
        }


class AsyncFma(_AsyncCopySpace):
    name = "fma"
    tensor_cores = False
    warp_tiles = ((16, 32), (32, 16), (16, 64), (32, 32), (32, 64), (64, 32), (64, 64), (32, 128), (128, 32))
    sketch_count = 24
    defaults: ClassVar[Decisions] = dict.fromkeys(
        ("transpose_on_load", "block_copy", "stream_k", "spread"), 0
    ) | {"global_split": 1, "sum_sets": 1}

    def share(self, workload: Matmul, target: Target) -> float:
        """It takes the 32-bit inputs that tensor cores are not allowed to round."""
        dtype = workload.product_type
        return float(target.sm >= 80 and dtype.size == 4 and dtype.tensor_core_sm is None)

    def _products_a_cycle(self, workload: Matmul) -> float:
        return 128

    def _own_choices(self, plan: Plan) -> dict[str, dict[int, float]]:
        # The squarer a lane's tile, the fewer loads a multiply-add.
        def loads(down: int) -> float:
            return plan.warp_rows / down + plan.warp_columns * down / WARP

        # A lane reads vectors of four rows and of four columns.
        downs = [
            down for down in (4, 8) if min(plan.warp_rows // down, plan.warp_columns * down // WARP) >= 4
        ]
        lanes = favour_fastest(((down, loads(down)) for down in downs), keep=2, sharpness=6)
        workload = plan.workload
        along_k = sum(map(workload.k_contiguous, "ab"))
        copies, on_load = {0: 1.0}, evenly(range(1 + bool(along_k)))
        # A copy is repaid only where every element is used many times.
        if along_k and min(workload.m, workload.n) >= _REUSE:
            copies = {0: 0.3, BOTH_INPUTS: 1.0}
        if along_k == 2:  # turning one of the two halves the register bank conflicts
            on_load[SMALLER_INPUT] = 1.0
            if max(workload.m, workload.n) >= _REUSE:
                copies[SMALLER_INPUT] = 1.0
        unrolls = {4: 0.2, 8: 0.5, 16: 1.0, 32: 1.0}
        choices = {
            "lanes_down": dict(lanes),
            "unroll": {k: weight for k, weight in unrolls.items() if k * plan.sum_registers <= _LONGEST_LOOP},
            "by_column": {0: 1.0, 1: 0.3},
            "serpentine": {0: 0.3, 1: 1.0},
            "transpose": copies,
            "transpose_on_load": on_load,
        }
        if plan.tile_k in choices["unroll"] and plan.steps >= 4:
            choices["spread"] = {0: 0.5, 1: 1.0}
        if not order_is_fixed(workload) and not replace(plan, sum_sets=2).obstacle():
            choices["sum_sets"] = evenly((1, 2))
        return choices
