"""Shares one time budget among many workloads."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from time import monotonic

from metasched.errors import MachineError, TuningError
from metasched.integers import round_up
from metasched.target import Target
from metasched.tuning.final import expected_race_seconds
from metasched.tuning.job import Job
from metasched.tuning.results import TuneResult
from metasched.workload import Workload

_TRIALS_A_TURN = {"cpu": 8, "cuda": 16}
# A turn ends only after its batch is sampled, and on a CPU built. A command has yet to exit.
_OVERRUN_SECONDS = {"cpu": 1.5, "cuda": 0.7}
# Operations that a device does in the time that it reads a byte; only the first turns' order depends on it.
_BALANCE = {"cpu": 10, "cuda": 200}

Outcome = TuneResult | TuningError


def rough_work(workload: Workload, target: Target) -> int:
    """Orders workloads that have no time yet."""
    return max(workload.flops, _BALANCE[target.kind] * workload.rough_bytes)


@dataclass(eq=False)
class _Standing:
    job: Job
    count: int
    trials: int = field(init=False)
    best: float | None = field(init=False)
    recent_gain: float = 0.1  # the fraction that a turn took off its time, smoothed

    def __post_init__(self) -> None:
        self._look_up()

    def _look_up(self) -> None:
        fastest = self.job.task.fastest_trials(1)
        self.trials, self.best = self.job.trials, fastest[0].seconds if fastest else None

    def advance(self, trials: int, deadline: Callable[[], float]) -> None:
        before = self.best
        self.job.advance(trials, deadline)
        self._look_up()
        if before and self.best:
            self.recent_gain = (self.recent_gain + 2 * (1 - self.best / before)) / 3

    @property
    def race_seconds(self) -> float:
        """A first turn's worth of trials is not cut short for the race of its own kernels."""
        search, task = self.job.search, self.job.task
        best = search.best if search and search.new_trials >= _TRIALS_A_TURN[task.target.kind] else self.best
        return expected_race_seconds(task.target, best or 0.0, task.longest_race)

    def priority(self) -> tuple[bool, float]:
        """Those with no kernel come first, by weight. Then, the time that a turn may take off the total."""
        workload, search, best = self.job.task.workload, self.job.search, self.best
        if best is None:
            work = rough_work(workload, self.job.task.target)
            return self.trials < 64, self.count * work * (self.trials < 64)
        # A vendor library that is ahead proves that there is more to find.
        behind = max(0.0, 1 - search.baseline.seconds / best) if search and search.baseline else 0.0
        return False, self.count * best * (self.recent_gain + (0.5 + 8 * behind) / self.trials)


class _Line:
    """Jobs with their counts. While one is measured, the next prepares its first `trials`."""

    def __init__(self, jobs: Iterable[tuple[Job, int]], trials: Callable[[Job], int]) -> None:
        self._jobs, self._trials = iter(jobs), trials
        self._next: tuple[Job, int] | None = None
        self._prepared: list[Job] = []

    def peek(self) -> tuple[Job, int] | None:
        self._next = self._next or next(self._jobs, None)
        return self._next

    def take(self) -> tuple[Job, int] | None:
        taken, self._next = self.peek(), None
        if taken:
            taken[0].meanwhile = self._look_ahead
        return taken

    def _look_ahead(self) -> None:
        if (found := self.peek()) and found[0] not in self._prepared[-1:]:
            self._prepared.append(found[0])
            found[0].draw_ahead(self._trials(found[0]))

    def close(self) -> None:
        for job in self._prepared:
            job.drop_batch()


def share_budget(
    jobs: Mapping[Job, int], trials: int, deadline: float, fresh: Iterable[tuple[Job, int]] = ()
) -> dict[Job, Outcome]:
    """Searches and races, one job after another if there is no deadline.

    With one, each turn of a few trials goes where the sum of count x time is likely to fall most. When only
    the races' time is left, the job with the least to gain runs its race, and what that did not need goes to
    the others. A job that the time did not reach has no outcome.

    `fresh` are further jobs with their counts, which have no trials yet, heaviest first. Each is drawn only
    when the one before it has begun, so that those which are never reached cost nothing.
    """
    if math.isinf(deadline):
        with closing(_Line(chain(jobs.items(), fresh), lambda _: trials)) as line:
            return {job: _conclude(job, trials) for job, _ in iter(line.take, None)}
    with closing(_Line(fresh, lambda job: min(trials, _TRIALS_A_TURN[job.task.target.kind]))) as line:
        return _take_turns(jobs, trials, deadline, line)


def _take_turns(jobs: Mapping[Job, int], trials: int, deadline: float, fresh: _Line) -> dict[Job, Outcome]:
    most_for_races = (deadline - monotonic()) / 2
    outcomes = {job: _conclude(job) for job in jobs if job.trials >= trials}
    waiting = [_Standing(job, count) for job, count in jobs.items() if job not in outcomes]

    def end_of_turn(standing: _Standing, other_races: float) -> float:
        kept_back = standing.race_seconds + other_races + _OVERRUN_SECONDS[standing.job.task.target.kind]
        return deadline - min(kept_back, most_for_races)

    while True:
        if all(each.trials for each in waiting) and (drawn := fresh.take()):
            waiting.append(_Standing(*drawn))
        if not waiting:
            break
        chosen = max(waiting, key=_Standing.priority)
        others = sum(each.race_seconds for each in waiting if each.job.search and each is not chosen)
        end = partial(end_of_turn, chosen, others)
        begun = [each for each in waiting if each.trials]
        if monotonic() < end() or not (begun or outcomes):
            outcome = _take_turn(chosen, trials, end, alone=len(waiting) == 1 and not fresh.peek())
        elif begun:
            chosen = min(begun, key=_Standing.priority)
            chosen.job.stopped_by = "time"
            outcome = _conclude(chosen.job)
        else:
            break
        if outcome is not None:
            outcomes[chosen.job] = outcome
            waiting.remove(chosen)
    return outcomes


def _take_turn(
    standing: _Standing, trials: int, deadline: Callable[[], float], alone: bool
) -> Outcome | None:
    """None while the job could use another."""
    job = standing.job
    turn = trials if alone else _TRIALS_A_TURN[job.task.target.kind]
    if standing.trials and job.task.target.kind == "cuda":
        # No other job's kernels fill its last round of builds.
        turn = round_up(turn, job.task.builders.size)
    try:
        standing.advance(min(trials, standing.trials + turn), deadline)
    except MachineError:
        raise
    except TuningError as error:
        return error
    return None if standing.trials < trials and job.stopped_by in ("trials", "time") else _conclude(job)


def _conclude(job: Job, trials: int = 0) -> Outcome:
    """Its race, after searching up to `trials`. Only the machine's failure costs the other workloads."""
    try:
        job.advance(trials, lambda: math.inf)
        return job.finish()
    except MachineError:
        raise
    except TuningError as error:
        return error
