"""The GPU kernels on either side of a layer's products: the sort by expert, and the weighted sum.

A *slot* is a place in `ids`, and a *row* a place in the sorted order. Both kernels wait for the one before
them before they touch memory, and neither needs a cleared workspace.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
    cast,
    i32,
    loop,
    ptx,
    ptx_value,
    registers,
    strided,
    sync_block,
    sync_warp,
    u32,
    unrolled,
    variable,
    when,
)
from metasched.codegen.values import VECTOR_BYTES, global_address, load_words, pack, store_words, unpack, wide
from metasched.integers import ceil_div, round_up
from metasched.runtime.artifact import ROWS, WORKSPACE
from metasched.workload import DTYPES, DType, Experts

_ALL_LANES = 0xFFFFFFFF
_SORT_EXPERTS = 512  # that one block counts, which keeps its table within 48 KiB
_SORT_BLOCKS = 32  # every block reads all the ids, so more would only load L2
_IN_FLIGHT = 8  # loads that a thread requests before it uses the first
_SUM_THREADS = 128


def load_int(space: str, address: Expr) -> Expr:
    return tirx.reinterpret("int32", load_words(space, address, 4)[0])


def _store_ints(space: str, address: Expr, *values: Expr) -> None:
    store_words(space, address, [u32(variable("word", each)) for each in values], 4 * len(values))


def expert_of(workload: Experts, thread: Thread, slot: Expr) -> Expr:
    """The slot's expert, or the number of experts if its id names none."""
    low, high = load_words("global", global_address(thread.addresses["ids"], slot, 8), 8)
    none = u32(workload.experts)
    return variable("expert", i32(tirx.Select(high == u32(0), tirx.min(low, none), none)))


def routing_weight(thread: Thread, slot: Expr) -> Expr:
    at = global_address(thread.addresses["routing_weights"], slot, 4)
    return unpack(load_words("global", at, 4), DTYPES["float32"], 1)[0]


def run_time_tokens(workload: Experts) -> list[str]:
    """The parameter that a kernel for a range of tokens takes."""
    return [ROWS] * bool(workload.run_time_extents)


@dataclass(frozen=True)
class SortedRouting:
    """The int32 tables at the start of the workspace, and the kernels that write and read them.

    `ends` [experts] rises, as a `GroupedMatmul`'s does. `token_of_row` [slots] is written up to the last end.
    `row_of_slot` [slots] is -1 where the id names no expert. An expert's rows keep the order of their slots.
    """

    workload: Experts
    run_rows: int = 0  # if given, `runs` lists every expert's rows in runs of at most this many

    @property
    def lists_runs(self) -> bool:
        """Numbering the runs takes one block that knows every expert's count."""
        return bool(self.run_rows) and self.workload.experts <= _SORT_EXPERTS

    @property
    def most_runs(self) -> int:
        busy = min(self.workload.slots, self.workload.experts)
        return busy + (self.workload.slots - busy) // self.run_rows

    def _offset(self, table: int) -> int:
        workload = self.workload
        runs = 4 * self.most_runs if self.lists_runs else 0
        return sum(
            round_up(4 * n, 256) for n in (workload.experts, workload.slots, workload.slots, runs)[:table]
        )

    @property
    def byte_count(self) -> int:
        """A multiple of 256. The rest of the workspace is the caller's."""
        return self._offset(4)

    def _address(self, thread: Thread, table: int, index: Expr) -> Expr:
        return global_address(thread.addresses[WORKSPACE] + cast(self._offset(table), "uint64"), index, 4)

    def ends(self, thread: Thread, expert: Expr = 0) -> Expr:
        """This and the next three give addresses."""
        return self._address(thread, 0, expert)

    def token_of_row(self, thread: Thread, row: Expr = 0) -> Expr:
        return self._address(thread, 1, row)

    def row_of_slot(self, thread: Thread, slot: Expr = 0) -> Expr:
        return self._address(thread, 2, slot)

    def runs(self, thread: Thread, run: Expr = 0) -> Expr:
        """Four words: the expert, the first row, the end and a zero. Past the last run, all are zeros."""
        return self._address(thread, 3, 4 * wide(run))

    def sort_kernel(self, pdl: int) -> Any:
        sort = _Sort(self)
        grid = Grid(sort.blocks, sort.warps * WARP, sort.shared_bytes, dependent=bool(pdl))
        buffers = ["ids", WORKSPACE, *run_time_tokens(self.workload)]
        return build_kernel(grid, buffers, [], lambda thread: sort.emit(thread, pdl))

    def sum_kernel(self, results_at: int, dtype: DType, pdl: int) -> Any:
        """Writes `y` from unweighted results: [rows, hidden], `results_at` bytes into the workspace."""
        workload = self.workload
        length = VECTOR_BYTES // max(dtype.size, workload.in_type.size)
        while workload.hidden % length:
            length //= 2
        parts = ceil_div(workload.hidden, length * _SUM_THREADS)

        def body(thread: Thread) -> None:
            token, column = (
                thread.block // parts,
                (thread.block % parts * _SUM_THREADS + thread.index) * length,
            )
            await_previous_kernel(pdl)
            exists = not workload.run_time_extents or token < thread.rows(workload.tokens)
            with when(all_of(exists, column < workload.hidden)):
                results = global_address(thread.addresses[WORKSPACE], wide(results_at), 1)
                totals = self._weighted_sum(
                    thread, token, global_address(results, column, dtype.size), dtype, length
                )
                y = workload.in_type
                at = global_address(
                    thread.addresses["y"], wide(token) * workload.hidden + wide(column), y.size
                )
                store_words("global", at, pack(totals, y), length * y.size)

        grid = Grid(workload.tokens * parts, _SUM_THREADS, blocks_per_sm=4, dependent=bool(pdl))
        return build_kernel(grid, ["routing_weights", "y", WORKSPACE, *run_time_tokens(workload)], [], body)

    def _weighted_sum(
        self, thread: Thread, token: Expr, results: Expr, dtype: DType, length: int
    ) -> list[Expr]:
        """In the order of the slots. No load is behind a branch, so a batch of them is in flight together."""
        top_k, totals = self.workload.top_k, [variable("total", 0.0, "float32") for _ in range(length)]
        batches = ceil_div(top_k, _IN_FLIGHT)
        size = ceil_div(top_k, batches)
        with loop("batch", batches) as batch:
            places = [batch * size + index for index in range(size)]
            slots = [token * top_k + tirx.min(place, top_k - 1) for place in places]
            rows = [load_int("global", self.row_of_slot(thread, slot)) for slot in slots]
            weights = [routing_weight(thread, slot) for slot in slots]
            starts = (wide(tirx.max(row, 0)) * self.workload.hidden for row in rows)
            loaded = [
                load_words("global", global_address(results, at, dtype.size), length * dtype.size)
                for at in starts
            ]
            for place, row, weight, words in zip(places, rows, weights, loaded, strict=True):
                with when(all_of(row >= 0, top_k % size == 0 or place < top_k)):
                    for total, value in zip(totals, unpack(words, dtype, length), strict=True):
                        assign(total, total + weight * value)
        return totals


class _Sort:
    """A stable counting sort in one launch, whose blocks tell each other nothing.

    Each warp places one *piece* of the slots. Its block counts all the ids, in a table with a line for the
    slots before its pieces, one for each piece, and one for the rest. The table has a column for each of the
    block's experts, and one in front for all earlier experts.
    """

    def __init__(self, routing: SortedRouting) -> None:
        self.routing, self.workload = routing, routing.workload
        slots, self.span = self.workload.slots, min(self.workload.experts, _SORT_EXPERTS)
        self.pieces = min(ceil_div(slots, WARP), WARP if self.span <= _SORT_EXPERTS // 2 else WARP // 2)
        self.piece = round_up(ceil_div(slots, self.pieces * _SORT_BLOCKS), WARP)
        self.segments = ceil_div(slots, self.pieces * self.piece)
        self.blocks = self.segments * ceil_div(self.workload.experts, self.span)
        self.columns, self.lines = self.span + 1, self.pieces + 2
        self.warps = WARP if self.segments > 1 else max(self.pieces, ceil_div(self.columns, WARP))
        self.cells = self.lines * self.columns
        self.shared_bytes = 4 * (self.cells + self.columns + 2 * WARP)

    def emit(self, thread: Thread, pdl: int) -> None:
        self.thread, self.segment = thread, thread.block % self.segments
        self.first_expert = thread.block // self.segments * self.span
        self.slots = variable("slots", thread.rows(self.workload.tokens) * self.workload.top_k)
        with strided("cell", thread.index, self.cells, self.warps * WARP) as cell:
            _store_ints("shared", self._cell(0, cell), 0)
        sync_block()
        await_previous_kernel(pdl)
        with when(self.segment * (self.pieces * self.piece) < self.slots):
            self._count()
            sync_block()
            self._add_up()
            sync_block()
            with when(thread.warp < self.pieces):
                self._place()

    def _cell(self, line: Expr, column: Expr) -> Expr:
        """The line after the last holds where each expert starts, and the next one the warps' totals."""
        return self.thread.shared + u32(4 * (line * self.columns + column))

    def _column(self, expert: Expr) -> tuple[Expr, Expr]:
        """An expert's column, and whether the table has one for it."""
        stop = tirx.min(self.first_expert + self.span, self.workload.experts)
        return variable("column", tirx.max(expert - self.first_expert + 1, 0)), expert < stop

    def _count(self) -> None:
        threads = self.warps * WARP
        batch = min(_IN_FLIGHT, ceil_div(self.workload.slots, threads))
        with strided("first", self.thread.index, self.slots, batch * threads) as first:
            experts = registers("experts", batch, "int32")
            with unrolled("i", batch) as index:
                slot = tirx.min(first + index * threads, self.slots - 1)
                assign(experts[index], expert_of(self.workload, self.thread, slot))
            with unrolled("i", batch) as index:
                slot, (column, counted) = first + index * threads, self._column(experts[index])
                line = i32(u32(slot) // u32(self.piece)) - self.segment * self.pieces + 1
                with when(all_of(slot < self.slots, counted)):
                    at = self._cell(tirx.min(tirx.max(line, 0), self.lines - 1), column)
                    ptx("red.shared.add.u32", at, u32(1))

    def _add_up(self) -> None:
        """A thread for each column. Afterwards a cell counts the lines above it."""
        routing, thread, column = self.routing, self.thread, self.thread.index
        count = variable("count", 0)
        with when(column < self.columns):
            cells = [load_int("shared", self._cell(line, column)) for line in range(self.lines)]
            for line, cell in enumerate(cells):
                _store_ints("shared", self._cell(line, column), count)
                assign(count, count + cell)
        runs = [variable("runs", tirx.ceildiv(count, routing.run_rows))] if routing.lists_runs else []
        (end, _), *listed = self._running_sums([count, *runs])
        expert = self.first_expert + column - 1
        with when(column < self.columns):
            _store_ints("shared", self._cell(self.lines, column), end - count)
            with when(all_of(self.segment == 0, column > 0, expert < self.workload.experts)):
                _store_ints("global", routing.ends(thread, expert), end)
        for last_run, all_runs in listed:
            with when(self.segment == 0):
                with strided("run", 0, runs[0], 1) as run:
                    first = end - count + run * routing.run_rows
                    at = routing.runs(thread, last_run - runs[0] + run)
                    _store_ints("global", at, expert, first, tirx.min(first + routing.run_rows, end), 0)
                with strided("run", all_runs + column, routing.most_runs, self.warps * WARP) as run:
                    _store_ints("global", routing.runs(thread, run), 0, 0, 0, 0)

    def _running_sums(self, values: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
        """For each value, its sum over the threads up to this one, and over all."""
        thread, sums, found = self.thread, [variable("sum", value) for value in values], []
        for index, total in enumerate(sums):
            for distance in (1, 2, 4, 8, 16):
                below = ptx_value("shfl_sync.up.b32", "int32", total, u32(distance), u32(0), u32(_ALL_LANES))
                assign(total, total + tirx.Select(thread.lane >= distance, below, 0))
            with when(thread.lane == WARP - 1):
                _store_ints("shared", self._cell(self.lines + 1, index * WARP + thread.warp), total)
        sync_block()
        for index, total in enumerate(sums):
            of_warp = load_int("shared", self._cell(self.lines + 1, index * WARP + thread.lane))
            earlier, every = (
                ptx_value(
                    "redux_sync.add.s32",
                    "int32",
                    tirx.Select(thread.lane < stop, of_warp, 0),
                    u32(_ALL_LANES),
                )
                for stop in (thread.warp, self.warps)
            )
            found.append((variable("sum", total + earlier), every))
        return found

    def _place(self) -> None:
        routing, thread, workload = self.routing, self.thread, self.workload
        first = variable("first", (self.segment * self.pieces + thread.warp) * self.piece)
        with strided("start", first, tirx.min(first + self.piece, self.slots), WARP) as start:
            slot = variable("slot", start + thread.lane)
            expert = expert_of(workload, thread, tirx.min(slot, self.slots - 1))
            column, counted = self._column(expert)
            own = variable("own", tirx.Select(all_of(slot < self.slots, counted), column, 0))
            alike = ptx_value("match.any.sync.b32", "uint32", u32(own), u32(_ALL_LANES))
            before = ptx_value("popc.b32", "uint32", alike & ((u32(1) << u32(thread.lane)) - u32(1)))
            cursor = self._cell(thread.warp + 1, own)
            rank = variable("rank", load_int("shared", cursor) + i32(before))
            sync_warp()
            with when(own > 0):
                row = variable("row", load_int("shared", self._cell(self.lines, own)) + rank)
                _store_ints("global", routing.token_of_row(thread, row), slot // workload.top_k)
                _store_ints("global", routing.row_of_slot(thread, slot), row)
                with when(alike >> u32(thread.lane) == u32(1)):  # the last of the lanes with this expert
                    _store_ints("shared", cursor, rank + 1)
            with when(all_of(slot < self.slots, expert == workload.experts, self.first_expert == 0)):
                _store_ints("global", routing.row_of_slot(thread, slot), -1)
            sync_warp()
