"""The result of debug-data. Within a `schema` version, keys may be added but are never removed or redefined."""

from typing import Any, Literal

from pydantic import Field

from seqaudit.core.records import Finding, Record, Status, Verdict
from seqaudit.data.spec import DataSummary
from seqaudit.operations.debug_data.spec import Mode, Objective, RowEdit

TrialEdit = RowEdit | Literal["random"]
Outcome = Literal["ranking_improves", "only_loss_improves", "nothing_improves", "too_few_users"]


class MetricChange(Record):
    """One metric of the unedited and the edited model, paired by user."""

    before: float
    after: float
    delta: float
    ci95: tuple[float, float]
    p_value: float = Field(description="two-sided, and not corrected for the number of trials")


class MetricChanges(Record):
    users: int = Field(description="the number of users in the ranking metrics")
    rmse: MetricChange
    auc: MetricChange
    precision: MetricChange
    hit_rate: MetricChange
    ndcg: MetricChange


class Trial(Record):
    edit: TrialEdit = Field(description="random is the control: it deletes the same number of randomly chosen rows")
    share: float
    rows: int
    validation: MetricChanges
    test: MetricChanges


class RowCounts(Record):
    """Counts of distinct user-item pairs. In implicit mode, only relevant pairs are counted."""

    training: int
    validation: int
    test: int
    unscored: int = Field(description="held out, but their user or item has no training row")
    repeats: int = Field(description="rows of the log that repeat a pair")


class DebugResult(Record):
    mode: Mode
    objective: Objective
    outcome: Outcome = Field(description="on the validation rows")
    recommended: Trial | None = Field(description="None unless validation ranking improves")
    lowest_loss: Trial = Field(description="the edit with the lowest validation RMSE")
    rmse_before: float = Field(description="on the test rows; weighted in implicit mode")
    rmse_after: float = Field(description="after the recommended edit; equal to rmse_before if there is none")
    accounts_ranked_by: Literal["change_score", "residual_score"]
    rows: RowCounts
    trials: list[Trial]


class GainCheck(Record):
    limit: Literal["max_ranking_gain"] = "max_ranking_gain"
    bound: float
    value: float | None
    status: Status
    borderline: bool = Field(False, description="the check passed, but some edit's 95% interval exceeds the bound")
    message: str


class DebugTiming(Record):
    debug_seconds: float


class DebugReport(Record):
    schema_version: Literal[1] = Field(1, alias="schema")
    verdict: Verdict
    findings: list[Finding]
    checks: list[GainCheck]
    debugging: DebugResult
    settings: dict[str, Any]
    data: DataSummary
    version: str = Field(description="the seqaudit version")
    device: str
    timing: DebugTiming
    # Polars DataFrames. They contain user ids, so they are written to separate files and excluded from report.json.
    suspect_rows: Any = Field(None, exclude=True, repr=False)
    suspect_accounts: Any = Field(None, exclude=True, repr=False)
    cleaned: Any = Field(None, exclude=True, repr=False)
