"""Converts every error to an RFC 9457 problem document."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from redis import RedisError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from app.field_references import FieldReference, rewrite_flags
from app.openapi import build_json_schema
from models_store.errors import (
    ConflictError,
    DiskFullError,
    NotFoundError,
    QuotaExceededError,
    RateLimitError,
    UnavailableError,
    translate_error,
)
from seqaudit.core.errors import InputError, SeqauditError
from seqaudit.core.validation import describe_errors

_log = logging.getLogger(__name__)
_DEFAULT_RETRY_AFTER_SECONDS = 5
_MEDIA_TYPE = "application/problem+json"


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    fields: list[FieldReference] = Field([], description="the request fields that `detail` names")


PROBLEM_RESPONSES: dict[int | str, dict[str, Any]] = {
    "default": {"description": "A problem", "content": {_MEDIA_TYPE: {"schema": build_json_schema(Problem)}}}
}

# (error type, status, detail); the first match applies. If detail is None, the error's message is user-facing.
_ERROR_STATUSES: list[tuple[type[Exception], int, str | None]] = [
    (NotFoundError, 404, None),
    (ConflictError, 409, None),
    (QuotaExceededError, 413, None),
    (InputError, 422, None),
    (RateLimitError, 429, None),
    (DiskFullError, 507, None),
    (UnavailableError, 503, None),
    (SeqauditError, 500, None),
    (RedisError, 503, "the broker cannot be reached"),
    (ClientDisconnect, 400, "the caller disconnected"),
]


def _build_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    detail = detail.encode(errors="backslashreplace").decode()
    detail, fields = rewrite_flags(detail) if status == HTTPStatus.UNPROCESSABLE_ENTITY else (detail, [])
    problem = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, fields=fields)
    return Response(problem.model_dump_json(), status, headers, _MEDIA_TYPE)


def build_problem_response(error: Exception) -> Response:
    if isinstance(translated_error := translate_error(error), DiskFullError | UnavailableError):
        error = translated_error
    if isinstance(error, HTTPException):
        return _build_response(error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        return _build_response(422, describe_errors(error.errors()))
    for error_type, status, detail in _ERROR_STATUSES:
        if isinstance(error, error_type):
            retry_header = {"Retry-After": str(getattr(error, "retry_after", _DEFAULT_RETRY_AFTER_SECONDS))}
            return _build_response(status, detail or str(error), retry_header if status in (429, 503) else None)
    _log.error("The request failed unexpectedly", exc_info=error)
    return _build_response(500, "the request failed unexpectedly; the server's log has the cause")


def install_problem_handlers(app: FastAPI) -> None:
    """Override FastAPI's default handlers. All other errors propagate to `ObservabilityMiddleware`."""

    async def handle_error(_request: Request, error: Exception) -> Response:
        return build_problem_response(error)

    for error_type in (HTTPException, RequestValidationError):
        app.add_exception_handler(error_type, handle_error)
