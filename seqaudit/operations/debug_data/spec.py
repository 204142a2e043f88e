"""Options and resource limits of debug-data. Imports no heavy library, because the web process uses it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from seqaudit.core.specs import MAX_K, Seed
from seqaudit.core.validation import Spec

MAX_ROWS = 25_000_000
MAX_ELEMENTS = 400_000_000  # (users + items) x factors^2; a fit stores about half as many outer-product elements
MAX_MULTIPLICATIONS = 2 * 10**13  # total over all fits and rankings

Mode = Literal["explicit", "implicit"]
Objective = Literal["loss", "ranking"]
RowEdit = Literal["delete", "modify"]


class DebugSpec(Spec):
    mode: Literal["auto", "explicit", "implicit"] = Field(
        "auto", description="fit the ratings, or only binary relevance; auto is explicit if the log has ratings"
    )
    rating_column: str | None = Field(
        None, max_length=1000, description="the rating column: a name or a 1-based number"
    )
    ignore_ratings: bool = Field(False, description="read no ratings: every row is relevant")
    relevant_rating: float = Field(4.0, description="the minimum rating of a relevant row")
    objective: Objective = Field(
        "loss", description="the held-out loss that the edits minimize: the ALS loss, or a pairwise ranking loss"
    )
    edits: list[RowEdit] = Field(["delete", "modify"], min_length=1, max_length=2, description="the edits to try")
    shares: list[Annotated[float, Field(gt=0, le=0.5)]] = Field(
        [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1],
        min_length=1,
        max_length=12,
        description="the shares of the training rows to edit",
    )
    factors: int = Field(10, ge=1, le=128, description="ALS: the dimension of the user and item vectors")
    regularization: float = Field(0.1, ge=1e-4, le=1e6, description="ALS: lambda, the L2 penalty on the vectors")
    sweeps: int = Field(15, ge=1, le=50, description="ALS: passes over users and items in a fit")
    alpha: float = Field(5.0, ge=0, le=1000, description="implicit: a relevant row has the confidence 1 + alpha")
    folds: int = Field(4, ge=2, le=10, description="cross-validation folds of the training rows")
    steps: int = Field(20, ge=1, le=100, description="gradient steps in each fold")
    step_size: float = Field(0.05, gt=0, le=1000, description="the learning rate of the gradient steps")
    k: int = Field(10, ge=1, le=MAX_K, description="the cut-off of precision, hit rate and NDCG")
    users: int = Field(10_000, ge=1, le=1_000_000, description="the maximum number of users in the ranking metrics")
    max_ranking_gain: float | None = Field(
        None, ge=0, le=1, description="fail if the recommended edit raises test AUC or NDCG by more than this"
    )
    seed: Seed = Field(0, description="seeds the split, the initial vectors and the random control")

    @model_validator(mode="after")
    def _check_ratings(self) -> Self:
        if self.ignore_ratings and (self.mode == "explicit" or self.rating_column is not None):
            raise ValueError("ignore_ratings cannot be combined with mode explicit or rating_column")
        return self
