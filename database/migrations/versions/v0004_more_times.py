"""A race's entry also has its time back to back, and its times at the smaller M of a range."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("race_entries", sa.Column("back_to_back_seconds", sa.Double))
    op.add_column("race_entries", sa.Column("seconds_by_m", sa.JSON(none_as_null=True)))
