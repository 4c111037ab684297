"""Whole programs: how each block finds its run, and the launches of a layer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from metasched.codegen.activation_rounding import Rounding
from metasched.codegen.emit import (
    WARP,
    Expr,
    Grid,
    Thread,
    await_previous_kernel,
    build_kernel,
    either,
    ptx,
    registers,
    strided,
    u32,
    variable,
    when,
)
from metasched.codegen.grouped_scheduler import GroupedScheduler, GroupedTiling, GroupEnds
from metasched.codegen.tile_scheduler import TileOrder
from metasched.codegen.values import VECTOR_BYTES, global_address, store_words
from metasched.integers import ceil_div, round_up
from metasched.kinds.grouped.spaces.gpu_routing import SortedRouting, expert_of, load_int, routing_weight
from metasched.kinds.grouped.spaces.mma.plan import ProductPlan
from metasched.kinds.grouped.spaces.mma.runs import Matrix, Multiplier, Run, Sums
from metasched.runtime.artifact import ROWS, WORKSPACE
from metasched.spaces.base import Program
from metasched.workload import Experts, GroupedMatmul, Operand
from metasched.workload.routed import Routed

_BAND = 4  # runs that meet the same weights in turn, so that a long group finds them in L2
_CLEARING_BLOCKS = 64


@dataclass
class _Launches:
    """A program as it grows, with the workspace that it has taken."""

    workload: Routed
    name: str
    used: int = 0
    functions: dict[str, Any] = field(default_factory=dict)

    def add(self, suffix: str, function: Any) -> None:
        self.functions[f"{self.name}_{suffix}"] = function

    def temporary(self, columns: int) -> Matrix:
        """With a row for each slot."""
        found = Matrix(WORKSPACE, columns, self.workload.in_type, self.used)
        self.used += round_up(self.workload.slots * columns * found.dtype.size, 256)
        return found

    def as_multiplied(self, operand: Operand, pdl: int) -> Matrix:
        """Activations that are rounded to fp8 are widened again, which is exact, by a kernel of their own."""
        if not self.workload.rounds:
            return Matrix(operand.name, operand.columns, operand.dtype)
        rounding = Rounding(operand, str(self.workload.scaling), self.used, widened=True)
        self.add(f"round_{len(self.functions)}", rounding.kernel(pdl))
        self.used = rounding.end
        return Matrix(WORKSPACE, operand.columns, operand.dtype, rounding.offset)

    def ending_with(self, function: Any) -> Program:
        return Program(self.functions | {self.name: function}, "tirx", workspace_bytes=self.used)


def _kernel(plan: ProductPlan, blocks: int, pdl: int, body: Callable[[Thread], None]) -> Any:
    workload = plan.workload
    buffers = [*workload.operands, *[WORKSPACE] * (isinstance(workload, Experts) or workload.rounds)]
    grid = Grid(
        blocks, plan.threads, plan.shared_bytes, blocks_per_sm=plan.blocks_per_sm, dependent=bool(pdl)
    )
    return build_kernel(grid, buffers + [ROWS] * bool(workload.run_time_extents), [], body)


def _tiling(plan: ProductPlan) -> GroupedTiling:
    return GroupedTiling(plan.half_n, plan.columns, plan.rows, unit=min(plan.rows, 8))


def most_blocks(plan: ProductPlan) -> int:
    """No routing needs more, if it is sorted."""
    return _tiling(plan).most_tiles(plan.workload.slots, plan.workload.group_count)


def _rows_from(thread: Thread, source: Matrix, first: Expr, rows: Expr) -> Callable[[Expr], Expr]:
    return lambda row: source.address(thread, first + tirx.min(row, rows - 1))


def grouped_program(plan: ProductPlan, multiplier: type[Multiplier], pdl: int, name: str) -> Program:
    """A `GroupedMatmul`. A few blocks after the last tile clear the rows of no group."""
    workload, tiles = plan.workload, most_blocks(plan)
    assert isinstance(workload, GroupedMatmul)
    launches = _Launches(workload, name)
    a, c = launches.as_multiplied(workload.operands["a"], pdl), Matrix("c", workload.n, workload.output.dtype)
    clearing = min(_CLEARING_BLOCKS, workload.m)

    def body(thread: Thread) -> None:
        await_previous_kernel(pdl)
        m = thread.rows(workload.m)
        scheduler = GroupedScheduler(
            _tiling(plan), GroupEnds(thread.addresses["ends"], workload.groups, m), thread.lane
        )

        def compute() -> None:
            tile = scheduler.locate(thread.block)
            rows = variable("rows", tile.valid_rows - tile.column)
            run = Run(tile.group, tile.row, tile.column, rows, _rows_from(thread, a, tile.column, rows))
            multiplier(plan, thread, run).multiply()
            Sums(plan, thread).store(c, run)

        def clear() -> None:
            row_bytes = c.columns * c.dtype.size
            piece = min(VECTOR_BYTES, row_bytes & -row_bytes)
            with (
                when(thread.block >= tiles),
                strided("row", scheduler.last_end + thread.block - tiles, m, clearing) as row,
            ):
                with strided("piece", thread.index, row_bytes // piece, plan.threads) as index:
                    at = global_address(c.address(thread, row), index, piece)
                    store_words("global", at, [u32(0)] * ceil_div(piece, 4), piece)

        either(scheduler.seek(thread.block), compute, clear)

    return launches.ending_with(_kernel(plan, tiles + clearing, pdl, body))


@dataclass(frozen=True)
class Layer:
    """The launches of `Experts`. With dependent launch, a kernel starts only once the one before it has
    waited for all earlier ones. So the second product may read the routing and request its weights at once,
    and needs to wait only for its activations.
    """

    workload: Experts
    up: ProductPlan
    down: ProductPlan
    multiplier: type[Multiplier]
    direct: bool  # no sort: every slot is a run of its own
    pdl: int

    @property
    def routing(self) -> SortedRouting:
        return SortedRouting(self.workload, self.up.rows)

    def program(self, name: str) -> Program:
        workload, routing = self.workload, self.routing
        launches = _Launches(workload, name, 0 if self.direct else routing.byte_count)
        x = launches.as_multiplied(workload.operands["x"], self.pdl)
        hidden = launches.temporary(workload.inner)
        if self.direct:
            launches.add("gate_up", self._direct_up(x, hidden))
        else:
            launches.add("sort", routing.sort_kernel(self.pdl))
            launches.add("gate_up", self._sorted(self.up, x, hidden))
        if workload.rounds:
            name, shape = f"{WORKSPACE}_{hidden.offset}", (workload.slots, workload.inner)
            # This kernel lets the second product start at once, since the first has already waited.
            hidden = launches.as_multiplied(Operand.dense(name, hidden.dtype, shape), 2 * self.pdl)
        if self.direct:
            return launches.ending_with(self._direct_down(hidden))
        results = launches.temporary(workload.hidden)
        launches.add("down", self._sorted(self.down, hidden, results))
        return launches.ending_with(routing.sum_kernel(results.offset, results.dtype, self.pdl))

    def _multiply(self, plan: ProductPlan, thread: Thread, run: Run, early: bool) -> None:
        product = self.multiplier(plan, thread, run)
        product.request_weights()
        if early:
            await_previous_kernel(self.pdl)
        product.multiply()

    def _sorted(self, plan: ProductPlan, source: Matrix, into: Matrix) -> Any:
        routing = self.routing
        early = bool(self.pdl) and routing.lists_runs and not plan.gated
        order = TileOrder(1, routing.most_runs, plan.column_tiles, _BAND)

        def compute(thread: Thread, expert: Expr, column: Expr, first: Expr, end: Expr) -> None:
            rows = variable("rows", end - first)

            def gathered(row: Expr) -> Expr:
                token = load_int("global", routing.token_of_row(thread, first + tirx.min(row, rows - 1)))
                return source.address(thread, token)

            activations = gathered if plan.gated else _rows_from(thread, source, first, rows)
            run = Run(expert, column, first, rows, activations)
            self._multiply(plan, thread, run, early)
            Sums(plan, thread).store(into, run)

        def listed(thread: Thread) -> None:
            if not early:
                await_previous_kernel(self.pdl)
            (_, run, tile), entry = order.locate(thread.block), registers("run", 4, "int32")
            ptx("ld.global.cg.v4.s32", *(entry[index] for index in range(4)), routing.runs(thread, run))
            with when(entry[2] > 0):
                compute(thread, entry[0], variable("column", tile * plan.columns), entry[1], entry[2])
            if early:
                with when(entry[2] == 0):  # if no block waited, later kernels could overtake the one before
                    await_previous_kernel(self.pdl)

        def searched(thread: Thread) -> None:
            await_previous_kernel(self.pdl)
            ends = GroupEnds(routing.ends(thread), self.workload.experts, self.workload.slots, trusted=True)
            with GroupedScheduler(_tiling(plan), ends, thread.lane).one(thread.block) as tile:
                compute(thread, tile.group, tile.row, tile.column, tile.valid_rows)

        return _kernel(plan, order.count, self.pdl, listed if routing.lists_runs else searched)

    def _exists(self, thread: Thread, token: Expr) -> Expr:
        return not self.workload.run_time_extents or token < thread.rows(self.workload.tokens)

    def _direct_up(self, x: Matrix, hidden: Matrix) -> Any:
        """Slots are the faster index, so those that name one expert share its weights in L2."""
        plan, workload = self.up, self.workload

        def body(thread: Thread) -> None:
            slot, column = thread.block % workload.slots, thread.block // workload.slots * plan.columns
            if not workload.rounds:
                await_previous_kernel(self.pdl)
            with when(self._exists(thread, slot // workload.top_k)):
                expert = expert_of(workload, thread, slot)
                with when(expert < workload.experts):
                    run = Run(expert, column, slot, 1, lambda _: x.address(thread, slot // workload.top_k))
                    if workload.rounds:  # the weights travel while x is being rounded
                        self._multiply(plan, thread, run, early=True)
                    else:
                        self.multiplier(plan, thread, run).multiply()
                    Sums(plan, thread).store(hidden, run)
            if workload.rounds:
                await_previous_kernel(self.pdl)  # for the blocks that had nothing to do

        return _kernel(plan, workload.slots * plan.column_tiles, self.pdl, body)

    def _direct_down(self, hidden: Matrix) -> Any:
        """A block has a team for each of a token's slots, so its results are the weighted sum."""
        plan, workload = self.down, self.workload

        def body(thread: Thread) -> None:
            token, column = thread.block % workload.tokens, thread.block // workload.tokens * plan.columns
            with when(self._exists(thread, token)):
                slot = variable("slot", token * workload.top_k + thread.warp // (plan.team_threads // WARP))
                expert, weight = expert_of(workload, thread, slot), routing_weight(thread, slot)
                group, active = (
                    variable("group", tirx.min(expert, workload.experts - 1)),
                    expert < workload.experts,
                )
                run = Run(group, column, token, 1, lambda _: hidden.address(thread, slot), active, weight)
                self._multiply(plan, thread, run, early=True)
                Sums(plan, thread).store(Matrix("y", workload.hidden, workload.in_type), run)

        return _kernel(plan, workload.tokens * plan.column_tiles, self.pdl, body)
