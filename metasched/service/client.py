"""Talks to `metasched serve`, with the standard library alone."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from metasched.errors import InputError, TuningError
from metasched.integers import whole_number
from metasched.remote.connection import Connection, Json, RequestError, ServiceError, UnavailableError
from metasched.workload import Workload

__all__ = ["Client", "RequestError", "ServiceError", "UnavailableError"]

Workloads = Workload | Mapping[Any, int] | Iterable[Workload]
_WAIT_SECONDS = 30


class Client:
    """Jobs and records come as the server's dictionaries. `token` defaults to $METASCHED_TOKEN."""

    def __init__(self, url: str, token: str | None = None) -> None:
        self._connection = Connection(url, token)
        self.url = self._connection.url

    def __repr__(self) -> str:
        return f"Client({self.url!r})"

    def submit(self, workloads: Workloads, target: str = "auto", **settings: Any) -> Json:
        """Starts a job, or joins an equal one. `settings` are `trials`, `time`, `strategy` and the like."""
        listed = [workloads] if isinstance(workloads, Workload) else list(workloads)
        if wrong := [each for each in listed if getattr(each, "carries_code", True)]:
            raise InputError(
                f"a server tunes Matmul, GroupedMatmul and Experts workloads only, not {wrong[0]!r}"
            )
        counts = Counter(workloads if isinstance(workloads, Mapping) else listed)
        described = [each.describe(defaults=False) | {"count": count} for each, count in counts.items()]
        given = {name: value for name, value in settings.items() if value is not None}
        return self._connection.job(
            "POST", "/v1/jobs", body={"workloads": described, "target": target, **given}
        )

    def job(self, job_id: int) -> Json:
        return self._connection.job("GET", _job_path(job_id))

    def cancel(self, job_id: int) -> Json:
        """The trials that the job has stored are kept."""
        return self._connection.job("POST", f"{_job_path(job_id)}/cancel")

    def follow(self, job_id: int, patience: float = 300) -> Iterator[Json]:
        """The job now and after each change, to its end. It rides out `patience` seconds of an outage."""
        version, down_since = 0, None
        while True:
            try:
                job = self._connection.job(
                    "GET", _job_path(job_id), {"after": version, "wait": _WAIT_SECONDS}
                )
            except UnavailableError:
                down_since = down_since or time.monotonic()
                if time.monotonic() - down_since >= patience:
                    raise
                time.sleep(1)
                continue
            if job["version"] != version:
                yield job
            if job["state"] not in ("queued", "running"):
                return
            version, down_since = job["version"], None

    def wait(self, job_id: int, patience: float = 300) -> Json:
        """The job once it is done, failed or cancelled."""
        for job in self.follow(job_id, patience):
            last = job
        return last

    def tune(self, workloads: Workloads, target: str = "auto", **settings: Any) -> list[Json]:
        """Submits and waits. Returns what `metasched tune --json` prints."""
        job = self.wait(self.submit(workloads, target, **settings)["id"])
        if job["state"] != "done":
            raise TuningError(job["error"] or f"job {job['id']} was cancelled; its trials are kept")
        return list(job["results"])

    def jobs(self, state: str | None = None) -> Iterator[Json]:
        """Newest first, without their requests and results."""
        return self._connection.pages("/v1/jobs", {"state": state})

    def best(self, **filters: Any) -> Iterator[Json]:
        """One record for each workload and target. Filters: target, m, n, k, batch, dtype and the like."""
        return self._connection.pages("/v1/best", filters)

    def trials(self, **filters: Any) -> Iterator[Json]:
        """Every trial. Filters are those of `best`, `status` and `space`."""
        return self._connection.pages("/v1/trials", filters)

    def devices(self) -> list[Json]:
        return list(self._connection.pages("/v1/devices", {}))


def _job_path(job_id: int) -> str:
    return f"/v1/jobs/{whole_number('the id', job_id)}"
