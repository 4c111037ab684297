"""Contenders are checked and raced in one call of a runner, so that all their times come from one device."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from metasched.blame import after_retry, is_run_time_fault
from metasched.durations import parse_seconds
from metasched.measure.runner_client import RunnerClient
from metasched.records import Measurement, RaceEntry, Status, VendorCall
from metasched.runtime.artifact import Artifact
from metasched.workload import Workload

Sources = Mapping[Hashable, Artifact | VendorCall]

IN_FINAL = 3
_HEAT_SHARE = {"cpu": 0.75, "cuda": 0.6}  # of a race's time


@dataclass(frozen=True)
class Standings:
    """`entries` is empty if nothing was worth racing."""

    failures: Mapping[Hashable, Measurement]
    entries: list[RaceEntry]
    method: str = ""


def race_seconds(kind: str) -> float:
    name = "METASCHED_RACE_TIME"
    return parse_seconds(name, os.environ.get(name) or None) or {"cpu": 2.0, "cuda": 0.5}[kind]


def hold_heat(workload: Workload, sources: Sources, runner: RunnerClient) -> Standings:
    """A short race, fastest first."""
    entered, failures = _enter(workload, sources, runner)
    return Standings(failures, _heat(workload, entered, runner) if entered else [])


def hold_final(
    workload: Workload, kernels: Sources, vendors: Sources, champion: int | None, runner: RunnerClient
) -> Standings:
    """Many kernels run a heat first. Its winners meet the champion and the vendor library."""
    entered, failures = _enter(workload, {**kernels, **vendors}, runner)
    if not (generated := [key for key in entered if key in kernels]):
        return Standings(failures, [])
    if len(generated) > IN_FINAL:
        kept = [entry.trial_id for entry in _heat(workload, generated, runner)[:IN_FINAL]] + [champion]
        entered = [key for key in entered if key in kept or key in vendors]
    return Standings(failures, *runner.race(workload, entered, race_seconds(runner.target.kind), cold=True))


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


def _heat(workload: Workload, keys: list[Hashable], runner: RunnerClient) -> list[RaceEntry]:
    kind = runner.target.kind
    entries, _ = runner.race(workload, keys, _HEAT_SHARE[kind] * race_seconds(kind), cold=False)
    return sorted(entries, key=lambda entry: entry.seconds)
