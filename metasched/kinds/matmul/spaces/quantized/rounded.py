"""Hopper's kernels for 16-bit activations that are rounded to fp8, times packed fp8 weights.

A first kernel leaves codes and scales in the workspace. The last is that of an fp8 product. Under `swap` it
takes the packed weights through registers; otherwise another kernel first copies their codes into plain rows.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from metasched.codegen.activation_rounding import RoundedInputs, Rounding
from metasched.codegen.emit import Expr, Thread, i32
from metasched.codegen.hopper.scaled_loop import LeftOperand, PackedFp8Operand
from metasched.codegen.hopper.tma import TmaLoad, TmaLoader
from metasched.codegen.inputs import Input
from metasched.codegen.output import Epilogue
from metasched.codegen.packed_fp8 import plain_codes_kernel
from metasched.codegen.shared_tile import ROW_BYTES
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.values import global_address, wide
from metasched.integers import round_up
from metasched.kinds.matmul.spaces.gpu import parameters_of
from metasched.kinds.matmul.spaces.hopper.estimate import estimated_cycles
from metasched.kinds.matmul.spaces.hopper.geometries import geometries
from metasched.kinds.matmul.spaces.hopper.plan import Plan
from metasched.kinds.matmul.spaces.quantized.block import HopperScaled, ScaledBlock
from metasched.kinds.matmul.spaces.quantized.block_plan import ScaledPlan
from metasched.records import Decisions
from metasched.runtime.artifact import WORKSPACE, TensorMap
from metasched.target import Target
from metasched.workload import Matmul, Operand
from metasched.workload.formats import TILE_ROWS, Packing
from metasched.workload.quantized import SCALE_BLOCK

# With fewer rows, a product cannot repay a copy of the weights.
_ROWS_FOR_A_COPY = 256
_COPY_RATE, _COPY_LAUNCH = 1100, 3000  # weights a cycle, and cycles


@dataclass(frozen=True, kw_only=True)
class _PackedInputs(RoundedInputs):
    workload: Matmul  # as the user gave it
    packing: Packing

    def copy_kernels(self, name: str, pdl: int, in_blocks: bool = False) -> dict[str, Any]:
        copied = self.b.stored.name == WORKSPACE
        first = {f"{name}_unpack": plain_codes_kernel(self.packing, self.b, pdl)} if copied else {}
        return first | super().copy_kernels(name, pdl, in_blocks)


@functools.lru_cache(maxsize=64)
def _as_fp8(workload: Matmul, swap: int) -> tuple[Matmul, _PackedInputs]:
    """The product that follows the rounding, and its inputs."""
    k, packing = round_up(workload.k, SCALE_BLOCK), workload.operands["b"].packed
    assert packing is not None
    product = replace(workload, k=k, dtype="fp8", weights=None, lda=None)
    rounding = Rounding(workload.operands["a"], str(workload.scaling), packed_order=bool(swap))
    weights, used = Input(product.operands["b"], True), rounding.end
    if not swap:
        weights = Input(replace(weights.stored, name=WORKSPACE), True, used)
        used += round_up(weights.stored.span_bytes, 256)
    return product, _PackedInputs(
        rounding.codes, weights, (), used, rounding=rounding, workload=workload, packing=packing
    )


@dataclass(frozen=True)
class RoundedPlan(ScaledPlan):
    inputs: _PackedInputs

    @property
    def holds_a(self) -> bool:
        return bool(self.swap)

    @property
    def slowdown(self) -> float:
        copying = 0 if self.swap else _COPY_LAUNCH + self.workload.n * self.workload.k / _COPY_RATE
        return super().slowdown + copying / estimated_cycles(self)


@dataclass(frozen=True, kw_only=True)
class _PackedRowScales(Operand):
    """The [N] scales of the weights' rows, where they lie among the packed words."""

    packing: Packing

    def offset(self, batch: Any, row: Any, column: Any) -> Any:
        within = column % 8 * 2 + column % TILE_ROWS // 8
        return column // TILE_ROWS * self.packing.tile_words + self.packing.row_scales_at + within

    def rows_aligned(self, byte_count: int) -> bool:
        """Neighbours do not lie side by side, so a load may take only one."""
        return byte_count <= self.dtype.size


class _PackedLoader(TmaLoader):
    """A tile's slab is 16 lines of 128 bytes, as many bytes as 16 plain rows have."""

    def boxes(self, load: TmaLoad, tile: Tile, step: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
        for offset, (k, row, group) in super().boxes(load, tile, step):
            packed = [i32(0), k // (ROW_BYTES // TILE_ROWS), row // TILE_ROWS]
            yield offset, packed if load.buffer == "rows" else [k, row, group]


class RoundedBlock(ScaledBlock):
    plan: RoundedPlan

    def __init__(self, plan: RoundedPlan, thread: Thread) -> None:
        of_a = global_address(thread.addresses[WORKSPACE], plan.inputs.rounding.scales_offset, 1)
        scales = {"scale_a": of_a, "scale_b": thread.addresses["b"]}
        super().__init__(plan, replace(thread, addresses=thread.addresses | scales))

    @staticmethod
    def parameters(plan: Any) -> list[str]:
        return parameters_of(plan.inputs.workload, plan.workspace_bytes)

    @staticmethod
    def tensor_maps(plan: Any) -> dict[str, TensorMap]:
        maps, packing, (load, _) = ScaledBlock.tensor_maps(plan), plan.inputs.packing, plan.loads[0]
        if not plan.swap:
            return maps
        maps[load.map_name] = replace(
            maps[load.map_name],
            extents=(ROW_BYTES, 4 * packing.row_scales_at // ROW_BYTES, packing.tiles),
            strides=(ROW_BYTES, 4 * packing.tile_words),
            box=(ROW_BYTES, TILE_ROWS, plan.tile_m // TILE_ROWS // load.sharers),
            swizzle_bytes=0,
        )
        return maps

    def _loader(self) -> TmaLoader:
        return (_PackedLoader if self.plan.swap else TmaLoader)(
            self.thread, self.plan.stage, [load for load, _ in self.plan.loads]
        )

    def _left(self, first_row: Expr) -> LeftOperand:
        if not self.plan.swap:
            return super()._left(first_row)
        return PackedFp8Operand(self.thread, self.plan.stage, "rows", first_row)

    def _weight_scales(self, name: str, n: Expr) -> Expr:
        packing = self.plan.inputs.packing
        words = wide(n // TILE_ROWS) * packing.tile_words + packing.scales_at
        return global_address(self.thread.addresses[name], words, 4)

    def _epilogue(self) -> Epilogue:
        def placed(operand: Operand) -> Operand:
            details = {each.name: getattr(operand, each.name) for each in fields(operand)}
            in_packing = operand.name == "scale_b"
            return _PackedRowScales(**details, packing=self.plan.inputs.packing) if in_packing else operand

        epilogue = super()._epilogue()
        return replace(epilogue, operands=tuple(map(placed, epilogue.operands)))


class HopperRounded(HopperScaled):
    name = "hopper_rounded"
    fuses = ()
    block = RoundedBlock

    def share(self, workload: Matmul, target: Target) -> float:
        return float(target.arch == "sm_90a" and workload.rounds_activations and not workload.invariant)

    def plan(self, workload: Matmul, target: Target, decisions: Decisions) -> RoundedPlan:
        product, inputs = _as_fp8(workload, decisions["swap"])
        return RoundedPlan(product, target, inputs, **decisions)

    def geometries(self, workload: Matmul, target: Target) -> Iterable[Plan]:
        for swap in (0, 1) if workload.m >= _ROWS_FOR_A_COPY else (1,):
            product, inputs = _as_fp8(workload, swap)
            yield from (
                replace(plan, promote=0) for plan in geometries(product, target, inputs, RoundedPlan, (swap,))
            )
