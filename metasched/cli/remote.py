"""`metasched tune --server`: the same search and the same output, from a server."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from itertools import chain
from typing import Any

from metasched.cli.outcome import print_outcome
from metasched.cli.output import note, print_json
from metasched.cli.progress import show_progress
from metasched.errors import TuningError
from metasched.records import Baseline, Record, Status
from metasched.remote.connection import Json
from metasched.service.client import Client
from metasched.target import Target
from metasched.tuning.results import ManyResults, Progress, TuneResult
from metasched.workload import Workload, workload_from_description


def tune_on_server(
    url: str,
    counts: Mapping[Workload, int],
    target: str,
    settings: Mapping[str, Any],
    json: bool,
    many: bool = False,
) -> None:
    """`settings` may hold `timeout` too. `many` asks for the table even for one workload."""
    client = Client(url)
    job = client.submit(counts, target, **settings)
    verb = "joined" if job["shared"] else "submitted"
    note(f"{verb} job {job['id']} at {client.url}; it runs when a device is free")
    try:
        job = _follow(client, job, counts, settings)
    except BaseException as error:
        if not isinstance(error, Exception):  # an interruption
            note(f"job {job['id']} goes on at the server; to stop it, POST /v1/jobs/{job['id']}/cancel")
        raise
    if job["results"] is not None:
        print_outcome(_outcome(job, counts), as_table=many, beside_json=json)
        if json:
            print_json(job["results"])
    if job["state"] != "done":
        raise TuningError(job["error"] or f"job {job['id']} was cancelled; its trials are kept")


def _follow(client: Client, job: Json, counts: Mapping[Workload, int], settings: Mapping[str, Any]) -> Json:
    budget = settings.get("trials") if settings.get("time") else job["request"]["trials"]
    updates = client.follow(job["id"])
    job = next(each for each in updates if each["state"] != "queued")
    if job["device"] is None:
        return job
    device, shown = Target.from_description(job["device"]), set[int]()
    title = f"{f'{len(counts)} workloads' if len(counts) > 1 else next(iter(counts))} on {device}"
    with show_progress(title, budget, name_workloads=len(counts) > 1) as show:
        for latest in chain([job], updates):
            for report in _reports(latest["progress"], device, shown) if latest["progress"] else ():
                show(report)
    return latest


def _baseline(sent: Json | None) -> Baseline | None:
    return Baseline(sent["name"], sent["seconds"]) if sent else None


def _record(sent: Json, workload: Workload, device: Target) -> Record:
    plain = ("id", "space", "decisions", "seconds", "error", "method", "strategy", "versions", "provisional")
    return Record(
        **{name: sent[name] for name in plain},
        workload=workload,
        target=device,
        status=Status(sent["status"]),
        created_at=datetime.fromisoformat(sent["created_at"]),
        trace="",
        baseline=_baseline(sent["baseline"]),
    )


def _reports(sent: Json, device: Target, shown: set[int]) -> Iterator[Progress]:
    """One for each trial that is not among those `shown`, and then the present state."""
    workload, baseline = workload_from_description(sent["workload"]), _baseline(sent["baseline"])
    now = Progress(workload, sent["phase"], sent["trials"], sent["failures"], sent["best_seconds"], baseline)
    for trial in sent["recent"]:
        if trial["id"] not in shown:
            shown.add(trial["id"])
            yield replace(now, trials=trial["number"], trial=_record(trial, workload, device))
    yield now


def _outcome(job: Json, counts: Mapping[Workload, int]) -> ManyResults:
    device = Target.from_description(job["device"])
    results: dict[Workload, TuneResult] = {}
    failures: dict[Workload, str] = {}
    for workload, sent in zip(counts, job["results"], strict=True):
        if sent["best"]:
            plain = {name: sent[name] for name in ("trials", "new_trials", "stopped_by", "elapsed")}
            results[workload] = TuneResult(
                workload, device, _record(sent["best"], workload, device), None, **plain
            )
        elif sent["error"] in (job["error"] or ""):  # the others were not reached in time
            failures[workload] = sent["error"]
    return ManyResults(dict(counts.items()), results, failures, job["elapsed"])
