"""Activations rounded to fp8, as the kernels of `scaling=` with 16-bit inputs do it on the way in."""

from typing import Any

import ml_dtypes
import numpy as np

from metasched.workload.quantized import LARGEST_FP8, LEAST_SCALE_EXPONENT, SCALE_BLOCK


def rounded_activations(x: Any, scaling: str) -> Any:
    """Each code times its scale, in float32. A scale serves a row, or with `block` 128 of its elements.

    It is the least power of two that brings them within E4M3's range, so only the codes are rounded.
    """
    k = x.shape[-1]
    width = SCALE_BLOCK if scaling == "block" else k
    padded = np.pad(x.astype(np.float32), [(0, 0)] * (x.ndim - 1) + [(0, -k % width)])
    groups = padded.reshape(*x.shape[:-1], -1, width)
    least = np.abs(groups).max(-1, keepdims=True).astype(np.float64) / LARGEST_FP8
    scales = np.exp2(np.ceil(np.log2(np.maximum(least, 2.0**LEAST_SCALE_EXPONENT)))).astype(np.float32)
    codes = (groups / scales).astype(ml_dtypes.float8_e4m3fn)
    return (codes.astype(np.float32) * scales).reshape(padded.shape)[..., :k]
