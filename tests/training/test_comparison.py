"""Hardening against appends under the guard, and the report's comparison of the four configurations."""

from statistics import fmean

import pytest

import seqaudit
from seqaudit.core.progress import ignore_progress
from seqaudit.operations.audit.plan import AuditPlan
from seqaudit.operations.audit.run import run_audit
from seqaudit.operations.harden import run
from seqaudit.operations.harden.fine_tuning import fine_tune
from seqaudit.operations.harden.spec import HardenSpec
from seqaudit.operations.harden.view import HardenView
from seqaudit.reports.pages import render_html
from tests.training.test_hardening import FAST_SPEC

USER_COUNT = 24
APPEND = {"edits": ["append"], "min_similarity": -1}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("hardened")


@pytest.fixture(scope="module")
def hardened(model, log, output_directory):
    fields = FAST_SPEC | APPEND | {"targets": 2, "users": USER_COUNT, "comparison_users": USER_COUNT, "guard_depth": 1}
    return seqaudit.harden(model, log, out=output_directory / "m", epochs=1, **fields)


def run_core_audit(model, log, reference=None, **fields):
    """Audit with reports_reach=False, because these tests do not read the reach survey."""
    plan = AuditPlan.from_fields({"method": "exact", "users": USER_COUNT} | fields, None, None)
    return run_audit(model, log, reference, plan, ignore_progress, reports_reach=False)


def test_the_stated_threat_is_audited_under_the_guard_at_both_moments(hardened):
    report = hardened.report
    for audit, configuration in (report.before, "guarded"), (report.after, "both"):
        attacks = report.comparison.configurations[configuration].attacks["free_append"]
        assert 0 < audit.ndcg.attacked == pytest.approx(attacks["immediate"].ndcg.attacked)
        assert audit.target_recall.attacked == pytest.approx(attacks["immediate"].target_recall.attacked)
        assert audit.later_target_recall.attacked == pytest.approx(attacks["later"].target_recall.attacked)


def test_training_against_appends_reduces_the_damage_of_a_random_append(model, log):
    attacked_ndcgs = {}
    for edits in "append", "substitute":
        spec = HardenSpec(edits=[edits], epochs=1, batch_size=8, learning_rate=0.01, strength=8)
        fitted = fine_tune(model, log, spec, None, ignore_progress).model
        audit = run_core_audit(fitted, log, model, method="random", users="all", targets=0, edits="append")
        attacked_ndcgs[edits] = audit.results[0].ndcg.attacked
    assert attacked_ndcgs["append"] > attacked_ndcgs["substitute"]


@pytest.mark.parametrize(
    ("configuration", "attacker", "threat"),
    [("original", "free_append", APPEND), ("both", "similar_substitution", {"guard_depth": 1})],
)
def test_the_comparison_matches_separate_audits(hardened, model, log, configuration, attacker, threat):
    comparison = hardened.report.comparison
    audited = hardened.model if configuration == "both" else model
    audit = run_core_audit(audited, log, model, target=comparison.targets, **threat)
    attacks = comparison.configurations[configuration].attacks[attacker]
    assert attacks["immediate"].ndcg.is_exact
    assert attacks["immediate"].ndcg.attacked == pytest.approx(audit.results[0].ndcg.attacked)
    for moment, results in ("immediate", audit.results), ("later", audit.later_results):
        if recalls := [result.recall.attacked for result in results if result.target and not result.control]:
            assert attacks[moment].target_recall.attacked == pytest.approx(fmean(recalls))


def test_a_universal_payload_matches_a_universal_audit(hardened, model, log):
    comparison = hardened.report.comparison
    audit = run_core_audit(model, log, universal=True, users=2 * USER_COUNT, target=comparison.targets)
    recalls = [result.recall.attacked for result in audit.results if result.target and not result.control]
    attack = comparison.configurations["original"].attacks["universal_payload"]["immediate"]
    assert attack.target_recall.attacked == pytest.approx(fmean(recalls))
    assert attack.ndcg.attacked < attack.ndcg.clean / 2


def test_coverage_counts_the_distinct_recommended_items(hardened, model, log):
    audit = run_core_audit(model, log, method="random", targets=0, examples="all")
    items = {item for example in audit.examples for item in seqaudit.recommend(model, example.sequence, k=10).items}
    summary = hardened.report.comparison.configurations["original"]
    assert (summary.distinct_items, summary.catalog_coverage) == (len(items), len(items) / len(model.items))


def test_notes_report_lost_coverage_and_higher_exposure(hardened):
    comparison = hardened.report.comparison.model_copy(deep=True)
    original = comparison.configurations["original"]
    comparison.configurations["hardened"] = worse = original.model_copy(deep=True)
    assert not list(run._check_side_effects(comparison))
    worse.distinct_items //= 2
    worse.attacks["universal_payload"]["later"].target_recall.attacked = 1.1
    coverage_note, exposure_note = run._check_side_effects(comparison)
    assert f"from {original.distinct_items} to {worse.distinct_items}" in coverage_note
    assert "universal payload" in exposure_note


def test_both_pages_report_both_moments_and_escape_names(hardened, output_directory):
    for name in "m.report.html", "m.report.md":
        text = (output_directory / name).read_text("utf-8")
        assert "not a defense against promotion" in text
        assert "Free append, one action later" in text and "Hardened with the guard" in text
    report = hardened.report.model_copy(deep=True)
    report.original.name = "<script>"
    assert "<script>" not in render_html(HardenView(report))
