"""From a consumer's sums to its part of a product's output: the bias, and then the gate."""

from collections.abc import Sequence
from functools import partial

from tvm import tirx

from metasched.codegen.emit import Expr, Thread, variable
from metasched.codegen.fragments import FRAGMENT_ROWS, Fragments
from metasched.codegen.grouped_scheduler import from_lane
from metasched.codegen.hopper.pipeline import WGMMA_ROWS
from metasched.codegen.hopper.run_store import Results
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.values import GpuMath, global_address, load_words, unpack, wide
from metasched.kinds.grouped.gating import gated
from metasched.kinds.grouped.spaces.hopper.plan import Product
from metasched.workload import DTYPES, Operand

Pair = Sequence[Expr]


def first_weight_row(product: Product, tile: Tile, block: Expr) -> Expr:
    """That of a tile's `block`-th 64 rows. Paired blocks take the gate's rows and up's in turn."""
    if product.paired:
        return tirx.truncdiv(tile.row, 2) + block // 2 * WGMMA_ROWS + block % 2 * (product.n // 2)
    return tile.row + block * WGMMA_ROWS


class TileEpilogue:
    """Made before the main loop, which then hides the loads of the bias."""

    def __init__(self, product: Product, thread: Thread, tile: Tile, first_block: Expr, blocks: int) -> None:
        self.product, self.thread, self.tile, self.blocks = product, thread, tile, blocks
        self.first, own = (
            tile.row + first_block * WGMMA_ROWS,
            thread.warp % 4 * FRAGMENT_ROWS + thread.lane // 4,
        )
        # This lane's rows of the weights. Past the last it is read again, for sums that are never stored.
        self.weight_rows = [
            tirx.min(first_weight_row(product, tile, first_block + block) + own + lower, product.n - 1)
            for block in range(blocks)
            for lower in (0, 8)
        ]
        self.biases = [self.load(product.bias, row) for row in self.weight_rows] if product.bias else []

    def load(self, operand: Operand, column: Expr) -> Expr:
        """An element of an operand that has a row for each group, in float32."""
        offset = wide(self.tile.group) * (operand.span // self.product.workload.group_count) + wide(column)
        at = global_address(self.thread.addresses[operand.name], offset, operand.dtype.size)
        return unpack(load_words("global", at, operand.dtype.size), operand.dtype, 1)[0]

    def finished(self, sums: Fragments, group: Expr) -> list[list[Expr]]:
        """This lane's pair in each of its rows, for a group of 8 columns, before any gate."""
        pairs = sums.runs(group)
        if not self.biases:
            return pairs
        return [[each + bias for each in pair] for pair, bias in zip(pairs, self.biases, strict=True)]

    def results(self, sums: Fragments) -> Results:
        product, warp, plain = self.product, self.thread.warp % 4, partial(self.finished, sums)

        def paired(group: Expr) -> list[list[Expr]]:
            pairs = plain(group)
            return [self._gated(pairs[at], pairs[at + 2]) for at in range(len(pairs)) if at % 4 < 2]

        def interleaved(group: Expr) -> list[list[Expr]]:
            pairs = plain(group)
            return [self._gated(*self._parted(*pairs[at : at + 2])) for at in range(0, len(pairs), 2)]

        columns = [
            block * WGMMA_ROWS + warp * FRAGMENT_ROWS + lower
            for block in range(self.blocks)
            for lower in (0, 8)
        ]
        if not product.gate:
            return Results(self.first, self.blocks * WGMMA_ROWS, columns, plain)
        first, width = tirx.truncdiv(self.first, 2), self.blocks * WGMMA_ROWS // 2
        if product.paired:
            return Results(first, width, columns[: self.blocks], paired)
        return Results(
            first, width, [block * WGMMA_ROWS // 2 + warp * 8 for block in range(self.blocks)], interleaved
        )

    def _gated(self, gates: Pair, ups: Pair) -> list[Expr]:
        assert self.product.gate
        functions = GpuMath(DTYPES["float32"])
        return [
            functions.named(gated(self.product.gate, functions, functions.named(g), functions.named(up)))
            for g, up in zip(gates, ups, strict=True)
        ]

    def _parted(self, upper: Pair, lower: Pair) -> tuple[Pair, Pair]:
        """Gives the lanes of row r a fragment's rows 2r and 2r + 1, which are a gate and its up."""
        lane = self.thread.lane
        even, early, gates, ups = lane // 4 % 2 == 0, lane < 16, [], []
        holder = lane % 16 // 4 * 8 + lane % 4  # of the gate; up's is four lanes on
        for above, below in zip(upper, lower, strict=True):
            # A lane sends one value at a time, so the later half of the warp gets its up first.
            one = from_lane(tirx.Select(even, above, below), holder + lane // 16 * 4)
            other = from_lane(tirx.Select(even, below, above), holder + 4 - lane // 16 * 4)
            gates.append(variable("gate", tirx.Select(early, one, other)))
            ups.append(variable("up", tirx.Select(early, other, one)))
        return gates, ups
