"""Rounds 16-bit activations to fp8, with a scale for each row or each 128 of K.

A scale is the least power of two that brings its group within E4M3's range. Dividing by it is exact, so every
device finds the same codes. An infinity or a NaN makes its group's scale infinite, so no result is finite.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from metasched.codegen.emit import (
    WARP,
    Expr,
    Grid,
    Thread,
    assign,
    await_previous_kernel,
    build_kernel,
    cpu_loop,
    loop,
    ptx_value,
    sync_block,
    u32,
    variable,
    when,
)
from metasched.codegen.inputs import Input, Inputs
from metasched.codegen.values import (
    VECTOR_BYTES,
    float_from_bits,
    global_address,
    join_bits,
    load_words,
    pack,
    store_words,
    unpack,
    wide,
)
from metasched.integers import ceil_div, round_up
from metasched.runtime.artifact import ROWS, WORKSPACE
from metasched.workload import DTYPES, Operand
from metasched.workload.quantized import LEAST_SCALE_EXPONENT, SCALE_BLOCK

# Where each place of a run takes its element from, for weights that `PackedFp8Operand` reads.
PACKED_ORDER = (0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15)
_RUN = len(PACKED_ORDER)  # the elements that a thread rounds at once
_THREADS, _MOST_THREADS = 256, 1024
_FRACTION, _BIAS = 23, 127  # of a float32
_INFINITY = 255 << _FRACTION


def size_bits(x: Expr) -> Expr:
    """Those of a float32's magnitude. They compare as the numbers do, and a NaN's are the greatest."""
    return tirx.reinterpret("uint32", x) & u32(0x7FFFFFFF)


def scale_for(largest: Expr) -> tuple[Expr, Expr]:
    """The scale of a group whose greatest `size_bits` are these, and its inverse."""
    # 448 is 1.75 * 2**8, so a fraction above 0.75 must carry into the exponent.
    exponent = (largest + u32(2 ** (_FRACTION - 2) - 1)) >> u32(_FRACTION)
    bits = (tirx.max(exponent, u32(_BIAS + 8 + LEAST_SCALE_EXPONENT)) - u32(8)) << u32(_FRACTION)
    scale = tirx.Select(largest < u32(_INFINITY), bits, u32(_INFINITY))
    return float_from_bits(scale), float_from_bits(u32(2 * _BIAS << _FRACTION) - bits)


def rounded(x: Expr, scale: Expr, inverse: Expr) -> Expr:
    """A float32's code times its scale, in plain TIR, for devices that have no fp8."""
    y, dropped = x * inverse, _FRACTION - 3
    bits = tirx.reinterpret("uint32", y)
    to_even = bits + u32(2 ** (dropped - 1) - 1) + ((bits >> u32(dropped)) & u32(1))
    normal = float_from_bits(to_even & u32(2**32 - 2**dropped))
    subnormal = tirx.nearbyint(y * 512.0) * tirx.const(2.0**-9, "float32")
    code = tirx.Select(size_bits(y) < u32(_BIAS - 6 << _FRACTION), subnormal, normal)
    return tirx.Select(size_bits(x) < u32(_INFINITY), code * scale, x - x)


def round_in_place(buffer: Any, first: Expr, count: int) -> None:
    """On a CPU: one group of float32 values in a buffer."""
    largest = variable("largest", u32(0))
    with cpu_loop(count) as index:
        assign(largest, tirx.max(largest, size_bits(buffer[first + index])))
    scale, inverse = (variable("scale", each) for each in scale_for(largest))
    with cpu_loop(count) as index:
        assign(buffer[first + index], rounded(buffer[first + index], scale, inverse))


def fp8_words(values: list[Expr]) -> list[Expr]:
    """The E4M3 codes of float32 values, four to a word. This needs sm_89."""
    pairs = zip(values[::2], values[1::2], strict=True)
    return join_bits([u32(ptx_value("cvt.rn.satfinite.e4m3x2.f32", "uint16", b, a)) for a, b in pairs], 2)


@dataclass(frozen=True)
class Rounding:
    """A kernel that leaves [M,K] activations in the workspace, from `offset` on.

    They become fp8 `codes` and float32 `scales`, or else, `widened`, their products in the source's dtype.
    """

    source: Operand
    scaling: str
    offset: int = 0
    packed_order: bool = False
    widened: bool = False

    @property
    def _runs(self) -> int:
        """Of a row. It is padded with zeros to whole blocks."""
        return round_up(self.source.columns, SCALE_BLOCK) // _RUN

    @property
    def codes(self) -> Input:
        """With `widened`, they lie as the source does."""
        rows, columns, ranged = self.source.rows, self._runs * _RUN, bool(self.source.run_time_rows)
        stored = Operand(WORKSPACE, DTYPES["float8_e4m3fn"], 1, rows, columns, columns, rows * columns, 2)
        if self.widened:
            stored = Operand(WORKSPACE, self.source.dtype, *self.source.extents, self.source.pitch, 0, 2)
        return Input(stored, True, self.offset, ranged)

    @property
    def scales_offset(self) -> int:
        """They are [M,K/128], or [M]."""
        return self.offset + round_up(self.codes.stored.span_bytes, 256)

    @property
    def end(self) -> int:
        scales = self._runs * _RUN // SCALE_BLOCK if self.scaling == "block" else 1
        return self.scales_offset + round_up(4 * self.source.rows * scales, 256)

    def kernel(self, pdl: int) -> Any:
        rows, by_row = self.source.rows, self.scaling == "row"
        threads = min(_MOST_THREADS, round_up(self._runs, WARP)) if by_row else _THREADS
        blocks = rows if by_row else ceil_div(rows * self._runs, threads)
        grid = Grid(blocks, threads, 4 * WARP * by_row, dependent=bool(pdl))

        def body(thread: Thread) -> None:
            await_previous_kernel(pdl)
            self._round_row(thread, threads) if by_row else self._round_blocks(thread)

        buffers = [self.source.name, WORKSPACE, *[ROWS] * bool(self.source.run_time_rows)]
        return build_kernel(grid, buffers, [], body)

    def _round_blocks(self, thread: Thread) -> None:
        """Eight neighbouring lanes share a scale."""
        index, lanes = variable("index", wide(thread.block) * _THREADS + thread.index), SCALE_BLOCK // _RUN
        row, run = variable("row", index // self._runs, "int32"), variable("run", index % self._runs, "int32")
        rows = thread.rows(self.source.rows)
        values = self._read(thread, tirx.min(row, rows - 1), run)
        scale, inverse = (variable("scale", each) for each in scale_for(_across(_largest(values), lanes)))
        with when(row < rows):
            self._write(thread, row, run, values, scale, inverse)
            self._write_scale(thread, index // lanes, scale, run % lanes == 0)

    def _round_row(self, thread: Thread, threads: int) -> None:
        """A block takes a row. A row that is longer than its threads hold is read twice."""
        row, passes = thread.block, ceil_div(self._runs, threads)

        def later_runs(use: Callable[[Expr, list[Expr]], None]) -> None:
            if passes > 1:
                with loop("pass", passes - 1) as index:
                    run = variable("run", (index + 1) * threads + thread.index)
                    use(run, self._read(thread, row, run))

        with when(row < thread.rows(self.source.rows)):
            values = self._read(thread, row, thread.index)
            largest = variable("largest", _largest(values))
            later_runs(lambda _, more: assign(largest, tirx.max(largest, _largest(more))))
            of_warp = _across(largest, WARP)
            with when(thread.lane == 0):
                store_words("shared", thread.shared + u32(4 * thread.warp), [of_warp], 4)
            sync_block()
            at = thread.shared + u32(4 * tirx.min(thread.lane, threads // WARP - 1))
            of_row = _across(load_words("shared", at, 4)[0], WARP)
            scale, inverse = (variable("scale", each) for each in scale_for(of_row))
            self._write(thread, row, thread.index, values, scale, inverse)
            later_runs(lambda run, more: self._write(thread, row, run, more, scale, inverse))
            self._write_scale(thread, row, scale, thread.index == 0)

    @property
    def _piece(self) -> int:
        """The most elements that one access to the source can take."""
        length, source = VECTOR_BYTES // self.source.dtype.size, self.source
        while source.columns % length or not source.rows_aligned(length * source.dtype.size):
            length //= 2
        return length

    def _read(self, thread: Thread, row: Expr, run: Expr) -> list[Expr]:
        source, piece, values = self.source, self._piece, list[Expr]()
        for first in range(0, _RUN, piece):
            k = run * _RUN + first
            at = Input(source, True).address(thread, 0, row, tirx.min(k, source.columns - piece))
            loaded = load_words("global", at, piece * source.dtype.size)
            words = [variable("word", tirx.Select(k < source.columns, each, u32(0))) for each in loaded]
            values += unpack(words, source.dtype, piece)
        return values

    def _write(
        self, thread: Thread, row: Expr, run: Expr, values: list[Expr], scale: Expr, inverse: Expr
    ) -> None:
        dtype, piece = self.source.dtype, self._piece
        if not self.widened:
            order = PACKED_ORDER if self.packed_order else range(_RUN)
            words = fp8_words([values[index] * inverse for index in order])
            with when(run < self._runs):
                store_words("global", self.codes.address(thread, 0, row, run * _RUN), words, VECTOR_BYTES)
            return
        for first in range(0, _RUN, piece):
            words = pack([rounded(each, scale, inverse) for each in values[first : first + piece]], dtype)
            with when((k := run * _RUN + first) < self.source.columns):
                store_words("global", self.codes.address(thread, 0, row, k), words, piece * dtype.size)

    def _write_scale(self, thread: Thread, index: Expr, scale: Expr, mine: Expr) -> None:
        if not self.widened:
            at = global_address(global_address(thread.addresses[WORKSPACE], self.scales_offset, 1), index, 4)
            with when(mine):
                store_words("global", at, [tirx.reinterpret("uint32", scale)], 4)


@dataclass(frozen=True, kw_only=True)
class RoundedInputs(Inputs):
    """Their A is what `rounding` leaves in the workspace, or a copy of that."""

    rounding: Rounding

    def copy_kernels(self, name: str, pdl: int, in_blocks: bool = False) -> dict[str, Any]:
        return {f"{name}_round": self.rounding.kernel(pdl)} | super().copy_kernels(name, pdl, in_blocks)


def _largest(values: list[Expr]) -> Expr:
    largest = variable("largest", size_bits(values[0]))
    for value in values[1:]:
        assign(largest, tirx.max(largest, size_bits(value)))
    return largest


def _across(value: Expr, lanes: int) -> Expr:
    """The greatest of each `lanes` neighbouring lanes' values."""
    largest = variable("largest", value)
    for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
        other = ptx_value("shfl_sync.bfly.b32", "uint32", largest, u32(distance), u32(31), u32(0xFFFFFFFF))
        assign(largest, tirx.max(largest, other))
    return largest
