"""Stream-K: the tiles of a partial wave are cut along K, so that every cluster gets as many steps."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from metasched.codegen.emit import (
    WARP,
    Expr,
    Thread,
    assign,
    cast,
    either,
    loop,
    ptx,
    sync_warp,
    unrolled,
    variable,
    when,
)
from metasched.codegen.fragments import Fragments
from metasched.codegen.tile_scheduler import PersistentScheduler, Tiling, Work
from metasched.codegen.values import VECTOR_BYTES, global_address, load_words, pack, store_words, unpack
from metasched.integers import round_up
from metasched.workload import dtype_of

# One cluster adds up all the parts of a tile, so more of them cost more than they save.
MOST_PARTS = 6
# A workspace arrives with any content, so a flag is raised by writing 64 bits that nothing else writes, and
# its reader lowers it again. Both halves are signalling NaNs, which no sum of floats can be.
_RAISED = 0x7FA5C3E1_7F96B4D2
_FLAG_BYTES = 8


def shared_tiles(tiles: int, clusters: int, waves: int) -> int:
    """How many tiles are cut up: those of the partial wave, and of `waves` - 1 whole ones."""
    return tiles - max(tiles // clusters - waves + 1, 0) * clusters


def most_parts(steps: int) -> int:
    return max(1, min(steps // 2, MOST_PARTS))


class StreamKScheduler(PersistentScheduler):
    """Whole waves come first. The steps of the remaining tiles form one line, which is cut evenly.

    A cluster takes its stretch of that line from the end backwards. So it first sums the start of a tile
    that a later cluster finishes, and last finishes a tile whose start earlier clusters summed. Blocks are
    launched in order, and wait only for earlier ones, so they cannot deadlock even if some do not fit.
    """

    def __init__(self, tiling: Tiling, thread: Thread, valid_rows: Expr, waves: int) -> None:
        super().__init__(tiling, thread, valid_rows)
        count, clusters = tirx.convert(self.tile_count), tiling.clusters
        self.whole_tiles = tirx.max(count // clusters - waves + 1, 0) * clusters
        shared = count - self.whole_tiles
        self.length = shared * tiling.steps
        self.sharers = tirx.max(tirx.min(shared * most_parts(tiling.steps), clusters), 1)

    @property
    def has_work(self) -> Expr:
        return tirx.any(self.whole_tiles > 0, self.cluster_index < self.sharers)

    def _start(self, cluster: Expr) -> Expr:
        return tirx.truncdiv(tirx.min(cluster, self.sharers) * self.length, self.sharers)

    def first(self) -> Work:
        return self._take(*self._cursors())

    @contextmanager
    def each(self, turn: Expr = 0, turns: int = 1) -> Iterator[Work]:
        assert turns == 1, "consumers that take turns need pieces of equal length"
        tile, start, end = self._cursors()
        with T.While(tirx.any(tile < self.whole_tiles, start < end)):
            yield self._take(tile, start, end)

    def _cursors(self) -> tuple[Expr, Expr, Expr]:
        """The next whole tile, and what is left of this cluster's stretch."""
        mine = self.cluster_index
        return (
            variable("tile", mine),
            variable("start", self._start(mine)),
            variable("end", self._start(mine + 1)),
        )

    def _take(self, tile: Expr, start: Expr, end: Expr) -> Work:
        per_tile = self.tiling.steps
        index, first, steps = variable("index", tile), variable("first", 0), variable("steps", per_tile)

        def take_part() -> None:
            place = variable("place", tirx.truncdiv(end - 1, per_tile))
            assign(index, self.whole_tiles + place)
            assign(first, tirx.max(start - place * per_tile, 0))
            assign(steps, end - place * per_tile - first)
            assign(end, end - steps)

        either(tile < self.whole_tiles, lambda: assign(tile, tile + self.tiling.clusters), take_part)
        # No piece is empty. Told so, the compiler keeps one copy of the sums instead of two.
        return Work(self.locate(index), first, tirx.max(steps, 1))

    def earlier_parts(self, work: Work) -> Expr:
        """How many clusters, just before this one, summed the first steps of its tile."""
        tile_start = self._start(self.cluster_index) - work.first_step
        return self.cluster_index - tirx.truncdiv(
            (tile_start + 1) * self.sharers - 1, tirx.max(self.length, 1)
        )


def exchange_bytes(tiling: Tiling, threads: int) -> int:
    """The workspace of an `Exchange`: a tile of sums for each block, then a flag for each warp."""
    per_block = tiling.tile_m * tiling.tile_n * 4 + threads // WARP * _FLAG_BYTES
    return round_up(tiling.clusters * tiling.cluster.size * per_block, 256)


class Exchange:
    """Passes partial sums between the same warps of different blocks, through global memory."""

    def __init__(self, scheduler: StreamKScheduler, memory: Expr, threads: int) -> None:
        self.scheduler, self.memory, self.threads = scheduler, memory, threads
        self.thread, self.tiling = scheduler.thread, scheduler.tiling
        self.tile_bytes = self.tiling.tile_m * self.tiling.tile_n * 4

    @contextmanager
    def completed(self, sums: Fragments, work: Work) -> Iterator[None]:
        """The body runs if this block finishes the tile, and `sums` then holds all of K."""
        with T.If(work.first_step + work.steps < self.tiling.steps):
            with T.Then():
                self._publish(sums)
            with T.Else():
                with when(work.first_step > 0):
                    self._collect(sums, variable("parts", self.scheduler.earlier_parts(work)))
                yield

    def _sums_of(self, block: Expr) -> Expr:
        return variable(
            "partial",
            global_address(self.memory, block * self.tile_bytes + self.thread.index * VECTOR_BYTES, 1),
        )

    def _flag_of(self, block: Expr) -> Expr:
        flags = global_address(self.memory, self.tiling.clusters * self.tiling.cluster.size, self.tile_bytes)
        return global_address(flags, block * (self.threads // WARP) + self.thread.warp, _FLAG_BYTES)

    @contextmanager
    def _each_fragment(self, sums: Fragments, start: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        with unrolled("block", sums.blocks) as block, unrolled("group", sums.groups) as group:
            yield (
                block,
                group,
                global_address(start, block * sums.groups + group, self.threads * VECTOR_BYTES),
            )

    def _publish(self, sums: Fragments) -> None:
        with self._each_fragment(sums, self._sums_of(self.thread.block)) as (block, group, at):
            store_words("global", at, pack(sums.fragment(block, group), dtype_of(sums.dtype)), VECTOR_BYTES)
        sync_warp()
        with when(self.thread.lane == 0):
            ptx("st.release.gpu.global.b64", self._flag_of(self.thread.block), cast(_RAISED, "uint64"))

    def _collect(self, sums: Fragments, parts: Expr) -> None:
        """Adds the parts from the nearest cluster back, so the result does not depend on who was first."""
        thread, size = self.thread, self.tiling.cluster.size
        with when(thread.lane < parts):
            flag = variable("flag", self._flag_of(thread.block - (thread.lane + 1) * size))
            seen = variable("seen", 0, "uint64")
            with T.While(seen != cast(_RAISED, "uint64")):
                ptx("ld.acquire.gpu.global.b64", seen, flag)
            ptx("st.relaxed.gpu.global.b64", flag, cast(0, "uint64"))
        sync_warp()
        with loop("part", parts) as part:
            with self._each_fragment(sums, self._sums_of(thread.block - (part + 1) * size)) as (
                block,
                group,
                at,
            ):
                theirs = unpack(load_words("global.cg", at, VECTOR_BYTES), dtype_of(sums.dtype), 4)
                for place, own, other in zip(
                    sums.places(block, group), sums.fragment(block, group), theirs, strict=True
                ):
                    assign(place, own + other)
