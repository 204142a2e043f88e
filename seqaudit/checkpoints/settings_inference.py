"""Infers the settings that a checkpoint does not record from how well each candidate predicts the log."""

from itertools import pairwise

import numpy as np
import torch

from seqaudit.checkpoints.importers.base import ModelCandidates
from seqaudit.checkpoints.settings import SettingsResolver, SettingValues
from seqaudit.core.errors import InputError
from seqaudit.data.interactions import Interactions
from seqaudit.evaluation.id_validation import (
    MIN_Z_SCORE,
    NextItemSteps,
    compute_z_score,
    encode_in_chunks,
    validate_item_ids,
)
from seqaudit.evaluation.population import Population, find_population
from seqaudit.models.devices import full_precision
from seqaudit.models.recommender import Recommender

# In nats per step. Significance alone is insufficient: wrong settings can outscore the true ones by half of this.
MIN_MARGIN = 0.05
MAX_NEGATIVE_ITEMS = 20_000  # a larger catalogue is sampled
_USER_COUNTS_BY_ROUND = (0, 64, 128, 256, 512, 1024)


def infer_settings(
    candidates: ModelCandidates, resolver: SettingsResolver, data: Interactions
) -> tuple[SettingValues, Recommender]:
    """Return the settings and model that predict `data` significantly best.

    Raises InputError if the item ids fail validation on `data`, or if several candidates remain.
    """
    ids, log_name = candidates.ids, data.summary.name
    first_model = candidates.build(candidates.settings[0])
    population = find_population(first_model, data)
    best_settings, *tied_settings = _select_best_settings(candidates, population, first_model.device)
    model = first_model if best_settings == candidates.settings[0] else candidates.build(best_settings)
    if not validate_item_ids(model, population, ids.is_inferred):
        unresolved_note = (
            f". The checkpoint also does not record {resolver.describe_unresolved(candidates.settings)}"
            if candidates.is_ambiguous
            else ""
        )
        raise InputError(
            f"item id validation failed on {log_name}, assuming that {ids.source or 'the stored ids are correct'}. "
            f"Pass the model's ids with --items{unresolved_note}"
        )
    if tied_settings:
        raise InputError(
            f"{log_name} does not determine {resolver.describe_unresolved([best_settings, *tied_settings])}"
        )
    return best_settings, model


@full_precision()
def _select_best_settings(
    candidates: ModelCandidates, population: Population, device: torch.device
) -> list[SettingValues]:
    """Return the best-scoring settings, followed by those that are not significantly worse."""
    scores = {index: np.empty((2, 0)) for index in range(len(candidates.settings))}
    for start, end in pairwise(_USER_COUNTS_BY_ROUND):
        if len(scores) == 1 or start >= len(population):
            break
        steps = NextItemSteps.from_population(population, slice(start, end), device)
        for index, previous_scores in scores.items():
            scores[index] = np.hstack(
                [previous_scores, _score_model(candidates.build(candidates.settings[index]), steps)]
            )
        ranked = sorted(scores, key=lambda index: -scores[index][0].sum())
        best_scores = scores[ranked[0]]
        scores = {index: scores[index] for index in ranked if not _is_significantly_better(best_scores, scores[index])}
        if any(_is_equivalent(best_scores, scores[index]) for index in list(scores)[1:]):
            break
    return [candidates.settings[index] for index in scores]


def _score_model(model: Recommender, steps: NextItemSteps) -> np.ndarray:
    """Return [2, users]: the next items' mean log-probability, and their negated mean log-rank."""
    shuffled = torch.randperm(len(model.items), generator=torch.Generator().manual_seed(0))
    negative_items, chunk_scores = shuffled[:MAX_NEGATIVE_ITEMS].sort().values.to(model.device), []
    for rows, states in encode_in_chunks(model, steps.histories, len(negative_items)):
        next_items = steps.next_items[rows]
        positive_scores = model.score_items(states[:, None], next_items[:, None])[:, 0, 0]
        negative_scores = model.score_items(states[None], negative_items[None])[0].masked_fill_(
            negative_items[:, None] == next_items, -torch.inf
        )
        log_probabilities = positive_scores - positive_scores.logaddexp(negative_scores.logsumexp(0))
        log_ranks = (~(negative_scores < positive_scores)).sum(0).log1p()
        chunk_scores.append(torch.stack([log_probabilities, -log_ranks]))
    step_scores = torch.cat(chunk_scores, 1).nan_to_num(-1e9, -1e9, -1e9).cpu().numpy()
    return np.stack([np.bincount(steps.users, step_score) for step_score in step_scores]) / np.bincount(steps.users)


def _is_significantly_better(scores: np.ndarray, other_scores: np.ndarray) -> bool:
    return all(
        difference.mean() >= MIN_MARGIN and compute_z_score(difference) >= MIN_Z_SCORE
        for difference in scores - other_scores
    )


def _is_equivalent(scores: np.ndarray, other_scores: np.ndarray) -> bool:
    """Return True if a difference is significantly below MIN_MARGIN, so that more users cannot resolve it."""
    return any(
        compute_z_score(MIN_MARGIN - np.sign(difference.sum()) * difference) >= MIN_Z_SCORE
        for difference in scores - other_scores
    )
