"""Runs audits on a server, with the arguments, report and errors of `seqaudit.audit`."""

import json
import os
import re
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import httpx
from pydantic import ValidationError

from seqaudit.client.uploads import compute_fingerprint, get_side_file_name, list_checkpoint_files
from seqaudit.core.errors import InputError, SeqauditError
from seqaudit.core.files import hash_file, require_file
from seqaudit.core.formatting import quote_value
from seqaudit.core.progress import Progress, ignore_progress
from seqaudit.core.records import Example, JobProgress, JobState, Record, StoredUpload, generate_poll_intervals
from seqaudit.core.retry import RetryableError, call_with_retries, get_retryable_error
from seqaudit.core.validation import coerce_to_builtin
from seqaudit.data.spec import DataSpec
from seqaudit.gate.policy import PolicyInput
from seqaudit.operations.audit.output import (
    ReportInput,
    attach_pairing,
    dump_baseline,
    reserve_audit_directory,
    write_report,
)
from seqaudit.operations.audit.plan import AuditPlan
from seqaudit.operations.audit.result import Report
from seqaudit.reports.ownership import PAIRING_FILE

FormFiles = Sequence[tuple[str, str, Path]]  # (form field, file name, path)
# The server responds to an upload only after a worker has parsed it.
_TIMEOUT = httpx.Timeout(960, connect=10)
FilePath = str | os.PathLike[str]


class RemoteNotFoundError(InputError):
    """The server responded with 404."""


def _restore_flags(document: Mapping[str, Any], message_key: str, fields_key: str) -> str:
    """Return the error message in `document`, with each REST field replaced by its command-line flag."""
    message = document[message_key]
    for reference in document.get(fields_key) or []:
        if reference.get("flag"):
            message = message.replace(f"`{reference['field']}`", reference["flag"])
    return message


class Connection:
    def __init__(self, url: str, key: str) -> None:
        if not re.fullmatch(r"[!-~]+", key):
            raise InputError("set SEQAUDIT_API_KEY to the server's key, which is printable ASCII with no spaces")
        try:
            base_url = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise InputError(f"the server URL is invalid: {error}") from None
        if base_url.scheme not in ("http", "https") or not base_url.host or base_url.userinfo:
            raise InputError("the server URL must have the form https://HOST[:PORT], with no user or password")
        self._http = httpx.Client(base_url=base_url, headers={"Authorization": f"Bearer {key}"}, timeout=_TIMEOUT)

    def close(self) -> None:
        self._http.close()

    def get(self, route: str) -> bytes:
        return self._send("GET", route)

    def post(
        self, route: str, fields: Mapping[str, str], files: FormFiles, headers: Mapping[str, str] | None = None
    ) -> bytes:
        """Send a multipart form, streaming `files` from disk, and return the response body."""
        with ExitStack() as stack:
            parts: list[tuple[str, Any]] = [(name, (None, text)) for name, text in fields.items()]
            parts += [(field, (name, stack.enter_context(path.open("rb")))) for field, name, path in files]
            return self._send("POST", route, files=parts, headers=headers)

    def _send(self, method: str, route: str, **options: Any) -> bytes:
        try:
            response = self._http.request(method, route, **options)
        except httpx.RequestError as error:
            raise RetryableError(f"cannot reach {self._http.base_url}: {error or type(error).__name__}") from None
        if response.is_success:
            return response.content
        status = response.status_code
        is_problem = response.headers.get("content-type") == "application/problem+json"
        detail = (
            _restore_flags(response.json(), "detail", "fields") if is_problem else f"{status} {response.reason_phrase}"
        )
        message = f"the server refused {method} {route}: {detail}"
        if retryable_error := get_retryable_error(response, message):
            raise retryable_error
        if is_problem and response.is_client_error:
            raise (RemoteNotFoundError if status == 404 else InputError)(message)
        raise SeqauditError(message)


def parse_response[RecordT: Record](record_type: type[RecordT], content: bytes) -> RecordT:
    try:
        return record_type.model_validate_json(content)
    except ValidationError:
        excerpt = quote_value(content[:100].decode(errors="replace"))
        raise SeqauditError(
            f"the server's response is not a {record_type.__name__} of this seqaudit version: {excerpt}"
        ) from None


class Client:
    """A connection to a seqaudit server. Use it as a context manager, which closes the connection.

    Every method retries transient failures for several seconds, and then raises SeqauditError.

    Args:
        url: The server's base URL, as http(s)://HOST[:PORT].
        key: The API key. Defaults to the environment variable SEQAUDIT_API_KEY.

    Raises:
        InputError: `url` is malformed, or the key is missing or malformed.
    """

    def __init__(self, url: str, key: str | None = None) -> None:
        self._connection = Connection(url, (key or os.environ.get("SEQAUDIT_API_KEY", "")).strip())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def upload_dataset(self, path: FilePath, *, titles: FilePath | None = None, **options: Any) -> str:
        """Upload a log, unless the server already has an identical upload.

        Args:
            path: The log file, or a directory of Parquet parts, which is uploaded as one merged file.
            titles: A table of item ids and titles.
            **options: The fields of `DataSpec`.

        Returns:
            The dataset's id.

        Raises:
            InputError: An option is invalid, a file is missing, or the server rejects the log.
        """
        explicit_options = DataSpec.parse(options).model_dump(mode="json", exclude_unset=True)
        with ExitStack() as stack:
            if Path(path).is_dir():
                from seqaudit.data.parquet import merge_parts  # lazily, because importing Polars is slow

                path = stack.enter_context(merge_parts(Path(path)))
            return self._upload("datasets", [("data", path), ("titles", titles)], "options", explicit_options)

    def upload_model(
        self,
        path: FilePath,
        *,
        items: FilePath | None = None,
        settings: Mapping[str, Any] | None = None,
        extra: Sequence[FilePath] = (),
        dataset: str | None = None,
    ) -> str:
        """Upload a checkpoint, unless the server already has an identical upload.

        Args:
            path: The checkpoint file, or a Hugging Face directory. Its shards and config.json are included.
            items: A file of item ids in index order.
            settings: Settings that the checkpoint does not record.
            extra: Side files that the checkpoint's importer reads.
            dataset: The id of a dataset from which to infer settings and ids that are still unknown.

        Returns:
            The model's id.

        Raises:
            InputError: A file is missing, or the server rejects the checkpoint.
        """
        checkpoint, *other_files = dict.fromkeys([*list_checkpoint_files(Path(path)), *map(Path, extra)])
        files = [("checkpoint", checkpoint), ("items", items), *(("extra", side_file) for side_file in other_files)]
        return self._upload("models", files, "settings", coerce_to_builtin(settings or {}), dataset)

    def audit(
        self,
        model: str,
        dataset: str,
        *,
        out: FilePath | None = None,
        policy: PolicyInput | None = None,
        baseline: ReportInput | None = None,
        similarity_from: str | None = None,
        progress: Progress = ignore_progress,
        **fields: Any,
    ) -> Report:
        """Run an audit on the server and wait for it. Interrupting the call cancels the job.

        Args:
            model: The id from `upload_model`.
            dataset: The id from `upload_dataset`.
            out: A local directory to write the report into. If None, nothing is written.
            policy: A local TOML file of settings and limits, or a mapping with the same keys.
            baseline: An earlier audit's report, or its local path.
            similarity_from: The id of a model whose item similarities define the legal substitutes.
            progress: Called with `(stage, done, total)` during the run.
            **fields: The fields of `AuditSpec`.

        Returns:
            The report, as `seqaudit.audit` returns it.

        Raises:
            InputError: An input or field is invalid.
            SeqauditError: The job failed for another reason, or was cancelled.
        """
        with reserve_audit_directory(out, baseline, [policy]):
            plan = AuditPlan.from_fields(fields, policy, baseline)
            ids = {"model": model, "dataset": dataset, "similarity_from": similarity_from}
            report = self.report(self._run_job(plan, fields | ids, progress).id)
            report = report.model_copy(update=plan.source.locate_checks(report.checks))
            if out is not None:
                write_report(report, Path(out))
        return report

    def job(self, job_id: str) -> JobState:
        """Return the status and progress of the job `job_id`. Raise InputError if it does not exist."""
        job = parse_response(JobState, content := self._get(f"/jobs/{job_id}"))
        if job.error:
            job.error = _restore_flags(json.loads(content), "error", "error_fields")
        return job

    def report(self, job_id: str) -> Report:
        """Return the report of the audit `job_id`, with its examples and its private per-user results.

        Raises:
            InputError: The job does not exist, or has not succeeded.
        """
        report = parse_response(Report, self._get(f"/jobs/{job_id}/report"))
        if not report.pairing.has_user_results:
            attach_pairing(report, self._get(f"/jobs/{job_id}/files/{PAIRING_FILE}"))
        report.examples = [parse_response(Example, line) for line in self._get(f"/jobs/{job_id}/examples").splitlines()]
        return report

    def _get(self, route: str) -> bytes:
        return call_with_retries(lambda: self._connection.get(route))

    def _upload(
        self,
        collection: str,
        file_fields: Sequence[tuple[str, FilePath | None]],
        options_field: str,
        options: dict[str, Any],
        dataset: str | None = None,
    ) -> str:
        paths = [(field, Path(path)) for field, path in file_fields if path is not None]
        files = [(field, get_side_file_name(path) if field == "extra" else path.name, path) for field, path in paths]
        for _, path in paths:
            require_file(path)
        hashes = [(field, name, hash_file(path)) for field, name, path in files]
        log_fingerprint = (
            parse_response(StoredUpload, self._get(f"/datasets/{dataset}")).fingerprint if dataset else None
        )
        fingerprint_route = f"/{collection}/fingerprints/{compute_fingerprint(hashes, options, log_fingerprint)}"
        fields = {options_field: json.dumps(options)} | ({"dataset": dataset} if dataset else {})

        def find_or_upload() -> bytes:
            # Checked on every attempt, because an upload may have succeeded although its response was lost.
            with suppress(RemoteNotFoundError):
                return self._connection.get(fingerprint_route)
            return self._connection.post(f"/{collection}", fields, files)

        return parse_response(StoredUpload, call_with_retries(find_or_upload)).id

    def _run_job(self, plan: AuditPlan, fields: Mapping[str, Any], progress: Progress) -> JobState:
        """Return the succeeded job. If this process is interrupted, the job is cancelled."""
        with self._prepare_submission(plan, fields) as submit:
            job = None
            try:
                job = call_with_retries(submit)
                job = self._wait_for_job(job, progress)
            except BaseException as error:
                if job or not isinstance(error, SeqauditError):
                    with suppress(SeqauditError):
                        # An interrupted submission may have succeeded. It is idempotent, so a retry returns its id.
                        self._connection.post(f"/jobs/{(job or submit()).id}/cancel", {}, [])
                raise
        if job.status != "succeeded":
            raise (InputError if job.bad_input else SeqauditError)(job.error or f"{job.id} was {job.status}")
        return job

    @contextmanager
    def _prepare_submission(self, plan: AuditPlan, fields: Mapping[str, Any]) -> Iterator[Callable[[], JobState]]:
        policy = plan.policy and plan.policy.model_dump(exclude_unset=True)
        spec = json.dumps({**coerce_to_builtin(fields), "policy": policy})
        headers = {"Idempotency-Key": secrets.token_hex(16)}
        with tempfile.TemporaryDirectory() as directory:
            # As a file, because item lists can exceed the server's 1 MB limit on a text field.
            spec_path, baseline = Path(directory, "spec.json"), Path(directory, "baseline.json")
            spec_path.write_text(spec, "utf-8")
            files = [("spec", spec_path.name, spec_path)]
            if plan.baseline:
                files.append(("baseline", baseline.name, baseline))
                baseline.write_text(dump_baseline(plan.baseline), "utf-8")
            yield lambda: parse_response(JobState, self._connection.post("/audit", {}, files, headers))

    def _wait_for_job(self, job: JobState, progress: Progress) -> JobState:
        poll_intervals = generate_poll_intervals()
        while job.status in ("queued", "running"):
            job_progress = job.progress or JobProgress(stage=job.status, done=0, total=1)
            progress(job_progress.stage, job_progress.done, job_progress.total)
            time.sleep(next(poll_intervals))
            job = self.job(job.id)
        return job
