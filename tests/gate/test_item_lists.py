"""eligible_items and attacker_items in policies and baseline comparisons."""

import tomllib

import pytest

import seqaudit
from seqaudit import InputError
from seqaudit.operations.audit.starter_policy import render_starter_policy
from tests.gate.support import FAST_SPEC, get_finding_codes

ITEMS = [str(item) for item in range(1, 201)]
ITEM_LISTS = {"eligible_items": ITEMS[:190], "attacker_items": ITEMS[5:]}


@pytest.fixture(scope="module")
def run_audit(baseline_model, log):
    return lambda **fields: seqaudit.audit(baseline_model, log, **FAST_SPEC | ITEM_LISTS | fields)


@pytest.fixture(scope="module")
def report(run_audit):
    return run_audit()


def test_the_same_lists_pass_in_any_order(run_audit, report):
    candidate = run_audit(baseline=report, **{name: ids[::-1] for name, ids in ITEM_LISTS.items()})
    assert (candidate.verdict, get_finding_codes(candidate, "warning")) == (
        "pass",
        get_finding_codes(report, "warning"),
    )
    assert seqaudit.compare(report, candidate).verdict == "pass"


def test_a_changed_eligible_items_list_passes_under_the_policy_of_init(run_audit, report):
    policy = tomllib.loads(render_starter_policy(report))
    assert "eligible_items" not in policy and set(policy["attacker_items"]) == set(ITEM_LISTS["attacker_items"])
    candidate = run_audit(baseline=report, policy=policy, targets=15, eligible_items=ITEMS[3:193])
    assert candidate.verdict == "pass" and "baseline_other_eligible_items" in get_finding_codes(candidate, "warning")


def test_a_much_shorter_eligible_items_list_is_inconclusive(run_audit, report):
    candidate = run_audit(baseline=report, eligible_items=ITEMS[:100])
    assert "baseline_other_eligible_items" in get_finding_codes(candidate, "inconclusive")


@pytest.mark.parametrize(
    "fields", [{"eligible_items": None}, {"attacker_items": None}, {"attacker_items": ITEMS[6:]}, {"universal": True}]
)
def test_another_threat_is_rejected(run_audit, report, fields):
    with pytest.raises(InputError, match=f"different settings: {next(iter(fields))}"):
        run_audit(baseline=report, **fields)
