"""The figures of `metasched bench`. A ratio is the vendor's time over a generated kernel's, in one race."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from metasched.errors import TuningError
from metasched.records import RaceEntry, Role
from metasched.tuning.results import TuneResult
from metasched.tuning.roofline import Roofline
from metasched.workload import Workload


@dataclass(frozen=True)
class Figures:
    group: str
    workload: Workload
    record: int
    space: str
    trials: int
    relative_error: float | None
    seconds: float
    cold_seconds: float | None
    tflops: float
    gigabytes_per_second: float
    roofline_fraction: float | None
    bandwidth_fraction: float | None
    baseline: str | None
    vs_default: float | None
    vs_library_best: float | None
    vs_padded: float | None
    cold_vs_default: float | None
    back_to_back_vs_default: float | None
    timing: str

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"workload": self.workload.describe()}


def figures_of(result: TuneResult, group: str, roofline: Roofline | None) -> Figures:
    race, workload = result.race, result.workload
    ours = race.fastest(Role.GENERATED) if race else None
    if race is None or ours is None:
        raise TuningError(f"no kernel for {workload} could be re-timed")

    def against(entry: RaceEntry | None) -> float | None:
        return entry.seconds / ours.seconds if entry else None

    def against_default(time: str) -> float | None:
        theirs = [getattr(entry, time) for entry in race.entries if entry.role is Role.DEFAULT]
        return min(theirs) / own if (own := getattr(ours, time)) and theirs and all(theirs) else None

    rate = workload.bytes_moved / ours.seconds
    least = roofline.least_seconds(workload) if roofline else None
    return Figures(
        group=group,
        workload=workload,
        record=result.best.id,
        space=result.best.space,
        trials=result.trials,
        relative_error=ours.relative_error,
        seconds=ours.seconds,
        cold_seconds=ours.cold_seconds,
        tflops=workload.flops / ours.seconds / 1e12,
        gigabytes_per_second=rate / 1e9,
        roofline_fraction=least / ours.seconds if least else None,
        bandwidth_fraction=rate / roofline.bytes_per_second if roofline else None,
        baseline=race.baseline.name if race.baseline else None,
        vs_default=against(race.fastest(Role.DEFAULT)),
        vs_library_best=against(race.fastest(Role.DEFAULT, Role.SEARCHED)),
        vs_padded=against(race.fastest(Role.PADDED)),
        cold_vs_default=against_default("cold_seconds"),
        back_to_back_vs_default=against_default("back_to_back_seconds"),
        timing=race.timing.value,
    )


def geometric_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def grouped(figures: Sequence[Figures]) -> list[tuple[str, list[Figures]]]:
    """The file's groups; then the shapes whose rows are aligned, if some are not; then all."""
    names = dict.fromkeys(each.group for each in figures if each.group)
    groups = [(name, [each for each in figures if each.group == name]) for name in names]
    aligned = [each for each in figures if not each.workload.is_ragged]
    return [
        *groups,
        *([("aligned", aligned)] if 0 < len(aligned) < len(figures) else []),
        ("all", list(figures)),
    ]
