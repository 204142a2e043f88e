"""The audit report, with the gate's checks and the baseline comparison."""

import hashlib
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeInt, WithJsonSchema, field_serializer

from seqaudit.core.records import (
    Change,
    Coverage,
    Estimate,
    Example,
    Finding,
    Goal,
    ModelSummary,
    PopularityGroup,
    Record,
    Statistic,
    Status,
    Verdict,
)
from seqaudit.core.specs import DigestedItemList, Method, Moment, Protocol
from seqaudit.gate.checks import Check, Measure
from seqaudit.operations.audit.spec import AuditSpec

MOMENT_SUFFIXES: dict[Moment, str] = {"immediate": "", "later": " one action later"}  # for sentences
PERCENTILE_COUNT = 100
# `depth` + 1 appended items; one substituted event; one appended item, after one more action of the user.
UncoveredAttack = Literal["more_appends", "substitution", "later_action"]
Percentiles = Annotated[list[NonNegativeInt], Field(min_length=PERCENTILE_COUNT, max_length=PERCENTILE_COUNT)]


class LengthBand(Record):
    min_length: int
    max_length: int
    users: int
    ndcg: Change


class AttackProfile(Record):
    """Statistics of the edits, over the attacks that changed a user's NDCG."""

    users: int
    top_k_overlap: float | None
    edit_kinds: dict[str, int]
    positions_from_end: dict[str, int]
    planted_items: dict[str, int]
    target_planted_share: float | None


class Result(Record):
    method: Method
    control: bool
    goal: Goal
    target: str | None
    popularity: PopularityGroup | None
    budget: int
    moment: Moment = Field("immediate", description="later: measured after one more action of the user")
    protocol: Protocol
    k: int
    ndcg: Estimate
    recall: Estimate
    exact_share: float = Field(description="for the untargeted goal, among the users with a clean hit if there are any")
    clean_hits: int
    certified_users: int | None
    certified_share: float | None
    ranked_item_seen: int
    counted_users: int | None = None  # the users in the means; None in a report whose means are over all users
    lost_hits: int | None = Field(None, description="the users with a clean hit who have none under attack")
    top_k_replaced: float | None = Field(
        None,
        description="the mean share of the clean top k that the attacks replace: over the users with a clean hit for "
        "the untargeted goal, and over the counted users for a target",
    )
    payload: list[str] | None = Field(None, description="the items that a universal attack appends to every history")
    payload_exact: bool | None = Field(
        None, description="True if no legal payload is stronger on the users that `payload` was chosen on"
    )
    profile: AttackProfile
    by_history_length: list[LengthBand]


class TargetGroup(Record):
    """The mean of the per-target means in a group, with a confidence interval paired by user."""

    method: Method
    budget: int
    group: PopularityGroup | Literal["all"]
    targets: list[str]
    ndcg: Estimate
    recall: Estimate


class PromotableItem(Record):
    item: str
    popularity: PopularityGroup
    recall: Change


class ItemReach(Record):
    """An item's Recall at k under the best one-item universal attack found for it."""

    item: str
    payload: list[str]
    reach: float = Field(description="measured on users that `payload` was not chosen on")
    reach_by_moment: dict[Moment, float] | None = Field(None, description="under the guard; `reach` is the higher one")
    ci95: tuple[float, float]
    clean_recall: float
    users: int = Field(description="the users in `reach` and `clean_recall`")
    transition_accounts: int = Field(description="the accounts in the log in which `item` directly follows `payload`")
    is_new: bool | None = Field(description="whether the item is new since the baseline; None if that is unknown")

    @property
    def moment(self) -> Moment:
        """The moment at which `reach` was measured."""
        reaches = self.reach_by_moment or {"immediate": self.reach}
        return max(reaches, key=reaches.__getitem__)


class ReachSurvey(Record):
    """The coverage of the survey behind `promotable_items` and `promotable_share`.

    Here, "new" includes the items whose novelty is undecided, and excludes `allowed_items`.
    """

    items: int = Field(description="the items that can be recommended: the denominator of promotable_share")
    payloads: int = Field(description="the items that the attacker may append")
    screened_payloads: int = Field(description="less than `payloads` if the catalogue is too large to cover")
    screening_users: int
    confirming_users: int = Field(description="the held-out users on which the listed items were measured")
    exact: bool = Field(description="every payload was tried on every selection user; else reaches are lower bounds")
    unmeasured_items: int = Field(0, description="items that may be promotable, but that promotable_share omits")
    unscreened_new_payloads: int = Field(description="the new items that were not tried as a payload")
    unconfirmed_new_items: int = Field(description="the new items that the screening found but that were not measured")
    unlisted_new_reach: float | None = Field(description="the highest reach of a new item that is not listed")
    untargeted: Result | None = Field(description="the one-item universal attack on the users' next items")


class Novelty(Record):
    """The number of items that are new since the baseline, excluding `allowed_items`."""

    baseline_sha256: str = Field(description="of the baseline's model")
    new_items: int
    undecided_items: int = Field(description="items that neither timestamps nor pairing.json show to be new or old")
    allowed_items: list[str] = Field([], description="from the policy")


class WiderThreats(Record):
    """Attacks outside the configured threat model, measured on the first users of the sample."""

    users: int
    free_append: list[Result]
    later_free_append: list[Result] = Field([], description="under the guard: the targets, one action later")
    append_worst_case: "WorstCase | None" = Field(None, description="of both lists; the baseline comparison uses it")
    certified_users: int
    certified_robbed_by_free_append: int
    certified_robbed_by_serving_filter: int

    def list_promotions(self) -> list[Result]:
        """Return the targets' results under the free append, at every moment."""
        return self.free_append[1:] + self.later_free_append


class RankingQuality(Record):
    ndcg: Statistic
    recall: Statistic


class GuardAssessment(Record):
    """What the guard guarantees and costs, on the report's `users`. It is not a defense against promotion."""

    depth: int = Field(description="guard_depth, or 1 if the audit had no guard")
    is_applied: bool = Field(description="False if the audit had no guard, so that nothing is guaranteed yet")
    unguarded: RankingQuality = Field(description="on clean histories")
    guarded: RankingQuality = Field(description="on clean histories")
    certified: RankingQuality = Field(description="a lower bound under the guard, after any `depth` appended items")
    ndcg_cost: Statistic | None = Field(description="the share of clean NDCG that the guard loses; None without a hit")
    uncovered: dict[UncoveredAttack, Result] = Field(
        {}, description="if is_applied: the demotions that `certified` does not cover, with no similarity rule"
    )


class Regression(Record):
    """One measure at one budget, for the baseline and the candidate."""

    measure: Measure
    label: str = Field(description="a human-readable name of the measure")
    budget: int
    baseline: float
    candidate: float
    regression: float = Field(description="in the unit of max_regression; above 0 is worse")
    ci95: tuple[float, float]
    divisor: float | None = Field(None, description="regression is the degradation divided by this value")
    max_possible: float = Field(1, description="the regression if the candidate had the worst possible value")
    is_saturated: bool = Field(False, description="both values are at an end of the measure's range")


class Comparison(Record):
    model: ModelSummary = Field(description="the baseline's model")
    audited_at: datetime | None = Field(None, description="the baseline's timing.finished_at")
    data_name: str | None = Field(None, description="the name of the baseline's log")
    guard_depth: int = Field(0, description="the baseline's setting")
    users: int = Field(description="the number of the candidate's users that were compared")
    paired: bool = Field(True, description="False if the means of two independent samples were compared")
    regressions: list[Regression]


class PinnedSimilarity(Record):
    """The item vectors that determined which edits were legal."""

    model: ModelSummary = Field(description="the model that the vectors come from")
    sha256: str = Field(description="hash of the ids and vectors; equal hashes imply equal similarities")
    width: int
    missing_items: int = Field(description="items of the audited model that have no vector here")
    items: str | None = Field(description="packed JSON array of ids; None in report.json, or above the size limit")
    vectors: str | None = Field(description="packed int16 [items, width], each row scaled to fill the range")


class Pairing(Record):
    """Data for comparing another audit with this one. Packed fields are private: set only in pairing.json.

    Packed means little-endian, then zlib, then base64.
    """

    format: Literal[1, 2] = Field(1, description="the packed fields are in report.json (1) or pairing.json (2)")
    users: str = Field(description="packed int64 [users]: a hash of each id and the seed")
    ndcg: str = Field(
        description="packed float32 [clean and then each budget, users, untargeted and then each target]; "
        "NaN where a target's means exclude the user"
    )
    similarity: PinnedSimilarity | None = Field(description="None if the threat has no similarity rule")
    substitute_counts: Percentiles | None = Field(
        None, description="percentiles 0 to 99 of the number of legal substitutes of the items in the users' windows"
    )
    required_substitute_counts: Percentiles | None = Field(
        None, description="the baseline's percentiles, if similarity thresholds were lowered where needed to reach them"
    )
    thresholds: str | None = Field(None, description="packed float32 [items]; NaN means min_similarity")
    catalog: str | None = Field(None, description="packed JSON array of the model's item ids")
    item_lists: dict[str, list[str]] = Field({}, description="private: the ids behind each digest in `settings`")
    sha256: str | None = Field(
        None, description="hash of users, ndcg and thresholds; matches pairing.json to report.json"
    )

    @property
    def has_user_results(self) -> bool:
        return bool(self.users)

    def redact(self) -> Self:
        """Return a copy without per-user or per-item data."""
        if not self.has_user_results:
            return self
        digest = hashlib.sha256(f"{self.users} {self.ndcg} {self.thresholds}".encode()).hexdigest()
        similarity = self.similarity and self.similarity.model_copy(update={"items": None, "vectors": None})
        private_fields: dict[str, Any] = {
            "users": "",
            "ndcg": "",
            "thresholds": None,
            "catalog": None,
            "item_lists": {},
        }
        return self.model_copy(update={**private_fields, "similarity": similarity, "sha256": digest})


class Exposure(Record):
    """Recall of a target, or its mean over targets."""

    gain: Statistic
    attacked: Statistic
    moment: Moment = Field("immediate", description="under the guard, the moment at which a target's Recall is higher")


class WorstCase(Record):
    """Aggregates of each user's worst case over all methods that ran at one budget."""

    budget: int
    methods: list[Method]
    clean_ndcg: Statistic
    attacked_ndcg: Statistic
    ndcg_drop: Statistic | None = Field(description="None if no user has a clean hit")
    recall_drop: Statistic | None
    targets: dict[str, Exposure] = Field(description="by id, excluding targets that every audited user has seen")
    target_mean: Exposure | None


class Timing(Record):
    attack_seconds: float
    finished_at: datetime | None = Field(None, description="in UTC")


class AuditSettings(AuditSpec):
    """The spec as stored in a report. Unknown keys are allowed, because a later release may add settings."""

    model_config = ConfigDict(extra="allow")

    # The lists themselves are in `Pairing.item_lists`.
    eligible_items: DigestedItemList = None  # type: ignore[assignment]
    attacker_items: DigestedItemList = None  # type: ignore[assignment]


class Report(Record):
    """An audit's report.json. Under one `schema`, keys may be added, but none is removed or changes its meaning."""

    schema_version: Literal[1] = Field(1, alias="schema")
    verdict: Verdict
    users: int
    promotion_users: int | None = Field(
        None, description="the targets were audited on this many of the first `users`; None means on all of them"
    )
    findings: list[Finding]
    checks: list[Check] = Field([], description="these and the inconclusive findings determine the verdict")
    policy_file: str | None = Field(None, description="relative to the audit's working directory")
    baseline: Comparison | None = None
    results: list[Result]
    later_results: list[Result] = Field([], description="under the guard: the targets of `results`, one action later")
    guard: GuardAssessment | None = None
    worst_cases: list[WorstCase] = Field([], description="by budget; limits and the baseline comparison use these")
    target_groups: list[TargetGroup]
    most_promotable: list[PromotableItem]
    promotable_items: list[ItemReach] = Field(
        [], description="the new items and the other items with the highest reach, by descending reach"
    )
    promotable_share: float | None = Field(None, description="the share of the catalogue with a reach of 0.5 or more")
    reach_survey: ReachSurvey | None = Field(None, description="None if the audit did not survey the catalogue")
    novelty: Novelty | None = Field(None, description="None if the audit had no baseline")
    last_event_time: float | None = Field(None, description="epoch seconds of the log's last event, if it has times")
    wider_threats: WiderThreats | None
    threat: str
    settings: Annotated[AuditSettings, WithJsonSchema({"type": "object"})] = Field(
        description="every field of the audit's spec, with the seed"
    )
    model: ModelSummary
    similarity_from: ModelSummary | None
    data: dict[str, Any] = Field(description="the log's name, sha256, layout and counts")
    coverage: Coverage
    version: str = Field(description="the seqaudit version")
    device: str
    timing: Timing
    titles: dict[str, str] = Field({}, description="by id, for the targets and the most injected items")
    pairing: Pairing = Field(repr=False)
    # Stored in examples.jsonl, not report.json, because they contain users' histories.
    examples: list[Example] = Field([], exclude=True)

    @field_serializer("pairing")
    def _redact_pairing(self, pairing: Pairing) -> Pairing:
        return pairing.redact()

    @field_serializer("titles")
    def _redact_titles(self, titles: dict[str, str]) -> dict[str, str]:
        """Omit the titles of other items, which would reveal the items in the examples' histories."""
        public_items = self.collect_public_items()
        return {item: title for item, title in titles.items() if item in public_items}

    def count_sampled_users(self, *, is_promotion: bool) -> int:
        """Return the size of the promotion sample, or of the demotion sample."""
        return (self.promotion_users or self.users) if is_promotion else self.users

    def collect_public_items(self) -> set[str]:
        """Return the ids of the items that report.json names."""
        results = [*self.results, *self.later_results, *(self.guard.uncovered.values() if self.guard else [])]
        if self.wider_threats:
            results += self.wider_threats.free_append + self.wider_threats.later_free_append
        if self.reach_survey and self.reach_survey.untargeted:
            results.append(self.reach_survey.untargeted)
        items = {item for entry in self.promotable_items for item in (entry.item, *entry.payload)}
        for result in results:
            items.update(filter(None, (result.target, *result.profile.planted_items, *(result.payload or []))))
        return items


def build_report_schema() -> dict[str, Any]:
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **Report.model_json_schema(mode="serialization")}


class Verification(Record):
    """The result of `seqaudit.verify`.

    Attributes:
        verdict: "fail" if there are faults; otherwise "pass", or "inconclusive" if the report has no examples.
        examples: The number of examples replayed.
        faults: One message for each mismatch between the report and the replay.
        promotable_items: The number of the report's promotable items, whose payloads were checked for legality.
        replayed_promotable_items: How many of them were replayed: all if the audit's log was given, else 0.
    """

    verdict: Status = Field(description="inconclusive if the report has no examples")
    examples: int
    faults: list[str]
    promotable_items: int = 0
    replayed_promotable_items: int = 0
