"""The output files of training: the model file, and sidecar files with the same stem."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from seqaudit.core.errors import InputError
from seqaudit.core.files import (
    is_missing_or_empty,
    lock_output,
    matches_signature,
    reject_foreign_files,
    reject_foreign_model,
    reject_input_overwrite,
    write_text,
)
from seqaudit.core.records import Record
from seqaudit.reports.ownership import HTML_SIGNATURE

WEIGHTS_SUFFIX, IDS_SUFFIX, REPORT_SUFFIX, SUMMARY_SUFFIX, HTML_SUFFIX, RESUME_SUFFIX = (
    ".weights.pt",
    ".weights.items.txt",
    ".report.json",
    ".report.md",
    ".report.html",
    ".resume",
)
_SIDECAR_SUFFIXES = (WEIGHTS_SUFFIX, IDS_SUFFIX, HTML_SUFFIX, SUMMARY_SUFFIX, REPORT_SUFFIX)
# Each pattern must match the files of every earlier release.
_SIGNATURES = {
    REPORT_SUFFIX: rb'\{\s*"schema": \d+,\s*"model": \{.*?"training": \{',
    SUMMARY_SUFFIX: rb"## [^\n]*\n\r?\nDefen[cs]e: \w+\. Epoch \d+ of ",
    HTML_SUFFIX: HTML_SIGNATURE,
    RESUME_SUFFIX: rb"PK.*?format.*?identity.*?state",
}


@dataclass(frozen=True)
class TrainingOutputs:
    model: Path
    # The finished result that these files replace when their run finishes.
    destination: "TrainingOutputs | None" = None

    def get_sibling_path(self, suffix: str) -> Path:
        return self.model.with_name(self.model.name.removesuffix(".safetensors") + suffix)

    def list_paths(self) -> list[Path]:
        return [self.model, *map(self.get_sibling_path, (*_SIDECAR_SUFFIXES, RESUME_SUFFIX))]

    def remove_sidecars(self) -> None:
        """Remove the exported weights and the reports, so that they cannot be stale once the model file changes."""
        for suffix in _SIDECAR_SUFFIXES:
            self.get_sibling_path(suffix).unlink(missing_ok=True)

    def write_report(self, report: Record, summary: str, html: str | None = None) -> None:
        """Write the reports and finalize the run. Until the resume file is removed, a rerun repeats this step."""
        write_text(self.get_sibling_path(SUMMARY_SUFFIX), summary)
        if html is not None:
            write_text(self.get_sibling_path(HTML_SUFFIX), html)
        write_text(self.get_sibling_path(REPORT_SUFFIX), report.model_dump_json(indent=2) + "\n")
        if self.destination:
            self.destination.remove_sidecars()
            self.destination.get_sibling_path(RESUME_SUFFIX).unlink(missing_ok=True)
            self.model.replace(self.destination.model)
            # Move the report first: its signature identifies the adjacent state dict as a seqaudit output.
            for suffix in reversed(_SIDECAR_SUFFIXES):
                if self.get_sibling_path(suffix).exists():
                    self.get_sibling_path(suffix).replace(self.destination.get_sibling_path(suffix))
        self.get_sibling_path(RESUME_SUFFIX).unlink(missing_ok=True)


def choose_outputs(out: Path, inputs: Iterable[object] = ()) -> TrainingOutputs:
    """Return the output paths for `out`, or those for NAME.partial if `out` holds a finished result.

    Raise InputError if the run would overwrite a foreign file or one of `inputs`.
    """
    if out.is_dir():
        raise InputError(f"out must be the path of a model file, but {out} is a directory")
    final = TrainingOutputs(out)
    partial = TrainingOutputs(final.get_sibling_path(".partial.safetensors"), final)
    uses_partial = _is_finished(final) or partial.get_sibling_path(RESUME_SUFFIX).exists()
    output_sets = [final, partial] if uses_partial else [final]
    reject_input_overwrite((path for outputs in output_sets for path in outputs.list_paths()), inputs)
    for outputs in output_sets:
        _reject_foreign_outputs(outputs)
    if uses_partial and not partial.get_sibling_path(RESUME_SUFFIX).exists() and _is_finished(partial):
        raise InputError(
            f"{partial.model} is the path for intermediate checkpoints, but holds a model that "
            "has no resume file: move it"
        )
    return partial if uses_partial else final


@contextmanager
def reserve_outputs(out: str | PathLike[str] | None, inputs: Iterable[object] = ()) -> Iterator[TrainingOutputs | None]:
    """Lock the model path `out` for the duration of a run, and yield `choose_outputs`. Yield None if it is None."""
    if out is None:
        yield None
        return
    path = Path(out)
    with _lock_model_path(path):
        yield choose_outputs(path, inputs)


@contextmanager
def reserve_model_file(path: Path) -> Iterator[None]:
    """Lock `path` to write a model that has no sidecar files. Raise InputError if it belongs to a training run."""
    with _lock_model_path(path):
        reject_foreign_model(path)
        if sidecars := [sidecar.name for sidecar in TrainingOutputs(path).list_paths()[1:] if sidecar.exists()]:
            raise InputError(
                f"{', '.join(sidecars)} would be mistaken for files of the new {path.name}: "
                "move them, or choose another output path"
            )
        yield


def _lock_model_path(path: Path) -> AbstractContextManager[None]:
    return lock_output(path.parent / f".{path.name.removesuffix('.safetensors')}.seqaudit.lock", path)


def _is_finished(outputs: TrainingOutputs) -> bool:
    """A model with no resume file is finished even without a report, as after `convert`."""
    return outputs.get_sibling_path(REPORT_SUFFIX).exists() or not (
        is_missing_or_empty(outputs.model) or outputs.get_sibling_path(RESUME_SUFFIX).exists()
    )


def _reject_foreign_outputs(outputs: TrainingOutputs) -> None:
    reject_foreign_model(outputs.model)
    recognized_suffixes = {
        suffix
        for suffix, signature in _SIGNATURES.items()
        if matches_signature(outputs.get_sibling_path(suffix), signature)
    }
    # The state dict and the ids file have no signature, but always accompany a file that has one.
    if recognized_suffixes:
        recognized_suffixes |= {WEIGHTS_SUFFIX, IDS_SUFFIX}
    reject_foreign_files(
        outputs.get_sibling_path(suffix)
        for suffix in (*_SIDECAR_SUFFIXES, RESUME_SUFFIX)
        if suffix not in recognized_suffixes
    )
