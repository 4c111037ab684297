"""The consumers' main loop for fp8 with a scale for each 128 of K.

Every slab's sums are scaled as they are promoted. A consumer does that one *part* of its tile at a time, so
the short sums take few registers. The tensor cores meanwhile serve another consumer, or the next part.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx
from tvm.script import tirx as script
from tvm.script.ir_builder import tirx as T

from metasched.codegen.emit import (
    Expr,
    Thread,
    assign,
    loop,
    ptx,
    registers,
    sync_warp,
    u32,
    unrolled,
    variable,
    when,
)
from metasched.codegen.fragments import FRAGMENT_COLUMNS, FRAGMENT_ROWS, Fragments
from metasched.codegen.hopper.block_scales import StagedScales
from metasched.codegen.hopper.pipeline import WGMMA_ROWS, Pipeline
from metasched.codegen.hopper.wgmma import SharedOperand, settle
from metasched.codegen.packed_fp8 import by_row
from metasched.codegen.shared_tile import ROW_BYTES, Stage
from metasched.codegen.tile_scheduler import Work
from metasched.codegen.values import VECTOR_BYTES, load_words

_WGMMA_K = 32
# Hides where a value came from, so that the compiler cannot compute it again later.
_PIN = '__device__ __forceinline__ void pin(uint64_t& value) { asm volatile("" : "+l"(value)); }\n'


class LeftOperand(Protocol):
    def arguments(self, stage: Expr, mn: Expr, k: Expr) -> list[Expr]: ...


class PackedFp8Operand:
    """Packed fp8 weights as `wgmma`'s A, in registers. The buffer holds slabs, each one tile after tile.

    A packed word holds two k of two rows, and `wgmma` wants four k of one row. Taking those of two words
    reorders each 16 of K, so B must be in the order of `activation_rounding.PACKED_ORDER`.
    """

    def __init__(self, thread: Thread, stage: Stage, buffer: str, first: Expr = 0) -> None:
        self.tile, self.stage_bytes = stage.buffers[buffer], stage.byte_count
        row = first + thread.warp % 4 * FRAGMENT_ROWS
        self.start = thread.shared + u32(stage.offset(buffer) + row * ROW_BYTES + thread.lane * VECTOR_BYTES)

    def arguments(self, stage: Expr, mn: Expr, k: Expr) -> list[Expr]:
        within = k // ROW_BYTES * self.tile.box_bytes + mn * ROW_BYTES + k % ROW_BYTES * FRAGMENT_ROWS
        words = load_words("shared", self.start + u32(stage * self.stage_bytes + within), VECTOR_BYTES)
        return [*by_row(*words[:2]), *by_row(*words[2:])]


@dataclass(frozen=True)
class _Part:
    slab: int
    block: int
    b: int  # which of the Bs
    column: int

    @property
    def ks(self) -> range:
        return range(self.slab * ROW_BYTES, (self.slab + 1) * ROW_BYTES, _WGMMA_K)


class ScaledMainLoop:
    """Multiplies `blocks` times 64 rows of `a`, from `first_row` of the tile, by each of `bs`.

    A part is `width` columns of one block and slab. Without `scales`, sums are only added. With `overlap`,
    the next part of a stage is multiplied while one is promoted, which takes a second set of short sums. With
    `ahead`, the wait for a stage falls while the one before is multiplied.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        a: LeftOperand,
        bs: Sequence[SharedOperand],
        blocks: int,
        first_row: Expr,
        scales: StagedScales | None,
        width: int,
        overlap: bool = False,
        ahead: bool = False,
    ) -> None:
        self.pipeline, self.a, self.bs, self.scales, self.width = pipeline, a, bs, scales, width
        self.thread, self.first_row, self.lag, self.ahead = pipeline.thread, first_row, int(overlap), ahead
        self.sums = [Fragments.allocate("sums", "float32", blocks, b.tile.extent, WGMMA_ROWS) for b in bs]
        self.recent = [
            Fragments.allocate("recent", "float32", 1, width, WGMMA_ROWS) for _ in range(1 + self.lag)
        ]
        self.parts = [
            _Part(slab, block, index, column)
            for slab, block in itertools.product(range(bs[0].tile.boxes), range(blocks))
            for index, b in enumerate(bs)
            for column in range(0, b.tile.extent, width)
        ]
        self.described = [each for each in (a, *bs) if isinstance(each, SharedOperand)]
        self.descriptors = registers("descriptors", len(self.described), "uint64")

    def start(self, work: Work) -> None:
        """The scales come with the stages, so it does not matter which tile is next."""

    def run(self, steps: Expr, after_issue: Callable[[Expr], None] = lambda step: None) -> list[Fragments]:
        """`after_issue` is told the number of each step as soon as the tensor cores have all of it."""
        last = len(self.parts) - 1
        for sums in self.sums:
            sums.clear()
        self._describe_stage()
        if self.ahead:
            self.pipeline.await_data()
        with loop("step", steps) as step:
            if not self.ahead:
                self.pipeline.await_data()
            for index, part in enumerate(self.parts):
                if part.b == part.column == 0:
                    left = [self._arguments(self.a, part.block * WGMMA_ROWS, k) for k in part.ks]
                self._issue(index, left)
                if index == last:
                    after_issue(step)
                if index >= self.lag:
                    self._promote(index - self.lag, self.lag, step + 1 < steps)
            if self.lag:
                self._promote(last, 0, step + 1 < steps)
        return self.sums

    def _describe_stage(self) -> None:
        """Done early, since the tensor cores may be idle from a promotion's end to the next instruction."""
        for place, operand in enumerate(self.described):
            assign(self.descriptors[place], operand.arguments(self.pipeline.stage, 0, 0)[0])
            T.evaluate(script.cuda.func_call("pin", self.descriptors[place], source_code=_PIN))

    def _arguments(self, operand: LeftOperand, mn: int, k: int) -> list[Expr]:
        if not isinstance(operand, SharedOperand):
            return operand.arguments(self.pipeline.stage, mn, k)
        at_stage = copy.copy(operand)
        at_stage.descriptor = self.descriptors[self.described.index(operand)]
        return at_stage.arguments(0, mn, k)

    def _issue(self, index: int, left: list[list[Expr]]) -> None:
        part, recent = self.parts[index], self.recent[index % len(self.recent)]
        ptx("wgmma.fence.sync.aligned")
        for k, arguments in zip(part.ks, left, strict=True):
            ptx(
                f"wgmma.mma_async.sync.aligned.m64n{self.width}k{_WGMMA_K}.f32.e4m3.e4m3",
                *(recent.values[each] for each in range(recent.count)),
                *arguments,
                *self._arguments(self.bs[part.b], part.column, k),
                tirx.const(k > part.ks.start, "bool"),  # the first instruction overwrites the sums
                1,
                1,
            )
        ptx("wgmma.commit_group.sync.aligned")

    def _promote(self, index: int, in_flight: int, more_steps: Expr) -> None:
        pipeline, part, recent = self.pipeline, self.parts[index], self.recent[index % len(self.recent)]
        factor = self._factors(part, self.scales) if self.scales else None  # while the tensor cores work
        if ends_stage := index == len(self.parts) - 1:
            finished = variable("finished", pipeline.stage)
            pipeline.advance()
            self._describe_stage()
            if self.ahead:
                with when(more_steps):
                    pipeline.await_data()
        ptx("wgmma.wait_group.sync.aligned", in_flight)
        if ends_stage:
            pipeline.release(finished)
        sums = self.sums[part.b]
        first = (part.block * sums.groups + part.column // FRAGMENT_COLUMNS) * 4
        with unrolled("i", recent.count) as i:
            settle(recent.values[i])
            total, short = sums.values[first + i], recent.values[i]
            assign(total, total + (short * factor(i) if factor else short))
            settle(total)  # or the compiler may put this off, and keep a copy of the short sum

    def _factors(self, part: _Part, scales: StagedScales) -> Callable[[Expr], Expr]:
        """The product of both scales, for each of a lane's short sums."""
        thread, down, span = self.thread, scales.sides[0], scales.sides[1 + part.b].span

        def read(side: int, entry: Expr, count: int = 1) -> list[Expr]:
            at = scales.address(thread, self.pipeline.stage, part.slab, scales.first(side) + entry)
            return [tirx.reinterpret("float32", word) for word in load_words("shared", at, 4 * count)]

        sync_warp()  # or ptxas waits for these loads between the part's first two instructions
        row = self.first_row + part.block * WGMMA_ROWS + thread.warp % 4 * FRAGMENT_ROWS
        entries = [row + thread.lane // 4 + half for half in (0, 8)] if down.span == 1 else [row // down.span]
        rows, first = [read(0, entry)[0] for entry in entries], part.column // span
        # A lane has two neighbouring columns of every eight.
        run, stride = (2, FRAGMENT_COLUMNS) if span == 1 else (1, span)
        runs = (part.column + self.width - 1) // stride - part.column // stride + 1
        factors = registers("factors", runs * run * len(rows), "float32")
        with unrolled("run", runs) as index:
            entry = first + (index * FRAGMENT_COLUMNS + thread.lane % 4 * 2 if span == 1 else index)
            for place, of_column in enumerate(read(1 + part.b, entry, run)):
                for half, of_row in enumerate(rows):
                    assign(found := factors[(index * run + place) * len(rows) + half], of_row * of_column)
                    settle(found)

        def factor(i: Expr) -> Expr:
            shared = (part.column + i // 4 * FRAGMENT_COLUMNS) // span - first
            return factors[(i // 4 * 2 + i % 2 if span == 1 else shared) * len(rows) + i // 2 % len(rows)]

        return factor
