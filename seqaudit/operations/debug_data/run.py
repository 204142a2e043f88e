"""Runs debug-data: reads and splits the log, ranks its training rows, evaluates edits and builds the report."""

import time
from importlib.metadata import version
from pathlib import Path

from seqaudit.core.errors import InputError
from seqaudit.core.progress import Progress
from seqaudit.data.columns import RatingOptions
from seqaudit.data.reading import read_rows
from seqaudit.data.spec import DataSpec
from seqaudit.gate.policy import decide_verdict
from seqaudit.models.chunking import raise_mmap_threshold
from seqaudit.models.devices import choose_device, full_precision
from seqaudit.operations.debug_data.als import ExplicitAls, ImplicitAls
from seqaudit.operations.debug_data.descent import find_changes
from seqaudit.operations.debug_data.outputs import OutputTables
from seqaudit.operations.debug_data.result import DebugReport, DebugResult, DebugTiming, RowCounts, Trial
from seqaudit.operations.debug_data.spec import MAX_ELEMENTS, MAX_MULTIPLICATIONS, MAX_ROWS, DebugSpec, Mode
from seqaudit.operations.debug_data.split import Split, split_log
from seqaudit.operations.debug_data.trials import RankingEvaluator, run_trials
from seqaudit.operations.debug_data.verdict import (
    classify_outcome,
    collect_findings,
    evaluate_checks,
    find_lowest_loss_trial,
    select_recommended_trial,
)

_SORT_COST = 20  # cost of sorting one score, in equivalent multiplications


def run_debugging(
    path: Path, data_spec: DataSpec, spec: DebugSpec, device_name: str, progress: Progress
) -> DebugReport:
    device = choose_device(device_name)
    progress("reading the log", 0, 1)
    rating_options = (
        None if spec.ignore_ratings else RatingOptions(spec.rating_column, required=spec.mode == "explicit")
    )
    rows = read_rows(path, data_spec, rating_options, MAX_ROWS)
    start_time = time.perf_counter()
    mode: Mode = spec.mode if spec.mode != "auto" else "implicit" if rows.ratings is None else "explicit"
    als = (ExplicitAls if mode == "explicit" else ImplicitAls)(
        spec.factors, spec.regularization, spec.sweeps, spec.seed
    )
    raise_mmap_threshold()
    with full_precision():
        progress("splitting the log", 0, 1)
        split = split_log(rows, mode, spec, device)
        _check_resource_limits(split, spec)
        evaluator = RankingEvaluator(als, split.training.pairs, [split.validation, split.test], spec.k, spec.users)
        changes = find_changes(als, split.training, spec, progress)
        debugging = _summarize_trials(
            run_trials(als, split.training, evaluator, changes, spec, progress), split, mode, spec
        )
    findings = collect_findings(debugging)
    checks = evaluate_checks(debugging, findings, spec.max_ranking_gain)
    progress("listing suspects", 0, 1)
    outputs = OutputTables(rows, split, changes, debugging)
    return DebugReport(
        verdict=decide_verdict([check.status for check in checks], findings),
        findings=findings,
        checks=checks,
        debugging=debugging,
        settings=spec.model_dump(),
        data=rows.log.summary,
        version=version("seqaudit"),
        device=str(device),
        timing=DebugTiming(debug_seconds=time.perf_counter() - start_time),
        suspect_rows=outputs.build_suspect_rows(),
        suspect_accounts=outputs.build_suspect_accounts(),
        cleaned=outputs.build_cleaned_log(spec.alpha, spec.relevant_rating),
    )


def _check_resource_limits(split: Split, spec: DebugSpec) -> None:
    user_count, item_count = split.training.pairs.shape
    if (element_count := (user_count + item_count) * spec.factors**2) > MAX_ELEMENTS:
        raise InputError(
            f"(users + items) x factors x factors is {element_count:,}, over the limit of {MAX_ELEMENTS:,}. "
            "Lower --factors, or pass --k-core"
        )
    trial_count = 1 + (len(spec.edits) + 1) * len(spec.shares)
    sweep_cost = len(split.training) * spec.factors**2 + element_count * spec.factors
    ranking_cost = min(user_count, spec.users) * item_count * (spec.factors + _SORT_COST)
    if (
        total_cost := (spec.folds * spec.steps + trial_count) * spec.sweeps * sweep_cost + trial_count * ranking_cost
    ) > MAX_MULTIPLICATIONS:
        raise InputError(
            f"the run requires {total_cost:.1e} multiplications, over the limit of {MAX_MULTIPLICATIONS:.0e}. "
            "Lower --factors, --steps, --sweeps or --users"
        )


def _summarize_trials(trials: list[Trial], split: Split, mode: Mode, spec: DebugSpec) -> DebugResult:
    recommended, rmse = select_recommended_trial(trials), trials[0].test.rmse.before
    return DebugResult(
        mode=mode,
        objective=spec.objective,
        outcome=classify_outcome(trials),
        recommended=recommended,
        lowest_loss=find_lowest_loss_trial(trials),
        rmse_before=rmse,
        rmse_after=recommended.test.rmse.after if recommended else rmse,
        # The score that detects more injected accounts in each mode.
        accounts_ranked_by="change_score" if mode == "explicit" else "residual_score",
        rows=RowCounts(
            training=len(split.training),
            validation=len(split.validation),
            test=len(split.test),
            unscored=split.unscored_count,
            repeats=len(split.row_pair_indices) - len(split.last_row_indices),
        ),
        trials=trials,
    )
