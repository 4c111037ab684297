"""Moves elements between memory, 32-bit words and the types that arithmetic uses."""

from collections.abc import Sequence
from functools import partial

from tvm import tirx

from metasched.codegen import fast_math
from metasched.codegen.emit import Expr, cast, ptx, ptx_value, registers, u32, variable
from metasched.codegen.tir_math import TirMath
from metasched.workload import DType

VECTOR_BYTES = 16  # the widest load or store


def global_address(base: Expr, elements: Expr, element_bytes: int) -> Expr:
    return base + cast(cast(elements, "int64") * element_bytes, "uint64")


def wide(index: Expr) -> Expr:
    """Widens an index, because offsets into global memory may pass 2**31."""
    return cast(index, "int64")


def _access(byte_count: int) -> str:
    return {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[byte_count]


def load_words(space: str, address: Expr, byte_count: int) -> list[Expr]:
    """Fewer than 4 bytes land in the low bits of one word."""
    array = registers("words", max(1, byte_count // 4), "uint32")
    words = [array[index] for index in range(max(1, byte_count // 4))]
    ptx(f"ld.{space}.{_access(byte_count)}", *words, address)
    return words


def store_words(space: str, address: Expr, words: Sequence[Expr], byte_count: int) -> None:
    ptx(f"st.{space}.{_access(byte_count)}", address, *words)


def join_bits(pieces: Sequence[Expr], piece_bytes: int) -> list[Expr]:
    """Words from pieces of 1, 2 or 4 bytes, each in the low bits of a word whose other bits are zero."""
    per_word = 4 // piece_bytes
    words = []
    for first in range(0, len(pieces), per_word):
        word = pieces[first]
        for place, piece in enumerate(pieces[first + 1 : first + per_word], 1):
            word = word | (piece << u32(8 * piece_bytes * place))
        words.append(word)
    return words


def unpack(words: Sequence[Expr], dtype: DType, count: int) -> list[Expr]:
    """`count` elements, each widened to the dtype's accumulator."""
    if dtype.size == 8:
        pairs = zip(words[::2], words[1::2], strict=True)
        return [ptx_value("mov.b64", dtype.name, low, high) for low, high in pairs]
    if dtype.size == 4:
        return [tirx.reinterpret(dtype.name, word) for word in words]
    per_word = 4 // dtype.size
    pieces = [words[i // per_word] >> u32(i % per_word * 8 * dtype.size) for i in range(count)]
    if dtype.is_float:
        return [ptx_value(f"cvt.f32.{dtype.ptx}", "float32", cast(piece, "uint16")) for piece in pieces]
    return [cast(cast(piece, dtype.name), dtype.accumulator.name) for piece in pieces]


def pack(values: Sequence[Expr], dtype: DType, relu: bool = False) -> list[Expr]:
    """The words that hold `values` rounded to `dtype`. The conversion to a 16-bit float can apply `relu`."""
    if dtype.size == 8:
        bits = [tirx.reinterpret("uint64", cast(value, dtype.name)) for value in values]
        return [u32(each >> cast(shift, "uint64")) for each in bits for shift in (0, 32)]
    if dtype.size == 4:
        return [tirx.reinterpret("uint32", cast(value, dtype.name)) for value in values]
    if dtype.is_float:
        singles = [cast(value, "float32") for value in (*values, values[-1])]
        return [
            ptx_value(
                f"cvt.rn{'.relu' * relu}.{dtype.ptx}x2.f32", "uint32", singles[first + 1], singles[first]
            )
            for first in range(0, len(values), 2)
        ]
    return join_bits([u32(value) & u32(256**dtype.size - 1) for value in values], dtype.size)


_exp2 = partial(ptx_value, "ex2.approx.ftz.f32", "float32")
_reciprocal = partial(ptx_value, "rcp.approx.ftz.f32", "float32")


class GpuMath(TirMath):
    """Uses the special-function unit, whose results are within two units in the last place."""

    def named(self, x: Expr) -> Expr:
        return variable("value", x)

    def erf(self, x: Expr) -> Expr:
        return fast_math.erf(self.named(x), _exp2) if self.dtype == "float32" else super().erf(x)

    def gelu(self, x: Expr) -> Expr:
        """For float32 only."""
        return fast_math.gelu(
            self.named(x), _exp2, lambda y: ptx_value("max.NaN.f32", "float32", y, self.constant(0))
        )

    def sigmoid(self, x: Expr) -> Expr:
        return fast_math.sigmoid(x, _exp2, _reciprocal) if self.dtype == "float32" else super().sigmoid(x)

    def round_to(self, x: Expr, dtype: DType) -> Expr:
        return cast(unpack(pack([x], dtype), dtype, 1)[0], self.dtype)


def float_from_bits(bits: Expr) -> Expr:
    return tirx.reinterpret("float32", bits)
