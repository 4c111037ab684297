"""Assembles the Hopper kernel: one warp loads, and the warpgroups before it multiply and store."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from tvm import tirx

from metasched.codegen.emit import (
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
    sync_block,
    sync_cluster,
    u32,
    variable,
    when,
)
from metasched.codegen.fragments import FRAGMENT_ROWS, Fragments
from metasched.codegen.held_vectors import hold_vectors
from metasched.codegen.hopper.pipeline import WARPGROUP, Pipeline, barrier_bytes
from metasched.codegen.hopper.split_k import PulledSum, PushedSum
from metasched.codegen.hopper.tma import L2Prefetcher, TmaLoader, evict_first_policy, input_map, output_map
from metasched.codegen.hopper.wgmma import MainLoop, PairedOperand, Promotion, SharedOperand
from metasched.codegen.output import Epilogue, Output, can_turn
from metasched.codegen.shared_tile import ROW_BYTES
from metasched.codegen.stores import (
    OUTPUT_MAP,
    TRANSPOSED_ROW_BYTES,
    StagedStore,
    TransposedStore,
    WideTransposedStore,
    store_directly,
    tma_can_store,
)
from metasched.codegen.stream_k import SplitScheduler, StreamKScheduler
from metasched.codegen.tile_scheduler import PersistentScheduler, Work
from metasched.kinds.matmul.spaces.gpu import epilogue_of, parameters_of
from metasched.kinds.matmul.spaces.hopper.plan import Plan
from metasched.runtime.artifact import WORKSPACE, TensorMap
from metasched.spaces.base import Program


def _scheduler(plan: Plan, thread: Thread) -> PersistentScheduler:
    arguments = (plan.tiling, thread, thread.rows(plan.workload.m))
    if plan.stream_k:
        return StreamKScheduler(*arguments, plan.stream_k)
    return SplitScheduler(*arguments, plan.global_split) if plan.exchange else PersistentScheduler(*arguments)


def _split_sum(plan: Plan, thread: Thread) -> PulledSum | None:
    if plan.push:
        barrier = thread.shared + u32(plan.barriers_offset + barrier_bytes(plan.stages))
        return PushedSum(
            thread, plan.split_k, plan.layout.threads, barrier, plan.pairs * plan.tile_m, plan.tile_n
        )
    return PulledSum(thread, plan.split_k, plan.layout.threads) if plan.split_k > 1 else None


class Block:
    """One block's program. A subclass may load and multiply other kinds of operand."""

    def __init__(self, plan: Plan, thread: Thread) -> None:
        self.plan, self.thread = plan, thread
        self.pipeline = Pipeline(
            thread, plan.stages, plan.stage_bytes, plan.barriers_offset, plan.cluster.multicast
        )
        self.scheduler = _scheduler(plan, thread)
        self.split_sum = _split_sum(plan, thread)
        self.producer_warp = plan.layout.threads // WARP

    @staticmethod
    def tensor_maps(plan: Plan) -> dict[str, TensorMap]:
        workload, c = plan.workload, plan.workload.operands["c"]
        maps = {
            load.map_name: input_map(tile, workload.product_type, load.sharers, plan.l2_promotion)
            for load, tile in plan.loads
        }
        if plan.staging and tma_can_store(c):
            box = (
                (ROW_BYTES if plan.stores_wide else TRANSPOSED_ROW_BYTES, plan.store_columns)
                if plan.swap
                else (plan.store_row_bytes, FRAGMENT_ROWS)
            )
            maps[OUTPUT_MAP] = output_map(c, plan.tile_n, bool(workload.min_m), box)
        return maps

    @staticmethod
    def parameters(plan: Plan) -> list[str]:
        return parameters_of(plan.workload, plan.workspace_bytes)

    def run(self, maps: list[str]) -> None:
        # A whole cluster leaves together, so no barrier waits for it.
        with when(self.scheduler.has_work):
            self._set_up(maps)
            either(self.thread.warp >= self.producer_warp, self._produce, self._consume)
            if self.split_sum:
                self.split_sum.leave()

    def _set_up(self, maps: list[str]) -> None:
        plan, thread = self.plan, self.thread
        with when(thread.warp == self.producer_warp), one_lane():
            for name in maps:
                ptx("prefetch.tensormap", thread.addresses[name])
            if plan.early:
                self._prefetch(self._loader())
        with when(thread.warp == 0), one_lane():
            if self.split_sum:
                self.split_sum.initialise()
            self.pipeline.initialise(plan.layout.per_tile, bool(plan.pingpong or plan.skew), plan.writers)
        if plan.cluster.multicast > 1:
            sync_cluster("relaxed")  # `initialise` ends with its own fence
        sync_block()

    def _produce(self) -> None:
        plan, pipeline = self.plan, self.pipeline
        if plan.register_split:
            ptx("setmaxnreg.dec.sync.aligned.u32", plan.register_split[0])
        with when(self.thread.warp == self.producer_warp), one_lane():
            loader = self._loader()
            prefetcher = L2Prefetcher(loader, plan.tiling)
            done = self._start_loading(loader)
            with self.scheduler.each() as work:
                first, steps = work.first_step + done, work.steps - done
                with loop("step", steps) as step:
                    pipeline.acquire()
                    loader.load(work.tile, first + step, pipeline.stage, pipeline.full(pipeline.stage))
                    pipeline.advance()
                    if plan.lookahead:
                        with when(step + plan.prefetch < steps):
                            prefetcher.request_step(work.tile, first + step + plan.prefetch)
                if plan.preload:
                    assign(done, 0)
            if plan.cluster.multicast > 1:
                pipeline.drain()
        self._assist()
        if self.split_sum:
            self.split_sum.stand_by()

    def _start_loading(self, loader: TmaLoader) -> Expr:
        """Waits for the previous kernel. Returns how many steps of the first tile are on their way."""
        plan, pipeline = self.plan, self.pipeline
        if not plan.preload:
            if plan.prefetch and not plan.early:
                self._prefetch(loader)
            await_previous_kernel(plan.pdl)
            return 0
        weights = [load for load in loader.loads if load.axis != plan.swap]
        activations = [load for load in loader.loads if load.axis == plan.swap]
        first = self.scheduler.first()
        done = variable("preloaded", tirx.min(min(plan.preload, plan.stages), first.steps))
        with loop("step", done) as step:
            pipeline.acquire()
            loader.load(first.tile, first.first_step + step, step, pipeline.full(step), weights)
            pipeline.advance()
        if plan.prefetch:
            count = tirx.min(plan.prefetch, first.steps - done)
            L2Prefetcher(loader, plan.tiling).request_steps(first.tile, first.first_step + done, count)
        await_previous_kernel(plan.pdl)
        with loop("step", done) as step:
            loader.load(first.tile, first.first_step + step, step, pipeline.full(step), activations)
        return done

    def _assist(self) -> None:
        """What the other warps of the producer's warpgroup do."""

    def _epilogue(self) -> Epilogue:
        epilogue = epilogue_of(self.plan.workload)
        return replace(epilogue, turned=self.plan.stores_wide and can_turn(epilogue.c))

    def _loader(self) -> TmaLoader:
        return TmaLoader(self.thread, self.plan.stage, [load for load, _ in self.plan.loads], self.plan.lead)

    def _prefetch(self, loader: TmaLoader) -> None:
        first = self.scheduler.first()
        count = tirx.min(self.plan.prefetch, first.steps)
        L2Prefetcher(loader, self.plan.tiling).request_steps(first.tile, first.first_step, count)

    def _consume(self) -> None:
        plan, thread = self.plan, self.thread
        if plan.register_split:
            ptx("setmaxnreg.inc.sync.aligned.u32", plan.register_split[1])
        consumer = thread.warp // 4
        first_row = plan.layout.first_row(consumer)
        main_loop = self._main_loop(first_row)
        epilogue = self._epilogue()
        output = Output(
            epilogue.lean() if plan.lean_epilogue else epilogue,
            thread,
            bool(plan.swap),
            plan.tiling.reach,
        )
        staged = self._staged_store(output)
        if plan.pingpong:
            self.pipeline.skip(consumer * plan.steps)
        turn = variable("turn_parity", 1 - consumer)
        await_previous_kernel(plan.pdl)

        with self.scheduler.each(consumer, 2) if plan.pingpong else self.scheduler.each() as work:
            workers = WARPGROUP * plan.layout.per_tile
            output.prefetch(work.tile, plan.tile_m, plan.tile_n, thread.index % workers, workers)
            mine = work.tile.moved(first_row).moved(thread.warp % 4 * FRAGMENT_ROWS)
            holds = plan.lean_epilogue and not self.split_sum
            held = hold_vectors(output, mine, self._as_stored(main_loop.sums[0])) if holds else {}
            if plan.stream_k:
                # Otherwise the compiler keeps the last tile's sums alive, and runs out of registers.
                main_loop.sums[0].clear()
            (sums,) = self._multiply_in_turn(main_loop, work, consumer, turn)
            sums = self._as_stored(sums)
            with self._completed(sums, work):
                if self.split_sum:
                    self.split_sum.finish_and_write(sums, output, mine)
                elif staged:
                    staged.store(sums.finished(output, mine, held), mine)
                else:
                    store_directly(sums.finished(output, mine, held), output, mine)
        if staged:
            staged.wait()  # shared memory must outlive TMA's reads of it

    def _as_stored(self, sums: Fragments) -> Fragments:
        return sums.in_pairs(side_by_side=not self.plan.swap) if self.plan.workload.gate else sums

    def _completed(self, sums: Fragments, work: Work) -> AbstractContextManager[None]:
        """Where clusters share a tile, only the one that sums its last steps stores it."""
        thread, exchange = self.thread, self.plan.exchange
        if not exchange or not isinstance(self.scheduler, StreamKScheduler | SplitScheduler):
            return nullcontext()
        return exchange.completed(thread, thread.addresses[WORKSPACE], sums.values, self.scheduler.part(work))

    def _main_loop(self, first_row: Expr) -> MainLoop:
        plan, workload = self.plan, self.plan.workload
        a = (PairedOperand if workload.gate and plan.swap else SharedOperand)(
            self.thread, plan.stage, "rows", first_row
        )
        b = SharedOperand(self.thread, plan.stage, "columns")
        promotion = Promotion(plan.promote) if plan.promote else None
        return MainLoop(
            self.pipeline, a, [b], plan.wgmma_blocks, workload.product_type, plan.depth_with_lead, promotion
        )

    def _multiply_in_turn(
        self, main_loop: MainLoop, work: Work, consumer: Expr, turn: Expr
    ) -> list[Fragments]:
        plan, pipeline = self.plan, self.pipeline
        if not plan.pingpong and not plan.skew:
            return main_loop.run(work.steps)
        with when(True if plan.pingpong else consumer == 1):
            pipeline.await_turn(consumer, turn)
        assign(turn, turn ^ 1)

        def after_issue(step: Expr) -> None:
            with when(
                step == plan.steps - 1 if plan.pingpong else all_of(consumer == 0, step == plan.skew - 1)
            ):
                pipeline.pass_turn(consumer)

        sums = main_loop.run(work.steps, after_issue)
        if plan.pingpong:
            pipeline.skip(plan.steps)
        return sums

    def _staged_store(self, output: Output) -> StagedStore | None:
        plan = self.plan
        if not plan.staging:
            return None
        memory = self.thread.shared + u32(plan.staging_offset)
        policy = evict_first_policy() if plan.stream_output else None
        if plan.swap:
            store = WideTransposedStore if plan.stores_wide else TransposedStore
            return store(output, memory, plan.store_columns, plan.staging, policy)
        return StagedStore(output, memory, plan.tile_n, plan.staging, True, policy, plan.store_row_bytes)


def hopper_program(plan: Plan, name: str, block: type[Block] = Block) -> Program:
    maps = block.tensor_maps(plan)
    grid = Grid(
        blocks=plan.clusters * plan.cluster.size,
        threads=plan.threads,
        shared_bytes=plan.shared_bytes,
        cluster=plan.cluster.size,
        blocks_per_sm=plan.blocks_per_sm,
        dependent=bool(plan.pdl),
    )
    parameters = block.parameters(plan)
    kernel = build_kernel(grid, parameters, list(maps), lambda thread: block(plan, thread).run(list(maps)))
    functions = {**plan.inputs.copy_kernels(name, plan.pdl, bool(plan.block_copy)), name: kernel}
    return Program(functions, "tirx", maps, plan.workspace_bytes)
