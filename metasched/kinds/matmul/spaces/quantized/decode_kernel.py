"""Packed weights times a few rows: the weights go from global memory to registers, and are `mma.sync`'s A.

So the instruction computes the transpose of C, and eight rows of activations fill it. A block takes all of K
for some tiles of weights. Its warps take chunks of K in turn, and meet only to add up their sums.
"""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager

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
    ptx,
    registers,
    strided,
    sync_block,
    sync_warp,
    u32,
    unrolled,
    variable,
    when,
)
from metasched.codegen.fragments import FRAGMENT_COLUMNS, Fragments
from metasched.codegen.inputs import Input
from metasched.codegen.output import Output
from metasched.codegen.packed_decoders import ScalingDecoder
from metasched.codegen.packed_fragments import MMA_K, PackedRegisters, StagedSlots, row_scales, scale_rows
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.values import VECTOR_BYTES, global_address, load_words, pack, store_words, unpack, wide
from metasched.integers import ceil_div
from metasched.kinds.matmul.spaces.gpu import epilogue_of, inputs_of, parameters_of
from metasched.kinds.matmul.spaces.quantized.decode_plan import Plan
from metasched.spaces.base import Program
from metasched.workload.formats import TILE_ROWS

_VECTOR = VECTOR_BYTES // 2  # activations in one


def decode_program(plan: Plan, name: str) -> Program:
    inputs = inputs_of(plan.workload, k_major=True, whole_vectors=True)
    grid = Grid(
        plan.down * plan.across,
        plan.warps * WARP,
        plan.shared_bytes,
        blocks_per_sm=plan.blocks_per_sm,
        dependent=bool(plan.pdl),
    )
    parameters = parameters_of(plan.workload, inputs.workspace_bytes)
    kernel = build_kernel(grid, parameters, [], lambda thread: _block(plan, inputs.a, thread))
    functions = {**inputs.copy_kernels(name, plan.pdl), name: kernel}
    return Program(functions, "tirx", workspace_bytes=inputs.workspace_bytes)


def _block(plan: Plan, a: Input, thread: Thread) -> None:
    # Blocks that read the same weights are neighbours, so all but the first find them in L2.
    row, column = thread.block % plan.down * plan.rows, thread.block // plan.down * plan.columns
    tile = Tile(0, row, column, thread.rows(plan.workload.m))
    with when(all_of(not plan.workload.min_m or row < tile.valid_rows)):
        warp = (_StagingWarp if plan.stages else _Warp)(plan, a, thread, tile)
        warp.multiply()
        warp.share_sums()
        sync_block()
        warp.add_up_and_store()


class _Warp:
    def __init__(self, plan: Plan, a: Input, thread: Thread, tile: Tile) -> None:
        self.plan, self.a, self.thread, self.tile = plan, a, thread, tile
        self.form, self.decoder = plan.packing.format, plan.decoder
        self.rows = variable("rows", tirx.min(tile.valid_rows - tile.row, plan.rows))
        self.memory = variable("memory", thread.shared + u32(thread.warp * plan.warp_bytes))
        self.sums = Fragments.allocate(
            "sums", "float32", plan.streams, plan.octets * FRAGMENT_COLUMNS, TILE_ROWS
        )
        first_row = tile.row + thread.lane // (plan.chunk // _VECTOR)  # of those that this lane copies
        self.row_address = variable("row_address", a.address(thread, 0, first_row, 0))
        reach = plan.down * plan.rows, plan.across * plan.columns
        self.output = Output(epilogue_of(plan.workload), thread, False, reach)

    def _tile_address(self, index: Expr) -> Expr:
        """Past the last tile it is read again, for sums that are never stored."""
        plan, packing, weights = self.plan, self.plan.packing, self.thread.addresses["b"]
        if plan.workload.gate:
            weights = tirx.Select(tirx.convert(index) < plan.tiles, weights, self.thread.addresses["up"])
            index = index % plan.tiles
        tile = tirx.min(self.tile.column // TILE_ROWS + index, packing.tiles - 1)
        return global_address(weights, wide(tile) * packing.tile_words, 4)

    def multiply(self) -> None:
        plan, warp, slots = self.plan, self.thread.warp, self.plan.streams * self.plan.steps
        constant = plan.workload.constant
        if not constant:
            await_previous_kernel(plan.pdl)
        now = PackedRegisters.allocate("now", plan.packing, slots)
        later = PackedRegisters.allocate("later", plan.packing, slots) if plan.ahead else now
        if constant:
            with when(warp < plan.chunks):
                self._request_weights(later, warp)
            await_previous_kernel(plan.pdl)
        with when(warp < plan.chunks):
            if not constant:
                self._request_weights(later, warp)
            self._request_activations(warp)
        by_row = self._prepare()
        with strided("chunk", warp, plan.chunks, plan.warps) as chunk:
            following = chunk + plan.warps
            if plan.ahead:
                now.take(later)
                with when(following < plan.chunks):
                    self._request_weights(later, following)
            activations = self._read_activations(self.memory)
            with when(following < plan.chunks):
                self._request_activations(following)
            self._multiply_chunk(now, activations)
            if not plan.ahead:
                with when(following < plan.chunks):
                    self._request_weights(now, following)
        self._scale(by_row)

    def _prepare(self) -> list[list[Expr]]:
        """What can be done while the first chunks are on their way. Returns the rows' scales, if any."""
        plan = self.plan
        scaled = range(plan.streams * self.form.row_scales)
        by_row = [row_scales(plan.packing, self._tile_address(index), self.thread.lane) for index in scaled]
        self.output.prefetch(self.tile, plan.rows, plan.columns, self.thread.index, plan.warps * WARP)
        self.sums.clear()
        return by_row

    def _scale(self, by_row: list[list[Expr]]) -> None:
        for index in range(self.plan.streams):
            scale_rows(self.sums, index, by_row[index] if by_row else None, self.decoder.headroom)

    @contextmanager
    def _slots(self, chunk: Expr) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """A loop over a chunk's slots: each one's number, its tile's address, its step, and the lane."""
        plan, steps = self.plan, self.plan.packing.steps
        with unrolled("tile", plan.streams) as index, unrolled("step", plan.steps) as own:
            step = chunk * plan.steps + own
            step = tirx.min(step, steps - 1) if steps % plan.steps else step  # past K it meets zeros
            yield index * plan.steps + own, self._tile_address(index), step, self.thread.lane

    def _request_weights(self, into: PackedRegisters, chunk: Expr) -> None:
        with self._slots(chunk) as slot:
            into.load(*slot)

    def _request_activations(self, chunk: Expr) -> None:
        self._copy_activations(self.memory, chunk)
        ptx("cp.async.commit_group")

    def _copy_activations(self, memory: Expr, chunk: Expr) -> None:
        """`cp.async` writes zeros for the bytes past K."""
        plan, k, vectors = self.plan, self.plan.workload.k, self.plan.chunk // _VECTOR
        row, column = self.thread.lane // vectors, self.thread.lane % vectors * _VECTOR
        first, count, at_once = chunk * plan.chunk + column, [], WARP // vectors
        if k % plan.chunk:
            count = [variable("bytes", u32(2 * tirx.max(tirx.min(k - first, _VECTOR), 0)))]
            first = tirx.min(first, (k - 1) // _VECTOR * _VECTOR)
        source = variable("source", global_address(self.row_address, first, 2))
        with (
            unrolled("sweep", ceil_div(plan.rows, at_once)) as sweep,
            when(row + sweep * at_once < self.rows),
        ):
            place = memory + u32((row + sweep * at_once) * plan.row_bytes + 2 * column)
            below = global_address(source, wide(sweep) * (at_once * self.a.stored.pitch), 2)
            ptx("cp.async.ca.shared.global", place, below, VECTOR_BYTES, *count)

    def _read_activations(self, memory: Expr, pending: int = 0) -> Expr:
        """B's two registers for each octet and instruction. The last row stands in for those past it."""
        plan, lane, quads = self.plan, self.thread.lane, self.plan.chunk // (2 * MMA_K)
        words = registers("activations", plan.octets * quads * 4, "uint32")
        ptx("cp.async.wait_group", pending)
        sync_warp()
        with unrolled("octet", plan.octets) as octet, unrolled("quad", quads) as quad:
            row = tirx.min(octet * FRAGMENT_COLUMNS + lane % 8, self.rows - 1)
            at = memory + u32(row * plan.row_bytes + (4 * quad + lane // 8) * VECTOR_BYTES)
            found = (words[(octet * quads + quad) * 4 + index] for index in range(4))
            ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *found, at)
        sync_warp()  # every lane has read before any overwrites
        return words

    def _multiply_chunk(self, weights: PackedRegisters, activations: Expr) -> None:
        plan, form, narrow = self.plan, self.form, self.plan.workload.in_type.ptx
        groups = max(form.step_groups, 1)
        length = form.step // MMA_K // groups  # instructions in a group
        short_sums = form.group and not isinstance(self.decoder, ScalingDecoder)
        with unrolled("step", plan.steps) as step, unrolled("group", groups) as group:
            with unrolled("tile", plan.streams) as index:
                slot, sums, block = index * plan.steps + step, self.sums, index
                scales, zeros = weights.group(self.decoder, slot, group) if form.group else ([None] * 2,) * 2
                if short_sums:
                    sums, block = (
                        Fragments.allocate("short", "float32", 1, plan.octets * FRAGMENT_COLUMNS, 0),
                        0,
                    )
                    sums.clear()
                with unrolled("part", length) as part:
                    a = weights.fragment(self.decoder, slot, group * length + part, zeros, scales)
                    with unrolled("octet", plan.octets) as octet:
                        first = 2 * (((octet * plan.steps + step) * groups + group) * length + part)
                        places, b = sums.places(block, octet), (activations[first], activations[first + 1])
                        ptx(
                            f"mma.sync.aligned.m16n8k16.row.col.f32.{narrow}.{narrow}.f32",
                            *places,
                            *a,
                            *b,
                            *places,
                        )
                if short_sums:
                    with unrolled("octet", plan.octets) as octet:
                        pairs = zip(self.sums.places(index, octet), sums.places(0, octet), strict=True)
                        for place, (total, short) in enumerate(pairs):
                            assign(total, total + short * scales[place // 2])

    def share_sums(self) -> None:
        plan, lane, dtype = self.plan, self.thread.lane, self.plan.workload.accumulator
        with unrolled("tile", plan.streams) as index, unrolled("octet", plan.octets) as octet:
            for place, total in enumerate(self.sums.places(index, octet)):
                row = octet * FRAGMENT_COLUMNS + lane % 4 * 2 + place % 2
                column = index * TILE_ROWS + lane // 4 + place // 2 * 8
                with when(row < self.rows):
                    at = self.memory + u32(row * plan.sum_row_bytes + 4 * column)
                    store_words("shared", at, pack([total], dtype), 4)

    def add_up_and_store(self) -> None:
        """In the order of the warps, so results repeat exactly."""
        plan, thread, tile = self.plan, self.thread, self.tile
        with strided("at", thread.index, self.rows * plan.columns, plan.warps * WARP) as at:
            row, column = at // plan.columns, at % plan.columns
            first = variable("first", thread.shared + u32(row * plan.sum_row_bytes + 4 * column))
            totals = [
                self._total(first, 4 * part * plan.columns) for part in range(plan.streams // plan.tiles)
            ]
            total = self.output.epilogue.gated(*totals) if plan.workload.gate else totals[0]
            self.output.finish_and_write(tile, [tile.row + row], tile.column + column, [[total]])

    def _total(self, first: Expr, offset: int) -> Expr:
        plan = self.plan
        places = (first + u32(warp * plan.warp_bytes + offset) for warp in range(plan.warps))
        parts = [load_words("shared", place, 4) for place in places]
        values = (unpack(words, plan.workload.accumulator, 1)[0] for words in parts)
        return variable("total", functools.reduce(operator.add, values))


class _StagingWarp(_Warp):
    """A warp waits for all its loads into registers at once, but for `cp.async` group by group.

    So only through shared memory can later chunks stay in flight while it uses the first.
    """

    def multiply(self) -> None:
        plan, lane, staged = self.plan, self.thread.lane, StagedSlots(self.plan.packing)
        weights_at = u32(plan.rows * plan.row_bytes)

        def request(stage: Expr, chunk: Expr, weights: bool = True, activations: bool = True) -> None:
            memory = self.memory + u32(stage * plan.stage_bytes)
            with when(chunk < plan.chunks):
                if weights:
                    with self._slots(chunk) as slot:
                        staged.request(memory + weights_at, *slot)
                if activations:
                    self._copy_activations(memory, chunk)
            if activations:
                ptx("cp.async.commit_group")  # even an empty one, so that the count below always holds

        if plan.workload.constant:
            with unrolled("stage", plan.stages) as stage:
                request(stage, self.thread.warp + stage * plan.warps, activations=False)
        await_previous_kernel(plan.pdl)
        with unrolled("stage", plan.stages) as stage:
            request(stage, self.thread.warp + stage * plan.warps, weights=not plan.workload.constant)
        by_row, stage = self._prepare(), variable("stage", 0)
        now = PackedRegisters.allocate("now", plan.packing, plan.streams * plan.steps)
        with strided("chunk", self.thread.warp, plan.chunks, plan.warps) as chunk:
            memory = variable("place", self.memory + u32(stage * plan.stage_bytes))
            activations = self._read_activations(memory, plan.stages - 1)
            staged.read(memory + weights_at, now, lane)
            sync_warp()
            request(stage, chunk + plan.stages * plan.warps)
            self._multiply_chunk(now, activations)
            assign(stage, tirx.Select(stage == plan.stages - 1, 0, stage + 1))
        self._scale(by_row)
