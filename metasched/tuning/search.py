"""One search: batches of candidates are built, checked, timed and committed."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any

from metasched.records import Baseline, Measurement, Record, Status
from metasched.runtime.artifact import Artifact
from metasched.spaces.base import trace_to_json
from metasched.strategies import Candidate, SearchStrategy
from metasched.tuning.results import Phase, Progress, StopReason
from metasched.tuning.task import TuningTask

# A space that cannot be counted is spent once this many slots in a row find nothing new.
_EMPTY_SLOTS = 16
# Out of time and with no working kernel yet, a search tries this many more.
_LAST_CHANCES = 8

# The time at which to stop. It may move, since the race of a slow kernel needs more time kept back.
Deadline = Callable[[], float]
Builds = dict[Future[Artifact], Candidate]  # in slot order


@contextmanager
def _cancelling(futures: Iterable[Future[Any]]) -> Iterator[None]:
    """Those that the collection still holds at the end."""
    try:
        yield
    finally:
        for each in futures:
            each.cancel()


class Search:
    def __init__(self, task: TuningTask, report: Callable[[Progress], None]) -> None:
        self._task, self._report = task, report
        workload, target, database = task.workload, task.target, task.database
        self._known = database.kernel_keys(workload, target)
        self._failures = sum(s.trials - s.by_status.get("ok", 0) for s in database.stats(workload, target))
        self.best = next((record.seconds for record in task.fastest_trials(1)), None)
        self._one_works = bool(database.fastest_trials(workload, target, 1))
        self.baseline: Baseline | None = None
        self._baseline_timed = False
        self.new_trials = 0

    def progress(self, phase: Phase, trial: Record | None = None) -> None:
        counts = len(self._known), self._failures
        self._report(Progress(self._task.workload, phase, *counts, self.best, self.baseline, trial))

    def begin_turn(self, deadline: Deadline, warm: Callable[[], object]) -> None:
        """`warm` returns once the runner is free."""
        self._deadline, self._warm = deadline, warm

    def run(self, strategy: SearchStrategy, trials: int, batch: int) -> StopReason:
        """Slots can stay empty, so the strategy is asked again for what they left of the budget."""
        slot, empty_slots = len(self._known), 0
        while (missing := trials - len(self._known)) > 0:
            strategy.pre_tuning(missing, batch, frozenset(self._known), slot)
            batches = 0
            try:
                while empty_slots < _EMPTY_SLOTS and not self._out_of_time():
                    self.progress("sampling")
                    if (candidates := strategy.generate_measure_candidates()) is None:
                        break
                    window = max(1, min(batch, missing - batches * batch))
                    batches, slot = batches + 1, slot + window
                    before = len(self._known)
                    results = self._measure(candidates, strategy.name)
                    strategy.notify_runner_results(candidates[: len(results)], results)
                    empty_slots = 0 if len(self._known) > before else empty_slots + window
            finally:
                strategy.post_tuning()
            if len(self._known) < trials and self._out_of_time():
                return "time"
            if strategy.converged:
                return "converged"
            if not batches or empty_slots >= _EMPTY_SLOTS:
                return "exhausted"
        return "trials"

    def run_overlapped(self, strategy: SearchStrategy, trials: int, batch: int) -> StopReason:
        """Draws each batch while the last kernels of the one before are built, so that no builder waits.

        The strategy is told of trials as they end, whichever batch they are from.
        """
        builds, slot = Builds(), len(self._known)
        with _cancelling(builds):
            while (missing := trials - len(self._known) - len(builds)) > 0 and not self._out_of_time():
                strategy.pre_tuning(
                    missing, batch, self._known | {each.key for each in builds.values()}, slot
                )
                try:
                    self.progress("sampling")
                    if not (candidates := strategy.generate_measure_candidates()):
                        break
                    builds |= self._task.build_each(candidates)
                    slot += batch
                    measured = self._screen(builds, strategy.name, leave=self._task.builders.size)
                    strategy.notify_runner_results(
                        [each[0] for each in measured], [each[1] for each in measured]
                    )
                finally:
                    strategy.post_tuning()
            if builds and not self._out_of_time():
                self._screen(builds, strategy.name)
        return self.run(strategy, trials, batch)  # it tells an empty batch from the end of the space

    def run_batch(self, builds: Builds, strategy: str) -> list[Measurement]:
        """Those of the first candidates, if time runs out."""
        with _cancelling(builds):
            return [measurement for _, measurement in self._screen(builds, strategy)]

    def _seconds_left(self) -> float:
        can_stop = self.best is not None or self._one_works or self.new_trials >= _LAST_CHANCES
        return max(0, self._deadline() - time.monotonic()) if can_stop else math.inf

    def _out_of_time(self) -> bool:
        return not self._seconds_left()

    def _measure(self, candidates: Sequence[Candidate], strategy: str) -> list[Measurement]:
        task, results = self._task, list[Measurement]()
        # A GPU is timed while the builders go on. A CPU kernel needs their cores, so they take turns.
        group = max(1, len(candidates)) if task.target.kind == "cuda" else 2 * task.builders.size + 2
        for first in range(0, len(candidates), group):
            results += self.run_batch(task.build_each(candidates[first : first + group]), strategy)
            if self._out_of_time():
                break
        return results

    def _screen(self, builds: Builds, strategy: str, leave: int = 0) -> list[tuple[Candidate, Measurement]]:
        """Takes kernels out of `builds`, and starts each when a device's last trial is committed.

        So no commit disturbs a CPU kernel. They go in slot order, so that on one device a seed gives the same
        records. But if some are to be left, those are the slowest to build.
        """
        if self._task.target.kind == "cuda":
            self._warm()
            self._task.prepare()
        else:
            wait(builds)
        self._time_baseline()
        running: dict[Future[Measurement], Candidate] = {}
        started, in_time = list[tuple[Candidate, Future[Measurement]]](), True
        with _cancelling(running):
            while running or (in_time and len(builds) > leave):
                has_room = in_time and len(builds) > leave and len(running) < self._task.runners.size
                next_builds = list(builds)[: None if leave else 1] if has_room else []
                awaited: list[Future[Any]] = [*running, *next_builds]
                patience = None if running else min(self._seconds_left(), threading.TIMEOUT_MAX)
                done = wait(awaited, patience, FIRST_COMPLETED).done
                if finished := next((each for each in running if each in done), None):
                    self._commit(running.pop(finished), finished.result(), strategy)
                    in_time = not self._out_of_time()
                elif built := next((each for each in next_builds if each in done), None):
                    running[screened := self._task.screen_built(built)] = builds.pop(built)
                    started.append((running[screened], screened))
                else:
                    in_time = not self._out_of_time()
        return [(candidate, screened.result()) for candidate, screened in started]

    def _commit(self, candidate: Candidate, measurement: Measurement, strategy: str) -> None:
        task = self._task
        record = task.database.add_trial(
            task.workload,
            task.target,
            candidate.space.name,
            candidate.decisions,
            measurement,
            trace=trace_to_json(candidate.schedule.trace),
            strategy=strategy,
        )
        self._known.add(candidate.key)
        self.new_trials += 1
        self._failures += measurement.status is not Status.OK
        self.best = min(filter(None, (self.best, measurement.seconds)), default=None)
        self.progress("measuring", record)

    def _time_baseline(self) -> None:
        """Once, for the progress display."""
        if not self._baseline_timed:
            self._baseline_timed, task = True, self._task
            for call in task.default_calls():
                seconds = task.screen(call).result().seconds
                if seconds and (self.baseline is None or seconds < self.baseline.seconds):
                    self.baseline = Baseline(call.name, seconds)
