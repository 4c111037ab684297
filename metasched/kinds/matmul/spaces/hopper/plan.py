"""What a Hopper kernel's decisions need of shared memory and registers, and the hardware's limits."""

from dataclasses import dataclass
from functools import cached_property

from metasched.codegen.emit import WARP
from metasched.codegen.exchange import Exchange
from metasched.codegen.fragments import FRAGMENT_ROWS
from metasched.codegen.hopper.pipeline import (
    BARRIER_BYTES,
    WARPGROUP,
    WGMMA_ROWS,
    barrier_bytes,
)
from metasched.codegen.hopper.split_k import pushed_bytes
from metasched.codegen.shared_tile import ROW_BYTES
from metasched.codegen.stores import plain_staging_columns, staging_row_bytes, transposed_staging_columns
from metasched.codegen.stream_k import overflows
from metasched.codegen.tile_scheduler import MAX_TILES
from metasched.integers import ceil_div, round_up
from metasched.kinds.matmul.spaces.hopper.decisions import Decided
from metasched.kinds.matmul.spaces.invariance import OTHER_ORDER, order_is_fixed
from metasched.spaces.occupancy import RESERVED_SHARED
from metasched.workload import Matmul

MAX_UNPROMOTED_SLABS = 2
_MAX_BOX_ROWS = 256  # TMA's limit
_REGISTERS_A_SCHEDULER = 16384  # each of the four schedulers serves every fourth warp
_WORKING_REGISTERS = 26  # addresses and counters, beside the sums


def wants_lean_epilogue(workload: Matmul) -> bool:
    return any(step.op.name in ("bias", "relu", "gelu") for step in workload.steps)


@dataclass(frozen=True)
class Plan(Decided):
    @cached_property
    def stage_bytes(self) -> int:
        return self.stage.byte_count

    @property
    def staging_offset(self) -> int:
        partial_sums = self.pairs * self.tile_m * self.tile_n * 4 if self.split_k > 1 else 0
        if self.push:
            partial_sums = pushed_bytes(self.pairs * self.tile_m, self.tile_n, self.split_k)
        overrun = max(0, self.tile_m - self.loaded_rows - self.tile_n * self.slabs) * ROW_BYTES
        return round_up(max(self.stages * self.stage_bytes + overrun, partial_sums), 1024)

    @property
    def family(self) -> int:
        """Numbers the ways to share out the work. The estimate ranks best within one of them."""
        ways = (
            self.swap,
            self.pingpong,
            self.split_k > 1,
            self.global_split > 1,
            self.stream_k,
            self.parts > 2,
            self.interleave > 1,
        )
        return sum(bool(way) << place for place, way in enumerate(ways))

    @property
    def parts(self) -> int:
        """How many blocks share every tile's K."""
        return self.split_k * self.global_split

    @property
    def special_store_columns(self) -> int:
        """The one value that `store_columns` may have besides 0."""
        rule = transposed_staging_columns if self.swap else plain_staging_columns
        return rule(self.workload.operands["c"], self.tile_n)

    @property
    def stores_wide(self) -> bool:
        return bool(self.wide_store)

    @property
    def store_row_bytes(self) -> int:
        """The width of a staging buffer; 0 if this tile suits none."""
        dtype = self.workload.out_type
        return self.store_columns * dtype.size or staging_row_bytes(dtype, self.tile_n)

    @property
    def barriers_offset(self) -> int:
        buffer = FRAGMENT_ROWS * self.store_row_bytes
        return self.staging_offset + self.consumers * WARPGROUP // WARP * self.staging * buffer

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + barrier_bytes(self.stages) + self.push * BARRIER_BYTES

    @property
    def exchange(self) -> Exchange | None:
        if not self.stream_k and self.global_split == 1:
            return None
        sums = (self.layout.threads, self.thread_sums, self.workload.accumulator)
        return Exchange(self.inputs.workspace_bytes, self.clusters * self.cluster.size, *sums)

    @property
    def workspace_bytes(self) -> int:
        return self.inputs.workspace_bytes + (self.exchange.byte_count if self.exchange else 0)

    @property
    def shared_limit(self) -> int:
        return (self.target.shared_bytes + RESERVED_SHARED) // self.blocks_per_sm - RESERVED_SHARED

    @property
    def registers_needed(self) -> int:
        return self.thread_sums * (2 if self.promote else 1) + _WORKING_REGISTERS

    @property
    def registers_at_launch(self) -> int:
        warps = (4 * self.consumers + 1) * self.blocks_per_sm
        return min(255, _REGISTERS_A_SCHEDULER // (ceil_div(warps, 4) * WARP) // 8 * 8)

    @property
    def register_split(self) -> tuple[int, int] | None:
        """The registers that `setmaxnreg` leaves the producer and gives a consumer, where that is needed."""
        if self.blocks_per_sm > 1 or self.registers_needed + 32 <= self.registers_at_launch:
            return None
        if self.consumers == 2:
            return (40, 232) if self.registers_needed <= 232 else (24, 240)
        return (32, 160) if self.consumers == 3 else None

    @property
    def threads(self) -> int:
        # `setmaxnreg` acts on whole warpgroups; otherwise one warp is enough to issue loads.
        return WARPGROUP * self.consumers + (WARPGROUP if self.register_split else WARP)

    @property
    def sums_in_order(self) -> bool:
        """Whether one accumulator takes K from start to end, and all else rounds in the usual way."""
        usual = self.promote * self.slabs == MAX_UNPROMOTED_SLABS * self.workload.in_type.scaled
        return (
            usual
            and self.parts == 1
            and not self.stream_k
            and self.lean_epilogue == wants_lean_epilogue(self.workload)
        )

    def obstacle(self) -> str | None:
        """The first hardware rule that these decisions break."""
        widest, step = (
            (256, 8) if self.workload.accumulator.is_float else (224, 8 if self.tile_n <= 32 else 16)
        )
        if self.wgmma_n > widest or self.tile_n % step:
            return "wgmma has no such width"
        for load, tile in self.loads:
            if tile.box_rows % (8 * load.sharers):
                return "a block's share of a multicast tile must be whole 8-row swizzle patterns"
            if tile.box_rows // load.sharers > _MAX_BOX_ROWS:
                return "a TMA box has at most 256 rows"
        if self.registers_needed > (self.register_split or (0, self.registers_at_launch))[1]:
            return "the sums do not fit in registers"
        if self.wgmma_n // 2 + _WORKING_REGISTERS > self.registers_at_launch:
            return "ptxas wants one instruction to fit the registers at launch, whatever `setmaxnreg` adds"
        if self.shared_bytes > self.shared_limit:
            return "the stages do not fit in shared memory"
        if self.split_k > 1 and (self.cluster.multicast > 1 or self.pingpong or self.split_k > self.steps):
            return "split-K needs a cluster of its own, and a step for every block"
        if self.staging and not (self.store_columns if self.swap else self.store_row_bytes):
            return "this output cannot be staged"
        if self.store_columns and self.store_columns != self.special_store_columns:
            return "these staging buffers do not suit the tile"
        if self.wide_store and not self.swap:
            return "only a swapped tile is transposed on its way out"
        if self.lookahead and not 0 < self.prefetch < self.steps // self.parts:
            return "there is nothing to look ahead to"
        if self.skew and (self.layout.per_tile != 2 or not self.skew + 1 < self.stages < self.steps):
            return "a consumer can trail only within the ring, and only by less than a tile"
        cuts = bool(self.stream_k) + (self.global_split > 1)
        if cuts and (cuts > 1 or self.split_k > 1 or self.pingpong or self.skew):
            return "K is cut in one way only, and into pieces of unequal length"
        if self.global_split > min(self.steps, WARP):
            return "a split needs a step and a lane for every part"
        if overflows(self.stream_k, self.resident_clusters, self.steps):
            return "stream-K counts steps in 32 bits"
        if self.trim and (self.swap or not self.inputs.a.k_major or self.cluster_rows > 1):
            return "only rows of A that run along K can be left out"
        if self.trim and not self.loaded_rows < self.tile_m == WGMMA_ROWS:
            return "there are no rows to leave out"
        if order_is_fixed(self.workload) and not self.sums_in_order:
            return OTHER_ORDER
        if self.preload and not (self.can_preload and self.pdl):
            return "only constant weights may be loaded before the previous kernel ends"
        if self.preload and (self.early or self.lookahead):
            return "after loading ahead, the requests into L2 start at a later step"
        if self.early and not self.prefetch:
            return "there is nothing to request early"
        if self.order.count * self.cluster.size > MAX_TILES:
            return "too many tiles"
        return None
