"""Requests to `metasched serve`, and the errors that they end in."""

import http.client
import json
import os
import re
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from typing import Any

from metasched.errors import InputError, MetaschedError
from metasched.remote.access import TOKEN_VARIABLE, checked_token, is_loopback

Json = dict[str, Any]


class ServiceError(MetaschedError):
    """The server refused or did not answer. `status` is the HTTP status, if there was one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RequestError(ServiceError, InputError):
    """The request or its token is at fault."""

    exit_code = 2


class UnavailableError(ServiceError):
    """The server or its database is down, perhaps not for long."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the token elsewhere."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Connection:
    """It keeps no socket between requests. `seconds` is how long the server may stay silent in one."""

    def __init__(self, url: str, token: str | None = None, seconds: float = 90) -> None:
        self._seconds = seconds
        self.url, host = _base_url(url)
        self._headers = {"Accept": "application/json", "Content-Type": "application/json"}
        if token := (token or os.environ.get(TOKEN_VARIABLE, "")).strip():
            self._headers["Authorization"] = f"Bearer {checked_token(token)}"
        proxies = urllib.request.ProxyHandler({} if is_loopback(host) else None)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)

    def pages(self, path: str, query: Json) -> Iterator[Json]:
        while True:
            page, link = self._request("GET", path, query, None, list)
            yield from page
            if not (following := re.search(r'<([^>]*)>; rel="next"', link)):
                return
            # Only its query: behind a proxy, a server may not know the address at which we reach it.
            query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(following[1]).query))

    def job(self, method: str, path: str, query: Json | None = None, body: Json | None = None) -> Json:
        return dict(self._request(method, path, query or {}, body, dict)[0])

    def _request(self, method: str, path: str, query: Json, body: Json | None, form: type) -> tuple[Any, str]:
        given = urllib.parse.urlencode({name: value for name, value in query.items() if value is not None})
        data = None if body is None else json.dumps(body).encode()
        address = self.url + path + (given and f"?{given}")
        request = urllib.request.Request(address, data, self._headers, method=method)
        try:
            with self._opener.open(request, timeout=self._seconds) as response:
                answer, link = _parsed(response.read()), response.headers.get("Link", "")
        except urllib.error.HTTPError as error:
            with error:
                raise self._refusal(error.code, _parsed(error.read())) from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise UnavailableError(f"{self.url} does not answer ({cause}); is the server running?") from None
        if not isinstance(answer, form) or (isinstance(answer, dict) and "version" not in answer):
            raise ServiceError(f"{self.url} does not answer as `metasched serve` does; check the URL")
        return answer, link

    def _refusal(self, status: int, answer: Any) -> ServiceError:
        detail = answer.get("detail") if isinstance(answer, dict) else None
        message = f"{self.url} answered {status}: {detail or 'check the URL'}"
        if status in (502, 503, 504):
            return UnavailableError(message, status)
        return (RequestError if 400 <= status < 500 and status != 429 else ServiceError)(message, status)


def _base_url(url: str) -> tuple[str, str]:
    """With its host. No message quotes the URL, which may hold a password."""
    text = url.strip() if "://" in url else f"http://{url.strip()}"
    try:
        parts = urllib.parse.urlsplit(text)
        usable = parts.scheme in ("http", "https") and parts.port != 0 and not (parts.query or parts.fragment)
    except ValueError:
        usable = False
    if not (usable and parts.hostname and re.fullmatch(r"[!-~]+", text)):
        raise InputError("cannot read the server's URL; write http://host:port")
    if "@" in parts.netloc:
        raise InputError(f"a server's URL takes no user or password; put the token in ${TOKEN_VARIABLE}")
    return text.rstrip("/"), parts.hostname


def _parsed(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        return None
