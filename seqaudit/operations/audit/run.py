"""The audit operation: attacks a sample of a log's users and reports the change in the model's metrics."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version

import numpy as np

from seqaudit.attacks.batch import AttackConfig
from seqaudit.attacks.runner import AttackRunner
from seqaudit.attacks.sampling import Popularity, add_targets, select_targets
from seqaudit.attacks.similarity import ItemVectors, Similarity
from seqaudit.attacks.threat import Threat
from seqaudit.attacks.universal import UserSplit
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import format_count, quote_value
from seqaudit.core.progress import Progress
from seqaudit.core.records import Finding
from seqaudit.core.specs import Method
from seqaudit.data.interactions import Interactions
from seqaudit.evaluation.batch import EvaluationBatch
from seqaudit.evaluation.id_validation import validate_item_ids
from seqaudit.evaluation.population import find_population
from seqaudit.models.devices import full_precision
from seqaudit.models.recommender import Recommender
from seqaudit.operations.audit.aggregation import AuditSample
from seqaudit.operations.audit.baseline import (
    BaselineConstraints,
    WindowItems,
    find_required_counts,
    get_baseline_constraints,
    pin_similarity,
)
from seqaudit.operations.audit.comparison import is_catalog_survey
from seqaudit.operations.audit.findings import collect_caveats, run_self_checks
from seqaudit.operations.audit.guard_assessment import assess_guard, measure_uncovered_attacks
from seqaudit.operations.audit.main_attacks import (
    attack_each_user,
    attack_with_payloads,
    plan_samples,
    release_free_memory,
)
from seqaudit.operations.audit.novelty import ItemNovelty, find_new_items, get_last_event_time
from seqaudit.operations.audit.pairing import pack_ids, pack_thresholds, summarize_worst_cases
from seqaudit.operations.audit.plan import AuditPlan
from seqaudit.operations.audit.reach_survey import survey_reach
from seqaudit.operations.audit.result import AuditSettings, Pairing, PromotableItem, Report, Result, Timing
from seqaudit.operations.audit.sharding import ShardedRunner, ShardStore, create_payload_runner, get_or_compute
from seqaudit.operations.audit.spec import AuditSpec
from seqaudit.operations.audit.surveys import add_free_append, attack_certified_users, find_most_promotable
from seqaudit.operations.audit.verdict import evaluate_report

_MAX_EXAMPLE_TOP_ITEMS = 10
_LOWERED_THRESHOLDS_MESSAGE = "The threshold is lower where that gives items as many substitutes as the baseline had. "


@full_precision()
def run_audit(
    model: Recommender,
    data: Interactions,
    similarity_from: Recommender | None,
    plan: AuditPlan,
    progress: Progress,
    shard_store: ShardStore | None = None,
    *,
    reports_reach: bool = True,
) -> Report:
    """Run the audit. With a `shard_store`, raise ShardsPendingError at the first step that has missing shards.

    A caller that reads only results and findings sets `reports_reach` to False. That skips the reach survey, the free
    append and the attacks that the guard does not cover, and gives demotion and promotion the same users.
    """
    if plan.baseline is None:
        plan = replace(plan, spec=plan.spec.with_similarity_default((similarity_from or model).summary.similarity))
    start_time, spec = time.perf_counter(), plan.spec
    model.prepare_run(spec)
    constraints = get_baseline_constraints(model, similarity_from, plan)
    novelty = find_new_items(model, data, plan)
    named_targets = plan.find_targets(model.items)
    similarity_args = model, spec.min_similarity, spec.nearest, constraints.reference
    threat = get_or_compute(shard_store, "threat", lambda: Threat.from_spec(model, spec, Similarity(*similarity_args)))
    population = get_or_compute(
        shard_store,
        "population",
        lambda: find_population(
            model,
            data,
            seed=spec.seed,
            since=spec.since,
            first_keys=constraints.user_keys,
            include_trained_on=spec.label == "top",
            eligible_mask=threat.eligible_mask if spec.label == "next" else None,
        ),
    )
    get_or_compute(shard_store, "reference", lambda: _require_reference_ids(similarity_from, data))
    popularity = Popularity.from_population(population)
    similarity = threat.similarity
    runner_args = model, spec, threat, progress, min(spec.k, _MAX_EXAMPLE_TOP_ITEMS)
    runner = AttackRunner(*runner_args) if shard_store is None else ShardedRunner(*runner_args, shard_store)
    methods: list[Method] = list(dict.fromkeys([spec.method, *spec.controls, "random"]))
    configs = [AttackConfig(method, budget) for method in methods for budget in sorted(set(spec.budget))]
    batch, sample_plan = plan_samples(
        runner,
        population,
        spec,
        configs,
        constraints,
        has_count_per_goal=reports_reach,
        has_target_limit=plan.states_target_limit,
    )
    pairing = Pairing(format=2, users="", ndcg="", similarity=None)
    if not (spec.universal or similarity.is_unconstrained) and set(spec.edits) != {"delete"}:
        runner, pairing = _match_substitutes(runner, batch, plan, constraints, shard_store)
    sample = AuditSample(spec, population, popularity, batch.ranked_items.cpu().numpy(), threat.eligible_mask)
    survey, survey_batch = None, batch[: sample_plan.survey_users]
    if reports_reach and len(survey_batch) > 1 and _needs_reach_survey(plan, novelty):
        survey = survey_reach(create_payload_runner(runner), UserSplit.from_batch(survey_batch), sample, data, novelty)
    promotion_batch = batch[: sample_plan.max_promotion_users]
    if spec.target or not constraints.chooses_targets:
        targets = named_targets
    elif spec.targets != "all":
        targets = select_targets(runner, promotion_batch, popularity, spec.targets)
    else:
        targets = survey.top_items if survey and spec.universal else find_most_promotable(runner, promotion_batch)
    batch = add_targets(batch, list(dict.fromkeys(constraints.targets + targets)))
    sample = replace(sample, ranked_items=batch.ranked_items.cpu().numpy())

    if spec.universal:
        attacks = attack_with_payloads(runner, batch, sample, configs)
    else:
        attacks = attack_each_user(runner, batch, sample, configs, sample_plan)
    demotion = attacks.demotion
    batch, sample = batch[: demotion.user_count], sample.select(demotion.user_count)
    measures_guard_limits = reports_reach and spec.guard_depth > 0
    wider_threats = None
    if spec.method == "auto" or measures_guard_limits:
        release_free_memory()
        wider_threats = attack_certified_users(runner, batch, demotion.main_results[0])
        if reports_reach:
            release_free_memory()
            wider_threats = add_free_append(wider_threats, runner, batch, sample)

    release_free_memory()
    results, later_results, gains = attacks.build_results(), attacks.build_later_results(), attacks.find_worst_cases()
    clean_ranks = demotion.run_results[0].clean.ranks[:, 0]
    next_item_ranks = clean_ranks if spec.label == "next" else _compute_next_item_ranks(runner, batch, sample)
    guard = assess_guard(runner, batch, clean_ranks)
    if measures_guard_limits:
        guard.uncovered = measure_uncovered_attacks(runner, batch, sample)
    pairing.item_lists = spec.get_item_lists()
    report = Report(
        verdict="inconclusive",
        users=len(batch),
        promotion_users=attacks.promotion.user_count,
        findings=[
            *run_self_checks(runner.ranker, attacks, next_item_ranks),
            *collect_caveats(attacks, results + later_results, wider_threats, similarity.missing_from_reference),
            *(survey.findings if survey else []),
            *_check_delisted_targets(spec, gains.targets),
            *(Finding(code="reading_the_log", level="note", message=note) for note in data.summary.notes),
        ],
        results=results,
        later_results=later_results,
        guard=guard,
        worst_cases=summarize_worst_cases(gains, methods),
        target_groups=attacks.build_target_groups(),
        most_promotable=_rank_promotable_items(results + later_results) if is_catalog_survey(spec) else [],
        promotable_items=survey.items if survey else [],
        promotable_share=survey.promotable_share if survey else None,
        reach_survey=survey.coverage if survey else None,
        novelty=novelty.summary,
        last_event_time=get_last_event_time(data),
        wider_threats=wider_threats,
        threat=_describe_threat(spec, constraints.reference, pairing),
        settings=AuditSettings(**dict(spec)),
        model=model.summary,
        similarity_from=constraints.reference.summary if constraints.reference else None,
        data=data.summary.model_dump(),
        coverage=population.coverage,
        version=version("seqaudit"),
        device=model.device.type,
        examples=attacks.build_examples(),
        timing=Timing(
            attack_seconds=time.perf_counter() - start_time + (shard_store.seconds if shard_store else 0),
            finished_at=datetime.now(UTC).replace(microsecond=0),
        ),
        pairing=pairing.model_copy(update={**gains.pack_fields(), "catalog": pack_ids(model.items.ids)}),
    )
    return evaluate_report(report, plan)


def _needs_reach_survey(plan: AuditPlan, novelty: ItemNovelty) -> bool:
    """Return True under method auto, and wherever a limit or the choice of targets depends on reach."""
    spec = plan.spec
    is_gated = plan.states_reach_limit or novelty.has_gated_new_items
    return spec.method == "auto" or is_gated or (spec.universal and spec.targets == "all")


def _match_substitutes(
    runner: AttackRunner,
    batch: EvaluationBatch,
    plan: AuditPlan,
    constraints: BaselineConstraints,
    shard_store: ShardStore | None,
) -> tuple[AttackRunner, Pairing]:
    """Return a runner with at least the baseline's substitute counts, and a Pairing that records its rule."""
    model, spec, progress, similarity = runner.model, plan.spec, runner.progress, runner.threat.similarity
    window_items = get_or_compute(
        shard_store, "window items", lambda: WindowItems.from_histories(model, batch.histories)
    )
    required_counts, packed_thresholds = (
        find_required_counts(plan.baseline, constraints, similarity, window_items, progress),
        None,
    )
    if required_counts is not None:
        thresholds = runner.compute_once(lambda: window_items.compute_thresholds(similarity, required_counts, progress))
        if not np.isnan(thresholds).all():
            similarity_args = model, spec.min_similarity, None, constraints.reference, thresholds
            similarity = get_or_compute(shard_store, "matched similarity", lambda: Similarity(*similarity_args))
            packed_thresholds = pack_thresholds(thresholds)
    pairing = Pairing(
        format=2,
        users="",
        ndcg="",
        similarity=get_or_compute(
            shard_store,
            "pin",
            lambda: pin_similarity(constraints.reference or model, similarity.missing_from_reference),
        ),
        substitute_counts=runner.compute_once(
            lambda: np.array(window_items.compute_percentiles(similarity, progress))
        ).tolist(),
        required_substitute_counts=required_counts,
        thresholds=packed_thresholds,
    )
    return replace(runner, threat=replace(runner.threat, similarity=similarity)), pairing


def _check_delisted_targets(spec: AuditSpec, audited_targets: list[str]) -> Iterator[Finding]:
    if delisted := sorted(set(spec.target) - set(audited_targets)):
        message = (
            f"The model does not know these targets, so they were skipped: {', '.join(map(quote_value, delisted))}."
        )
        yield Finding(code="targets_delisted", level="warning", message=message)


def _compute_next_item_ranks(runner: AttackRunner, batch: EvaluationBatch, sample: AuditSample) -> np.ndarray:
    """Return the clean ranks of the true next items. The self-checks need them, since label top always has rank 1."""
    items = batch.ranked_items.new_tensor(sample.population.get_next_items(slice(0, len(batch))))
    return runner.compute_clean_ranks(batch, items).cpu().numpy()


def _require_reference_ids(reference: Recommender | None, data: Interactions) -> None:
    """Raise InputError unless `data` confirms the item ids of `reference`, which determine the legal edits."""
    if reference is None or reference.summary.own_ids:
        return
    with suppress(InputError):
        if validate_item_ids(reference, find_population(reference, data, include_trained_on=True)):
            return
    raise InputError(
        f"the log does not confirm the ids of the similarity_from model, {reference.summary.name}. "
        "Set its item ids with `seqaudit convert --items` or load_model(items=...)"
    )


def _rank_promotable_items(results: list[Result]) -> list[PromotableItem]:
    max_budget = max(result.budget for result in results)
    items = [
        PromotableItem(item=result.target, popularity=result.popularity, recall=result.recall)
        for result in results
        if result.target and result.popularity and not result.control and result.budget == max_budget
    ]
    worse_moments = {item.item: item for item in sorted(items, key=lambda item: item.recall.delta)}
    return sorted((item for item in items if worse_moments[item.item] is item), key=lambda item: -item.recall.delta)


def _describe_threat(spec: AuditSpec, reference: ItemVectors | None, pairing: Pairing) -> str:
    if spec.nearest is not None:
        rule = f"must be among the {spec.nearest:,} most similar to a real one"
    elif spec.min_similarity > -1:
        rule = f"must have similarity {spec.min_similarity:g} or more to a real one"
    else:
        rule = "may be any item"
    edits = (
        f"One payload of at most {format_count(max(spec.budget), 'item')} for each goal, appended to every history. "
        "It is chosen on other users than those reported, and no similarity rule applies. "
        if spec.universal
        else f"At most {format_count(max(spec.budget), 'edit')} ({', '.join(spec.edits)}) in the model's window. "
        f"An injected item {rule}{f', by the embeddings of {reference.summary.name}' if reference else ''}. "
    )
    return (
        f"{edits}{_LOWERED_THRESHOLDS_MESSAGE if pairing.thresholds else ''}"
        f"{'Only attacker_items may be injected. ' if spec.attacker_items else ''}"
        f"{'Only eligible_items are recommended. ' if spec.eligible_items else ''}"
        f"{'The site hides what is in the polluted history. ' if spec.serving_filter else ''}"
        f"{f'Serving applies the guard at depth {spec.guard_depth}. ' if spec.guard_depth else ''}"
        "Exact and certified results hold only for this threat."
    )
