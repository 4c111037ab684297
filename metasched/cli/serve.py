"""`metasched serve`."""

import logging
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from metasched.cli import options as opt
from metasched.durations import parse_seconds
from metasched.errors import MetaschedError
from metasched.paths import default_database
from metasched.remote.access import TOKEN_VARIABLE
from metasched.service.settings import DEFAULT_PORT, Limits, Settings


def _limit(help_text: str) -> Any:
    return typer.Option(help=help_text, rich_help_panel="Limits")


def serve(
    host: Annotated[str, typer.Option(help="Any but a loopback address needs a token.")] = Settings.host,
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = DEFAULT_PORT,
    db: opt.Db = None,
    token: Annotated[
        str | None,
        typer.Option(
            envvar=TOKEN_VARIABLE, help="Clients must send it. Prefer the variable, which `ps` hides."
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Another name that clients know this server by; may be repeated.")
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(help="Tune on cpu, cuda:N or none; may be repeated. By default, on every device."),
    ] = None,
    all_gpus: Annotated[
        bool, typer.Option("--all-gpus", help="Give each job all GPUs of its model, instead of one.")
    ] = False,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Tune on this Ray cluster's devices instead: HOST:PORT or auto."
        ),
    ] = None,
    lease: Annotated[
        str, typer.Option(help="A silent server's jobs are taken back after this long.")
    ] = f"{Settings.lease_seconds}s",
    max_workloads: Annotated[int, _limit("In one job.")] = Limits.workloads,
    max_trials: Annotated[int, _limit("For one workload.")] = Limits.trials,
    max_queue: Annotated[int, _limit("Jobs that may wait.")] = Limits.queue,
    max_body: Annotated[int, _limit("Bytes in a request.")] = Limits.body_bytes,
    max_connections: Annotated[int, _limit("Open at once.")] = Settings.connections,
    request_timeout: Annotated[
        str, _limit("For a client to send a whole request.")
    ] = f"{Settings.request_seconds}s",
) -> None:
    """Take tuning jobs over HTTP, answer queries, and show the report."""
    settings = Settings(
        host=host,
        port=port,
        token=token and token.strip(),
        allowed_hosts=tuple(allow_host or ()),
        lease_seconds=parse_seconds("--lease", lease) or 0,
        limits=Limits(max_body, max_workloads, max_trials, max_queue),
        connections=max_connections,
        request_seconds=parse_seconds("--request-timeout", request_timeout) or 0,
    )
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise MetaschedError("the server needs the service extra; in a clone, pip install '.[service]'")

    from metasched.service import server
    from metasched.service.cluster_slots import cluster_slots
    from metasched.service.device_slots import local_slots

    logging.getLogger("metasched.service").setLevel(logging.INFO)
    if ray is None:
        slots = local_slots(target or (), all_gpus)
        server.serve(db or default_database(), lambda: slots, settings)
    else:
        with cluster_slots(ray, target or ()) as present:
            server.serve(db or default_database(), present, settings)
