"""The Hopper kernel with packed weights, which it decodes into `wgmma`'s registers. It always has `swap`."""

from dataclasses import dataclass, replace
from functools import cached_property

from metasched.codegen.emit import Expr
from metasched.codegen.fragments import Fragments
from metasched.codegen.hopper.packed import (
    MOST_CODE_BYTES,
    PackedLoader,
    PackedMainLoop,
    PackedStage,
    decoding_registers,
)
from metasched.codegen.hopper.tma import TmaLoad, TmaLoader
from metasched.codegen.hopper.wgmma import MainLoop
from metasched.codegen.packed_fragments import MMA_K
from metasched.codegen.shared_tile import SharedTile
from metasched.codegen.tile_scheduler import Tiling, Work
from metasched.kinds.matmul.spaces.gpu import weights_of
from metasched.kinds.matmul.spaces.hopper.kernel import Block
from metasched.kinds.matmul.spaces.hopper.plan import Plan
from metasched.runtime.artifact import TensorMap
from metasched.workload.formats import WeightFormat, format_of


@dataclass(frozen=True)
class PackedPlan(Plan):
    depth: int = 2  # the 16s of K that are decoded, and then given to the tensor cores together

    @property
    def stores_wide(self) -> bool:
        return True

    @property
    def form(self) -> WeightFormat:
        return format_of(self.workload.weights)

    @cached_property
    def stage(self) -> PackedStage:
        activations = SharedTile(self.inputs.a, self.tile_n, self.tile_k)
        weights = {each.stored.name: each for each in weights_of(self.workload, self.inputs)}
        return PackedStage.of(activations, weights, self.tile_m)

    @cached_property
    def loads(self) -> list[tuple[TmaLoad, SharedTile]]:
        """Only the activations are worth a multicast. The weights are the stage's to describe."""
        return [(TmaLoad("columns", 1, self.cluster_rows), self.stage.buffers["columns"])]

    @cached_property
    def stage_bytes(self) -> int:
        return self.stage.loaded_bytes

    @property
    def staging_offset(self) -> int:
        return max(super().staging_offset, self.stages * self.stage.byte_count)

    @property
    def tiling(self) -> Tiling:
        return replace(super().tiling, skips_columns=self.skips_columns)

    @property
    def skips_columns(self) -> bool:
        return bool(self.workload.min_m) and self.order.columns > 1

    @property
    def registers_needed(self) -> int:
        return super().registers_needed + decoding_registers(
            self.form, self.tile_k, self.wgmma_blocks, self.depth
        )

    def obstacle(self) -> str | None:
        if not self.swap or self.cluster_columns > 1 or self.promote:
            return "packed weights are the instruction's rows, and each block loads its own"
        if self.tile_k // MMA_K % (2 * self.depth):
            return "two batches of registers take turns, so a stage needs an even number of them"
        if 2 * self.tile_k * self.form.bits > MOST_CODE_BYTES:
            return "a tile's codes do not fit in one TMA box"
        if self.skips_columns and self.group < self.order.rows:
            return "tiles past a run-time M can be skipped only if they come last"
        return super().obstacle()


class PackedBlock(Block):
    plan: PackedPlan

    @staticmethod
    def tensor_maps(plan: Plan) -> dict[str, TensorMap]:
        assert isinstance(plan, PackedPlan)
        return plan.stage.weight_maps(plan.l2_promotion) | Block.tensor_maps(plan)

    def _loader(self) -> TmaLoader:
        plan = self.plan
        # The weights come from further away, so they are requested first.
        loads = [*plan.stage.weight_loads(bool(plan.stream_input)), *(load for load, _ in plan.loads)]
        return PackedLoader(self.thread, plan.stage, loads)

    def _main_loop(self, first_row: Expr) -> MainLoop:
        plan = self.plan
        return PackedMainLoop(
            self.pipeline, plan.stage, first_row, plan.blocks, plan.workload.in_type, plan.depth
        )

    def _multiply_in_turn(
        self, main_loop: MainLoop, work: Work, consumer: Expr, turn: Expr
    ) -> list[Fragments]:
        main_loop.start(work)
        return super()._multiply_in_turn(main_loop, work, consumer, turn)
