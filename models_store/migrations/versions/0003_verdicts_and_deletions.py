"""A job's verdict, and the queue of blob deletions. `Store.open` reads earlier jobs' verdicts from their reports."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("verdict", sa.String))
    op.create_table(
        "pending_deletions",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("sha256", sa.String, nullable=False, index=True),
    )
