"""A warp's share of a tile on the tensor cores, with `mma.sync`."""

from metasched.integers import ceil_div
from metasched.spaces.async_copy.plan import Plan
from metasched.spaces.gpu.emit import Expr, Thread, ptx, registers, sync_block, u32, variable
from metasched.spaces.gpu.fragments import (
    FRAGMENT_COLUMNS,
    FRAGMENT_ROWS,
    Fragments,
    StagedStore,
    store_directly,
)
from metasched.spaces.gpu.output import Output
from metasched.spaces.gpu.shared_tile import SharedTile
from metasched.spaces.gpu.tile_order import Origin
from metasched.spaces.gpu.values import VECTOR_BYTES, load_words, unpack


class WarpMma:
    """For 8, 16 and 32 bits, whose fragments `ldmatrix` loads."""

    def __init__(self, plan: Plan, thread: Thread, corner: tuple[Expr, Expr]) -> None:
        self.plan, self.thread = plan, thread
        self.sums = Fragments.allocate(
            "sums",
            plan.workload.accumulator.name,
            plan.warp_rows // FRAGMENT_ROWS,
            plan.warp_columns,
            FRAGMENT_ROWS,
        )
        self.sums.clear()
        self.places = [
            variable("place", u32(tile.offset(corner[side] + mn, k)))
            for side, tile in enumerate(plan.tiles)
            for mn, k in [self._lane_place(side, tile)]
        ]

    def _lane_place(self, side: int, tile: SharedTile) -> tuple[Expr, Expr]:
        """Eight lanes point at the rows of each of four matrices, which A and B order differently."""
        lane = self.thread.lane
        odd, upper = lane // 8 % 2, lane // 16
        second_mn, second_k = (odd, upper) if side == 0 else (upper, odd)
        row, column = tile.stored_order(lane % 8, 0)
        return second_mn * 8 + row, second_k * (VECTOR_BYTES // tile.source.size) + column

    def multiply(self, memories: list[Expr]) -> None:
        plan, dtype = self.plan, self.plan.workload.product_type
        k_step, total = 2 * VECTOR_BYTES // dtype.size, dtype.accumulator.ptx
        instruction = f"mma.sync.aligned.m16n8k{k_step}.row.col.{total}.{dtype.ptx}.{dtype.ptx}.{total}"
        starts = [
            variable("start", memory + place) for memory, place in zip(memories, self.places, strict=True)
        ]
        for part in range(ceil_div(min(plan.tiles[0].depth, plan.workload.k), k_step)):
            left, right = (
                [_load_matrices(tile, tile.moved(start, mn, part * k_step)) for mn in range(0, extent, 16)]
                for tile, start, extent in zip(
                    plan.tiles, starts, (plan.warp_rows, plan.warp_columns), strict=True
                )
            )
            for block, a in enumerate(left):
                for group in range(self.sums.groups):
                    sums, first = self.sums.places(block, group), group % 2 * 2
                    ptx(instruction, *sums, *a, *right[group // 2][first : first + 2], *sums)

    def store(self, output: Output, origin: Origin) -> None:
        finished = self.sums.finished(output, origin)
        if not self.plan.staging:
            store_directly(finished, output, origin)
            return
        sync_block()  # the staging buffers lie over the stages
        StagedStore(output, self.thread.shared, self.plan.warp_columns, 1, hopper=False).store(
            finished, origin
        )


def _load_matrices(tile: SharedTile, address: Expr) -> list[Expr]:
    array = registers("matrices", 4, "uint32")
    words = [array[index] for index in range(4)]
    ptx(f"ldmatrix.sync.aligned.m8n8.x4{'' if tile.source.k_major else '.trans'}.shared.b16", *words, address)
    return words


class WarpDoubleMma(WarpMma):
    """For float64. Any order of K gives the same sum, so each lane takes two neighbouring elements."""

    def _lane_place(self, side: int, tile: SharedTile) -> tuple[Expr, Expr]:
        quad = self.thread.lane % 4
        # Pairs 0, 3, 5 and 6 meet no bank twice, whichever way an input is stored; 1, 2, 4 and 7 follow.
        pair = 2 * quad + ((quad ^ (quad >> 1)) & 1)
        return self.thread.lane // 4, 2 * pair

    def multiply(self, memories: list[Expr]) -> None:
        plan = self.plan
        starts = [
            variable("start", memory + place) for memory, place in zip(memories, self.places, strict=True)
        ]
        for part in (0, 1):
            left, right = (
                [self._load_pair(tile, start, mn, part) for mn in range(0, extent, FRAGMENT_COLUMNS)]
                for tile, start, extent in zip(
                    plan.tiles, starts, (plan.warp_rows, plan.warp_columns), strict=True
                )
            )
            for block in range(self.sums.blocks):
                for group, b in enumerate(right):
                    self._mma(self.sums.places(block, group), left[2 * block], left[2 * block + 1], b)

    def _load_pair(self, tile: SharedTile, start: Expr, mn: int, part: int) -> list[Expr]:
        dtype = self.plan.workload.in_type

        def at(k: int) -> Expr:
            return tile.moved(start ^ u32(tile.offset(0, k)), mn, 0)

        if tile.source.k_major:
            return unpack(load_words("shared", at(2 * part), VECTOR_BYTES), dtype, 2)
        return [unpack(load_words("shared", at(2 * part + k), dtype.size), dtype, 1)[0] for k in (0, 1)]

    def _mma(self, sums: list[Expr], upper: list[Expr], lower: list[Expr], b: list[Expr]) -> None:
        if self.plan.target.sm >= 90:
            a = (upper[0], lower[0], upper[1], lower[1])
            ptx("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64", *sums, *a, *b, *sums)
            return
        for k in (0, 1):  # before sm_90 the only shape is 8 x 8 x 4
            for half, a_row in ((sums[:2], upper), (sums[2:], lower)):
                ptx("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64", *half, a_row[k], b[k], *half)
