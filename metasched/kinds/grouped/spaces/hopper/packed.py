"""Grouped products with packed weights, which the consumers decode into `wgmma`'s registers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tvm import tirx

from metasched.codegen.emit import Expr, ptx
from metasched.codegen.hopper.packed import (
    MOST_CODE_BYTES,
    PackedLoader,
    PackedMainLoop,
    PackedStage,
    decoding_registers,
)
from metasched.codegen.hopper.pipeline import WGMMA_ROWS
from metasched.codegen.inputs import Input
from metasched.codegen.packed_fragments import MMA_K
from metasched.codegen.shared_tile import SharedTile, Stage
from metasched.codegen.tile_scheduler import Tile
from metasched.kinds.grouped.spaces.hopper.kernel import Block
from metasched.kinds.grouped.spaces.hopper.plan import Plan, Product
from metasched.kinds.grouped.spaces.hopper.space import HopperGrouped
from metasched.runtime.artifact import TensorMap
from metasched.target import Target
from metasched.workload.formats import TILE_ROWS, WeightFormat, format_of

_SPARE_REGISTERS = 12  # with fewer, ptxas waits for each instruction before it decodes for the next
_DECODING_CYCLES = 26  # for a warp's 16 x 16 weights


def packed_matrices(product: Product, parts: int = 1) -> list[Input]:
    """The packed weights as a batch, with each group's rows cut into `parts` matrices."""
    stored, tiles = product.weights, product.n // TILE_ROWS
    assert stored.packed
    each = replace(
        stored,
        batch=product.workload.group_count,
        rows=tiles // parts,
        stride=tiles * stored.pitch,
        packed=replace(stored.packed, n=product.n // parts),
    )
    return [Input(each, True, part * each.rows * stored.pitch * stored.dtype.size) for part in range(parts)]


@dataclass(frozen=True)
class PackedPlan(Plan):
    narrow_width = 32

    depth: int = 1  # the 16s of K that are decoded, and then given to the tensor cores together

    @property
    def form(self) -> WeightFormat:
        return format_of(self.product.workload.weights)

    @property
    def parts(self) -> int:
        """The gate's rows and up's are loaded as two matrices."""
        return 2 if self.product.paired else 1

    @cached_property
    def stage(self) -> PackedStage:
        product = self.product
        weights = {f"{product.name}{i}": each for i, each in enumerate(packed_matrices(product, self.parts))}
        run = SharedTile(product.source, self.tile_columns, self.tile_k)
        return PackedStage.of(run, weights, self.layout.tile_m // self.parts)

    @cached_property
    def weight_bytes(self) -> int:
        return sum(box.loaded_bytes for box in self.stage.boxes.values())

    @property
    def registers_needed(self) -> int:
        decoding = decoding_registers(self.form, self.tile_k, self.blocks, self.depth)
        return super().registers_needed + decoding + _SPARE_REGISTERS

    def instruction_cycles(self, width: int) -> tuple[float, float]:
        """Few warps on a scheduler cannot hide each other's latencies."""
        decoding = _DECODING_CYCLES * (1 + 0.8 / (self.layout.per_tile * self.blocks_per_sm))
        return ((width / 2) ** 3 + decoding**3) ** (1 / 3), self.form.bits + width / 4

    def choices(self) -> dict[str, dict[int, float]]:
        return {
            "depth": {depth: float(depth) for depth in (1, 2) if not replace(self, depth=depth).obstacle()}
        }

    def obstacle(self) -> str | None:
        if self.cluster_columns > 1:
            return "each block loads its own packed weights"
        if self.tile_k // MMA_K % (2 * self.depth):
            return "two batches of registers take turns, so a stage needs an even number of them"
        if 2 * self.tile_k * self.form.bits > MOST_CODE_BYTES or self.slabs not in (1, 2, 4):
            return "a tile's codes do not fit in one TMA box"
        return super().obstacle()


class _Loader(PackedLoader):
    def prefetch(self, tile: Tile, step: Expr) -> None:
        for load in self.loads:
            for _, place in self.boxes(load, tile, step):
                ptx(
                    "cp.async.bulk.prefetch.tensor.3d.L2.global", self.thread.addresses[load.map_name], *place
                )


class PackedBlock(Block):
    plan: PackedPlan

    @staticmethod
    def weight_maps(plan: Any) -> dict[str, TensorMap]:
        return dict(plan.stage.weight_maps(plan.l2_promotion))

    @classmethod
    def parameters(cls, plan: Any) -> list[str]:
        return super().parameters(plan) + [plan.product.name] * plan.form.row_scales

    def weight_loader(self) -> _Loader:
        return _Loader(
            self.thread, self.plan.stage, self.plan.stage.weight_loads(bool(self.plan.stream_input))
        )

    def weights_tile(self, tile: Tile) -> Tile:
        return replace(tile, row=tirx.truncdiv(tile.row, self.plan.parts))

    def main_loop(self, first_block: Expr, stage: Stage) -> PackedMainLoop:
        assert isinstance(stage, PackedStage)
        plan, dtype = self.plan, self.product.workload.in_type
        first_row = first_block * (WGMMA_ROWS // plan.parts)
        return PackedMainLoop(self.pipeline, stage, first_row, plan.blocks // plan.parts, dtype, plan.depth)


class HopperGroupedPacked(HopperGrouped):
    name, quantized = "hopper_grouped_packed", True
    plan_type, block_type = PackedPlan, PackedBlock
    layouts = (*HopperGrouped.layouts, (4, 1, 0), (4, 2, 0))

    def share(self, workload: Any, target: Target) -> float:
        """Block-scaled fp8 is faster where it stays fp8."""
        share = super().share(workload, target)
        return share / 6 if share and workload.scaling == "block" else share

    def reads(self, workload: Any) -> bool:
        """The gate's rows and up's must not share a tile of the packing."""
        paired = getattr(workload, "interleaved", True) is False
        return super().reads(workload) and not (paired and workload.inner % TILE_ROWS)

    def structures(self, product: Product, columns: int) -> list[dict[str, int]]:
        return [{"slabs": n} for n in (1, 2, 4) if n == 1 or (n * columns <= 256 and 32 * n < product.k)]
