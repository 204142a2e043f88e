"""Converts uploaded files to records. A record is stored only after a worker has parsed its files."""

import json
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath
from typing import Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile

from app.bodies import Form, FormFields, read_form
from app.dependencies import RequestContext
from models_store.blobs import Blob
from models_store.records import Dataset, Model
from models_store.store import MB, Files
from seqaudit.client.uploads import compute_fingerprint, get_side_file_name
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.data.spec import DataSpec
from workers.settings import UPLOADS

DatasetEntry = tuple[Dataset, Files]

_QUEUE_TIMEOUT_SECONDS = 3600  # the maximum time that an upload waits for a worker
_MAX_NAME_BYTES = 240
_MAX_PART_DEPTH = 10
FILE_SCHEMA = {"type": "string", "format": "binary"}

MODEL_FIELDS: FormFields = {
    "checkpoint": FILE_SCHEMA,
    "items": FILE_SCHEMA | {"description": "the model's item ids, in index order"},
    "extra": {"type": "array", "items": FILE_SCHEMA, "description": "side files, such as config.json and other shards"},
    "settings": {"type": "string", "description": "a JSON object of settings that the checkpoint lacks"},
}
DATASET_FIELDS: FormFields = {
    "data": FILE_SCHEMA,
    "parts": {"type": "array", "items": FILE_SCHEMA, "description": "a Parquet directory's files, instead of data"},
    "titles": FILE_SCHEMA | {"description": "the items' titles, for reports"},
    "options": {"type": "string", "description": "a JSON object of options for parsing the log"},
}


def sanitize_filename(name: str | None) -> str:
    """Return the last component of a client's path, unchanged if possible, since importers parse settings from it."""
    basename = re.split(r"[/\\]", name or "")[-1]
    printable = "".join(character if character.isprintable() else "_" for character in basename)
    truncated = printable.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")  # keeps the extension
    return truncated if truncated.strip(". ") else "upload"


def sanitize_side_file_path(name: str | None) -> str:
    """Like `sanitize_filename`, but keep the parent directories in which an importer expects the file."""
    return get_side_file_name(PurePosixPath(*map(sanitize_filename, re.split(r"[/\\]", name or ""))))


def _sanitize_part_paths(names: list[str]) -> list[str]:
    """Return the relative paths `names` below one root directory. Subdirectories are kept, since they hold columns."""
    paths = [[sanitize_filename(part) for part in re.split(r"[/\\]", name)] for name in names]
    if max(map(len, paths)) > _MAX_PART_DEPTH:
        raise InputError(f"parts: a file name has more than {_MAX_PART_DEPTH} path components")
    has_root = all(len(path) > 1 and path[0] == paths[0][0] for path in paths)
    return ["/".join(path if has_root else ["parts", *path]) for path in paths]


def _reject_path_conflicts(names: list[str]) -> None:
    """Raise InputError if a relative path in `names` is repeated, or is a parent directory of another."""
    directories = {str(directory) for name in names for directory in PurePosixPath(name).parents}
    for name in names:
        if names.count(name) > 1 or name in directories:
            raise InputError(f"two files are named {quote_value(name)}: rename one")


def _compute_blob_fingerprint(
    blobs: list[tuple[str, Blob]], options: dict[str, Any], log_fingerprint: str | None = None
) -> str:
    return compute_fingerprint([(field, blob.name, blob.sha256) for field, blob in blobs], options, log_fingerprint)


class Uploads:
    """A request's files. They are deleted when `receive_uploads` exits, so store them inside its context."""

    def __init__(self, context: RequestContext, form: Form, cleanup: ExitStack) -> None:
        self._context = context
        self.form = form
        self._directory = cleanup.enter_context(context.store.scratch.create_directory())
        self._temporary_reference = cleanup.enter_context(context.store.open_temporary_reference())

    async def read_model(self, log: DatasetEntry | None) -> tuple[Model, Files]:
        """Parse the form's checkpoint. Settings that it does not record are inferred from `log`."""
        settings, blobs = await self.form.read_json("settings"), await self._store_fields("checkpoint", "items")
        side_files = self.form.get_files("extra")
        names = [sanitize_side_file_path(upload.filename) for upload in side_files]
        _reject_path_conflicts(names)
        side_file_blobs = await self._store_blobs(dict(zip(names, side_files, strict=True)))
        extra = [replace(blob, name=name) for name, blob in side_file_blobs.items()]
        # A whole directory uploaded as `extra` includes the checkpoint.
        extra = [blob for blob in extra if blob != blobs["checkpoint"]]
        _reject_path_conflicts([blob.name for blob in (blobs["checkpoint"], *extra)])
        spec = {"settings": settings, "extra": list(map(asdict, extra)), "options": log and log[0].options}
        summary, files = await self._parse_on_worker("read_model", {**blobs, **(log[1] if log else {})}, spec)
        form_blobs = [*blobs.items(), *(("extra", blob) for blob in extra)]
        fingerprint = _compute_blob_fingerprint(form_blobs, settings, log[0].fingerprint if log else None)
        return Model(id=Model.generate_id(), fingerprint=fingerprint, summary=summary), files

    async def read_dataset(self) -> DatasetEntry:
        options = DataSpec.parse(await self.form.read_json("options")).model_dump(mode="json", exclude_unset=True)
        parts = await self._store_parts()
        blobs = await self._store_fields(None if parts else "data", Dataset.TITLES)
        fingerprint = _compute_blob_fingerprint([*blobs.items(), *(("parts", blob) for blob in parts)], options)
        if not parts:
            blobs[Dataset.FILE] = blobs.pop("data")
        spec = {"options": options, "parts": list(map(asdict, parts))}
        summary, parsed_files = await self._parse_on_worker("read_dataset", blobs, spec)
        return Dataset(
            id=Dataset.generate_id(), fingerprint=fingerprint, summary=summary, options=options
        ), blobs | parsed_files

    async def get_stored_dataset(self, dataset_id: str | None) -> DatasetEntry | None:
        def get_entry(record_id: str) -> DatasetEntry:
            return self._context.repository.get(Dataset, record_id), self._context.store.get_files(record_id)

        return None if dataset_id is None else await run_in_threadpool(get_entry, dataset_id)

    async def save(self, upload: UploadFile) -> Path:
        path = Path(tempfile.mkdtemp(dir=self._directory), sanitize_filename(upload.filename))
        with path.open("wb") as file:
            await run_in_threadpool(shutil.copyfileobj, upload.file, file, MB)
        return path

    async def _store_fields(self, required: str | None, optional: str) -> dict[str, Blob]:
        fields = filter(None, (required, *self.form.filter_present([optional])))
        return await self._store_blobs({field: self.form.get_file(field) for field in fields})

    async def _store_parts(self) -> list[Blob]:
        if not (files := self.form.get_files("parts")):
            return []
        if self.form.filter_present(["data"]):
            raise InputError("parts: send data or parts, not both")
        names = _sanitize_part_paths([upload.filename or "" for upload in files])
        _reject_path_conflicts(names)
        blobs = await self._store_blobs(dict(zip(names, files, strict=True)))
        return [replace(blob, name=name) for name, blob in blobs.items()]

    async def _store_blobs(self, uploads: Mapping[str, UploadFile]) -> dict[str, Blob]:
        paths = {role: await self.save(upload) for role, upload in uploads.items()}
        return await run_in_threadpool(self._temporary_reference.put, paths)

    async def _parse_on_worker(
        self, kind: str, files: Files, spec: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Blob]]:
        """Run the worker call `kind` on `files`, and return its summary and the files that it produced."""
        inputs = {role: asdict(blob) for role, blob in files.items()}
        timeout = _QUEUE_TIMEOUT_SECONDS + self._context.settings.max_upload_seconds
        spec = spec | {"hold": self._temporary_reference.owner}
        tenant = self._context.repository.tenant
        result = json.loads(await self._context.call_client.call(UPLOADS, kind, inputs, spec, timeout, tenant=tenant))
        return result["summary"], {role: Blob(**blob) for role, blob in result["files"].items()}


@asynccontextmanager
async def receive_uploads(request: Request, context: RequestContext, fields: FormFields) -> AsyncIterator[Uploads]:
    cleanup = ExitStack()
    try:
        async with read_form(request, context, fields) as form:
            yield Uploads(context, form, cleanup)
    finally:
        await run_in_threadpool(cleanup.close)  # deleting a large file would block the event loop
