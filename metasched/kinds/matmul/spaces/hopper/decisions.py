"""A Hopper kernel's decisions, and the tiles, stages and grid that follow from them."""

from dataclasses import dataclass, replace
from functools import cached_property

from metasched.codegen.emit import Expr
from metasched.codegen.hopper.pipeline import ConsumerLayout
from metasched.codegen.hopper.tma import FETCH_BYTES, TmaLoad
from metasched.codegen.inputs import Inputs
from metasched.codegen.shared_tile import ROW_BYTES, SharedTile, Stage
from metasched.codegen.stream_k import most_parts
from metasched.codegen.tile_scheduler import Cluster, TileOrder, Tiling
from metasched.integers import ceil_div, round_up
from metasched.kinds.matmul.spaces.gpu import can_preload, weights_of
from metasched.target import Target
from metasched.workload import Matmul


@dataclass(frozen=True)
class Decided:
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
    wide_store: int = 0  # with `swap`, whole sectors of C are written from registers, and whole lines by TMA
    interleave: int = 1  # a tile takes every n-th row of A and C; `workload` is then a batch of n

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
        return can_preload(self.workload, self.inputs)

    def lead(self, group: Expr) -> Expr:
        """How many elements before the start of K the loads for a matrix of the batch begin."""
        if self.interleave == 1:
            return 0
        boundary = FETCH_BYTES // self.inputs.a.size
        return group * (self.inputs.a.stored.stride % boundary) % boundary

    @cached_property
    def depth_with_lead(self) -> int:
        return self.workload.k + int(max(map(self.lead, range(self.interleave))))

    @cached_property
    def steps(self) -> int:
        return ceil_div(self.depth_with_lead, self.tile_k)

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
