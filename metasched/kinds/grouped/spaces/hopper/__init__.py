"""Grouped products on Hopper: persistent, warp-specialised kernels of TMA's loads and `wgmma`."""

from metasched.kinds.grouped.spaces.hopper.gradient_space import HopperGroupedGradient
from metasched.kinds.grouped.spaces.hopper.packed import HopperGroupedPacked
from metasched.kinds.grouped.spaces.hopper.scaled import HopperGroupedFp8, HopperGroupedScaled
from metasched.kinds.grouped.spaces.hopper.space import HopperGrouped

HOPPER_SPACES = (
    HopperGrouped(),
    HopperGroupedGradient(),
    HopperGroupedPacked(),
    HopperGroupedFp8(),
    HopperGroupedScaled(),
)
