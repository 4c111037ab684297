"""The live report. Its page holds the table alone, and asks for a workload's details when they are opened."""

import threading
from typing import Any

from fastapi import APIRouter, HTTPException
from fastapi.responses import HTMLResponse, RedirectResponse

from metasched.database import Database
from metasched.database.histories import find_task
from metasched.database.job_queue import JobQueue
from metasched.database.tasks import StoredTask
from metasched.report import live_page
from metasched.report.content import details_of
from metasched.report.extras import cached_source, local_roofline, roof_of, sources_of
from metasched.service.device_slots import this_machine
from metasched.tuning.roofline import Roofline

_BUSY = "it has to be compiled, which would disturb the job that is timing this CPU; open it again later"


def report_routes(database: Database, queue: JobQueue) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    working, machine = threading.Lock(), this_machine()

    def find(key: str) -> StoredTask:
        if (task := find_task(database, key)) is None:
            raise HTTPException(404, "the database holds no such workload; reload the page")
        return task

    def cpu_is_timed() -> bool:
        return any(each.job_id for each in queue.devices() if (each.machine, each.name) == (machine, "cpu"))

    @router.get("/")
    def page() -> HTMLResponse:
        return HTMLResponse(live_page(database))

    @router.get("/report")
    def page_by_name() -> RedirectResponse:
        return RedirectResponse("./")

    @router.get("/report/{key}")
    def details(key: str) -> dict[str, Any]:
        task = find(key)
        return details_of(database, task.workload, task.target, database.best(task.workload, task.target))

    @router.get("/report/{key}/extras")
    def extras(key: str, record: int | None = None) -> dict[str, Any]:
        """What may take seconds. `record` is the winner that the page shows."""
        task = find(key)
        winner = None if record is None else database.trial(record)
        source, roofline = winner and cached_source(winner), Roofline.known(task.target)
        if (winner and not source) or not roofline:
            with working:
                if not cpu_is_timed():
                    source = source or (winner and sources_of([winner])[0])
                    roofline = local_roofline(task.target)
        return {
            "source": source or {"absent": _BUSY},
            "roof": roof_of(task.workload, task.target, roofline),
        }

    return router
