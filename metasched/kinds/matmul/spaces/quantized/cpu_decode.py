"""CPU, packed weights: vectors of words are decoded where they lie, and meet A in the same order.

Sixteen neighbouring words hold two rows' codes for 64 or 32 of K. The same bits of each are one vector of
weights of one row, in a shuffled order. So A is shuffled alike once, and the weights never are.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from metasched.codegen.activation_rounding import round_in_place
from metasched.codegen.emit import Expr, cast, cpu_loop, when
from metasched.codegen.packed import PackedTile, code_value, group_scale, scale_in_step, scaled
from metasched.codegen.parameters import with_pointer_parameters
from metasched.codegen.tir_math import TirMath, apply_epilogue, widened
from metasched.kinds.matmul.spaces.invariance import OTHER_ORDER, order_is_fixed
from metasched.kinds.matmul.tir import operand_buffers
from metasched.records import Decisions
from metasched.runtime.artifact import ROWS
from metasched.spaces.base import Program, Sketch, Space
from metasched.spaces.sampling_weights import evenly, favour_fastest
from metasched.target import Target
from metasched.workload import Matmul
from metasched.workload.formats import TILE_ROWS
from metasched.workload.quantized import SCALE_BLOCK

_RUN = 16  # the words of four lanes, which hold the same two rows
_PANEL_ROWS = 4  # of weights, in the register tile that reads a panel
_PANEL_DEPTH = 1024  # this much of a few rows of A stays in L1
_PARALLEL_SHUFFLE = 1 << 15  # fewer elements of A are shuffled sooner than the threads are woken


class CpuDecode(Space):
    """`rows` of A share each decoded vector. With `panel`, a tile is decoded once for all of A instead."""

    name = "cpu_decode"
    quantized = True

    def share(self, workload: Matmul, target: Target) -> float:
        return float(target.kind == "cpu" and bool(workload.weights))

    def sketches(self, workload: Matmul, target: Target) -> list[Sketch]:
        estimates = []
        for panel, rows in itertools.product((0, 1), range(1, min(workload.m, 8) + 1)):
            registers = (_PANEL_ROWS + 1) * rows + 1 if panel else 2 * rows + 6
            if registers <= target.vector_registers and (workload.m > 1 or not panel):
                cycles = (
                    math.prod(_cycles(m, panel, rows) for m in (workload.min_m or workload.m, workload.m))
                    ** 0.5
                )
                estimates.append(({"panel": panel, "rows": rows}, cycles))
        # Only the lanes decide the order of a sum. Half of an AVX-512 vector is sometimes faster.
        widest = _lanes(target)
        widths = evenly((8, widest) if widest > 8 and not order_is_fixed(workload) else (widest,))
        return [Sketch(fixed, {"lanes": widths}, weight) for fixed, weight in favour_fastest(estimates, 6, 6)]

    def reject(self, workload: Matmul, target: Target, decisions: Decisions) -> str | None:
        return OTHER_ORDER if order_is_fixed(workload) and decisions["lanes"] != _lanes(target) else None

    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program:
        with IRBuilder() as builder, T.prim_func(s_tir=True):
            T.func_attr({"tirx.noalias": True})
            read, written = operand_buffers(workload, "int64")
            m = T.arg(ROWS, tirx.Var(ROWS, "int64")) if workload.min_m else workload.m
            DecodingKernel(workload, read, written["c"], m, **decisions).emit()
        return Program({name: with_pointer_parameters(builder.get())})


def _cycles(m: int, panel: int, rows: int) -> float:
    """For a vector of weights: its multiply-adds, and decoding it or loading it again in each pass."""
    passes = m // rows + m % rows
    return m / 2 + (2 + 0.4 * passes if panel else 1.2 * passes)


def _lanes(target: Target) -> int:
    return min(max(target.vector_bytes // 4, 4), _RUN)


def _floats(count: int, on_stack: bool = False) -> Any:
    shape = (cast(count, "int64"),)
    notes = {"disable_lower_builtin": tirx.const(1)} if on_stack else None  # or TVM takes it from the heap
    return T.alloc_buffer(shape, "float32", layout=None, annotations=notes)


@dataclass
class DecodingKernel:
    workload: Matmul
    read: dict[str, Any]
    c: Any
    m: Expr
    panel: int
    rows: int
    lanes: int

    def emit(self) -> None:
        self.prepare()
        with cpu_loop(self.packing.tiles, T.parallel) as index:
            self.multiply_tile(PackedTile(self.packing, self.read["b"], index), index, 0, self.m)

    def prepare(self) -> None:
        packing = self.workload.operands["b"].packed
        assert packing is not None
        self.packing, self.form, self.depth = packing, packing.format, packing.steps * packing.format.step
        self.a = self._shuffled_a()

    def multiply_tile(self, tile: PackedTile, index: Expr, first: Expr, count: Expr) -> None:
        """`count` rows of C from `first`, in the columns of its tile `index`."""
        whole = count // self.rows
        multiply = self._from_panel(tile) if self.panel else functools.partial(self._from_words, tile)
        with cpu_loop(whole) as block:
            self._rows(tile, index, first + block * self.rows, self.rows, multiply)
        if self.rows > 1 and (self.workload.min_m or self.workload.m % self.rows):
            with cpu_loop(count % self.rows) as row:
                self._rows(tile, index, first + whole * self.rows + row, 1, multiply)

    def _shuffled_a(self) -> Any:
        """In float32, with zeros past K, and in the order in which `_decode` meets the weights."""
        workload, pairs, lanes = self.workload, 16 // self.form.bits, self.lanes
        shuffled, span = _floats(workload.m * self.depth), _RUN * pairs
        kind = T.parallel if workload.m * self.depth >= _PARALLEL_SHUFFLE else T.serial
        with (
            cpu_loop(self.m, kind) as i,
            cpu_loop(self.depth // span) as load,
            cpu_loop(_RUN // lanes) as part,
        ):
            with (
                cpu_loop(2) as second,
                cpu_loop(pairs // 2) as upper,
                cpu_loop(lanes // 4) as own,
                cpu_loop(4) as word,
            ):
                k = load * span + (word * pairs + 2 * upper) * 4 + 2 * (part * (lanes // 4) + own) + second
                place = load * span + (part * pairs + second * (pairs // 2) + upper) * lanes + 4 * own + word
                at = workload.operands["a"].offset(0, i, tirx.min(k, workload.k - 1))
                value = widened(self.read["a"][at], workload.in_type)
                value = tirx.Select(k < workload.k, value, tirx.const(0, "float32"))
                T.buffer_store(shuffled, value, [i * self.depth + place])
        if workload.rounds_activations:  # the shuffle stays inside each 128 of K
            width = SCALE_BLOCK if workload.scaling == "block" else self.depth
            with cpu_loop(self.m * (self.depth // width), kind) as group:
                round_in_place(shuffled, group * width, width)
        return shuffled

    def _decode(self, tile: PackedTile, use: Callable[[Expr, Expr, Any], None]) -> None:
        """Calls `use` with each vector of weights, its row, and where it starts in the shuffled K.

        A tile's rows count as `2 * pair + lower` here. The innermost loop decodes one vector of words only:
        given more, LLVM decodes them all first, and runs out of registers.
        """
        form, lanes, pairs, parts = self.form, self.lanes, 16 // self.form.bits, _RUN // self.lanes
        weights = _floats(lanes, True)
        with cpu_loop(self.packing.steps) as step:
            scales = self._scales(tile, step)
            with cpu_loop(form.step_words // 128) as load, cpu_loop(parts) as part, cpu_loop(8) as pair:
                for second, index in itertools.product(range(2), range(pairs)):
                    row = 2 * pair + index % 2
                    with cpu_loop(lanes, T.vectorized) as lane:
                        word = tile.word(
                            step * form.step_words + load * 128 + pair * _RUN + part * lanes + lane
                        )
                        value = code_value(form, word, 16 * second + form.bits * index)
                        if scales:
                            value = scaled(
                                value, *(self._scale_of(each, pair, index % 2, lane) for each in scales)
                            )
                        T.buffer_store(weights, value, [lane])
                    vector = (load * parts + part) * pairs + second * pairs // 2 + index // 2
                    use(weights, row, step * form.step + vector * lanes)

    def _scales(self, tile: PackedTile, step: Expr) -> list[Any]:
        """A step's scales, and its offsets if there are zero points. Each byte of a word has its own run."""
        form, count, per_word = self.form, self.form.step_scale_words, 4 // (self.form.scale_bytes or 4)
        arrays = [_floats(count * per_word, True) for _ in range(bool(form.group) + (form.scale == "affine"))]
        first, width = self.packing.scales_at + step * count, min(count, self.lanes)
        for (which, array), byte in itertools.product(enumerate(arrays), range(per_word)):
            with cpu_loop(count // width) as vector, cpu_loop(width, T.vectorized) as lane:
                at = vector * width + lane
                T.buffer_store(
                    array, group_scale(form, tile.word(first + at), 8 * byte)[which], [byte * count + at]
                )
        return arrays

    def _scale_of(self, array: Any, pair: Expr, lower: int, lane: Expr) -> Expr:
        """Where a step has several groups, each of a tensor-core lane's four words holds 16 of K."""
        form, found = self.form, None
        for group in range(form.step_groups):
            word, shift = scale_in_step(form, pair, lower, group)
            own = array[shift // 8 * form.step_scale_words + word]
            found = own if found is None else tirx.Select((lane & 3) * 16 >= group * form.group, own, found)
        return found

    def _add(self, sums: Any, slot: Expr, weights: Any, at: Expr, row: Expr, k: Expr) -> None:
        with cpu_loop(self.lanes, T.vectorized) as lane:
            product = weights[at + lane] * self.a[row * self.depth + k + lane]
            T.buffer_store(sums, product + sums[slot * self.lanes + lane], [slot * self.lanes + lane])

    def _from_words(self, tile: PackedTile, sums: Any, first: Expr, count: int) -> None:
        def multiply(weights: Any, own: Expr, k: Expr) -> None:
            for row in range(count):
                self._add(sums, own * count + row, weights, 0, first + row, k)

        self._decode(tile, multiply)

    def _from_panel(self, tile: PackedTile) -> Callable[[Any, Expr, int], None]:
        panel, steps, lanes = _floats(TILE_ROWS * self.depth), self.packing.steps, self.lanes

        def place(quad: Expr, k: Expr, row: Expr) -> Expr:
            return (quad * self.depth + k) * _PANEL_ROWS + row * lanes

        def keep(weights: Any, own: Expr, k: Expr) -> None:
            with cpu_loop(lanes, T.vectorized) as lane:
                T.buffer_store(panel, weights[lane], [place(own // _PANEL_ROWS, k, own % _PANEL_ROWS) + lane])

        self._decode(tile, keep)
        fitting = range(1, _PANEL_DEPTH // self.form.step + 1)
        depth = max(each for each in fitting if steps % each == 0) * self.form.step

        def multiply(sums: Any, first: Expr, count: int) -> None:
            with cpu_loop(self.depth // depth) as block, cpu_loop(TILE_ROWS // _PANEL_ROWS) as quad:
                with cpu_loop(depth // lanes) as vector:
                    k = block * depth + vector * lanes
                    for own, row in itertools.product(range(_PANEL_ROWS), range(count)):
                        slot = (quad * _PANEL_ROWS + own) * count + row
                        self._add(sums, slot, panel, place(quad, k, own), first + row, k)

        return multiply

    def _rows(self, tile: PackedTile, index: Expr, first: Expr, count: int, multiply: Any) -> None:
        """`count` rows of C, in the columns of one tile."""
        workload, lanes = self.workload, self.lanes
        sums = _floats(TILE_ROWS * count * lanes, True)
        with cpu_loop(TILE_ROWS * count) as slot, cpu_loop(lanes, T.vectorized) as lane:
            T.buffer_store(sums, tirx.const(0, "float32"), [slot * lanes + lane])
        multiply(sums, first, count)
        with cpu_loop(count) as row, cpu_loop(TILE_ROWS) as own, when(index * TILE_ROWS + own < workload.n):
            i, j, slot = first + row, index * TILE_ROWS + own, (own % 8 * 2 + own // 8) * count + row
            total = functools.reduce(operator.add, (sums[slot * lanes + lane] for lane in range(lanes)))
            elements = {
                each.name: self.read[each.name][each.offset(0, i, j)] for each in workload.epilogue_operands
            }
            functions, total = TirMath(workload.epilogue_type), tile.row_scaled(total, own % 8, own // 8)
            value = functions.for_store(
                apply_epilogue(workload.steps, functions, total, elements), workload.out_type
            )
            T.buffer_store(self.c, value, [workload.operands["c"].offset(0, i, j)])
