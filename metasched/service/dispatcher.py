"""Takes jobs from the queue whenever a device of this server is free."""

import logging
import math
import threading
from time import monotonic

from metasched.database.job_queue import JobQueue
from metasched.database.job_records import Device, JobRecord
from metasched.errors import DatabaseError
from metasched.service.attempt import Attempt
from metasched.service.device_slots import DeviceSlot, DeviceSlots
from metasched.service.job_process import JobSpec
from metasched.service.metrics import Metrics

_LOOK_SECONDS = 1.0  # for what other servers have queued, or left behind
_OFFER_SECONDS = 60
log = logging.getLogger("metasched.service")


class Dispatcher:
    def __init__(
        self,
        queue: JobQueue,
        location: str,
        slots: DeviceSlots,
        lease_seconds: float,
        metrics: Metrics,
    ) -> None:
        self._queue, self._location, self._slots = queue, location, slots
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
        for slot in self._slots():
            if slot.device not in self._offered:
                log.info("taking jobs for %s as %s", slot.device.target, slot.device.name)
                self._offered[slot.device] = -math.inf
        for device in {each for slot in self._slots() for each in (slot.device, *slot.helpers)}:
            if monotonic() >= self._offered.get(device, -math.inf) + _OFFER_SECONDS:
                self._queue.offer(device)
                self._offered[device] = monotonic()

    def _start_jobs(self) -> None:
        if not ((slots := self._slots()) and (waiting := self._queue.waiting())):
            return
        known = self._queue.devices()
        # Our own attempts count too: one that has lost its lease may not have stopped yet.
        taken = {device.key for device in known if device.job_id}.union(*self._attempts.copy().values())
        needs = [(slot, slot.needs(known)) for slot in slots]
        for job in waiting:
            options = [(slot, keys) for slot, keys in needs if slot.suits(job)]
            free = [(slot, keys) for slot, keys in options if not keys & taken]
            if free and not self._stopping.is_set():
                self._start(job, *free[0])
            # A job that waits keeps later ones off its devices, or it might never find them all free.
            taken.update(*(keys for _, keys in free[:1] or options))

    def _start(self, job: JobRecord, slot: DeviceSlot, keys: set[str]) -> None:
        claimed_at, target = monotonic(), slot.device.target
        if (lease := self._queue.claim(job.id, target, keys, self._lease_seconds)) is None:
            return
        log.info("job %d starts on %s, attempt %d", job.id, target, lease.job.attempts)
        spec = JobSpec(self._location, target, slot.tuner_options, lease.job.request or {}, lease.job.elapsed)
        attempt = Attempt(
            self._queue,
            lease,
            claimed_at,
            self._lease_seconds,
            spec,
            slot.environment,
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
