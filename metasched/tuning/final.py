"""The race that ends a search: finalists, the stored best and the vendor library, timed together."""

import logging
from collections.abc import Hashable, Mapping
from dataclasses import replace

from metasched.errors import BuildError
from metasched.records import LibrarySearch, Race, RaceEntry, Role, Status, VendorCall
from metasched.runtime.artifact import Artifact
from metasched.runtime.vendor_calls import algorithm_calls, default_calls, is_ragged, library_version, padded
from metasched.tuning.workbench import Workbench
from metasched.version import tool_versions
from metasched.workload import Matmul

# Screening is noisy, and ranks kernels on a cool chip. So all that come close run a heat, and its winners
# the final.
_IN_HEAT = {"cpu": 10, "cuda": 32}
_CLOSE = {"cpu": 1.5, "cuda": 1.08}
_IN_FINAL = 3
_HEAT_SECONDS = {"cpu": 1.5, "cuda": 0.3}
_FINAL_SECONDS = {"cpu": 2.0, "cuda": 0.5}

Sources = Mapping[Hashable, Artifact | VendorCall]
log = logging.getLogger("metasched")


def run_final(bench: Workbench) -> None:
    """Stores a race, unless no stored kernel works."""
    workload, target, database = bench.workload, bench.target, bench.database
    library = library_version(target)
    vendors: Sources = {call.name: call for call in _vendor_calls(bench, library)} if library else {}
    champion = database.best(workload, target)
    while kernels := _finalists(bench):
        entered = _enter(bench, {**kernels, **vendors})
        if generated := [key for key in entered if key in kernels]:
            break
        # All were disqualified, and the next fastest take their place.
    else:
        return
    if len(generated) > _IN_FINAL:
        heat = _fastest_first(bench, generated)
        kept = [entry.trial_id for entry in heat[:_IN_FINAL]] + [champion and champion.id]
        entered = [key for key in entered if key in kept or key in vendors]
    entries, method = bench.runner.race(workload, entered, _FINAL_SECONDS[target.kind], cold=True)
    trials = len(database.kernel_keys(workload, target))
    database.add_race(
        workload, target, Race(tuple(entries), method, trials, {**tool_versions(), "vendor": library or ""})
    )


def _finalists(bench: Workbench) -> Sources:
    workload, target, database = bench.workload, bench.target, bench.database
    fastest = database.fastest_trials(workload, target, _IN_HEAT[target.kind])
    limit = _CLOSE[target.kind] * min((record.seconds or 0 for record in fastest), default=0)
    close = [record for record in fastest if (record.seconds or 0) <= limit]
    records = [*fastest[:_IN_FINAL], *close, database.best(workload, target)]
    unique = {record.id: record for record in records if record}
    builds = {key: bench.build(record.space, record.decisions) for key, record in unique.items()}
    artifacts: dict[Hashable, Artifact] = {}
    for trial_id, build in builds.items():
        try:
            artifacts[trial_id] = build.result()
        except BuildError as error:
            log.warning("trial %d is left out of the race: %s", trial_id, error)
    return artifacts


def _enter(bench: Workbench, sources: Sources) -> list[Hashable]:
    """The keys of those that pass. A failure can take the runner with it, and then the rest enter again."""
    remaining, entered = dict(sources), list[Hashable]()
    bench.runner.prepare(bench.workload, afresh=True)
    while waiting := [key for key in remaining if key not in entered]:
        outcome = bench.runner.enter(bench.workload, waiting[0], remaining[waiting[0]])
        if outcome.status is Status.OK:
            entered.append(waiting[0])
            continue
        del remaining[waiting[0]]
        if isinstance(waiting[0], int):
            bench.database.disqualify(waiting[0], outcome)
        elif outcome.status is not Status.BUILD_ERROR:
            log.warning("%s is left out of the race: %s", waiting[0], outcome.error)
        if not bench.runner.intact:
            entered.clear()
    return entered


def _fastest_first(bench: Workbench, keys: list[Hashable]) -> list[RaceEntry]:
    entries, _ = bench.runner.race(bench.workload, keys, _HEAT_SECONDS[bench.target.kind], cold=False)
    return sorted(entries, key=lambda entry: entry.seconds)


def _vendor_calls(bench: Workbench, library: str) -> list[VendorCall]:
    workload, target = bench.workload, bench.target
    calls = default_calls(workload, target)
    if target.kind == "cuda" and isinstance(workload, Matmul):
        if best := _library_search(bench, workload, library).best:
            calls.append(best)
        if is_ragged(workload):
            calls += [
                replace(call, name=f"{call.name}, padded", role=Role.PADDED)
                for call in default_calls(padded(workload), target)
            ]
    return calls


def _library_search(bench: Workbench, workload: Matmul, library: str) -> LibrarySearch:
    """Once for a workload, target and library version; that nothing works is remembered too."""
    target, database = bench.target, bench.database
    if (search := database.library_search(workload, target, library)) is None:
        working = _enter(bench, {call.name: call for call in algorithm_calls(workload)})
        search = LibrarySearch(_fastest_first(bench, working)[0].vendor if working else None, len(working))
        database.add_library_search(workload, target, library, search)
    return search
