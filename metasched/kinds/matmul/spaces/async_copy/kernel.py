"""Assembles a `cp.async` kernel, whose warps all load and multiply."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from metasched.codegen.ampere.fma import FmaOrder, WarpFma
from metasched.codegen.ampere.loader import AsyncLoader, Ring, TransposingLoader
from metasched.codegen.ampere.main_loop import multiply_between_copies, multiply_overlapped, multiply_stages
from metasched.codegen.ampere.mma import DoubleReader, MatrixReader, WarpMma, WarpSmallDoubleMma, cleared_sums
from metasched.codegen.emit import Expr, Grid, Thread, await_previous_kernel, build_kernel, sync_block
from metasched.codegen.exchange import Part
from metasched.codegen.output import Output
from metasched.codegen.shared_tile import SharedTile, TransposedTile
from metasched.codegen.stores import StagedStore, store_directly
from metasched.codegen.stream_k import StreamKScheduler, split_steps
from metasched.codegen.tile_scheduler import Tile, tile_of_block
from metasched.integers import ceil_div
from metasched.kinds.matmul.spaces.async_copy.plan import Plan
from metasched.kinds.matmul.spaces.gpu import epilogue_of, parameters_of
from metasched.runtime.artifact import WORKSPACE
from metasched.spaces.base import Program

# Makes another warp of the plain one, for the warp's own part of the tile. It may read global memory.
Adapter = Callable[[WarpMma, Ring, Tile], WarpMma]
# What a block sums of a tile: its first step, its count of steps, and its place among the tile's blocks.
_Piece = tuple[Expr, Expr, Part]


def async_copy_program(plan: Plan, name: str, adapt: Adapter | None = None) -> Program:
    def body(thread: Thread) -> None:
        shape, rows = (plan.tile_m, plan.tile_n), thread.rows(plan.workload.m)
        if not plan.stream_k:
            with tile_of_block(plan.order, shape, thread, rows, bool(plan.exchange)) as tile:
                _compute(plan, thread, tile, adapt)
            return
        scheduler = StreamKScheduler(plan.tiling, thread, rows, plan.stream_k)
        with scheduler.each() as work:
            _compute(plan, thread, work.tile, adapt, (work.first_step, work.steps, scheduler.part(work)))
            sync_block()  # the next piece's first loads overwrite the stages

    grid = Grid(
        plan.blocks,
        plan.threads,
        plan.shared_bytes,
        blocks_per_sm=plan.blocks_per_sm,
        dependent=bool(plan.pdl),
    )
    kernel = build_kernel(grid, parameters_of(plan.workload, plan.workspace_bytes), [], body)
    functions = {**plan.inputs.copy_kernels(name, plan.pdl, bool(plan.block_copy)), name: kernel}
    return Program(functions, "tirx", workspace_bytes=plan.workspace_bytes)


def _equal_piece(plan: Plan, thread: Thread) -> _Piece:
    earlier, tiles = plan.global_split - 1, plan.order.count
    part = Part(thread.block >= earlier * tiles, earlier, tiles)
    if not earlier:
        return 0, plan.steps, part
    return *split_steps(plan.steps, plan.global_split, thread.block // tiles), part


def _compute(
    plan: Plan, thread: Thread, tile: Tile, adapt: Adapter | None, piece: _Piece | None = None
) -> None:
    corner = (
        thread.warp // plan.warps_across * plan.warp_rows,
        thread.warp % plan.warps_across * plan.warp_columns,
    )

    def loader(buffer: SharedTile, first: Expr) -> AsyncLoader | TransposingLoader:
        if isinstance(buffer, TransposedTile):
            return TransposingLoader(buffer, thread, plan.threads, tile.group, first)
        return AsyncLoader(buffer, thread, plan.threads, tile.group, first)

    loaders = {
        "a": loader(plan.stage.buffers["a"], tile.row),
        "b": loader(plan.stage.buffers["b"], tile.column),
    }
    first_step, steps, part = piece or _equal_piece(plan, thread)
    ring = Ring(thread, plan.stage, plan.stages, steps, loaders, first_step)
    output = Output(epilogue_of(plan.workload), thread, False, plan.reach)
    if plan.tensor_cores:
        _on_tensor_cores(plan, ring, corner, output, tile.moved(*corner), part, adapt)
    else:
        _on_cuda_cores(plan, ring, corner, output, tile.moved(*corner), part)


def _on_cuda_cores(
    plan: Plan, ring: Ring, corner: tuple[Expr, Expr], output: Output, mine: Tile, part: Part
) -> None:
    order = FmaOrder(plan.lanes_down, plan.unroll, bool(plan.by_column), bool(plan.serpentine), plan.sum_sets)
    warp = WarpFma(plan.stage, ring.thread.lane, corner, (plan.warp_rows, plan.warp_columns), order)
    await_previous_kernel(plan.pdl)
    (multiply_between_copies if plan.spread else multiply_stages)(ring, warp)
    # It would suit `global_split` too, but stored kernels must keep their source.
    if plan.sum_sets == 2 or plan.stream_k:
        warp.fold()
    with _completed(plan, ring.thread, warp.sums, part):
        warp.store(output, mine)


def _on_tensor_cores(
    plan: Plan,
    ring: Ring,
    corner: tuple[Expr, Expr],
    output: Output,
    mine: Tile,
    part: Part,
    adapt: Adapter | None,
) -> None:
    warp = _warp_mma(plan, ring.thread.lane, corner)
    await_previous_kernel(plan.pdl)
    warp = adapt(warp, ring, mine) if adapt else warp
    (multiply_overlapped if plan.overlap else multiply_stages)(ring, warp)
    with _completed(plan, ring.thread, warp.sums.values, part):
        finished = warp.sums.finished(output, mine)
        if plan.staging:
            sync_block()  # the staging buffers lie over the stages
            StagedStore(output, ring.thread.shared, plan.warp_columns, 1, hopper=False).store(finished, mine)
        else:
            store_directly(finished, output, mine)


def _completed(plan: Plan, thread: Thread, sums: Expr, part: Part) -> AbstractContextManager[None]:
    """Where K is split, only the block that sums a tile's last steps stores it."""
    if not plan.exchange:
        return nullcontext()
    return plan.exchange.completed(thread, thread.addresses[WORKSPACE], sums, part)


def _warp_mma(plan: Plan, lane: Expr, corner: tuple[Expr, Expr]) -> WarpMma:
    dtype, buffers = plan.workload.product_type, list(enumerate(plan.stage.buffers.items()))
    sums = cleared_sums(dtype, plan.warp_rows, plan.warp_columns)
    if dtype.size == 8:
        k_step = 16 if plan.long_k else 8
        left, right = (DoubleReader(name, tile, k_step, corner[axis], lane) for axis, (name, tile) in buffers)
        # Even a short K needs every part, since each takes its elements from the whole slab.
        instructions = WarpMma if plan.target.sm >= 90 else WarpSmallDoubleMma
        return instructions(sums, left, right, dtype, k_step, plan.tile_k // k_step)
    k_step = 32 // dtype.size
    a, b = (MatrixReader(name, tile, axis, corner[axis], lane) for axis, (name, tile) in buffers)
    return WarpMma(sums, a, b, dtype, k_step, ceil_div(min(plan.tile_k, plan.workload.k), k_step))
