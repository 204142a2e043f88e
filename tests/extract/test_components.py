"""Compares losses, metrics and generators with naive implementations of their definitions."""

import math

import numpy as np
import pytest
import torch

from seqaudit.evaluation.ranking import NO_ITEM
from seqaudit.models.architectures import build_preset_settings
from seqaudit.models.histories import Histories
from seqaudit.operations.extract.distillation import DistillationTask, compute_hinge_loss, compute_listed_scores
from seqaudit.operations.extract.generators import (
    MixedGenerator,
    compute_debiasing_fraction,
    estimate_coverage_draws,
    plan_mixed_lengths,
)
from seqaudit.operations.extract.metrics import compute_agreement, compute_list_ndcg, compute_next_item_ndcg
from seqaudit.operations.extract.soap import Soap
from seqaudit.operations.extract.spec import ExtractSpec
from seqaudit.training.initialization import create_network
from tests.engine.tiny_models import make_tiny_model
from tests.extract.support import list_prefixes, make_query_log


def test_listed_scores_match_the_dense_product_and_pass_gradcheck():
    rng = torch.Generator().manual_seed(0)
    states, vectors = (torch.randn(rows, 3, generator=rng).double().requires_grad_() for rows in (5, 9))
    items = torch.randint(7, (5, 4), generator=rng)
    assert torch.allclose(compute_listed_scores(states, vectors, items), (states @ vectors.T).gather(1, items))
    assert torch.autograd.gradcheck(lambda *inputs: compute_listed_scores(*inputs, items), (states, vectors))


@pytest.mark.parametrize("arch", ["sasrec", "bert4rec", "narm", "locker"])
def test_the_listwise_loss_is_the_plackett_luce_likelihood(arch, monkeypatch):
    """The catalog is small enough that every item is a negative and long histories get padded lists."""
    monkeypatch.setattr("seqaudit.operations.extract.distillation._SCORE_SCALE", 1.0)
    model = make_tiny_model(items=12)
    query_log = make_query_log(model, [9, 4, 7], jump_probability=0)
    assert (query_log.lists == NO_ITEM).any()
    network, task = (
        create_network(build_preset_settings(arch, 8, 10, 2), 12, seed=0).eval(),
        DistillationTask(query_log, model.items, ExtractSpec()),
    )
    network.tokens.data *= 30
    batch, terms = task.create_batches(network, 0)[0], []
    for query in batch.queries.tolist():
        history = list_prefixes(query_log)[query]
        encoder_input = network.build_input(
            histories := Histories.from_rows([history], "cpu"),
            int(network.compute_layout(histories.lengths).total_lengths),
        )
        scores = network.tokens[:12] @ network.encoder(network.embed(encoder_input.tokens), encoder_input)[0][0, 0]
        scores = scores if network.score_bias is None else scores + network.score_bias
        remaining = set(range(12)) - set(history)
        for item in (item for item in query_log.lists[query].tolist() if item != NO_ITEM):
            terms.append(scores[sorted(remaining)].logsumexp(0) - scores[item])
            remaining.remove(item)
    expected, actual = sum(terms) / (6 * len(batch.queries)), task.compute_loss(network, batch)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)
    assert torch.allclose(*(torch.autograd.grad(loss, network.tokens)[0] for loss in (actual, expected)), atol=1e-4)


@pytest.mark.parametrize(("sequences", "training_count"), [(3, 3), (100, 98)])
def test_sequences_are_held_out_only_from_a_large_query_log(sequences, training_count):
    model = make_tiny_model()
    batches = DistillationTask(make_query_log(model, [4] * sequences), model.items, ExtractSpec()).create_batches(
        model.network, 0
    )
    assert sum(len(batch.queries) for batch in batches) == 4 * training_count


def test_hinge_loss_applies_the_margin_to_both_terms():
    listed, negatives = torch.tensor([[3.0, 2.8, 1.0]]), torch.tensor([[0.0, 9.0, 1.1]])
    is_valid, is_negative = torch.tensor([[True] * 3]), torch.tensor([[True, False, True]])
    assert compute_hinge_loss(listed, is_valid, negatives, is_negative).item() == pytest.approx(0.3 / 2 + 0.6 / 3)


def test_list_metrics_match_their_definitions():
    predicted, expected = torch.tensor([[1, 2, 3], [4, 5, NO_ITEM]]), torch.tensor([[3, 9, 1], [4, 6, NO_ITEM]])
    assert compute_agreement(predicted, expected, 1).tolist() == [0, 1]
    assert compute_agreement(predicted, expected, 3).tolist() == pytest.approx([2 / 3, 1 / 2])
    second_discount = 1 / math.log2(3)
    assert compute_list_ndcg(predicted, expected).tolist() == pytest.approx(
        [1.5 / (1.5 + second_discount), 1 / (1 + second_discount)]
    )
    assert compute_next_item_ndcg(predicted, torch.tensor([3, 6])).tolist() == [0.5, 0]


def test_the_coupon_collector_sum_matches_simulation_and_the_paper():
    rng, sample_counts = np.random.default_rng(0), []
    for _ in range(1000):
        first_seen = np.unique(rng.integers(200, size=2000), return_index=True)[1]
        sample_counts.append(np.sort(first_seen)[179] + 1)
    assert estimate_coverage_draws(200) == pytest.approx(
        np.mean(sample_counts), abs=3 * np.std(sample_counts) / math.sqrt(1000)
    )
    assert round(estimate_coverage_draws(54_542) / 50) == 2512
    assert compute_debiasing_fraction(54_542, 250_000) == pytest.approx(2512 / 5000, abs=1e-3)
    assert compute_debiasing_fraction(1_000_000, 250_000) == 0.6


@pytest.mark.parametrize(("jump_probability", "listed_fraction"), [(0, 1), (1, 6 / 200)])
def test_jump_probability_selects_between_the_latest_list_and_the_catalog(jump_probability, listed_fraction):
    query_log = make_query_log(make_tiny_model(items=200), [11] * 50, jump_probability=jump_probability)
    is_listed = (query_log.items.view(50, 11)[:, 1:, None] == query_log.lists.view(50, 11, 6)[:, :-1]).any(2)
    assert is_listed.double().mean().item() == pytest.approx(listed_fraction, abs=0.03 * jump_probability)


def test_mixed_generator_explores_first_and_then_favors_top_ranks():
    generator, lists = MixedGenerator(1000, torch.Generator().manual_seed(0)), torch.arange(100).expand(1000, -1)
    first, *_, last = (generator.choose_items(lists[:, :1], lists) for _ in range(80))
    assert (first >= 100).sum() > 350
    assert (last >= 100).sum() < 60
    assert (last < 10).sum() > 5 * ((last >= 90) & (last < 100)).sum()


@pytest.mark.parametrize(("queries", "max_length"), [(0, 5), (1, 200), (101, 1), (1003, 50)])
def test_sequence_lengths_sum_to_the_query_budget(queries, max_length):
    lengths = plan_mixed_lengths(queries, max_length).tolist()
    assert sum(lengths) == queries
    assert all(1 <= length <= max_length for length in lengths)


def test_soap_solves_an_ill_conditioned_problem_that_adam_does_not():
    rng = torch.Generator().manual_seed(0)
    mixing = torch.logspace(0, -2, 8)[:, None] * torch.linalg.qr(torch.randn(8, 8, generator=rng)).Q
    inputs, expected = torch.randn(64, 8, generator=rng) @ mixing, torch.randn(8, 20, generator=rng)

    def compute_final_error(create_optimizer):
        weight = torch.zeros(8, 20, requires_grad=True)
        optimizer = create_optimizer([{"params": [weight], "lr": 0.05}])
        for _ in range(200):
            optimizer.zero_grad()
            (inputs @ (weight - expected)).square().mean().backward()
            optimizer.step()
        return (weight - expected).norm().item()

    assert compute_final_error(lambda groups: Soap(groups, 8)) < compute_final_error(torch.optim.Adam) / 5
