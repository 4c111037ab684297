"""Says what tuning would gain, from the library's measured times and no search."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from time import monotonic, sleep
from typing import Any

from metasched.baselines import baselines_of
from metasched.database import Database
from metasched.errors import InputError
from metasched.hardware import device_memory_bytes, usable_cpus
from metasched.measure.cpu_sharing import BUSY_MACHINE, CpuWatch
from metasched.measure.preflight import check_toolchain, check_workload
from metasched.measure.runner_client import RunnerClient
from metasched.records import Baseline, Record
from metasched.target import Target
from metasched.tuning.expectation import expected_seconds, tuning_seconds
from metasched.tuning.options import DEFAULT_TRIALS
from metasched.tuning.roofline import Roofline
from metasched.tuning.scheduler import rough_work
from metasched.workload import Workload


@dataclass(frozen=True)
class Prospect:
    """One workload's line of a plan. Times are of one call, and None is unknown."""

    workload: Workload
    count: int
    floor: float | None = None
    bound: str | None = None
    library: Baseline | None = None
    stored: float | None = None  # with the records that there are
    expected: float | None = None  # after tuning
    tuning_seconds: float | None = None
    problem: str | None = None  # why the library has no time

    def gain(self, seconds: float | None) -> float | None:
        return self.library.seconds / seconds if self.library and seconds else None

    def to_json(self, total: float) -> dict[str, Any]:
        return {
            "workload": self.workload.describe(),
            "count": self.count,
            "baseline": self.library and self.library.to_json(),
            "floor_seconds": self.floor,
            "bound": self.bound,
            "share": self.library and self.count * self.library.seconds / total,
            "stored_gain": self.gain(self.stored),
            "expected_seconds": self.expected,
            "expected_gain": self.gain(self.expected),
            "tuning_seconds": self.tuning_seconds,
            "error": self.problem,
        }


def totals(prospects: Sequence[Prospect]) -> tuple[float, float, float]:
    """The sums of count x time with the library, with the stored records, and after tuning."""
    library = stored = expected = 0.0
    for each in prospects:
        if each.library:
            library += each.count * each.library.seconds
            stored += each.count * (each.stored or each.library.seconds)
            expected += each.count * (each.expected or each.stored or each.library.seconds)
    return library, stored, expected


def plan(
    counts: Mapping[Workload, int],
    target: Target,
    database: Database,
    trials: int = DEFAULT_TRIALS,
    seconds: float = math.inf,
) -> Iterator[Prospect]:
    """The heaviest first. Those that are left after `seconds` of measuring have only their floor."""
    check_toolchain(target)
    _warn_if_shared(target)
    roofline, memory = Roofline.of(target), device_memory_bytes(target)
    records = database.best_records(target=target)
    best, deadline = {record.workload: record for record in records}, math.inf
    with closing(RunnerClient(target)) as runner:
        for workload in sorted(counts, key=lambda each: -counts[each] * rough_work(each, target)):
            found = Prospect(workload, counts[workload])
            if roofline:
                found = replace(found, floor=roofline.least_seconds(workload), bound=roofline.bound(workload))
            if monotonic() > deadline:
                yield replace(found, problem="the time was up before its turn; --time allows more")
                continue
            try:
                check_workload(workload, target, memory)
            except InputError as error:
                yield replace(found, problem=str(error))
                continue
            deadline = min(deadline, monotonic() + seconds)
            library = _library(workload, runner)
            found = (
                replace(found, problem=library)
                if isinstance(library, str)
                else replace(found, library=library)
            )
            modelled = expected_seconds(workload, roofline, records) if roofline else None
            searched = (workload, *workload.special_cases)
            missing = sum(max(0, trials - database.count_trials(each, target)) for each in searched)
            yield judged(found, target, modelled, best.get(workload), missing)


def _warn_if_shared(target: Target) -> None:
    """A library that is slowed down makes every gain look larger."""
    if target.kind == "cuda":
        from metasched.measure.gpu_sharing import warn_if_shared

        warn_if_shared(target)
        return
    watch = CpuWatch(target)
    sleep(0.2)
    if taken := watch.taken_cores():
        logging.getLogger("metasched").warning("%s %.1f CPUs, so times may be wrong", BUSY_MACHINE, taken)


def _library(workload: Workload, runner: RunnerClient) -> Baseline | str:
    """The fastest of the library's default calls, or why there is none."""
    calls = baselines_of(workload).default_calls(workload, runner.target)
    screened = [(call, runner.screen(workload, call)) for call in calls]
    if not (timed := [(outcome.seconds, call) for call, outcome in screened if outcome.seconds]):
        return next(
            (outcome.error for _, outcome in screened if outcome.error), "the library has no such product"
        )
    seconds, call = min(timed, key=lambda pair: pair[0])
    return Baseline(call.name, seconds)


def judged(
    found: Prospect, target: Target, modelled: float | None, record: Record | None, missing_trials: int
) -> Prospect:
    """Adds what `record` gives, and what the trials that are missing would give and cost."""
    library = found.library.seconds if found.library else None
    stored = record.seconds if record else None
    if library and record and record.speedup:
        stored = library / record.speedup  # only times from one race can be compared
    if library and stored:
        stored = min(stored, library)  # where the library wins, it is what runs
    if stored and not missing_trials:
        return replace(found, stored=stored, expected=stored, tuning_seconds=0.0)
    fastest = min(filter(None, (library, stored, modelled)), default=None)
    cost = fastest and tuning_seconds(target, fastest, missing_trials, usable_cpus())
    return replace(found, stored=stored, expected=fastest if modelled else None, tuning_seconds=cost)
