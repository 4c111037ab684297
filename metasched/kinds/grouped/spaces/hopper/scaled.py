"""Grouped products of fp8 with fp8. Scales for each 128 of K come with the stages, and others at the end."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from tvm import tirx

from metasched.codegen.emit import Expr, await_previous_kernel, when
from metasched.codegen.fragments import FRAGMENT_COLUMNS, Fragments
from metasched.codegen.hopper.block_scales import ScaledSide, ScaleLoader, StagedScales
from metasched.codegen.hopper.grouped_loads import RUN, WEIGHTS, WeightLoader
from metasched.codegen.hopper.pipeline import WGMMA_ROWS
from metasched.codegen.hopper.scaled_loop import PackedFp8Operand, ScaledMainLoop
from metasched.codegen.hopper.wgmma import SharedOperand
from metasched.codegen.inputs import Input
from metasched.codegen.shared_tile import ROW_BYTES, Stage
from metasched.codegen.tile_scheduler import Tile, Work
from metasched.codegen.values import VECTOR_BYTES, load_words, unpack
from metasched.integers import ceil_div
from metasched.kinds.grouped.spaces.gpu_routing import load_int
from metasched.kinds.grouped.spaces.hopper.epilogue import TileEpilogue, first_weight_row
from metasched.kinds.grouped.spaces.hopper.kernel import Block
from metasched.kinds.grouped.spaces.hopper.packed import packed_matrices
from metasched.kinds.grouped.spaces.hopper.plan import GATHER_WARPS, Plan, Product
from metasched.kinds.grouped.spaces.hopper.space import HopperGrouped
from metasched.runtime.artifact import TensorMap
from metasched.workload import Operand
from metasched.workload.formats import TILE_ROWS
from metasched.workload.quantized import SCALE_BLOCK

# A box is at most 256 elements wide, so a packed tile's slab is loaded as the widest that there are.
_ELEMENT_BYTES = 8


class _ScalesBesideGather(StagedScales):
    @property
    def warps(self) -> int:
        return 3 - GATHER_WARPS


@dataclass(frozen=True)
class ScaledPlan(Plan):
    multiplies_fp8, narrow_width = True, 32

    column_parts: int = 1  # pieces of a run that are promoted one by one
    overlap: int = 0  # a consumer multiplies one part while it promotes the one before

    @property
    def weights(self) -> Input:
        """Packed codes take as much room in a stage as plain ones."""
        shape = self.product.workload.group_count, self.product.n, self.product.k
        return Input(Operand.dense(self.product.name, self.product.source.stored.dtype, shape), True)

    @cached_property
    def scales(self) -> StagedScales | None:
        if self.product.workload.scaling != "block":
            return None
        sides = ScaledSide(self.layout.tile_m, WGMMA_ROWS), ScaledSide(self.tile_columns)
        kind = _ScalesBesideGather if self.product.gather else StagedScales
        return kind(sides, self.slabs, self.stages, super().shared_bytes)

    @property
    def shared_bytes(self) -> int:
        return super().shared_bytes + (self.scales.byte_count if self.scales else 0)

    @property
    def producer_warps(self) -> int:
        return max(super().producer_warps, 1 + (self.scales.warps if self.scales else 0))

    def part_width(self, width: int) -> int:
        """Narrow runs fit the registers in one piece."""
        return width if width * self.column_parts <= self.tile_columns else width // self.column_parts

    @property
    def registers_needed(self) -> int:
        width, decoded = self.tile_columns // self.column_parts, 16 * bool(self.product.weights.packed)
        return (
            super().registers_needed
            + (1 + self.overlap) * width // 2
            + bool(self.scales) * width // 4
            + decoded
        )

    def instruction_cycles(self, width: int) -> tuple[float, float]:
        """The tensor cores wait while a lone consumer promotes."""
        promoting = (width / 4 + 12) / (self.consumers * self.blocks_per_sm)
        return width / 2 + promoting, 16 * (
            1 if self.product.weights.packed else self.column_parts
        ) + width / 4

    def choices(self) -> dict[str, dict[int, float]]:
        return {
            "overlap": {each: 1.0 + each for each in (0, 1) if not replace(self, overlap=each).obstacle()}
        }

    def obstacle(self) -> str | None:
        if self.pingpong or self.skew:
            return "consumers take turns by themselves, as one promotes while the other multiplies"
        if self.column_parts not in (1, 2) or self.width_step % (self.column_parts * FRAGMENT_COLUMNS):
            return "wgmma has no such width"
        if self.overlap and self.slabs * self.blocks * self.column_parts == 1:
            return "a stage of one part has nothing to overlap"
        if self.scales and (not self.scales.fit_in_registers or self.slabs not in (1, 2, 4)):
            return "the scales on their way do not fit in registers"
        return super().obstacle()


class _PackedLoader(WeightLoader):
    def place(self, row: Expr, k: Expr) -> tuple[Expr, Expr]:
        return k * (TILE_ROWS // _ELEMENT_BYTES), tirx.truncdiv(row, TILE_ROWS)


class _ScalingEpilogue(TileEpilogue):
    """For scales that hold along all of K."""

    def __init__(self, product: Product, *others: Any) -> None:
        super().__init__(product, *others)
        by_row, operand = product.workload.scaling == "row", product.workload.operands["scale_b"]
        self.weight_scales = [self.load(operand, row if by_row else 0) for row in self.weight_rows]

    def finished(self, sums: Fragments, group: Expr) -> list[list[Expr]]:
        scales, first = self.product.scales, sums.column(self.tile, self.thread.lane, group)
        assert scales
        places = (
            scales.address(self.thread, 0, tirx.min(first + i, self.tile.valid_rows - 1), 0) for i in (0, 1)
        )
        own = [unpack(load_words("global", at, 4), scales.stored.dtype, 1)[0] for at in places]
        return [
            [value * scale * of_weights for value, scale in zip(pair, own, strict=True)]
            for pair, of_weights in zip(sums.runs(group), self.weight_scales, strict=True)
        ]


class ScaledBlock(Block):
    plan: ScaledPlan

    @staticmethod
    def weight_maps(plan: Plan) -> dict[str, TensorMap]:
        if not (packing := plan.product.weights.packed):
            return Block.weight_maps(plan)
        stored, slab = packed_matrices(plan.product)[0].stored, TILE_ROWS * ROW_BYTES // _ELEMENT_BYTES
        extents, box = (packing.steps * slab, stored.rows, stored.batch), (slab, WGMMA_ROWS // TILE_ROWS, 1)
        strides = 4 * stored.pitch, 4 * stored.stride
        return {
            f"{stored.name}_map": TensorMap(
                stored.name, 0, "INT64", extents, strides, box, 0, plan.l2_promotion
            )
        }

    @classmethod
    def parameters(cls, plan: Plan) -> list[str]:
        return [*super().parameters(plan), plan.product.name if plan.product.weights.packed else "scale_b"]

    @property
    def loader_type(self) -> type[WeightLoader]:
        return _PackedLoader if self.product.weights.packed else WeightLoader

    def helpers(self) -> tuple[int, int]:
        (warps, writers), more = super().helpers(), self.plan.scales.warps if self.plan.scales else 0
        return warps + more, writers + more

    def produce(self) -> None:
        super().produce()
        if not (scales := self.plan.scales):
            return
        blocks = ceil_div(self.product.k, SCALE_BLOCK)
        loader = ScaleLoader(self.thread, scales, self.pipeline, self.producer_warp + 1, blocks)
        with when(loader.is_mine):
            await_previous_kernel(self.plan.pdl)
            with self.queue.each() as tile:
                rows = [partial(self._weight_scales, tile), partial(self._run_scales, tile)]
                loader.load(Work(tile, 0, self.plan.steps), rows)

    def _weight_scales(self, tile: Tile, offset: Expr) -> Expr:
        """Past the edge the last row is read again, for sums that are never stored."""
        product = self.product
        row = tirx.min(first_weight_row(product, tile, offset // WGMMA_ROWS), product.n - 1)
        if packing := product.weights.packed:
            return packed_matrices(product)[0].address(
                self.thread, tile.group, row // TILE_ROWS, packing.scales_at
            )
        return Input(product.workload.operands["scale_b"], True).address(
            self.thread, tile.group, row // SCALE_BLOCK, 0
        )

    def _run_scales(self, tile: Tile, offset: Expr) -> Expr:
        product = self.product
        assert product.scales
        row = tirx.min(tile.column + tirx.max(offset, 0), tile.valid_rows - 1)
        if product.gather and product.routing:
            row = load_int("global", product.routing.token_of_row(self.thread, row))
        return product.scales.address(self.thread, 0, row, 0)

    def main_loop(self, first_block: Expr, stage: Stage) -> ScaledMainLoop:
        plan, first_row, right = self.plan, first_block * WGMMA_ROWS, SharedOperand(self.thread, stage, RUN)
        kind: Any = PackedFp8Operand if self.product.weights.packed else SharedOperand
        parts = plan.scales, plan.part_width(right.tile.extent), bool(plan.overlap)
        return ScaledMainLoop(
            self.pipeline,
            kind(self.thread, stage, WEIGHTS, first_row),
            [right],
            plan.blocks,
            first_row,
            *parts,
        )

    def epilogue(self, tile: Tile, first_block: Expr) -> TileEpilogue:
        kind = TileEpilogue if self.plan.scales else _ScalingEpilogue
        return kind(self.product, self.thread, tile, first_block, self.plan.blocks)


class HopperGroupedFp8(HopperGrouped):
    name = "hopper_grouped_fp8"
    plan_type, block_type = ScaledPlan, ScaledBlock

    def reads(self, workload: Any) -> bool:
        return bool(workload.in_type.scaled and workload.k % VECTOR_BYTES == 0)

    def structures(self, product: Product, columns: int) -> list[dict[str, int]]:
        parts = (1, 2) if columns > 96 else (1,)
        return [
            each | {"column_parts": count} for each in super().structures(product, columns) for count in parts
        ]


class HopperGroupedScaled(HopperGroupedFp8):
    """Packed fp8 weights, and activations that are rounded to fp8 on the way in."""

    name, quantized = "hopper_grouped_scaled", True

    def reads(self, workload: Any) -> bool:
        return workload.scaling == "block" and HopperGrouped.reads(self, workload)
