"""Tests of the oracle, and that it is the attacker's only access to the target model."""

import pytest
import torch

import seqaudit
from seqaudit.core.errors import SeqauditError
from seqaudit.core.progress import ignore_progress
from seqaudit.evaluation.ranking import NO_ITEM
from seqaudit.models.item_map import ItemMap
from seqaudit.operations.attack.recommend import run_recommend
from seqaudit.operations.attack.spec import RecommendSpec
from seqaudit.operations.extract.attacker import Attacker, TrainingTimeBudget
from seqaudit.operations.extract.oracle import Oracle, ServingConfig
from seqaudit.operations.extract.spec import ExtractSpec
from tests.engine.tiny_models import ENCODER_VARIANTS, make_tiny_model
from tests.extract.support import FAST_SPEC, list_prefixes, make_query_log


@pytest.mark.parametrize("keep_seen", [False, True])
@pytest.mark.parametrize("variant", ENCODER_VARIANTS)
def test_each_response_equals_the_models_top_k_list(variant, keep_seen):
    model = make_tiny_model(variant, max_len=14)
    query_log = make_query_log(model, [1, 26, 13] + [12] * 12, keep_seen=keep_seen)
    assert len(query_log) == 184
    specs = [
        RecommendSpec(sequence=model.items.get_ids(history), k=6, keep_seen=keep_seen)
        for history in list_prefixes(query_log)[:60]
    ]
    for recommendation, response in zip(
        run_recommend(model, specs, specs[0]), query_log.lists[:60].tolist(), strict=True
    ):
        expected = recommendation.items
        assert response == model.items.get_indices(expected) + [NO_ITEM] * (6 - len(expected))


@pytest.mark.parametrize("variant", ["sasrec", "bert4rec", "hstu time"])
def test_each_response_equals_the_guarded_list(variant):
    model = make_tiny_model(variant)
    query_log = make_query_log(model, [1, 13, 4], guard_depth=2, event_interval=60.0)
    for history, response in zip(list_prefixes(query_log), query_log.lists.tolist(), strict=True):
        times = {"timestamps": range(0, 60 * len(history), 60), "query_timestamp": 60 * len(history)}
        expected = seqaudit.recommend(model, model.items.get_ids(history), k=6, guard_depth=2, **times).items
        assert response == model.items.get_indices(expected)


def test_oracle_counts_queries_and_enforces_the_budget():
    oracle = Oracle(make_tiny_model(), ServingConfig(24, 5), budget=5, seed=0)
    append_items = oracle.open_sessions()
    append_items(torch.tensor([1, 2, 3]))
    append_items(torch.tensor([4, 5]))
    assert oracle.query_count == 5
    with pytest.raises(SeqauditError, match="exceeded the query budget"):
        append_items(torch.tensor([6]))


def test_replaced_entries_are_distinct_unseen_items():
    model = make_tiny_model(items=300)
    query_log, replaced_count = make_query_log(model, [8] * 25, list_length=20, replaced_share=0.25), 0
    for history, response in zip(list_prefixes(query_log), query_log.lists.tolist(), strict=True):
        original_list = model.items.get_indices(seqaudit.recommend(model, model.items.get_ids(history), k=20).items)
        injected = {item for item, expected in zip(response, original_list, strict=True) if item != expected}
        assert len(set(response)) == 20
        assert not injected & {*original_list, *history}
        replaced_count += len(injected)
    assert replaced_count / query_log.lists.numel() == pytest.approx(0.25, abs=0.02)


class ReplayOracle:
    """An oracle without a model, which replays recorded responses and asserts that the queries are the same."""

    def __init__(self, serving_config, budget, exchanges):
        self.serving_config, self.budget, self.query_count, self.exchanges = serving_config, budget, 0, list(exchanges)

    def open_sessions(self):
        def append_items(items):
            expected_items, response = self.exchanges.pop(0)
            assert items.tolist() == expected_items
            return torch.tensor(response)

        return append_items


@pytest.mark.parametrize("generator", ["mixed", "autoregressive", "random"])
def test_surrogate_depends_only_on_the_oracles_responses(model, log, monkeypatch, generator):
    exchanges, open_sessions = [], Oracle.open_sessions

    def open_recorded_sessions(oracle):
        def append_items(items, query_oracle=open_sessions(oracle)):  # noqa: B008
            lists = query_oracle(items)
            exchanges.append((items.tolist(), lists.tolist()))
            return lists

        return append_items

    monkeypatch.setattr(Oracle, "open_sessions", open_recorded_sessions)
    monkeypatch.setattr("seqaudit.operations.extract.attacker._MIN_ROUND_QUERIES", 100)
    fields = FAST_SPEC | {"queries": 403, "generator": generator, "length": 9}
    extraction = seqaudit.extract(model, log, **fields).extraction
    assert [point.queries for point in extraction.curve] == [100, 403]
    assert sum(len(lists) for _, lists in exchanges) == extraction.queries == 403
    assert {type(item) for _, lists in exchanges for row in lists for item in row} == {int}

    def hash_replayed_surrogate(exchanges):
        replay_oracle, catalog = (
            ReplayOracle(ServingConfig(len(model.items), 20), 403, exchanges),
            ItemMap(model.items.ids),
        )
        attacker = Attacker(replay_oracle, catalog, ExtractSpec(**fields), length=9, width=16, progress=ignore_progress)
        *_, last_round = attacker.run_rounds(model.device, TrainingTimeBudget(None))
        assert not replay_oracle.exchanges
        return last_round.surrogate.summary.sha256

    # The recorded responses alone reproduce the weights bit for bit, and changing one list changes the weights.
    assert hash_replayed_surrogate(exchanges) == extraction.copy_model.sha256
    exchanges[-1][1][0].reverse()
    assert hash_replayed_surrogate(exchanges) != extraction.copy_model.sha256
