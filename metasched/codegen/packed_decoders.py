"""Turns codes into 16-bit numbers, two at a time. A pair's codes lie 16 bits apart in a word.

A `Decoder` leaves out the scales, which is exact; they multiply float32 sums afterwards. A `ScalingDecoder`
multiplies by the groups' scales in 16 bits, so that one sum can run through all of K.
"""

from dataclasses import dataclass

from metasched.codegen.emit import Expr, ptx, ptx_value, registers, u32, variable
from metasched.codegen.packed import SHORT_FLOAT_FIELDS, group_scale
from metasched.codegen.values import pack
from metasched.workload import DType
from metasched.workload.formats import WeightFormat

_MASK_THEN_FLIP = 0x6A  # the truth table of (a & b) ^ c, which is one instruction
_PICK = 0xE4  # that of (a & c) | (b & ~c)
_GREATEST_POWER = 127  # of two, in bfloat16


def _both(half: int) -> Expr:
    return u32(half * 0x10001)


_NEGATIVE_ZERO = _both(0x8000)  # adding it changes no number


def _shifted(word: Expr, left: int) -> Expr:
    return word << u32(left) if left >= 0 else word >> u32(-left)


def _masked(word: Expr, mask: int, flip: Expr) -> Expr:
    return ptx_value("lop3.b32", "uint32", word, _both(mask), flip, _MASK_THEN_FLIP)


@dataclass(frozen=True)
class Decoder:
    """Its results are too small by the factor `2**headroom`."""

    form: WeightFormat
    dtype: DType
    lean: bool = False  # integers are decoded in fewer instructions

    @property
    def _by_subnormals(self) -> bool:
        """bfloat16 has 7 bits of fraction, but its 256 least numbers are evenly spaced, and hold a byte."""
        return self.lean and self._fraction == 7 and self.form.code not in SHORT_FLOAT_FIELDS

    @property
    def headroom(self) -> int:
        """The least bfloat16 is 2**-133, and no factor makes up for all of that."""
        return 133 - _GREATEST_POWER if self._by_subnormals else 0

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

    def _multiply_add(self, pair: Expr, factor: Expr, addend: Expr) -> Expr:
        """sm_80 has no other arithmetic on bfloat16."""
        return ptx_value(f"fma.rn.{self.dtype.ptx}x2", "uint32", pair, factor, addend)

    def _fma(self, pair: Expr, exponent: int, addend: Expr) -> Expr:
        return self._multiply_add(pair, _both(self._power_of_two(exponent)), addend)

    def _deficit(self, kind: str) -> int:
        """The power of two by which the result of `_widened` is too small."""
        return int(self._bias - (2 ** (SHORT_FLOAT_FIELDS[kind][0] - 1) - 1))

    def _widened(self, kind: str, word: Expr, at: int) -> Expr:
        """The fields go to the bottom of the wider exponent, so subnormal codes stay subnormal."""
        exponent, fraction = SHORT_FLOAT_FIELDS[kind]
        gap, size_bits = self._fraction - fraction, exponent + fraction
        sign = _shifted(word, 15 - size_bits - at) & _both(0x8000)
        return _masked(_shifted(word, gap - at), (2**size_bits - 1) << gap, sign)

    def scale(self, word: Expr, shift: Expr) -> Expr:
        """The group's scale that starts at bit `shift`, in float32."""
        return variable("scale", group_scale(self.form, word, shift)[0])

    def zero_point(self, scale_word: Expr, lower: int) -> Expr:
        """What `pair` must add for a group with this affine scale, in a lane's upper or lower row."""
        zero, raised = scale_word & u32(15), 4 * lower * self.lean
        if self._by_subnormals:
            return self._fma(zero * _both(1) + _NEGATIVE_ZERO, _GREATEST_POWER, _NEGATIVE_ZERO)
        base = self._power_of_two(self._fraction - raised)
        return variable("zero", zero * _both(1 << raised) + _both(0x8000 | base))

    def _lean_pair(self, word: Expr, at: int, zero_point: Expr) -> Expr:
        """A code in the top half of a byte, as the lower row's are, needs no shift of its own."""
        low, raised = _shifted(word, at % 8 - at), at % 8
        if self.form.code == "int8":  # flipping the sign adds 128
            half = _both(0x8000 | self._power_of_two(7 - self.headroom))
            return self._fma(_masked(low, 255, _both(128)), _GREATEST_POWER, half)
        if self._by_subnormals:
            return self._fma(low & _both(15 << raised), _GREATEST_POWER - raised, zero_point)
        base = self._power_of_two(self._fraction - raised)
        return self._fma(_masked(low, 15 << raised, _both(base)), 0, zero_point)

    def pair(self, word: Expr, index: int, zero_point: Expr = None) -> Expr:
        form, base, at = self.form, self._base, index * self.form.bits
        if self._by_subnormals or (self.lean and form.code == "uint4"):
            return self._lean_pair(word, at, zero_point)
        if form.code == "uint4":
            return self._fma(_masked(_shifted(word, -at), 15, _both(base)), 0, zero_point)
        if form.code == "int8" and self._fraction >= 8:  # flipping the sign adds 128
            return self._fma(_masked(_shifted(word, -at), 255, _both(base | 128)), 0, _both(0x8080 | base))
        if form.code == "int8":  # seven bits fit. The sign doubles what is taken off, from 128 to 256
            low = _shifted(word, -at)
            return self._fma(_masked(low, 127, _both(base)), 0, _masked(low, 128, _both(0x8000 | base)))
        return self._fma(self._widened(form.code, word, at), self._deficit(form.code), _NEGATIVE_ZERO)

    def weights(self, word: Expr, index: int, scale: Expr, zero_point: Expr) -> Expr:
        """One register of a fragment."""
        return self.pair(word, index, zero_point)


@dataclass(frozen=True)
class ScalingDecoder(Decoder):
    """Its results hold the groups' scales, but not the rows'.

    NVFP4 stays exact, and so does MXFP4 inside the range of `dtype`. For int4 and `fp8:b128` the scale is
    rounded to `dtype`, and then its product with the code.
    """

    lean: bool = True

    @property
    def _folds(self) -> bool:
        """Whether a scale also makes up a short float's deficit, which saves an instruction.

        float16 has no room for that beside MXFP4's scales.
        """
        form, cramped = self.form, self.dtype.name == "float16" and self.form.scale == "e8m0"
        return form.code in SHORT_FLOAT_FIELDS and bool(form.group) and not cramped

    @property
    def headroom(self) -> int:
        """The part of the deficit that the scales leave to the sums, so that they do not overflow."""
        if not self._folds:
            return super().headroom
        # bfloat16 then holds scales up to 2**49, and float16 NVFP4's greatest, which is 448.
        return 48 if self.dtype.name == "bfloat16" else 7 * (self.form.scale == "e4m3")

    def scale(self, word: Expr, shift: Expr) -> Expr:
        """In both halves of a register."""
        form = self.form
        gain = self._deficit(form.code) - self.headroom if self._folds else 0
        if form.scale_bytes == 4 or not self._folds:
            single = group_scale(form, word, shift)[0]
            return pack([variable("scale", single * 2.0**gain if gain else single)], self.dtype)[0]
        # The scales of a row's two groups lie 16 bits apart, so they are decoded together.
        low = word >> u32(shift % 16)
        if form.scale == "e8m0":
            two = (low & _both(255)) << u32(self._fraction)
        else:
            two = self._fma(self._widened("e4m3", low, 0), self._deficit("e4m3"), _NEGATIVE_ZERO)
        two = self._fma(two, gain, _NEGATIVE_ZERO)
        halves = registers("halves", 2, "uint16")
        ptx("mov.b32", halves[0], halves[1], two)
        return ptx_value("mov.b32", "uint32", halves[shift // 16], halves[shift // 16])

    def weights(self, word: Expr, index: int, scale: Expr, zero_point: Expr) -> Expr:
        if not self._folds:
            codes = self.pair(word, index, zero_point)
        elif self.form.code == "e2m1":
            codes = self._widened_nibbles(word, index)
        else:
            codes = self._widened(self.form.code, word, index * self.form.bits)
        return self._multiply_add(codes, scale, _NEGATIVE_ZERO) if self.form.group else codes

    def restored(self, weights: Expr) -> Expr:
        """At their true size."""
        return self._fma(weights, self.headroom, _NEGATIVE_ZERO) if self.headroom else weights

    def _widened_nibbles(self, word: Expr, index: int) -> Expr:
        """As `_widened`, but the signs of two pairs move away from their other bits at once."""
        # The two lie so far apart that the lower one's sign misses the upper one's other bits.
        apart, gap = (1 if self._fraction == 7 else 2), self._fraction - 1
        at = 4 * (index | apart)
        signs = _both(0x8000 | 0x8000 >> 4 * apart)
        spread = ptx_value(
            "lop3.b32", "uint32", _shifted(word, 12 - at), _shifted(word, gap - at), signs, _PICK
        )
        return _shifted(spread, at - 4 * index) & _both(0x8000 | 7 << gap)
