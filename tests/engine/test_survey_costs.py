"""The reach survey and the promotion sample omit only work that their results and limits do not need."""

import numpy as np
import pytest

import seqaudit
from seqaudit.attacks import reach
from seqaudit.attacks.payload_runner import PayloadRunner
from seqaudit.operations.audit import main_attacks, run
from seqaudit.operations.audit.novelty import ItemNovelty
from tests.engine.test_universal import run_audit

FIELDS = {"method": "random", "targets": 0, "examples": 0, "survey_limit": 5}
PROMOTION_FIELDS = {"method": "random", "targets": 2, "examples": 0, "exact_limit": 0}
REDUCED_USERS = 40


@pytest.fixture
def scored_payloads(monkeypatch):
    """Record (stage, user keys, payloads) for each call of `map_payloads`."""
    calls, map_payloads = [], PayloadRunner.map_payloads

    def record_call(self, stage, batch, payloads, *args):
        calls.append((stage, batch.keys.tolist(), payloads[:, 0].tolist()))
        return map_payloads(self, stage, batch, payloads, *args)

    monkeypatch.setattr(PayloadRunner, "map_payloads", record_call)
    return calls


def list_pairs(calls, stage):
    return [(key, payload) for name, keys, payloads in calls if name == stage for key in keys for payload in payloads]


def test_elimination_saves_passes_without_changing_the_promotable_share(model, log, scored_payloads, monkeypatch):
    report = run_audit(model, log, **FIELDS)
    for stage in "estimating reach", "choosing payloads":
        pairs = list_pairs(scored_payloads, stage)
        assert len(set(pairs)) == len(pairs) > 0
    pass_count = len(list_pairs(scored_payloads, "estimating reach"))
    scored_payloads.clear()
    monkeypatch.setattr(reach, "_ELIMINATION_Z", np.inf)
    assert run_audit(model, log, **FIELDS).promotable_share == pytest.approx(report.promotable_share, abs=0.01)
    assert pass_count < len(list_pairs(scored_payloads, "estimating reach"))


def test_the_payload_of_a_new_item_is_never_eliminated(model, log, scored_payloads, monkeypatch):
    is_new = np.ones(len(model.items), bool)
    monkeypatch.setattr(run, "find_new_items", lambda *_: ItemNovelty(is_new, ~is_new, is_new, None))
    run_audit(model, log, **FIELDS)
    first, *others = (payloads for stage, _, payloads in scored_payloads if stage == "estimating reach")
    assert others and all(payloads == first for payloads in others)


def test_a_costly_promotion_uses_fewer_users_unless_a_limit_depends_on_one_target(model, log, monkeypatch):
    monkeypatch.setattr(main_attacks, "MIN_REDUCED_PROMOTION_USERS", REDUCED_USERS)
    monkeypatch.setattr(main_attacks, "_MEAN_MARGIN", np.inf)

    def run_promotion(**fields):
        return seqaudit.audit(model, log, **PROMOTION_FIELDS | fields)

    reduced, gated = run_promotion(), run_promotion(policy={"limits": {"max_target_exposure": 1}})
    assert (reduced.promotion_users, reduced.users) == (REDUCED_USERS, len(log.users))
    assert gated.promotion_users == run_promotion(baseline=gated).promotion_users == len(log.users)
    assert run_promotion(exact_limit=4000).promotion_users == len(log.users)


def test_a_reduced_promotion_sample_grows_until_the_mean_of_the_targets_has_its_margin(model, log, monkeypatch):
    mean = seqaudit.audit(model, log, users=REDUCED_USERS, **PROMOTION_FIELDS).worst_cases[0].target_mean
    monkeypatch.setattr(main_attacks, "MIN_REDUCED_PROMOTION_USERS", REDUCED_USERS)
    monkeypatch.setattr(main_attacks, "_MEAN_MARGIN", max(mean.gain.margin, mean.attacked.margin) / 2)
    monkeypatch.setattr(main_attacks, "_RELATIVE_MEAN_MARGIN", 0)
    assert seqaudit.audit(model, log, **PROMOTION_FIELDS).promotion_users == pytest.approx(4 * REDUCED_USERS, abs=1)
