"""Adds tenants, key access levels, temporary references and tasks. Existing rows get the default tenant."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def _create_tenant_column() -> sa.Column:
    return sa.Column("tenant", sa.String, nullable=False, server_default="default")


def upgrade() -> None:
    new_columns: dict[str, list[sa.Column]] = {
        "api_keys": [
            _create_tenant_column(),
            sa.Column("access", sa.String, nullable=False, server_default="write"),
            sa.Column("revoked_at", sa.DateTime(timezone=True)),
        ],
        "files": [sa.Column("tenant", sa.String), sa.Column("expires_at", sa.DateTime(timezone=True), index=True)],
        "models": [_create_tenant_column()],
        "datasets": [_create_tenant_column()],
        "jobs": [
            _create_tenant_column(),
            sa.Column("worker_seconds", sa.Double, nullable=False, server_default="0"),
            sa.Column("cancelling", sa.Boolean, nullable=False, server_default=sa.false()),
            sa.Column("best_summary", sa.JSON),
            sa.Column("model", sa.String),
        ],
    }
    for table, columns in new_columns.items():
        for column in columns:
            op.add_column(table, column)
    for table in ("files", "models", "datasets", "jobs"):
        op.create_index(f"ix_{table}_tenant", table, ["tenant"])
    op.create_table(
        "tasks",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("job_id", sa.String, nullable=False, index=True),
        sa.Column("part", sa.String),
        sa.Column("state", sa.String, nullable=False, index=True),
        sa.Column("ticket", sa.String, unique=True),
        sa.Column("worker", sa.String),
        sa.Column("beats", sa.Integer, nullable=False),
        sa.Column("interruptions", sa.Integer, nullable=False),
    )
    op.create_table(
        "shares",
        sa.Column("tenant", sa.String, primary_key=True),
        sa.Column("seconds", sa.Double, nullable=False),
    )
    op.execute("UPDATE files SET tenant = 'default'")
    op.execute("INSERT INTO shares VALUES ('default', 0)")
    op.execute(
        "INSERT INTO tasks (job_id, state, beats, interruptions) "
        "SELECT id, 'waiting', 0, 0 FROM jobs WHERE status IN ('queued', 'running')"
    )
