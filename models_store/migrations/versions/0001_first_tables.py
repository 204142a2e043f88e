"""Keys, models, datasets, jobs and their files."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _create_resource_table(name: str, *columns: sa.Column) -> None:
    op.create_table(
        name,
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False, index=True),
        *columns,
    )


def upgrade() -> None:
    installation = op.create_table("installation", sa.Column("id", sa.String, primary_key=True))
    op.bulk_insert(installation, [{"id": secrets.token_hex(6)}])
    op.create_table(
        "api_keys",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("sha256", sa.String, nullable=False, unique=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "files",
        sa.Column("owner", sa.String, primary_key=True),
        sa.Column("role", sa.String, primary_key=True),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("sha256", sa.String, nullable=False, index=True),
        sa.Column("size", sa.BigInteger, nullable=False),
    )
    _create_resource_table(
        "models",
        sa.Column("fingerprint", sa.String, nullable=False, index=True),
        sa.Column("summary", sa.JSON, nullable=False),
    )
    _create_resource_table(
        "datasets",
        sa.Column("fingerprint", sa.String, nullable=False, index=True),
        sa.Column("summary", sa.JSON, nullable=False),
        sa.Column("options", sa.JSON, nullable=False),
    )
    _create_resource_table(
        "jobs",
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("inputs", sa.JSON, nullable=False),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("status", sa.String, nullable=False, index=True),
        sa.Column("progress", sa.JSON),
        sa.Column("error", sa.String),
        sa.Column("bad_input", sa.Boolean, nullable=False),
        sa.Column("interruptions", sa.Integer, nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True)),
        sa.Column("finished_at", sa.DateTime(timezone=True)),
    )
