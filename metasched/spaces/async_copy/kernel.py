"""Assembles a `cp.async` kernel: a block a tile, whose warps all load and multiply."""

from dataclasses import dataclass
from itertools import chain

from metasched.spaces.async_copy.fma import WarpFma
from metasched.spaces.async_copy.loader import AsyncLoader
from metasched.spaces.async_copy.mma import WarpDoubleMma, WarpMma
from metasched.spaces.async_copy.plan import Plan
from metasched.spaces.base import Program
from metasched.spaces.gpu.emit import (
    Expr,
    Grid,
    Thread,
    assign,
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
    with when(not plan.workload.min_m or firsts[0] < thread.rows(plan.workload.m)):
        _tile(plan, thread, batch, firsts)


def _tile(plan: Plan, thread: Thread, batch: Expr, firsts: tuple[Expr, Expr]) -> None:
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

    ring = _Ring(plan, thread, loaders)
    await_previous_kernel(plan.pdl)
    with loop("step", plan.stages - 1) as step:
        ring.request(step)
    if plan.overlap and isinstance(warp, WarpMma):
        _multiply_overlapped(plan, ring, warp)
    else:
        with loop("step", plan.steps) as step:
            ring.await_oldest()
            ring.request(step + plan.stages - 1)
            warp.multiply(ring.memories(step))
    output = Output(plan.workload, thread, False, plan.reach)
    warp.store(output, Origin(batch, firsts[0] + corner[0], firsts[1] + corner[1]))


@dataclass(frozen=True)
class _Ring:
    """The stages in shared memory. One is being read while the others are on their way."""

    plan: Plan
    thread: Thread
    loaders: list[AsyncLoader]

    def memories(self, step: Expr) -> list[Expr]:
        plan = self.plan
        stage = variable("stage", self.thread.shared + u32(step) % u32(plan.stages) * u32(plan.stage_bytes))
        return [stage, stage + u32(plan.tiles[0].byte_count)]

    def request(self, step: Expr) -> None:
        with when(step < self.plan.steps):
            for loader, memory in zip(self.loaders, self.memories(step), strict=True):
                loader.load(step, memory)
        ptx("cp.async.commit_group")  # even an empty group, so that the count below always holds

    def await_oldest(self) -> None:
        """All of it has then landed, and every warp is done with the stage that is refilled next."""
        ptx("cp.async.wait_group", self.plan.stages - 2)
        sync_block()


def _multiply_overlapped(plan: Plan, ring: _Ring, warp: WarpMma) -> None:
    """The barrier falls before a stage's last part, so that the tensor cores have work while it is passed."""
    ring.await_oldest()
    carried = warp.read(ring.memories(0), 0)
    carried = [[variable("fragment", value) for value in fragment] for fragment in carried]
    with loop("step", plan.steps) as step:
        ring.request(step + plan.stages - 1)
        current, memories = carried, ring.memories(step)
        for part in range(1, warp.parts + 1):
            if part == warp.parts:
                ring.await_oldest()
                memories = ring.memories(step + 1)  # after the last step this reads what nobody uses
            following = warp.read(memories, part % warp.parts)
            warp.multiply_fragments(current)
            current = following
        for place, value in zip(chain(*carried), chain(*current), strict=True):
            assign(place, value)
