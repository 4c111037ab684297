"""`GroupedMatmul`'s layout `tn`, the gradient of the weights. A block sums one tile over a group's rows."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from metasched.codegen.ampere.loader import AsyncLoader, Ring
from metasched.codegen.ampere.main_loop import multiply_stages
from metasched.codegen.ampere.mma import MatrixReader, WarpMma, cleared_sums
from metasched.codegen.emit import (
    WARP,
    Expr,
    Grid,
    Thread,
    assign,
    await_previous_kernel,
    build_kernel,
    strided,
    sync_block,
    variable,
)
from metasched.codegen.grouped_scheduler import GroupEnds
from metasched.codegen.inputs import Input
from metasched.codegen.output import Epilogue, Output
from metasched.codegen.packed_fragments import MMA_K
from metasched.codegen.shared_tile import SharedTile, Stage
from metasched.codegen.stores import StagedStore
from metasched.codegen.tile_scheduler import MAX_TILES, Tile, TileOrder, tile_of_block
from metasched.integers import ceil_div
from metasched.kinds.grouped.spaces.mma.runs import load_element
from metasched.kinds.grouped.spaces.mma.space import pdl_choices, suits_tensor_cores
from metasched.records import Decisions
from metasched.runtime.artifact import ROWS
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.sampling_weights import favour_fastest
from metasched.target import Target
from metasched.workload import DTYPES, GroupedMatmul
from metasched.workload.routed import Routed

_BAND = 8


@dataclass(frozen=True)
class _Plan:
    workload: GroupedMatmul
    warps_down: int
    warps_across: int
    warp_rows: int
    warp_columns: int
    tile_k: int = 0  # the group's rows in a stage
    stages: int = 0  # with none, the CUDA cores multiply
    pdl: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.warps_down * self.warp_rows, self.warps_across * self.warp_columns

    @property
    def threads(self) -> int:
        return self.warps_down * self.warps_across * WARP

    @property
    def order(self) -> TileOrder:
        workload = self.workload
        return TileOrder(
            workload.groups, ceil_div(workload.n, self.shape[0]), ceil_div(workload.k, self.shape[1]), _BAND
        )

    def input(self, name: str) -> Input:
        return Input(self.workload.operands[name], k_major=False, run_time_rows=True)

    @property
    def stage(self) -> Stage:
        return Stage(
            {
                name: SharedTile(self.input(name), extent, self.tile_k)
                for name, extent in zip("ab", self.shape, strict=True)
            }
        )

    @property
    def shared_bytes(self) -> int:
        staging = self.threads // WARP * 16 * (self.warp_columns * self.workload.output.dtype.size + 16)
        return max(self.stages * self.stage.byte_count, staging) if self.stages else 0


def _block(plan: _Plan, thread: Thread) -> None:
    workload, order = plan.workload, plan.order
    await_previous_kernel(plan.pdl)
    with tile_of_block(order, plan.shape, thread, workload.n) as tile:
        ends = GroupEnds(thread.addresses["ends"], workload.groups, thread.rows(workload.m))
        first, end = ends.bounds(tile.group, thread.lane)
        # The loaders see the group's rows as whole operands with a run-time M.
        starts = {name: variable("start", plan.input(name).address(thread, 0, first, 0)) for name in "ab"}
        own = replace(thread, addresses=thread.addresses | starts | {ROWS: variable("rows", end - first)})
        reach = order.rows * plan.shape[0], order.columns * plan.shape[1]
        output = Output(Epilogue((), (), DTYPES["float32"], workload.output), thread, False, reach)
        corner = (
            thread.warp // plan.warps_across * plan.warp_rows,
            thread.warp % plan.warps_across * plan.warp_columns,
        )
        (_on_tensor_cores if plan.stages else _on_cuda_cores)(plan, own, tile, corner, output)


def _on_tensor_cores(
    plan: _Plan, thread: Thread, tile: Tile, corner: tuple[Expr, Expr], output: Output
) -> None:
    buffers, dtype = plan.stage.buffers, plan.workload.in_type
    origins = zip("ab", (tile.row, tile.column), strict=True)
    loaders = {name: AsyncLoader(buffers[name], thread, plan.threads, 0, first) for name, first in origins}
    steps = variable("steps", tirx.ceildiv(thread.rows(plan.workload.m), plan.tile_k))
    a, b = (
        MatrixReader(name, buffers[name], axis, corner[axis], thread.lane) for axis, name in enumerate("ab")
    )
    sums = cleared_sums(dtype, plan.warp_rows, plan.warp_columns)
    multiply_stages(
        Ring(thread, plan.stage, plan.stages, steps, loaders),
        WarpMma(sums, a, b, dtype, MMA_K, plan.tile_k // MMA_K),
    )
    sync_block()  # the staging buffers lie over the stages
    StagedStore(output, thread.shared, plan.warp_columns, 1, hopper=False).store(sums, tile.moved(*corner))


def _on_cuda_cores(
    plan: _Plan, thread: Thread, tile: Tile, corner: tuple[Expr, Expr], output: Output
) -> None:
    """A lane takes one column of the warp's rows."""
    workload, mine = plan.workload, tile.moved(*corner)
    rows, column = [mine.row + index for index in range(plan.warp_rows)], mine.column + thread.lane
    sums = [variable("total", 0.0, "float32") for _ in rows]

    def element(name: str, row: Expr, at: Expr) -> Expr:
        source = plan.input(name)
        return load_element(source.address(thread, 0, row, tirx.min(at, source.extent - 1)), workload.in_type)

    with strided("row", 0, thread.rows(workload.m), 1) as row:
        right = element("b", row, column)
        for total, at in zip(sums, rows, strict=True):
            assign(total, total + element("a", row, at) * right)
    output.finish_and_write(tile, rows, column, [[total] for total in sums])


class GroupedGradient(Space):
    name = "grouped_gradient"
    takes = Routed

    def share(self, workload: Any, target: Target) -> float:
        return float(self.suits(workload) and workload.layout == "tn" and target.sm >= 80)

    def sketches(self, workload: Any, target: Target) -> list[Sketch]:
        if not suits_tensor_cores(workload, target):
            fixed = {"warps_down": 4, "warps_across": 1, "warp_columns": WARP}
            return [Sketch(fixed, {"warp_rows": {4: 0.5, 8: 1.0}} | pdl_choices(target))]
        rows, estimates = workload.m / workload.groups, []
        for sizes in itertools.product((1, 2, 4), (1, 2), (32, 64), (32, 64), (16, 32, 64), (2, 3, 4)):
            plan = _Plan(workload, *sizes)
            if plan.threads >= 128 and min(plan.shape) >= 64 and not self._obstacle(plan, target):
                # The padded products with their loads, the stores, and the waits that short rings leave open.
                height, width = plan.shape
                steps = max(1.0, rows / plan.tile_k + 0.5)
                loads = 24 / plan.warp_rows + 24 / plan.warp_columns + 32 / height + 32 / width
                waits = (
                    1 + 8 / (plan.tile_k * (plan.stages - 1)) + plan.shared_bytes / target.shared_bytes / 4
                )
                cost = (
                    plan.order.count
                    * height
                    * width
                    * (steps * (plan.tile_k + 8) * (1 + loads) + 200)
                    * waits
                )
                names = ("warps_down", "warps_across", "warp_rows", "warp_columns", "tile_k", "stages")
                estimates.append((dict(zip(names, sizes, strict=True)), cost))
        return [
            Sketch(fixed, pdl_choices(target), weight) for fixed, weight in favour_fastest(estimates, 24, 6)
        ]

    @staticmethod
    def _obstacle(plan: _Plan, target: Target) -> str | None:
        if plan.shared_bytes > target.shared_bytes:
            return "the stages do not fit in shared memory"
        return "too many blocks" if plan.order.count > MAX_TILES else None

    def reject(self, workload: Any, target: Target, decisions: Decisions) -> str | None:
        return self._obstacle(_Plan(workload, **decisions), target)

    def lower(self, workload: Any, target: Target, decisions: Decisions, name: str) -> Program:
        plan = _Plan(workload, **decisions)
        grid = Grid(plan.order.count, plan.threads, plan.shared_bytes, dependent=bool(plan.pdl))
        buffers = [*workload.operands, *[ROWS] * bool(workload.run_time_extents)]
        return Program({name: build_kernel(grid, buffers, [], lambda thread: _block(plan, thread))}, "tirx")
