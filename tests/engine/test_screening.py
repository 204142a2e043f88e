"""Screening never discards a hit, and changes no reported value."""

import pytest
import torch

import seqaudit
from seqaudit.evaluation import screening
from seqaudit.evaluation.ranking import Ranker
from seqaudit.evaluation.shorter_histories import drop_newest_items
from seqaudit.models.histories import Histories, wrap_unedited
from seqaudit.models.network_recommender import NetworkRecommender
from seqaudit.operations.audit import findings, guard_assessment
from tests.engine.tiny_models import make_log, make_random_sequences, make_tiny_model, wrap_network

ITEM_COUNT, K = 24, 3


def build_all_pairs(model: NetworkRecommender):
    """Return a row for each pair of a history and an item, and the rows' items."""
    sequences = make_random_sequences(model, [1, 2, 3, 5, 8] * 5)
    histories = Histories.from_rows([model.items.find_indices(ids).tolist() for ids in sequences], model.device)
    rows = torch.arange(len(histories) * ITEM_COUNT, device=model.device)
    return wrap_unedited(histories)[rows // ITEM_COUNT], rows % ITEM_COUNT


@pytest.mark.parametrize("probe_count", [8, ITEM_COUNT])
@pytest.mark.parametrize("drop_count", [0, 2])
@pytest.mark.parametrize(("keep_seen", "has_eligible_mask"), [(False, False), (True, False), (False, True)])
def test_only_misses_are_discarded(monkeypatch, probe_count, drop_count, keep_seen, has_eligible_mask):
    monkeypatch.setattr(screening, "_MAX_PROBE_ITEMS", probe_count)
    model = make_tiny_model("bert4rec")
    edited, items = build_all_pairs(model)
    eligible_mask = torch.arange(ITEM_COUNT, device=model.device) % 3 > 0 if has_eligible_mask else None
    ranker = Ranker(model, keep_seen, eligible_mask=eligible_mask)
    states = model.encode(drop_newest_items(edited, drop_count))
    is_hit = ranker.rank(states, edited, items[:, None], None).ranks[:, 0] <= K

    is_possible = screening.find_possible_hits(ranker, edited, items, K, drop_count)

    assert is_hit.any()
    assert is_possible[is_hit].all()
    assert not is_possible.all()


@pytest.mark.parametrize("weight", [0, torch.nan])
def test_tied_or_nan_scores_discard_nothing(weight):
    model = make_tiny_model.__wrapped__()
    model.network.tokens.fill_(weight)
    model = wrap_network(model.network, model.items.ids)
    assert screening.find_possible_hits(Ranker(model), *build_all_pairs(model), K).all()


@pytest.mark.parametrize(
    "fields", [{}, {"guard_depth": 2}, {"serving_filter": True}, {"protocol": "sampled"}, {"label": "top"}], ids=str
)
def test_report_equals_that_without_screening(monkeypatch, fields):
    model = make_tiny_model()
    log = make_log(make_random_sequences(model, [2, 3, 5, 8] * 20))

    def run_audit():
        report = seqaudit.audit(model, log, method="random", targets=0, k=K, **fields)
        return report.model_dump(exclude={"timing"})

    screened = run_audit()
    for module in (findings, guard_assessment):
        monkeypatch.setattr(module, "find_possible_hits", lambda ranker, edited, items, *_: items >= 0)
    assert screened == run_audit()
