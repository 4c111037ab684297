"""How one tensor of a workload lies in memory."""

from dataclasses import dataclass
from typing import Any

from metasched.workload.dtypes import DType


@dataclass(frozen=True)
class Operand:
    """A batch of row-major matrices, as stored. Pitch and stride count elements."""

    name: str
    dtype: DType
    batch: int
    rows: int
    columns: int
    pitch: int
    stride: int
    rank: int  # how many of (batch, rows, columns), from the right, the caller's array has

    @property
    def extents(self) -> tuple[int, int, int]:
        return self.batch, self.rows, self.columns

    @property
    def strides(self) -> tuple[int, int, int]:
        return self.stride, self.pitch, 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.extents[3 - self.rank :]

    @property
    def span(self) -> int:
        """Elements from the first to the last, padding included."""
        return int(self.offset(self.batch - 1, self.rows - 1, self.columns - 1)) + 1

    @property
    def span_bytes(self) -> int:
        return self.span * self.dtype.size

    @property
    def data_bytes(self) -> int:
        return (self.batch if self.stride else 1) * self.rows * self.columns * self.dtype.size

    @property
    def overlaps_itself(self) -> bool:
        """Whether the matrices of the batch are neither one after another nor side by side."""
        stacked = self.stride >= (self.rows - 1) * self.pitch + self.columns
        beside = self.stride >= self.columns and self.pitch >= (self.batch - 1) * self.stride + self.columns
        return self.batch > 1 and not (stacked or beside)

    def offset(self, batch: Any, row: Any, column: Any) -> Any:
        """Works on ints and on TIR expressions. A dimension of extent 1 broadcasts."""
        indices = zip((batch, row, column), self.strides, self.extents, strict=True)
        return sum(index * stride for index, stride, extent in indices if extent > 1)

    def rows_aligned(self, byte_count: int) -> bool:
        """Whether every row starts on a multiple of `byte_count`, given that the first does."""
        steps = zip((self.stride, self.pitch), (self.batch, self.rows), strict=True)
        return all(extent == 1 or step * self.dtype.size % byte_count == 0 for step, extent in steps)
