"""Chooses the records to export, and writes the folder whole or not at all."""

import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from metasched.database.store import Database, Location, opened
from metasched.errors import InputError, NotTunedError
from metasched.exporting.entries import Entry
from metasched.exporting.library import HEADER, LIBRARY, c_compiler, write_library
from metasched.hardware import host_cpu
from metasched.records import Record
from metasched.target import Target
from metasched.version import tool_versions
from metasched.workers.builder_pool import build_record
from metasched.workload import Workload, as_workload

if TYPE_CHECKING:
    from metasched.spaces import Space

MANIFEST_FORMAT = 1


def export(
    folder: str | os.PathLike[str],
    workloads: Iterable[Any] | None = None,
    target: str | Target | None = None,
    db: Database | Location = None,
    *,
    spaces: "Iterable[str | Space]" = (),
    **filters: Any,
) -> dict[str, Any]:
    """Writes the best generated kernels of one target to a new or empty folder, and returns the manifest.

    By default every tuned workload; `target` and `filters` are as in `Database.best_records`.
    """
    destination, spaces = Path(folder).absolute(), list(spaces)
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder; choose another, or remove it")
    c_compiler()
    records = _chosen(workloads, target, db, filters)
    entries = [Entry(workload, record, build_record(record, spaces)) for workload, record in records.items()]
    manifest = {
        "format": MANIFEST_FORMAT,
        "library": LIBRARY,
        "header": HEADER,
        "target": entries[0].record.target.identity(),
        "versions": tool_versions(),
        "kernels": [entry.describe() for entry in entries],
    }
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".metasched-") as scratch:
            (partial := Path(scratch, "export")).mkdir()
            write_library(entries, partial)
            (partial / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
            partial.rename(destination)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from error
    return manifest


def _chosen(
    workloads: Iterable[Any] | None,
    target: str | Target | None,
    db: Database | Location,
    filters: dict[str, Any],
) -> dict[Workload, Record]:
    records: list[Record] = []
    wanted = None if workloads is None else list(dict.fromkeys(map(as_workload, workloads)))
    if isinstance(db, Database) or Database.exists(db):
        with opened(db) as database:
            records = database.best_records(None, target, **filters)
    records = [record for record in records if wanted is None or record.workload in wanted]
    if len(targets := dict.fromkeys(record.target for record in records)) > 1:
        raise InputError(f"a library is for one target; choose among {'; '.join(map(str, targets))}")
    found = {record.workload: record for record in records}
    if missing := [workload for workload in wanted or () if workload not in found]:
        raise NotTunedError(f"no tuned kernel for {missing[0]}; run `metasched tune` first")
    if not found:
        raise NotTunedError("no tuned matmul or function matches; see `metasched db best`")
    if records[0].target.kind == "cpu" and records[0].target.arch != host_cpu().arch:
        raise InputError(f"CPU kernels are compiled for the machine at hand; export on {records[0].target}")
    return found
