"""The specs of attack and recommend. Each field is a JSON key, a Python keyword and a CLI flag."""

from datetime import UTC, datetime
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from seqaudit.core.specs import MAX_K, Budget, GuardDepth, Moment, ThreatSpec
from seqaudit.core.validation import Id, Spec

MAX_HISTORY = 100_000
MAX_SEQUENCES = 10_000
_MAX_EPOCH_SECONDS = 1e11  # the year 5138; any date after 1973 exceeds it in milliseconds


def _convert_timestamp(value: object) -> object:
    """Convert a datetime or an ISO 8601 string to epoch seconds. Without an offset, it is in UTC."""
    if isinstance(value, str):
        if value.isdigit():  # some, such as 1701011201234, would parse as a date in the compact format
            raise ValueError("give epoch seconds as a number, not as a string, or a date as YYYY-MM-DD")
        try:
            value = datetime.fromisoformat(value)
        except ValueError:
            raise ValueError("a timestamp must be a number of epoch seconds, or an ISO 8601 date") from None
    if isinstance(value, datetime):
        return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
    if isinstance(value, int | float) and abs(value) >= _MAX_EPOCH_SECONDS:
        raise ValueError("a timestamp must be in epoch seconds, not in milliseconds or a smaller unit")
    return value


Timestamp = Annotated[float, BeforeValidator(_convert_timestamp, json_schema_input_type=float | str)]
Timestamps = Annotated[list[Timestamp], Field(max_length=MAX_HISTORY)]
History = Annotated[list[Id], Field(min_length=1, max_length=MAX_HISTORY)]


class Query(Spec):
    """One history. A model that does not use timestamps ignores them."""

    sequence: History = Field(description="item ids, oldest first")
    timestamps: Timestamps | None = Field(None, description="the time of each item, in epoch seconds or ISO 8601")
    query_timestamp: Timestamp | None = Field(None, description="the time of the recommendation")

    @model_validator(mode="after")
    def _validate_times(self) -> Self:
        _validate_times(self.sequence, self.timestamps, self.query_timestamp)
        return self


def _validate_times(sequence: list[str], timestamps: list[float] | None, query_timestamp: float | None) -> None:
    if timestamps is None:
        return
    if len(timestamps) != len(sequence):
        raise ValueError(f"timestamps has {len(timestamps):,} entries, and the sequence has {len(sequence):,} items")
    if any(later < earlier for earlier, later in pairwise(timestamps)):
        raise ValueError("timestamps must not decrease: list the events oldest first")
    if query_timestamp is not None and query_timestamp < timestamps[-1]:
        raise ValueError("query_timestamp must not precede the last of timestamps")


class RecommendSpec(Query):
    k: int = Field(20, ge=1, le=MAX_K, description="number of items to recommend")
    keep_seen: bool = Field(False, description="also recommend items from the history")
    guard_depth: GuardDepth = 0


class AttackSpec(ThreatSpec):
    sequence: History | None = Field(None, description="item ids, oldest first")
    sequences: list[History] | None = Field(
        None, min_length=1, max_length=MAX_SEQUENCES, description="several histories, instead of sequence"
    )
    timestamps: Timestamps | Annotated[list[Timestamps], Field(max_length=MAX_SEQUENCES)] | None = Field(
        None, description="the time of each item, in epoch seconds or ISO 8601; with sequences, a list for each"
    )
    query_timestamp: Timestamp | Annotated[list[Timestamp], Field(max_length=MAX_SEQUENCES)] | None = Field(
        None, description="the time of the recommendation; with sequences, one for all or one for each"
    )
    next_item: Id | None = Field(None, description="the item to demote; by default the top recommendation")
    target: Id | None = Field(None, description="the item to promote")
    budget: Budget = Field(1, description="maximum number of edits per history")
    moment: Moment = Field("immediate", description="later: the edits precede the history's newest event")
    exact_limit: float = Field(200.0, ge=0, description="auto: maximum cost of the exact method, in GFLOP")

    @model_validator(mode="after")
    def _validate_exclusive_fields(self) -> Self:
        if (self.sequence is None) == (self.sequences is None):
            raise ValueError("give either sequence or sequences")
        if self.next_item is not None and self.target is not None:
            raise ValueError("give next_item (to demote it) or target (to promote it), not both")
        if self.timestamps is not None or self.query_timestamp is not None:
            for query in self.list_queries():
                _validate_times(query.sequence, query.timestamps, query.query_timestamp)
        return self

    def list_queries(self) -> list[Query]:
        """Return each history with its timestamps."""
        sequences = self.sequences or [self.sequence or []]
        timestamps: list[Any] = self.timestamps or []
        if self.timestamps is None or self.sequences is None:
            timestamps = [self.timestamps] * len(sequences)
        query_timestamps: Any = self.query_timestamp
        if not isinstance(query_timestamps, list):
            query_timestamps = [query_timestamps] * len(sequences)
        is_flat = all(row is None or (isinstance(row, list) and list not in map(type, row)) for row in timestamps)
        if not is_flat or len(timestamps) != len(sequences):
            raise ValueError("timestamps must be one list for sequence, or one list for each of sequences")
        if len(query_timestamps) != len(sequences):
            raise ValueError("query_timestamp must be one timestamp, or one for each of sequences")
        return [
            Query.model_construct(sequence=sequence, timestamps=row, query_timestamp=query_timestamp)
            for sequence, row, query_timestamp in zip(sequences, timestamps, query_timestamps, strict=True)
        ]
