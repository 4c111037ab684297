"""A trial that MetaSchedule made, as plain values."""

from dataclasses import dataclass

from metasched.database import Database
from metasched.records import Decisions, Measurement, Record, kernel_key
from metasched.target import Target
from metasched.workload import Function

# The time that MetaSchedule records for a kernel that did not build or run.
FAILED_SECONDS = 1e10


@dataclass(frozen=True)
class ForeignTrial:
    workload: Function
    target: Target
    space: str
    decisions: Decisions
    measurement: Measurement
    trace: str

    @property
    def key(self) -> str:
        return kernel_key(self.space, self.decisions)

    def store(self, database: Database) -> Record:
        """MetaSchedule checks no result, so it is unverified."""
        kernel = self.workload, self.target, self.space, self.decisions
        return database.add_trial(
            *kernel, self.measurement, trace=self.trace, strategy="meta-schedule", verified=False
        )
