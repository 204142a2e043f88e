"""Compares the large-catalog approximations with the exact computations."""

import copy
import itertools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import seqaudit
from seqaudit.core.progress import ignore_progress
from seqaudit.evaluation.ranking import NO_ITEM
from seqaudit.models.histories import Histories
from seqaudit.operations.train.spec import TrainSpec
from seqaudit.training import large_catalog, loop
from seqaudit.training.defenses import advtrain, consistency, dirichlet
from seqaudit.training.step import Step, build_examples, sample_candidates
from tests.engine.tiny_models import make_tiny_model
from tests.training.test_defenses import ROWS
from tests.training.test_loop import CPU_DEVICE, SMALL_SPEC, CancelledError, cancel_at, has_same_weights

CLUSTER_SIZE = 10


@pytest.fixture
def large_catalog_mode(monkeypatch):
    monkeypatch.setattr(large_catalog, "LARGE_CATALOG_SIZE", 2)
    monkeypatch.setattr(loop, "_ITEMS_PER_DEFERRED_STEP", 40)
    monkeypatch.setattr(loop, "_MIN_UPDATES_PER_EPOCH", 4)
    monkeypatch.setattr(large_catalog, "_CLUSTER_SIZE", 64)
    monkeypatch.setattr(large_catalog, "_POOL_SIZE", 512)
    monkeypatch.setattr(large_catalog, "_MIN_RANDOM_ITEMS", 64)
    torch.manual_seed(0)


@pytest.fixture
def unit_vectors():
    generator = torch.Generator().manual_seed(0)
    centroids = torch.randn(300, 32, generator=generator).repeat_interleave(CLUSTER_SIZE, 0)
    return F.normalize(centroids + 0.5 * torch.randn(centroids.shape, generator=generator))


def compute_cosines(unit_vectors):
    return (unit_vectors @ unit_vectors.T).fill_diagonal_(-2)


@pytest.mark.parametrize(
    ("arch", "defense"),
    [("bert4rec", "none"), ("narm", "dirichlet"), ("sasrec", "consistency"), ("sasrec", "advtrain")],
)
def test_each_defense_exceeds_chance_recall(large_catalog_mode, log, arch, defense):
    model = seqaudit.train(log, arch=arch, defense=defense, learning_rate=0.02, epochs=4, negatives=50, **SMALL_SPEC)
    assert seqaudit.audit(model, log, method="random", targets=0).results[0].recall.clean > 0.25


def test_deferred_gradients_match_dense_updates(log, monkeypatch):
    fields = SMALL_SPEC | {"arch": "bert4rec", "epochs": 1, "negatives": "all", "device": "cpu"}
    dense = seqaudit.train(log, **fields)
    monkeypatch.setattr(large_catalog, "LARGE_CATALOG_SIZE", 2)
    torch.testing.assert_close(seqaudit.train(log, **fields).embeddings, dense.embeddings, atol=1e-3, rtol=0)


def test_a_run_resumes_to_the_same_model(large_catalog_mode, log, tmp_path):
    fields = SMALL_SPEC | {"epochs": 2, "defense": "consistency", "negatives": 50, "device": "cpu"}
    with pytest.raises(CancelledError):
        seqaudit.train(log, out=tmp_path / "m", progress=cancel_at(0.7), **fields)
    assert has_same_weights(seqaudit.train(log, out=tmp_path / "m", **fields), seqaudit.train(log, **fields))


def test_neighbor_search_has_high_recall_and_no_false_positives(large_catalog_mode, unit_vectors):
    neighbor_items, is_similar = large_catalog.find_neighbors(unit_vectors, 25, 0.6, None, ignore_progress)
    cosines = compute_cosines(unit_vectors)
    assert torch.equal(is_similar, cosines.gather(1, neighbor_items) >= 0.6)
    assert all(len(set(row)) == 25 for row in neighbor_items.tolist())
    assert is_similar.sum() > 0.9 * (cosines >= 0.6).sum()


def test_low_min_similarity_is_not_biased_to_the_nearest_items(large_catalog_mode, unit_vectors):
    neighbor_items, is_similar = large_catalog.find_neighbors(unit_vectors, 16, 0.0, None, ignore_progress)
    cosines = compute_cosines(unit_vectors)
    assert is_similar.all()
    assert abs(cosines.gather(1, neighbor_items).mean() - cosines[cosines >= 0].mean()) < 0.02


def test_identical_items_do_not_overflow_a_cluster(large_catalog_mode):
    neighbor_items, is_similar = large_catalog.find_neighbors(
        F.normalize(torch.ones(2000, 4)), 16, 0.5, None, ignore_progress
    )
    assert is_similar.all() and (neighbor_items != torch.arange(2000)[:, None]).all()


def test_shortlists_are_legal_or_the_item_itself(large_catalog_mode, unit_vectors):
    cosines, items = compute_cosines(unit_vectors), torch.arange(len(unit_vectors))[:, None]
    shortlists = consistency.find_shortlists(unit_vectors, TrainSpec(min_similarity=0.85))
    assert ((cosines.gather(1, shortlists) >= 0.85) | (shortlists == items)).all()
    assert (shortlists != items).all(1).sum() > 0.9 * (cosines >= 0.85).any(1).sum()
    shortlists = consistency.find_shortlists(unit_vectors, TrainSpec(nearest=3))
    assert (cosines.gather(1, shortlists) >= cosines.topk(3).values[:, -1:]).float().mean() > 0.9
    shortlists = consistency.find_shortlists(unit_vectors, TrainSpec(), attacker_mask=items[:, 0] % 2 == 0)
    assert ((shortlists % 2 == 0) | (shortlists == items)).all() and (shortlists != items).float().mean() > 0.9


def test_an_item_without_neighbors_falls_back_to_its_two_nearest(large_catalog_mode, unit_vectors):
    first_hop = dirichlet.build_neighborhoods(unit_vectors, 0.999)[:, : dirichlet.NEIGHBORS_PER_HOP]
    assert (first_hop[:, 2:] == NO_ITEM).all()
    assert (first_hop[:, :2] == compute_cosines(unit_vectors).topk(2).indices).float().mean() > 0.9


@pytest.mark.parametrize("step_size", [0.01, 1.0])
def test_advtrain_sample_approximates_the_full_catalog(step_size, monkeypatch):
    monkeypatch.setattr(advtrain, "ASCENT_STEPS", 1)  # later steps would start from different mixtures
    torch.manual_seed(0)
    network = copy.deepcopy(make_tiny_model(items=large_catalog.LARGE_CATALOG_SIZE).network).requires_grad_()
    step = Step(network, build_examples(Histories.from_rows(ROWS, CPU_DEVICE), network), sample_candidates(network, 64))
    positions, defense = step.sample_item_positions(0.5), advtrain.AdvTrain(step_size)
    sampled = defense.perturb_inputs(step, positions)[positions]
    monkeypatch.setattr(large_catalog, "LARGE_CATALOG_SIZE", np.inf)
    exact = defense.perturb_inputs(step, positions)[positions]
    assert (sampled - exact).norm() < 0.05 * (exact - step.inputs[positions]).norm()


def test_time_limit_truncates_the_evaluation_set(log, tmp_path, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("seqaudit.training.validation.perf_counter", lambda: 4 * next(ticks))
    seqaudit.train(log, out=tmp_path / "m", time_limit=1e-6, **SMALL_SPEC)
    assert "of 40 last items" in (tmp_path / "m.report.md").read_text()


def test_a_resumed_run_is_validated_on_the_same_users(log, tmp_path, monkeypatch):
    ticks, fields = itertools.count(), SMALL_SPEC | {"out": tmp_path / "m", "epochs": 3}
    monkeypatch.setattr("seqaudit.training.validation.perf_counter", lambda: 4 * next(ticks))

    def cancel_in_the_last_epoch(stage, done, total):
        if stage == "training" and done > 0.8 * total:
            raise CancelledError

    with pytest.raises(CancelledError):
        seqaudit.train(log, time_limit=100, progress=cancel_in_the_last_epoch, **fields)
    seqaudit.train(log, **fields)
    epochs = json.loads((tmp_path / "m.report.json").read_text())["training"]["epochs"]
    assert [epoch["validation"]["users"] for epoch in epochs] == [40] * 3
