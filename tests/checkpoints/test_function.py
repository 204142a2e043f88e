"""Python functions wrapped by from_function, which return scores or top-k lists."""

import itertools

import numpy as np
import pytest
import torch

import seqaudit
from seqaudit.core.specs import COOCCURRENCE_NEAREST
from tests.checkpoints.custom import PoolingModel, compute_module_scores, write_sequential_log
from tests.checkpoints.synthetic import HISTORIES, IDS, MAX_LEN, compute_scores
from tests.oracle import Oracle

MODULE, LARGE_MODULE = PoolingModel(), PoolingModel(200, 32)
THREAT = {"edits": ["substitute", "insert", "delete"], "min_similarity": 0.3}
AUDIT_FIELDS = {"targets": 2, "users": 60, "k": 3, "survey_limit": 1}


def score_histories(histories):
    return compute_module_scores(MODULE, histories).numpy()


def list_top_items(histories, count=20, module=MODULE):
    return compute_module_scores(module, histories).topk(count).indices + 1


def wrap_function(function=score_histories, module=MODULE, **fields):
    table = module.embedding.weight[1:]
    defaults = {"items": range(1, len(table) + 1), "max_len": MAX_LEN, "embeddings": table}
    return seqaudit.from_function(function, **defaults | fields)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return seqaudit.load_data(write_sequential_log(tmp_path_factory.mktemp("log")))


def test_function_receives_bounded_batches_of_windows():
    batches = []
    model = wrap_function(lambda histories: batches.append(histories) or score_histories(histories), batch_size=2)
    torch.testing.assert_close(compute_scores(model), compute_module_scores(MODULE, HISTORIES))
    assert [HISTORIES[-1][-MAX_LEN:]] in batches
    assert max(map(len, batches)) == 2


@pytest.mark.parametrize("goal", [{"target": "9"}, {"next_item": "8"}], ids=str)
def test_exact_attack_on_scores_and_lists_matches_brute_force(goal):
    model, fields = wrap_function(), {"sequences": HISTORIES[:3], "k": 5, **THREAT, **goal}
    oracle, item = Oracle(model, **THREAT), next(iter(goal.values()))
    from_lists = seqaudit.attack(wrap_function(list_top_items, top_k=20), **fields).results
    for result, list_result in zip(seqaudit.attack(model, **fields).results, from_lists, strict=True):
        expected_rank = oracle.find_extreme_rank(result.sequence, item, 1, promote="target" in goal)
        assert (result.exact, list_result.exact) == (True, True)
        assert min(result.attacked_rank, 6) == min(list_result.attacked_rank or 6, 6) == min(expected_rank, 6)


def test_query_limit_selects_search_and_is_never_exceeded():
    counts, fields = [], {"sequence": HISTORIES[2], "budget": 2, "min_similarity": -1, "queries": 10, "target": "9"}
    model = wrap_function(lambda batch: counts.append(len(batch)) or score_histories(batch), max_queries=1000)
    assert not any(seqaudit.attack(model, **fields).exact for _ in range(2))
    counts.clear()
    with pytest.raises(seqaudit.InputError, match="more than max_queries=1,000"):
        seqaudit.attack(model, method="exact", **fields | {"target": None, "k": 30})
    assert sum(counts) <= 1000


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"k": 11}, "returns only top_k=10"),
        ({"k": 5, "protocol": "sampled"}, "protocol sampled"),
        ({"k": 10}, "the top k=10 is unknown"),
        ({"k": 5, "keep_seen": True, "eligible_items": IDS[:6]}, "the top k=5 is unknown"),
    ],
)
def test_ranks_that_a_list_cannot_determine_are_rejected(fields, expected_message):
    model = wrap_function(lambda histories: list_top_items(histories, 10), top_k=10)
    assert seqaudit.attack(model, HISTORIES[3], keep_seen=True).exact
    with pytest.raises(seqaudit.InputError, match=expected_message):
        seqaudit.attack(model, HISTORIES[3], **fields)


def test_a_list_that_contains_the_payload_cannot_hide_an_item_from_the_reach_survey(log):
    def run_audit(top_k):
        def list_successors(histories):
            return [[(int(history[-1]) - 1 + offset) % 200 + 1 for offset in range(top_k)] for history in histories]

        model = wrap_function(list_successors, LARGE_MODULE, top_k=top_k)
        return seqaudit.audit(model, log, k=1, keep_seen=True, users=60, targets=0, nearest=3)

    with pytest.raises(seqaudit.InputError, match="the top k=1 is unknown"):
        run_audit(1)
    assert run_audit(2).promotable_share == 1


def test_audit_of_lists_equals_that_of_scores_and_requires_an_exact_attack(log):
    def run_audit(function, top_k=None, **fields):
        return seqaudit.audit(wrap_function(function, LARGE_MODULE, top_k=top_k), log, **AUDIT_FIELDS | fields)

    def list_items(histories):
        return list_top_items(histories, 12, LARGE_MODULE)

    from_scores = run_audit(lambda histories: compute_module_scores(LARGE_MODULE, histories), nearest=3)
    from_lists = run_audit(list_items, 12, nearest=3)
    assert from_lists.verdict == from_scores.verdict == "not_gated"
    metrics = [[(r.target, r.ndcg) for r in report.results] for report in (from_lists, from_scores)]
    assert metrics[0] == metrics[1]
    search_report = run_audit(list_items, 12, method="search", queries=10, nearest=20)
    assert search_report.verdict == "inconclusive"
    assert "top_k_not_exact" in [finding.code for finding in search_report.findings]


def test_cooccurrence_similarity_defaults_to_nearest(log):
    def score_large_catalog(histories):
        return compute_module_scores(LARGE_MODULE, histories)

    model = wrap_function(score_large_catalog, LARGE_MODULE, embeddings=None, data=log)
    fields = AUDIT_FIELDS | {"method": "random"}
    baseline = seqaudit.audit(model, log, **fields)
    assert baseline.settings.nearest == COOCCURRENCE_NEAREST
    assert seqaudit.audit(model, log, baseline=baseline, **fields).settings.nearest == COOCCURRENCE_NEAREST
    assert seqaudit.audit(model, log, min_similarity=0.5, **fields).settings.nearest is None


def test_function_receives_the_timestamps_of_edited_histories():
    calls = []

    def record_call(histories, timestamps, query_timestamps):
        calls.extend(zip(map(tuple, histories), map(tuple, timestamps), query_timestamps, strict=True))
        return score_histories(histories)

    model = wrap_function(record_call, takes_timestamps=True)
    calls.clear()
    times = {"timestamps": [100, 200], "query_timestamp": 300}
    fields = {"edits": THREAT["edits"], "attacker_items": ["9"], "min_similarity": -1, "k": 30, "method": "exact"}
    seqaudit.attack(model, ["1", "2"], **times, **fields)
    assert {query_timestamp for *_, query_timestamp in calls} == {300}
    assert {call[:2] for call in calls} == {
        (("1", "2"), (100, 200)),
        (("9", "2"), (100, 200)),
        (("1", "9"), (100, 200)),
        (("9", "1", "2"), (100, 100, 200)),
        (("1", "9", "2"), (100, 200, 200)),
        (("1", "2", "9"), (100, 200, 300)),
        (("1",), (100,)),
        (("2",), (200,)),
    }


CALL_COUNTER = itertools.count()


@pytest.mark.parametrize(
    ("function", "fields", "expected_message"),
    [
        (list_top_items, {}, r"shape \[3, 30\]; got \[3, 20\]. If it returns item ids, set top_k"),
        (lambda histories: "scores", {}, "got str"),
        (lambda histories: score_histories(histories) * np.nan, {}, "NaN or infinite"),
        (lambda histories: score_histories(histories) + next(CALL_COUNTER), {}, "change between calls"),
        (list_top_items, {"top_k": 5}, "at most top_k=5 ids"),
        (lambda histories: [["31"]] * len(histories), {"top_k": 5}, "returned an unknown item '31'"),
        (lambda histories: [[1, 1]] * len(histories), {"top_k": 5}, "repeated id"),
        (score_histories, {"embeddings": None}, "pass `embeddings`, or a log"),
        (score_histories, {"embeddings": np.ones((3, 2))}, r"shape \[30, width\]"),
        (None, {}, "must be callable"),
    ],
)
def test_function_that_violates_the_contract_is_rejected(function, fields, expected_message):
    with pytest.raises(seqaudit.InputError, match=expected_message):
        wrap_function(function, **fields)


def test_a_new_item_changes_the_hash_even_if_it_is_never_ranked_high():
    def compute_hash(item_count):
        def score_by_index(histories):
            return np.tile(-np.arange(item_count), (len(histories), 1))

        model = seqaudit.from_function(
            score_by_index, items=range(item_count), max_len=5, embeddings=np.eye(item_count)
        )
        return model.summary.sha256

    assert compute_hash(30) == compute_hash(30) != compute_hash(31)
