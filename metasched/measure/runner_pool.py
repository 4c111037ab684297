"""Hands calls to devices, one at a time on each. Local GPUs and a Ray cluster share this loop."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from metasched.errors import MachineError, TuningError
from metasched.measure.runner_client import RunnerClient

T = TypeVar("T")
# A call runs whole on one device, possibly on another machine, and can be run again.
RunnerCall = Callable[[RunnerClient], T]

MOST_ATTEMPTS = 6
_PAUSE_SECONDS = 0.1  # before a lost device is tried again; it doubles with each failure
log = logging.getLogger("metasched")


class DeviceLost(Exception):
    """The way to a device broke, which says nothing of the kernel that it was running."""


class Runners(Protocol):
    @property
    def size(self) -> int:
        """How many calls can run at once; at least 1."""

    def warm_up(self) -> None: ...

    def submit(self, call: RunnerCall[T]) -> Future[T]: ...


class SoleRunner:
    """One local device needs no threads: a call is done when `submit` returns."""

    size = 1

    def __init__(self, runner: RunnerClient) -> None:
        self._runner = runner

    def warm_up(self) -> None:
        self._runner.warm_up()

    def submit(self, call: RunnerCall[T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(call(self._runner))
        return future


class Device(Protocol):
    """One thread calls all but `abort`. `acquire` and `run` may raise `DeviceLost`."""

    idle_seconds: float  # how long it is kept with nothing to do

    def acquire(self) -> None:
        """Waits until nobody else can use the device."""

    def run(self, call: RunnerCall[T]) -> T: ...

    def release(self) -> None: ...

    def abort(self) -> None:
        """For good, and from any thread: a call in progress ends soon."""

    def close(self) -> None: ...


class LocalDevice:
    idle_seconds = 3600.0

    def __init__(self, runner: RunnerClient) -> None:
        self._runner = runner

    def acquire(self) -> None:
        self._runner.warm_up()

    def run(self, call: RunnerCall[T]) -> T:
        return call(self._runner)

    def release(self) -> None:
        pass

    def abort(self) -> None:
        self._runner.kill()

    def close(self) -> None:
        self._runner.close()


@dataclass
class _Ticket:
    call: RunnerCall[Any]
    future: Future[Any] = field(default_factory=Future)
    attempts: int = 0


class RunnerPool:
    """A device takes a call only once it is acquired, so a busy or dead one holds nothing up."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._tickets: deque[_Ticket] = deque()
        self._devices: set[Device] = set()
        self._threads: list[threading.Thread] = []

    @property
    def size(self) -> int:
        return max(1, len(self._devices))

    @property
    def has_devices(self) -> bool:
        return bool(self._devices)

    def add(self, device: Device) -> None:
        thread = threading.Thread(target=self._serve, args=(device,), name="metasched-run", daemon=True)
        with self._changed:
            self._devices.add(device)
            thread.start()
            self._threads = [*(each for each in self._threads if each.is_alive()), thread]

    def remove(self, device: Device) -> None:
        with self._changed:
            self._devices.discard(device)
            self._changed.notify_all()
        device.abort()

    def warm_up(self) -> None:
        """Devices start with the first call; until then, others may have them."""

    def submit(self, call: RunnerCall[T]) -> Future[T]:
        ticket = _Ticket(call)
        with self._changed:
            self._tickets.append(ticket)
            self._changed.notify_all()
        return ticket.future

    def fail_waiting(self, error: Exception) -> None:
        with self._changed:
            while self._tickets:
                _fail(self._tickets.popleft(), error)

    def close(self) -> None:
        for device in list(self._devices):
            self.remove(device)
        for thread in self._threads:
            thread.join()
        self.fail_waiting(TuningError("the tuner was closed"))

    def _serve(self, device: Device) -> None:
        failures = 0
        try:
            while self._wait_for_work(device, None):
                try:
                    device.acquire()
                    failures = 0
                    while ticket := self._take(device):
                        self._attempt(device, ticket)
                except Exception as error:
                    failures += 1
                    self._note_loss(device, error, failures)
                finally:
                    device.release()
        finally:
            self.remove(device)
            device.close()

    def _wait_for_work(self, device: Device, seconds: float | None) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._tickets or device not in self._devices, seconds)
            return bool(self._tickets) and device in self._devices

    def _take(self, device: Device) -> _Ticket | None:
        with self._changed:
            while self._wait_for_work(device, device.idle_seconds):
                ticket = self._tickets.popleft()
                if ticket.attempts or ticket.future.set_running_or_notify_cancel():
                    return ticket
        return None

    def _attempt(self, device: Device, ticket: _Ticket) -> None:
        ticket.attempts += 1
        try:
            ticket.future.set_result(device.run(ticket.call))
        except DeviceLost as error:
            if ticket.attempts >= MOST_ATTEMPTS:
                _fail(ticket, _given_up(device, error))
            else:
                with self._changed:
                    self._tickets.appendleft(ticket)
                    self._changed.notify_all()
            raise
        except Exception as error:
            _fail(ticket, error)

    def _note_loss(self, device: Device, error: Exception, failures: int) -> None:
        with self._changed:
            if device not in self._devices:
                return
            if failures < MOST_ATTEMPTS:
                log.warning("%s was lost, and its work is repeated: %s", device, error)
                self._changed.wait_for(lambda: device not in self._devices, _PAUSE_SECONDS * 2**failures)
            elif len(self._devices) > 1:
                log.warning("%s is left out: %s", device, error)
                self._devices.discard(device)
            else:
                self.fail_waiting(_given_up(device, error))


def _given_up(device: Device, error: Exception) -> MachineError:
    return MachineError(
        f"gave up after {MOST_ATTEMPTS} attempts, the last on {device}: {error}; "
        "finished trials are stored, and the same command resumes"
    )


def _fail(ticket: _Ticket, error: Exception) -> None:
    with suppress(InvalidStateError):  # cancelled meanwhile
        ticket.future.set_exception(error)
