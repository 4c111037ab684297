"""What the runner process does: checks a kernel, then times it, alone or in a race."""

import random
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from metasched.baselines import baselines_of
from metasched.blame import blames_machine
from metasched.errors import BuildError, DeviceError, MachineError, MetaschedError, summary
from metasched.measure.harness import Harness, Timer, open_harness
from metasched.records import Measurement, RaceEntry, Role, Status, VendorCall
from metasched.runtime.artifact import Artifact
from metasched.runtime.executable import Executable, load_executable
from metasched.target import Target
from metasched.workload import Workload

_SCREEN_SAMPLES = 3
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 41
# A library call that rounds more than we allow is still a baseline, as long as it computes the product.
_VENDOR_ERROR = 0.02
_CHECKER_FAILED = "the checker failed with "


@dataclass(frozen=True)
class _Contender:
    timer: Timer
    relative_error: float
    verified: bool
    vendor: VendorCall | None


class Runner:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._resources = ExitStack()
        self._contenders: dict[Hashable, _Contender] = {}

    def prepare(self, workload: Workload) -> None:
        self._contenders.clear()
        self._resources.close()
        self._workload = workload
        self._harness = self._resources.enter_context(closing(open_harness(workload, self._target)))

    def screen(self, source: Artifact | VendorCall) -> Measurement:
        """A cheap time, for a kernel that passes its checks."""
        with ExitStack() as resources:
            admitted = self._admit(source, resources, self._harness.screen_seconds)
            if isinstance(admitted, Measurement):
                return admitted
            samples = [admitted.timer.sample()]
            if samples[0] < 0.1:
                samples += [admitted.timer.sample() for _ in range(_SCREEN_SAMPLES - 1)]
            if fault := self._fault_after_timing(source):
                return Measurement(Status.WRONG_RESULT, error=fault)
        return Measurement(
            Status.OK, min(samples), method=f"screen: least of {len(samples)}; {self._harness.method}"
        )

    def enter(self, key: Hashable, source: Artifact | VendorCall) -> Measurement:
        """Checks a contender afresh, and keeps it for `race`."""
        admitted = self._admit(source, self._resources, self._harness.race_seconds)
        if isinstance(admitted, Measurement):
            return admitted
        seconds = admitted.timer.sample()
        if fault := self._fault_after_timing(source):
            return Measurement(Status.WRONG_RESULT, error=fault)
        self._contenders[key] = admitted
        return Measurement(Status.OK, seconds)

    def race(self, keys: Sequence[Hashable], seconds: float, cold: bool) -> tuple[list[RaceEntry], str]:
        """Clocks drift with heat and load, so contenders take turns, in a new order each round."""
        order, shuffler = list(keys), random.Random(0)
        samples: dict[Hashable, list[float]] = {key: [] for key in keys}
        end, rounds = time.monotonic() + seconds, 0
        while rounds < _FEWEST_ROUNDS or (rounds < _MOST_ROUNDS and time.monotonic() < end):
            shuffler.shuffle(order)
            for key in order:
                samples[key].append(self._contenders[key].timer.sample())
            rounds += 1
        cold_samples: dict[Hashable, list[float]] = {key: [] for key in keys}
        for _ in range(rounds * cold):
            shuffler.shuffle(order)
            for key in order:
                cold_samples[key] += filter(None, [self._contenders[key].timer.cold_sample()])
        entries = [
            RaceEntry(
                seconds=statistics.median(samples[key]),
                cold_seconds=statistics.median(cold_samples[key]) if cold_samples[key] else None,
                relative_error=self._contenders[key].relative_error,
                verified=self._contenders[key].verified,
                trial_id=key if isinstance(key, int) else None,
                vendor=self._contenders[key].vendor,
            )
            for key in keys
        ]
        return entries, f"race: median of {rounds} shuffled rounds; {self._harness.method}"

    def _admit(
        self, source: Artifact | VendorCall, resources: ExitStack, sample_seconds: float
    ) -> _Contender | Measurement:
        vendor = source if isinstance(source, VendorCall) else None
        workload, harness = self._workload, self._harness
        if vendor and vendor.role is Role.PADDED:
            workload = baselines_of(workload).padded(workload, self._target) or workload
            harness = resources.enter_context(closing(open_harness(workload, self._target)))
        try:
            executable = resources.enter_context(closing(self._load(source, workload)))
            fault, error = _check(harness, executable)
        except MachineError:
            raise
        except BuildError as refusal:
            return Measurement(Status.BUILD_ERROR, error=str(refusal))  # a function's baseline is built here
        except DeviceError as refusal:
            if blames_machine(cause := str(refusal.__cause__)):
                raise MachineError(f"{refusal}: {cause}") from refusal
            if vendor is None or "cublas" not in str(refusal).lower():
                raise
            return Measurement(Status.BUILD_ERROR, error=str(refusal))  # the library has no such product
        if fault and not (vendor and error < _VENDOR_ERROR):
            return Measurement(Status.WRONG_RESULT, error=fault)
        timer = resources.enter_context(closing(harness.timer(executable, sample_seconds)))
        return _Contender(timer, error, fault is None, vendor)

    def _load(self, source: Artifact | VendorCall, workload: Workload) -> Executable:
        try:
            if isinstance(source, VendorCall):
                return baselines_of(workload).load(source, workload, self._target)
            return load_executable(source, workload, self._target)
        except OSError as error:
            if "undefined symbol" not in str(error):
                raise
            raise BuildError(f"the kernel calls a function that does not exist: {error}") from error

    def _fault_after_timing(self, source: Artifact | VendorCall) -> str | None:
        """Launches that overlap can race where a lone one does not."""
        if isinstance(source, VendorCall) or not self._workload.repeatable:
            return None
        with _blaming(MachineError, _CHECKER_FAILED):
            fault = self._harness.check_after_timing().fault
        return fault and f"after back-to-back calls: {fault}"


@contextmanager
def _blaming(kind: type[MetaschedError], prefix: str = "") -> Iterator[None]:
    """Our own errors pass as they are. A GPU reports a kernel's fault in whichever call comes next."""
    try:
        yield
    except MetaschedError:
        raise
    except Exception as error:
        raise kind(prefix + summary(error)) from error


class _Candidate:
    """An executable whose exceptions can be told from those of the checker that calls it."""

    def __init__(self, executable: Executable) -> None:
        self.name, self.workspace_bytes = executable.name, executable.workspace_bytes
        self._executable = executable

    @_blaming(MetaschedError)
    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], object]:
        call = self._executable.bind(addresses, stream)
        return _blaming(MetaschedError)(lambda: call())

    def close(self) -> None:
        self._executable.close()


def _check(harness: Harness, executable: Executable) -> tuple[str | None, float]:
    with _blaming(MachineError, _CHECKER_FAILED):
        verdicts = [harness.check(_Candidate(executable), case) for case in harness.cases]
    return next((each.fault for each in verdicts if each.fault), None), verdicts[-1].relative_error
