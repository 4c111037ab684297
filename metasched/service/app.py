"""The routes put together, with their errors, health and metrics."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from metasched.database import Database
from metasched.database.job_queue import JobQueue, QueueFullError
from metasched.errors import DatabaseError, InputError, MetaschedError, summary
from metasched.service.guard import Guard, refusal
from metasched.service.job_routes import job_routes
from metasched.service.metrics import Metrics
from metasched.service.models import SERVED, Problem
from metasched.service.record_routes import record_routes
from metasched.service.report_routes import report_routes
from metasched.service.settings import Settings
from metasched.service.watch import JobWatch
from metasched.version import VERSION

_ERRORS_SHOWN = 3


def create_app(
    database: Database,
    queue: JobQueue,
    watch: JobWatch,
    metrics: Metrics,
    settings: Settings,
    submitted: Callable[[], None],
) -> ASGIApp:
    app = FastAPI(
        title="metasched",
        summary="Tunes matmuls on the devices of all servers that share its database.",
        version=VERSION,
        # FastAPI's viewers would load their scripts from another site.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        responses={
            "4XX": {"model": Problem, "description": "The request is refused"},
            503: {"model": Problem, "description": "The database is unavailable"},
        },
        exception_handlers={MetaschedError: _explain, RequestValidationError: _explain_invalid},
    )
    # The guard checks the token. This only puts it into the OpenAPI description.
    secured = [Depends(HTTPBearer(auto_error=False))] if settings.token else []
    known = [*secured, Depends(_refuse_unknown_parameters)]
    app.include_router(job_routes(queue, watch, settings.limits, submitted), dependencies=known)
    app.include_router(record_routes(database), dependencies=known)
    app.include_router(report_routes(database, queue))

    @app.get("/docs", include_in_schema=False)
    def description() -> RedirectResponse:
        return RedirectResponse("openapi.json")

    @app.get("/health", tags=["monitoring"])
    def health() -> dict[str, str]:
        """Needs no token."""
        try:
            queue.versions([0])
        except DatabaseError:
            raise DatabaseError("the database does not answer") from None  # strangers are not told its name
        return {"status": "ok"}

    @app.get("/metrics", tags=["monitoring"], response_class=Response, dependencies=secured)
    def prometheus_metrics() -> Response:
        return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    return _timed(Guard(app, settings), metrics)


async def _refuse_unknown_parameters(request: Request) -> None:
    """A misspelt filter would otherwise select everything."""
    operation = request.app.openapi()["paths"][request.scope["route"].path][request.method.lower()]
    known = [each["name"] for each in operation.get("parameters", ()) if each["in"] == "query"]
    for name in request.query_params:
        if name not in known:
            raise InputError(
                f"unknown parameter {name[:40]!r}; this route takes {', '.join(known) or 'none'}"
            )


async def _explain(_: Request, error: MetaschedError) -> Response:
    if isinstance(error, DatabaseError | QueueFullError):
        return refusal(503 if isinstance(error, DatabaseError) else 429, summary(error), {"Retry-After": "5"})
    return refusal(422 if isinstance(error, InputError) else 500, summary(error))


async def _explain_invalid(request: Request, error: RequestValidationError) -> Response:
    def line(fault: Any) -> str:
        if fault["type"] == "json_invalid":
            return f"the body is not JSON: {fault['ctx']['error']} at character {fault['loc'][-1]}"
        path = (part for part in fault["loc"][1:] if part not in SERVED.values())  # a class is no field
        place = ".".join(str(part)[:40] for part in path) or "the body"
        unknown = fault["type"] == "extra_forbidden"
        return f"{place}: {'unknown field; see /openapi.json' if unknown else fault['msg']}"

    if isinstance(error.body, bytes) and "json" not in request.headers.get("content-type", ""):
        return refusal(415, "send JSON, with the header `Content-Type: application/json`")
    return refusal(422, "; ".join(map(line, error.errors()[:_ERRORS_SHOWN])))


def _timed(app: ASGIApp, metrics: Metrics) -> ASGIApp:
    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        start = monotonic()

        async def observe(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The route's pattern, because each distinct label is kept for ever.
                route = getattr(scope.get("route"), "path", "other")
                metrics.requests.labels(route, message["status"]).observe(monotonic() - start)
            await send(message)

        await app(scope, receive, observe)

    return call
