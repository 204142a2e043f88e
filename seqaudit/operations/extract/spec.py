"""The spec of extract and its workload limits. It does not import torch, so the web process can use it."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from seqaudit.core.specs import MAX_K, MAX_TARGETS, Budget, GuardDepth, MinSimilarity, Nearest, Seed, coerce_to_list
from seqaudit.core.validation import Spec
from seqaudit.models.architectures import Architecture

MAX_QUERIES = 2_000_000
MAX_LIST_ENTRIES = 200_000_000  # queries x list_length, at 4 bytes each
MAX_TRAINING_EXAMPLES = 400_000_000  # queries x epochs, summed over the main surrogate and one per mitigation
MAX_LENGTH = 500
MAX_WIDTH = 512
AGREEMENT_K = 10

Generator = Literal["mixed", "autoregressive", "random", "llm"]
Loss = Literal["listwise", "hinge"]
ListLength = Annotated[int, Field(ge=1, le=MAX_K)]


class ExtractSpec(Spec):
    queries: int = Field(250_000, ge=100, le=MAX_QUERIES, description="the attacker's query budget")
    list_length: ListLength = Field(100, description="number of item ids per list")
    keep_seen: bool = Field(False, description="lists may include items from the history")
    guard_depth: GuardDepth = 0
    real_histories: int = Field(0, ge=0, le=MAX_QUERIES, description="number of real histories that the attacker has")
    generator: Generator = Field("mixed", description="the attacker's query generator")
    loss: Loss | None = Field(None, description="by default listwise for mixed, and hinge for the papers' generators")
    exposure_debiasing: bool | None = Field(
        None, description="use queries for uniform sequences until 90% of the items are covered; by default for llm"
    )
    length: int | None = Field(
        None,
        ge=1,
        le=MAX_LENGTH,
        description="maximum query length; by default the model's window, up to 200 (50 for the papers' generators)",
    )
    arch: Architecture | None = Field(
        None, description="the surrogate's architecture; by default narm for a recurrent model, otherwise sasrec"
    )
    width: int | None = Field(
        None,
        ge=4,
        le=MAX_WIDTH,
        multiple_of=4,
        description="the surrogate's width; by default the model's, from 64 to 256",
    )
    epochs: int = Field(16, ge=1, le=300, description="training epochs at each point of the curve")
    time_limit: float | None = Field(
        None, gt=0, description="stop training after this many seconds, which makes the audit inconclusive"
    )
    users: int = Field(2000, ge=1, le=100_000, description="number of real histories to evaluate the surrogate on")
    transfer_users: int = Field(
        500, ge=0, le=10_000, description="number of those users to attack through the surrogate; 0 for none"
    )
    targets: int = Field(5, ge=0, le=MAX_TARGETS, description="transfer: target items, stratified by popularity")
    budget: Budget = Field(1, description="transfer: maximum substitutions per history")
    min_similarity: MinSimilarity = 0.5
    nearest: Nearest = None
    k: int = Field(10, ge=1, le=100, description="the cut-off of NDCG and Recall, for transfer and mitigations")
    shorter_lists: Annotated[list[ListLength], BeforeValidator(coerce_to_list)] = Field(
        [], max_length=4, description="mitigation: also extract the model from lists of these lengths"
    )
    replaced_shares: Annotated[list[Annotated[float, Field(gt=0, le=0.9)]], BeforeValidator(coerce_to_list)] = Field(
        [], max_length=4, description="mitigation: also extract with these fractions of each list randomized"
    )
    seed: Seed = Field(0, description="random seed for the queries, the initial weights and the user sample")

    @property
    def resolved_arch(self) -> Architecture:
        return self.arch or "sasrec"

    @property
    def resolved_loss(self) -> Loss:
        return self.loss or ("listwise" if self.generator == "mixed" else "hinge")

    @property
    def uses_debiasing(self) -> bool:
        return self.generator == "llm" if self.exposure_debiasing is None else self.exposure_debiasing

    @model_validator(mode="after")
    def _validate_workload(self) -> Self:
        if any(length >= self.list_length for length in self.shorter_lists):
            raise ValueError(f"shorter_lists must be shorter than list_length={self.list_length}")
        if self.queries * self.list_length > MAX_LIST_ENTRIES:
            raise ValueError(f"queries x list_length must be at most {MAX_LIST_ENTRIES:,}")
        surrogate_count = 1 + len(self.shorter_lists) + len(self.replaced_shares)
        if self.queries * self.epochs * surrogate_count > MAX_TRAINING_EXAMPLES:
            raise ValueError(
                f"queries x epochs x (1 + number of mitigations) must be at most {MAX_TRAINING_EXAMPLES:,}"
            )
        return self
