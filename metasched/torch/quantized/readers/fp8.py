"""fp8 as DeepSeek and transformers write it: a scale for each block of 128 x 128, or one for the tensor."""

from collections.abc import Mapping
from typing import Any, ClassVar

from metasched.torch.quantized.readers.common import Layer, fp8_weight, require


class Fp8:
    marker: ClassVar = {"weight_scale_inv", "weight_scale"}

    def __init__(self, scheme: Mapping[str, Any]) -> None:
        self.block = list(scheme.get("weight_block_size") or ())
        require(self.block in ([], [128, 128]), f"fp8 in blocks of {self.block}")

    def read(self, tensors: dict[str, Any]) -> Layer:
        # Despite its name, the "inverse" multiplies the codes.
        scales = tensors.pop("weight_scale" if "weight_scale" in tensors else "weight_scale_inv")
        return fp8_weight(tensors.pop("weight"), scales, bool(self.block)), None
