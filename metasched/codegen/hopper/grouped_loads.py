"""Fills a stage for a tile of the grouped scheduler: a group's weights, and a run of its rows.

Only the rows that a run has are loaded. The rest of the buffer feeds columns of sums that are never stored.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import tirx

from metasched.codegen.emit import (
    Expr,
    Thread,
    assign,
    i32,
    ptx,
    ptx_value,
    registers,
    strided,
    u32,
    unrolled,
    variable,
    when,
)
from metasched.codegen.hopper.pipeline import WGMMA_ROWS
from metasched.codegen.hopper.tma import evict_first_policy, input_map, load_box
from metasched.codegen.shared_tile import ROW_BYTES, SharedTile, Stage
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.values import VECTOR_BYTES, global_address, load_words, wide
from metasched.runtime.artifact import TensorMap

WEIGHTS, RUN = "rows", "columns"  # the stage's buffers
_VECTORS_A_ROW = ROW_BYTES // VECTOR_BYTES


def box_map(tile: SharedTile, rows: int, l2_promotion: int) -> TensorMap:
    """For boxes of `rows` across K, and 128 bytes' worth of K."""
    return input_map(
        SharedTile(tile.source, rows, tile.row_elements), tile.source.stored.dtype, 1, l2_promotion
    )


class WeightLoader:
    """Loads each instruction's 64 rows by themselves, so that a gate's rows can lie beside up's.

    `first_row` gives the row of the weights at which a tile's such block starts.
    """

    def __init__(
        self,
        thread: Thread,
        stage: Stage,
        tensor_map: Expr,
        first_row: Callable[[Tile, Expr], Expr],
        sharers: int,
        evict_first: bool,
    ) -> None:
        self.thread, self.stage, self.tensor_map = thread, stage, tensor_map
        self.first_row, self.sharers = first_row, sharers
        self.policy = evict_first_policy() if evict_first else None

    def _boxes(self, tile: Tile, step: Expr) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
        """This block's share: each box's offset in the stage, and its place."""
        buffer, share = (
            self.stage.buffers[WEIGHTS],
            self.stage.buffers[WEIGHTS].extent // WGMMA_ROWS // self.sharers,
        )
        for index in range(share):
            block = self.thread.block % self.sharers * share + index
            for k in range(0, buffer.tile_k, buffer.row_elements):
                offset = self.stage.offset(WEIGHTS) + buffer.unswizzled_offset(block * WGMMA_ROWS, k)
                yield offset, (*self.place(self.first_row(tile, block), step * buffer.tile_k + k), tile.group)

    def place(self, row: Expr, k: Expr) -> tuple[Expr, Expr]:
        """Where an element lies in a group's matrix, from the innermost dimension."""
        return self.stage.buffers[WEIGHTS].stored_order(row, k)[::-1]

    def load(self, tile: Tile, step: Expr, stage: Expr, barrier: Expr) -> None:
        for offset, place in self._boxes(tile, step):
            destination = self.thread.shared + u32(stage * self.stage.byte_count + offset)
            load_box(destination, self.tensor_map, place, barrier, self.sharers, self.policy)

    def prefetch(self, tile: Tile, step: Expr) -> None:
        for _, place in self._boxes(tile, step):
            ptx("cp.async.bulk.prefetch.tensor.3d.L2.global", self.tensor_map, *map(i32, place))


@dataclass(frozen=True)
class RunLoader:
    """Loads neighbouring rows in boxes of `box_rows`. Blocks that share the run take boxes in turn."""

    thread: Thread
    stage: Stage
    tensor_map: Expr
    box_rows: int
    sharers: int

    def byte_count(self, tile: Tile) -> Expr:
        boxes = tirx.truncdiv(tile.valid_rows - tile.column + (self.box_rows - 1), self.box_rows)
        return boxes * (self.box_rows * ROW_BYTES * self.stage.buffers[RUN].boxes)

    def load(self, tile: Tile, step: Expr, stage: Expr, barrier: Expr) -> None:
        buffer, first = self.stage.buffers[RUN], self.thread.block % self.sharers * self.box_rows
        with strided("row", first, tile.valid_rows - tile.column, self.sharers * self.box_rows) as row:
            for k in range(0, buffer.tile_k, buffer.row_elements):
                offset = (
                    stage * self.stage.byte_count + self.stage.offset(RUN) + buffer.unswizzled_offset(row, k)
                )
                place = step * buffer.tile_k + k, tile.column + row, 0
                load_box(self.thread.shared + u32(offset), self.tensor_map, place, barrier, self.sharers)


class RunGather:
    """`threads` threads copy a run whose row `r` is the input's row `sources[r]`, which TMA cannot do."""

    def __init__(self, thread: Thread, stage: Stage, sources: Expr, worker: Expr, threads: int) -> None:
        self.thread, self.stage, self.sources = thread, stage, sources
        buffer = self.buffer = stage.buffers[RUN]
        self.rows_at_once = threads // _VECTORS_A_ROW  # a multiple of 8, after which the swizzle repeats
        self.row = variable("row", worker // _VECTORS_A_ROW)
        self.k = variable("k", worker % _VECTORS_A_ROW * (VECTOR_BYTES // buffer.source.size))
        self.place = variable(
            "place", thread.shared + u32(stage.offset(RUN) + buffer.offset(self.row, self.k))
        )
        self.sweeps = buffer.extent // self.rows_at_once
        self.rows, self.left = registers("source_rows", self.sweeps, "uint32"), variable("left", 0)

    def start(self, tile: Tile) -> None:
        assign(self.left, tile.valid_rows - tile.column - self.row)
        first = variable("first", global_address(self.sources, tile.column + self.row, 4))
        with unrolled("sweep", self.sweeps) as sweep:
            assign(self.rows[sweep], 0)
            with when(sweep * self.rows_at_once < self.left):
                at = global_address(first, sweep * self.rows_at_once, 4)
                assign(self.rows[sweep], load_words("global", at, 4)[0])

    def load(self, step: Expr, stage: Expr, barrier: Expr) -> None:
        """Each thread counts as one of the barrier's writers."""
        buffer, source = self.buffer, self.buffer.source
        pitch = u32(source.stored.pitch * source.size)
        place = variable("to", self.place + u32(stage * self.stage.byte_count))
        for box in range(buffer.boxes):
            k, size = step * buffer.tile_k + box * buffer.row_elements + self.k, []
            if source.stored.columns % buffer.tile_k:  # past the end of K it reads nothing, and writes zeros
                size = [variable("size", u32(tirx.Select(k < source.stored.columns, VECTOR_BYTES, 0)))]
                k = tirx.Select(k < source.stored.columns, k, 0)
            start = variable("from", source.address(self.thread, 0, 0, wide(k)))
            # In plain arithmetic the compiler would keep each row's 64-bit offset, and run out of registers.
            with unrolled("sweep", self.sweeps) as sweep, when(sweep * self.rows_at_once < self.left):
                ptx(
                    "cp.async.cg.shared.global.L2::128B",
                    place + u32(box * buffer.box_bytes + sweep * (self.rows_at_once * ROW_BYTES)),
                    ptx_value("mad.wide.u32", "uint64", self.rows[sweep], pitch, start),
                    VECTOR_BYTES,
                    *size,
                )
        ptx("cp.async.mbarrier.arrive.noinc.shared.b64", barrier)
