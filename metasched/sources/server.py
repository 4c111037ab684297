"""`metasched serve` as a source of kernels. It sends decisions and races, and the kernels are built here."""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic, time
from typing import Any

from metasched.digests import digest
from metasched.errors import InputError, NotTunedError, summary
from metasched.hardware import resolve_target
from metasched.paths import cache_folder
from metasched.records import Record
from metasched.remote.connection import Connection, Json, RequestError, ServiceError, UnavailableError
from metasched.runtime.artifact import Artifact
from metasched.runtime.bundle import tuned_from_description
from metasched.runtime.source import Tuned, change_listeners, nearest
from metasched.target import Target
from metasched.whole_files import written_whole
from metasched.workers.builder_pool import build_record
from metasched.workload import KINDS, Workload

# A program waits this long for a silent server, and then uses the cache alone for a while.
_ANSWER_SECONDS, _RETRY_SECONDS = 10, 60
_PAGE = 200
# What the server is asked by. One answer then serves every M, dtype and layout of a weight.
_QUERY_FIELDS = ("kind", "n", "k")

log = logging.getLogger("metasched")
_outages: dict[str, tuple[float, str]] = {}  # by URL: when to ask again, and the cause
change_listeners.append(_outages.clear)


class ServerSource:
    """Every answer is saved in the cache folder, and stands in for the server while that is down."""

    read_only = False

    def __init__(self, url: str) -> None:
        self._connection = Connection(url, seconds=_ANSWER_SECONDS)
        self.name = self._connection.url

    def find(self, device: Target, workload: Workload | None = None, **filters: Any) -> list[Tuned]:
        if workload and workload.carries_code:
            raise NotTunedError(f"{workload} is code, which no server sends; use a database or a bundle")
        fields = (workload.describe() if workload else {}) | filters
        entries = self._current(device, {name: fields[name] for name in _QUERY_FIELDS if name in fields})
        found = [
            each
            for each in self._read(entries)
            if workload in (None, each.best.workload) and _matches(each.best.workload.describe(), filters)
        ]
        chosen = {id(record) for record in nearest([each.best for each in found], device)}
        return [each for each in found if id(each.best) in chosen]

    def listed(self, target: str | Target | None, **filters: Any) -> list[Tuned]:
        """As `Database.best_records` selects. It never uses the cache, so that no bundle is out of date."""
        if isinstance(target, str) and re.fullmatch(r"auto|cuda:[0-9]+", target.strip().lower()):
            target = resolve_target(target)  # these mean this machine's devices, and not the server's
        found = self._read(self._fetch({"target": target and str(target), **filters}))
        return [each for each in found if not isinstance(target, Target) or each.best.target == target]

    def artifact(self, record: Record, spaces: Iterable[Any] = ()) -> Artifact:
        return build_record(record, spaces)

    def why_not(self, device: Target) -> str | None:
        if (cause := self._outage()) and not _saved(self._folder(device), {}):
            return f"the cache has no kernel for this device, and {cause}"
        return None

    def tune(self, workload: Workload, device: Target, baseline: str | None) -> None:
        """Queues a job, and does not wait for it."""
        if cause := self._outage():
            raise UnavailableError(cause)
        # A CPU's kernels run on any number of threads, so any server with this model will do.
        target = f"cpu: {device.model}" if device.kind == "cpu" else str(device)
        request = {"workloads": [workload.describe(defaults=False)], "target": target, "baseline": baseline}
        job = self._connection.job("POST", "/v1/jobs", body=request)
        log.info("%s is job %d at %s; metasched.refresh() finds its result", workload, job["id"], self.name)

    def _outage(self) -> str | None:
        until, cause = _outages.get(self.name, (0.0, ""))
        return cause if monotonic() < until else None

    def _folder(self, device: Target) -> Path:
        return cache_folder() / "servers" / digest([self.name, device.kind, device.model, device.arch])

    def _current(self, device: Target, query: Json) -> list[Json]:
        if not self._outage():
            try:
                entries = self._fetch({"target": str(device), **query})
            except UnavailableError as error:
                _outages[self.name] = monotonic() + _RETRY_SECONDS, str(error)
                log.warning("using only the kernels in the cache: %s", error)
            else:
                _save(self._folder(device), query, entries)
                return entries
        return _saved(self._folder(device), query)

    def _fetch(self, query: Json) -> list[Json]:
        try:
            return list(self._connection.pages("/v1/kernels", query | {"limit": _PAGE}))
        except RequestError as error:
            if error.status == 404:
                remedy = "check the URL, or upgrade metasched on the server"
                raise ServiceError(f"{self.name} hands out no kernels; {remedy}", 404) from None
            raise

    def _read(self, entries: list[Json]) -> list[Tuned]:
        """A newer server may hold workloads that this release cannot read. They do not hide the others."""
        found = []
        for entry in entries:
            try:
                # Whatever a server sends, no program of its choosing is built here.
                if not KINDS[entry["workload"]["kind"]].carries_code:
                    found.append(tuned_from_description(entry))
            except (InputError, LookupError, TypeError, ValueError) as error:
                log.warning(
                    "ignoring a record of %s; upgrade metasched to read it: %s", self.name, summary(error)
                )
        return found


def _matches(description: Mapping[str, Any], fields: Mapping[str, Any]) -> bool:
    return all(description.get(name) == value for name, value in fields.items())


def _save(folder: Path, query: Json, entries: list[Json]) -> None:
    with suppress(OSError):  # without a cache, only outages are worse
        folder.mkdir(parents=True, exist_ok=True)
        with written_whole(folder / f"{digest(query)}.json") as file:
            file.write(json.dumps({"at": time(), "query": query, "entries": entries}).encode())


def _saved(folder: Path, query: Json) -> list[Json]:
    """From all the answers that are saved. Where two overlap, the later one holds."""
    answers = []
    for file in folder.glob("*.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):  # a damaged file is a missing one
            answer = json.loads(file.read_bytes())
            entries = [each for each in answer["entries"] if _matches(each["workload"], query)]
            answers.append((float(answer["at"]), dict(answer["query"]), entries))
    found: list[Json] = []
    for _, asked, entries in sorted(answers, key=lambda answer: answer[0]):
        found = [each for each in found if not _matches(each["workload"], asked)] + entries
    return found
