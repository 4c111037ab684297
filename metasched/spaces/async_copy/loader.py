"""All threads of a block copy one input's tile into shared memory, 16 bytes each at a time."""

from tvm import tirx

from metasched.integers import ceil_div
from metasched.spaces.gpu.emit import Expr, Thread, all_of, ptx, u32, variable, when
from metasched.spaces.gpu.shared_tile import ROW_BYTES, SharedTile
from metasched.spaces.gpu.values import VECTOR_BYTES, global_address, wide

_VECTORS_A_ROW = ROW_BYTES // VECTOR_BYTES


class AsyncLoader:
    """Bytes past an edge are not read; `cp.async` writes zeros for them."""

    def __init__(self, tile: SharedTile, thread: Thread, threads: int, batch: Expr, first: Expr) -> None:
        self.tile, self.first, self.rows_at_once = tile, first, threads // _VECTORS_A_ROW
        self.row = thread.index // _VECTORS_A_ROW
        self.column = thread.index % _VECTORS_A_ROW * (VECTOR_BYTES // tile.source.size)
        source = tile.source
        self.stored_rows = thread.rows(source.stored.rows) if source.run_time_rows else source.stored.rows
        row, column = tile.stored_order(first, 0)
        self.source = variable(
            "source", tile.source.address(thread, batch, row + self.row, column + self.column)
        )
        self.place = variable("place", u32(tile.offset(*tile.stored_order(self.row, self.column))))

    def load(self, step: Expr, memory: Expr) -> None:
        tile, stored, size = self.tile, self.tile.source.stored, self.tile.source.size
        height, width = tile.stored_order(tile.extent, tile.depth)
        top, left = tile.stored_order(self.first, step * tile.depth)
        down, across = tile.stored_order(0, wide(step) * tile.depth)
        source = variable("from", global_address(self.source, down * stored.pitch + across, size))
        for box in range(tile.boxes):
            for sweep in range(ceil_div(height, self.rows_at_once)):
                row, column = sweep * self.rows_at_once, box * tile.row_elements
                count: Expr = VECTOR_BYTES
                if stored.columns % width:
                    left_over = tirx.min(stored.columns - (left + column + self.column), VECTOR_BYTES // size)
                    count = tirx.max(left_over, 0) * size
                if stored.rows % height or tile.source.run_time_rows:
                    count = tirx.Select(top + row + self.row < self.stored_rows, count, 0)
                in_tile = all_of(
                    row + self.rows_at_once <= height or self.row + row < height,
                    column + tile.row_elements <= width or self.column + column < width,
                )
                with when(in_tile):
                    ptx(
                        "cp.async.cg.shared.global.L2::128B",
                        tile.moved(memory + self.place, *tile.stored_order(row, column)),
                        global_address(source, row * stored.pitch + column, size),
                        VECTOR_BYTES,
                        *([] if isinstance(count, int) else [u32(count)]),
                    )
