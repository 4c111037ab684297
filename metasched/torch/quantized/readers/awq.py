"""AWQ, in AutoAWQ's GEMM layout: eight codes along N in a word, the even ones first."""

from collections.abc import Mapping
from typing import Any, ClassVar

from metasched.torch.quantized.readers.common import Layer, int4_layer, nibbles, require


def _by_row(words: Any) -> Any:
    return nibbles(words).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)


class Awq:
    marker: ClassVar = {"qweight"}

    def __init__(self, scheme: Mapping[str, Any]) -> None:
        version = str(scheme.get("version") or scheme.get("format") or "gemm").lower()
        require(version == "gemm", f"AWQ in the version {version}")
        require(scheme.get("backend") != "llm-awq", "AWQ for the backend llm-awq")
        require(scheme.get("bits", 4) == 4, f"AWQ with {scheme.get('bits')} bits")
        self.group = int(scheme.get("group_size", 128))

    def read(self, tensors: dict[str, Any]) -> Layer:
        codes, zeros = _by_row(tensors.pop("qweight")), _by_row(tensors.pop("qzeros"))
        return int4_layer(
            codes, tensors.pop("scales").T, zeros, self.group if self.group > 0 else codes.shape[1]
        )
