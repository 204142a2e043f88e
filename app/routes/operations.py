"""The synchronous /recommend and /attack routes, and a job submission route for every other registered operation."""

import asyncio
import math
import time
from contextlib import suppress
from functools import partial
from typing import Any, get_args

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from app.bodies import is_form, read_json
from app.dependencies import RequestContext, RequestContextDep
from app.openapi import build_openapi_body
from app.schemas import GATE_FLAGS, AttackBody, Body, RecommendBody, create_job_body_type
from app.submissions import (
    UPLOAD_FIELDS,
    IdempotencyHeader,
    IdempotencyKey,
    IdempotencyKeyDep,
    Submission,
    find_existing_job,
    read_submission,
    submit_job,
)
from app.uploads import FILE_SCHEMA, receive_uploads
from app.views import JobView
from models_store.errors import ConflictError, NotFoundError, UnavailableError
from models_store.jobs import request_cancellation
from models_store.records import UNFINISHED_STATUSES, Job
from seqaudit.core.errors import InputError, SeqauditError
from seqaudit.core.records import Recommendation, generate_poll_intervals
from seqaudit.operations.attack.result import AttackResult, AttackResults
from seqaudit.operations.registry import OPERATIONS
from workers.calls import CallTimeoutError, PreemptedError
from workers.kinds import JOB_KINDS
from workers.settings import SHORT

router = APIRouter(tags=["operations"])

_JSON_MEDIA_TYPE = "application/json"
_, _IDEMPOTENCY_HEADER = get_args(IdempotencyHeader)
_IDEMPOTENCY_PARAMETER = {
    "name": _IDEMPOTENCY_HEADER.alias,
    "in": "header",
    "description": _IDEMPOTENCY_HEADER.description,
    "schema": {"type": "string"},
}


async def check_connected(request: Request) -> None:
    """Raise ClientDisconnect if the caller has disconnected. The request body must already have been read."""
    if await request.is_disconnected():
        raise ClientDisconnect


async def wait_for_job(
    request: Request, context: RequestContext, job: Job, idempotency_key: IdempotencyKey, deadline: float = math.inf
) -> Job:
    """Return the job once it ends, `deadline` (in time.monotonic) passes, or the server starts to shut down."""
    intervals = generate_poll_intervals()
    try:
        while job.status in UNFINISHED_STATUSES and time.monotonic() < deadline and not context.shutdown_event.is_set():
            await asyncio.sleep(next(intervals))
            await check_connected(request)
            job = await context.run_lookup(context.repository.get, Job, job.id)
    except ClientDisconnect:
        if not idempotency_key.key:  # with an Idempotency-Key, a retry finds the job again
            with suppress(ConflictError):
                await run_in_threadpool(request_cancellation, context.store, job.id, save_best_model=False)
        raise
    return job


def make_job_error(job: Job) -> SeqauditError:
    """Return the exception that describes a failed or cancelled job."""
    if job.status == "cancelled":
        return ConflictError(f"{job.id} was cancelled")
    return (InputError if job.bad_input else SeqauditError)(job.error)


def delete_if_finished(context: RequestContext, job_id: str) -> None:
    with suppress(ConflictError, NotFoundError):
        context.repository.delete(Job, job_id)


def _build_job_response(job: Job, status: int = 202) -> Response:
    return Response(
        JobView.model_validate(job).model_dump_json(), status, {"Location": f"/jobs/{job.id}"}, _JSON_MEDIA_TYPE
    )


async def call_short_worker(
    request: Request, context: RequestContext, kind: str, inputs: dict[str, str], spec: dict[str, Any], timeout: float
) -> Response:
    check_cancelled, tenant = partial(check_connected, request), context.repository.tenant
    result = await context.call_client.call(
        SHORT, kind, inputs, spec, timeout, tenant=tenant, check_cancelled=check_cancelled
    )
    return Response(result, media_type=_JSON_MEDIA_TYPE)


async def _call_worker(request: Request, context: RequestContext, kind: str, body: Body, timeout: float) -> Response:
    inputs = await context.run_lookup(body.resolve_inputs, context.repository)
    return await call_short_worker(request, context, kind, inputs, body.get_engine_fields(), timeout)


@router.post("/recommend", response_model=Recommendation, openapi_extra=build_openapi_body(RecommendBody))
async def recommend(request: Request, context: RequestContextDep) -> Response:
    """The model's top k for one history."""
    body = await read_json(request, context.settings, RecommendBody)
    return await _call_worker(request, context, "recommend", body, context.settings.max_call_seconds)


@router.post(
    "/attack",
    response_model=AttackResult | AttackResults,
    responses={202: {"model": JobView, "description": "It exceeded `wait` or is projected to, and continues as a job"}},
    openapi_extra=build_openapi_body(AttackBody) | {"parameters": [_IDEMPOTENCY_PARAMETER]},
)
async def attack(request: Request, context: RequestContextDep) -> Response:
    """Attack one history, or each of `sequences`. Nothing is stored unless the status is 202."""
    body = await read_json(request, context.settings, AttackBody)
    # Not IdempotencyKeyDep or a Header parameter, whose resolution is a large part of the web process's time per call.
    idempotency_key = IdempotencyKey(context.repository.tenant, request.headers.get(_IDEMPOTENCY_HEADER.alias))
    submission = Submission("attack", body)
    if idempotency_key.key and (
        job := await run_in_threadpool(find_existing_job, context, submission, idempotency_key)
    ):
        return _build_job_response(job)
    timeout = min(body.wait, context.settings.max_call_seconds)
    deadline = time.monotonic() + timeout
    if timeout > 0:
        try:
            return await _call_worker(request, context, "attack", body, timeout)
        except CallTimeoutError as error:
            await check_connected(request)
            if isinstance(error, PreemptedError):
                return await _continue_as_job(request, context, submission, idempotency_key, deadline)
    return _build_job_response(await run_in_threadpool(submit_job, context, submission, idempotency_key))


async def _continue_as_job(
    request: Request, context: RequestContext, submission: Submission, idempotency_key: IdempotencyKey, deadline: float
) -> Response:
    """Finish a preempted attack as a job, with the response that its synchronous call would have returned.

    The job is deleted afterwards, unless the status is 202 or the request has an Idempotency-Key.
    """
    job = await run_in_threadpool(submit_job, context, submission, idempotency_key)
    is_temporary = not idempotency_key.key
    try:
        job = await wait_for_job(request, context, job, idempotency_key, deadline)
        if job.status in UNFINISHED_STATUSES:
            is_temporary = False
            return _build_job_response(job)
        if job.status != "succeeded":
            raise make_job_error(job)
        result = await run_in_threadpool(lambda: context.store.read(context.store.get_file(job.id, Job.REPORT)))
        return Response(result, media_type=_JSON_MEDIA_TYPE)
    finally:
        if is_temporary:
            await run_in_threadpool(delete_if_finished, context, job.id)


async def _wait_for_verdict(
    request: Request, context: RequestContext, job: Job, idempotency_key: IdempotencyKey
) -> Response:
    """Wait for the job. Every outcome except a pass has an error status, so that `curl --fail` can gate on it."""
    job = await wait_for_job(request, context, job, idempotency_key)
    if job.status in UNFINISHED_STATUSES:
        raise UnavailableError(f"the server is shutting down; {job.id} continues after it restarts")
    if job.status != "succeeded":
        raise make_job_error(job)
    if job.verdict != "pass":
        detail = f"the verdict is {job.verdict}: see /jobs/{job.id}/report?format=markdown"
        raise HTTPException(412, detail, {"Location": f"/jobs/{job.id}"})
    return _build_job_response(job, 200)


def _add_job_route(kind: str) -> None:
    json_body_type = create_job_body_type(kind, in_form=False)
    form_body_type = create_job_body_type(kind, in_form=True)
    form_fields = {
        name: schema for input_name in JOB_KINDS[kind].inputs for name, schema in UPLOAD_FIELDS[input_name].items()
    }
    form_fields["spec"] = {"type": "string", "description": "the JSON body; its ids replace uploads"}
    if "baseline" in json_body_type.model_fields:
        form_fields["baseline"] = FILE_SCHEMA | {"description": "an earlier audit's report.json"}
    if "policy" in json_body_type.model_fields:
        form_fields["policy"] = FILE_SCHEMA | {"description": "a policy file, such as seqaudit.toml"}
    gate_flags = {name: field for name, field in json_body_type.model_fields.items() if name in GATE_FLAGS}
    form_fields |= {name: {"type": "boolean", "description": field.description} for name, field in gate_flags.items()}
    summary = OPERATIONS[kind].summary

    @router.post(
        f"/{kind}",
        name=OPERATIONS[kind].python_name,
        description=f"{summary[0].upper()}{summary[1:]}. Accepts stored ids as JSON, or uploads as a form.",
        status_code=202,
        response_model=JobView,
        responses={200: {"model": JobView, "description": "With `require_pass`: the verdict is pass"}}
        if gate_flags
        else None,
        openapi_extra=build_openapi_body(json_body_type, form_fields),
    )
    async def start_job(request: Request, context: RequestContextDep, idempotency_key: IdempotencyKeyDep) -> Response:
        if is_form(request):
            async with receive_uploads(request, context, form_fields) as uploads:
                submission = await read_submission(context, kind, form_body_type, uploads)
                job = await run_in_threadpool(submit_job, context, submission, idempotency_key)
        else:
            submission = Submission(kind, await read_json(request, context.settings, json_body_type))
            job = await run_in_threadpool(submit_job, context, submission, idempotency_key)
        if dict(submission.body).get("require_pass"):
            return await _wait_for_verdict(request, context, job, idempotency_key)
        return _build_job_response(job)


for _kind in JOB_KINDS:
    if _kind != "attack":
        _add_job_route(_kind)
