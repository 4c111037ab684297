"""The consumers' main loop."""

from collections.abc import Callable

from tvm import tirx
from tvm.script import tirx as script
from tvm.script.ir_builder import tirx as T

from metasched.integers import ceil_div
from metasched.spaces.gpu.emit import Expr, Thread, assign, cast, loop, ptx, u32, unrolled, variable, when
from metasched.spaces.gpu.fragments import Fragments
from metasched.spaces.gpu.shared_tile import ROW_BYTES, SharedTile
from metasched.spaces.hopper.pipeline import Pipeline
from metasched.spaces.hopper.plan import WGMMA_ROWS, Plan

_K_BYTES = 32  # of K in one instruction, whatever the dtype
# The compiler does not know that the sums change until the wait; this keeps their readers behind it.
_SETTLE = """
__device__ __forceinline__ void settle(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }
__device__ __forceinline__ void settle(unsigned& sum) { asm volatile("" : "+r"(sum) :: "memory"); }
"""


def _descriptor(tile: SharedTile, address: Expr) -> Expr:
    """Addresses and distances are in units of 16 bytes; the top bits select the 128-byte swizzle."""
    next_box = 1 if tile.source.k_major else tile.box_bytes >> 4
    next_eight_rows = 8 * ROW_BYTES >> 4
    low = (address & u32(0x3FFFF)) >> u32(4)
    return cast(low, "uint64") | cast(next_box << 16 | next_eight_rows << 32 | 1 << 62, "uint64")


class MainLoop:
    def __init__(self, plan: Plan, thread: Thread, pipeline: Pipeline, first_row: Expr) -> None:
        self.plan, self.pipeline = plan, pipeline
        rows, columns = plan.tiles
        starts = (u32(rows.unswizzled_offset(first_row, 0)), u32(rows.byte_count))
        self.descriptors = [
            variable("descriptor", _descriptor(tile, thread.shared + start))
            for tile, start in zip((rows, columns), starts, strict=True)
        ]
        self.sums = self._allocate("sums")
        self.recent = self._allocate("recent") if plan.promote else self.sums

    def _allocate(self, name: str) -> Fragments:
        plan = self.plan
        return Fragments.allocate(
            name, plan.workload.accumulator.name, plan.blocks, plan.tile_columns, WGMMA_ROWS
        )

    def run(self, steps: Expr, after_issue: Callable[[Expr], None]) -> Fragments:
        """`after_issue` is told the number of each step as soon as the tensor cores have it."""
        interval = self.plan.promote
        if not interval:
            self._multiply(steps, after_issue)
            return self.sums
        # Tensor cores keep about 14 bits of an fp8 sum, so short sums are added up on the CUDA cores.
        self.sums.clear()
        with loop("run", (steps + interval - 1) // interval) as run:
            whole = isinstance(steps, int) and steps % interval == 0
            count = interval if whole else tirx.min(interval, steps - run * interval)
            self._multiply(count, lambda step: after_issue(run * interval + step))
            with unrolled("i", self.sums.count) as index:
                assign(self.sums.values[index], self.sums.values[index] + self.recent.values[index])
        return self.sums

    def _multiply(self, steps: Expr, after_issue: Callable[[Expr], None]) -> None:
        pipeline = self.pipeline
        previous = variable("previous", 0)
        with loop("step", steps) as step:
            pipeline.await_data()
            self._issue(pipeline.stage, first=step == 0)
            after_issue(step)
            # One stage stays in flight, so that the tensor cores never wait for this loop.
            ptx("wgmma.wait_group.sync.aligned", 1)
            with when(step > 0):
                pipeline.release(previous)
            assign(previous, pipeline.stage)
            pipeline.advance()
        ptx("wgmma.wait_group.sync.aligned", 0)
        pipeline.release(previous)
        with unrolled("i", self.recent.count) as index:
            T.evaluate(script.cuda.func_call("settle", self.recent.values[index], source_code=_SETTLE))

    def _issue(self, stage: Expr, first: Expr) -> None:
        plan, dtype = self.plan, self.plan.workload.product_type
        rows, columns = plan.tiles
        k_step = _K_BYTES // dtype.size
        shape = f"m64n{plan.tile_columns}k{k_step}"
        instruction = f"wgmma.mma_async.sync.aligned.{shape}.{dtype.accumulator.ptx}.{dtype.ptx}.{dtype.ptx}"
        signs = [1, 1] if dtype.is_float else []
        transposes = [int(not tile.source.k_major) for tile in plan.tiles] if dtype.size == 2 else []
        per_block = self.recent.count // plan.blocks

        def descriptor(side: int, tile: SharedTile, mn: Expr, k: Expr) -> Expr:
            offset = stage * (plan.stage_bytes // 16) + tile.unswizzled_offset(mn, k) // 16
            return self.descriptors[side] + cast(u32(offset), "uint64")

        ptx("wgmma.fence.sync.aligned")
        with unrolled("part", ceil_div(min(rows.depth, plan.workload.k), k_step)) as part:
            with unrolled("block", plan.blocks) as block:
                ptx(
                    instruction,
                    *(self.recent.values[block * per_block + index] for index in range(per_block)),
                    descriptor(0, rows, block * WGMMA_ROWS, part * k_step),
                    descriptor(1, columns, 0, part * k_step),
                    tirx.any(tirx.Not(first), part > 0),  # the first instruction overwrites the sums
                    *signs,
                    *transposes,
                )
        ptx("wgmma.commit_group.sync.aligned")
