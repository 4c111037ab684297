"""The runner process, seen from the tuning loop: a kernel's failure becomes a measurement.

A failure of the machine is raised as `MachineError`.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from metasched.baselines import library_version
from metasched.blame import blames_machine, is_machine_fault
from metasched.errors import MachineError, MetaschedError, TuningError
from metasched.records import Measurement, RaceEntry, Status, Timing, VendorCall
from metasched.runtime.artifact import Artifact
from metasched.target import Target
from metasched.workers.worker import Worker, WorkerDied, WorkerTimeout, again_if_killed
from metasched.workload import Workload

# Far below any sensible kernel, for the default time-out.
_SLOWEST_FLOPS = {"cpu": 2e9, "cuda": 2e11}
_LIBRARY_LOAD_SECONDS = 60
# OpenBLAS's idle threads then spin for some milliseconds, not 100, which shortens the waits in a race.
_ENVIRONMENT = {"OPENBLAS_THREAD_TIMEOUT": "24"}


def _is_machines(error: MetaschedError) -> bool:
    return isinstance(error, MachineError) or blames_machine(str(error))


class RunnerClient:
    """A runner that is killed from outside is started again, and its work repeated."""

    def __init__(self, target: Target, timeout: float | None = None) -> None:
        self.target, self._timeout = target, timeout
        self._worker = Worker("metasched.measure.runner:Runner", target, environment=_ENVIRONMENT)
        self.timing = Timing.IN_CONTEXT  # of whatever is measured next
        self._prepared: tuple[Workload, Timing] | None = None
        self._entered: dict[Hashable, Artifact | VendorCall] = {}

    def warm_up(self) -> None:
        if not self._worker.running:
            self._prepared = None
            self._worker.start()

    def wait_until_ready(self) -> None:
        self.warm_up()
        self._worker.wait_until_ready()

    def library(self) -> str | None:
        """The vendor library on this runner's machine."""
        return library_version(self.target, like="PyTorch" * (self.timing is Timing.AMONG_PYTORCH))

    def prepare(self, workload: Workload, afresh: bool = False) -> None:
        """Sets up operands and references, unless they are there. That drops the contenders entered."""
        if afresh or (workload, self.timing) != self._prepared or not self._worker.running:
            self._prepared, self._entered = None, {}
            try:
                again_if_killed(lambda: self._worker.call("prepare", workload, self.timing, timeout=None))
            except MetaschedError as error:
                self._worker.stop()
                # Setting up a user's function runs that function, so the fault may be its own.
                own = workload.carries_code and not _is_machines(error)
                kind = TuningError if own else MachineError
                raise kind(f"cannot set up {workload} on {self.target}: {error}") from error
            self._prepared = workload, self.timing

    @property
    def entered(self) -> list[Hashable]:
        """The contenders that the runner holds."""
        return list(self._entered) if self._prepared is not None and self._worker.running else []

    def screen(self, workload: Workload, source: Artifact | VendorCall) -> Measurement:
        return self._measure(workload, source, "screen")

    def enter(self, workload: Workload, key: Hashable, source: Artifact | VendorCall) -> Measurement:
        measurement = self._measure(workload, source, "enter", key)
        if measurement.status is Status.OK:
            self._entered[key] = source
        return measurement

    def race(
        self,
        workload: Workload,
        keys: Sequence[Hashable],
        seconds: float,
        final: bool,
        points: Sequence[int] = (),
    ) -> tuple[list[RaceEntry], str]:
        timeout = seconds + (3 + len(points)) * len(keys) * self._trial_timeout(workload)
        contenders = dict(self._entered)

        def attempt() -> Any:
            for key in [key for key in contenders if key not in self.entered]:
                if error := self.enter(workload, key, contenders[key]).error:
                    raise MetaschedError(error)
            return self._worker.follow_up("race", keys, seconds, final, points, timeout=timeout)

        try:
            entries, method = again_if_killed(attempt)
        except MetaschedError as error:
            self._worker.stop()
            kind = MachineError if _is_machines(error) else TuningError
            raise kind(f"the finalists of {workload} could not be re-timed: {error}") from error
        return entries, method

    def _trial_timeout(self, workload: Workload) -> float:
        calls, rate = 6, _SLOWEST_FLOPS[self.target.kind]
        return self._timeout or round(10 + calls * (workload.flops + 8 * workload.bytes_moved) / rate)

    def _measure(self, workload: Workload, source: Artifact | VendorCall, *request: Any) -> Measurement:
        timeout = self._trial_timeout(workload) + _LIBRARY_LOAD_SECONDS * isinstance(source, VendorCall)

        def attempt() -> Any:
            self.prepare(workload)
            return self._worker.follow_up(*request, source, timeout=timeout)

        try:
            measurement: Measurement = again_if_killed(attempt)
        except TuningError:
            self._worker.stop()
            raise
        except WorkerTimeout as error:
            measurement = Measurement(Status.TIMEOUT, error=f"{error}; --timeout (timeout=) allows more")
        except WorkerDied as error:
            measurement = Measurement(Status.CRASH, error=str(error))
        except MetaschedError as error:
            measurement = Measurement(Status.RUN_ERROR, error=str(error))
        if is_machine_fault(measurement):
            self._worker.stop()
            raise MachineError(f"{self.target} could not run a kernel: {measurement.error}")
        if measurement.status not in (Status.OK, Status.BUILD_ERROR):
            # A GPU fault is sticky, and a wrong kernel may have written anywhere.
            self._worker.stop()
        return measurement

    def kill(self) -> None:
        """For good, and from any thread."""
        self._worker.kill()

    def close(self) -> None:
        self._worker.stop()
