"""A warp's share of a tile on the tensor cores, with `mma.sync`."""

from metasched.integers import ceil_div
from metasched.spaces.async_copy.plan import Plan
from metasched.spaces.gpu.emit import Expr, Thread, ptx, registers, sync_block, u32, variable
from metasched.spaces.gpu.fragments import (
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

    @property
    def k_step(self) -> int:
        return 2 * VECTOR_BYTES // self.plan.workload.in_type.size

    @property
    def parts(self) -> int:
        """Instructions along K in a stage."""
        return ceil_div(min(self.plan.tiles[0].depth, self.plan.workload.k), self.k_step)

    def read(self, memories: list[Expr], part: int) -> list[list[Expr]]:
        """The registers of each 16 rows of A, then of each 16 columns of B."""
        extents = (self.plan.warp_rows, self.plan.warp_columns)
        return [
            self._read_sixteen(tile, memory + place, mn, part)
            for tile, memory, place, extent in zip(
                self.plan.tiles, memories, self.places, extents, strict=True
            )
            for mn in range(0, extent, FRAGMENT_ROWS)
        ]

    def _read_sixteen(self, tile: SharedTile, start: Expr, mn: int, part: int) -> list[Expr]:
        array = registers("matrices", 4, "uint32")
        words = [array[index] for index in range(4)]
        instruction = f"ldmatrix.sync.aligned.m8n8.x4{'' if tile.source.k_major else '.trans'}.shared.b16"
        ptx(instruction, *words, tile.moved(start, mn, part * self.k_step))
        return words

    def multiply_fragments(self, fragments: list[list[Expr]]) -> None:
        blocks = self.sums.blocks
        for block, a in enumerate(fragments[:blocks]):
            # Back and forth, so that neighbouring instructions always share an operand.
            for group in range(self.sums.groups)[:: -1 if block % 2 else 1]:
                self._mma(self.sums.places(block, group), a, fragments[blocks + group // 2], group % 2)

    def _mma(self, sums: list[Expr], a: list[Expr], b: list[Expr], half: int) -> None:
        dtype = self.plan.workload.product_type
        types = f"{dtype.accumulator.ptx}.{dtype.ptx}.{dtype.ptx}.{dtype.accumulator.ptx}"
        ptx(
            f"mma.sync.aligned.m16n8k{self.k_step}.row.col.{types}",
            *sums,
            *a,
            *b[2 * half : 2 * half + 2],
            *sums,
        )

    def multiply(self, memories: list[Expr]) -> None:
        for part in range(self.parts):
            self.multiply_fragments(self.read(memories, part))

    def store(self, output: Output, origin: Origin) -> None:
        finished = self.sums.finished(output, origin)
        if not self.plan.staging:
            store_directly(finished, output, origin)
            return
        sync_block()  # the staging buffers lie over the stages
        StagedStore(output, self.thread.shared, self.plan.warp_columns, 1, hopper=False).store(
            finished, origin
        )


class WarpDoubleMma(WarpMma):
    """For float64. Any order of K gives the same sum, so each lane takes two neighbouring elements."""

    def _lane_place(self, side: int, tile: SharedTile) -> tuple[Expr, Expr]:
        quad = self.thread.lane % 4
        # Pairs 0, 3, 5 and 6 meet no bank twice, whichever way an input is stored; 1, 2, 4 and 7 follow.
        pair = 2 * quad + ((quad ^ (quad >> 1)) & 1)
        return self.thread.lane // 4, 2 * pair

    @property
    def k_step(self) -> int:
        return 16 if self.plan.long_k else 8

    @property
    def parts(self) -> int:
        return self.plan.tiles[0].depth // self.k_step  # all of them, since each takes K from the whole slab

    def _read_sixteen(self, tile: SharedTile, start: Expr, mn: int, part: int) -> list[Expr]:
        """For each k, the element of the first eight rows and that of the second."""
        values = []
        for pair in range(part * self.k_step // 8, (part + 1) * self.k_step // 8):
            halves = [self._read_pair(tile, start, mn + rows, pair) for rows in (0, 8)]
            values += [half[k] for k in (0, 1) for half in halves]
        return values

    def _read_pair(self, tile: SharedTile, start: Expr, mn: int, pair: int) -> list[Expr]:
        dtype = self.plan.workload.in_type
        slab, second = divmod(pair, 2)

        def at(k: int) -> Expr:
            return tile.moved(start ^ u32(tile.offset(0, 2 * second + k)), mn, slab * tile.row_elements)

        if tile.source.k_major:
            return unpack(load_words("shared", at(0), VECTOR_BYTES), dtype, 2)
        return [unpack(load_words("shared", at(k), dtype.size), dtype, 1)[0] for k in (0, 1)]

    def _mma(self, sums: list[Expr], a: list[Expr], b: list[Expr], half: int) -> None:
        if self.plan.target.sm >= 90:
            ptx(
                f"mma.sync.aligned.m16n8k{self.k_step}.row.col.f64.f64.f64.f64", *sums, *a, *b[half::2], *sums
            )
            return
        for k, factor in enumerate(b[half::2]):  # before sm_90 the only shape is 8 x 8 x 4
            for rows, pair in enumerate((sums[:2], sums[2:])):
                ptx("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64", *pair, a[2 * k + rows], factor, *pair)
