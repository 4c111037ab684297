"""fp8 with row or block scales on `mma.sync`, for the GPUs that have fp8 and no `wgmma`."""

from functools import partial

from tvm import tirx

from metasched.codegen.ampere.loader import Ring
from metasched.codegen.ampere.mma import WarpMma
from metasched.codegen.ampere.scaled_mma import WarpScaledMma
from metasched.codegen.emit import Expr
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.values import global_address, wide
from metasched.kinds.matmul.spaces.async_copy import AsyncMma
from metasched.kinds.matmul.spaces.async_copy.kernel import async_copy_program
from metasched.kinds.matmul.spaces.async_copy.plan import Plan
from metasched.records import Decisions
from metasched.spaces.base import Program
from metasched.target import Target
from metasched.workload import Matmul
from metasched.workload.quantized import SCALE_BLOCK


class MmaScaled(AsyncMma):
    """Row scales are steps of the epilogue. Block scales go from global memory straight to registers."""

    name = "mma_scaled"
    quantized = True

    def share(self, workload: Matmul, target: Target) -> float:
        return super().share(workload, target) * (workload.quantized and not workload.weights)

    def _own_choices(self, plan: Plan) -> dict[str, dict[int, float]]:
        in_step = {"overlap": {0: 1.0}} if plan.workload.scaling == "block" else {}
        return super()._own_choices(plan) | in_step

    def reject(self, workload: Matmul, target: Target, decisions: Decisions) -> str | None:
        if workload.scaling == "block" and decisions.get("overlap"):
            return "fragments that are read ahead would meet the scales of another slab"
        return super().reject(workload, target, decisions)

    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program:
        plan = self._plan(workload, target, decisions)
        return async_copy_program(plan, name, partial(_scaled, plan) if workload.scaling == "block" else None)


def _scaled(plan: Plan, warp: WarpMma, ring: Ring, mine: Tile) -> WarpMma:
    """Past the edge the last row's scales are read again, for sums that are never stored."""
    count = plan.workload.operands["scale_a"].columns

    def start(name: str, row: Expr) -> Expr:
        return global_address(ring.thread.addresses[name], wide(row) * count, 4)

    rows = [
        start("scale_a", tirx.min(row, mine.valid_rows - 1)) for row in warp.sums.rows(mine, ring.thread.lane)
    ]
    columns = start("scale_b", tirx.min(mine.column, plan.workload.n - 1) // SCALE_BLOCK)
    return WarpScaledMma(warp, rows, columns, ring.first_step * plan.slabs, count)
