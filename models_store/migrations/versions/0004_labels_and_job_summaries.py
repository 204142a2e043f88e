"""Uploads' labels, and jobs' settings and summaries. `Store.open` reads earlier jobs' summaries from their reports."""

import sqlalchemy as sa
from alembic import op

from models_store.job_summaries import summarize_spec

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for table_name in ("models", "datasets"):
        op.add_column(table_name, sa.Column("label", sa.String))
    op.add_column("jobs", sa.Column("summary", sa.JSON))
    op.add_column("jobs", sa.Column("settings", sa.JSON, nullable=False, server_default="{}"))
    jobs = sa.table("jobs", sa.column("id"), sa.column("spec", sa.JSON), sa.column("settings", sa.JSON))
    connection = op.get_bind()
    for job_id in connection.scalars(sa.select(jobs.c.id)).all():  # one spec at a time, since each may be large
        spec = connection.scalars(sa.select(jobs.c.spec).where(jobs.c.id == job_id)).one()
        connection.execute(sa.update(jobs).where(jobs.c.id == job_id).values(settings=summarize_spec(spec)))
