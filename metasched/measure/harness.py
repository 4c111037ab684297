"""What the runner needs of a device: operands for one workload, a checker and a clock."""

from collections.abc import Sequence
from typing import Protocol

from metasched.measure.cases import Case, Verdict
from metasched.records import Timing
from metasched.runtime.executable import Executable
from metasched.target import Target
from metasched.workload import Workload, kind_part


class Timer(Protocol):
    method: str

    def sample(self) -> float:
        """Seconds a call, over a run of calls."""

    def cold_sample(self) -> float | None:
        """Seconds for one call on cold caches, where the harness can tell."""

    def close(self) -> None: ...


class Harness(Protocol):
    screen_seconds: float  # the length of a sample when screening
    race_seconds: float  # and in a race

    @property
    def cases(self) -> Sequence[Case]:
        """The exact one first. The last is random, and is the one that is timed."""

    def check(self, executable: Executable, case: Case) -> Verdict:
        """Runs once into a poisoned output with guard bands."""

    def check_after_timing(self) -> Verdict:
        """Looks at what the last timed calls wrote."""

    def timer(
        self, executable: Executable, sample_seconds: float, timing: Timing, m: int | None = None
    ) -> Timer:
        """Times on the random case's values; for a range, on their first `m` rows."""

    def close(self) -> None: ...


def open_harness(workload: Workload, target: Target) -> Harness:
    harness: Harness = kind_part(workload.kind, "checks").open_harness(workload, target)
    return harness
