"""`metasched serve`: the routes, and beside them the dispatcher of jobs."""

import asyncio
import logging
import socket

import uvicorn

from metasched.database import Database
from metasched.database.job_queue import JobQueue
from metasched.errors import InputError
from metasched.service.app import create_app
from metasched.service.connections import Connections
from metasched.service.device_slots import DeviceSlots
from metasched.service.dispatcher import Dispatcher
from metasched.service.metrics import Metrics
from metasched.service.settings import Settings
from metasched.service.watch import JobWatch

_SHUTDOWN_SECONDS = 5
_BACKLOG = 2048  # connections that the kernel holds until we accept them
log = logging.getLogger("metasched.service")


class _Server(uvicorn.Server):
    """It is given no socket to listen on, because uvicorn would accept connections without bound."""

    def __init__(
        self, config: uvicorn.Config, listener: socket.socket, settings: Settings, watch: JobWatch
    ) -> None:
        super().__init__(config)
        self._listener, self._watch = listener, watch
        self._connections = Connections(config, self.server_state, settings)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._accepting = asyncio.create_task(self._connections.serve(self._listener))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._watch.close()  # or it would wait for every follower's time to run out
        await super().shutdown([self._listener])


def serve(location: str, slots: DeviceSlots, settings: Settings) -> None:
    """Until a signal ends it."""
    # No patience: in an outage, requests get their answer at once, and jobs have their leases.
    with _listen(settings.host, settings.port) as listener, Database(location, patience=0) as database:
        if database.name == ":memory:":
            raise InputError("jobs run in processes of their own, so --db must be a file or a server")
        queue = JobQueue(database)
        metrics, watch = Metrics(queue), JobWatch(queue)
        dispatcher = Dispatcher(queue, location, slots, settings.lease_seconds, metrics)
        config = uvicorn.Config(
            create_app(database, queue, watch, metrics, settings, dispatcher.wake),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        server = _Server(config, listener, settings, watch)
        dispatcher.start()
        try:
            host, port = listener.getsockname()[:2]
            log.info("serving %s on http://%s:%d", database.name, f"[{host}]" if ":" in host else host, port)
            server.run()
        finally:
            dispatcher.stop()


def _listen(host: str, port: int) -> socket.socket:
    # Whatever the resolver would make of it, `localhost` has been let off a token.
    address = "127.0.0.1" if host.lower() == "localhost" else host.strip("[]")
    try:
        listener = socket.create_server(
            (address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET, backlog=_BACKLOG
        )
    except (OSError, TypeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        cause = cause.partition(" (while")[0]
        raise InputError(
            f"cannot listen on {host}:{port}: {cause}; choose another --host or --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
