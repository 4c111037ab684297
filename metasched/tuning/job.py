"""One workload's tuning, which can be taken up in turns and ends with its race."""

import logging
from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING

from metasched.baselines import baselines_of
from metasched.errors import TuningError
from metasched.measure.runner_client import RunnerClient
from metasched.records import Race, Role
from metasched.tuning.confirmation import confirm_fastest, retry_failures
from metasched.tuning.final import run_final
from metasched.tuning.options import SearchOptions
from metasched.tuning.results import Progress, StopReason, TuneResult
from metasched.tuning.task import TuningTask

if TYPE_CHECKING:
    from metasched.strategies import TuneContext
    from metasched.tuning.search import Search

log = logging.getLogger("metasched")


class Job:
    def __init__(self, task: TuningTask, options: SearchOptions, report: Callable[[Progress], None]) -> None:
        self.task, self._options, self._report = task, options, report
        self._context: TuneContext | None = None
        self.search: Search | None = None
        self.stopped_by: StopReason = "trials"
        self.elapsed = 0.0
        self._revived: int | None = None  # stored failures that work after all; None until they are retried

    @property
    def trials(self) -> int:
        return self.task.database.count_trials(self.task.workload, self.task.target)

    def advance(self, trials: int, deadline: float) -> None:
        """Until `trials` are stored. With nothing to do, this does not even load TVM."""
        start, task, options = monotonic(), self.task, self._options
        if self._revived is None:
            self._revived = retry_failures(task, deadline)
        if self.trials >= trials:
            self.elapsed += monotonic() - start
            return
        # The workers start while this process loads TVM.
        task.runners.warm_up()
        task.builders.warm_up(trials - self.trials)
        from metasched.strategies import TuneContext
        from metasched.tuning.history import history
        from metasched.tuning.search import Search

        if self._context is None or self.search is None:
            self._context = TuneContext.create(
                task.workload, task.target, options.spaces, options.threads, options.seed
            )
            self.search = Search(task, self._report)
        strategy, batch = options.strategy_for(task.workload, task.target, task.builders.size)
        strategy.initialize(replace(self._context, history=history(task) if strategy.learns else ()))
        self.stopped_by = self.search.run(strategy, trials, batch, deadline)
        self.elapsed += monotonic() - start

    def _is_outdated(self, race: Race) -> bool:
        if self._revived or race.trials != self.trials or race.fastest(Role.GENERATED) is None:
            return True
        if baselines_of(self.task.workload).SPACE:  # no library has a part in its races
            return False
        library = self.task.runners.submit(RunnerClient.library).result()
        return library is not None and library != race.versions.get("vendor")

    def finish(self, race_again: bool = False) -> TuneResult:
        start, total = monotonic(), self.trials
        workload, target, database = self.task.workload, self.task.target, self.task.database
        race = database.latest_race(workload, target)
        if race_again or race is None or self._is_outdated(race):
            if self.search:
                self.search.progress("racing")
            confirm_fastest(self.task)
            run_final(self.task)
            race = database.latest_race(workload, target)
        if (best := database.best(workload, target)) is None:
            failures = database.trials(workload, target, status="failed", limit=1)
            cause = f"; the first failed with: {failures[0].error}" if failures else ""
            raise TuningError(f"none of {total} kernels for {workload} works{cause}. Try more trials")
        if self.stopped_by == "exhausted":
            log.info("%s: the design space is exhausted after %d kernels", workload, total)
        new_trials, elapsed = self.search.new_trials if self.search else 0, self.elapsed + monotonic() - start
        return TuneResult(workload, target, best, race, total, new_trials, self.stopped_by, elapsed)
