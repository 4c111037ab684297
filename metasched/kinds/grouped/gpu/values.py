"""The structs of values.cu, and the compiling of the files that follow it."""

import ctypes
from collections.abc import Mapping
from ctypes import c_float, c_int, c_void_p
from typing import Self

from metasched.baselines.cuda_c import compiled
from metasched.workload import Experts, GroupedMatmul
from metasched.workload.experts import CLAMPED
from metasched.workload.routed import Product, Routed

# In the order of the enums.
_CODES = (None, "uint4", "int8", "e4m3", "e2m1")
_SCALES = (None, "affine", "float32", "e8m0", "e4m3")
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", CLAMPED)


def cubin_of(workload: Routed, arch: str, *files: str, **macros: object) -> bytes:
    """It depends on the dtypes alone, so a model's layers share it."""
    types = {"Input": workload.dtype, "Output": workload.output.dtype.name}
    return compiled(["kinds/grouped/gpu/values.cu", *files], types | macros, arch)


class Weights(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("data", "scales")),
        *((name, c_int) for name in ("groups", "n", "k", "transposed", "scale_height", "scale_width")),
        *((name, c_int) for name in ("code", "scale", "group", "step", "tile_words")),
        *((name, c_int) for name in ("row_scales_at", "scales_at", "shared_scales")),
    )

    @classmethod
    def of(cls, workload: Routed, product: Product, addresses: Mapping[str, int]) -> Self:
        name, n, k = product
        weights = cls(addresses[name], None, workload.group_count, n, k, workload.layout == "nn")
        if isinstance(workload, GroupedMatmul) and workload.in_type.scaled:
            weights.scales = addresses["scale_b"]
            weights.scale_height, weights.scale_width = workload.scale_height, workload.scale_width(k)
        if packing := workload.operands[name].packed:
            form = packing.format
            weights.code, weights.scale = _CODES.index(form.code), _SCALES.index(form.scale)
            weights.group, weights.step, weights.tile_words = form.group, form.step, packing.tile_words
            weights.row_scales_at = packing.row_scales_at * form.row_scales
            weights.scales_at, weights.shared_scales = packing.scales_at, form.block_rows > 1
        return weights


class Gate(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("activation", "inner", "interleaved")),
        *((name, c_float) for name in ("alpha", "limit", "offset")),
    )

    @classmethod
    def of(cls, layer: Experts) -> Self:
        gate = layer.gate
        constants = gate.alpha, gate.limit, gate.offset
        return cls(_ACTIVATIONS.index(gate.name), layer.inner, layer.interleaved, *constants)
