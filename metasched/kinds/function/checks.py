"""Checks and times a function's kernels. Results are judged on the host, wherever they were computed."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from metasched.errors import TuningError
from metasched.kinds.function.guarded import Guarded
from metasched.kinds.function.inputs import CASES, Inputs
from metasched.kinds.function.reference import Expected, Reference, distance
from metasched.measure.cases import Case, Verdict
from metasched.measure.cpu_timer import CpuTimer, spacer_for
from metasched.measure.harness import Timer
from metasched.records import Timing
from metasched.runtime.artifact import GPU_ALIGNMENT
from metasched.runtime.executable import Executable
from metasched.target import Target
from metasched.workload import Function
from metasched.workload.function import ELEMENT_BYTES

Operands = dict[str, Guarded]  # by slot


class Device(Protocol):
    """Runs kernels on operands that the harness keeps on the host."""

    screen_seconds: float
    race_seconds: float

    def bind(self, executable: Executable, operands: Operands) -> Callable[[], object]:
        """Takes the operands as they are now."""

    def fetch(self, operands: Operands) -> None:
        """Brings them up to date with the calls made."""

    def timer(self, call: Callable[[], object], sample_seconds: float, timing: Timing) -> Timer: ...

    def close(self) -> None: ...


class _Cpu:
    screen_seconds, race_seconds = CpuTimer.screen_seconds, CpuTimer.race_seconds

    def __init__(self, target: Target) -> None:
        self._target = target

    def bind(self, executable: Executable, operands: Operands) -> Callable[[], object]:
        return executable.bind({slot: each.address for slot, each in operands.items()})

    def fetch(self, operands: Operands) -> None:
        pass

    def timer(self, call: Callable[[], object], sample_seconds: float, timing: Timing) -> Timer:
        method = f"calls {timing.phrase} on warm caches, {self._target.cores} threads"
        # No BLAS competes for the cores, so there is none to wait for.
        return CpuTimer([call], sample_seconds, lambda: None, spacer_for(timing, self._target), method)

    def close(self) -> None:
        pass


class _Fixture:
    """One case's operands, and what must become of them."""

    def __init__(self, workload: Function, case: Case, values: list[Any], offsets: list[int]) -> None:
        self.case, self.expected = case, list[Expected]()
        self.operands = {
            slot: Guarded(parameter, values[place], offsets[place])
            for place, (slot, parameter) in enumerate(zip(workload.slots, workload.parameters, strict=True))
        }
        self._initial = {slot: each.array.copy() for slot, each in self.operands.items()}

    def reset(self) -> Operands:
        for slot, each in self.operands.items():
            each.reset(self._initial[slot])
        return self.operands

    def judge(self) -> Verdict:
        outputs = [each for each in self.operands.values() if each.parameter.written]
        verdicts = [self._compare(*pair) for pair in zip(outputs, self.expected, strict=True)]
        faults = [verdict.fault for verdict in verdicts if verdict.fault]
        for slot, each in self.operands.items():
            if strays := each.stray_bytes():
                faults.append(f"wrote {strays} byte{'s' * (strays > 1)} outside {each.parameter.name}")
            if not each.parameter.written and not np.array_equal(
                _bits(each.array), _bits(self._initial[slot])
            ):
                faults.append(f"changed the input {each.parameter.name}")
        return Verdict(faults[0] if faults else None, max(verdict.relative_error for verdict in verdicts))

    def _compare(self, output: Guarded, expected: Expected) -> Verdict:
        found, wanted, parameter = output.array, expected.values, output.parameter
        with np.errstate(all="ignore"):
            apart = distance(found, wanted)
            if parameter.is_float:
                # The poison is a NaN, but none that arithmetic makes.
                wrong = (apart > expected.tolerance) | (_poisoned(found) != _poisoned(wanted))
            else:
                wrong = (found != wanted) & (expected.tolerance == 0)
            finite = np.isfinite(wanted.astype(np.float64))
            scale = np.linalg.norm(wanted[finite].astype(np.float64)) or 1
            error = float(np.linalg.norm(apart[finite]) / scale)
        if not (count := int(np.count_nonzero(wrong))):
            return Verdict(None, error)
        at = int(np.argmax(wrong))
        position = [int(index) for index in np.unravel_index(at, parameter.shape)]
        return Verdict(
            f"{count} wrong element{'s' * (count > 1)} on {self.case.name} inputs; "
            f"{parameter.name}{position} is {float(found[at]):.9g}, not {float(wanted[at]):.9g}",
            # The runner lets a vendor's call round more than we allow, but this baseline is a kernel too.
            math.inf,
        )


def _bits(array: Any) -> Any:
    return array.view(f"i{array.itemsize}")


def _poisoned(array: Any) -> Any:
    return _bits(array) == -1


class FunctionHarness:
    cases = CASES

    def __init__(self, workload: Function, target: Target) -> None:
        inputs = Inputs(workload)
        reference = Reference(workload, inputs)
        self._fixtures = {}
        for case in CASES:
            values = inputs.draw(case)
            # The first case lies on the least alignment that a kernel is promised, and the others as NumPy's.
            least = case is CASES[0] and target.kind == "cpu"
            offsets = [ELEMENT_BYTES[each.dtype] if least else GPU_ALIGNMENT for each in workload.parameters]
            fixture = self._fixtures[case.name] = _Fixture(workload, case, values, offsets)
            fixture.expected = reference.expected(case, values)
        self._require_something_to_check(workload)
        self._timed = self._fixtures[CASES[-1].name]
        self._device = _open_device(target)
        self.screen_seconds, self.race_seconds = self._device.screen_seconds, self._device.race_seconds

    def _require_something_to_check(self, workload: Function) -> None:
        for output, *cases in zip(
            workload.outputs, *(f.expected for f in self._fixtures.values()), strict=True
        ):
            if not any((np.isfinite(each.values) & np.isfinite(each.tolerance)).any() for each in cases):
                raise TuningError(
                    f"{output.name} is not finite on any of the test inputs, so no kernel could be checked; "
                    "rescale the function to take inputs from 0 to 1"
                )

    def check(self, executable: Executable, case: Case) -> Verdict:
        fixture = self._fixtures[case.name]
        self._device.bind(executable, fixture.reset())()
        self._device.fetch(fixture.operands)
        return fixture.judge()

    def check_after_timing(self) -> Verdict:
        self._device.fetch(self._timed.operands)
        return self._timed.judge()

    def timer(
        self, executable: Executable, sample_seconds: float, timing: Timing, m: int | None = None
    ) -> Timer:
        return self._device.timer(self._device.bind(executable, self._timed.reset()), sample_seconds, timing)

    def close(self) -> None:
        self._device.close()
        self._fixtures.clear()


open_harness = FunctionHarness


def _open_device(target: Target) -> Device:
    if target.kind == "cpu":
        return _Cpu(target)
    from metasched.kinds.function.gpu_device import Gpu

    return Gpu(target)
