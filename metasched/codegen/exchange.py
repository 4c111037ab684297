"""Adds up a tile's partial sums through global memory, in an order that is always the same.

The block that sums the tile's last steps finishes it. It waits only for blocks with lower numbers, which
are launched before it and wait for nothing first. So no grid can deadlock, even if it does not fit at once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm.script.ir_builder import tirx as T

from metasched.codegen.emit import (
    WARP,
    Expr,
    Thread,
    assign,
    cast,
    loop,
    ptx,
    sync_warp,
    unrolled,
    variable,
    when,
)
from metasched.codegen.values import VECTOR_BYTES, global_address, load_words, pack, store_words, unpack
from metasched.integers import round_up
from metasched.workload import DType

# A workspace arrives with any content, so a flag is raised by writing 64 bits that nothing else writes, and
# its reader lowers it again. Both halves are signalling NaNs, which no float32 sum can be.
_RAISED = 0x7FA5C3E1_7F96B4D2
_FLAG_BYTES = 8


@dataclass(frozen=True)
class Part:
    """A block's place among those that share a tile."""

    last: Expr  # whether it sums the tile's last steps
    earlier: Expr  # how many blocks summed the steps before; at most a warp's worth
    distance: int  # between the numbers of neighbouring ones


@dataclass(frozen=True)
class Exchange:
    """The workspace holds a tile of sums for each block, and then a flag for each warp."""

    offset: int  # bytes into the workspace
    blocks: int
    threads: int  # a block's first so many hold sums
    sums: int  # of each thread
    dtype: DType  # of 32 or 64 bits

    @property
    def _per_vector(self) -> int:
        return VECTOR_BYTES // self.dtype.size

    @property
    def _tile_bytes(self) -> int:
        return self.threads * self.sums * self.dtype.size

    @property
    def byte_count(self) -> int:
        return round_up(self.blocks * (self._tile_bytes + self.threads // WARP * _FLAG_BYTES), 256)

    @contextmanager
    def completed(self, thread: Thread, workspace: Expr, sums: Expr, part: Part) -> Iterator[None]:
        """The body runs if this block finishes the tile, and the registers `sums` then hold all of K."""
        memory = global_address(workspace, self.offset, 1)
        with T.If(part.last):
            with T.Then():
                self._collect(thread, memory, sums, part)
                yield
            with T.Else():
                self._publish(thread, memory, sums)

    def _flag(self, thread: Thread, memory: Expr, block: Expr) -> Expr:
        flags = global_address(memory, self.blocks, self._tile_bytes)
        return global_address(flags, block * (self.threads // WARP) + thread.warp, _FLAG_BYTES)

    @contextmanager
    def _vectors(
        self, thread: Thread, memory: Expr, block: Expr, sums: Expr
    ) -> Iterator[tuple[Expr, list[Expr]]]:
        """A loop over this thread's vectors in a block's tile: each one's address, and its registers."""
        tile = global_address(memory, block, self._tile_bytes)
        start = variable("partial", global_address(tile, thread.index, VECTOR_BYTES))
        with unrolled("vector", self.sums // self._per_vector) as vector:
            places = [sums[vector * self._per_vector + index] for index in range(self._per_vector)]
            yield global_address(start, vector, self.threads * VECTOR_BYTES), places

    def _publish(self, thread: Thread, memory: Expr, sums: Expr) -> None:
        with self._vectors(thread, memory, thread.block, sums) as (at, places):
            store_words("global", at, pack(places, self.dtype), VECTOR_BYTES)
        sync_warp()
        with when(thread.lane == 0):
            ptx(
                "st.release.gpu.global.b64", self._flag(thread, memory, thread.block), cast(_RAISED, "uint64")
            )

    def _collect(self, thread: Thread, memory: Expr, sums: Expr, part: Part) -> None:
        earlier = variable("earlier", part.earlier)
        with when(thread.lane < earlier):
            flag = variable(
                "flag", self._flag(thread, memory, thread.block - (thread.lane + 1) * part.distance)
            )
            seen = variable("seen", 0, "uint64")
            with T.While(seen != cast(_RAISED, "uint64")):
                ptx("ld.acquire.gpu.global.b64", seen, flag)
            ptx("st.relaxed.gpu.global.b64", flag, cast(0, "uint64"))
        sync_warp()
        with loop("part", earlier) as back:
            with self._vectors(thread, memory, thread.block - (back + 1) * part.distance, sums) as (
                at,
                places,
            ):
                theirs = unpack(load_words("global.cg", at, VECTOR_BYTES), self.dtype, self._per_vector)
                for place, other in zip(places, theirs, strict=True):
                    assign(place, cast(place, self.dtype.name) + other)
