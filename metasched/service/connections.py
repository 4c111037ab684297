"""Accepts connections up to a limit, and drops the clients that stall.

uvicorn does neither: it waits for a request for ever, and accepts until the process has no descriptor left.
"""

import asyncio
import json
import logging
import resource
import socket
from contextlib import suppress
from time import monotonic

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from metasched.service.settings import Settings

_SWEEP_SECONDS = 0.5
_GRACE_SECONDS = 0.1  # for a new connection's request to arrive and be read, even at the limit
# For the process itself and its jobs' pipes. Each request may need one more, for the database.
_SPARE_DESCRIPTORS = 64
_DETAIL = json.dumps({"detail": "the server has all the connections that it may have; try again shortly"})
_BUSY = (
    "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 5\r\n"
    f"Connection: close\r\nContent-Length: {len(_DETAIL)}\r\n\r\n{_DETAIL}"
).encode()
log = logging.getLogger("metasched.service")


class _Connection(H11Protocol):
    waiting_since = 0.0  # for its client to send a request, or to read more of an answer
    _unsent = 0

    @property
    def is_served(self) -> bool:
        """Its request is whole, and the next step is ours."""
        cycle, unsent = self.cycle, self.transport.get_write_buffer_size()
        return cycle is not None and not (cycle.more_body or cycle.response_complete or unsent)

    def on_response_complete(self) -> None:
        self.waiting_since = monotonic()
        super().on_response_complete()

    def seconds_stalled(self) -> float:
        """Bytes of a request do not count as progress, or a client could drip them for ever."""
        unsent = self.transport.get_write_buffer_size()
        if self.is_served or unsent < self._unsent:
            self.waiting_since = monotonic()
        self._unsent = unsent
        return monotonic() - self.waiting_since


class Connections:
    def __init__(self, config: uvicorn.Config, state: ServerState, settings: Settings) -> None:
        self._config, self._state, self._request_seconds = config, state, settings.request_seconds
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = min(settings.connections, max(1, (descriptors - _SPARE_DESCRIPTORS) // 2))
        if self._most < settings.connections:
            log.info("taking %d connections at once, as `ulimit -n` is %d", self._most, descriptors)

    async def serve(self, listener: socket.socket) -> None:
        """Until it is cancelled."""
        await asyncio.gather(self._accept(listener), self._drop_stalled())

    def _open(self) -> list[_Connection]:
        return [each for each in self._state.connections if isinstance(each, _Connection)]

    def _new(self) -> _Connection:
        connection = _Connection(self._config, self._state, {})
        connection.waiting_since = monotonic()
        return connection

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
                if await self._make_room():
                    await loop.connect_accepted_socket(self._new, client)
                else:
                    with client, suppress(OSError):
                        client.send(_BUSY)
                    await asyncio.sleep(0)  # a stream of refusals must not hold up the answers
            except OSError as error:
                log.warning("cannot accept a connection: %s", error.strerror)
                await asyncio.sleep(_SWEEP_SECONDS)

    async def _make_room(self) -> bool:
        """At the limit, the client that has kept us waiting longest gives way. False if none does."""
        while len(self._state.connections) >= self._most:
            if not (waiting := [each for each in self._open() if not each.is_served]):
                return False
            longest = min(waiting, key=lambda each: each.waiting_since)
            if (grace := longest.waiting_since + _GRACE_SECONDS - monotonic()) <= 0:
                longest.transport.abort()
            await asyncio.sleep(max(grace, 0))
        return True

    async def _drop_stalled(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for connection in self._open():
                if connection.seconds_stalled() > self._request_seconds:
                    connection.transport.abort()
