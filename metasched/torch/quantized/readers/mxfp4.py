"""gpt-oss's MXFP4: blocks of 32 codes in 16 bytes, the even K in the low half of each."""

from collections.abc import Mapping
from typing import Any, ClassVar

from metasched.quantization import pack
from metasched.torch.quantized.readers.common import Layer, nibbles


class Mxfp4:
    marker: ClassVar = {"weight_blocks"}

    def __init__(self, scheme: Mapping[str, Any]) -> None:
        """The format has no settings."""

    def read(self, tensors: dict[str, Any]) -> Layer:
        return pack(
            "mxfp4", nibbles(tensors.pop("weight_blocks")).flatten(1), tensors.pop("weight_scales")
        ), None
