"""Assembles a `cp.async` kernel: a block a tile, whose warps all load and multiply."""

from metasched.spaces.async_copy.fma import WarpFma
from metasched.spaces.async_copy.loader import AsyncLoader
from metasched.spaces.async_copy.mma import WarpDoubleMma, WarpMma
from metasched.spaces.async_copy.plan import Plan
from metasched.spaces.base import Program
from metasched.spaces.gpu.emit import (
    Expr,
    Grid,
    Thread,
    await_previous_kernel,
    build_kernel,
    loop,
    ptx,
    sync_block,
    u32,
    variable,
    when,
)
from metasched.spaces.gpu.output import Output
from metasched.spaces.gpu.tile_order import Origin


def async_copy_program(plan: Plan, name: str) -> Program:
    grid = Grid(
        plan.order.count,
        plan.threads,
        plan.shared_bytes,
        blocks_per_sm=plan.blocks_per_sm,
        dependent=bool(plan.pdl),
    )
    kernel = build_kernel(grid, plan.inputs.buffers(plan.workload), [], lambda thread: _block(plan, thread))
    functions = {**plan.inputs.copy_kernels(name, plan.pdl), name: kernel}
    return Program(functions, "tirx", workspace_bytes=plan.inputs.workspace_bytes)


def _block(plan: Plan, thread: Thread) -> None:
    batch, row, column = plan.order.locate(thread.block)
    firsts = (row * plan.tiles[0].extent, column * plan.tiles[1].extent)
    corner = (
        thread.warp // plan.warps_across * plan.warp_rows,
        thread.warp % plan.warps_across * plan.warp_columns,
    )
    loaders = [
        AsyncLoader(tile, thread, plan.threads, batch, first)
        for tile, first in zip(plan.tiles, firsts, strict=True)
    ]
    tensor_math = WarpDoubleMma if plan.workload.in_type.size == 8 else WarpMma
    warp: WarpMma | WarpFma = (tensor_math if plan.tensor_cores else WarpFma)(plan, thread, corner)

    def memories(step: Expr) -> list[Expr]:
        stage = variable("stage", thread.shared + u32(step) % u32(plan.stages) * u32(plan.stage_bytes))
        return [stage, stage + u32(plan.tiles[0].byte_count)]

    def request(step: Expr) -> None:
        with when(step < plan.steps):
            for loader, memory in zip(loaders, memories(step), strict=True):
                loader.load(step, memory)
        ptx("cp.async.commit_group")  # even an empty group, so that the count below always holds

    await_previous_kernel(plan.pdl)
    with loop("step", plan.stages - 1) as step:
        request(step)
    with loop("step", plan.steps) as step:
        ptx("cp.async.wait_group", plan.stages - 2)
        # Every thread's part of this stage has landed, and all are done with the one that is refilled next.
        sync_block()
        request(step + plan.stages - 1)
        warp.multiply(memories(step))
    output = Output(plan.workload, thread, False, plan.reach)
    warp.store(output, Origin(batch, firsts[0] + corner[0], firsts[1] + corner[1]))
