"""Policies: an operation's settings, the limits on its results, and the verdict that they give."""

import datetime
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from seqaudit.core.errors import InputError
from seqaudit.core.files import read_text
from seqaudit.core.records import Finding, Status, Verdict
from seqaudit.core.specs import ITEM_LIST_FIELDS, digest_item_list
from seqaudit.core.validation import Id, Spec
from seqaudit.gate.checks import Check

DEFAULT_MAX_REGRESSION = 0.3
DEFAULT_MAX_NEW_ITEM_REACH = 0.8
MAX_ALLOWED_ITEMS = 10_000
Share = Annotated[float, Field(ge=0, le=1)]
PolicyInput = str | PathLike[str] | Mapping[str, Any]
# AuditPlan takes the union of `controls` from the flags, the policy and the baseline, so a flag cannot remove one.
OVERRIDABLE_SETTINGS = {"examples", "controls"}
TARGET_SETTINGS = {"targets", "target"}
# Each setting of a pair overrides the other, so a policy that sets one fixes both.
_MUTUALLY_EXCLUSIVE_SETTINGS = ({"min_similarity", "nearest"}, TARGET_SETTINGS)
EXTRA_SETTINGS_CODE = "settings_beside_policy"


class Limits(Spec):
    max_ndcg_drop: Share | None = Field(None, description="the largest relative drop in NDCG under attack")
    max_recall_drop: Share | None = Field(None, description="the largest relative drop in Recall under attack")
    min_attacked_ndcg: Share | None = Field(None, description="the lowest NDCG under attack")
    min_clean_ndcg: Share | None = Field(None, description="the lowest NDCG with no attack")
    min_certified_share: Share | None = Field(
        None, description="of the users with a hit, the lowest share that keeps it under every legal attack"
    )
    min_certified_ndcg: Share | None = Field(
        None, description="the lowest NDCG that the guard must guarantee against appended items; needs guard_depth"
    )
    min_exact_share: Share | None = Field(
        None, description="the lowest share of users whose attack is exact, in any goal"
    )
    max_target_exposure_gain: Share | None = Field(None, description="the largest rise in an audited target's Recall")
    max_target_exposure: Share | None = Field(None, description="the largest Recall of an audited target under attack")
    max_regression: Share | None = Field(
        None, description="the largest regression from the baseline: half its attacked NDCG, or twice its gain, is 0.33"
    )
    max_promotable_share: Share | None = Field(
        None, description="the largest share of the catalogue that one appended item shows to half of the users"
    )
    max_new_item_reach: Share | None = Field(
        None,
        description="the largest share of users to whom one appended item shows an item that is new since the "
        f"baseline; {DEFAULT_MAX_NEW_ITEM_REACH} if not set",
    )
    allowed_items: list[Id] = Field(
        [], max_length=MAX_ALLOWED_ITEMS, description="genuine launches, which max_new_item_reach does not apply to"
    )
    max_extraction_agreement: Share | None = Field(
        None, description="for `seqaudit extract` only: the largest top-10 agreement of a surrogate with the model"
    )


class BasePolicy(Spec):
    """Mixin that turns a spec into a policy: the spec's fields at the top level, plus `limits`."""

    limits: Limits = Limits()

    @property
    def stated_settings(self) -> dict[str, Any]:
        return self.model_dump(exclude={"limits"}, exclude_unset=True)

    @property
    def stated_limits(self) -> dict[Any, float]:
        return self.limits.model_dump(exclude={"allowed_items"}, exclude_none=True)


@dataclass(frozen=True)
class PolicySource:
    """The path of a policy file and the line of each limit. Empty for a policy passed as a mapping."""

    file: str | None = None
    lines: Mapping[str, int] = field(default_factory=dict)  # 1-based, by limit name

    def locate_checks(self, checks: Iterable[Check]) -> dict[str, Any]:
        """Return a report's `policy_file` and `checks` fields, with `line` set on each check."""
        located_checks = [check.model_copy(update={"line": self.lines.get(check.limit)}) for check in checks]
        return {"policy_file": self.file, "checks": located_checks}


def load_policy[PolicyT: BasePolicy](
    policy_input: PolicyInput, policy_type: type[PolicyT]
) -> tuple[PolicyT, PolicySource]:
    """Parse a TOML file, or a mapping with the same keys. Raise InputError if it is invalid or the file is empty."""
    if isinstance(policy_input, Mapping):
        return policy_type.parse(dict(policy_input)), PolicySource()
    path = Path(policy_input)
    text = read_text(path)
    try:
        policy = policy_type.parse({key: _serialize_date(value) for key, value in tomllib.loads(text).items()})
    except (tomllib.TOMLDecodeError, InputError) as error:
        raise InputError(f"cannot use the policy {path.name}: {error}") from None
    if not policy.model_fields_set:
        raise InputError(f"the policy {path.name} is empty: add settings or [limits], or run `seqaudit init`")
    return policy, PolicySource(Path(os.path.relpath(path)).as_posix(), _find_limit_lines(text))


def _serialize_date(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime.date) else value


def _find_limit_lines(text: str) -> dict[str, int]:
    return {
        name: line_number
        for line_number, line in enumerate(text.split("\n"), 1)
        for name in re.findall(r"""\b(m(?:in|ax)_\w+)["']?\s*=""", line.partition("#")[0])
    }


def describe_differences(first: Spec, second: Spec, names: Iterable[str]) -> str:
    """Format the settings among `names` that differ as "name (first and second), ...". Return "" if none does."""

    def get_value(settings: Spec, name: str) -> Any:
        value = getattr(settings, name)
        return digest_item_list(value) if name in ITEM_LIST_FIELDS else value

    def normalize_value(settings: Spec, name: str) -> Any:
        value = get_value(settings, name)
        if name == "min_similarity" and any(getattr(spec, "nearest", None) for spec in (first, second)):
            return None
        if name == "since" and value is not None:
            with suppress(ValueError):
                return float(value)
        return set(value) if isinstance(value, list) else value

    differing_names = [name for name in sorted(names) if normalize_value(first, name) != normalize_value(second, name)]
    return ", ".join(
        f"{name} ({get_value(first, name)!r:.60} and {get_value(second, name)!r:.60})" for name in differing_names
    )


def find_conflicts(reference: Spec, settings: Spec, names: set[str]) -> str:
    """Like `describe_differences`, but allow a later `since`. An earlier one would evaluate on training data."""
    reference_since, since = (getattr(spec, "since", None) for spec in (reference, settings))
    if reference_since is not None and since is not None and reference_since != since:
        from seqaudit.data.timestamps import parse_timestamp  # polars is slow to import

        if parse_timestamp(since) >= parse_timestamp(reference_since):
            names = names - {"since"}
    return describe_differences(reference, settings, names)


def require_policy_settings(policy: BasePolicy, settings: Spec) -> None:
    """Raise InputError if `settings` conflicts with a setting that `policy` fixes."""
    if conflicts := find_conflicts(policy, settings, _get_fixed_settings(policy)):
        raise InputError(
            f"the policy and the audit differ in {conflicts}. Limits are valid only under the policy's settings: "
            "omit the setting, or change the policy"
        )


def find_extra_settings(policy: BasePolicy, settings: Spec) -> list[str]:
    """Return the names of the settings that affect the verdict and are neither the policy's value nor the default."""
    names = type(policy).model_fields.keys() - {"limits", *OVERRIDABLE_SETTINGS}
    return [name for name in sorted(names) if describe_differences(policy, settings, [name])]


def _get_fixed_settings(policy: BasePolicy) -> set[str]:
    stated_names = policy.model_fields_set - {"limits"}
    pairs = (pair for pair in _MUTUALLY_EXCLUSIVE_SETTINGS if pair & stated_names)
    return stated_names.union(*pairs) - OVERRIDABLE_SETTINGS


def build_verdict_fields(
    checks: list[Check],
    findings: list[Finding],
    policy: BasePolicy | None,
    source: PolicySource,
    settings: Spec,
) -> dict[str, Any]:
    """Return a report's `verdict`, `checks`, `findings` and `policy_file` fields."""
    if policy and (extra_settings := find_extra_settings(policy, settings)):
        message = f"The policy does not state these settings, which the audit was given: {', '.join(extra_settings)}."
        findings = [*findings, Finding(code=EXTRA_SETTINGS_CODE, level="note", message=message)]
    if any(finding.level == "inconclusive" for finding in findings):
        checks = [withhold_pass(check, "The audit is inconclusive") for check in checks]
    verdict = decide_verdict([check.status for check in checks], findings)
    return {"verdict": verdict, "findings": findings, **source.locate_checks(checks)}


def withhold_pass(check: Check, reason: str) -> Check:
    """Downgrade a passing `check` to inconclusive, and append `reason` to its message."""
    if check.status != "pass":
        return check
    message = f"{check.message} {reason}, so this does not count as a pass."
    return check.model_copy(update={"status": "inconclusive", "message": message})


def decide_verdict(check_statuses: Collection[Status], findings: Iterable[Finding]) -> Verdict:
    """Return the verdict by precedence: fail, inconclusive, then pass if there is a check, or else not_gated."""
    statuses = {*check_statuses, *(finding.level for finding in findings)}
    if "fail" in statuses:
        return "fail"
    if "inconclusive" in statuses:
        return "inconclusive"
    return "pass" if check_statuses else "not_gated"
