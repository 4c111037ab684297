"""The consumers' main loop."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.script import tirx as script
from tvm.script.ir_builder import tirx as T

from metasched.codegen.emit import Expr, Thread, assign, cast, loop, ptx, u32, unrolled, variable, when
from metasched.codegen.fragments import Fragments
from metasched.codegen.hopper.pipeline import WGMMA_ROWS, Pipeline
from metasched.codegen.shared_tile import ROW_BYTES, Stage
from metasched.codegen.tile_scheduler import Work
from metasched.integers import ceil_div
from metasched.workload import DType

_K_BYTES = 32  # one instruction takes this much of K, whatever the dtype
# The compiler does not know that the sums change until the wait; this keeps their readers behind it.
_SETTLE = """
__device__ __forceinline__ void settle(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }
__device__ __forceinline__ void settle(unsigned& sum) { asm volatile("" : "+r"(sum) :: "memory"); }
"""


def settle(value: Expr) -> None:
    T.evaluate(script.cuda.func_call("settle", value, source_code=_SETTLE))


class SharedOperand:
    """An operand that `wgmma` reads straight from a buffer of the stages, starting at row `first`."""

    def __init__(self, thread: Thread, stage: Stage, buffer: str, first: Expr = 0) -> None:
        self.tile, self.stage_bytes = stage.buffers[buffer], stage.byte_count
        address = thread.shared + u32(stage.offset(buffer) + self.tile.unswizzled_offset(first, 0))
        # Addresses and distances are in units of 16 bytes. The top bits select the 128-byte swizzle.
        next_box = 1 if self.tile.source.k_major else self.tile.box_bytes >> 4
        next_eight_rows = 8 * ROW_BYTES >> 4
        low = cast((address & u32(0x3FFFF)) >> u32(4), "uint64")
        self.descriptor = variable(
            "descriptor", low | cast(next_box << 16 | next_eight_rows << 32 | 1 << 62, "uint64")
        )

    def arguments(self, stage: Expr, mn: Expr, k: Expr) -> list[Expr]:
        """What the instruction takes for the part of a stage that starts at `mn` and `k`."""
        offset = stage * (self.stage_bytes // 16) + self.tile.unswizzled_offset(mn, k) // 16
        return [self.descriptor + cast(u32(offset), "uint64")]

    @property
    def transpose_flags(self) -> list[int]:
        """Only the instructions for 16-bit elements have this flag."""
        return [int(not self.tile.source.k_major)] if self.tile.source.size == 2 else []


class PairedOperand(SharedOperand):
    """A buffer with a gate's weights above those of its `up`. Blocks of 64 rows take the two in turn."""

    def arguments(self, stage: Expr, mn: Expr, k: Expr) -> list[Expr]:
        block = mn // WGMMA_ROWS
        return super().arguments(stage, block % 2 * (self.tile.extent // 2) + block // 2 * WGMMA_ROWS, k)


def add_to_sums(sums: Fragments, recent: Fragments) -> None:
    sums.combine(recent, operator.add)


@dataclass(frozen=True)
class Promotion:
    """Tensor cores keep about 14 bits of an fp8 sum, so short sums are added up on the CUDA cores."""

    interval: int  # steps in each short sum
    apply: Callable[[Fragments, Fragments], None] = add_to_sums


class MainLoop:
    """Multiplies `blocks` times 64 rows of `a` by each of `bs`, into accumulators of its own."""

    def __init__(
        self,
        pipeline: Pipeline,
        a: SharedOperand,
        bs: Sequence[SharedOperand],
        blocks: int,
        dtype: DType,
        k: int,
        promotion: Promotion | None = None,
    ) -> None:
        self.pipeline, self.a, self.bs, self.blocks = pipeline, a, bs, blocks
        self.dtype, self.k, self.promotion = dtype, k, promotion
        self.sums = self._allocate("sums")
        self.recent = self._allocate("recent") if promotion else self.sums

    def _allocate(self, name: str) -> list[Fragments]:
        dtype = self.dtype.accumulator.name
        return [Fragments.allocate(name, dtype, self.blocks, b.tile.extent, WGMMA_ROWS) for b in self.bs]

    def start(self, work: Work) -> None:
        """Comes before each `run`, for loops that must know which tile they multiply."""

    def run(self, steps: Expr, after_issue: Callable[[Expr], None] = lambda step: None) -> list[Fragments]:
        """`after_issue` is told the number of each step as soon as the tensor cores have it."""
        if not self.promotion:
            self._multiply(steps, after_issue)
            return self.sums
        interval = self.promotion.interval
        for sums in self.sums:
            sums.clear()
        with loop("run", (steps + interval - 1) // interval) as run:
            whole = isinstance(steps, int) and steps % interval == 0
            count = interval if whole else tirx.min(interval, steps - run * interval)
            self._multiply(count, lambda step: after_issue(run * interval + step))
            for sums, recent in zip(self.sums, self.recent, strict=True):
                self.promotion.apply(sums, recent)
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
        self._drain(previous)

    def _drain(self, last_stage: Expr) -> None:
        ptx("wgmma.wait_group.sync.aligned", 0)
        self.pipeline.release(last_stage)
        for recent in self.recent:
            with unrolled("i", recent.count) as index:
                settle(recent.values[index])

    def _issue(self, stage: Expr, first: Expr) -> None:
        dtype, k_step = self.dtype, _K_BYTES // self.dtype.size
        types = f"{dtype.accumulator.ptx}.{dtype.ptx}.{dtype.ptx}"
        signs = [1, 1] if dtype.is_float else []
        ptx("wgmma.fence.sync.aligned")
        with unrolled("part", ceil_div(min(self.a.tile.tile_k, self.k), k_step)) as part:
            with unrolled("block", self.blocks) as block:
                for b, recent in zip(self.bs, self.recent, strict=True):
                    per_block = recent.count // self.blocks
                    ptx(
                        f"wgmma.mma_async.sync.aligned.m64n{b.tile.extent}k{k_step}.{types}",
                        *(recent.values[block * per_block + index] for index in range(per_block)),
                        *self.a.arguments(stage, block * WGMMA_ROWS, part * k_step),
                        *b.arguments(stage, 0, part * k_step),
                        tirx.any(tirx.Not(first), part > 0),  # the first instruction overwrites the sums
                        *signs,
                        *self.a.transpose_flags,
                        *b.transpose_flags,
                    )
        ptx("wgmma.commit_group.sync.aligned")
