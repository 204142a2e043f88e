"""Derives the recommended edit, the findings and the checks from the trials."""

from seqaudit.core.formatting import format_percent, format_score, format_signed
from seqaudit.core.records import Finding, Status
from seqaudit.operations.debug_data.result import DebugResult, GainCheck, MetricChange, Outcome, Trial

MIN_USERS = 20  # with fewer users, a gain cannot be distinguished from noise
_SIGNIFICANCE_LEVEL = 0.05
_MIN_AUC = 0.55  # chance is 0.5
_MAX_UNSCORED_SHARE = 0.2


def select_recommended_trial(trials: list[Trial]) -> Trial | None:
    """Return the edit with the largest significant NDCG gain, else the largest significant AUC gain, else None."""
    if trials[0].validation.users < MIN_USERS:
        return None
    edits = exclude_controls(trials)
    for metric, other_metric in (("ndcg", "auc"), ("auc", "ndcg")):
        improving_trials = [
            trial
            for trial in edits
            if _improves_metric(trial, find_control_trial(trial, trials), metric, other_metric, len(edits))
        ]
        if improving_trials:
            return max(improving_trials, key=lambda trial: getattr(trial.validation, metric).delta)
    return None


def classify_outcome(trials: list[Trial]) -> Outcome:
    if trials[0].validation.users < MIN_USERS:
        return "too_few_users"
    if select_recommended_trial(trials):
        return "ranking_improves"
    loss = find_lowest_loss_trial(trials).validation.rmse
    is_reduced = loss.delta < 0 and _is_significant(loss, len(exclude_controls(trials)))
    return "only_loss_improves" if is_reduced else "nothing_improves"


def find_lowest_loss_trial(trials: list[Trial]) -> Trial:
    return min(exclude_controls(trials), key=lambda trial: trial.validation.rmse.after)


def exclude_controls(trials: list[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.edit != "random"]


def find_control_trial(trial: Trial, trials: list[Trial]) -> Trial:
    return next(control for control in trials if (control.edit, control.share) == ("random", trial.share))


def _improves_metric(trial: Trial, control: Trial, metric: str, other_metric: str, edit_count: int) -> bool:
    metric_change, other_change = getattr(trial.validation, metric), getattr(trial.validation, other_metric)
    return (
        _is_significant(metric_change, 2 * edit_count)
        # Each refit converges to a slightly different optimum, and the interval over users excludes that variance.
        and metric_change.delta > getattr(control.validation, metric).delta
        and metric_change.ci95[0] > max(0, -other_change.ci95[0])
        and other_change.ci95[1] >= 0
    )


def _is_significant(change: MetricChange, comparison_count: int) -> bool:
    """Test `change` at _SIGNIFICANCE_LEVEL, with Bonferroni's correction for selecting the best of many edits."""
    return change.p_value * comparison_count < _SIGNIFICANCE_LEVEL


def collect_findings(debugging: DebugResult) -> list[Finding]:
    validation, test, rows = debugging.lowest_loss.validation, debugging.lowest_loss.test, debugging.rows
    findings = []
    if (user_count := min(validation.users, test.users)) < MIN_USERS:
        message = f"Only {user_count} users have a relevant held-out row, and {MIN_USERS} are needed to measure a gain."
        findings.append(Finding(code="too_few_users", level="inconclusive", message=message))
    elif not debugging.recommended and validation.auc.before < _MIN_AUC:
        message = (
            f"ALS ranks this log little better than chance (validation AUC {format_score(validation.auc.before)}), "
            "so it cannot identify harmful rows."
        )
        findings.append(Finding(code="no_signal", level="inconclusive", message=message))
    if (unscored_share := rows.unscored / (rows.unscored + rows.validation + rows.test)) > _MAX_UNSCORED_SHARE:
        message = (
            f"{format_percent(unscored_share)} of the held-out rows are not scored: "
            "their user or item has no training row."
        )
        findings.append(Finding(code="unscored_rows", level="warning", message=message))
    return findings


def evaluate_checks(debugging: DebugResult, findings: list[Finding], bound: float | None) -> list[GainCheck]:
    if bound is None:
        return []
    trial = debugging.recommended
    gain = max(trial.test.auc.delta, trial.test.ndcg.delta) if trial else 0
    if gain <= bound and any(finding.level == "inconclusive" for finding in findings):
        return [GainCheck(bound=bound, value=None, status="inconclusive", message="The gain could not be measured.")]
    gain_text = (
        f"The recommended edit changes test AUC or NDCG by {format_signed(gain)}" if trial else "No edit is recommended"
    )
    message = f"{gain_text}; the limit is {bound:g}."
    max_upper_bound = max(
        change.ci95[1] for edit in exclude_controls(debugging.trials) for change in (edit.test.auc, edit.test.ndcg)
    )
    if borderline := gain <= bound < max_upper_bound:
        message += f" Borderline: the 95% interval of an edit's gain reaches {format_signed(max_upper_bound)}."
    status: Status = "fail" if gain > bound else "pass"
    return [GainCheck(bound=bound, value=gain, status=status, borderline=borderline, message=message)]
