"""A warp's sums in the layout that `mma` and `wgmma` share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from metasched.codegen.emit import Expr, assign, cast, registers, unrolled
from metasched.codegen.output import Epilogue, Output
from metasched.codegen.tile_scheduler import Tile

FRAGMENT_ROWS, FRAGMENT_COLUMNS = 16, 8


@dataclass(frozen=True)
class Fragments:
    """`blocks` by `groups` fragments of 16 x 8. In each, lane `l` holds the columns `l % 4 * 2` and the
    next, of the rows `l // 4` and 8 further.
    """

    values: Any
    dtype: str
    blocks: int
    groups: int
    block_step: int  # rows from one block to the next
    paired: bool = False  # the blocks alternate between a gate's sums and those of its `up`

    @classmethod
    def allocate(cls, name: str, dtype: str, blocks: int, columns: int, block_step: int) -> Self:
        groups = columns // FRAGMENT_COLUMNS
        stored = "uint32" if dtype == "int32" else dtype  # as TVM's PTX table wants
        return cls(registers(name, blocks * groups * 4, stored), dtype, blocks, groups, block_step)

    @property
    def count(self) -> int:
        return self.blocks * self.groups * 4

    @property
    def row_blocks(self) -> int:
        return self.blocks // (1 + self.paired)

    def in_pairs(self, side_by_side: bool) -> Self:
        """The same registers as a gate's. If `side_by_side`, a block's second half of columns is its `up`."""
        if side_by_side:
            return replace(self, blocks=2 * self.blocks, groups=self.groups // 2, paired=True)
        return replace(self, paired=True)

    def joined(self, runs: list[list[Expr]], epilogue: Epilogue) -> list[list[Expr]]:
        """From two runs for each block to one for each of `rows`, by applying any gate."""
        if not self.paired:
            return runs
        gates = (place for place in range(len(runs)) if place % 4 < 2)
        return [list(map(epilogue.gated, runs[place], runs[place + 2])) for place in gates]

    def places(self, block: Expr, group: Expr) -> list[Expr]:
        """A fragment's registers, to be written."""
        return [self.values[(block * self.groups + group) * 4 + index] for index in range(4)]

    def fragment(self, block: Expr, group: Expr) -> list[Expr]:
        return [cast(place, self.dtype) for place in self.places(block, group)]

    def runs(self, group: Expr) -> list[list[Expr]]:
        """This lane's pairs in one group of columns, in the order of `rows`."""
        fragments = [self.fragment(block, group) for block in range(self.blocks)]
        return [pair for fragment in fragments for pair in (fragment[:2], fragment[2:])]

    def rows(self, tile: Tile, lane: Expr) -> list[Expr]:
        first = tile.row + lane // 4
        return [first + block * self.block_step + half for block in range(self.row_blocks) for half in (0, 8)]

    @staticmethod
    def column(tile: Tile, lane: Expr, group: Expr) -> Expr:
        return tile.column + group * FRAGMENT_COLUMNS + lane % 4 * 2

    def clear(self) -> None:
        with unrolled("i", self.count) as index:
            assign(self.values[index], 0)

    def combine(self, other: "Fragments", operation: Callable[[Expr, Expr], Expr]) -> None:
        """Replaces each value with `operation` of it and its partner in accumulators of the same shape."""
        with unrolled("i", self.count) as index:
            assign(self.values[index], operation(self.values[index], other.values[index]))

    def finished(
        self, output: Output, tile: Tile, held: Mapping[str, Callable[[Expr], list[list[Expr]]]] | None = None
    ) -> Self:
        """Applies the epilogue. All its loads come before any store, so that they can overlap.

        `held` gives the runs of operands that are in registers already, for a group of columns.
        """
        epilogue, lane = output.epilogue, output.thread.lane
        if not epilogue.steps and not self.paired:
            return self
        columns = self.groups * FRAGMENT_COLUMNS
        done = self.allocate("finished", epilogue.dtype.name, self.row_blocks, columns, self.block_step)
        with unrolled("group", self.groups) as group:
            column = self.column(tile, lane, group)
            at_hand = {name: runs(group) for name, runs in (held or {}).items()}
            runs = self.joined(self.runs(group), epilogue)
            results = output.finish(tile, self.rows(tile, lane), column, runs, at_hand)
            for block in range(self.row_blocks):
                values = results[2 * block] + results[2 * block + 1]
                for place, value in zip(done.places(block, group), values, strict=True):
                    assign(place, value)
        return done
