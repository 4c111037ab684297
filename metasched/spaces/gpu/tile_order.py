"""Which output tile a block takes."""

from dataclasses import dataclass

from tvm import tirx

from metasched.spaces.gpu.emit import Expr, variable

# Tile numbers are 32-bit, and a persistent block counts past the last one.
MAX_TILES = 2**30


@dataclass(frozen=True)
class Origin:
    batch: Expr
    row: Expr
    column: Expr


@dataclass(frozen=True)
class TileOrder:
    """Walks `group` rows of tiles column by column, so that tiles in flight share their inputs in L2."""

    batch: int
    rows: int
    columns: int
    group: int

    @property
    def count(self) -> int:
        return self.batch * self.rows * self.columns

    def locate(self, index: Expr, rows: Expr = None) -> tuple[Expr, Expr, Expr]:
        """The batch, row and column of a tile, counted in tiles. A run-time M may leave fewer `rows`."""
        div, mod = tirx.truncdiv, tirx.truncmod
        per_matrix, group = self.rows * self.columns, min(self.group, self.rows)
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
