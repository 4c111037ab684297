"""Checks and times kernels on the CPU."""

import functools
from contextlib import closing
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from metasched.integers import ceil_div
from metasched.kinds.matmul.anchor import Anchor, cancelling_case, needs_anchor, not_invariant, require_right
from metasched.kinds.matmul.cases import (
    exact_case,
    first_fault,
    random_case,
    shorter_workloads,
    stray_writes,
    wrong_elements,
)
from metasched.kinds.matmul.cpu_reference import draw_values, reference
from metasched.kinds.matmul.drawn_weights import drawn_weights
from metasched.measure.cases import POISON, Case, Verdict
from metasched.measure.cpu_operands import MOST_COPIES, NUMPY_OFFSET, PAST_CACHES_BYTES, Guarded
from metasched.measure.cpu_timer import CoreHandover, CpuTimer, spacer_for
from metasched.records import Timing
from metasched.runtime.artifact import ROWS, TORCH_THREADS
from metasched.runtime.executable import Executable
from metasched.target import Target
from metasched.workload import Matmul


def _mirror(along_k: Any, sign: int) -> None:
    half = along_k.shape[-1] // 2
    along_k[..., half : 2 * half] = along_k[..., :half].astype(np.float64) * sign
    along_k[..., 2 * half :] = 0


class _Fixture:
    """One case's operands, and the bounds on its result."""

    def __init__(self, workload: Matmul, case: Case, least_aligned: bool) -> None:
        self.workload, self.case = workload, case
        random = np.random.default_rng(case.seed)
        self.operands = {
            name: Guarded(operand, operand.dtype.size if least_aligned else NUMPY_OFFSET)
            for name, operand in workload.operands.items()
        }
        values = {name: guarded.array for name, guarded in self.operands.items()}
        for name, guarded in self.operands.items():
            if packing := workload.operands[name].packed:
                guarded.array[...] = (weights := drawn_weights(packing, case)).words
                values[name] = weights.values[None]
            elif name != "c" or workload.accumulate:
                guarded.array[...] = draw_values(random, case.draws[name], guarded.array.shape)
                if mirror := case.draws[name].mirror:
                    _mirror(guarded.array.swapaxes(1, 2 - workload.k_contiguous(name)), mirror)
        self.c = self.operands["c"]
        self.initial = self.c.memory.copy() if workload.accumulate else POISON
        self.addresses = {name: guarded.address for name, guarded in self.operands.items()} | {
            ROWS: workload.m
        }
        self.expected = reference(workload, values)
        out, margin = workload.out_type, case.tolerance or 0
        with np.errstate(over="ignore"):
            self.low, self.high = ((self.expected + sign * margin).astype(out.numpy) for sign in (-1, 1))
        if not out.is_float:
            self.expected = self.low

    def expect_result_of(self, executable: Executable) -> None:
        self.reset()
        executable.bind(self.addresses)()
        self.low = self.high = self.c.array.copy()
        self.expected = self.low.astype(np.float64)

    def reset(self) -> None:
        self.c.memory[...] = self.initial

    def judge(self) -> Verdict:
        result = self.c.array.copy()
        self.c.array[...] = np.full(result.itemsize, POISON, np.uint8).view(result.dtype)
        with np.errstate(all="ignore"):
            wrong = ~((self.low <= result) & (result <= self.high))
            distance = np.linalg.norm(np.subtract(result, self.expected, dtype=np.float64, casting="unsafe"))
            error = float(distance / (np.linalg.norm(self.expected) or 1))
        if count := int(np.count_nonzero(wrong)):
            at: Any = np.unravel_index(int(np.argmax(wrong)), wrong.shape)
            return Verdict(
                wrong_elements(self.case, count, at, float(result[at]), float(self.expected[at])), error
            )
        strays = int(np.count_nonzero(self.c.memory != POISON))
        return Verdict(stray_writes(strays) if strays else None, error)


class CpuHarness:
    screen_seconds, race_seconds = CpuTimer.screen_seconds, CpuTimer.race_seconds

    def __init__(self, workload: Matmul, target: Target) -> None:
        threadpool_limits(target.cores, user_api="blas")
        exact, random = exact_case(workload), random_case(workload, tensor_cores=False)
        self._anchored = [cancelling_case(workload, random)] if needs_anchor(workload) else []
        self.cases = exact, *self._anchored, random
        self._target = target
        self._fixtures = {
            case.name: _Fixture(workload, case, least_aligned=case is self.cases[0]) for case in self.cases
        }
        self._cores = CoreHandover()
        self._timed = self._fixtures[self.cases[-1].name]
        self._shorter: dict[int, CpuHarness] = {}
        for case in self._anchored:
            with closing(Anchor(workload, target)) as anchor:
                require_right(self.check(anchor, random))
                self._fixtures[case.name].expect_result_of(anchor)
        self._shorter |= {each.m: CpuHarness(each, target) for each in shorter_workloads(workload)}

    def check(self, executable: Executable, case: Case) -> Verdict:
        fixture = self._fixtures[case.name]
        fixture.reset()
        executable.bind(fixture.addresses)()
        verdict = not_invariant(fixture.judge()) if case in self._anchored else fixture.judge()
        return first_fault(
            verdict, ((m, harness.check(executable, case)) for m, harness in self._shorter.items())
        )

    def check_after_timing(self) -> Verdict:
        return self._timed.judge()

    @functools.cached_property
    def _rotation(self) -> list[dict[str, Guarded]]:
        """Copies of B. A model reads each weight once in a pass, so it finds none of them in a cache."""
        weights = {name: each for name, each in self._timed.workload.operands.items() if name == "b"}
        count = min(
            MOST_COPIES, ceil_div(PAST_CACHES_BYTES, sum(each.span_bytes for each in weights.values()))
        )
        copies = [
            {name: Guarded(each, NUMPY_OFFSET) for name, each in weights.items()} for _ in range(count - 1)
        ]
        for copy in copies:
            for name, guarded in copy.items():
                guarded.array[...] = self._timed.operands[name].array
        return [{}, *copies]

    def timer(
        self, executable: Executable, sample_seconds: float, timing: Timing, m: int | None = None
    ) -> CpuTimer:
        self._timed.reset()
        addresses = self._timed.addresses | {ROWS: m or self._timed.workload.m}
        threads = TORCH_THREADS if timing is Timing.AMONG_PYTORCH else 0
        calls = [
            executable.bind(addresses | {name: each.address for name, each in copy.items()}, threads)
            for copy in ([{}] if timing is Timing.BACK_TO_BACK else self._rotation)
        ]
        copies = f"{len(calls)} cop{'ies' if len(calls) > 1 else 'y'} of B"
        method = f"calls {timing.phrase}, over {copies}, {self._target.cores} threads"
        claim_cores = functools.partial(self._cores.give_to, type(executable))
        return CpuTimer(calls, sample_seconds, claim_cores, spacer_for(timing, self._target), method)

    def close(self) -> None:
        self._fixtures.clear()
        self._shorter.clear()
