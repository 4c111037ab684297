"""Built kernels in one zip file, with the results that choose among them. docs/bundles.md has the format."""

import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from metasched.errors import BundleError, summary
from metasched.records import Baseline, Race, RaceEntry, Record, Role, Status, VendorCall, digest
from metasched.runtime.artifact import Artifact
from metasched.runtime.source import Tuned, nearest, runs_on
from metasched.target import Target
from metasched.version import VERSION
from metasched.workload import Workload, workload_from_description

FORMAT = 1
MANIFEST = "manifest.json"

Json = dict[str, Any]


def kernel_id(record: Record) -> str:
    workload = record.workload.describe(defaults=False)
    return digest([workload, record.target.identity(), record.space, dict(record.decisions)])


def write_bundle(file: IO[bytes], entries: Sequence[Tuned], artifacts: Mapping[str, Artifact]) -> Json:
    """`artifacts` are keyed by `kernel_id`. Returns the manifest."""
    # Compressed first, so that a reader can verify every kernel and unpack only those that it calls.
    packed = {key: zlib.compress(artifact.to_bytes()) for key, artifact in artifacts.items()}
    content = {
        "format": FORMAT,
        "metasched": VERSION,
        "entries": [describe_tuned(each) for each in entries],
        "kernels": {key: hashlib.sha256(data).hexdigest() for key, data in packed.items()},
    }
    manifest = content | {"checksum": digest(content)}
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MANIFEST), json.dumps(manifest), zipfile.ZIP_DEFLATED)
        for key, data in packed.items():
            archive.writestr(zipfile.ZipInfo(f"kernels/{key}"), data)
    return manifest


class Bundle:
    """It is read whole and verified when it is opened, so the file may be replaced while a program runs."""

    read_only = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.path.abspath(os.path.expanduser(path))
        try:
            content = Path(self.name).read_bytes()
        except OSError as error:
            raise BundleError(f"cannot read the bundle {self.name}: {error.strerror}") from error
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                self._read(archive)
        except BundleError:
            raise
        except Exception as error:  # a damaged archive can raise nearly anything
            raise self._damaged(summary(error, 200)) from error

    def _damaged(self, cause: str) -> BundleError:
        return BundleError(
            f"the bundle {self.name} is damaged ({cause}); copy it again, or run `metasched bundle`"
        )

    def _read(self, archive: zipfile.ZipFile) -> None:
        if MANIFEST not in archive.namelist():
            raise BundleError(f"{self.name} has no {MANIFEST}, so it is damaged or is no bundle of kernels")
        manifest = json.loads(archive.read(MANIFEST))
        if manifest["format"] > FORMAT:
            raise BundleError(
                f"the bundle {self.name} has the newer format {manifest['format']}, and this release reads "
                f"format {FORMAT}; upgrade metasched"
            )
        if manifest.pop("checksum") != digest(manifest):
            raise self._damaged("its manifest fails its checksum")
        self._entries: list[Json] = manifest["entries"]
        self._kernels = {key: archive.read(f"kernels/{key}") for key in manifest["kernels"]}
        for key, checksum in manifest["kernels"].items():
            if hashlib.sha256(self._kernels[key]).hexdigest() != checksum:
                raise self._damaged("a kernel fails its checksum")

    def __repr__(self) -> str:
        return f"Bundle({self.name!r})"

    @property
    def targets(self) -> list[Target]:
        return list(dict.fromkeys(Target.from_description(each["target"]) for each in self._entries))

    def find(self, device: Target, workload: Workload | None = None, **filters: Any) -> list[Tuned]:
        wanted = workload.describe(defaults=False) if workload else None
        found = [
            tuned_from_description(each)
            for each in self._entries
            if wanted in (None, each["workload"]) and filters.items() <= each["workload"].items()
        ]
        chosen = {id(record) for record in nearest([each.best for each in found], device)}
        return [each for each in found if id(each.best) in chosen]

    def artifact(self, record: Record, spaces: Iterable[Any] = ()) -> Artifact:
        return Artifact.from_bytes(zlib.decompress(self._kernels[kernel_id(record)]))

    def why_not(self, device: Target) -> str | None:
        if any(runs_on(target, device) for target in self.targets):
            return None
        return (
            f"the bundle {self.name} is for {'; '.join(map(str, self.targets))}, and not for {device}; "
            "tune and bundle on this model of device"
        )

    def tune(self, workload: Workload, device: Target, baseline: str | None) -> None:
        raise BundleError(f"{self.name} is a bundle, which takes no new kernels; tune with a database")


_PLAIN_FIELDS = ("id", "space", "decisions", "seconds", "method", "strategy", "versions", "provisional")
_RECORD_FIELDS = (*_PLAIN_FIELDS, "baseline", "created_at")


def describe_tuned(tuned: Tuned) -> Json:
    records = [each.to_json() for each in (tuned.best, *tuned.others.values())]
    described = {
        "workload": tuned.best.workload.describe(defaults=False),
        "target": tuned.best.target.describe(),
        "records": [{name: each[name] for name in _RECORD_FIELDS} for each in records],
        "race": tuned.race and asdict(tuned.race),
    }
    as_it_is_read: Json = json.loads(
        json.dumps(described)
    )  # the checksum must not depend on the type of a key
    return as_it_is_read


def tuned_from_description(entry: Json) -> Tuned:
    workload, target = workload_from_description(entry["workload"]), Target.from_description(entry["target"])
    best, *others = (
        Record(
            workload=workload,
            target=target,
            status=Status.OK,
            error=None,
            trace="",
            created_at=datetime.fromisoformat(each["created_at"]),
            baseline=each["baseline"] and Baseline(**each["baseline"]),
            **{name: each[name] for name in _PLAIN_FIELDS},
        )
        for each in entry["records"]
    )
    if race := entry["race"]:
        race = Race(**race | {"entries": tuple(map(_race_entry, race["entries"]))})
    return Tuned(best, race, {each.id: each for each in others})


def _race_entry(stored: Json) -> RaceEntry:
    fields: Json = stored | {"seconds_by_m": {int(m): each for m, each in stored["seconds_by_m"].items()}}
    if call := stored["vendor"]:
        fields["vendor"] = VendorCall(call["name"], Role(call["role"]), call["options"])
    return RaceEntry(**fields)
