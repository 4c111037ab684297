"""The service's jobs, leases and devices, as plain values."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any

from metasched.records import digest
from metasched.target import Target


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def final(self) -> bool:
        return self not in (State.QUEUED, State.RUNNING)


@dataclass(frozen=True)
class JobRecord:
    id: int
    state: State
    version: int  # rises with every change that a follower should see
    target: str  # as requested
    cancelling: bool
    device: Target | None  # from its first start on; it resumes on that model only
    attempts: int
    elapsed: float  # while running, over all attempts
    progress: Mapping[str, Any] | None
    error: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    # Large, and so left out of listings.
    request: Mapping[str, Any] | None = None
    results: list[Any] | None = None


@dataclass(frozen=True)
class Lease:
    """The right to run one attempt of a job. It is lost for good once the job is taken back."""

    job: JobRecord
    token: str


@dataclass(frozen=True)
class Device:
    """What one job at a time may time kernels on."""

    machine: str  # the same for all servers that share the hardware
    slot: str  # where in the machine, whatever number a server knows it by
    host: str
    name: str  # `cpu` or `cuda:1`
    target: Target

    @property
    def key(self) -> str:
        return digest([self.machine, self.slot])


@dataclass(frozen=True)
class DeviceStatus:
    key: str
    machine: str
    host: str
    name: str
    target: Target
    job_id: int | None
    unseen_seconds: float
