"""The workflow in docs/ci.md, from `seqaudit init` to the gated audit's exit code."""

import json
import shutil
from pathlib import Path

import pytest

import seqaudit
from seqaudit.gate.policy import load_policy
from seqaudit.operations.audit.result import Report
from seqaudit.operations.audit.spec import Policy
from tests.engine.tiny_models import wrap_network
from tests.gate.support import FAST_FLAGS, OUTPUT_FILES, get_finding_codes, read_report, write_file


@pytest.mark.parametrize("on_server", [False, True])
def test_a_retrained_model_exits_0_and_a_fragile_model_exits_1(
    run_cli, request, on_server, log, baseline_model, retrained_model, fragile_model
):
    server_flags = ["--server", request.getfixturevalue("server")] if on_server else []
    assert run_cli("audit", baseline_model, log, "--out", "first", *FAST_FLAGS, *server_flags)[0] == 0
    assert run_cli("init", "first/report.json")[0] == 0
    shutil.copy("first/report.json", "seqaudit-baseline.json")
    shutil.rmtree("first")

    gate_flags = "--policy", "seqaudit.toml", "--baseline", "seqaudit-baseline.json", "--require-gate"
    for model, expected_exit_code, verdict in [(retrained_model, 0, "pass"), (fragile_model, 1, "fail")]:
        exit_code, output = run_cli("audit", model, log, *gate_flags, "--out", "out", *server_flags)
        assert (exit_code, read_report("out")["verdict"]) == (expected_exit_code, verdict)
        assert f"Verdict: {verdict}" in output
        assert {path.name for path in Path("out").iterdir()} == OUTPUT_FILES
        assert run_cli("compare", "seqaudit-baseline.json", "out")[0] == expected_exit_code
        assert run_cli("verify", "out", model)[0] == 0

    report, lines = read_report("out"), Path("seqaudit.toml").read_text().split("\n")
    failed = [check for check in report["checks"] if check["status"] == "fail"]
    assert {check["measure"] for check in failed} >= {"attacked_ndcg", "target_exposure_gain"}
    assert report["policy_file"] == "seqaudit.toml"
    for check in report["checks"]:
        assert lines[check["line"] - 1].startswith(f"{check['limit']} =")


def test_models_that_differ_in_their_seed_pass_against_each_other(log, baseline_model, retrained_model, train_model):
    models, fields = [baseline_model, retrained_model, train_model("third", seed=2)], {"method": "exact", "examples": 0}
    for model in models:
        baseline = seqaudit.audit(model, log, **fields)
        reports = [
            seqaudit.audit(candidate, log, baseline=baseline, **fields) for candidate in models if candidate != model
        ]
        assert [report.verdict for report in reports] == ["pass", "pass"]


def test_the_starter_policy_lists_the_defaults_and_requires_a_baseline(run_cli, baseline_model, log):
    assert run_cli("init")[0] == 0
    policy, _ = load_policy("seqaudit.toml", Policy)
    assert dict(policy) == dict(Policy.parse({"limits": {"max_regression": 0.3}}))
    assert policy.stated_settings.keys() >= {"budget", "edits", "min_similarity", "protocol", "users", "method"}
    exit_code, output = run_cli(
        "audit", baseline_model, log, "--policy", "seqaudit.toml", "--require-gate", "--out", "out"
    )
    assert (exit_code, "there is no baseline" in output) == (3, True)
    assert seqaudit.compare("out", "out").verdict == "pass"
    assert run_cli("init") == (2, "seqaudit: seqaudit.toml exists: pass --force to replace it")


def test_an_audit_without_the_required_baseline_is_inconclusive(run_cli, baseline_model, log, audit_directory):
    assert run_cli("init", audit_directory)[0] == 0
    assert run_cli("audit", baseline_model, log, "--policy", "seqaudit.toml", "--require-gate", "--out", "out")[0] == 3


def test_init_limits_exposure_after_an_insertion_audit(run_cli, fragile_model, log):
    report = seqaudit.audit(fragile_model, log, out="first", edits="insert", method="search", users=100, targets=5)
    largest_gain = max(result.recall.delta for result in report.results)
    assert (largest_gain > 0.4, run_cli("init", "first")[0]) == (True, 0)
    assert largest_gain < load_policy("seqaudit.toml", Policy)[0].limits.max_target_exposure_gain < 1


def test_init_reports_ineffective_limits(run_cli, fragile_model, log):
    seqaudit.audit(fragile_model, log, out="first", method="exact", min_similarity=-1, users=100, targets=0)
    _, output = run_cli("init", "first")
    assert "min_attacked_ndcg is 0, which no model can violate" in output
    assert "max_target_exposure are not set: the report has no targets" in output


def test_init_rejects_a_report_of_a_weak_method(run_cli, baseline_model, log):
    seqaudit.audit(baseline_model, log, out="first", method="random", users=100, targets=0)
    exit_code, output = run_cli("init", "first")
    assert (exit_code, "Method random finds less damage" in output) == (2, True)


def test_a_delisted_target_is_skipped_with_a_warning(run_cli, baseline_model, log, audit_directory, baseline):
    assert run_cli("init", audit_directory)[0] == 0
    model, delisted = seqaudit.load_model(baseline_model), read_report(audit_directory)["results"][3]["target"]
    model = wrap_network(model.network, ["other" if item == delisted else item for item in model.items.ids])
    with Path("seqaudit.toml").open("a") as policy:
        policy.write('allowed_items = ["other"]\n')
    for baseline_input, verdict in [(audit_directory, "pass"), (baseline, "pass"), (None, "inconclusive")]:
        report = seqaudit.audit(model, log, policy="seqaudit.toml", baseline=baseline_input)
        assert (report.verdict, "targets_delisted" in get_finding_codes(report, "warning")) == (verdict, True)


def test_compare_evaluates_new_limits_on_an_existing_report(run_cli, audit_directory):
    assert f"cp {audit_directory}/report.json seqaudit-baseline.json" in run_cli("init", audit_directory)[1]
    policy = Path("seqaudit.toml").read_text()
    assert run_cli("compare", audit_directory, audit_directory, "--policy", "seqaudit.toml")[0] == 0
    strict_policy = write_file("strict.toml", policy + "max_ndcg_drop = 0.001\n")
    assert run_cli("compare", audit_directory, audit_directory, "--policy", strict_policy)[0] == 1
    exit_code, output = run_cli(
        "compare", audit_directory, audit_directory, "--policy", write_file("other.toml", 'target = ["unaudited"]')
    )
    assert (exit_code, "differ in target" in output) == (2, True)


def test_a_policy_may_name_some_of_the_audited_targets(audit_directory):
    report = seqaudit.compare(
        audit_directory, audit_directory, policy={"target": [read_report(audit_directory)["results"][1]["target"]]}
    )
    assert (report.verdict, report.settings.model_dump()) == ("pass", read_report(audit_directory)["settings"])


def test_a_later_releases_setting_can_be_read_but_not_gated_on(run_cli, audit_directory):
    report = read_report(audit_directory)
    report["settings"]["later"] = 1
    assert Report.model_validate(report).model_dump()["settings"]["later"] == 1
    exit_code, output = run_cli("compare", write_file("later.json", json.dumps(report)), audit_directory)
    assert (exit_code, "settings that this release lacks ('later')" in output.replace('"', "'")) == (2, True)


@pytest.mark.parametrize(
    ("text", "expected_message"), [("# only a comment\n", "is empty"), ('users = "20"', "users: Input should be")]
)
def test_an_invalid_policy_is_rejected_with_its_cause(run_cli, text, expected_message):
    exit_code, output = run_cli("audit", "model", "log", "--out", "out", "--policy", write_file("policy.toml", text))
    assert (exit_code, expected_message in output) == (2, True)


def test_init_escapes_special_characters_in_target_ids(run_cli, audit_directory):
    special_id, report = 'a"\\ #\n\x7f😀[limits]', read_report(audit_directory)
    targets = report["worst_cases"][0]["targets"]
    targets[special_id] = targets.pop(report["results"][1]["target"])
    assert run_cli("init", write_file("special.json", json.dumps(report)))[0] == 0
    assert special_id in load_policy("seqaudit.toml", Policy)[0].target


def test_init_rejects_an_inconclusive_report(run_cli, baseline_model, log):
    assert run_cli("audit", baseline_model, log, "--out", "first", "--users", 5, "--targets", 0)[0] == 3
    assert run_cli("init", "first")[0] == 2
    assert not Path("seqaudit.toml").exists()
