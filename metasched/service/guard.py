"""What a request must pass before any route sees it: its host, its origin, its token and its size."""

import asyncio
import base64
import hmac
import json
import socket
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from metasched.remote.access import TOKEN_VARIABLE, is_loopback
from metasched.service.settings import Settings

_OPEN_PATHS = ("/health",)  # load balancers have no token
_PAGE_PATHS = ("/", "/report")
_ANSWER_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-store",
}
# A client that is still sending would see a reset instead of our refusal.
_DRAINED_BODIES, _DRAIN_SECONDS = 16, 2


def refusal(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, because the detail may quote text that UTF-8 cannot encode."""
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._token, self._most_bytes = app, settings.token, settings.limits.body_bytes
        own = [] if is_loopback(settings.host) else [settings.host, socket.gethostname()]
        self._hosts = {name.lower().strip("[]") for name in (*settings.allowed_hosts, *own)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_ANSWER_HEADERS)
            await send(message)

        headers = Headers(scope=scope)
        refused = self._foreign(scope, headers) or self._unauthorised(scope, headers)
        declared = int(headers.get("content-length", 0))
        body = None if refused or declared > self._most_bytes else await self._read(receive)
        if body is None:
            too_large = refusal(413, f"a request may have {self._most_bytes} bytes; send fewer workloads")
            await self._refuse(refused or too_large, receive, answer, drain="expect" not in headers)
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, answer)

    def _foreign(self, scope: Scope, headers: Headers) -> Response | None:
        """A web page can reach this port from a user's browser, and rebind its own name to our address."""
        authority = headers.get("host", "").lower()
        try:
            host = urlsplit(f"//{authority}").hostname or ""
        except ValueError:
            host = ""
        reached_at = (scope.get("server") or [None])[0]
        if (
            not host
            or "@" in authority
            or not (is_loopback(host) or host == reached_at or host in self._hosts)
        ):
            return refusal(403, f"this server does not answer as {host!r}; start it with --allow-host NAME")
        ours = (f"http://{authority}", f"https://{authority}")
        follows_link = scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
        from_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not follows_link
        if from_elsewhere or headers.get("origin", ours[0]).lower() not in ours:
            return refusal(403, "requests from pages of other origins are refused")
        return None

    def _unauthorised(self, scope: Scope, headers: Headers) -> Response | None:
        if self._token is None or scope["path"] in _OPEN_PATHS:
            return None
        if hmac.compare_digest(_presented_token(headers.get("authorization", "")), self._token.encode()):
            return None
        # A browser can only be asked for a password.
        challenge = 'Basic realm="metasched"' if scope["path"] in _PAGE_PATHS else "Bearer"
        remedy = f"set ${TOKEN_VARIABLE}, send it as `Authorization: Bearer`, or give it as the password"
        return refusal(401, f"the token is missing or wrong; {remedy}", {"WWW-Authenticate": challenge})

    async def _read(self, receive: Receive) -> bytes | None:
        """None if it is too long, which a body in chunks does not announce, or if it was cut off."""
        body, more = bytearray(), True
        while more:
            message = await receive()
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > self._most_bytes or message["type"] == "http.disconnect":
                return None
        return bytes(body)

    async def _refuse(self, response: Response, receive: Receive, send: Send, drain: bool) -> None:
        await send(
            {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        )
        await send({"type": "http.response.body", "body": response.body, "more_body": True})
        allowance = _DRAINED_BODIES * self._most_bytes * drain
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while allowance > 0 and (message := await receive()).get("more_body"):
                    allowance -= len(message["body"])
        await send({"type": "http.response.body"})


def _presented_token(authorization: str) -> bytes:
    scheme, _, credentials = authorization.strip().partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except ValueError:
            return b""
    return credentials.strip().encode() if scheme.lower() == "bearer" else b""
