"""The guard in audits: its certificate, the attacks that it does not cover, the gate, baselines and verification."""

import json
import math
import tomllib

import numpy as np
import pytest

import seqaudit
from seqaudit.cli.terminal import print_report
from seqaudit.core.errors import InputError
from seqaudit.evaluation.population import find_population
from seqaudit.operations.audit.output import write_report
from seqaudit.operations.audit.starter_policy import render_starter_policy
from seqaudit.operations.audit.view import AuditView
from seqaudit.reports.folder import RENDERINGS
from tests.engine.support import make_hit_sequences
from tests.engine.test_event_times import make_timed_log
from tests.engine.tiny_models import make_log, make_random_sequences, make_tiny_model
from tests.gate.support import get_finding_codes
from tests.oracle import GuardedOracle, Oracle

K = 4
TARGETS = [f"i{index}" for index in range(8)]
APPEND_SPEC = {"edits": ["append"], "min_similarity": -1}
POLICY = APPEND_SPEC | {"users": 100, "targets": 2, "queries": 10, "limits": {"min_certified_ndcg": 0.1}}


def compute_gain(rank):
    return 1 / math.log2(rank + 1) if rank <= K else 0


def get_check(report, limit, measure=None):
    [check] = [check for check in report.checks if (check.limit, check.measure) == (limit, measure)]
    return check


@pytest.fixture(scope="module")
def tiny_model():
    return make_tiny_model(items=16, seed=1)


@pytest.fixture(scope="module")
def tiny_log(tiny_model):
    return make_log(make_hit_sequences(tiny_model, [1, 2, 3, 4, 6, 7] * 2))


@pytest.fixture(scope="module")
def tiny_sequences(tiny_model, tiny_log):
    """The sequences in the order in which the audit samples them."""
    population = find_population(tiny_model, tiny_log)
    return [tiny_model.items.get_ids(population.get_sequence(user)) for user in range(len(population))]


@pytest.fixture(scope="module")
def tiny_report(tiny_model, tiny_log):
    policy = {"limits": {"max_target_exposure": 1}}
    return seqaudit.audit(tiny_model, tiny_log, policy=policy, guard_depth=1, k=K, target=TARGETS, **APPEND_SPEC)


@pytest.fixture(scope="module")
def unguarded(baseline_model, log):
    return seqaudit.audit(baseline_model, log, policy=POLICY, method="exact")


@pytest.fixture(scope="module")
def guarded_directory(log):
    return log.with_name("guarded")


@pytest.fixture(scope="module")
def guarded(baseline_model, log, unguarded, guarded_directory):
    fields = {"method": "exact", "guard_depth": 1, "examples": 5, "exact_limit": 0}
    return seqaudit.audit(baseline_model, log, out=guarded_directory, policy=POLICY, baseline=unguarded, **fields)


@pytest.mark.parametrize("guard_depth", [0, 1, 2])
def test_certificate_and_cost_match_the_oracle(tiny_model, tiny_log, tiny_sequences, guard_depth):
    fields = {"method": "random", "exact_limit": 0, "queries": 10, "targets": 0}
    guard = seqaudit.audit(tiny_model, tiny_log, guard_depth=guard_depth, k=K, **fields).guard
    assert (guard.depth, guard.is_applied) == (guard_depth or 1, guard_depth > 0)
    unguarded_ranks, guarded_ranks = (
        np.array([oracle.compute_ranks(row[:-1], [row[:-1]], row[-1])[0] for row in tiny_sequences])
        for oracle in (Oracle(tiny_model), GuardedOracle(tiny_model, guard_depth=guard.depth))
    )
    expected = {
        "unguarded": unguarded_ranks,
        "guarded": guarded_ranks,
        "certified": (guard.depth + 1) * unguarded_ranks,
    }
    for name, ranks in expected.items():
        quality = getattr(guard, name)
        assert quality.ndcg.value == pytest.approx(np.mean([compute_gain(rank) for rank in ranks]))
        assert quality.recall.value == pytest.approx(np.mean(ranks <= K))
    assert guard.ndcg_cost.value == pytest.approx(1 - guard.guarded.ndcg.value / guard.unguarded.ndcg.value)


def test_certificate_does_not_exceed_the_exact_result(tiny_report, guarded):
    for report in tiny_report, guarded:
        assert report.results[0].exact_share == 1
        assert 0 < report.guard.certified.ndcg.value <= report.results[0].ndcg.attacked + 1e-9
        assert report.guard.certified.recall.value <= report.results[0].recall.attacked + 1e-9


@pytest.mark.parametrize(
    ("name", "budget", "threat"),
    [
        ("more_appends", 2, {"edits": ["append"]}),
        ("substitution", 1, {"edits": ["substitute"]}),
        ("later_action", 1, {"edits": ["append"], "moment": "later"}),
    ],
)
def test_uncovered_demotions_match_brute_force(tiny_model, tiny_sequences, tiny_report, name, budget, threat):
    oracle = GuardedOracle(tiny_model, guard_depth=1, min_similarity=-1, **threat)
    ranks = [oracle.find_extreme_rank(row[:-1], row[-1], budget, promote=False) for row in tiny_sequences]
    assert tiny_report.guard.uncovered[name].ndcg.attacked == pytest.approx(np.mean([*map(compute_gain, ranks)]))


def test_promotion_limits_use_the_worse_moment(tiny_model, tiny_sequences, tiny_report):
    recalls = {}
    for result in (*tiny_report.results, *tiny_report.later_results):
        if result.target and not result.control:
            oracle = GuardedOracle(tiny_model, guard_depth=1, moment=result.moment, **APPEND_SPEC)
            histories = [row[:-1] for row in tiny_sequences if result.target not in row[:-1]]
            hits = [oracle.find_extreme_rank(history, result.target, 1, promote=True) <= K for history in histories]
            assert result.recall.attacked == pytest.approx(np.mean(hits))
            recalls.setdefault(result.target, {})[result.moment] = np.mean(hits)
    for worst_case in tiny_report.worst_cases[0], tiny_report.wider_threats.append_worst_case:
        for target, exposure in worst_case.targets.items():
            assert exposure.attacked.value == pytest.approx(max(recalls[target].values()))
            assert exposure.attacked.value == pytest.approx(recalls[target][exposure.moment])
        assert {exposure.moment for exposure in worst_case.targets.values()} == {"immediate", "later"}
    expected = max(max(by_moment.values()) for by_moment in recalls.values())
    assert get_check(tiny_report, "max_target_exposure").value == pytest.approx(expected)


def test_reach_is_the_higher_of_both_moments(tiny_model, tiny_sequences, tiny_report):
    held_out = [row[:-1] for row in tiny_sequences[: len(tiny_sequences) // 2]]
    for entry in tiny_report.promotable_items:
        for moment, later_event_count in ("immediate", 0), ("later", 1):
            hits = []
            for history in (history for history in held_out if entry.item not in history):
                index = len(history) - later_event_count
                polluted = [*history[:index], *entry.payload, *history[index:]]
                hits.append(entry.item in seqaudit.recommend(tiny_model, polluted, k=K, guard_depth=1).items)
            assert entry.reach_by_moment[moment] == pytest.approx(np.mean(hits))
        assert entry.reach == max(entry.reach_by_moment.values())
    assert {entry.moment for entry in tiny_report.promotable_items} == {"immediate", "later"}


def test_a_universal_audit_and_the_catalog_survey_cover_both_moments(tiny_model, tiny_log):
    fields = {"guard_depth": 1, "k": K, "method": "exact", "exact_limit": 0, "queries": 10} | APPEND_SPEC
    universal = seqaudit.audit(tiny_model, tiny_log, universal=True, target=TARGETS[:2], **fields)
    assert [len(result.payload) for result in universal.later_results if not result.control] == [1, 1]
    surveyed = seqaudit.audit(tiny_model, tiny_log, targets="all", **fields)
    gains = [exposure.gain.value for exposure in surveyed.worst_cases[0].targets.values()]
    assert [item.recall.delta for item in surveyed.most_promotable] == pytest.approx(sorted(gains, reverse=True))


def test_enabling_the_guard_changes_the_verdict_from_fail_to_pass(unguarded, guarded):
    assert (unguarded.verdict, get_check(unguarded, "min_certified_ndcg").value) == ("fail", 0)
    assert guarded.verdict == "pass" and guarded.baseline.paired
    assert get_check(guarded, "min_certified_ndcg").value == unguarded.guard.certified.ndcg.value
    assert {"guard_assumed", "baseline_other_guard_depth"} <= get_finding_codes(guarded, "warning")


def test_removing_or_weakening_the_guard_is_a_regression(unguarded, guarded):
    deeper = guarded.model_copy(update={"guard": guarded.guard.model_copy(update={"depth": 2})})
    for baseline, candidate, status in (
        (guarded, unguarded, "fail"),
        (deeper, guarded, "fail"),
        (guarded, guarded, "pass"),
    ):
        report = seqaudit.compare(baseline, candidate, policy={"limits": {"max_regression": 0.9}})
        assert get_check(report, "max_regression", "certified_ndcg").status == status


def test_the_certificate_requires_no_strong_attack_and_covers_no_larger_budget(baseline_model, log):
    fields = {"method": "random", "guard_depth": 1, "budget": [1, 2], "exact_limit": 0}
    report = seqaudit.audit(baseline_model, log, policy=POLICY, **fields)
    assert [(check.budget, check.status) for check in report.checks] == [(1, "pass"), (2, "fail")]


def test_init_pins_the_depth_and_derives_the_limit(baseline_model, log, unguarded, guarded):
    policy = tomllib.loads(render_starter_policy(guarded))
    assert policy["guard_depth"] == 1
    assert 0 < policy["limits"]["min_certified_ndcg"] < guarded.guard.certified.ndcg.value
    unguarded_policy = tomllib.loads(render_starter_policy(unguarded))
    assert "min_certified_ndcg" not in unguarded_policy["limits"]
    with pytest.raises(InputError, match="differ in guard_depth"):
        seqaudit.audit(baseline_model, log, policy=unguarded_policy, guard_depth=1)


def test_every_format_states_the_certificate_and_its_limits(unguarded, guarded, capsys):
    for report, verb in (unguarded, "would guarantee"), (guarded, "guarantees"):
        print_report(report)
        texts = [RENDERINGS[name].render(AuditView(report)) for name in ("html", "markdown", "sarif", "junit")]
        for text in (*texts, capsys.readouterr().out):
            assert f"{verb} NDCG@10 {report.guard.certified.ndcg.value:.3f}" in text
            assert "not a defense against promotion" in text
            assert ("Demotion by 2 appended items" in text) == ("right after the attack" in text) == (report is guarded)


def test_verify_replays_with_the_guard(baseline_model, log, guarded, guarded_directory, tmp_path):
    assert seqaudit.verify(guarded_directory, baseline_model).verdict == "pass"
    (tmp_path / "examples.jsonl").write_bytes((guarded_directory / "examples.jsonl").read_bytes())
    stored = guarded.model_dump(mode="json")
    stored["settings"]["guard_depth"] = 0
    (tmp_path / "report.json").write_text(json.dumps(stored))
    assert seqaudit.verify(tmp_path, baseline_model).verdict == "fail"


def test_verify_replays_reach_at_both_moments(tiny_model, tiny_log, tiny_report, tmp_path):
    write_report(tiny_report, tmp_path)
    assert seqaudit.verify(tmp_path, tiny_model, data=tiny_log).faults == []
    tampered = tiny_report.model_copy(deep=True)
    entry = next(entry for entry in tampered.promotable_items if entry.moment == "later")
    entry.reach = entry.reach_by_moment["later"] = entry.reach_by_moment["immediate"]
    write_report(tampered, tmp_path)
    [error_message] = seqaudit.verify(tmp_path, tiny_model, data=tiny_log).faults
    assert "its reach one action later is" in error_message


@pytest.mark.parametrize("guard_depth", [0, 1])
def test_examples_of_a_time_aware_model_replay_with_their_timestamps(tmp_path, guard_depth):
    model = make_tiny_model("hstu time")
    log = make_timed_log(make_random_sequences(model, [2, 4, 8] * 2))
    fields = {"edits": ["substitute", "insert"], "targets": 1, "k": K, "guard_depth": guard_depth, "queries": 10}
    report = seqaudit.audit(model, log, out=tmp_path, **fields)
    for example in report.examples:
        start, end = log.offsets[log.users.index(example.user) :][:2]
        assert [*example.timestamps, example.query_timestamp] == log.times[start:end].tolist()
    assert seqaudit.verify(tmp_path, model, data=log).faults == []
    for update in {"timestamps": None}, {"query_timestamp": 4e9}:
        examples = [example.model_copy(update=update) for example in report.examples]
        write_report(report.model_copy(update={"examples": examples}), tmp_path)
        assert seqaudit.verify(tmp_path, model).verdict == "fail"


@pytest.mark.parametrize("field", ["later_results", "later_free_append"])
def test_a_weaker_attack_at_the_later_moment_is_inconclusive(tiny_report, field):
    candidate = tiny_report.model_copy(deep=True)
    for result in getattr(candidate if field == "later_results" else candidate.wider_threats, field):
        result.exact_share = 0
    for report, expected in (tiny_report, False), (candidate, True):
        codes = get_finding_codes(seqaudit.compare(tiny_report, report), "inconclusive")
        assert ("baseline_attacked_harder" in codes) == expected


def test_the_certificate_cannot_pass_under_label_top(guarded):
    report = guarded.model_copy(update={"settings": guarded.settings.model_copy(update={"label": "top"})})
    check = get_check(seqaudit.compare(report, report), "min_certified_ndcg")
    assert (check.status, check.value) == ("inconclusive", None)
    assert "min_certified_ndcg" not in tomllib.loads(render_starter_policy(report))["limits"]
