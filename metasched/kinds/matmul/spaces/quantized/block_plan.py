"""The decisions of a Hopper kernel that scales fp8 sums as it promotes them."""

from dataclasses import dataclass
from functools import cached_property

from metasched.codegen.emit import WARP
from metasched.codegen.fragments import FRAGMENT_COLUMNS
from metasched.codegen.hopper.block_scales import ScaledSide, StagedScales
from metasched.codegen.hopper.pipeline import WARPGROUP, WGMMA_ROWS
from metasched.integers import ceil_div
from metasched.kinds.matmul.spaces.hopper.estimate import estimated_cycles
from metasched.kinds.matmul.spaces.hopper.plan import Plan, wants_lean_epilogue

_REGISTERS_A_SCHEDULER = 16384
_PRODUCTS_A_CYCLE = 4096  # of a multiprocessor
_WORKING_REGISTERS = 20  # addresses and counters
_A_REGISTERS = 16  # for one slab of 64 rows
_LEAST_FOR_SCALES = 32  # registers of a warp that loads scales


@dataclass(frozen=True)
class ScaledPlan(Plan):
    """Sums are promoted after every slab, so `promote` does not apply."""

    column_parts: int = 0  # pieces of a tile's width that are promoted one by one; 0 for the fewest that fit
    overlap: int = 0  # a consumer multiplies one part while it promotes the one before
    ahead: int = 0  # it waits for the next stage while the tensor cores finish this one

    @cached_property
    def sides(self) -> tuple[ScaledSide, ...]:
        """Empty where the scales wait for the epilogue."""
        if self.workload.scaling != "block":
            return ()
        if self.swap:  # a gate's two weights alternate every 64 rows
            span = WGMMA_ROWS if self.workload.gate else ScaledSide.of_weights(self.tile_m).span
            return ScaledSide(self.pairs * self.tile_m, span), ScaledSide(self.tile_n)
        return ScaledSide(self.tile_m), ScaledSide(self.wgmma_n, ScaledSide.of_weights(self.tile_n).span)

    @cached_property
    def scales(self) -> StagedScales | None:
        return StagedScales(self.sides, self.slabs, self.stages, super().shared_bytes) if self.sides else None

    @property
    def shared_bytes(self) -> int:
        return super().shared_bytes + (self.scales.byte_count if self.scales else 0)

    @cached_property
    def writers(self) -> int:
        return 1 + (StagedScales(self.sides, self.slabs, self.stages, 0).warps if self.sides else 0)

    @property
    def threads(self) -> int:
        return WARPGROUP * self.consumers + (WARPGROUP if self.register_split else WARP * self.writers)

    @cached_property
    def registers_at_launch(self) -> int:
        warps = (4 * self.consumers + self.writers) * self.blocks_per_sm
        return min(255, _REGISTERS_A_SCHEDULER // (ceil_div(warps, 4) * WARP) // 8 * 8)

    @cached_property
    def part_width(self) -> int:
        most = (
            {1: 255, 2: 232, 3: 160}[self.consumers] if self.blocks_per_sm == 1 else self.registers_at_launch
        )
        return self.wgmma_n // (self.column_parts or 1 + (self._registers(self.wgmma_n) > most))

    @property
    def registers_needed(self) -> int:
        return self._registers(self.part_width)

    @property
    def holds_a(self) -> bool:
        """Whether it passes through registers."""
        return False

    def _registers(self, width: int) -> int:
        factors = 0
        if self.sides:
            factors = width // 4 if self.swap else 2 * ceil_div(width, self.sides[1].span)
        short_sums = (1 + self.overlap) * width // 2
        a = self.holds_a * (1 + self.overlap) * _A_REGISTERS
        return self.thread_sums + short_sums + factors + a + _WORKING_REGISTERS

    @property
    def slowdown(self) -> float:
        """Its time over `hopper`'s estimate, by rough figures from trials on an H100 and an H200."""
        idle = 0.0  # of the tensor cores, as a share of the time for which they work
        if self.sides and self.sides[1].span < 64:
            idle += 0.2  # every few sums have a factor of their own
        if self.consumers * self.blocks_per_sm == 1:
            idle += 0.1 if self.overlap else 0.5
        elif self.part_width < 96:
            idle += 0.3  # another consumer's part is over before this one's is promoted
        idle += 0.25 * self.holds_a + 0.05 * (self.consumers == 3)
        products = (
            self.order.count
            * self.cluster.multicast
            * self.tile_m
            * self.tile_n
            * self.pairs
            * self.workload.k
        )
        working = products / (_PRODUCTS_A_CYCLE * min(self.target.cores, self.clusters * self.cluster.size))
        # Wide tiles that store in parts of lines, and stream-K, came out slower than their estimates too.
        rest = 0.04 * (not self.swap and self.tile_n > 64 and self.tile_n % 64 > 0) + 0.03 * bool(
            self.stream_k
        )
        return 1 + idle * min(1, working / estimated_cycles(self)) + rest

    @property
    def sums_in_order(self) -> bool:
        usual = self.lean_epilogue == wants_lean_epilogue(self.workload)
        return usual and self.parts == 1 and not self.stream_k

    def obstacle(self) -> str | None:
        if self.pingpong:
            return "a consumer that multiplies alone would leave the tensor cores idle while it promotes"
        if self.part_width % FRAGMENT_COLUMNS or self.wgmma_n % self.part_width:
            return "wgmma has no such width"
        if self.overlap and self.slabs * self.wgmma_blocks * self.wgmma_n == self.part_width:
            return "a stage of one part has nothing to overlap"
        if self.scales:
            producer = (self.register_split or (self.registers_at_launch,))[0]
            if not self.scales.fit_in_registers or producer < _LEAST_FOR_SCALES:
                return "the scales on their way do not fit in registers"
        return super().obstacle()
