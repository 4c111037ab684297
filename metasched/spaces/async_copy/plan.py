"""The decisions of a `cp.async` kernel, and what follows from them."""

from dataclasses import dataclass
from functools import cached_property

from metasched.integers import ceil_div
from metasched.spaces.gpu.emit import WARP
from metasched.spaces.gpu.fragments import FRAGMENT_ROWS, staging_row_bytes
from metasched.spaces.gpu.inputs import Inputs
from metasched.spaces.gpu.shared_tile import SharedTile
from metasched.spaces.gpu.tile_order import MAX_TILES, TileOrder
from metasched.target import Target
from metasched.workload import Matmul

_REGISTERS_AN_SM = 65536
_WORKING_REGISTERS = 24  # addresses and counters


@dataclass(frozen=True)
class Plan:
    workload: Matmul
    target: Target
    inputs: Inputs
    tensor_cores: bool
    warps_down: int
    warps_across: int
    warp_rows: int
    warp_columns: int
    blocks_per_sm: int = 1
    stages: int = 2
    group: int = 1
    pdl: int = 0
    slabs: int = 1  # 128 bytes of K in a stage
    overlap: int = 0  # mma: the next fragments are read while these are multiplied, even across stages
    long_k: int = 0  # mma on float64: 16 of K an instruction instead of 8, so the sums move half as often
    staging: int = 0  # mma: the output goes through shared memory
    lanes_down: int = 0  # multiply-add: the warp's lanes form lanes_down x (32 / lanes_down)
    unroll: int = 0  # multiply-add: elements of K in one pass of the inner loop
    by_column: int = 0  # multiply-add: a lane's columns are the outer loop
    serpentine: int = 0  # multiply-add: every other inner loop runs backwards
    transpose: int = 0  # multiply-add: inputs along K are copied, so that a lane holds one k at a time

    @property
    def threads(self) -> int:
        return WARP * self.warps_down * self.warps_across

    @cached_property
    def tiles(self) -> tuple[SharedTile, ...]:
        extents = (self.warps_down * self.warp_rows, self.warps_across * self.warp_columns)
        # Lanes that read along a row meet no bank twice, and then need no swizzle.
        return tuple(
            SharedTile(source, extent, self.slabs, swizzled=self.tensor_cores or source.k_major)
            for source, extent in zip((self.inputs.a, self.inputs.b), extents, strict=True)
        )

    @cached_property
    def order(self) -> TileOrder:
        rows, columns = (ceil_div(tile.source.extent, tile.extent) for tile in self.tiles)
        return TileOrder(self.workload.batch, rows, columns, self.group)

    @property
    def reach(self) -> tuple[int, int]:
        return self.order.rows * self.tiles[0].extent, self.order.columns * self.tiles[1].extent

    @property
    def steps(self) -> int:
        return ceil_div(self.workload.k, self.tiles[0].depth)

    @property
    def stage_bytes(self) -> int:
        return sum(tile.byte_count for tile in self.tiles)

    @property
    def shared_bytes(self) -> int:
        staging = self.threads // WARP * FRAGMENT_ROWS * staging_row_bytes(self.workload, self.warp_columns)
        return max(min(self.stages, self.steps + self.overlap) * self.stage_bytes, self.staging * staging)

    @property
    def sum_registers(self) -> int:
        return self.warp_rows * self.warp_columns // WARP * self.workload.accumulator.size // 4

    @property
    def fragment_registers(self) -> int:
        if not self.tensor_cores:
            return 32
        a_part = (self.warp_rows + self.warp_columns) // 4 * (2 if self.workload.in_type.size == 8 else 1)
        return a_part * (1 + self.overlap) * (1 + self.long_k)

    def obstacle(self) -> str | None:
        """The first hardware rule that these decisions break."""
        resident = self.threads * self.blocks_per_sm
        if self.sum_registers + self.fragment_registers + _WORKING_REGISTERS > min(
            255, _REGISTERS_AN_SM // resident
        ):
            return "the sums do not fit in registers"
        # The system takes 1 KiB beside every block.
        if (self.shared_bytes + 1024) * self.blocks_per_sm > self.target.shared_bytes + 1024:
            return "the stages do not fit in shared memory"
        if self.pdl and self.target.sm < 90:
            return "dependent launch needs sm_90"
        if self.order.count > MAX_TILES:
            return "too many tiles"
        return None
