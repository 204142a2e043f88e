"""The audit's spec and policy. Each field is a JSON key, a Python keyword and a CLI flag."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from seqaudit.core.specs import (
    MAX_BUDGET,
    MAX_TARGETS,
    SUBSTITUTION_ONLY_METHODS,
    Budget,
    Label,
    ThreatSpec,
    Users,
    coerce_to_list,
)
from seqaudit.core.validation import Id
from seqaudit.gate.policy import BasePolicy


class AuditSpec(ThreatSpec):
    demotes_misses: ClassVar[bool] = False  # a user without a clean hit adds 0 to every metric, attacked or not

    budget: Annotated[list[Budget], BeforeValidator(coerce_to_list, json_schema_input_type=int | list[int])] = Field(
        [1], min_length=1, max_length=MAX_BUDGET, description="maximum number of edits; several values give a curve"
    )
    users: Users = "auto"
    targets: Annotated[int, Field(ge=0, le=MAX_TARGETS)] | Literal["all"] = Field(
        15, description="number of items to promote, evenly spaced by popularity; all finds the most promotable"
    )
    target: Annotated[list[Id], BeforeValidator(coerce_to_list)] = Field(
        [], max_length=MAX_TARGETS, description="items to promote, instead of the count"
    )
    examples: Annotated[int, Field(ge=0)] | Literal["all"] = Field(
        100, description="number of worst-case users to report per result"
    )
    label: Label = Field("next", description="demote the user's last item, or the model's own top recommendation")
    since: float | str | None = Field(
        None, description="keep only users whose last item is later than this date or epoch time"
    )
    controls: Annotated[list[Literal["paper", "simalter", "random"]], BeforeValidator(coerce_to_list)] = Field(
        [], max_length=3, description="control methods to run in addition to method; random always runs"
    )
    universal: bool = Field(
        False, description="append one payload to every history: chosen on half of the users, reported on the others"
    )
    survey_limit: float = Field(1200.0, ge=1, le=1e9, description="the approximate GFLOP of the reach survey")

    @model_validator(mode="after")
    def _check_universal(self) -> Self:
        if self.universal and (methods := {self.method, *self.controls} & set(SUBSTITUTION_ONLY_METHODS)):
            raise ValueError(
                f"universal appends, and method {min(methods)} only substitutes: use auto, search or exact"
            )
        return self


class Policy(BasePolicy, AuditSpec):
    pass
