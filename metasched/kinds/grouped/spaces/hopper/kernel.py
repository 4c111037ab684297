"""Assembles one grouped product's kernel.

After the consumers comes the warp that finds the tiles and issues TMA's loads, and then any that gather.
"""

from functools import partial
from typing import Any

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
    strided,
    sync_block,
    sync_cluster,
    sync_warp,
    u32,
    variable,
    when,
)
from metasched.codegen.fragments import Fragments
from metasched.codegen.grouped_scheduler import GroupedScheduler, GroupEnds
from metasched.codegen.hopper.grouped_loads import (
    RUN,
    WEIGHTS,
    RunGather,
    RunLoader,
    WeightLoader,
    box_map,
)
from metasched.codegen.hopper.pipeline import WGMMA_ROWS, Pipeline
from metasched.codegen.hopper.run_store import RunStore, store_run_directly
from metasched.codegen.hopper.run_widths import RunMultiplier
from metasched.codegen.hopper.tile_queue import TileQueue
from metasched.codegen.hopper.wgmma import MainLoop, SharedOperand
from metasched.codegen.shared_tile import Stage
from metasched.codegen.tile_scheduler import Tile, Work
from metasched.codegen.values import VECTOR_BYTES, global_address, store_words, wide
from metasched.kinds.grouped.spaces.hopper.epilogue import TileEpilogue, first_weight_row
from metasched.kinds.grouped.spaces.hopper.plan import GATHER_WARPS, Plan
from metasched.runtime.artifact import ROWS, WORKSPACE, TensorMap


class Block:
    """One block's program. A subclass may load and multiply other kinds of weights."""

    def __init__(self, plan: Plan, thread: Thread) -> None:
        self.plan, self.product, self.thread = plan, plan.product, thread
        self.pipeline = Pipeline(thread, plan.stages, plan.stage_bytes, plan.barriers_offset, plan.cluster)
        self.queue = TileQueue(thread, plan.queue_offset)
        self.producer_warp = plan.layout.threads // WARP

    @classmethod
    def tensor_maps(cls, plan: Plan) -> dict[str, TensorMap]:
        name, run = plan.product.name, plan.stage.buffers[RUN]
        rows = {} if plan.product.gather else {f"{name}_rows_map": box_map(run, plan.box_rows, 128)}
        return cls.weight_maps(plan) | rows

    @staticmethod
    def weight_maps(plan: Plan) -> dict[str, TensorMap]:
        return {
            f"{plan.product.name}_map": box_map(plan.stage.buffers[WEIGHTS], WGMMA_ROWS, plan.l2_promotion)
        }

    @classmethod
    def parameters(cls, plan: Plan) -> list[str]:
        product = plan.product
        names = [WORKSPACE if product.routing else "ends", product.output.stored.name]
        names += [product.source.stored.name] * product.gather
        names += [each.name for each in (product.bias, product.scales and product.scales.stored) if each]
        return list(dict.fromkeys(names + [ROWS] * bool(product.workload.run_time_extents)))

    def run(self) -> None:
        plan, thread = self.plan, self.thread
        with when(thread.warp == self.producer_warp), one_lane():
            for name in self.tensor_maps(plan):
                ptx("prefetch.tensormap", thread.addresses[name])
        with when(thread.warp == 0), one_lane():
            helpers, writers = self.helpers()
            self.queue.initialise(4 * plan.layout.per_tile + helpers)
            self.pipeline.initialise(plan.layout.per_tile, bool(plan.pingpong or plan.skew), 1 + writers)
        if plan.cluster > 1:
            sync_cluster("relaxed")  # `initialise` ends with its own fence
        sync_block()
        either(thread.warp >= self.producer_warp, self.produce, self._consume)

    def helpers(self) -> tuple[int, int]:
        """The further warps that fill the stages, and how many of their threads arrive on each."""
        return (GATHER_WARPS, GATHER_WARPS * WARP) if self.product.gather else (0, 0)

    def produce(self) -> None:
        if self.plan.register_split:
            ptx("setmaxnreg.dec.sync.aligned.u32", self.plan.register_split[0])
        with when(self.thread.warp == self.producer_warp):
            self._load()
        if self.product.gather:
            with when(self.thread.warp >= self.producer_warp + 4 - GATHER_WARPS):
                self._gather()

    @property
    def loader_type(self) -> type[WeightLoader]:
        return WeightLoader

    def weight_loader(self) -> Any:
        plan, thread = self.plan, self.thread
        tensor_map, first_row = (
            thread.addresses[f"{self.product.name}_map"],
            partial(first_weight_row, self.product),
        )
        return self.loader_type(
            thread, plan.stage, tensor_map, first_row, plan.cluster_columns, bool(plan.stream_input)
        )

    def _load(self) -> None:
        plan, product, thread, pipeline = self.plan, self.product, self.thread, self.pipeline
        weights, workload, first = self.weight_loader(), product.workload, thread.block // plan.cluster
        address = product.routing.ends(thread) if product.routing else thread.addresses["ends"]
        ends = GroupEnds(
            address, workload.group_count, thread.rows(workload.slots), trusted=bool(product.routing)
        )
        if not plan.prefetch:
            await_previous_kernel(plan.pdl)
        scheduler = GroupedScheduler(plan.tiling, ends, thread.lane, thread.block % plan.cluster)
        if plan.prefetch:
            # The previous kernel lets this one start only after its own wait, so the sort is over.
            with (
                scheduler.one(first) as tile,
                one_lane(),
                loop("step", min(plan.prefetch, plan.steps)) as step,
            ):
                weights.prefetch(self.weights_tile(tile), step)
            sync_warp()
            await_previous_kernel(plan.pdl)
        run = None
        if not product.gather:
            tensor_map = thread.addresses[f"{product.name}_rows_map"]
            run = RunLoader(thread, plan.stage, tensor_map, plan.box_rows, plan.cluster_rows)
        with scheduler.each(first, plan.clusters) as tile:
            with one_lane():
                self.queue.put(tile)
                byte_count = variable("bytes", plan.weight_bytes + (run.byte_count(tile) if run else 0))
                with loop("step", plan.steps) as step:
                    pipeline.await_room()
                    pipeline.expect(byte_count)
                    weights.load(self.weights_tile(tile), step, pipeline.stage, pipeline.full(pipeline.stage))
                    if run:
                        run.load(tile, step, pipeline.stage, pipeline.full(pipeline.stage))
                    pipeline.advance()
            sync_warp()
        with one_lane():
            self.queue.close(scheduler.last_end, 2 if plan.pingpong else 1)
            if plan.cluster > 1:
                pipeline.drain()

    def _gather(self) -> None:
        plan, thread, pipeline, threads = self.plan, self.thread, self.pipeline, GATHER_WARPS * WARP
        assert self.product.routing
        gather = RunGather(
            thread, plan.stage, self.product.routing.token_of_row(thread), thread.index % threads, threads
        )
        await_previous_kernel(plan.pdl)
        with self.queue.each() as tile:
            gather.start(tile)
            with loop("step", plan.steps) as step:
                pipeline.await_room()
                gather.load(step, pipeline.stage, pipeline.full(pipeline.stage))
                pipeline.advance()
        ptx("cp.async.wait_all")

    def _consume(self) -> None:
        plan, product, thread = self.plan, self.product, self.thread
        if plan.register_split:
            ptx("setmaxnreg.inc.sync.aligned.u32", plan.register_split[1])
        consumer = thread.warp // 4
        first_block = 0 if plan.pingpong else consumer * plan.blocks
        staged = None
        if plan.staging:
            memory = thread.shared + u32(plan.staging_offset)
            staged = RunStore(
                thread,
                product.output,
                memory,
                plan.output_width,
                plan.store_chunks,
                plan.staging,
                bool(plan.stream_output),
            )
        multiplier = RunMultiplier(plan.stage, plan.instruction_widths, partial(self.main_loop, first_block))
        if plan.pingpong:
            self.pipeline.skip(consumer * plan.steps)
        turn = variable("turn_parity", 1 - consumer)
        await_previous_kernel(plan.pdl)
        with self.queue.each(consumer, 2) if plan.pingpong else self.queue.each() as tile:
            epilogue = self.epilogue(tile, first_block)
            results = epilogue.results(self._multiply_in_turn(multiplier, tile, consumer, turn))
            if staged:
                staged.store(results, tile, plan.tile_columns)
            else:
                store_run_directly(thread, product.output, results, tile, plan.tile_columns)
        if not product.routing:
            self._clear_rows(tile.valid_rows)

    def epilogue(self, tile: Tile, first_block: Expr) -> TileEpilogue:
        return TileEpilogue(self.product, self.thread, tile, first_block, self.plan.blocks)

    def _multiply_in_turn(
        self, multiplier: RunMultiplier, tile: Tile, consumer: Expr, turn: Expr
    ) -> Fragments:
        plan, pipeline = self.plan, self.pipeline
        if plan.pingpong or plan.skew:
            with when(True if plan.pingpong else consumer == 1):
                pipeline.await_turn(consumer, turn)
            assign(turn, turn ^ 1)

        def after_issue(step: Expr) -> None:
            if plan.pingpong or plan.skew:
                with when(
                    step == plan.steps - 1 if plan.pingpong else all_of(consumer == 0, step == plan.skew - 1)
                ):
                    pipeline.pass_turn(consumer)

        sums = multiplier.run(Work(self.weights_tile(tile), 0, plan.steps), after_issue)
        if plan.pingpong:
            pipeline.skip(plan.steps)
        return sums

    def weights_tile(self, tile: Tile) -> Tile:
        """The tile as the weights' loader and the main loop know it."""
        return tile

    def main_loop(self, first_block: Expr, stage: Stage) -> Any:
        a, b = (
            SharedOperand(self.thread, stage, WEIGHTS, first_block * WGMMA_ROWS),
            SharedOperand(self.thread, stage, RUN),
        )
        return MainLoop(
            self.pipeline, a, [b], self.plan.blocks, self.product.source.stored.dtype, self.product.k
        )

    def _clear_rows(self, first: Expr) -> None:
        """Those after the last group become zeros."""
        plan, thread, output = self.plan, self.thread, self.product.output
        size = VECTOR_BYTES if output.stored.columns * output.size % VECTOR_BYTES == 0 else output.size
        warps = plan.layout.threads // WARP
        rows, all_warps = thread.rows(output.stored.rows), plan.clusters * plan.cluster * warps
        with strided("row", first + thread.block * warps + thread.warp, rows, all_warps) as row:
            start = variable("start", output.address(thread, 0, row, 0))
            with strided("piece", thread.lane, output.stored.columns * output.size // size, WARP) as piece:
                store_words(
                    "global", global_address(start, wide(piece), size), [u32(0)] * max(1, size // 4), size
                )


def product_kernel(plan: Plan, block: type[Block] = Block) -> tuple[Any, dict[str, TensorMap]]:
    maps = block.tensor_maps(plan)
    grid = Grid(
        plan.clusters * plan.cluster,
        plan.threads,
        plan.shared_bytes,
        plan.cluster,
        plan.blocks_per_sm,
        bool(plan.pdl),
    )
    return build_kernel(
        grid, block.parameters(plan), list(maps), lambda thread: block(plan, thread).run()
    ), maps
