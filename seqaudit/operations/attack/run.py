"""The attack operation: finds the worst-case edits for the given histories."""

import json
from collections.abc import Callable

import numpy as np
import torch

from seqaudit.attacks.batch import AttackConfig
from seqaudit.attacks.examples import AttackRunResult
from seqaudit.attacks.resumable import ResumableRunner
from seqaudit.attacks.runner import AttackRunner
from seqaudit.attacks.sampling import build_single_goal_batch
from seqaudit.attacks.similarity import Similarity
from seqaudit.attacks.threat import Threat
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.core.progress import Progress
from seqaudit.core.records import Change
from seqaudit.evaluation.batch import EvaluationBatch, hash_user_id
from seqaudit.evaluation.item_masks import check_unknown_ids
from seqaudit.evaluation.ranking import NOT_FINITE_MESSAGE, compute_ndcg, compute_recall
from seqaudit.models.devices import full_precision
from seqaudit.models.recommender import Recommender
from seqaudit.operations.attack.recommend import build_histories
from seqaudit.operations.attack.result import AttackResult
from seqaudit.operations.attack.spec import AttackSpec, Query


@full_precision()
def run_attack(
    model: Recommender, spec: AttackSpec, reference: Recommender | None, progress: Progress
) -> list[AttackResult]:
    spec, queries = spec.with_similarity_default((reference or model).summary.similarity), spec.list_queries()
    model.prepare_run(spec)
    similarity_args = model, spec.min_similarity, spec.nearest
    threat = Threat.from_spec(
        model,
        spec,
        Similarity.get_cached(*similarity_args) if reference is None else Similarity(*similarity_args, reference),
    )
    runner = ResumableRunner(model, spec, threat, progress, top_count=spec.k).with_moment(spec.moment)
    batch, config = _build_batch(runner, spec, queries), AttackConfig(spec.method, spec.budget)
    clean, outcomes = runner.run(batch, [config])
    outcome = outcomes[config]
    if outcome.not_finite.any():
        raise InputError(NOT_FINITE_MESSAGE)

    def compute_metric_change(metric: Callable[[np.ndarray, int], np.ndarray], user: int) -> Change:
        ranks = [clean.ranks[user, 0], outcome.ranks[user, 0]]
        before, after = metric(np.array(ranks), spec.k).tolist()
        return Change(clean=before, attacked=after, delta=after - before)

    run_result = AttackRunResult(model.items, config, clean, outcome)
    next_items = [spec.next_item] * len(queries)
    if spec.next_item is None and spec.target is None:
        next_items = [*model.items.get_ids(batch.ranked_items[:, 0].tolist())]
    findings = list(check_unknown_ids(model.items, spec))
    return [
        AttackResult(
            **run_result.build_example(user, 0, query.sequence),
            user=None,
            timestamps=query.timestamps if model.uses_timestamps else None,
            query_timestamp=query.query_timestamp if model.uses_timestamps else None,
            target=spec.target,
            next_item=next_items[user],
            goal="untargeted" if spec.target is None else "targeted",
            k=spec.k,
            guard_depth=spec.guard_depth,
            moment=spec.moment,
            ndcg=compute_metric_change(compute_ndcg, user),
            recall=compute_metric_change(compute_recall, user),
            findings=findings,
        )
        for user, query in enumerate(queries)
    ]


def _build_batch(runner: AttackRunner, spec: AttackSpec, queries: list[Query]) -> EvaluationBatch:
    model, device = runner.model, runner.model.device
    rows = [model.items.get_indices(query.sequence) for query in queries]
    histories = build_histories(model, rows, queries)
    # These histories have no user id, so the serialized sequence is hashed instead.
    keys = torch.tensor([hash_user_id(json.dumps(query.sequence), spec.seed) for query in queries], device=device)
    ranked_items = None
    if item_id := spec.target or spec.next_item:
        ranked_items = torch.tensor(model.items.get_indices([item_id]), device=device).expand(len(rows))
        if spec.eligible_items is not None and item_id not in spec.eligible_items:
            raise InputError(
                f"{'target' if spec.target else 'next_item'} {quote_value(item_id)} is not in eligible_items, "
                "so it has no rank"
            )
    next_item = model.items.get_indices([spec.next_item] if spec.next_item else [])
    full_sequences = (row + next_item for row in rows)
    return build_single_goal_batch(
        runner, histories, keys, ranked_items, full_sequences, is_promotion=spec.target is not None
    )
