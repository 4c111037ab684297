"""One workload's tuning, which can be taken up in turns and ends with its race."""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from metasched.baselines import baselines_of
from metasched.errors import TuningError
from metasched.measure.race import race_points
from metasched.records import Race, Role, at_power_limit
from metasched.tuning.confirmation import confirm_fastest, retry_failures
from metasched.tuning.final import run_final, vendor_calls
from metasched.tuning.options import SearchOptions
from metasched.tuning.results import Progress, StopReason, TuneResult
from metasched.tuning.task import TuningTask

if TYPE_CHECKING:
    from metasched.strategies import TuneContext
    from metasched.tuning.search import Builds, Deadline, Search

log = logging.getLogger("metasched")
T = TypeVar("T")


def _in_background(name: str, work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, this thread does not hold up an exit."""
    done: Future[T] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return done


class Job:
    def __init__(self, task: TuningTask, options: SearchOptions, report: Callable[[Progress], None]) -> None:
        self.task, self._options, self._report = task, options, report
        self._context: TuneContext | None = None
        self._ahead: Future[Builds] | None = None
        self.meanwhile: Callable[[], object] = lambda: None  # called whenever a batch is with the builders
        self.search: Search | None = None
        self.stopped_by: StopReason = "trials"
        self.elapsed = 0.0
        self._revived: int | None = None  # stored failures that work after all; None until they are retried

    @property
    def trials(self) -> int:
        return self.task.database.count_trials(self.task.workload, self.task.target)

    def advance(self, trials: int, deadline: "Deadline") -> None:
        """Until `trials` are stored. With nothing to do, this does not even load TVM."""
        start, task, options = monotonic(), self.task, self._options
        if self._revived is None:
            self._revived = retry_failures(task, deadline())
        if self.trials >= trials:
            self.elapsed += monotonic() - start
            return
        # The workers start while this process loads TVM.
        task.runners.warm_up()
        task.builders.warm_up(trials - self.trials)
        with self._warming_gpu() as warm:
            from metasched.tuning.history import history
            from metasched.tuning.search import Search

            def while_building() -> None:
                self.meanwhile()
                warm()

            self.search = self.search or Search(task, self._report)
            self.search.begin_turn(deadline, while_building)
            strategy, batch = options.strategy_for(task.workload, task.target, task.builders.size)
            if ahead := self._ahead:
                self._ahead = None
                self.search.run_batch(ahead.result(), strategy.name)
            if self.trials < trials:
                strategy.initialize(
                    replace(self._shared_context(), history=history(task) if strategy.learns else ())
                )
                # Without a time limit, batches stay apart, so that they do not depend on the machine's speed.
                overlaps = self._may_work_ahead and math.isfinite(deadline())
                run = self.search.run_overlapped if overlaps else self.search.run
                self.stopped_by = run(strategy, trials, batch)
        self.elapsed += monotonic() - start

    def _shared_context(self) -> "TuneContext":
        from metasched.strategies import TuneContext

        task, options = self.task, self._options
        self._context = self._context or TuneContext.create(
            task.workload, task.target, options.spaces, options.threads, options.seed
        )
        return self._context

    @property
    def _may_work_ahead(self) -> bool:
        """A CPU has no cores to spare for that, and a user's strategy or space may not expect it."""
        from metasched.strategies import SearchStrategy

        built_in = not (self._options.own_spaces or isinstance(self._options.strategy, SearchStrategy))
        return self.task.target.kind == "cuda" and built_in

    def draw_ahead(self, trials: int) -> None:
        """Samples and builds a first batch in the background, while another job has the GPU."""
        from metasched.tuning.history import history

        task, options = self.task, self._options
        if not self._may_work_ahead or self._ahead or self.search or self.trials:
            return
        strategy, batch = options.strategy_for(task.workload, task.target, task.builders.size)
        past = history(task) if strategy.learns else ()

        def draw() -> "Builds":
            strategy.initialize(replace(self._shared_context(), history=past))
            strategy.pre_tuning(trials, batch, frozenset(), 0)
            candidates = strategy.generate_measure_candidates() or []
            strategy.post_tuning()
            return task.build_each(candidates)

        self._ahead = _in_background("metasched-ahead", draw)

    def drop_batch(self) -> None:
        """For a job that was drawn ahead, and then not reached."""
        if self._ahead and not self._ahead.exception():
            for build in self._ahead.result():
                build.cancel()
        self._ahead = None

    @contextmanager
    def _warming_gpu(self) -> Iterator[Callable[[], object]]:
        """The runner compiles its checker, loads cuBLAS and tries its algorithms, while the first kernels are
        sampled and built. What this yields waits for that. A CPU has no cores to spare for it.
        """
        if self.task.target.kind == "cpu" or self.search:
            yield lambda: None
            return

        def warm() -> object:
            self.task.prepare()
            return (library := self.task.library()) and vendor_calls(self.task, library)

        done = _in_background("metasched-warm", warm)
        try:
            yield done.result
        except Exception:
            wait([done])  # the next job must find the runner free
            raise
        done.result()

    def _is_outdated(self, race: Race) -> bool:
        if self._revived or race.trials != self.trials or race.fastest(Role.GENERATED) is None:
            return True
        if race.timing is not self.task.timing or race.points != race_points(self.task.workload):
            return True
        if at_power_limit(self.task.target, race.method):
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
