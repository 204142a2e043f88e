"""Baseline comparisons: pinned similarities, paired users, regressions and invalid baselines."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import seqaudit
from seqaudit import InputError
from seqaudit.gate.policy import DEFAULT_MAX_REGRESSION
from seqaudit.operations.audit import baseline as baseline_module
from seqaudit.operations.audit.output import load_report
from seqaudit.operations.audit.pairing import UserGains
from seqaudit.operations.audit.regressions import check_regression, check_regressions, compare_paired
from seqaudit.operations.audit.result import Regression
from tests.engine.tiny_models import wrap_network
from tests.gate.support import FAST_FLAGS, FAST_SPEC, get_finding_codes, read_report, spread_embeddings, write_file

AUTO_SPEC = FAST_SPEC | {"method": "auto", "users": 100}


@pytest.fixture
def spread_model(fragile_model):
    """`fragile_model` after `spread_embeddings`, so that half of its items have no legal substitute."""
    return spread_embeddings(seqaudit.load_model(fragile_model))


def write_modified_log(log, path, transform_rows):
    header, *rows = log.read_text().splitlines()
    path.write_text("\n".join([header, *transform_rows(rows)]))
    return path


def test_a_model_does_not_regress_from_itself(baseline_model, log, audit_directory):
    report = seqaudit.audit(baseline_model, log, baseline=audit_directory, **FAST_SPEC)
    assert (report.verdict, report.baseline.users, report.baseline.paired) == ("pass", 200, True)
    assert [(row.regression, row.ci95) for row in report.baseline.regressions] == [(0, (0, 0))] * 4


def test_a_baseline_directory_pins_the_same_vectors_as_similarity_from(
    baseline_model, spread_model, log, audit_directory
):
    pinned = seqaudit.audit(spread_model, log, baseline=audit_directory, **FAST_SPEC)
    from_model = seqaudit.audit(spread_model, log, similarity_from=baseline_model, **FAST_SPEC)
    assert pinned.verdict == "fail"
    assert [(result.ndcg, result.recall) for result in pinned.results] == [
        (result.ndcg, result.recall) for result in from_model.results
    ]
    assert seqaudit.compare(audit_directory, from_model).checks == pinned.checks
    reference_model = seqaudit.load_model(baseline_model)
    for edit in (edit for example in pinned.examples for edit in example.edits):
        old, new = reference_model.unit_embeddings[reference_model.items.get_indices([edit.old, edit.new])]
        assert edit.similarity == pytest.approx(float(old @ new), abs=baseline_module.COSINE_ERROR)


def test_spreading_embeddings_cannot_pass_an_unpinned_comparison(spread_model, log, baseline):
    unpinned = seqaudit.audit(spread_model, log, **FAST_SPEC)
    assert unpinned.verdict == "not_gated"
    assert (
        unpinned.results[0].ndcg.attacked > read_report(baseline.with_name("audited"))["results"][0]["ndcg"]["attacked"]
    )
    compared = seqaudit.compare(baseline, unpinned)
    assert (compared.verdict, get_finding_codes(compared, "inconclusive")) == ("inconclusive", {"baseline_not_pinned"})
    assert "pass" not in {check.status for check in compared.checks}


def test_pinned_vectors_are_unchanged_across_a_chain_of_baselines(retrained_model, spread_model, log, audit_directory):
    second = seqaudit.audit(retrained_model, log, baseline=audit_directory, **FAST_SPEC)
    third = seqaudit.audit(spread_model, log, baseline=second, **FAST_SPEC)
    assert third.pairing.similarity == load_report(audit_directory).pairing.similarity
    assert third.verdict == "fail"


def test_spread_embeddings_get_the_substitute_counts_of_a_committed_baseline(spread_model, log, baseline, tmp_path):
    required = np.array(load_report(baseline).pairing.substitute_counts)
    assert np.median(seqaudit.audit(spread_model, log, **FAST_SPEC).pairing.substitute_counts) < np.median(required) / 4
    report = seqaudit.audit(spread_model, log, baseline=baseline, out=tmp_path, **FAST_SPEC)
    assert (report.verdict, report.baseline.paired, report.similarity_from) == ("fail", False, None)
    # An item spans several percentiles and gets the count at its midpoint, so allow a shift of five.
    assert (report.pairing.substitute_counts[5:] >= required[:-5]).all()
    assert min(edit.similarity for example in report.examples for edit in example.edits) < 0.5
    assert seqaudit.verify(tmp_path, spread_model).verdict == "pass"
    (tmp_path / "pairing.json").unlink()
    with pytest.raises(InputError, match=r"pairing\.json"):
        seqaudit.verify(tmp_path, spread_model)


def test_a_baseline_with_lowered_thresholds_propagates_its_substitute_counts(spread_model, log, baseline):
    second = seqaudit.audit(spread_model, log, baseline=baseline, **FAST_SPEC)
    third = seqaudit.audit(spread_model, log, baseline=second, **FAST_SPEC)
    assert third.results[0].ndcg.attacked == pytest.approx(second.results[0].ndcg.attacked, rel=0.1)
    assert seqaudit.compare(second, seqaudit.audit(spread_model, log, **FAST_SPEC)).verdict == "inconclusive"


def test_similarity_from_pins_a_committed_baseline(baseline_model, retrained_model, log, baseline, audit_directory):
    with pytest.raises(InputError, match="must be the model whose similarities"):
        seqaudit.audit(retrained_model, log, baseline=baseline, similarity_from=retrained_model, **FAST_SPEC)
    report = seqaudit.audit(retrained_model, log, baseline=baseline, similarity_from=baseline_model, **FAST_SPEC)
    assert (report.verdict, report.results) == (
        "pass",
        seqaudit.audit(retrained_model, log, baseline=audit_directory, **FAST_SPEC).results,
    )


def test_substitute_counts_replace_vectors_above_the_size_limit(
    baseline_model, retrained_model, spread_model, log, monkeypatch
):
    monkeypatch.setattr(baseline_module, "MAX_STORED_VALUES", 100)
    baseline = seqaudit.audit(baseline_model, log, **FAST_SPEC)
    reports = [seqaudit.audit(model, log, baseline=baseline, **FAST_SPEC) for model in (retrained_model, spread_model)]
    assert [(report.verdict, report.similarity_from) for report in reports] == [("pass", None), ("fail", None)]


@pytest.mark.parametrize("has_pairing", [False, True])
def test_a_catalog_with_many_new_items_gets_a_conclusive_verdict(
    baseline_model, fragile_model, log, baseline, audit_directory, tmp_path, has_pairing
):
    def rename_item(item):
        return item if int(item) % 4 else f"new{item}"

    def rename_items(rows):
        return [f"{user},{rename_item(item)},{time}" for user, item, time in (row.split(",") for row in rows)]

    renamed_log = write_modified_log(log, tmp_path / "renamed.csv", rename_items)
    models = [seqaudit.load_model(path) for path in (baseline_model, fragile_model)]
    models = [wrap_network(model.network, [rename_item(item) for item in model.items.ids]) for model in models]
    fields = FAST_SPEC | {"baseline": audit_directory if has_pairing else baseline}
    fields["policy"] = {"limits": {"allowed_items": [item for item in models[0].items.ids if item.startswith("new")]}}
    assert seqaudit.audit(models[0], renamed_log, **fields).verdict == "pass"
    assert seqaudit.audit(spread_embeddings(models[1]), renamed_log, **fields).verdict == "fail"


def test_the_candidate_is_audited_on_the_baselines_users_and_targets(baseline_model, log, audit_directory, tmp_path):
    extended_log = write_modified_log(
        log, tmp_path / "extended.csv", lambda rows: rows + [f"new{row}" for row in rows[::2]]
    )
    report = seqaudit.audit(
        baseline_model, extended_log, baseline=audit_directory, **FAST_SPEC | {"users": 30, "targets": 0}
    )
    assert (report.verdict, report.users, report.baseline.users) == ("pass", 200, 200)
    assert [result.target for result in report.results] == [
        result["target"] for result in read_report(audit_directory)["results"]
    ]
    assert "baseline_other_log" in get_finding_codes(report, "warning")


@pytest.mark.parametrize("retained_prefix", ["", "1"])
def test_mostly_new_users_are_compared_unpaired(
    baseline_model, fragile_model, log, audit_directory, tmp_path, retained_prefix
):
    other_log = write_modified_log(
        log, tmp_path / "other.csv", lambda rows: [row if row[0] == retained_prefix else f"x{row}" for row in rows]
    )
    reports = [
        seqaudit.audit(model, other_log, baseline=audit_directory, **FAST_SPEC)
        for model in (baseline_model, fragile_model)
    ]
    assert [(report.verdict, report.baseline.paired) for report in reports] == [("pass", False), ("fail", False)]


def test_since_may_increase_but_not_decrease(baseline_model, log):
    policy = FAST_SPEC | {"since": "2023-12-01"}
    baseline = seqaudit.audit(baseline_model, log, policy=policy)
    assert seqaudit.audit(baseline_model, log, policy=policy, baseline=baseline, since="2023-12-08").verdict == "pass"
    for since in ("2023-11-24", None):
        with pytest.raises(InputError, match="different settings: since"):
            seqaudit.audit(baseline_model, log, baseline=baseline, since=since, **FAST_SPEC)
    with pytest.raises(InputError, match="differ in since"):
        seqaudit.audit(baseline_model, log, policy=policy, since="2023-11-24")


def test_a_truncated_log_does_not_pass(baseline_model, log, tmp_path):
    fields = FAST_SPEC | {"users": "all"}
    truncated_log = write_modified_log(log, tmp_path / "truncated.csv", lambda rows: rows[: len(rows) // 4])
    report = seqaudit.audit(
        baseline_model, truncated_log, baseline=seqaudit.audit(baseline_model, log, **fields), **fields
    )
    assert (report.verdict, get_finding_codes(report, "inconclusive")) == ("inconclusive", {"baseline_users_missing"})


def test_a_regression_is_detected_when_the_baselines_attacked_ndcg_is_near_zero():
    clean = np.full((2000, 1), 0.5)
    old, new = (
        UserGains(np.arange(2000), [], clean, {1: clean * (np.arange(2000) < hit_count)[:, None]})
        for hit_count in (60, 5)
    )
    assert check_regression(next(compare_paired(old, new, 10)), DEFAULT_MAX_REGRESSION).status == "fail"


def make_gains(attacked_share, clean_exposure, attacked_exposure):
    """Results of 1,000 users who all have a clean hit, for the untargeted goal and one target."""
    quantiles = np.arange(1000)[:, None] / 1000
    clean, attacked = quantiles < [1, clean_exposure], quantiles < [attacked_share, attacked_exposure]
    return UserGains(np.arange(1000), ["target"], clean * 0.5, {1: attacked * 0.5})


def check_gains(old, new):
    checks, findings = check_regressions(list(compare_paired(old, new, 10)), DEFAULT_MAX_REGRESSION)
    return {check.measure: check for check in checks}, findings


def test_an_increase_in_attacked_exposure_fails_although_the_gain_is_unchanged():
    checks, _ = check_gains(make_gains(0.2, 0.08, 0.38), make_gains(0.2, 0.28, 0.58))
    assert (checks["target_exposure_gain"].status, checks["target_exposure"].status) == ("pass", "fail")


def test_a_saturated_measure_is_excluded_from_the_checks():
    checks, [note] = check_gains(make_gains(0, 0.1, 0.3), make_gains(0, 0.1, 0.3))
    assert checks.keys() == {"target_exposure_gain", "target_exposure"}
    assert "evidence. With 1 edit, NDCG@10 under attack is 0.0000 against the baseline's 0.0000" in note.message


def test_a_comparison_without_an_informative_measure_is_inconclusive(fragile_model, log):
    fields = FAST_SPEC | {"users": 100, "targets": 0, "min_similarity": -1}
    report = seqaudit.audit(fragile_model, log, baseline=seqaudit.audit(fragile_model, log, **fields), **fields)
    assert (report.results[0].ndcg.attacked, report.verdict) == (0, "inconclusive")
    assert "baseline_saturated" in get_finding_codes(report, "note")


def test_the_gain_cannot_support_a_pass_if_exposure_is_saturated():
    checks, _ = check_gains(make_gains(0, 0.1, 1), make_gains(0, 0.1, 1))
    assert [check.status for check in checks.values()] == ["inconclusive"]


def test_a_measure_whose_worst_value_is_within_the_limit_cannot_support_a_pass():
    checks, _ = check_gains(make_gains(0, 0.1, 0.9), make_gains(0, 0.1, 0.9))
    assert [check.status for check in checks.values()] == ["inconclusive"]


@pytest.fixture(scope="module")
def auto_reports(baseline_model, fragile_model, log):
    """The reports of `baseline_model` and `fragile_model` under method auto, which adds the wider threats and reach."""
    return [seqaudit.audit(model, log, **AUTO_SPEC) for model in (baseline_model, fragile_model)]


def get_share_check(report):
    return next((check for check in report.checks if check.measure == "promotable_share"), None)


def copy_with_share(report, share, **survey_fields):
    """Return `report` with `share` as the promotable_share of 1,600 items."""
    survey = report.reach_survey.model_copy(update={"items": 1600, **survey_fields})
    return report.model_copy(update={"promotable_share": share, "reach_survey": survey})


def test_a_last_item_model_regresses_in_promotable_share_and_a_retraining_does_not(auto_reports, retrained_model, log):
    assert get_share_check(seqaudit.compare(*auto_reports)).status == "fail"
    report = seqaudit.audit(retrained_model, log, baseline=auto_reports[0], **AUTO_SPEC)
    assert get_share_check(report).status == "pass"


# The first two pairs are from benchmarks/gate_rates.py: the closest last-item model, and the widest retraining.
@pytest.mark.parametrize(
    ("old_share", "new_share", "expected"),
    [(0.236, 0.412, "fail"), (0.165, 0.236, "pass"), (0.9, 0.98, "fail"), (0, 0.015, "pass"), (0, 0.05, "fail")],
)
def test_promotable_share_decides_the_verdict_if_other_measures_are_equal(auto_reports, old_share, new_share, expected):
    reports = (copy_with_share(auto_reports[0], share) for share in (old_share, new_share))
    assert seqaudit.compare(*reports).verdict == expected


def test_a_partial_survey_neither_passes_a_candidate_nor_serves_as_a_baseline_share(auto_reports):
    complete, partial = (
        copy_with_share(auto_reports[0], 0.5),
        copy_with_share(auto_reports[0], 0.1, screened_payloads=8),
    )
    compared = seqaudit.compare(complete, partial)
    assert (compared.verdict, get_share_check(compared).status) == ("inconclusive", "inconclusive")
    compared = seqaudit.compare(partial, complete)
    assert (compared.verdict, get_share_check(compared)) == ("pass", None)


def test_the_free_append_is_compared_if_both_reports_have_it(auto_reports):
    baseline, candidate = (report.model_copy(deep=True) for report in auto_reports)
    baseline.wider_threats.append_worst_case.ndcg_drop.value = 0.1
    checks = {check.measure: check.status for check in seqaudit.compare(baseline, candidate).checks}
    assert checks["append_ndcg_drop"] == "fail"
    baseline.wider_threats.append_worst_case = None
    assert not [row for row in seqaudit.compare(baseline, candidate).baseline.regressions if "append" in row.measure]


def test_a_regression_message_states_the_absolute_and_relative_change():
    checks, _ = check_gains(make_gains(0.032, 0, 0), make_gains(0.016, 0, 0))
    expected = "0.0160, a change of -0.0080 (-50%). Divided by 0.0240, that is a regression of 33%"
    assert expected in checks["attacked_ndcg"].message


def test_the_candidate_runs_the_baselines_controls(baseline_model, log):
    fields = FAST_SPEC | {"users": 100, "targets": 0}
    baseline = seqaudit.audit(baseline_model, log, controls="paper", **fields)
    assert seqaudit.audit(baseline_model, log, baseline=baseline, **fields).worst_cases == baseline.worst_cases
    compared = seqaudit.compare(baseline, seqaudit.audit(baseline_model, log, **fields))
    assert get_finding_codes(compared, "inconclusive") == {"baseline_attacked_harder"}


def test_an_inconclusive_baseline_adds_an_inconclusive_finding(baseline_model, log):
    baseline = seqaudit.audit(baseline_model, log, **FAST_SPEC | {"users": 10})
    assert "baseline_inconclusive" in get_finding_codes(
        seqaudit.audit(baseline_model, log, baseline=baseline, **FAST_SPEC), "inconclusive"
    )


def test_a_candidate_with_a_lower_exact_share_is_inconclusive(baseline_model, log):
    fields = {"users": 60, "targets": 0}
    report = seqaudit.audit(
        baseline_model, log, baseline=seqaudit.audit(baseline_model, log, **fields), exact_limit=0, **fields
    )
    assert get_finding_codes(report, "inconclusive") == {"baseline_attacked_harder"}


@pytest.mark.parametrize(
    "overrides", [{"budget": 2}, {"k": 5}, {"seed": 1}, {"min_similarity": 0.9}, {"method": "random"}]
)
def test_settings_that_differ_from_the_baselines_are_rejected(baseline_model, log, baseline, overrides):
    with pytest.raises(InputError, match=f"different settings: {next(iter(overrides))}"):
        seqaudit.audit(baseline_model, log, baseline=baseline, **FAST_SPEC | overrides)


def test_compare_rejects_different_settings_and_retains_a_failed_limit(baseline_model, log, baseline):
    for overrides in ({"k": 5}, {"targets": 0}):
        with pytest.raises(InputError, match="different settings"):
            seqaudit.compare(baseline, seqaudit.audit(baseline_model, log, **FAST_SPEC | overrides))
    failed = seqaudit.audit(baseline_model, log, policy={"limits": {"min_clean_ndcg": 1}}, **FAST_SPEC | {"users": 100})
    compared = seqaudit.compare(baseline, failed)
    assert (compared.verdict, compared.baseline.users) == ("fail", 100)
    assert seqaudit.compare(baseline, failed, policy={}).verdict == "pass"


@pytest.mark.parametrize(
    ("regression", "ci95", "status", "borderline"),
    [
        (0.5, (0.4, 0.6), "fail", False),
        (0.5, (0.1, 0.9), "fail", True),
        (0.5, (-0.1, 1), "inconclusive", True),
        (0.1, (0.05, 0.15), "pass", False),
    ],
)
def test_only_a_significant_regression_above_the_limit_fails(regression, ci95, status, borderline):
    row = Regression(measure="ndcg_drop", label="", budget=1, baseline=0, candidate=0, regression=regression, ci95=ci95)
    check = check_regression(row, 0.3)
    assert (check.status, check.borderline) == (status, borderline)


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda report: report.pop("pairing"), "pairing: Field required"),
        (lambda report: report.update(results=[]), "its results do not cover"),
        (lambda report: report.update(worst_cases=[]), "its worst_cases do not cover"),
        (lambda report: report.update(schema=2), "schema: Input should be 1"),
        (lambda report: report.update(settings={}), "different settings: method"),
        (lambda report: report["pairing"].update(substitute_counts=[]), "pairing.substitute_counts: List should"),
    ],
)
def test_a_corrupt_baseline_is_rejected(run_cli, retrained_model, log, audit_directory, corrupt, expected_message):
    corrupt(report := read_report(audit_directory))
    flags = "--baseline", write_file("corrupt.json", json.dumps(report)), "--out", "out", *FAST_FLAGS
    exit_code, output = run_cli("audit", retrained_model, log, *flags)
    assert exit_code == 2
    assert expected_message in output


def test_another_audits_pairing_is_ignored_and_a_truncated_one_is_rejected(
    retrained_model, log, audit_directory, tmp_path
):
    seqaudit.audit(retrained_model, log, out=tmp_path, **FAST_SPEC)
    shutil.copy(audit_directory / "report.json", tmp_path)
    assert not load_report(tmp_path).pairing.has_user_results
    (tmp_path / "pairing.json").write_bytes((audit_directory / "pairing.json").read_bytes()[:-100])
    with pytest.raises(InputError, match=r"pairing\.json is damaged"):
        load_report(tmp_path)


def test_an_audit_cannot_overwrite_its_baseline(run_cli, baseline_model, log, audit_directory):
    exit_code, output = run_cli(
        "audit",
        baseline_model,
        log,
        "--baseline",
        audit_directory / "report.json",
        "--out",
        audit_directory,
        *FAST_FLAGS,
    )
    assert (exit_code, "is an input" in output, read_report(audit_directory)["users"]) == (2, True, 200)


def test_compare_does_not_import_torch(baseline):
    script = "import sys; from seqaudit.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, "compare", baseline, baseline, "--json"])
    assert json.loads(output)["verdict"] == "pass"
