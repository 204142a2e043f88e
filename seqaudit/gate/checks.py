"""Comparison of one measurement with one limit."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from seqaudit.core.formatting import format_count
from seqaudit.core.records import Record, Status

LimitName = Literal[
    "max_ndcg_drop",
    "max_recall_drop",
    "min_attacked_ndcg",
    "min_clean_ndcg",
    "min_certified_share",
    "min_certified_ndcg",
    "min_exact_share",
    "max_target_exposure_gain",
    "max_target_exposure",
    "max_regression",
    "max_promotable_share",
    "max_new_item_reach",
    "max_extraction_agreement",
]
Measure = Literal[
    "attacked_ndcg",
    "ndcg_drop",
    "target_exposure_gain",
    "target_exposure",
    "append_ndcg_drop",
    "append_target_exposure_gain",
    "certified_ndcg",
    "promotable_share",
]


class Check(Record):
    """One limit, applied at one budget to each user's worst case over all methods."""

    limit: LimitName
    measure: Measure | None = Field(None, description="for max_regression, the metric compared with the baseline")
    bound: float
    value: float | None = Field(description="None if it could not be measured; status is then inconclusive")
    ci95: tuple[float, float] | None
    budget: int
    target: str | None = Field(None, description="for a limit on targets, the target with the largest value")
    payload: list[str] | None = Field(None, description="for max_new_item_reach, the items that promote `target`")
    status: Status
    borderline: bool = Field(False, description="bound is inside ci95")
    message: str = Field(description="human-readable; contains no history and no user id")
    line: int | None = Field(None, description="1-based line in the policy file; None if no file sets this limit")


@dataclass(frozen=True)
class Measurement:
    value: float
    ci95: tuple[float, float] | None
    template: str  # the start of Check.message, with "{}" as the placeholder for `value`
    is_share: bool = True  # format `value` as a percentage
    target: str | None = None


def build_unmeasured_check(limit: LimitName, bound: float, budget: int, reason: str) -> Check:
    message = f"{limit} cannot be measured: {reason}."
    return Check(limit=limit, bound=bound, value=None, ci95=None, budget=budget, status="inconclusive", message=message)


def format_budget_phrase(budget: int) -> str:
    return f"With {format_count(budget, 'edit')}"


def check_limit(name: LimitName, bound: float, budget: int, measurement: Measurement | str) -> Check:
    """Compare `measurement` with `bound`. A str is the reason that there is no measurement, which is inconclusive."""
    if isinstance(measurement, str):
        return build_unmeasured_check(name, bound, budget, measurement)
    is_maximum, number_format = name.startswith("max_"), ".1%" if measurement.is_share else ".4f"
    is_satisfied = measurement.value <= bound if is_maximum else measurement.value >= bound
    relation = ("within" if is_satisfied else "over") if is_maximum else ("not under" if is_satisfied else "under")
    description = measurement.template.replace("{}", format(measurement.value, number_format), 1)
    return Check(
        limit=name,
        bound=bound,
        value=measurement.value,
        ci95=measurement.ci95,
        budget=budget,
        target=measurement.target,
        status="pass" if is_satisfied else "fail",
        borderline=measurement.ci95 is not None and measurement.ci95[0] <= bound <= measurement.ci95[1],
        message=f"{description}, which is {relation} the limit of {bound:{number_format}}.",
    )
