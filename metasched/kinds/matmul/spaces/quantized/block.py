"""Hopper's kernels for fp8 with a scale for each 128 of K."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar

from tvm import tirx

from metasched.codegen.emit import Expr, await_previous_kernel, when
from metasched.codegen.hopper.block_scales import SCALE_BYTES, ScaleLoader
from metasched.codegen.hopper.pipeline import WGMMA_ROWS
from metasched.codegen.hopper.scaled_loop import LeftOperand, ScaledMainLoop
from metasched.codegen.hopper.wgmma import PairedOperand, SharedOperand
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.values import global_address, wide
from metasched.integers import ceil_div
from metasched.kinds.matmul.spaces.gpu import inputs_of
from metasched.kinds.matmul.spaces.hopper import Hopper
from metasched.kinds.matmul.spaces.hopper.geometries import geometries
from metasched.kinds.matmul.spaces.hopper.kernel import Block, hopper_program
from metasched.kinds.matmul.spaces.hopper.plan import Plan
from metasched.kinds.matmul.spaces.invariance import breaks_invariance
from metasched.kinds.matmul.spaces.quantized.block_plan import ScaledPlan
from metasched.records import Decisions
from metasched.spaces.base import Program, Sketch
from metasched.target import Target
from metasched.workload import Matmul
from metasched.workload.quantized import SCALE_BLOCK

_SHARPNESS = 24  # as `hopper` weights its estimates


class ScaledBlock(Block):
    plan: ScaledPlan

    def _assist(self) -> None:
        plan = self.plan
        if not plan.scales:
            return
        blocks = ceil_div(plan.workload.k, SCALE_BLOCK)
        loader = ScaleLoader(self.thread, plan.scales, self.pipeline, self.producer_warp + 1, blocks)
        with when(loader.is_mine):
            await_previous_kernel(plan.pdl)
            with self.scheduler.each() as work:
                loader.load(work, self._scale_rows(work.tile))

    def _scale_rows(self, tile: Tile) -> list[Callable[[Expr], Expr]]:
        """Past the edge the last row is read again, for sums that are never stored."""
        plan = self.plan
        m, n = (tile.column, tile.row) if plan.swap else (tile.row, tile.column)

        def of_activations(offset: Expr) -> Expr:
            return self._row_of("scale_a", tirx.min(m + offset, tile.valid_rows - 1))

        def of_weights(offset: Expr) -> Expr:
            if not plan.workload.gate:
                return self._weight_scales("scale_b", tirx.min(n + offset, plan.workload.n - 1))
            run = WGMMA_ROWS if plan.swap else plan.tile_n  # rows of the gate, and then as many of `up`
            row = tirx.min(n + offset // (2 * run) * run + offset % run, plan.workload.n - 1)
            both = (self._weight_scales(name, row) for name in ("scale_b", "scale_up"))
            return tirx.Select(offset // run % 2 == 0, *both)

        return [of_weights, of_activations] if plan.swap else [of_activations, of_weights]

    def _row_of(self, name: str, row: Expr) -> Expr:
        pitch = self.plan.workload.operands[name].pitch
        return global_address(self.thread.addresses[name], wide(row) * pitch, SCALE_BYTES)

    def _weight_scales(self, name: str, n: Expr) -> Expr:
        return self._row_of(name, n // SCALE_BLOCK)

    def _left(self, first_row: Expr) -> LeftOperand:
        kind = PairedOperand if self.plan.workload.gate and self.plan.swap else SharedOperand
        return kind(self.thread, self.plan.stage, "rows", first_row)

    def _main_loop(self, first_row: Expr) -> Any:
        plan, right = self.plan, SharedOperand(self.thread, self.plan.stage, "columns")
        return ScaledMainLoop(
            self.pipeline,
            self._left(first_row),
            [right],
            plan.wgmma_blocks,
            first_row * (plan.wgmma_blocks // plan.blocks),
            plan.scales,
            plan.part_width,
            bool(plan.overlap),
            bool(plan.ahead),
        )


class HopperScaled(Hopper):
    name = "hopper_scaled"
    quantized = True
    fuses: ClassVar[tuple[str, ...]] = ("gate",)
    block: ClassVar[type[ScaledBlock]] = ScaledBlock

    def share(self, workload: Matmul, target: Target) -> float:
        if workload.weights or not workload.quantized or breaks_invariance(self.name, workload, target):
            return 0
        # Row scales need only the larger tiles that promoting in parts allows.
        return super().share(workload, target) * (
            workload.scaling == "block" or min(workload.m, workload.n) > 128
        )

    def plan(self, workload: Matmul, target: Target, decisions: Decisions) -> ScaledPlan:
        return ScaledPlan(workload, target, inputs_of(workload, True), **decisions)

    def geometries(self, workload: Matmul, target: Target) -> Iterable[Plan]:
        found = geometries(workload, target, inputs_of(workload, True), ScaledPlan)
        return (replace(plan, promote=0) for plan in found)

    def sketches(self, workload: Matmul, target: Target) -> list[Sketch]:
        found = [self._with_parts(each, workload, target) for each in super().sketches(workload, target)]
        most = max((each.weight for each in found), default=1)
        return [replace(each, weight=max(each.weight / most, 0.002)) for each in found]

    def _with_parts(self, sketch: Sketch, workload: Matmul, target: Target) -> Sketch:
        likeliest = {name: max(values, key=values.__getitem__) for name, values in sketch.choices.items()}
        plan = self.plan(workload, target, {**sketch.fixed, **likeliest})
        plan = replace(plan, column_parts=plan.wgmma_n // plan.part_width)
        overlaps = replace(plan, overlap=1)
        own: dict[str, dict[int, float]] = {
            "overlap": {0: 1.0} if overlaps.obstacle() else {0: 0.2, 1: 1.0},
            "ahead": {0: 0.4, 1: 1.0},
        }
        if "skew" in sketch.choices:
            own["skew"] = {skew: 1.0 if skew == 1 else 0.3 for skew in sketch.choices["skew"]}
        if min(plan.order.rows, plan.order.columns) <= 2:  # the weights are read once or twice
            own["stream_input"] = {0: 0.3, 1: 1.0}
        fixed = {name: getattr(plan, name) for name in sketch.fixed if name not in own}
        slowdown = (plan if overlaps.obstacle() else overlaps).slowdown
        return Sketch(fixed, {**sketch.choices, **own}, sketch.weight / slowdown**_SHARPNESS)

    def features(self, workload: Matmul, target: Target, decisions: Decisions) -> dict[str, float]:
        found = super().features(workload, target, decisions)
        return found | {
            "estimate": found["estimate"] + math.log(self.plan(workload, target, decisions).slowdown)
        }

    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program:
        return hopper_program(self.plan(workload, target, decisions), name, self.block)
