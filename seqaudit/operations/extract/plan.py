"""The validated spec and policy of an extraction, shared by the Python API, the CLI and the REST API."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ValidationError

from seqaudit.core.errors import InputError
from seqaudit.gate.policy import BasePolicy, PolicyInput, PolicySource, load_policy, require_policy_settings
from seqaudit.operations.extract.spec import ExtractSpec


class ExtractionPolicy(BasePolicy, ExtractSpec):
    pass


def _is_unknown_field_error(error: BaseException) -> bool:
    """Return True if `error` was raised while handling a pydantic error of type extra_forbidden."""
    if isinstance(error, ValidationError):
        return any(detail["type"] == "extra_forbidden" for detail in error.errors())
    return error.__context__ is not None and _is_unknown_field_error(error.__context__)


@dataclass(frozen=True)
class ExtractionPlan:
    spec: ExtractSpec
    policy: ExtractionPolicy | None
    source: PolicySource

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], policy: PolicyInput | None) -> Self:
        """`fields` may add to the policy's settings, but not contradict them."""
        if policy is None:
            return cls(ExtractSpec.parse(fields), None, PolicySource())
        try:
            loaded_policy, source = load_policy(policy, ExtractionPolicy)
        except InputError as error:
            hint = ". An extraction's policy holds the settings of extract, not of audit"
            raise InputError(f"{error}{hint if _is_unknown_field_error(error) else ''}") from None
        spec = ExtractSpec.parse({**loaded_policy.stated_settings, **fields})
        require_policy_settings(loaded_policy, spec)
        return cls(spec, loaded_policy, source)

    @property
    def limits(self) -> dict[Any, float]:
        return self.policy.stated_limits if self.policy else {}

    def require_inputs(self, has_titles: bool) -> None:
        if self.spec.generator != "llm":
            return
        if not has_titles:
            raise InputError("generator llm requires item titles: pass --titles, or upload titles with the dataset")
        # Imported lazily, because httpx would slow the startup of every command.
        from seqaudit.operations.extract.endpoint import load_endpoint_settings

        load_endpoint_settings()
