"""Locks, clears and writes a report's output directory."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from seqaudit.core.files import (
    lock_output,
    make_directory,
    reject_foreign_files,
    reject_input_overwrite,
    replace_atomically,
)
from seqaudit.reports.ci_formats import render_junit, render_sarif
from seqaudit.reports.ownership import (
    ARTIFACT_FILES,
    EXAMPLES_FILE,
    PAIRING_FILE,
    REPORT_FILE,
    find_own_files,
    ignore_in_git,
    read_own_report,
)
from seqaudit.reports.pages import render_html, render_markdown
from seqaudit.reports.view import View


@dataclass(frozen=True)
class Rendering:
    """An output format: its file name, media type and renderer."""

    file: str
    media_type: str
    render: Callable[[View], str]


RENDERINGS = {
    "html": Rendering("report.html", "text/html", render_html),
    "markdown": Rendering("report.md", "text/markdown", render_markdown),
    "sarif": Rendering("report.sarif", "application/sarif+json", render_sarif),
    "junit": Rendering("junit.xml", "application/xml", render_junit),
}
LOCK_FILE = ".seqaudit.lock"
_REPORT_FILES = (REPORT_FILE, *(rendering.file for rendering in RENDERINGS.values()))
AUDIT_EVIDENCE_FILES = (EXAMPLES_FILE, PAIRING_FILE)
_PREVIOUS_SUFFIX = ".seqaudit-previous"
# Top-level keys of the reports whose directory also holds an artifact: a surrogate model or a cleaned log.
_ARTIFACT_REPORT_KEYS = {"extraction", "debugging"}


@contextmanager
def reserve_directory(
    out: str | PathLike[str] | None, evidence: Iterable[str] = (), inputs: Iterable[object] = ()
) -> Iterator[None]:
    """Lock an output directory for the duration of the `with` block, and apply `clear_folder` to it.

    Args:
        out: The output directory, created if missing. If None, nothing is locked or cleared.
        evidence: Names of the files that the run writes in addition to the report files.
        inputs: The run's inputs. Those that are paths must not be among the output files.

    Raises:
        InputError: Another run holds the lock, or an output would overwrite an input or a foreign file.
    """
    if out is None:
        yield
        return
    directory, evidence = Path(out), tuple(evidence)
    with lock_output(directory / LOCK_FILE, directory):
        reject_input_overwrite((directory / name for name in (*_REPORT_FILES, *evidence)), inputs)
        clear_folder(directory, evidence)
        yield


def clear_folder(folder: Path, evidence: Iterable[str] = ()) -> None:
    """Delete the previous run's report, so that its pass cannot be mistaken for the result of a run that fails.

    Call it before any step that can fail. An extraction or debugging result is retained until `write_folder`
    replaces it; if its verdict is pass, its report files are renamed to NAME.seqaudit-previous.

    Args:
        folder: The output directory, created if missing.
        evidence: Names of the files that the run writes in addition to the report files.

    Raises:
        InputError: A file that seqaudit did not write has the name of an output. This is raised after the deletion.
    """
    make_directory(folder)
    output_names, report = (*_REPORT_FILES, *evidence), read_own_report(folder)
    own_names = find_own_files(folder, {*output_names, *AUDIT_EVIDENCE_FILES})
    if report is not None and not _ARTIFACT_REPORT_KEYS.isdisjoint(report):
        if report["verdict"] == "pass":
            ignore_in_git(folder, [RENDERINGS["html"].file + _PREVIOUS_SUFFIX])
            for name in own_names.intersection(_REPORT_FILES):
                (folder / name).replace(folder / (name + _PREVIOUS_SUFFIX))
    else:
        # Delete report.json last, because it identifies the evidence files that have no signature.
        for name in sorted(own_names - ARTIFACT_FILES, key=lambda name: name == REPORT_FILE):
            (folder / name).unlink()
    reject_foreign_files(folder / name for name in output_names if name not in own_names)


def write_folder(view: View, folder: Path, evidence: Mapping[str, Callable[[Path], object]]) -> None:
    """Write report.json, every format in RENDERINGS and the evidence files, and add the private ones to .gitignore.

    No existing file is replaced until all new files are complete. A format that fails to render is logged and omitted.

    Args:
        view: The report, with its templates, JUnit cases and SARIF alerts.
        folder: The output directory, created if missing.
        evidence: Maps the name of each additional file to a function that writes it to a given path.

    Raises:
        InputError: A file that seqaudit did not write has the name of an output.
    """
    make_directory(folder)
    output_names = (*_REPORT_FILES, *evidence)
    own_names = find_own_files(folder, {*output_names, *AUDIT_EVIDENCE_FILES})
    reject_foreign_files(folder / name for name in output_names if name not in own_names)
    ignore_in_git(folder, [RENDERINGS["html"].file, *evidence])
    texts = {REPORT_FILE: view.report.model_dump_json(indent=2) + "\n", **dict(_render_formats(view))}
    with ExitStack() as stack:
        for name, text in texts.items():
            stack.enter_context(replace_atomically(folder / name)).write_text(text, "utf-8")
        for name, write in evidence.items():
            write(stack.enter_context(replace_atomically(folder / name)))
        # Delete the previous run's other files: one that is not overwritten would show a stale verdict.
        for name in own_names - {REPORT_FILE, *evidence}:
            (folder / name).unlink()
    for name in _REPORT_FILES:
        (folder / (name + _PREVIOUS_SUFFIX)).unlink(missing_ok=True)


def _render_formats(view: View) -> Iterator[tuple[str, str]]:
    """Yield the file name and text of each rendering that succeeds."""
    for rendering in RENDERINGS.values():
        try:
            yield rendering.file, rendering.render(view)
        except Exception:
            # Raising would fail the job, and the service would then discard report.json and the evidence files.
            logging.getLogger(__name__).exception("%s is missing: it could not be rendered", rendering.file)
