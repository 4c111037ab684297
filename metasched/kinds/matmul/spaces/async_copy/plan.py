"""The decisions of a `cp.async` kernel, and what follows from them."""

from dataclasses import dataclass
from functools import cached_property

from metasched.codegen.emit import WARP
from metasched.codegen.exchange import Exchange
from metasched.codegen.fragments import FRAGMENT_ROWS
from metasched.codegen.inputs import Input, Inputs
from metasched.codegen.shared_tile import ROW_BYTES, SharedTile, Stage, TransposedTile
from metasched.codegen.stores import staging_row_bytes
from metasched.codegen.stream_k import most_parts, overflows
from metasched.codegen.tile_scheduler import MAX_TILES, Cluster, TileOrder, Tiling
from metasched.integers import ceil_div
from metasched.spaces.occupancy import REGISTER_FILE, RESERVED_SHARED
from metasched.target import Target
from metasched.workload import Matmul

_WORKING_REGISTERS = 24  # addresses and counters
BOTH_INPUTS, SMALLER_INPUT = 1, 2  # values of `transpose` and `transpose_on_load`


def turned_inputs(workload: Matmul, which: int) -> tuple[bool, bool]:
    """Whether A and B are meant."""
    smaller = workload.m <= workload.n
    return (smaller, not smaller) if which == SMALLER_INPUT else (bool(which), bool(which))


@dataclass(frozen=True)
class Plan:
    """The fields after `tensor_cores` are the decisions, under the names that records store."""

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
    transpose_on_load: int = 0  # multiply-add: the same without a copy
    block_copy: int = 0  # the copy kernel transposes blocks in registers
    global_split: int = 1  # blocks that each sum a part of K, and add up through the workspace
    stream_k: int = 0  # the last so many waves, of which one is partial, are cut evenly along K
    spread: int = 0  # multiply-add: a stage's copies are issued among the multiply-adds, and not before them
    sum_sets: int = 1  # multiply-add: with 2, even and odd k are summed apart, and no input needs turning

    @property
    def threads(self) -> int:
        return WARP * self.warps_down * self.warps_across

    @property
    def tile_m(self) -> int:
        return self.warps_down * self.warp_rows

    @property
    def tile_n(self) -> int:
        return self.warps_across * self.warp_columns

    @property
    def tile_k(self) -> int:
        return self.slabs * ROW_BYTES // self.workload.in_type.size

    @cached_property
    def stage(self) -> Stage:
        def buffer(source: Input, extent: int, turn: bool) -> SharedTile:
            if turn and source.k_major:
                return TransposedTile(source, extent, self.tile_k)
            # Lanes that read along a row meet no bank twice, and then need no swizzle.
            return SharedTile(source, extent, self.tile_k, swizzled=self.tensor_cores or source.k_major)

        a, b = turned_inputs(self.workload, self.transpose_on_load)
        return Stage({"a": buffer(self.inputs.a, self.tile_m, a), "b": buffer(self.inputs.b, self.tile_n, b)})

    @cached_property
    def order(self) -> TileOrder:
        rows, columns = ceil_div(self.workload.m, self.tile_m), ceil_div(self.workload.n, self.tile_n)
        return TileOrder(self.workload.batch, rows, columns, self.group)

    @property
    def blocks(self) -> int:
        if self.stream_k:
            return min(self.order.count * most_parts(self.steps), self.target.cores * self.blocks_per_sm)
        return self.order.count * self.global_split

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.order, self.tile_m, self.tile_n, self.steps, Cluster(), self.blocks, False)

    @property
    def exchange(self) -> Exchange | None:
        sums = (self.threads, self.warp_rows * self.warp_columns // WARP, self.workload.accumulator)
        cut = self.global_split > 1 or self.stream_k
        return Exchange(self.inputs.workspace_bytes, self.blocks, *sums) if cut else None

    @property
    def workspace_bytes(self) -> int:
        return self.inputs.workspace_bytes + (self.exchange.byte_count if self.exchange else 0)

    @property
    def reach(self) -> tuple[int, int]:
        return self.order.rows * self.tile_m, self.order.columns * self.tile_n

    @property
    def steps(self) -> int:
        return ceil_div(self.workload.k, self.tile_k)

    @property
    def stage_bytes(self) -> int:
        return self.stage.byte_count

    @property
    def shared_bytes(self) -> int:
        staging = (
            self.threads
            // WARP
            * FRAGMENT_ROWS
            * staging_row_bytes(self.workload.out_type, self.warp_columns)
        )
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

    @property
    def can_stream(self) -> bool:
        """Only where a step is slow does adding up the parts cost little beside it."""
        return not self.tensor_cores or self.workload.in_type.size == 8

    @property
    def registers(self) -> int:
        return self.sum_registers * self.sum_sets + self.fragment_registers

    def obstacle(self) -> str | None:
        """The first hardware rule that these decisions break."""
        resident = self.threads * self.blocks_per_sm
        if self.registers + _WORKING_REGISTERS > min(255, REGISTER_FILE // resident):
            return "the sums do not fit in registers"
        # The system takes 1 KiB beside every block.
        taken = (self.shared_bytes + RESERVED_SHARED) * self.blocks_per_sm
        if taken > self.target.shared_bytes + RESERVED_SHARED:
            return "the stages do not fit in shared memory"
        if self.staging and not staging_row_bytes(self.workload.out_type, self.warp_columns):
            return "this output cannot be staged"
        if self.transpose and self.transpose_on_load:
            return "the copies leave nothing to transpose"
        if self.global_split > min(self.steps, WARP):
            return "a split needs a step and a lane for every part"
        if self.tensor_cores and (self.spread or self.sum_sets != 1):
            return "spread copies and a second set of sums are for multiply-adds"
        if self.stream_k and not self.can_stream:
            return "stream-K is for multiply-adds and float64"
        if self.sum_sets not in (1, 1 + all(each.k_major for each in self.stage.buffers.values())):
            return "a second set of sums is for two inputs that are read along K"
        if self.spread and (self.unroll != self.tile_k or self.steps < self.stages):
            return "spread copies need a stage that is unrolled whole, and memory for every stage"
        if self.stream_k and self.global_split > 1:
            return "K is cut in one way only"
        if overflows(self.stream_k, self.blocks, self.steps):
            return "stream-K counts steps in 32 bits"
        if self.pdl and self.target.sm < 90:
            return "dependent launch needs sm_90"
        if self.order.count * self.global_split > MAX_TILES:
            return "too many tiles"
        return None
