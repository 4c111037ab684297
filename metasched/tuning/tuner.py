"""Tuning as users start it."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from metasched.compiler.cache import DiskCache
from metasched.database.store import Database, Location, opened
from metasched.errors import TuningError
from metasched.hardware import resolve_target, usable_cpus
from metasched.measure.builder_pool import BuilderPool
from metasched.measure.runner_client import RunnerClient
from metasched.records import Race, Role
from metasched.target import Target
from metasched.tuning.final import run_final
from metasched.tuning.options import DEFAULT_TRIALS_PER_ITER, SearchOptions, parse_seconds, strategy_name
from metasched.tuning.preflight import check_toolchain, check_workload
from metasched.tuning.results import Progress, StopReason, TuneResult
from metasched.tuning.workbench import Workbench
from metasched.workload import Matmul

if TYPE_CHECKING:
    from metasched.spaces import Space
    from metasched.strategies import SearchStrategy

_MAX_BUILDERS = 32
log = logging.getLogger("metasched")


class Tuner:
    """Tunes workloads for one target, and keeps its worker processes warm between them."""

    def __init__(
        self,
        target: str | Target = "auto",
        db: Database | Location = None,
        *,
        timeout: float | str | None = None,
    ) -> None:
        self.target = resolve_target(target)
        trial_seconds = parse_seconds("timeout", timeout)
        check_toolchain(self.target)
        # On a GPU the runner and this process work while the builders do.
        builders = usable_cpus() - 2 * (self.target.kind == "cuda" and usable_cpus() > 4)
        self._resources = ExitStack()
        self.database = self._resources.enter_context(opened(db))
        self._builders = self._resources.enter_context(BuilderPool(min(builders, _MAX_BUILDERS)))
        self._runner = self._resources.enter_context(closing(RunnerClient(self.target, trial_seconds)))

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def tune(
        self,
        workload: Matmul,
        strategy: "str | SearchStrategy | None" = None,
        trials: int | None = None,
        seed: int = 0,
        *,
        time: float | str | None = None,
        trials_per_iter: int = DEFAULT_TRIALS_PER_ITER,
        threads: int | None = None,
        spaces: "Iterable[str | Space] | None" = None,
        progress: Callable[[Progress], None] | None = None,
        race_again: bool = False,
    ) -> TuneResult:
        """See `metasched.tune`."""
        start, target, database = monotonic(), self.target, self.database
        options = SearchOptions.checked(trials, time, trials_per_iter, threads, seed)
        check_workload(workload, target)
        if isinstance(strategy, str):
            strategy_name(strategy)
        report = progress or (lambda _: None)
        stored = len(database.kernel_keys(workload, target))
        if stored < options.trials:
            # The workers start while this process loads TVM.
            self._runner.warm_up()
            self._builders.warm_up(options.trials - stored)
        chosen, own_spaces = _choose_spaces(spaces)
        bench = Workbench(workload, target, database, self._builders, self._runner, own_spaces)

        stopped_by: StopReason = "trials"
        new_trials = 0
        if stored < options.trials:
            from metasched.strategies import TuneContext
            from metasched.tuning.search import Search

            searcher = choose_strategy(strategy)
            searcher.initialize(TuneContext.create(workload, target, chosen, options.threads, options.seed))
            search = Search(bench, options, start + options.seconds, report)
            stopped_by, new_trials = search.run(searcher), search.new_trials
            search.progress("racing")
            DiskCache().trim()

        total = len(database.kernel_keys(workload, target))
        if race_again or _outdated(database.latest_race(workload, target), total):
            run_final(bench)
        if (best := database.best(workload, target)) is None:
            failures = database.trials(workload, target, limit=1)
            cause = f"; the first failed with: {failures[0].error}" if failures else ""
            raise TuningError(f"none of {total} kernels for {workload} works{cause}. Try more trials")
        if stopped_by == "exhausted":
            log.info("%s: the design space is exhausted after %d kernels", workload, total)
        race = database.latest_race(workload, target)
        return TuneResult(workload, target, best, race, total, new_trials, stopped_by, monotonic() - start)


def _outdated(race: Race | None, trials: int) -> bool:
    return race is None or race.trials != trials or race.fastest(Role.GENERATED) is None


def _choose_spaces(spaces: "Iterable[str | Space] | None") -> tuple["list[Space] | None", dict[str, "Space"]]:
    """The spaces to search, and those among them that are the user's own."""
    if spaces is None:
        return None, {}
    from metasched.spaces import SPACES, select_spaces

    chosen = select_spaces(spaces)
    return chosen, {space.name: space for space in chosen if space.name not in SPACES}


def choose_strategy(strategy: "str | SearchStrategy | None") -> "SearchStrategy":
    from metasched.strategies import STRATEGIES, SearchStrategy

    if isinstance(strategy, SearchStrategy):
        return strategy.clone()
    return STRATEGIES[strategy_name(strategy)]()


def tune(
    workload: Matmul,
    target: str | Target = "auto",
    strategy: "str | SearchStrategy | None" = None,
    trials: int | None = None,
    seed: int = 0,
    db: Database | Location = None,
    *,
    timeout: float | str | None = None,
    **options: Any,
) -> TuneResult:
    """Searches for the fastest kernel, stores every trial in `db`, and returns the best.

    `trials` is the total for this workload and target, stored ones included: 64 unless `time` is given.
    `timeout` bounds one candidate's run. Further options:

    - `time`: when the search stops, as seconds or `"3m"`; the final race follows it.
    - `trials_per_iter`, `threads`: candidates in a batch, and the threads that sample them.
    - `spaces`: names of built-in spaces, or `Space` objects; by default all that apply.
    - `progress`: called with a `Progress` after every trial.
    - `race_again`: re-time the finalists even if nothing new was tried.
    """
    check_workload(workload, resolved := resolve_target(target))
    with Tuner(resolved, db, timeout=timeout) as tuner:
        return tuner.tune(workload, strategy, trials, seed, **options)
