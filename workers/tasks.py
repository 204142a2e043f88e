"""Runs one task of a job: renews its lease, enforces its limits, and records its outcome."""

import logging
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from models_store.errors import DiskFullError, UnavailableError, translate_error
from models_store.jobs import HeartbeatResult, Lease, LeaseLostError
from seqaudit.core.errors import InputError
from seqaudit.core.records import JobProgress
from seqaudit.core.step_cache import use_step_cache
from workers.checkpointing import CachedSteps, ModelCheckpointer, ResumeState
from workers.context import JobContext, WorkerContext, get_worker_context
from workers.kinds import JOB_KINDS
from workers.logging_config import bind_log_context, log_failure
from workers.watchdog import LimitExceededError, StopRequestedError, Watchdog

_log = logging.getLogger(__name__)
_HEARTBEAT_INTERVAL = 0.35  # seconds
_OUTAGE_RETRY_DELAY = 2.0  # seconds


def run_task(lease_token: str) -> None:
    """RQ job function: run the task of `lease_token`. After any error it is still stored, and recovery requeues it."""
    context = get_worker_context()
    try:
        if lease := Lease.acquire(context.store, lease_token, context.name):
            scratch = context.store.scratch
            with (
                bind_log_context(job_id=lease.job.id, part=lease.shard),
                scratch.create_directory() as output_directory,
                scratch.create_directory() as input_directory,
            ):
                _TaskRunner(context, lease, output_directory).run(input_directory)
        context.queues.dispatch()
    except Exception as error:
        log_failure(_log, "Could not record a task's outcome", error)


class _TaskRunner:
    def __init__(self, context: WorkerContext, lease: Lease, output_directory: Path) -> None:
        self._context = context
        self._lease = lease
        self._output_directory = output_directory
        self._kind = JOB_KINDS[lease.job.kind]
        self._resume_state: ResumeState | None = None
        self._watchdog = Watchdog(self._check_stop_conditions, self._handle_error)
        self._start_time = self._last_heartbeat_time = time.monotonic()
        self._progress: tuple[str, int, int, float | None] | None = None
        self._should_preempt = False
        self._min_time_slice = 0.0

    def run(self, input_directory: Path) -> None:
        _log.info("Task started", extra={"kind": self._lease.job.kind, "tenant": self._lease.job.tenant})
        job_context = JobContext(
            self._context, self._lease, self._report_progress, self._output_directory, input_directory
        )
        with ExitStack() as stack, self._watchdog:
            try:
                self._resume_state = self._restore_state(stack)
                finalizer = self._kind.handler(job_context)
                self._watchdog.disarm()
                if self._resume_state:
                    self._resume_state.finish()
                self._send_heartbeat()
                (finalizer or job_context.create_success_finalizer())()
                _log.info("Task finished", extra={"seconds": round(time.monotonic() - self._start_time, 3)})
            except Exception as error:
                self._watchdog.disarm()
                self._handle_error(error)

    def _restore_state(self, stack: ExitStack) -> ResumeState | None:
        """Restore and return the job's resume state, or None for an audit, which stores each shard in its own task."""
        store = self._context.store
        state: ResumeState
        if self._kind.produces_model:
            state = ModelCheckpointer(store, self._lease, self._output_directory)
        elif self._kind.caches_steps:
            directory = stack.enter_context(store.scratch.create_directory())
            stack.enter_context(use_step_cache(directory))
            state = CachedSteps(store, self._lease, directory)
        else:
            return None
        state.restore()
        return state

    def _report_progress(self, stage: str, done: int, total: int) -> None:
        counts = stage, int(done), int(total)
        self._progress = *counts, self._context.cache.estimate_seconds_left(self._lease.job.id, *counts)
        self._watchdog.raise_if_stopped()
        if self._resume_state:
            if self._resume_state.can_pause() and self._should_yield():
                raise StopRequestedError("preempted by another tenant, or the worker is draining")
            self._resume_state.save_if_due()

    def _should_yield(self) -> bool:
        """Return True if draining or preempted. A slice is at least twice the startup time, which a resume repeats."""
        elapsed = time.monotonic() - self._start_time
        self._min_time_slice = self._min_time_slice or max(self._context.settings.turn_seconds, 2 * elapsed)
        return self._context.drain_deadline is not None or (self._should_preempt and elapsed >= self._min_time_slice)

    def _check_stop_conditions(self) -> None:
        if time.monotonic() - self._last_heartbeat_time >= _HEARTBEAT_INTERVAL:
            try:
                heartbeat = self._send_heartbeat()
            except LeaseLostError:
                raise StopRequestedError("the lease was lost: the job has ended or its task was reassigned") from None
            settings = self._context.settings
            if heartbeat.cancelling:
                raise StopRequestedError("the job was cancelled")
            if heartbeat.worker_seconds > settings.max_job_seconds:
                raise LimitExceededError(
                    f"the job's run time exceeds {settings.describe_limit('max_job_seconds', 's')}"
                )
            self._should_preempt = heartbeat.should_preempt
        self._context.check_memory()
        if self._context.drain_deadline is not None and time.monotonic() >= self._context.drain_deadline:
            raise StopRequestedError("the worker is shutting down")

    def _send_heartbeat(self) -> HeartbeatResult:
        previous_time, self._last_heartbeat_time = self._last_heartbeat_time, time.monotonic()
        progress = self._progress and JobProgress(**dict(zip(JobProgress.model_fields, self._progress, strict=True)))
        return self._lease.send_heartbeat(self._last_heartbeat_time - previous_time, progress)

    def _handle_error(self, error: Exception) -> None:
        with suppress(LeaseLostError):
            self._save_resume_state()
            if isinstance(translate_error(error), UnavailableError):
                _log.warning("Requeuing the task after an outage: %s", translate_error(error))
                time.sleep(_OUTAGE_RETRY_DELAY)
                self._lease.requeue_task()
            elif isinstance(error, StopRequestedError | LeaseLostError) and not isinstance(error, LimitExceededError):
                _log.info("Task stopped: %s", str(error) or "the job has ended")
                self._lease.requeue_task()
            else:
                self._record_failure(error)

    def _save_resume_state(self) -> None:
        try:
            if self._resume_state:
                self._resume_state.save()
        except Exception:
            _log.warning("Could not save the resume state; the job resumes from the previous one", exc_info=True)

    def _record_failure(self, error: Exception) -> None:
        if isinstance(translate_error(error), DiskFullError):  # free disk space to record the failure
            for path in self._output_directory.iterdir():
                path.unlink()
        self._send_heartbeat()  # raises LeaseLostError if the job has ended, which would explain `error`
        cause = self._context.sanitize_error(error)
        self._lease.mark_failed(str(cause), bad_input=isinstance(cause, InputError))
        _log.info("The job failed", extra={"error": type(cause).__name__})
