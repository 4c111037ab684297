"""CPU, packed weights: vectors of words are decoded where they lie, and meet A in the same order.

Sixteen neighbouring words hold two rows' codes for 64 or 32 of K. The same bits of each are one vector of
weights of one row, in a shuffled order. So A is shuffled alike once, and the weights never are.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from metasched.codegen.emit import Expr, cast, when
from metasched.codegen.packed import PackedTile, code_value, group_scale, scaled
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


@contextmanager
def _loop(count: Expr, kind: Any = T.serial) -> Iterator[Expr]:
    with kind(cast(0, "int64"), cast(count, "int64")) as index:
        yield index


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
        with _loop(self.packing.tiles, T.parallel) as index:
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
        with _loop(whole) as block:
            self._rows(tile, index, first + block * self.rows, self.rows, multiply)
        if self.rows > 1 and (self.workload.min_m or self.workload.m % self.rows):
            with _loop(count % self.rows) as row:
                self._rows(tile, index, first + whole * self.rows + row, 1, multiply)

    def _shuffled_a(self) -> Any:
        """In float32, with zeros past K."""
        workload, pairs = self.workload, 16 // self.form.bits
        shuffled, span = _floats(workload.m * self.depth), _RUN * pairs
        kind = T.parallel if workload.m * self.depth >= _PARALLEL_SHUFFLE else T.serial
        with _loop(self.m, kind) as i, _loop(self.depth // span) as load:
            with _loop(2) as second, _loop(pairs // 2) as upper, _loop(4) as lane, _loop(4) as word:
                k = load * span + (word * pairs + 2 * upper) * 4 + 2 * lane + second
                place = (second * (pairs // 2) + upper) * _RUN + 4 * lane + word
                at = workload.operands["a"].offset(0, i, tirx.min(k, workload.k - 1))
                value = widened(self.read["a"][at], workload.in_type)
                value = tirx.Select(k < workload.k, value, tirx.const(0, "float32"))
                T.buffer_store(shuffled, value, [i * self.depth + load * span + place])
        return shuffled

    def _decoded(self, tile: PackedTile, step: Expr, pair: Expr) -> Iterator[tuple[Expr, int, Any]]:
        """Each vector of a step's two rows: where it starts in the shuffled K, its row, and its weights."""
        form, lanes, pairs = self.form, self.lanes, 16 // self.form.bits
        scales, weights = [self._scales(tile, step, pair, lower) for lower in (0, 1)], _floats(lanes, True)
        for load, second, index, part in itertools.product(
            range(form.step_words // 128), range(2), range(pairs), range(0, _RUN, lanes)
        ):
            with _loop(lanes, T.vectorized) as lane:
                word = tile.word(step * form.step_words + load * 128 + pair * _RUN + part + lane)
                value = code_value(form, word, 16 * second + form.bits * index)
                if form.group:
                    value = scaled(
                        value, *(None if each is None else each[lane] for each in scales[index % 2])
                    )
                T.buffer_store(weights, value, [lane])
            first = (load * pairs + second * pairs // 2 + index // 2) * _RUN + part
            yield step * form.step + first, index % 2, weights

    def _scales(self, tile: PackedTile, step: Expr, pair: Expr, lower: int) -> list[Any]:
        """Vectors of the scale and of the offset. Each of a lane's four words has 16 of K to itself."""
        form, vectors = self.form, []
        for which in range(2 if form.scale == "affine" else bool(form.group)):
            vectors.append(_floats(self.lanes, True))
            with _loop(self.lanes, T.vectorized) as lane:
                bits = None
                for group in range(form.step_groups):
                    at, shift = tile.scale_place(step, pair, lower, group)
                    own = tile.word(at) >> cast(shift, "uint32")
                    bits = (
                        own if bits is None else tirx.Select((lane & 3) * 16 >= group * form.group, own, bits)
                    )
                T.buffer_store(vectors[-1], group_scale(form, bits, 0)[which], [lane])
        return [*vectors, None][:2]

    def _add(self, sums: Any, slot: Expr, weights: Any, at: Expr, row: Expr, k: Expr) -> None:
        with _loop(self.lanes, T.vectorized) as lane:
            product = weights[at + lane] * self.a[row * self.depth + k + lane]
            T.buffer_store(sums, product + sums[slot * self.lanes + lane], [slot * self.lanes + lane])

    def _from_words(self, tile: PackedTile, sums: Any, first: Expr, count: int) -> None:
        with _loop(self.packing.steps) as step, _loop(8) as pair:
            for k, lower, weights in self._decoded(tile, step, pair):
                for row in range(count):
                    self._add(sums, (2 * pair + lower) * count + row, weights, 0, first + row, k)

    def _from_panel(self, tile: PackedTile) -> Callable[[Any, Expr, int], None]:
        panel, steps, lanes = _floats(TILE_ROWS * self.depth), self.packing.steps, self.lanes

        def place(quad: Expr, k: Expr, row: Expr) -> Expr:
            return (quad * self.depth + k) * _PANEL_ROWS + row * lanes

        with _loop(steps) as step, _loop(8) as pair:
            for k, lower, weights in self._decoded(tile, step, pair):
                with _loop(lanes, T.vectorized) as lane:
                    T.buffer_store(panel, weights[lane], [place(pair // 2, k, pair % 2 * 2 + lower) + lane])
        fitting = range(1, _PANEL_DEPTH // self.form.step + 1)
        depth = max(each for each in fitting if steps % each == 0) * self.form.step

        def multiply(sums: Any, first: Expr, count: int) -> None:
            with _loop(self.depth // depth) as block, _loop(TILE_ROWS // _PANEL_ROWS) as quad:
                with _loop(depth // lanes) as vector:
                    k = block * depth + vector * lanes
                    for own, row in itertools.product(range(_PANEL_ROWS), range(count)):
                        slot = (quad * _PANEL_ROWS + own) * count + row
                        self._add(sums, slot, panel, place(quad, k, own), first + row, k)

        return multiply

    def _rows(self, tile: PackedTile, index: Expr, first: Expr, count: int, multiply: Any) -> None:
        """`count` rows of C, in the columns of one tile."""
        workload, lanes = self.workload, self.lanes
        sums = _floats(TILE_ROWS * count * lanes, True)
        with _loop(TILE_ROWS * count) as slot, _loop(lanes, T.vectorized) as lane:
            T.buffer_store(sums, tirx.const(0, "float32"), [slot * lanes + lane])
        multiply(sums, first, count)
        with _loop(count) as row, _loop(TILE_ROWS) as own, when(index * TILE_ROWS + own < workload.n):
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
