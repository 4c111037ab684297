"""A Hopper kernel's decisions, what follows from them, and the hardware's limits on them."""

from dataclasses import dataclass, replace
from functools import cached_property

from metasched.codegen.emit import WARP
from metasched.codegen.exchange import Exchange
from metasched.codegen.fragments import FRAGMENT_ROWS
from metasched.codegen.hopper.pipeline import (
    BARRIER_BYTES,
    WARPGROUP,
    WGMMA_ROWS,
    ConsumerLayout,
    barrier_bytes,
)
from metasched.codegen.hopper.split_k import pushed_bytes
from metasched.codegen.hopper.tma import TmaLoad
from metasched.codegen.inputs import Inputs
from metasched.codegen.shared_tile import ROW_BYTES, SharedTile, Stage
from metasched.codegen.stores import plain_staging_columns, staging_row_bytes, transposed_staging_columns
from metasched.codegen.stream_k import most_parts
from metasched.codegen.tile_scheduler import MAX_TILES, Cluster, TileOrder, Tiling
from metasched.integers import ceil_div, round_up
from metasched.kinds.matmul.spaces.gpu import weights_of
from metasched.kinds.matmul.spaces.invariance import OTHER_ORDER, order_is_fixed
from metasched.target import Target
from metasched.workload import Matmul

MAX_UNPROMOTED_SLABS = 2
_RESERVED_SHARED = 1024  # the system takes this much beside every block
_MAX_BOX_ROWS = 256  # TMA's limit
_REGISTERS_A_SCHEDULER = 16384  # each of the four schedulers serves every fourth warp
_WORKING_REGISTERS = 26  # addresses and counters, beside the sums


def wants_lean_epilogue(workload: Matmul) -> bool:
    return any(step.op.name in ("bias", "relu", "gelu") for step in workload.steps)


@dataclass(frozen=True)
class Plan:
    """The fields after `inputs` are the decisions, under the names that records store.

    The kernel's *rows* are M and its *columns* N, or the reverse with `swap`.
    """

    workload: Matmul
    target: Target
    inputs: Inputs
    swap: int  # makes a small M the instruction's N, which may be as low as 8
    consumers: int  # warpgroups that multiply
    blocks: int  # 64-row instructions of each consumer
    tile_columns: int
    pingpong: int = 0  # the consumers take tiles in turn, so that one multiplies while the other stores
    cluster_rows: int = 1  # blocks above each other, which share their columns' input by multicast
    cluster_columns: int = 1
    split_k: int = 1  # blocks of a cluster that each sum a part of K
    blocks_per_sm: int = 1
    slabs: int = 1  # 128 bytes of K in a stage
    stages: int = 2
    staging: int = 0  # buffers a warp for the output; 0 stores from registers
    group: int = 1
    pdl: int = 0
    prefetch: int = 0  # steps requested into L2 at the start, even while the previous kernel runs
    lookahead: int = 0  # the requests then stay that many steps ahead of the loads
    skew: int = 0  # steps by which the second consumer trails, so that their stores fall at different times
    l2_promotion: int = 256  # bytes that L2 fetches around a miss
    stream_input: int = 0  # L2 evicts the larger input first
    stream_output: int = 0
    promote: int = 0  # stages between additions into full-precision sums; 0 for never
    stream_k: int = 0  # the last so many waves, of which one is partial, are cut evenly along K
    push: int = 0  # split-K sends its sums to the block that adds them, instead of being read by it
    trim: int = 0  # a stage holds only the rows of A that exist, where M is less than one instruction's
    early: int = 0  # the first requests into L2 come before the barriers are set up
    lean_epilogue: int = 0  # row vectors are loaded before the main loop; relu and gelu are shorter
    store_columns: int = 0  # the width of unswizzled or transposing staging buffers
    block_copy: int = 0  # the copy kernel transposes blocks in registers
    global_split: int = 1  # clusters that each sum a part of K, and add up through the workspace
    preload: int = 0  # stages that get their constant weights while the previous kernel still runs

    @property
    def extents(self) -> tuple[int, int]:
        return (self.workload.n, self.workload.m) if self.swap else (self.workload.m, self.workload.n)

    @cached_property
    def layout(self) -> ConsumerLayout:
        return ConsumerLayout(self.consumers, self.blocks, bool(self.pingpong))

    @cached_property
    def cluster(self) -> Cluster:
        return Cluster(self.cluster_rows, self.cluster_columns, self.split_k)

    @property
    def tile_m(self) -> int:
        return self.layout.tile_m

    @property
    def tile_n(self) -> int:
        return self.tile_columns

    @property
    def tile_k(self) -> int:
        return self.slabs * ROW_BYTES // self.workload.in_type.size

    @property
    def loaded_rows(self) -> int:
        """With `trim`, `wgmma` reads past them into whatever follows, for rows of C that are never stored."""
        return round_up(self.workload.m, 8 * self.cluster_columns) if self.trim else self.tile_m

    @property
    def pairs(self) -> int:
        """The sums for each element of C. A gate's two weights lie one below the other in a stage."""
        return len(self.workload.weight_names)

    @property
    def wgmma_blocks(self) -> int:
        return self.blocks * (self.pairs if self.swap else 1)

    @property
    def wgmma_n(self) -> int:
        return self.tile_n * (1 if self.swap else self.pairs)

    @property
    def thread_sums(self) -> int:
        return self.wgmma_blocks * self.wgmma_n // 2

    @property
    def writers(self) -> int:
        """The threads whose arrival makes a stage full."""
        return 1

    @cached_property
    def stage(self) -> Stage:
        rows, columns = (self.inputs.b, self.inputs.a) if self.swap else (self.inputs.a, self.inputs.b)
        return Stage(
            {
                "rows": SharedTile(rows, self.loaded_rows * self.wgmma_blocks // self.blocks, self.tile_k),
                "columns": SharedTile(columns, self.wgmma_n, self.tile_k),
            }
        )

    @cached_property
    def loads(self) -> list[tuple[TmaLoad, SharedTile]]:
        tiles = list(self.stage.buffers.values())
        streamed = (
            max((0, 1), key=lambda axis: tiles[axis].source.stored.data_bytes) if self.stream_input else None
        )
        # Blocks side by side need the same rows, and blocks above each other the same columns.
        sharers = (self.cluster_columns, self.cluster_rows)
        found = []
        for axis, (name, tile) in enumerate(self.stage.buffers.items()):
            paired = self.workload.gate and axis != self.swap
            sources = weights_of(self.workload, self.inputs) if paired else [tile.source]
            for part, source in enumerate(sources):
                load = TmaLoad(name, axis, sharers[axis], axis == streamed, part, len(sources))
                found.append(
                    (load, replace(tile, source=source, extent=tile.extent // 2) if paired else tile)
                )
        return found

    @property
    def can_preload(self) -> bool:
        return self.workload.constant and self.inputs.b.stored.name == "b"  # and not a copy

    @cached_property
    def steps(self) -> int:
        return ceil_div(self.workload.k, self.tile_k)

    @cached_property
    def order(self) -> TileOrder:
        rows = ceil_div(self.extents[0], self.tile_m * self.cluster_rows)
        columns = ceil_div(self.extents[1], self.tile_n * self.cluster_columns)
        return TileOrder(self.workload.batch, rows, columns, self.group)

    @property
    def tiling(self) -> Tiling:
        return Tiling(
            self.order, self.tile_m, self.tile_n, self.steps, self.cluster, self.clusters, bool(self.swap)
        )

    @cached_property
    def resident_clusters(self) -> int:
        if self.cluster.size <= 2:
            return self.target.cores * self.blocks_per_sm // self.cluster.size
        # A cluster stays inside one group of multiprocessors. Groups have about 16, and one may have half.
        groups, slots = max(1, self.target.cores // 16), 16 * self.blocks_per_sm
        return (groups - 1) * (slots // self.cluster.size) + slots // 2 // self.cluster.size

    @property
    def clusters(self) -> int:
        """How many are launched. Split-K overwrites the stages with sums, so a cluster takes one tile."""
        if self.global_split > 1:
            return self.order.count * self.global_split
        if self.stream_k:
            return min(self.order.count * most_parts(self.steps), self.resident_clusters)
        return self.order.count if self.split_k > 1 else min(self.order.count, self.resident_clusters)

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
        return (self.target.shared_bytes + _RESERVED_SHARED) // self.blocks_per_sm - _RESERVED_SHARED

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
        if self.lookahead and not 0 < self.prefetch < self.steps // self.parts:
            return "there is nothing to look ahead to"
        if self.skew and (self.layout.per_tile != 2 or not self.skew + 1 < self.stages < self.steps):
            return "a consumer can trail only within the ring, and only by less than a tile"
        cuts = bool(self.stream_k) + (self.global_split > 1)
        if cuts and (cuts > 1 or self.split_k > 1 or self.pingpong or self.skew):
            return "K is cut in one way only, and into pieces of unequal length"
        if self.global_split > min(self.steps, WARP):
            return "a split needs a step and a lane for every part"
        if self.stream_k and self.stream_k * self.resident_clusters**2 * self.steps > MAX_TILES:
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
