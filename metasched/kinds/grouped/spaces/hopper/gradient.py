"""The weights' gradient, `c[g] = a[rows].T @ b[rows]`: a batch of products whose K is a group's rows."""

from dataclasses import dataclass, replace
from functools import cached_property

from tvm import tirx

from metasched.codegen.emit import (
    WARP,
    Expr,
    Grid,
    Thread,
    assign,
    await_previous_kernel,
    build_kernel,
    either,
    loop,
    one_lane,
    ptx,
    sync_block,
    sync_cluster,
    sync_warp,
    u32,
    variable,
    when,
)
from metasched.codegen.fragments import FRAGMENT_ROWS
from metasched.codegen.grouped_scheduler import GroupEnds
from metasched.codegen.hopper.grouped_loads import box_map
from metasched.codegen.hopper.pipeline import WARPGROUP, ConsumerLayout, Pipeline, barrier_bytes
from metasched.codegen.hopper.tma import evict_first_policy, load_box, output_map
from metasched.codegen.hopper.wgmma import MainLoop, SharedOperand
from metasched.codegen.inputs import Input
from metasched.codegen.output import Epilogue, Output
from metasched.codegen.shared_tile import ROW_BYTES, SharedTile, Stage
from metasched.codegen.stores import OUTPUT_MAP, StagedStore
from metasched.codegen.tile_scheduler import MAX_TILES, Cluster, PersistentScheduler, Tile, TileOrder, Tiling
from metasched.integers import ceil_div
from metasched.runtime.artifact import ROWS, TensorMap
from metasched.spaces.base import Program
from metasched.target import Target
from metasched.workload import GroupedMatmul

_CONSUMERS, _PRODUCER_REGISTERS, _CONSUMER_REGISTERS, _MOST_SUMS = 2, 40, 232, 192
_BOX_COLUMNS = ROW_BYTES // 2


@dataclass(frozen=True)
class GradientPlan:
    """The fields after `target` are the decisions. The kernel's rows are N, and its columns K."""

    workload: GroupedMatmul
    target: Target
    blocks: int
    tile_columns: int
    pingpong: int
    cluster_rows: int
    cluster_columns: int
    step_rows: int  # of a group, in one stage
    stages: int = 2
    staging: int = 2
    group: int = 8
    stream_output: int = 0
    pdl: int = 1

    @cached_property
    def layout(self) -> ConsumerLayout:
        return ConsumerLayout(_CONSUMERS, self.blocks, bool(self.pingpong))

    @cached_property
    def stage(self) -> Stage:
        operands, ranged = self.workload.operands, bool(self.workload.run_time_extents)
        extents = {"a": self.layout.tile_m, "b": self.tile_columns}
        return Stage(
            {
                name: SharedTile(Input(operands[name], False, 0, ranged), extent, self.step_rows)
                for name, extent in extents.items()
            }
        )

    @property
    def sharers(self) -> dict[str, int]:
        return {"a": self.cluster_columns, "b": self.cluster_rows}

    @cached_property
    def tiling(self) -> Tiling:
        workload, cluster = self.workload, Cluster(self.cluster_rows, self.cluster_columns)
        rows, columns = (
            ceil_div(workload.n, self.layout.tile_m * cluster.m),
            ceil_div(workload.k, self.tile_columns * cluster.n),
        )
        order = TileOrder(workload.groups, rows, columns, self.group)
        clusters = min(order.count, self.target.cores // cluster.size)
        return Tiling(order, self.layout.tile_m, self.tile_columns, 0, cluster, clusters, False)

    @property
    def staging_offset(self) -> int:
        return self.stages * self.stage.byte_count

    @property
    def barriers_offset(self) -> int:
        return self.staging_offset + self.layout.threads // WARP * self.staging * FRAGMENT_ROWS * ROW_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + barrier_bytes(self.stages)

    def obstacle(self) -> str | None:
        if self.tile_columns > 256 or self.tile_columns % _BOX_COLUMNS or self.step_rows % 16:
            return "tiles are whole boxes of TMA, and steps whole instructions"
        if self.blocks * self.tile_columns // 2 > _MOST_SUMS:
            return "the sums do not fit in registers"
        if self.tiling.cluster.size > 2 or any(
            self.stage.buffers[name].boxes % count for name, count in self.sharers.items()
        ):
            return "a cluster is a pair of blocks, of which each loads half of the boxes that they share"
        if self.stages < 2 or self.staging < 1 or self.shared_bytes > self.target.shared_bytes:
            return "the stages do not fit in shared memory"
        if max(self.tiling.order.count * self.tiling.cluster.size, self.workload.m) > MAX_TILES:
            return "too many tiles"
        return None


def _window_map(tile: SharedTile) -> TensorMap:
    """Dimensions: the column, a window's first row, and the row in that window.

    A step's box starts before its window if the group has too few rows left. TMA then fills in zeros there,
    and so never brings the next group's rows, which might hold a NaN.
    """
    plain = box_map(tile, _BOX_COLUMNS, 256)
    extents, strides = (*plain.extents[:2], tile.tile_k), (plain.strides[0],) * 2
    return replace(plain, extents=extents, strides=strides, box=(_BOX_COLUMNS, 1, tile.tile_k))


class _Block:
    def __init__(self, plan: GradientPlan, thread: Thread) -> None:
        self.plan, self.thread, workload = plan, thread, plan.workload
        self.pipeline = Pipeline(
            thread, plan.stages, plan.stage.byte_count, plan.barriers_offset, plan.tiling.cluster.size
        )
        self.scheduler = PersistentScheduler(plan.tiling, thread, workload.n)
        self.ends = GroupEnds(thread.addresses["ends"], workload.groups, thread.rows(workload.m))

    def run(self) -> None:
        plan, thread = self.plan, self.thread
        with when(thread.warp == 0), one_lane():
            self.pipeline.initialise(plan.layout.per_tile, take_turns=bool(plan.pingpong))
        if plan.tiling.cluster.size > 1:
            sync_cluster("relaxed")  # `initialise` ends with its own fence
        sync_block()
        await_previous_kernel(plan.pdl)
        either(thread.index >= plan.layout.threads, self._produce, self._consume)

    def _rows(self, tile: Tile) -> tuple[Expr, Expr, Expr]:
        """The group's first row, its end, and its steps. An empty group takes one step, of zeros."""
        start, end = self.ends.bounds(tile.group, self.thread.lane)
        steps = tirx.truncdiv(end - start + (self.plan.step_rows - 1), self.plan.step_rows)
        return start, end, variable("steps", tirx.max(steps, 1))

    def _produce(self) -> None:
        plan, pipeline = self.plan, self.pipeline
        ptx("setmaxnreg.dec.sync.aligned.u32", _PRODUCER_REGISTERS)
        with when(self.thread.warp == plan.layout.threads // WARP):
            with self.scheduler.each() as work:
                start, end, steps = self._rows(work.tile)
                with one_lane(), loop("step", steps) as step:
                    pipeline.acquire()
                    first = variable("first", start + step * plan.step_rows)
                    self._load(
                        work.tile, first, variable("missing", tirx.min(end - first - plan.step_rows, 0))
                    )
                    pipeline.advance()
                sync_warp()
            if plan.tiling.cluster.size > 1:
                with one_lane():
                    pipeline.drain()

    def _load(self, tile: Tile, first: Expr, in_window: Expr) -> None:
        thread, stage, pipeline = self.thread, self.plan.stage, self.pipeline
        for name, origin in (("a", tile.row), ("b", tile.column)):
            buffer, sharers = stage.buffers[name], self.plan.sharers[name]
            for index in range(0, buffer.boxes, sharers):
                box = index + thread.block % sharers
                to = thread.shared + u32(
                    pipeline.stage * stage.byte_count + stage.offset(name) + box * buffer.box_bytes
                )
                place = origin + box * _BOX_COLUMNS, first, in_window
                load_box(to, thread.addresses[f"{name}_map"], place, pipeline.full(pipeline.stage), sharers)

    def _consume(self) -> None:
        plan, thread, pipeline, workload = self.plan, self.thread, self.pipeline, self.plan.workload
        ptx("setmaxnreg.inc.sync.aligned.u32", _CONSUMER_REGISTERS)
        consumer = thread.warp // 4
        first_row = plan.layout.first_row(consumer)
        a, b = SharedOperand(thread, plan.stage, "a", first_row), SharedOperand(thread, plan.stage, "b")
        main_loop = MainLoop(pipeline, a, [b], plan.blocks, workload.in_type, plan.step_rows)
        output = Output(
            Epilogue((), (), workload.in_type.accumulator, workload.output), thread, False, plan.tiling.reach
        )
        memory, policy = (
            thread.shared + u32(plan.staging_offset),
            evict_first_policy() if plan.stream_output else None,
        )
        staged = StagedStore(output, memory, plan.tile_columns, plan.staging, True, policy)
        owner, turn = variable("owner", 0), variable("turn_parity", 1 - consumer)
        with self.scheduler.each() as work:
            steps = self._rows(work.tile)[2]

            def pass_turn(step: Expr) -> None:
                if plan.pingpong:
                    with when(step == steps - 1):
                        pipeline.pass_turn(consumer)

            def compute() -> None:
                if plan.pingpong:
                    pipeline.await_turn(consumer, turn)
                    assign(turn, turn ^ 1)
                (sums,) = main_loop.run(steps, pass_turn)
                staged.store(sums, work.tile.moved(first_row + thread.warp % 4 * FRAGMENT_ROWS))

            main_loop.sums[0].clear()  # or the compiler keeps the last tile's sums alive
            either(owner == consumer, compute, lambda: pipeline.skip(steps)) if plan.pingpong else compute()
            assign(owner, owner ^ 1)
        staged.wait()  # shared memory must outlive TMA's reads of it


def gradient_program(plan: GradientPlan, name: str) -> Program:
    workload, cluster = plan.workload, plan.tiling.cluster.size
    maps = {f"{operand}_map": _window_map(tile) for operand, tile in plan.stage.buffers.items()}
    maps[OUTPUT_MAP] = output_map(workload.output, plan.tile_columns, False)
    grid = Grid(
        plan.tiling.clusters * cluster,
        plan.layout.threads + WARPGROUP,
        plan.shared_bytes,
        cluster,
        1,
        bool(plan.pdl),
    )
    parameters = ["ends", *[ROWS] * bool(workload.run_time_extents)]
    return Program(
        {name: build_kernel(grid, parameters, list(maps), lambda thread: _Block(plan, thread).run())},
        "tirx",
        maps,
    )
