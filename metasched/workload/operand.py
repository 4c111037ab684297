"""One operand of a workload: what it is for, how the caller passes it, and how it lies in memory."""

import math
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from typing import Any, Literal, Self

from metasched.integers import ceil_div
from metasched.workload.dtypes import DType
from metasched.workload.formats import Packing

ROWS = "m"  # the run-time extent of a kernel for a range of M


class OperandRole(StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    IN_PLACE = "in-place"  # an output whose earlier contents the kernel reads
    SCALE = "scale"  # factors of the result. A single one is 1 unless the caller gives it
    INDEX = "index"  # integers that may say where to read or write
    SCALAR = "scalar"  # a number, which kernels take by address like any other operand


@dataclass(frozen=True)
class Operand:
    """A batch of row-major matrices, as stored. Pitch and stride count elements."""

    name: str  # in kernels
    dtype: DType
    batch: int
    rows: int
    columns: int
    pitch: int
    stride: int
    rank: int  # how many of (batch, rows, columns), from the right, the caller's array has
    _: KW_ONLY
    role: OperandRole = OperandRole.INPUT
    passed_by: Literal["position", "keyword", "out"] = "position"
    alias: str | None = None  # what callers know it as, if not by its name
    batch_shape: tuple[int, ...] = ()  # above rank 3, the dimensions that make up the batch
    run_time_rows: str | None = None  # the extent that gives its rows in each call; `rows` is the most
    transposed: bool = False
    partly_written: bool = False  # so a new output must be cleared first
    widens: tuple[str, ...] = ()  # narrower dtypes that a caller may pass, which are copied
    packed: Packing | None = None  # the quantised weights that its words hold

    @classmethod
    def dense(cls, name: str, dtype: DType, shape: tuple[int, ...], **details: Any) -> Self:
        *outer, rows, columns = (1, 1, *shape)[-max(2, len(shape)) :]
        sizes = math.prod(outer), rows, columns, columns, rows * columns, len(shape)
        return cls(name, dtype, *sizes, batch_shape=tuple(outer) if len(outer) > 1 else (), **details)

    @property
    def label(self) -> str:
        return self.alias or self.name

    @property
    def written(self) -> bool:
        return self.role in (OperandRole.OUTPUT, OperandRole.IN_PLACE)

    @property
    def bits(self) -> int:
        """The width of one element."""
        return self.dtype.bits

    @property
    def extents(self) -> tuple[int, int, int]:
        return self.batch, self.rows, self.columns

    @property
    def strides(self) -> tuple[int, int, int]:
        return self.stride, self.pitch, 1

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the caller's array."""
        if self.batch_shape:
            return (*self.batch_shape, self.rows, self.columns)
        return self.extents[3 - self.rank :]

    @property
    def steps(self) -> tuple[int, ...]:
        """The stride of each dimension of `shape`."""
        outer = self.batch_shape or (self.batch,)
        between = [self.stride * math.prod(outer[axis + 1 :]) for axis in range(len(outer))]
        return (*between, self.pitch, 1)[len(between) + 2 - self.rank :]

    @property
    def span(self) -> int:
        """Elements from the first to the last, padding included."""
        return int(self.offset(self.batch - 1, self.rows - 1, self.columns - 1)) + 1

    @property
    def span_bytes(self) -> int:
        return ceil_div(self.span * self.bits, 8)

    @property
    def data_bytes(self) -> int:
        return ceil_div((self.batch if self.stride else 1) * self.rows * self.columns * self.bits, 8)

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
        return all(extent == 1 or step * self.bits % (8 * byte_count) == 0 for step, extent in steps)
