"""Quantises an ordinary weight by rounding to nearest, with no calibration."""

from typing import Any

import numpy as np

from metasched.errors import InputError
from metasched.quantization.encoding import SHORT_FLOATS, finite_floats
from metasched.quantization.host_arrays import like, on_host
from metasched.quantization.weight import PackedWeight, bands, matrix_packing, pack
from metasched.workload.formats import Packing

_LARGEST = {"uint4": 7, "int8": 127, "e4m3": 448, "e2m1": 6}
_TINY = np.float32(2.0**-100)  # the scale of a group of zeros


def quantize(weight: Any, format: str, *, symmetric: bool = False) -> PackedWeight:
    """Packs an [N,K] array or tensor. Each scale is the least with which its group's extremes still fit.

    int4 gives each group a zero point, unless `symmetric`. The other formats are always symmetric.
    """
    given = on_host("the weight", weight)
    packing = matrix_packing(format, "the weight", given)
    if given.dtype.kind in "iub":
        raise InputError(f"the weight has dtype {given.dtype}; metasched.pack takes codes")
    overall = None
    if packing.format.scale == "e4m3":  # one factor brings the groups' scales into their type's range
        largest = max(np.abs(finite_floats("the weight", given[rows])).max() for rows, _, _ in bands(packing))
        overall = max(largest / np.float32(_LARGEST["e4m3"] * _LARGEST[packing.format.code]), _TINY)
    words = np.empty((packing.tiles, packing.tile_words), np.int32)
    for rows, tiles, band in bands(packing):
        words[tiles] = _rounded(band, finite_floats("the weight", given[rows]), symmetric, overall).data
    return PackedWeight(packing.format.name, (packing.n, packing.k), like(weight, words))


def _rounded(packing: Packing, weights: Any, symmetric: bool, overall: Any) -> PackedWeight:
    form, n, k = packing.format, packing.n, packing.k
    height, width, limit = form.block_rows, form.group or k, _LARGEST[form.code]
    padded = np.pad(weights, ((0, -n % height), (0, -k % width)))
    groups = padded.reshape(-1, height, padded.shape[1] // width, width)
    low, high = (extreme(groups, (1, 3), keepdims=True, initial=0) for extreme in (np.min, np.max))
    scales, zeros = np.maximum(np.maximum(high, -low) / limit, _TINY), None
    if form.scale == "affine":
        scales = scales if symmetric else np.maximum(high / 15 - low / 15, _TINY)
        zeros = np.full_like(scales, 8) if symmetric else np.rint(-low / scales)
    elif form.scale == "e8m0":
        fraction, exponent = np.frexp(scales)
        scales = np.ldexp(np.float32(1), exponent - (fraction == 0.5))
    elif form.scale == "e4m3":
        scales = np.clip(scales / overall, 2.0**-9, 448).astype(SHORT_FLOATS["e4m3"]).astype(np.float32)

    values = groups / (scales if overall is None else scales * overall)
    if zeros is not None:
        codes = np.clip(np.rint(values) + zeros, 0, 15).astype(np.uint8)
    elif form.code == "int8":
        codes = np.rint(values).astype(np.int8)
    else:
        codes = np.clip(values, -limit, limit).astype(SHORT_FLOATS[form.code])
    by_group = (None if each is None else each.reshape(packing.scales_shape) for each in (scales, zeros))
    return pack(form.name, codes.reshape(padded.shape)[:n, :k], *by_group, global_scale=overall)
