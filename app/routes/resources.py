"""Routes that upload models and datasets, and those that they share with jobs: list, read, delete and download."""

from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import Field

from app.bodies import Form, read_json
from app.dependencies import RequestContextDep
from app.openapi import FormFields, build_json_schema, build_openapi_body
from app.submissions import IdempotencyKey, IdempotencyKeyDep
from app.uploads import DATASET_FIELDS, MODEL_FIELDS, receive_uploads
from app.views import DatasetView, FileView, KeyView, ModelView, Page
from models_store.blobs import Blob
from models_store.errors import NotFoundError
from models_store.records import MAX_LABEL_LENGTH, Dataset, Model, Resource, Upload
from models_store.store import MB, Store
from seqaudit.checkpoints.settings import SettingOverrides
from seqaudit.core.formatting import quote_value
from seqaudit.core.validation import Spec
from seqaudit.data.spec import DataSpec
from seqaudit.reports.folder import RENDERINGS

_MEDIA_TYPES = {
    ".json": "application/json",
    ".jsonl": "application/x-ndjson",
    ".csv": "text/csv",
    ".txt": "text/plain",
    **{PurePath(rendering.file).suffix: rendering.media_type for rendering in RENDERINGS.values()},
}
# Outputs contain user-supplied text and histories, so browsers must neither execute nor cache them.
_SECURITY_HEADERS = {
    "Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def create_resource_router[ResourceT: Resource](
    record_type: type[ResourceT],
    view_type: Any,
    to_view: Callable[[ResourceT], object],
    build_conditions: Callable[..., list[Any]] = lambda: [],
) -> APIRouter:
    """`build_conditions` is a dependency that converts the list route's query parameters to SQL conditions."""
    resource_name = record_type.resource_name
    router = APIRouter(prefix=f"/{resource_name}s", tags=[f"{resource_name}s"])

    @router.get("", name=f"list_{resource_name}s", response_model=Page[view_type])
    def list_records(
        context: RequestContextDep,
        conditions: Annotated[list[Any], Depends(build_conditions)],
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    ) -> object:
        """List the tenant's records, newest first."""
        records, total = context.repository.list_page(record_type, limit, offset, conditions)
        return {"items": [to_view(record) for record in records], "total": total}

    @router.get("/{id}", name=f"read_{resource_name}", response_model=view_type)
    def read_record(context: RequestContextDep, id: str) -> object:
        return to_view(context.repository.get(record_type, id))

    @router.delete("/{id}", name=f"delete_{resource_name}", status_code=204)
    def delete_record(context: RequestContextDep, id: str) -> None:
        """Delete the record and its files. Returns 409 while an unfinished job depends on it."""
        context.repository.delete(record_type, id)

    return router


def stream_blob(store: Store, blob: Blob) -> Response:
    file = store.blobs.open(blob.sha256)  # before streaming starts, so that an error can still set the status

    def read_chunks() -> Iterator[bytes]:
        with file:
            yield from iter(lambda: file.read(MB), b"")

    blob_headers = {
        "Content-Length": str(blob.size),
        "Content-Disposition": f'attachment; filename="{quote(blob.name)}"',
    }
    media_type = _MEDIA_TYPES.get(PurePath(blob.name).suffix, "application/octet-stream")
    return StreamingResponse(read_chunks(), headers=_SECURITY_HEADERS | blob_headers, media_type=media_type)


def add_file_routes(router: APIRouter, record_type: type[Resource]) -> None:
    def get_files_by_name(context: RequestContextDep, id: str) -> dict[str, Blob]:
        return {
            blob.name: blob for blob in context.store.get_files(context.repository.get(record_type, id).id).values()
        }

    @router.get("/{id}/files", name=f"list_{record_type.resource_name}_files", response_model=list[FileView])
    def list_files(context: RequestContextDep, id: str) -> object:
        return list(get_files_by_name(context, id).values())

    @router.get("/{id}/files/{name}", name=f"read_{record_type.resource_name}_file", response_class=StreamingResponse)
    def read_file(context: RequestContextDep, id: str, name: str) -> Response:
        if (blob := get_files_by_name(context, id).get(name)) is None:
            raise NotFoundError(f"{id} has no file named {quote_value(name)}")
        return stream_blob(context.store, blob)


class LabelBody(Spec):
    label: str | None = Field(min_length=1, max_length=MAX_LABEL_LENGTH, pattern=r"^[^\x00-\x1f]*$")


def _create_upload_router[UploadT: Upload](record_type: type[UploadT], view_type: Any) -> APIRouter:
    router, resource_name = (
        create_resource_router(record_type, view_type, view_type.from_record),
        record_type.resource_name,
    )

    @router.patch(
        "/{id}", name=f"label_{resource_name}", response_model=view_type, openapi_extra=build_openapi_body(LabelBody)
    )
    async def set_label(request: Request, context: RequestContextDep, id: str) -> object:
        """Set the label, or remove it with null."""
        await context.run_lookup(context.repository.get, record_type, id)  # a 404 takes precedence over a 422
        body = await read_json(request, context.settings, LabelBody)
        return view_type.from_record(await run_in_threadpool(context.repository.set_label, record_type, id, body.label))

    @router.get("/fingerprints/{fingerprint}", name=f"find_{resource_name}", response_model=view_type)
    def find_upload(context: RequestContextDep, fingerprint: str) -> object:
        """Return the record with this upload fingerprint, so that a client can skip the upload."""
        return view_type.from_record(context.repository.find_by_fingerprint(record_type, fingerprint))

    return router


def _read_label(form: Form) -> str | None:
    return LabelBody.parse({"label": form.get_text("label")}).label


def _assign_identity(upload: Upload, label: str | None, idempotency_key: IdempotencyKey) -> None:
    upload.id = idempotency_key.derive_id(type(upload), upload.fingerprint, *filter(None, [label]))
    upload.label = label


def _add_content_schema(fields: FormFields, name: str, spec_type: type[Spec]) -> FormFields:
    """Document the JSON object in the text field `name`."""
    return {**fields, name: {**fields[name], "contentSchema": build_json_schema(spec_type)}}


_LABEL_FIELD = {"type": "string", "description": "a name by which to recognize the upload"}
_MODEL_FIELDS: FormFields = {
    **_add_content_schema(MODEL_FIELDS, "settings", SettingOverrides),
    "label": _LABEL_FIELD,
    "dataset": {"type": "string", "description": "the id of a dataset from which to infer missing settings"},
}
_DATASET_FIELDS: FormFields = {**_add_content_schema(DATASET_FIELDS, "options", DataSpec), "label": _LABEL_FIELD}

models = _create_upload_router(Model, ModelView)
datasets = _create_upload_router(Dataset, DatasetView)
keys = APIRouter(tags=["keys"])


@models.post("", status_code=201, openapi_extra=build_openapi_body(form=_MODEL_FIELDS))
async def upload_model(request: Request, context: RequestContextDep, idempotency_key: IdempotencyKeyDep) -> ModelView:
    """Parse a checkpoint without executing any code in it, and store its weights."""
    async with receive_uploads(request, context, _MODEL_FIELDS) as uploads:
        label = _read_label(uploads.form)
        model, files = await uploads.read_model(await uploads.get_stored_dataset(uploads.form.get_text("dataset")))
        _assign_identity(model, label, idempotency_key)
        return ModelView.from_record(await run_in_threadpool(context.repository.add, model, files))


@datasets.post("", status_code=201, openapi_extra=build_openapi_body(form=_DATASET_FIELDS))
async def upload_dataset(
    request: Request, context: RequestContextDep, idempotency_key: IdempotencyKeyDep
) -> DatasetView:
    """Validate and store an interaction log."""
    async with receive_uploads(request, context, _DATASET_FIELDS) as uploads:
        label = _read_label(uploads.form)
        dataset, files = await uploads.read_dataset()
        _assign_identity(dataset, label, idempotency_key)
        return DatasetView.from_record(await run_in_threadpool(context.repository.add, dataset, files))


@keys.get("/key")
def read_key(context: RequestContextDep) -> KeyView:
    """The name, tenant and access level of the caller's key."""
    return KeyView.model_validate(context.key)


add_file_routes(models, Model)
