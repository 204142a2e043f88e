"""The Python API. Torch and Polars are imported on first use, so importing this module is fast."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqaudit.core.errors import InputError
from seqaudit.core.progress import Progress, ignore_progress
from seqaudit.core.records import Recommendation
from seqaudit.data.lazy_log import LazyLog
from seqaudit.data.spec import DataSpec
from seqaudit.gate.policy import PolicyInput
from seqaudit.operations.attack.result import AttackResult, AttackResults
from seqaudit.operations.attack.spec import AttackSpec, RecommendSpec
from seqaudit.operations.audit.output import (
    ReportInput,
    load_report,
    read_examples,
    reserve_audit_directory,
    resolve_report_path,
    write_report,
)
from seqaudit.operations.audit.plan import AuditPlan
from seqaudit.operations.audit.result import Report, Verification
from seqaudit.operations.debug_data.result import DebugReport
from seqaudit.operations.debug_data.spec import DebugSpec
from seqaudit.operations.debug_data.view import DebugView
from seqaudit.operations.extract.plan import ExtractionPlan
from seqaudit.operations.extract.result import ExtractionReport
from seqaudit.operations.extract.view import ExtractionView
from seqaudit.operations.harden.spec import HardenSpec, TablesSpec
from seqaudit.operations.train.spec import TrainSpec
from seqaudit.reports.folder import reserve_directory, write_folder
from seqaudit.reports.ownership import CLEANED_LOG_FILE, SURROGATE_FILE, SUSPECT_ACCOUNTS_FILE, SUSPECT_ROWS_FILE
from seqaudit.training.outputs import reserve_model_file, reserve_outputs

if TYPE_CHECKING:
    from torch import nn

    from seqaudit.data.interactions import Interactions
    from seqaudit.models.recommender import Recommender
    from seqaudit.operations.harden.run import HardeningResult

FilePath = str | PathLike[str]
DEBUG_DATA_FILES = (SUSPECT_ROWS_FILE, SUSPECT_ACCOUNTS_FILE, CLEANED_LOG_FILE)


def load_model(
    path: FilePath,
    *,
    items: FilePath | None = None,
    settings: Mapping[str, Any] | None = None,
    data: Interactions | FilePath | LazyLog | None = None,
    device: str = "auto",
) -> Recommender:
    """Load a checkpoint without executing any code in it.

    Args:
        path: A library's checkpoint, an ONNX model or a file written by `save_model`.
        items: A file of item ids in index order.
        settings: Settings that the checkpoint does not record.
        data: A log. Settings and ids that are still unknown are inferred from it, if one candidate predicts it
            better than the others by a large margin.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Returns:
        The model, on `device`.

    Raises:
        InputError: The file is unreadable or unsupported, or a required setting cannot be determined.
    """
    from seqaudit.checkpoints.loading import load_checkpoint

    log = None if data is None else _resolve_log(data)
    return load_checkpoint(Path(path), Path(items) if items else None, settings or {}, log, device)


def from_module(
    module: nn.Module, *, embedding: nn.Embedding, items: Sequence[str | int], **fields: Any
) -> Recommender:
    """Wrap a custom torch module so that it can be attacked and audited.

    Args:
        module: Maps padded ids [rows, max_len] to scores [rows, columns]. A score of -inf means "not a candidate".
        embedding: The module's input item embedding.
        items: The item ids in index order.
        **fields: The fields of `Signature`.

    Returns:
        A model that calls `module`.

    Raises:
        InputError: A field is invalid, or `module` does not match the signature.
    """
    from seqaudit.models.black_box import adapt_module

    return adapt_module(module, embedding, items, fields)


def from_function(
    function: Callable[..., Any],
    *,
    items: Sequence[str | int],
    embeddings: Any = None,
    data: Interactions | FilePath | None = None,
    **fields: Any,
) -> Recommender:
    """Wrap any deterministic recommender, such as a re-ranker or a generative model, to attack and audit it.

    Args:
        function: Maps a list of histories, each a list of id strings, to scores [histories, items]. With `top_k`,
            it returns a list of ids per history instead, best first. With `takes_timestamps`, it also receives the
            events' timestamps and each history's query timestamp.
        items: The catalog's ids, in the order of the score columns.
        embeddings: An array [items, width] whose cosines define the legal substitutes.
        data: A log, whose co-occurrences define the legal substitutes if `embeddings` is None.
        **fields: The fields of `FunctionSpec`. `max_len` is required.

    Returns:
        A model that calls `function`.

    Raises:
        InputError: A field is invalid, or the output of `function` is malformed or not deterministic.
    """
    from seqaudit.models.function import adapt_function

    return adapt_function(function, items, embeddings, None if data is None else _resolve_log(data), fields)


def save_model(model: Recommender, path: FilePath) -> None:
    """Write the model's weights, settings and item ids as one safetensors file.

    Args:
        model: The model to write.
        path: The output file. An existing file is replaced only if it is a seqaudit model.

    Raises:
        InputError: `path` is another type of file or a training run's output, or this format cannot store `model`.
    """
    from seqaudit.checkpoints.native import write_native

    with reserve_model_file(Path(path)):
        write_native(model, Path(path))


def load_data(path: FilePath, **options: Any) -> Interactions:
    """Read an interaction log.

    Args:
        path: A CSV, Parquet or JSON Lines file.
        **options: The fields of `DataSpec`.

    Returns:
        Each user's item sequence, oldest first.

    Raises:
        InputError: An option is invalid, or the file cannot be parsed.
    """
    from seqaudit.data.reading import read_log

    return read_log(Path(path), DataSpec.parse(options))


def recommend(model: Recommender | FilePath, sequence: Sequence[str | int], **fields: Any) -> Recommendation:
    """Compute the model's top-k list for one history.

    Args:
        model: A loaded model, or the path of a checkpoint.
        sequence: Item ids, oldest first.
        **fields: The fields of `RecommendSpec`.

    Returns:
        The top `k` item ids and their scores. Under the guard, an item's score is 1 / its position.

    Raises:
        InputError: A field is invalid, `sequence` contains an unknown id, or required timestamps are missing.
    """
    from seqaudit.operations.attack.recommend import run_recommend

    spec = RecommendSpec.parse({"sequence": sequence, **fields})
    return run_recommend(_resolve_model(model), [spec], spec)[0]


def attack(
    model: Recommender | FilePath,
    sequence: Sequence[str | int] | None = None,
    *,
    similarity_from: Recommender | FilePath | None = None,
    progress: Progress = ignore_progress,
    **fields: Any,
) -> AttackResult | AttackResults:
    """Find the most damaging edits to one history, or to each history in `sequences`.

    Args:
        model: A loaded model, or the path of a checkpoint.
        sequence: Item ids, oldest first. Omit it to pass `sequences` instead.
        similarity_from: A model whose item similarities define the legal substitutes. Defaults to `model`.
        progress: Called with `(stage, done, total)` during the run.
        **fields: The fields of `AttackSpec`.

    Returns:
        An `AttackResult` for `sequence`, or `AttackResults` in the order of `sequences`.

    Raises:
        InputError: A field is invalid, an item id is unknown, or the model's scores are not finite.
    """
    from seqaudit.operations.attack.run import run_attack

    spec = AttackSpec.parse({"sequence": sequence, **fields})
    results = run_attack(_resolve_model(model), spec, _resolve_optional_model(similarity_from), progress)
    return results[0] if spec.sequences is None else AttackResults(results=results)


def audit(
    model: Recommender | FilePath,
    data: Interactions | FilePath,
    *,
    out: FilePath | None = None,
    policy: PolicyInput | None = None,
    baseline: ReportInput | None = None,
    similarity_from: Recommender | FilePath | None = None,
    titles: Mapping[str, str] | FilePath | None = None,
    progress: Progress = ignore_progress,
    **fields: Any,
) -> Report:
    """Attack a sample of the log's users, and evaluate the results against a policy and a baseline.

    Args:
        model: A loaded model, or the path of a checkpoint.
        data: A loaded log, or its path.
        out: The directory to write the report into. If None, nothing is written.
        policy: A TOML file of settings and limits, or a mapping with the same keys.
        baseline: An earlier audit's report, or its path.
        similarity_from: A model whose item similarities define the legal substitutes. Defaults to `model`.
        titles: Item titles for the report: a mapping from id to title, or the path of a table.
        progress: Called with `(stage, done, total)` during the run.
        **fields: The fields of `AuditSpec`. They may extend the policy's settings, but not contradict them.

    Returns:
        The report. A failed gate sets its `verdict` and does not raise.

    Raises:
        InputError: An input or field is invalid, the settings conflict with `policy` or `baseline`, or writing to
            `out` would overwrite a file that seqaudit did not write.
    """
    from seqaudit.operations.audit.aggregation import select_titles
    from seqaudit.operations.audit.run import run_audit

    with reserve_audit_directory(out, baseline):
        plan = AuditPlan.from_fields(fields, policy, baseline)
        item_titles, log = _resolve_titles(titles), _resolve_log(data)
        report = run_audit(
            _resolve_model(model, log), log.interactions, _resolve_optional_model(similarity_from, log), plan, progress
        )
        report.titles = select_titles(report, item_titles)
        if out is not None:
            write_report(report, Path(out))
    return report


def compare(baseline: ReportInput, candidate: ReportInput, *, policy: PolicyInput | None = None) -> Report:
    """Re-evaluate a finished audit against a baseline, without running any attack.

    Args:
        baseline: The baseline audit's report, or its path.
        candidate: The report to evaluate, or its path.
        policy: The source of the limits. Defaults to the limits that `candidate` was audited with.

    Returns:
        The candidate's report, with its checks and verdict recomputed.

    Raises:
        InputError: A report or the policy is invalid, or their settings conflict.
    """
    from seqaudit.operations.audit.verdict import reevaluate_report

    return reevaluate_report(load_report(candidate), policy, baseline)


def verify(
    folder: FilePath,
    model: Recommender | FilePath,
    *,
    data: Interactions | FilePath | None = None,
    similarity_from: Recommender | FilePath | None = None,
    progress: Progress = ignore_progress,
) -> Verification:
    """Replay an audit's examples against the model.

    Args:
        folder: The audit's output directory.
        model: A loaded model, or the path of a checkpoint.
        data: The audit's log, or its path. With it, the reach of each of `promotable_items` is replayed too.
        similarity_from: A model whose item similarities define the legal substitutes. Defaults to `model`.
        progress: Called with `(stage, done, total)` during the run.

    Returns:
        The verdict, the number of examples, and a message for each mismatch.

    Raises:
        InputError: The report, its examples or the model cannot be read.
    """
    from seqaudit.operations.audit.verification import verify_examples

    report = load_report(folder)
    examples = read_examples(resolve_report_path(folder).parent)
    log = None if data is None else _resolve_log(data)
    audited_model, reference = _resolve_model(model, log), _resolve_optional_model(similarity_from, log)
    interactions = log.interactions if log and report.promotable_items else None
    return verify_examples(report, examples, audited_model, reference, progress, interactions)


def train(
    data: Interactions | FilePath,
    *,
    out: FilePath | None = None,
    device: str = "auto",
    progress: Progress = ignore_progress,
    **fields: Any,
) -> Recommender:
    """Train a model.

    Args:
        data: A loaded log, or its path.
        out: The model file to write, with a report and a state dict beside it. Repeating the call resumes an
            interrupted run. A finished model at `out` is replaced only when the run finishes.
        device: "auto", "cpu", "cuda" or "cuda:N".
        progress: Called with `(stage, done, total)` during the run.
        **fields: The fields of `TrainSpec`.

    Returns:
        The trained model.

    Raises:
        InputError: A field is invalid, the log is too small, or `out` would overwrite an input.
    """
    from seqaudit.operations.train.run import run_training

    spec = TrainSpec.parse(fields)
    with reserve_outputs(out, [data]) as outputs:
        return run_training(_resolve_log(data).interactions, spec, device, outputs, progress)


def harden(
    model: Recommender | FilePath,
    data: Interactions | FilePath,
    *,
    out: FilePath | None = None,
    progress: Progress = ignore_progress,
    **fields: Any,
) -> HardeningResult:
    """Fine-tune a copy of the model against legal edits, and audit it before and after.

    Args:
        model: A loaded model, or the path of a checkpoint.
        data: A loaded log, or its path.
        out: As in `train`.
        progress: Called with `(stage, done, total)` during the run.
        **fields: The fields of `HardenSpec`.

    Returns:
        The hardened model and the report that compares it with the original.

    Raises:
        InputError: A field is invalid, the model cannot be trained on this log, or `out` would overwrite an input.
    """
    from seqaudit.operations.harden.run import run_hardening

    spec, log = HardenSpec.parse(fields), _resolve_log(data)
    with reserve_outputs(out, [model, data]) as outputs:
        return run_hardening(_resolve_model(model, log), log.interactions, spec, outputs, progress)


def tables(
    data: Interactions | FilePath,
    *,
    out: FilePath,
    device: str = "auto",
    progress: Progress = ignore_progress,
    **fields: Any,
) -> str:
    """Train, harden and audit each architecture, to reproduce Tables 3 to 6 of the paper.

    Args:
        data: A loaded log, or its path.
        out: The directory for the models and audits. Repeating the call resumes an interrupted run.
        device: "auto", "cpu", "cuda" or "cuda:N".
        progress: Called with `(stage, done, total)` during the run.
        **fields: The fields of `TablesSpec`.

    Returns:
        The tables as Markdown.

    Raises:
        InputError: A field or the log is invalid.
    """
    from seqaudit.operations.harden.paper_tables import run_tables

    spec = TablesSpec.parse(fields)
    return run_tables(_resolve_log(data).interactions, spec, Path(out), device, progress)


def extract(
    model: Recommender | FilePath,
    data: Interactions | FilePath,
    *,
    out: FilePath | None = None,
    policy: PolicyInput | None = None,
    titles: Mapping[str, str] | FilePath | None = None,
    progress: Progress = ignore_progress,
    **fields: Any,
) -> ExtractionReport:
    """Train a surrogate of the model from its top-k lists alone, and measure how closely it matches.

    Args:
        model: A loaded model, or the path of a checkpoint.
        data: A loaded log, or its path.
        out: The directory to write the report and the surrogate into. If None, nothing is written.
        policy: A TOML file of `ExtractSpec` fields and limits, or a mapping with the same keys.
        titles: A mapping from item id to title, or the path of a table. Required by `generator="llm"`.
        progress: Called with `(stage, done, total)` during the run.
        **fields: The fields of `ExtractSpec`.

    Returns:
        The report. A failed gate sets its `verdict` and does not raise.

    Raises:
        InputError: An input or field is invalid, or the fields conflict with `policy`.
        SeqauditError: A request to the language model failed.
    """
    with reserve_directory(out, [SURROGATE_FILE], [model]):
        plan = ExtractionPlan.from_fields(fields, policy)
        plan.require_inputs(has_titles=bool(titles))
        return run_extraction_plan(plan, model, data, titles, out, progress)


def run_extraction_plan(
    plan: ExtractionPlan,
    model: Recommender | FilePath,
    data: Interactions | FilePath,
    titles: Mapping[str, str] | FilePath | None,
    out: FilePath | None,
    progress: Progress,
) -> ExtractionReport:
    """Run a validated `plan`. The caller must have reserved the directory `out`."""
    from seqaudit.operations.extract.run import run_extraction

    item_titles, log = _resolve_titles(titles), _resolve_log(data)
    report, surrogate = run_extraction(_resolve_model(model, log), log.interactions, item_titles, plan, progress)
    if out is not None:
        write_folder(ExtractionView(report), Path(out), {SURROGATE_FILE: partial(save_model, surrogate)})
    return report


def debug_data(
    data: FilePath,
    *,
    out: FilePath | None = None,
    device: str = "auto",
    progress: Progress = ignore_progress,
    **fields: Any,
) -> DebugReport:
    """Find the rows of a log that harm an ALS model.

    Args:
        data: The path of the log. A loaded log is not accepted, because it has no ratings.
        out: The directory for the report, the suspect rows and accounts, and the cleaned log. If None, nothing is
            written.
        device: "auto", "cpu", "cuda" or "cuda:N".
        progress: Called with `(stage, done, total)` during the run.
        **fields: The fields of `DebugSpec`, and those of `DataSpec` for parsing the log.

    Returns:
        The report.

    Raises:
        InputError: `data` is not a path, a field is invalid, or the log cannot be parsed.
    """
    if not isinstance(data, str | PathLike):
        raise InputError("debug_data requires the path of a log as `data`, because load_data discards ratings")
    with reserve_directory(out, DEBUG_DATA_FILES, [data]):
        data_spec = DataSpec.parse({name: fields.pop(name) for name in DataSpec.model_fields if name in fields})
        spec = DebugSpec.parse(fields)

        from seqaudit.operations.debug_data.outputs import write_spreadsheet
        from seqaudit.operations.debug_data.run import run_debugging

        report = run_debugging(Path(data), data_spec, spec, device, progress)
        if out is not None:
            file_writers = {
                SUSPECT_ROWS_FILE: partial(write_spreadsheet, report.suspect_rows),
                SUSPECT_ACCOUNTS_FILE: partial(write_spreadsheet, report.suspect_accounts),
                CLEANED_LOG_FILE: report.cleaned.write_parquet,
            }
            write_folder(DebugView(report), Path(out), file_writers)
    return report


def _resolve_model(model: Recommender | FilePath, log: LazyLog | None = None) -> Recommender:
    from seqaudit.checkpoints.loading import load_checkpoint

    if isinstance(model, str | PathLike):
        return load_checkpoint(Path(model), None, {}, log, "auto")
    return model.refresh()


def _resolve_optional_model(model: Recommender | FilePath | None, log: LazyLog | None = None) -> Recommender | None:
    return None if model is None else _resolve_model(model, log)


def _resolve_titles(titles: Mapping[str, str] | FilePath | None) -> dict[str, str]:
    if isinstance(titles, str | PathLike):
        from seqaudit.data.titles import read_titles

        return read_titles(Path(titles))
    return {str(item): str(title) for item, title in (titles or {}).items()}


def _resolve_log(data: Interactions | FilePath | LazyLog) -> LazyLog:
    return data if isinstance(data, LazyLog) else LazyLog(Path(data) if isinstance(data, str | PathLike) else data)
