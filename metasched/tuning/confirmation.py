"""Checks stored trials that lack a verdict: those timed elsewhere, and those that a bad run failed."""

import logging
from collections.abc import Iterator
from concurrent.futures import wait
from time import monotonic

from metasched.blame import after_retry, disqualifies, is_build_fault, is_run_time_fault
from metasched.records import Measurement, Record, Status
from metasched.tuning.task import TuningTask

_CHECKED = {"cpu": 10, "cuda": 16}
log = logging.getLogger("metasched")


def confirm_fastest(task: TuningTask) -> None:
    """Checks and re-times the fastest few unverified trials, and more while no kernel is known to work."""
    workload, target, database = task.workload, task.target, task.database
    foreign, undecided = set[int](), set[int]()
    count = _CHECKED[target.kind]
    while found := database.unverified_trials(workload, target, count + len(foreign) + len(undecided)):
        if unknown := {record.id for record in found if not _has_space(task, record)} - foreign:
            foreign |= unknown
            continue
        chosen = [record for record in found if record.id not in foreign | undecided]
        for record, outcome in _checked(task, chosen):
            if outcome.status is Status.OK or disqualifies(outcome) or is_build_fault(outcome):
                database.confirm(record.id, outcome)
            else:
                undecided.add(record.id)
                log.warning("trial %d stays unverified: %s", record.id, outcome.error)
        # A limit that none of these could meet would stop the slower ones too.
        if all(record.id in undecided for record in chosen) or database.fastest_trials(workload, target, 1):
            break
    if foreign:
        log.warning("%s: trials of unknown spaces stay unverified; pass those in spaces=", workload)


def retry_failures(task: TuningTask, deadline: float) -> int:
    """Measures again the trials whose failure may not be their own. Returns how many of them work."""
    workload, target, database = task.workload, task.target, task.database
    records = [record for record in database.doubtful_trials(workload, target) if _has_space(task, record)]
    count, working = _CHECKED[target.kind], 0
    for first in range(0, len(records), count):
        for record, outcome in _checked(task, records[first : first + count]):
            working += database.amend(record.id, outcome).status is Status.OK
        if working and monotonic() >= deadline:
            break
    if working:
        log.info("%s: %d trials that had failed through no fault of their own work", workload, working)
    return working


def _has_space(task: TuningTask, record: Record) -> bool:
    """A kernel of an unknown space may be sound, and a later run may be given its space."""
    from metasched.spaces import SPACES

    return record.space in SPACES or record.space in task.own_spaces


def _checked(task: TuningTask, records: list[Record]) -> Iterator[tuple[Record, Measurement]]:
    builds = [task.build(record.space, record.decisions) for record in records]
    wait(builds)
    for record, build in zip(records, builds, strict=True):
        outcome = task.screen_built(build).result()
        if is_run_time_fault(outcome):
            outcome = after_retry(outcome, task.screen_built(build).result())
        yield record, outcome
