"""The audit report's View, and the text summary that every format starts with."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from seqaudit.core.formatting import format_count, format_percent, format_score
from seqaudit.core.records import Verdict
from seqaudit.gate.checks import Check
from seqaudit.operations.audit.attacker_table import build_attacker_table
from seqaudit.operations.audit.guard_summary import describe_guard, describe_uncovered_attacks, list_uncovered_attacks
from seqaudit.operations.audit.report_data import (
    ReportMetrics,
    build_budget_curves,
    build_history_steps,
    compute_lost_share,
    compute_position_shares,
    describe_reach_survey,
    format_baseline,
    format_item,
    format_timestamp,
    select_examples,
)
from seqaudit.operations.audit.result import MOMENT_SUFFIXES, Report, Result
from seqaudit.reports.ci_formats import RULES
from seqaudit.reports.view import INCONCLUSIVE_NOTICE, Alert, Case, View

VERDICT_MEANINGS: dict[Verdict, str] = {
    "pass": "The model is within the limits that were set. That does not make it robust: see the results below.",
    "fail": "The model violates at least one limit.",
    "inconclusive": "This audit cannot determine whether the model is robust. It is not a pass.",
    "not_gated": "No limit and no baseline were given, so nothing was checked. It is not a pass.",
}


def format_check_name(check: Check) -> str:
    """Return a name without measured values, so that CI systems can track the check across runs."""
    measure = f" of {check.measure}" if check.measure else ""
    return f"{check.limit}{measure}, {format_count(check.budget, 'edit')}"


def format_summary(metrics: ReportMetrics) -> list[str]:
    return [
        *([INCONCLUSIVE_NOTICE] if metrics.inconclusive_findings else []),
        _describe_demotion(metrics),
        _describe_promotion(metrics),
        *_describe_underestimates(metrics),
        *describe_guard(metrics.report),
    ]


def _describe_demotion(metrics: ReportMetrics) -> str:
    result = metrics.worst_result
    if (lost_share := compute_lost_share(result)) is None:
        return (
            f"The clean model never has the {metrics.demoted_item_label} in its top {result.k}, "
            "so no drop can be measured."
        )
    return (
        f"With at most {format_count(result.budget, 'edit')} to each history, "
        f"the quality of the top {result.k} (NDCG) goes "
        f"from {format_score(result.ndcg.clean)} to {format_score(result.ndcg.attacked)}, "
        f"a loss of {format_percent(lost_share)}."
    )


def _describe_promotion(metrics: ReportMetrics) -> str:
    if not metrics.targets:
        return "No target was audited, so nothing is known about promoting an item."
    result = metrics.targets[0]
    name = format_item(metrics.report, result.target or "")
    user_count = metrics.count_users(result)
    user_phrase = (
        "users"
        if user_count == metrics.promotion_users
        else f"the {format_count(user_count, 'user')} who have not seen it"
    )
    return (
        f"Of {format_count(len(metrics.targets), 'audited target')}, {name} gains most: with at most "
        f"{format_count(result.budget, 'edit')} it is in the top {result.k} for "
        f"{format_percent(result.recall.attacked)} of {user_phrase}, "
        f"against {format_percent(result.recall.clean)} before.{_describe_moments(metrics, result)}"
    )


def _describe_moments(metrics: ReportMetrics, result: Result) -> str:
    if not (recalls := metrics.get_recall_by_moment(result)):
        return ""
    return (
        f" That is the worse of two moments: {format_percent(recalls['immediate'])} right after the attack, and "
        f"{format_percent(recalls['later'])} after the user's next action."
    )


def _describe_underestimates(metrics: ReportMetrics) -> Iterator[str]:
    """Yield the reasons that the reported metrics may underestimate a real attack."""
    last_result, wider_threats = metrics.main_results[-1], metrics.report.wider_threats
    inexact_goals = [
        f"{goal} is exact for {format_percent(share)} of users" + (" with a clean hit" if goal == "demotion" else "")
        for goal, share in metrics.exact_shares.items()
        if share < 1
    ]
    if inexact_goals:
        budget = format_count(last_result.budget, "edit")
        yield f"The true worst case may be worse: with {budget}, {', and '.join(inexact_goals)}."
    for control in metrics.stronger_controls:
        yield f"The {control} control did more damage than {last_result.method}. Limits use each user's worst case."
    if last_result.protocol == "sampled":
        yield "Ranks are among 100 sampled items. Among the whole catalogue, fewer users have a hit."
    if wider_threats and (lost_share := compute_lost_share(wider_threats.free_append[0])) is not None:
        max_exposure = max((result.recall.attacked for result in wider_threats.list_promotions()), default=0)
        promotion = (
            f", or puts a target in the top {last_result.k} for {format_percent(max_exposure)} of them"
            if max_exposure
            else ""
        )
        yield (
            f"With no similarity rule, on {format_count(wider_threats.users, 'user')}, "
            f"appending one freely chosen item reduces NDCG by {format_percent(lost_share)}{promotion}."
        )


class AuditView(View[Report]):
    package = "seqaudit.operations.audit"
    filters = (
        format_check_name,
        format_summary,
        format_baseline,
        format_timestamp,
        describe_guard,
        list_uncovered_attacks,
        build_attacker_table,
        describe_reach_survey,
        compute_lost_share,
        compute_position_shares,
        build_budget_curves,
        select_examples,
        build_history_steps,
    )
    rules = RULES
    technique = "AML.T0043"  # Craft Adversarial Data

    @cached_property
    def metrics(self) -> ReportMetrics:
        return ReportMetrics(self.report)

    @property
    def policy_file(self) -> str | None:
        return self.report.policy_file

    @property
    def seconds(self) -> float:
        return self.report.timing.attack_seconds

    def names(self) -> dict[str, Any]:
        return {
            "metrics": self.metrics,
            "k": self.report.settings.k,
            "verdict_meanings": VERDICT_MEANINGS,
            "moment_suffixes": MOMENT_SUFFIXES,
        }

    def cases(self) -> Iterator[Case]:
        """Yield a case for the verdict, for each limit at each budget, and for each inconclusive finding."""
        report, metrics = self.report, self.metrics
        details = [
            *format_summary(metrics),
            *describe_uncovered_attacks(report),
            report.threat,
            *(caveat.message for caveat in metrics.caveats),
        ]
        yield Case("audit", "verdict", report.verdict, [VERDICT_MEANINGS[report.verdict], *details])
        for check in report.checks:
            notes = ["Borderline: the limit lies inside the 95% interval."] if check.borderline else []
            yield Case("limits", format_check_name(check), check.status, [check.message, *notes])
        for finding in metrics.inconclusive_findings:
            yield Case("self_checks", finding.code, "inconclusive", [finding.message])

    def junit_properties(self) -> dict[str, str]:
        report = self.report
        return {
            "model": report.model.name,
            "model_sha256": report.model.sha256,
            "data_sha256": report.data["sha256"],
            "users": str(report.users),
        }

    def alerts(self) -> Iterator[Alert]:
        report, metrics = self.report, self.metrics
        for check in report.checks:
            # An unmeasured limit is reported under its own rule id; otherwise GitHub closes its alert as fixed.
            if check.status != "pass" or check.borderline:
                rule = "borderline" if check.status == "pass" else check.limit
                yield Alert(rule, format_check_name(check), check.message, check.line)
        for finding in metrics.inconclusive_findings:
            yield Alert("inconclusive", finding.code, finding.message)
        if report.verdict == "not_gated":
            yield Alert("not_gated", "verdict", " ".join([VERDICT_MEANINGS["not_gated"], *format_summary(metrics)]))
        for caveat in metrics.caveats:
            yield Alert("caveat", caveat.code, caveat.message)

    def sarif_properties(self) -> dict[str, Any]:
        return {
            "damage": [*format_summary(self.metrics), *describe_uncovered_attacks(self.report)],
            "threat": self.report.threat,
            "modelSha256": self.report.model.sha256,
        }
