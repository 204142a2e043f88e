"""Job and task lifecycle: fair scheduling across tenants, leases, cancellation and recovery."""

import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sqlalchemy import Select, delete, func, select, update
from sqlalchemy.orm import Session, undefer

from models_store.errors import ConflictError
from models_store.job_summaries import SUMMARIZED_KINDS, summarize_report
from models_store.records import (
    MAX_LABEL_LENGTH,
    UNFINISHED_STATUSES,
    Job,
    Model,
    StoredFile,
    Task,
    TaskState,
    TenantUsage,
    get_utc_now,
)
from models_store.store import Store, add_blob_references, delete_blob_references, get_owner_files
from seqaudit.core.records import JobProgress, JobStatus

_TASK_JOB_JOIN = Task.job_id == Job.id
_JOB_USAGE_JOIN = TenantUsage.tenant == Job.tenant
Paths = Mapping[str, Path]  # by role, in a scratch directory


def enqueue_job(session: Session, job: Job) -> None:
    """Create the job's first task.

    The tenant's usage is raised to the minimum among active tenants, so idle time gives no priority. If no tenant is
    active, all usage is reset to zero.
    """
    min_seconds = session.scalar(select(func.min(TenantUsage.seconds)).where(_TASK_JOB_JOIN, _JOB_USAGE_JOIN))
    if min_seconds is None:
        session.execute(update(TenantUsage).values(seconds=0))
    usage = session.get(TenantUsage, job.tenant) or TenantUsage(tenant=job.tenant, seconds=0)
    usage.seconds = max(usage.seconds, min_seconds or 0)
    session.add_all([usage, Task(job_id=job.id)])


def record_usage(session: Session, job: Job, seconds: float) -> None:
    job.worker_seconds += seconds
    session.execute(
        update(TenantUsage).where(TenantUsage.tenant == job.tenant).values(seconds=TenantUsage.seconds + seconds)
    )


def should_preempt(session: Session, tenant: str) -> bool:
    """Return whether a tenant with less usage than `tenant` has a waiting task."""
    tenant_seconds = session.get_one(TenantUsage, tenant).seconds
    return session.scalar(_select_waiting_tasks().where(TenantUsage.seconds < tenant_seconds).limit(1)) is not None


def issue_lease_tokens(store: Store, worker_count: int) -> list[str]:
    """Mark one waiting task as sent per idle worker, and return their lease tokens.

    Sending more would fix the scheduling order before the tenants' usage is known.
    """
    with store.read_session() as session:
        if session.scalar(select(Task.id).where(Task.state == "waiting").limit(1)) is None:
            return []
    with store.transaction() as session:
        idle_count = worker_count - session.scalars(select(func.count(Task.id)).where(Task.state != "waiting")).one()
        # Attack jobs sort first within a tenant, because their clients expect a synchronous response.
        query = _select_waiting_tasks().order_by(TenantUsage.seconds, Job.kind != "attack", Job.created_at, Task.id)
        lease_tokens = []
        for task in session.scalars(query.limit(max(idle_count, 0))).all():
            task.state, task.lease_token = "sent", secrets.token_hex(12)
            lease_tokens.append(task.lease_token)
    return lease_tokens


def list_active_tasks(store: Store) -> Sequence[Task]:
    with store.read_session() as session:
        return session.scalars(select(Task).where(Task.state != "waiting")).all()


def _select_waiting_tasks() -> Select[Task]:
    return select(Task).join(Job, _TASK_JOB_JOIN).join(TenantUsage, _JOB_USAGE_JOIN).where(Task.state == "waiting")


class LeaseLostError(Exception):
    """The job has ended, or its task was reassigned to another worker."""


@dataclass(frozen=True)
class HeartbeatResult:
    """The job state that a heartbeat returns to the worker."""

    worker_seconds: float
    cancelling: bool
    should_preempt: bool


def request_cancellation(store: Store, job_id: str, *, save_best_model: bool) -> None:
    """Cancel the job. With `save_best_model`, a running job ends after its worker stores the best model."""
    with store.transaction() as session:
        job = session.get(Job, job_id)
        if job is None or job.status == "cancelled":
            return
        if job.status not in UNFINISHED_STATUSES:
            raise ConflictError(f"{job_id} has already ended")
        if save_best_model and session.scalar(select(Task.id).filter_by(job_id=job_id, state="running")):
            job.cancelling = True
        else:
            _finish_job(session, job, "cancelled")


def recover_task(store: Store, stale_task: Task, max_attempts: int) -> None:
    """Requeue `stale_task`, unless its state or heartbeat count changed since it was read.

    The job fails after `max_attempts` interruptions, since the task itself may be crashing the workers.
    """
    with store.transaction() as session:
        task = session.scalar(
            select(Task).filter_by(
                lease_token=stale_task.lease_token, state=stale_task.state, heartbeat_count=stale_task.heartbeat_count
            )
        )
        if task is None:
            return
        job = session.get_one(Job, task.job_id)
        if task.state == "running":
            task.interruptions += 1
            job.interruptions += 1
        if task.interruptions >= max_attempts and not job.cancelling:
            _finish_job(
                session, job, "failed", f"the job's worker stopped {task.interruptions} times, possibly out of memory"
            )
        else:
            _requeue_task(session, task, job)


class Lease:
    """A worker's exclusive lease on a task. Once it is lost, writes have no effect and raise LeaseLostError."""

    def __init__(
        self, store: Store, lease_token: str, job: Job, shard: str | None, task_counts: Counter[TaskState]
    ) -> None:
        self._store = store
        self._lease_token = lease_token
        self.job = job
        self.shard = shard
        self.task_counts = task_counts  # the job's tasks by state when the lease was acquired

    @classmethod
    def acquire(cls, store: Store, lease_token: str, worker: str) -> Self | None:
        with store.transaction() as session:
            task = session.scalar(select(Task).filter_by(lease_token=lease_token, state="sent"))
            if task is None:
                return None
            task.state, task.worker = "running", worker
            job = session.get_one(Job, task.job_id, options=[undefer(Job.spec)])
            job.status, job.started_at = "running", job.started_at or get_utc_now()
            counts = session.execute(select(Task.state, func.count()).filter_by(job_id=job.id).group_by(Task.state))
            return cls(store, lease_token, job, task.shard, Counter(dict(counts.all())))

    def send_heartbeat(self, seconds: float, progress: JobProgress | None) -> HeartbeatResult:
        """Record `progress`, and the `seconds` of work since the previous heartbeat."""
        with self._open_transaction() as (session, task, job):
            task.heartbeat_count += 1
            record_usage(session, job, seconds)
            if progress and (self.shard is None or _is_progress_ahead(progress, job.progress)):
                job.progress = progress.model_dump()
            return HeartbeatResult(job.worker_seconds, job.cancelling, should_preempt(session, job.tenant))

    def save_checkpoint(self, work_files: Paths, best_summary: dict[str, Any] | None = None) -> None:
        """Store the files from which the job resumes. With `best_summary`, they include its best model so far."""
        previous_files = self._store.get_files(self.job.work_owner)
        with self._store_files(self.job.work_owner, work_files) as (session, task, job):
            job.best_summary = best_summary
            current_files = get_owner_files(session, job.work_owner)
            # A resumed training job rewrites its best model, which does not count as progress.
            roles = list(work_files) if best_summary is None else [Job.RESUME]
            if any(current_files.get(role) != previous_files.get(role) for role in roles):
                task.interruptions = 0  # the task made progress, so it is not in a crash loop

    def add_to_dataset(self, paths: Paths) -> None:
        """Add `paths` to the job's dataset, which exists because an unfinished job's inputs cannot be deleted."""
        with self._store_files(self.job.inputs["dataset"], paths):
            pass

    def split_into_shards(self, stage: str, user_counts: Mapping[str, int], work_files: Paths) -> None:
        """Replace the job's tasks with one task per shard name in `user_counts`."""
        with self._store_files(self.job.work_owner, work_files) as (session, _, job):
            session.execute(delete(Task).filter_by(job_id=job.id))
            session.add_all(Task(job_id=job.id, shard=shard) for shard in user_counts)
            job.progress = JobProgress(stage=stage, done=0, total=sum(user_counts.values())).model_dump()

    def finish_shard(self, work_files: Paths) -> None:
        """Store the shard's files and delete its task. After the last shard, enqueue the job's next step."""
        with self._store_files(self.job.work_owner, work_files) as (session, task, job):
            session.delete(task)
            if session.scalar(select(Task.id).filter_by(job_id=job.id).limit(1)) is None:
                session.add(Task(job_id=job.id))

    def mark_succeeded(self, output: Paths) -> None:
        report = output.get(Job.REPORT) if self.job.kind in SUMMARIZED_KINDS else None
        verdict, summary = summarize_report(self.job.kind, report.read_bytes()) if report else (None, None)
        with self._store_files(self.job.id, output) as (session, _, job):
            job.progress, job.verdict, job.summary = None, verdict, summary
            _finish_job(session, job, "succeeded")

    def mark_failed(self, error: str, *, bad_input: bool = False) -> None:
        with self._open_transaction() as (session, _, job):
            job.bad_input = bad_input
            _finish_job(session, job, "failed", error)

    def requeue_task(self) -> None:
        """Set the task's state to "waiting", or end the job if it is cancelling. A lost lease is ignored."""
        with suppress(LeaseLostError), self._open_transaction() as (session, task, job):
            _requeue_task(session, task, job)

    @contextmanager
    def _open_transaction(self) -> Iterator[tuple[Session, Task, Job]]:
        with self._store.transaction() as session:
            task = session.scalar(select(Task).filter_by(lease_token=self._lease_token))
            if task is None:
                raise LeaseLostError
            yield session, task, session.get_one(Job, task.job_id)

    @contextmanager
    def _store_files(self, owner: str, paths: Paths) -> Iterator[tuple[Session, Task, Job]]:
        with self._store.open_temporary_reference(self.job.id) as reference:
            files = reference.put(paths)
            with self._open_transaction() as (session, task, job):
                add_blob_references(session, job.tenant, owner, files)
                yield session, task, job


def _is_progress_ahead(progress: JobProgress, stored_progress: dict[str, Any] | None) -> bool:
    """Shards run concurrently and also report setup stages, so only an increase in the current stage counts."""
    return (
        stored_progress is not None
        and progress.stage == stored_progress["stage"]
        and progress.done > stored_progress["done"]
    )


def _requeue_task(session: Session, task: Task, job: Job) -> None:
    if job.cancelling:
        _finish_job(session, job, "cancelled")
    else:
        task.state, task.lease_token, task.worker = "waiting", None, None


def _finish_job(session: Session, job: Job, status: JobStatus, error: str | None = None) -> None:
    """Set the job's final `status`, and store its best model, if any, whatever that status is."""
    job.status, job.error, job.finished_at = status, error, get_utc_now()
    job.progress = job.progress and job.progress | {"seconds_left": None}
    if job.best_summary is not None:
        files = {role: blob for role, blob in get_owner_files(session, job.work_owner).items() if role != Job.RESUME}
        job.model = Model.generate_id()
        model = Model(id=job.model, tenant=job.tenant, fingerprint=files[Model.FILE].sha256, summary=job.best_summary)
        if job.kind == "harden":
            original = session.get_one(Model, job.inputs["model"])
            model.label = f"{original.label or original.summary['name']} (hardened)"[-MAX_LABEL_LENGTH:]
        session.add(model)
        add_blob_references(session, job.tenant, job.model, files)
    session.execute(delete(Task).filter_by(job_id=job.id))
    delete_blob_references(session, StoredFile.owner == job.work_owner)
    # Only temporary references expire. The expires_at condition uses an index; the prefix alone needs a table scan.
    delete_blob_references(
        session, (StoredFile.expires_at > job.created_at) & StoredFile.owner.startswith(f"{job.id}/")
    )
