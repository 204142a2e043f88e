"""The harden operation: fine-tune a model with a defense, and audit it before and after."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import format_percent
from seqaudit.core.progress import Progress, prefix_progress
from seqaudit.core.records import Change
from seqaudit.core.specs import Protocol
from seqaudit.core.statistics import estimate_change
from seqaudit.data.interactions import Interactions
from seqaudit.evaluation.ranking import compute_ndcg
from seqaudit.models.devices import full_precision
from seqaudit.models.network_recommender import NetworkRecommender
from seqaudit.models.recommender import Recommender
from seqaudit.operations.audit.plan import AuditPlan
from seqaudit.operations.audit.result import Report
from seqaudit.operations.audit.run import run_audit
from seqaudit.operations.audit.spec import AuditSpec
from seqaudit.operations.harden.comparison import compare_defenses
from seqaudit.operations.harden.fine_tuning import MIN_CLEAN_USERS, fine_tune, require_trainable
from seqaudit.operations.harden.result import Accuracy, AuditSummary, DefenseComparison, HardenReport
from seqaudit.operations.harden.spec import HardenSpec
from seqaudit.operations.harden.view import ATTACKER_NAMES, HardenView, format_hardening_summary
from seqaudit.reports.pages import render_html
from seqaudit.training.next_item import write_weights
from seqaudit.training.outputs import TrainingOutputs
from seqaudit.training.split import validate_training_data
from seqaudit.training.validation import VALIDATION_K, EvaluationSet, compute_clean_ranks

_MIN_DROP_REDUCTION = 0.1
_MAX_COVERAGE_LOSS = 0.1  # relative
_MAX_EXPOSURE_INCREASE = 0.01  # absolute
# These findings mean that fine-tuning would have an invalid training signal, or none.
_BLOCKING_FINDING_CODES = {
    "scores_not_finite",
    "constant_scores",
    "no_legal_edits",
    "no_better_than_chance",
    "ids_not_borne_out",
}


@dataclass(frozen=True)
class HardeningResult:
    model: Recommender
    report: HardenReport


@dataclass(frozen=True)
class _Audits:
    before: Report
    after: Report
    after_own_similarity: Report


@full_precision()
def run_hardening(
    model: Recommender, data: Interactions, spec: HardenSpec, outputs: TrainingOutputs | None, progress: Progress
) -> HardeningResult:
    original = require_trainable(model)
    validate_training_data(data)
    fields = spec.model_dump(include=set(AuditSpec.model_fields)) | {"examples": 0}

    def audit_model(stage: str, audited: Recommender, similarity_from: Recommender | None = None) -> Report:
        plan = AuditPlan.from_fields(fields, None, None)
        return run_audit(audited, data, similarity_from, plan, prefix_progress(progress, stage), reports_reach=False)

    before = audit_model("before", model)
    if blocking_messages := [finding.message for finding in before.findings if finding.code in _BLOCKING_FINDING_CODES]:
        raise InputError(f"this model cannot be hardened on this log. {' '.join(blocking_messages)}")
    fields["users"] = before.users

    fit_result = fine_tune(model, data, spec, outputs, progress)
    hardened = fit_result.model
    after = audit_model("after", hardened, model)
    # Hardening can multiply the number of legal substitutes, and therefore the cost of the exact method.
    fields["method"] = "search" if spec.method == "search" else "auto"
    has_similarity_rule = after.pairing.similarity is not None
    after_own_similarity = audit_model("after, with its own substitutes", hardened) if has_similarity_rule else after
    targets = list(dict.fromkeys(result.target for result in before.results if result.target))
    comparison = compare_defenses(
        original,
        hardened,
        data,
        AuditSpec.parse(fields),
        min(before.users, spec.comparison_users),
        targets,
        prefix_progress(progress, "comparing"),
    )
    evaluation_set = fit_result.create_test_set(progress, MIN_CLEAN_USERS)
    accuracy = _compare_accuracy(original, hardened, evaluation_set)
    accuracy_notes = _check_accuracy(accuracy, spec)
    drops = before.results[0].ndcg.delta, after.results[0].ndcg.delta
    report = HardenReport(
        **fit_result.get_report_fields(data),
        original=model.summary,
        test_users=len(evaluation_set),
        accuracy=accuracy,
        users=before.users,
        threat=before.threat,
        before=_summarize_audit(before),
        after=_summarize_audit(after),
        after_own_similarity=_summarize_audit(after_own_similarity),
        drop_cut=1 - drops[1] / drops[0] if drops[0] else None,
        comparison=comparison,
        notes=[
            *accuracy_notes,
            *_check_robustness(spec, _Audits(before, after, after_own_similarity), not accuracy_notes),
            *(_check_side_effects(comparison) if comparison else ()),
            *write_weights(hardened, outputs, progress),
        ],
    )
    if outputs:
        outputs.write_report(report, format_hardening_summary(report), render_html(HardenView(report)))
    return HardeningResult(hardened, report)


def _compare_accuracy(
    original: NetworkRecommender, hardened: NetworkRecommender, evaluation_set: EvaluationSet
) -> dict[Protocol, Accuracy]:
    before, after = compute_clean_ranks(original, evaluation_set), compute_clean_ranks(hardened, evaluation_set)
    changes = {
        protocol: estimate_change(
            compute_ndcg(before[protocol], VALIDATION_K), compute_ndcg(after[protocol], VALIDATION_K)
        )
        for protocol in before
    }
    return {
        protocol: Accuracy(before=change.clean, after=change.attacked, ci95=change.ci95)
        for protocol, change in changes.items()
    }


def _summarize_audit(report: Report) -> AuditSummary:
    untargeted = report.results[0]
    target_groups = (
        group for group in report.target_groups if (group.method, group.group) == (untargeted.method, "all")
    )
    return AuditSummary(
        ndcg=untargeted.ndcg,
        recall=untargeted.recall,
        target_recall=next((group.recall for group in target_groups), None),
        later_target_recall=_average_later_recall(report),
        exact_share=untargeted.exact_share,
        findings=report.findings,
    )


def _average_later_recall(report: Report) -> Change | None:
    """Return the targets' mean Recall one action later, which a guarded audit measures."""
    recalls = [result.recall for result in report.later_results if result.counted_users and not result.control]
    if not recalls:
        return None
    return Change(**{name: fmean(getattr(recall, name) for recall in recalls) for name in Change.model_fields})


def _check_accuracy(accuracy: dict[Protocol, Accuracy], spec: HardenSpec) -> list[str]:
    losses = [
        f"{format_percent(1 - change.after / change.before)} under the {protocol} protocol"
        for protocol, change in accuracy.items()
        if change.after < (1 - spec.max_accuracy_loss) * change.before
    ]
    message = (
        f"Clean NDCG@{VALIDATION_K} fell by {' and '.join(losses)}, which is more than max_accuracy_loss. Lower that "
        "setting, unless the original was trained on the held-out items: its own NDCG is then too high."
    )
    return [message] if losses else []


def _check_robustness(spec: HardenSpec, audits: _Audits, has_accuracy_margin: bool) -> Iterator[str]:
    before, after = audits.before.results[0], audits.after.results[0]
    own_similarity = audits.after_own_similarity.results[0]
    advice = " Try a higher max_accuracy_loss or more epochs." if has_accuracy_margin else ""
    if "append" in spec.edits or "insert" in spec.edits:
        advice = advice if spec.guard_depth else " Fine-tuning cannot stop appended items; guard_depth bounds them."
    if after.ndcg.attacked <= before.ndcg.attacked:
        yield f"The hardened model is no more accurate under attack than the original.{advice}"
    elif after.ndcg.delta < (1 - _MIN_DROP_REDUCTION) * before.ndcg.delta:
        yield f"Most of the attack's damage remains.{advice}"
    if own_similarity.ndcg.attacked <= before.ndcg.attacked < after.ndcg.attacked:
        yield "With its own substitutes, the hardened model is no more accurate under attack than the original."
    if own_similarity.exact_share < after.exact_share == 1:
        yield (
            "With its own substitutes, the hardened model was too expensive to attack exactly, so that row may "
            "understate the drop. Audit it with method exact."
        )
    findings = [*audits.after.findings, *audits.after_own_similarity.findings]
    yield from dict.fromkeys(finding.message for finding in findings if finding.level == "inconclusive")


def _check_side_effects(comparison: DefenseComparison) -> Iterator[str]:
    """Report a loss of catalogue coverage, and an increase in the targets' exposure, caused by hardening."""
    original, hardened = comparison.configurations["original"], comparison.configurations["hardened"]
    if hardened.distinct_items < (1 - _MAX_COVERAGE_LOSS) * original.distinct_items:
        yield (
            f"Hardening reduced the distinct items recommended from {original.distinct_items:,} to "
            f"{hardened.distinct_items:,}."
        )
    for attacker, name in ATTACKER_NAMES.items():
        before, after = (
            max(attack.target_recall.attacked if attack.target_recall else 0 for attack in attacks.values())
            for attacks in (original.attacks[attacker], hardened.attacks[attacker])
        )
        if after > before + _MAX_EXPOSURE_INCREASE:
            yield (
                f"Under a {name.lower()}, hardening raised the targets' exposure from {format_percent(before)} to "
                f"{format_percent(after)}."
            )
