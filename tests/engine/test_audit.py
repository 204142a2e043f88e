import copy
import json
import math
from collections import Counter

import numpy as np
import pytest
import torch

import seqaudit
from seqaudit.attacks import sampling
from seqaudit.core.errors import InputError
from tests.engine.tiny_models import make_log, make_random_sequences, make_tiny_model, wrap_network
from tests.oracle import Oracle

TOKEN_PERMUTATION = np.random.default_rng(0).permutation(202)


def get_sequences(log):
    return [
        [log.items[code] for code in log.codes[start:end]]
        for start, end in zip(log.offsets, log.offsets[1:], strict=False)
    ]


def get_finding_codes(report):
    return {finding.code for finding in report.findings}


def compute_gain(rank, k=10):
    return 1 / math.log2(rank + 1) if rank <= k else 0


def test_results_are_the_means_of_the_examples(model, log, tmp_path):
    report = seqaudit.audit(model, log, out=tmp_path, method="exact", users=250, targets=3, examples="all")
    saved_report = json.loads((tmp_path / "report.json").read_text())
    examples = [json.loads(line) for line in (tmp_path / "examples.jsonl").read_text().splitlines()]
    assert (saved_report["schema"], saved_report["verdict"], saved_report["users"]) == (1, "not_gated", 250)
    assert [result["method"] for result in saved_report["results"]] == ["exact"] * 4 + ["random"] * 4
    for result in report.results[:4]:
        goal_examples = [example for example in examples if example["target"] == result.target]
        counted_examples = [example for example in goal_examples if result.target not in example["sequence"]]
        assert counted_examples == goal_examples[: result.counted_users]
        deltas = np.array(
            [
                compute_gain(example["attacked_rank"]) - compute_gain(example["clean_rank"])
                for example in counted_examples
            ]
        )
        assert list(abs(deltas)) == sorted(abs(deltas), reverse=True)
        assert result.ndcg.clean == pytest.approx(
            np.mean([compute_gain(example["clean_rank"]) for example in counted_examples])
        )
        assert result.recall.attacked == pytest.approx(
            np.mean([example["attacked_rank"] <= 10 for example in counted_examples])
        )
        margin = (
            1.97 * deltas.std(ddof=1) / math.sqrt(len(counted_examples))
        )  # Student's t at about 240 degrees of freedom
        assert result.ndcg.ci95 == pytest.approx((deltas.mean() - margin, deltas.mean() + margin), abs=margin / 200)
        assert result.ranked_item_seen == sum(
            (example["target"] or example["next_item"]) in example["sequence"] for example in goal_examples
        )
        assert sum(band.users for band in result.by_history_length) == len(counted_examples)

        changed = [example for example, delta in zip(counted_examples, deltas, strict=True) if delta]
        end_offsets = Counter(
            str(len(example["sequence"]) - 1 - example["edits"][0]["position"]) for example in changed
        )
        assert result.profile.positions_from_end == end_offsets
        if changed:
            overlaps = [len({*example["top_before"]} & {*example["top_after"]}) / 10 for example in changed]
            assert result.profile.top_k_overlap == pytest.approx(np.mean(overlaps))
    untargeted, control = report.results[0], report.results[4]
    assert untargeted.ndcg.delta < control.ndcg.delta < 0
    assert untargeted.certified_share == pytest.approx(untargeted.recall.attacked / untargeted.recall.clean)
    assert (untargeted.exact_share, control.exact_share, control.certified_share) == (1, 0, 0)


def test_targets_are_evenly_spaced_by_popularity(model, log):
    report = seqaudit.audit(model, log, method="paper", users=50)
    counts = Counter(item for sequence in get_sequences(log) for item in sequence)
    sorted_items = sorted(model.items.ids, key=lambda item: -counts[item])
    targets = [sorted_items[i * len(sorted_items) // 15] for i in range(15)]
    assert [result.target for result in report.results[1:16]] == targets
    groups = {group.group: group for group in report.target_groups if group.method == "paper"}
    assert [groups[name].targets for name in ("popular", "middle", "bottom")] == [
        targets[:5],
        targets[5:10],
        targets[10:],
    ]
    assert groups["all"].ndcg.delta == pytest.approx(np.mean([result.ndcg.delta for result in report.results[1:16]]))


@pytest.mark.parametrize(
    ("fields", "excludes_seen"),
    [({}, True), ({"serving_filter": True}, True), ({"keep_seen": True}, False), ({"protocol": "sampled"}, False)],
)
def test_target_means_exclude_users_who_have_seen_the_target(fields, excludes_seen):
    model = make_tiny_model()
    log = make_log(make_random_sequences(model, [9] * 60))
    report = seqaudit.audit(model, log, method="exact", target=["i1", "i2"], k=5, examples="all", **fields)
    for result in report.results[1:3]:
        examples = [example for example in report.examples if example.target == result.target]
        counted = [example for example in examples if not (excludes_seen and result.target in example.sequence)]
        hits = [(example.attacked_rank or math.inf) <= 5 for example in counted]
        assert result.recall.attacked == pytest.approx(np.mean(hits))
        assert result.counted_users == len(counted)
        assert (len(counted) < 60) == excludes_seen
    group = report.target_groups[0]
    assert group.recall.attacked == pytest.approx(np.mean([result.recall.attacked for result in report.results[1:3]]))


def test_a_target_that_every_user_has_seen_is_reported_as_unmeasured():
    model = make_tiny_model()
    log = make_log([["i1", *sequence] for sequence in make_random_sequences(model, [4] * 40)])
    report = seqaudit.audit(model, log, method="exact", target=["i1", "i2"])
    seen, other = report.results[1:3]
    assert (seen.counted_users, seen.recall.ci95) == (0, (-1, 1))
    assert "target_seen_by_all_users" in get_finding_codes(report)
    group = report.target_groups[0]
    assert group.targets == ["i2"]
    assert group.recall.delta == pytest.approx(other.recall.delta)
    assert group.recall.ci95 == pytest.approx(other.recall.ci95, abs=0.005)


def test_no_length_band_is_small_enough_to_disclose_a_user():
    model = make_tiny_model()
    sequences = make_random_sequences(model, [2] + [3] * 20 + [5] * 25 + [40])
    bands = seqaudit.audit(model, make_log(sequences), method="random", targets=0).results[0].by_history_length
    assert [(band.min_length, band.max_length, band.users) for band in bands] == [(1, 3, 21), (4, 63, 26)]


def test_larger_sample_is_a_superset_of_a_smaller_one(model, log):
    def get_sampled_users(**fields):
        report = seqaudit.audit(model, log, method="random", targets=0, examples="all", **fields)
        return {example.user for example in report.examples}

    assert get_sampled_users(users=20) < get_sampled_users(users=60) != get_sampled_users(users=60, seed=1)
    assert len(get_sampled_users(users="all")) == len(log.users)


def test_users_auto_grows_until_the_hit_count_reaches_auto_hits(model, log, monkeypatch):
    monkeypatch.setattr(sampling, "AUTO_USERS", 40)
    monkeypatch.setattr(sampling, "AUTO_HITS", 70)
    report = seqaudit.audit(model, log, method="random", targets=0)
    smaller_report = seqaudit.audit(model, log, method="random", targets=0, users=report.users - 1)
    assert (smaller_report.results[0].clean_hits, report.results[0].clean_hits) == (69, 70)


def test_attacked_rank_is_monotonic_in_budget(model, log):
    fields = {"users": 60, "targets": 0, "examples": "all", "controls": "paper"}
    report = seqaudit.audit(model, log, budget=[3, 1, 2], exact_limit=5, **fields)
    assert [(result.method, result.budget) for result in report.results] == [
        (method, budget) for method in ("auto", "paper", "random") for budget in (1, 2, 3)
    ]
    assert report.results[0].exact_share == 1 > report.results[2].exact_share
    ranks = {(example.user, example.budget): example.attacked_rank for example in report.examples}
    assert all(ranks[user, budget] <= ranks[user, budget + 1] for user, budget in ranks if budget < 3)
    for example in report.examples:
        Oracle(model).assert_legal_and_replays(example)


def test_auto_reports_wider_threats(model, log):
    fields = {"users": 200, "targets": 0, "examples": "all"}
    report = seqaudit.audit(model, log, **fields)
    certified = [example for example in report.examples if example.attacked_rank <= 10]
    wider_threats, filter_oracle, default_oracle = (
        report.wider_threats,
        Oracle(model, serving_filter=True),
        Oracle(model),
    )
    assert wider_threats.certified_users == len(certified) > 0
    assert wider_threats.certified_robbed_by_serving_filter == sum(
        filter_oracle.find_extreme_rank(example.sequence, example.next_item, 1, promote=False) > 10
        for example in certified
        if example.next_item not in example.sequence
    )
    assert wider_threats.certified_robbed_by_free_append == sum(
        max(
            default_oracle.compute_ranks(
                example.sequence, [[*example.sequence, item] for item in model.items.ids], example.next_item
            )
        )
        > 10
        for example in certified
    )
    assert wider_threats.free_append[0].profile.positions_from_end.keys() == {"0"}
    assert "certified_under_this_threat_only" in get_finding_codes(report)


@pytest.mark.parametrize("protocol", ["full", "sampled"])
def test_targets_all_finds_the_most_promotable_items(model, log, protocol):
    fields = {"users": 60, "method": "exact", "protocol": protocol, "examples": 0}
    promotable_items = seqaudit.audit(model, log, targets="all", **fields).most_promotable
    all_results = seqaudit.audit(model, log, target=model.items.ids, **fields).results
    gains = sorted(
        (result.recall.delta for result in all_results if result.target and not result.control), reverse=True
    )
    assert [item.recall.delta for item in promotable_items] == pytest.approx(gains[:15])


def test_label_top_demotes_the_top_recommendation(model, log):
    report = seqaudit.audit(model, log, method="paper", label="top", users=100, targets=0)
    assert (report.results[0].ndcg.clean, report.verdict) == (1, "not_gated")
    assert all(
        example.next_item == seqaudit.recommend(model, example.sequence).items[0] for example in report.examples[:5]
    )


def test_since_excludes_earlier_users(model, log):
    timestamped_log = make_log(get_sequences(log)[:10], last_times=np.arange(10) * 86_400.0)
    report = seqaudit.audit(model, timestamped_log, method="random", since="1970-01-08", targets=0)
    assert {example.user for example in report.examples} == {"u8", "u9"}
    assert report.coverage.users_before_since == 8
    with pytest.raises(InputError, match="no time column"):
        seqaudit.audit(model, make_log(get_sequences(log)[:10]), since=5)


def test_unknown_items_are_dropped_and_counted():
    log = make_log([["i1", "new", "i2", "i3"], ["i1", "i2", "new"], ["other", "i4"], ["i5"]])
    report = seqaudit.audit(make_tiny_model(), log, targets=0)
    assert [(example.user, example.sequence, example.next_item) for example in report.examples] == [
        ("u0", ["i1", "i2"], "i3")
    ]
    coverage = report.coverage
    assert (coverage.unknown_items, coverage.unknown_interactions) == (2, 3)
    assert (coverage.users_with_unknown_last_item, coverage.users_too_short) == (1, 2)
    with pytest.raises(InputError, match=r"75% of the log's rows.*--items"):
        seqaudit.audit(make_tiny_model(), make_log([["a", "b", "c", "i1"]]))


def test_similarity_from_restores_legal_edits_for_dissimilar_embeddings(model, log):
    network = copy.deepcopy(model.network)
    network.tokens.copy_(make_tiny_model(items=len(model.items), width=16).network.tokens)
    spread_model, fields = wrap_network(network, model.items.ids), {"users": 50, "targets": 0, "min_similarity": 0.85}
    assert "no_legal_edits" in get_finding_codes(seqaudit.audit(spread_model, log, **fields))
    assert "no_legal_edits" not in get_finding_codes(seqaudit.audit(spread_model, log, similarity_from=model, **fields))


def test_items_missing_from_the_similarity_model_use_the_audited_embeddings():
    model, smaller_model = make_tiny_model(items=60), make_tiny_model(items=40, seed=1)
    result = seqaudit.attack(model, ["i50", "i51"], similarity_from=smaller_model)
    assert result.edits
    Oracle(model).assert_legal_and_replays(result)
    with pytest.raises(InputError, match="lacks 36 of"):
        seqaudit.attack(model, ["i50"], similarity_from=make_tiny_model(items=24))


@pytest.mark.parametrize(
    ("code", "corrupt_network", "fields"),
    [
        ("no_legal_edits", lambda network: None, {"min_similarity": 1}),
        ("too_few_hits", lambda network: None, {"users": 15}),
        ("constant_scores", lambda network: network.tokens.zero_(), {}),
        ("constant_scores", lambda network: network.encoder.blocks[-1].output_norm.weight.zero_(), {}),
        ("scores_not_finite", lambda network: network.encoder.blocks[-1].output_norm.bias.fill_(3e38), {}),
        (
            "no_better_than_chance",
            lambda network: network.tokens.copy_(network.tokens[TOKEN_PERMUTATION]),
            {"label": "top"},
        ),
    ],
)
@pytest.mark.parametrize("method", ["auto", "paper", "search"])
def test_failed_self_check_makes_the_verdict_inconclusive(model, log, tmp_path, code, corrupt_network, fields, method):
    network = copy.deepcopy(model.network)
    corrupt_network(network)
    fields = {"users": 100, "targets": 2, "method": method, **fields}
    report = seqaudit.audit(wrap_network(network, model.items.ids), log, out=tmp_path, **fields)
    assert report.verdict == "inconclusive"
    assert code in get_finding_codes(report)
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "inconclusive"


def test_deleting_the_only_item_of_a_history_is_illegal(model, log):
    pairs = make_log([sequence[-2:] for sequence in get_sequences(log)])
    assert "no_legal_edits" in get_finding_codes(seqaudit.audit(model, pairs, edits="delete", targets=0))


def test_similarity_model_with_incorrect_ids_is_rejected(model, log):
    reference = wrap_network(model.network, np.roll(model.items.ids, 50)[::-1].tolist())
    reference.summary.own_ids = False
    with pytest.raises(InputError, match="does not confirm the ids of the similarity_from model"):
        seqaudit.audit(model, log, similarity_from=reference)


def test_the_progress_callback_can_cancel():
    class CancellationError(Exception):
        pass

    def cancel_run(stage, done, total):
        raise CancellationError

    with pytest.raises(CancellationError):
        seqaudit.audit(
            make_tiny_model(), make_log(make_random_sequences(make_tiny_model(), [3, 4])), progress=cancel_run
        )


def test_results_are_independent_of_thread_count(model, log):
    original_count, results = torch.get_num_threads(), []
    try:
        for thread_count in (1, 2):
            torch.set_num_threads(thread_count)
            results.append(seqaudit.audit(model, log, method="exact", users=100, targets=3).results)
    finally:
        torch.set_num_threads(original_count)
    assert results[0] == results[1]
