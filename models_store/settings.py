"""The store's settings, and the read-only checks on its location that run before it is opened."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel, Field

from models_store.database import SQLITE_FILE, list_tables
from models_store.records import Installation
from seqaudit.core.errors import InputError


class StoreSettings(BaseModel):
    data_dir: Path = Path("seqaudit-data")
    database_url: str | None = Field(None, repr=False, pattern=r"^postgres(ql)?(\+psycopg)?://")
    storage_url: str | None = Field(None, pattern=r"^s3://[\w.-]+(/.*)?$")
    min_free_mb: int = Field(100, ge=0)


def validate_location(settings: StoreSettings, *, allow_create: bool) -> None:
    """Raise InputError unless `settings` name an existing store, or a location where one can safely be created."""
    # Blobs first: a store that another process is creating has its tables before it has any blob.
    blob_location = _find_existing_blobs(settings)
    table_names = list_tables(settings.database_url, settings.data_dir)
    if Installation.__tablename__ in table_names:
        return
    database = "the database at SEQAUDIT_DATABASE_URL" if settings.database_url else settings.data_dir / SQLITE_FILE
    if table_names and not settings.database_url:
        raise InputError(f"{database} belongs to another program: pass another --data-dir")
    if blob_location:
        raise InputError(
            f"{blob_location} already contains files, but {database} has no records of them. If they are seqaudit's, "
            "restore the matching database; otherwise pass another "
            + ("prefix in SEQAUDIT_STORAGE_URL" if settings.storage_url else "--data-dir")
        )
    if not allow_create:
        raise InputError(
            f"there is no store in {database}: pass the service's --data-dir or SEQAUDIT_DATABASE_URL, "
            "or run `seqaudit serve` to create one"
        )


def _find_existing_blobs(settings: StoreSettings) -> str | None:
    if settings.storage_url:
        from models_store.s3 import find_existing_blobs

        return find_existing_blobs(settings.storage_url)
    directories = settings.data_dir.glob("blobs-*/" if settings.database_url else "blobs/")
    return next((str(directory) for directory in directories if any(directory.iterdir())), None)
