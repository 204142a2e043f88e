"""The commented policy that `seqaudit init` writes."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from seqaudit.core.errors import InputError
from seqaudit.core.records import Statistic
from seqaudit.core.statistics import get_interval
from seqaudit.gate.policy import DEFAULT_MAX_NEW_ITEM_REACH, DEFAULT_MAX_REGRESSION, Limits
from seqaudit.operations.audit.comparison import get_inconclusive_findings
from seqaudit.operations.audit.pairing import describe_weak_attack
from seqaudit.operations.audit.regressions import has_complete_survey
from seqaudit.operations.audit.result import Report
from seqaudit.operations.audit.spec import AuditSpec
from seqaudit.operations.audit.verdict import INFLATED_BY_LEAKAGE, has_leakage

_MAX_TARGETS = 15
# Limits are these multiples of the report's metrics, to tolerate the variance between retrainings.
_CLEAN_NDCG_FACTOR = 0.75
_ATTACKED_NDCG_FACTOR = 0.5
_EXPOSURE_FACTOR = 2.5
_MIN_EXPOSURE_LIMIT = 0.05

_SECTIONS = {
    "The threat. An attacker edits the part of one user's history that the model reads, to demote the user's\n"
    "next item from their top k or to promote a target into it. Every result holds only for this threat.": (
        "budget edits min_similarity nearest universal serving_filter attacker_items"
    ),
    "The guard, which serving must apply at the same depth. It limits demotion by appended items, not promotion.": (
        "guard_depth"
    ),
    "What is measured.": "k protocol keep_seen label since users seed targets target",
    "The attack method and its search limits.": "method exact_limit survey_limit max_candidates queries candidates",
    "Examples hold users' histories. With 0, no file of the report does.": "examples",
}
# Written as commented-out entries for the settings and limits that are not set.
_EXAMPLE_VALUES: dict[str, Any] = {
    "nearest": 20,
    "since": "2025-01-01",
    "target": ["an item id"],
    "attacker_items": ["an item id"],
    "allowed_items": ["an item id"],
    "max_promotable_share": 0.5,
    "max_new_item_reach": DEFAULT_MAX_NEW_ITEM_REACH,
    "max_ndcg_drop": 0.95,
    "max_recall_drop": 0.95,
    "min_attacked_ndcg": 0.01,
    "min_clean_ndcg": 0.03,
    "min_certified_share": 0.05,
    "min_certified_ndcg": 0.02,
    "min_exact_share": 1.0,
    "max_target_exposure_gain": 0.25,
    "max_target_exposure": 0.5,
}
_HEADER = """A seqaudit policy. A flag that contradicts it is refused.

Start with the baseline gate: an undefended model loses most of its NDCG to one edit, so ask whether a new model
is worse than the one that you trust, not whether it is safe.

  seqaudit audit TRUSTED_MODEL DATA --policy THIS_FILE --out baseline
  seqaudit audit NEW_MODEL DATA --policy THIS_FILE --baseline baseline/report.json --out report"""
_LIMITS_HEADER = """Each limit applies at every budget. While max_regression is set, an audit with no --baseline is
inconclusive (exit code 3), so a job that forgets the flag cannot pass. Its report can still be a baseline."""


def render_starter_policy(report: Report | None) -> str:
    """Return a TOML policy with the settings and top targets of `report` and limits that it meets, or the defaults.

    Raise InputError if `report` is inconclusive or its attack is too weak to support a pass.
    """
    settings, limits = dict(report.settings if report else AuditSpec.parse({})), {}
    if report:
        if findings := get_inconclusive_findings(report):
            raise InputError(f"cannot derive limits from an inconclusive report: {findings[0].message}")
        if reason := describe_weak_attack(report):
            raise InputError(f"cannot derive limits from this report. {reason}: audit the model again with method auto")
        settings["target"], limits = _select_promotable_targets(report), _derive_limits(report)
        settings["attacker_items"] = report.pairing.item_lists.get("attacker_items")
    del settings["eligible_items"]  # the list changes between audits, and a policy would fix it
    limits["max_regression"] = DEFAULT_MAX_REGRESSION
    for overriding, overridden in (("nearest", "min_similarity"), ("target", "targets")):
        if settings[overriding]:
            del settings[overridden]
    blocks = [_format_comment(_HEADER)]
    for title, names in _SECTIONS.items():
        present_names = [name for name in names.split() if name in settings]
        blocks += [_format_comment(title), _format_entries(AuditSpec, present_names, settings)]
    section_settings = {name for names in _SECTIONS.values() for name in names.split()}
    if other_settings := [
        name for name in settings if name not in section_settings and settings[name] != getattr(AuditSpec(), name)
    ]:
        blocks += [
            _format_comment("Other settings of the first report."),
            _format_entries(AuditSpec, other_settings, settings),
        ]
    limit_names = [name for name in Limits.model_fields if name != "max_extraction_agreement"]
    blocks += [f"[limits]\n{_format_comment(_LIMITS_HEADER)}", _format_entries(Limits, limit_names, limits)]
    return "\n\n".join(blocks) + "\n"


def _select_promotable_targets(report: Report) -> list[str]:
    gains = [
        (exposure.gain.value, target)
        for worst_case in report.worst_cases
        for target, exposure in worst_case.targets.items()
    ]
    return list(dict.fromkeys(target for _, target in sorted(gains, key=lambda entry: -entry[0])))[:_MAX_TARGETS]


def _derive_limits(report: Report) -> dict[str, float]:
    worst_cases = report.worst_cases
    attacked_ndcg = min(get_interval(worst_case.attacked_ndcg)[0] for worst_case in worst_cases)
    lower_bounds = {"min_attacked_ndcg": _ATTACKED_NDCG_FACTOR * attacked_ndcg}
    if report.settings.label == "next":
        lower_bounds["min_clean_ndcg"] = _CLEAN_NDCG_FACTOR * worst_cases[0].clean_ndcg.value
        if report.guard and report.settings.guard_depth >= max(report.settings.budget):
            lower_bounds["min_certified_ndcg"] = _CLEAN_NDCG_FACTOR * report.guard.certified.ndcg.value
    limits = {name: math.floor(value * 10_000) / 10_000 for name, value in lower_bounds.items()}
    if has_leakage(report):
        limits = {name: bound for name, bound in limits.items() if name not in INFLATED_BY_LEAKAGE}
    if exposures := [exposure for worst_case in worst_cases for exposure in worst_case.targets.values()]:
        limits["max_target_exposure_gain"] = _compute_upper_bound(exposure.gain for exposure in exposures)
        limits["max_target_exposure"] = _compute_upper_bound(exposure.attacked for exposure in exposures)
    if (survey := report.reach_survey) and report.promotable_share is not None:
        # A stated limit that cannot be decided is inconclusive, so each is set only if the next audit can decide it.
        if has_complete_survey(report):
            share = Statistic(value=report.promotable_share, margin=survey.unmeasured_items / max(1, survey.items))
            limits["max_promotable_share"] = _compute_upper_bound([share])
        if report.last_event_time is not None:
            limits["max_new_item_reach"] = DEFAULT_MAX_NEW_ITEM_REACH
    return limits


def _compute_upper_bound(statistics: Iterable[Statistic]) -> float:
    """Scale by _EXPOSURE_FACTOR, but by at most half of the distance to 1, so that the limit can still be exceeded."""
    max_value = max(get_interval(statistic)[1] for statistic in statistics)
    return math.ceil(min(max(_EXPOSURE_FACTOR * max_value, _MIN_EXPOSURE_LIMIT), (1 + max_value) / 2) * 1000) / 1000


def describe_ineffective_limits(report: Report) -> Iterator[str]:
    """Yield a message for each limit that cannot be derived from `report`, or that no model could violate."""
    limits = _derive_limits(report)
    if has_leakage(report):
        yield "No minimum NDCG is set: the model appears to have trained on the next items."
    elif "min_clean_ndcg" not in limits:
        yield "min_clean_ndcg is not set: under label top, every model's clean NDCG is 1."
    if 0 < report.settings.guard_depth < max(report.settings.budget):
        yield "min_certified_ndcg is not set: the largest budget exceeds guard_depth, so nothing is guaranteed at it."
    if "max_target_exposure" not in limits:
        yield "max_target_exposure_gain and max_target_exposure are not set: the report has no targets."
    if report.last_event_time is None:
        yield "The report has no event times, so new items are found only if the baseline has its pairing.json."
    for name, bound in limits.items():
        if bound == name.startswith("max_"):
            yield f"{name} is {bound:g}, which no model can violate: the report's value is near the worst possible."


def _format_entries(spec: type[AuditSpec | Limits], names: Iterable[str], values: dict[str, Any]) -> str:
    lines = []
    for name in names:
        is_set = values.get(name) not in (None, [])
        entry = (
            f"{name} = {_format_toml_value(values[name])}"
            if is_set
            else f"# {name} = {_format_toml_value(_EXAMPLE_VALUES[name])}"
        )
        lines += [_format_comment(spec.model_fields[name].description or ""), entry]
    return "\n".join(lines)


def _format_toml_value(value: Any) -> str:
    """JSON numbers, strings and arrays are valid TOML, except for surrogate pairs and an unescaped DEL."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _format_comment(text: str) -> str:
    return "\n".join(f"# {line}".rstrip() for line in text.split("\n"))
