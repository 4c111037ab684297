"""Where tuned kernels come from, as dispatch and `load` see it."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from metasched.records import Race, Record
from metasched.runtime.artifact import Artifact
from metasched.target import Target
from metasched.workload import Workload

log = logging.getLogger("metasched")
_told_of_threads: set[tuple[Target, Target]] = set()
# Called after this process has stored a result, so that nobody keeps an older choice of kernel.
change_listeners: list[Callable[[], None]] = []


def announce_change() -> None:
    for listener in change_listeners:
        listener()


@dataclass(frozen=True)
class Tuned:
    """All that is needed to choose an implementation for one workload on one target."""

    best: Record  # the fastest generated kernel
    race: Race | None
    others: Mapping[int, Record] = field(default_factory=dict)  # by id: a range's other finalists


class KernelSource(Protocol):
    """A bundle, a database or a server."""

    name: str  # for messages
    read_only: bool

    def find(self, device: Target, workload: Workload | None = None, **filters: Any) -> list[Tuned]:
        """What can run on the device. `filters` are fields of a workload's description, such as `n`."""

    def artifact(self, record: Record, spaces: Iterable[Any] = ()) -> Artifact:
        """A record's compiled kernel. `spaces` are the user's own, for a source that has to build it."""

    def why_not(self, device: Target) -> str | None:
        """If it is known that nothing here can run on the device, a sentence that says so."""

    def tune(self, workload: Workload, device: Target, baseline: str | None) -> None:
        """Searches with the default settings, and stores the result. A server only queues the search."""


def runs_on(tuned_for: Target, device: Target) -> bool:
    """A CPU kernel shares its work among however many threads there are."""
    if device.kind == "cpu":
        return (tuned_for.kind, tuned_for.model, tuned_for.arch) == (device.kind, device.model, device.arch)
    return tuned_for == device


def nearest(records: Sequence[Record], device: Target) -> list[Record]:
    """For each workload, the record that runs on the device and has the nearest number of threads."""
    usable = [record for record in records if runs_on(record.target, device)]
    usable.sort(key=lambda each: max(each.target.cores / device.cores, device.cores / each.target.cores))
    chosen: dict[Workload, Record] = {}
    for record in usable:
        chosen.setdefault(record.workload, record)
    return list(chosen.values())


def note_other_threads(record: Record, device: Target) -> None:
    if record.target != device and (record.target, device) not in _told_of_threads:
        _told_of_threads.add((record.target, device))
        log.warning(
            "using kernels that were tuned for %d CPU threads on %d; tuning here may find faster ones",
            record.target.cores,
            device.cores,
        )
