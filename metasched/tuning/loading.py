"""From a stored record back to a kernel that can be called."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

from metasched.database.store import Database, Location, opened
from metasched.errors import NotTunedError
from metasched.hardware import resolve_target
from metasched.kinds.function.kernel import FunctionKernel
from metasched.measure.builder_pool import BuilderPool
from metasched.records import Race, Record, Role, VendorCall
from metasched.runtime.artifact import Artifact
from metasched.runtime.executable import Executable, load_executable
from metasched.runtime.kernel import Kernel
from metasched.runtime.vendor_calls import library_version
from metasched.target import Target
from metasched.workload import Function, Matmul, Workload, as_workload

if TYPE_CHECKING:
    from metasched.spaces import Space

log = logging.getLogger("metasched")


def build_record(record: Record, spaces: "Iterable[str | Space]" = ()) -> Artifact:
    """From the cache, or else from the record's decisions."""
    space = next((each for each in spaces if getattr(each, "name", None) == record.space), record.space)
    with BuilderPool(1) as builders:
        return builders.submit(record.workload, record.target, space, record.decisions).result()


@overload
def load(
    workload: Matmul,
    target: str | Target = ...,
    db: Database | Location = ...,
    *,
    vendor: bool = ...,
    spaces: "Iterable[str | Space]" = ...,
) -> Kernel: ...


@overload
def load(
    workload: Any,
    target: str | Target = ...,
    db: Database | Location = ...,
    *,
    vendor: bool = ...,
    spaces: "Iterable[str | Space]" = ...,
) -> Kernel | FunctionKernel: ...


def load(
    workload: Any,
    target: str | Target = "auto",
    db: Database | Location = None,
    *,
    vendor: bool = True,
    spaces: "Iterable[str | Space]" = (),
) -> Kernel | FunctionKernel:
    """The fastest checked implementation of the latest race; with `vendor=False`, the best generated one.

    `workload` is a `Matmul` or a PrimFunc. `spaces` supplies the user's own, if the record came from one.
    """
    workload = as_workload(workload)
    device, record, race = resolve_target(target), None, None
    if isinstance(db, Database) or Database.exists(db):
        with opened(db) as database:
            record, race = database.best(workload, device), database.latest_race(workload, device)
    if record is None:
        argument = workload.label if isinstance(workload, Function) else repr(workload)
        raise NotTunedError(
            f"no tuned kernel for {workload} on {device}; run metasched.tune({argument}) first"
        )
    call = _faster_vendor_call(race, workload, device) if vendor and race else None
    if isinstance(workload, Function):
        # Its baseline is a kernel too, which the cache keeps like any other.
        built = build_record(replace(record, space="unscheduled", decisions={}) if call else record, spaces)
        return FunctionKernel(workload, device, built, None if call else record)
    if call:
        return Kernel(workload, device, load_on_device(call, workload, device), None, None)
    artifact = build_record(record, spaces)
    return Kernel(workload, device, load_on_device(artifact, workload, device), record, artifact.source)


def winning_vendor_call(race: Race, library: str | None) -> VendorCall | None:
    """How to call this version of the library, if the library won the race."""
    checked = [entry for entry in race.entries if entry.verified and entry.role is not Role.PADDED]
    calls = [entry.vendor for entry in sorted(checked, key=lambda entry: entry.seconds)]
    if not calls or calls[0] is None or library is None:
        return None
    if library == race.versions.get("vendor"):
        return calls[0]
    # Another version has other algorithms, which nobody has checked. Its default call means the same.
    return next((call for call in calls if call and call.role is Role.DEFAULT), None)


def _faster_vendor_call(race: Race, workload: Workload, target: Target) -> VendorCall | None:
    raced = race.versions.get("vendor", "")
    winner = winning_vendor_call(race, raced)
    # A function's baseline is its unscheduled form, which no library has a part in.
    if winner is None or isinstance(workload, Function) or (library := library_version(target)) == raced:
        return winner
    call = winning_vendor_call(race, library)
    log.warning(
        "%s: %s won the race, but this machine has %s; using %s until `metasched tune` races again",
        *(workload, raced, library or "no such library"),
        "its default call" if call else "the best generated kernel",
    )
    return call


def load_on_device(source: Artifact | VendorCall, workload: Matmul, target: Target) -> Executable:
    """It is never unloaded, because a CUDA graph may outlive the `Kernel` that it captured."""
    if target.kind == "cpu":
        return load_executable(source, workload, target)
    from metasched.runtime.cuda_driver import on_gpu

    with on_gpu(target.index):
        return load_executable(source, workload, target)
