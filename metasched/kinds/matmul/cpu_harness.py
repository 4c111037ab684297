"""Checks and times kernels on the CPU."""

import copy
import functools
from contextlib import closing
from typing import Any, Self

import numpy as np
from threadpoolctl import threadpool_limits

from metasched.integers import ceil_div
from metasched.kinds.matmul.anchor import Anchor, cancelling_case, needs_anchor, not_invariant, require_right
from metasched.kinds.matmul.cases import (
    exact_case,
    first_fault,
    random_case,
    row_factors,
    shorter_workloads,
    stray_writes,
    wrong_elements,
)
from metasched.kinds.matmul.cpu_reference import draw_values, reference
from metasched.kinds.matmul.drawn_activations import drawn_activations
from metasched.kinds.matmul.drawn_weights import drawn_weights
from metasched.measure.cases import POISON, Case, Verdict
from metasched.measure.cpu_operands import MOST_COPIES, NUMPY_OFFSET, PAST_CACHES_BYTES, Guarded, placed_for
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
                guarded.array[...] = (weights := drawn_weights(packing, case, name)).words
                values[name] = weights.values[None]
            elif name == "a" and workload.rounds_activations:
                guarded.array[...] = (drawn := drawn_activations(workload, case)).stored[:, : workload.k]
                values[name] = drawn.rounded[None]
            elif name != "c" or workload.accumulate:
                guarded.array[...] = draw_values(random, case.draws[name], guarded.array.shape)
                if mirror := case.draws[name].mirror:
                    _mirror(guarded.array.swapaxes(1, 2 - workload.k_contiguous(name)), mirror)
        if workload.norm:
            values["a"][...] = values["a"] * np.resize(row_factors(case), (workload.m, 1))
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

    def moved(self, timing: Timing) -> Self:
        """The same case, in the memory of the program that `timing` imitates."""
        other = copy.copy(self)
        other.operands = {
            name: placed_for(timing, each, self.operands[name].array if name != "c" else None)
            for name, each in self.workload.operands.items()
        }
        other.c = other.operands["c"]
        if self.workload.accumulate:
            self.reset()
            other.c.array[...] = self.c.array
            other.initial = other.c.memory.copy()
        other.addresses = self.addresses | {name: each.address for name, each in other.operands.items()}
        return other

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
        self._rotations: dict[bool, tuple[_Fixture, list[dict[str, Guarded]]]] = {}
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

    def _rotation(self, timing: Timing) -> tuple[_Fixture, list[dict[str, Guarded]]]:
        """With copies of B. A model reads each weight once in a pass, so it finds none of them in a cache."""
        if (in_torch := timing is Timing.AMONG_PYTORCH) not in self._rotations:
            fixture = self._fixtures[self.cases[-1].name]
            fixture = fixture.moved(timing) if in_torch else fixture
            operands, names = fixture.workload.operands, fixture.workload.weight_names
            count = min(MOST_COPIES, ceil_div(PAST_CACHES_BYTES, len(names) * operands["b"].span_bytes))
            copies = [
                {name: placed_for(timing, operands[name], fixture.operands[name].array) for name in names}
                for _ in range(count - 1)
            ]
            self._rotations[in_torch] = fixture, [{}, *copies]
        return self._rotations[in_torch]

    def timer(
        self, executable: Executable, sample_seconds: float, timing: Timing, m: int | None = None
    ) -> CpuTimer:
        alone = timing is Timing.BACK_TO_BACK
        fixture, weights = (self._timed, [{}]) if alone else self._rotation(timing)
        self._timed = fixture
        fixture.reset()
        addresses = fixture.addresses | {ROWS: m or fixture.workload.m}
        threads = TORCH_THREADS if timing is Timing.AMONG_PYTORCH else 0
        calls = [
            executable.bind(addresses | {name: each.address for name, each in copy.items()}, threads)
            for copy in weights
        ]
        copies = f"{len(calls)} cop{'ies' if len(calls) > 1 else 'y'} of B"
        method = f"calls {timing.phrase}, over {copies}, {self._target.cores} threads"
        claim_cores = functools.partial(self._cores.give_to, type(executable))
        return CpuTimer(calls, sample_seconds, claim_cores, spacer_for(timing, self._target), method)

    def close(self) -> None:
        self._fixtures.clear()
        self._rotations.clear()
        self._shorter.clear()
