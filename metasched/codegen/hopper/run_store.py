"""Writes the sums of `swap_ab` for a run of rows. TMA cannot, as it would go on into the next group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from metasched.codegen.emit import Expr, Thread, all_of, assign, ptx, u32, unrolled, variable, when
from metasched.codegen.fragments import FRAGMENT_COLUMNS
from metasched.codegen.hopper.pipeline import WARPGROUP
from metasched.codegen.inputs import Input
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.values import VECTOR_BYTES, global_address, load_words, pack, store_words

CHUNK_ROWS = 2 * FRAGMENT_COLUMNS


@dataclass(frozen=True)
class Results:
    """A warpgroup's part of the output: `width` columns from `first`, in pieces of 8 x 8.

    In a piece, lane `l` holds the column `l // 4` of the rows `l % 4 * 2` and the next.
    """

    first: Expr
    width: int
    columns: Sequence[Expr]  # where each of this warp's pieces starts, from `first`
    pairs: Callable[[Expr], list[list[Expr]]]  # the lane's pair in each piece, for a number of 8 rows


def buffer_bytes(width: int, chunks: int) -> int:
    """Rows of 16-bit elements are padded, so that eight of them fall into eight groups of banks."""
    return chunks * CHUNK_ROWS * (2 * width + VECTOR_BYTES)


def store_run_directly(thread: Thread, output: Input, results: Results, tile: Tile, most_rows: int) -> None:
    """For any dtype and alignment."""
    dtype, lane = output.stored.dtype, thread.lane
    with unrolled("group", most_rows // FRAGMENT_COLUMNS) as group:
        with when(tile.column + group * FRAGMENT_COLUMNS < tile.valid_rows):
            for start, pair in zip(results.columns, results.pairs(group), strict=True):
                column = results.first + start + lane // 4
                for index, value in enumerate(pair):
                    row = tile.column + group * FRAGMENT_COLUMNS + lane % 4 * 2 + index
                    with when(all_of(row < tile.valid_rows, column < output.stored.columns)):
                        at = output.address(thread, 0, row, column)
                        store_words("global", at, pack([value], dtype), dtype.size)


class RunStore:
    """A warpgroup turns `chunks` times 16 rows at a time through shared memory, and so writes whole lines."""

    def __init__(
        self,
        thread: Thread,
        output: Input,
        memory: Expr,
        width: int,
        chunks: int,
        buffers: int,
        evict_first: bool,
    ) -> None:
        self.thread, self.output, self.chunks, self.buffers = thread, output, chunks, buffers
        self.pitch, self.buffer_bytes = 2 * width + VECTOR_BYTES, buffer_bytes(width, chunks)
        self.memory = variable("staging", memory + u32(thread.warp // 4 * (buffers * self.buffer_bytes)))
        self.turn, self.space = variable("turn", 0), "global.cs" if evict_first else "global"

    def _meet(self) -> None:
        ptx("bar.sync", u32(1 + self.thread.warp // 4), u32(WARPGROUP))

    def store(self, results: Results, tile: Tile, most_rows: int) -> None:
        thread, stored, per_vector = self.thread, self.output.stored, VECTOR_BYTES // 2
        across, worker = results.width // per_vector, thread.index % WARPGROUP
        row, column = worker // across, results.first + worker % across * per_vector
        rows_at_once, part_rows = WARPGROUP // across, self.chunks * CHUNK_ROWS
        count = variable("count", tile.valid_rows - tile.column)
        left = variable("left", count - row)
        with when(column >= stored.columns):
            assign(left, 0)
        to = variable("to", self.output.address(thread, 0, tile.column + row, column))
        with unrolled("part", -(-most_rows // part_rows)) as part, when(part * part_rows < count):
            buffer = variable("buffer", self.memory + u32(self.turn * self.buffer_bytes))
            # With two buffers, the barrier of the part between tells that this one has been read.
            assign(self.turn, self.turn ^ 1) if self.buffers == 2 else self._meet()
            with unrolled("chunk", self.chunks) as chunk:
                with when((part * self.chunks + chunk) * CHUNK_ROWS < most_rows):
                    self._fill(
                        buffer + u32(chunk * CHUNK_ROWS * self.pitch), results, part * self.chunks + chunk
                    )
            self._meet()
            own = buffer + u32(row * self.pitch + worker % across * VECTOR_BYTES)
            sweeps = range(0, part_rows, rows_at_once)
            with when(rows_at_once <= part_rows or row < part_rows):
                vectors = [
                    load_words("shared", own + u32(down * self.pitch), VECTOR_BYTES) for down in sweeps
                ]
                for down, words in zip(sweeps, vectors, strict=True):
                    with when(part * part_rows + down < left):
                        at = global_address(to, part * part_rows + down, 2 * stored.pitch)
                        store_words(self.space, at, words, VECTOR_BYTES)

    def _fill(self, buffer: Expr, results: Results, chunk: Expr) -> None:
        lane, dtype = self.thread.lane, self.output.stored.dtype
        halves = [results.pairs(2 * chunk + half) for half in (0, 1)]
        for first in range(0, len(results.columns), 2):
            pieces = range(first, min(first + 2, len(results.columns)))
            words = [pack(half[piece], dtype)[0] for piece in pieces for half in halves]
            start, last = results.columns[first], results.columns[pieces[-1]]
            at = buffer + u32(
                lane % CHUNK_ROWS * self.pitch + (start + lane // CHUNK_ROWS * (last - start)) * 2
            )
            ptx(f"stmatrix.sync.aligned.m8n8.x{len(words)}.trans.shared.b16", at, *words)
