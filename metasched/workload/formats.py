"""The formats of quantised weights, and the sizes of their packing. To add a format, add a row."""

from dataclasses import dataclass
from typing import Any, Literal

from metasched.errors import InputError
from metasched.integers import ceil_div, round_up

# Stored weights carry this number. A release that packs differently takes the next, and still reads this.
PACKING_VERSION = 1
TILE_ROWS = 16  # the rows of a tensor-core instruction's A operand
_LINE_WORDS = 32  # tiles start on cache lines, so a warp's load touches as few as possible

Code = Literal["uint4", "int8", "e4m3", "e2m1"]
# `affine` is a float32 whose lowest four bits hold the zero point. That keeps any 16-bit scale exactly.
Scale = Literal["affine", "float32", "e8m0", "e4m3"]


@dataclass(frozen=True)
class WeightFormat:
    """A weight is its code's value, less its zero point, times its group's scale and its row's."""

    name: str
    code: Code
    group: int = 0  # the weights along K that share a scale; 0 where only rows have scales
    scale: Scale | None = None  # how a group's scale is stored
    block_rows: int = 1  # the rows that share it
    row_scales: bool = False  # each row has a float32 factor

    @property
    def bits(self) -> int:
        return 4 if self.code in ("uint4", "e2m1") else 8

    @property
    def scale_bytes(self) -> int:
        return {None: 0, "e8m0": 1, "e4m3": 1}.get(self.scale, 4)

    @property
    def step(self) -> int:
        """K is packed in steps of whole groups. 64 codes of four bits give each lane one 16-byte load."""
        return max(64, self.group)

    @property
    def step_groups(self) -> int:
        return self.step // self.group if self.group else 0

    @property
    def step_words(self) -> int:
        """The codes of one tile and step."""
        return TILE_ROWS * self.step * self.bits // 32

    @property
    def step_scale_words(self) -> int:
        """Their scales. A tile lies inside one block of rows, whose scale it stores once."""
        return self.step_groups * self.scale_bytes * (TILE_ROWS if self.block_rows == 1 else 1) // 4


FORMATS = {
    row.name: row
    for row in (
        WeightFormat("int4:g32", "uint4", 32, "affine"),
        WeightFormat("int4:g64", "uint4", 64, "affine"),
        WeightFormat("int4:g128", "uint4", 128, "affine"),
        WeightFormat("int8", "int8", row_scales=True),
        WeightFormat("fp8", "e4m3", row_scales=True),
        WeightFormat("fp8:b128", "e4m3", 128, "float32", block_rows=128),
        WeightFormat("mxfp4", "e2m1", 32, "e8m0"),
        WeightFormat("nvfp4", "e2m1", 16, "e4m3", row_scales=True),
    )
}


def format_of(name: Any) -> WeightFormat:
    if found := FORMATS.get(str(name).strip().lower()):
        return found
    raise InputError(f"unknown weight format {name!r}; use one of {', '.join(FORMATS)}")


@dataclass(frozen=True)
class Packing:
    """Where the parts of [N,K] weights lie: 32-bit words, one row of them for each tile of 16 rows.

    A tile holds its codes, step after step; then its rows' scales; then its groups', step after step.
    `quantization/layout.py` has the order inside a step.
    """

    format: WeightFormat
    n: int
    k: int

    def __post_init__(self) -> None:
        # Blocks may be cut short at the edges, as they are in published checkpoints.
        if (group := self.format.group) and self.format.block_rows == 1 and self.k % group:
            raise InputError(
                f"{self.format.name} has one scale for each {group} of K, so K must be a multiple of "
                f"{group}, and {self.k} is not"
            )

    def __str__(self) -> str:
        return f"{self.format.name} [{self.n}, {self.k}]"

    @property
    def tiles(self) -> int:
        return ceil_div(self.n, TILE_ROWS)

    @property
    def steps(self) -> int:
        return ceil_div(self.k, self.format.step)

    @property
    def row_scales_at(self) -> int:
        return self.steps * self.format.step_words

    @property
    def scales_at(self) -> int:
        return self.row_scales_at + TILE_ROWS * self.format.row_scales

    @property
    def scales_end(self) -> int:
        return self.scales_at + self.steps * self.format.step_scale_words

    @property
    def tile_words(self) -> int:
        return round_up(self.scales_end, _LINE_WORDS)

    @property
    def scales_shape(self) -> tuple[int, ...]:
        """That of the scales which `pack` takes."""
        group, rows = self.format.group, self.format.block_rows
        return (ceil_div(self.n, rows), ceil_div(self.k, group)) if group else (self.n,)
