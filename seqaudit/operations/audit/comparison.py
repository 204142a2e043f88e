"""Compares a candidate's report with its baseline's, and reports on the comparison's validity."""

from collections.abc import Iterator

import numpy as np

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import format_percent
from seqaudit.core.records import Finding
from seqaudit.core.statistics import MIN_HITS
from seqaudit.gate.policy import TARGET_SETTINGS, describe_differences
from seqaudit.operations.audit.pairing import (
    UserGains,
    find_min_exact_share,
    get_main_results,
    list_gated_results,
    list_targets,
)
from seqaudit.operations.audit.regressions import (
    compare_certificates,
    compare_free_appends,
    compare_paired,
    compare_promotable_shares,
    compare_unpaired,
    has_complete_survey,
)
from seqaudit.operations.audit.result import Comparison, Pairing, Report, Result, WorstCase
from seqaudit.operations.audit.spec import AuditSpec

_FINDING_CODE_PREFIX = "baseline_"
_MAX_UNPINNED_SHARE = 0.05
_MAX_EXACT_SHARE_DROP = 0.1
_MIN_ELIGIBLE_RATIO = 2 / 3  # of the length of the baseline's eligible_items
_MIN_PAIRED_SHARE = 0.8  # of the smaller sample


def compare_reports(baseline: Report, candidate: Report) -> tuple[Comparison, list[Finding]]:
    """Compare two reports with equal settings. The comparison is paired if both have results for the same users."""
    old_targets, new_targets, target_findings = _pair_targets(baseline, candidate)
    k, paired = candidate.settings.k, _pair_users(baseline, candidate, old_targets, new_targets)
    if paired:
        user_count, regressions = len(paired[0].keys), list(compare_paired(*paired, k))
    else:
        user_count, regressions = candidate.users, []
        for old, new in zip(baseline.worst_cases, candidate.worst_cases, strict=True):
            regressions += compare_unpaired(old, new, old_targets, new_targets, k)
    old_append, new_append = (_get_append_worst_case(report) for report in (baseline, candidate))
    if old_append and new_append:
        regressions += compare_free_appends(old_append, new_append, old_targets, new_targets, k)
    regressions += compare_promotable_shares(baseline, candidate)
    if baseline.guard and baseline.guard.is_applied:
        regressions += compare_certificates(baseline.guard, candidate.guard, k)
    findings = [
        *_check_users(baseline, candidate),
        *target_findings,
        *_check_eligible_items(baseline, candidate),
        *_check_guard_depth(baseline.settings.guard_depth, candidate.settings.guard_depth),
        *_check_substitutes(baseline.pairing, candidate),
        *_check_attack_strength(baseline, candidate),
        *_check_pairing_format(baseline, candidate, is_masked=paired is not None and old_targets == new_targets),
    ]
    comparison = Comparison(
        model=baseline.model,
        audited_at=baseline.timing.finished_at,
        data_name=baseline.data.get("name"),
        guard_depth=baseline.settings.guard_depth,
        users=user_count,
        paired=bool(paired),
        regressions=regressions,
    )
    return comparison, findings


def _get_append_worst_case(report: Report) -> WorstCase | None:
    return report.wider_threats.append_worst_case if report.wider_threats else None


def require_baseline_targets(baseline: Report, candidate: Report) -> None:
    """Raise InputError if `candidate` was audited without a baseline, under settings that omit baseline targets."""
    missing_targets = set(list_targets(baseline)) - set(list_targets(candidate))
    conflicts = describe_differences(baseline.settings, candidate.settings, TARGET_SETTINGS)
    if missing_targets and conflicts and candidate.baseline is None:
        raise InputError(
            f"the baseline and the candidate have different settings: {conflicts}. "
            f"The candidate was not audited on {len(missing_targets)} of the baseline's targets"
        )


def is_catalog_survey(settings: AuditSpec) -> bool:
    return settings.targets == "all" and not settings.target


def _build_finding(code: str, message: str, *, is_inconclusive: bool) -> Finding:
    return Finding(
        code=_FINDING_CODE_PREFIX + code, level="inconclusive" if is_inconclusive else "warning", message=message
    )


def _pair_users(
    baseline: Report, candidate: Report, old_targets: list[str], new_targets: list[str]
) -> tuple[UserGains, UserGains] | None:
    """Return both reports' results for their common users, or None if those are unknown or too few."""
    if not (baseline.pairing.has_user_results and candidate.pairing.has_user_results):
        return None
    old, new = UserGains.from_report(baseline), UserGains.from_report(candidate)
    common_keys, old_rows, new_rows = np.intersect1d(old.keys, new.keys, return_indices=True)
    old, new = old.select(old_rows, old_targets), new.select(new_rows, new_targets)
    hit_count = (old.clean[:, 0] > 0).sum()
    if len(common_keys) < _MIN_PAIRED_SHARE * min(baseline.users, candidate.users) or hit_count < MIN_HITS:
        return None
    old_count, new_count = (report.count_sampled_users(is_promotion=True) for report in (baseline, candidate))
    if ((old_rows < old_count) & (new_rows < new_count)).sum() < _MIN_PAIRED_SHARE * min(old_count, new_count):
        return None
    return (old.exclude_uncounted(new), new.exclude_uncounted(old)) if old_targets == new_targets else (old, new)


def _pair_targets(baseline: Report, candidate: Report) -> tuple[list[str], list[str], list[Finding]]:
    old, new = (list(report.worst_cases[0].targets) for report in (baseline, candidate))
    if is_catalog_survey(baseline.settings) and is_catalog_survey(candidate.settings):
        # Compare each model's own most promotable items. Using the baseline's would favor the candidate.
        return old, new, []
    common_targets = [target for target in old if target in new]
    if len(common_targets) == len(old):
        return common_targets, common_targets, []
    message = f"The candidate was not audited on {len(old) - len(common_targets)} of the baseline's {len(old)} targets"
    return (
        common_targets,
        common_targets,
        [_build_finding("targets_missing", f"{message}.", is_inconclusive=2 * len(common_targets) < len(old))],
    )


def _check_users(baseline: Report, candidate: Report) -> Iterator[Finding]:
    # A lower `users` or a later `since` also shrinks the sample, so truncation is detected from the log's user count.
    old_count, new_count = (report.data.get("users", 0) for report in (baseline, candidate))
    if 2 * new_count < old_count and 2 * candidate.coverage.eligible_users < baseline.users:
        message = (
            f"The log has {new_count:,} users, and the baseline's had {old_count:,}. "
            "If it is not truncated, audit the baseline's model on this log."
        )
        yield _build_finding("users_missing", message, is_inconclusive=True)
    if baseline.data.get("sha256") != candidate.data.get("sha256"):
        message = "The baseline was audited on another log, so a change may come from the data and not the model."
        yield _build_finding("other_log", message, is_inconclusive=False)


def _check_eligible_items(baseline: Report, candidate: Report) -> Iterator[Finding]:
    """Fewer candidates improve every rank, so a much shorter list makes a model only appear robust."""
    old, new = baseline.settings.eligible_items, candidate.settings.eligible_items
    if old is None or new is None or old == new:
        return
    is_much_shorter = new.count < _MIN_ELIGIBLE_RATIO * old.count
    message = (
        f"eligible_items has {new.count:,} ids, and the baseline's differing list had {old.count:,}, so a change may "
        "come from the list and not the model."
    )
    advice = " Audit the baseline's model with this list." if is_much_shorter else ""
    yield _build_finding("other_eligible_items", message + advice, is_inconclusive=is_much_shorter)


def _check_guard_depth(old_depth: int, new_depth: int) -> Iterator[Finding]:
    if old_depth == new_depth:
        return
    consequence = (
        "The baseline's guarantee against appended items is lost, which is a regression."
        if new_depth < old_depth
        else "The comparison is between the two as served, so the guard can hide a regression of the model itself."
    )
    message = f"guard_depth is {new_depth}, and the baseline's was {old_depth}. {consequence}"
    yield _build_finding("other_guard_depth", message, is_inconclusive=False)


def _has_enough_substitutes(old: Pairing, new: Pairing) -> bool:
    if old.substitute_counts is None or new.substitute_counts is None:
        return False
    pairs = zip(old.substitute_counts, new.substitute_counts, strict=True)
    return new.required_substitute_counts == old.substitute_counts or all(before <= after for before, after in pairs)


def _check_substitutes(old: Pairing, candidate: Report) -> Iterator[Finding]:
    new = candidate.pairing
    has_similarity_rule = old.similarity is not None or new.similarity is not None
    # Under `nearest`, every item has the same number of substitutes in every model.
    if not has_similarity_rule or candidate.settings.nearest is not None or _has_enough_substitutes(old, new):
        return
    if (
        old.similarity is None
        or new.similarity is None
        or old.similarity.sha256 != new.similarity.sha256
        or old.required_substitute_counts is not None
    ):
        yield _build_finding(
            "not_pinned",
            "The candidate may have had fewer legal substitutes than the baseline, and so only appear robust. "
            "Audit it with --baseline.",
            is_inconclusive=True,
        )
    elif new.similarity.missing_items and new.required_substitute_counts is None:
        yield _build_finding(
            "partly_pinned",
            f"{new.similarity.missing_items:,} of the candidate's {candidate.model.items:,} items are new, so their "
            "substitutes do not match the baseline's. Audit it with --baseline.",
            is_inconclusive=new.similarity.missing_items > _MAX_UNPINNED_SHARE * candidate.model.items,
        )


def _check_pairing_format(baseline: Report, candidate: Report, *, is_masked: bool) -> Iterator[Finding]:
    """Reports of pairing format 1 count users who have seen a target, and let serving_filter hide the next item."""
    if baseline.pairing.format == candidate.pairing.format:
        return
    if candidate.settings.serving_filter:
        message = "Under serving_filter, the older report's attacks could inject the next item. Audit its model again."
        yield _build_finding("outdated", message, is_inconclusive=True)
    elif not is_masked and baseline.worst_cases[0].targets:
        message = "The older report's target means include users who have seen the target. Audit its model again."
        yield _build_finding("outdated", message, is_inconclusive=False)


def _check_attack_strength(baseline: Report, candidate: Report) -> Iterator[Finding]:
    if codes := [finding.code for finding in get_inconclusive_findings(baseline)]:
        yield _build_finding(
            "inconclusive", f"The baseline's audit was inconclusive: {', '.join(codes)}.", is_inconclusive=True
        )
    if missing_methods := set(baseline.worst_cases[0].methods) - set(candidate.worst_cases[0].methods):
        message = f"The baseline also ran {', '.join(sorted(missing_methods))}. Audit both with the same controls."
        yield _build_finding("attacked_harder", message, is_inconclusive=True)
    if has_complete_survey(baseline) and candidate.reach_survey and not has_complete_survey(candidate):
        message = "The baseline's reach survey tried every payload, and the candidate's did not. Raise survey_limit."
        yield _build_finding("attacked_harder", message, is_inconclusive=True)
    pairs = [
        (list_gated_results(baseline, budget), list_gated_results(candidate, budget))
        for budget in get_main_results(baseline)
    ]
    if baseline.wider_threats and candidate.wider_threats and _get_append_worst_case(baseline):
        old_append, new_append = (
            threats.free_append + threats.later_free_append
            for threats in (baseline.wider_threats, candidate.wider_threats)
        )
        pairs.append((old_append, new_append))
    for old_results, new_results in pairs:
        for goal_name, goals in (("demotion", slice(0, 1)), ("promotion", slice(1, None))):
            old, new = (_compute_exact_share(results[goals]) for results in (old_results, new_results))
            if old is None or new is None or abs(old - new) <= _MAX_EXACT_SHARE_DROP:
                continue
            message = (
                f"At budget {new_results[0].budget}, {goal_name} was exact for {format_percent(old)} of the baseline's "
                f"users and {format_percent(new)} of the candidate's. "
            )
            if old > new:
                advice = "Raise exact_limit, or audit both with method search."
                yield _build_finding("attacked_harder", message + advice, is_inconclusive=True)
            else:
                advice = "A regression may come from the stronger attack: audit the baseline's model again."
                yield _build_finding("attacked_less", message + advice, is_inconclusive=False)


def _compute_exact_share(results: list[Result]) -> float | None:
    return find_min_exact_share(results) if any(result.counted_users != 0 for result in results) else None


def is_baseline_finding(finding: Finding) -> bool:
    return finding.code.startswith(_FINDING_CODE_PREFIX)


def get_inconclusive_findings(report: Report) -> list[Finding]:
    """Return the inconclusive findings of the audit itself, excluding those of the baseline comparison."""
    return [
        finding for finding in report.findings if finding.level == "inconclusive" and not is_baseline_finding(finding)
    ]
