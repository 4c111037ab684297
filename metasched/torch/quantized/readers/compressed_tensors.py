"""compressed-tensors, as llm-compressor writes it. Layers may differ, so each is told by its tensors."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from metasched.integers import ceil_div
from metasched.quantization import pack
from metasched.torch.quantized.readers.common import Layer, fp8_weight, int4_layer, nibbles, require

_FORMATS = ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack")
_STRATEGIES = {
    "int4": ("group", "channel"),
    "int8": ("channel", "tensor"),
    "float8": ("channel", "tensor", "block"),
    "float4": ("tensor_group", "group"),
}


class CompressedTensors:
    marker: ClassVar = {"weight_scale"}

    def __init__(self, scheme: Mapping[str, Any]) -> None:
        require(not scheme.get("transform_config"), "compressed-tensors with transforms")
        sparsity = (scheme.get("sparsity_config") or {}).get("format", "dense")
        require(sparsity == "dense", f"compressed-tensors in the format {sparsity}")
        self.groups: set[int] = set()  # the sizes of int4's
        for group in (scheme.get("config_groups") or {}).values():
            if not (weights := group.get("weights")):
                continue
            name, stored = (
                f"{weights.get('type')}{weights.get('num_bits')}",
                group.get("format") or scheme.get("format"),
            )
            require(
                str(stored).removesuffix("-quantized") in _FORMATS,
                f"compressed-tensors in the format {stored}",
            )
            require(
                weights.get("strategy") in _STRATEGIES.get(name, ()), f"{name} by {weights.get('strategy')}"
            )
            require(name == "int4" or weights.get("symmetric", True), f"{name} with zero points")
            require(name != "int4" or stored == "pack-quantized", f"int4 in the format {stored}")
            block = weights.get("block_structure")
            require(block in (None, [128, 128], "128x128"), f"{name} in blocks of {block}")
            if name == "int4" and weights["strategy"] == "group":
                self.groups.add(weights["group_size"])

    def read(self, tensors: dict[str, Any]) -> Layer:
        scales, zeros = tensors.pop("weight_scale"), tensors.pop("weight_zero_point", None)
        if "weight_packed" not in tensors:
            codes = tensors.pop("weight")
            if codes.dtype is torch.int8:
                return pack("int8", codes, scales), None
            by_row = scales.numel() == 1 or scales.shape == (len(codes), 1)
            return fp8_weight(codes, scales, in_blocks=not by_row), None
        words = tensors.pop("weight_packed")
        if words.dtype is torch.uint8:
            if (divisor := tensors.pop("weight_global_scale", None)) is None:
                return pack("mxfp4", nibbles(words), scales), None
            return pack("nvfp4", nibbles(words), scales, global_scale=1 / divisor.float()), None

        # Integers are stored unsigned, with 8 or 128 added.
        n, k = tensors.pop("weight_shape").tolist()
        if words.shape[1] > ceil_div(k, 8):
            return pack("int8", words.view(torch.uint8)[:, :k], scales), None
        group = next((size for size in sorted(self.groups) if ceil_div(k, size) == scales.shape[1]), k)
        if zeros is not None:  # early releases stored them unpacked, and signed
            zeros = nibbles(zeros.T).T[:n] if zeros.dtype is torch.int32 else zeros + 8
        return int4_layer(nibbles(words)[:, :k], scales, zeros, group, tensors.pop("weight_g_idx", None))
