"""The ORM tables. Changing a table, a JSON column's schema or the data directory's layout requires a migration."""

import hashlib
import secrets
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

from sqlalchemy import JSON, BigInteger, DateTime, Dialect, String, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from seqaudit.core.records import JobStatus, Verdict

DEFAULT_TENANT = "default"
MAX_LABEL_LENGTH = 200
Access = Literal["write", "read", "metrics"]
TaskState = Literal["waiting", "sent", "running"]
UNFINISHED_STATUSES: tuple[JobStatus, ...] = ("queued", "running")


def get_utc_now() -> datetime:
    return datetime.now(UTC)


class _UtcDateTime(TypeDecorator[datetime]):
    """Restores the UTC time zone, which SQLite does not store."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value.replace(tzinfo=UTC) if value and not value.tzinfo else value


class Table(DeclarativeBase):
    type_annotation_map: ClassVar = {
        datetime: _UtcDateTime,
        dict[str, Any]: JSON(none_as_null=True),
        Access: String,
        TaskState: String,
        JobStatus: String,
        Verdict: String,
    }


class Installation(Table):
    """A single row, whose id namespaces this store's queues on a shared broker."""

    __tablename__ = "installation"

    id: Mapped[str] = mapped_column(primary_key=True)


class ApiKey(Table):
    __tablename__ = "api_keys"

    name: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(unique=True)
    tenant: Mapped[str]
    access: Mapped[Access]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    revoked_at: Mapped[datetime | None]


class StoredFile(Table):
    """A blob reference, owned by a resource, a job's work files or a TemporaryReference.

    A blob with no references is deleted.
    """

    __tablename__ = "files"

    owner: Mapped[str] = mapped_column(primary_key=True)
    role: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    sha256: Mapped[str] = mapped_column(index=True)
    size: Mapped[int] = mapped_column(BigInteger)
    tenant: Mapped[str | None] = mapped_column(index=True)  # the tenant whose quota it counts against
    # Set for temporary references, whose process may be killed.
    expires_at: Mapped[datetime | None] = mapped_column(index=True)


class PendingDeletion(Table):
    """A blob that lost a reference. The row remains until the blob is deleted or found to be referenced."""

    __tablename__ = "pending_deletions"

    id: Mapped[str] = mapped_column(primary_key=True, default=lambda: secrets.token_hex(12))
    sha256: Mapped[str] = mapped_column(index=True)


class Resource(Table):
    """A record that users list, read and delete, and that owns files."""

    __abstract__ = True
    resource_name: ClassVar[str]

    id: Mapped[str] = mapped_column(primary_key=True)
    tenant: Mapped[str] = mapped_column(index=True)
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now, index=True)

    @classmethod
    def generate_id(cls) -> str:
        # Random, so that an id discloses nothing about the content.
        return f"{cls.resource_name}-{secrets.token_hex(12)}"

    @classmethod
    def derive_id(cls, text: str) -> str:
        return f"{cls.resource_name}-{hashlib.sha256(text.encode()).hexdigest()[:24]}"


class Upload(Resource):
    __abstract__ = True

    fingerprint: Mapped[str] = mapped_column(index=True)  # hash of the upload, for deduplication
    label: Mapped[str | None]  # the name that a user gave it


class Model(Upload):
    __tablename__ = "models"
    resource_name = "model"
    FILE: ClassVar = "weights"
    IDS: ClassVar = "ids"  # as JSON, for the web process, which cannot read weights

    summary: Mapped[dict[str, Any]]


class Dataset(Upload):
    __tablename__ = "datasets"
    resource_name = "dataset"
    FILE: ClassVar = "log"
    TITLES: ClassVar = "titles"
    PARSED: ClassVar = "parsed"  # the log as arrays; may be absent, or written by another release

    summary: Mapped[dict[str, Any]]
    options: Mapped[dict[str, Any]]


class Job(Resource):
    """A job's files are its output and its baseline. Their roles are their file names."""

    __tablename__ = "jobs"
    resource_name = "job"
    REPORT: ClassVar = "report.json"
    BASELINE: ClassVar = "baseline.json"
    RESUME: ClassVar = "resume"

    kind: Mapped[str]
    inputs: Mapped[dict[str, Any]]  # the ids of models and datasets, by request field
    spec: Mapped[dict[str, Any]] = mapped_column(deferred=True)  # may hold thousands of histories
    status: Mapped[JobStatus] = mapped_column(default="queued", index=True)
    progress: Mapped[dict[str, Any] | None]
    error: Mapped[str | None]
    bad_input: Mapped[bool] = mapped_column(default=False)
    interruptions: Mapped[int] = mapped_column(default=0)
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]
    worker_seconds: Mapped[float] = mapped_column(default=0)
    cancelling: Mapped[bool] = mapped_column(default=False)  # the worker must save the best model and end the job
    best_summary: Mapped[dict[str, Any] | None]  # summary of the model in the job's work files
    model: Mapped[str | None]  # the id under which that model was stored when the job ended
    verdict: Mapped[Verdict | None]  # copied from its report
    settings: Mapped[dict[str, Any]] = mapped_column(default=dict)  # from summarize_spec
    summary: Mapped[dict[str, Any] | None]  # from summarize_report

    @property
    def work_owner(self) -> str:
        """The owner of the job's intermediate files, which are deleted when the job ends."""
        return f"{self.id}/work"


class Task(Table):
    """A unit of work for one worker: an audit shard, or, if `shard` is None, the job up to its next sharded step."""

    __tablename__ = "tasks"

    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(index=True)
    shard: Mapped[str | None] = mapped_column("part")
    state: Mapped[TaskState] = mapped_column(default="waiting", index=True)
    # Regenerated on each dispatch. Writes require the current token, so a worker with a lost lease cannot write.
    lease_token: Mapped[str | None] = mapped_column("ticket", unique=True)
    worker: Mapped[str | None]
    # A counter, not a timestamp, because of clock skew between hosts.
    heartbeat_count: Mapped[int] = mapped_column("beats", default=0)
    interruptions: Mapped[int] = mapped_column(default=0)


class TenantUsage(Table):
    """The worker seconds that a tenant has used since all tenants were last idle."""

    __tablename__ = "shares"

    tenant: Mapped[str] = mapped_column(primary_key=True)
    seconds: Mapped[float]
