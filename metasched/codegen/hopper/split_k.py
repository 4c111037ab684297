"""Adds up the partial sums of a cluster's blocks, always in the order of their ranks."""

import functools
import operator

from metasched.codegen.emit import Expr, ptx, ptx_value, sync_cluster, u32, unrolled, variable, when
from metasched.codegen.fragments import Fragments
from metasched.codegen.output import Output
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.values import VECTOR_BYTES, load_words, pack, store_words, unpack
from metasched.integers import ceil_div
from metasched.workload import dtype_of

_CONSUMERS_BARRIER = 1


def reduce_and_store(partial: Fragments, output: Output, tile: Tile, split_k: int, threads: int) -> None:
    """Every block leaves its sums in its own stages, then finishes a share of the columns.

    The block's first `threads` threads call this, and each of the others must call `sync_cluster` once.
    """
    thread, dtype = output.thread, dtype_of(partial.dtype)
    mine = variable("mine", thread.shared + u32(thread.index * VECTOR_BYTES))

    def place(block: int, group: Expr) -> Expr:
        return u32((block * partial.groups + group) * (threads * VECTOR_BYTES))

    ptx("bar.sync", u32(_CONSUMERS_BARRIER), u32(threads))  # other warps may still be reading the stages
    with unrolled("group", partial.groups) as group:
        for block in range(partial.blocks):
            words = pack(partial.fragment(block, group), dtype)
            store_words("shared", mine + place(block, group), words, VECTOR_BYTES)
    sync_cluster()

    peers = [ptx_value("mapa.shared::cluster.u32", "uint32", mine, u32(rank)) for rank in range(split_k)]
    with unrolled("share", ceil_div(partial.groups, split_k)) as share:
        group = share * split_k + thread.block % split_k
        with when(True if partial.groups % split_k == 0 else group < partial.groups):
            runs = []
            for block in range(partial.blocks):
                loaded = [
                    load_words("shared::cluster", at + place(block, group), VECTOR_BYTES) for at in peers
                ]
                parts = zip(*(unpack(words, dtype, 4) for words in loaded), strict=True)
                totals = [functools.reduce(operator.add, each) for each in parts]
                runs += [totals[:2], totals[2:]]
            column = partial.column(tile, thread.lane, group)
            output.finish_and_write(tile, partial.rows(tile, thread.lane), column, runs)
