"""The spec fields that every operation that trains a model shares."""

from typing import Annotated, Literal

from pydantic import Field

from seqaudit.core.specs import MinSimilarity, Nearest, Seed
from seqaudit.core.validation import Spec

Defense = Literal["none", "dirichlet", "advtrain", "consistency"]
Negatives = Annotated[
    Annotated[int, Field(ge=2)] | Literal["all"], Field(description="number of candidate items in the softmax")
]
MaxLen = Annotated[int, Field(ge=2, le=2000, description="maximum input length of the model")]


class LoopSpec(Spec):
    """The parameters of the training loop."""

    epochs: int = Field(200, ge=1, le=10_000, description="maximum number of epochs; the best epoch is saved")
    patience: int = Field(20, ge=1, le=10_000, description="stop after this many epochs without improvement")
    time_limit: float | None = Field(None, gt=0, description="stop training after this many seconds")
    learning_rate: float = Field(0.004, gt=0, le=1, description="AdamW's learning rate")
    weight_decay: float | None = Field(
        None, ge=0, le=10, description="AdamW's weight decay; the default increases with sparsity"
    )
    dropout: float | None = Field(None, ge=0, lt=1, description="dropout rate; the default increases with sparsity")
    seed: Seed = Field(0, description="random seed for the initial weights and the batch order")


class NextItemSpec(LoopSpec):
    """The parameters common to TrainSpec and HardenSpec."""

    defense: Defense = Field("none", description="the defense to train with")
    batch_size: int | None = Field(
        None, ge=1, le=65_536, description="mean histories per batch; by default, 2,048 items per batch"
    )
    negatives: Negatives = 256
    smoothing: float | None = Field(
        None, ge=0, lt=1, description="loss weight of the items that co-occur with the label"
    )
    min_similarity: MinSimilarity = 0.5
    nearest: Nearest = None
    strength: float = Field(2.0, gt=0, le=1000, description="consistency: initial weight of its loss term")
    step_size: float = Field(1.0, gt=0, le=100, description="advtrain: step size of the gradient ascent")

    def list_unfingerprinted_fields(self) -> set[str]:
        """Return the fields that a resume file's fingerprint omits, so that a run can resume with other values."""
        return {"epochs", "patience", "time_limit"}
