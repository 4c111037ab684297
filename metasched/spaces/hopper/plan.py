"""A Hopper kernel's decisions, what follows from them, and the hardware's limits on them."""

from dataclasses import dataclass
from functools import cached_property

from metasched.integers import ceil_div, round_up
from metasched.spaces.gpu.emit import WARP
from metasched.spaces.gpu.fragments import FRAGMENT_ROWS, staging_row_bytes
from metasched.spaces.gpu.inputs import Inputs
from metasched.spaces.gpu.shared_tile import SharedTile
from metasched.spaces.gpu.tile_order import MAX_TILES, TileOrder
from metasched.target import Target
from metasched.workload import Matmul

WARPGROUP = 128
WGMMA_ROWS = 64
_BARRIER_BYTES = 8
_RESERVED_SHARED = 1024  # the system takes this much beside every block
_MAX_BOX_ROWS = 256  # of a TMA box
_REGISTERS_A_SCHEDULER = 16384  # each of four serves every fourth warp
_WORKING_REGISTERS = 26  # addresses and counters, beside the sums


@dataclass(frozen=True)
class Plan:
    """The kernel's *rows* are M and its *columns* N, or the reverse with `swap`."""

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

    @property
    def extents(self) -> tuple[int, int]:
        return (self.workload.n, self.workload.m) if self.swap else (self.workload.m, self.workload.n)

    @property
    def consumers_a_tile(self) -> int:
        return 1 if self.pingpong else self.consumers

    @property
    def tile_rows(self) -> int:
        return WGMMA_ROWS * self.blocks * self.consumers_a_tile

    @cached_property
    def tiles(self) -> tuple[SharedTile, SharedTile]:
        rows, columns = (self.inputs.b, self.inputs.a) if self.swap else (self.inputs.a, self.inputs.b)
        return SharedTile(rows, self.tile_rows, self.slabs), SharedTile(
            columns, self.tile_columns, self.slabs
        )

    @property
    def sharers(self) -> tuple[int, int]:
        """How many blocks of a cluster need each of the two input tiles."""
        return self.cluster_columns, self.cluster_rows

    @property
    def multicast(self) -> int:
        return self.cluster_rows * self.cluster_columns

    @property
    def cluster(self) -> int:
        return self.multicast * self.split_k

    @property
    def steps(self) -> int:
        return ceil_div(self.workload.k, self.tiles[0].depth)

    @cached_property
    def order(self) -> TileOrder:
        """Of the tiles of whole clusters."""
        rows = ceil_div(self.extents[0], self.tile_rows * self.cluster_rows)
        columns = ceil_div(self.extents[1], self.tile_columns * self.cluster_columns)
        return TileOrder(self.workload.batch, rows, columns, self.group)

    @property
    def reach(self) -> tuple[int, int]:
        return (
            self.order.rows * self.tile_rows * self.cluster_rows,
            self.order.columns * self.tile_columns * self.cluster_columns,
        )

    @property
    def resident_clusters(self) -> int:
        if self.cluster <= 2:
            return self.target.cores * self.blocks_per_sm // self.cluster
        # A cluster stays inside one group of multiprocessors. Groups have about 16, and one may have half.
        groups, slots = max(1, self.target.cores // 16), 16 * self.blocks_per_sm
        return (groups - 1) * (slots // self.cluster) + slots // 2 // self.cluster

    @property
    def clusters(self) -> int:
        """Launched. Split-K reuses the stages for its partial sums, so each cluster takes one tile."""
        return self.order.count if self.split_k > 1 else min(self.order.count, self.resident_clusters)

    @property
    def stage_bytes(self) -> int:
        return self.tiles[0].byte_count + self.tiles[1].byte_count

    @property
    def staging_offset(self) -> int:
        partial_sums = self.tile_rows * self.tile_columns * 4 if self.split_k > 1 else 0
        return round_up(max(self.stages * self.stage_bytes, partial_sums), 1024)

    @property
    def barriers_offset(self) -> int:
        buffer = FRAGMENT_ROWS * staging_row_bytes(self.workload, self.tile_columns)
        return self.staging_offset + self.consumers * WARPGROUP // WARP * self.staging * buffer

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + _BARRIER_BYTES * (2 * self.stages + 2)

    @property
    def shared_limit(self) -> int:
        return (self.target.shared_bytes + _RESERVED_SHARED) // self.blocks_per_sm - _RESERVED_SHARED

    @property
    def registers_needed(self) -> int:
        sums = self.blocks * self.tile_columns // 2
        return sums * (2 if self.promote else 1) + _WORKING_REGISTERS

    @property
    def registers_at_launch(self) -> int:
        warps = (4 * self.consumers + 1) * self.blocks_per_sm
        return min(255, _REGISTERS_A_SCHEDULER // (ceil_div(warps, 4) * WARP) // 8 * 8)

    @property
    def register_split(self) -> tuple[int, int] | None:
        """(producer, consumer) for `setmaxnreg`, where the consumers need the producer's registers."""
        if self.blocks_per_sm > 1 or self.registers_needed + 32 <= self.registers_at_launch:
            return None
        if self.consumers == 2:
            return (40, 232) if self.registers_needed <= 232 else (24, 240)
        return (32, 160) if self.consumers == 3 else None

    @property
    def threads(self) -> int:
        # `setmaxnreg` acts on whole warpgroups; otherwise one warp is enough to issue loads.
        return WARPGROUP * self.consumers + (WARPGROUP if self.register_split else WARP)

    def obstacle(self) -> str | None:
        """The first hardware rule that these decisions break."""
        widest, step = (
            (256, 8) if self.workload.accumulator.is_float else (224, 8 if self.tile_columns <= 32 else 16)
        )
        if self.tile_columns > widest or self.tile_columns % step:
            return "wgmma has no such width"
        for tile, sharers in zip(self.tiles, self.sharers, strict=True):
            if tile.box_rows % (8 * sharers):
                return "a block's share of a multicast tile must be whole 8-row swizzle patterns"
            if tile.box_rows // sharers > _MAX_BOX_ROWS:
                return "a TMA box has at most 256 rows"
        if self.registers_needed > (self.register_split or (0, self.registers_at_launch))[1]:
            return "the sums do not fit in registers"
        if self.tile_columns // 2 + _WORKING_REGISTERS > self.registers_at_launch:
            return "ptxas wants one instruction to fit the registers at launch, whatever `setmaxnreg` adds"
        if self.shared_bytes > self.shared_limit:
            return "the stages do not fit in shared memory"
        if self.split_k > 1 and (self.multicast > 1 or self.pingpong or self.split_k > self.steps):
            return "split-K needs a cluster of its own, and a step for every block"
        if self.staging and (self.swap or not staging_row_bytes(self.workload, self.tile_columns)):
            return "this output cannot be staged"
        if self.lookahead and not 0 < self.prefetch < self.steps // self.split_k:
            return "there is nothing to look ahead to"
        if self.skew and (self.consumers_a_tile != 2 or not self.skew + 1 < self.stages < self.steps):
            return "a consumer can trail only within the ring, and only by less than a tile"
        if self.order.count * self.cluster > MAX_TILES:
            return "too many tiles"
        return None
