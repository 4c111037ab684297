"""A block's product on `mma.sync`: each team copies weights and activations through a ring of stages."""

import itertools
from collections.abc import Callable

from metasched.codegen.ampere.row_loader import RowLoader, RowSource, within
from metasched.codegen.emit import (
    WARP,
    Expr,
    Thread,
    all_of,
    i32,
    loop,
    ptx,
    sync_block,
    u32,
    unrolled,
    variable,
    when,
)
from metasched.codegen.hopper.tma import evict_first_policy
from metasched.kinds.grouped.spaces.mma.plan import Buffer, ProductPlan
from metasched.kinds.grouped.spaces.mma.runs import Run, Sums
from metasched.kinds.grouped.spaces.mma.warp_products import DenseProduct, Fp8Product, PackedProduct

_ACTIVATIONS = ("activations", 0)


class TensorCores:
    """All teams have as many steps, so they pass the block's barriers together."""

    def __init__(self, plan: ProductPlan, thread: Thread, run: Run) -> None:
        self.plan, self.thread, self.run, tiling = plan, thread, run, plan.tiling
        warps, warp = u32(plan.team_threads // WARP), u32(thread.warp)
        self.team = i32(warp // warps) if plan.teams > 1 else 0
        self.memory = variable("memory", thread.shared + u32(self.team * plan.team_bytes))
        part = variable("part", i32(warp % warps // u32(tiling.across)))
        first_tile = variable("first_tile", i32(warp % u32(tiling.across)) * tiling.tiles)
        kind = PackedProduct if plan.packing else Fp8Product if plan.workload.in_type.scaled else DenseProduct
        self.warp = kind(plan, thread, run, first_tile, part)
        policy = evict_first_policy() if plan.stream_input else None
        self.weights = {
            # A line of scales serves several steps, so it should stay.
            key: self._loader(key, self.warp.source(*key), policy if key[0] == "weights" else None)
            for key in plan.buffers
            if key != _ACTIVATIONS
        }
        self.weights_requested = False

    def _loader(self, key: Buffer, source: RowSource, policy: Expr = None) -> RowLoader:
        threads = self.plan.team_threads
        return RowLoader(self.plan.buffers[key], source, self.thread.index % threads, threads, policy)

    def _stage(self, step: Expr) -> Expr:
        plan = self.plan
        return variable("stage", self.memory + u32(step) % u32(plan.tiling.stages) * u32(plan.stage_bytes))

    def _request(self, step: Expr, loaders: dict[Buffer, RowLoader]) -> None:
        with when(all_of(step < self.plan.steps, self.run.active)):
            stage = self._stage(step)
            for key, loader in loaders.items():
                loader.load(step, stage + u32(self.plan.offset(*key)))

    def request_weights(self) -> None:
        with loop("step", self.plan.tiling.stages - 1) as step:
            self._request(step, self.weights)
        self.weights_requested = True

    def _activations(self) -> dict[Buffer, RowLoader]:
        """The rows past the run hold anything, and only give sums that are never stored."""
        plan, run, size = self.plan, self.run, self.plan.workload.in_type.size
        source = RowSource(
            run.activations,
            size * plan.tile_k,
            wanted=lambda row: plan.rows == 1 or row < run.rows,
            exists=within(size * plan.product.k, size * plan.tile_k),
        )
        return {_ACTIVATIONS: self._loader(_ACTIVATIONS, source)}

    def multiply(self) -> None:
        plan, warp, ahead = self.plan, self.warp, self.plan.tiling.stages - 1
        activations, shared = self._activations(), Sums(plan, self.thread)
        with loop("step", ahead) as step:
            self._request(step, activations if self.weights_requested else self.weights | activations)
            ptx("cp.async.commit_group")
        finishers = {
            (half, tile, lower): shared.finisher(self.run, warp.part, half, warp.column(tile, lower))
            for half, tile, lower in itertools.product(range(plan.halves), range(warp.tiles), (0, 1))
        }
        with loop("step", plan.steps) as step:
            ptx("cp.async.wait_group", ahead - 1)
            sync_block()
            if ahead < plan.steps:
                self._request(step + ahead, self.weights | activations)
            ptx("cp.async.commit_group")  # even an empty group, so that the count above always holds
            whole = plan.tiling.deep == 1 or plan.product.k % plan.tile_k == 0
            with when(whole or step * plan.tile_k + warp.part * plan.tiling.chunk < plan.product.k):
                warp.multiply(self._stage(step))
        warp.finish()
        sync_block()  # the sums lie over the stages
        self._share(shared, finishers)

    def _share(self, shared: Sums, finishers: dict[tuple[int, int, int], Callable[[Expr], Expr]]) -> None:
        warp = self.warp
        with unrolled("octet", self.plan.octets) as octet:
            for second in range(min(2, self.plan.rows)):
                with when((row := warp.row(octet, second)) < self.run.rows):
                    for (half, tile, lower), finish in finishers.items():
                        total = warp.sums.places(half * warp.tiles + tile, octet)[2 * lower + second]
                        shared.put(self.team, warp.part, row, half, warp.column(tile, lower), finish(total))
