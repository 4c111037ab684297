"""Quantised weights on the host: packing them, reading them back, and rounding ordinary ones."""

from metasched.quantization.rounding import quantize
from metasched.quantization.weight import PackedWeight, pack

__all__ = ["PackedWeight", "pack", "quantize"]
