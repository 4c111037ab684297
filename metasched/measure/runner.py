"""What the runner process does: checks a kernel, then times it, alone or in a race."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from metasched.baselines import baselines_of
from metasched.blame import blames_machine
from metasched.errors import BuildError, DeviceError, MachineError, MetaschedError, summary
from metasched.measure.cpu_sharing import BUSY_MACHINE, CpuWatch
from metasched.measure.harness import Harness, Timer, open_harness
from metasched.measure.rounds import Sampler, take_turns
from metasched.records import WITH_PAUSES, Measurement, RaceEntry, Role, Status, Timing, VendorCall
from metasched.runtime.artifact import Artifact
from metasched.runtime.executable import Executable, load_executable
from metasched.target import Target
from metasched.workers.imports import let_torch_in
from metasched.workload import Workload

_SCREEN_SAMPLES = 3
# Idle time for each second of a race, which keeps a GPU under its power limit. At the limit all contenders
# share one lowered clock, so a kernel that draws more power shows a gain that the others pay for.
_REST = {"cpu": 0.0, "cuda": 0.8}
# A library call that rounds more than we allow is still a baseline, as long as it computes the product.
_VENDOR_ERROR = 0.02
_CHECKER_FAILED = "the checker failed with "


@dataclass(frozen=True)
class _Contender:
    timer: Timer
    another_timer: Callable[..., Timer]  # takes the arguments of `Harness.timer` that follow the executable
    relative_error: float
    verified: bool
    vendor: VendorCall | None


class Runner:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._resources = ExitStack()
        self._contenders: dict[Hashable, _Contender] = {}
        self._starting = _start_gpu(target.index) if target.kind == "cuda" else None

    def prepare(self, workload: Workload, timing: Timing = Timing.IN_CONTEXT) -> None:
        if timing is Timing.AMONG_PYTORCH:
            let_torch_in()
        self._contenders.clear()
        self._resources.close()
        self._workload, self._timing = workload, timing
        self._harness = self._resources.enter_context(closing(open_harness(workload, self._target)))
        if self._starting:
            self._starting.join()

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
            Status.OK, min(samples), method=f"screen: least of {len(samples)}; {admitted.timer.method}"
        )

    def enter(self, key: Hashable, source: Artifact | VendorCall) -> Measurement:
        """Checks a contender afresh, and keeps it for `race`."""
        admitted = self._admit(source, self._resources, self._harness.race_seconds)
        if isinstance(admitted, Measurement):
            return admitted
        seconds = admitted.timer.sample()
        if isinstance(source, Artifact) and self._target.kind == "cuda":
            # Only back to back do a kernel's launches overlap.
            with closing(admitted.another_timer(self._harness.screen_seconds, Timing.BACK_TO_BACK)) as timer:
                timer.sample()
        if fault := self._fault_after_timing(source):
            return Measurement(Status.WRONG_RESULT, error=fault)
        self._contenders[key] = admitted
        return Measurement(Status.OK, seconds)

    def race(
        self, keys: Sequence[Hashable], seconds: float, final: bool, points: Sequence[int] = ()
    ) -> tuple[list[RaceEntry], str]:
        """`points` are further values of a range's M. A `final` also times back to back and cold."""
        contenders, short = {key: self._contenders[key] for key in keys}, self._harness.screen_seconds
        with ExitStack() as resources:

            def sampler(contender: _Contender, timing: Timing, m: int | None = None) -> Sampler:
                return resources.enter_context(closing(contender.another_timer(short, timing, m))).sample

            samplers: dict[Hashable, dict[Hashable, Sampler]] = {
                key: {None: each.timer.sample} for key, each in contenders.items()
            }
            for key, each in contenders.items():
                if not (each.vendor and each.vendor.role is Role.PADDED):
                    samplers[key] |= {m: sampler(each, self._timing, m) for m in points}
            watch = CpuWatch(self._target) if self._target.kind == "cpu" else None
            # A heat of kernels takes no rest, so that the finalists are also good at a lowered clock.
            rests = final or all(each.vendor for each in contenders.values())
            rest = _REST[self._target.kind] * rests
            times, rounds = take_turns(samplers, seconds, rest)
            taken = watch and watch.taken_cores()
            extras: dict[Hashable, dict[Hashable, float]] = {key: {} for key in keys}
            if final:
                extras, _ = take_turns(
                    {
                        key: {"cold": each.timer.cold_sample, "alone": sampler(each, Timing.BACK_TO_BACK)}
                        for key, each in contenders.items()
                    },
                    seconds / 8,
                    rest,
                )
        entries = [
            RaceEntry(
                seconds=times[key][None],
                cold_seconds=extras[key].get("cold"),
                relative_error=each.relative_error,
                verified=each.verified,
                trial_id=key if isinstance(key, int) else None,
                vendor=each.vendor,
                back_to_back_seconds=extras[key].get("alone"),
                seconds_by_m={m: times[key][m] for m in points if m in times[key]},
            )
            for key, each in contenders.items()
        ]
        method = f"race: median of {rounds} shuffled rounds{f' {WITH_PAUSES}' * bool(rest)}, less drift; "
        method += contenders[keys[0]].timer.method
        return entries, method + (f"; {BUSY_MACHINE} {taken:.1f} CPUs" if taken else "")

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
        timer = resources.enter_context(closing(harness.timer(executable, sample_seconds, self._timing)))
        return _Contender(timer, partial(harness.timer, executable), error, fault is None, vendor)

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


def _start_gpu(index: int) -> threading.Thread:
    """Its context and cuBLAS take about as long to start as the first checker takes to compile."""
    from metasched.baselines.cublas_api import start_cublas
    from metasched.runtime.cuda_driver import on_gpu

    def start() -> None:
        with suppress(MetaschedError), on_gpu(index):  # the call that needs it will fail again
            start_cublas(index)

    (thread := threading.Thread(target=start)).start()
    return thread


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
