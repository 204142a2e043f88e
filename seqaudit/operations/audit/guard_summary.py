"""The sentences and the table in which every format presents the guard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from seqaudit.core.formatting import format_count, format_percent, format_score
from seqaudit.operations.audit.result import GuardAssessment, Report, Result, UncoveredAttack


@dataclass(frozen=True)
class UncoveredRow:
    attack: str
    effect: str


def describe_guard(report: Report) -> list[str]:
    """Return the guard's guarantee and cost, then its limits. The list is empty if there is nothing to guarantee."""
    guard, k = report.guard, report.settings.k
    if guard is None or guard.ndcg_cost is None:
        return []
    certified, cost = guard.certified, guard.ndcg_cost.value
    subject, guarantees, changes = (
        (f"The guard at depth {guard.depth}", "guarantees", "changes")
        if guard.is_applied
        else (f"The guard was off. With guard_depth {guard.depth}, it", "would guarantee", "would change")
    )
    appended = "any one appended item" if guard.depth == 1 else f"any {guard.depth} appended items"
    return [
        f"{subject} {guarantees} NDCG@{k} {format_score(certified.ndcg.value)} and Recall@{k} "
        f"{format_score(certified.recall.value)} against {appended}: "
        f"{format_percent(certified.ndcg.value / guard.unguarded.ndcg.value)} of the unguarded clean NDCG. "
        f"It {changes} clean NDCG from {guard.unguarded.ndcg.value:.4f} to {guard.guarded.ndcg.value:.4f} "
        f"({-cost:+.1%} ± {guard.ndcg_cost.margin:.1%}).",
        f"The guarantee does not cover more than {format_count(guard.depth, 'appended item')}, edits to older events, "
        "or an injected item after the user's next action. The guard is not a defense against promotion, and "
        "prolongs an injected item's influence.",
    ]


def list_uncovered_attacks(report: Report) -> list[UncoveredRow]:
    """Return what each attack outside the guarantee achieves against the guarded model."""
    if report.guard is None or report.wider_threats is None or not report.guard.uncovered:
        return []
    wider_threats = report.wider_threats
    return [
        *_list_demotions(report.guard),
        UncoveredRow("Promotion by one appended item", _describe_promotion(wider_threats.free_append[1:])),
        UncoveredRow("The same, after the user's next action", _describe_promotion(wider_threats.later_free_append)),
    ]


def describe_uncovered_attacks(report: Report) -> list[str]:
    return [f"Not covered. {row.attack}: {row.effect}." for row in list_uncovered_attacks(report)]


def _list_demotions(guard: GuardAssessment) -> Iterator[UncoveredRow]:
    names: dict[UncoveredAttack, str] = {
        "more_appends": f"Demotion by {guard.depth + 1} appended items",
        "substitution": "Demotion by replacing one older event",
        "later_action": "Demotion by one appended item, after the user's next action",
    }
    for name, result in guard.uncovered.items():
        effect = (
            f"NDCG@{result.k} goes from {format_score(result.ndcg.clean)} to {format_score(result.ndcg.attacked)} "
            f"on {format_count(result.counted_users or 0, 'user')} ({_describe_exactness([result])})"
        )
        yield UncoveredRow(names[name], effect)


def _describe_promotion(results: Sequence[Result]) -> str:
    if not (results := [result for result in results if result.counted_users]):
        return "not measured, because the audit has no targets"
    clean, attacked = (fmean(getattr(result.recall, name) for result in results) for name in ("clean", "attacked"))
    return (
        f"the mean Recall@{results[0].k} of {format_count(len(results), 'target')} goes from {format_percent(clean)} "
        f"to {format_percent(attacked)} ({_describe_exactness(results)})"
    )


def _describe_exactness(results: Sequence[Result]) -> str:
    return "exact" if all(result.exact_share == 1 for result in results) else "a stronger attack may exist"
