"""Reads packed weights in plain TIR, which any device runs and TVM can vectorise."""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from metasched.codegen.emit import Expr, u32
from metasched.codegen.values import float_from_bits
from metasched.workload.formats import Packing, WeightFormat

SHORT_FLOAT_FIELDS = {"e4m3": (4, 3), "e2m1": (2, 1)}  # bits of exponent and of fraction


def _short_float(kind: str, word: Expr, shift: Expr) -> Expr:
    """Never makes a subnormal float32, on which some CPUs are a hundred times slower."""
    exponent, fraction = SHORT_FLOAT_FIELDS[kind]
    bias, top = 2 ** (exponent - 1) - 1, word << (u32(31 - exponent - fraction) - u32(shift))
    fields = (top >> u32(8 - exponent)) & u32((2 ** (exponent + fraction) - 1) << (23 - fraction))
    normal = float_from_bits(fields + u32((127 - bias) << 23))
    # With the exponent 0 there is no leading one. Only then is the second of these the smaller.
    size = tirx.min(normal, normal * 2.0 + tirx.const(-(2.0 ** (1 - bias)), "float32"))
    return float_from_bits(tirx.reinterpret("uint32", size) | (top & u32(1 << 31)))


def code_value(form: WeightFormat, word: Expr, shift: Expr) -> Expr:
    """The code that starts at bit `shift` of a uint32, in float32."""
    if form.code == "uint4":
        return tirx.reinterpret("int32", (word >> u32(shift)) & u32(15)).astype("float32")
    if form.code == "int8":
        return (tirx.reinterpret("int32", word << (u32(24) - u32(shift))) >> 24).astype("float32")
    return _short_float(form.code, word, shift)


def group_scale(form: WeightFormat, word: Expr, shift: Expr) -> tuple[Expr, Expr]:
    """The scale that starts at bit `shift`, and what a zero point, if any, adds to a scaled code."""
    if form.scale == "affine":
        scale = float_from_bits(word & u32(0xFFFFFFF0))
        return scale, -(tirx.reinterpret("int32", word & u32(15)).astype("float32") * scale)
    if form.scale == "e8m0":  # 2**-127 is a subnormal float32
        return float_from_bits(tirx.max(((word >> u32(shift)) & u32(255)) << u32(23), u32(1 << 22))), None
    return _short_float("e4m3", word, shift) if form.scale == "e4m3" else float_from_bits(word), None


def scaled(value: Expr, scale: Expr, offset: Expr = None) -> Expr:
    return value * scale if offset is None else value * scale + offset


def scale_in_step(form: WeightFormat, pair: Expr, lower: Expr, group: Expr) -> tuple[Expr, Expr]:
    """Which of a step's words of scales holds that of its `group`-th group, and from which bit on."""
    if form.block_rows > 1:
        return 0, 0
    byte = (2 * group + lower) * form.scale_bytes
    return pair * (form.step_scale_words // 8) + byte // 4, byte % 4 * 8


class PackedTile:
    """One tile's words. A row is `pair + 8 * lower`, as a tensor core's lanes hold rows."""

    def __init__(self, packing: Packing, buffer: Any, tile: Expr) -> None:
        self.packing, self.form = packing, packing.format
        self.word: Callable[[Expr], Expr] = lambda at: tirx.reinterpret(
            "uint32", buffer[tile * packing.tile_words + at]
        )

    def row_scaled(self, value: Expr, pair: Expr, lower: Expr) -> Expr:
        if not self.form.row_scales:
            return value
        return value * float_from_bits(self.word(self.packing.row_scales_at + 2 * pair + lower))

    def weight(self, row: Expr, k: Expr) -> Expr:
        form, pair, lower, pairs = self.form, row % 8, row // 8, 16 // self.form.bits
        register = k // 16 * 4 + k // 8 % 2 * 2 + lower  # counting on through all of a lane's instructions
        at = register // (4 * pairs) * 128 + (4 * pair + k // 2 % 4) * 4 + register // pairs % 4
        value = code_value(form, self.word(at), register % pairs * form.bits + k % 2 * 16)
        if form.group:
            at, shift = scale_in_step(form, pair, lower, k % form.step // form.group)
            at += self.packing.scales_at + k // form.step * form.step_scale_words
            value = scaled(value, *group_scale(form, self.word(at), shift))
        return self.row_scaled(value, pair, lower)
