"""A packed weight, as kernels take it and users store it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from metasched.errors import InputError
from metasched.integers import round_up, whole_number
from metasched.quantization import encoding
from metasched.quantization.host_arrays import like, on_host
from metasched.quantization.layout import Parts, from_words, to_words
from metasched.workload.dtypes import dtype_of
from metasched.workload.formats import PACKING_VERSION, TILE_ROWS, Packing, format_of

_BAND_WEIGHTS = 1 << 20


def bands(packing: Packing) -> Iterator[tuple[slice, slice, Packing]]:
    """A few rows at a time, which keeps temporaries small: the rows, their tiles, and their packing."""
    height = round_up(max(1, _BAND_WEIGHTS // packing.k), max(TILE_ROWS, packing.format.block_rows))
    for first in range(0, packing.n, height):
        tiles = slice(first // TILE_ROWS, (first + height) // TILE_ROWS)
        yield slice(first, first + height), tiles, replace(packing, n=min(height, packing.n - first))


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """[N,K] weights with their scales, all in `data`: an int32 array or tensor with a row for 16 of N.

    To store one, keep its four fields; this constructor takes them back.
    """

    format: str
    shape: tuple[int, int]
    data: Any
    version: int = PACKING_VERSION

    def __post_init__(self) -> None:
        if self.version != PACKING_VERSION:
            raise InputError(f"this release cannot read packing version {self.version!r}; upgrade metasched")
        sizes = (whole_number(name, size) for name, size in zip("NK", self.shape, strict=True))
        object.__setattr__(self, "shape", tuple(sizes))
        object.__setattr__(self, "format", format_of(self.format).name)
        wanted = self.packing.tiles, self.packing.tile_words
        if tuple(self.data.shape) != wanted or str(self.data.dtype).removeprefix("torch.") != "int32":
            raise InputError(
                f"{self.packing} packs into int32 {list(wanted)}, "
                f"and the data is {self.data.dtype} {list(self.data.shape)}"
            )

    def __repr__(self) -> str:
        return f"<PackedWeight {self.packing}>"

    @property
    def packing(self) -> Packing:
        return Packing(format_of(self.format), *self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.data.nbytes)

    def to(self, device: Any) -> Self:
        """The same weight in a torch tensor on that device."""
        import torch

        return replace(self, data=torch.as_tensor(self.data, device=device))

    def dequantize(self, dtype: Any = "float32") -> Any:
        """The [N,K] weights, in the kind of array that `data` is."""
        if not (wanted := dtype_of(dtype)).is_float:
            raise InputError(f"weights dequantise to a floating-point dtype, not {wanted.name}")
        words, weights = on_host("the data", self.data), np.empty(self.shape, wanted.numpy)
        for rows, tiles, band in bands(self.packing):
            weights[rows] = encoding.weights_of(band.format, from_words(band, words[tiles]))
        return like(self.data, weights)

    def unpack(self) -> dict[str, Any]:
        """The arguments with which `pack` gives this weight again, but for its format."""
        form, parts = self.packing.format, from_words(self.packing, on_host("the data", self.data))
        found = {"codes": parts.codes.view(np.int8) if form.code == "int8" else parts.codes}
        if form.group:
            scales, zeros = encoding.scales_and_zeros(form, parts.scales[:: form.block_rows])
            found |= {"scales": scales, "zeros": zeros, "global_scale": parts.row_scales}
        else:
            found["scales"] = parts.row_scales
        return {name: like(self.data, array) for name, array in found.items() if array is not None}


def matrix_packing(format: str, name: str, matrix: Any) -> Packing:
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"{name} must have the shape [N,K], not {list(matrix.shape)}")
    return Packing(format_of(format), *matrix.shape)


def _shaped(name: str, value: Any, shape: tuple[int, ...], packing: Packing) -> Any:
    """A row's value may also come in a column, and one value may stand for all rows."""
    array = on_host(name, value)
    if len(shape) == 1 and (array.size == 1 or array.shape == (*shape, 1)):
        return np.broadcast_to(array.ravel(), shape)
    if array.shape != shape:
        raise InputError(f"{packing} takes {name} of shape {list(shape)}, not {list(array.shape)}")
    return array


def pack(
    format: str, codes: Any, scales: Any, zeros: Any = None, *, global_scale: Any = None
) -> PackedWeight:
    """Packs [N,K] codes, one in each element, for every kernel of that format.

    `scales` is [N,K/group]; [N] for `int8` and `fp8`; and [N/128,K/128] for `fp8:b128`. Only int4 has
    `zeros`, which are 8 if left out. Only `nvfp4` has a `global_scale`: one factor, or one for each row.
    Short floats are given as their values, or as their bits in uint8. The result is on the codes' device.
    """
    given = on_host("the codes", codes)
    packing = matrix_packing(format, "the codes", given)
    form, scales = packing.format, _shaped("scales", scales, packing.scales_shape, packing)
    if zeros is not None:
        zeros = _shaped("zeros", zeros, packing.scales_shape, packing)
        implied = 128 if form.code == "int8" and given.dtype == np.uint8 else 0
        if form.scale != "affine" and (zeros != implied).any():
            raise InputError(f"{form.name} has no zero points of its own; only the int4 formats do")
    if global_scale is not None and not (form.group and form.row_scales):
        raise InputError(f"{form.name} has no global scale; multiply the scales by it")
    row_scales = group_scales = None
    if form.row_scales:
        factor = 1.0 if global_scale is None else global_scale
        by_row = _shaped("global_scale", factor, (packing.n,), packing) if form.group else scales
        row_scales = encoding.finite_floats("the scales", by_row)
    if form.group:
        group_scales = encoding.scale_bits(form, scales, zeros).repeat(form.block_rows, axis=0)[: packing.n]

    words = np.empty((packing.tiles, packing.tile_words), np.int32)
    for rows, tiles, band in bands(packing):
        beside = (None if each is None else each[rows] for each in (group_scales, row_scales))
        words[tiles] = to_words(band, Parts(encoding.code_bits(form, given[rows]), *beside))
    return PackedWeight(form.name, (packing.n, packing.k), like(codes, words))
