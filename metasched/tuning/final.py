"""The race that ends a search: finalists, the stored best and the vendor library, timed together."""

import logging
import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from metasched.baselines import baselines_of
from metasched.blame import disqualifies
from metasched.errors import BuildError, MachineError
from metasched.measure.cpu_sharing import BUSY_MACHINE
from metasched.measure.race import IN_FINAL, Sources, Standings, hold_final, hold_heat, race_seconds
from metasched.measure.runner_pool import RunnerCall
from metasched.records import LibrarySearch, Race, Record, Role, Status, Timing, VendorCall
from metasched.runtime.artifact import Artifact
from metasched.target import Target
from metasched.tuning.task import TuningTask
from metasched.version import tool_versions

# Screening is noisy, and sees only a cool chip. So all that come close run a heat, and its winners the final.
_IN_HEAT = {"cpu": 10, "cuda": 32}
_CLOSE = {"cpu": 1.5, "cuda": 1.08}
# A GPU kernel is called about so often to be checked and to run a heat, which may take so many races' time.
_CALLS_FOR_A_HEAT, _RACES_FOR_A_HEAT = 150, 4
# A race's time beyond its rounds: seconds to set up, and calls of a kernel to check and rank the contenders.
_OVERHEAD = {"cpu": (1.5, 150), "cuda": (0.35, 1400)}

log = logging.getLogger("metasched")


def expected_race_seconds(target: Target, kernel_seconds: float, most: float = math.inf) -> float:
    """On the generous side, so that a time budget is kept."""
    seconds, calls = _OVERHEAD[target.kind]
    return seconds + 2 * race_seconds(target.kind, most) + calls * kernel_seconds


def heat_size(target: Target, kernel_seconds: float, most: float = math.inf) -> int:
    """How many kernels may enter. Dozens of slow ones would use up the time of other workloads."""
    if target.kind == "cpu" or not kernel_seconds:
        return _IN_HEAT[target.kind]
    affordable = _RACES_FOR_A_HEAT * race_seconds(target.kind, most) / (_CALLS_FOR_A_HEAT * kernel_seconds)
    return min(max(int(affordable), 2 * IN_FINAL), _IN_HEAT[target.kind])


def run_final(task: TuningTask) -> None:
    """Stores a race, unless no stored kernel works, or what `load` gives today could not take part."""
    workload, target, database = task.workload, task.target, task.database
    library = task.library()
    vendors: Sources = {call.name: call for call in vendor_calls(task, library)} if library else {}
    # A round is repeated only if its champion was disqualified, so the loop ends.
    while champion := database.best(workload, target):
        kernels, unbuilt = _finalists(task, champion)
        final = _hold(
            task, partial(hold_final, workload, kernels, vendors, champion.id, most=task.longest_race)
        )
        left_out = unbuilt | _left_out(final)
        if absent := _absent_leader(task, left_out, library):
            log.warning("%s: the stored result stands, because %s could not race", workload, absent)
            return
        if final.entries:
            if BUSY_MACHINE in final.method:
                log.warning(
                    "%s: the machine was too busy to time it well (%s); tune it again with --retime",
                    *(workload, final.method[final.method.index(BUSY_MACHINE) :]),
                )
            trials = database.count_trials(workload, target)
            versions = {**tool_versions(), "vendor": library or ""}
            database.add_race(workload, target, Race(tuple(final.entries), final.method, trials, versions))
            return


def _left_out(standings: Standings) -> set[Hashable]:
    """The contenders whose failure says nothing against them. A library may refuse a product for good."""
    return {
        key
        for key, failure in standings.failures.items()
        if not disqualifies(failure) and (isinstance(key, int) or failure.status is not Status.BUILD_ERROR)
    }


def _absent_leader(task: TuningTask, left_out: set[Hashable], library: str | None) -> str | None:
    """The latest race decides what `load` gives, so one without today's leaders could make that worse."""
    workload, target, database = task.workload, task.target, task.database
    if (best := database.best(workload, target)) and best.id in left_out:
        return f"its best kernel, trial {best.id},"
    race = database.latest_race(workload, target)
    call = race.winning_call(library or race.versions.get("vendor")) if race else None
    return call.name if call and (call.name in left_out or library is None) else None


def _finalists(task: TuningTask, champion: Record) -> tuple[Sources, set[Hashable]]:
    """Their kernels by trial, and the trials that do not build now."""
    workload, target, database = task.workload, task.target, task.database
    records = []
    # Screening ranks a range at its largest M, and a slower kernel there may be the best at its least.
    margin = _CLOSE["cpu" if workload.run_time_extents else target.kind]
    size = heat_size(target, champion.seconds or 0, task.longest_race)
    for timing in Timing:  # only the heat can compare trials that were timed in different ways
        fastest = database.fastest_trials(workload, target, size, timing=timing)
        limit = margin * min((record.seconds or 0 for record in fastest), default=0)
        records += [*fastest[:IN_FINAL], *(record for record in fastest if (record.seconds or 0) <= limit)]
    records.append(champion)
    unique = {record.id: record for record in records}
    builds = {key: task.build(record.space, record.decisions) for key, record in unique.items()}
    artifacts: dict[Hashable, Artifact] = {}
    for trial_id, build in builds.items():
        try:
            artifacts[trial_id] = build.result()
        except MachineError:
            raise
        except BuildError as error:
            log.warning("trial %d is left out of the race: %s", trial_id, error)
    return artifacts, {key for key in builds if key not in artifacts}


def _hold(task: TuningTask, race: RunnerCall[Standings]) -> Standings:
    standings = task.on_runner(race).result()
    for key, failure in standings.failures.items():
        if isinstance(key, int) and disqualifies(failure):
            task.database.disqualify(key, failure)
        elif isinstance(key, int):
            log.warning("trial %d is left out of the race: %s", key, failure.error)
        elif failure.status is not Status.BUILD_ERROR:
            log.warning("%s is left out of the race: %s", key, failure.error)
    return standings


def vendor_calls(task: TuningTask, library: str) -> list[VendorCall]:
    workload, target = task.workload, task.target
    baselines = baselines_of(workload)
    calls = task.default_calls()
    if (algorithms := baselines.searched_calls(workload, target)) and (
        best := _library_search(task, algorithms, library).best
    ):
        calls.append(best)
    if padded := baselines.padded(workload, target):
        calls += [
            replace(call, name=f"{call.name}, padded", role=Role.PADDED)
            for call in baselines.default_calls(padded, target)
        ]
    return calls


def _library_search(task: TuningTask, algorithms: list[VendorCall], library: str) -> LibrarySearch:
    """Once for a workload, target and library version; that nothing works is remembered too."""
    workload, target, database = task.workload, task.target, task.database
    if (search := database.library_search(workload, target, library)) is None:
        calls: Sources = {call.name: call for call in algorithms}
        heat = _hold(task, partial(hold_heat, workload, calls, most=task.longest_race))
        working = heat.entries
        search = LibrarySearch(working[0].vendor if working else None, len(working))
        if not _left_out(heat):
            database.add_library_search(workload, target, library, search)
    return search
