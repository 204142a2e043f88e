"""The table that opens a report: what each kind of attacker needs and achieves, in shares of users."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from seqaudit.core.formatting import format_count, format_percent
from seqaudit.core.specs import Moment
from seqaudit.operations.audit.pairing import list_gated_results
from seqaudit.operations.audit.report_data import ReportMetrics, format_item
from seqaudit.operations.audit.result import MOMENT_SUFFIXES, ItemReach, Report, Result

type Bound = Literal["exact", "lower bound"]
BOUNDS_LEGEND = (
    "Exact: no attack of this kind has a larger effect on the audited users. Lower bound: a stronger attack may exist. "
    "One payload for everyone is chosen on half of the users and measured on the other half."
)


@dataclass(frozen=True)
class Cell:
    value: str
    detail: str = ""
    bound: Bound | None = None  # None if nothing was measured

    @property
    def text(self) -> str:
        return (
            f"{self.value} ({self.bound}) {self.detail}"
            if self.bound
            else ": ".join(filter(None, (self.value, self.detail)))
        )


@dataclass(frozen=True)
class AttackerRow:
    attacker: str
    requirements: str
    cells: Sequence[Cell]  # one for each heading after the first two


@dataclass(frozen=True)
class AttackerTable:
    headings: Sequence[str]
    rows: Sequence[AttackerRow]
    legend: str = BOUNDS_LEGEND


_NOT_MEASURED = Cell("not measured")


def build_attacker_table(metrics: ReportMetrics) -> AttackerTable:
    headings = (
        "Attacker",
        "What they need",
        f"Users who lose their {metrics.demoted_item_label}",
        f"Top {metrics.report.settings.k} replaced",
        "Most promotable item",
    )
    report = metrics.report
    budget = metrics.main_results[0].budget
    results = list_gated_results(report, budget)
    rows = [build_row(report, results) for build_row in (_build_rewrite_row, _build_append_row, _build_universal_row)]
    return AttackerTable(headings, rows)


def _build_rewrite_row(report: Report, results: Sequence[Result]) -> AttackerRow:
    """`results` are the stated threat's at its smallest budget: the untargeted result, then one per target."""
    settings, requirements = report.settings, "To read and change each victim's past events"
    if results[0].payload is not None or set(settings.edits) == {"append"}:
        return AttackerRow("Rewrites one event", requirements, [_NOT_MEASURED] * 3)
    kinds = "" if settings.edits == ["substitute"] else f" ({', '.join(settings.edits)})"
    attacker = f"Rewrites {_format_quantity(results[0].budget, 'event')}{kinds}"
    cells = [*_build_demotion_cells(results[0]), _build_target_cell(report, results[1:], is_stated_threat=True)]
    return AttackerRow(attacker, requirements, cells)


def _build_append_row(report: Report, results: Sequence[Result]) -> AttackerRow:
    settings, requirements = report.settings, "To know each victim's history, and make them view an item"
    is_unconstrained = settings.min_similarity == -1 and settings.nearest is None
    is_stated_threat = set(settings.edits) == {"append"} and results[0].payload is None
    if report.wider_threats and not (is_stated_threat and is_unconstrained and results[0].budget == 1):
        results = [report.wider_threats.free_append[0], *report.wider_threats.list_promotions()]
        is_stated_threat, is_unconstrained = False, True
    elif not is_stated_threat:
        return AttackerRow("Adds one view", requirements, [_NOT_MEASURED] * 3)
    promotion = _build_target_cell(report, results[1:], is_stated_threat=is_stated_threat)
    # One payload for everyone is also a legal free append, and the survey covers more items than the targets.
    best = _find_best_target(results[1:])
    target_recall = best.recall.attacked if best else 0
    if is_unconstrained and report.promotable_items and report.promotable_items[0].reach > target_recall:
        promotion = _build_reach_cell(report, report.promotable_items[0], is_exact=False)
    attacker = f"Adds {_format_quantity(results[0].budget, 'view')}"
    requirements += "" if is_unconstrained else " similar to one in it"
    return AttackerRow(attacker, requirements, [*_build_demotion_cells(results[0]), promotion])


def _build_universal_row(report: Report, results: Sequence[Result]) -> AttackerRow:
    survey, is_stated_threat = report.reach_survey, results[0].payload is not None
    untargeted = results[0] if is_stated_threat else survey and survey.untargeted
    if survey and report.promotable_items:
        promotion = _build_reach_cell(report, report.promotable_items[0], is_exact=survey.exact)
    else:
        promotion = _build_target_cell(report, results[1:] if is_stated_threat else [], is_stated_threat=False)
    payload_size = _format_quantity(untargeted.budget if untargeted else 1, "item")
    cells = _build_demotion_cells(untargeted) if untargeted else [_NOT_MEASURED] * 2
    requirements = f"To make everyone view {payload_size}, with no knowledge of their histories"
    return AttackerRow("One payload for everyone", requirements, [*cells, promotion])


def _build_demotion_cells(result: Result) -> list[Cell]:
    if not result.clean_hits:
        lost_hits = Cell("not measured", f"no user has it in their top {result.k}")
    elif result.lost_hits is None:
        lost_hits = _NOT_MEASURED
    else:
        lost_hits = Cell(
            format_percent(result.lost_hits / result.clean_hits),
            f"of the {result.clean_hits:,} who had it in their top {result.k}",
            _get_bound(is_exact=_is_exact(result)),
        )
    if result.top_k_replaced is None:
        return [lost_hits, _NOT_MEASURED]
    # The attack maximizes the demotion of one item, so another attack may replace more of the list.
    return [lost_hits, Cell(format_percent(result.top_k_replaced), "of their lists, on average", "lower bound")]


def _find_best_target(results: Sequence[Result]) -> Result | None:
    counted_results = (result for result in results if result.counted_users != 0)
    return max(counted_results, key=lambda result: result.recall.delta, default=None)


def _build_target_cell(report: Report, results: Sequence[Result], *, is_stated_threat: bool) -> Cell:
    """Describe the target with the largest gain. Only `targets = "all"` searches the whole catalog for it."""
    if (best := _find_best_target(results)) is None:
        return _NOT_MEASURED
    covers_catalog = is_stated_threat and bool(report.most_promotable) and report.settings.method == "exact"
    # Under the sampled protocol, the search for the most promotable items ignores the guard.
    covers_catalog &= not (report.settings.guard_depth and report.settings.protocol == "sampled")
    detail = _describe_promotion(report, best.target or "", best.recall.clean, best.payload, best.moment)
    is_exact = covers_catalog and best.budget == 1 and _is_exact(best)
    return Cell(format_percent(best.recall.attacked), detail, _get_bound(is_exact=is_exact))


def _build_reach_cell(report: Report, entry: ItemReach, *, is_exact: bool) -> Cell:
    detail = _describe_promotion(report, entry.item, entry.clean_recall, entry.payload, entry.moment)
    return Cell(format_percent(entry.reach), detail, _get_bound(is_exact=is_exact))


def _describe_promotion(
    report: Report, item: str, clean_recall: float, payload: Sequence[str] | None, moment: Moment
) -> str:
    cause = f" after {', '.join(format_item(report, viewed) for viewed in payload)}" if payload else ""
    cause += MOMENT_SUFFIXES[moment]
    return f"of users see {format_item(report, item)}{cause}; {format_percent(clean_recall)} did before"


def _format_quantity(count: int, noun: str) -> str:
    return f"one {noun}" if count == 1 else f"up to {format_count(count, noun)}"


def _is_exact(result: Result) -> bool:
    return result.exact_share == 1 if result.payload_exact is None else result.payload_exact


def _get_bound(*, is_exact: bool) -> Bound:
    return "exact" if is_exact else "lower bound"
