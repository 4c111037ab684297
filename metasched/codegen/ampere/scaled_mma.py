"""`mma.sync` on fp8 with a scale for each 128 of K."""

from collections.abc import Mapping, Sequence

from tvm import tirx

from metasched.codegen.ampere.mma import WarpMma
from metasched.codegen.emit import Expr, assign, cast, ptx, registers, variable
from metasched.codegen.values import global_address
from metasched.integers import ceil_div
from metasched.workload.quantized import SCALE_BLOCK


class WarpScaledMma(WarpMma):
    """`plain`, with each instruction's sums scaled as they are added up.

    `rows` are the global addresses of the scales of this lane's rows, and `columns` that of the one block of
    weights in which all the warp's columns lie. Each holds `count`. They are read one slab ahead.
    """

    def __init__(self, plain: WarpMma, rows: Sequence[Expr], columns: Expr, first: Expr, count: int) -> None:
        super().__init__(plain.sums, plain.a, plain.b, plain.dtype, plain.k_step, plain.parts)
        self.starts, self.count = [variable("scale_row", each) for each in (*rows, columns)], count
        self.slab, self.ahead = variable("slab", first), registers("ahead", len(self.starts), "float32")
        self._request()

    def _request(self) -> None:
        block = tirx.min(self.slab, self.count - 1)  # a slab past K holds zeros
        for index, start in enumerate(self.starts):
            ptx("ld.global.f32", self.ahead[index], global_address(start, block, 4))
        assign(self.slab, self.slab + 1)

    def multiply(self, addresses: Mapping[str, Expr]) -> None:
        length, last = SCALE_BLOCK // self.k_step, len(self.starts) - 1
        for slab in range(ceil_div(self.parts, length)):
            factors = [variable("factor", self.ahead[row] * self.ahead[last]) for row in range(last)]
            self._request()
            for part in range(slab * length, min((slab + 1) * length, self.parts)):
                self._multiply_scaled(self.read(addresses, part), factors)

    def _multiply_scaled(self, fragments: list[list[Expr]], factors: list[Expr]) -> None:
        blocks, zeros = self.sums.blocks, [cast(0, "float32")] * 4
        for block in range(blocks):
            for group in range(self.sums.groups):
                b, short = (
                    fragments[blocks + group // 2][group % 2 * 2 :][:2],
                    registers("short", 4, "float32"),
                )
                instruction = "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
                ptx(instruction, *(short[index] for index in range(4)), *fragments[block], *b, *zeros)
                for index, total in enumerate(self.sums.places(block, group)):
                    assign(total, total + short[index] * factors[2 * block + index // 2])
