"""Proves misses from a small part of the catalog, for callers that need a rank only if it is at most k.

An item is a miss if k candidates outscore it. Most next items rank far below k, so a few popular items suffice.
"""

import torch
from torch import Tensor

from seqaudit.evaluation.item_masks import mask_unlisted
from seqaudit.evaluation.ranking import TIE_TOLERANCE, Ranker, count_at_least, mask_columns
from seqaudit.evaluation.shorter_histories import drop_newest_items
from seqaudit.models.chunking import scale_chunk_size
from seqaudit.models.histories import EditedHistories

_MAX_PROBE_ITEMS = 1024
_CHUNK_ROWS = 512
# Relative to a row's largest absolute score. It bounds the rounding difference between two scoring kernels.
_SCORE_MARGIN = 100 * TIE_TOLERANCE


@torch.no_grad()
def find_possible_hits(ranker: Ranker, edited: EditedHistories, items: Tensor, k: int, drop_count: int = 0) -> Tensor:
    """Return bool [rows]: False only if the unguarded rank of `items` [rows] under the full protocol is above `k`.

    The scores are for each history without its `drop_count` newest items. As under the guard, the whole history
    determines the candidates. A model that cannot score a subset of the items cheaply gives True for every row.
    """
    model, is_possible = ranker.model, torch.ones_like(items, dtype=torch.bool)
    if not (model.has_linear_scores and len(items)):
        return is_possible
    item_counts = edited.clean.items.bincount(minlength=len(model.items))
    probe_items = item_counts.topk(min(_MAX_PROBE_ITEMS, len(model.items))).indices
    probe_columns = torch.full_like(item_counts, -1)
    probe_columns[probe_items] = torch.arange(len(probe_items), device=model.device)
    states = model.encode(drop_newest_items(edited, drop_count) if drop_count else edited)
    chunk_size = scale_chunk_size(_CHUNK_ROWS, model.device)
    for start in range(0, len(items), chunk_size):
        rows = slice(start, start + chunk_size)
        scores = model.score_items(states[None, rows], probe_items[None])[0].T
        item_scores = model.score_items(states[rows, None], items[rows, None])[..., 0]
        margins = _SCORE_MARGIN * scores.abs().amax(1, True)
        # The threshold is strictly above the item's score, so that the item never counts itself. NaN counts nothing.
        thresholds = (item_scores + margins).where(margins > 0, torch.nan)
        scores = mask_unlisted(scores, ranker.eligible_mask, probe_items)
        mask_columns(scores, probe_columns[ranker.get_excluded_items(edited[rows])])
        is_possible[rows] = (count_at_least(scores, thresholds) < k)[:, 0] | ~thresholds[:, 0].isfinite()
    return is_possible
