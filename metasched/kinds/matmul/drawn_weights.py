"""The weights on which kernels are checked, and their values. Nothing here reads a packed word."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from metasched.hardware import usable_cpus
from metasched.measure.cases import Case
from metasched.quantization import pack
from metasched.quantization.weight import bands
from metasched.workload.formats import Packing


def _short_floats(exponent_bits: int, fraction_bits: int) -> Any:
    """The value of each bit pattern, from the definition and not from the library that `pack` uses."""
    exponent, fraction = np.divmod(np.arange(2 ** (exponent_bits + fraction_bits)), 2**fraction_bits)
    power = np.maximum(exponent, 1) - (2 ** (exponent_bits - 1) - 1)
    sizes = ((exponent > 0) + fraction / 2**fraction_bits) * 2.0**power
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_VALUES = {
    "uint4": np.arange(16, dtype=np.float32),
    "int8": np.arange(-128, 128, dtype=np.float32),
    "e4m3": _short_floats(4, 3),
    "e2m1": _short_floats(2, 1),
}
_E4M3_NUMBERS = 127  # of each sign; the next pattern is NaN
_E4M3_SMALL = 24  # these sum exactly, and the subnormal ones among them would vanish beside larger codes


@dataclass(frozen=True)
class DrawnWeights:
    words: Any  # as kernels take them
    values: Any  # float32 [N,K], without any rounding


def drawn_weights(packing: Packing, case: Case, name: str = "b") -> DrawnWeights:
    """No weight is larger than an element of A may be, so a plain product's bounds hold."""
    return _drawn(packing, case.seed + 1000 * (name != "b"), case.draws["a"].limit, case.draws["a"].integers)


@functools.lru_cache(maxsize=4)  # both cases of a gate's weights, which a range is checked on at several M
def _drawn(packing: Packing, seed: int, limit: float, exact: bool) -> DrawnWeights:
    words = np.empty((packing.tiles, packing.tile_words), np.int32)
    values = np.empty((packing.n, packing.k), np.float32)

    def draw(rows: slice, tiles: slice, band: Packing) -> None:
        random = np.random.default_rng([seed, packing.n, packing.k, rows.start])
        words[tiles], values[rows] = _band(random, band, limit, exact)

    # One thread takes seconds for a large layer, during which the device waits.
    with ThreadPoolExecutor(min(usable_cpus(), 8)) as threads:
        list(threads.map(draw, *zip(*bands(packing), strict=True)))
    return DrawnWeights(words, values)


def _band(random: np.random.Generator, packing: Packing, limit: float, exact: bool) -> tuple[Any, Any]:
    form, shape = packing.format, (packing.n, packing.k)
    table = _VALUES[form.code]
    if form.code == "e4m3":
        count = _E4M3_SMALL if exact else _E4M3_NUMBERS
        codes = random.integers(0, count, shape, np.uint8) | random.integers(0, 2, shape, np.uint8) << 7
        largest = table[count - 1]
    else:
        codes, largest = random.integers(0, len(table), shape, np.uint8), np.abs(table).max()
    # The greatest scale is a power of two. In the exact case all are, so no sum needs rounding.
    most = 2.0 ** np.floor(np.log2(limit / largest))

    def factors(size: tuple[int, ...], digits: int) -> Any:
        if exact or digits == 1:
            return 2.0 ** -random.integers(0, 3, size)
        return random.integers(2 ** (digits - 2), 2**digits, size) / 2**digits

    def spread(by_group: Any) -> Any:
        by_row = by_group.astype(np.float32).repeat(form.block_rows, axis=0)[: packing.n]
        return by_row.repeat(form.group, axis=1)[:, : packing.k]

    values, given = table.take(codes), {}
    if form.scale == "affine":
        given["zeros"] = random.integers(0, 16, packing.scales_shape)
        values -= spread(given["zeros"])
    if form.group:
        # With four digits a scaled code fits a 16-bit float, so a kernel may scale before it multiplies.
        digits = 1 if form.scale == "e8m0" else 4
        given["scales"] = factors(packing.scales_shape, digits) * (1 if form.row_scales else most)
        values *= spread(given["scales"])
    if form.row_scales:
        given["global_scale" if form.group else "scales"] = by_row = factors((packing.n,), 16) * most
        values *= by_row.astype(np.float32)[:, None]
    return pack(form.name, codes, **given).data, values
