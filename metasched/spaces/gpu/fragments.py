"""A warp's sums in the layout that `mma` and `wgmma` share, and the ways to store them."""

from dataclasses import dataclass
from typing import Any, Self

from metasched.spaces.gpu.emit import (
    WARP,
    Expr,
    assign,
    cast,
    i32,
    one_lane,
    ptx,
    registers,
    sync_warp,
    u32,
    unrolled,
    variable,
    when,
)
from metasched.spaces.gpu.output import Output
from metasched.spaces.gpu.shared_tile import ROW_BYTES, swizzle
from metasched.spaces.gpu.tile_order import Origin
from metasched.spaces.gpu.values import VECTOR_BYTES, load_words, pack, store_words
from metasched.workload import Matmul

FRAGMENT_ROWS, FRAGMENT_COLUMNS = 16, 8
OUTPUT_MAP = "c_map"


@dataclass(frozen=True)
class Fragments:
    """`blocks` by `groups` fragments of 16 x 8. In each, lane `l` holds the columns `l % 4 * 2` and the
    next, of the rows `l // 4` and 8 further.
    """

    values: Any
    dtype: str
    blocks: int
    groups: int
    block_step: int  # rows from one block to the next

    @classmethod
    def allocate(cls, name: str, dtype: str, blocks: int, columns: int, block_step: int) -> Self:
        groups = columns // FRAGMENT_COLUMNS
        stored = "uint32" if dtype == "int32" else dtype  # as TVM's PTX table wants
        return cls(registers(name, blocks * groups * 4, stored), dtype, blocks, groups, block_step)

    @property
    def count(self) -> int:
        return self.blocks * self.groups * 4

    def places(self, block: Expr, group: Expr) -> list[Expr]:
        """A fragment's registers, to be written."""
        return [self.values[(block * self.groups + group) * 4 + index] for index in range(4)]

    def fragment(self, block: Expr, group: Expr) -> list[Expr]:
        return [cast(place, self.dtype) for place in self.places(block, group)]

    def runs(self, group: Expr) -> list[list[Expr]]:
        """This lane's pairs in one group of columns, in the order of `rows`."""
        fragments = [self.fragment(block, group) for block in range(self.blocks)]
        return [pair for fragment in fragments for pair in (fragment[:2], fragment[2:])]

    def rows(self, origin: Origin, lane: Expr) -> list[Expr]:
        first = origin.row + lane // 4
        return [first + block * self.block_step + half for block in range(self.blocks) for half in (0, 8)]

    @staticmethod
    def column(origin: Origin, lane: Expr, group: Expr) -> Expr:
        return origin.column + group * FRAGMENT_COLUMNS + lane % 4 * 2

    def clear(self) -> None:
        with unrolled("i", self.count) as index:
            assign(self.values[index], 0)

    def finished(self, output: Output, origin: Origin) -> Self:
        """After the epilogue. All its loads come before any store, so that they can overlap."""
        workload, lane = output.workload, output.thread.lane
        if not workload.steps:
            return self
        columns = self.groups * FRAGMENT_COLUMNS
        done = self.allocate("finished", workload.epilogue_type.name, self.blocks, columns, self.block_step)
        with unrolled("group", self.groups) as group:
            column = self.column(origin, lane, group)
            results = output.finish(origin.batch, self.rows(origin, lane), column, self.runs(group))
            for block in range(self.blocks):
                values = results[2 * block] + results[2 * block + 1]
                for place, value in zip(done.places(block, group), values, strict=True):
                    assign(place, value)
        return done


def store_directly(fragments: Fragments, output: Output, origin: Origin) -> None:
    """Needs no shared memory and no alignment, but a warp's store touches eight rows."""
    lane = output.thread.lane
    with unrolled("group", fragments.groups) as group:
        for row, run in zip(fragments.rows(origin, lane), fragments.runs(group), strict=True):
            output.write(origin.batch, row, fragments.column(origin, lane, group), run)


def staging_row_bytes(workload: Matmul, columns: int) -> int:
    """The width of a staging buffer for a warp's `columns`; 0 if they cannot be staged."""
    size = workload.out_type.size
    widths = [width for width in (ROW_BYTES, 64, 32) if columns * size % width == 0]
    return widths[0] if widths and size in (2, 4) else 0


def tma_can_store(workload: Matmul) -> bool:
    c = workload.operands["c"]
    return c.rows_aligned(VECTOR_BYTES) and c.columns * c.dtype.size % VECTOR_BYTES == 0


class StagedStore:
    """Each warp turns 16 rows at a time through buffers of its own, so that C is written in whole lines.

    On Hopper TMA copies a buffer out, if the rows of C are aligned. Otherwise the warp does, row by row.
    """

    def __init__(
        self, output: Output, memory: Expr, columns: int, buffers: int, hopper: bool, policy: Expr = None
    ) -> None:
        self.output, self.buffers, self.hopper, self.policy = output, buffers, hopper, policy
        self.by_tma = hopper and tma_can_store(output.workload)
        self.row_bytes = staging_row_bytes(output.workload, columns)
        self.dtype, self.lane = output.workload.out_type, output.thread.lane
        self.buffer_bytes = FRAGMENT_ROWS * self.row_bytes
        self.memory = variable("staging", memory + u32(output.thread.warp * (buffers * self.buffer_bytes)))
        self.turn = variable("turn", 0)

    def store(self, fragments: Fragments, origin: Origin) -> None:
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
            sync_warp()
            self._fill(buffer, [fragments.fragment(block, part * groups + group) for group in range(groups)])
            corner = Origin(
                origin.batch, origin.row + block * fragments.block_step, origin.column + part * columns
            )
            (self._send if self.by_tma else self._copy_rows)(buffer, corner)

    def wait(self, pending: int = 0) -> None:
        """Until TMA has read all but the last `pending` buffers."""
        if self.by_tma:
            with one_lane():
                ptx("cp.async.bulk.wait_group.read", pending)

    def _at(self, buffer: Expr, row: Expr, byte: Expr) -> Expr:
        return buffer + u32(swizzle(row * self.row_bytes + byte, self.row_bytes))

    def _fill(self, buffer: Expr, fragments: list[list[Expr]]) -> None:
        lane, size = self.lane, self.dtype.size
        if self.hopper and size == 2:
            for first in range(0, len(fragments), 2):
                words = pack(fragments[first] + fragments[first + 1], self.dtype)
                at = self._at(buffer, lane % 16, (first + lane // 16) * VECTOR_BYTES)
                ptx("stmatrix.sync.aligned.m8n8.x4.shared.b16", at, *words)
            return
        for group, fragment in enumerate(fragments):
            for half in (0, 1):
                at = self._at(buffer, lane // 4 + 8 * half, (group * FRAGMENT_COLUMNS + lane % 4 * 2) * size)
                store_words("shared", at, pack(fragment[2 * half : 2 * half + 2], self.dtype), 2 * size)

    def _send(self, buffer: Expr, corner: Origin) -> None:
        ptx("fence.proxy.async.shared::cta")  # TMA would not otherwise see ordinary stores
        sync_warp()
        with one_lane():
            hint, policy = ("", []) if self.policy is None else (".L2::cache_hint", [self.policy])
            ptx(
                f"cp.async.bulk.tensor.3d.global.shared::cta.tile.bulk_group{hint}",
                self.output.thread.addresses[OUTPUT_MAP],
                *map(i32, (corner.column, corner.row, corner.batch)),
                buffer,
                *policy,
            )
            ptx("cp.async.bulk.commit_group")

    def _copy_rows(self, buffer: Expr, corner: Origin) -> None:
        sync_warp()
        c = self.output.workload.operands["c"]
        width = self.output.vector_length(c, VECTOR_BYTES) * self.dtype.size
        lanes_across = min(WARP, self.row_bytes // width)
        rows_at_once = WARP // lanes_across
        with unrolled("sweep", FRAGMENT_ROWS // rows_at_once) as sweep:
            row = sweep * rows_at_once + self.lane // lanes_across
            for first in range(0, self.row_bytes, lanes_across * width):
                byte = first + self.lane % lanes_across * width
                words = load_words("shared", self._at(buffer, row, byte), width)
                place = corner.row + row, corner.column + byte // self.dtype.size
                with when(self.output.inside(*place)):
                    store_words("global", self.output.address(c, corner.batch, *place), words, width)
