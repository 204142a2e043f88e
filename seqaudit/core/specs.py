"""Field types, limits and specs that several operations share."""

import hashlib
import json
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from seqaudit.core.validation import Id, Spec

ITEM_LIST_FIELDS = ("eligible_items", "attacker_items")
ItemList = Annotated[list[Id], Field(min_length=1)]
MAX_BUDGET = 20
MAX_TARGETS = 300
MAX_K = 1000
MAX_GUARD_DEPTH = 10
COOCCURRENCE_NEAREST = 200
Method = Literal["auto", "paper", "simalter", "random", "search", "exact"]
StrongMethod = Literal["auto", "search", "exact"]
EditOp = Literal["substitute", "insert", "delete"]
EditKind = Literal[EditOp, "append"]  # an append is an insert at the end of the history
Protocol = Literal["full", "sampled"]
Label = Literal["next", "top"]
Moment = Literal["immediate", "later"]  # later: the user's newest event follows the attacker's edits
SUBSTITUTION_ONLY_METHODS: tuple[Method, ...] = ("paper", "simalter")
Budget = Annotated[int, Field(ge=1, le=MAX_BUDGET)]
GuardDepth = Annotated[
    int,
    Field(
        ge=0,
        le=MAX_GUARD_DEPTH,
        description="interleave the rankings for the history without up to this many newest items; 0 disables it",
    ),
]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
MinSimilarity = Annotated[
    float, Field(ge=-1, le=1, description="minimum cosine of an injected item to a real one; -1 disables it")
]
Users = Annotated[
    Annotated[int, Field(ge=1)] | Literal["auto", "all"],
    Field(description="how many users; auto sizes each goal's sample for its confidence interval"),
]
Nearest = Annotated[
    int | None, Field(ge=1, le=100_000, description="allow each item's K most similar, instead of min_similarity")
]


class ItemListDigest(Spec):
    """Identifies a set of ids, regardless of their order and of duplicates."""

    count: int = Field(ge=1, description="the number of distinct ids")
    sha256: str = Field(description="hash of the sorted distinct ids")

    def __repr__(self) -> str:
        return f"{self.count:,} ids with SHA-256 {self.sha256[:12]}"

    __str__ = __repr__


def digest_item_list(value: object) -> object:
    """Return the ItemListDigest of a list of ids. Any other value, such as None or a digest, is returned unchanged."""
    if not isinstance(value, list):
        return value
    ids = sorted(set(map(str, value)))
    return ItemListDigest(count=len(ids), sha256=hashlib.sha256(json.dumps(ids).encode()).hexdigest())


DigestedItemList = Annotated[ItemListDigest | None, BeforeValidator(digest_item_list)]


def coerce_to_list(value: object) -> object:
    return value if isinstance(value, list) else list(value) if isinstance(value, tuple) else [value]


class ThreatSpec(Spec):
    """The fields that attacks and audits share."""

    demotes_misses: ClassVar[bool] = True  # whether to attack a demotion goal whose item is a miss on the clean history

    method: Method = Field("auto", description="the attack method")
    edits: Annotated[list[EditKind], BeforeValidator(coerce_to_list)] = Field(
        ["substitute"],
        min_length=1,
        max_length=4,
        description="the kinds of edit allowed; append inserts only at the end",
    )
    min_similarity: MinSimilarity = 0.5
    nearest: Nearest = None
    k: int = Field(10, ge=1, le=MAX_K, description="the cut-off of NDCG and Recall")
    protocol: Protocol = Field("full", description="rank among all unseen items, or among 100 sampled ones")
    keep_seen: bool = Field(False, description="rank among the history's items too")
    serving_filter: bool = Field(
        False, description="hide the polluted history's items; the ranked item cannot be injected"
    )
    guard_depth: GuardDepth = 0
    eligible_items: ItemList | None = Field(None, description="the only items that can be recommended")
    attacker_items: ItemList | None = Field(None, description="the only items that an edit may inject")
    seed: Seed = Field(0, description="seeds the user sample, the sampled items and random edits")
    candidates: int = Field(10, ge=1, le=1000, description="paper: substitutes re-scored at each position")
    queries: int = Field(
        140, ge=10, le=100_000, description="search: histories scored per user, goal and edit (4x to demote)"
    )
    max_candidates: int = Field(
        20_000_000, ge=1, description="exact: the maximum attacks to enumerate when the budget is above 1"
    )
    exact_limit: float = Field(
        4000.0, ge=0, description="auto: the maximum GFLOP for the exact method, for demotion and for promotion"
    )

    @model_validator(mode="after")
    def _check_threat(self) -> Self:
        if self.keep_seen and self.serving_filter:
            raise ValueError("keep_seen and serving_filter are mutually exclusive: choose one")
        if self.method in SUBSTITUTION_ONLY_METHODS and "substitute" not in self.edits:
            raise ValueError(f"method {self.method} only substitutes: use auto, search or exact")
        return self

    def with_similarity_default(self, similarity: str) -> Self:
        """Default to `nearest` if `similarity` is "cooccurrence", whose cosines have no fixed scale."""
        if similarity != "cooccurrence" or self.nearest is not None or "min_similarity" in self.model_fields_set:
            return self
        return self.model_copy(update={"nearest": COOCCURRENCE_NEAREST})

    def get_item_lists(self) -> dict[str, list[str]]:
        """Return the distinct ids of each item list that is set, sorted, by field name."""
        return {name: sorted(set(ids)) for name in ITEM_LIST_FIELDS if (ids := getattr(self, name)) is not None}


def excludes_seen_targets(spec: ThreatSpec) -> bool:
    """Return True if a target's means omit the users whose clean history contains it."""
    return spec.protocol == "full" and not spec.keep_seen
