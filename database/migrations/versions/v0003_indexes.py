"""Indexes for counting and finding unverified trials, and for pruning."""

from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.drop_index("ix_trials_fastest", "trials")
    op.create_index(
        "ix_trials_fastest", "trials", ["workload_id", "target_id", "status", "verified", "seconds"]
    )
    op.create_index("ix_race_entries_trial", "race_entries", ["trial_id"])
