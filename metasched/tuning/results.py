"""What a search reports while it runs, and when it ends."""

from dataclasses import dataclass
from typing import Any, Literal

from metasched.records import Baseline, Race, Record
from metasched.target import Target
from metasched.workload import Matmul

Phase = Literal["sampling", "measuring", "racing"]
StopReason = Literal["trials", "time", "exhausted"]


@dataclass(frozen=True)
class Progress:
    """`trial` is set when one has just been committed. Times are screening times."""

    workload: Matmul
    phase: Phase
    trials: int
    failures: int
    best_seconds: float | None
    baseline: Baseline | None
    trial: Record | None = None


@dataclass(frozen=True)
class TuneResult:
    workload: Matmul
    target: Target
    best: Record  # always a generated kernel
    race: Race | None
    trials: int  # stored ones included
    new_trials: int
    stopped_by: StopReason
    elapsed: float

    @property
    def baseline(self) -> Baseline | None:
        """The vendor library, from the same race as `best`; None where it has no such product."""
        return self.best.baseline

    @property
    def speedup(self) -> float | None:
        return self.best.speedup

    @property
    def exhausted(self) -> bool:
        """The spaces held fewer kernels than the budget."""
        return self.stopped_by == "exhausted"

    def to_json(self) -> dict[str, Any]:
        return {
            "workload": self.workload.describe(),
            "target": str(self.target),
            "trials": self.trials,
            "new_trials": self.new_trials,
            "stopped_by": self.stopped_by,
            "exhausted": self.exhausted,
            "elapsed": self.elapsed,
            "best": self.best.to_json(),
            "baseline": self.baseline and self.baseline.to_json(),
            "speedup": self.speedup,
        }
