"""One workload's tuning, which can be taken up in turns and ends with its race."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING

from metasched.baselines import baselines_of
from metasched.errors import TuningError
from metasched.measure.race import race_points
from metasched.records import Race, Role
from metasched.tuning.confirmation import confirm_fastest, retry_failures
from metasched.tuning.final import run_final, vendor_calls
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
        with self._warming_gpu() as warm:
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
            self.stopped_by = self.search.run(strategy, trials, batch, deadline, warm)
        self.elapsed += monotonic() - start

    @contextmanager
    def _warming_gpu(self) -> Iterator[Callable[[], object]]:
        """The runner compiles its checker, loads cuBLAS and tries its algorithms, while the first kernels are
        sampled and built. What this yields waits for that. A CPU has no cores to spare for it.
        """
        if self.task.target.kind == "cpu" or self.search:
            yield lambda: None
            return
        done: Future[object] = Future()

        def warm() -> None:
            try:
                self.task.prepare()
                done.set_result((library := self.task.library()) and vendor_calls(self.task, library))
            except BaseException as error:
                done.set_exception(error)

        thread = threading.Thread(target=warm, name="metasched-warm", daemon=True)
        thread.start()
        try:
            yield done.result
        except Exception:
            thread.join()  # the next job must find the runner free
            raise
        done.result()

    def _is_outdated(self, race: Race) -> bool:
        if self._revived or race.trials != self.trials or race.fastest(Role.GENERATED) is None:
            return True
        if race.timing is not self.task.timing or race.points != race_points(self.task.workload):
            return True
        if baselines_of(self.task.workload).SPACE:  # no library has a part in its races
            return False
        library = self.task.library()
        return library is not None and library != race.versions.get("vendor")

    def finish(self) -> TuneResult:
        start, total = monotonic(), self.trials
        workload, target, database = self.task.workload, self.task.target, self.task.database
        race = database.latest_race(workload, target)
        if self._options.race_again or race is None or self._is_outdated(race):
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
