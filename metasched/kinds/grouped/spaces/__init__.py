"""The design spaces of `GroupedMatmul` and `Experts`."""

from metasched.kinds.grouped.spaces.cpu import (
    CpuGroupedDecode,
    CpuGroupedDot,
    CpuGroupedGradient,
    CpuGroupedOuter,
)
from metasched.spaces.base import Space

SPACES: tuple[Space, ...] = (CpuGroupedDot(), CpuGroupedOuter(), CpuGroupedGradient(), CpuGroupedDecode())
