from statistics import NormalDist

import numpy as np
import pytest
import torch

from seqaudit.operations.debug_data.als import ExplicitAls, Factors
from seqaudit.operations.debug_data.result import MetricChange, MetricChanges, Trial
from seqaudit.operations.debug_data.split import Partition
from seqaudit.operations.debug_data.trials import HeldOutMetrics, RankingEvaluator, compute_metric_changes
from seqaudit.operations.debug_data.verdict import classify_outcome, select_recommended_trial
from tests.debug_data.support import make_small_problem, to_dense

K = 4


def compute_reference_metrics(scores, candidates, relevant_items):
    negatives = [item for item in candidates if item not in relevant_items]
    ranks = [sum(scores[other] >= scores[item] for other in candidates) for item in relevant_items]
    hits = [rank for rank in ranks if rank <= K]
    ideal = sum(1 / np.log2(rank + 2) for rank in range(min(K, len(relevant_items))))
    auc = np.mean([(np.sign(scores[item] - scores[other]) + 1) / 2 for item in relevant_items for other in negatives])
    return auc, len(hits) / K, float(bool(hits)), sum(1 / np.log2(rank + 1) for rank in hits) / ideal


@pytest.mark.parametrize("chunk_size", [50, 10**6])
def test_ranking_metrics_match_brute_force_with_ties(chunk_size, monkeypatch):
    monkeypatch.setattr("seqaudit.operations.debug_data.trials._SCORE_CHUNK_SIZE", chunk_size)
    training, held_out, model = make_small_problem(user_count=40, item_count=16)
    model = Factors(*(factors.round() for factors in model))
    relevant = torch.rand(len(held_out)) < 0.5
    partition = Partition(held_out, relevant.double(), relevant, torch.arange(len(held_out)))
    [metrics] = RankingEvaluator(ExplicitAls(3, 0.1, 1, 0), training, [partition], K, 100).evaluate_model(model)

    training_items = to_dense(training, torch.ones(len(training)).double()).numpy()
    relevant_items = to_dense(held_out, partition.values).numpy()
    expected = [
        compute_reference_metrics(
            scores, np.flatnonzero(training_items[user] == 0), np.flatnonzero(relevant_items[user])
        )
        for user, scores in enumerate((model.users @ model.items.T).numpy())
        if relevant_items[user].any()
    ]
    actual = np.stack([metrics.ranking[name] for name in ("auc", "precision", "hit_rate", "ndcg")], 1)
    assert sorted(actual.round(9).tolist()) == sorted(np.round(expected, 9).tolist())


def sample_metrics(rng, term_counts, scale=1.0):
    ranking = {name: rng.random(len(term_counts)) for name in ("auc", "precision", "hit_rate", "ndcg")}
    return HeldOutMetrics(scale * term_counts * rng.exponential(size=len(term_counts)), term_counts, ranking)


def test_paired_tests_agree_with_scipy():
    stats = pytest.importorskip("scipy.stats")
    rng = np.random.default_rng(0)
    before, after = (sample_metrics(rng, np.ones(300)) for _ in range(2))
    actual = compute_metric_changes(before, after).auc
    expected = stats.ttest_rel(after.ranking["auc"], before.ranking["auc"])
    assert actual.p_value == pytest.approx(expected.pvalue, abs=0.003)
    assert actual.ci95 == pytest.approx(tuple(expected.confidence_interval()), abs=1e-5)
    assert compute_metric_changes(before, before).rmse.p_value == 1


def test_rmse_interval_has_nominal_coverage_with_errors_correlated_by_user():
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(500):
        term_counts = rng.integers(1, 40, 300).astype(float)
        low, high = compute_metric_changes(
            sample_metrics(rng, term_counts), sample_metrics(rng, term_counts, 1.21)
        ).rmse.ci95
        covered_count += low < 0.1 < high
    assert 0.92 < covered_count / 500 < 0.98


def make_trial(edit, share, auc=0.0, ndcg=0.0, rmse=0.0, users=500):
    """Build a Trial whose validation changes are given in standard errors of 0.01. Its test changes are large gains."""

    def make_change(z_score):
        delta, p_value = z_score / 100, 2 * NormalDist().cdf(-abs(z_score))
        return MetricChange(
            before=0.6, after=0.6 + delta, delta=delta, ci95=(delta - 0.0196, delta + 0.0196), p_value=p_value
        )

    def make_changes(auc, ndcg, rmse):
        z_scores = {"rmse": rmse, "auc": auc, "precision": 0, "hit_rate": 0, "ndcg": ndcg}
        return MetricChanges(users=users, **{name: make_change(z_score) for name, z_score in z_scores.items()})

    return Trial(edit=edit, share=share, rows=10, validation=make_changes(auc, ndcg, rmse), test=make_changes(9, 9, -9))


@pytest.mark.parametrize(
    ("edit", "control", "outcome"),
    [
        ({"auc": 6}, {}, "ranking_improves"),
        ({"ndcg": 6}, {}, "ranking_improves"),
        ({"rmse": -6}, {}, "only_loss_improves"),
        ({}, {}, "nothing_improves"),
        ({"auc": 2.5, "ndcg": 2.5}, {}, "nothing_improves"),  # not significant after Bonferroni's correction
        ({"auc": 6}, {"auc": 7}, "nothing_improves"),
        ({"auc": 9, "ndcg": -2.5}, {}, "nothing_improves"),
        ({"auc": 4, "ndcg": -1}, {}, "nothing_improves"),  # NDCG may have lost more than AUC gained
        ({"auc": 9, "users": 19}, {}, "too_few_users"),
    ],
)
def test_only_a_significant_validation_ranking_gain_is_recommended(edit, control, outcome):
    neutral_trials = [make_trial(name, share) for name in ("delete", "random") for share in (0.01, 0.02, 0.03, 0.04)]
    trials = [make_trial("delete", 0.1, **edit), make_trial("random", 0.1, **control), *neutral_trials]
    assert classify_outcome(trials) == outcome
    assert select_recommended_trial(trials) == (trials[0] if outcome == "ranking_improves" else None)


def test_ndcg_gain_is_preferred_to_auc_gain():
    trials = [make_trial("delete", 0.1, auc=20), make_trial("modify", 0.1, auc=2, ndcg=5), make_trial("random", 0.1)]
    assert select_recommended_trial(trials).edit == "modify"
