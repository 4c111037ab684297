"""One grouped product, its kernel's decisions, and the hardware's limits on them."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar

from metasched.codegen.emit import WARP
from metasched.codegen.grouped_scheduler import GroupedTiling
from metasched.codegen.hopper.grouped_loads import RUN, WEIGHTS
from metasched.codegen.hopper.pipeline import WARPGROUP, WGMMA_ROWS, ConsumerLayout, barrier_bytes
from metasched.codegen.hopper.run_store import CHUNK_ROWS, buffer_bytes
from metasched.codegen.hopper.tile_queue import QUEUE_BYTES
from metasched.codegen.inputs import Input
from metasched.codegen.shared_tile import ROW_BYTES, SharedTile, Stage
from metasched.codegen.stores import tma_can_store
from metasched.codegen.tile_scheduler import MAX_TILES
from metasched.integers import ceil_div, round_up
from metasched.kinds.grouped.spaces.gpu_routing import SortedRouting
from metasched.spaces.occupancy import RESERVED_SHARED
from metasched.target import Target
from metasched.workload import Operand
from metasched.workload.experts import Gate
from metasched.workload.routed import Routed

GATHER_WARPS = 2
_REGISTERS_A_SCHEDULER = 16384  # each of the four schedulers serves every fourth warp
_WORKING_REGISTERS = 30  # addresses and counters, beside the sums


@dataclass(frozen=True)
class Product:
    """`output[rows] = source[rows] @ weights[g].T` for each group g, and then a bias and a gate."""

    workload: Routed
    name: str
    n: int
    k: int
    source: Input
    output: Input
    routing: SortedRouting | None = None  # a layer's own sort, in place of the operand `ends`
    gather: bool = False  # `source` has a row for each token, and is not sorted
    bias: Operand | None = None
    gate: Gate | None = None
    interleaved: bool = False
    ends_ready: bool = False  # another kernel runs between the sort and this one
    scales: Input | None = None  # those of an fp8 `source`, with a row for each of its rows

    @property
    def weights(self) -> Operand:
        return self.workload.operands[self.name]

    @property
    def paired(self) -> bool:
        """Whether a consumer multiplies a block of the gate's rows, and the same block of up's."""
        return bool(self.gate) and not self.interleaved

    @property
    def can_stage(self) -> bool:
        return self.output.size == 2 and tma_can_store(self.output.stored)


@dataclass(frozen=True)
class Plan:
    """The fields after `target` are the decisions. Weights are the tile's rows, and a run its columns."""

    multiplies_fp8: ClassVar[bool] = False
    narrow_width: ClassVar[int] = 64  # up to here, fetching the weights takes longer than multiplying them

    product: Product
    target: Target
    consumers: int  # warpgroups that multiply
    blocks: int  # 64-row instructions of each
    tile_columns: int  # the longest run
    widths: int = 1  # main loops for runs of up to `tile_columns`, `width_step` less, and so on
    width_step: int = 16
    pingpong: int = 0
    skew: int = 0
    cluster_rows: int = 1  # blocks that share a run by multicast
    cluster_columns: int = 1  # blocks that share weights
    blocks_per_sm: int = 1
    slabs: int = 1
    stages: int = 2
    box_rows: int = 16  # TMA loads a run in boxes of so many rows
    staging: int = 0  # buffers a consumer for the output; 0 stores from registers
    store_chunks: int = 1  # times 16 rows in each
    stream_input: int = 0  # L2 evicts the weights first
    stream_output: int = 0
    prefetch: int = 0  # steps of the first tile's weights requested into L2 while the previous kernel runs
    l2_promotion: int = 256
    pdl: int = 1

    @classmethod
    def decision_names(cls) -> list[str]:
        return [item.name for item in fields(cls)][2:]

    @cached_property
    def layout(self) -> ConsumerLayout:
        return ConsumerLayout(self.consumers, self.blocks, bool(self.pingpong))

    @cached_property
    def tiling(self) -> GroupedTiling:
        cluster = self.cluster_rows, self.cluster_columns
        return GroupedTiling(self.product.n, self.layout.tile_m, self.tile_columns, self.width_step, *cluster)

    @property
    def cluster(self) -> int:
        return self.cluster_rows * self.cluster_columns

    @cached_property
    def instruction_widths(self) -> list[int]:
        """From the narrowest. One for short runs is added, so that no routing costs a full tile a row."""
        steps = {self.tile_columns - index * self.width_step for index in range(self.widths)}
        return sorted(steps | {self.narrow_width} if min(steps) > self.narrow_width + 32 else steps)

    def instruction_cycles(self, width: int) -> tuple[float, float]:
        """How long one `wgmma` keeps the tensor cores busy, and shared memory."""
        return width / 2, 16 + width / 4

    @property
    def tile_k(self) -> int:
        return self.slabs * ROW_BYTES // self.product.source.size

    @property
    def steps(self) -> int:
        return ceil_div(self.product.k, self.tile_k)

    @property
    def weights(self) -> Input:
        return Input(self.product.weights, self.product.workload.layout == "nt")

    @cached_property
    def stage(self) -> Stage:
        return Stage(
            {
                WEIGHTS: SharedTile(self.weights, self.layout.tile_m, self.tile_k),
                RUN: SharedTile(self.product.source, self.tile_columns, self.tile_k),
            }
        )

    @property
    def weight_bytes(self) -> int:
        """What one step loads of them."""
        return self.stage.buffers[WEIGHTS].byte_count

    @cached_property
    def stage_bytes(self) -> int:
        return self.stage.byte_count

    @property
    def most_tiles(self) -> int:
        return self.tiling.most_tiles(self.product.workload.slots, self.product.workload.group_count)

    @property
    def clusters(self) -> int:
        return min(self.most_tiles, self.target.cores * self.blocks_per_sm // self.cluster)

    @property
    def output_width(self) -> int:
        """The columns that a consumer writes."""
        return self.blocks * WGMMA_ROWS // (2 if self.product.gate else 1)

    @property
    def staging_offset(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def queue_offset(self) -> int:
        return self.staging_offset + self.consumers * self.staging * buffer_bytes(
            self.output_width, self.store_chunks
        )

    @property
    def barriers_offset(self) -> int:
        return self.queue_offset + QUEUE_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + barrier_bytes(self.stages)

    @property
    def shared_limit(self) -> int:
        return (self.target.shared_bytes + RESERVED_SHARED) // self.blocks_per_sm - RESERVED_SHARED

    @property
    def registers_needed(self) -> int:
        return (
            self.blocks * self.tile_columns // 2
            + _WORKING_REGISTERS
            + 2 * self.blocks * bool(self.product.bias)
        )

    @property
    def producer_warps(self) -> int:
        return 4 if self.product.gather else 1

    @property
    def producer_registers(self) -> int:
        """A thread that gathers keeps the number of each row that it copies."""
        return round_up(32 + self.tile_columns // 8, 8) if self.product.gather else 40

    @property
    def registers_at_launch(self) -> int:
        warps = (4 * self.consumers + self.producer_warps) * self.blocks_per_sm
        return min(255, _REGISTERS_A_SCHEDULER // (ceil_div(warps, 4) * WARP) // 8 * 8)

    @property
    def register_split(self) -> tuple[int, int] | None:
        """The registers that `setmaxnreg` leaves the producer and gives a consumer, where that is needed."""
        if (
            self.consumers == 1
            or self.blocks_per_sm > 1
            or self.registers_needed + 32 <= self.registers_at_launch
        ):
            return None
        spare = self.registers_at_launch * (self.consumers + 1) - self.producer_registers
        return self.producer_registers, spare // self.consumers // 8 * 8

    @property
    def threads(self) -> int:
        return self.layout.threads + (WARPGROUP if self.register_split else self.producer_warps * WARP)

    def choices(self) -> dict[str, dict[int, float]]:
        """A subclass's decisions that are sampled, with their weights."""
        return {}

    def obstacle(self) -> str | None:
        """The first hardware rule that these decisions break."""
        product, columns = self.product, self.tile_columns
        if columns > 256 or columns % CHUNK_ROWS or self.width_step % 8 or self.instruction_widths[0] < 8:
            return "wgmma has no such width"
        if columns % self.width_step or columns % self.box_rows or self.box_rows % 8:
            return "runs and boxes must be whole parts of a tile, and whole 8-row swizzle patterns"
        if product.paired and self.blocks % 2:
            return "a gate needs a block of its own rows, and one of up's"
        if min(self.cluster_rows, self.cluster_columns) > 1 or self.cluster > 2:
            return "a cluster is a pair of blocks"
        if self.cluster_rows > 1 and product.gather:
            return "only TMA can multicast, and it cannot gather"
        if self.layout.tile_m // WGMMA_ROWS % self.cluster_columns:
            return "each block of a cluster loads whole blocks of the weights"
        if self.registers_needed > (self.register_split or (0, self.registers_at_launch))[1]:
            return "the sums do not fit in registers"
        if columns // 2 + _WORKING_REGISTERS > self.registers_at_launch:
            return "ptxas wants one instruction to fit the registers at launch, whatever `setmaxnreg` adds"
        if self.stages < 2 or self.shared_bytes > self.shared_limit:
            return "the stages do not fit in shared memory"
        if product.gather and product.k * product.source.size >= 2**32:
            return "a gather counts a row's bytes in 32 bits"
        if self.staging and not product.can_stage:
            return "this output cannot be staged"
        if self.pingpong and self.consumers != 2:
            return "two consumers take turns"
        if self.skew and (self.layout.per_tile != 2 or not self.skew + 1 < self.stages < self.steps):
            return "a consumer can trail only within the ring, and only by less than a tile"
        if self.prefetch and not (product.ends_ready and self.pdl == 1):
            return "the groups' ends are not known before the previous kernel is over"
        if max(self.most_tiles * self.cluster, product.workload.slots) > MAX_TILES:
            return "too many tiles"
        return None
