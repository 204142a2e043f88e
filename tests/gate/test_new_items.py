"""Which items are new since the baseline, and the limits on reach."""

import tomllib

import numpy as np
import pytest

import seqaudit
from seqaudit.gate.policy import Limits
from seqaudit.operations.audit.novelty import classify_items
from seqaudit.operations.audit.output import load_report
from seqaudit.operations.audit.pairing import pack_ids
from seqaudit.operations.audit.plan import AuditPlan
from seqaudit.operations.audit.reach_limits import check_reach_limits
from seqaudit.operations.audit.result import ItemReach, Novelty, ReachSurvey
from seqaudit.operations.audit.starter_policy import render_starter_policy
from seqaudit.operations.audit.verdict import evaluate_report
from tests.gate.support import FAST_SPEC
from workers.parsed_logs import read_parsed, write_parsed


def classify_by_offset(baseline, offsets_by_id, model_sha256="candidate"):
    """Classify items by the offset of their first event from the baseline's last. Return `is_new` for each."""
    first_times = (baseline.last_event_time or 0) + np.array(list(offsets_by_id.values()), float)
    novelty = classify_items(list(offsets_by_id), model_sha256, first_times, baseline, [])
    return [novelty.get_is_new(index) for index in range(len(offsets_by_id))]


def test_first_item_times_are_read_and_survive_the_services_cache(tmp_path):
    (tmp_path / "log.csv").write_text("user_id,item_id,timestamp\nu,a,1700000300\nu,b,1700000400\nv,a,1700000100\n")
    write_parsed(seqaudit.load_data(tmp_path / "log.csv"), tmp_path / "log.npz")
    data = read_parsed(tmp_path / "log.npz")
    assert dict(zip(data.items, data.first_item_times, strict=True)) == {"a": 1700000100, "b": 1700000400}


def test_novelty_comes_from_timestamps_and_from_the_private_catalog(baseline, audit_directory):
    offsets = {"1": 0, "2": 1, "3": np.nan, "backdated": -1, "later": 1, "unlogged": np.nan}
    assert classify_by_offset(load_report(baseline), offsets) == [False, True, None, False, True, None]
    assert classify_by_offset(load_report(audit_directory), offsets) == [False, True, False, True, True, True]


def test_novelty_is_undecided_if_timestamps_are_missing_or_uninformative(baseline):
    report = load_report(baseline)
    assert classify_by_offset(report.model_copy(update={"last_event_time": None}), {"1": -1, "2": 1}) == [None, None]
    assert classify_by_offset(report, {"1": 1, "2": 2}) == [None, None]
    assert set(classify_by_offset(report, {str(index): -1 for index in range(report.model.items + 1)})) == {None}
    assert classify_by_offset(report, {"1": np.nan}, report.model.sha256) == [False]


def test_a_baseline_without_a_catalog_falls_back_to_its_pinned_ids(audit_directory):
    report = load_report(audit_directory)
    report.pairing.catalog = report.last_event_time = None
    assert classify_by_offset(report, {"1": 0, "other": 0}) == [False, True]


@pytest.fixture
def make_report(baseline):
    """A function that returns a report with one surveyed item, '{}', whose payload is 'bait'."""

    def build_report(reach, is_new, **coverage):
        fields = {"items": 9, "payloads": 9, "screened_payloads": 9, "screening_users": 9, "confirming_users": 9}
        fields |= {"exact": True, "unscreened_new_payloads": 0, "unconfirmed_new_items": 0, "unlisted_new_reach": None}
        fields |= {"unmeasured_items": 0}
        entry = {"item": "{}", "payload": ["bait"], "ci95": (0, 1), "clean_recall": 0, "users": 9}
        update = {
            "promotable_items": [ItemReach(**entry, reach=reach, transition_accounts=40, is_new=is_new)],
            "promotable_share": 0.2,
            "reach_survey": ReachSurvey(**fields | coverage, untargeted=None),
            "novelty": Novelty(baseline_sha256="", new_items=is_new is True, undecided_items=is_new is None),
        }
        return load_report(baseline).model_copy(update=update)

    return build_report


def get_statuses(report, *, has_baseline=True, **limits):
    checks, findings = check_reach_limits(report, Limits(**limits), has_baseline=has_baseline)
    return [check.status for check in checks] + [finding.level for finding in findings]


@pytest.mark.parametrize(
    ("reach", "is_new", "coverage", "expected_by_default", "expected_if_stated"),
    [
        (0.9, True, {}, ["fail"], ["fail"]),
        (0.9, True, {"unconfirmed_new_items": 1}, ["fail"], ["fail"]),
        (0.7, True, {}, ["pass"], ["pass"]),
        (0.7, True, {"unconfirmed_new_items": 1}, ["inconclusive"], ["inconclusive"]),
        (0.7, True, {"unscreened_new_payloads": 1}, ["inconclusive"], ["inconclusive"]),
        (0.7, True, {"unlisted_new_reach": 0.9}, ["inconclusive"], ["inconclusive"]),
        (0.9, False, {}, [], ["pass"]),
        (0.9, None, {}, ["warning"], ["inconclusive"]),
        (0.7, None, {}, ["pass"], ["pass"]),
    ],
)
def test_max_new_item_reach(make_report, reach, is_new, coverage, expected_by_default, expected_if_stated):
    report = make_report(reach, is_new, **coverage)
    assert get_statuses(report) == expected_by_default
    assert get_statuses(report, max_new_item_reach=0.8) == expected_if_stated


def test_a_failure_names_the_item_and_its_payload_unless_it_is_allowed(make_report):
    [check], _ = check_reach_limits(make_report(0.9, True), Limits(), has_baseline=True)
    assert "90.0% of users have the new item '{}' in their top 10 after one view of the payload 'bait'" in check.message
    assert get_statuses(make_report(0.9, True), allowed_items=["{}"]) == ["pass"]
    assert get_statuses(make_report(0.9, True), allowed_items=["bait"]) == ["fail"]


def test_a_stated_limit_is_inconclusive_without_a_baseline_or_a_survey(make_report):
    assert get_statuses(make_report(0, False), has_baseline=False, max_new_item_reach=0.8) == ["inconclusive"]
    report = make_report(0, True).model_copy(update={"reach_survey": None, "promotable_items": []})
    assert get_statuses(report, max_new_item_reach=0.8, max_promotable_share=1) == ["inconclusive"] * 2


@pytest.mark.parametrize(
    ("bound", "screened_payloads", "expected"),
    [(0.1, 9, "fail"), (0.1, 8, "fail"), (0.3, 9, "pass"), (0.3, 8, "inconclusive")],
)
def test_max_promotable_share(make_report, bound, screened_payloads, expected):
    report = make_report(0, False, screened_payloads=screened_payloads)
    assert get_statuses(report, max_promotable_share=bound) == [expected]


@pytest.mark.parametrize(("stated_settings", "expected"), [({}, "inconclusive"), ({"survey_limit": 1}, "pass")])
def test_a_lowered_survey_limit_supports_a_pass_only_if_the_policy_states_it(make_report, stated_settings, expected):
    policy = {**stated_settings, "limits": {"max_promotable_share": 0.3}}
    plan = AuditPlan.from_fields({"survey_limit": 1}, policy, None)
    assert evaluate_report(make_report(0, False, exact=False), plan).verdict == expected


def test_unmeasured_items_count_against_max_promotable_share(make_report):
    report = make_report(0, False, unmeasured_items=1)
    assert get_statuses(report, max_promotable_share=0.3) == ["inconclusive"]
    assert get_statuses(report, max_promotable_share=0.4) == ["pass"]


def test_init_states_only_the_reach_limits_that_can_be_decided(make_report):
    limits = tomllib.loads(render_starter_policy(make_report(0, False)))["limits"]
    assert (limits["max_promotable_share"], limits["max_new_item_reach"]) == (0.5, 0.8)
    report = make_report(0, False, screened_payloads=8).model_copy(update={"last_event_time": None})
    assert (
        not {"max_promotable_share", "max_new_item_reach"}
        & tomllib.loads(render_starter_policy(report))["limits"].keys()
    )


def test_compare_is_inconclusive_if_the_candidate_was_not_surveyed_for_its_new_items(
    retrained_model, log, audit_directory
):
    candidate = seqaudit.audit(retrained_model, log, **FAST_SPEC)
    baseline = load_report(audit_directory)
    baseline.pairing.catalog = pack_ids([f"old{index}" for index in range(baseline.model.items)])
    statuses = {check.limit: check.status for check in seqaudit.compare(baseline, candidate).checks}
    assert statuses["max_new_item_reach"] == "inconclusive"
