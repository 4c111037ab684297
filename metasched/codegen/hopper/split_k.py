"""Adds up the partial sums of a cluster's blocks, always in the order of their ranks.

Each block finishes every `split_k`-th group of columns. The sums pass through the memory of the stages.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from metasched.codegen.emit import Expr, Thread, ptx, ptx_value, sync_cluster, u32, unrolled, variable, when
from metasched.codegen.fragments import FRAGMENT_COLUMNS, Fragments
from metasched.codegen.hopper.pipeline import await_phase
from metasched.codegen.output import Output
from metasched.codegen.tile_scheduler import Tile
from metasched.codegen.values import VECTOR_BYTES, load_words, pack, store_words, unpack
from metasched.integers import ceil_div, round_up
from metasched.workload import dtype_of

_CONSUMERS_BARRIER = 1
_SEND = "st_async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"


def _in_block(rank: Expr, address: Expr) -> Expr:
    return ptx_value("mapa.shared::cluster.u32", "uint32", address, u32(rank))


def pushed_bytes(tile_m: int, tile_n: int, split_k: int) -> int:
    """The shared memory in which a block receives its share from every block."""
    return tile_m * round_up(tile_n, FRAGMENT_COLUMNS * split_k) * 4


@dataclass(frozen=True)
class PulledSum:
    """Every block leaves its sums in its own memory, and reads its share from all the others."""

    thread: Thread
    split_k: int
    threads: int  # the block's first so many hold sums

    def initialise(self) -> None:
        """One thread calls this, before the pipeline's barriers are fenced."""

    def stand_by(self) -> None:
        """The threads that hold no sums call this, because a cluster's barrier counts every thread."""
        sync_cluster()

    def leave(self) -> None:
        """Every thread calls this last."""
        sync_cluster()  # a peer may still be reading this block's sums

    def finish_and_write(self, partial: Fragments, output: Output, tile: Tile) -> None:
        mine = variable("mine", self.thread.shared + u32(self.thread.index * VECTOR_BYTES))

        def place(block: int, group: Expr) -> Expr:
            return u32((block * partial.groups + group) * (self.threads * VECTOR_BYTES))

        ptx("bar.sync", u32(_CONSUMERS_BARRIER), u32(self.threads))  # other warps may still read the stages
        with unrolled("group", partial.groups) as group:
            for block in range(partial.blocks):
                words = pack(partial.fragment(block, group), dtype_of(partial.dtype))
                store_words("shared", mine + place(block, group), words, VECTOR_BYTES)
        sync_cluster()
        peers = [_in_block(rank, mine) for rank in range(self.split_k)]

        def load(rank: int, block: int, share: Expr) -> list[Expr]:
            return load_words("shared::cluster", peers[rank] + place(block, self._group(share)), VECTOR_BYTES)

        self._add_up(partial, output, tile, load)

    def _group(self, share: Expr) -> Expr:
        return share * self.split_k + self.thread.block % self.split_k

    def _add_up(
        self, partial: Fragments, output: Output, tile: Tile, load: Callable[[int, int, Expr], list[Expr]]
    ) -> None:
        lane, dtype = self.thread.lane, dtype_of(partial.dtype)
        with unrolled("share", ceil_div(partial.groups, self.split_k)) as share:
            group = self._group(share)
            with when(True if partial.groups % self.split_k == 0 else group < partial.groups):
                runs = []
                for block in range(partial.blocks):
                    loaded = [load(rank, block, share) for rank in range(self.split_k)]
                    parts = zip(*(unpack(words, dtype, 4) for words in loaded), strict=True)
                    totals = [functools.reduce(operator.add, each) for each in parts]
                    runs += [totals[:2], totals[2:]]
                runs = partial.joined(runs, output.epilogue)
                output.finish_and_write(
                    tile, partial.rows(tile, lane), partial.column(tile, lane, group), runs
                )


@dataclass(frozen=True)
class PushedSum(PulledSum):
    """Every block sends each share to the block that finishes it, which counts the bytes on a barrier.

    That needs no fence, and no block has to outlive another's reads.
    """

    barrier: Expr
    tile_m: int
    tile_n: int

    def initialise(self) -> None:
        shares = (
            self.tile_n // FRAGMENT_COLUMNS + self.split_k - 1 - self.thread.block % self.split_k
        ) // self.split_k
        ptx("mbarrier.init.shared.b64", self.barrier, u32(1))
        share_bytes = self.tile_m * FRAGMENT_COLUMNS * 4
        ptx("mbarrier.arrive.expect_tx.shared.b64", self.barrier, u32(shares * (self.split_k * share_bytes)))

    def stand_by(self) -> None:
        sync_cluster("relaxed")

    def leave(self) -> None:
        pass

    def finish_and_write(self, partial: Fragments, output: Output, tile: Tile) -> None:
        mine = variable("mine", self.thread.shared + u32(self.thread.index * VECTOR_BYTES))

        def place(sender: Expr, block: int, share: Expr) -> Expr:
            return mine + u32(
                ((share * partial.blocks + block) * self.split_k + sender) * (self.threads * VECTOR_BYTES)
            )

        sync_cluster("relaxed")  # every block is then done with its stages
        with unrolled("group", partial.groups) as group:
            owner, share = group % self.split_k, group // self.split_k
            for block in range(partial.blocks):
                at = _in_block(owner, place(self.thread.block % self.split_k, block, share))
                words = pack(partial.fragment(block, group), dtype_of(partial.dtype))
                ptx(_SEND, at, *words, _in_block(owner, self.barrier))
        await_phase(self.barrier, 0)
        self._add_up(partial, output, tile, lambda *where: load_words("shared", place(*where), VECTOR_BYTES))
