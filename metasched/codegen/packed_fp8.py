"""Packed fp8 weights as fp8 tensor cores take them: four codes of one row in a word."""

from typing import Any

from tvm import tirx

from metasched.codegen.emit import (
    Expr,
    Grid,
    Thread,
    await_previous_kernel,
    build_kernel,
    ptx_value,
    u32,
    variable,
    when,
)
from metasched.codegen.inputs import Input
from metasched.codegen.values import VECTOR_BYTES, global_address, load_words, store_words, wide
from metasched.integers import ceil_div
from metasched.runtime.artifact import WORKSPACE
from metasched.workload.formats import TILE_ROWS, Packing

_THREADS = 256
_CHUNK = 32  # the K for which each of a tile's 32 lanes has one vector
_CHUNK_WORDS = TILE_ROWS * _CHUNK // 4


def by_row(first: Expr, second: Expr) -> list[Expr]:
    """The upper row's codes in two packed words, and the lower row's. The rows alternate byte by byte."""
    return [ptx_value("prmt.b32", "uint32", first, second, u32(selector)) for selector in (0x6420, 0x7531)]


def plain_codes_kernel(packing: Packing, plain: Input, pdl: int) -> Any:
    """Copies the codes of `b` into the workspace, as [N,K] with zeros up to a multiple of 128.

    A thread takes one chunk of two rows, and four neighbours write a whole line of each.
    """
    slabs, chunks = plain.stored.columns // (4 * _CHUNK), packing.row_scales_at // _CHUNK_WORDS

    def body(thread: Thread) -> None:
        warp = variable("warp", wide(thread.block) * (_THREADS // 32) + thread.warp)
        tile, chunk, pair = warp // slabs, warp % slabs * 4 + thread.lane % 4, thread.lane // 4
        await_previous_kernel(pdl)
        with when(tile < packing.tiles):
            first = tile * packing.tile_words + tirx.min(chunk, chunks - 1) * _CHUNK_WORDS + pair * 16
            start = variable("start", global_address(thread.addresses["b"], first, 4))
            lanes = [
                load_words("global", global_address(start, 4 * each, 4), VECTOR_BYTES) for each in range(4)
            ]
            # Word `w` of lane `t` holds k = 8 * w + 2 * t and the next.
            words = [by_row(lanes[t][w], lanes[t + 1][w]) for w in range(4) for t in (0, 2)]
            for lower in (0, 1):
                row = tile * TILE_ROWS + pair + 8 * lower
                codes = [tirx.Select(chunk < chunks, each[lower], u32(0)) for each in words]
                with when(row < packing.n):
                    for half in (0, 1):
                        at = plain.address(thread, 0, row, chunk * _CHUNK + half * VECTOR_BYTES)
                        store_words("global", at, codes[4 * half : 4 * half + 4], VECTOR_BYTES)

    grid = Grid(ceil_div(packing.tiles * slabs * 32, _THREADS), _THREADS, dependent=bool(pdl))
    return build_kernel(grid, ["b", WORKSPACE], [], body)
