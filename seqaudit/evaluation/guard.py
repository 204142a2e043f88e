"""The guard's arithmetic: round-robin interleaving of the rankings for a history and for its shorter versions.

Scores are [rows, rankings, columns]. Ranking j is for the history without its j newest items, and a score of -inf means
that the ranking omits the item. Equal scores are ordered by column, except that a ranked item follows its ties.
"""

import numpy as np
import torch
from torch import Tensor

_MAX_TOP_K_LENGTH = 64  # for longer prefixes, a full sort is faster than `topk`


def compute_certified_ranks(unguarded_ranks: np.ndarray, guard_depth: int) -> np.ndarray:
    """Return an upper bound on each guarded rank after at most `guard_depth` appended items."""
    return unguarded_ranks.astype(np.int64) * (guard_depth + 1)


def compute_interleaved_ranks(scores: Tensor, ranks: Tensor, columns: Tensor, is_needed: Tensor) -> Tensor:
    """Return [rows, goals]: the positions in the interleaved list of items that have `ranks` [rows, rankings, goals].

    `columns` [rows, goals] is the column of each ranked item, or -1 if it has none. Where `is_needed` is False,
    the result is an upper bound: the position before duplicates are dropped.
    """
    ranking_count = scores.shape[1]
    ranking_indices = torch.arange(ranking_count, device=scores.device)
    interleaved_indices = ((ranks - 1) * ranking_count + ranking_indices[:, None]).amin(1)
    positions = interleaved_indices + 1
    rows, goals = (is_needed & (interleaved_indices > 0)).nonzero(as_tuple=True)
    if not len(rows):
        return positions
    # The number of each ranking's entries that precede the ranked item's first occurrence.
    prefix_lengths = (interleaved_indices[rows, goals, None] - ranking_indices + ranking_count - 1) // ranking_count
    prefix_lengths.clamp_(max=scores.shape[2])
    unique_rows, row_indices = rows.unique_consecutive(return_inverse=True)
    sorted_scores = _sort_descending(scores[unique_rows], int(prefix_lengths.max()) + 1)
    last_scores, next_scores = (
        sorted_scores[row_indices[:, None], ranking_indices, indices.clamp(0, scores.shape[2] - 1)]
        for indices in (prefix_lengths - 1, prefix_lengths)
    )
    thresholds = last_scores.clamp(min=torch.finfo(scores.dtype).min).masked_fill_(prefix_lengths == 0, torch.inf)
    splits_tie = (next_scores == thresholds).any(1)
    for pairs in torch.arange(len(rows), device=scores.device).split(len(scores)):
        pair_scores = scores[rows[pairs]]
        is_ahead = pair_scores >= thresholds[pairs, :, None]
        if len(tied := splits_tie[pairs].nonzero()[:, 0]):
            tied_pairs = pairs[tied]
            ranked_columns = columns[rows[tied_pairs], goals[tied_pairs]]
            is_ahead[tied] = _find_prefixes(
                pair_scores[tied], thresholds[tied_pairs], prefix_lengths[tied_pairs], ranked_columns
            )
        positions[rows[pairs], goals[pairs]] = 1 + is_ahead.view(torch.uint8).amax(1).sum(1, dtype=torch.int32).long()
    return positions


def _find_prefixes(scores: Tensor, thresholds: Tensor, lengths: Tensor, ranked_columns: Tensor) -> Tensor:
    """Return a mask of each ranking's first `lengths` entries, of which the last has the score `thresholds`."""
    is_ranked = torch.arange(scores.shape[2], device=scores.device) == ranked_columns[:, None, None]
    is_above, is_tied = scores > thresholds[..., None], (scores == thresholds[..., None]) & ~is_ranked
    return is_above | (is_tied & (is_tied.cumsum(2) <= (lengths - is_above.sum(2))[..., None]))


def _sort_descending(scores: Tensor, min_length: int) -> Tensor:
    """Return at least the `min_length` largest values of the last dimension, or all of them."""
    if min_length <= _MAX_TOP_K_LENGTH or not scores.is_cpu:
        return scores.topk(min(min_length, scores.shape[-1])).values
    # NumPy's sort is vectorized, and over ten times faster than torch's on a CPU.
    return torch.from_numpy(np.sort(scores.neg().numpy())).neg_()


def interleave_top_lists(
    scores: Tensor, top_scores: Tensor, top_columns: Tensor, length: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the interleaved list's first `length` columns, whether each exists, and each row's smallest score gap.

    `top_scores` and `top_columns` [rows, rankings, n] are each ranking's top `length` + 1, with ties in any order.
    """
    gaps = torch.nn.functional.pad(-top_scores.diff(), (0, 1), value=torch.inf).nan_to_num_(torch.inf, torch.inf)
    min_gaps = gaps.amin(2)
    if (has_tie := min_gaps == 0).any():
        top_columns[has_tie] = scores[has_tie].argsort(dim=1, descending=True, stable=True)[:, : top_columns.shape[2]]
    exists = (top_scores != -torch.inf).mT.flatten(1)
    columns = top_columns.mT.flatten(1).where(exists, scores.shape[2])
    sorted_columns, order = columns.sort(dim=1, stable=True)
    is_first = sorted_columns.diff(prepend=sorted_columns[:, :1] - 1) != 0
    is_retained = torch.empty_like(exists).scatter_(1, order, is_first) & exists
    selected = (~is_retained).argsort(dim=1, stable=True)[:, :length]
    return columns.gather(1, selected), is_retained.gather(1, selected), min_gaps.amin(1)
