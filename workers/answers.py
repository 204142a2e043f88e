"""The worker side of a synchronous call. Its result is sent to the waiting request and is not stored."""

import time
from collections.abc import Callable
from typing import Any

import seqaudit
from seqaudit.core.progress import EtaEstimator, Progress
from workers.calls import CallTimeoutError, PreemptedError, encode_failure, encode_success, finish_message
from workers.context import WorkerContext, get_worker_context
from workers.logging_config import bind_log_context
from workers.lookups import LOOKUP_HANDLERS
from workers.queues import find_other_flow_call
from workers.settings import SHORT
from workers.uploads import read_dataset, read_model
from workers.watchdog import LimitExceededError, StopRequestedError, Watchdog

_TIMEOUT_GRACE = 30  # seconds; long, because a worker restart would delay the queued calls
_TIME_SLICE = 0.25  # seconds for which an attack runs before it can be preempted
_PREEMPTION_GRACE, _CANCEL_GRACE = 0.4, 2  # seconds, for an attack to reach its next progress report
_MAX_ETA_RATIO = 2  # ETA / timeout. The call then restarts as a job, so aborting early wastes less work.
_CallHandler = Callable[[WorkerContext, dict[str, Any], dict[str, Any], Progress], str]
# run_with_rlimits enforces the limits of these handlers.
_UPLOAD_HANDLERS: dict[str, _CallHandler] = {"read_model": read_model, "read_dataset": read_dataset}


class _PreemptionRequestedError(StopRequestedError):
    def __init__(self) -> None:
        super().__init__("a call of another flow is queued", _PREEMPTION_GRACE)


def _get_models(context: WorkerContext, inputs: dict[str, Any]) -> dict[str, Any]:
    return {field: context.cache.get_model(model_id) for field, model_id in inputs.items()}


def _handle_recommend(context: WorkerContext, inputs: dict[str, Any], spec: dict[str, Any], _progress: Progress) -> str:
    return seqaudit.recommend(**_get_models(context, inputs), **spec).model_dump_json()


def _handle_attack(context: WorkerContext, inputs: dict[str, Any], spec: dict[str, Any], progress: Progress) -> str:
    models = _get_models(context, inputs)
    progress("starting", 0, 1)  # starts the time slice, which excludes loading the models
    return seqaudit.attack(**models, progress=progress, **spec).model_dump_json()


_HANDLERS: dict[str, _CallHandler] = {
    "recommend": _handle_recommend,
    "attack": _handle_attack,
    **_UPLOAD_HANDLERS,
    **LOOKUP_HANDLERS,
}


def answer_call(
    call_id: str, request_id: str | None, kind: str, inputs: dict[str, Any], spec: dict[str, Any], timeout: float
) -> str | None:
    """RQ job function: run the handler for `kind`, and return the reply to send, if any. `timeout` is in seconds."""
    context, start_time, estimator = get_worker_context(), time.monotonic(), EtaEstimator()
    slice_end: float | None = None  # stays None unless the call reports progress, and so can be interrupted

    def check_preemption() -> None:
        queued_id = find_other_flow_call(call_id, context.queues.get_queue(SHORT).get_job_ids())
        # Without move_to_front, this flow's next call would get the next time slice.
        if queued_id and context.queues.move_to_front(SHORT, queued_id):
            raise _PreemptionRequestedError

    def check_stop_conditions() -> None:
        if kind not in _UPLOAD_HANDLERS:
            context.check_memory()
        if slice_end is not None and time.monotonic() >= slice_end:
            check_preemption()
        if time.monotonic() - start_time > timeout or (
            kind not in _UPLOAD_HANDLERS and context.queues.is_deleted(call_id)
        ):
            raise StopRequestedError(
                "the call timed out or was cancelled", _TIMEOUT_GRACE if slice_end is None else _CANCEL_GRACE
            )

    def report_progress(stage: str, done: int, total: int) -> None:
        nonlocal slice_end
        slice_end = slice_end or time.monotonic() + _TIME_SLICE
        watchdog.raise_if_stopped()
        if (estimator(stage, done, total) or 0) > _MAX_ETA_RATIO * timeout:
            raise CallTimeoutError(f"the estimated run time exceeds the timeout of {timeout:g} s")

    def encode_error(error: Exception) -> str | None:
        if isinstance(error, _PreemptionRequestedError):
            return encode_failure(PreemptedError(str(error)))
        if isinstance(error, LimitExceededError) or not isinstance(error, StopRequestedError):
            return encode_failure(context.sanitize_error(error))
        return None

    def send_failure(error: Exception) -> None:
        finish_message(context.queues.redis, call_id, encode_error(error))

    with bind_log_context(request_id=request_id), Watchdog(check_stop_conditions, send_failure) as watchdog:
        try:
            return encode_success(_HANDLERS[kind](context, inputs, spec, report_progress))
        except Exception as error:
            return encode_error(error)
