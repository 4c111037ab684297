"""The ways in which a warp writes its fragments to C."""

from dataclasses import replace
from itertools import chain

from metasched.codegen.emit import (
    WARP,
    Expr,
    assign,
    i32,
    one_lane,
    ptx,
    sync_warp,
    u32,
    unrolled,
    variable,
    when,
)
from metasched.codegen.fragments import FRAGMENT_COLUMNS, FRAGMENT_ROWS, Fragments
from metasched.codegen.output import Output
from metasched.codegen.shared_tile import ROW_BYTES, SWIZZLED_WIDTHS, swizzle
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.values import VECTOR_BYTES, load_words, store_words
from metasched.workload import DType, Operand

OUTPUT_MAP = "c_map"
TRANSPOSED_ROW_BYTES = 2 * FRAGMENT_ROWS
_FIRST_FREE_BARRIER = 2  # after the block's, and that of split-K


def store_directly(fragments: Fragments, output: Output, tile: Tile) -> None:
    """This needs no shared memory and no alignment, but a warp's store touches eight rows."""
    lane = output.thread.lane
    with unrolled("group", fragments.groups) as group:
        column = fragments.column(tile, lane, group)
        output.write_runs(tile, fragments.rows(tile, lane), column, fragments.runs(group))


def staging_row_bytes(dtype: DType, columns: int) -> int:
    """The width of a swizzled staging buffer for a warp's `columns`; 0 if there is none."""
    size = dtype.size
    widths = [width for width in SWIZZLED_WIDTHS if columns * size % width == 0]
    return widths[0] if widths and size in (2, 4) else 0


def plain_staging_columns(c: Operand, columns: int) -> int:
    """The columns of an unswizzled buffer for TMA, for widths that suit no full swizzle; 0 if there is none.

    The rows of a matrix that `stmatrix` writes spread over the banks unless they are a multiple of 64 bytes.
    """
    if c.dtype.size != 2 or not tma_can_store(c) or columns % 64 == 0:
        return 0
    parts = [part for part in range(40, columns + 1, FRAGMENT_COLUMNS) if columns % part == 0 and part % 32]
    return max((part for part in parts if part <= 128), default=min(parts, default=0))


def transposed_staging_columns(c: Operand, columns: int) -> int:
    """The columns of a `TransposedStore`'s buffer; 0 if it cannot store this output."""
    if c.dtype.size != 2 or not tma_can_store(c):
        return 0
    parts = [part for part in range(min(columns, 40), columns + 1, FRAGMENT_COLUMNS) if columns % part == 0]
    return max((part for part in parts if part <= 128), default=columns)


def tma_can_store(c: Operand) -> bool:
    return c.rows_aligned(VECTOR_BYTES) and c.columns * c.dtype.size % VECTOR_BYTES == 0


class StagedStore:
    """Each warp turns 16 rows at a time through buffers of its own, so that C is written in whole lines.

    On Hopper TMA copies a buffer out, if the rows of C are aligned. Otherwise the warp does, row by row.
    `row_bytes` sets the width of a buffer, which is otherwise the widest swizzle that suits `columns`.
    """

    sends: Expr = True  # whether this warp hands its buffers to TMA

    def __init__(
        self,
        output: Output,
        memory: Expr,
        columns: int,
        buffers: int,
        hopper: bool,
        policy: Expr = None,
        row_bytes: int = 0,
    ) -> None:
        self.output, self.buffers, self.hopper, self.policy = output, buffers, hopper, policy
        self.by_tma = hopper and tma_can_store(output.epilogue.c)
        self.row_bytes = row_bytes or staging_row_bytes(output.epilogue.c.dtype, columns)
        self.dtype, self.lane = output.epilogue.c.dtype, output.thread.lane
        self.buffer_bytes = FRAGMENT_ROWS * self.row_bytes
        self.memory = variable("staging", memory + u32(output.thread.warp * (buffers * self.buffer_bytes)))
        self.turn = variable("turn", 0)

    def store(self, fragments: Fragments, tile: Tile) -> None:
        columns = self.row_bytes // self.dtype.size
        groups = columns // FRAGMENT_COLUMNS
        with (
            unrolled("block", fragments.blocks) as block,
            unrolled("part", fragments.groups // groups) as part,
        ):
            buffer = variable("buffer", self.memory + u32(self.turn * self.buffer_bytes))
            assign(self.turn, (self.turn + 1) % self.buffers)
            if self.by_tma:
                self.wait(pending=self.buffers - 1)
            self._meet()
            self._fill(buffer, [fragments.fragment(block, part * groups + group) for group in range(groups)])
            corner = tile.moved(block * fragments.block_step, part * columns)
            (self._send if self.by_tma else self._copy_rows)(buffer, corner)

    def wait(self, pending: int = 0) -> None:
        """Waits until TMA has read all but the last `pending` buffers."""
        if self.by_tma:
            with one_lane():
                ptx("cp.async.bulk.wait_group.read", pending)

    def _meet(self) -> None:
        """A barrier for the threads that share a buffer."""
        sync_warp()

    def _at(self, buffer: Expr, row: Expr, byte: Expr) -> Expr:
        offset = row * self.row_bytes + byte
        return buffer + u32(swizzle(offset, self.row_bytes) if self.row_bytes in SWIZZLED_WIDTHS else offset)

    def _fill(self, buffer: Expr, fragments: list[list[Expr]]) -> None:
        lane, size, pack = self.lane, self.dtype.size, self.output.epilogue.pack
        if self.hopper and size == 2:
            for first in range(0, len(fragments), 2):
                words = pack(list(chain(*fragments[first : first + 2])))
                at = self._at(buffer, lane % 16, (first + lane // 16) * VECTOR_BYTES)
                ptx(f"stmatrix.sync.aligned.m8n8.x{len(words)}.shared.b16", at, *words)
            return
        for group, fragment in enumerate(fragments):
            for half in (0, 1):
                at = self._at(buffer, lane // 4 + 8 * half, (group * FRAGMENT_COLUMNS + lane % 4 * 2) * size)
                store_words("shared", at, pack(fragment[2 * half : 2 * half + 2]), 2 * size)

    def _send(self, buffer: Expr, corner: Tile) -> None:
        ptx("fence.proxy.async.shared::cta")  # TMA would not otherwise see ordinary stores
        self._meet()
        with when(self.sends), one_lane():
            hint, policy = ("", []) if self.policy is None else (".L2::cache_hint", [self.policy])
            ptx(
                f"cp.async.bulk.tensor.3d.global.shared::cta.tile.bulk_group{hint}",
                self.output.thread.addresses[OUTPUT_MAP],
                *map(i32, (corner.column, corner.row, corner.group)),
                buffer,
                *policy,
            )
            ptx("cp.async.bulk.commit_group")

    def _copy_rows(self, buffer: Expr, corner: Tile) -> None:
        sync_warp()
        c = self.output.epilogue.c
        width = self.output.vector_length(c, VECTOR_BYTES) * self.dtype.size
        lanes_across = min(WARP, self.row_bytes // width)
        rows_at_once = WARP // lanes_across
        with unrolled("sweep", FRAGMENT_ROWS // rows_at_once) as sweep:
            row = sweep * rows_at_once + self.lane // lanes_across
            for first in range(0, self.row_bytes, lanes_across * width):
                byte = first + self.lane % lanes_across * width
                words = load_words("shared", self._at(buffer, row, byte), width)
                place = corner.row + row, corner.column + byte // self.dtype.size
                with when(self.output.inside(corner, *place)):
                    store_words("global", self.output.address(c, corner, *place), words, width)


class TransposedStore(StagedStore):
    """For `swap_ab`, with 16-bit outputs and TMA. A warp's 16 rows become 32 bytes in each of C's rows."""

    def __init__(self, output: Output, memory: Expr, columns: int, buffers: int, policy: Expr = None) -> None:
        super().__init__(
            output, memory, columns, buffers, True, policy, columns * output.epilogue.c.dtype.size
        )

    def _fill(self, buffer: Expr, fragments: list[list[Expr]]) -> None:
        lane = self.lane
        for first in range(0, len(fragments), 2):
            words = self.output.epilogue.pack(list(chain(*fragments[first : first + 2])))
            row = (first + lane // 16) * FRAGMENT_COLUMNS + lane % 8
            at = buffer + u32(self._turned_offset(row, lane // 8 % 2 * VECTOR_BYTES))
            ptx(f"stmatrix.sync.aligned.m8n8.x{len(words)}.trans.shared.b16", at, *words)

    def _turned_offset(self, row: Expr, byte: Expr) -> Expr:
        return swizzle(row * TRANSPOSED_ROW_BYTES + byte, TRANSPOSED_ROW_BYTES)

    def _send(self, buffer: Expr, corner: Tile) -> None:
        super()._send(buffer, replace(corner, row=corner.column, column=corner.row))


class WideTransposedStore(TransposedStore):
    """A warpgroup pools its buffers, so that TMA writes whole lines of C. Its time goes by the row."""

    def __init__(self, output: Output, memory: Expr, columns: int, buffers: int, policy: Expr = None) -> None:
        super().__init__(output, memory, columns, buffers, policy)
        self.warpgroup, self.warp = output.thread.warp // 4, output.thread.warp % 4
        self.buffer_bytes, self.sends = 4 * self.buffer_bytes, self.warp == 0
        assign(self.memory, memory + u32(self.warpgroup * (buffers * self.buffer_bytes)))

    def _meet(self) -> None:
        ptx("bar.sync", u32(_FIRST_FREE_BARRIER + self.warpgroup), u32(4 * WARP))

    def _turned_offset(self, row: Expr, byte: Expr) -> Expr:
        return swizzle(row * ROW_BYTES + self.warp * TRANSPOSED_ROW_BYTES + byte)
