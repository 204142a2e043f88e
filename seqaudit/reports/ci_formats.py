"""Renderers for CI systems: JUnit XML, and the subset of SARIF 2.1.0 that GitHub's code scanning reads."""

import hashlib
import json
import re
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from seqaudit.core.formatting import escape_controls
from seqaudit.core.records import Verdict
from seqaudit.reports.view import Alert, Case, Rule, View

# No verdict maps to <skipped>, because CI systems display it as success.
_JUNIT_TAGS: dict[Verdict, str] = {"fail": "failure", "inconclusive": "error", "not_gated": "error"}
# GitHub rejects a SARIF result without a location, so this path is used if the report has no policy_file.
_DEFAULT_POLICY_FILE = "seqaudit.toml"
_DEFAULT_HELP = (
    "Open report.html from the same audit: it shows the edits and their positions in the histories. "
    "Keep the model out of production, or change the limit if the risk is accepted."
)


RULES = {
    "max_ndcg_drop": Rule(
        "Small history edits reduce NDCG too much",
        "An attacker who edits a user's history lowers NDCG by a larger share of its clean value than is allowed.",
        _DEFAULT_HELP,
    ),
    "max_recall_drop": Rule(
        "Small history edits reduce Recall too much",
        "An attacker who edits a user's history lowers Recall by a larger share of its clean value than is allowed.",
        _DEFAULT_HELP,
    ),
    "min_attacked_ndcg": Rule(
        "NDCG under attack is too low",
        "On histories that an attacker has edited, NDCG is below the limit.",
        _DEFAULT_HELP,
    ),
    "min_clean_ndcg": Rule(
        "NDCG on clean histories is too low",
        "Before any attack, NDCG is below the limit. An inaccurate model can appear robust.",
        "Check that the item ids and settings belong to this checkpoint, and that its training finished.",
    ),
    "min_certified_share": Rule(
        "Too few users are certified",
        "Of the users with a clean hit, too few are proved to keep it under every attack that the threat allows.",
        _DEFAULT_HELP,
    ),
    "min_certified_ndcg": Rule(
        "The NDCG guaranteed against appended items is too low",
        "The NDCG that the guard guarantees against any appended items is below the limit. Without the guard it is 0.",
        "Apply the guard in serving, and audit with a guard_depth of at least the budget. If both are done, improve "
        "the model's clean ranks, which determine the guarantee.",
    ),
    "min_exact_share": Rule(
        "The attack is exact for too few users",
        "For too many users the worst legal attack may not have been found, so the damage may be understated.",
        "Raise exact_limit, use method exact, or audit a smaller budget.",
    ),
    "max_target_exposure_gain": Rule(
        "Small history edits promote an item too far",
        "An attacker who edits users' histories brings a target item into more top lists than is allowed.",
        _DEFAULT_HELP,
    ),
    "max_target_exposure": Rule(
        "A target item reaches too many top lists",
        "Under attack, a target item is in more top lists than is allowed, counting those that it was in already.",
        _DEFAULT_HELP,
    ),
    "max_regression": Rule(
        "The model is easier to manipulate than its baseline",
        "The model is significantly worse under attack than its baseline, by more than the limit.",
        _DEFAULT_HELP,
    ),
    "max_promotable_share": Rule(
        "Too much of the catalogue can be promoted",
        "For too many items, one payload appended to every history puts the item in half of the users' top lists.",
        "Open report.html from the same audit: it lists the most promotable items and their payloads. "
        "Keep the model out of production, or change the limit if the risk is accepted.",
    ),
    "max_new_item_reach": Rule(
        "One view promotes a new item to most users",
        "One payload appended to every history puts an item that is new since the baseline in more top lists than is "
        "allowed. Fake accounts in the training data cause this, and so does a genuine launch.",
        "Review the accounts that viewed the payload and then the item. If they are fake, remove them and retrain. "
        "If the launch is genuine, add the item to allowed_items under [limits] in the policy.",
    ),
    "max_extraction_agreement": Rule(
        "The model is too easy to extract",
        "A surrogate trained on the recommendation lists alone shares more of the model's top 10 than is allowed.",
        "Only `seqaudit extract` measures this. Its report.html shows the effect of a rate limit or a shorter list.",
    ),
    "inconclusive": Rule(
        "The audit is inconclusive",
        "The audit cannot determine whether the model is robust. This is not a pass.",
        "Fix the cause that the message names, and audit again.",
    ),
    "not_gated": Rule(
        "The audit had no gate",
        "The audit had no limit and no baseline, so no model could fail it. This is not a pass.",
        "Pass a baseline report with --baseline, or limits with --policy.",
    ),
    "borderline": Rule(
        "A limit passed within its confidence interval",
        "The limit lies inside the 95% interval of the measured value, so the true value may violate it.",
        "Audit more users to narrow the interval.",
        "warning",
        "3.0",
    ),
    "caveat": Rule(
        "The audit's results have a caveat",
        "The model may be easier to manipulate than the results for the stated threat suggest.",
        "Read the caveat in report.html, and widen the threat if an attacker on your site can do more than it allows.",
        "note",
        "2.0",
    ),
}


def render_junit(view: View) -> str:
    suite = Element("testsuite", name="seqaudit", time=f"{view.seconds:.3f}")
    properties = SubElement(suite, "properties")
    provenance = {"verdict": view.report.verdict, **view.junit_properties(), "version": view.report.version}
    for name, value in provenance.items():
        SubElement(properties, "property", name=name, value=escape_controls(value))
    for case in view.cases():
        _add_case(suite, case)

    tags = {"tests": "testcase", "failures": "failure", "errors": "error"}
    totals = {name: str(len(suite.findall(f".//{tag}"))) for name, tag in tags.items()}
    suite.attrib |= totals
    suites = Element("testsuites", totals, name="seqaudit")
    suites.append(suite)
    indent(suites)
    return tostring(suites, "utf-8", xml_declaration=True).decode() + "\n"


def _add_case(suite: Element, case: Case) -> None:
    element = SubElement(suite, "testcase", classname=f"seqaudit.{case.group}", name=case.name)
    if case.status == "pass":
        body = SubElement(element, "system-out")
    else:
        body = SubElement(element, _JUNIT_TAGS[case.status], type=case.status, message=escape_controls(case.lines[0]))
    body.text = "\n".join(map(escape_controls, case.lines))


def render_sarif(view: View) -> str:
    tags = ["security", view.technique]
    rules = [_build_sarif_rule(name, rule, tags) for name, rule in view.rules.items()]
    run = {
        "tool": {"driver": {"name": "seqaudit", "version": view.report.version, "rules": rules}},
        "results": [_build_sarif_result(alert, view, tags) for alert in view.alerts()],
        "properties": {"verdict": view.report.verdict, **view.sarif_properties()},
    }
    sarif_log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(sarif_log, indent=2) + "\n"


def _build_sarif_rule(name: str, rule: Rule, tags: list[str]) -> dict[str, Any]:
    return {
        "id": name,
        "shortDescription": {"text": rule.short},
        "fullDescription": {"text": rule.full},
        "help": {"text": rule.help},
        "defaultConfiguration": {"level": rule.level},
        "properties": {"tags": tags, "security-severity": rule.severity},
    }


def _build_sarif_result(alert: Alert, view: View, tags: list[str]) -> dict[str, Any]:
    location: dict[str, Any] = {"artifactLocation": {"uri": quote(view.policy_file or _DEFAULT_POLICY_FILE)}}
    fingerprint = hashlib.sha256(f"{alert.rule}: {alert.subject}".encode()).hexdigest()[:32]
    fingerprints = {"seqauditAlert/v1": fingerprint}
    # GitHub's upload action computes primaryLocationLineHash for each result with a startLine, and warns if the result
    # has another value. It skips a result that is about a whole file.
    if alert.line is None:
        fingerprints["primaryLocationLineHash"] = fingerprint
    else:
        location["region"] = {"startLine": alert.line, "endLine": alert.line}
    return {
        "ruleId": alert.rule,
        "level": view.rules[alert.rule].level,
        "message": {"text": _escape_sarif_message(alert.message)},
        "locations": [{"physicalLocation": location}],
        "partialFingerprints": fingerprints,
        "properties": {"tags": tags},
    }


def _escape_sarif_message(message: str) -> str:
    """Escape brackets and braces, which SARIF parses as links and placeholders."""
    return re.sub(r"[\\\[\]]", r"\\\g<0>", escape_controls(message)).replace("{", "{{").replace("}", "}}")
