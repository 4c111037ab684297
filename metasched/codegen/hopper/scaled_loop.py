"""The consumers' main loop for fp8 with a scale for each 128 of K.

Every slab's sums are scaled as they are promoted. A consumer does that one *part* of its tile at a time, so
the short sums take few registers. The tensor cores meanwhile serve another consumer, or the next part.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from metasched.codegen.emit import Expr, Thread, assign, loop, ptx, ptx_value, registers, u32, unrolled
from metasched.codegen.fragments import FRAGMENT_COLUMNS, FRAGMENT_ROWS, Fragments
from metasched.codegen.hopper.block_scales import StagedScales
from metasched.codegen.hopper.pipeline import WGMMA_ROWS, Pipeline
from metasched.codegen.hopper.wgmma import SharedOperand, settle
from metasched.codegen.shared_tile import ROW_BYTES, Stage
from metasched.codegen.tile_scheduler import Work
from metasched.codegen.values import VECTOR_BYTES, load_words

_WGMMA_K = 32
_EVEN_BYTES, _ODD_BYTES = 0x6420, 0x7531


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
        return [
            ptx_value("prmt.b32", "uint32", words[first], words[first + 1], u32(selector))
            for first in (0, 2)
            for selector in (_EVEN_BYTES, _ODD_BYTES)
        ]


@dataclass(frozen=True)
class _Part:
    slab: int
    block: int
    b: int  # which of the Bs
    column: int


class ScaledMainLoop:
    """Multiplies `blocks` times 64 rows of `a`, from `first_row` of the tile, by each of `bs`.

    A part is `width` columns of one block and slab. With `overlap`, the next part of a stage is multiplied
    while one is promoted, which takes a second set of short sums. Without `scales`, sums are only added.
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
    ) -> None:
        self.pipeline, self.a, self.bs, self.scales, self.width = pipeline, a, bs, scales, width
        self.thread, self.first_row, self.lag = pipeline.thread, first_row, int(overlap)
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

    def start(self, work: Work) -> None:
        """The scales come with the stages, so it does not matter which tile is next."""

    def run(self, steps: Expr, after_issue: Callable[[Expr], None] = lambda step: None) -> list[Fragments]:
        """`after_issue` is told the number of each step as soon as the tensor cores have all of it."""
        pipeline, last = self.pipeline, len(self.parts) - 1
        for sums in self.sums:
            sums.clear()
        with loop("step", steps) as step:
            pipeline.await_data()
            for index, part in enumerate(self.parts):
                ks = range(part.slab * ROW_BYTES, (part.slab + 1) * ROW_BYTES, _WGMMA_K)
                if part.b == part.column == 0:
                    left = [self.a.arguments(pipeline.stage, part.block * WGMMA_ROWS, k) for k in ks]
                self._issue(part, ks, left, self.recent[index % len(self.recent)])
                if index == last:
                    after_issue(step)
                if index >= self.lag:
                    self._promote(index - self.lag, in_flight=self.lag)
            if self.lag:
                self._promote(last, in_flight=0)
            pipeline.advance()
        return self.sums

    def _issue(self, part: _Part, ks: range, left: list[list[Expr]], recent: Fragments) -> None:
        ptx("wgmma.fence.sync.aligned")
        for k, arguments in zip(ks, left, strict=True):
            ptx(
                f"wgmma.mma_async.sync.aligned.m64n{self.width}k{_WGMMA_K}.f32.e4m3.e4m3",
                *(recent.values[index] for index in range(recent.count)),
                *arguments,
                *self.bs[part.b].arguments(self.pipeline.stage, part.column, k),
                tirx.const(k > ks.start, "bool"),  # the first instruction overwrites the sums
                1,
                1,
            )
        ptx("wgmma.commit_group.sync.aligned")

    def _promote(self, index: int, in_flight: int) -> None:
        part, recent = self.parts[index], self.recent[index % len(self.recent)]
        factor = self._factors(part, self.scales) if self.scales else None  # while the tensor cores work
        ptx("wgmma.wait_group.sync.aligned", in_flight)
        if index == len(self.parts) - 1:
            self.pipeline.release(self.pipeline.stage)
        sums = self.sums[part.b]
        first = (part.block * sums.groups + part.column // FRAGMENT_COLUMNS) * 4
        with unrolled("i", recent.count) as i:
            settle(recent.values[i])
            total, short = sums.values[first + i], recent.values[i]
            assign(total, total + (short * factor(i) if factor else short))
            settle(total)  # or the compiler may put this off, and keep a copy of the short sum

    def _factors(self, part: _Part, scales: StagedScales) -> Callable[[Expr], Expr]:
        """The product of both scales, for each of a lane's short sums."""
        thread, down, across = self.thread, scales.sides[0], scales.sides[1 + part.b]

        def read(side: int, entry: Expr, count: int = 1) -> list[Expr]:
            at = scales.address(thread, self.pipeline.stage, part.slab, scales.first(side) + entry)
            return [tirx.reinterpret("float32", word) for word in load_words("shared", at, 4 * count)]

        row = self.first_row + part.block * WGMMA_ROWS + thread.warp % 4 * FRAGMENT_ROWS
        entries = [row + thread.lane // 4 + half for half in (0, 8)] if down.span == 1 else [row // down.span]
        rows = [read(0, entry)[0] for entry in entries]
        first, each_own = part.column // across.span, across.span == 1
        run = 2 if each_own else 1  # a lane has two neighbouring columns of every eight
        runs = (part.column + self.width - 1) // max(across.span, FRAGMENT_COLUMNS) + 1
        runs -= part.column // max(across.span, FRAGMENT_COLUMNS)
        factors = registers("factors", runs * run * len(rows), "float32")
        with unrolled("run", runs) as index:
            entry = first + (index * FRAGMENT_COLUMNS + thread.lane % 4 * 2 if each_own else index)
            for place, of_column in enumerate(read(1 + part.b, entry, run)):
                for half, of_row in enumerate(rows):
                    assign(found := factors[(index * run + place) * len(rows) + half], of_row * of_column)
                    settle(found)

        def factor(i: Expr) -> Expr:
            group = i // 4
            shared = (part.column + group * FRAGMENT_COLUMNS) // across.span - first
            return factors[(group * 2 + i % 2 if each_own else shared) * len(rows) + i // 2 % len(rows)]

        return factor
