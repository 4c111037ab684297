"""Loads a tile's part of vectors such as the bias before the main loop, so that no store waits for them."""

from collections.abc import Callable

from tvm import tirx
from tvm.script import tirx as script

from metasched.codegen.emit import WARP, Expr, assign, registers, variable
from metasched.codegen.fragments import FRAGMENT_COLUMNS, Fragments
from metasched.codegen.output import Output
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.values import load_words, unpack
from metasched.integers import ceil_div
from metasched.workload import Operand

# Gives this lane's two elements in each of its rows, for a group of columns.
Runs = Callable[[Expr], list[list[Expr]]]


def hold_vectors(output: Output, tile: Tile, sums: Fragments) -> dict[str, Runs]:
    """The result is for `Fragments.finished`. `tile` is the warp's own part."""
    vectors = [operand for operand in output.epilogue.operands if operand.rank == 1]
    if output.swap_ab:
        return {operand.name: _along_rows(operand, output, tile, sums) for operand in vectors}
    in_words = (operand for operand in vectors if operand.dtype.size in (2, 4) and operand.columns % 2 == 0)
    return {operand.name: _along_columns(operand, output, tile, sums) for operand in in_words}


def _along_rows(operand: Operand, output: Output, tile: Tile, sums: Fragments) -> Runs:
    runs = output.load_runs(operand, tile, sums.rows(tile, output.thread.lane), tile.column, 2)
    return lambda group: runs


def _along_columns(operand: Operand, output: Output, tile: Tile, sums: Fragments) -> Runs:
    """The words are dealt out to the warp's lanes, which takes few registers, and come back by shuffles."""
    lane, per_word = output.thread.lane, 4 // operand.dtype.size
    count = ceil_div(sums.groups * FRAGMENT_COLUMNS, WARP * per_word)
    held = registers("held", count, "uint32")
    for index in range(count):
        column = tirx.min(tile.column + (index * WARP + lane) * per_word, operand.columns - per_word)
        assign(held[index], load_words("global", output.address(operand, tile, 0, column), 4)[0])

    def runs(group: Expr) -> list[list[Expr]]:
        first, words_a_run = group * (FRAGMENT_COLUMNS // per_word), 2 // per_word
        owners = [first % WARP + lane % 4 * words_a_run + index for index in range(words_a_run)]
        words = [
            variable("word", script.tvm_warp_shuffle(0xFFFFFFFF, held[first // WARP], owner, WARP, WARP))
            for owner in owners
        ]
        return [unpack(words, operand.dtype, 2)] * (2 * sums.blocks)

    return runs
