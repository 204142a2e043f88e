"""The table of attackers and the list of promotable items, in HTML, Markdown and the terminal."""

import pytest

from seqaudit.cli.terminal import print_report
from seqaudit.core.formatting import format_percent
from seqaudit.operations.audit.attacker_table import build_attacker_table
from seqaudit.operations.audit.report_data import ReportMetrics
from tests.reports.support import MARKUP_INJECTION, render_report


@pytest.fixture(scope="module")
def report(run_audit):
    return run_audit(method="auto", users=80)


def get_bounds(report):
    return [[cell.bound for cell in row.cells] for row in build_attacker_table(ReportMetrics(report)).rows]


def test_each_row_shows_the_results_of_its_attacker(report):
    results = report.results[0], report.wider_threats.free_append[0], report.reach_survey.untargeted
    rows = build_attacker_table(ReportMetrics(report)).rows
    for row, result in zip(rows, results, strict=True):
        expected = [result.lost_hits / result.clean_hits, result.top_k_replaced]
        assert [cell.value for cell in row.cells[:2]] == list(map(format_percent, expected))
    assert rows[2].cells[2].value == format_percent(report.promotable_items[0].reach)
    assert get_bounds(report)[0] == ["exact", "lower bound", "lower bound"]


@pytest.mark.parametrize(
    ("fields", "measured_row"), [({"method": "random"}, 0), ({"edits": "append"}, 1), ({"universal": True}, 2)]
)
def test_the_stated_threat_fills_only_its_own_row(run_audit, fields, measured_row):
    bounds = get_bounds(run_audit(**fields))
    assert [any(row) for row in bounds] == [index == measured_row for index in range(3)]
    assert fields.get("method") != "random" or "exact" not in bounds[0]


def test_the_table_precedes_ndcg_in_markdown_and_in_the_terminal(report, capsys):
    print_report(report)
    for text in render_report("markdown", report), capsys.readouterr().out:
        assert text.index("Rewrites one") < text.index("Adds one view") < text.index("One payload") < text.index("NDCG")
    assert "<script>" not in render_report("markdown", report)


def test_the_html_sections_escape_titles_and_fit_a_narrow_viewport(report, page):
    page.set_content(render_report("html", report))
    assert MARKUP_INJECTION in page.locator("#promotable").inner_text()
    assert page.locator("#attackers .bound").count() == 9 and page.locator("script, bdi b").count() == 0
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 380
