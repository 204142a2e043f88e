"""Selects the metrics, curves and example excerpts that the audit's templates display."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Literal

from seqaudit.core.formatting import format_count, format_percent, quote_value
from seqaudit.core.records import Edit, Example, Finding
from seqaudit.core.specs import Method, Moment
from seqaudit.gate.checks import Check
from seqaudit.operations.audit.pairing import find_min_exact_share, list_gated_results
from seqaudit.operations.audit.result import Comparison, ItemReach, LengthBand, Report, Result, TargetGroup

# Labels, keyed by each band's smallest offset from the end of the history.
_POSITION_BANDS = {
    0: "Newest",
    1: "2nd newest",
    2: "3rd newest",
    3: "4th to 5th",
    5: "6th to 10th",
    10: "11th to 50th",
    50: "Older",
}
_MAX_TICK_INTERVALS = 5
_TICK_STEP_FACTORS = (1, 2, 5, 10)
_DEMOTION_EXAMPLE_COUNT = 3
_PROMOTION_EXAMPLE_COUNT = 3
_CONTEXT_ITEM_COUNT = 2  # on each side of an edit
_RECENT_ITEM_COUNT = 7
_MAX_LISTED_NEW_ITEMS = 10
_MAX_LISTED_OTHER_ITEMS = 10
_SUMMARIZED_FINDING_CODES = {"not_exact", "promotion_not_exact"}


@dataclass(frozen=True)
class ReportMetrics:
    report: Report

    @cached_property
    def untargeted(self) -> list[Result]:
        """The untargeted results, sorted by budget, with the requested method before its controls."""
        results = [result for result in self.report.results if result.goal == "untargeted"]
        return sorted(results, key=lambda result: (result.budget, result.control))

    @cached_property
    def main_results(self) -> list[Result]:
        return [result for result in self.untargeted if not result.control]

    @cached_property
    def worst_result(self) -> Result:
        # An inexact attack is not monotonic in the budget, so the largest budget may not have the lowest NDCG.
        return min(self.main_results, key=lambda result: (result.ndcg.attacked, -result.budget))

    @cached_property
    def stronger_controls(self) -> list[Method]:
        """The controls with a lower attacked NDCG, or a larger target gain, than any result of the requested method."""

        def is_stronger(result: Result) -> bool:
            if result.goal == "targeted":
                return result.recall.delta > self.targets[0].recall.delta
            return result.ndcg.attacked < self.worst_result.ndcg.attacked

        return sorted({result.method for result in self.report.results if is_stronger(result)})

    @cached_property
    def promotions(self) -> list[Result]:
        return [result for result in self.report.results if result.goal == "targeted" and not result.control]

    @cached_property
    def later_promotions(self) -> list[Result]:
        return [result for result in self.report.later_results if not result.control]

    @cached_property
    def exact_shares(self) -> dict[str, float]:
        """The share of users with an exact attack at the largest budget, for demotion and for promotion."""
        untargeted, *targeted = list_gated_results(self.report, self.main_results[-1].budget)
        return {"demotion": untargeted.exact_share, "promotion": find_min_exact_share(targeted)}

    @cached_property
    def targets(self) -> list[Result]:
        """For each target, the result with the largest Recall gain over all budgets and moments, by descending gain."""
        best_by_target: dict[str | None, Result] = {}
        for result in sorted(
            self.promotions + self.later_promotions, key=lambda result: (-result.recall.delta, -result.budget)
        ):
            best_by_target.setdefault(result.target, result)
        return list(best_by_target.values())

    @cached_property
    def target_groups(self) -> list[TargetGroup]:
        """At the largest budget: the requested method's groups, then each control's mean over all targets."""
        last_result = self.main_results[-1]
        groups = [group for group in self.report.target_groups if group.budget == last_result.budget]
        return [group for group in groups if group.method == last_result.method or group.group == "all"]

    @cached_property
    def flagged_checks(self) -> list[Check]:
        """The failed checks, then those that are inconclusive independently of the findings, then borderline passes."""
        statuses = {"fail"} if self.inconclusive_findings else {"fail", "inconclusive"}
        checks = [
            check for check in self.report.checks if check.status in statuses or check.value is None or check.borderline
        ]
        return sorted(checks, key=lambda check: (check.status != "fail", check.status == "pass"))

    @cached_property
    def inconclusive_findings(self) -> list[Finding]:
        return [finding for finding in self.report.findings if finding.level == "inconclusive"]

    @cached_property
    def caveats(self) -> list[Finding]:
        return [finding for finding in self.report.findings if finding.level in ("warning", "note")]

    @cached_property
    def listed_reaches(self) -> list[ItemReach]:
        """The new items with the highest reach, then the other items with the highest reach."""
        new_entries = [entry for entry in self.report.promotable_items if entry.is_new]
        other_entries = [entry for entry in self.report.promotable_items if not entry.is_new]
        return new_entries[:_MAX_LISTED_NEW_ITEMS] + other_entries[:_MAX_LISTED_OTHER_ITEMS]

    @cached_property
    def listed_caveats(self) -> list[Finding]:
        """The caveats that the summary does not already state, and the log's notes, each once."""
        caveats = [caveat for caveat in self.caveats if caveat.code not in _SUMMARIZED_FINDING_CODES]
        log_notes = [note for note in self.report.data["notes"] if all(note != caveat.message for caveat in caveats)]
        return caveats + [Finding(code="reading_the_log", level="note", message=note) for note in log_notes]

    def get_recall_by_moment(self, result: Result) -> dict[Moment, float]:
        """Return the attacked Recall of the target of `result` at each moment, or nothing without the guard."""
        if not self.later_promotions:
            return {}
        return {
            other.moment: other.recall.attacked
            for other in self.promotions + self.later_promotions
            if (other.target, other.budget) == (result.target, result.budget)
        }

    def describe_novelty(self, entry: ItemReach) -> str:
        if (novelty := self.report.novelty) is None:
            return "no baseline"
        label = {True: "new", False: "not new", None: "unknown"}[entry.is_new]
        return f"{label}, allowed" if entry.item in novelty.allowed_items else label

    def count_users(self, result: Result) -> int:
        """Return the number of users in the result's means."""
        return self.report.users if result.counted_users is None else result.counted_users

    @property
    def promotion_users(self) -> int:
        return self.report.count_sampled_users(is_promotion=True)

    @property
    def omits_seen_targets(self) -> bool:
        return any(self.count_users(result) < self.promotion_users for result in self.promotions)

    @property
    def demoted_item_label(self) -> str:
        return "top recommendation" if self.report.settings.label == "top" else "next item"


def format_item(report: Report, item: str) -> str:
    title = report.titles.get(item)
    return f"{quote_value(title)} (item {quote_value(item)})" if title else f"item {quote_value(item)}"


def format_timestamp(timestamp: datetime) -> str:
    return f"{timestamp:%Y-%m-%d %H:%M} UTC"


def format_baseline(comparison: Comparison) -> str:
    """Identify the baseline. Its name alone does not, because every retraining of a model has the same one."""
    details = [f"SHA-256 {comparison.model.sha256[:12]}"]
    if comparison.guard_depth:
        details.append(f"guard_depth {comparison.guard_depth}")
    if comparison.audited_at:
        details.append(f"audited {format_timestamp(comparison.audited_at)}")
    if comparison.data_name:
        details.append(f"log {comparison.data_name}")
    return f"{comparison.model.name} ({', '.join(details)})"


def describe_reach_survey(report: Report) -> str:
    """Describe `promotable_share` and the survey's coverage, or return "" if the report has no survey."""
    if (survey := report.reach_survey) is None or report.promotable_share is None:
        return ""
    return (
        f"{'' if survey.exact else 'At least '}{format_percent(report.promotable_share)} of "
        f"{format_count(survey.items, 'item')} can be shown to half of the users or more by one view"
        f"{', right after it or one action later' if report.settings.guard_depth else ''}. "
        f"The survey tried {survey.screened_payloads:,} of {format_count(survey.payloads, 'payload')} on "
        f"{format_count(survey.screening_users, 'user')}, and measured the listed items on "
        f"{format_count(survey.confirming_users, 'other user')}."
    )


def compute_lost_share(result: Result | LengthBand) -> float | None:
    """Return the relative drop in NDCG, or None if the clean NDCG is 0."""
    return max(0, -result.ndcg.delta / result.ndcg.clean) if result.ndcg.clean else None


def compute_position_shares(results: list[Result]) -> dict[str, float]:
    """Return the share of edits in each of _POSITION_BANDS, up to the oldest band that has an edit."""
    counts: Counter[int] = Counter()
    for result in results:
        for offset_from_end, count in result.profile.positions_from_end.items():
            counts[max(start for start in _POSITION_BANDS if start <= int(offset_from_end))] += count
    oldest_band = max(counts, default=-1)
    return {name: counts[start] / counts.total() for start, name in _POSITION_BANDS.items() if start <= oldest_band}


@dataclass(frozen=True)
class Point:
    budget: int
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Curves:
    lines: dict[str, list[Point]]  # by method; each starts at budget 0, with the clean value
    ticks: list[float]  # the y axis starts at 0, so that slopes are not exaggerated


def build_budget_curves(rows: Sequence[Result | TargetGroup], metric: Literal["ndcg", "recall"]) -> Curves:
    lines: dict[str, list[Point]] = {}
    for row in rows:
        estimate = getattr(row, metric)
        clean = estimate.clean
        low, high = (min(1, max(0, clean + end)) for end in estimate.ci95)
        line = lines.setdefault(row.method, [Point(0, clean, clean, clean)])
        line.append(Point(row.budget, estimate.attacked, low, high))
    max_value = max(point.high for line in lines.values() for point in line) or 1
    min_step = max_value / _MAX_TICK_INTERVALS
    unit = 10 ** math.floor(math.log10(min_step))
    step = next(unit * factor for factor in _TICK_STEP_FACTORS if unit * factor >= min_step)
    return Curves(lines, [step * count for count in range(math.ceil(max_value / step) + 1)])


@dataclass(frozen=True)
class HistoryStep:
    """One line of a history excerpt: an unedited item, an edit, or a count of omitted items."""

    item: str | None = None
    edit: Edit | None = None
    skipped_count: int = 0


def select_examples(metrics: ReportMetrics) -> list[Example]:
    """Return the worst demotions at the smallest and largest budget, then one promotion for each top target."""
    results = (
        [metrics.main_results[0]] * (_DEMOTION_EXAMPLE_COUNT - 1)
        + [metrics.main_results[-1]]
        + metrics.targets[:_PROMOTION_EXAMPLE_COUNT]
    )
    selected: list[Example] = []
    for result in results:
        # A result's examples are stored worst first.
        matches = (
            example
            for example in metrics.report.examples
            if example.target == result.target
            and example.budget == result.budget
            and example.edits
            and not any((example.user, example.target) == (other.user, other.target) for other in selected)
        )
        selected += islice(matches, 1)
    return selected


def build_history_steps(example: Example) -> list[HistoryStep]:
    length = len(example.sequence)
    visible_positions = set(range(length - _RECENT_ITEM_COUNT, length + 1))
    for edit in example.edits:
        visible_positions.update(range(edit.position - _CONTEXT_ITEM_COUNT, edit.position + _CONTEXT_ITEM_COUNT + 1))
    steps, next_position = [], 0
    for position in sorted(index for index in visible_positions if 0 <= index <= length):
        if position > next_position:
            steps.append(HistoryStep(skipped_count=position - next_position))
        edits = [edit for edit in example.edits if edit.position == position]
        steps += [HistoryStep(edit=edit) for edit in edits]
        if position < length and all(edit.op == "insert" for edit in edits):
            steps.append(HistoryStep(item=example.sequence[position]))
        next_position = position + 1
    return steps
