"""Hands out the output's tiles to a kernel's blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from tvm import tirx

from metasched.codegen.emit import Expr, Thread, strided, variable, when

# Tile numbers are 32-bit, and a persistent block counts past the last one.
MAX_TILES = 2**30


@dataclass(frozen=True)
class Tile:
    """A part of the output, as a scheduler hands it out.

    `row` and `column` are its origin, in elements. They run along M and N, or N and M under `swap_ab`.
    """

    group: Expr  # which matrix of the batch
    row: Expr
    column: Expr
    valid_rows: Expr  # the output's rows, along M, end here

    def moved(self, rows: Expr, columns: Expr = None) -> Self:
        return replace(
            self, row=self.row + rows, column=self.column if columns is None else self.column + columns
        )


@dataclass(frozen=True)
class Work:
    """A tile, and the steps along K that this block sums for it."""

    tile: Tile
    first_step: Expr
    steps: Expr


@dataclass(frozen=True)
class Cluster:
    """Blocks that are launched together: `m` by `n` neighbouring tiles, or `split_k` parts of one tile."""

    m: int = 1
    n: int = 1
    split_k: int = 1

    @property
    def multicast(self) -> int:
        return self.m * self.n

    @property
    def size(self) -> int:
        return self.multicast * self.split_k


@dataclass(frozen=True)
class TileOrder:
    """Walks `group_m` rows of tiles column by column, so that tiles in flight share their inputs in L2.

    With clusters, `rows` and `columns` count the tiles of whole clusters.
    """

    batch: int
    rows: int
    columns: int
    group_m: int

    @property
    def count(self) -> int:
        return self.batch * self.rows * self.columns

    def locate(self, index: Expr, rows: Expr = None) -> tuple[Expr, Expr, Expr]:
        """The batch, row and column of a tile, counted in tiles. A run-time M may leave fewer `rows`."""
        div, mod = tirx.truncdiv, tirx.truncmod
        per_matrix, group = self.rows * self.columns, min(self.group_m, self.rows)
        within = mod(index, per_matrix) if self.batch > 1 else index
        band, place = div(within, group * self.columns), mod(within, group * self.columns)
        height = tirx.min(group, self.rows - band * group) if self.rows % group else group
        if rows is not None:
            height = tirx.min(group, rows - band * group)
        column = div(place, height)
        if group < self.rows:
            # Every other band runs backwards, and so starts on the columns that L2 still holds.
            column = tirx.Select(mod(band, 2) == 1, self.columns - 1 - column, column)
        batch = variable("batch", div(index, per_matrix)) if self.batch > 1 else 0
        return batch, variable("tile_row", band * group + mod(place, height)), variable("tile_column", column)


def group_choices(rows: int, columns: int, in_flight: int) -> dict[int, float]:
    """The order matters only when a matrix takes more than one wave of blocks."""
    if rows * columns <= in_flight or min(rows, columns) == 1:
        return {rows: 1.0}
    sizes = {min(size, rows) for size in (1, 2, 4, 8, 16, 32)}
    # The tiles in flight read least when they cover a square.
    side = min(rows, in_flight**0.5)
    return {size: min(size / side, side / size) ** 1.5 for size in sorted(sizes)}


@contextmanager
def tile_of_block(
    order: TileOrder, shape: tuple[int, int], thread: Thread, valid_rows: Expr, repeated: bool = False
) -> Iterator[Tile]:
    """Schedules a grid with a block for every tile. A block past a run-time M does nothing.

    A `repeated` grid goes through the tiles once for each part of K.
    """
    group, row, column = order.locate(thread.block % order.count if repeated else thread.block)
    tile = Tile(group, row * shape[0], column * shape[1], valid_rows)
    with when(isinstance(valid_rows, int) or tile.row < valid_rows):
        yield tile


@dataclass(frozen=True)
class Tiling:
    """How a product is cut up for a persistent grid."""

    order: TileOrder
    tile_m: int
    tile_n: int
    steps: int  # along K, for one tile
    cluster: Cluster
    clusters: int  # how many are launched
    swap_ab: bool
    skips_columns: bool = False  # under `swap_ab`, those past a run-time M. The order must be one band

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns that one cluster covers."""
        return self.tile_m * self.cluster.m, self.tile_n * self.cluster.n

    @property
    def reach(self) -> tuple[int, int]:
        """The rows and columns that all tiles together cover."""
        return self.order.rows * self.span[0], self.order.columns * self.span[1]


class PersistentScheduler:
    """The clusters take tiles in turn. Every warp walks the same sequence by itself, so none must be told."""

    def __init__(self, tiling: Tiling, thread: Thread, valid_rows: Expr) -> None:
        self.tiling, self.thread, self.valid_rows = tiling, thread, valid_rows
        cluster = tiling.cluster
        self.cluster_index, rank = thread.block // cluster.size, thread.block % cluster.size
        self.first_step: Expr = 0
        self.steps: Expr = tiling.steps
        if cluster.split_k > 1:
            self.first_step = rank * tiling.steps // cluster.split_k
            self.steps = variable("steps", (rank + 1) * tiling.steps // cluster.split_k - self.first_step)
        self.tile_count: Expr = tiling.order.count
        self.rows_of_tiles: Expr = None
        if not isinstance(valid_rows, int) and not tiling.swap_ab:
            self.rows_of_tiles = variable("rows_of_tiles", tirx.ceildiv(valid_rows, tiling.span[0]))
            self.tile_count = self.rows_of_tiles * tiling.order.columns
        elif not isinstance(valid_rows, int) and tiling.skips_columns:
            self.tile_count = variable("tiles", tirx.ceildiv(valid_rows, tiling.span[1]) * tiling.order.rows)

    @property
    def has_work(self) -> Expr:
        """Whether this cluster gets any tile, which a run-time M may deny it."""
        return isinstance(self.tile_count, int) or self.cluster_index < self.tile_count

    def first(self) -> Work:
        return Work(self.locate(self.cluster_index), self.first_step, self.steps)

    @contextmanager
    def each(self, turn: Expr = 0, turns: int = 1) -> Iterator[Work]:
        """A loop over this block's work, or over every `turns`-th piece of it, starting with `turn`."""
        clusters = self.tiling.clusters
        with strided(
            "tile", self.cluster_index + turn * clusters, self.tile_count, turns * clusters
        ) as index:
            yield Work(self.locate(index), self.first_step, self.steps)

    def locate(self, index: Expr) -> Tile:
        """This block's tile among those of its cluster."""
        tiling, cluster, block = self.tiling, self.tiling.cluster, self.thread.block
        group, row, column = tiling.order.locate(index, self.rows_of_tiles)
        row, column = row * cluster.m + block % cluster.m, column * cluster.n + block % cluster.n
        return Tile(group, row * tiling.tile_m, column * tiling.tile_n, self.valid_rows)
