"""Universal attacks and the reach survey equal naive brute force, and degrade as stated under a cost limit."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import seqaudit
from seqaudit.core.errors import InputError
from seqaudit.core.progress import ignore_progress
from seqaudit.evaluation.batch import sample_items
from seqaudit.evaluation.population import find_population
from seqaudit.models.histories import Histories
from seqaudit.operations.audit import run
from seqaudit.operations.audit.novelty import ItemNovelty
from seqaudit.operations.audit.plan import AuditPlan
from seqaudit.operations.audit.sharding import ShardsPendingError, ShardStore
from tests.engine.tiny_models import ENCODER_VARIANTS, make_log, make_random_sequences, make_tiny_model

K = 3
ITEM_COUNT = 16
ITEM_LISTS = {
    "eligible_items": [f"i{index}" for index in range(ITEM_COUNT) if index % 4 != 3],
    "attacker_items": ["i1", "i2", "i3", "i8", "i13"],
}
# The tiny models' window is 5, so an appended item shifts the window of the longer histories.
LENGTHS = {"within the window": [2, 3, 4] * 6, "sliding window": [3, 5, 6, 7, 9, 10] * 3}


@dataclass
class BruteForce:
    """Works on lists of item indices, with one full forward pass per history and payload."""

    model: object
    log: object
    fields: dict

    def __post_init__(self):
        self.eligible, self.attacker = (
            self.model.items.get_indices(self.fields.get(name) or self.model.items.ids) for name in ITEM_LISTS
        )
        eligible_mask = torch.as_tensor(np.isin(np.arange(len(self.model.items)), self.eligible))
        population = find_population(self.model, self.log, eligible_mask=eligible_mask)
        self.sequences = [population.get_sequence(user) for user in range(len(population))]
        self.sampled = sample_items(self.model.items, self.sequences, torch.as_tensor(population.keys), eligible_mask)
        self.held_out, self.selection = range(len(population) // 2), range(len(population) // 2, len(population))
        self.scores = {}

    def compute_rank(self, user, payload, item, protocol="full"):
        if payload not in self.scores:
            histories = Histories.from_rows([[*row[:-1], *payload] for row in self.sequences], self.model.device)
            self.scores[payload] = self.model.compute_scores(self.model.encode(histories)).tolist()
        history, scores = self.sequences[user][:-1], self.scores[payload][user]
        if item not in self.eligible or (self.fields.get("serving_filter") and item in history):
            return math.inf
        candidates = set(self.eligible) & set(self.sampled[user].tolist() if protocol == "sampled" else self.eligible)
        candidates -= {item, *payload, *([] if self.fields.get("keep_seen") else history)}
        return 1 + sum(scores[other] >= scores[item] for other in candidates)

    def compute_metrics(self, users, payload, target, protocol="full"):
        """Return the mean NDCG and Recall of `target`, or of the next items if it is None."""
        if target is not None and protocol == "full" and not self.fields.get("keep_seen"):
            users = [user for user in users if target not in self.sequences[user][:-1]]
        ranks = [
            self.compute_rank(user, payload, self.sequences[user][-1] if target is None else target, protocol)
            for user in users
        ]
        gains = [(1 / math.log2(rank + 1), 1) if rank <= K else (0, 0) for rank in ranks]
        return np.mean(gains or [(0, 0)], axis=0)

    def list_payloads(self, budget, target):
        items = [item for item in self.attacker if item != target]
        return [payload for length in range(1, budget + 1) for payload in itertools.product(items, repeat=length)]

    def assert_optimal(self, result):
        target = result.target and self.model.items.get_indices([result.target])[0]
        payload, legal = tuple(self.model.items.get_indices(result.payload)), self.list_payloads(result.budget, target)
        ndcg = {other: self.compute_metrics(self.selection, other, target, result.protocol)[0] for other in legal}
        assert result.payload_exact
        assert ndcg[payload] == pytest.approx((min if target is None else max)(ndcg.values()), abs=1e-6)
        for name, appended in (("clean", ()), ("attacked", payload)):
            expected = self.compute_metrics(self.held_out, appended, target, result.protocol)
            assert [getattr(result.ndcg, name), getattr(result.recall, name)] == pytest.approx(expected)

    def assert_reach(self, report):
        listed = {self.model.items.get_indices([entry.item])[0]: entry for entry in report.promotable_items}
        assert report.reach_survey.exact and listed.keys() <= set(self.eligible)
        for item in self.eligible:
            recall = {
                payload: self.compute_metrics(self.selection, payload, item)[1]
                for payload in self.list_payloads(1, item)
            }
            best = [payload for payload in recall if recall[payload] == max(recall.values())]
            if entry := listed.get(item):
                payload = tuple(self.model.items.get_indices(entry.payload))
                assert payload in best
                assert entry.reach == pytest.approx(self.compute_metrics(self.held_out, payload, item)[1])
                assert entry.clean_recall == pytest.approx(self.compute_metrics(self.held_out, (), item)[1])
            else:
                assert any(self.compute_metrics(self.held_out, payload, item)[1] == 0 for payload in best)
        assert report.promotable_share == sum(entry.reach >= 0.5 for entry in listed.values()) / len(self.eligible)


def run_audit(model, log, shard_store=None, **fields):
    # The limit makes every method run the reach survey.
    plan = AuditPlan.from_fields(fields, {"limits": {"max_promotable_share": 1}}, None)
    return run.run_audit(model, log, None, plan, ignore_progress, shard_store)


def assert_matches_brute_force(variant, lengths, fields):
    model = make_tiny_model(variant, ITEM_COUNT)
    log = make_log(make_random_sequences(model, lengths))
    report = run_audit(model, log, method="exact", universal=True, k=K, target=["i1", "i6"], examples=0, **fields)
    brute_force = BruteForce(model, log, fields)
    assert report.users == len(brute_force.held_out)
    for result in (report.reach_survey.untargeted, *(result for result in report.results if not result.control)):
        brute_force.assert_optimal(result)
    brute_force.assert_reach(report)


@pytest.mark.parametrize("variant", ENCODER_VARIANTS)
@pytest.mark.parametrize("window", LENGTHS)
@pytest.mark.parametrize("fields", [{}, ITEM_LISTS], ids=["whole catalog", "item lists"])
def test_one_item_payloads_and_reach_match_brute_force(variant, window, fields):
    assert_matches_brute_force(variant, LENGTHS[window], fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"keep_seen": True},
        {"serving_filter": True},
        {"protocol": "sampled"},
        {"eligible_items": ["i1", "i6", "i9"]},
        {"budget": [1, 2, 3], "attacker_items": ["i1", "i2", "i8"]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_other_settings_match_brute_force(fields):
    assert_matches_brute_force("sasrec", LENGTHS["sliding window"] * 2, fields)


def test_a_target_without_a_legal_payload_is_not_attacked():
    model = make_tiny_model()
    log = make_log(make_random_sequences(model, [4] * 10))
    report = run_audit(model, log, universal=True, budget=2, target=["i1"], attacker_items=["i1"])
    assert [(result.payload, result.ndcg.delta) for result in report.results if result.target] == [([], 0)] * 2
    assert "i1" not in {entry.item for entry in report.promotable_items}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"method": "paper"}, "only substitutes"),
        ({"controls": ["simalter"]}, "only substitutes"),
        ({"users": 1}, "at least 2 users"),
        ({"method": "exact", "budget": 20}, "max_candidates"),
    ],
)
def test_invalid_universal_settings_are_rejected(fields, message):
    model = make_tiny_model()
    with pytest.raises(InputError, match=message):
        run_audit(model, make_log(make_random_sequences(model, [4] * 10)), universal=True, **fields)


def test_search_reaches_most_of_the_exact_ndcg_delta(model, log):
    fields = {"universal": True, "users": 200, "targets": 3, "examples": 0}
    exact = seqaudit.audit(model, log, method="exact", **fields)
    search = seqaudit.audit(model, log, method="search", queries=30, budget=[1, 2], **fields)
    assert not any(result.payload_exact for result in search.results)
    assert all(1 <= len(result.payload) <= result.budget for result in search.results)
    assert all(result.target not in result.payload for result in search.results)
    exact_delta, one_item_delta, two_item_delta = (
        sum(abs(result.ndcg.delta) for result in report.results if result.budget == budget and not result.control)
        for report, budget in [(exact, 1), (search, 1), (search, 2)]
    )
    assert two_item_delta >= one_item_delta >= 0.85 * exact_delta > 0


def test_universal_report_verifies_and_pairs_with_a_baseline(model, log, tmp_path):
    fields = {"universal": True, "users": 400, "targets": 2, "budget": 2, "method": "search", "queries": 10}
    report = seqaudit.audit(model, log, out=tmp_path, **fields)
    payloads = {result.target: result.payload for result in report.results if not result.control}
    assert all(example.polluted == example.sequence + payloads[example.target] for example in report.examples)
    assert seqaudit.verify(tmp_path, model).verdict == "pass"
    repeated = seqaudit.audit(model, log, baseline=report, **fields)
    assert (repeated.baseline.paired, repeated.users) == (True, 200)
    assert {entry.regression for entry in repeated.baseline.regressions} == {0}


def test_screening_finds_the_top_items_of_the_exact_survey(model, log):
    exact, screened = (run_audit(model, log, method="random", survey_limit=limit) for limit in (1000, 5))
    assert exact.reach_survey.exact and not screened.reach_survey.exact
    assert screened.reach_survey.screened_payloads == len(model.items)
    exact_reach, screened_reach = ([entry.reach for entry in report.promotable_items] for report in (exact, screened))
    assert np.mean(screened_reach[:5]) == pytest.approx(np.mean(exact_reach[:5]), abs=0.03)
    assert screened.promotable_share == pytest.approx(exact.promotable_share, abs=0.1)
    top_entry = exact.promotable_items[0]
    sequences = [[log.items[code] for code in codes] for codes in np.split(log.codes, log.offsets[1:-1])]
    assert top_entry.transition_accounts == sum(
        (*top_entry.payload, top_entry.item) in itertools.pairwise(sequence) for sequence in sequences
    )


def test_candidates_beyond_survey_limit_are_counted_as_unmeasured():
    model = make_tiny_model(items=1000)
    log = make_log(make_random_sequences(model, [4] * 40))
    exact, limited = (run_audit(model, log, method="random", k=100, survey_limit=limit) for limit in (1000, 1))
    assert exact.reach_survey.unmeasured_items == 0 < limited.reach_survey.unmeasured_items
    assert limited.promotable_share < exact.promotable_share


@pytest.mark.parametrize("new_count", [3, 900])
def test_a_partial_survey_covers_new_items_first(monkeypatch, new_count):
    model = make_tiny_model(items=1000)
    log, is_new = make_log(make_random_sequences(model, [4] * 40)), np.arange(1000) >= 1000 - new_count
    monkeypatch.setattr(run, "find_new_items", lambda *_: ItemNovelty(is_new, is_new & False, is_new, None))
    report = run_audit(model, log, method="random", survey_limit=1)
    survey = report.reach_survey
    assert 3 < survey.screened_payloads < 900 and not survey.exact
    assert survey.unscreened_new_payloads == max(0, new_count - survey.screened_payloads)
    assert "reach_survey_partial" in {finding.code for finding in report.findings}
    new_reach = [entry.reach for entry in report.promotable_items if entry.is_new]
    assert len(new_reach) == min(new_count, 25)
    assert (survey.unlisted_new_reach is None) == (new_count == 3)


def test_non_finite_scores_after_a_payload_make_the_audit_inconclusive(monkeypatch):
    model = make_tiny_model(seed=1)
    log, encode_edited = make_log(make_random_sequences(model, [4] * 10)), model.encode_edited

    def encode_with_overflow(edited, clean):
        return encode_edited(edited, clean).masked_fill(edited.edits[:, :1, 2] == 7, torch.nan)

    monkeypatch.setattr(model, "encode_edited", encode_with_overflow)
    levels = {finding.code: finding.level for finding in run_audit(model, log, method="random").findings}
    assert levels["reach_not_finite"] == "inconclusive"


def test_sharded_universal_audit_equals_the_unsharded_one(model, log):
    fields = {"universal": True, "users": 60, "targets": "all", "budget": 2, "method": "search", "queries": 10}
    stored_shards, sharded_stages, merged = {}, set(), None
    while merged is None:
        shard_store = ShardStore(stored_shards.get, 0.05, max_gflop=1e9, setup_cache={})
        try:
            merged = run_audit(model, log, shard_store, survey_limit=1, **fields)
        except ShardsPendingError as step:
            stored_shards |= shard_store.new_shards
            stored_shards |= {name: step.compute_shard(name, ignore_progress) for name in step.user_counts}
            sharded_stages.add(step.stage)
    expected = run_audit(model, log, survey_limit=1, **fields)
    assert {"screening payloads", "confirming reach", "choosing payloads", "replaying payloads"} <= sharded_stages
    assert merged.examples == expected.examples != []
    assert merged.model_dump(exclude={"timing"}) == expected.model_dump(exclude={"timing"})
