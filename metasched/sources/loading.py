"""From a stored result back to a kernel that can be called."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from metasched.baselines import baselines_of, library_version
from metasched.errors import NotTunedError, ToolchainError
from metasched.hardware import resolve_target
from metasched.records import Record, VendorCall
from metasched.runtime.executable import on_device
from metasched.runtime.kernel import Kernel
from metasched.runtime.source import KernelSource, Tuned, note_other_threads
from metasched.sources.opening import Db, open_source
from metasched.target import Target
from metasched.workload import as_workload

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

    `workload` is a `Matmul` or a PrimFunc, and `db` a database or a bundle. `spaces` supplies the user's own,
    if the record came from one.
    """
    workload, device, source = as_workload(workload), resolve_target(target), open_source(db)
    if not (found := source.find(device, workload)):
        remedy = source.why_not(device) or f"run metasched.tune({workload!r}) first"
        raise NotTunedError(f"no tuned kernel for {workload} on {device}; {remedy}")
    return load_tuned(source, found[0], device, vendor_choice(found[0], device) if vendor else None, spaces)


def vendor_choice(tuned: Tuned, device: Target) -> VendorCall | None:
    """How to call this machine's library, if the library won the race."""
    if (race := tuned.race) is None:
        return None
    workload, raced = tuned.best.workload, race.versions.get("vendor", "")
    winner = race.winning_call(raced)
    if winner is None or baselines_of(workload).SPACE or (library := library_version(device)) == raced:
        return winner
    call = race.winning_call(library)
    log.warning(
        "%s: %s won the race, but this machine has %s; using %s until `metasched tune` races again",
        *(workload, raced, library or "no such library"),
        "its default call" if call else "the best generated kernel",
    )
    return call


def generated_baseline(best: Record) -> Record | None:
    """Where the baseline is a kernel too, a record from which it can be built."""
    space = baselines_of(best.workload).SPACE
    return replace(best, space=space, decisions={}) if space else None


def load_tuned(
    source: KernelSource, tuned: Tuned, device: Target, call: VendorCall | None, spaces: Iterable[Any] = ()
) -> Kernel:
    """The library's `call`, or without one the best generated kernel."""
    best, workload = tuned.best, tuned.best.workload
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
