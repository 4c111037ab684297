"""Trials that were timed elsewhere count only once they have passed our own checks."""

import logging
from concurrent.futures import wait

from metasched.records import Record
from metasched.tuning.workbench import Workbench

_CHECKED = {"cpu": 10, "cuda": 16}
log = logging.getLogger("metasched")


def confirm_fastest(bench: Workbench) -> None:
    """Checks and re-times the fastest few, and more while no kernel is known to work."""
    workload, target, database = bench.workload, bench.target, bench.database
    skipped: set[int] = set()
    while found := database.unverified_trials(workload, target, _CHECKED[target.kind] + len(skipped)):
        from metasched.spaces import SPACES

        # Such a kernel may be sound, and a later run may be given its space.
        if foreign := {r.id for r in found if r.space not in (*SPACES, *bench.own_spaces)} - skipped:
            skipped |= foreign
            continue
        chosen = [record for record in found if record.id not in skipped]
        _confirm(bench, chosen)
        if not chosen or database.fastest_trials(workload, target, 1):
            break
    if skipped:
        log.warning("%s: trials of unknown spaces stay unverified; pass those in spaces=", workload)


def _confirm(bench: Workbench, records: list[Record]) -> None:
    builds = [bench.build(record.space, record.decisions) for record in records]
    wait(builds)
    for record, build in zip(records, builds, strict=True):
        bench.database.confirm(record.id, bench.screen_built(build).result())
