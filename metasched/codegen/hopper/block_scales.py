"""Brings the scales of block-scaled fp8 into shared memory, beside each stage.

Scales are stored with one row for each row of an input, so TMA cannot fetch one step's: they lie 4 bytes
wide. Spare warps of the producer read several steps of each row at once, and hand them out stage by stage.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from metasched.codegen.emit import (
    WARP,
    Expr,
    Thread,
    all_of,
    ptx,
    registers,
    strided,
    u32,
    unrolled,
    variable,
    when,
)
from metasched.codegen.hopper.pipeline import Pipeline
from metasched.codegen.tile_scheduler import Work
from metasched.codegen.values import global_address
from metasched.integers import ceil_div, round_up
from metasched.workload.quantized import SCALE_BLOCK

SCALE_BYTES = 4
_SPARE_WARPS = 3  # of the producer's warpgroup
_HELD = 16  # scales in a loading thread, which may have as few as 32 registers
_WIDEST = 4  # scales in one load


@dataclass(frozen=True)
class ScaledSide:
    """`extent` rows of one operand's tile, of which each `span` share a scale."""

    extent: int
    span: int = 1

    @classmethod
    def of_weights(cls, extent: int) -> "ScaledSide":
        """Tiles start at multiples of their extent, so a span this long never straddles two blocks."""
        return cls(extent, math.gcd(extent, SCALE_BLOCK))

    @property
    def count(self) -> int:
        return self.extent // self.span


@dataclass(frozen=True)
class StagedScales:
    """For each stage and each of its slabs: the scales of `wgmma`'s A, and then those of each B."""

    sides: tuple[ScaledSide, ...]
    slabs: int
    stages: int
    offset: int  # in shared memory; a multiple of 8

    def first(self, side: int) -> int:
        """Sides start on even entries, so that a lane reads the scales of its two columns at once."""
        return sum(round_up(each.count, 2) for each in self.sides[:side])

    @property
    def entries(self) -> int:
        return self.first(len(self.sides))

    @property
    def byte_count(self) -> int:
        return self.stages * self.slabs * self.entries * SCALE_BYTES

    @property
    def warps(self) -> int:
        """Those that load. The `Pipeline` counts them among its producers."""
        return min(_SPARE_WARPS, ceil_div(self.entries, 2 * WARP))

    @property
    def entries_a_thread(self) -> int:
        return ceil_div(self.entries, self.warps * WARP)

    @property
    def fit_in_registers(self) -> bool:
        return self.entries_a_thread * _WIDEST <= _HELD

    def address(self, thread: Thread, stage: Expr, slab: Expr, entry: Expr) -> Expr:
        return thread.shared + u32(
            self.offset + ((stage * self.slabs + slab) * self.entries + entry) * SCALE_BYTES
        )


@dataclass(frozen=True)
class ScaleLoader:
    thread: Thread
    scales: StagedScales
    pipeline: Pipeline
    first_warp: int
    blocks: int  # scales in a row, one for each 128 of K. Arrays of such rows start on 16 bytes

    @property
    def is_mine(self) -> Expr:
        warp = self.thread.warp
        return tirx.all(warp >= self.first_warp, warp < self.first_warp + self.scales.warps)

    def load(self, work: Work, rows: Sequence[Callable[[Expr], Expr]]) -> None:
        """Fills the stages of one tile.

        For each side, `rows` takes an offset into the tile and gives the global address of that row's scales.
        It must be readable even past the edge.
        """
        scales, pipeline, threads = self.scales, self.pipeline, self.scales.warps * WARP
        own, vector = self.thread.index - self.first_warp * WARP, math.gcd(self.blocks, _WIDEST)
        starts = [
            variable("scale_row", self._row(own + first, range(first, first + threads), rows))
            for first in range(0, scales.entries, threads)
        ]
        chunk = min(_HELD // len(starts) // _WIDEST * _WIDEST, round_up(self.blocks, _WIDEST))
        steps, unit = chunk // scales.slabs, ceil_div(vector, scales.slabs)
        first, end = work.first_step, work.first_step + work.steps
        held = registers("scales", len(starts) * chunk, "uint32")
        with strided("chunk", first // unit * unit, end, steps) as start:
            with unrolled("vector", chunk // vector) as index:
                # A slab past K holds zeros, so any scale will do for it.
                block = tirx.min(start * scales.slabs + index * vector, self.blocks - vector)
                for item, row in enumerate(starts):
                    words = (held[item * chunk + index * vector + each] for each in range(vector))
                    at = global_address(row, block, SCALE_BYTES)
                    ptx(f"ld.global{f'.v{vector}' * (vector > 1)}.b32", *words, at)
            with unrolled("step", steps) as step, when(all_of(start + step >= first, start + step < end)):
                pipeline.await_room()
                for item in range(len(starts)):
                    entry = own + item * threads
                    with when((item + 1) * threads <= scales.entries or entry < scales.entries):
                        for slab in range(scales.slabs):
                            at = scales.address(self.thread, pipeline.stage, slab, entry)
                            ptx("st.shared.b32", at, held[item * chunk + step * scales.slabs + slab])
                pipeline.contribute()
                pipeline.advance()

    def _row(self, entry: Expr, possible: range, rows: Sequence[Callable[[Expr], Expr]]) -> Expr:
        found = None
        for index, side in enumerate(self.scales.sides):
            first = self.scales.first(index)
            if first < possible.stop and possible.start < self.scales.first(index + 1):
                address = rows[index](tirx.min(entry - first, side.count - 1) * side.span)
                found = address if found is None else tirx.Select(entry >= first, address, found)
        return found
