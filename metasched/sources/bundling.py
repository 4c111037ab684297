"""Builds the winners of a database, and writes them as a bundle."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from metasched.database.store import Database, Location, opened
from metasched.errors import BuildError, InputError, NotTunedError
from metasched.hardware import host_cpu, usable_cpus
from metasched.paths import default_database, is_bundle, is_server
from metasched.records import Record
from metasched.runtime.bundle import kernel_id, write_bundle
from metasched.runtime.source import Tuned, runs_on
from metasched.sources.choosing import parts_with
from metasched.sources.database import tuned_of
from metasched.sources.loading import generated_baseline
from metasched.sources.server import ServerSource
from metasched.target import Target
from metasched.whole_files import written_whole
from metasched.workers.builder_pool import BuilderPool, space_of
from metasched.workload import Workload, as_workload

_MOST_BUILDERS = 16
log = logging.getLogger("metasched")


def bundle(
    file: str | os.PathLike[str],
    workloads: Iterable[Any] | None = None,
    target: str | Target | Iterable[str | Target] | None = None,
    db: Database | Location = None,
    *,
    spaces: Iterable[Any] = (),
    **filters: Any,
) -> list[Record]:
    """Writes the best kernels to a file that `db=` takes, and returns their records.

    By default every tuned workload on every target. `target`, which may be a list, and `filters` are as in
    `Database.best_records`. An older bundle in that place is replaced once the new one is whole.
    """
    path, spaces = Path(file).expanduser(), list(spaces)
    if path.is_dir() or (path.exists() and path.stat().st_size and not is_bundle(path, by_name=False)):
        raise InputError(f"{file} exists and is not a bundle; choose another name, or remove it")
    wanted = None if workloads is None else [as_workload(each) for each in workloads]
    targets = [target] if target is None or isinstance(target, str | Target) else list(target)
    entries = _buildable(_stored(db, wanted, targets, filters))
    if missing := [
        each for each in wanted or () if not any(entry.best.workload.is_part_of(each) for entry in entries)
    ]:
        raise NotTunedError(f"no tuned kernel for {missing[0]}; run `metasched tune` first")

    records = [record for entry in entries for record in _needed(entry)]
    with BuilderPool(min(usable_cpus(), _MOST_BUILDERS)) as builders:
        builds = {
            kernel_id(each): builders.submit(
                each.workload, each.target, space_of(each, spaces), each.decisions
            )
            for each in records
        }
        artifacts = {key: build.result() for key, build in builds.items()}
    if any(artifact.format == "ll" for artifact in artifacts.values()):
        raise BuildError("a CPU kernel runs without TVM only once it is linked; install gcc, and tune again")
    try:
        with written_whole(path) as opened_file:
            write_bundle(opened_file, entries, artifacts)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from error
    return [entry.best for entry in entries]


def _stored(
    db: Database | Location, wanted: list[Workload] | None, targets: list[Any], filters: dict[str, Any]
) -> list[Tuned]:
    def is_wanted(record: Record) -> bool:
        return wanted is None or any(record.workload.is_part_of(one) for one in wanted)

    def on_target(target: Any) -> list[Tuned]:
        if is_server(location := db or default_database()):
            found = ServerSource(str(location)).listed(target, **filters)
            return [each for each in found if is_wanted(each.best)]
        if not isinstance(db, Database) and not Database.exists(db):
            raise NotTunedError(
                f"there is no database at {Database.display_name(db)}; `metasched tune` creates one"
            )
        with opened(db) as database:
            records = database.best_records(None, target, **filters)
            return [tuned_of(database, each) for each in records if is_wanted(each)]

    entries: dict[int, Tuned] = {}
    for target in targets or [None]:
        if not (matching := on_target(target)):
            where = "" if target is None else f" on {target}"
            raise NotTunedError(f"nothing that is tuned{where} matches; see `metasched db best`")
        entries |= {each.best.id: each for each in matching}
    return list(entries.values())


def _buildable(entries: list[Tuned]) -> list[Tuned]:
    """GPU kernels compile anywhere, and CPU kernels only for the processor at hand."""
    targets, here = dict.fromkeys(entry.best.target for entry in entries), host_cpu()
    foreign = [target for target in targets if target.kind == "cpu" and not runs_on(target, here)]
    reason = f"kernels for {'; '.join(map(str, foreign))} can be bundled only on that model of CPU"
    if len(foreign) == len(targets):
        raise InputError(reason)
    if foreign:
        log.warning("%s, and are left out", reason)
    return [entry for entry in entries if entry.best.target not in foreign]


def _needed(entry: Tuned) -> list[Record]:
    """The kernels that `load` may ask for."""
    won = entry.race and any(part.call for part in parts_with(entry, entry.race.versions.get("vendor", "")))
    baseline = generated_baseline(entry.best) if won else None
    return [entry.best, *entry.others.values(), *filter(None, [baseline])]
