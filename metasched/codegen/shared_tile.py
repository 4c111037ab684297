"""How the inputs of one pipeline stage lie in shared memory."""

from collections.abc import Mapping
from dataclasses import dataclass

from metasched.codegen.emit import Expr, u32
from metasched.codegen.inputs import Input
from metasched.integers import ceil_div

# A row of the widest swizzle, and one pass over the 32 banks.
ROW_BYTES = 128
SWIZZLED_WIDTHS = (ROW_BYTES, 64, 32)
_SWIZZLED_BITS = 0x70


def swizzle(offset: Expr, row_bytes: int = ROW_BYTES) -> Expr:
    """TMA's and wgmma's pattern: eight rows of one column fall into eight different groups of banks."""
    return offset ^ ((offset >> 3) & (row_bytes - 16))


@dataclass(frozen=True)
class SharedTile:
    """`extent` rows of M or N by `tile_k` elements of K, cut into boxes that are 128 bytes wide.

    A box's rows run the way the input is stored, so that loading never transposes.
    """

    source: Input
    extent: int
    tile_k: int
    swizzled: bool = True

    @property
    def k_major(self) -> bool:
        """Whether neighbours in shared memory are neighbours along K."""
        return self.source.k_major

    @property
    def row_elements(self) -> int:
        return ROW_BYTES // self.source.size

    @property
    def boxes(self) -> int:
        return ceil_div(self.tile_k if self.source.k_major else self.extent, self.row_elements)

    @property
    def box_rows(self) -> int:
        return self.extent if self.source.k_major else self.tile_k

    @property
    def box_bytes(self) -> int:
        return self.box_rows * ROW_BYTES

    @property
    def byte_count(self) -> int:
        return self.boxes * self.box_bytes

    def stored_order(self, mn: Expr, k: Expr) -> tuple[Expr, Expr]:
        """Orders two coordinates as the input's stored row and column."""
        return (mn, k) if self.source.k_major else (k, mn)

    def unswizzled_offset(self, mn: Expr, k: Expr) -> Expr:
        row, column = self.stored_order(mn, k)
        box, place = column // self.row_elements, column % self.row_elements
        return box * self.box_bytes + row * ROW_BYTES + place * self.source.size

    def offset(self, mn: Expr, k: Expr) -> Expr:
        plain = self.unswizzled_offset(mn, k)
        return swizzle(plain) if self.swizzled else plain

    def moved(self, address: Expr, mn: Expr, k: Expr) -> Expr:
        """The address `mn` and `k` further on, in one XOR at most.

        The swizzle is linear over bits, so this holds when the move and the start share no bits.
        """
        step = self.offset(mn, k)
        if not self.swizzled:
            return address + u32(step)
        return (address ^ u32(step & _SWIZZLED_BITS)) + u32(step & ~_SWIZZLED_BITS)


@dataclass(frozen=True)
class TransposedTile(SharedTile):
    """A tile of an input that is stored along K, kept with one row for each k.

    Rows are padded by 16 bytes, so that eight values of k fall into eight different groups of banks.
    """

    swizzled: bool = False

    @property
    def k_major(self) -> bool:
        return False

    @property
    def pitch_bytes(self) -> int:
        return self.extent * self.source.size + 16

    @property
    def byte_count(self) -> int:
        return self.tile_k * self.pitch_bytes

    def unswizzled_offset(self, mn: Expr, k: Expr) -> Expr:
        return k * self.pitch_bytes + mn * self.source.size


@dataclass(frozen=True)
class Stage:
    """One step's buffers by name, which follow each other in shared memory."""

    buffers: Mapping[str, SharedTile]

    @property
    def byte_count(self) -> int:
        return sum(tile.byte_count for tile in self.buffers.values())

    def offset(self, name: str) -> int:
        earlier = list(self.buffers.values())[: list(self.buffers).index(name)]
        return sum(tile.byte_count for tile in earlier)
