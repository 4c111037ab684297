"""A warp's sums in the layout that `mma` and `wgmma` share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx
from tvm.script import tirx as script

from metasched.codegen.emit import WARP, Expr, assign, cast, registers, unrolled, variable
from metasched.codegen.output import Output
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.values import load_words, unpack
from metasched.integers import ceil_div
from metasched.workload import Operand

FRAGMENT_ROWS, FRAGMENT_COLUMNS = 16, 8


class HeldRow:
    """A tile's part of a row vector such as the bias, loaded before the main loop so that no store waits.

    Its words are dealt out to the lanes of each warp, which takes only a few registers.
    """

    @staticmethod
    def takes(operand: Operand) -> bool:
        return operand.rank == 1 and operand.dtype.size in (2, 4) and operand.columns % 2 == 0

    def __init__(self, operand: Operand, output: Output, tile: Tile, columns: int) -> None:
        self.operand, self.lane, self.per_word = operand, output.thread.lane, 4 // operand.dtype.size
        count = ceil_div(columns, WARP * self.per_word)
        self.words = registers("held", count, "uint32")
        for index in range(count):
            column = tile.column + (index * WARP + self.lane) * self.per_word
            at = output.address(operand, tile, 0, tirx.min(column, operand.columns - self.per_word))
            assign(self.words[index], load_words("global", at, 4)[0])

    def run(self, group: Expr) -> list[Expr]:
        """This lane's two elements in one group of columns."""
        first, count = group * (FRAGMENT_COLUMNS // self.per_word), 2 // self.per_word
        owners = [first % WARP + self.lane % 4 * count + index for index in range(count)]
        words = [
            variable(
                "word", script.tvm_warp_shuffle(0xFFFFFFFF, self.words[first // WARP], owner, WARP, WARP)
            )
            for owner in owners
        ]
        return unpack(words, self.operand.dtype, 2)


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

    @classmethod
    def allocate(cls, name: str, dtype: str, blocks: int, columns: int, block_step: int) -> Self:
        groups = columns // FRAGMENT_COLUMNS
        stored = "uint32" if dtype == "int32" else dtype  # as TVM's PTX table wants
        return cls(registers(name, blocks * groups * 4, stored), dtype, blocks, groups, block_step)

    @property
    def count(self) -> int:
        return self.blocks * self.groups * 4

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
        return [first + block * self.block_step + half for block in range(self.blocks) for half in (0, 8)]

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

    def finished(self, output: Output, tile: Tile, held: Sequence[HeldRow] = ()) -> Self:
        """Applies the epilogue. All its loads come before any store, so that they can overlap."""
        epilogue, lane = output.epilogue, output.thread.lane
        if not epilogue.steps:
            return self
        columns = self.groups * FRAGMENT_COLUMNS
        done = self.allocate("finished", epilogue.dtype.name, self.blocks, columns, self.block_step)
        with unrolled("group", self.groups) as group:
            column = self.column(tile, lane, group)
            at_hand = {row.operand.name: row.run(group) for row in held}
            results = output.finish(tile, self.rows(tile, lane), column, self.runs(group), at_hand)
            for block in range(self.blocks):
                values = results[2 * block] + results[2 * block + 1]
                for place, value in zip(done.places(block, group), values, strict=True):
                    assign(place, value)
        return done
