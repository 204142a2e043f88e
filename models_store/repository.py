"""One tenant's models, datasets and jobs, with quotas and retention. All requests access records through it."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Annotated, Any

from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, Select, func, select
from sqlalchemy.orm import Session

from models_store.errors import ConflictError, NotFoundError, QuotaExceededError, RateLimitError
from models_store.jobs import enqueue_job
from models_store.records import UNFINISHED_STATUSES, Dataset, Job, Model, Resource, StoredFile, Upload
from models_store.store import MB, Files, Store, add_blob_references, delete_blob_references
from seqaudit.core.formatting import quote_value

Entry = tuple[Resource, Files]
INPUT_KINDS: dict[str, type[Upload]] = {"model": Model, "similarity_from": Model, "dataset": Dataset}
_RETRY_AFTER_SECONDS = 10
_Days = Annotated[float | None, Field(gt=0, le=100_000)]


class Quotas(BaseModel):
    max_storage_mb: int = Field(1024 * 1024, ge=1)
    max_queued_jobs: int = Field(1000, ge=1)


class TenantRepository:
    def __init__(self, store: Store, tenant: str, quotas: Quotas) -> None:
        self._store = store
        self.tenant = tenant
        self._quotas = quotas

    def get[R: Resource](self, record_type: type[R], record_id: str) -> R:
        with self._store.read_session() as session:
            return self._get(session, record_type, record_id)

    def resolve_id(self, record_type: type[Resource], record_id: str) -> str:
        """Return `record_id` if the tenant owns that record, or else raise NotFoundError."""
        return self._store.database.read_cached(
            (record_type, self.tenant, record_id), lambda session: self._get(session, record_type, record_id).id
        )

    def find_by_fingerprint[U: Upload](self, record_type: type[U], fingerprint: str) -> U:
        query = (
            self._select_records(record_type)
            .where(record_type.fingerprint == fingerprint)
            .order_by(record_type.created_at)
        )
        with self._store.read_session() as session:
            if not fingerprint.isprintable() or (record := session.scalar(query)) is None:
                raise NotFoundError(f"no {record_type.resource_name} has this fingerprint")
        return record

    def list_page[R: Resource](
        self, record_type: type[R], limit: int, offset: int, conditions: Sequence[ColumnElement[bool]] = ()
    ) -> tuple[Sequence[R], int]:
        """Return one page of the records that meet `conditions`, newest first, and their total count."""
        query = self._select_records(record_type).where(*conditions)
        page_query = query.order_by(record_type.created_at.desc(), record_type.id).limit(limit).offset(offset)
        with self._store.read_session() as session:
            return session.scalars(page_query).all(), _count_records(session, query)

    def get_job_spec(self, job_id: str) -> dict[str, Any]:
        with self._store.read_session() as session:
            return self._get(session, Job, job_id).spec

    def set_label[U: Upload](self, record_type: type[U], record_id: str, label: str | None) -> U:
        with self._store.transaction() as session:
            record = self._get(session, record_type, record_id)
            record.label = label
        return record

    def require_capacity(self, size: int) -> None:
        with self._store.read_session() as session:
            self._check_storage_quota(session, size)

    def add[R: Resource](self, record: R, files: Files, inputs: Sequence[Entry] = ()) -> R:
        """Store `record` and its new `inputs` atomically. If its id already exists, return the existing record."""
        entries: list[Entry] = [*inputs, (record, files)]
        with self._store.transaction() as session:
            if existing := session.scalar(self._select_records(type(record)).filter_by(id=record.id)):
                return existing
            self._check_storage_quota(session, sum(blob.size for _, blobs in entries for blob in blobs.values()))
            for resource, blobs in entries:
                resource.tenant = self.tenant
                add_blob_references(session, self.tenant, resource.id, blobs)
                if isinstance(resource, Job):
                    self._admit_job(session, resource)
                session.add(resource)
        return record

    def delete(self, record_type: type[Resource], record_id: str) -> None:
        with self._store.transaction() as session:
            record = self._get(session, record_type, record_id)
            for job in session.scalars(self._unfinished_jobs_query):
                if record_id in (job.id, *job.inputs.values()):
                    raise ConflictError(f"{job.id} is {job.status} and needs it: cancel that job, or wait")
            session.delete(record)
            delete_blob_references(session, StoredFile.owner == record_id)
        self._store.database.truncate_wal()

    def _select_records[R: Resource](self, record_type: type[R]) -> Select[R]:
        return select(record_type).where(record_type.tenant == self.tenant)

    @property
    def _unfinished_jobs_query(self) -> Select[Job]:
        return self._select_records(Job).where(Job.status.in_(UNFINISHED_STATUSES))

    def _get[R: Resource](self, session: Session, record_type: type[R], record_id: str) -> R:
        record = session.get(record_type, record_id) if record_id.isprintable() else None  # PostgreSQL rejects NUL
        if record is None or record.tenant != self.tenant:
            raise NotFoundError(f"there is no {record_type.resource_name} {quote_value(record_id)}")
        return record

    def _check_storage_quota(self, session: Session, size: int) -> None:
        used_bytes = session.scalar(select(func.sum(StoredFile.size)).where(StoredFile.tenant == self.tenant)) or 0
        if used_bytes + size > self._quotas.max_storage_mb * MB:
            raise QuotaExceededError(
                f"your files would take more than {self._quotas.max_storage_mb:,} MB, the limit set by "
                "SEQAUDIT_MAX_STORAGE_MB: delete models, datasets or jobs"
            )

    def _admit_job(self, session: Session, job: Job) -> None:
        for field, record_id in job.inputs.items():
            self._get(session, INPUT_KINDS[field], record_id)  # raises if it was deleted concurrently
        if _count_records(session, self._unfinished_jobs_query) >= (max_jobs := self._quotas.max_queued_jobs):
            raise RateLimitError(
                f"you have {max_jobs:,} unfinished jobs, the limit set by SEQAUDIT_MAX_QUEUED_JOBS",
                _RETRY_AFTER_SECONDS,
            )
        enqueue_job(session, job)


def _count_records[R: Resource](session: Session, query: Select[R]) -> int:
    return session.scalars(query.with_only_columns(func.count(), maintain_column_froms=True)).one()


class Retention(BaseModel):
    keep_jobs_days: _Days = None
    keep_models_days: _Days = None
    keep_datasets_days: _Days = None


def delete_expired(store: Store, retention: Retention, now: datetime) -> None:
    """Delete the records that have expired at `now`, except the inputs of unfinished jobs."""
    for record_type, timestamp_column, days in (
        (Job, Job.finished_at, retention.keep_jobs_days),
        (Model, Model.created_at, retention.keep_models_days),
        (Dataset, Dataset.created_at, retention.keep_datasets_days),
    ):
        if days is None:
            continue
        with store.read_session() as session:
            expired = session.execute(
                select(record_type.tenant, record_type.id).where(timestamp_column < now - timedelta(days))
            ).all()
        for tenant, record_id in expired:
            with suppress(ConflictError, NotFoundError):
                TenantRepository(store, tenant, Quotas()).delete(record_type, record_id)
