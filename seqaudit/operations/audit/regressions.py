"""Computes the regression of each measure from the baseline to the candidate, and checks it against max_regression."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from seqaudit.core.records import Finding, Statistic
from seqaudit.core.statistics import (
    PairedEstimate,
    compute_exposure,
    compute_wilson_interval,
    estimate_mean,
    estimate_relative_drop,
)
from seqaudit.gate.checks import Check, Measure, build_unmeasured_check, format_budget_phrase
from seqaudit.operations.audit.pairing import UserGains
from seqaudit.operations.audit.result import GuardAssessment, Regression, Report, WorstCase

_MEASURE_LABELS: dict[Measure, str] = {
    "attacked_ndcg": "NDCG@{k} under attack",
    "ndcg_drop": "the share of NDCG@{k} lost",
    "target_exposure_gain": "the targets' mean gain in Recall@{k}",
    "target_exposure": "the targets' mean Recall@{k} under attack",
    "append_ndcg_drop": "the share of NDCG@{k} lost to any appended item",
    "append_target_exposure_gain": "the targets' mean gain in Recall@{k} from any appended item",
    "certified_ndcg": "the NDCG@{k} guaranteed against appended items",
    "promotable_share": "the share of the catalogue that one appended item puts in the top {k} of half the users",
}
# The free append runs on few users, so its attacked NDCG is too noisy to compare.
_APPEND_MEASURES: dict[Measure, Measure] = {
    "ndcg_drop": "append_ndcg_drop",
    "target_exposure_gain": "append_target_exposure_gain",
}
# These can fail the gate, but a pass also needs an informative measure of the stated threat.
_SUPPLEMENTARY_MEASURES: set[Measure] = {*_APPEND_MEASURES.values(), "certified_ndcg", "promotable_share"}
_HIGHER_IS_BETTER: set[Measure] = {"attacked_ndcg", "certified_ndcg"}
# Lower bounds on the divisors: a ratio of two values near 0 is dominated by noise.
_MIN_DROP_DIVISOR = 0.1
_MIN_EXPOSURE_DIVISOR = 0.07
_MIN_NDCG_DIVISOR = 0.02  # as a share of the baseline's clean NDCG
# Recall is at most 1, so with an uncapped divisor no candidate could fail against a baseline exposure above 0.54.
_MAX_EXPOSURE_DIVISOR = 0.5
_SATURATION_MARGIN = 0.01  # as a share of the measure's range


def compare_paired(baseline: UserGains, candidate: UserGains, k: int) -> Iterator[Regression]:
    """Yield a Regression per budget and measure. `baseline` and `candidate` have the same users in the same order."""
    clean_ndcg = estimate_mean(baseline.clean[:, 0]).value
    for budget in baseline.attacked:
        old, new = (_estimate_measures(gains, budget) for gains in (baseline, candidate))
        margins = {measure: (new[measure] - old[measure]).summarize().margin for measure in old if measure in new}
        yield from _build_regressions(old, new, margins, budget, k, clean_ndcg)


def compare_unpaired(
    baseline: WorstCase, candidate: WorstCase, old_targets: Sequence[str], new_targets: Sequence[str], k: int
) -> Iterator[Regression]:
    """Compare the means of two samples as if they were independent."""
    old, new = _read_measures(baseline, old_targets), _read_measures(candidate, new_targets)
    margins = {measure: math.hypot(old[measure].margin, new[measure].margin) for measure in old if measure in new}
    yield from _build_regressions(old, new, margins, baseline.budget, k, baseline.clean_ndcg.value)


def compare_free_appends(
    baseline: WorstCase, candidate: WorstCase, old_targets: Sequence[str], new_targets: Sequence[str], k: int
) -> Iterator[Regression]:
    """Like `compare_unpaired`, for the free append. Its smaller sample may have no user for some of the targets."""
    missing_targets = (set(old_targets) - baseline.targets.keys()) | (set(new_targets) - candidate.targets.keys())
    old_targets, new_targets = (
        [target for target in targets if target not in missing_targets] for targets in (old_targets, new_targets)
    )
    for regression in compare_unpaired(baseline, candidate, old_targets, new_targets, k):
        if measure := _APPEND_MEASURES.get(regression.measure):
            yield regression.model_copy(update={"measure": measure, "label": _MEASURE_LABELS[measure].format(k=k)})


def compare_certificates(baseline: GuardAssessment, candidate: GuardAssessment | None, k: int) -> Iterator[Regression]:
    """Compare the NDCG guaranteed against `baseline.depth` appended items. A shallower guard guarantees none."""
    old, new = baseline.certified.ndcg, Statistic(value=0, margin=0)
    if candidate and candidate.is_applied and candidate.depth >= baseline.depth:
        new = candidate.certified.ndcg
    measure: Measure = "certified_ndcg"
    margins = {measure: math.hypot(old.margin, new.margin)}
    yield from _build_regressions(
        {measure: old}, {measure: new}, margins, baseline.depth, k, baseline.guarded.ndcg.value
    )


def compare_promotable_shares(baseline: Report, candidate: Report) -> Iterator[Regression]:
    """Yield a Regression if both reports have a reach survey, and the baseline's tried every payload.

    The share is over the whole catalog, so it separates models that both lose nearly all NDCG to one edit.
    """
    old, new = _read_promotable_share(baseline), _read_promotable_share(candidate)
    if old and new and has_complete_survey(baseline):
        measure: Measure = "promotable_share"
        margins = {measure: math.hypot(old.margin, new.margin)}
        yield from _build_regressions({measure: old}, {measure: new}, margins, 1, candidate.settings.k, clean_ndcg=0)


def has_complete_survey(report: Report) -> bool:
    """Return True if the report has a reach survey that tried every payload."""
    return report.reach_survey is not None and report.reach_survey.screened_payloads == report.reach_survey.payloads


def _read_promotable_share(report: Report) -> Statistic | None:
    """The margin treats the items as a sample, and adds the share of the items that the survey did not measure."""
    survey, share = report.reach_survey, report.promotable_share
    if survey is None or share is None or not survey.items:
        return None
    low, high = compute_wilson_interval(share, survey.items)
    return Statistic(value=share, margin=(high - low) / 2 + survey.unmeasured_items / survey.items)


def _estimate_measures(gains: UserGains, budget: int) -> dict[Measure, PairedEstimate]:
    clean, attacked = gains.clean, gains.attacked[budget]
    measures: dict[Measure, PairedEstimate] = {"attacked_ndcg": estimate_mean(attacked[:, 0])}
    if ndcg_drop := estimate_relative_drop(clean[:, 0], attacked[:, 0]):
        measures["ndcg_drop"] = ndcg_drop
    if exposure := compute_exposure(clean[:, 1:], attacked[:, 1:]):
        measures["target_exposure_gain"], measures["target_exposure"] = exposure
    return measures


def _read_measures(worst_case: WorstCase, targets: Sequence[str]) -> dict[Measure, Statistic]:
    measures: dict[Measure, Statistic] = {"attacked_ndcg": worst_case.attacked_ndcg}
    if worst_case.ndcg_drop:
        measures["ndcg_drop"] = worst_case.ndcg_drop
    if targets and (overall := worst_case.target_mean):
        gains = {target: exposure.gain for target, exposure in worst_case.targets.items()}
        attacked = {target: exposure.attacked for target, exposure in worst_case.targets.items()}
        measures["target_exposure_gain"] = _average_subset(gains, overall.gain, targets)
        measures["target_exposure"] = _average_subset(attacked, overall.attacked, targets)
    return measures


def _average_subset(statistics: Mapping[str, Statistic], overall: Statistic, targets: Sequence[str]) -> Statistic:
    """Average over `targets`. Covariances are not stored, so the margin is that of `overall`, rescaled."""
    subset = [statistics[target] for target in targets]
    scale = fmean(statistic.margin for statistic in subset) / (
        fmean(statistic.margin for statistic in statistics.values()) or 1
    )
    return Statistic(value=fmean(statistic.value for statistic in subset), margin=overall.margin * scale)


def _build_regressions(
    old_estimates: Mapping[Measure, Statistic | PairedEstimate],
    new_estimates: Mapping[Measure, Statistic | PairedEstimate],
    margins: Mapping[Measure, float],
    budget: int,
    k: int,
    clean_ndcg: float,
) -> Iterator[Regression]:
    """Yield a Regression for each measure in `margins`. A positive `regression` is worse."""

    def is_saturated(measure: Measure) -> bool:
        low, high = sorted((old_estimates[measure].value, new_estimates[measure].value))
        if measure in _HIGHER_IS_BETTER:
            return high <= _SATURATION_MARGIN * clean_ndcg
        # At an exposure of 1, the gain is 1 minus the clean Recall, which says nothing about the attack.
        is_gain_capped = measure == "target_exposure_gain" and is_saturated("target_exposure")
        return is_gain_capped or high <= _SATURATION_MARGIN or low >= 1 - _SATURATION_MARGIN

    for measure, margin in margins.items():
        old, new = old_estimates[measure].value, new_estimates[measure].value
        sign, worst = (-1, 0.0) if measure in _HIGHER_IS_BETTER else (1, 1.0)
        if measure == "target_exposure_gain":
            worst = new + 1 - new_estimates["target_exposure"].value
        divisor = _compute_divisor(measure, old, new, clean_ndcg)
        low, regression, high = (_clip((sign * (new - old) + offset) / divisor) for offset in (-margin, 0, margin))
        yield Regression(
            measure=measure,
            label=_MEASURE_LABELS[measure].format(k=k),
            budget=budget,
            baseline=old,
            candidate=new,
            regression=regression,
            ci95=(low, high),
            divisor=divisor,
            max_possible=_clip(sign * (worst - old) / _compute_divisor(measure, old, worst, clean_ndcg)),
            is_saturated=is_saturated(measure),
        )


def _clip(regression: float) -> float:
    return max(-1, min(1, regression))


def _compute_divisor(measure: Measure, old: float, new: float, clean_ndcg: float) -> float:
    """Return the divisor that normalizes the change from `old` to `new`.

    The training seed alone can nearly double attacked NDCG or exposure, so their changes are divided by `old + new`.
    ndcg_drop varies less, and is divided by `max(old, new)`. The divisor of promotable_share gives
    (ratio - 1) / (ratio + 1) for the odds ratio of the shares, which does not saturate as they approach 1.
    """
    if measure in _HIGHER_IS_BETTER:
        return max(old + new, _MIN_NDCG_DIVISOR * clean_ndcg) or 1
    return {
        "ndcg_drop": max(old, new, _MIN_DROP_DIVISOR),
        "target_exposure_gain": max(old + new, _MIN_EXPOSURE_DIVISOR),
        "target_exposure": min(max(old + new, _MIN_EXPOSURE_DIVISOR), _MAX_EXPOSURE_DIVISOR),
        "promotable_share": max(old + new - 2 * old * new, _MIN_EXPOSURE_DIVISOR),
    }[measure]


def check_regressions(regressions: Sequence[Regression], bound: float) -> tuple[list[Check], list[Finding]]:
    """Return a check for each informative measure, and a note that lists the others.

    A measure cannot support a pass if it is saturated, or if even its worst possible value is within `bound`.
    It is still checked if its regression is over `bound`, or if it improved significantly by more than `bound`, as
    when the guard raises NDCG under attack from 0.
    """

    def is_informative(regression: Regression) -> bool:
        is_improved = regression.regression < -bound and regression.ci95[1] < 0
        has_range = not regression.is_saturated and (regression.max_possible > bound or is_improved)
        return has_range or regression.regression > bound

    uninformative = [regression for regression in regressions if not is_informative(regression)]
    checks = [check_regression(regression, bound) for regression in regressions if regression not in uninformative]
    if all(check.measure in _SUPPLEMENTARY_MEASURES for check in checks):
        reason = "every measure is too near an end of its range to exceed the limit. Narrow the threat, or add targets"
        budgets = sorted({regression.budget for regression in regressions})
        checks += [build_unmeasured_check("max_regression", bound, budget, reason) for budget in budgets]
    if not uninformative:
        return checks, []
    values = " ".join(f"{_describe_values(regression)}." for regression in uninformative)
    message = f"These measures are too near an end of their range to be evidence. {values}"
    return checks, [Finding(code="baseline_saturated", level="note", message=message)]


def _describe_values(regression: Regression) -> str:
    return (
        f"{format_budget_phrase(regression.budget)}, {regression.label} is {regression.candidate:.4f} "
        f"against the baseline's {regression.baseline:.4f}"
    )


def check_regression(regression: Regression, bound: float) -> Check:
    low, high = regression.ci95
    exceeds_bound, is_significant = regression.regression > bound, low > 0
    change = regression.candidate - regression.baseline
    relative_change = f" ({change / regression.baseline:+.0%})" if regression.baseline else ""
    size_text = f"Divided by {regression.divisor or 1:.4f}, that is a regression of {regression.regression:.0%}"
    if regression.regression <= 0:
        outcome = "That is no regression"
    elif not exceeds_bound:
        outcome = f"{size_text}, which is within the limit of {bound:.0%}"
    else:
        significance_text = "and significant" if is_significant else "but not significant: audit more users"
        outcome = f"{size_text}, which is over the limit of {bound:.0%} {significance_text}"
    return Check(
        limit="max_regression",
        measure=regression.measure,
        bound=bound,
        value=regression.regression,
        ci95=regression.ci95,
        budget=regression.budget,
        status="pass" if not exceeds_bound else "fail" if is_significant else "inconclusive",
        borderline=low <= bound <= high,
        message=f"{_describe_values(regression)}, a change of {change:+.4f}{relative_change}. {outcome}.",
    )
