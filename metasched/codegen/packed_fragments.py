"""Packed weights as the A operand of tensor cores: from words in a lane's registers to 16-bit fragments.

Codes are decoded without their scales, which is exact. The scales multiply float32 sums afterwards.
"""

from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from metasched.codegen.emit import Expr, assign, ptx, ptx_value, registers, u32, unrolled, variable
from metasched.codegen.packed import SHORT_FLOAT_FIELDS, group_scale, scale_in_step
from metasched.codegen.values import global_address
from metasched.workload import DType
from metasched.workload.formats import Packing, WeightFormat

MMA_K = 16
_MASK_THEN_FLIP = 0x6A  # the truth table of (a & b) ^ c, which is one instruction


def _both(half: int) -> Expr:
    return u32(half * 0x10001)


def _shifted(word: Expr, left: int) -> Expr:
    return word << u32(left) if left >= 0 else word >> u32(-left)


def _masked(word: Expr, mask: int, flip: Expr) -> Expr:
    return ptx_value("lop3.b32", "uint32", word, _both(mask), flip, _MASK_THEN_FLIP)


@dataclass(frozen=True)
class Decoder:
    """Turns a pair of codes, 16 bits apart in a word, into two numbers of `dtype` in one register."""

    form: WeightFormat
    dtype: DType

    @property
    def _fraction(self) -> int:
        return self.dtype.digits - 1

    @property
    def _bias(self) -> int:
        return int(2 ** (14 - self._fraction) - 1)

    def _power_of_two(self, exponent: int) -> int:
        return (exponent + self._bias) << self._fraction

    @property
    def _base(self) -> int:
        """128 or 1024: from there on floats are one apart, so an integer can be written into the fraction."""
        return self._power_of_two(self._fraction)

    def _fma(self, pair: Expr, exponent: int, addend: Expr) -> Expr:
        """sm_80 has no other arithmetic on bfloat16."""
        factor = _both(self._power_of_two(exponent))
        return ptx_value(f"fma.rn.{self.dtype.ptx}x2", "uint32", pair, factor, addend)

    def zero_point(self, scale_word: Expr) -> Expr:
        """What `pair` must add for a group with this affine scale."""
        return variable("zero", (scale_word & u32(15)) * _both(1) + _both(0x8000 | self._base))

    def pair(self, word: Expr, index: int, zero_point: Expr = None) -> Expr:
        form, base, at = self.form, self._base, index * self.form.bits
        if form.code == "uint4":
            return self._fma(_masked(_shifted(word, -at), 15, _both(base)), 0, zero_point)
        if form.code == "int8" and self._fraction >= 8:  # flipping the sign adds 128
            return self._fma(_masked(_shifted(word, -at), 255, _both(base | 128)), 0, _both(0x8080 | base))
        if form.code == "int8":  # seven bits fit. The sign doubles what is taken off, from 128 to 256
            low = _shifted(word, -at)
            return self._fma(_masked(low, 127, _both(base)), 0, _masked(low, 128, _both(0x8000 | base)))
        # The fields go to the bottom of the wider exponent, so subnormal codes stay subnormal.
        exponent, fraction = SHORT_FLOAT_FIELDS[form.code]
        gap = self._fraction - fraction
        sign = _shifted(word, 16 - form.bits - at) & _both(0x8000)
        small = _masked(_shifted(word, gap - at), (2 ** (form.bits - 1) - 1) << gap, sign)
        return self._fma(small, self._bias - (2 ** (exponent - 1) - 1), _both(0x8000))


@dataclass(frozen=True)
class PackedRegisters:
    """A lane's share of some steps of some tiles. A *slot* is one step of one tile."""

    packing: Packing
    slots: int
    codes: Any
    scales: Any

    @classmethod
    def allocate(cls, name: str, packing: Packing, slots: int) -> Self:
        codes, scales = lane_words(packing.format)
        arrays = (registers(name, max(1, slots * count), "uint32") for count in (codes, scales))
        return cls(packing, slots, *arrays)

    def load(self, slot: Expr, tile_address: Expr, step: Expr, lane: Expr) -> None:
        """From global memory. The codes are read once, so they stay out of L1."""
        form, (codes, scales) = self.packing.format, lane_words(self.packing.format)
        for first in range(0, codes, 4):
            at = global_address(tile_address, step * form.step_words + first * 32 + lane * 4, 4)
            words = (self.codes[slot * codes + first + index] for index in range(4))
            ptx("ld.global.nc.L1::no_allocate.v4.b32", *words, at)
        if scales:
            own = lane // 4 * scales if form.block_rows == 1 else 0
            at = global_address(tile_address, self.packing.scales_at + step * form.step_scale_words + own, 4)
            words = (self.scales[slot * scales + index] for index in range(scales))
            ptx(f"ld.global.nc{f'.v{scales}' * (scales > 1)}.b32", *words, at)

    def take(self, other: "PackedRegisters") -> None:
        arrays = (self.codes, other.codes), (self.scales, other.scales)
        for (own, theirs), count in zip(arrays, lane_words(self.packing.format), strict=True):
            if count:
                with unrolled("i", self.slots * count) as index:
                    assign(own[index], theirs[index])

    def group(self, decoder: Decoder, slot: Expr, group: Expr) -> tuple[list[Expr], list[Expr]]:
        """The float32 scales and the zero points of a step's `group`-th group, for the lane's two rows."""
        form, scales, zeros = self.packing.format, [], []
        for lower in (0, 1):
            at, shift = scale_in_step(form, 0, lower, group)  # the lane holds its own pair's only
            word = self.scales[slot * lane_words(form)[1] + at]
            scales.append(variable("scale", group_scale(form, word, shift)[0]))
            zeros.append(decoder.zero_point(word) if form.scale == "affine" else None)
        return scales, zeros

    def fragment(self, decoder: Decoder, slot: Expr, instruction: Expr, zeros: list[Expr]) -> list[Expr]:
        """A's four registers for a step's `instruction`-th 16 of K."""
        pairs = 16 // self.packing.format.bits
        first = slot * lane_words(self.packing.format)[0] + instruction * (4 // pairs)
        return [decoder.pair(self.codes[first + r // pairs], r % pairs, zeros[r % 2]) for r in range(4)]


def lane_words(form: WeightFormat) -> tuple[int, int]:
    """The words of codes and of scales that a lane holds for one step of one tile."""
    return form.step_words // 32, form.step_scale_words // (8 if form.block_rows == 1 else 1)


def row_scales(packing: Packing, tile_address: Expr, lane: Expr) -> list[Expr]:
    """Those of the lane's two rows."""
    words = registers("row_scales", 2, "uint32")
    at = global_address(tile_address, packing.row_scales_at + lane // 4 * 2, 4)
    ptx("ld.global.nc.v2.b32", words[0], words[1], at)
    return [tirx.reinterpret("float32", words[index]) for index in range(2)]
