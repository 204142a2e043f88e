"""Checks the reach survey against max_promotable_share and max_new_item_reach."""

from collections.abc import Sequence

from seqaudit.core.formatting import format_count, format_percent, quote_value
from seqaudit.core.records import Finding
from seqaudit.gate.checks import Check, Measurement, build_unmeasured_check, check_limit
from seqaudit.gate.policy import DEFAULT_MAX_NEW_ITEM_REACH, Limits, withhold_pass
from seqaudit.operations.audit.result import ItemReach, Report

_BUDGET = 1  # reach is defined by a payload of one item
_MAX_NAMED_ITEMS = 5
_NO_SURVEY_REASON = "the report has no reach survey. Audit the model again, with this policy and baseline"


def check_reach_limits(report: Report, limits: Limits, *, has_baseline: bool) -> tuple[list[Check], list[Finding]]:
    """Return the checks, and a warning if the default max_new_item_reach applies but cannot be decided."""
    checks, stated_bound = [], limits.max_new_item_reach
    if limits.max_promotable_share is not None:
        checks.append(_check_promotable_share(report, limits.max_promotable_share))
    if not has_baseline or report.novelty is None:
        if stated_bound is not None:
            reason = "there is no baseline. Pass --baseline, unless this report is to become one"
            checks.append(build_unmeasured_check("max_new_item_reach", stated_bound, _BUDGET, reason))
        return checks, []
    if stated_bound is None and not (report.novelty.new_items or report.novelty.undecided_items):
        return checks, []
    bound = DEFAULT_MAX_NEW_ITEM_REACH if stated_bound is None else stated_bound
    check = _check_new_item_reach(report, bound, set(limits.allowed_items))
    # Without a stated limit, only an item that is known to be new can make the verdict inconclusive.
    has_unmeasured_new_items = report.novelty.new_items > 0 and _describe_coverage_gap(report, bound) is not None
    if check.status == "inconclusive" and stated_bound is None and not has_unmeasured_new_items:
        return checks, [Finding(code="baseline_new_items_undecided", level="warning", message=check.message)]
    return [*checks, check], []


def _check_promotable_share(report: Report, bound: float) -> Check:
    survey, share = report.reach_survey, report.promotable_share
    if survey is None or share is None:
        return build_unmeasured_check("max_promotable_share", bound, _BUDGET, _NO_SURVEY_REASON)
    template = f"One appended item puts {{}} of the catalogue in the top {report.settings.k} of half the users or more"
    check = check_limit("max_promotable_share", bound, _BUDGET, Measurement(share, None, template))
    if survey.screened_payloads < survey.payloads:
        return withhold_pass(check, f"Only {survey.screened_payloads:,} of {survey.payloads:,} payloads were tried")
    if share + survey.unmeasured_items / max(1, survey.items) > bound:
        return withhold_pass(check, f"The survey omitted {format_count(survey.unmeasured_items, 'likely item')}")
    return check


def _check_new_item_reach(report: Report, bound: float, allowed_items: set[str]) -> Check:
    entries = [entry for entry in report.promotable_items if entry.item not in allowed_items]
    entries.sort(key=lambda entry: (-entry.reach, -entry.transition_accounts))
    check = _check_listed_items([entry for entry in entries if entry.is_new], bound, report)
    if check.status == "fail":
        return check
    if undecided := [entry for entry in entries if entry.is_new is None and entry.reach > bound]:
        reason = (
            f"item {quote_value(undecided[0].item)} has a reach of {format_percent(undecided[0].reach)} with the "
            f"payload {_format_payload(undecided[0])}, and it is unknown whether it is new. "
            "Pass the baseline's directory with its pairing.json, or audit both models on logs with timestamps"
        )
        return build_unmeasured_check("max_new_item_reach", bound, _BUDGET, reason)
    if gap := _describe_coverage_gap(report, bound):
        return build_unmeasured_check("max_new_item_reach", bound, _BUDGET, gap)
    return check


def _check_listed_items(entries: Sequence[ItemReach], bound: float, report: Report) -> Check:
    """Check the first of `entries`, which are new and sorted by descending reach."""
    if not entries:
        template = "The highest reach found for an item that is new since the baseline and not allowed is {}"
        return check_limit("max_new_item_reach", bound, _BUDGET, Measurement(0, None, template))
    worst = entries[0]
    template = (
        f"{{}} of users have the new item {quote_value(worst.item)} in their top {report.settings.k} "
        f"{'one action ' if worst.moment == 'later' else ''}after one view of the payload {_format_payload(worst)}"
    )
    check = check_limit(
        "max_new_item_reach", bound, _BUDGET, Measurement(worst.reach, worst.ci95, template, target=worst.item)
    )
    sentences = [
        check.message,
        f"Without the payload, {format_percent(worst.clean_recall)} see the item. "
        f"The log has that transition in {format_count(worst.transition_accounts, 'account')}.",
    ]
    if others := [entry for entry in entries[1:] if entry.reach > bound][:_MAX_NAMED_ITEMS]:
        names = ", ".join(f"{quote_value(entry.item)} (payload {_format_payload(entry)})" for entry in others)
        sentences.append(f"Other new items over the limit include {names}.")
    if check.status == "fail":
        sentences.append("If a launch is genuine, add it to allowed_items under [limits].")
    return check.model_copy(update={"message": " ".join(sentences), "payload": worst.payload})


def _describe_coverage_gap(report: Report, bound: float) -> str | None:
    """Return why a new or undecided item with a reach over `bound` may be missing from `promotable_items`, or None."""
    novelty, survey = report.novelty, report.reach_survey
    if novelty is None or not (novelty.new_items or novelty.undecided_items):
        return None
    if survey is None:
        return (
            f"{format_count(novelty.new_items + novelty.undecided_items, 'item')} may be new, and {_NO_SURVEY_REASON}"
        )
    if survey.unconfirmed_new_items:
        return (
            f"the reach of {format_count(survey.unconfirmed_new_items, 'item')} that may be new was not measured. "
            "Audit with a more recent --baseline"
        )
    if survey.unscreened_new_payloads:
        return (
            f"the survey omitted {format_count(survey.unscreened_new_payloads, 'payload')} that may be new. "
            "Audit with a more recent --baseline, or raise survey_limit"
        )
    if (survey.unlisted_new_reach or 0) > bound:
        return "an item that may be new has a reach over the limit, and is not listed. Audit again with this policy"
    return None


def _format_payload(entry: ItemReach) -> str:
    return ", ".join(map(quote_value, entry.payload))
