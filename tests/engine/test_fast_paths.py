"""Each optimization has a size threshold above that of tiny models. These tests lower it, and compare results."""

import copy

import numpy as np
import pytest
import torch

import seqaudit
from seqaudit.attacks import negative_scores, runner, selection
from seqaudit.attacks.edit_space import EditSpace
from seqaudit.attacks.methods import exact
from seqaudit.attacks.similarity import Similarity
from seqaudit.attacks.threat import Threat
from seqaudit.core.threads import choose_thread_count
from seqaudit.models import network_recommender, substitution_passes
from seqaudit.models.chunking import build_tiles
from seqaudit.models.histories import SUBSTITUTE, Histories
from seqaudit.models.sparse_feed_forward import SparseFeedForward
from tests.engine.support import assert_exact, get_audit_examples, make_hit_sequences
from tests.engine.tiny_models import ENCODER_VARIANTS, make_log, make_random_sequences, make_tiny_model, wrap_network

pytestmark = pytest.mark.usefixtures("minimal_negative_items")


def set_filter_thresholds(monkeypatch, size):
    for name in "_MIN_PREFILTER_PAIRS", "_MIN_NEIGHBOR_PAIRS", "_MIN_UPPER_BOUND_ROWS":
        monkeypatch.setattr(selection, name, size)
    monkeypatch.setattr(negative_scores, "_NEIGHBOR_COUNT", 1)
    monkeypatch.setattr(negative_scores, "_NEAREST_NEGATIVE_COUNT", 6)


@pytest.mark.parametrize(
    "fields",
    [
        {"min_similarity": 0.6},
        {"min_similarity": 0.8, "k": 8, "keep_seen": True},
        {"edits": ["append"], "min_similarity": -1},
        {"edits": ["append"], "min_similarity": -1, "serving_filter": True},
        {"edits": ["insert", "delete"], "protocol": "sampled"},
        {"min_similarity": 0.3, "eligible_items": [f"i{index}" for index in range(0, 200, 2)]},
    ],
)
@pytest.mark.parametrize("architecture", ["sasrec", "bert4rec"])
def test_filters_do_not_change_the_selected_attacks(monkeypatch, architecture, fields):
    model = make_tiny_model(architecture, items=200)
    sequences = make_hit_sequences(model, np.arange(24) % 6 + 1, fields.get("eligible_items"))
    set_filter_thresholds(monkeypatch, 10**9)
    expected = get_audit_examples(model, sequences, method="exact", **fields)
    set_filter_thresholds(monkeypatch, 1)
    assert get_audit_examples(model, sequences, method="exact", **fields) == expected


def test_filters_count_ties_against_the_ranked_item(monkeypatch):
    network = copy.deepcopy(make_tiny_model().network)
    network.tokens[12:24] = network.tokens[:12]
    model = wrap_network(network, make_tiny_model().items.ids)
    set_filter_thresholds(monkeypatch, 1)
    monkeypatch.setattr(exact, "_MANY_GOAL_STAGES", [exact._LikelyEditStage(2, 2, 1)])
    assert_exact(model, make_hit_sequences(model, [2, 3, 4, 5]), k=4, min_similarity=0.2)


@pytest.mark.parametrize("is_promotion", [False, True])
def test_a_near_tie_neither_resolves_a_goal_nor_replaces_a_large_margin_attack(monkeypatch, is_promotion):
    """The scores are the states, so each attack's scores are written directly. Item 0 is ranked, at k = 1."""
    network = copy.deepcopy(make_tiny_model(items=8).network)
    network.tokens[:8] = torch.eye(8)
    model, sign, steps = wrap_network(network, [f"i{index}" for index in range(8)]), 1 if is_promotion else -1, []

    def propose_edits(batch, budget):
        batch.clean.states[0] = batch.clean.states.new_tensor([-sign, 0, -1, -2, -9, -9, -9, -9])
        selector = selection.CandidateSelector(batch, budget)
        # The other items' scores give the near-tie the higher margin.
        near_tie = [sign * 1e-6, 0, *[-9 if is_promotion else -0.1] * 6]
        large_margin = [sign * 0.01, 0, *[-0.1 if is_promotion else -9] * 6]
        for item, scores in (1, near_tie), (2, large_margin), (3, near_tie):
            edited = batch.apply_edits(batch.users, batch.users.new_tensor([[[SUBSTITUTE, 0, item]]]))
            selector.score_candidates(edited, batch.clean.states.new_tensor([scores]))
            steps.append((bool(selector.is_resolved), int(selector.edits[0, 0, 0, 2])))
        return selector.edits

    monkeypatch.setitem(runner.METHODS, "exact", propose_edits)
    goal = {"target" if is_promotion else "next_item": "i0"}
    seqaudit.attack(model, ["i7"], method="exact", k=1, min_similarity=-1, **goal)
    assert steps == [(False, 1), (True, 2), (True, 2)]


@pytest.mark.parametrize(("budget", "min_similarity"), [(1, 0.2), (1, -1), (2, 0.65)])
def test_early_stopping_finds_the_same_worst_cases(monkeypatch, budget, min_similarity):
    """With promotion goals, every edit is scored. Without, users stop at their first miss."""
    model = make_tiny_model("bert4rec", items=120, max_len=8)
    log = make_log([*make_hit_sequences(model, np.arange(16) % 8 + 1), *make_random_sequences(model, [4] * 4, seed=1)])
    set_filter_thresholds(monkeypatch, 1)
    fields = {"method": "exact", "budget": budget, "min_similarity": min_similarity, "k": 30, "examples": "all"}
    demotion, all_goals = (
        {
            example.user: (example.clean_rank, min(example.attacked_rank, 31))
            for example in seqaudit.audit(model, log, targets=targets, **fields).examples
            if example.target is None
        }
        for targets in (0, 3)
    )
    assert demotion == all_goals
    assert {attacked > 30 for clean, attacked in demotion.values() if clean <= 30} == {True, False}


@pytest.mark.parametrize("method", ["exact", "search"])
def test_an_audit_does_not_demote_misses_but_an_attack_does(monkeypatch, method):
    model = make_tiny_model(items=120)
    sequences = [
        [*history, seqaudit.recommend(model, history, k=60).items[-1]]
        for history in make_random_sequences(model, [3, 5])
    ]
    assert seqaudit.attack(model, sequences[0][:-1], next_item=sequences[0][-1], method=method).edits
    monkeypatch.setattr(model, "encode_edited", None)
    report = seqaudit.audit(model, make_log(sequences), method=method, targets=0, queries=10)
    assert [(example.attacked_rank, example.edits) for example in report.examples] == [(60, [])] * 2


@pytest.mark.parametrize("variant", ENCODER_VARIANTS)
def test_free_injections_match_full_forward_pass(monkeypatch, variant):
    monkeypatch.setattr(network_recommender, "_MIN_TILED_ATTACKS", 1)
    monkeypatch.setattr(substitution_passes, "_WIDE_TILE_WIDTH", 8)
    model = make_tiny_model(variant)
    for kind, lengths in ("append", [1, 2, 3, 3, 5, 7]), ("insert", [1, 4, 5, 7]), ("substitute", [2, 2, 3, 4]):
        rows = [model.items.get_indices(sequence) for sequence in make_random_sequences(model, lengths)]
        histories, users = Histories.from_rows(rows, model.device), torch.arange(len(rows), device=model.device)
        edit_space = EditSpace(model, histories, Threat([kind], Similarity(model, -1)))
        [edited] = edit_space.enumerate_attacks(users, users * 0, users * 0 + edit_space.site_count, 1, 1000)
        states = model.encode_edited(edited, model.encode_with_cache(histories))
        torch.testing.assert_close(states, model.encode(edited), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("spread", [0, 0.05, 0.3, 3])
@torch.no_grad()
def test_sparse_feed_forward_matches_dense(spread):
    block = copy.deepcopy(make_tiny_model(width=32).network.encoder.blocks[0]).cpu()
    block.expand.bias -= 1.5
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(40, 1, 32, generator=generator) + spread * torch.randn(40, 16, 32, generator=generator) / 32**0.5
    x[0, 0] += 5
    x[1, 0] = torch.nan
    x[2] *= 100  # more neurons are active than any selection contains
    sparse = SparseFeedForward(block)
    torch.testing.assert_close(
        sparse(x.clone()), block.add_feed_forward(x.clone()), atol=1e-3, rtol=1e-4, equal_nan=True
    )
    assert (sparse._select_neurons(x)[0] is None) == (spread == 3)


@pytest.mark.parametrize(("core_count", "thread_count"), [(1, 1), (2, 2), (4, 4), (6, 3), (8, 4), (32, 8), (128, 16)])
def test_threads_use_all_cores(monkeypatch, core_count, thread_count):
    monkeypatch.setattr(torch, "get_num_threads", lambda: core_count)
    assert (choose_thread_count(1000), choose_thread_count(1)) == (thread_count, 1)


@pytest.mark.parametrize("keys", [[4, 4, 4], [4, 7, 4], [0, 0, 1, 1, 0, 0]])
def test_a_tile_has_one_key(keys):
    tiles = build_tiles(np.array(keys), 8)
    assert set(tiles.ravel()) == set(range(len(keys)))
    assert all(len({keys[row] for row in tile}) == 1 for tile in tiles)


@pytest.mark.parametrize("nearest", [None, 3])
@torch.no_grad()
def test_substitutes_listed_on_threads_match_cosines(monkeypatch, nearest):
    monkeypatch.setattr("seqaudit.attacks.similarity._ITEMS_PER_TASK", 7)
    model, items = make_tiny_model(items=60), torch.arange(60)
    cosines = (model.unit_embeddings @ model.unit_embeddings.T).cpu().fill_diagonal_(-1)
    is_legal = cosines >= (0.2 if nearest is None else cosines.topk(nearest).values[:, -1:])
    similarity = Similarity(model, 0.2, nearest)
    assert similarity.count_substitutes(items.numpy()).tolist() == is_legal.sum(1).tolist()
    assert [row.tolist() for row in similarity.list_substitutes(items.numpy())] == [
        items[row].tolist() for row in is_legal
    ]
