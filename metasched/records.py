"""What a search produces and the database keeps, as plain values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any

from metasched.digests import digest as digest
from metasched.target import Target
from metasched.workload import Workload

Decisions = Mapping[str, int]

WITH_PAUSES = "with pauses"  # in the `method` of a race that kept its GPU under the power limit


def kernel_key(space: str, decisions: Decisions) -> str:
    """Identifies a kernel among those of one workload and target."""
    return digest([space, dict(decisions)])


class Status(StrEnum):
    OK = "ok"
    BUILD_ERROR = "build_error"
    WRONG_RESULT = "wrong_result"
    TIMEOUT = "timeout"
    RUN_ERROR = "run_error"  # the device or the runtime reported a fault
    CRASH = "crash"  # the runner process died


class Timing(StrEnum):
    """What runs before each timed call. Times of two of these say nothing about each other."""

    IN_CONTEXT = "in-context"  # somebody else's small kernel, as in a model
    AMONG_PYTORCH = "among-pytorch"  # on the CPU: one of PyTorch's threaded operators
    BACK_TO_BACK = "back-to-back"  # the same kernel

    @property
    def phrase(self) -> str:
        """What names it in a stored `method`."""
        return {"in-context": "in context", "among-pytorch": "among PyTorch's operators"}.get(
            self, "back to back"
        )

    @classmethod
    def of(cls, method: str | None) -> "Timing":
        """Release 0.1 and MetaSchedule time back to back, in other words."""
        return next((each for each in cls if each.phrase in (method or "")), cls.BACK_TO_BACK)


def at_power_limit(target: Target, race_method: str | None) -> bool:
    """A GPU that races without pauses lowers its clock, and a large product takes up to a fifth longer."""
    return target.kind == "cuda" and WITH_PAUSES not in (race_method or "")


@dataclass(frozen=True)
class Measurement:
    """What the runner found. Only a kernel that passed its checks has a time."""

    status: Status
    seconds: float | None = None
    error: str | None = None
    method: str | None = None


@dataclass(frozen=True)
class Record:
    """One trial: a generated kernel and its fate.

    From `Database.best`, `seconds` and `method` are those of the latest race, unless `provisional`.
    A trial that is `ok` but not `verified` was timed elsewhere, and cannot be the best until it is checked.
    """

    id: int
    workload: Workload
    target: Target
    space: str
    decisions: Decisions
    status: Status
    seconds: float | None
    error: str | None
    method: str | None
    strategy: str
    versions: Mapping[str, str]
    created_at: datetime
    trace: str = field(repr=False)
    provisional: bool = True
    baseline: "Baseline | None" = None
    verified: bool = True  # passed our checks

    @property
    def verdict(self) -> str:
        """The status, or `unverified`."""
        return "unverified" if self.status is Status.OK and not self.verified else self.status.value

    @property
    def tflops(self) -> float | None:
        return self.workload.flops / self.seconds / 1e12 if self.seconds else None

    @property
    def speedup(self) -> float | None:
        """The vendor's time over this one, both from one race."""
        return self.baseline.seconds / self.seconds if self.baseline and self.seconds else None

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "workload": self.workload.describe(),
            "target": str(self.target),
            "status": self.status.value,
            "verified": self.verified,
            "seconds": self.seconds,
            "tflops": self.tflops,
            "space": self.space,
            "decisions": dict(self.decisions),
            "error": self.error,
            "method": self.method,
            "provisional": self.provisional,
            "baseline": self.baseline and self.baseline.to_json(),
            "strategy": self.strategy,
            "versions": dict(self.versions),
            "created_at": self.created_at.isoformat(),
        }


def is_throttled(record: Record) -> bool:
    """Whether its time is from a race at a GPU's power limit. Screening is too short to reach that."""
    return not record.provisional and at_power_limit(record.target, record.method)


def is_representative(record: Record) -> bool:
    """Whether it was timed after other kernels, and on a GPU below the power limit."""
    return Timing.of(record.method) is not Timing.BACK_TO_BACK and not is_throttled(record)


@dataclass(frozen=True)
class Baseline:
    name: str
    seconds: float

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "seconds": self.seconds}


class Role(StrEnum):
    """Why a contender is in a race."""

    GENERATED = "generated"
    DEFAULT = "default"  # what the vendor library does when simply called
    SEARCHED = "searched"  # the best of the library's own algorithms
    PADDED = "padded"  # the library on operands padded beforehand: another problem, shown for scale


@dataclass(frozen=True)
class VendorCall:
    """One way to ask the vendor library for a workload."""

    name: str
    role: Role
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RaceEntry:
    """A contender's result: a trial's kernel or a vendor call."""

    seconds: float
    cold_seconds: float | None  # one launch on a cold L2; GPUs only
    relative_error: float | None  # ||result - reference|| / ||reference|| on random inputs
    verified: bool  # passed the checks that every generated kernel must
    trial_id: int | None = None
    vendor: VendorCall | None = None
    back_to_back_seconds: float | None = None
    # Of a range: the times at smaller M. `seconds` is at the largest.
    seconds_by_m: Mapping[int, float] = field(default_factory=dict, hash=False)

    @property
    def role(self) -> Role:
        return self.vendor.role if self.vendor else Role.GENERATED

    def seconds_at(self, m: int | None) -> float:
        return self.seconds if m is None else self.seconds_by_m.get(m, self.seconds)


@dataclass(frozen=True)
class Race:
    """Finalists and the vendor library, timed together."""

    entries: tuple[RaceEntry, ...]
    method: str
    trials: int  # how many were stored when it was run
    versions: Mapping[str, str]

    @property
    def timing(self) -> Timing:
        return Timing.of(self.method)

    @property
    def points(self) -> list[int]:
        """The values of M below the largest at which a range was timed."""
        return sorted({m for entry in self.entries for m in entry.seconds_by_m})

    def fastest(self, *roles: Role) -> RaceEntry | None:
        running = [entry for entry in self.entries if entry.role in roles]
        return min(running, key=lambda entry: entry.seconds, default=None)

    def winning_call(self, library: str | None) -> VendorCall | None:
        """How to call this version of the library, if the library won."""
        checked = [entry for entry in self.entries if entry.verified and entry.role is not Role.PADDED]
        calls = [entry.vendor for entry in sorted(checked, key=lambda entry: entry.seconds)]
        if not calls or calls[0] is None or library is None:
            return None
        if library == self.versions.get("vendor"):
            return calls[0]
        # Another version has other algorithms, which nobody has checked. Its default call means the same.
        return next((call for call in calls if call and call.role is Role.DEFAULT), None)

    @property
    def baseline(self) -> Baseline | None:
        entry = self.fastest(Role.DEFAULT)
        return Baseline(entry.vendor.name, entry.seconds) if entry and entry.vendor else None


@dataclass(frozen=True)
class LibrarySearch:
    """The outcome of trying the vendor library's algorithms; `best` is None if none worked."""

    best: VendorCall | None
    tried: int


@dataclass(frozen=True)
class Summary:
    """The trials of one workload and target, counted."""

    workload: Workload
    target: Target
    by_status: Mapping[str, int]
    races: int
    unverified: int = 0  # among those that are `ok`

    @property
    def trials(self) -> int:
        return sum(self.by_status.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "workload": self.workload.describe(),
            "target": str(self.target),
            "trials": self.trials,
            "by_status": dict(self.by_status),
            "unverified": self.unverified,
            "races": self.races,
        }
