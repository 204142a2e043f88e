"""Compares the defenses with dense reference implementations of the paper's equations."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from seqaudit.attacks.similarity import Similarity
from seqaudit.attacks.threat import Threat
from seqaudit.core.progress import ignore_progress
from seqaudit.evaluation.ranking import NO_ITEM
from seqaudit.models.histories import DELETE, INSERT, NO_EDIT, EditedHistories, Histories
from seqaudit.models.network import Network
from seqaudit.operations.train.spec import TrainSpec
from seqaudit.training.defenses import advtrain, consistency, dirichlet
from seqaudit.training.step import Step, build_examples, sample_candidates
from tests.engine.tiny_models import make_tiny_model

ROWS = [[3, 1, 4, 15], [9, 2, 6, 5, 3], [8, 9, 7], [20, 21, 22, 23, 0]]


@pytest.fixture(params=["sasrec", "bert4rec", "narm", "locker"])
def step(request):
    torch.manual_seed(0)
    network = copy.deepcopy(make_tiny_model(request.param).network).double().requires_grad_()
    return Step(
        network,
        build_examples(Histories.from_rows(ROWS, torch.device("cpu")), network),
        sample_candidates(network, None),
    )


def compute_dense_loss(step, mixtures):
    """Return the full cross-entropy, with each position embedded as its row of `mixtures` times the table."""
    network, encoder_input = step.network, step.examples.inputs
    states, _ = network.encoder(
        (mixtures @ network.tokens).view(*encoder_input.tokens.shape, -1), encoder_input, all_positions=True
    )
    logits = states.flatten(0, 1)[step.examples.predicted] @ network.tokens[: network.item_count].T
    logits = logits if network.score_bias is None else logits + network.score_bias
    return F.cross_entropy(logits, step.examples.labels[:, 0])


def encode_one_hot(step):
    return F.one_hot(step.examples.inputs.tokens.flatten(), len(step.network.tokens)).double()


def assert_same_loss_and_gradients(step, actual, expected):
    torch.testing.assert_close(actual, expected)
    weights = list(step.network.parameters())
    actual_gradients, expected_gradients = (
        torch.autograd.grad(loss, weights, materialize_grads=True) for loss in (actual, expected)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients)


@pytest.mark.parametrize("step_size", [0.01, 1.0, 5.0])
def test_advtrain_matches_equations_9_and_10(step, step_size, monkeypatch):
    monkeypatch.setattr(advtrain, "scale_chunk_size", lambda *_: 1)
    monkeypatch.setattr(advtrain, "_MIN_CHUNK_SIZE", 2)
    torch.manual_seed(1)
    positions, items = step.sample_item_positions(0.5), step.network.item_count
    mixtures = encode_one_hot(step)
    for _ in range(3):
        (gradient,) = torch.autograd.grad(compute_dense_loss(step, mixtures.requires_grad_()), mixtures)
        mixtures, gradient = mixtures.detach(), gradient[positions, :items]
        updated = (mixtures[positions, :items] + step_size * gradient / gradient.norm(dim=1, keepdim=True)).clamp(0, 1)
        mixtures[positions, :items] = updated / updated.sum(1, keepdim=True)
    torch.manual_seed(1)
    actual = advtrain.AdvTrain(step_size).compute_loss(step)
    assert_same_loss_and_gradients(
        step, actual, (compute_dense_loss(step, encode_one_hot(step)) + compute_dense_loss(step, mixtures)) / 2
    )


def test_dirichlet_matches_equation_8(step):
    defense, state = dirichlet.Dirichlet(0.5), {}
    defense.start_epoch(step.network, 0, state)
    torch.manual_seed(1)
    positions = step.sample_item_positions(0.5)
    neighbors = state["neighbours"][step.gather_items(positions)]
    mixtures = encode_one_hot(step).index_fill(0, positions, 0)
    for position, items, weights in zip(
        positions, neighbors, dirichlet.sample_weights(neighbors).double(), strict=True
    ):
        mixtures[position, items[items != NO_ITEM]] = weights[items != NO_ITEM]
    assert len(positions) == round(len(step.examples.items) / 2)
    torch.manual_seed(1)
    assert_same_loss_and_gradients(step, defense.compute_loss(step), compute_dense_loss(step, mixtures))


def test_dirichlet_weights_follow_equation_7():
    torch.manual_seed(0)
    neighbors = torch.full((40_000, 50), NO_ITEM)
    neighbors[:, [0, 1, 25, 26, 27]] = 1
    weights = dirichlet.sample_weights(neighbors)[:, [0, 1, 25, 26, 27]]
    expected = torch.distributions.Dirichlet(torch.tensor([1, 1, 0.5, 0.5, 0.5]))
    torch.testing.assert_close(weights.sum(1), torch.ones(len(weights)))
    torch.testing.assert_close(weights.mean(0), expected.mean, atol=0.004, rtol=0)
    torch.testing.assert_close(weights.var(0), expected.variance, atol=0.002, rtol=0)


@pytest.mark.parametrize(("items", "min_similarity"), [(2, 0.5), (24, 0.5), (300, 0.5), (300, 0.85)])
def test_neighborhoods_contain_the_first_two_hops(items, min_similarity):
    embeddings = make_tiny_model(items=items).embeddings
    cosines = F.cosine_similarity(embeddings[:, None], embeddings, dim=2).fill_diagonal_(-2)
    neighborhoods = dirichlet.build_neighborhoods(embeddings, min_similarity).view(items, 2, -1).tolist()
    first_hop, second_hop = (
        [[other for other in row[hop] if other != NO_ITEM] for row in neighborhoods] for hop in (0, 1)
    )
    for item, row in enumerate(cosines):
        similar_items = set(
            (row >= min_similarity).nonzero()[:, 0].tolist() or row.topk(min(2, items - 1)).indices.tolist()
        )
        two_hop_items = {other for neighbor in first_hop[item] for other in first_hop[neighbor]} - {
            item,
            *first_hop[item],
        }
        for selected, allowed in ((first_hop[item], similar_items), (second_hop[item], two_hop_items)):
            assert set(selected) <= allowed
            assert len(selected) == len(set(selected)) == min(25, len(allowed))


def test_dirichlet_rebuilds_neighborhoods_every_ten_epochs():
    defense, state, rebuilt = dirichlet.Dirichlet(0.5), {"neighbours": None}, []
    for epoch in range(21):
        before = state["neighbours"]
        defense.start_epoch(make_tiny_model().network, epoch, state)
        rebuilt += [epoch] * (state["neighbours"] is not before)
    assert rebuilt == [0, 10, 20]


@pytest.mark.parametrize("constraint", [(0.6, None), (0.1, None), (0.5, 3)])
def test_shortlists_contain_only_legal_substitutes_up_to_shortlist_size(constraint):
    similarity = Similarity(make_tiny_model(items=60), *constraint)
    lists = similarity.list_substitutes(np.arange(60))
    for item, sampled_items in enumerate(consistency.sample_shortlists(similarity).tolist()):
        legal = set(lists[item].tolist()) or {item}
        assert set(sampled_items) <= legal
        assert len(set(sampled_items)) == min(len(legal), consistency.SHORTLIST_SIZE)


@pytest.mark.parametrize("min_similarity", [-1, 0.3])
@pytest.mark.parametrize(
    ("kinds", "expected_ops"),
    [(["append"], {INSERT}), (["delete"], {DELETE}), (["insert", "delete"], {INSERT, DELETE})],
)
@pytest.mark.parametrize("variant", ["sasrec", "oldest dropped"])
def test_sampled_insertions_and_deletions_are_legal(variant, kinds, expected_ops, min_similarity):
    torch.manual_seed(0)
    model, budget = make_tiny_model(variant), 3
    threat = Threat(kinds, Similarity(model, min_similarity), torch.arange(24, device=model.device) % 3 == 0)
    shortlists = consistency.sample_shortlists(threat.similarity, attacker_mask=threat.attacker_mask)
    histories = Histories.from_rows([[4], [7, 1], *ROWS, list(range(9))] * 30, torch.device("cpu"))
    edited = consistency.LengthEditSampler(model.network, threat, shortlists, budget).sample_edits(histories)
    tensors = edited.user_indices, edited.edits
    threat.validate_edits(
        model, EditedHistories(histories.to(model.device), *(t.to(model.device) for t in tensors)), budget
    )
    assert set(edited.edits[..., 0].flatten().tolist()) - {NO_EDIT} == expected_ops


def test_both_consistency_passes_use_the_same_dropout_masks():
    model, losses = make_tiny_model(), []
    network = Network(model.network.settings, len(model.items), dropout=0.3).to(model.device)
    network.load_state_dict(model.network.state_dict())
    examples = build_examples(Histories.from_rows(ROWS, torch.device("cpu")), network)
    for strength in (1, 1000):
        # No substitute is legal, so the two passes could differ only by dropout.
        defense = consistency.Consistency(model, TrainSpec(min_similarity=1, strength=strength), ignore_progress)
        defense.start_epoch(network, 0, {})
        torch.manual_seed(0)
        losses.append(defense.compute_loss(Step(network, examples, sample_candidates(network, None))))
    torch.testing.assert_close(*losses)


def test_consistency_loss_is_half_the_variance_of_the_score_change(step):
    clean, edited = step.compute_states(step.inputs), step.compute_states(step.inputs.flip(0))
    changes = (edited - clean) @ step.candidates.T
    torch.testing.assert_close(
        consistency.compute_consistency_loss(step, clean, edited), changes.var(1, correction=0).mean() / 2
    )


def test_a_sampled_softmax_counts_the_label_once(step):
    sampled_items = torch.tensor([11, 3, 15, 7, 0], device=step.candidate_items.device)
    sampled, scores = (
        Step(step.network, step.examples, sampled_items),
        step.compute_logits(step.compute_states(step.inputs)),
    )
    losses = []
    for row, label in zip(scores, step.examples.labels[:, 0].tolist(), strict=True):
        candidates = sampled_items.tolist() if label in sampled_items.tolist() else [label, *sampled_items.tolist()[1:]]
        losses.append(row[candidates].logsumexp(0) - row[label])
    torch.testing.assert_close(sampled.compute_loss(sampled.inputs), torch.stack(losses).mean())
