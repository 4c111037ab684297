"""The design spaces of `GroupedMatmul` and `Experts`."""

from metasched.kinds.grouped.spaces.cpu import (
    CpuGroupedDecode,
    CpuGroupedDot,
    CpuGroupedGradient,
    CpuGroupedOuter,
)
from metasched.kinds.grouped.spaces.hopper import HOPPER_SPACES
from metasched.kinds.grouped.spaces.mma.gradient import GroupedGradient
from metasched.kinds.grouped.spaces.mma.space import GroupedCudaCores, GroupedMma
from metasched.spaces.base import Space

SPACES: tuple[Space, ...] = (
    CpuGroupedDot(),
    CpuGroupedOuter(),
    CpuGroupedGradient(),
    CpuGroupedDecode(),
    *HOPPER_SPACES,
    GroupedMma(),
    GroupedCudaCores(),
    GroupedGradient(),
)
