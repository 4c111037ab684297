"""Hands out the tiles of a product whose rows are sorted by group, with the groups' ends on the device.

A whole warp calls everything here at once, after `await_previous_kernel`. Its lanes get the same answers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx
from tvm.script import tirx as script
from tvm.script.ir_builder import tirx as T

from metasched.codegen.emit import WARP, Expr, assign, i32, ptx, ptx_value, strided, u32, variable, when
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.values import global_address, load_words
from metasched.integers import ceil_div

_ALL_LANES = 0xFFFFFFFF
_BAND = 8  # runs of rows that meet the same weights in turn. More would push the rows out of L2


def from_lane(value: Expr, lane: Expr) -> Expr:
    return variable("shuffled", script.tvm_warp_shuffle(_ALL_LANES, value, lane, WARP, WARP))


def _scan(value: Expr, lane: Expr, operation: Callable[[Expr, Expr], Expr]) -> Expr:
    """Each lane gets `operation` over its own value and those of the lanes before it."""
    total = variable("scan", value)
    for distance in (1, 2, 4, 8, 16):
        earlier = from_lane(total, lane - distance)
        assign(total, tirx.Select(lane >= distance, operation(total, earlier), total))
    return total


@dataclass(frozen=True)
class GroupEnds:
    """int32 [groups]. An end below an earlier one makes an empty group. None passes `rows`."""

    address: Expr
    groups: int
    rows: Expr
    trusted: bool = False  # our own sort wrote them, so they already rise and stay within `rows`

    def load(self, group: Expr) -> Expr:
        """Past the last group it is the last end, which makes empty groups."""
        at = global_address(self.address, tirx.min(group, self.groups - 1), 4)
        end = tirx.reinterpret("int32", load_words("global", at, 4)[0])
        return end if self.trusted else tirx.min(end, self.rows)

    def bounds(self, group: Expr, lane: Expr) -> tuple[Expr, Expr]:
        """A group's first row, and its end."""
        own, highest = self.load(group), variable("highest", 0)
        with strided("earlier", lane, group, WARP) as earlier:
            assign(highest, tirx.max(highest, self.load(earlier)))
        start = ptx_value("redux_sync.max.s32", "int32", highest, u32(_ALL_LANES))
        return start, variable("end", tirx.max(start, own))


@dataclass(frozen=True)
class GroupedTiling:
    """Tiles are those of `swap_ab`: their rows are the weights' N, and their columns a run of a group's rows.

    A group is cut into the fewest runs that fit, of nearly equal length, so none is left with a few rows.
    """

    n: int
    tile_m: int  # of N
    tile_n: int  # the longest run
    unit: int = 8  # runs are multiples of this, but for a group's last. It divides `tile_n`
    cluster_m: int = 1  # neighbouring blocks that take the same run
    cluster_n: int = 1  # or the same weights; a short group may leave some of them an empty run

    @property
    def weight_tiles(self) -> int:
        return ceil_div(self.n, self.tile_m * self.cluster_m)

    def most_tiles(self, rows: int, groups: int) -> int:
        """No routing of `rows` rows gives the clusters more."""
        busy = min(rows, groups)
        return (busy + (rows - busy) // (self.tile_n * self.cluster_n)) * self.weight_tiles


class GroupedScheduler:
    """Numbers the tiles group by group. Empty groups have none.

    The lanes hold a window of 32 groups, which only moves forwards: ask for tiles in rising order.
    """

    def __init__(self, tiling: GroupedTiling, ends: GroupEnds, lane: Expr, rank: Expr = 0) -> None:
        """`rank` is the block's place in its cluster."""
        self.tiling, self.ends, self.lane, self.rank = tiling, ends, lane, rank
        self.next_group = variable("next_group", 0)
        self.start, self.end = variable("start", 0), variable("end", 0)
        self.runs = variable("runs", 0)  # of the groups up to the lane's own, counted for whole clusters
        self.all_runs = variable("all_runs", 0)  # the same up to the window's end
        self.last_end = variable("last_end", 0)  # once `seek` has failed, no group has the rows from here on
        if ends.groups > WARP:  # so that only the first window waits for L2
            ptx("prefetch.global.L1", global_address(ends.address, tirx.min(lane * WARP, ends.groups - 1), 4))

    def _runs(self, rows: Expr) -> Expr:
        span = self.tiling.tile_n * self.tiling.cluster_n
        return i32((u32(rows) + u32(span - 1)) // u32(span))

    def _move_window(self) -> None:
        lane, end = self.lane, self.ends.load(self.next_group + self.lane)
        assign(self.end, end if self.ends.trusted else _scan(tirx.max(end, self.last_end), lane, tirx.max))
        assign(self.start, tirx.Select(lane == 0, self.last_end, from_lane(self.end, lane - 1)))
        assign(self.runs, self.all_runs + _scan(self._runs(self.end - self.start), lane, lambda a, b: a + b))
        assign(self.all_runs, from_lane(self.runs, WARP - 1))
        assign(self.last_end, from_lane(self.end, WARP - 1))
        assign(self.next_group, self.next_group + WARP)

    def seek(self, index: Expr) -> Expr:
        """Whether there is such a tile. If so, `locate` can then find it."""
        run = variable("run", tirx.truncdiv(index, self.tiling.weight_tiles))
        with T.While(tirx.all(run >= self.all_runs, self.next_group < self.ends.groups)):
            self._move_window()
        return run < self.all_runs

    def locate(self, index: Expr) -> Tile:
        """This block's tile. Its run is from `column` up to `valid_rows`."""
        tiling, div, mod = self.tiling, tirx.truncdiv, tirx.truncmod
        before = self.runs <= div(index, tiling.weight_tiles)
        owner = ptx_value("redux_sync.add.s32", "int32", i32(before), u32(_ALL_LANES))
        start, end = from_lane(self.start, owner), from_lane(self.end, owner)
        runs = variable("runs", self._runs(end - start))
        within = variable("within", index - (from_lane(self.runs, owner) - runs) * tiling.weight_tiles)
        band = variable("band", div(within, _BAND * tiling.weight_tiles) * _BAND)
        place, height = within - band * tiling.weight_tiles, variable("height", tirx.min(runs - band, _BAND))
        weights = div(place, height) * tiling.cluster_m + self.rank % tiling.cluster_m
        run = variable("run", (band + mod(place, height)) * tiling.cluster_n + self.rank % tiling.cluster_n)
        units = variable("units", div(end - start + (tiling.unit - 1), tiling.unit))
        each = variable("each", div(units, runs * tiling.cluster_n))
        longer = variable("longer", units - each * runs * tiling.cluster_n)

        def edge(run: Expr) -> Expr:
            return variable("edge", tirx.min(start + (run * each + tirx.min(run, longer)) * tiling.unit, end))

        group = variable("group", self.next_group - WARP + owner)
        return Tile(group, variable("tile_row", weights * tiling.tile_m), edge(run), edge(run + 1))

    @contextmanager
    def one(self, index: Expr) -> Iterator[Tile]:
        """For a grid of `most_tiles` blocks, of which those past the last tile do nothing."""
        with when(self.seek(index)):
            yield self.locate(index)

    @contextmanager
    def each(self, first: Expr, step: int) -> Iterator[Tile]:
        """For a persistent grid: a loop over every `step`-th tile."""
        index = variable("tile", first)
        found = variable("found", i32(self.seek(index)))
        with T.While(found != 0):
            yield self.locate(index)
            assign(index, index + step)
            assign(found, i32(self.seek(index)))
