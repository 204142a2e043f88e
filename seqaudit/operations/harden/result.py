"""The report of harden."""

from typing import Literal

from pydantic import Field

from seqaudit.core.records import Change, Estimate, Finding, ModelSummary, Record
from seqaudit.core.specs import Moment, Protocol
from seqaudit.training.report import RunReport

Configuration = Literal["original", "hardened", "guarded", "both"]
Attacker = Literal["similar_substitution", "free_append", "universal_payload"]


class AuditSummary(Record):
    """The main metrics and the findings of one audit."""

    ndcg: Estimate
    recall: Estimate
    target_recall: Estimate | None = Field(description="the mean over the targets")
    later_target_recall: Change | None = Field(None, description="one user action later, if the audit measured that")
    exact_share: float
    findings: list[Finding]


class Accuracy(Record):
    """Clean NDCG@10, paired by user."""

    before: float
    after: float
    ci95: tuple[float, float] = Field(description="95% confidence interval of after - before")


class AttackEffect(Estimate):
    is_exact: bool = Field(description="False if a stronger attack may exist")


class AttackSummary(Record):
    ndcg: AttackEffect = Field(description="of the users' next items")
    target_recall: AttackEffect | None = Field(description="the targets' exposure: their mean Recall")


class ConfigurationSummary(Record):
    clean_ndcg: float
    distinct_items: int = Field(description="in the users' clean top k lists")
    catalog_coverage: float = Field(description="distinct_items as a share of the eligible items")
    attacks: dict[Attacker, dict[Moment, AttackSummary]]


class DefenseComparison(Record):
    """The two models with and without the guard, under one edit of each attacker."""

    users: int
    promotion_users: int
    targets: list[str]
    guard_depth: int
    configurations: dict[Configuration, ConfigurationSummary]


class HardenReport(RunReport):
    original: ModelSummary
    accuracy: dict[Protocol, Accuracy]
    users: int = Field(description="number of users in each audit")
    threat: str
    before: AuditSummary
    after: AuditSummary = Field(description="with the original model's legal substitutes")
    after_own_similarity: AuditSummary
    drop_cut: float | None = Field(description="relative reduction of the NDCG drop, from before to after")
    comparison: DefenseComparison | None = Field(None, description="None if comparison_users is 0")
