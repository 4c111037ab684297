"""Schedulers that cut tiles along K to fill a partial wave. An `Exchange` adds up the parts."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from metasched.codegen.emit import (
    Expr,
    Thread,
    assign,
    either,
    variable,
)
from metasched.codegen.exchange import Part
from metasched.codegen.tile_scheduler import MAX_TILES, PersistentScheduler, Tiling, Work

# One cluster adds up all the parts of a tile, so more of them cost more than they save.
MOST_PARTS = 6


def shared_tiles(tiles: int, clusters: int, waves: int) -> int:
    """How many tiles are cut up: those of the partial wave, and of `waves` - 1 whole ones."""
    return tiles - max(tiles // clusters - waves + 1, 0) * clusters


def most_parts(steps: int) -> int:
    return max(1, min(steps // 2, MOST_PARTS))


def overflows(waves: int, clusters: int, steps: int) -> bool:
    """The scheduler multiplies a cluster's number by the steps of all shared tiles, in 32 bits."""
    return waves * clusters**2 * steps > MAX_TILES


class StreamKScheduler(PersistentScheduler):
    """Whole waves come first. The steps of the remaining tiles form one line, which is cut evenly.

    A cluster takes its stretch of that line from the end backwards. So it first sums the start of a tile
    that a later cluster finishes, and last finishes a tile whose start earlier clusters summed.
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

    def part(self, work: Work) -> Part:
        tile_start = self._start(self.cluster_index) - work.first_step
        first_sharer = tirx.truncdiv((tile_start + 1) * self.sharers - 1, tirx.max(self.length, 1))
        earlier = tirx.Select(work.first_step > 0, self.cluster_index - first_sharer, 0)
        return Part(work.first_step + work.steps == self.tiling.steps, earlier, self.tiling.cluster.size)


def split_steps(steps: int, parts: int, number: Expr) -> tuple[Expr, Expr]:
    """The first step of one of `parts` equal parts, and its count of steps."""
    first = variable("first", number * steps // parts)
    return first, tirx.max(variable("steps", (number + 1) * steps // parts - first), 1)


class SplitScheduler(PersistentScheduler):
    """Every tile is cut at the same places, and each cluster takes one part.

    Neighbouring blocks then read the same K at the same time. L2 serves that faster than blocks that drift
    apart, as they do under stream-K and in a cluster that splits K.
    """

    def __init__(self, tiling: Tiling, thread: Thread, valid_rows: Expr, parts: int) -> None:
        super().__init__(tiling, thread, valid_rows)
        self.parts, self.number = parts, self.cluster_index // tiling.order.count
        self.cluster_index = self.cluster_index % tiling.order.count
        self.first_step, self.steps = split_steps(tiling.steps, parts, self.number)

    @contextmanager
    def each(self, turn: Expr = 0, turns: int = 1) -> Iterator[Work]:
        yield self.first()

    def part(self, work: Work) -> Part:
        return Part(
            self.number == self.parts - 1, self.parts - 1, self.tiling.order.count * self.tiling.cluster.size
        )
