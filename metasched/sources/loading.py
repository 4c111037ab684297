"""From a stored result back to a kernel that can be called."""

import itertools
import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from metasched.baselines import baselines_of
from metasched.errors import NotTunedError, ToolchainError
from metasched.hardware import resolve_target
from metasched.paths import is_server
from metasched.records import Record
from metasched.runtime.executable import ByRows, on_device
from metasched.runtime.kernel import Kernel
from metasched.runtime.source import KernelSource, Tuned, note_other_threads
from metasched.sources.choosing import Part, parts_of
from metasched.sources.opening import Db, open_source
from metasched.target import Target
from metasched.workload import Workload, as_workload
from metasched.workload.operand import ROWS

log = logging.getLogger("metasched")


def load(
    workload: Any,
    target: str | Target = "auto",
    db: Db = None,
    *,
    vendor: bool = True,
    spaces: Iterable[Any] = (),
) -> Kernel:
    """The fastest checked implementation of the latest race; with `vendor=False`, the best generated one.

    `workload` is a `Matmul` or a PrimFunc, and `db` a database, a bundle or a server's URL. `spaces` supplies
    the user's own, if the record came from one.
    A range of M may be served by several kernels, and by its tuned buckets.
    """
    workload, device, source = as_workload(workload), resolve_target(target), open_source(db)
    found, spaces = source.find(device, workload), list(spaces)
    if found and not vendor:
        return load_part(source, Part(None, found[0].best), device, spaces)
    if (rows := workload.run_time_extents.get(ROWS)) is None:
        if found:
            return load_part(source, parts_of(found[0], device)[0], device, spaces)
    else:
        like = {name: value for name, value in workload.describe().items() if name in ("kind", "n", "k")}
        within = [each for each in source.find(device, **like) if each.best.workload.is_part_of(workload)]
        if parts := _covering(rows, within, device, vendor):
            return _joined(
                workload, device, [(part, load_part(source, part, device, spaces)) for part in parts]
            )
    tuner = f"Client({source.name!r})" if is_server(source.name) else "metasched"
    remedy = source.why_not(device) or f"run {tuner}.tune({workload!r}) first"
    raise NotTunedError(f"no tuned kernel for {workload} on {device}; {remedy}")


def _covering(rows: range, stored: list[Tuned], device: Target, vendor: bool) -> list[Part]:
    """For every M of a range, the choice of the narrowest stored workload that holds it; or nothing."""
    offered = [
        replace(part, rows=part.rows or _rows_of(each.best.workload))
        for each in sorted(stored, key=lambda each: len(_rows_of(each.best.workload)))
        for part in (parts_of(each, device) if vendor else [Part(None, each.best)])
    ]
    edges = sorted({edge for part in offered if part.rows for edge in (part.rows.start, part.rows.stop)})
    parts = [
        replace(part, rows=range(start, stop))
        for start, stop in itertools.pairwise(edges)
        for part in itertools.islice((each for each in offered if start in (each.rows or ())), 1)
    ]
    return parts if sum(len(part.rows or ()) for part in parts) == len(rows) else []


def _rows_of(workload: Workload) -> range:
    return workload.rows or range(0)


def _joined(workload: Workload, device: Target, parts: list[tuple[Part, Kernel]]) -> Kernel:
    """It has the name, the record and the source of the part for the largest M."""
    last = parts[-1][1]
    if len(parts) == 1 and last.workload == workload:
        return last
    executables = {part.rows.start: kernel.executable for part, kernel in parts if part.rows}
    return Kernel(workload, device, ByRows(executables), last.record, last.source)


def generated_baseline(best: Record) -> Record | None:
    """Where the baseline is a kernel too, a record from which it can be built."""
    space = baselines_of(best.workload).SPACE
    return replace(best, space=space, decisions={}) if space else None


def load_part(source: KernelSource, part: Part, device: Target, spaces: Iterable[Any] = ()) -> Kernel:
    best, workload, call = part.record, part.record.workload, part.call
    note_other_threads(best, device)
    if call and (baseline := generated_baseline(best)):
        return Kernel.from_artifact(workload, device, source.artifact(baseline))
    if call:
        try:
            with on_device(device):
                return Kernel(
                    workload, device, baselines_of(workload).load(call, workload, device), None, None
                )
        except ToolchainError as error:  # the steps that cuBLAS cannot fuse are compiled here
            log.warning("%s: using the best generated kernel in place of %s: %s", workload, call.name, error)
    return Kernel.from_artifact(workload, device, source.artifact(best, spaces), best)
