"""Talks to `metasched serve`, with the standard library alone."""

import http.client
import json
import os
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from metasched.errors import InputError, MetaschedError, TuningError
from metasched.integers import whole_number
from metasched.service.settings import TOKEN_VARIABLE, checked_token, is_loopback
from metasched.workload import Matmul, Workload

__all__ = ["Client", "RequestError", "ServiceError", "UnavailableError"]

Json = dict[str, Any]
Workloads = Matmul | Mapping[Matmul, int] | Iterable[Matmul]
_WAIT_SECONDS = 30
_ANSWER_SECONDS = 90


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


class Client:
    """Jobs and records come as the server's dictionaries. `token` defaults to $METASCHED_TOKEN."""

    def __init__(self, url: str, token: str | None = None) -> None:
        self.url, host = _base_url(url)
        self._headers = {"Accept": "application/json", "Content-Type": "application/json"}
        if token := (token or os.environ.get(TOKEN_VARIABLE, "")).strip():
            self._headers["Authorization"] = f"Bearer {checked_token(token)}"
        proxies = urllib.request.ProxyHandler({} if is_loopback(host) else None)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)

    def __repr__(self) -> str:
        return f"Client({self.url!r})"

    def submit(self, workloads: Workloads, target: str = "auto", **settings: Any) -> Json:
        """Starts a job, or joins an equal one. `settings` are `trials`, `time`, `strategy` and the like."""
        listed = [workloads] if isinstance(workloads, Workload) else list(workloads)
        if wrong := [each for each in listed if getattr(each, "carries_code", True)]:
            raise InputError(f"a server tunes metasched.Matmul workloads only, not {wrong[0]!r}")
        counts = Counter(workloads if isinstance(workloads, Mapping) else listed)
        described = [each.describe(defaults=False) | {"count": count} for each, count in counts.items()]
        given = {name: value for name, value in settings.items() if value is not None}
        return self._object("POST", "/v1/jobs", body={"workloads": described, "target": target, **given})

    def job(self, job_id: int) -> Json:
        return self._object("GET", _job_path(job_id))

    def cancel(self, job_id: int) -> Json:
        """The trials that the job has stored are kept."""
        return self._object("POST", f"{_job_path(job_id)}/cancel")

    def follow(self, job_id: int, patience: float = 300) -> Iterator[Json]:
        """The job now and after each change, to its end. It rides out `patience` seconds of an outage."""
        version, down_since = 0, None
        while True:
            try:
                job = self._object("GET", _job_path(job_id), {"after": version, "wait": _WAIT_SECONDS})
            except UnavailableError:
                down_since = down_since or time.monotonic()
                if time.monotonic() - down_since >= patience:
                    raise
                time.sleep(1)
                continue
            if job["version"] != version:
                yield job
            if job["state"] not in ("queued", "running"):
                return
            version, down_since = job["version"], None

    def wait(self, job_id: int, patience: float = 300) -> Json:
        """The job once it is done, failed or cancelled."""
        for job in self.follow(job_id, patience):
            last = job
        return last

    def tune(self, workloads: Workloads, target: str = "auto", **settings: Any) -> list[Json]:
        """Submits and waits. Returns what `metasched tune --json` prints."""
        job = self.wait(self.submit(workloads, target, **settings)["id"])
        if job["state"] != "done":
            raise TuningError(job["error"] or f"job {job['id']} was cancelled; its trials are kept")
        return list(job["results"])

    def jobs(self, state: str | None = None) -> Iterator[Json]:
        """Newest first, without their requests and results."""
        return self._pages("/v1/jobs", {"state": state})

    def best(self, **filters: Any) -> Iterator[Json]:
        """One record for each workload and target. Filters: target, m, n, k, batch, dtype and the like."""
        return self._pages("/v1/best", filters)

    def trials(self, **filters: Any) -> Iterator[Json]:
        """Every trial. Filters are those of `best`, `status` and `space`."""
        return self._pages("/v1/trials", filters)

    def devices(self) -> list[Json]:
        return list(self._pages("/v1/devices", {}))

    def _pages(self, path: str, query: Json) -> Iterator[Json]:
        while True:
            page, link = self._request("GET", path, query, None, list)
            yield from page
            if not (following := re.search(r'<([^>]*)>; rel="next"', link)):
                return
            # Only its query: behind a proxy, a server may not know the address at which we reach it.
            query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(following[1]).query))

    def _object(self, method: str, path: str, query: Json | None = None, body: Json | None = None) -> Json:
        return dict(self._request(method, path, query or {}, body, dict)[0])

    def _request(self, method: str, path: str, query: Json, body: Json | None, form: type) -> tuple[Any, str]:
        given = urllib.parse.urlencode({name: value for name, value in query.items() if value is not None})
        data = None if body is None else json.dumps(body).encode()
        address = self.url + path + (given and f"?{given}")
        request = urllib.request.Request(address, data, self._headers, method=method)
        try:
            with self._opener.open(request, timeout=_ANSWER_SECONDS) as response:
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


def _job_path(job_id: int) -> str:
    return f"/v1/jobs/{whole_number('the id', job_id)}"


def _parsed(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        return None
