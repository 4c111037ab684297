"""Contenders are checked and raced in one call of a runner, so that all their times come from one device."""

import math
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from metasched.blame import after_retry, is_run_time_fault
from metasched.durations import parse_seconds
from metasched.integers import ceil_div
from metasched.measure.runner_client import RunnerClient
from metasched.records import Measurement, RaceEntry, Status, VendorCall
from metasched.runtime.artifact import Artifact
from metasched.workload import Workload
from metasched.workload.operand import ROWS

Sources = Mapping[Hashable, Artifact | VendorCall]

IN_FINAL = 3
_MOST_POINTS = 12
_HEAT_SHARE = {"cpu": 0.75, "cuda": 0.6}  # of a race's time


@dataclass(frozen=True)
class Standings:
    """`entries` is empty if nothing was worth racing."""

    failures: Mapping[Hashable, Measurement]
    entries: list[RaceEntry]
    method: str = ""


def race_seconds(kind: str, most: float = math.inf) -> float:
    name = "METASCHED_RACE_TIME"
    return parse_seconds(name, os.environ.get(name) or None) or min({"cpu": 2.0, "cuda": 0.5}[kind], most)


def hold_heat(
    workload: Workload, sources: Sources, runner: RunnerClient, most: float = math.inf
) -> Standings:
    """A short race, fastest first."""
    entered, failures = _enter(workload, sources, runner)
    return Standings(failures, _heat(workload, entered, runner, most) if entered else [])


def hold_final(
    workload: Workload,
    kernels: Sources,
    vendors: Sources,
    champion: int | None,
    runner: RunnerClient,
    most: float = math.inf,
) -> Standings:
    """Many kernels run a heat first. Its winners meet the champion and the vendor library."""
    entered, failures = _enter(workload, {**kernels, **vendors}, runner)
    if not (generated := [key for key in entered if key in kernels]):
        return Standings(failures, [])
    points = race_points(workload)
    if len(generated) > IN_FINAL:
        heat = _heat(workload, generated, runner, most, points[:1])
        kept = [champion, *(entry.trial_id for entry in heat[:IN_FINAL])]
        if points:  # other kernels may suit the start of a range
            kept += [
                entry.trial_id for entry in sorted(heat, key=lambda each: each.seconds_at(points[0]))[:2]
            ]
        entered = [key for key in entered if key in kept or key in vendors]
    return Standings(
        failures, *runner.race(workload, entered, race_seconds(runner.target.kind, most), True, points)
    )


def race_points(workload: Workload) -> list[int]:
    """Where a range is timed below its largest M: at its least, and at 2, 3, 4, 6, 8, 12 and so on."""
    if (rows := workload.run_time_extents.get(ROWS)) is None:
        return []
    inside = sorted({m for bits in range(31) for m in (2 << bits, 3 << bits) if rows[0] < m < rows[-1]})
    return [rows[0], *inside[:: ceil_div(len(inside) or 1, _MOST_POINTS)]]


def _enter(
    workload: Workload, sources: Sources, runner: RunnerClient
) -> tuple[list[Hashable], dict[Hashable, Measurement]]:
    """Those that pass, and the rest. A failure can take the runner with it; then the others enter again."""
    entered, failures = list[Hashable](), dict[Hashable, Measurement]()
    runner.prepare(workload, afresh=True)
    retried: set[Hashable] = set()
    while waiting := [key for key in sources if key not in entered and key not in failures]:
        key = waiting[0]
        outcome = runner.enter(workload, key, sources[key])
        if is_run_time_fault(outcome) and key not in retried:
            # The runner is new now, and this one is the first in it, so no other can be to blame.
            retried.add(key)
            outcome = after_retry(outcome, runner.enter(workload, key, sources[key]))
        if outcome.status is not Status.OK:
            failures[key] = outcome
        entered = runner.entered
    return entered, failures


def _heat(
    workload: Workload, keys: list[Hashable], runner: RunnerClient, most: float, points: Sequence[int] = ()
) -> list[RaceEntry]:
    kind = runner.target.kind
    entries, _ = runner.race(workload, keys, _HEAT_SHARE[kind] * race_seconds(kind, most), False, points)
    return sorted(entries, key=lambda entry: entry.seconds)
