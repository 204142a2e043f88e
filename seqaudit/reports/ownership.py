"""Identifies the files that seqaudit wrote into an output directory, and adds the private ones to .gitignore."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from seqaudit.core.files import MODEL_SIGNATURE, matches_signature

REPORT_FILE = "report.json"
EXAMPLES_FILE = "examples.jsonl"
PAIRING_FILE = "pairing.json"
SURROGATE_FILE = "copy.safetensors"
SUSPECT_ROWS_FILE = "suspect_rows.csv"
SUSPECT_ACCOUNTS_FILE = "suspect_accounts.csv"
CLEANED_LOG_FILE = "cleaned.parquet"
# Unlike EXAMPLES_FILE and PAIRING_FILE, these are usable without their report, so `clear_folder` never deletes them.
ARTIFACT_FILES = {SURROGATE_FILE, SUSPECT_ROWS_FILE, SUSPECT_ACCOUNTS_FILE, CLEANED_LOG_FILE}
_REPORT_KEYS = {"schema", "verdict", "findings", "version", "timing"}
_CSV_PREFIX = rb'\xef\xbb\xbf"rank",'
HTML_SIGNATURE = rb'<!doctype html>.*<p class="brand">seqaudit</p>'
# Regular expressions for the start of each file. They must also match the output of every earlier release.
_SIGNATURES = {
    "report.html": HTML_SIGNATURE,
    "report.md": rb"## \S+ seqaudit: ",
    "report.sarif": rb'\{.*?"driver": \{\s*"name": "seqaudit"',
    "junit.xml": rb'<\?xml[^>]*>\s*<testsuites [^>]*name="seqaudit"',
    EXAMPLES_FILE: rb'\Z|\{"user":[^\n]*?"method":[^\n]*?"next_item":[^\n]*?"sequence":\[',
    PAIRING_FILE: rb'\{\s*"schema":\s*\d+,\s*"pairing":',
    SURROGATE_FILE: MODEL_SIGNATURE,
    SUSPECT_ROWS_FILE: _CSV_PREFIX + rb'"line","user_id","item_id","\w+","suggested"',
    SUSPECT_ACCOUNTS_FILE: _CSV_PREFIX + rb'"user_id","change_score"',
}
_GITIGNORE_COMMENT = b"# seqaudit: these files can hold users' data or model weights"


def read_own_report(directory: Path) -> dict[str, Any] | None:
    """Return the directory's report.json, or None if it is missing or seqaudit did not write it."""
    report = _read_json_object(directory / REPORT_FILE)
    if report.keys() >= _REPORT_KEYS:
        return report
    # A third-party `View` guarantees only these two keys. Its junit.xml has the same values as properties.
    if report.keys() >= {"verdict", "version"} and _has_signature(directory / "junit.xml"):
        junit_text = (directory / "junit.xml").read_text("utf-8")
        if all(f'name="{key}" value="{report[key]}"' in junit_text for key in ("verdict", "version")):
            return report
    return None


def find_own_files(directory: Path, names: Iterable[str]) -> set[str]:
    """Return the subset of `names` that exist in `directory` and were written by seqaudit."""

    def is_own_file(name: str) -> bool:
        if name in _SIGNATURES:
            return _has_signature(directory / name)
        if name == CLEANED_LOG_FILE:  # has no signature, but is always written with SUSPECT_ROWS_FILE
            return _has_signature(directory / SUSPECT_ROWS_FILE)
        return read_own_report(directory) is not None  # report.json, or the evidence of a third-party `View`

    return {name for name in names if (directory / name).is_file() and is_own_file(name)}


def _has_signature(path: Path) -> bool:
    return matches_signature(path, _SIGNATURES[path.name])


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else None
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def ignore_in_git(directory: Path, names: Iterable[str]) -> None:
    """Append the missing patterns for `names` to the directory's .gitignore. Existing lines are never changed.

    Patterns are anchored, so they do not match in subdirectories. A name with a "!" pattern is skipped.
    """
    path = directory / ".gitignore"
    content = path.read_bytes() if path.exists() else b""
    lines = {line.strip() for line in content.splitlines()}
    patterns = [
        pattern
        for name in map(str.encode, names)
        if lines.isdisjoint((b"!" + name, b"!/" + name))
        # The second pattern matches the temporary file of `replace_atomically`, which a killed process leaves behind.
        for pattern in (b"/" + name, b"/." + name + b".*")
        if pattern not in lines
    ]
    if patterns:
        separator = b"\n" if content and not content.endswith(b"\n") else b""
        with path.open("ab") as file:
            file.write(
                separator
                + b"\n".join(patterns if _GITIGNORE_COMMENT in lines else [_GITIGNORE_COMMENT, *patterns])
                + b"\n"
            )
