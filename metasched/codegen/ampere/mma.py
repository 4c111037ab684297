"""A warp's share of a tile on the tensor cores, with `mma.sync`."""

from collections.abc import Mapping
from typing import Protocol

from metasched.codegen.emit import Expr, assign, cast, ptx, registers, u32, variable
from metasched.codegen.fragments import FRAGMENT_ROWS, Fragments
from metasched.codegen.shared_tile import SharedTile
from metasched.codegen.values import VECTOR_BYTES, load_words, unpack
from metasched.workload import DType


class FragmentReader(Protocol):
    """Brings an operand into registers, and transforms it there into what the instruction takes."""

    def read(self, addresses: Mapping[str, Expr], mn: int, part: int) -> list[Expr]:
        """The 16 rows of A, or columns of B, from `mn` on, for the `part`-th instruction along K."""
        ...


class MatrixReader:
    """Reads elements of 8, 16 or 32 bits with `ldmatrix`. `axis` is 0 for A, and 1 for B."""

    def __init__(self, buffer: str, tile: SharedTile, axis: int, first: Expr, lane: Expr) -> None:
        self.buffer, self.tile = buffer, tile
        # Eight lanes point at the rows of each of four matrices, which A and B order differently.
        odd, upper = lane // 8 % 2, lane // 16
        second_mn, second_k = (upper, odd) if axis else (odd, upper)
        row, column = tile.stored_order(lane % 8, 0)
        mn, k = second_mn * 8 + row, second_k * (VECTOR_BYTES // tile.source.size) + column
        self.place = variable("place", u32(tile.offset(first + mn, k)))

    def read(self, addresses: Mapping[str, Expr], mn: int, part: int) -> list[Expr]:
        tile, array = self.tile, registers("matrices", 4, "uint32")
        words = [array[index] for index in range(4)]
        at = tile.moved(addresses[self.buffer] + self.place, mn, part * 2 * VECTOR_BYTES // tile.source.size)
        ptx(f"ldmatrix.sync.aligned.m8n8.x4{'' if tile.source.k_major else '.trans'}.shared.b16", *words, at)
        return words


class DoubleReader:
    """Reads float64. A and B may take K in any order if they agree, so a lane takes two neighbours."""

    def __init__(self, buffer: str, tile: SharedTile, k_step: int, first: Expr, lane: Expr) -> None:
        self.buffer, self.tile, self.k_step = buffer, tile, k_step
        quad = lane % 4
        # Pairs 0, 3, 5 and 6 meet no bank twice, whichever way an input is stored; 1, 2, 4 and 7 follow.
        pair = 2 * quad + ((quad ^ (quad >> 1)) & 1)
        self.place = variable("place", u32(tile.offset(first + lane // 4, 2 * pair)))

    def read(self, addresses: Mapping[str, Expr], mn: int, part: int) -> list[Expr]:
        """For each k, the element of the first eight rows and that of the second."""
        start, values = addresses[self.buffer] + self.place, []
        for pair in range(part * self.k_step // 8, (part + 1) * self.k_step // 8):
            halves = [self._read_pair(start, mn + rows, pair) for rows in (0, 8)]
            values += [half[k] for k in (0, 1) for half in halves]
        return values

    def _read_pair(self, start: Expr, mn: int, pair: int) -> list[Expr]:
        tile, dtype = self.tile, self.tile.source.stored.dtype
        slab, second = divmod(pair, 2)

        def at(k: int) -> Expr:
            return tile.moved(start ^ u32(tile.offset(0, 2 * second + k)), mn, slab * tile.row_elements)

        if tile.source.k_major:
            return unpack(load_words("shared", at(0), VECTOR_BYTES), dtype, 2)
        return [unpack(load_words("shared", at(k), dtype.size), dtype, 1)[0] for k in (0, 1)]


def cleared_sums(dtype: DType, rows: int, columns: int) -> Fragments:
    """The accumulators of a warp's `rows` by `columns`."""
    sums = Fragments.allocate("sums", dtype.accumulator.name, rows // FRAGMENT_ROWS, columns, FRAGMENT_ROWS)
    sums.clear()
    return sums


class WarpMma:
    """Adds the product of `a` and `b` to `sums`, in `parts` instructions of `k_step` along K a stage."""

    def __init__(
        self, sums: Fragments, a: FragmentReader, b: FragmentReader, dtype: DType, k_step: int, parts: int
    ) -> None:
        self.sums, self.a, self.b = sums, a, b
        self.dtype, self.k_step, self.parts = dtype, k_step, parts

    def read(self, addresses: Mapping[str, Expr], part: int) -> list[list[Expr]]:
        """The registers of each 16 rows of A, then of each 16 columns of B."""
        return [
            reader.read(addresses, index * FRAGMENT_ROWS, part)
            for reader, count in ((self.a, self.sums.blocks), (self.b, self.sums.groups // 2))
            for index in range(count)
        ]

    def multiply(self, addresses: Mapping[str, Expr]) -> None:
        for part in range(self.parts):
            self.multiply_fragments(self.read(addresses, part))

    def multiply_fragments(self, fragments: list[list[Expr]]) -> None:
        blocks = self.sums.blocks
        for block, a in enumerate(fragments[:blocks]):
            # Going back and forth, neighbouring instructions always share an operand.
            for group in range(self.sums.groups)[:: -1 if block % 2 else 1]:
                b, half = fragments[blocks + group // 2], group % 2
                eight = b[half::2] if self.dtype.size == 8 else b[2 * half : 2 * half + 2]
                self._mma(self.sums.places(block, group), a, eight)

    def _mma(self, sums: list[Expr], a: list[Expr], b: list[Expr]) -> None:
        wide, narrow = self.dtype.accumulator.ptx, self.dtype.ptx
        instruction = f"mma.sync.aligned.m16n8k{self.k_step}.row.col.{wide}.{narrow}.{narrow}.{wide}"
        if not self.dtype.scaled:
            ptx(instruction, *sums, *a, *b, *sums)
            return
        # Tensor cores keep about 14 bits of an fp8 sum, so each instruction's is added up on the CUDA cores.
        recent = registers("recent", 4, "float32")
        ptx(instruction, *(recent[index] for index in range(4)), *a, *b, *[cast(0, "float32")] * 4)
        for index, total in enumerate(sums):
            assign(total, total + recent[index])


class WarpSmallDoubleMma(WarpMma):
    """Before sm_90, the only instruction for float64 is 8 x 8 x 4."""

    def _mma(self, sums: list[Expr], a: list[Expr], b: list[Expr]) -> None:
        for k, factor in enumerate(b):
            for rows, pair in enumerate((sums[:2], sums[2:])):
                ptx("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64", *pair, a[2 * k + rows], factor, *pair)
