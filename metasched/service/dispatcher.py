"""Takes jobs from the queue whenever a device of this server is free."""

import logging
import math
import threading
from time import monotonic

from metasched.database.job_queue import JobQueue
from metasched.database.job_records import Device, JobRecord
from metasched.errors import DatabaseError
from metasched.service.attempt import Attempt
from metasched.service.job_process import Task
from metasched.service.metrics import Metrics
from metasched.service.stations import Station, Stations

_LOOK_SECONDS = 1.0  # for what other servers have queued, or left behind
_OFFER_SECONDS = 60
log = logging.getLogger("metasched.service")


class Dispatcher:
    def __init__(
        self,
        queue: JobQueue,
        location: str,
        stations: Stations,
        lease_seconds: float,
        metrics: Metrics,
    ) -> None:
        self._queue, self._location, self._stations = queue, location, stations
        self._lease_seconds, self._metrics = lease_seconds, metrics
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="metasched-dispatcher", daemon=True)
        self._attempts: dict[threading.Thread, set[str]] = {}  # with the devices that they hold
        self._offered: dict[Device, float] = {}

    def start(self) -> None:
        self._offer_devices()
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        """Running jobs go back into the queue."""
        self._stopping.set()
        self.wake()
        self._thread.join(self._lease_seconds)
        for thread in self._attempts.copy():
            thread.join(self._lease_seconds)

    def _run(self) -> None:
        outage = False
        while not self._stopping.is_set():
            self._wake.clear()
            try:
                self._offer_devices()
                for job_id in self._queue.recover():
                    log.warning("job %d is taken back from a server that stopped answering", job_id)
                self._start_jobs()
                outage = False
            except DatabaseError as error:
                if not outage:
                    log.warning("%s; trying again", error)
                outage = True
            except Exception:
                log.exception("cannot start jobs; trying again")
            self._wake.wait(_LOOK_SECONDS)

    def _offer_devices(self) -> None:
        for station in self._stations():
            if station.device not in self._offered:
                log.info("taking jobs for %s as %s", station.device.target, station.device.name)
                self._offered[station.device] = -math.inf
        for device in {each for station in self._stations() for each in (station.device, *station.helpers)}:
            if monotonic() >= self._offered.get(device, -math.inf) + _OFFER_SECONDS:
                self._queue.offer(device)
                self._offered[device] = monotonic()

    def _start_jobs(self) -> None:
        if not ((stations := self._stations()) and (waiting := self._queue.waiting())):
            return
        known = self._queue.devices()
        # Our own attempts count too: one that has lost its lease may not have stopped yet.
        taken = {device.key for device in known if device.job_id}.union(*self._attempts.copy().values())
        needs = [(station, station.needs(known)) for station in stations]
        for job in waiting:
            options = [(station, keys) for station, keys in needs if station.suits(job)]
            free = [(station, keys) for station, keys in options if not keys & taken]
            if free and not self._stopping.is_set():
                self._start(job, *free[0])
            # A job that waits keeps later ones off its devices, or it might never find them all free.
            taken.update(*(keys for _, keys in free[:1] or options))

    def _start(self, job: JobRecord, station: Station, keys: set[str]) -> None:
        claimed_at, target = monotonic(), station.device.target
        if (lease := self._queue.claim(job.id, target, keys, self._lease_seconds)) is None:
            return
        log.info("job %d starts on %s, attempt %d", job.id, target, lease.job.attempts)
        task = Task(self._location, target, station.tuner_options, lease.job.request or {}, lease.job.elapsed)
        attempt = Attempt(
            self._queue,
            lease,
            claimed_at,
            self._lease_seconds,
            task,
            station.environment,
            self._metrics,
            self._stopping,
        )

        def run() -> None:
            try:
                attempt.run()
            finally:
                self._attempts.pop(thread)
                self.wake()

        thread = threading.Thread(target=run, name=f"metasched-job-{job.id}", daemon=True)
        self._attempts[thread] = keys
        thread.start()
