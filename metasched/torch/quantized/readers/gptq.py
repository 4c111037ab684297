"""GPTQ, as AutoGPTQ and GPTQModel write it: eight codes along K in a word."""

from collections.abc import Mapping
from typing import Any, ClassVar

from metasched.torch.quantized.readers.common import Layer, int4_layer, nibbles, require


class Gptq:
    marker: ClassVar = {"qweight"}

    def __init__(self, scheme: Mapping[str, Any]) -> None:
        self.version = str(scheme.get("checkpoint_format") or scheme.get("format") or "gptq").lower()
        require(self.version in ("gptq", "gptq_v2"), f"GPTQ in the format {self.version}")
        require(not scheme.get("is_marlin_format"), "GPTQ in the format marlin")
        require(scheme.get("pack_dtype", "int32") == "int32", f"GPTQ packed in {scheme.get('pack_dtype')}")
        require(
            not scheme.get("adapter") and not scheme.get("rotation"), "GPTQ with an adapter or a rotation"
        )
        self.group = int(scheme.get("group_size", 128))
        # `dynamic` gives some layers other settings.
        for settings in (scheme, *(scheme.get("dynamic") or {}).values()):
            require(settings.get("bits", 4) == 4, f"GPTQ with {settings.get('bits')} bits")
            require(settings.get("group_size", self.group) == self.group, "GPTQ with several group sizes")

    def read(self, tensors: dict[str, Any]) -> Layer:
        codes, zeros = nibbles(tensors.pop("qweight").T), tensors.pop("qzeros")
        if self.version == "gptq":
            # Version 1 stores each zero point less one. GPTQModel lets a 0 borrow from the next in the word.
            zeros = zeros + 0x11111111
        group = self.group if self.group > 0 else codes.shape[1]
        zeros = nibbles(zeros).T[: len(codes)]
        return int4_layer(codes, tensors.pop("scales").T, zeros, group, tensors.pop("g_idx", None))
