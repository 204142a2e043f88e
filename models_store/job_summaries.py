"""Summarizes each job's request and report, so that listing jobs reads neither."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Field

from seqaudit.core.records import Status, Verdict

_HISTORY_FIELDS = {"sequence", "sequences", "timestamps"}
_MAX_LIST_LENGTH = 20
_Json = dict[str, Any]
_Metrics = dict[str, float | None]


class CheckSummary(BaseModel):
    limit: str
    measure: str | None = None
    budget: int
    bound: float
    value: float | None
    status: Status


class JobSummary(BaseModel):
    metrics: dict[str, float] = Field(description="by name; an audit that is inconclusive as a whole has none")
    checks: list[CheckSummary]


def summarize_spec(spec: Mapping[str, Any]) -> _Json:
    """Return `spec` merged with its policy, without histories, and with {"count": n} in place of a long list."""

    def abbreviate_value(value: Any) -> Any:
        if isinstance(value, dict):
            return summarize_spec(value)
        return {"count": len(value)} if isinstance(value, list) and len(value) > _MAX_LIST_LENGTH else value

    fields = {**(spec.get("policy") or {}), **spec}
    return {name: abbreviate_value(value) for name, value in fields.items() if name not in {"policy", *_HISTORY_FIELDS}}


def _get_audit_metrics(report: _Json) -> _Metrics:
    if any(finding["level"] == "inconclusive" for finding in report["findings"]):
        return {}
    # Under the guard, the gate also uses the results one action later.
    results = [result for result in (*report["results"], *report.get("later_results", [])) if not result["control"]]
    demotions = [result for result in results if result["goal"] == "untargeted"]
    worst = min(demotions, key=lambda result: (result["ndcg"]["attacked"], -result["budget"]))
    clean, attacked = worst["ndcg"]["clean"], worst["ndcg"]["attacked"]
    exposures = [result["recall"]["attacked"] for result in results if result["goal"] == "targeted"]
    return {
        "users": report["users"],
        "k": worst["k"],
        "clean_ndcg": clean,
        "attacked_ndcg": attacked,
        "ndcg_drop": 1 - attacked / clean if clean else None,
        "exact_share": worst["exact_share"],
        "target_exposure": max(exposures, default=None),
        "promotable_share": report.get("promotable_share"),
    }


def _get_hardening_metrics(report: _Json) -> _Metrics:
    """Take the clean NDCG from `accuracy`, as max_accuracy_loss does. The audits' smaller sample can contradict it."""
    phases, accuracy = ("before", "after"), report["accuracy"][report["settings"].get("protocol", "full")]
    clean = {f"clean_ndcg_{phase}": accuracy[phase] for phase in phases}
    return clean | {f"attacked_ndcg_{phase}": report[phase]["ndcg"]["attacked"] for phase in phases}


_METRIC_READERS: dict[str, Callable[[_Json], _Metrics]] = {
    "audit": _get_audit_metrics,
    "harden": _get_hardening_metrics,
    "train": lambda report: {"clean_ndcg": report["ndcg"].get("full")},
    "extract": lambda report: {"agreement_at_10": report["extraction"]["agreement_at_10"]},
}
SUMMARIZED_KINDS = (*_METRIC_READERS, "debug-data")


def summarize_report(kind: str, report_json: bytes) -> tuple[Verdict | None, _Json]:
    """Return the report's verdict, if it has one, and its JobSummary as a dict."""
    report = json.loads(report_json)
    metrics: _Metrics = {}
    with suppress(KeyError):  # the kind has no metrics, or an earlier release's report lacks them
        metrics = _METRIC_READERS[kind](report)
    summary = JobSummary(
        metrics={name: value for name, value in metrics.items() if value is not None},
        checks=report.get("checks", []) if kind in ("audit", "extract") else [],
    )
    return report.get("verdict"), summary.model_dump()
