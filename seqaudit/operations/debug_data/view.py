"""The View of a debug-data report, and the summary that starts every format. It contains no user or item id."""

from collections.abc import Iterator
from typing import Any

from seqaudit.core.formatting import format_count, format_interval
from seqaudit.core.records import Verdict
from seqaudit.operations.debug_data.result import DebugReport, MetricChange, Outcome, Trial
from seqaudit.operations.debug_data.verdict import find_control_trial
from seqaudit.reports.view import Alert, Case, Rule, View

HEADLINES: dict[Outcome, str] = {
    "ranking_improves": "Editing the suspect rows improves ranking",
    "only_loss_improves": "Editing improves the loss, but not ranking",
    "nothing_improves": "No edit improves the loss or ranking",
    "too_few_users": "There are too few users to measure a gain",
}
VERDICT_MEANINGS: dict[Verdict, str] = {
    "pass": "No recommended edit gains more than the limit. This does not prove that the log has no injected accounts.",
    "fail": "The recommended edit improves ranking by more than the limit.",
    "inconclusive": "This run cannot determine whether any rows are harmful. This is not a pass.",
    "not_gated": "No limit was set, so no check was run. This is not a pass.",
}
_VERBS = {"delete": "deleting", "modify": "modifying"}
_SUSPECTS_HELP = "Open report.html from the same run, and review suspect_accounts.csv and suspect_rows.csv."
_RULES = {
    "max_ranking_gain": Rule(
        "Harmful training rows reduce ranking quality by more than the limit",
        "Editing the most suspect training rows raises AUC or NDCG on test rows by more than the limit.",
        _SUSPECTS_HELP,
    ),
    "debugging_inconclusive": Rule(
        "Debugging the log was inconclusive",
        "The run cannot determine whether any training rows are harmful. This is not a pass.",
        "Remove the cause that the message names, and run it again.",
    ),
    "debugging_not_gated": Rule(
        "Debugging the log checked no limit",
        "The run had no limit, so no log could have failed. This is not a pass.",
        "Set a limit with --max-ranking-gain.",
    ),
    "clean_up": Rule(
        "Editing the suspect training rows improves ranking",
        "Editing the most suspect training rows improves an ALS model's ranking on held-out rows.",
        _SUSPECTS_HELP,
        "warning",
        "4.0",
    ),
    "debugging_caveat": Rule(
        "The results have a caveat",
        "Harmful rows may have a larger effect than the results show.",
        "Read the caveat in report.html.",
        "note",
        "2.0",
    ),
}


def format_share(value: float) -> str:
    return f"{100 * value:g}%"


def format_metric(value: float) -> str:
    """Format with four significant digits: on a sparse log, three decimals would hide a change in weighted RMSE."""
    return f"{value:#.4g}"


def get_metric_names(report: DebugReport) -> dict[str, str]:
    k = report.settings["k"]
    loss = "RMSE" if report.debugging.mode == "explicit" else "weighted RMSE"
    return {"rmse": loss, "auc": "AUC", "precision": f"precision@{k}", "hit_rate": f"hit rate@{k}", "ndcg": f"NDCG@{k}"}


def get_direction(change: MetricChange) -> int:
    """Return 1 for an increase, -1 for a decrease, and 0 if the 95% interval contains 0."""
    return (change.ci95[0] > 0) - (change.ci95[1] < 0)


def format_summary(report: DebugReport) -> Iterator[str]:
    debugging, metric_names = report.debugging, get_metric_names(report)
    trial = debugging.recommended or debugging.lowest_loss
    if debugging.recommended:
        yield f"The validation rows recommend {_describe_trial(trial)}."
    else:
        yield (
            "No edit is recommended, because none significantly improves ranking on the validation rows. "
            f"The lowest {metric_names['rmse']} there comes from {_describe_trial(trial)}."
        )
    for metric in ("rmse", "auc", "ndcg"):
        change, control = getattr(trial.test, metric), getattr(find_control_trial(trial, debugging.trials).test, metric)
        verb = {1: "rises", -1: "falls", 0: "changes insignificantly,"}[get_direction(change)]
        yield (
            f"On the test rows, {metric_names[metric]} {verb} from {format_metric(change.before)} to "
            f"{format_metric(change.after)} "
            f"(change {format_interval(change.ci95)}). Deleting as many rows at random gives "
            f"{format_metric(control.after)}."
        )
    if debugging.recommended:
        yield from _format_caveats(trial, report.settings["k"])


def _describe_trial(trial: Trial) -> str:
    return (
        f"{_VERBS[trial.edit]} the top {format_share(trial.share)} of the training rows "
        f"({format_count(trial.rows, 'row')})"
    )


def _format_caveats(trial: Trial, k: int) -> Iterator[str]:
    auc, ndcg = get_direction(trial.test.auc), get_direction(trial.test.ndcg)
    if auc + ndcg <= 0:
        yield "The test rows do not confirm the gain in ranking."
    elif ndcg == 0:
        yield f"The gain is in AUC, over the whole catalogue. NDCG@{k} does not improve significantly."


class DebugView(View[DebugReport]):
    package = "seqaudit.operations.debug_data"
    filters = (format_share, get_direction, format_metric)
    rules = _RULES
    technique = "AML.T0020"  # Poison Training Data

    @property
    def seconds(self) -> float:
        return self.report.timing.debug_seconds

    def names(self) -> dict[str, Any]:
        report = self.report
        return {
            "debugging": report.debugging,
            "headline": HEADLINES[report.debugging.outcome],
            "verdict_meaning": VERDICT_MEANINGS[report.verdict],
            "summary_lines": list(format_summary(report)),
            "metrics": get_metric_names(report),
        }

    def cases(self) -> Iterator[Case]:
        report = self.report
        yield Case("debugging", "verdict", report.verdict, [VERDICT_MEANINGS[report.verdict], *format_summary(report)])
        for check in report.checks:
            yield Case("limits", check.limit, check.status, [check.message])
        for finding in report.findings:
            if finding.level == "inconclusive":
                yield Case("self_checks", finding.code, "inconclusive", [finding.message])

    def junit_properties(self) -> dict[str, str]:
        debugging = self.report.debugging
        return {"mode": debugging.mode, "outcome": debugging.outcome, "data_sha256": self.report.data.sha256}

    def alerts(self) -> Iterator[Alert]:
        report = self.report
        for check in report.checks:
            if check.status != "pass" or check.borderline:
                yield Alert("debugging_caveat" if check.borderline else check.limit, "limit", check.message)
        for finding in report.findings:
            rule = "debugging_inconclusive" if finding.level == "inconclusive" else "debugging_caveat"
            yield Alert(rule, finding.code, finding.message)
        if report.verdict == "not_gated":
            yield Alert("debugging_not_gated", "verdict", VERDICT_MEANINGS["not_gated"])
        if report.debugging.recommended:
            yield Alert("clean_up", "recommendation", " ".join(format_summary(report)))

    def sarif_properties(self) -> dict[str, Any]:
        return {"outcome": self.report.debugging.outcome, "dataSha256": self.report.data.sha256}
