"""Shares one time budget among many workloads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic

from metasched.tuning.job import Job

_TRIALS_A_TURN = {"cpu": 8, "cuda": 16}
# Kept back for each workload's race, until the budget is spent.
_RACE_SECONDS = {"cpu": 5.0, "cuda": 2.0}
# Operations that a device does in the time that it reads a byte; only the first turns' order depends on it.
_BALANCE = {"cpu": 10, "cuda": 200}


@dataclass
class _Standing:
    job: Job
    count: int
    trials: int
    recent_gain: float = 0.1  # the fraction that a turn took off its time, smoothed
    open: bool = True

    @property
    def best(self) -> float | None:
        bench = self.job.bench
        return next(
            (each.seconds for each in bench.database.fastest_trials(bench.workload, bench.target, 1)), None
        )

    def priority(self) -> tuple[bool, float]:
        """Those with no kernel come first, by weight. Then, the time that a turn may take off the total."""
        workload, search = self.job.bench.workload, self.job.search
        if (best := self.best) is None:
            work = max(workload.flops, _BALANCE[self.job.bench.target.kind] * workload.bytes_moved)
            return self.trials < 64, self.count * work * (self.trials < 64)
        # A vendor library that is ahead proves that there is more to find.
        behind = max(0.0, 1 - search.baseline.seconds / best) if search and search.baseline else 0.0
        return False, self.count * best * (self.recent_gain + (0.5 + 8 * behind) / self.trials)


def share_budget(jobs: Mapping[Job, int], trials: int, deadline: float) -> None:
    """Gives turns of a few trials, each where the sum of count x time is likely to fall most."""
    standings = [_Standing(job, count, job.trials) for job, count in jobs.items()]
    priorities = {id(each): each.priority() for each in standings}
    start = monotonic()
    while waiting := [each for each in standings if each.open and each.trials < trials]:
        chosen = max(waiting, key=lambda each: priorities[id(each)])
        kind, before = chosen.job.bench.target.kind, chosen.best
        races = _RACE_SECONDS[kind] * sum(each.job.search is not None or each is chosen for each in standings)
        end = deadline - min(races, (deadline - start) / 2) if math.isfinite(deadline) else deadline
        if monotonic() >= end and any(each.trials for each in standings):
            break
        chosen.job.advance(min(trials, chosen.trials + _TRIALS_A_TURN[kind]), end)
        chosen.trials, chosen.open = chosen.job.trials, chosen.job.stopped_by == "trials"
        if before and (after := chosen.best):
            chosen.recent_gain = (chosen.recent_gain + 2 * (1 - after / before)) / 3
        priorities[id(chosen)] = chosen.priority()
    for each in waiting:
        each.job.stopped_by = "time"
