"""Passes tiles from the warp that finds them to the others, which saves those the registers and the time."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm.script.ir_builder import tirx as T

from metasched.codegen.emit import Expr, Thread, assign, i32, sync_warp, u32, variable
from metasched.codegen.grouped_scheduler import from_lane
from metasched.codegen.hopper.pipeline import Pipeline, barrier_bytes
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.values import VECTOR_BYTES, load_words, store_words

_SLOTS = 4  # even, so that each of two readers who take turns always meets the same slots
_NO_GROUP = 2**31 - 1
QUEUE_BYTES = _SLOTS * VECTOR_BYTES + barrier_bytes(_SLOTS)


class TileQueue:
    """A ring of slots at `offset` in shared memory, which is a multiple of 16."""

    def __init__(self, thread: Thread, offset: int) -> None:
        self.thread, self.offset = thread, offset
        self.ring = Pipeline(thread, _SLOTS, 0, offset + _SLOTS * VECTOR_BYTES, 1)

    def _slot(self) -> Expr:
        return self.thread.shared + u32(self.offset + self.ring.stage * VECTOR_BYTES)

    def initialise(self, warps: int) -> None:
        """One thread calls this. So many warps read each tile."""
        self.ring.initialise(0, False, other_readers=warps)

    def put(self, tile: Tile) -> None:
        """One thread calls this, always the same."""
        self.ring.await_room()
        fields = (tile.group, tile.row, tile.column, tile.valid_rows)
        store_words("shared", self._slot(), [u32(field) for field in fields], VECTOR_BYTES)
        self.ring.expect(0)
        self.ring.advance()

    def close(self, last_end: Expr, turns: int) -> None:
        """Ends the loops of readers who take `turns`, and tells them where the last group ends."""
        for _ in range(turns):
            self.put(Tile(_NO_GROUP, 0, 0, last_end))

    @contextmanager
    def each(self, turn: Expr = 0, turns: int = 1) -> Iterator[Tile]:
        """A warp's loop over every `turns`-th tile. Afterwards `valid_rows` is what `close` was given."""
        ring, fields = self.ring, [variable(name, 0) for name in ("group", "row", "column", "end")]

        def take() -> None:
            ring.await_data()
            for field, word in zip(fields, load_words("shared", self._slot(), VECTOR_BYTES), strict=True):
                # The shuffle tells the compiler that branches on it keep the warp together.
                assign(field, from_lane(i32(word), 0))
            sync_warp()
            ring.release(ring.stage)
            for _ in range(turns):
                ring.advance()

        assign(ring.stage, turn)
        take()
        with T.While(fields[0] != _NO_GROUP):
            yield Tile(*fields)
            take()
