"""Limit checks and findings of extract. Low agreement can indicate a weak attacker instead of a robust model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from seqaudit.core.formatting import format_count, format_percent
from seqaudit.core.records import Finding
from seqaudit.core.statistics import MIN_HITS
from seqaudit.evaluation.id_validation import validate_item_ids
from seqaudit.gate.checks import Check, LimitName, Measurement, check_limit
from seqaudit.operations.extract.evaluation import SurrogateEvaluator
from seqaudit.operations.extract.result import Extraction, LanguageModelUsage, Transfer
from seqaudit.operations.extract.spec import ExtractSpec

_MIN_USERS = 20
_MAX_FALLBACK_FRACTION = 0.5


def check_limits(extraction: Extraction, limits: Mapping[LimitName, float]) -> list[Check]:
    """Check `limits` against the highest agreement of any round or of the constant-list baseline."""
    best = max(extraction.curve, key=lambda point: point.agreement_at_10)
    message_template = f"A surrogate trained on {best.queries:,} queries has a top-10 agreement of {{}}"
    measurement = Measurement(best.agreement_at_10, best.agreement_at_10_ci95, message_template)
    if extraction.one_list_agreement_at_10 > best.agreement_at_10:
        measurement = Measurement(
            extraction.one_list_agreement_at_10, None, "The most-listed-items baseline has a top-10 agreement of {}"
        )
    unmeasured_reason = "only `seqaudit audit` measures it. Move it to a policy for that command"
    return [
        check_limit(
            name, bound, extraction.queries, measurement if name == "max_extraction_agreement" else unmeasured_reason
        )
        for name, bound in limits.items()
    ]


def collect_findings(
    extraction: Extraction, evaluator: SurrogateEvaluator, log_notes: Iterable[str], *, has_limit: bool
) -> Iterator[Finding]:
    """Yield the run's findings. `has_limit` is True if the policy sets max_extraction_agreement."""
    model, spec, query_breakdown = evaluator.model, evaluator.spec, extraction.spending
    yield from _build_findings(
        "inconclusive",
        cut_short=any(point.stopped_by == "time_limit" for point in (*extraction.curve, *extraction.mitigations))
        and "Training stopped at time_limit, and an attacker has no such limit. Raise or remove time_limit.",
        copy_failed=2 * extraction.agreement_at_10 < extraction.one_list_agreement_at_10
        and "Training failed: the surrogate's top-10 agreement is under half of the most-listed-items baseline's "
        f"{format_percent(extraction.one_list_agreement_at_10)}. Raise queries or epochs.",
        too_few_users=evaluator.user_count < _MIN_USERS
        and f"The surrogate was evaluated on {format_count(evaluator.user_count, 'user')}, "
        f"and measuring agreement requires {_MIN_USERS}.",
        ids_not_borne_out=not (model.summary.own_ids or validate_item_ids(model, evaluator.population))
        and "The model does not clearly prefer users' next items to the items listed beside them, so its ids may be "
        "wrong, which would invalidate the histories. Pass the correct ids with --items, or use a larger log.",
    )
    # No setting makes the attacker model the guard or time, so low agreement is no evidence that a limit holds.
    yield from _build_findings(
        "inconclusive" if has_limit else "warning",
        guard_not_modeled=spec.guard_depth > 0
        and "The surrogate imitates the guard's interleaved lists, and an attacker who separates the rankings may "
        "reach a higher agreement. max_extraction_agreement can therefore fail, but not pass. "
        "Measure the unguarded model, with guard_depth 0.",
        time_not_modeled=model.uses_timestamps
        and "The model uses timestamps and the surrogate does not, so an attacker who models time may reach a higher "
        "agreement. max_extraction_agreement can therefore fail, but not pass. Treat the agreement as a lower bound, "
        "and set that limit only for a model that does not use timestamps.",
    )
    weak_settings = {
        f"generator {spec.generator}": spec.generator != "mixed",
        "the hinge loss": extraction.loss == "hinge",
        format_count(spec.epochs, "epoch"): spec.epochs < ExtractSpec().epochs,
        f"a surrogate of another architecture ({spec.resolved_arch})": spec.resolved_arch != model.summary.architecture,
        f"a surrogate of width {extraction.copy_width}": extraction.copy_width < model.embeddings.shape[1],
        f"sequences of {format_count(extraction.longest_sequence, 'item')}": extraction.longest_sequence
        < model.summary.window,
    }
    weak_setting_names = ", ".join(name for name, applies in weak_settings.items() if applies)
    yield from _build_findings(
        "warning",
        weak_outsider=weak_setting_names
        and f"An attacker may reach a higher agreement than this run, which used {weak_setting_names}.",
    )
    if extraction.language_model:
        yield from _check_language_model(extraction.language_model)
    if extraction.transfer:
        yield from _check_transfer(extraction.transfer)
    coverage = evaluator.population.coverage
    yield from _build_findings(
        "note",
        real_histories_left=query_breakdown.real_histories < spec.real_histories
        and f"The queries covered only {query_breakdown.real_histories:,} of the "
        f"{spec.real_histories:,} real histories.",
        unknown_items=coverage.unknown_items
        and f"The model does not know {coverage.unknown_items:,} of the log's items, and their rows were dropped.",
    )
    yield from (Finding(code="reading_the_log", level="note", message=note) for note in log_notes)


def _check_language_model(usage: LanguageModelUsage) -> Iterator[Finding]:
    fallback_fraction = usage.items_drawn_instead / max(1, usage.items_drawn_instead + usage.items_picked)
    yield from _build_findings(
        "inconclusive",
        token_limit=usage.calls_over_token_limit
        and f"The limit of {usage.token_limit:,} tokens stopped {format_count(usage.calls_over_token_limit, 'call')} "
        "to the language model, so items were drawn from the lists at random instead. "
        "Raise SEQAUDIT_LLM_TOKEN_LIMIT.",
    )
    yield from _build_findings(
        "inconclusive" if fallback_fraction > _MAX_FALLBACK_FRACTION else "warning",
        unusable_replies=usage.unusable_replies
        and f"{usage.unusable_replies:,} of the language model's {usage.calls + usage.cached_replies:,} replies were "
        f"unusable, and {format_percent(fallback_fraction)} of the items were drawn from the lists at random instead.",
    )


def _check_transfer(transfer: Transfer) -> Iterator[Finding]:
    yield from _build_findings(
        "warning",
        too_few_hits=transfer.clean_hits < MIN_HITS
        and f"Only {transfer.clean_hits} attacked users have a clean hit, too few to measure how demotion transfers. "
        "Raise transfer_users or k.",
        no_legal_edits=2 * transfer.without_legal_edit > transfer.users
        and f"Under the surrogate's similarity, {transfer.without_legal_edit:,} of {transfer.users:,} users "
        "have no legal edit, so transfer is understated. Lower min_similarity, or use nearest.",
    )


def _build_findings(level: Any, **messages: object) -> Iterator[Finding]:
    """Yield a finding of `level` for each code in `messages` whose message is truthy."""
    for code, message in messages.items():
        if message:
            yield Finding(code=code, level=level, message=str(message))
