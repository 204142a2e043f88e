"""Blocked and unblocked scoring of a catalog give the same results."""

import copy

import pytest
import torch

import seqaudit
from seqaudit.evaluation.ranking import Ranker
from seqaudit.models import item_table
from seqaudit.models.histories import Histories, wrap_unedited
from seqaudit.models.item_table import can_use_onednn
from tests.engine.tiny_models import make_log, make_random_sequences, make_tiny_model, wrap_network

ITEM_COUNT = 2 * item_table.BLOCK_ITEMS + 77
DUPLICATE_ITEMS = [5, item_table.BLOCK_ITEMS + 9, ITEM_COUNT - 1]


@pytest.fixture
def unblocked_and_blocked(monkeypatch):
    source = make_tiny_model("bert4rec", items=ITEM_COUNT, width=16)
    network = copy.deepcopy(source.network)
    network.tokens[DUPLICATE_ITEMS], network.score_bias[DUPLICATE_ITEMS] = network.tokens[5].clone(), 0.0
    models = []
    for min_blocked_items in (ITEM_COUNT, 0):
        monkeypatch.setattr(item_table, "_MIN_BLOCKED_ITEMS", min_blocked_items)
        models.append(wrap_network(network, source.items.ids))
        assert models[-1].table.is_blocked == models[-1].unit_table.is_blocked == (not min_blocked_items)
    return models


@pytest.mark.parametrize("row_count", [1, 300])
@pytest.mark.parametrize("keep_seen", [False, True])
def test_ranks_and_top_lists_match_brute_force(unblocked_and_blocked, row_count, keep_seen):
    unblocked, model = unblocked_and_blocked
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(row_count, 16, generator=generator)
    scores = states.double() @ unblocked.embeddings.double().T + unblocked.network.score_bias
    scores[:, DUPLICATE_ITEMS] = scores[:, [5]]
    seen = scores.topk(3).indices
    items = torch.cat(
        [seen[:, :1], torch.tensor(DUPLICATE_ITEMS).expand(row_count, -1), scores.topk(5).indices[:, -1:]], 1
    )
    clean = wrap_unedited(Histories.from_rows(seen.tolist(), model.device))
    result = Ranker(model, keep_seen).rank(states, clean, items, None, top=200)

    item_scores = scores.gather(1, items)
    assert result.score_range.double().allclose(torch.stack(scores.aminmax(dim=1), 1), atol=1e-4)
    if not keep_seen:
        scores.scatter_(1, seen, -torch.inf)
    is_other = torch.arange(ITEM_COUNT) != items[..., None]
    ranks = 1 + ((scores[:, None] >= item_scores[..., None]) & is_other).sum(2)
    assert (result.ranks != ranks).double().mean() < 0.01  # rounding may reorder a near-tie
    assert torch.equal(result.ranks[:, [0, -1]], ranks[:, [0, -1]])
    assert scores.gather(1, result.top).allclose(scores.topk(200).values, atol=1e-4)


@torch.no_grad()
def test_equal_vectors_tie_at_batch_size_one():
    source, duplicate_items = make_tiny_model(items=3003, width=14), [5, 6, 7, 1000, 3000, 3001, 3002]
    network = copy.deepcopy(source.network)
    network.tokens[duplicate_items] = 3 * network.tokens[5]
    model = wrap_network(network, source.items.ids)
    if not can_use_onednn(model.embeddings):
        pytest.skip("other kernels may round equal vectors differently")
    for state in model.embeddings[:20].split(1):
        assert len(model.compute_scores(state)[0, duplicate_items].unique()) == 1


def test_deepcopy_succeeds_after_scoring(unblocked_and_blocked):
    for model in unblocked_and_blocked:
        result = seqaudit.recommend(model, ["i1", "i2"])
        assert seqaudit.recommend(copy.deepcopy(model), ["i1", "i2"]).items == result.items


@pytest.mark.parametrize(
    "fields",
    [
        {"min_similarity": 0.7, "method": "exact"},
        {"nearest": 5, "protocol": "sampled", "serving_filter": True},
        {"min_similarity": -1, "method": "search", "edits": ["substitute", "insert", "delete"]},
        {
            "min_similarity": -1,
            "method": "search",
            "edits": ["append"],
            "eligible_items": [f"i{index}" for index in range(0, ITEM_COUNT, 2)],
            "attacker_items": [f"i{index}" for index in range(0, ITEM_COUNT, 3)],
        },
    ],
    ids=["exact", "sampled", "search", "item lists"],
)
def test_audit_results_are_independent_of_blocking(unblocked_and_blocked, fields):
    log = make_log(make_random_sequences(unblocked_and_blocked[0], [3, 5, 8] * 3))
    unblocked, blocked = (
        seqaudit.audit(model, log, label="top", targets=2, survey_limit=5, **fields) for model in unblocked_and_blocked
    )
    assert unblocked.results[0].ndcg.delta < 0
    assert [result.ndcg for result in blocked.results] == [result.ndcg for result in unblocked.results]
