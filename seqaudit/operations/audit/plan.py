"""An audit's spec, policy and baseline, validated before the audit runs. The Python API, CLI and REST API share it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from seqaudit.core.errors import InputError
from seqaudit.gate.policy import (
    OVERRIDABLE_SETTINGS,
    TARGET_SETTINGS,
    Limits,
    PolicyInput,
    PolicySource,
    find_conflicts,
    load_policy,
    require_policy_settings,
)
from seqaudit.models.item_map import UNKNOWN_INDEX, ItemMap
from seqaudit.operations.audit.output import ReportInput, load_report
from seqaudit.operations.audit.result import Report
from seqaudit.operations.audit.spec import AuditSpec, Policy

# These may differ from the baseline's, because `compare_reports` pairs users and targets, checks `exact_share`, and
# counts a smaller guard_depth as a regression.
_SETTINGS_THAT_MAY_DIFFER = {
    "guard_depth",
    "users",
    "exact_limit",
    "survey_limit",
    "max_candidates",
    *TARGET_SETTINGS,
    *OVERRIDABLE_SETTINGS,
}


@dataclass(frozen=True)
class AuditPlan:
    spec: AuditSpec
    policy: Policy | None
    source: PolicySource
    baseline: Report | None

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], policy: PolicyInput | None, baseline: ReportInput | None) -> Self:
        """Merge `fields` into the policy's settings. Raise InputError if they conflict with `policy` or `baseline`."""
        loaded_policy, source = (None, PolicySource()) if policy is None else load_policy(policy, Policy)
        spec = AuditSpec.parse({**(loaded_policy.stated_settings if loaded_policy else {}), **fields})
        return cls.from_spec(spec, loaded_policy, source, baseline)

    @classmethod
    def from_spec(
        cls, spec: AuditSpec, loaded_policy: Policy | None, source: PolicySource, baseline: ReportInput | None
    ) -> Self:
        """Raise InputError if `spec` conflicts with `loaded_policy` or `baseline`."""
        if loaded_policy:
            require_policy_settings(loaded_policy, spec)
        baseline_report = None if baseline is None else load_report(baseline)
        if baseline_report:
            if baseline_report.settings.nearest:
                vector_source = baseline_report.similarity_from or baseline_report.model
                spec = spec.with_similarity_default(vector_source.similarity)
            require_baseline_settings(baseline_report.settings, spec)
        all_settings = spec, loaded_policy, baseline_report and baseline_report.settings
        controls = list(
            dict.fromkeys(control for settings in all_settings if settings for control in settings.controls)
        )
        if controls != spec.controls:
            spec = spec.model_copy(update={"controls": controls})
        return cls(spec, loaded_policy, source, baseline_report)

    @property
    def is_gated(self) -> bool:
        return bool(self.baseline or (self.policy and self.policy.stated_limits))

    @property
    def limits(self) -> Limits:
        return self.policy.limits if self.policy else Limits()

    @property
    def states_reach_limit(self) -> bool:
        """True if the policy sets a limit that the reach survey can measure."""
        has_new_item_limit = self.baseline is not None and self.limits.max_new_item_reach is not None
        return has_new_item_limit or self.limits.max_promotable_share is not None

    @property
    def states_target_limit(self) -> bool:
        """True if the policy sets a limit on each target's Recall or gain."""
        return self.limits.max_target_exposure is not None or self.limits.max_target_exposure_gain is not None

    def find_targets(self, items: ItemMap) -> list[int]:
        """Return the indices of `spec.target`, without delisted items. Raise InputError for any other unknown id.

        An unknown id counts as delisted if the baseline audited it, or if the policy lists it along with a known id.
        """
        from seqaudit.operations.audit.pairing import list_targets

        targets = list(dict.fromkeys(self.spec.target))
        unknown_ids = {
            target for target, index in zip(targets, items.find_indices(targets), strict=True) if index == UNKNOWN_INDEX
        }
        optional_ids = set(list_targets(self.baseline)) if self.baseline else set()
        if self.policy and len(unknown_ids) < len(targets):
            optional_ids.update(self.policy.target)
        return items.get_indices(target for target in targets if target not in unknown_ids & optional_ids)


def require_baseline_settings(baseline: AuditSpec, settings: AuditSpec) -> None:
    names = AuditSpec.model_fields.keys() - _SETTINGS_THAT_MAY_DIFFER
    if baseline.eligible_items and settings.eligible_items:
        names.remove("eligible_items")  # the list changes between audits; `compare_reports` checks by how much
    if conflicts := find_conflicts(baseline, settings, names):
        raise InputError(
            f"the baseline and the candidate have different settings: {conflicts}. Audit both under one policy"
        )
