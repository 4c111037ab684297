"""The jobs and the devices, as the live page shows them."""

import functools
from datetime import UTC, datetime, timedelta
from typing import Any

from metasched.database.job_queue import JobQueue
from metasched.database.job_records import JobRecord, State
from metasched.errors import InputError
from metasched.report.content import Json, shortened, target_name
from metasched.workload import workload_from_description

_MOST_RUNNING, _MOST_QUEUED, _MOST_ENDED = 100, 10, 3
_ENDED_SHOWN_FOR = timedelta(days=1)


class Activity:
    def __init__(self, queue: JobQueue) -> None:
        self._queue = queue
        self._request = functools.lru_cache(1024)(self._read_request)  # it may be large, and never changes

    def now(self) -> Json:
        queue, since = self._queue, datetime.now(UTC) - _ENDED_SHOWN_FOR

        def ended(*states: State) -> list[JobRecord]:
            found = [job for state in states for job in queue.newest(state, None, _MOST_ENDED)]
            recent = [job for job in found if job.finished_at and job.finished_at > since]
            return sorted(recent, key=lambda job: -job.id)[:_MOST_ENDED]

        # Read in the order of a job's life, so that one that moves on meanwhile is seen twice and not missed.
        queued, running = queue.waiting()[:_MOST_QUEUED], queue.newest(State.RUNNING, None, _MOST_RUNNING)
        jobs = {
            job.id: job
            for job in (*queued, *running, *ended(State.FAILED), *ended(State.DONE, State.CANCELLED))
        }
        order = [State.RUNNING, State.QUEUED, State.FAILED]
        shown = sorted(jobs.values(), key=lambda job: [*order, job.state].index(job.state))
        return {
            "jobs": [self._job(job) for job in shown],
            "counts": queue.counts(),
            "devices": [
                {
                    "host": each.host,
                    "name": each.name,
                    "target": target_name(each.target),
                    "job": each.job_id,
                    "unseen": each.unseen_seconds,
                }
                for each in queue.devices()
            ],
        }

    def _job(self, job: JobRecord) -> Json:
        progress = job.progress and {
            "workload": _name(job.progress["workload"]),
            "seconds": job.progress["best_seconds"],
            **{name: job.progress[name] for name in ("phase", "trials", "failures")},
        }
        return self._request(job.id) | {
            "id": job.id,
            "state": job.state,
            "cancelling": job.cancelling,
            "target": job.device.model if job.device else job.target,
            "elapsed": job.elapsed,
            "progress": progress,
            "error": job.error and shortened(job.error),
        }

    def _read_request(self, job_id: int) -> Json:
        job = self._queue.get(job_id)
        assert job is not None and job.request is not None
        workloads = job.request["workloads"]
        budget = {name: job.request.get(name) for name in ("trials", "time")}
        return {"first": _name(workloads[0]["workload"]), "workloads": len(workloads), **budget}


def _name(description: Any) -> str:
    try:
        return str(workload_from_description(description))
    except InputError:
        return "a workload of a newer release"  # from another server of this database
