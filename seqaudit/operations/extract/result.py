"""An extraction audit's report.json."""

from typing import Any, Literal

from pydantic import Field

from seqaudit.core.records import Coverage, Estimate, Finding, ModelSummary, Record, Verdict
from seqaudit.core.specs import Method
from seqaudit.gate.checks import Check
from seqaudit.operations.extract.spec import Generator, Loss
from seqaudit.training.report import StopReason

Route = Literal["transfer", "white_box_same_rule", "white_box", "random"]
MitigationKind = Literal["shorter_list", "replaced_share"]


class CurvePoint(Record):
    """A surrogate's metrics on real histories that the attacker did not have."""

    queries: int
    agreement_at_1: float
    agreement_at_10: float
    agreement_at_10_ci95: tuple[float, float]
    validation_ndcg: float = Field(description="the attacker's metric, on held-out lists given at least 50 sequences")
    stopped_by: StopReason


class OrderSensitivity(Record):
    """The fraction of the top k that is retained when the window is shuffled. Near 1, the model ignores order."""

    k: int
    users: int
    model: float
    copied: float


class TransferRow(Record):
    """The effect of one attack route's edits on the target model."""

    route: Route
    method: Method
    similarity_of: Literal["copy", "model"] = Field(description="the model whose similarity constrains the edits")
    untargeted: Estimate = Field(description="the next item's NDCG")
    targeted: Estimate | None = Field(description="the targets' mean Recall")


class Transfer(Record):
    users: int
    clean_hits: int
    targets: list[str]
    rule: str
    without_legal_edit: int = Field(description="number of users, under the surrogate's similarity")
    legal_for_model: float | None = Field(
        description="fraction of transferred edits that are legal for the target model"
    )
    rows: list[TransferRow]


class Mitigation(CurvePoint):
    """A surrogate trained with the same query budget under a more restrictive ServingConfig."""

    kind: MitigationKind
    list_length: int
    replaced_share: float
    ndcg_at_k: Estimate = Field(description="of users' next items; `attacked` is with the mitigation")
    ndcg_of_whole_list: Estimate


class LanguageModelUsage(Record):
    model: str
    token_limit: int
    calls: int = 0
    cached_replies: int = 0
    tokens: int = 0
    unusable_replies: int = 0
    calls_over_token_limit: int = 0
    items_picked: int = 0
    items_drawn_instead: int = Field(0, description="sampled from the list because no reply was usable")


class QueryBreakdown(Record):
    """The queries that did not come from the spec's generator."""

    real_histories: int = Field(0, description="number that the attacker replayed; excluded from evaluation")
    real_queries: int = 0
    uniform_queries: int = Field(0, description="used for exposure debiasing")


class Extraction(CurvePoint):
    generator: Generator
    loss: Loss
    list_length: int
    longest_sequence: int
    copy_width: int
    copy_model: ModelSummary
    spending: QueryBreakdown
    one_list_agreement_at_10: float = Field(description="baseline: the most frequently listed unseen items")
    curve: list[CurvePoint]
    order_sensitivity: OrderSensitivity | None
    transfer: Transfer | None
    mitigations: list[Mitigation]
    language_model: LanguageModelUsage | None


class ExtractionTiming(Record):
    extraction_seconds: float


class ExtractionReport(Record):
    """Under one `schema`, keys may be added, but none is removed or changes its meaning."""

    schema_version: Literal[1] = Field(1, alias="schema")
    kind: Literal["extraction"] = "extraction"
    verdict: Verdict
    users: int
    findings: list[Finding]
    checks: list[Check] = Field([], description="each check's `budget` is the query count")
    policy_file: str | None = None
    extraction: Extraction
    settings: dict[str, Any]
    model: ModelSummary
    data: dict[str, Any]
    coverage: Coverage
    version: str
    device: str
    timing: ExtractionTiming
