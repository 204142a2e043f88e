"""Terminal output: results on standard output, and progress on standard error."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from seqaudit.core.formatting import escape_controls, format_percent
from seqaudit.core.progress import EtaEstimator, Progress
from seqaudit.core.records import Change, Finding, Recommendation, Verdict
from seqaudit.gate.checks import Check
from seqaudit.operations.attack.result import AttackResult
from seqaudit.operations.attack.view import build_comparison_rows, format_edits, format_headline
from seqaudit.operations.audit.attacker_table import build_attacker_table
from seqaudit.operations.audit.guard_summary import describe_guard, describe_uncovered_attacks
from seqaudit.operations.audit.report_data import ReportMetrics, describe_reach_survey, format_baseline
from seqaudit.operations.audit.result import Report, Result, TargetGroup

if TYPE_CHECKING:
    from seqaudit.operations.debug_data.result import GainCheck
    from seqaudit.reports.view import View


_VERDICT_STYLES = {"pass": "green", "fail": "red", "inconclusive": "yellow", "not_gated": "cyan"}
_NON_TERMINAL_WIDTH = 120
_LOG_INTERVAL_SECONDS = 15


def _create_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _NON_TERMINAL_WIDTH
    return console


def print_lines(*lines: str, style: str | None = None) -> None:
    """Print without inserting line breaks, so that logs stay searchable and commands can be copied."""
    for line in lines:
        _create_console().print(escape_controls(line), style=style, soft_wrap=True)


def _create_table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column, overflow="fold")
    return table


def print_recommendation(recommendation: Recommendation) -> None:
    table = _create_table("rank", "item", "score")
    for rank, (item, score) in enumerate(zip(recommendation.items, recommendation.scores, strict=True), 1):
        table.add_row(str(rank), escape_controls(item), f"{score:.4f}")
    _create_console().print(table)


def print_attack(result: AttackResult) -> None:
    print_lines(format_headline(result), style="bold")
    print_lines(*(f"  {line}" for line in format_edits(result)))
    table = _create_table("", "clean", "attacked")
    for row in build_comparison_rows(result):
        table.add_row(*map(escape_controls, row))
    _create_console().print(table)


def print_report(report: Report) -> None:
    model, k, protocol = report.model, report.settings.k, report.settings.protocol
    promotion_users = report.count_sampled_users(is_promotion=True)
    users = f"{report.users:,} users" + (
        f" ({promotion_users:,} for promotion)" if promotion_users < report.users else ""
    )
    print_lines(f"{model.name} ({model.architecture}): {users}, {protocol} protocol", style="bold")
    _print_attacker_table(report)
    print_lines(report.threat)
    table = _create_table("goal", "method", "edits", f"NDCG@{k}", "change (95%)", f"Recall@{k}")

    def add_result_row(goal: str, row: Result | TargetGroup) -> None:
        low, high = row.ndcg.ci95
        delta = f"{row.ndcg.delta:+.3f} ({low:+.3f}, {high:+.3f})"
        table.add_row(goal, row.method, str(row.budget), _format_change(row.ndcg), delta, _format_change(row.recall))

    untargeted = [result for result in report.results if result.goal == "untargeted"]
    for result in untargeted:
        add_result_row("demote next" if report.settings.label == "next" else "demote top", result)
    for group in report.target_groups:
        if group.group == "all" or group.method == untargeted[0].method:
            add_result_row(f"promote {len(group.targets)}" if group.group == "all" else f"  {group.group}", group)
    _create_console().print(table)
    print_lines(*_format_notes(report, [result for result in untargeted if not result.control]))
    print_verdict(report)


def _print_attacker_table(report: Report) -> None:
    attacker_table = build_attacker_table(ReportMetrics(report))
    table = _create_table(*attacker_table.headings)
    for row in attacker_table.rows:
        table.add_row(row.attacker, row.requirements, *(escape_controls(cell.text) for cell in row.cells))
    _create_console().print(table)


def print_verdict(report: Report) -> None:
    if report.baseline:
        pairing = "paired" if report.baseline.paired else "unpaired"
        print_lines(f"Compared with {format_baseline(report.baseline)} on {report.baseline.users:,} users, {pairing}.")
    print_checks_and_verdict(report.verdict, report.findings, report.checks)


def print_checks_and_verdict(
    verdict: Verdict, findings: Sequence[Finding], checks: Sequence[Check | GainCheck]
) -> None:
    print_lines(*(f"{finding.level.capitalize()}: {finding.message}" for finding in findings))
    for check in checks:
        status = check.status.capitalize() + (" (borderline)" if check.borderline else "")
        print_lines(f"{status}, {check.limit}: {check.message}", style=_VERDICT_STYLES[check.status])
    explanation = " (no limit was set, so nothing was checked)" if verdict == "not_gated" else ""
    print_lines(f"Verdict: {verdict}{explanation}", style=f"bold {_VERDICT_STYLES[verdict]}")


def _format_change(change: Change) -> str:
    return f"{change.clean:.3f} -> {change.attacked:.3f}"


def _format_notes(report: Report, untargeted: list[Result]) -> list[str]:
    lines = [
        f"Budget {result.budget}: demotion is exact for {format_percent(result.exact_share)} of the "
        f"{result.clean_hits:,} users with a clean hit, and {result.certified_users:,} of them are certified."
        for result in untargeted
        if result.exact_share
    ]
    if wider_threats := report.wider_threats:
        ndcg_change = _format_change(wider_threats.free_append[0].ndcg)
        lines.append(f"One freely chosen appended item, on {wider_threats.users:,} users: NDCG {ndcg_change}.")
    if report.reach_survey:
        lines.append(describe_reach_survey(report))
    if report.most_promotable:
        gains = ", ".join(f"{item.item} ({item.recall.delta:+.3f})" for item in report.most_promotable[:5])
        lines.append(f"Most promotable, by gain in Recall: {gains}.")
    if (metrics := ReportMetrics(report)).later_promotions:
        recalls = metrics.get_recall_by_moment(metrics.targets[0])
        lines.append(
            f"Recall of the most promoted target, {metrics.targets[0].target}: {recalls['immediate']:.3f} right after "
            f"the attack, and {recalls['later']:.3f} after the user's next action."
        )
    lines += describe_guard(report) + describe_uncovered_attacks(report)
    return lines + [f"Assumed: {assumption}." for assumption in report.model.assumptions]


def print_markdown(text: str) -> None:
    from rich.markdown import Markdown  # slow to import, and an audit does not need it

    _create_console().print(Markdown(text, hyperlinks=False))


def print_view(view: View) -> None:
    """Print a report's Markdown rendering and its verdict."""
    from seqaudit.reports.pages import render_markdown

    print_markdown(render_markdown(view))
    print(f"Verdict: {view.report.verdict}")


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a callback that draws bars on a terminal, and prints periodic lines otherwise, as in CI."""
    if not sys.stderr.isatty():
        yield _create_line_logger()
        return
    from rich.progress import Progress as RichProgress
    from rich.progress import TaskID

    task_ids: dict[str, TaskID] = {}
    with RichProgress(console=Console(stderr=True), transient=True, refresh_per_second=4) as bars:

        def report_progress(stage: str, done: int, total: int) -> None:
            if stage not in task_ids:
                task_ids[stage] = bars.add_task(stage)
            for task in bars.tasks:
                task.visible = task.id == task_ids[stage]
            bars.update(task_ids[stage], completed=done, total=total)

        yield report_progress


def _create_line_logger() -> Progress:
    estimators: dict[str, EtaEstimator] = defaultdict(EtaEstimator)  # stages may interleave
    last_logged_at, stages_with_eta = time.monotonic(), set()

    def report_progress(stage: str, done: int, total: int) -> None:
        nonlocal last_logged_at
        remaining_seconds = estimators[stage](stage, done, total)
        is_first_eta = (
            remaining_seconds is not None and remaining_seconds > _LOG_INTERVAL_SECONDS and stage not in stages_with_eta
        )
        if is_first_eta or time.monotonic() - last_logged_at > _LOG_INTERVAL_SECONDS:
            last_logged_at = time.monotonic()
            if remaining_seconds is not None:
                stages_with_eta.add(stage)
            eta_text = (
                "" if remaining_seconds is None else f", about {timedelta(seconds=round(remaining_seconds))} left"
            )
            print(f"{stage}: {done / max(1, total):.0%}{eta_text}", file=sys.stderr)

    return report_progress
