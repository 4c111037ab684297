"""Assembles the Hopper kernel: one warp loads, and the warpgroups before it multiply and store."""

from dataclasses import replace

from tvm import tirx

from metasched.spaces.base import Program
from metasched.spaces.gpu.emit import (
    WARP,
    Expr,
    Grid,
    Thread,
    all_of,
    assign,
    await_previous_kernel,
    build_kernel,
    either,
    loop,
    one_lane,
    ptx,
    strided,
    sync_block,
    sync_cluster,
    u32,
    variable,
    when,
)
from metasched.spaces.gpu.fragments import FRAGMENT_ROWS, Fragments, StagedStore, store_directly
from metasched.spaces.gpu.output import Output
from metasched.spaces.gpu.tile_order import Origin
from metasched.spaces.hopper.pipeline import Pipeline
from metasched.spaces.hopper.plan import WARPGROUP, WGMMA_ROWS, Plan
from metasched.spaces.hopper.split_k import reduce_and_store
from metasched.spaces.hopper.tma import TmaLoader, evict_first_policy, tensor_maps
from metasched.spaces.hopper.wgmma import MainLoop


def hopper_program(plan: Plan, name: str) -> Program:
    maps = tensor_maps(plan)
    grid = Grid(
        blocks=plan.clusters * plan.cluster,
        threads=plan.threads,
        shared_bytes=plan.shared_bytes,
        cluster=plan.cluster,
        blocks_per_sm=plan.blocks_per_sm,
        dependent=bool(plan.pdl),
    )
    kernel = build_kernel(
        grid,
        plan.inputs.buffers(plan.workload),
        list(maps),
        lambda thread: _Block(plan, thread).run(list(maps)),
    )
    functions = {**plan.inputs.copy_kernels(name, plan.pdl), name: kernel}
    return Program(functions, "tirx", maps, plan.inputs.workspace_bytes)


class _Block:
    def __init__(self, plan: Plan, thread: Thread) -> None:
        self.plan, self.thread = plan, thread
        self.pipeline = Pipeline(plan, thread)
        self.first_tile, self.rank = thread.block // plan.cluster, thread.block % plan.cluster
        self.producer = WARPGROUP * plan.consumers // WARP  # its warp
        self.first_step: Expr = 0
        self.steps: Expr = plan.steps
        if plan.split_k > 1:
            self.first_step = self.rank * plan.steps // plan.split_k
            self.steps = variable("steps", (self.rank + 1) * plan.steps // plan.split_k - self.first_step)
        self.tile_count: Expr = plan.order.count
        self.rows_of_tiles: Expr = None
        if plan.workload.min_m and not plan.swap:
            rows = tirx.ceildiv(thread.rows(plan.workload.m), plan.tile_rows * plan.cluster_rows)
            self.rows_of_tiles = variable("rows_of_tiles", rows)
            self.tile_count = self.rows_of_tiles * plan.order.columns

    def run(self, maps: list[str]) -> None:
        # A whole cluster leaves together, so no barrier waits for it.
        with when(self.rows_of_tiles is None or self.first_tile < self.tile_count):
            self._work(maps)

    def _work(self, maps: list[str]) -> None:
        plan, thread = self.plan, self.thread
        with when(thread.warp == self.producer), one_lane():
            for name in maps:
                ptx("prefetch.tensormap", thread.addresses[name])
        with when(thread.warp == 0), one_lane():
            self.pipeline.initialise()
        if plan.multicast > 1:
            sync_cluster("relaxed")  # `initialise` ends with its own fence
        sync_block()
        either(thread.warp >= self.producer, self._produce, self._consume)
        if plan.split_k > 1:
            sync_cluster()  # a peer may still be reading this block's sums

    def _origin(self, tile: Expr) -> Origin:
        plan = self.plan
        batch, row, column = plan.order.locate(tile, self.rows_of_tiles)
        row = row * plan.cluster_rows + self.thread.block % plan.cluster_rows
        column = column * plan.cluster_columns + self.thread.block % plan.cluster_columns
        return Origin(batch, row * plan.tile_rows, column * plan.tile_columns)

    def _produce(self) -> None:
        plan, pipeline = self.plan, self.pipeline
        if plan.register_split:
            ptx("setmaxnreg.dec.sync.aligned.u32", plan.register_split[0])
        with when(self.thread.warp == self.producer), one_lane():
            loader = TmaLoader(plan, self.thread)
            if plan.prefetch:
                loader.prefetch(
                    self._origin(self.first_tile), self.first_step, tirx.min(plan.prefetch, self.steps)
                )
            await_previous_kernel(plan.pdl)
            with strided("tile", self.first_tile, self.tile_count, plan.clusters) as tile:
                origin = self._origin(tile)
                with loop("step", self.steps) as step:
                    pipeline.acquire()
                    loader.load(origin, self.first_step + step, pipeline.stage, pipeline.full(pipeline.stage))
                    pipeline.advance()
                    if plan.lookahead:
                        with when(step + plan.prefetch < self.steps):
                            loader.prefetch_step(origin, self.first_step + step + plan.prefetch)
            if plan.multicast > 1:
                pipeline.drain()
        if plan.split_k > 1:
            sync_cluster()  # the one in `reduce_and_store` counts every thread

    def _consume(self) -> None:
        plan, thread, pipeline = self.plan, self.thread, self.pipeline
        if plan.register_split:
            ptx("setmaxnreg.inc.sync.aligned.u32", plan.register_split[1])
        consumer = thread.warp // 4
        first_row = 0 if plan.pingpong else consumer * (plan.blocks * WGMMA_ROWS)
        main_loop = MainLoop(plan, thread, pipeline, first_row)
        output = Output(plan.workload, thread, bool(plan.swap), plan.reach)
        staged = self._staged_store(output)
        first_tile, stride = self.first_tile, plan.clusters
        if plan.pingpong:
            first_tile, stride = first_tile + consumer * stride, 2 * stride
            pipeline.skip(consumer * plan.steps)
        turn = variable("turn_parity", 1 - consumer)
        await_previous_kernel(plan.pdl)

        with strided("tile", first_tile, self.tile_count, stride) as tile:
            origin = self._origin(tile)
            workers = WARPGROUP * plan.consumers_a_tile
            output.prefetch(origin, plan.tile_rows, plan.tile_columns, thread.index % workers, workers)
            sums = self._multiply_in_turn(main_loop, consumer, turn)
            origin = replace(origin, row=origin.row + first_row + thread.warp % 4 * FRAGMENT_ROWS)
            if plan.split_k > 1:
                reduce_and_store(plan, sums, output, origin)
            elif staged:
                staged.store(sums.finished(output, origin), origin)
            else:
                store_directly(sums.finished(output, origin), output, origin)
        if staged:
            staged.wait()  # shared memory must outlive TMA's reads of it

    def _multiply_in_turn(self, main_loop: MainLoop, consumer: Expr, turn: Expr) -> Fragments:
        plan, pipeline = self.plan, self.pipeline
        if not plan.pingpong and not plan.skew:
            return main_loop.run(self.steps, lambda step: None)
        with when(True if plan.pingpong else consumer == 1):
            pipeline.await_turn(consumer, turn)
        assign(turn, turn ^ 1)

        def after_issue(step: Expr) -> None:
            with when(
                step == plan.steps - 1 if plan.pingpong else all_of(consumer == 0, step == plan.skew - 1)
            ):
                pipeline.pass_turn(consumer)

        sums = main_loop.run(self.steps, after_issue)
        if plan.pingpong:
            pipeline.skip(plan.steps)
        return sums

    def _staged_store(self, output: Output) -> StagedStore | None:
        plan = self.plan
        if not plan.staging:
            return None
        memory = self.thread.shared + u32(plan.staging_offset)
        policy = evict_first_policy() if plan.stream_output else None
        return StagedStore(output, memory, plan.tile_columns, plan.staging, hopper=True, policy=policy)
