"""Checks and times kernels on the CPU."""

import time
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from metasched.baselines.numpy_matmul import array_at
from metasched.kinds.matmul.cases import (
    exact_case,
    first_fault,
    random_case,
    shorter_workloads,
    stray_writes,
    wrong_elements,
)
from metasched.kinds.matmul.cpu_reference import draw_values, reference
from metasched.measure.cases import GUARD_BYTES, INPUT_POISON, POISON, Case, Verdict
from metasched.measure.cpu_timer import CpuTimer
from metasched.runtime.artifact import ROWS
from metasched.runtime.executable import Executable
from metasched.target import Target
from metasched.workload import Matmul, Operand

_LINE_BYTES = 64
_NUMPY_OFFSET = 16  # where NumPy's own large arrays start in a cache line


class _Guarded:
    """An operand in poisoned memory, `offset` bytes into a cache line."""

    def __init__(self, operand: Operand, offset: int) -> None:
        self.memory = np.full(operand.span_bytes + 2 * GUARD_BYTES + _LINE_BYTES, POISON, np.uint8)
        if operand.name != "c":
            self.memory[: self.memory.size // 2 * 2].view(np.uint16)[:] = INPUT_POISON
        first = self.memory.ctypes.data + GUARD_BYTES
        self.address = first + (offset - first) % _LINE_BYTES
        self.array = array_at(self.address, operand)


class _Fixture:
    """One case's operands, and the bounds on its result."""

    def __init__(self, workload: Matmul, case: Case, least_aligned: bool) -> None:
        self.workload, self.case = workload, case
        random = np.random.default_rng(case.seed)
        self.operands = {
            name: _Guarded(operand, operand.dtype.size if least_aligned else _NUMPY_OFFSET)
            for name, operand in workload.operands.items()
        }
        for name, guarded in self.operands.items():
            if name != "c" or workload.accumulate:
                guarded.array[...] = draw_values(random, case.draws[name], guarded.array.shape)
        self.c = self.operands["c"]
        self.initial = self.c.memory.copy() if workload.accumulate else POISON
        self.addresses = {name: guarded.address for name, guarded in self.operands.items()} | {
            ROWS: workload.m
        }
        self.expected = reference(workload, {name: guarded.array for name, guarded in self.operands.items()})
        out, margin = workload.out_type, case.tolerance or 0
        with np.errstate(over="ignore"):
            self.low, self.high = ((self.expected + sign * margin).astype(out.numpy) for sign in (-1, 1))
        if not out.is_float:
            self.expected = self.low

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
        self.cases = exact_case(workload), random_case(workload, tensor_cores=False)
        self.method = f"back-to-back calls on warm caches, {target.cores} threads"
        self._fixtures = {
            case.name: _Fixture(workload, case, least_aligned=case is self.cases[0]) for case in self.cases
        }
        self._timed = self._fixtures[self.cases[1].name]
        self._shorter = {each.m: CpuHarness(each, target) for each in shorter_workloads(workload)}
        self._last_user: type | None = None

    def check(self, executable: Executable, case: Case) -> Verdict:
        fixture = self._fixtures[case.name]
        fixture.reset()
        executable.bind(fixture.addresses)()
        return first_fault(
            fixture.judge(), ((m, harness.check(executable, case)) for m, harness in self._shorter.items())
        )

    def check_after_timing(self) -> Verdict:
        return self._timed.judge()

    def timer(self, executable: Executable, sample_seconds: float) -> CpuTimer:
        self._timed.reset()
        call = executable.bind(self._timed.addresses)
        return CpuTimer(call, sample_seconds, lambda: self._hand_cores_to(type(executable)))

    def _hand_cores_to(self, user: type) -> None:
        """TVM's and BLAS's threads spin after a call, and would take cores from the other's."""
        if user is not self._last_user:
            for _ in range(100):
                used = time.process_time()
                time.sleep(0.01)
                if time.process_time() - used < 0.002:
                    break
        self._last_user = user

    def close(self) -> None:
        self._fixtures.clear()
        self._shorter.clear()
