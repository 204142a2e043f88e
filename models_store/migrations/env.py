"""Alembic's entry point. It migrates on the connection that `upgrade` passes in the config."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
