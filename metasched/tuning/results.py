"""What a search reports while it runs, and when it ends."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from metasched.records import Baseline, Race, Record, Role
from metasched.target import Target
from metasched.workload import Workload
from metasched.workload.operand import ROWS

Phase = Literal["sampling", "measuring", "racing"]
StopReason = Literal["trials", "time", "exhausted", "converged"]


@dataclass(frozen=True)
class Progress:
    """`trial` is set when one has just been committed. Times are screening times."""

    workload: Workload
    phase: Phase
    trials: int
    failures: int
    best_seconds: float | None
    baseline: Baseline | None
    trial: Record | None = None


@dataclass(frozen=True)
class TuneResult:
    workload: Workload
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
    def speedups_by_m(self) -> dict[int, float]:
        """Of a range, at each M that was raced: the fastest generated kernel there against the library."""
        entries, points = (self.race.entries, self.race.points) if self.race else ((), [])
        ours, theirs = (
            [each for each in entries if each.role is role] for role in (Role.GENERATED, Role.DEFAULT)
        )
        if not (points and ours and theirs):
            return {}
        return {
            m: min(each.seconds_at(m) for each in theirs) / min(each.seconds_at(m) for each in ours)
            for m in (*points, self.workload.run_time_extents[ROWS][-1])
        }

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
            "speedups_by_m": self.speedups_by_m,
        }


@dataclass(frozen=True)
class ManyResults:
    """A workload with neither a result nor a failure was not reached before the time was up."""

    counts: Mapping[Workload, int]
    results: Mapping[Workload, TuneResult]
    failures: Mapping[Workload, str]
    elapsed: float

    def totals(self) -> tuple[float, float]:
        """The sums of count x time, ours and the vendor's, over the workloads that have both."""
        pairs = [
            (self.counts[workload] * result.best.seconds, self.counts[workload] * result.baseline.seconds)
            for workload, result in self.results.items()
            if result.best.seconds and result.baseline
        ]
        return sum(ours for ours, _ in pairs), sum(vendor for _, vendor in pairs)

    def to_json(self) -> list[dict[str, Any]]:
        def untuned(workload: Workload) -> dict[str, Any]:
            reason = self.failures.get(workload, "the time was up before its turn")
            return {
                "workload": workload.describe(),
                "trials": None,
                "best": None,
                "baseline": None,
                "error": reason,
            }

        return [
            (self.results[workload].to_json() if workload in self.results else untuned(workload))
            | {"count": count}
            for workload, count in self.counts.items()
        ]
