"""The guard and the later moment, compared with naive brute force on seeded random cases."""

import json
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import seqaudit
from seqaudit.attacks.batch import AttackConfig
from seqaudit.attacks.examples import AttackRunResult
from seqaudit.attacks.methods import guarded
from seqaudit.attacks.payload_runner import PayloadRunner
from seqaudit.attacks.runner import AttackRunner
from seqaudit.attacks.sampling import add_targets, build_single_goal_batch
from seqaudit.attacks.similarity import Similarity
from seqaudit.attacks.threat import Threat
from seqaudit.attacks.universal import UserSplit, run_universal_attacks
from seqaudit.cli.main import main
from seqaudit.core.progress import ignore_progress
from seqaudit.core.specs import ThreatSpec
from seqaudit.evaluation import batch as batch_module
from seqaudit.evaluation.guard import compute_certified_ranks
from seqaudit.evaluation.ranking import HIDDEN_RANK, NO_ITEM, Ranker, compute_ndcg
from seqaudit.models.histories import wrap_unedited
from tests.checkpoints.custom import ONNX_SETTINGS, SIGNATURE, PoolingModel, build_onnx_graph, save_graph
from tests.engine.tiny_models import ENCODER_VARIANTS, make_random_sequences, make_random_timestamps, make_tiny_model
from tests.oracle import Event, GuardedOracle, TimedOracle

pytestmark = pytest.mark.usefixtures("minimal_negative_items")

FREE_APPEND = {"edits": ["append"], "min_similarity": -1}


class CoarseModel(PoolingModel):
    """Rounds its scores, so that many items tie, and masks items depending on the newest one."""

    def forward(self, ids):
        scores = super().forward(ids)
        scores = (scores / scores.std(1, keepdim=True) * 1.5).round()
        return scores.masked_fill((ids[:, -1:] + torch.arange(scores.shape[1])) % 5 == 0, -torch.inf)


def make_coarse_model():
    module = CoarseModel(20)
    return seqaudit.from_module(module, embedding=module.embedding, items=range(1, 21), **SIGNATURE)


def add_timestamps(history, seed):
    *timestamps, query_timestamp = make_random_timestamps(len(history) + 1, seed)
    return [Event(item, timestamp, query_timestamp) for item, timestamp in zip(history, timestamps, strict=True)]


class AttackCase:
    """Users with a highly ranked item to demote and two targets, under one threat."""

    def __init__(self, model, lengths, seed=0, moment="immediate", **fields):
        spec = ThreatSpec(**{"k": 5, "guard_depth": 1, "method": "exact", **fields})
        self.oracle = (TimedOracle if model.uses_timestamps else GuardedOracle)(
            model, moment=moment, **spec.model_dump(include=set(GuardedOracle.__dataclass_fields__))
        )
        threat = Threat.from_spec(model, spec, Similarity(model, spec.min_similarity, spec.nearest))
        self.runner = AttackRunner(model, spec, threat, ignore_progress, spec.k).with_moment(moment)
        self.model, self.spec, self.histories = model, spec, make_random_sequences(model, lengths, seed)
        if model.uses_timestamps:
            self.histories = [add_timestamps(history, user) for user, history in enumerate(self.histories)]
        served_lists = [self.oracle.list_served_items(history, [history])[0] for history in self.histories]
        rows = [model.items.get_indices(history) for history in self.histories]
        items = model.items.get_indices([served[(user + seed) % 3] for user, served in enumerate(served_lists)])
        keys = torch.arange(len(rows), device=model.device)
        histories = self.oracle.build_histories(self.histories)
        batch = build_single_goal_batch(self.runner, histories, keys, keys.new_tensor(items), rows)
        self.batch = add_targets(batch, random.Random(seed).sample(range(len(model.items)), 2))

    def get_sampled_ids(self, user):
        sampled = self.batch.sampled_items
        return None if sampled is None else self.model.items.get_ids(sampled[user][sampled[user] != NO_ITEM].tolist())

    def iterate_goals(self):
        for user, history in enumerate(self.histories):
            for goal, item in enumerate(self.model.items.get_ids(self.batch.ranked_items[user].tolist())):
                yield user, goal, history, item

    def run_attack(self, budget=1, method="exact"):
        config = AttackConfig(method, budget)
        clean, outcomes = self.runner.run(self.batch, [config])
        return AttackRunResult(self.model.items, config, clean, outcomes[config])

    def assert_replays(self, result):
        for user, goal, history, item in self.iterate_goals():
            example = result.build_example(user, goal, history)
            edits = [(edit.op, edit.position, edit.new) for edit in example["edits"]]
            assert set(edits) <= set(self.oracle.list_single_edits(history, item))
            versions = [history, self.oracle.apply_edits(history, edits)]
            ranks = self.oracle.compute_ranks(history, versions, item, self.get_sampled_ids(user))
            assert [example["clean_rank"] or np.inf, example["attacked_rank"] or np.inf] == ranks
            served_lists = self.oracle.list_served_items(history, versions)
            if self.spec.guard_depth:  # an unguarded list has its ties in any order
                assert [example["top_before"], example["top_after"]] == [items[: self.spec.k] for items in served_lists]

    def assert_exact(self, budget=1):
        result, miss_rank = self.run_attack(budget), self.spec.k + 1
        self.assert_replays(result)
        for user, goal, history, item in self.iterate_goals():
            expected = self.oracle.find_extreme_rank(history, item, budget, goal > 0, self.get_sampled_ids(user))
            assert min(result.outcome.ranks[user, goal], miss_rank) == min(expected, miss_rank)
        assert result.outcome.exact.all()
        return result

    def compute_certified_ranks(self):
        ranks = self.runner.with_guard_depth(0).compute_clean_ranks(self.batch, self.batch.ranked_items[:, 0])
        return compute_certified_ranks(ranks.cpu().numpy(), self.spec.guard_depth)


@pytest.fixture(autouse=True)
def few_sampled_items(monkeypatch):
    """Otherwise the sampled items would cover a tiny catalog."""
    monkeypatch.setattr(batch_module, "SAMPLED_ITEM_COUNT", 9)


def sample_serving_fields(model, rng):
    fields = rng.choice([{}, {"keep_seen": True}, {"serving_filter": True}])
    fields["protocol"] = rng.choice(["full", "full", "sampled"])
    if rng.random() < 0.3:
        fields["eligible_items"] = rng.sample(list(model.items.ids), 16)
    return fields


def select_model(seed):
    variants = list(ENCODER_VARIANTS)
    if seed % 4 < 2:
        return make_tiny_model("hstu time") if seed % 4 else make_coarse_model()
    return make_tiny_model(variants[(seed // 4 * 2 + seed % 2) % len(variants)])


@pytest.mark.parametrize("seed", range(32))
def test_exact_attacks_match_brute_force(seed):
    rng, model = random.Random(seed), select_model(seed)
    edits = rng.choice([["substitute"], ["insert"], ["delete"], ["append"], ["substitute", "append", "delete"]])
    moment = rng.choice(["immediate", "later"])
    depth = rng.choice([1, 1, 2, 3] + [0] * (moment == "later"))
    fields = sample_serving_fields(model, rng)
    AttackCase(model, [1, 2, 4, 7], seed, moment, edits=edits, nearest=3, guard_depth=depth, **fields).assert_exact()


@pytest.mark.parametrize("seed", range(6))
def test_exact_attacks_of_two_edits_match_brute_force(seed):
    rng, model = random.Random(seed), select_model(seed)
    fields = {"edits": ["substitute", "insert", "delete"], "nearest": 1, **sample_serving_fields(model, rng)}
    moment = ["immediate", "later"][seed // 3]
    AttackCase(model, [1, 3], seed, moment, guard_depth=seed % 3, **fields).assert_exact(2)


@pytest.mark.parametrize("seed", range(12))
def test_certificate_bounds_the_exact_free_append(seed):
    rng, model = random.Random(seed), select_model(seed)
    budget = 1 + (seed % 5 == 0)
    fields = FREE_APPEND | sample_serving_fields(model, rng) | {"guard_depth": budget + seed % 3 * (seed % 2), "k": 8}
    case = AttackCase(model, [1, 6] if budget > 1 else [1, 2, 3, 6], seed, **fields)
    assert (case.assert_exact(budget).outcome.ranks[:, 0] <= case.compute_certified_ranks()).all()


def test_attacks_on_an_onnx_graph(tmp_path):
    items_path, graph_path = tmp_path / "items.txt", save_graph(build_onnx_graph(PoolingModel(20)), tmp_path)
    items_path.write_text("".join(f"{item}\n" for item in range(1, 21)))
    model = seqaudit.load_model(graph_path, items=items_path, settings=ONNX_SETTINGS)
    case = AttackCase(model, [1, 3], edits=["substitute", "append"], min_similarity=-1, queries=10)
    case.assert_exact()
    case.assert_replays(case.run_attack(2, "search"))


def test_certificate_is_tight_and_does_not_cover_more_appends_or_the_later_moment():
    def compute_rank_excess(budget, moment):
        case = AttackCase(make_tiny_model(), [2, 3, 4] * 3, moment=moment, k=8, **FREE_APPEND)
        return (case.run_attack(budget).outcome.ranks[:, 0] - case.compute_certified_ranks()).max()

    assert compute_rank_excess(1, "immediate") == 0
    assert compute_rank_excess(2, "immediate") > 0
    assert compute_rank_excess(1, "later") > 0


@pytest.mark.parametrize("method", ["paper", "simalter", "random", "search"])
@pytest.mark.parametrize("moment", ["immediate", "later"])
def test_heuristic_attacks_replay_through_the_guard(method, moment):
    fields = {"edits": ["substitute", "insert", "delete"], "min_similarity": 0, "queries": 20, "guard_depth": 2}
    case = AttackCase(make_tiny_model(), [1, 2, 4, 7], moment=moment, **fields)
    result = case.run_attack(2, method)
    case.assert_replays(result)
    assert (result.outcome.ranks != result.clean.ranks).any()


@pytest.mark.parametrize("moment", ["immediate", "later"])
def test_search_against_the_guard_is_stronger_than_a_replayed_unguarded_search(moment):
    fields = {"edits": ["substitute"], "min_similarity": -1, "queries": 30, "k": 10}
    case = AttackCase(make_tiny_model(items=100), [5] * 16, moment=moment, **fields)
    adapted = case.run_attack(1, "search").outcome.ranks[:, 0]
    case.runner = case.runner.with_guard_depth(0)
    unguarded = case.run_attack(1, "search")
    replayed = [
        case.oracle.compute_ranks(history, [unguarded.build_example(user, 0, history)["polluted"]], item)[0]
        for user, goal, history, item in case.iterate_goals()
        if goal == 0
    ]
    assert compute_ndcg(adapted, 10).sum() < compute_ndcg(np.array(replayed), 10).sum()


def test_enumeration_stops_at_the_certificate(monkeypatch):
    case = AttackCase(make_tiny_model(items=500), [3, 4, 5], k=10, **FREE_APPEND)
    case.batch, encode_edited, row_counts = add_targets(case.batch, []), case.model.encode_edited, []

    def count_rows(edited, clean):
        row_counts.append(len(edited))
        return encode_edited(edited, clean)

    monkeypatch.setattr(case.model, "encode_edited", count_rows)
    assert (case.run_attack().outcome.ranks[:, 0] == case.compute_certified_ranks()).all()
    assert sum(row_counts) < 200
    assert case.run_attack(1, "search").outcome.exact.all()


def test_selected_edits_do_not_depend_on_the_chunk_size(monkeypatch):
    case = AttackCase(make_tiny_model(), [2, 4, 7], edits=["substitute", "append"], nearest=3)
    expected = case.run_attack(2).outcome.edits
    monkeypatch.setattr(guarded, "get_encode_chunk_size", lambda _: 70)
    np.testing.assert_array_equal(case.run_attack(2).outcome.edits, expected)


@pytest.mark.parametrize("seed", range(6))
def test_universal_payloads_match_brute_force(seed):
    model, moment, k = select_model(seed), ["immediate", "later"][seed // 3], 6
    fields = sample_serving_fields(model, random.Random(seed))
    case = AttackCase(model, [1, 2, 4, 7] * 2, seed, moment, k=k, **fields)
    split, priority = UserSplit.from_batch(case.batch), np.arange(len(model.items))
    (result,) = run_universal_attacks(
        PayloadRunner(case.runner), split, np.ones((4, 3), bool), priority, [AttackConfig("exact", 1)]
    )
    # A ranked item in the payload is not hidden, which differs from the oracle's serving_filter.
    oracle = replace(case.oracle, serving_filter=False)

    def compute_ranks(users, goal, payload):
        ranks = []
        for user in users:
            history, item = case.histories[user], model.items.ids[case.batch.ranked_items[user, goal]]
            position = len(history) - (moment == "later")
            polluted = oracle.apply_edits(history, [("insert", position, new) for new in payload])
            rank = oracle.compute_ranks(history, [polluted], item, case.get_sampled_ids(user), payload)[0]
            ranks.append(HIDDEN_RANK if case.spec.serving_filter and item in history else min(rank, HIDDEN_RANK))
        return np.array(ranks)

    for goal, sign in enumerate([-1, 1]):
        payload, target = result.get_payload(goal), model.items.ids[case.batch.ranked_items[0, goal]]
        np.testing.assert_array_equal(result.outcome.ranks[:, goal], compute_ranks(range(4), goal, payload))
        gains = {
            item: sign * compute_ndcg(compute_ranks(range(4, 8), goal, [item]), k).sum()
            for item in model.items.ids
            if not goal or item != target
        }
        assert gains[payload[0]] == pytest.approx(max(gains.values()))
    if moment == "immediate":
        assert (result.outcome.ranks[:, 0] <= case.compute_certified_ranks()[:4]).all()


@pytest.mark.parametrize("guard_depth", [0, 2])
def test_ranks_of_top_items_count_ties(guard_depth):
    model, k = make_coarse_model(), 4
    histories, oracle = make_random_sequences(model, [1, 2, 3, 5]), GuardedOracle(model, guard_depth=guard_depth)
    clean = wrap_unedited(oracle.build_histories(histories))
    result = Ranker(model, guard_depth=guard_depth).rank_top_items(None, clean, k)
    for history, top, ranks in zip(histories, result.top.tolist(), result.ranks.tolist(), strict=True):
        hits = {model.items.ids[item]: rank for item, rank in zip(top, ranks, strict=True) if rank <= k}
        all_ranks = {item: oracle.compute_ranks(history, [history], item)[0] for item in model.items.ids}
        assert hits == {item: rank for item, rank in all_ranks.items() if rank <= k and item not in history}


def test_ranks_beyond_the_top_of_a_larger_catalog():
    case = AttackCase(make_tiny_model(items=400), [1, 3, 7], guard_depth=2)
    case.batch = add_targets(case.batch, range(0, 400, 80))
    result = case.run_attack(1, "random")
    case.assert_replays(result)
    assert result.clean.ranks.max() > 300


@pytest.mark.parametrize(("variant", "pass_count"), [("sasrec", 1), ("narm", 1), ("bert4rec", 3)])
def test_causal_models_encode_all_rankings_in_one_pass(variant, pass_count):
    model, calls = make_tiny_model(variant), []
    with model.network.encoder.register_forward_hook(lambda *_: calls.append(None)):
        seqaudit.recommend(model, ["i1", "i2", "i3", "i4"], guard_depth=2)
    assert len(calls) == pass_count


@pytest.mark.parametrize("variant", ENCODER_VARIANTS)
def test_recommend_equals_interleave_rankings(variant):
    model = make_tiny_model(variant)
    for history in make_random_sequences(model, [1, 2, 5, 6]):
        prefixes = [history[: len(history) - count] for count in range(min(3, len(history)))]
        rankings = [seqaudit.recommend(model, prefix, k=24, keep_seen=True).items for prefix in prefixes]
        recommendation = seqaudit.recommend(model, history, k=30, guard_depth=2)
        assert recommendation.items == seqaudit.interleave_rankings(rankings, exclude=history)
        assert recommendation.scores == pytest.approx(1 / np.arange(1, 25 - len(set(history))))


def test_interleave_rankings():
    assert seqaudit.interleave_rankings([[1, 2, 3, 4], [2, 5], [None]]) == [1, 2, None, 5, 3, 4]
    assert seqaudit.interleave_rankings(iter([iter([9, 1, 2]), [3, 4]]), 3, exclude={9}) == [1, 3, 2]
    assert seqaudit.interleave_rankings([]) == []
    with pytest.raises(seqaudit.InputError, match="not a string"):
        seqaudit.interleave_rankings(["42", "7"])
    with pytest.raises(seqaudit.InputError, match="at least 0"):
        seqaudit.interleave_rankings([[1]], -1)
    code = "import sys, seqaudit; seqaudit.interleave_rankings([[1]]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_command_line(tmp_path, capsys):
    model, path, history = make_tiny_model(), tmp_path / "model.safetensors", ["i1", "i2", "i3"]
    seqaudit.save_model(model, path)
    arguments = [str(path), "--sequence", ",".join(history), "--guard-depth", "1", "--json"]
    assert main(["recommend", *arguments]) == 0
    assert json.loads(capsys.readouterr().out)["items"] == seqaudit.recommend(model, history, guard_depth=1).items
    assert main(["attack", *arguments, "--edits", "append", "--moment", "later", "--min-similarity", "-1"]) == 0
    assert [edit["position"] for edit in json.loads(capsys.readouterr().out)["edits"]] == [2]


@pytest.mark.parametrize("guard_depth", [-1, 11, 0.5])
def test_invalid_guard_depth_is_rejected(guard_depth):
    for operation in seqaudit.recommend, seqaudit.attack:
        with pytest.raises(seqaudit.InputError, match="guard_depth"):
            operation(make_tiny_model(), ["i1"], guard_depth=guard_depth)
