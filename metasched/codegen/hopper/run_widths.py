"""Multiplies a run of rows with the narrowest of several instructions that covers it.

An instruction's width is fixed, so each width has a main loop of its own. All work in the same registers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from metasched.codegen.emit import Expr, either
from metasched.codegen.fragments import Fragments
from metasched.codegen.hopper.grouped_loads import RUN
from metasched.codegen.shared_tile import SharedTile, Stage
from metasched.codegen.tile_scheduler import Work


@dataclass(frozen=True)
class _NarrowedTile(SharedTile):
    """The first `extent` rows of a buffer that has room for `room`, and whose rows run along K."""

    room: int = 0

    @property
    def box_rows(self) -> int:
        return self.room


@dataclass(frozen=True)
class _FirstColumns:
    """Stands for the registers of narrower fragments: the first `count` of each block of `wide`."""

    wide: Fragments
    count: int

    def __getitem__(self, index: Expr) -> Expr:
        return self.wide.values[index // self.count * (4 * self.wide.groups) + index % self.count]


class RunMultiplier:
    """`main_loop` makes a loop whose instructions are as wide as the run's buffer in the given stage."""

    def __init__(self, stage: Stage, widths: Sequence[int], main_loop: Callable[[Stage], Any]) -> None:
        run, widest = stage.buffers[RUN], main_loop(stage)
        self.loops, self.sums = {}, widest.sums[0]
        for width in sorted(set(widths) - {run.extent}):
            narrowed = _NarrowedTile(run.source, width, run.tile_k, room=run.extent)
            narrow = self.loops[width] = main_loop(replace(stage, buffers={**stage.buffers, RUN: narrowed}))
            narrow.sums[0] = replace(
                narrow.sums[0], values=_FirstColumns(self.sums, 4 * narrow.sums[0].groups)
            )
        self.loops[run.extent] = widest

    def run(self, work: Work, after_issue: Callable[[Expr], None]) -> Fragments:
        """The sums past the run's end are left over from earlier tiles."""

        def choose(width: int, *wider: int) -> None:
            if wider:
                fits = work.tile.valid_rows - work.tile.column <= width
                either(fits, partial(choose, width), partial(choose, *wider))
            else:
                main_loop = self.loops[width]
                for recent in main_loop.recent if main_loop.recent is not main_loop.sums else ():
                    recent.clear()  # or the compiler keeps every width's short sums alive
                main_loop.start(work)
                main_loop.run(work.steps, after_issue)

        choose(*self.loops)
        found: Fragments = self.sums
        return found
