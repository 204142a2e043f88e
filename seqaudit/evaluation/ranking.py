"""Ranks and top-k lists from scores over the whole catalog. Every reported rank is computed here."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqaudit.core.errors import InputError
from seqaudit.evaluation.guard import compute_interleaved_ranks, interleave_top_lists
from seqaudit.evaluation.item_masks import mask_unlisted
from seqaudit.evaluation.shorter_histories import encode_rankings
from seqaudit.models.histories import EditedHistories, Histories, pad_histories, wrap_unedited
from seqaudit.models.item_table import BLOCK_ITEMS, get_full_chunk_rows
from seqaudit.models.recommender import Recommender

_STRIPE_COUNT = 32
_MIN_PREFILTER_SCORES = 25_000
_RESCORE_CHUNK_SIZE = 16_384
# The rank of an item that serving_filter hides, that is not eligible, or that the model scores -inf.
HIDDEN_RANK = 2**30
NO_ITEM = -1
TIE_TOLERANCE = 1e-5  # relative to the score range; closer scores can swap order across batches or devices
_LOG2_E = math.log2(math.e)
NOT_FINITE_MESSAGE = "the model gives scores that are not finite: its weights overflow"


def select_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the same values and columns as `torch.topk`. Wide rows are first filtered by group maxima."""
    row_count, width = scores.shape
    group_count = width // _STRIPE_COUNT
    if group_count < 8 * k or scores.numel() < _MIN_PREFILTER_SCORES:
        return scores.topk(min(k, width))
    top_groups = (
        scores[:, : group_count * _STRIPE_COUNT]
        .view(row_count, _STRIPE_COUNT, group_count)
        .amax(1)
        .topk(k, sorted=False)
        .indices
    )
    stripes = torch.arange(0, group_count * _STRIPE_COUNT, group_count, device=scores.device)
    tail = torch.arange(group_count * _STRIPE_COUNT, width, device=scores.device)
    columns = torch.cat([(top_groups[:, None] + stripes[:, None]).flatten(1), tail.expand(row_count, -1)], 1)
    values, indices = scores.gather(1, columns).topk(k)
    return values, columns.gather(1, indices)


class StreamingTopK:
    """`select_top_k` over blocks of scores. `rescore` recomputes some rows' scores at columns [rows, n]."""

    def __init__(self, k: int, column_count: int, rescore: Callable[[slice, Tensor], Tensor]) -> None:
        self._k, self._column_count, self._rescore = min(k, column_count), column_count, rescore
        self._full_scores: Tensor | None = None
        self._maxima: list[Tensor] = []

    def add(self, block: Tensor) -> None:
        if block.shape[1] == self._column_count:
            self._full_scores = block
            return
        if block.shape[1] < BLOCK_ITEMS:
            block = F.pad(block, (0, BLOCK_ITEMS - block.shape[1]), value=-torch.inf)
        self._maxima.append(block.view(len(block), _STRIPE_COUNT, -1).amax(1))

    def get_result(self) -> tuple[Tensor, Tensor]:
        if self._full_scores is not None:
            return select_top_k(self._full_scores, self._k)
        group_count, top_groups = BLOCK_ITEMS // _STRIPE_COUNT, select_top_k(torch.cat(self._maxima, 1), self._k)[1]
        group_starts = top_groups // group_count * BLOCK_ITEMS + top_groups % group_count
        stripes = torch.arange(0, BLOCK_ITEMS, group_count, device=top_groups.device)
        chunk_size, values, columns = max(1, _RESCORE_CHUNK_SIZE // (_STRIPE_COUNT * top_groups.shape[1])), [], []
        for start in range(0, len(top_groups), chunk_size):
            rows = slice(start, start + chunk_size)
            candidate_columns = (group_starts[rows, :, None] + stripes).flatten(1)
            is_out_of_range, candidate_columns = (
                candidate_columns >= self._column_count,
                candidate_columns.clamp(max=self._column_count - 1),
            )
            top_values, indices = (
                self._rescore(rows, candidate_columns).masked_fill_(is_out_of_range, -torch.inf).topk(self._k)
            )
            values.append(top_values)
            columns.append(candidate_columns.gather(1, indices))
        return torch.cat(values), torch.cat(columns)


def get_catalog_chunk_rows(model: Recommender) -> int:
    """Return the number of rows to score against the whole catalog in one call."""
    return get_full_chunk_rows(len(model.items), model.device)


def compute_ndcg(ranks: np.ndarray, k: int) -> np.ndarray:
    return (ranks <= k) / np.log2(ranks + 1.0)


def compute_recall(ranks: np.ndarray, k: int) -> np.ndarray:
    return (ranks <= k).astype(float)


@dataclass(frozen=True)
class RankingResult:
    ranks: Tensor  # [rows, goals]
    top: Tensor  # [rows, requested length], padded with NO_ITEM if there are too few candidates
    top_scores: Tensor  # under the guard, 1 / position: the scores of different rankings are not comparable
    score_range: Tensor  # [rows, 2]: the minimum and the maximum, without the items that the model masks
    min_gaps: Tensor | None = None  # [rows], under the guard: the smallest score difference in any ranking's top list

    @property
    def not_finite(self) -> Tensor:
        return ~self.score_range.isfinite().all(1)


@dataclass
class ScoreCache:
    """Holds the unmasked scores of one tensor of states, after their first use."""

    states: Tensor
    scores: Tensor | None = None


@dataclass(frozen=True)
class Ranker:
    model: Recommender
    keep_seen: bool = False
    serving_filter: bool = False
    eligible_mask: Tensor | None = None  # bool [items]: the items that can be recommended; None allows all
    guard_depth: int = 0
    max_exact_rank: int = HIDDEN_RANK - 1  # a guarded rank above it may be replaced by an upper bound, which is faster
    score_cache: ScoreCache | None = None

    @property
    def unguarded(self) -> "Ranker":
        return replace(self, guard_depth=0)

    def score_chunks(self, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield (rows, unguarded scores [rows, items]). Items that are not eligible have the score -inf."""
        if (scores := self._get_cached_scores(states)) is not None:
            yield slice(0, len(states)), mask_unlisted(scores, self.eligible_mask)
            return
        chunk_size = get_catalog_chunk_rows(self.model)
        for start in range(0, len(states), chunk_size):
            rows = slice(start, start + chunk_size)
            yield rows, mask_unlisted(self.model.compute_scores(states[rows]), self.eligible_mask)

    def _get_cached_scores(self, states: Tensor) -> Tensor | None:
        """Return the scores in a new tensor if `states` is that of `score_cache`, or else None."""
        if (cache := self.score_cache) is None or states is not cache.states:
            return None
        if cache.scores is None:
            cache.scores = self.model.compute_scores(states)
        return cache.scores.clone()

    def get_excluded_items(self, edited: EditedHistories) -> Tensor:
        """Return the history items [rows, n] that are not candidates."""
        if self.keep_seen:
            return edited.user_indices.new_empty(len(edited), 0)
        return pad_histories(edited) if self.serving_filter else edited.clean_rows.padded_items

    def find_top_items(self, states: Tensor | None, edited: EditedHistories, count: int) -> RankingResult:
        return self.rank(states, edited, edited.user_indices.new_empty(len(edited), 0), None, count)

    def rank_top_items(self, states: Tensor | None, edited: EditedHistories, k: int) -> RankingResult:
        """Return top lists of length k + 1, with the rank of each entry as `ranks`. Ranks above `k` are not exact."""
        result = self.find_top_items(states, edited, k + 1)
        if result.min_gaps is None:
            ascending_scores = -result.top_scores
            ranks = torch.searchsorted(ascending_scores, ascending_scores, right=True)
        else:
            ranks = torch.ones_like(result.top).cumsum(1)
            if len(tied := (result.min_gaps == 0).nonzero()[:, 0]):
                ranker, tied_states = replace(self, max_exact_rank=k), None if states is None else states[tied]
                ranks[tied] = ranker.rank(tied_states, edited[tied], result.top[tied].clamp(min=0), None).ranks
        return replace(result, ranks=ranks.masked_fill_(result.top == NO_ITEM, HIDDEN_RANK))

    def rank(
        self, states: Tensor | None, edited: EditedHistories, items: Tensor, sampled: Tensor | None, top: int = 0
    ) -> RankingResult:
        """Rank `items` [rows, goals] among all candidates, or among each user's `sampled` items.

        `top` is the length of the top lists to return. If `states` is None, the histories are encoded by a full forward
        pass. Under the guard, `states` may be [rows, guard_depth + 1, width]; otherwise the shorter histories are
        encoded by full forward passes.
        """
        top, chunk_size, rank_chunk = min(top, len(self.model.items)), self.model.block_rows, self._rank_chunk
        if self.guard_depth:
            chunk_size = max(1, 2 * get_catalog_chunk_rows(self.model) // (self.guard_depth + 1))
            rank_chunk = self._rank_guarded_chunk
        if 0 < len(edited) <= chunk_size:
            return rank_chunk(self._encode(states, edited), edited, items, sampled, top)
        result = RankingResult(
            torch.empty_like(items),
            items.new_empty(len(items), top),
            self.model.embeddings.new_empty(len(items), top),
            self.model.embeddings.new_empty(len(items), 2),
            self.model.embeddings.new_empty(len(items)) if self.guard_depth else None,
        )
        encode_chunk_size = chunk_size * max(1, self.model.max_states // (self.guard_depth + 1) // chunk_size)
        for start in range(0, len(edited), chunk_size):
            if start % encode_chunk_size == 0:
                rows = slice(start, start + encode_chunk_size)
                encoded = self._encode(None if states is None else states[rows], edited[rows])
            rows = slice(start, start + chunk_size)
            chunk_states = encoded[start % encode_chunk_size :][:chunk_size]
            chunk_result = rank_chunk(chunk_states, edited[rows], items[rows], sampled, top)
            for buffer, values in zip(vars(result).values(), vars(chunk_result).values(), strict=True):
                if buffer is not None:
                    buffer[rows] = values
        return result

    def _encode(self, states: Tensor | None, edited: EditedHistories) -> Tensor:
        if self.guard_depth and (states is None or states.ndim == 2):
            return encode_rankings(self.model, edited, self.guard_depth, states)
        return self.model.encode(edited) if states is None else states

    def _rank_guarded_chunk(
        self, states: Tensor, edited: EditedHistories, items: Tensor, sampled: Tensor | None, top: int
    ) -> RankingResult:
        """All rankings of a row have the same candidates, which the whole history determines."""
        shape, excluded = states.shape[:2], self.get_excluded_items(edited)
        flat_scores = self.model.compute_scores(states.flatten(0, 1))
        extremes = torch.stack(self._find_extreme_scores(flat_scores), 1).view(len(states), -1)
        scores = mask_unlisted(flat_scores, self.eligible_mask).unflatten(0, shape)
        scores[torch.arange(shape[1], device=items.device) >= edited.lengths[:, None]] = -torch.inf
        item_scores = scores.take_along_dim(items[:, None], 2)
        mask_columns(flat_scores, excluded.repeat_interleave(shape[1], 0))

        top_items, top_scores, min_gaps = items[:, :0], item_scores[:, 0, :0], extremes.new_zeros(len(states))
        if top:
            values, columns = (tensor.unflatten(0, shape) for tensor in select_top_k(flat_scores, top + 1))
            top_items, exists, min_gaps = interleave_top_lists(scores, values, columns, top)
            top_items = top_items.masked_fill_(~exists, NO_ITEM)
            top_scores = exists.cumsum(1).to(scores.dtype).reciprocal_().masked_fill_(~exists, -torch.inf)

        ranks = torch.empty_like(items)
        if items.shape[1]:
            is_excluded, columns = is_in_row(items, excluded), items
            if sampled is not None:
                sampled = sampled[edited.user_indices].sort(1).values
                flat_scores = gather_sampled_scores(flat_scores, sampled.repeat_interleave(shape[1], 0))
                is_sampled, columns = (sampled[:, None] == items[..., None]).max(2)
                columns = columns.masked_fill_(~is_sampled, -1)
            # The count includes a ranked item that is itself a candidate.
            counts = count_at_least(flat_scores, item_scores.flatten(0, 1)).unflatten(0, shape)
            ranking_ranks = (counts + (is_excluded | (columns < 0))[:, None]).clamp_(min=1)
            is_omitted = (item_scores == -torch.inf) | (is_excluded & self.serving_filter)[:, None]
            ranking_ranks.masked_fill_(is_omitted, HIDDEN_RANK)
            is_needed = ranking_ranks.amin(1) <= self.max_exact_rank
            ranks = compute_interleaved_ranks(flat_scores.unflatten(0, shape), ranking_ranks, columns, is_needed)
            ranks.clamp_(max=HIDDEN_RANK)
        return RankingResult(ranks, top_items, top_scores, torch.stack(extremes.aminmax(dim=1), 1), min_gaps)

    def _rank_chunk(
        self, states: Tensor, edited: EditedHistories, items: Tensor, sampled: Tensor | None, top: int
    ) -> RankingResult:
        excluded, sampled = self.get_excluded_items(edited), None if sampled is None else sampled[edited.user_indices]

        def rescore_items(rows: slice, columns: Tensor) -> Tensor:
            scores = mask_unlisted(
                self.model.score_items(states[rows, None], columns)[..., 0], self.eligible_mask, columns
            )
            return scores.masked_fill_(is_in_row(columns, excluded[rows]), -torch.inf)

        if (cached_scores := self._get_cached_scores(states)) is None:
            item_scores, blocks = self.model.score_blocks(states, items)
        else:
            item_scores, blocks = cached_scores.gather(1, items), [(0, cached_scores)]
        at_least_counts = torch.zeros_like(items)
        top_k, extremes = StreamingTopK(top, len(self.model.items), rescore_items), []
        for block_start, scores in blocks:
            extremes += self._find_extreme_scores(scores)
            mask_unlisted(scores, self.eligible_mask, slice(block_start, block_start + scores.shape[1]))
            mask_columns(scores, excluded - block_start if block_start else excluded)
            if top:
                top_k.add(scores)
            if sampled is not None:
                is_other = sampled[:, None] != items[..., None]
                sampled_scores = gather_sampled_scores(scores, sampled - block_start)
                at_least_counts += ((sampled_scores[:, None] >= item_scores[..., None]) & is_other).sum(2)
            elif items.shape[1]:
                at_least_counts += count_at_least(scores, item_scores)
        ranks = at_least_counts
        if items.shape[1]:
            # Under the full protocol, the count already includes a ranked item that is itself a candidate.
            is_excluded = is_in_row(items, excluded)
            ranks.add_(is_excluded if sampled is None else 1).clamp_(min=1)
            ranks.masked_fill_(mask_unlisted(item_scores, self.eligible_mask, items) == -torch.inf, HIDDEN_RANK)
            if self.serving_filter:
                ranks.masked_fill_(is_excluded, HIDDEN_RANK)
        values, columns = top_k.get_result() if top else (item_scores[:, :0], items[:, :0])
        score_range = torch.stack(extremes, 1)
        if len(extremes) > 2:
            score_range = torch.stack(score_range.aminmax(dim=1), 1)
        return RankingResult(
            ranks,
            columns.masked_fill_(values == -torch.inf, NO_ITEM),
            values,
            score_range,
        )

    def _find_extreme_scores(self, scores: Tensor) -> list[Tensor]:
        """Return each row's minimum and maximum. Masked items are ignored, and a fully masked row gives 0."""
        minima, maxima = scores.amin(1), scores.amax(1)
        if self.model.can_mask_items and (minima == -torch.inf).any():
            maxima.masked_fill_(maxima == -torch.inf, 0)
            minima = scores.where(scores != -torch.inf, maxima[:, None]).amin(1)
        return [minima, maxima]


def mask_columns(scores: Tensor, columns: Tensor) -> Tensor:
    """Set each row's `columns` to -inf, in place. Out-of-range columns are ignored."""
    clamped = columns.clamp(0, scores.shape[1] - 1)
    return scores.scatter_reduce_(1, clamped, torch.where(clamped == columns, -torch.inf, torch.inf), "amin")


def is_in_row(items: Tensor, others: Tensor) -> Tensor:
    """Return whether each of `items` [rows, n] occurs in the same row of `others`."""
    if items.shape[1] == 1:
        return (others == items).any(1, True)
    if not others.shape[1]:
        return torch.zeros_like(items, dtype=torch.bool)
    sorted_others = others.sort(1).values
    return (
        sorted_others.gather(1, torch.searchsorted(sorted_others, items.contiguous()).clamp_(max=others.shape[1] - 1))
        == items
    )


def gather_sampled_scores(scores: Tensor, sampled: Tensor) -> Tensor:
    """Return the scores at the columns `sampled`. Out-of-range columns, including NO_ITEM, give -inf."""
    clamped = sampled.clamp(0, scores.shape[1] - 1)
    return scores.gather(1, clamped).masked_fill_(clamped != sampled, -torch.inf)


def count_at_least(scores: Tensor, thresholds: Tensor) -> Tensor:
    """Count the `scores` [rows, n, ...] that are >= each of `thresholds` [rows, goals, ...]."""
    # Comparing into floats is four times faster than into booleans, and exact up to 2**24.
    buffer = torch.empty_like(scores)
    if thresholds.shape[1] == 1:
        return torch.ge(scores, thresholds, out=buffer).sum(1, True).long()
    return torch.stack(
        [torch.ge(scores, threshold, out=buffer).sum(1) for threshold in thresholds.split(1, 1)], 1
    ).long()


def logsumexp_(scores: Tensor) -> Tensor:
    """Reduce dimension 1 with keepdim, overwriting `scores`. On a CPU it is three times faster than torch's."""
    maxima = scores.amax(1, True).clamp_(min=-1e30)
    torch.add(maxima * -_LOG2_E, scores, alpha=_LOG2_E, out=scores)
    return scores.exp2_().sum(1, True).log_().add_(maxima)


def compute_top_lists(ranker: Ranker, states: Tensor | None, histories: Histories, length: int) -> RankingResult:
    result = ranker.find_top_items(states, wrap_unedited(histories), length)
    if result.not_finite.any():
        raise InputError(NOT_FINITE_MESSAGE)
    return result


def find_top_recommendations(ranker: Ranker, histories: Histories) -> Tensor:
    """Return each history's top item, or its first item if no candidate remains."""
    top = ranker.find_top_items(None, wrap_unedited(histories), 1).top[:, 0]
    return top.where(top != NO_ITEM, histories.items[histories.starts])
