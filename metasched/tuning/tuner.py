"""Tuning as users start it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from metasched.database.store import Database, Location, opened
from metasched.durations import parse_seconds
from metasched.hardware import resolve_target
from metasched.integers import whole_number
from metasched.measure.pools import local_pools
from metasched.measure.preflight import check_largest, check_workload
from metasched.target import Target
from metasched.tuning.job import Job
from metasched.tuning.options import SearchOptions
from metasched.tuning.results import ManyResults, Progress, TuneResult
from metasched.tuning.scheduler import rough_work, share_budget
from metasched.tuning.task import TuningTask
from metasched.workload import Workload, as_workload

if TYPE_CHECKING:
    from metasched.strategies import SearchStrategy

Tunable = Workload | Any  # or a TIR PrimFunc, or an IRModule of one
Report = Callable[[Progress], None]


class Tuner:
    """Tunes workloads for one target, and keeps its worker processes warm between them.

    `all_gpus` measures on every local GPU of the target's model. `ray` is a cluster's address: the target
    is then chosen among its devices, and may be part of a model's name.
    """

    def __init__(
        self,
        target: str | Target = "auto",
        db: Database | Location = None,
        *,
        timeout: float | str | None = None,
        ray: str | None = None,
        all_gpus: bool = False,
    ) -> None:
        trial_seconds = parse_seconds("timeout", timeout)
        with ExitStack() as resources:
            if ray is None:
                self._pools = resources.enter_context(local_pools(target, trial_seconds, all_gpus))
            else:
                from metasched.cluster.connection import connected

                resources.enter_context(connected(ray))
                from metasched.cluster.pools import cluster_pools

                self._pools = resources.enter_context(cluster_pools(target, trial_seconds))
            self.target = self._pools.target
            self.database = resources.enter_context(opened(db))
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check(self, workload: Workload) -> None:
        """Raises `InputError` if the workload does not fit the target."""
        check_workload(workload, self.target, self._pools.memory_bytes)

    def _job(self, workload: Workload, options: SearchOptions, progress: Report | None) -> Job:
        self.check(workload)
        pools = self._pools
        timing = options.timing_for(
            workload, self.target, lambda: self.database.latest_race(workload, self.target)
        )
        task = TuningTask(
            workload,
            pools.target,
            self.database,
            pools.builders,
            pools.runners,
            options.own_spaces,
            timing,
            options.longest_race,
        )
        return Job(task, options, progress or (lambda _: None))

    def tune(
        self,
        workload: Tunable,
        strategy: "str | SearchStrategy | None" = None,
        trials: int | None = None,
        seed: int = 0,
        *,
        progress: Report | None = None,
        race_again: bool = False,
        **settings: Any,
    ) -> TuneResult:
        """See `metasched.tune`."""
        options = SearchOptions.checked(strategy, trials, seed, race_again=race_again, **settings)
        workload = as_workload(workload)
        end, whole = monotonic() + options.seconds, self._job(workload, options, progress)
        cases = options.special_cases(workload)
        for number, case in enumerate(cases):
            job, now = self._job(case, options, progress), monotonic()
            job.advance(options.trials, partial(float, now + (end - now) / (1 + len(cases) - number)))
            job.finish()
        whole.advance(options.trials, lambda: end)
        return whole.finish()

    def tune_many(
        self,
        workloads: Mapping[Tunable, int] | Iterable[Tunable],
        *,
        progress: Report | None = None,
        **settings: Any,
    ) -> ManyResults:
        """Workloads with counts, and the options of `tune`. `time` is for them all, races included."""
        start, options = monotonic(), SearchOptions.checked(**settings)
        counts = Counter[Workload]()
        for workload, count in (
            workloads.items() if isinstance(workloads, Mapping) else zip(workloads, repeat(1))
        ):
            counts[as_workload(workload)] += whole_number("count", count)
        cases = {
            case: count for workload, count in counts.items() for case in options.special_cases(workload)
        }
        wanted = cases | counts
        check_largest(wanted, self.target, self._pools.memory_bytes)
        # A time limit may reach only a few of thousands, so a new workload gets its job when its turn comes.
        begun = set(self.database.workloads(self.target)) if math.isfinite(options.seconds) else wanted.keys()
        jobs = {self._job(each, options, progress): count for each, count in wanted.items() if each in begun}
        by_weight = sorted(wanted.items(), key=lambda pair: -pair[1] * rough_work(pair[0], self.target))
        fresh = (
            (self._job(each, options, progress), count) for each, count in by_weight if each not in begun
        )
        outcomes = share_budget(jobs, options.trials, start + options.seconds, fresh)
        reached = {job.task.workload: outcome for job, outcome in outcomes.items()}
        ended = {workload: reached[workload] for workload in counts if workload in reached}
        results = {workload: each for workload, each in ended.items() if isinstance(each, TuneResult)}
        failures = {workload: str(each) for workload, each in ended.items() if workload not in results}
        return ManyResults(dict(counts), results, failures, monotonic() - start)


def tune(
    workload: Tunable,
    target: str | Target = "auto",
    strategy: "str | SearchStrategy | None" = None,
    trials: int | None = None,
    seed: int = 0,
    db: Database | Location = None,
    *,
    timeout: float | str | None = None,
    ray: str | None = None,
    all_gpus: bool = False,
    **options: Any,
) -> TuneResult:
    """Searches for the fastest kernel, stores every trial in `db`, and returns the best.

    `trials` is the total for this workload and target, stored ones included: 64 unless `time` is given.
    `timeout` bounds one candidate's run. `ray` and `all_gpus` are those of `Tuner`. Further options:

    - `time`: when the search stops, as seconds or `"3m"`; the final race follows it.
    - `trials_per_iter`, `threads`: candidates in a batch, and the threads that sample them.
    - `spaces`: names of built-in spaces, or `Space` objects; by default all that apply.
    - `progress`: called with a `Progress` after every trial.
    - `timing`: `in-context`, after another kernel as in a model, or `back-to-back`.
    - `baseline`: on the CPU, `numpy` or `pytorch`; by default that of the stored race, or else NumPy.
    - `race_again`: re-time the finalists even if nothing new was tried.
    - `race_time`: shortens the final race to this.
    """
    workload = as_workload(workload)
    if ray is None:
        check_workload(workload, target := resolve_target(target))  # before a database is created
    with Tuner(target, db, timeout=timeout, ray=ray, all_gpus=all_gpus) as tuner:
        return tuner.tune(workload, strategy, trials, seed, **options)
