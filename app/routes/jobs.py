"""Routes that stream a job's status, cancel it and download its outputs."""

import asyncio
import time
from collections.abc import AsyncIterable
from typing import Annotated, Any

from fastapi import Depends, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse
from sqlalchemy import ColumnElement

from app.dependencies import RequestContext, RequestContextDep
from app.routes.resources import add_file_routes, create_resource_router, stream_blob
from app.views import JobView
from models_store.errors import ConflictError, NotFoundError
from models_store.jobs import request_cancellation
from models_store.records import UNFINISHED_STATUSES, Job
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.core.records import JobStatus, Verdict, generate_poll_intervals
from seqaudit.reports.folder import EXAMPLES_FILE, RENDERINGS
from workers.kinds import JOB_KINDS

_REPORT_FILES = {"json": Job.REPORT, **{name: rendering.file for name, rendering in RENDERINGS.items()}}
_CANCEL_TIMEOUT_SECONDS = 15
_FilterValue = Annotated[str | None, Query(pattern=r"^[a-z0-9-]{1,64}$")]


def _build_conditions(
    kind: _FilterValue = None,
    status: JobStatus | None = None,
    verdict: Verdict | None = None,
    model: _FilterValue = None,
    dataset: _FilterValue = None,
) -> list[ColumnElement[bool]]:
    filters = [(Job.kind, kind), (Job.status, status), (Job.verdict, verdict)]
    input_filters = [(Job.inputs["model"].as_string(), model), (Job.inputs["dataset"].as_string(), dataset)]
    return [column == value for column, value in (*filters, *input_filters) if value is not None]


router = create_resource_router(Job, JobView, JobView.model_validate, _build_conditions)
add_file_routes(router, Job)


def _get_job(context: RequestContextDep, id: str) -> Job:
    return context.repository.get(Job, id)


_JobDep = Annotated[Job, Depends(_get_job)]


def _stream_output(context: RequestContext, job: Job, name: str) -> Response:
    if job.status != "succeeded":
        raise ConflictError(f"{job.id} has no {name}: " + (job.error or f"it is {job.status}"))
    return stream_blob(context.store, context.store.get_file(job.id, name))


@router.get("/{id}/spec")
def read_spec(context: RequestContextDep, id: str) -> dict[str, Any]:
    """The job's request in full, without its inputs and baseline."""
    return context.repository.get_job_spec(id)


@router.get("/{id}/report", response_class=StreamingResponse)
def read_report(
    context: RequestContextDep,
    job: _JobDep,
    format: Annotated[str, Query(json_schema_extra={"enum": list(_REPORT_FILES)})] = "json",
) -> Response:
    """A job's report in any of its formats, or an attack's result as JSON."""
    if format not in _REPORT_FILES:
        raise InputError(f"format: {quote_value(format)} is not one of {', '.join(_REPORT_FILES)}")
    return _stream_output(context, job, _REPORT_FILES[format])


@router.get("/{id}/examples", response_class=StreamingResponse)
def read_examples(context: RequestContextDep, job: _JobDep) -> Response:
    """An audit's most affected users with their edited histories, as JSON Lines."""
    return _stream_output(context, job, EXAMPLES_FILE)


@router.get("/{id}/events", response_class=EventSourceResponse)
async def follow_job(context: RequestContextDep, job: _JobDep) -> AsyncIterable[JobView]:
    """Stream the job's state on each change, until the job ends or the server shuts down."""
    view, poll_intervals = JobView.model_validate(job), generate_poll_intervals()
    yield view
    while view.status in UNFINISHED_STATUSES and not context.shutdown_event.is_set():
        await asyncio.sleep(next(poll_intervals))
        try:
            latest_view = JobView.model_validate(await run_in_threadpool(_get_job, context, job.id))
        except NotFoundError:
            return
        if latest_view != view:
            view = latest_view
            yield view


@router.post("/{id}/cancel")
async def cancel_job(context: RequestContextDep, job: _JobDep) -> JobView:
    """Cancel the job within two seconds. For a training job, the response waits until its best model is stored."""
    await run_in_threadpool(
        request_cancellation, context.store, job.id, save_best_model=JOB_KINDS[job.kind].produces_model
    )
    deadline, poll_intervals = time.monotonic() + _CANCEL_TIMEOUT_SECONDS, generate_poll_intervals()
    while True:
        job = await run_in_threadpool(_get_job, context, job.id)
        if job.status not in UNFINISHED_STATUSES or time.monotonic() >= deadline:
            return JobView.model_validate(job)
        await asyncio.sleep(next(poll_intervals))
