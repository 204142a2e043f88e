"""Finds the items that can be recommended: those that are eligible, and that the model does not score -inf."""

from dataclasses import dataclass

import numpy as np
import torch

from seqaudit.evaluation.ranking import Ranker
from seqaudit.models.histories import Histories


@dataclass(frozen=True)
class Candidates:
    """The candidates of clean histories, before any history's own items are excluded."""

    is_candidate: np.ndarray  # [items]: True if the item is a candidate for at least one user
    counts: np.ndarray  # [users]


def find_candidates(ranker: Ranker, histories: Histories) -> Candidates:
    model, eligible_mask = ranker.model, ranker.eligible_mask
    # An item that is missing from a top-k list is still a candidate.
    if not model.can_mask_items or model.top_k:
        is_eligible = np.ones(len(model.items), bool) if eligible_mask is None else eligible_mask.cpu().numpy()
        return Candidates(is_eligible, np.full(len(histories), is_eligible.sum()))
    is_candidate, counts = torch.zeros(len(model.items), dtype=torch.bool, device=model.device), []
    for start in range(0, len(histories), model.max_states):
        for _, scores in ranker.score_chunks(model.encode(histories[start : start + model.max_states])):
            is_unmasked = scores != -torch.inf
            is_candidate |= is_unmasked.any(0)
            counts.append(is_unmasked.sum(1))
    return Candidates(is_candidate.cpu().numpy(), torch.cat(counts).cpu().numpy())
