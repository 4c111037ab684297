"""All threads of a block copy the inputs into a ring of stages in shared memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

from tvm import tirx

from metasched.codegen.emit import Expr, Thread, all_of, loop, ptx, sync_block, u32, unrolled, variable, when
from metasched.codegen.shared_tile import ROW_BYTES, SharedTile, Stage, TransposedTile
from metasched.codegen.values import VECTOR_BYTES, global_address, wide
from metasched.integers import ceil_div

_VECTORS_A_ROW = ROW_BYTES // VECTOR_BYTES
_K_AT_ONCE = 8

Item = TypeVar("Item")


@dataclass(frozen=True)
class Burst:
    """One of the equal shares in which a stage's copies are issued."""

    index: int
    count: int

    def of(self, copies: Sequence[Item]) -> Sequence[Item]:
        start, end = (ceil_div(len(copies) * each, self.count) for each in (self.index, self.index + 1))
        return copies[start:end]


_ALL = Burst(0, 1)


class AsyncLoader:
    """Copies one buffer, 16 bytes a thread at a time. `cp.async` writes zeros for bytes past an edge."""

    def __init__(self, tile: SharedTile, thread: Thread, threads: int, group: Expr, first: Expr) -> None:
        self.tile, self.first, self.rows_at_once = tile, first, threads // _VECTORS_A_ROW
        self.row = thread.index // _VECTORS_A_ROW
        self.column = thread.index % _VECTORS_A_ROW * (VECTOR_BYTES // tile.source.size)
        source = tile.source
        self.stored_rows = thread.rows(source.stored.rows) if source.run_time_rows else source.stored.rows
        row, column = tile.stored_order(first, 0)
        self.source = variable(
            "source", tile.source.address(thread, group, row + self.row, column + self.column)
        )
        self.place = variable("place", u32(tile.offset(*tile.stored_order(self.row, self.column))))

    def load(self, step: Expr, memory: Expr, burst: Burst = _ALL) -> None:
        tile, stored, size = self.tile, self.tile.source.stored, self.tile.source.size
        height, width = tile.stored_order(tile.extent, tile.tile_k)
        top, left = tile.stored_order(self.first, step * tile.tile_k)
        down, across = tile.stored_order(0, wide(step) * tile.tile_k)
        source = variable("from", global_address(self.source, down * stored.pitch + across, size))
        sweeps = range(ceil_div(height, self.rows_at_once))
        for box, sweep in burst.of(list(product(range(tile.boxes), sweeps))):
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


class TransposingLoader:
    """Copies 32-bit elements one by one, which lets each land anywhere.

    A warp takes eight values of k in four rows: whole sectors of global memory, and 32 different banks.
    """

    def __init__(self, tile: TransposedTile, thread: Thread, threads: int, group: Expr, first: Expr) -> None:
        self.tile, self.first, self.rows_at_once = tile, first, threads // _K_AT_ONCE
        self.row, self.k = thread.index // _K_AT_ONCE, thread.index % _K_AT_ONCE
        source = tile.source
        self.stored_rows = thread.rows(source.stored.rows) if source.run_time_rows else source.stored.rows
        self.source = variable("source", source.address(thread, group, first + self.row, self.k))
        self.place = variable("place", u32(tile.offset(self.row, self.k)))

    def load(self, step: Expr, memory: Expr, burst: Burst = _ALL) -> None:
        tile, stored, size = self.tile, self.tile.source.stored, self.tile.source.size
        source = variable("from", global_address(self.source, wide(step) * tile.tile_k, size))
        if not (sweeps := burst.of(range(ceil_div(tile.extent, self.rows_at_once)))):
            return
        with unrolled("sweep", len(sweeps)) as sweep:
            row = (sweep + sweeps[0]) * self.rows_at_once
            # A row past the edge may hold anything, since it only gives sums that are never stored.
            wanted = all_of(
                tile.extent % self.rows_at_once == 0 or self.row + row < tile.extent,
                (stored.rows % tile.extent == 0 and not tile.source.run_time_rows)
                or self.first + self.row + row < self.stored_rows,
            )
            with when(wanted), unrolled("part", tile.tile_k // _K_AT_ONCE) as part:
                k = part * _K_AT_ONCE
                count = tirx.Select(step * tile.tile_k + k + self.k < stored.columns, size, 0)
                ptx(
                    "cp.async.ca.shared.global.L2::128B",
                    tile.moved(memory + self.place, row, k),
                    global_address(source, wide(row) * stored.pitch + wide(k), size),
                    size,
                    *([u32(count)] if stored.columns % tile.tile_k else []),
                )


@dataclass(frozen=True)
class Ring:
    """The stages in shared memory. One is being read while the others are on their way."""

    thread: Thread
    stage: Stage
    stages: int
    steps: Expr
    loaders: Mapping[str, AsyncLoader | TransposingLoader]  # by the name of their buffer
    first_step: Expr = 0

    def addresses(self, step: Expr) -> dict[str, Expr]:
        """Where each buffer of a step lies."""
        start = variable(
            "stage", self.thread.shared + u32(step) % u32(self.stages) * u32(self.stage.byte_count)
        )
        return {name: start + u32(self.stage.offset(name)) for name in self.stage.buffers}

    def fill(self) -> None:
        """Requests every stage but one."""
        with loop("step", self.stages - 1) as step:
            self._request(step)

    def refill(self, step: Expr) -> None:
        """Requests the step that takes the place of the one before `step`."""
        self._request(step + self.stages - 1)

    def refill_in_part(self, step: Expr, burst: Burst) -> None:
        """Past the end it repeats the last step, since a branch would spoil the register allocation.

        So `drain` must follow the loop.
        """
        ahead = step + self.stages - 1
        for name, address in self.addresses(ahead).items():
            self.loaders[name].load(self.first_step + tirx.min(ahead, self.steps - 1), address, burst)
        if burst.index == burst.count - 1:
            ptx("cp.async.commit_group")

    def drain(self) -> None:
        ptx("cp.async.wait_group", 0)

    def _request(self, step: Expr) -> None:
        with when(step < self.steps):
            for name, address in self.addresses(step).items():
                self.loaders[name].load(self.first_step + step, address)
        ptx("cp.async.commit_group")  # even an empty group, so that the count below always holds

    def await_oldest(self) -> None:
        """Afterwards all of it has landed, and every warp is done with the stage that is refilled next."""
        ptx("cp.async.wait_group", self.stages - 2)
        sync_block()
