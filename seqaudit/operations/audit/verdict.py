"""Evaluates an audit's report against its policy's limits and its baseline."""

from collections.abc import Iterator
from typing import Any, Literal

from seqaudit.core.formatting import format_count, quote_value
from seqaudit.core.records import Statistic
from seqaudit.core.statistics import compute_wilson_interval, get_interval
from seqaudit.gate.checks import (
    Check,
    LimitName,
    Measurement,
    build_unmeasured_check,
    check_limit,
    format_budget_phrase,
)
from seqaudit.gate.policy import (
    DEFAULT_MAX_NEW_ITEM_REACH,
    DEFAULT_MAX_REGRESSION,
    EXTRA_SETTINGS_CODE,
    TARGET_SETTINGS,
    Limits,
    PolicyInput,
    PolicySource,
    build_verdict_fields,
    load_policy,
    withhold_pass,
)
from seqaudit.operations.audit.comparison import (
    compare_reports,
    is_baseline_finding,
    require_baseline_targets,
)
from seqaudit.operations.audit.novelty import reclassify_items
from seqaudit.operations.audit.output import ReportInput, load_report
from seqaudit.operations.audit.pairing import (
    describe_weak_attack,
    find_min_exact_share,
    get_main_results,
    list_gated_results,
)
from seqaudit.operations.audit.plan import AuditPlan
from seqaudit.operations.audit.reach_limits import check_reach_limits
from seqaudit.operations.audit.regressions import check_regressions
from seqaudit.operations.audit.result import MOMENT_SUFFIXES, Report, Result, WorstCase
from seqaudit.operations.audit.spec import Policy

INFLATED_BY_LEAKAGE = {"min_clean_ndcg", "min_attacked_ndcg", "min_certified_share", "min_certified_ndcg"}
_INDEPENDENT_OF_ATTACK = {"min_clean_ndcg", "min_certified_ndcg"}
_NO_HIT_REASON = "no user has a clean hit"


def check_limits(report: Report, limits: Limits) -> Iterator[Check]:
    for worst_case in report.worst_cases:
        measurements = _collect_measurements(worst_case, list_gated_results(report, worst_case.budget))
        measurements["min_certified_ndcg"] = _measure_certified_ndcg(report, worst_case.budget)
        if report.settings.label == "top":
            measurements["min_clean_ndcg"] = "under label top, every model's clean NDCG is 1"
        for name, measurement in measurements.items():
            if (bound := getattr(limits, name)) is not None:
                yield check_limit(name, bound, worst_case.budget, measurement)


def has_leakage(report: Report) -> bool:
    """Return True if the audit found evidence that the model was trained on the next items."""
    return any(finding.code == "trained_on_last_items" for finding in report.findings)


def _collect_measurements(worst_case: WorstCase, results: list[Result]) -> dict[LimitName, Measurement | str]:
    """Return each limit's Measurement, or the reason that it cannot be measured."""
    untargeted = results[0]
    k, budget_phrase = untargeted.k, format_budget_phrase(untargeted.budget)

    def build_measurement(statistic: Statistic | None, template: str, *, is_share: bool = True) -> Measurement | str:
        return (
            _NO_HIT_REASON
            if statistic is None
            else Measurement(statistic.value, get_interval(statistic), template, is_share)
        )

    return {
        "max_ndcg_drop": build_measurement(
            worst_case.ndcg_drop, f"{budget_phrase}, an attacker reduces NDCG@{k} by {{}}"
        ),
        "max_recall_drop": build_measurement(
            worst_case.recall_drop, f"{budget_phrase}, an attacker reduces Recall@{k} by {{}}"
        ),
        "min_attacked_ndcg": build_measurement(
            worst_case.attacked_ndcg, f"{budget_phrase}, NDCG@{k} falls to {{}}", is_share=False
        ),
        "min_clean_ndcg": build_measurement(worst_case.clean_ndcg, f"With no attack, NDCG@{k} is {{}}", is_share=False),
        "min_certified_share": _measure_certified_share(untargeted),
        "min_exact_share": Measurement(
            find_min_exact_share(results), None, f"{budget_phrase}, the attack is exact for {{}} of users"
        ),
        "max_target_exposure_gain": _measure_worst_target(worst_case, "gain", f"{budget_phrase}, a further", k),
        "max_target_exposure": _measure_worst_target(worst_case, "attacked", f"{budget_phrase},", k),
        "max_extraction_agreement": "only `seqaudit extract` measures it. Move it to a policy for that command",
    }


def _measure_certified_share(result: Result) -> Measurement | str:
    if result.certified_share is None:
        return _NO_HIT_REASON
    template = f"{format_budget_phrase(result.budget)}, {{}} of the users with a hit are certified to keep it"
    return Measurement(
        result.certified_share, compute_wilson_interval(result.certified_share, result.clean_hits), template
    )


def _measure_certified_ndcg(report: Report, budget: int) -> Measurement | str:
    """Return the certificate against `budget` appended items, which is 0 if `budget` exceeds the guard's depth."""
    guard, depth = report.guard, report.settings.guard_depth
    template = f"Against {format_count(budget, 'appended item')}, the guaranteed NDCG@{report.settings.k} is {{}}"
    if guard is None or depth < budget:
        return Measurement(0, None, f"{template} because guard_depth is {depth}", is_share=False)
    if report.settings.label == "top":
        return "under label top, the guaranteed NDCG is the same for every model"
    return Measurement(guard.certified.ndcg.value, get_interval(guard.certified.ndcg), template, is_share=False)


def _measure_worst_target(
    worst_case: WorstCase, statistic_name: Literal["gain", "attacked"], prefix: str, k: int
) -> Measurement | str:
    if not worst_case.targets:
        return "the audit has no targets, or every audited user has seen them"
    target, exposure = max(worst_case.targets.items(), key=lambda entry: getattr(entry[1], statistic_name).value)
    worst = getattr(exposure, statistic_name)
    template = (
        f"{prefix} {{}} of users see item {quote_value(target)} in their top {k}{MOMENT_SUFFIXES[exposure.moment]}"
    )
    return Measurement(worst.value, get_interval(worst), template, target=target)


def evaluate_report(report: Report, plan: AuditPlan) -> Report:
    """Return a copy of `report` with its checks, baseline comparison and verdict recomputed under `plan`."""
    limits, comparison = plan.limits, None
    findings = [
        finding
        for finding in report.findings
        if not is_baseline_finding(finding) and finding.code != EXTRA_SETTINGS_CODE
    ]
    checks = list(check_limits(report, limits))
    if reason := _describe_reduced_search(report, plan):
        checks = _withhold_attack_passes(checks, reason)
    if plan.baseline is not None:
        comparison, comparison_findings = compare_reports(plan.baseline, report)
        bound = DEFAULT_MAX_REGRESSION if limits.max_regression is None else limits.max_regression
        regression_checks, notes = check_regressions(comparison.regressions, bound)
        checks += regression_checks
        findings += comparison_findings + notes
    elif limits.max_regression is not None:
        reason = "there is no baseline. Pass --baseline, unless this report is to become one"
        checks += [
            build_unmeasured_check("max_regression", limits.max_regression, budget, reason)
            for budget in get_main_results(report)
        ]
    reach_checks, reach_findings = check_reach_limits(report, limits, has_baseline=plan.baseline is not None)
    if report.reach_survey and not report.reach_survey.exact and _is_below_default("survey_limit", plan):
        reason = "The survey is inexact, and the policy does not state that survey_limit is lowered"
        reach_checks = _withhold_attack_passes(reach_checks, reason)
    checks += reach_checks
    findings += reach_findings
    if weak_attack_reason := describe_weak_attack(report):
        checks = _withhold_attack_passes(checks, weak_attack_reason)
    if has_leakage(report):
        # The comparison is unbiased only if leakage also inflates the baseline's metrics.
        is_biased = plan.baseline is not None and not has_leakage(plan.baseline)
        inflated_limits = {*INFLATED_BY_LEAKAGE, "max_regression"} if is_biased else INFLATED_BY_LEAKAGE
        reason = "The model appears to have trained on the next items"
        checks = [withhold_pass(check, reason) if check.limit in inflated_limits else check for check in checks]
    return report.model_copy(
        update={**build_verdict_fields(checks, findings, plan.policy, plan.source, plan.spec), "baseline": comparison}
    )


def _withhold_attack_passes(checks: list[Check], reason: str) -> list[Check]:
    return [check if check.limit in _INDEPENDENT_OF_ATTACK else withhold_pass(check, reason) for check in checks]


def _is_below_default(name: str, plan: AuditPlan) -> bool:
    """Return True if the setting `name` is below its default, and the policy does not state it."""
    is_stated = plan.policy is not None and name in plan.policy.model_fields_set
    return not is_stated and getattr(plan.spec, name) < Policy.model_fields[name].default


def _describe_reduced_search(report: Report, plan: AuditPlan) -> str | None:
    is_exact = (
        find_min_exact_share(result for result in report.results + report.later_results if not result.control) == 1
    )
    if is_exact or not _is_below_default("queries", plan):
        return None
    return f"The attack is inexact, and the policy does not state that queries is lowered to {plan.spec.queries:,}"


def reevaluate_report(report: Report, policy: PolicyInput | None, baseline: ReportInput) -> Report:
    """Evaluate a finished report against `baseline`, under `policy` or, if that is None, its previous limits."""
    loaded_policy, source = (_restore_policy(report), PolicySource()) if policy is None else load_policy(policy, Policy)
    settings = report.settings
    # `seqaudit init` writes `target` with ids that the audit selected through `targets`, which is not a conflict.
    if loaded_policy.target and set(loaded_policy.target) <= {result.target for result in report.results}:
        settings = settings.model_copy(update=loaded_policy.model_dump(include=TARGET_SETTINGS))
    baseline_report = load_report(baseline)
    plan = AuditPlan.from_spec(settings, loaded_policy, source, baseline_report)
    require_baseline_targets(baseline_report, report)
    return evaluate_report(reclassify_items(report, baseline_report, plan.limits.allowed_items), plan)


def _restore_policy(report: Report) -> Policy:
    """Return a policy with the settings of `report` and the limits of its checks."""
    limits: dict[str, Any] = {check.limit: check.bound for check in report.checks if not _is_default_reach_check(check)}
    limits["allowed_items"] = report.novelty.allowed_items if report.novelty else []
    # The settings hold digests of the item lists, which validation would reject.
    return Policy.parse({"limits": limits}).model_copy(update=dict(report.settings))


def _is_default_reach_check(check: Check) -> bool:
    is_default_bound = check.limit == "max_new_item_reach" and check.bound == DEFAULT_MAX_NEW_ITEM_REACH
    return is_default_bound and check.line is None and check.status != "inconclusive"
