"""The specs of harden and tables. Each field is a JSON key, a Python keyword and a CLI flag."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from seqaudit.core.specs import (
    MAX_K,
    MAX_TARGETS,
    Budget,
    EditKind,
    GuardDepth,
    ItemList,
    Protocol,
    Seed,
    StrongMethod,
    ThreatSpec,
    Users,
    coerce_to_list,
)
from seqaudit.core.validation import Spec
from seqaudit.models.architectures import PAPER_ARCHITECTURES, Architecture
from seqaudit.training.spec import Defense, MaxLen, Negatives, NextItemSpec

AccuracyLoss = Annotated[
    float, Field(ge=0, le=1, description="maximum relative loss of clean NDCG@10, under either protocol")
]

# The fields of ThreatSpec that training or epoch selection uses, besides the similarity rule.
TRAINED_THREAT_FIELDS = {"edits", "guard_depth", "serving_filter", "attacker_items"}
_REPORT_FIELDS = {"keep_seen", "eligible_items", "exact_limit", "comparison_users"}


def _copy_threat_field(name: str) -> Any:
    field = ThreatSpec.model_fields[name]
    return Field(field.default, description=field.description)


class HardenSpec(NextItemSpec):
    defense: Defense = Field("consistency", description="the defense to train with")
    max_accuracy_loss: AccuracyLoss = 0.02
    epochs: int = Field(40, ge=1, le=10_000, description="maximum number of epochs; the best epoch is saved")
    learning_rate: float = Field(0.001, gt=0, le=1, description="AdamW's learning rate")
    negatives: Negatives = 1024
    method: StrongMethod = Field("auto", description="the report's attack method")
    budget: Budget = Field(1, description="maximum edits per history, in validation and in the report")
    k: int = Field(10, ge=1, le=MAX_K, description="the cut-off of the report's attacks")
    protocol: Protocol = Field("full", description="the protocol of the report's attacks")
    users: Users = "auto"
    targets: int = Field(15, ge=0, le=MAX_TARGETS, description="number of target items in the report's attacks")
    edits: Annotated[list[EditKind], BeforeValidator(coerce_to_list)] = Field(
        ["substitute"], min_length=1, max_length=4, description="the kinds of edit to train against"
    )
    guard_depth: GuardDepth = 0
    keep_seen: bool = _copy_threat_field("keep_seen")
    serving_filter: bool = _copy_threat_field("serving_filter")
    eligible_items: ItemList | None = _copy_threat_field("eligible_items")
    attacker_items: ItemList | None = _copy_threat_field("attacker_items")
    exact_limit: Annotated[float, Field(ge=0)] = _copy_threat_field("exact_limit")
    comparison_users: int = Field(
        2000, ge=0, description="maximum users in the report's comparison with the guard; 0 omits it"
    )

    @model_validator(mode="after")
    def _check_threat(self) -> Self:
        if self.keep_seen and self.serving_filter:
            raise ValueError("keep_seen and serving_filter are mutually exclusive: choose one")
        return self

    def list_unfingerprinted_fields(self) -> set[str]:
        """Also omit threat fields at their defaults, so that the resume files of release 0.1.0 match."""
        fields = type(self).model_fields
        default_fields = {name for name in TRAINED_THREAT_FIELDS if getattr(self, name) == fields[name].default}
        return super().list_unfingerprinted_fields() | _REPORT_FIELDS | default_fields


class TablesSpec(Spec):
    arch: Annotated[list[Architecture], BeforeValidator(coerce_to_list)] = Field(
        list(PAPER_ARCHITECTURES), min_length=1, description="the architectures to train"
    )
    defense: Annotated[list[Defense], BeforeValidator(coerce_to_list)] = Field(
        ["dirichlet", "advtrain", "consistency"], description="the defenses to harden each with"
    )
    max_len: MaxLen = 50
    time_limit: float | None = Field(None, gt=0, description="training time limit per architecture, in seconds")
    defense_time_limit: float | None = Field(None, gt=0, description="time limit per defense, in seconds")
    max_accuracy_loss: AccuracyLoss = 0.02
    method: StrongMethod = Field("auto", description="the attack to run in addition to the paper's two")
    budget: Budget = Field(1, description="maximum edits per history")
    users: Annotated[int, Field(ge=1)] | Literal["all"] = Field(2000, description="number of users to attack")
    seed: Seed = Field(0, description="random seed for the weights, the users and the sampled items")
