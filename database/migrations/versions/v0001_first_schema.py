"""Workloads, targets, trials, races and library searches."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _required(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _create(name: str, *items: Any) -> None:
    op.create_table(name, sa.Column("id", sa.Integer, primary_key=True), *items)


def _reference(name: str, table: str, nullable: bool = False) -> sa.Column[int]:
    return sa.Column(name, sa.Integer, sa.ForeignKey(f"{table}.id"), nullable=nullable)


def _create_results(name: str, *items: Any) -> None:
    task = _reference("workload_id", "workloads"), _reference("target_id", "targets")
    _create(name, *task, _required("created_at", sa.DateTime(timezone=True)), *items)


def upgrade() -> None:
    _create(
        "workloads",
        _required("key", sa.String(64)),
        _required("kind", sa.String(32)),
        _required("description", sa.JSON),
        *(sa.Column(name, sa.BigInteger) for name in ("batch", "m", "n", "k")),
        *(sa.Column(name, sa.String(32)) for name in ("dtype", "out_dtype", "layout")),
        sa.UniqueConstraint("key"),
    )
    _create(
        "targets",
        _required("key", sa.String(64)),
        _required("kind", sa.String(32)),
        _required("model", sa.Text),
        _required("arch", sa.String(32)),
        _required("cores", sa.Integer),
        _required("description", sa.JSON),
        sa.UniqueConstraint("key"),
    )
    _create_results(
        "trials",
        _required("kernel_key", sa.String(64)),
        _required("space", sa.String(64)),
        _required("decisions", sa.JSON),
        _required("status", sa.String(32)),
        sa.Column("seconds", sa.Double),
        _required("verified", sa.Boolean),
        sa.Column("error", sa.Text),
        sa.Column("method", sa.Text),
        _required("strategy", sa.String(64)),
        _required("versions", sa.JSON),
        _required("trace", sa.Text),
        sa.UniqueConstraint("workload_id", "target_id", "kernel_key"),
    )
    op.create_index("ix_trials_fastest", "trials", ["workload_id", "target_id", "status", "seconds"])
    _create_results(
        "races", _required("trials", sa.Integer), _required("method", sa.Text), _required("versions", sa.JSON)
    )
    op.create_index("ix_races_latest", "races", ["workload_id", "target_id", "id"])
    _create(
        "race_entries",
        _reference("race_id", "races"),
        _required("role", sa.String(32)),
        _reference("trial_id", "trials", nullable=True),
        sa.Column("vendor_name", sa.Text),
        sa.Column("vendor_options", sa.JSON),
        _required("seconds", sa.Double),
        sa.Column("cold_seconds", sa.Double),
        sa.Column("relative_error", sa.Double),
        _required("verified", sa.Boolean),
    )
    op.create_index("ix_race_entries_race", "race_entries", ["race_id"])
    _create_results(
        "library_searches",
        _required("library", sa.String(64)),
        _required("tried", sa.Integer),
        sa.Column("vendor_name", sa.Text),
        sa.Column("vendor_options", sa.JSON),
        sa.UniqueConstraint("workload_id", "target_id", "library"),
    )
