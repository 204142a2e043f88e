"""Accuracy on held-out items, over an evaluation set sized to the time limit."""

import math
from collections.abc import Callable
from functools import partial
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from seqaudit.core.progress import Progress
from seqaudit.core.specs import Protocol
from seqaudit.evaluation.batch import EvaluationBatch
from seqaudit.evaluation.ranking import NO_ITEM, Ranker, compute_ndcg
from seqaudit.models.chunking import scale_chunk_size
from seqaudit.models.histories import wrap_unedited
from seqaudit.models.network_recommender import NetworkRecommender

_TIME_LIMIT_FRACTION = 0.1
_MIN_TIME_BUDGET_SECONDS = 10.0
MIN_USERS = 16
VALIDATION_K = 10
_FLOPS_PER_CHUNK = 3 * 10**10
_MAX_CHUNK_SIZE = 1024


class EvaluationSet:
    """A batch of users that, under `time_limit`, is truncated to those that the first evaluation had time for.

    Later evaluations use the same users, so their metrics are comparable.
    """

    def __init__(
        self,
        batch: EvaluationBatch,
        time_limit: float | None,
        stage: str,
        progress: Progress,
        min_users: int = MIN_USERS,
    ) -> None:
        self._batch, self.stage, self._progress, self._min_users = batch, stage, progress, min_users
        self._time_budget = (
            None if time_limit is None else max(_MIN_TIME_BUDGET_SECONDS, _TIME_LIMIT_FRACTION * time_limit)
        )

    def __len__(self) -> int:
        return len(self._batch)

    def fix_user_count(self, user_count: int) -> None:
        self._batch, self._time_budget = self._batch[:user_count], None

    def compute_metrics[Key](
        self, evaluate: Callable[[EvaluationBatch, Progress], dict[Key, np.ndarray]]
    ) -> dict[Key, np.ndarray]:
        """Run `evaluate` in chunks and concatenate its per-user arrays. It must report progress in users."""
        start_time, chunks, evaluated_count = perf_counter(), [], 0

        def report_progress(stage: str, completed: int, total: int) -> None:
            self._progress(self.stage, evaluated_count + completed, len(self))

        chunk_size = len(self) if self._time_budget is None else self._min_users
        while evaluated_count < len(self) and (not evaluated_count or chunk_size >= MIN_USERS):
            chunks.append(evaluate(self._batch[evaluated_count : evaluated_count + chunk_size], report_progress))
            evaluated_count += chunk_size
            if self._time_budget is not None:
                projected_count = evaluated_count * self._time_budget / max(perf_counter() - start_time, 1e-9)
                chunk_size = min(3 * evaluated_count, int(projected_count) - evaluated_count)
        self.fix_user_count(evaluated_count)
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def compute_clean_ranks(model: NetworkRecommender, evaluation_set: EvaluationSet) -> dict[Protocol, np.ndarray]:
    return evaluation_set.compute_metrics(partial(_rank_batch, model))


def measure_accuracy(model: NetworkRecommender, evaluation_set: EvaluationSet) -> dict[str, float]:
    """Return NDCG@10 under both protocols, and `score`.

    `score` is the geometric mean of the sampled NDCG@10 and the full NDCG with no cutoff, which has lower variance.
    """
    ranks = compute_clean_ranks(model, evaluation_set)
    metrics: dict[str, float] = {
        protocol: float(compute_ndcg(protocol_ranks, VALIDATION_K).mean()) for protocol, protocol_ranks in ranks.items()
    }
    return metrics | {"score": math.sqrt(metrics["sampled"] * compute_ndcg(ranks["full"], len(model.items)).mean())}


def _rank_batch(model: NetworkRecommender, batch: EvaluationBatch, progress: Progress) -> dict[Protocol, np.ndarray]:
    input_lengths = model.network.compute_layout(batch.histories.lengths).total_lengths
    flops = (
        float(model.network.encoder.estimate_flops(input_lengths, input_lengths).double().mean())
        + 2 * model.embeddings.numel()
    )
    chunk_size = scale_chunk_size(min(_MAX_CHUNK_SIZE, math.ceil(_FLOPS_PER_CHUNK / flops)), model.device)
    full, sampled = [], []
    for start in range(0, len(batch), chunk_size):
        progress("ranking", start, len(batch))
        chunk = batch[start : start + chunk_size]
        states = model.encode(chunk.histories)
        full.append(Ranker(model).rank(states, wrap_unedited(chunk.histories), chunk.ranked_items, None).ranks[:, 0])
        sampled.append(_compute_sampled_ranks(model, states, chunk))
    return {"full": torch.cat(full).cpu().numpy(), "sampled": torch.cat(sampled).cpu().numpy()}


def _compute_sampled_ranks(model: NetworkRecommender, states: Tensor, batch: EvaluationBatch) -> Tensor:
    """Return the same ranks as `Ranker`, without scoring the whole catalog."""
    assert batch.sampled_items is not None
    items = torch.cat([batch.ranked_items, batch.sampled_items], 1)
    scores = model.score_items(states[:, None], items.clamp(min=0))[..., 0]
    return 1 + ((scores[:, 1:] >= scores[:, :1]) & (batch.sampled_items != NO_ITEM)).sum(1)
