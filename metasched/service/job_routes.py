"""Submitting, listing, following and cancelling jobs."""

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from starlette.concurrency import run_in_threadpool

from metasched.database.job_queue import MAX_ID, JobQueue
from metasched.database.job_records import JobRecord, State
from metasched.service.device_slots import answers_to, known_target
from metasched.service.models import Device, Job, JobRequest, Problem, SubmittedJob
from metasched.service.paging import Paged
from metasched.service.settings import Limits
from metasched.service.watch import JobWatch
from metasched.tuning.options import AUTO, REPLAY_TRACE, evolution_wins

_LONGEST_WAIT_SECONDS = 60
_CANCEL_SECONDS = 5


def job_routes(queue: JobQueue, watch: JobWatch, limits: Limits, submitted: Callable[[], None]) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["jobs"])

    async def find(job_id: int) -> JobRecord:
        if not (0 < job_id <= MAX_ID and (job := await run_in_threadpool(queue.get, job_id))):
            raise HTTPException(404, f"there is no job {job_id}; GET /v1/jobs lists them")
        return job

    @router.post("/jobs", status_code=202, responses={429: {"model": Problem, "description": "Queue full"}})
    def submit_job(request: JobRequest, response: Response) -> SubmittedJob:
        """Queues a job, or returns the unfinished job of an equal request."""
        work, devices = request.normalised(limits), queue.devices()
        target = known_target(request.target, devices)
        guided = any(evolution_wins(each.target) for each in devices if answers_to(each, target))
        if work["strategy"] == AUTO and not guided:
            work["strategy"] = REPLAY_TRACE  # so that it equals a request that says so
        job, shared = queue.submit(target, work, limits.queue)
        submitted()
        response.headers["Location"] = f"/v1/jobs/{job.id}"
        return SubmittedJob.of(job, shared=shared)

    @router.get("/jobs")
    def list_jobs(page: Paged, state: State | None = None) -> list[Job]:
        """Newest first."""
        return [Job.of(job) for job in page.of(partial(queue.newest, state))]

    @router.get("/jobs/{job_id}")
    async def get_job(
        job_id: int,
        wait: Annotated[float, Query(ge=0, le=_LONGEST_WAIT_SECONDS, description="Seconds.")] = 0,
        after: Annotated[int | None, Query(ge=0, description="A `version`; by default the present.")] = None,
    ) -> Job:
        """With `wait`, the answer comes once the job is past the version `after` or has ended."""
        job = await find(job_id)
        if wait and not job.state.final and (after is None or job.version <= after):
            await watch.changed(job_id, job.version, wait)
            job = await find(job_id)
        return Job.of(job)

    @router.post("/jobs/{job_id}/cancel")
    async def cancel_job(job_id: int) -> Job:
        """Answers once the job has stopped, or after 5 s with `cancelling`. Its trials are kept."""
        await find(job_id)
        await run_in_threadpool(queue.cancel, job_id)
        end = monotonic() + _CANCEL_SECONDS
        while not (job := await find(job_id)).state.final and monotonic() < end and not watch.closed:
            await watch.changed(job_id, job.version, end - monotonic())
        return Job.of(job)

    @router.get("/devices")
    def list_devices() -> list[Device]:
        """Those of all the servers of this database."""
        return [Device.of(device) for device in queue.devices()]

    @router.get("/limits")
    def get_limits() -> Limits:
        return limits

    return router
