"""Runs one attempt of a job in a process of its own, which its server can kill at any moment."""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from metasched.errors import DatabaseError, InputError, MetaschedError, summary
from metasched.target import Target
from metasched.tuning.options import LEAST_SECONDS
from metasched.workload import Workload, workload_from_description

if TYPE_CHECKING:
    from metasched.database import Database
    from metasched.tuning.results import Progress

_POLL_SECONDS = 0.25
_WATCH_SECONDS, _TURNS_OF_GRACE = 0.1, 10
# Trials can come faster than a follower's requests.
_RECENT_TRIALS = 16


@dataclass(frozen=True)
class JobSpec:
    location: str = field(repr=False)  # of the database
    target: Target
    tuner_options: Mapping[str, Any]
    request: Mapping[str, Any]
    seconds_spent: float  # by earlier attempts


@dataclass(frozen=True)
class Outcome:
    results: list[Any] | None = None
    error: str | None = None
    retry: bool = False  # the fault is not the job's


@dataclass(frozen=True)
class News:
    """Since the last poll."""

    progress: Mapping[str, Any] | None = None
    stored: Counter[str] = field(default_factory=Counter)  # trials, by status
    outcome: Outcome | None = None


class JobProcess:
    """Tunes for only as long as polls extend its lease, so it stops even if its server hangs.

    The ends of leases are on the monotonic clock, which processes share.
    """

    def __init__(self) -> None:
        self._news, self._changed = News(), threading.Condition()
        self._lease_ends = 0.0
        self._workload: Workload | None = None
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_TRIALS)

    def begin(self, lease_ends: float, spec: JobSpec) -> News:
        self._lease_ends = lease_ends
        threading.Thread(target=self._watch_lease, daemon=True).start()
        threading.Thread(target=self._run, args=[spec], daemon=True).start()
        return News()

    def poll(self, lease_ends: float) -> News:
        if not self._lease_ends:  # a `Worker` that is found dead starts afresh
            return News(outcome=Outcome(error="its process died", retry=True))
        self._lease_ends = lease_ends
        with self._changed:
            self._changed.wait_for(lambda: self._news != News(), _POLL_SECONDS)
            news, self._news = self._news, News()
        return news

    def _leased(self) -> bool:
        return time.monotonic() < self._lease_ends

    def _await_lease(self) -> None:
        """Until it is extended, or the watch ends this process."""
        while not self._leased():
            time.sleep(_WATCH_SECONDS)

    def _watch_lease(self) -> None:
        # In turns and not in seconds: loading TVM holds up every thread, and with them the next poll.
        turns_without = 0
        while turns_without < _TURNS_OF_GRACE:
            time.sleep(_WATCH_SECONDS)
            turns_without = 0 if self._leased() else turns_without + 1
        os.write(2, b"its lease ran out\n")
        os._exit(1)

    def _tell(self, **news: Any) -> None:
        with self._changed:
            self._news = replace(self._news, **news)
            self._changed.notify()

    def _run(self, spec: JobSpec) -> None:
        try:
            outcome = self._tune(spec)
        except BaseException as error:
            outcome = Outcome(error=summary(error), retry=isinstance(error, DatabaseError))
        self._tell(outcome=outcome)

    def _tune(self, spec: JobSpec) -> Outcome:
        from metasched.tuning.tuner import Tuner

        settings = dict(spec.request)
        counts: dict[Workload, int] = {
            workload_from_description(each["workload"]): each["count"] for each in settings.pop("workloads")
        }
        if "time" in settings:
            settings["time"] = max(settings["time"] - spec.seconds_spent, LEAST_SECONDS)
        options = {"timeout": settings.pop("timeout", None), **spec.tuner_options}
        with self._open(spec.location) as database:
            try:
                tuner = Tuner(spec.target, database, **options)
            except MetaschedError as error:  # the device has gone since it was offered
                return Outcome(error=summary(error), retry=True)
            with tuner:
                too_large = {}
                for workload in counts:
                    try:
                        tuner.check(workload)
                    except InputError as error:  # it must not cost the others their results
                        too_large[workload] = str(error)
                fitting = {workload: count for workload, count in counts.items() if workload not in too_large}
                tuned = tuner.tune_many(fitting, progress=self._report, **settings)
        tuned = replace(tuned, counts=counts, failures={**too_large, **tuned.failures})
        return Outcome(tuned.to_json(), "\n".join(tuned.failures.values()) or None)

    def _open(self, location: str) -> "Database":
        from metasched.database import Database

        await_lease = self._await_lease

        class LeasedDatabase(Database):
            """Stores no result once the lease is over."""

            def add_trial(self, *arguments: Any, **options: Any) -> Any:
                await_lease()
                return super().add_trial(*arguments, **options)

            def add_race(self, *arguments: Any, **options: Any) -> None:
                await_lease()
                super().add_race(*arguments, **options)

        return LeasedDatabase(location)

    def _report(self, progress: "Progress") -> None:
        if progress.workload != self._workload:
            self._workload = progress.workload
            self._recent.clear()
        if trial := progress.trial:
            self._recent.append(trial.to_json() | {"number": progress.trials})
        described = {
            "workload": progress.workload.describe(),
            "phase": progress.phase,
            "trials": progress.trials,
            "failures": progress.failures,
            "best_seconds": progress.best_seconds,
            "baseline": progress.baseline and progress.baseline.to_json(),
            "recent": list(self._recent),
        }
        with self._changed:
            stored = self._news.stored + Counter([trial.status.value] if trial else [])
            self._tell(progress=described, stored=stored)
