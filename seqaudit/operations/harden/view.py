"""The before-and-after report, in Markdown and HTML. Both show the same sections."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from seqaudit.core.formatting import format_count, format_interval, format_percent, format_score, format_signed
from seqaudit.core.records import Change
from seqaudit.core.specs import Moment
from seqaudit.data.spec import DataSummary
from seqaudit.operations.harden.result import (
    AttackEffect,
    Attacker,
    AuditSummary,
    Configuration,
    DefenseComparison,
    HardenReport,
)
from seqaudit.reports.pages import escape_markdown
from seqaudit.reports.view import PageView
from seqaudit.training.report import describe_run, format_page, format_table

ATTACKER_NAMES: dict[Attacker, str] = {
    "similar_substitution": "Similar substitution",
    "free_append": "Free append",
    "universal_payload": "Universal payload",
}
_MOMENT_NAMES: dict[Moment, str] = {"immediate": "right after the edit", "later": "one action later"}
_CONFIGURATION_NAMES: dict[Configuration, str] = {
    "original": "Original",
    "hardened": "Hardened",
    "guarded": "Original with the guard",
    "both": "Hardened with the guard",
}
_GUARD_CAVEAT = (
    "The guard is not a defense against promotion: it can prolong an injected item's effect after the user's next "
    "action, so use the higher of the two moments."
)


@dataclass(frozen=True)
class Section:
    """A titled table of plain text. `bars` is empty, or has the clean and attacked value of each row."""

    title: str
    description: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    bars: tuple[Change, ...] = ()


class HardenView(PageView[HardenReport]):
    package = "seqaudit.operations.harden"

    def names(self) -> dict[str, Any]:
        return {
            "outcome": describe_outcome(self.report),
            "run_description": describe_run(self.report),
            "sections": list(build_sections(self.report)),
        }


def format_hardening_summary(report: HardenReport) -> str:
    sections = (
        f"### {section.title}\n\n{escape_markdown(section.description)}\n\n{format_table(section.header, section.rows)}"
        for section in build_sections(report)
    )
    log_lines = map(escape_markdown, DataSummary(**report.data).describe_reading())
    title = f"Hardened {escape_markdown(report.original.name)}"
    return format_page(title, report, describe_outcome(report), *sections, *log_lines)


def describe_outcome(report: HardenReport) -> str:
    attacked = (
        f"Under the stated threat, attacked NDCG@{report.settings['k']} went from "
        f"{format_score(report.before.ndcg.attacked)} to {format_score(report.after.ndcg.attacked)}."
    )
    if not report.drop_cut:
        return attacked
    return f"{attacked} The drop {'fell' if report.drop_cut > 0 else 'grew'} by {format_percent(abs(report.drop_cut))}."


def build_sections(report: HardenReport) -> Iterator[Section]:
    yield _build_threat_section(report)
    yield Section(
        "Clean accuracy",
        f"NDCG@10 without an attack or the guard, on {format_count(report.test_users, 'user')}.",
        ("Protocol", "Original", "Hardened", "Change (95% interval)"),
        [
            (protocol, format_score(accuracy.before), format_score(accuracy.after), format_interval(accuracy.ci95))
            for protocol, accuracy in report.accuracy.items()
        ],
    )
    if report.comparison:
        yield from _build_comparison_sections(report.comparison, report.settings["k"])


def _build_threat_section(report: HardenReport) -> Section:
    k, audits = report.settings["k"], {"Original": report.before, "Hardened": report.after}
    if report.after_own_similarity != report.after:
        audits["Hardened, its own substitutes"] = report.after_own_similarity
    description = f"{format_count(report.users, 'user')}, {report.settings['protocol']} protocol. {report.threat}"
    if guard_depth := report.settings.get("guard_depth"):
        description += f" Every row has the guard at depth {guard_depth}. {_GUARD_CAVEAT}"
    return Section(
        "The stated threat",
        description,
        (
            "Model",
            f"Clean NDCG@{k}",
            "Attacked",
            "Change (95% interval)",
            *([f"Targets in the top {k}"] if report.before.target_recall else []),
            *(["One action later"] if report.before.later_target_recall else []),
            "Exact",
        ),
        [(name, *_format_audit_cells(audit)) for name, audit in audits.items()],
        tuple(audit.ndcg for audit in audits.values()),
    )


def _format_audit_cells(audit: AuditSummary) -> tuple[str, ...]:
    return (
        format_score(audit.ndcg.clean),
        format_score(audit.ndcg.attacked),
        f"{format_signed(audit.ndcg.delta)} ({format_interval(audit.ndcg.ci95)})",
        *(
            f"{format_percent(recall.clean)} → {format_percent(recall.attacked)}"
            for recall in (audit.target_recall, audit.later_target_recall)
            if recall
        ),
        format_percent(audit.exact_share),
    )


def _build_comparison_sections(comparison: DefenseComparison, k: int) -> Iterator[Section]:
    configurations = comparison.configurations
    header = "Attacker", *(_CONFIGURATION_NAMES[name] for name in configurations)
    attack_rows = {
        f"{attacker_name}, {moment_name}": [summary.attacks[attacker][moment] for summary in configurations.values()]
        for attacker, attacker_name in ATTACKER_NAMES.items()
        for moment, moment_name in _MOMENT_NAMES.items()
    }
    yield Section(
        "Demotion, with and without the guard",
        f"NDCG@{k} on {format_count(comparison.users, 'user')}; higher is better. Each attacker makes one edit, and "
        f"the guard has depth {comparison.guard_depth}. A value marked ≤ comes from a search, and may be too high.",
        header,
        [
            ("None", *(format_score(summary.clean_ndcg) for summary in configurations.values())),
            *(
                (name, *(_mark_bound("≤", attack.ndcg) + format_score(attack.ndcg.attacked) for attack in attacks))
                for name, attacks in attack_rows.items()
            ),
        ],
    )
    recall_rows = {
        name: recalls
        for name, attacks in attack_rows.items()
        if (recalls := [attack.target_recall for attack in attacks if attack.target_recall])
    }
    if recall_rows:
        yield Section(
            "Promotion, with and without the guard",
            f"Exposure: the share of {format_count(comparison.promotion_users, 'user')} with a target in their top {k}"
            f", as a mean over {format_count(len(comparison.targets), 'target')}; lower is better. {_GUARD_CAVEAT} "
            "A value marked ≥ comes from a search, and may be too low.",
            header,
            [
                ("None", *(format_percent(recall.clean) for recall in next(iter(recall_rows.values())))),
                *(
                    (name, *(_mark_bound("≥", recall) + format_percent(recall.attacked) for recall in recalls))
                    for name, recalls in recall_rows.items()
                ),
            ],
        )
    yield Section(
        "Catalogue coverage",
        f"The distinct items in the clean top {k} lists of {format_count(comparison.users, 'user')}.",
        ("Model", "Distinct items", "Share of the catalogue"),
        [
            (_CONFIGURATION_NAMES[name], f"{summary.distinct_items:,}", format_percent(summary.catalog_coverage))
            for name, summary in configurations.items()
        ],
    )


def _mark_bound(symbol: str, effect: AttackEffect) -> str:
    return "" if effect.is_exact else f"{symbol} "
