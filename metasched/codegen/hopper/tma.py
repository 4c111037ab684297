"""Tensor maps, and the loads that the producer issues through them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from metasched.codegen.emit import Expr, Thread, cast, i32, ptx, ptx_value, strided, u32, when
from metasched.codegen.fragments import FRAGMENT_ROWS
from metasched.codegen.shared_tile import ROW_BYTES, SWIZZLED_WIDTHS, SharedTile, Stage
from metasched.codegen.stores import staging_row_bytes
from metasched.codegen.tile_scheduler import Tile, Tiling
from metasched.codegen.values import VECTOR_BYTES
from metasched.integers import round_up
from metasched.runtime.artifact import TensorMap
from metasched.workload import DType, Operand

# A box loads at full speed only if its rows start on half a cache line, and so touch two halves, not three.
FETCH_BYTES = 64
_LOAD = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"


@dataclass(frozen=True)
class TmaLoad:
    """How one buffer of a stage is filled."""

    buffer: str
    axis: int  # 0 if it follows the tile's rows, and 1 if its columns
    sharers: int  # blocks of the cluster that need it; each loads a share, and multicasts it to all
    evict_first: bool = False
    # Several operands may lie one below another in a buffer, each with a load of its own.
    part: int = 0
    parts: int = 1

    @property
    def map_name(self) -> str:
        return f"{self.buffer}{self.part or ''}_map"


def input_map(tile: SharedTile, dtype: DType, sharers: int, l2_promotion: int) -> TensorMap:
    """`dtype` is the one that TMA converts to, which differs from the stored one for tf32."""
    source, box = tile.source, (ROW_BYTES, tile.box_rows // sharers)
    return _tensor_map(source.stored, source.byte_offset, dtype, box, l2_promotion, source.run_time_rows)


def output_map(c: Operand, tile_n: int, run_time_rows: bool, box: tuple[int, int] | None = None) -> TensorMap:
    """The map through which a `StagedStore` writes. A `box` of its own is its bytes a row, and its rows."""
    return _tensor_map(
        c, 0, c.dtype, box or (staging_row_bytes(c.dtype, tile_n), FRAGMENT_ROWS), 0, run_time_rows
    )


def _tensor_map(
    stored: Operand, offset: int, dtype: DType, box: tuple[int, int], promotion: int, run_time_rows: bool
) -> TensorMap:
    # Even the unused stride of a dimension of extent 1 must be a multiple of 16 bytes.
    strides = tuple(round_up(step * dtype.size, VECTOR_BYTES) for step in (stored.pitch, stored.stride))
    row_bytes, rows = box
    return TensorMap(
        buffer=stored.name,
        offset=offset,
        element_type=dtype.tensor_map_type,
        extents=stored.extents[::-1],
        strides=(strides[0], strides[1] or strides[0]),
        box=(row_bytes // dtype.size, rows, 1),
        swizzle_bytes=row_bytes if row_bytes in SWIZZLED_WIDTHS else 0,
        l2_promotion_bytes=promotion,
        run_time_rows=run_time_rows,
    )


def evict_first_policy() -> Expr:
    return ptx_value("createpolicy.fractional.L2::evict_first.b64", "uint64")


def load_box(
    destination: Expr,
    tensor_map: Expr,
    place: Sequence[Expr],
    barrier: Expr,
    sharers: int = 1,
    policy: Expr = None,
) -> None:
    """`place` runs from the innermost dimension. The box lands in all `sharers` blocks of the cluster."""
    instruction, extra = _LOAD, []
    if sharers > 1:
        instruction += ".multicast::cluster"
        extra.append(cast(2**sharers - 1, "uint16"))
    if policy is not None:
        instruction += ".L2::cache_hint"
        extra.append(policy)
    ptx(instruction, destination, tensor_map, *map(i32, place), barrier, *extra)


class TmaLoader:
    """TMA fills in zeros past every edge, so the main loop needs no edge cases.

    `lead` gives, for a matrix of the batch, how many elements before the start of K its first step begins.
    """

    def __init__(
        self,
        thread: Thread,
        stage: Stage,
        loads: Sequence[TmaLoad],
        lead: Callable[[Expr], Expr] = lambda group: 0,
    ) -> None:
        self.thread, self.stage, self.loads, self.lead = thread, stage, loads, lead
        self.policies = {load: evict_first_policy() for load in loads if load.evict_first}

    def boxes(self, load: TmaLoad, tile: Tile, step: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
        """This block's share of a buffer: each box's offset in the stage, and its coordinates."""
        buffer, start = self.stage.buffers[load.buffer], self.stage.offset(load.buffer)
        rows = buffer.box_rows // load.parts
        start += load.part * rows * ROW_BYTES
        first_row = self.thread.block % load.sharers * (rows // load.sharers)
        k = step * buffer.tile_k - self.lead(tile.group)
        row, column = buffer.stored_order((tile.row, tile.column)[load.axis], k)
        group = tile.group if buffer.source.stored.batch > 1 else 0
        for box in range(buffer.boxes):
            coordinates = (column + box * buffer.row_elements, row + first_row, group)
            yield start + box * buffer.box_bytes + first_row * ROW_BYTES, list(map(i32, coordinates))

    def load(self, tile: Tile, step: Expr, stage: Expr, barrier: Expr, only: Sequence[TmaLoad] = ()) -> None:
        for load in only or self.loads:
            tensor_map, policy = self.thread.addresses[load.map_name], self.policies.get(load)
            for offset, coordinates in self.boxes(load, tile, step):
                destination = self.thread.shared + u32(stage * self.stage.byte_count + offset)
                load_box(destination, tensor_map, coordinates, barrier, load.sharers, policy)


@dataclass(frozen=True)
class L2Prefetcher:
    """Requests a loader's boxes into L2.

    That is safe while the previous kernel still writes, because its writes land in L2 too.
    """

    loader: TmaLoader
    tiling: Tiling

    def request_steps(self, tile: Tile, first: Expr, count: Expr) -> None:
        for load in self.loader.loads:
            mine, turns = self._turn(load, tile)
            with strided("step", first + (mine - first) % turns, first + count, turns) as step:
                self._request(load, tile, step)

    def request_step(self, tile: Tile, step: Expr) -> None:
        for load in self.loader.loads:
            mine, turns = self._turn(load, tile)
            with when(turns == 1 or step % turns == mine):
                self._request(load, tile, step)

    def _turn(self, load: TmaLoad, tile: Tile) -> tuple[Expr, int]:
        """Clusters that need the same data at once take turns. Returns this one's turn, and the count."""
        order, clusters, span = self.tiling.order, self.tiling.clusters, self.tiling.span
        down = min(order.group_m, order.rows, clusters)
        sharing = down if load.axis else min(order.columns, clusters // down)
        turns = 1 << sharing.bit_length() - 1
        place = tile.row // span[0] if load.axis else tile.column // span[1]
        return place % turns, turns

    def _request(self, load: TmaLoad, tile: Tile, step: Expr) -> None:
        tensor_map = self.loader.thread.addresses[load.map_name]
        for _, coordinates in self.loader.boxes(load, tile, step):
            ptx("cp.async.bulk.prefetch.tensor.3d.L2.global", tensor_map, *coordinates)
