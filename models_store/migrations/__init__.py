"""Migrates a data directory from any earlier release. The Alembic revision is the directory's version."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from models_store.database import Database
from seqaudit.core.errors import InputError


def upgrade(database: Database) -> None:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with database.transaction() as session:
        config.attributes["connection"] = session.connection()
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise InputError(f"the data directory was written by a newer seqaudit: upgrade ({error})") from None
