"""The extract operation: train a surrogate from the target model's top-k lists, and evaluate it."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version

import torch

from seqaudit.core.errors import InputError
from seqaudit.core.progress import Progress
from seqaudit.core.step_cache import get_step_cache
from seqaudit.data.interactions import Interactions
from seqaudit.evaluation.population import Population, find_population
from seqaudit.gate.policy import build_verdict_fields
from seqaudit.models.architectures import RecurrentSettings
from seqaudit.models.devices import full_precision
from seqaudit.models.network_recommender import NetworkRecommender
from seqaudit.models.recommender import Recommender
from seqaudit.operations.extract.attacker import Attacker, TrainingTimeBudget
from seqaudit.operations.extract.endpoint import Endpoint, load_endpoint_settings
from seqaudit.operations.extract.evaluation import SurrogateEvaluator, measure_transfer
from seqaudit.operations.extract.findings import check_limits, collect_findings
from seqaudit.operations.extract.generators import (
    LlmGenerator,
    RandomGenerator,
    compute_debiasing_fraction,
    estimate_tokens,
)
from seqaudit.operations.extract.oracle import Oracle, QueryGenerator, ServingConfig
from seqaudit.operations.extract.plan import ExtractionPlan
from seqaudit.operations.extract.result import (
    CurvePoint,
    Extraction,
    ExtractionReport,
    ExtractionTiming,
    LanguageModelUsage,
)
from seqaudit.operations.extract.spec import AGREEMENT_K, ExtractSpec

_DEFAULT_MAX_LENGTH, _PAPER_MAX_LENGTH = 200, 50
_DEFAULT_WIDTH_RANGE = (64, 256)
_MIN_TITLE_COVERAGE = 0.9


@full_precision()
def run_extraction(
    model: Recommender, data: Interactions, titles: Mapping[str, str], plan: ExtractionPlan, progress: Progress
) -> tuple[ExtractionReport, Recommender]:
    """Return the report and the surrogate."""
    start_time, spec = time.perf_counter(), plan.spec
    if model.top_k and (list_length := max(spec.list_length, spec.k, AGREEMENT_K)) > model.top_k:
        raise InputError(
            f"extraction requires lists of {list_length} items, and the model returns its top {model.top_k}: "
            "lower list_length and k, or raise top_k"
        )
    is_recurrent = isinstance(model, NetworkRecommender) and isinstance(model.network.settings, RecurrentSettings)
    if spec.arch is None and is_recurrent:
        # A transformer surrogate reaches much lower agreement with a recurrent model.
        spec = spec.model_copy(update={"arch": "narm"})
    population = find_population(model, data, seed=spec.seed)
    # The attacker's users come from the end of the population, so they are disjoint from the evaluated users.
    evaluable_count = len(population) - spec.real_histories
    if evaluable_count < 1:
        raise InputError(
            f"real_histories={spec.real_histories} must be less than the log's {len(population):,} users, "
            "to leave users for evaluation"
        )
    real_histories = (
        population.get_histories(slice(evaluable_count, None), torch.device("cpu")) if spec.real_histories else None
    )
    evaluator = SurrogateEvaluator(model, population, min(spec.users, evaluable_count), spec, progress)
    serving_config = ServingConfig(
        len(model.items),
        spec.list_length,
        spec.keep_seen,
        guard_depth=spec.guard_depth,
        event_interval=_compute_median_interval(population),
    )
    time_budget = TrainingTimeBudget(spec.time_limit)
    length, width = _resolve_surrogate_size(model, spec)

    with _open_language_model(model, titles, spec, progress) as (create_llm_generator, usage):

        def train_surrogate(serving_config: ServingConfig) -> tuple[Attacker, list[CurvePoint], Recommender]:
            oracle, curve = Oracle(model, serving_config, spec.queries, spec.seed), []
            attacker = Attacker(
                oracle,
                model.items,
                spec,
                length=length,
                width=width,
                real_histories=real_histories,
                create_llm_generator=create_llm_generator,
                language_model_usage=usage,
                progress=progress,
                cache=get_step_cache().with_prefix(
                    f"copy-{serving_config.list_length}-{serving_config.replaced_share}"
                ),
            )
            for result in attacker.run_rounds(model.device, time_budget):
                curve.append(evaluator.evaluate_round(oracle.query_count, result))
            return attacker, curve, result.surrogate

        attacker, curve, surrogate = train_surrogate(serving_config)
        query_breakdown, baseline_agreement = (
            attacker.query_breakdown,
            evaluator.measure_one_list_agreement(attacker.query_log),
        )
        del attacker  # its query log is the largest allocation
        mitigations = [
            evaluator.evaluate_mitigation(config, train_surrogate(config)[1][-1])
            for config in _list_mitigation_configs(serving_config, spec)
        ]

    transfer_user_count = min(spec.transfer_users, evaluator.user_count)
    extraction = Extraction(
        **dict(curve[-1]),
        generator=spec.generator,
        loss=spec.resolved_loss,
        list_length=spec.list_length,
        longest_sequence=length,
        copy_width=width,
        copy_model=surrogate.summary,
        spending=query_breakdown,
        one_list_agreement_at_10=baseline_agreement,
        curve=curve,
        order_sensitivity=evaluator.measure_order_sensitivity(surrogate),
        transfer=measure_transfer(model, surrogate, population, transfer_user_count, spec, progress)
        if transfer_user_count
        else None,
        mitigations=mitigations,
        language_model=usage,
    )
    settings, checks = plan.spec.model_dump(), check_limits(extraction, plan.limits)
    has_limit = "max_extraction_agreement" in plan.limits
    report = ExtractionReport(
        **build_verdict_fields(
            checks,
            list(collect_findings(extraction, evaluator, data.summary.notes, has_limit=has_limit)),
            plan.policy,
            plan.source,
            plan.spec,
        ),
        users=evaluator.user_count,
        extraction=extraction,
        settings=settings,
        model=model.summary,
        data=data.summary.model_dump(),
        coverage=population.coverage,
        version=version("seqaudit"),
        device=model.device.type,
        timing=ExtractionTiming(extraction_seconds=time.perf_counter() - start_time),
    )
    return report, surrogate


def _compute_median_interval(population: Population) -> float:
    """Return the median seconds between a user's consecutive events. The attacker's sessions use that interval."""
    if population.timestamps is None:
        return 0.0
    histories = population.get_histories(slice(None), torch.device("cpu"))
    assert histories.timestamps is not None and histories.query_timestamps is not None
    next_timestamps = histories.timestamps.roll(-1)
    next_timestamps[histories.starts + histories.lengths - 1] = histories.query_timestamps
    return float((next_timestamps - histories.timestamps).median())


def _resolve_surrogate_size(model: Recommender, spec: ExtractSpec) -> tuple[int, int]:
    """Return the maximum sequence length and the width. Neither is secret, so the attacker is assumed to know both."""
    max_length = min(model.summary.window, _DEFAULT_MAX_LENGTH if spec.generator == "mixed" else _PAPER_MAX_LENGTH)
    width = min(max(model.embeddings.shape[1], _DEFAULT_WIDTH_RANGE[0]), _DEFAULT_WIDTH_RANGE[1])
    return spec.length or max_length, spec.width or width + -width % 4


def _list_mitigation_configs(serving_config: ServingConfig, spec: ExtractSpec) -> Iterator[ServingConfig]:
    yield from (replace(serving_config, list_length=length) for length in sorted(set(spec.shorter_lists), reverse=True))
    yield from (replace(serving_config, replaced_share=share) for share in sorted(set(spec.replaced_shares)))


@contextmanager
def _open_language_model(
    model: Recommender, titles: Mapping[str, str], spec: ExtractSpec, progress: Progress
) -> Iterator[tuple[Callable[[RandomGenerator], QueryGenerator] | None, LanguageModelUsage | None]]:
    if spec.generator != "llm":
        yield None, None
        return
    ids = model.items.ids
    if (titled_count := sum(bool(titles.get(item, "").strip()) for item in ids)) < _MIN_TITLE_COVERAGE * len(ids):
        raise InputError(
            f"generator llm requires titles for {_MIN_TITLE_COVERAGE:.0%} of the model's {len(ids):,} items, "
            f"and {titled_count:,} have one"
        )
    item_titles = [titles.get(item, "").strip() or f"item {item}" for item in ids]
    settings = load_endpoint_settings()
    llm_query_count = spec.queries * (1 - spec.uses_debiasing * compute_debiasing_fraction(len(ids), spec.queries))
    lengths = [spec.list_length] * (1 + len(spec.replaced_shares)) + spec.shorter_lists
    if (
        estimated_tokens := sum(estimate_tokens(item_titles, length, llm_query_count) for length in lengths)
    ) > settings.token_limit:
        raise InputError(
            f"generator llm would use about {estimated_tokens:,} tokens or more, and SEQAUDIT_LLM_TOKEN_LIMIT is "
            f"{settings.token_limit:,}. Lower queries or list_length, or have the operator raise it"
        )
    with closing(Endpoint(settings)) as endpoint:
        yield partial(LlmGenerator, endpoint, item_titles, progress), endpoint.usage
