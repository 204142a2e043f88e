"""Reads, writes and clears an audit's output directory."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from seqaudit.core.errors import InputError
from seqaudit.core.files import require_file
from seqaudit.core.formatting import quote_value
from seqaudit.core.records import Example, Record
from seqaudit.core.validation import describe_errors
from seqaudit.operations.audit.result import Pairing, Report
from seqaudit.operations.audit.view import AuditView
from seqaudit.reports.folder import AUDIT_EVIDENCE_FILES, reserve_directory, write_folder
from seqaudit.reports.ownership import EXAMPLES_FILE, PAIRING_FILE, REPORT_FILE

ReportInput = Report | str | PathLike[str]


def resolve_report_path(report_input: str | PathLike[str]) -> Path:
    """Return `report_input`, or the report.json in it if it is a directory."""
    return Path(report_input, REPORT_FILE) if Path(report_input).is_dir() else Path(report_input)


def load_report(report_input: ReportInput) -> Report:
    """Read a report without its examples. If the file is named report.json, also attach its sibling pairing.json."""
    from seqaudit.operations.audit.pairing import complete_report

    if isinstance(report_input, Report):
        return complete_report(report_input)
    path = resolve_report_path(report_input)
    require_file(path)
    try:
        report = Report.model_validate_json(path.read_text("utf-8-sig"))
        if path.name == REPORT_FILE and (pairing_path := path.with_name(PAIRING_FILE)).is_file():
            attach_pairing(report, pairing_path.read_bytes())
        report = complete_report(report)
    except ValueError as error:
        cause = describe_errors(error.errors()) if isinstance(error, ValidationError) else error
        raise InputError(f"{path.name} is not an audit's whole report.json: {cause}") from None
    if unknown_settings := report.settings.model_extra:
        names = ", ".join(map(quote_value, unknown_settings))
        raise InputError(f"{path.name} has settings that this release lacks ({names}): upgrade seqaudit")
    return report


def read_examples(directory: Path) -> Iterator[Example]:
    require_file(directory / EXAMPLES_FILE)
    try:
        with (directory / EXAMPLES_FILE).open("rb") as file:
            yield from (Example.model_validate_json(line.removeprefix(BOM_UTF8)) for line in file if line.strip())
    except ValidationError as error:
        raise InputError(f"{EXAMPLES_FILE} is damaged: {describe_errors(error.errors())}") from None


def reserve_audit_directory(
    out: str | PathLike[str] | None, baseline: object, inputs: Iterable[object] = ()
) -> AbstractContextManager[None]:
    """Call `reserve_directory` with the audit's files, and protect `baseline` (a file or directory) as an input."""
    baseline_paths = [baseline, Path(baseline, REPORT_FILE)] if isinstance(baseline, str | PathLike) else []
    return reserve_directory(out, AUDIT_EVIDENCE_FILES, [*baseline_paths, *inputs])


def write_report(report: Report, directory: Path) -> None:
    """Write the report in every format to `directory`, with examples.jsonl and pairing.json."""

    def write_examples(path: Path) -> None:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(example.model_dump_json() + "\n" for example in report.examples)

    def write_pairing(path: Path) -> None:
        path.write_text(dump_pairing(report), "utf-8")

    write_folder(AuditView(report), directory, {EXAMPLES_FILE: write_examples, PAIRING_FILE: write_pairing})


class PrivateData(Record):
    """The content of pairing.json."""

    schema_version: Literal[1] = Field(1, alias="schema")
    pairing: Pairing
    titles: dict[str, str]  # including those of the items in the examples


def dump_pairing(report: Report) -> str:
    """Return the text of pairing.json."""
    return PrivateData(pairing=report.pairing, titles=report.titles).model_dump_json() + "\n"


def attach_pairing(report: Report, text: str | bytes) -> None:
    """Restore the report's private fields from the text of pairing.json. Another audit's file is ignored."""
    try:
        private_data = PrivateData.model_validate_json(text)
    except ValidationError as error:
        raise InputError(f"{PAIRING_FILE} is damaged: {describe_errors(error.errors())}") from None
    if private_data.pairing.redact() == report.pairing:
        report.pairing, report.titles = private_data.pairing, private_data.titles


def dump_baseline(report: Report) -> str:
    """Return report.json with the private pairing inline, to pass a baseline to a job as one file."""
    return json.dumps(report.model_dump(mode="json") | {"pairing": report.pairing.model_dump(mode="json")})
