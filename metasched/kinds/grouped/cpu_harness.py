"""Checks kernels on many routings, and times them on routings that take turns."""

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from metasched.integers import ceil_div
from metasched.kinds.grouped.cases import Stack, cases_of, inputs_of, weights_of
from metasched.kinds.grouped.reference import reference
from metasched.kinds.grouped.routings import checked_sizes, index_name, routings_of_case, timed_routings
from metasched.measure.cases import POISON, Case, Verdict
from metasched.measure.cpu_operands import MOST_COPIES, NUMPY_OFFSET, PAST_CACHES_BYTES, Guarded, placed_for
from metasched.measure.cpu_timer import CoreHandover, CpuTimer, spacer_for
from metasched.records import Timing
from metasched.runtime.artifact import ROWS, TORCH_THREADS
from metasched.runtime.executable import Executable
from metasched.target import Target
from metasched.workload import Operand
from metasched.workload.routed import Routed

Placed = dict[str, Guarded]


def _placed(operand: Operand, case: Case, values: Any = None) -> Guarded:
    """Integers lie at the least alignment allowed."""
    guarded = Guarded(operand, operand.dtype.size if case.draws["a"].integers else NUMPY_OFFSET)
    if values is not None:
        guarded.array[...] = values
    return guarded


def _placed_weights(workload: Routed, case: Case, stacks: dict[str, Stack]) -> Placed:
    placed = {name: _placed(workload.operands[name], case) for name in stacks}
    for name, stack in stacks.items():
        stack.fill(placed[name].array, workload.group_count, workload.layout)
    return placed


def _addresses(operands: Placed, rows: int) -> dict[str, int]:
    return {name: each.address for name, each in operands.items()} | {ROWS: rows}


class _Fixture:
    """One call's operands, and the bounds on its result."""

    def __init__(self, workload: Routed, operands: Placed, name: str, expected: Any, error: Any) -> None:
        self.name, self.operands, self.out = name, operands, operands[workload.output.name]
        self.addresses, self.expected = _addresses(operands, workload.rows[-1]), expected.astype(np.float32)
        with np.errstate(over="ignore"):
            self.low, self.high = ((expected + sign * error).astype(self.out.array.dtype) for sign in (-1, 1))

    def moved(self, operands: Placed) -> "_Fixture":
        """The same, with these copies of its operands."""
        other = copy.copy(self)
        other.operands, other.addresses = operands, _addresses(operands, self.addresses[ROWS])
        other.out = next(operands[name] for name, each in self.operands.items() if each is self.out)
        return other

    def run(self, executable: Executable) -> Verdict:
        self.out.memory[...] = POISON
        executable.bind(self.addresses)()
        return self.judge()

    def judge(self) -> Verdict:
        result = self.out.array.copy().reshape(self.expected.shape)
        with np.errstate(all="ignore"):
            wrong = ~((self.low <= result) & (result <= self.high))
            distance = np.linalg.norm(result.astype(np.float32) - self.expected)
            error = float(distance / (np.linalg.norm(self.expected) or 1))
        if count := int(np.count_nonzero(wrong)):
            at = tuple(map(int, np.unravel_index(int(np.argmax(wrong)), wrong.shape)))
            found = f"out{list(at)} is {float(result[at]):.9g}, not {float(self.expected[at]):.9g}"
            return Verdict(f"{count} wrong element{'s' * (count > 1)} on {self.name}; {found}", error)
        first = self.out.address - self.out.memory.ctypes.data
        around = self.out.memory[:first], self.out.memory[first + result.nbytes :]
        strays = sum(int(np.count_nonzero(each != POISON)) for each in around)
        return Verdict(f"wrote {strays} bytes outside the output on {self.name}" if strays else None, error)


class CpuHarness:
    screen_seconds, race_seconds = CpuTimer.screen_seconds, CpuTimer.race_seconds

    def __init__(self, workload: Routed, target: Target) -> None:
        threadpool_limits(target.cores, user_api="blas")
        self.cases, self._workload, self._target = cases_of(workload), workload, target
        self._fixtures = {case.name: list(self._fixtures_of(case)) for case in self.cases}
        self._checked = self._timed = self._fixtures[self.cases[-1].name][0]
        self._cores = CoreHandover()
        self._routings = functools.cache(self._placed_routings)
        self._placed = functools.cache(self._placed_for)
        self._checked_bits = b""

    def _fixtures_of(self, case: Case) -> Iterator[_Fixture]:
        integers = case.draws["a"].integers
        stacks = weights_of(self._workload, case)
        weights = _placed_weights(self._workload, case, stacks)
        for count in checked_sizes(self._workload):
            workload = self._workload.at(count)
            inputs, signature, index = inputs_of(workload, case), workload.operands, index_name(workload)
            shared = weights | {name: _placed(signature[name], case, each) for name, each in inputs.items()}
            shared[workload.output.name] = _placed(workload.output, case)
            for name, routing in routings_of_case(self._workload, case, count):
                yield _Fixture(
                    workload,
                    shared | {index: _placed(signature[index], case, routing)},
                    name,
                    *reference(workload, inputs, stacks, routing, integers),
                )

    def check(self, executable: Executable, case: Case) -> Verdict:
        verdicts = []
        for fixture in self._fixtures[case.name]:
            verdicts.append(fixture.run(executable))
            if verdicts[-1].fault:
                return verdicts[-1]
        if case is self.cases[-1]:
            self._timed, self._checked_bits = self._checked, self._checked.out.array.tobytes()
        return verdicts[0]

    def check_after_timing(self) -> Verdict:
        verdict = self._timed.judge()
        if verdict.fault or self._timed.out.array.tobytes() == self._checked_bits:
            return verdict
        return Verdict("the same operands gave other bits than before", verdict.relative_error)

    def _placed_for(self, timing: Timing) -> tuple[_Fixture, Guarded, list[Placed]]:
        """The timed fixture, an output for the other routings, and copies of the weights.

        A model reads each weight once in a pass, so it finds none of them in a cache.
        """
        operands, fixture = self._workload.operands, self._checked
        if timing is Timing.AMONG_PYTORCH:
            fixture = fixture.moved(
                {
                    name: placed_for(timing, operands[name], each.array)
                    for name, each in fixture.operands.items()
                }
            )
        names = [each.operand for each in self._workload.products if not operands[each.operand].written]
        size = sum(operands[name].span_bytes for name in names)
        count = min(MOST_COPIES, ceil_div(PAST_CACHES_BYTES, size)) if size else 1
        copies = [
            {name: placed_for(timing, operands[name], fixture.operands[name].array) for name in names}
            for _ in range(0 if timing is Timing.BACK_TO_BACK else count - 1)
        ]
        return fixture, placed_for(timing, self._workload.output), [{}, *copies]

    def _placed_routings(self, rows: int) -> list[Placed]:
        workload = self._workload.at(rows)
        operand = workload.operands[index_name(workload)]
        return [{operand.name: _placed(operand, self.cases[-1], each)} for each in timed_routings(workload)]

    def timer(
        self, executable: Executable, sample_seconds: float, timing: Timing, m: int | None = None
    ) -> CpuTimer:
        rows = m or self._workload.rows[-1]
        routings, (self._timed, scratch, copies) = self._routings(rows), self._placed(timing)
        turns = zip(itertools.cycle(routings), itertools.cycle(copies))
        calls, threads = [], TORCH_THREADS if timing is Timing.AMONG_PYTORCH else 0
        self._timed.out.memory[...] = POISON
        for routing, weights in itertools.islice(turns, max(len(routings), len(copies))):
            # Only the first routing has a reference, so the others write elsewhere.
            out = {} if routing is routings[0] else {self._workload.output.name: scratch}
            calls.append(
                executable.bind(_addresses(self._timed.operands | routing | weights | out, rows), threads)
            )
        method = (
            f"calls {timing.phrase}, over {len(routings)} routings and {len(copies)} "
            f"cop{'ies' if len(copies) > 1 else 'y'} of the weights, {self._target.cores} threads"
        )
        claim_cores = functools.partial(self._cores.give_to, type(executable))
        return CpuTimer(calls, sample_seconds, claim_cores, spacer_for(timing, self._target), method)

    def close(self) -> None:
        self._fixtures.clear()
        self._routings.cache_clear()
        self._placed.cache_clear()
