"""The runner selects again if the replay gives a weaker rank than the one for which an attack was selected."""

import copy

import numpy as np
import pytest
import torch

import seqaudit
from seqaudit.attacks.batch import AttackBatch, Selection
from seqaudit.attacks.selection import Selector
from seqaudit.evaluation import shorter_histories
from seqaudit.models.histories import create_empty_edits
from tests.engine.test_guard import AttackCase
from tests.engine.tiny_models import make_tiny_model, wrap_network

NEAR_TIE, CLEAR_GAP = 1e-6, 0.01


@pytest.mark.parametrize("is_promotion", [False, True])
@pytest.mark.parametrize("guard_depth", [0, 1])
@pytest.mark.parametrize("method", ["exact", "search"])
@pytest.mark.parametrize("has_clear_attack", [False, True])
def test_an_undone_near_tie_is_replaced_or_not_exact(monkeypatch, has_clear_attack, method, guard_depth, is_promotion):
    """The scores are the states, and i0 is ranked against i1 at k = 1. The replay undoes every near-tie.

    With `has_clear_attack`, injecting i2 is a near-tie and injecting i6 succeeds. Otherwise all attacks are near-ties.
    """
    network = copy.deepcopy(make_tiny_model(items=8).network)
    network.tokens[:8] = torch.eye(8)
    model, sign = wrap_network(network, [f"i{index}" for index in range(8)]), 1 if is_promotion else -1
    encode_with_cache = model.encode_with_cache

    def build_states(attacker_gaps):
        states = model.embeddings.new_full((len(attacker_gaps), model.state_width), -9)
        states[:, 0], states[:, 1] = sign * attacker_gaps, 0
        return states

    def encode_clean(histories):
        encoded = encode_with_cache(histories)
        encoded.states[:] = build_states(torch.full_like(encoded.states[:, 0], -CLEAR_GAP))
        return encoded

    def encode_attacks(edited, near_tie_gap):
        items = edited.edits[..., 2].sum(1)
        gaps = torch.full_like(items, near_tie_gap, dtype=torch.float)
        if has_clear_attack:
            gaps = gaps.where(items == 2, torch.where(items == 6, CLEAR_GAP, -CLEAR_GAP))
        return build_states(gaps)

    monkeypatch.setattr(model, "encode_with_cache", encode_clean)
    monkeypatch.setattr(AttackBatch, "encode", lambda _batch, edited: encode_attacks(edited, NEAR_TIE))
    monkeypatch.setattr(model, "encode", lambda edited: encode_attacks(edited, -NEAR_TIE))
    monkeypatch.setattr(shorter_histories, "_has_prefix_states", lambda _model: False)  # which bypasses `encode`
    goal = {"target" if is_promotion else "next_item": "i0"}
    result = seqaudit.attack(model, ["i7"], method=method, k=1, min_similarity=-1, guard_depth=guard_depth, **goal)
    assert result.polluted == (["i6"] if has_clear_attack else ["i7"])
    assert result.exact == has_clear_attack


@pytest.mark.parametrize("guard_depth", [0, 1])
@pytest.mark.parametrize(
    ("budget", "fields"),
    [
        (1, {"edits": ["append"], "min_similarity": -1, "serving_filter": True}),
        (2, {"edits": ["substitute", "delete"], "nearest": 2, "protocol": "sampled"}),
    ],
)
def test_selecting_again_matches_brute_force(monkeypatch, budget, fields, guard_depth):
    def select_empty_attacks(selector):
        """Claim the extreme rank of the demotion goal and of both promotion goals."""
        edits = create_empty_edits(*selector.edits.shape[:3], device=selector.edits.device)
        return Selection(edits, np.tile([case.spec.k + 1, 1, 1], (len(edits), 1)))

    case = AttackCase(make_tiny_model(), [1, 2, 4], guard_depth=guard_depth, **fields)
    monkeypatch.setattr(Selector, "get_selection", select_empty_attacks)
    result = case.assert_exact(budget)
    assert (result.outcome.ranks != result.clean.ranks).any()
