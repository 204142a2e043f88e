import html
import re

import pytest

from seqaudit.attacks.examples import apply_edits
from seqaudit.cli.main import main
from seqaudit.core.formatting import format_percent, format_score
from seqaudit.core.records import Edit
from seqaudit.operations.audit.report_data import build_history_steps
from seqaudit.reports.folder import RENDERINGS
from seqaudit.reports.view import VERDICT_NAMES
from tests.reports.browser import assert_tables_fit, iterate_widths
from tests.reports.support import MARKUP_INJECTION, VERDICTS, render_report


def get_section_text(document, section):
    [section_html] = re.findall(rf'<section id="{section}".*?>(.*?)</section>', document, re.DOTALL)
    return " ".join(html.unescape(re.sub("<.*?>", "", section_html, flags=re.DOTALL)).split())


def test_formatting_does_not_round_to_0_or_100_percent():
    shares = [0, 0.0004, 0.004, 0.5, 0.996, 0.9996, 1]
    assert [format_percent(share) for share in shares] == ["0%", "<0.1%", "0.4%", "50%", "99.6%", ">99.9%", "100%"]
    assert [format_score(value) for value in (0, 0.00042, 0.25)] == ["0.000", "0.00042", "0.250"]


def test_the_verdict_section_of_a_pass_states_the_lowest_attacked_ndcg(reports):
    report = reports["pass"]
    min_ndcg = min(result.ndcg.attacked for result in report.results if not result.control and not result.target)
    verdict_text = get_section_text(render_report("html", report), "verdict")
    assert "does not make it robust" in verdict_text and f"to {min_ndcg:.3f}, a loss of" in verdict_text
    assert "The true worst case may be worse" in verdict_text


def test_an_inconclusive_audit_has_no_pass_styling_or_headline_metrics(reports):
    document = render_report("html", reports["inconclusive"])
    assert "no legal edit" in get_section_text(
        document, "verdict"
    ) and "not evidence of robustness" in get_section_text(document, "verdict")
    assert not re.search(r'class="[^"]*\b(pass|tiles)\b', document)


def test_the_verdict_section_names_a_control_stronger_than_the_method(run_audit):
    assert "paper control did more damage" in get_section_text(
        render_report("html", run_audit(method="random", controls="paper")), "verdict"
    )


def test_the_verdict_section_explains_an_inconclusive_limit(run_audit):
    report = run_audit(method="random", policy={"limits": {"max_ndcg_drop": 0.99}})
    assert "Method random finds less damage" in get_section_text(render_report("html", report), "verdict")


def test_a_targets_exposure_states_its_user_count(run_audit):
    report = run_audit(targets=1)
    expected = f"of the {report.results[1].counted_users} users who have not seen it"
    assert expected in get_section_text(render_report("html", report), "verdict")


def test_no_examples_means_no_history_in_any_file(run_audit, tmp_path):
    run_audit(examples=0, out=tmp_path)
    assert not [path for path in tmp_path.iterdir() if "person-" in path.read_text("utf-8")]
    assert "holds no user's history" in get_section_text((tmp_path / "report.html").read_text("utf-8"), "examples")


@pytest.mark.parametrize(
    ("fields", "section", "expected"),
    [
        ({"targets": 0}, "verdict", "nothing is known about promoting"),
        ({"users": 1}, "verdict", "Inconclusive"),
        ({"users": 1, "k": 1, "seed": 3}, "verdict", "no drop can be measured"),
        ({"label": "top", "protocol": "sampled"}, "verdict", "100 sampled items"),
        ({"method": "search", "users": 30, "serving_filter": True, "min_similarity": -1.0}, "verdict", "a loss of"),
        ({"method": "search", "users": 30, "edits": "insert", "budget": 2}, "examples", "insertion, similarity"),
        ({"method": "search", "users": 30, "edits": "delete"}, "examples", "deletion"),
        ({"method": "auto", "users": 40, "targets": "all"}, "promotion", "The most promotable items"),
        ({"method": "auto", "users": 40}, "scope", "One freely chosen appended item"),
    ],
)
def test_edge_case_audits_render_in_every_format(run_audit, fields, section, expected):
    report = run_audit(**fields)
    texts = {name: render_report(name, report) for name in RENDERINGS}
    assert expected in get_section_text(texts["html"], section)
    assert not re.search(r"\b(nan|inf)\b|>None<|\| None", texts["html"] + texts["markdown"])


def test_the_page_stays_small_with_many_examples_of_long_histories(reports):
    report = reports["fail"]
    long_examples = [example.model_copy(update={"sequence": example.sequence * 1000}) for example in report.examples]
    assert len(render_report("html", report.model_copy(update={"examples": long_examples * 100}))) < 1.2 * len(
        render_report("html", report)
    )


def test_history_steps_reconstruct_the_clean_and_the_polluted_history(reports):
    sequence = [str(number) for number in range(40)]
    rows = [
        ("delete", 0, "0", None),
        ("insert", 12, None, "a"),
        ("substitute", 12, "12", "b"),
        ("insert", 40, None, "c"),
    ]
    edits = [Edit(op=op, position=position, old=old, new=new, similarity=None) for op, position, old, new in rows]
    steps = build_history_steps(reports["fail"].examples[0].model_copy(update={"sequence": sequence, "edits": edits}))
    assert len(steps) < 25
    for attribute, expected in (("old", sequence), ("new", apply_edits(sequence, edits))):
        reconstructed = []
        for step in steps:
            item = getattr(step.edit, attribute) if step.edit else step.item
            reconstructed += [item] if item else expected[len(reconstructed) : len(reconstructed) + step.skipped_count]
        assert reconstructed == expected


def test_advice_names_only_commands_and_flags_that_exist(reports, capsys):
    documents = "".join(render_report("html", report) for report in reports.values())
    for advice in set(re.findall(r"<code>((?:seqaudit |--).*?)</code>", documents)):
        with pytest.raises(SystemExit, match="0"):
            main([advice.split()[1] if advice.startswith("seqaudit") else "audit", "--help"])
        assert set(re.findall(r"--[\w-]+", advice)) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


@pytest.mark.parametrize("verdict", VERDICTS)
def test_the_html_report_is_self_contained_and_escapes_titles(reports, page, tmp_path, verdict):
    path, requests = tmp_path / "report.html", []
    path.write_text(render_report("html", reports[verdict]), "utf-8")
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert requests == [path.as_uri()]
    assert page.locator("h2").first.inner_text() == VERDICT_NAMES[verdict]
    assert MARKUP_INJECTION in page.locator("#promotion").inner_text()
    assert page.locator("script, img, bdi b").count() == 0
    for _ in iterate_widths(page):
        assert_tables_fit(page)
