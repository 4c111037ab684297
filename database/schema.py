"""The tables as they are today. A change here needs a migration, and a test compares the two."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    UniqueConstraint,
)

REVISION = "0004"
# Makes a database of the revision before look current, to a reader who may not upgrade it.
OLD_REVISION, VIEW_OF_OLD_REVISION = (
    "0003",
    "CREATE TEMPORARY VIEW race_entries AS SELECT *, CAST(NULL AS DOUBLE PRECISION) AS back_to_back_seconds, "
    "CAST(NULL AS JSON) AS seconds_by_m FROM {schema}race_entries",
)
VERSION_TABLE = "metasched_version"

# Named constraints, because a migration cannot alter nameless ones in SQLite.
metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
    }
)

workloads = Table(
    "workloads",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("key", String(64), nullable=False, unique=True),
    Column("kind", String(32), nullable=False),
    Column("description", JSON, nullable=False),
    # Copies from a matmul's description, for queries.
    *(Column(name, BigInteger) for name in ("batch", "m", "n", "k")),
    *(Column(name, String(32)) for name in ("dtype", "out_dtype", "layout")),
)

targets = Table(
    "targets",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("key", String(64), nullable=False, unique=True),
    Column("kind", String(32), nullable=False),
    Column("model", Text, nullable=False),
    Column("arch", String(32), nullable=False),
    Column("cores", Integer, nullable=False),
    Column("description", JSON, nullable=False),
)


def _workload_and_target() -> list[Column[int]]:
    return [
        Column("workload_id", ForeignKey("workloads.id"), nullable=False),
        Column("target_id", ForeignKey("targets.id"), nullable=False),
    ]


trials = Table(
    "trials",
    metadata,
    Column("id", Integer, primary_key=True),
    *_workload_and_target(),
    Column("kernel_key", String(64), nullable=False),
    Column("space", String(64), nullable=False),
    Column("decisions", JSON, nullable=False),
    Column("status", String(32), nullable=False),
    Column("seconds", Double),
    Column("verified", Boolean, nullable=False),
    Column("error", Text),
    Column("method", Text),
    Column("strategy", String(64), nullable=False),
    Column("versions", JSON, nullable=False),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("trace", Text, nullable=False),
    UniqueConstraint("workload_id", "target_id", "kernel_key"),
    Index("ix_trials_fastest", "workload_id", "target_id", "status", "verified", "seconds"),
)

races = Table(
    "races",
    metadata,
    Column("id", Integer, primary_key=True),
    *_workload_and_target(),
    Column("trials", Integer, nullable=False),
    Column("method", Text, nullable=False),
    Column("versions", JSON, nullable=False),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Index("ix_races_latest", "workload_id", "target_id", "id"),
)

race_entries = Table(
    "race_entries",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("race_id", ForeignKey("races.id"), nullable=False),
    Column("role", String(32), nullable=False),
    Column("trial_id", ForeignKey("trials.id")),
    Column("vendor_name", Text),
    Column("vendor_options", JSON(none_as_null=True)),
    Column("seconds", Double, nullable=False),
    Column("cold_seconds", Double),
    Column("relative_error", Double),
    Column("verified", Boolean, nullable=False),
    Column("back_to_back_seconds", Double),
    Column("seconds_by_m", JSON(none_as_null=True)),
    Index("ix_race_entries_race", "race_id"),
    Index("ix_race_entries_trial", "trial_id"),  # or deleting a trial reads the whole table
)

library_searches = Table(
    "library_searches",
    metadata,
    Column("id", Integer, primary_key=True),
    *_workload_and_target(),
    Column("library", String(64), nullable=False),
    Column("tried", Integer, nullable=False),
    Column("vendor_name", Text),
    Column("vendor_options", JSON(none_as_null=True)),
    Column("created_at", DateTime(timezone=True), nullable=False),
    UniqueConstraint("workload_id", "target_id", "library"),
)

# Leases and sightings are in seconds of the database's own clock, because servers' clocks differ.
jobs = Table(
    "jobs",
    metadata,
    Column("id", Integer, primary_key=True),
    # The request's hash for as long as an equal request may join the job.
    Column("open_key", String(64), unique=True),
    Column("target", Text, nullable=False),
    Column("request", JSON, nullable=False),
    Column("state", String(16), nullable=False),
    Column("version", Integer, nullable=False),
    Column("cancelling", Boolean, nullable=False),
    Column("device", JSON(none_as_null=True)),
    Column("lease", String(32)),
    Column("lease_expires", Double),
    Column("attempts", Integer, nullable=False),
    Column("fruitless_attempts", Integer, nullable=False),
    Column("elapsed", Double, nullable=False),
    Column("progress", JSON(none_as_null=True)),
    Column("results", JSON(none_as_null=True)),
    Column("error", Text),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("started_at", DateTime(timezone=True)),
    Column("finished_at", DateTime(timezone=True)),
    Index("ix_jobs_state", "state", "id"),
)

devices = Table(
    "devices",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("key", String(64), nullable=False, unique=True),
    Column("machine", Text, nullable=False),
    Column("host", Text, nullable=False),
    Column("name", String(32), nullable=False),
    Column("description", JSON, nullable=False),
    Column("job_id", ForeignKey("jobs.id")),
    Column("seen", Double, nullable=False),
)
