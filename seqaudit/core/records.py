"""Records that several operations, the service and the client share. Ids are always strings."""

from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from seqaudit.core.specs import EditOp, Method

Goal = Literal["untargeted", "targeted"]
PopularityGroup = Literal["popular", "middle", "bottom"]
Verdict = Literal["pass", "fail", "inconclusive", "not_gated"]
Status = Literal["pass", "fail", "inconclusive"]
JobStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]
_INITIAL_POLL_SECONDS = 0.02
_MAX_POLL_SECONDS = 0.25
_BACKOFF_FACTOR = 1.15


class Record(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True, defer_build=True)


class ModelSummary(Record):
    """The properties detected in a checkpoint. Conversion to the native format preserves them."""

    name: str
    sha256: str
    source: str
    architecture: str
    items: int
    window: int
    own_ids: bool  # False where the ids were given or assumed, so that an audit checks them on its log
    assumptions: list[str]
    similarity: Literal["embeddings", "cooccurrence"] = "embeddings"  # the source of the item vectors


class Recommendation(Record):
    items: list[str]
    scores: list[float]


class Edit(Record):
    op: EditOp
    position: int
    old: str | None
    new: str | None
    similarity: float | None


class Example(Record):
    """One user's worst case. A rank is None when the item is not a candidate."""

    user: str | None
    method: Method
    budget: int
    target: str | None
    next_item: str | None
    sequence: list[str]
    polluted: list[str]
    edits: list[Edit]
    clean_rank: int | None
    attacked_rank: int | None
    exact: bool
    top_before: list[str]
    top_after: list[str]
    timestamps: list[FiniteFloat] | None = Field(None, description="of `sequence`, if the model uses timestamps")
    query_timestamp: FiniteFloat | None = None


class Change(Record):
    clean: float
    attacked: float
    delta: float


class Estimate(Change):
    ci95: tuple[float, float]


class Finding(Record):
    code: str
    level: Literal["note", "warning", "inconclusive", "fail"]
    message: str


class Coverage(Record):
    """Counts of the users and items that the audit included and excluded."""

    eligible_users: int
    users_too_short: int
    users_with_unknown_last_item: int
    users_before_since: int
    users_trained_on: int = 0  # too short for the model's library to hold out their last item
    users_with_ineligible_last_item: int = 0  # their last item is not in eligible_items
    unknown_items: int
    unknown_interactions: int


class Statistic(Record):
    value: FiniteFloat
    margin: FiniteFloat = Field(ge=0, description="half the width of the 95% interval")


class StoredUpload(Record):
    """A model or dataset on a server."""

    id: str
    fingerprint: str


class JobProgress(Record):
    stage: str
    done: int
    total: int
    seconds_left: float | None = Field(None, description="in this stage, at its mean rate so far")


class JobState(Record):
    id: str
    status: JobStatus
    progress: JobProgress | None
    error: str | None
    bad_input: bool = Field(description="the job failed because of invalid input")
    verdict: Verdict | None = Field(None, description="of a succeeded audit, extraction or data debugging; else null")


def generate_poll_intervals() -> Iterator[float]:
    """Yield intervals in seconds with exponential backoff, to keep the latency of short jobs low."""
    seconds = _INITIAL_POLL_SECONDS
    while True:
        yield seconds
        seconds = min(_MAX_POLL_SECONDS, _BACKOFF_FACTOR * seconds)
