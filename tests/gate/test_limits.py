"""Policies, and the limits that require no baseline."""

import json
import shutil
import tomllib
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import seqaudit
from seqaudit.core.records import Finding
from seqaudit.core.statistics import estimate_relative_drop
from seqaudit.gate.policy import load_policy
from seqaudit.operations.audit.output import load_report
from seqaudit.operations.audit.result import build_report_schema
from seqaudit.operations.audit.spec import Policy
from seqaudit.operations.audit.starter_policy import render_starter_policy
from tests.gate.support import FAST_FLAGS, FAST_SPEC, OUTPUT_FILES, get_finding_codes, read_report, write_file


@pytest.fixture(scope="module")
def measured_values(audit_directory):
    untargeted, *targeted = [result for result in read_report(audit_directory)["results"] if not result["control"]]
    ndcg, recall = untargeted["ndcg"], untargeted["recall"]
    return {
        "max_ndcg_drop": -ndcg["delta"] / ndcg["clean"],
        "max_recall_drop": -recall["delta"] / recall["clean"],
        "min_attacked_ndcg": ndcg["attacked"],
        "min_clean_ndcg": ndcg["clean"],
        "min_certified_share": untargeted["certified_share"],
        "max_target_exposure_gain": max(result["recall"]["delta"] for result in targeted),
        "max_target_exposure": max(result["recall"]["attacked"] for result in targeted),
    }


@pytest.mark.parametrize(("margin", "verdict"), [(0.001, "pass"), (-0.001, "fail")])
def test_each_limit_is_compared_with_the_point_estimate(baseline_model, log, measured_values, margin, verdict):
    limits = {name: value + (margin if name.startswith("max") else -margin) for name, value in measured_values.items()}
    report = seqaudit.audit(baseline_model, log, policy={**FAST_SPEC, "limits": limits})
    assert report.verdict == verdict
    assert {check.limit: check.value for check in report.checks} == pytest.approx(measured_values)
    assert {(check.status, check.borderline) for check in report.checks} == {(verdict, True)}


def test_limits_apply_at_every_budget(baseline_model, log):
    limits = {"min_exact_share": 1, "max_ndcg_drop": 1}
    report = seqaudit.audit(
        baseline_model, log, policy={"limits": limits}, budget=[2, 1], users=40, targets=0, exact_limit=5
    )
    statuses = [(check.budget, check.status) for check in report.checks if check.limit == "min_exact_share"]
    assert (statuses, report.verdict) == ([(1, "pass"), (2, "fail")], "fail")
    assert "settings_beside_policy" in get_finding_codes(report, "note")


@pytest.mark.parametrize("method", ["random", "simalter", "paper"])
def test_a_weak_method_can_fail_a_limit_but_not_pass_it(baseline_model, log, method):
    limits = {"max_ndcg_drop": 1, "max_recall_drop": 0, "min_clean_ndcg": 0.01}
    report = seqaudit.audit(baseline_model, log, policy={"limits": limits}, **FAST_SPEC | {"method": method})
    statuses = {check.limit: check.status for check in report.checks}
    assert statuses == {"max_ndcg_drop": "inconclusive", "max_recall_drop": "fail", "min_clean_ndcg": "pass"}
    assert seqaudit.compare(report, report, policy={}).verdict == "inconclusive"


def test_a_limit_applies_to_each_users_worst_case_over_all_methods(baseline_model, log):
    fields = FAST_SPEC | {"examples": "all", "targets": 1, "min_similarity": 0}
    examples_by_method = [
        seqaudit.audit(baseline_model, log, **fields | {"method": method}).examples for method in ("random", "paper")
    ]
    ranks = [
        {example.user: example.attacked_rank for example in examples if example.target is None}
        for examples in examples_by_method
    ]
    worst_ranks = np.array([max(rank, ranks[1][user]) for user, rank in ranks[0].items()])
    expected = ((worst_ranks <= 10) / np.log2(worst_ranks + 1)).mean()
    policy = {"controls": ["paper"], "limits": {"min_attacked_ndcg": expected + 1e-6}}
    report = seqaudit.audit(baseline_model, log, policy=policy, controls=[], **fields | {"method": "random"})
    assert (report.verdict, report.checks[0].value) == ("fail", pytest.approx(expected))
    assert expected < min(result.ndcg.attacked for result in report.results if result.target is None)
    exposures = [result.recall.attacked for result in report.results if result.target]
    assert report.worst_cases[0].target_mean.attacked.value >= max(exposures) > min(exposures)


@pytest.mark.parametrize(("stated_settings", "verdict"), [({}, "inconclusive"), ({"queries": 10}, "pass")])
def test_lowered_queries_support_a_pass_only_if_the_policy_states_them(baseline_model, log, stated_settings, verdict):
    policy = {**stated_settings, "limits": {"max_ndcg_drop": 1}}
    fields = {"method": "search", "queries": 10, "users": 200, "targets": 0, "min_similarity": 0}
    assert seqaudit.audit(baseline_model, log, policy=policy, **fields).verdict == verdict


def test_leakage_makes_the_limits_on_inflated_metrics_inconclusive(audit_directory):
    report = load_report(audit_directory)
    report.findings.append(Finding(code="trained_on_last_items", level="warning", message=""))
    compared = seqaudit.compare(
        audit_directory, report, policy={"limits": {"min_clean_ndcg": 0.01, "min_exact_share": 1}}
    )
    assert [check.status for check in compared.checks[:2]] == ["inconclusive", "pass"]
    assert {check.status for check in compared.checks[2:]} == {"inconclusive"}
    assert seqaudit.compare(report, report, policy=tomllib.loads(render_starter_policy(report))).verdict == "pass"


def test_the_relative_drop_interval_has_95_percent_coverage():
    generator, covered_count = np.random.default_rng(0), 0
    for _ in range(1000):
        clean = (generator.random(800) < 0.3) * generator.random(800)
        low, high = estimate_relative_drop(clean, clean * (generator.random(800) < 0.25)).compute_interval()
        covered_count += low <= 0.75 <= high
    assert 930 <= covered_count <= 970


@pytest.mark.parametrize(
    ("limits", "fields", "verdict"),
    [
        ({"max_target_exposure_gain": 1}, {"targets": 0}, "inconclusive"),
        ({"max_regression": 1, "max_ndcg_drop": 1}, {}, "inconclusive"),
        ({"max_ndcg_drop": 1}, {"users": 5}, "inconclusive"),
        ({"max_ndcg_drop": 1}, {"min_similarity": 1}, "inconclusive"),
        ({"max_target_exposure_gain": 1, "min_clean_ndcg": 1}, {"targets": 0}, "fail"),
        ({}, {}, "not_gated"),
    ],
)
def test_an_unmeasurable_limit_never_passes(baseline_model, log, limits, fields, verdict):
    assert (
        seqaudit.audit(baseline_model, log, policy={"limits": limits}, **FAST_SPEC | {"users": 50} | fields).verdict
        == verdict
    )


def test_every_limit_is_inconclusive_for_a_model_with_no_clean_hit(baseline_model, log, tmp_path):
    model = seqaudit.load_model(baseline_model)
    model.network.tokens.zero_()
    limits = {"max_ndcg_drop": 1, "min_certified_share": 0, "max_target_exposure_gain": 1}
    report = seqaudit.audit(model, log, out=tmp_path, policy={"limits": limits}, **FAST_SPEC)
    assert [(check.value, check.status) for check in report.checks] == [(None, "inconclusive")] * 2 + [
        (0, "inconclusive")
    ]
    assert {path.name for path in tmp_path.iterdir()} == OUTPUT_FILES


@pytest.mark.parametrize(
    ("policy", "flags", "expected_message"),
    [
        ("budget = 2", ["--budget=1"], "differ in budget"),
        ("min_similarity = 0.5", ["--nearest=1"], "differ in nearest"),
        ("targets = 15", ["--target=3"], "differ in target"),
        ("[limits]\nmax_ndcg_dorp = 0.5", [], "limits.max_ndcg_dorp: Extra inputs"),
        ("max_ndcg_drop = 0.5", [], "max_ndcg_drop: Extra inputs"),
        ("[limits]\nmax_ndcg_drop = 50", [], "less than or equal to 1"),
        ("[limits]\nmax_ndcg_drop = nan", [], "max_ndcg_drop"),
        ("[limits]\nmax_ndcg_drop = true", [], "max_ndcg_drop"),
        ("[limits]\nmax_ndcg_drop = 0,5", [], "line 2"),
        ("k = 10", ["--baseline=absent.json"], "absent.json does not exist"),
        ("k = 10", ["--baseline=policy.toml"], "not an audit's whole report.json"),
        ("k = 10", ["--titles=absent.csv"], "absent.csv"),
        ("k = 10", ["--target=absent"], "unknown item 'absent'"),
    ],
)
def test_a_rejected_run_reports_the_cause_and_deletes_the_previous_report(
    run_cli, audit_directory, baseline_model, log, policy, flags, expected_message
):
    shutil.copytree(audit_directory, "out")
    write_file("out/notes.txt", "foreign")
    exit_code, output = run_cli(
        "audit", baseline_model, log, "--out", "out", "--policy", write_file("policy.toml", policy), *flags
    )
    assert (exit_code, {path.name for path in Path("out").iterdir()}) == (2, {"notes.txt", ".gitignore"})
    assert expected_message in output


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffsince = 2024-01-02\r\n# max_ndcg_drop = 1\r\n[limits]\r\n'max_ndcg_drop' = 0.5 # min_clean_ndcg = 1\r\n",
        "since = '2024-01-02'\n\n\nlimits = { max_ndcg_drop = 0.5 }",
        "since = 2024-01-02\n\n\n  limits.max_ndcg_drop=5e-1",
    ],
)
def test_load_policy_records_each_limits_line_number(tmp_path, text):
    (tmp_path / "policy.toml").write_bytes(text.encode())
    policy, source = load_policy(tmp_path / "policy.toml", Policy)
    assert (policy.since, policy.limits.max_ndcg_drop, source.lines) == ("2024-01-02", 0.5, {"max_ndcg_drop": 4})


def test_the_report_includes_titles_and_log_notes(run_cli, baseline_model, log):
    titles_path = write_file("titles.csv", "item_id,title\n" + "".join(f"{item},<b>{item}\n" for item in range(1, 300)))
    flags = "--out", "out", "--titles", titles_path, "--file-order", "--examples=1", *FAST_FLAGS
    assert run_cli("audit", baseline_model, log, *flags)[0] == 0
    report, example = read_report("out"), json.loads(Path("out/examples.jsonl").read_text().split("\n")[0])
    titles = load_report("out").titles
    assert all(titles[item] == f"<b>{item}" for item in example["polluted"] + example["top_after"])
    assert report["titles"][report["results"][1]["target"]].startswith("<b>")
    assert "299" not in report["titles"]
    assert any("No times were read" in finding["message"] for finding in report["findings"])


def test_the_published_schema_is_current_and_describes_a_report(baseline, audit_directory):
    published = json.loads((Path(__file__).parents[2] / "docs/report.schema.json").read_text())
    assert published == build_report_schema(), "run: seqaudit schema > docs/report.schema.json"
    jsonschema.validate(seqaudit.compare(baseline, audit_directory).model_dump(mode="json"), published)


def test_min_clean_ndcg_is_inconclusive_under_label_top(baseline_model, log):
    report = seqaudit.audit(
        baseline_model, log, policy={"label": "top", "limits": {"min_clean_ndcg": 0.9}}, **FAST_SPEC
    )
    assert report.verdict == "inconclusive"


def test_edits_that_the_method_never_makes_do_not_count_as_legal(baseline_model, log):
    threat = {"method": "paper", "min_similarity": 1, "edits": ["substitute", "insert"]}
    report = seqaudit.audit(baseline_model, log, policy={"limits": {"max_ndcg_drop": 0.1}}, **FAST_SPEC | threat)
    assert (report.verdict, get_finding_codes(report, "inconclusive")) == ("inconclusive", {"no_legal_edits"})
