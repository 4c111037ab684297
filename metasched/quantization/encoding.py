"""A caller's codes and scales as the bits that are stored, and the values that those bits have."""

from typing import Any

import ml_dtypes
import numpy as np

from metasched.errors import InputError
from metasched.quantization.layout import Parts
from metasched.workload.formats import WeightFormat

SHORT_FLOATS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}
_ZERO_BITS = np.uint32(15)  # of an affine scale


def _values_of(kind: str) -> Any:
    """What each bit pattern of a code or of a one-byte scale means."""
    patterns = np.arange(16 if kind in ("uint4", "e2m1") else 256, dtype=np.uint8)
    return patterns.view({**SHORT_FLOATS, "uint4": np.uint8, "int8": np.int8}[kind]).astype(np.float32)


def _integers(name: str, array: Any, least: int, most: int) -> Any:
    whole = array.dtype.kind in "iu" or bool((array.astype(np.float64) % 1 == 0).all())
    if not whole or array.min() < least or array.max() > most:
        raise InputError(f"{name} must be whole numbers from {least} to {most}")
    return array.astype(np.uint8 if least == 0 else np.int8, copy=False)


def _short_floats(name: str, array: Any, kind: str) -> Any:
    """Unsigned integers are taken as the bits, and floats as the values."""
    values = _values_of(kind)
    if array.dtype.kind in "iu":
        bits = _integers(f"{name}, as the bits of {kind} numbers,", array, 0, len(values) - 1)
    else:
        bits = array.astype(SHORT_FLOATS[kind], copy=False).view(np.uint8)
        if array.dtype != SHORT_FLOATS[kind] and (values[bits] != array).any():
            raise InputError(f"{name} hold numbers that {kind} cannot; metasched.quantize rounds a weight")
    if any((bits == pattern).any() for pattern in np.flatnonzero(np.isnan(values))):
        raise InputError(f"{name} hold NaN")
    return bits


def code_bits(form: WeightFormat, codes: Any) -> Any:
    if form.code == "uint4":
        return _integers("int4 codes", codes, 0, 15)
    if form.code != "int8":
        return _short_floats("the codes", codes, form.code)
    if codes.dtype == np.uint8:  # around the zero point 128, as int4 codes lie around 8
        return codes ^ 128
    return _integers("int8 codes", codes, -128, 127).view(np.uint8)


def finite_floats(name: str, array: Any) -> Any:
    with np.errstate(over="ignore"):
        single = np.ascontiguousarray(array, np.float32)
    if not np.isfinite(single).all():
        raise InputError(f"{name} must be finite in float32")
    return single


def scale_bits(form: WeightFormat, scales: Any, zeros: Any) -> Any:
    if form.scale in SHORT_FLOATS:
        return _short_floats("the scales", scales, form.scale)
    bits = finite_floats("the scales", scales).view(np.uint32)
    if form.scale == "float32":
        return bits
    rounded = (bits + np.uint32(8)) & ~_ZERO_BITS
    finite_floats("the scales", rounded.view(np.float32))
    return rounded | (np.uint32(8) if zeros is None else _integers("int4 zero points", zeros, 0, 15))


def scales_and_zeros(form: WeightFormat, bits: Any) -> tuple[Any, Any]:
    """The groups' scales in float32, and their zero points if the format has them."""
    if form.scale == "affine":
        return (bits & ~_ZERO_BITS).view(np.float32), (bits & _ZERO_BITS).astype(np.uint8)
    return _values_of(form.scale)[bits] if form.scale in SHORT_FLOATS else bits.view(np.float32), None


def weights_of(form: WeightFormat, parts: Parts) -> Any:
    """In float32."""
    weights = _values_of(form.code).take(parts.codes)
    if form.group:
        scales, zeros = scales_and_zeros(form, parts.scales)
        if zeros is not None:
            weights -= zeros.repeat(form.group, axis=1)
        weights *= scales.repeat(form.group, axis=1)[:, : weights.shape[1]]
    if form.row_scales:
        weights *= parts.row_scales[:, None]
    return weights
