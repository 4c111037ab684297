"""Checks kernels on many routings, and times them on routings that take turns."""

import ctypes
import functools
import itertools
from collections.abc import Iterator, Sequence
from ctypes import c_int64, c_uint64, c_void_p
from dataclasses import dataclass

import numpy as np

from metasched.integers import ceil_div
from metasched.kinds.grouped.cases import cases_of
from metasched.kinds.grouped.gpu.reference import Comparison, DrawnCase, checker_cubin
from metasched.kinds.grouped.routings import checked_sizes, routings_of_case, timed_routings
from metasched.measure.cases import GUARD_BYTES, POISON, Case, Verdict
from metasched.measure.gpu_checking import CheckingGpu, Findings
from metasched.measure.gpu_timer import GpuTimer
from metasched.records import Timing
from metasched.runtime.artifact import ROWS, WORKSPACE
from metasched.runtime.executable import Executable
from metasched.target import Target
from metasched.workload import Operand
from metasched.workload.routed import Routed

_MOST_COPIES = 32
# With this many rows in a group, routings hardly differ, and a call is long. Two of them do.
_EVEN_RUN = 128


class _Outcome(ctypes.Structure):
    _fields_ = (("findings", Findings), ("digest", c_uint64))


@dataclass(frozen=True)
class _Fixture:
    """One call's operands, and the check of its result."""

    name: str
    addresses: dict[str, int]
    output: Operand
    compare: Comparison

    def verdict(self, found: Findings) -> Verdict:
        fault = None
        if count := found.wrong:
            at = list(map(int, np.unravel_index(found.position - 1, self.output.shape)))
            fault = f"{count} wrong element{'s' * (count > 1)} on {self.name}; "
            fault += f"out{at} is {found.found:.9g}, not {found.expected:.9g}"
        elif found.strays:
            fault = f"wrote {found.strays} bytes outside the output or the workspace on {self.name}"
        return Verdict(fault, found.relative_error)


class GpuHarness:
    screen_seconds, race_seconds = GpuTimer.screen_seconds, GpuTimer.race_seconds

    def __init__(self, workload: Routed, target: Target) -> None:
        self.cases, self._workload = cases_of(workload), workload
        self._gpu = gpu = CheckingGpu(target, checker_cubin(workload, target.arch))
        self._drawn = {case.name: DrawnCase(workload, case, gpu) for case in self.cases}
        self._fixtures = {case.name: list(self._fixtures_of(case)) for case in self.cases}
        self._timed = self._fixtures[self.cases[-1].name][0]
        self._outcomes = gpu.memory.allocate(max(map(len, self._fixtures.values())) * ctypes.sizeof(_Outcome))
        self._scratch = gpu.memory.allocate(workload.output.span_bytes)
        self._routings = functools.cache(self._placed_routings)
        self._checked_bits = 0
        gpu.wait()

    def _fixtures_of(self, case: Case) -> Iterator[_Fixture]:
        drawn = self._drawn[case.name]
        for rows in checked_sizes(self._workload):
            output = self._workload.at(rows).output
            shared = drawn.inputs(rows) | {output.name: drawn.place(output), ROWS: rows}
            for name, routing in routings_of_case(self._workload, case, rows):
                addresses = shared | drawn.routed(rows, routing)
                yield _Fixture(name, addresses, output, drawn.comparison(rows, routing))

    def _workspace_for(self, executable: Executable) -> dict[str, int]:
        return {WORKSPACE: self._gpu.workspace(executable.workspace_bytes + GUARD_BYTES)}

    def _poison_output(self, fixture: _Fixture) -> None:
        start = fixture.addresses[fixture.output.name] - GUARD_BYTES
        self._gpu.fill(start, POISON, fixture.output.span_bytes + 2 * GUARD_BYTES)

    def _outcomes_of(self, fixtures: Sequence[_Fixture], executable: Executable | None) -> list[_Outcome]:
        """Runs the executable, if any, on each fixture. The host waits only once."""
        gpu, outcomes = self._gpu, (_Outcome * len(fixtures))()
        gpu.fill(self._outcomes, 0, ctypes.sizeof(outcomes))
        for index, fixture in enumerate(fixtures):
            result = fixture.addresses[fixture.output.name]
            bands = [result - GUARD_BYTES, result + fixture.output.span_bytes]
            if executable:
                addresses = fixture.addresses | self._workspace_for(executable)
                # Or a kernel could pass on what an earlier one left there.
                gpu.fill(addresses[WORKSPACE], POISON, executable.workspace_bytes + GUARD_BYTES)
                bands.append(addresses[WORKSPACE] + executable.workspace_bytes)
                self._poison_output(fixture)
                executable.bind(addresses, gpu.stream)()
            outcome = self._outcomes + index * ctypes.sizeof(_Outcome)
            fixture.compare(result, outcome)
            for band in bands:
                gpu.launch(
                    "check_guard", GUARD_BYTES, c_void_p(band), c_int64(GUARD_BYTES), c_void_p(outcome)
                )
        gpu.download(outcomes, self._outcomes)
        return list(outcomes)

    def verdicts(self, executable: Executable, case: Case) -> list[Verdict]:
        """One for each routing and size."""
        outcomes = self._outcomes_of(fixtures := self._fixtures[case.name], executable)
        if case is self.cases[-1]:
            self._checked_bits = outcomes[0].digest
        return [fixture.verdict(each.findings) for fixture, each in zip(fixtures, outcomes, strict=True)]

    def check(self, executable: Executable, case: Case) -> Verdict:
        verdicts = self.verdicts(executable, case)
        return next((each for each in verdicts if each.fault), verdicts[0])

    def check_after_timing(self) -> Verdict:
        (outcome,) = self._outcomes_of([self._timed], None)
        verdict = self._timed.verdict(outcome.findings)
        if verdict.fault or outcome.digest == self._checked_bits:
            return verdict
        return Verdict("the same operands gave other bits than before", verdict.relative_error)

    @functools.cached_property
    def _copies(self) -> list[dict[str, int]]:
        """Of the products' factors, so that a timed launch finds nothing of the last one's in L2."""
        operands, gpu = self._workload.operands, self._gpu
        sizes: dict[str, int] = {
            name: operands[name].span_bytes for name in ("a", "b", "gate_up", "down") if name in operands
        }
        count = min(_MOST_COPIES, ceil_div(gpu.rotation_bytes, sum(sizes.values())))
        copies = [{name: gpu.memory.allocate(size) for name, size in sizes.items()} for _ in range(count - 1)]
        for copy, (name, size) in itertools.product(copies, sizes.items()):
            gpu.copy(copy[name], self._timed.addresses[name], size)
        return [{}, *copies]

    def _placed_routings(self, rows: int) -> list[dict[str, int]]:
        workload, drawn = self._workload.at(rows), self._drawn[self.cases[-1].name]
        turns = 2 if workload.slots >= _EVEN_RUN * workload.group_count else None
        return [drawn.routed(rows, routing) for routing in timed_routings(workload)[:turns]]

    def timer(
        self, executable: Executable, sample_seconds: float, timing: Timing, m: int | None = None
    ) -> GpuTimer:
        rows = m or self._workload.rows[-1]
        routings, copies, launches = self._routings(rows), self._copies, []
        shared = self._timed.addresses | self._workspace_for(executable) | {ROWS: rows}
        self._poison_output(self._timed)
        turns = zip(itertools.cycle(routings), itertools.cycle(copies))
        for routing, factors in itertools.islice(turns, max(len(routings), len(copies))):
            # Only the first routing has a reference, so the others write elsewhere.
            out = {} if routing is routings[0] else {self._workload.output.name: self._scratch}
            launches.append(executable.bind(shared | routing | factors | out, self._gpu.stream))
        timer = GpuTimer(self._gpu.clock, launches, sample_seconds, timing)
        timer.method += f" with {len(routings)} routings"
        return timer

    def close(self) -> None:
        self._gpu.close()
