"""What Prometheus reads. Counters are this server's, and gauges the database's."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from metasched.database.job_queue import JobQueue
from metasched.errors import DatabaseError


class _QueueCollector(Collector):
    def __init__(self, queue: JobQueue) -> None:
        self._queue = queue

    def collect(self) -> Iterator[Metric]:
        jobs = GaugeMetricFamily("metasched_jobs", "Jobs in the database.", labels=["state"])
        busy = GaugeMetricFamily(
            "metasched_device_busy", "Whether a job holds it.", labels=["host", "device", "target"]
        )
        try:
            counts, devices = self._queue.counts(), self._queue.devices()
        except DatabaseError:
            counts, devices = {}, []
        for state, count in counts.items():
            jobs.add_metric([state.value], count)
        # A machine that has restarted is listed twice for a while, and its latest entry counts.
        devices.sort(key=lambda device: -device.unseen_seconds)
        for labels, device in {(each.host, each.name, str(each.target)): each for each in devices}.items():
            busy.add_metric(labels, device.job_id is not None)
        yield GaugeMetricFamily("metasched_database_up", "Whether the database answers.", value=bool(counts))
        yield from (jobs, busy)


class Metrics:
    def __init__(self, queue: JobQueue) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_QueueCollector(queue))
        ProcessCollector(registry=registry)
        self._trials = Counter("metasched_trials", "Trials stored by jobs.", ["status"], registry=registry)
        self.attempts = Counter("metasched_attempts", "Attempts of jobs.", ["ending"], registry=registry)
        self.requests = Histogram(
            "metasched_http_request_seconds", "Time to answer.", ["route", "status"], registry=registry
        )

    def count_trials(self, by_status: Mapping[str, int]) -> None:
        for status, count in by_status.items():
            self._trials.labels(status).inc(count)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)
