"""NVFP4 and fp8, as NVIDIA's Model Optimizer writes them."""

from collections.abc import Mapping
from typing import Any, ClassVar

from metasched.quantization import pack
from metasched.torch.quantized.readers.common import Layer, fp8_weight, nibbles, require


class ModelOpt:
    marker: ClassVar = {"weight_scale"}

    def __init__(self, scheme: Mapping[str, Any]) -> None:
        self.algorithm = scheme.get("quantization", scheme).get("quant_algo")
        known = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")
        require(self.algorithm in known, f"Model Optimizer's {self.algorithm}")

    def read(self, tensors: dict[str, Any]) -> Layer:
        codes, scales = tensors.pop("weight"), tensors.pop("weight_scale")
        if "NVFP4" not in self.algorithm:
            return fp8_weight(codes, scales, in_blocks=False), None
        return pack("nvfp4", nibbles(codes), scales, global_scale=tensors.pop("weight_scale_2")), None
