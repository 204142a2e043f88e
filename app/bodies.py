"""Reads request bodies. Routes declare no body parameter, because FastAPI would read it before authentication."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json
from starlette.datastructures import FormData, UploadFile
from starlette.types import Message

from app.dependencies import RequestContext
from app.openapi import MULTIPART, FormFields
from models_store.store import MB
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.core.validation import Spec
from workers.settings import Settings

_MAX_FIELDS, _MAX_FILES = 32, 500  # a Parquet directory or a sharded checkpoint has many files
_MAX_INLINE_PARSE_BYTES = 8192  # up to this size, parsing is faster than dispatching to a thread
_BOOLEAN_ADAPTER = TypeAdapter(bool)


def get_content_length(request: Request) -> int:
    return int(request.headers.get("content-length", 0))


def _limit_body_size(request: Request, settings: Settings, setting: str) -> Request:
    """Return `request` with its body limited to the megabytes in `setting`.

    Starlette's built-in limit responds in plain text and does not state the limit.
    """
    size_error = HTTPException(413, f"the body is larger than {settings.describe_limit(setting, 'MB')}")
    limit_mb = getattr(settings, setting)
    if get_content_length(request) > limit_mb * MB:
        raise size_error
    received_bytes = 0

    async def receive() -> Message:
        nonlocal received_bytes
        message = await request.receive()
        received_bytes += len(message.get("body", b""))
        if received_bytes > limit_mb * MB:
            raise size_error
        return message

    return Request(request.scope, receive)


def _parse_json_object(text: str | bytes, source_name: str) -> dict[str, Any]:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise InputError(f"{source_name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{source_name} must be a JSON object")
    return value


async def read_json[SpecT: Spec](request: Request, settings: Settings, spec_type: type[SpecT]) -> SpecT:
    """Parse the body as `spec_type`. Content-Type is ignored, because `curl -d` sends an incorrect one."""
    body = await _limit_body_size(request, settings, "max_json_mb").body()

    def parse_body() -> SpecT:
        spec = spec_type.parse(_parse_json_object(body, "the body"))
        settings.validate_spec(dict(spec))
        return spec

    return parse_body() if len(body) <= _MAX_INLINE_PARSE_BYTES else await run_in_threadpool(parse_body)


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith(MULTIPART)


class Form:
    """A multipart form. It rejects unknown and repeated fields: an ignored `items` file would corrupt an audit."""

    def __init__(self, data: FormData, fields: FormFields) -> None:
        self._data = data
        for name in data:
            if name not in fields:
                raise InputError(f"unknown field {quote_value(name)}: the fields are {', '.join(fields)}")
            if len(self._get_parts(name)) > 1 and fields[name]["type"] != "array":
                raise InputError(f"{name}: send it only once")

    def _get_parts(self, name: str) -> list[UploadFile | str]:
        # Browsers send a blank field as empty text, or as an empty file without a name.
        parts = self._data.getlist(name)
        return [part for part in parts if (part if isinstance(part, str) else part.filename or part.size)]

    def filter_present(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._get_parts(name)]

    def get_files(self, name: str) -> list[UploadFile]:
        files = [part for part in self._get_parts(name) if isinstance(part, UploadFile)]
        if len(files) < len(self._get_parts(name)):
            raise InputError(f"{name}: must be a file, as in curl -F {name}=@FILE")
        return files

    def get_file(self, name: str) -> UploadFile:
        if not (files := self.get_files(name)):
            raise InputError(f"{name}: this file is required")
        return files[0]

    def get_text(self, name: str) -> str | None:
        part = next(iter(self._get_parts(name)), None)
        if isinstance(part, UploadFile):
            raise InputError(f"{name}: must be text, not a file")
        return part

    def parse_boolean(self, name: str) -> bool:
        try:
            return _BOOLEAN_ADAPTER.validate_python(self.get_text(name))
        except ValidationError:
            raise InputError(f"{name}: must be true or false") from None

    def get_small_file(self, name: str, max_mb: int = 1) -> UploadFile:
        if ((file := self.get_file(name)).size or 0) > max_mb * MB:
            raise InputError(f"{name}: larger than {max_mb} MB")
        return file

    async def read_json(self, name: str, max_file_mb: int = 1) -> dict[str, Any]:
        """Parse the JSON object in the text or file field `name`. Return an empty dict if the field is absent."""
        part = next(iter(self._get_parts(name)), "{}")
        text = part if isinstance(part, str) else await self.get_small_file(name, max_file_mb).read()
        return await run_in_threadpool(_parse_json_object, text, name)


@asynccontextmanager
async def read_form(request: Request, context: RequestContext, fields: FormFields) -> AsyncIterator[Form]:
    if not is_form(request):
        raise HTTPException(415, f"send {MULTIPART}, as in curl -F {next(iter(fields))}=@FILE")
    limited_request = _limit_body_size(request, context.settings, "max_upload_mb")
    context.store.require_disk_space(get_content_length(request))
    await run_in_threadpool(context.repository.require_capacity, get_content_length(request))
    async with limited_request.form(max_files=_MAX_FILES, max_fields=_MAX_FIELDS, max_part_size=MB) as data:
        yield Form(data, fields)
