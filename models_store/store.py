"""The store: records and their references to blobs.

A blob is referenced before it is written, and deleted only when it has no references. A process that is killed at any
point leaves at worst an orphaned blob, never a dangling reference.
"""

import logging
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, Self

from sqlalchemy import ColumnElement, delete, select, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from models_store.blobs import Blob, BlobStorage, DirectoryBlobStorage, MissingBlobError
from models_store.database import SQLITE_FILE, Database, Lock
from models_store.errors import DiskFullError, NotFoundError, UnavailableError
from models_store.job_summaries import SUMMARIZED_KINDS, summarize_report
from models_store.records import (
    Installation,
    Job,
    PendingDeletion,
    StoredFile,
    get_utc_now,
)
from models_store.scratch import ScratchSpace
from models_store.settings import StoreSettings, validate_location
from seqaudit.core.errors import InputError, SeqauditError
from seqaudit.core.formatting import quote_value
from seqaudit.reports.ownership import ignore_in_git

Files = Mapping[str, Blob]  # by role
MB = 1024 * 1024
_log = logging.getLogger(__name__)
_TEMPORARY_REFERENCE_TTL = timedelta(hours=6)
_MAX_LOGGED_HASHES = 1000
_PRIVATE_PATTERNS = ("blobs", "blobs-*", "scratch", f"{SQLITE_FILE}*", "serve.lock", "store.lock")
_DELETION_BATCH_SIZE = 25  # one storage request per blob, while Lock.BLOBS is held


def get_owner_files(session: Session, owner: str) -> dict[str, Blob]:
    files = session.scalars(select(StoredFile).where(StoredFile.owner == owner).order_by(StoredFile.role))
    return {file.role: Blob(file.name, file.sha256, file.size) for file in files}


def add_blob_references(session: Session, tenant: str, owner: str, files: Files) -> None:
    """Reference `files`, replacing `owner`'s files in the same roles. Each blob must already have a reference."""
    hashes = {blob.sha256 for blob in files.values()}
    if hashes - find_referenced_hashes(session, hashes):
        raise MissingBlobError
    delete_blob_references(session, (StoredFile.owner == owner) & StoredFile.role.in_(files))
    session.add_all(create_blob_reference(owner, role, blob, tenant=tenant) for role, blob in files.items())


def delete_blob_references(session: Session, condition: ColumnElement[bool]) -> None:
    """Delete the references that match `condition`. `session` must come from `Store.transaction`."""
    hashes = session.scalars(delete(StoredFile).where(condition).returning(StoredFile.sha256))
    schedule_deletions(session, hashes)


def schedule_deletions(session: Session, hashes: Iterable[str]) -> None:
    """Schedule `hashes` for deletion if unreferenced. `session` must come from `Store.transaction`."""
    new_hashes = set(hashes) - get_released_hashes(session)
    session.add_all(PendingDeletion(sha256=sha256) for sha256 in new_hashes)
    get_released_hashes(session).update(new_hashes)


def get_released_hashes(session: Session) -> set[str]:
    """Return the hashes that lost a reference in `session`, and so may be unreferenced."""
    return session.info.setdefault("released", set())


def create_blob_reference(owner: str, role: str, blob: Blob, **columns: Any) -> StoredFile:
    return StoredFile(owner=owner, role=role, **asdict(blob), **columns)


def find_referenced_hashes(session: Session, hashes: set[str]) -> set[str]:
    return set(session.scalars(select(StoredFile.sha256).where(StoredFile.sha256.in_(hashes))))


class Store:
    def __init__(self, settings: StoreSettings) -> None:
        """Connect to a store that `open` has already initialized."""
        self._settings = settings
        self.directory = settings.data_dir.resolve()
        self.scratch = ScratchSpace(self.directory / "scratch")
        self.database = Database(settings.database_url, self.directory)
        self.read_session = self.database.read_session

    @classmethod
    def open(cls, settings: StoreSettings, *, allow_create: bool = True) -> Self:
        """Create the store, or migrate it to the current revision."""
        from filelock import FileLock

        from models_store.migrations import upgrade  # Alembic is slow to import, and workers do not need it

        try:
            validate_location(settings, allow_create=allow_create)
            settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            store = cls(settings)
            with FileLock(store.directory / "store.lock"):  # SQLite's busy timeout does not cover a journal mode change
                upgrade(store.database)
                ignore_in_git(store.directory, _PRIVATE_PATTERNS)
            store.blobs.check_health()
            backfill_summaries(store)
        except ModuleNotFoundError as error:
            raise InputError(f"PostgreSQL and S3 need seqaudit's optional extra `cluster`: {error}") from None
        except OSError as error:
            raise InputError(f"cannot use {settings.data_dir} as the data directory: {error.strerror}") from None
        except DBAPIError as error:
            if settings.database_url:
                raise SeqauditError(f"cannot use the database: {error.orig}") from None
            raise InputError(f"cannot use {settings.data_dir} as the data directory: {error.orig}") from None
        return store

    @cached_property
    def installation_id(self) -> str:
        with self.read_session() as session:
            return session.scalars(select(Installation.id)).one()

    @cached_property
    def blobs(self) -> BlobStorage:
        if self._settings.storage_url:
            from models_store.s3 import S3BlobStorage

            return S3BlobStorage(self._settings.storage_url, self.installation_id)
        # Blobs are deleted by hash, so another database must not share the embedded one's directory.
        return DirectoryBlobStorage(
            self.directory / ("blobs" if self.database.is_embedded else f"blobs-{self.installation_id}")
        )

    def check_health(self) -> None:
        with self.read_session() as session:
            session.scalars(select(Installation.id)).one()
        self.blobs.check_health()

    def require_disk_space(self, size: int = 0) -> None:
        """Raise DiskFullError unless `size` bytes fit above min_free_mb, a reserve that lets the database record
        deletions.
        """
        if shutil.disk_usage(self.directory).free < size + self._settings.min_free_mb * MB:
            raise DiskFullError

    @contextmanager
    def transaction(self) -> Iterator[Session]:
        """Open a write transaction. After the commit, delete the blobs that it left unreferenced."""
        with self.database.transaction() as session:
            yield session
        try:
            self._remove_unreferenced_blobs(get_released_hashes(session))
        except (SeqauditError, DBAPIError, OSError):
            _log.exception("Could not delete blobs; retry_deletions will retry them")

    @contextmanager
    def open_temporary_reference(self, job_id: str | None = None) -> Iterator["TemporaryReference"]:
        """Yield a reference that is released on exit, or when the job `job_id` ends if that is earlier."""
        reference = TemporaryReference(self, f"{job_id or 'upload'}/hold-{secrets.token_hex(8)}")
        try:
            yield reference
        finally:
            with suppress(DBAPIError), self.transaction() as session:  # on failure, the reference expires
                delete_blob_references(session, StoredFile.owner == reference.owner)
                schedule_deletions(session, reference.hashes)

    def get_files(self, owner: str) -> dict[str, Blob]:
        with self.read_session() as session:
            return get_owner_files(session, owner)

    def get_file(self, owner: str, role: str) -> Blob:
        if (blob := self.get_files(owner).get(role)) is None:
            raise NotFoundError(f"{owner} has no {quote_value(role)}")
        return blob

    def read(self, blob: Blob) -> bytes:
        with self.scratch.create_directory() as directory:
            return self.fetch(blob, directory).read_bytes()

    def fetch(self, blob: Blob, directory: Path) -> Path:
        path = directory / blob.name
        path.parent.mkdir(parents=True, exist_ok=True)  # a side file's name may include directories
        self.blobs.copy_to(blob.sha256, path)
        return path

    @contextmanager
    def fetch_temporarily(self, blob: Blob) -> Iterator[Path]:
        with self.scratch.create_directory() as directory:
            yield self.fetch(blob, directory)

    def remove_orphaned_blobs(self) -> None:
        """Delete the blobs whose temporary references expired because a process was killed.

        A blob that the database never recorded is only logged: after a restore, it belongs to a newer database.
        """
        with self.transaction() as session:
            delete_blob_references(session, StoredFile.expires_at < get_utc_now())
        hashes = set(self.blobs.list_hashes())
        with self.read_session() as session:
            hashes -= set(session.scalars(select(StoredFile.sha256).union(select(PendingDeletion.sha256))))
        if hashes and (unknown_hashes := sorted(hashes & set(self.blobs.list_hashes()))):  # not deleted meanwhile
            _log.warning(
                "Keeping %d blobs that the database has no record of. Restore the matching database, or delete them",
                len(unknown_hashes),
                extra={"blobs": unknown_hashes[:_MAX_LOGGED_HASHES]},
            )

    def retry_deletions(self) -> None:
        """Delete the blobs that the storage failed to delete earlier. Raises if any deletion fails again."""
        with self.read_session() as session:
            hashes = set(session.scalars(select(PendingDeletion.sha256)))
        if hashes:
            self.blobs.check_health()  # so that no lock is held while an unreachable storage times out
            self._remove_unreferenced_blobs(hashes)

    def _remove_unreferenced_blobs(self, hashes: Iterable[str]) -> None:
        """Delete the unreferenced blobs in `hashes`. A failed deletion does not block others; it is raised last."""
        last_error: Exception | None = None
        for batch in batched(hashes, _DELETION_BATCH_SIZE):
            with self.database.transaction(Lock.BLOBS) as session:
                # Read before the references: a row that is added later is for a reference that the query below still
                # sees.
                pending = session.scalars(select(PendingDeletion).where(PendingDeletion.sha256.in_(batch))).all()
                scheduled, failed = {row.sha256 for row in pending}, set()
                for sha256 in scheduled - find_referenced_hashes(session, scheduled):
                    try:
                        self.blobs.remove(sha256)
                    except UnavailableError:
                        raise
                    except (SeqauditError, OSError) as error:
                        last_error = error
                        failed.add(sha256)
                finished_ids = [row.id for row in pending if row.sha256 not in failed]
                session.execute(delete(PendingDeletion).where(PendingDeletion.id.in_(finished_ids)))
        if last_error:
            raise last_error


class TemporaryReference:
    """Protects blobs from deletion until records reference them."""

    def __init__(self, store: Store, owner: str) -> None:
        self._store = store
        self.owner = owner
        self.hashes: set[str] = set()

    def put(self, paths: Mapping[str, Path]) -> dict[str, Blob]:
        """Store `paths`, which must be in a scratch directory, and return their blobs by role."""
        if not paths:
            return {}
        self._store.require_disk_space()
        blobs = {role: Blob.from_path(path) for role, path in paths.items()}
        self.hashes |= {blob.sha256 for blob in blobs.values()}
        with self._store.database.transaction(Lock.BLOBS) as session:
            for blob in blobs.values():
                session.add(
                    create_blob_reference(
                        self.owner, secrets.token_hex(8), blob, expires_at=get_utc_now() + _TEMPORARY_REFERENCE_TTL
                    )
                )
        for sha256, path in {blobs[role].sha256: path for role, path in paths.items()}.items():
            self._store.blobs.put(path, sha256)
        return blobs


def backfill_summaries(store: Store) -> None:
    """Fill in the jobs that succeeded before revision 0004. A missing or corrupt report leaves its job unchanged."""
    query = select(Job.id, Job.kind).filter_by(status="succeeded")
    with store.read_session() as session:
        jobs = session.execute(query.where(Job.summary.is_(None), Job.kind.in_(SUMMARIZED_KINDS))).all()
    for job_id, kind in jobs:
        with suppress(NotFoundError, MissingBlobError, ValueError):
            verdict, summary = summarize_report(kind, store.read(store.get_file(job_id, Job.REPORT)))
            with store.transaction() as session:
                session.execute(update(Job).filter_by(id=job_id).values(verdict=verdict, summary=summary))
