"""Converts a job request to a stored job: idempotency keys, validation and storage."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, Header
from fastapi.concurrency import run_in_threadpool

from app.dependencies import RequestContext, RequestContextDep
from app.schemas import GATE_FLAGS, Body
from app.uploads import DATASET_FIELDS, MODEL_FIELDS, Uploads
from models_store.errors import ConflictError, NotFoundError
from models_store.job_summaries import summarize_spec
from models_store.records import Dataset, Job, Model, Resource
from models_store.repository import INPUT_KINDS
from models_store.store import Files
from seqaudit.core.errors import InputError
from seqaudit.gate.policy import load_policy
from seqaudit.models.item_map import ItemMap
from seqaudit.operations.audit.output import attach_pairing, dump_baseline
from seqaudit.operations.audit.plan import AuditPlan
from seqaudit.operations.audit.result import Report
from seqaudit.operations.extract.plan import ExtractionPlan
from seqaudit.operations.registry import OPERATIONS
from seqaudit.reports.ownership import PAIRING_FILE
from workers.kinds import JOB_KINDS

_log = logging.getLogger(__name__)
UPLOAD_FIELDS = {"model": MODEL_FIELDS, "dataset": DATASET_FIELDS}


@dataclass(frozen=True)
class IdempotencyKey:
    tenant: str
    key: str | None

    def derive_id(self, record_type: type[Resource], *request_parts: object) -> str:
        """Return a record id that is deterministic if there is a key, and random otherwise.

        It depends on `request_parts`, so that reusing the key for another request does not return this one's result.
        """
        if not self.key:
            return record_type.generate_id()
        return record_type.derive_id(json.dumps([self.tenant, self.key, *request_parts], sort_keys=True))


IdempotencyHeader = Annotated[
    str | None, Header(alias="idempotency-key", description="makes a repeated request idempotent")
]


async def _get_idempotency_key(context: RequestContextDep, key: IdempotencyHeader = None) -> IdempotencyKey:
    return IdempotencyKey(context.repository.tenant, key)


IdempotencyKeyDep = Annotated[IdempotencyKey, Depends(_get_idempotency_key)]


@dataclass(frozen=True)
class Submission:
    kind: str
    body: Body
    uploads: dict[str, tuple[Any, Files]] = field(default_factory=dict)  # by the id field that they replace
    baseline: Path | None = None

    def get_input(self, context: RequestContext, name: str) -> tuple[Any, Files]:
        """Return the record and files of the input `name`, whether it is stored or uploaded with the request."""
        if name in self.uploads:
            return self.uploads[name]
        record = context.repository.get(INPUT_KINDS[name], getattr(self.body, name))
        return record, context.store.get_files(record.id)

    def split_policy(self) -> tuple[dict[str, Any], dict[str, Any] | None]:
        fields = self.body.get_engine_fields()
        return fields, fields.pop("policy", None)


def _validate_training(context: RequestContext, submission: Submission, _directory: Path) -> None:
    dataset, _ = submission.get_input(context, "dataset")
    row_count = dict(submission.body)["epochs"] * dataset.summary["interactions"]
    context.settings.require_within_limit("max_training_rows", row_count, "the log's rows times the epochs")


def _validate_extraction(context: RequestContext, submission: Submission, _directory: Path) -> None:
    plan = ExtractionPlan.from_fields(*submission.split_policy())
    context.settings.validate_spec(dict(plan.spec))
    if Dataset.TITLES not in submission.get_input(context, "dataset")[1]:
        plan.require_inputs(has_titles=False)  # LLM settings are checked on the workers, which alone need them


def _validate_audit(context: RequestContext, submission: Submission, directory: Path) -> None:
    baseline = _write_baseline(context, submission, directory / Job.BASELINE)
    plan = AuditPlan.from_fields(*submission.split_policy(), baseline)
    if any(dict(submission.body)[flag] for flag in GATE_FLAGS) and not plan.is_gated:
        raise InputError("the verdict would be not_gated: pass a baseline, or a policy with limits")
    context.settings.validate_spec(dict(plan.spec))
    item_lists = plan.spec.get_item_lists()
    if plan.spec.target or item_lists:
        _, files = submission.get_input(context, "model")
        items = ItemMap(json.loads(context.store.read(files[Model.IDS])))
        plan.find_targets(items)
        for name, ids in item_lists.items():
            items.find_known_indices(ids, name)


def _write_baseline(context: RequestContext, submission: Submission, path: Path) -> Path | None:
    """Write the baseline, given as an upload, a job id or inline JSON, to `path`. Return None if there is none."""
    baseline = dict(submission.body)["baseline"]
    if baseline is None:
        return submission.baseline and submission.baseline.rename(path)
    if submission.baseline is not None:
        raise InputError("baseline: send it in spec or as a file, not both")
    if isinstance(baseline, str):
        job = context.repository.get(Job, baseline)
        if job.kind != "audit" or job.status != "succeeded":
            raise ConflictError(f"baseline: {job.id} is a {job.status} {job.kind}, and must be a succeeded audit")
        report = Report.model_validate_json(context.store.read(context.store.get_file(job.id, Job.REPORT)))
        if pairing := context.store.get_files(job.id).get(PAIRING_FILE):  # older reports embed it in report.json
            attach_pairing(report, context.store.read(pairing))
        path.write_text(dump_baseline(report), "utf-8")
    else:
        path.write_text(json.dumps(baseline), "utf-8")
    return path


# Optional validation per job kind, before the job is stored. Files written to the directory become the job's.
_VALIDATORS: dict[str, Callable[[RequestContext, Submission, Path], None]] = {
    "audit": _validate_audit,
    "train": _validate_training,
    "harden": _validate_training,
    "extract": _validate_extraction,
}


async def read_submission(context: RequestContext, kind: str, body_type: type[Body], uploads: Uploads) -> Submission:
    body = await run_in_threadpool(body_type.parse, await _read_spec(kind, uploads, context.settings.max_json_mb))
    context.settings.validate_spec(dict(body))
    ids = {name: getattr(body, name) for name in JOB_KINDS[kind].inputs}
    for name, stored_id in ids.items():
        if stored_id is not None and (redundant_fields := uploads.form.filter_present(UPLOAD_FIELDS[name])):
            raise InputError(f"{redundant_fields[0]}: omit it, since spec names a stored {name}")
    baseline = (
        await uploads.save(uploads.form.get_file("baseline")) if uploads.form.filter_present(["baseline"]) else None
    )
    submission = Submission(kind, body, baseline=baseline)
    log = await uploads.get_stored_dataset(ids.get("dataset"))
    if "dataset" in ids and log is None:
        log = submission.uploads["dataset"] = await uploads.read_dataset()
    if "model" in ids and ids["model"] is None:
        submission.uploads["model"] = await uploads.read_model(log)
    return submission


async def _read_spec(kind: str, uploads: Uploads, max_mb: int) -> dict[str, Any]:
    """Return the form's `spec`, merged with the keys that are also accepted as separate form fields."""
    form = uploads.form
    spec = await form.read_json("spec", max_mb)
    fields: dict[str, Any] = {name: form.parse_boolean(name) for name in form.filter_present(GATE_FLAGS)}
    if form.filter_present(["policy"]):
        path = await uploads.save(form.get_small_file("policy"))
        policy, _ = await run_in_threadpool(load_policy, path, OPERATIONS[kind].load_class("policy"))
        fields["policy"] = policy.model_dump(mode="json", exclude_unset=True)
    if duplicates := sorted(fields.keys() & spec.keys()):
        raise InputError(f"{duplicates[0]}: send it in spec or as a field, not both")
    return spec | fields


def submit_job(context: RequestContext, submission: Submission, idempotency_key: IdempotencyKey) -> Job:
    """Validate the job, then store it and its uploads atomically."""
    stored_ids, uploads = submission.body.resolve_inputs(context.repository), submission.uploads
    with context.store.scratch.create_directory() as directory, context.store.open_temporary_reference() as reference:
        if validate := _VALIDATORS.get(submission.kind):
            validate(context, submission, directory)
        files = reference.put({path.name: path for path in directory.iterdir()})
        spec = submission.body.get_engine_fields()
        job = Job(
            id=_derive_job_id(submission, idempotency_key, files),
            kind=submission.kind,
            inputs=stored_ids | {name: record.id for name, (record, _) in uploads.items()},
            spec=spec,
            settings=summarize_spec(spec) | _describe_baseline(submission),
        )
        job = context.repository.add(job, files, list(uploads.values()))
    _log.info("Accepted a job", extra={"job_id": job.id, "kind": job.kind})
    context.queues.dispatch()
    return job


def _describe_baseline(submission: Submission) -> dict[str, str]:
    baseline = submission.baseline or dict(submission.body).get("baseline")
    return {"baseline": baseline if isinstance(baseline, str) else "an uploaded report"} if baseline else {}


def find_existing_job(context: RequestContext, submission: Submission, idempotency_key: IdempotencyKey) -> Job | None:
    """Return the job that an identical request created, if any. `submission` must have no files."""
    with suppress(NotFoundError):
        return context.repository.get(Job, _derive_job_id(submission, idempotency_key, {}))
    return None


def _derive_job_id(submission: Submission, idempotency_key: IdempotencyKey, files: Files) -> str:
    request_fields = submission.body.model_dump(
        mode="json", exclude={*GATE_FLAGS, "wait", "baseline"}, exclude_unset=True
    )
    upload_fingerprints = [record.fingerprint for record, _ in submission.uploads.values()]
    return idempotency_key.derive_id(
        Job, submission.kind, request_fields, upload_fingerprints, [blob.sha256 for blob in files.values()]
    )
