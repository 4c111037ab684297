"""The two inputs as a GPU kernel reads them, and the copy that makes an awkward one readable."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tvm import tirx

from metasched.codegen.emit import (
    WARP,
    Expr,
    Grid,
    Thread,
    await_previous_kernel,
    build_kernel,
    cast,
    either,
    u32,
    variable,
    when,
)
from metasched.codegen.norm import RmsNorm
from metasched.codegen.values import VECTOR_BYTES, global_address, join_bits, load_words, store_words, wide
from metasched.integers import ceil_div, round_up
from metasched.runtime.artifact import ROWS, WORKSPACE
from metasched.workload import Operand

_COPY_THREADS = 256
_BLOCK_COLUMNS, _LANES_ACROSS = 4, 8
_LINE_BYTES = 128  # rows that start on a cache line are fetched in the fewest requests

# Whether rows must run along K, must not, or may do either: for both inputs, or for each.
Directions = bool | None | tuple[bool | None, bool | None]


@dataclass(frozen=True)
class Input:
    """An operand of a product, as it lies in global memory."""

    stored: Operand  # its name is the buffer's
    k_major: bool  # stored rows run along K
    byte_offset: int = 0
    run_time_rows: bool = False  # only the call's M of the stored rows exist

    @property
    def size(self) -> int:
        return self.stored.dtype.size

    @property
    def extent(self) -> int:
        """The size across K, which is M for A and N for B."""
        return self.stored.rows if self.k_major else self.stored.columns

    def address(self, thread: Thread, batch: Expr, row: Expr, column: Expr) -> Expr:
        base = thread.addresses[self.stored.name] + cast(self.byte_offset, "uint64")
        if self.run_time_rows:
            row = tirx.min(row, thread.rows(self.stored.rows) - 1)
        # The column always counts: an operand of one column is still padded to a whole vector.
        offset = self.stored.offset(wide(batch), wide(row), 0) + wide(column)
        return global_address(base, offset, self.size)


@dataclass(frozen=True)
class Inputs:
    """A and B with rows on 16-byte boundaries, as TMA and cp.async need; copied where they are not."""

    a: Input
    b: Input
    copies: tuple[tuple[Input, Input], ...]  # (from, to)
    workspace_bytes: int
    norm: RmsNorm | None = None  # it writes `a`, at the start of the workspace

    @classmethod
    def plan(
        cls,
        a: Input,
        b: Input,
        k_major: Directions = None,
        whole_vectors: bool = False,
        norm: tuple[Operand, float] | None = None,
    ) -> "Inputs":
        """`k_major` says which way rows must run, if the kernel cannot take both.

        With `whole_vectors`, the 16 bytes that hold a row's end lie inside the buffer.
        `norm` is the weights and the epsilon of an RMSNorm of A.
        """
        chosen, copies, used, prologue = [], [], 0, None
        if norm:
            result = _in_workspace(a.stored, a.stored.rows, a.stored.columns)
            prologue = RmsNorm(a.stored, norm[0], result, norm[1], a.run_time_rows)
            a, used = replace(a, stored=result), round_up(result.stride * a.size, 256)
        for source, wanted in zip(
            (a, b), k_major if isinstance(k_major, tuple) else (k_major,) * 2, strict=True
        ):
            stored = source.stored
            turn = wanted not in (None, source.k_major)
            cut_short = whole_vectors and stored.columns * source.size % VECTOR_BYTES
            if turn or cut_short or not stored.rows_aligned(VECTOR_BYTES):
                rows, columns = (stored.columns, stored.rows) if turn else (stored.rows, stored.columns)
                padded = _in_workspace(stored, rows, columns)
                copies.append((source, Input(padded, source.k_major != turn, used)))
                used += round_up(padded.batch * padded.stride * source.size, 256)
                source = copies[-1][1]
            chosen.append(source)
        return cls(chosen[0], chosen[1], tuple(copies), used, prologue)

    @property
    def can_copy_in_blocks(self) -> bool:
        return any(_transposes_in_blocks(*pair) for pair in self.copies)

    def copy_kernels(self, name: str, pdl: int, in_blocks: bool = False) -> dict[str, Any]:
        """The kernels that must run first, if any. `in_blocks` makes the copy transpose in registers."""
        first = {f"{name}_norm": self.norm.kernel(pdl)} if self.norm else {}
        if not self.copies:
            return first
        ways = [
            (_transpose_block, _block_threads(copy))
            if in_blocks and _transposes_in_blocks(source, copy)
            else (_copy, _vectors(copy))
            for source, copy in self.copies
        ]
        blocks = [ceil_div(threads, _COPY_THREADS) for _, threads in ways]

        def body(thread: Thread) -> None:
            await_previous_kernel(pdl)
            jobs = [
                partial(ways[index][0], thread, *pair, thread.block - sum(blocks[:index]))
                for index, pair in enumerate(self.copies)
            ]
            either(thread.block < blocks[0], *jobs) if len(jobs) == 2 else jobs[0]()

        buffers = list(dict.fromkeys([*(source.stored.name for source, _ in self.copies), WORKSPACE]))
        buffers += [ROWS] * self.copies[0][0].run_time_rows
        grid = Grid(sum(blocks), _COPY_THREADS, blocks_per_sm=4, dependent=bool(pdl))
        return first | {f"{name}_repack": build_kernel(grid, buffers, [], body)}


def _in_workspace(like: Operand, rows: int, columns: int) -> Operand:
    boundary = _LINE_BYTES if columns * like.dtype.size > _LINE_BYTES else VECTOR_BYTES
    pitch = round_up(columns, boundary // like.dtype.size)
    return Operand(WORKSPACE, like.dtype, like.batch, rows, columns, pitch, rows * pitch, 3)


def _row_vectors(copy: Input) -> int:
    return ceil_div(copy.stored.columns * copy.size, VECTOR_BYTES)


def _vectors(copy: Input) -> int:
    return copy.stored.batch * copy.stored.rows * _row_vectors(copy)


def _copy(thread: Thread, source: Input, copy: Input, block: Expr) -> None:
    """Each thread gathers one vector of the copy, element by element."""
    turn = source.k_major != copy.k_major
    rows, vectors, per_vector = copy.stored.rows, _row_vectors(copy), VECTOR_BYTES // copy.size
    index_type = "uint32" if _vectors(copy) < 2**31 else "uint64"
    index = variable("index", cast(block, index_type) * _COPY_THREADS + cast(thread.index, index_type))
    with when(index < cast(_vectors(copy), index_type)):
        # Neighbouring threads read neighbouring addresses.
        places = _digits(index, (rows, vectors) if turn else (vectors, rows), index_type)
        row, vector, batch = places if turn else (places[1], places[0], places[2])
        pieces: list[Expr] = []
        for element in range(per_vector):
            column = tirx.min(vector * per_vector + element, copy.stored.columns - 1)  # padding is never used
            at = source.address(thread, batch, *((column, row) if turn else (row, column)))
            pieces += load_words("global", at, copy.size)
        words = join_bits(pieces, min(copy.size, 4))
        store_words("global", copy.address(thread, batch, row, vector * per_vector), words, VECTOR_BYTES)


def _transposes_in_blocks(source: Input, copy: Input) -> bool:
    stored = source.stored
    whole = stored.columns % _BLOCK_COLUMNS == 0 and stored.rows_aligned(_BLOCK_COLUMNS * source.size)
    return source.k_major != copy.k_major and source.size <= 4 and whole and _block_threads(copy) < 2**31


def _warps(copy: Input) -> tuple[int, int]:
    """How many warps lie across the source's columns, and down its rows."""
    across = ceil_div(copy.stored.rows, _BLOCK_COLUMNS * _LANES_ACROSS)
    return across, ceil_div(_row_vectors(copy), WARP // _LANES_ACROSS)


def _block_threads(copy: Input) -> int:
    return copy.stored.batch * math.prod(_warps(copy)) * WARP


def _transpose_block(thread: Thread, source: Input, copy: Input, block: Expr) -> None:
    """Each thread reads four columns of a vector's worth of rows, and writes them as four vectors.

    A warp then reads and writes whole sectors, where `_copy` scatters half sectors.
    """
    size, per_vector, per_word = copy.size, VECTOR_BYTES // copy.size, 4 // copy.size
    warp = u32(block * (_COPY_THREADS // WARP) + thread.warp)
    across, down, batch = _digits(warp, _warps(copy), "uint32")
    row = variable("row", (across * _LANES_ACROSS + thread.lane % _LANES_ACROSS) * _BLOCK_COLUMNS)
    first = variable("first", (down * (WARP // _LANES_ACROSS) + thread.lane // _LANES_ACROSS) * per_vector)
    with when(tirx.all(batch < copy.stored.batch, row < copy.stored.rows, first < copy.stored.columns)):
        columns = [tirx.min(first + index, copy.stored.columns - 1) for index in range(per_vector)]
        loaded = [
            load_words("global", source.address(thread, batch, column, row), _BLOCK_COLUMNS * size)
            for column in columns
        ]
        for index in range(_BLOCK_COLUMNS):
            shift, mask = u32(index % per_word * 8 * size), u32(256**size - 1)
            pieces = [(words[index // per_word] >> shift) & mask for words in loaded]
            store_words(
                "global",
                copy.address(thread, batch, row + index, first),
                join_bits(pieces, size),
                VECTOR_BYTES,
            )


def _digits(index: Expr, radices: Sequence[int], index_type: str) -> list[Expr]:
    digits = []
    for radix in radices:
        digits.append(variable("digit", index % cast(radix, index_type), "int32"))
        index = index // cast(radix, index_type)
    return [*digits, variable("digit", index, "int32")]
