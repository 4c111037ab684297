"""Hopper: a persistent, warp-specialised kernel in which TMA loads and `wgmma` multiplies."""

from metasched.kinds.matmul.spaces.hopper.space import Hopper

__all__ = ["Hopper"]
