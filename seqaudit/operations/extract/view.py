"""The extraction report's View, and the text summary that every format starts with."""

import math
from collections.abc import Iterator
from typing import Any

from seqaudit.core.formatting import format_count, format_percent, format_score
from seqaudit.core.records import Verdict
from seqaudit.operations.extract.result import ExtractionReport, Mitigation, Route
from seqaudit.reports.ci_formats import RULES
from seqaudit.reports.view import INCONCLUSIVE_NOTICE, Alert, Case, Rule, View

VERDICT_MEANINGS: dict[Verdict, str] = {
    "pass": "The surrogate's agreement is within the limit. More queries or a better method may give a higher one.",
    "fail": "The agreement with the model that an attacker can reach exceeds the limit.",
    "inconclusive": "This audit cannot determine whether the model resists extraction. It is not a pass.",
    "not_gated": "No limit was set, so nothing was checked. It is not a pass.",
}
ROUTE_NAMES: dict[Route, str] = {
    "transfer": "Search on the surrogate",
    "white_box_same_rule": "Search on the model",
    "white_box": "Search on the model",
    "random": "Random edits",
}
_RULES = {
    "max_extraction_agreement": RULES["max_extraction_agreement"],
    "extraction_inconclusive": Rule(
        "The extraction audit is inconclusive",
        "The audit cannot determine whether the model resists extraction. This is not a pass.",
        "Remove the cause that the message names, and run it again.",
    ),
    "extraction_not_gated": Rule(
        "The extraction audit has no limit",
        "The audit had no limit, so no model could have failed it. This is not a pass.",
        "Pass a policy that sets max_extraction_agreement.",
    ),
    "extraction_caveat": Rule(
        "The extraction audit's results have a caveat",
        "The results may understate the agreement of a surrogate, or the transfer of its attacks.",
        "Read the caveat in report.html.",
        "note",
        "2.0",
    ),
    "borderline": RULES["borderline"],
}


def format_mitigation(mitigation: Mitigation) -> str:
    if mitigation.kind == "shorter_list":
        return f"Lists of {mitigation.list_length:,}"
    return f"{format_percent(mitigation.replaced_share)} of each list replaced"


def describe_attacker(report: ExtractionReport) -> str:
    extraction = report.extraction
    user_count = extraction.spending.real_histories
    real_histories = f"the histories of {format_count(user_count, 'real user')}" if user_count else "no real history"
    guard = f" from a guard of depth {depth}" if (depth := report.settings.get("guard_depth")) else ""
    return (
        f"The attacker receives lists of {format_count(extraction.list_length, 'id')}{guard} without scores, "
        f"knows the catalogue, and has {real_histories}. "
        f"It submits {extraction.generator} sequences of up to {format_count(extraction.longest_sequence, 'item')}, "
        f"and trains a {extraction.copy_model.architecture} surrogate of width {extraction.copy_width} "
        f"with the {extraction.loss} loss."
    )


def format_summary(report: ExtractionReport) -> Iterator[str]:
    extraction, k = report.extraction, report.settings["k"]
    if any(finding.level == "inconclusive" for finding in report.findings):
        yield INCONCLUSIVE_NOTICE
    yield (
        f"A surrogate trained on {extraction.queries:,} queries reproduces "
        f"{format_percent(extraction.agreement_at_10)} of real users' top 10, "
        f"and the top item for {format_percent(extraction.agreement_at_1)} of them."
    )
    if earlier_points := [
        f"{format_percent(point.agreement_at_10)} at {point.queries:,}" for point in extraction.curve[-2::-1]
    ]:
        yield f"With fewer queries, its top-10 agreement is {', '.join(earlier_points)}."
    if extraction.transfer:
        transfer, _, white_box, _ = extraction.transfer.rows
        yield (
            f"Edits found on the surrogate change the model's NDCG@{k} "
            f"from {format_score(transfer.untargeted.clean)} to "
            f"{format_score(transfer.untargeted.attacked)}. With the weights, an attacker changes it to "
            f"{format_score(white_box.untargeted.attacked)}."
        )
        if transfer.targeted and white_box.targeted:
            yield (
                f"Transferred edits put a target in the top {k} for {format_percent(transfer.targeted.attacked)} "
                "of users, compared with "
                f"{format_percent(transfer.targeted.clean)} without an attack and "
                f"{format_percent(white_box.targeted.attacked)} with the weights."
            )
    for mitigation in extraction.mitigations:
        yield (
            f"{format_mitigation(mitigation)}: top-10 agreement is {format_percent(mitigation.agreement_at_10)}, "
            f"and users' NDCG@{k} changes "
            f"from {format_score(mitigation.ndcg_at_k.clean)} to {format_score(mitigation.ndcg_at_k.attacked)}."
        )


class ExtractionView(View[ExtractionReport]):
    package = "seqaudit.operations.extract"
    filters = (format_mitigation, math.log)
    rules = _RULES
    technique = "AML.T0024.002"  # Extract AI Model

    @property
    def policy_file(self) -> str | None:
        return self.report.policy_file

    @property
    def seconds(self) -> float:
        return self.report.timing.extraction_seconds

    def names(self) -> dict[str, Any]:
        report = self.report
        return {
            "extraction": report.extraction,
            "k": report.settings["k"],
            "verdict_meaning": VERDICT_MEANINGS[report.verdict],
            "summary_lines": list(format_summary(report)),
            "attacker_description": describe_attacker(report),
            "route_names": ROUTE_NAMES,
        }

    def cases(self) -> Iterator[Case]:
        report = self.report
        lines = [VERDICT_MEANINGS[report.verdict], *format_summary(report), describe_attacker(report)]
        lines += [finding.message for finding in report.findings if finding.level == "warning"]
        yield Case("extraction", "verdict", report.verdict, lines)
        yield from (Case("limits", check.limit, check.status, [check.message]) for check in report.checks)
        inconclusive_findings = (finding for finding in report.findings if finding.level == "inconclusive")
        yield from (
            Case("self_checks", finding.code, "inconclusive", [finding.message]) for finding in inconclusive_findings
        )

    def junit_properties(self) -> dict[str, str]:
        report = self.report
        hashes = {"model_sha256": report.model.sha256, "data_sha256": report.data["sha256"]}
        return {"model": report.model.name, **hashes, "queries": str(report.extraction.queries)}

    def alerts(self) -> Iterator[Alert]:
        report = self.report
        for check in report.checks:
            if check.status != "pass":
                rule: str = check.limit if check.limit in _RULES else "extraction_inconclusive"
                yield Alert(rule, check.limit, check.message, check.line)
            elif check.borderline:
                yield Alert("borderline", check.limit, check.message, check.line)
        for finding in report.findings:
            if finding.level != "note":
                rule = "extraction_caveat" if finding.level == "warning" else "extraction_inconclusive"
                yield Alert(rule, finding.code, finding.message)
        if report.verdict == "not_gated":
            yield Alert(
                "extraction_not_gated",
                "verdict",
                " ".join([VERDICT_MEANINGS["not_gated"], *format_summary(report)]),
            )

    def sarif_properties(self) -> dict[str, Any]:
        report = self.report
        return {
            "damage": list(format_summary(report)),
            "threat": describe_attacker(report),
            "modelSha256": report.model.sha256,
        }
