"""One search: batches of candidates are built, checked, timed and committed."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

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


class Batch(NamedTuple):
    """Candidates that were drawn, and sent to the builders, before their search began."""

    candidates: Sequence[Candidate]
    builds: Sequence[Future[Artifact]]


class Search:
    def __init__(self, task: TuningTask, report: Callable[[Progress], None]) -> None:
        self._task, self._report, self._deadline = task, report, math.inf
        workload, target, database = task.workload, task.target, task.database
        self._known = database.kernel_keys(workload, target)
        self._failures = sum(s.trials - s.by_status.get("ok", 0) for s in database.stats(workload, target))
        self._best = next((record.seconds for record in task.fastest_trials(1)), None)
        self._one_works = bool(database.fastest_trials(workload, target, 1))
        self.baseline: Baseline | None = None
        self._baseline_timed = False
        self.new_trials = 0

    def progress(self, phase: Phase, trial: Record | None = None) -> None:
        counts = len(self._known), self._failures
        self._report(Progress(self._task.workload, phase, *counts, self._best, self.baseline, trial))

    def run(
        self, strategy: SearchStrategy, trials: int, batch: int, deadline: float, warm: Callable[[], object]
    ) -> StopReason:
        """Slots can stay empty, so the strategy is asked again for what they left of the budget.

        `warm` returns once the runner is free.
        """
        self._warm = warm
        self._deadline, slot, empty_slots = deadline, len(self._known), 0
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

    def run_batch(self, drawn: Batch, strategy: str, deadline: float, warm: Callable[[], object]) -> None:
        self._warm, self._deadline = warm, deadline
        self._measure_built(*drawn, strategy)

    def _out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline and (
            self._best is not None or self._one_works or self.new_trials >= _LAST_CHANCES
        )

    def _measure(self, candidates: Sequence[Candidate], strategy: str) -> list[Measurement]:
        """Those of the first candidates, if time runs out."""
        task, results = self._task, list[Measurement]()
        # A GPU is timed while the builders go on. A CPU kernel needs their cores, so they take turns.
        group = max(1, len(candidates)) if task.target.kind == "cuda" else 2 * task.builders.size + 2
        for first in range(0, len(candidates), group):
            chosen = candidates[first : first + group]
            builds = [task.build(candidate.space.name, candidate.decisions) for candidate in chosen]
            results += self._measure_built(chosen, builds, strategy)
            if self._out_of_time():
                break
        return results

    def _measure_built(
        self, candidates: Sequence[Candidate], builds: Sequence[Future[Artifact]], strategy: str
    ) -> list[Measurement]:
        try:
            if self._task.target.kind == "cuda":
                self._warm()
                self._task.prepare()
            else:
                wait(builds)
            self._time_baseline()
            return self._screen(candidates, builds, strategy)
        finally:
            for build in builds:
                build.cancel()

    def _screen(
        self, candidates: Sequence[Candidate], builds: Sequence[Future[Artifact]], strategy: str
    ) -> list[Measurement]:
        """Starts them in slot order, each when a device's last trial is committed.

        So on one device a seed gives the same records, and no commit disturbs a CPU kernel.
        """
        waiting, results = deque(range(len(candidates))), {}
        running: dict[Future[Measurement], int] = {}
        try:
            while waiting or running:
                next_build = (
                    [builds[waiting[0]]] if waiting and len(running) < self._task.runners.size else []
                )
                awaited: list[Future[Any]] = [*running, *next_build]
                done = wait(awaited, return_when=FIRST_COMPLETED).done
                if finished := next((future for future in running if future in done), None):
                    index = running.pop(finished)
                    results[index] = finished.result()
                    self._commit(candidates[index], results[index], strategy)
                    if self._out_of_time():
                        waiting.clear()
                else:
                    running[self._task.screen_built(next_build[0])] = waiting.popleft()
        finally:
            for future in running:
                future.cancel()
        return [results[index] for index in sorted(results)]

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
        self._best = min(filter(None, (self._best, measurement.seconds)), default=None)
        self.progress("measuring", record)

    def _time_baseline(self) -> None:
        """Once, for the progress display."""
        if not self._baseline_timed:
            self._baseline_timed, task = True, self._task
            for call in task.default_calls():
                seconds = task.screen(call).result().seconds
                if seconds and (self.baseline is None or seconds < self.baseline.seconds):
                    self.baseline = Baseline(call.name, seconds)
