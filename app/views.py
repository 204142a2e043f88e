"""The response models of resources."""

from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from app.field_references import FieldReference, rewrite_flags
from models_store.job_summaries import JobSummary
from models_store.records import Access, Dataset, Model
from seqaudit.core.records import JobState, ModelSummary, StoredUpload
from seqaudit.data.spec import DataSummary
from workers.kinds import JOB_KINDS


class _ResourceView(BaseModel):
    created_at: datetime


class _UploadView(_ResourceView, StoredUpload):
    label: str | None = Field(description="the name that a user gave it; `name` is the uploaded file's")


def _get_upload_fields(upload: Model | Dataset) -> dict[str, Any]:
    return {name: getattr(upload, name) for name in _UploadView.model_fields} | upload.summary


class ModelView(ModelSummary, _UploadView):
    @classmethod
    def from_record(cls, model: Model) -> Self:
        return cls(**_get_upload_fields(model))


class DatasetView(DataSummary, _UploadView):
    options: dict[str, Any]

    @classmethod
    def from_record(cls, dataset: Dataset) -> Self:
        return cls(options=dataset.options, **_get_upload_fields(dataset))


class JobView(JobState, _ResourceView):
    model_config = ConfigDict(from_attributes=True)

    kind: str = Field(json_schema_extra={"enum": list(JOB_KINDS)})
    inputs: dict[str, str]
    settings: dict[str, Any] = Field(description="the request's settings and limits, without histories or long lists")
    summary: JobSummary | None = Field(description="the main metrics of a succeeded job's report")
    error_fields: list[FieldReference] = Field([], description="the request fields that `error` names")
    model: str | None = Field(
        description="the id of the trained model, or of the best so far if the job did not succeed"
    )
    interruptions: int = Field(description="the number of worker crashes during the job")
    started_at: datetime | None
    finished_at: datetime | None

    @model_validator(mode="after")
    def _rewrite_error(self) -> Self:
        if self.error and not self.error_fields:
            self.error, self.error_fields = rewrite_flags(self.error)
        return self


class FileView(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    name: str
    size: int
    sha256: str


class KeyView(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    name: str
    tenant: str
    access: Access


class Page[T](BaseModel):
    items: list[T]
    total: int
