"""The live report. Its page holds the table alone, and asks for changes and for an open row's details."""

import threading
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from pydantic import Field

from metasched.database import Database
from metasched.database.histories import (
    Results,
    Revision,
    all_results,
    results_by_key,
    results_since,
    revision,
)
from metasched.database.job_queue import MAX_ID, JobQueue
from metasched.report import live_page
from metasched.report.content import details_of, row_of
from metasched.report.extras import cached_source, local_roofline, roof_of, sources_of
from metasched.service.activity import Activity
from metasched.service.device_slots import this_machine
from metasched.tuning.roofline import Roofline

_PARTS = len(Revision._fields)
_Count = Annotated[int, Field(ge=0, le=MAX_ID)]
_BUSY = "it has to be compiled, which would disturb the job that is timing this CPU; open it again later"


def report_routes(database: Database, queue: JobQueue) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    working, machine, activity = threading.Lock(), this_machine(), Activity(queue)

    def find(key: str) -> Results:
        if (results := results_by_key(database, key)) is None:
            raise HTTPException(404, "the database holds no such workload; reload the page")
        return results

    def cpu_is_timed() -> bool:
        return any(each.job_id for each in queue.devices() if (each.machine, each.name) == (machine, "cpu"))

    @router.get("/")
    def page() -> HTMLResponse:
        return HTMLResponse(live_page(database))

    @router.get("/report")
    def page_by_name() -> RedirectResponse:
        return RedirectResponse("./")

    @router.get("/report/changes")
    def changes(since: Annotated[list[_Count], Query(min_length=_PARTS, max_length=_PARTS)]) -> JSONResponse:
        """The rows that have changed since this revision, or all of them with `whole`; and the jobs."""
        news = activity.now()  # first, so that a job is never shown as done without its result
        seen, now = Revision(*since), revision(database)
        changed = () if now == seen else results_since(database, seen)
        rows = list(map(row_of, all_results(database) if changed is None else changed))
        made = datetime.now(UTC).isoformat(timespec="seconds")
        return JSONResponse(news | {"revision": now, "made": made, "whole": changed is None, "rows": rows})

    @router.get("/report/{key}")
    def details(key: str) -> dict[str, Any]:
        results = find(key)
        return details_of(results) | {"row": row_of(results)}

    @router.get("/report/{key}/extras")
    def extras(key: str, record: int | None = None) -> dict[str, Any]:
        """What may take seconds. `record` is the winner that the page shows."""
        task = find(key).summary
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
