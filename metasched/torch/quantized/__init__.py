"""Models whose weights stay packed: from published checkpoints, or by rounding an ordinary model."""

from metasched.torch.quantized.experts import QuantizedExperts
from metasched.torch.quantized.layer import QuantizedLinear
from metasched.torch.quantized.loading import load_quantized

__all__ = ["QuantizedExperts", "QuantizedLinear", "load_quantized"]
