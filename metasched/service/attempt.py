"""One attempt of a job, seen from its server: the heartbeat, the progress and the end."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from time import monotonic
from typing import Any

from metasched.database.job_queue import JobQueue
from metasched.database.job_records import Lease
from metasched.errors import DatabaseError, MetaschedError
from metasched.service.job_process import JobSpec, News, Outcome
from metasched.service.metrics import Metrics
from metasched.workers.worker import Worker

_CHECK_SECONDS = 0.5
_HEARTBEATS_A_LEASE = 5
_SILENCE_SECONDS = 300
log = logging.getLogger("metasched.service")


class Attempt:
    def __init__(
        self,
        queue: JobQueue,
        lease: Lease,
        claimed_at: float,
        lease_seconds: float,
        spec: JobSpec,
        environment: Mapping[str, str],
        metrics: Metrics,
        stopping: threading.Event,
    ) -> None:
        self._queue, self._lease, self._lease_seconds = queue, lease, lease_seconds
        self._spec, self._metrics, self._stopping = spec, metrics, stopping
        self._worker = Worker("metasched.service.job_process:JobProcess", environment=environment)
        # Taken before each request to the database, so that here a lease ends no later than there.
        self._started = self._renewed = self._checked = claimed_at
        self._unsaved: Mapping[str, Any] | None = None
        self._fruitful = False

    @property
    def _lease_ends(self) -> float:
        return self._renewed + self._lease_seconds

    def run(self) -> None:
        """The job's process is dead before its devices are given up."""
        with ThreadPoolExecutor(1) as listener:
            try:
                outcome = self._supervise(listener)
            finally:
                self._worker.kill()
        self._worker.stop()
        self._conclude(outcome)

    def _ask(self, method: str, *arguments: Any) -> News:
        try:
            self._worker.wait_until_ready()
            news: News = self._worker.call(method, self._lease_ends, *arguments, timeout=_SILENCE_SECONDS)
        except MetaschedError as error:
            return News(outcome=Outcome(error=str(error), retry=True))
        return news

    def _supervise(self, listener: ThreadPoolExecutor) -> Outcome | None:
        """None if the job was cancelled or taken back, or the server stops."""
        polling = listener.submit(self._ask, "begin", self._spec)
        while not self._stopping.is_set():
            if wait([polling], _CHECK_SECONDS).done:
                news = polling.result()
                self._unsaved, self._fruitful = (
                    news.progress or self._unsaved,
                    self._fruitful or bool(news.stored),
                )
                self._metrics.count_trials(news.stored)
                if news.outcome:
                    return news.outcome
                polling = listener.submit(self._ask, "poll")
            try:
                if not self._may_go_on():
                    break
            except DatabaseError as error:
                if monotonic() >= self._lease_ends:
                    return Outcome(error=str(error), retry=True)
        return None

    def _may_go_on(self) -> bool:
        due = monotonic() >= self._renewed + self._lease_seconds / _HEARTBEATS_A_LEASE
        if (due or self._unsaved) and not self._heartbeat():
            return False
        if monotonic() < self._checked + _CHECK_SECONDS:
            return True
        self._checked = monotonic()
        return self._queue.may_go_on(self._lease)

    def _heartbeat(self) -> bool:
        now = monotonic()
        elapsed = self._lease.job.elapsed + now - self._started
        if not self._queue.renew(self._lease, self._lease_seconds, elapsed, self._unsaved, self._fruitful):
            return False
        self._renewed, self._unsaved = now, None
        return True

    def _conclude(self, outcome: Outcome | None) -> None:
        def store() -> str:
            if not self._heartbeat():
                return "lost"
            if outcome is None or outcome.retry:
                self._queue.release(self._lease, outcome.error if outcome else None)
                return "interrupted" if outcome else "stopped"
            if not self._queue.finish(self._lease, outcome.results, outcome.error):
                return "lost"
            return "failed" if outcome.error else "done"

        ending = self._persist(store) or "lost"
        self._metrics.attempts.labels(ending).inc()
        cause = f": {outcome.error}" if outcome and outcome.error else ""
        log.info("job %d %s%s", self._lease.job.id, "lost its lease" if ending == "lost" else ending, cause)

    def _persist(self, store: Callable[[], str]) -> str | None:
        """Through an outage, until the lease is over. Any server then takes the job back."""
        while True:
            try:
                return store()
            except DatabaseError:
                if monotonic() >= self._lease_ends or self._stopping.wait(_CHECK_SECONDS):
                    return None
