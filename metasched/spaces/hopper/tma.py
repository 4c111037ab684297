"""Tensor maps, and the loads that the producer issues through them."""

from collections.abc import Iterator
from dataclasses import replace

from metasched.integers import round_up
from metasched.runtime.artifact import TensorMap
from metasched.spaces.gpu.emit import Expr, Thread, cast, i32, ptx, ptx_value, strided, u32, when
from metasched.spaces.gpu.fragments import FRAGMENT_ROWS, OUTPUT_MAP, staging_row_bytes, tma_can_store
from metasched.spaces.gpu.shared_tile import ROW_BYTES
from metasched.spaces.gpu.tile_order import Origin
from metasched.spaces.gpu.values import VECTOR_BYTES
from metasched.spaces.hopper.plan import Plan
from metasched.workload import DType, Operand

INPUT_MAPS = ("rows_map", "columns_map")
_LOAD = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"


def tensor_maps(plan: Plan) -> dict[str, TensorMap]:
    workload, maps = plan.workload, {}
    for name, tile, sharers in zip(INPUT_MAPS, plan.tiles, plan.sharers, strict=True):
        source, rows = tile.source, tile.box_rows // sharers
        maps[name] = _tensor_map(
            source.stored, source.byte_offset, workload.product_type, ROW_BYTES, rows, plan.l2_promotion
        )
        maps[name] = replace(maps[name], run_time_rows=source.run_time_rows)
    if plan.staging and tma_can_store(workload):
        row_bytes = staging_row_bytes(workload, plan.tile_columns)
        maps[OUTPUT_MAP] = _tensor_map(
            workload.operands["c"], 0, workload.out_type, row_bytes, FRAGMENT_ROWS, 0
        )
        maps[OUTPUT_MAP] = replace(maps[OUTPUT_MAP], run_time_rows=bool(workload.min_m))
    return maps


def _tensor_map(
    stored: Operand, offset: int, dtype: DType, row_bytes: int, rows: int, promotion: int
) -> TensorMap:
    # Even the unused stride of a dimension of extent 1 must be a multiple of 16 bytes.
    strides = tuple(round_up(step * dtype.size, VECTOR_BYTES) for step in (stored.pitch, stored.stride))
    return TensorMap(
        buffer=stored.name,
        offset=offset,
        element_type=dtype.tensor_map_type,
        extents=stored.extents[::-1],
        strides=(strides[0], strides[1] or strides[0]),
        box=(row_bytes // dtype.size, rows, 1),
        swizzle_bytes=row_bytes,
        l2_promotion_bytes=promotion,
    )


def evict_first_policy() -> Expr:
    return ptx_value("createpolicy.fractional.L2::evict_first.b64", "uint64")


class TmaLoader:
    """TMA fills in zeros past every edge, so the main loop needs no edge cases."""

    def __init__(self, plan: Plan, thread: Thread) -> None:
        self.plan, self.thread = plan, thread
        larger = max((0, 1), key=lambda side: plan.tiles[side].source.stored.data_bytes)
        self.policies = {larger: evict_first_policy()} if plan.stream_input else {}

    def _boxes(self, origin: Origin, step: Expr) -> Iterator[tuple[int, Expr, list[Expr]]]:
        """This block's share of a stage: each box's side, offset in the stage, and coordinates."""
        start = 0
        for side, (tile, sharers) in enumerate(zip(self.plan.tiles, self.plan.sharers, strict=True)):
            first_row = self.thread.block % sharers * (tile.box_rows // sharers)
            row, column = tile.stored_order((origin.row, origin.column)[side], step * tile.depth)
            batch = origin.batch if tile.source.stored.batch > 1 else 0
            for box in range(tile.boxes):
                coordinates = (column + box * tile.row_elements, row + first_row, batch)
                yield side, start + box * tile.box_bytes + first_row * ROW_BYTES, list(map(i32, coordinates))
            start += tile.byte_count

    def load(self, origin: Origin, step: Expr, stage: Expr, barrier: Expr) -> None:
        for side, offset, coordinates in self._boxes(origin, step):
            instruction, extra = _LOAD, []
            if (sharers := self.plan.sharers[side]) > 1:
                instruction += ".multicast::cluster"
                extra.append(cast(2**sharers - 1, "uint16"))
            if side in self.policies:
                instruction += ".L2::cache_hint"
                extra.append(self.policies[side])
            destination = self.thread.shared + u32(stage * self.plan.stage_bytes + offset)
            ptx(
                instruction,
                destination,
                self.thread.addresses[INPUT_MAPS[side]],
                *coordinates,
                barrier,
                *extra,
            )

    def _rota(self, origin: Origin, side: int) -> tuple[Expr, int]:
        """Clusters that need a tile at the same time take turns to prefetch it: (mine, of how many)."""
        plan = self.plan
        down = min(plan.group, plan.order.rows, plan.clusters)
        sharing = down if side else min(plan.order.columns, plan.clusters // down)
        turns = 1 << sharing.bit_length() - 1
        place = (
            origin.row // (plan.tile_rows * plan.cluster_rows)
            if side
            else origin.column // (plan.tile_columns * plan.cluster_columns)
        )
        return place % turns, turns

    def _request(self, origin: Origin, side: int, step: Expr) -> None:
        for box_side, _, coordinates in self._boxes(origin, step):
            if box_side == side:
                ptx(
                    "cp.async.bulk.prefetch.tensor.3d.L2.global",
                    self.thread.addresses[INPUT_MAPS[side]],
                    *coordinates,
                )

    def prefetch(self, origin: Origin, first: Expr, count: Expr) -> None:
        """Safe while the previous kernel still writes, because L2 is where its writes land too."""
        for side in (0, 1):
            mine, turns = self._rota(origin, side)
            with strided("step", first + (mine - first) % turns, first + count, turns) as step:
                self._request(origin, side, step)

    def prefetch_step(self, origin: Origin, step: Expr) -> None:
        for side in (0, 1):
            mine, turns = self._rota(origin, side)
            with when(turns == 1 or step % turns == mine):
                self._request(origin, side, step)
