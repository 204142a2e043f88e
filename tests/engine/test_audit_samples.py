"""Demotion and promotion have their own sample sizes and methods."""

import pytest

import seqaudit
from seqaudit.attacks import sampling
from seqaudit.core.progress import ignore_progress
from seqaudit.core.statistics import compute_sample_size
from seqaudit.operations.audit import main_attacks, run
from seqaudit.operations.audit.plan import AuditPlan
from seqaudit.operations.audit.sharding import ShardsPendingError, ShardStore

SPEC = {"method": "exact", "targets": 2, "examples": 3}
MIN_USERS, MAX_USERS, MARGIN = 40, 150, 0.08


@pytest.fixture(scope="module", autouse=True)
def small_samples():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(sampling, "AUTO_USERS", 100)
        monkeypatch.setattr(sampling, "AUTO_HITS", 30)
        monkeypatch.setattr(main_attacks, "MIN_PROMOTION_USERS", MIN_USERS)
        monkeypatch.setattr(main_attacks, "MAX_PROMOTION_USERS", MAX_USERS)
        monkeypatch.setattr(main_attacks, "PROMOTION_MARGIN", MARGIN)
        yield


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("samples")


@pytest.fixture(scope="module")
def report(model, log, directory):
    return seqaudit.audit(model, log, out=directory, **SPEC)


def test_each_goal_equals_an_audit_of_its_own_users(model, log, report):
    assert report.users == len(log.users) and MIN_USERS < report.promotion_users < MAX_USERS
    demotion = seqaudit.audit(model, log, **SPEC | {"users": "all", "targets": 0})
    promotion = seqaudit.audit(model, log, users=report.promotion_users, **SPEC)
    assert promotion.users == promotion.promotion_users == report.promotion_users
    assert report.results[:3] == [demotion.results[0], *promotion.results[1:3]]
    assert report.examples == demotion.examples + promotion.examples[3:]
    assert report.worst_cases[0].attacked_ndcg == demotion.worst_cases[0].attacked_ndcg
    for target, exposure in promotion.worst_cases[0].targets.items():
        assert dict(report.worst_cases[0].targets[target].gain) == pytest.approx(dict(exposure.gain), rel=0.03)


def test_the_promotion_sample_has_the_size_that_its_intervals_require(model, log, report):
    results = seqaudit.audit(model, log, users=MIN_USERS, **SPEC).results[1:3]
    expected = max(
        compute_sample_size(proportion, MARGIN) * MIN_USERS / result.counted_users
        for result in results
        for proportion in (result.recall.attacked, result.recall.delta)
    )
    assert report.promotion_users == pytest.approx(expected, abs=1)


def test_demotion_covers_all_users_only_within_exact_limit(model, log):
    assert seqaudit.audit(model, log, exact_limit=0, **SPEC).users == 100


def test_a_report_with_two_samples_verifies(model, directory, report):
    assert seqaudit.verify(directory, model).verdict == "pass"


@pytest.mark.parametrize("has_one_sample", [False, True])
def test_a_candidate_covers_both_samples_of_its_baseline(model, log, report, has_one_sample):
    baseline = report
    if has_one_sample:  # as in a report of release 0.1
        baseline = seqaudit.audit(model, log, users=200, **SPEC).model_copy(update={"promotion_users": None})
    candidate = seqaudit.audit(model, log, baseline=baseline, **SPEC)
    assert candidate.users == baseline.users
    assert candidate.promotion_users >= (baseline.promotion_users or baseline.users)
    assert (candidate.verdict, candidate.baseline.paired) == ("pass", True)
    assert {regression.regression for regression in candidate.baseline.regressions} == {0}


def test_a_searched_promotion_cannot_pass_as_exact(model, log):
    fields = {"users": 200, "targets": 2, "examples": 0, "survey_limit": 1, "queries": 10, "k": 1, "edits": "insert"}
    exact = seqaudit.audit(model, log, **fields)
    mixed = seqaudit.audit(
        model, log, baseline=exact, exact_limit=10, policy={"limits": {"min_exact_share": 1}}, **fields
    )
    assert mixed.results[0].exact_share == 1 > mixed.results[1].exact_share
    assert next(check.status for check in mixed.checks if check.limit == "min_exact_share") == "fail"
    messages = [finding.message for finding in mixed.findings if finding.code == "baseline_attacked_harder"]
    assert any("promotion was exact for 100% of the baseline's" in message for message in messages)


def test_shards_give_the_same_samples(model, log, report):
    plan, stored_shards, merged = AuditPlan.from_fields(SPEC, None, None), {}, None
    while merged is None:
        shard_store = ShardStore(stored_shards.get, 2, max_gflop=1e9, setup_cache={})
        try:
            merged = run.run_audit(model, log, None, plan, ignore_progress, shard_store)
        except ShardsPendingError as step:
            stored_shards |= shard_store.new_shards
            stored_shards |= {name: step.compute_shard(name, ignore_progress) for name in step.user_counts}
    assert merged.model_dump(exclude={"timing"}) == report.model_dump(exclude={"timing"})
