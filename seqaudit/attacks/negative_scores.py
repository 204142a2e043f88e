"""Scores candidate attacks against a few hundred negative items per user, instead of the full catalog.

An item's rank among any subset of the candidates is a lower bound on its full rank. It is also an upper bound if the
subset holds every item that can outscore it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.batch import AttackBatch
from seqaudit.attacks.threat import injects_items
from seqaudit.evaluation.item_masks import mask_unlisted
from seqaudit.evaluation.ranking import (
    HIDDEN_RANK,
    NO_ITEM,
    TIE_TOLERANCE,
    count_at_least,
    is_in_row,
    logsumexp_,
    mask_columns,
    select_top_k,
)
from seqaudit.models.chunking import build_tiles, scale_chunk_size, to_device
from seqaudit.models.histories import INSERT, NO_EDIT, SUBSTITUTE, EditedHistories, pad_histories, wrap_unedited

_TILE_ROWS, _MAX_TILE_ROWS = 64, 512
_SCORE_CHUNK_SIZE = 800_000
_NEIGHBOR_COUNT = 255
_NEAREST_NEGATIVE_COUNT = 511
_ROUNDING_TOLERANCE = 1e-5  # relative to the largest possible magnitude
_GROUPS_PER_RANK = 2
_SCORE_RANGE_FACTOR = 10  # the score range, relative to one score's magnitude plus 1

# Margins are quantized so that floating-point noise does not break ties.
MARGIN_STEPS = 1024
_HIDDEN_MARGIN = 1000
NAN_MARGIN = 1 << 30  # the margin of NaN scores
ILLEGAL_MARGIN = -NAN_MARGIN  # the margin of an attack that injects the goal's ranked item under serving_filter


@dataclass(frozen=True)
class CandidateScores:
    """The scores of candidate attacks against the negative items. Each tensor is [attacks, goals]."""

    ranks: Tensor
    margins: Tensor  # quantized log-probability among the negative items; higher favors the attacker
    is_near_tie: Tensor | None = None  # True where rounding could undo a demotion's miss or a promotion's rank 1


def _compute_tolerances(scores: Tensor) -> Tensor:
    """Return a bound on the difference between each score and that of the plain forward pass."""
    return scores.abs().add_(1).mul_(_SCORE_RANGE_FACTOR * TIE_TOLERANCE)


class NegativeScorer:
    def __init__(self, batch: AttackBatch, negative_items: Tensor) -> None:
        """`negative_items` [users, n] must be distinct candidates of each user, padded with NO_ITEM."""
        self._batch, evaluation_batch = batch, batch.evaluation_batch
        self._negative_count = negative_items.shape[1]
        self._columns = column_items = torch.cat([negative_items, evaluation_batch.ranked_items], 1)
        self._padding_mask = None
        if (is_padding := negative_items == NO_ITEM).any():
            self._padding_mask, self._columns = torch.where(is_padding, -torch.inf, 0.0), column_items.clamp(min=0)
        # A ranked item that is also a negative item is read from that column, so that it ties with itself exactly.
        self._ranked_columns = (column_items[:, None] == evaluation_batch.ranked_items[..., None]).byte().argmax(2)
        if batch.ranker.serving_filter:
            self._seen_counts = self._count_seen_items()

    def score_against_negatives(
        self, edited: EditedHistories, states: Tensor, finds_near_ties: bool = False
    ) -> CandidateScores:
        batch, k = self._batch, self._batch.spec.k
        ranks = edited.user_indices.new_empty(len(edited), len(batch.evaluation_batch.is_promotion))
        margins = states.new_empty(ranks.shape)
        is_near_tie = torch.empty_like(ranks, dtype=torch.bool) if finds_near_ties else None
        for rows, users in self._iterate_tiles(edited.user_indices):
            ranked_scores, negative_scores = self._score_tiles(states, rows, users)
            columns = self._ranked_columns[users]
            if batch.ranker.serving_filter:
                for op, _, item in edited.edits[rows].permute(2, 3, 0, 1):
                    injected_items = item.masked_fill(op > SUBSTITUTE, NO_ITEM)[:, None]
                    negative_scores.masked_fill_(
                        self._columns[users, : self._negative_count, None] == injected_items, -torch.inf
                    )
            is_absent = (columns >= self._negative_count)[..., None]
            tile_ranks = count_at_least(negative_scores, ranked_scores) + is_absent
            if is_near_tie is not None:
                # Count again with the ranked score moved against the attacker. A raised score does not count itself.
                signs = batch.evaluation_batch.signs[:, None]
                counts = count_at_least(negative_scores, ranked_scores - signs * _compute_tolerances(ranked_scores))
                is_near_tie[rows] = torch.where(
                    signs > 0, (tile_ranks == 1) & (counts + is_absent > 1), (tile_ranks > k) & (counts < k)
                ).transpose(1, 2)
            normalizers = logsumexp_(negative_scores)
            tile_margins = ranked_scores - normalizers
            if batch.model.can_mask_items:
                # If the negative items are masked too, the margin is NaN, which would outrank every real attack.
                is_masked = ranked_scores == -torch.inf
                tile_ranks.masked_fill_(is_masked, HIDDEN_RANK)
                tile_margins.masked_fill_(is_masked & (normalizers < torch.inf), -torch.inf)
            ranks[rows], margins[rows] = tile_ranks.transpose(1, 2), tile_margins.transpose(1, 2)
        if batch.ranker.serving_filter:
            is_hidden = self._compute_hidden_mask(edited)
            ranks.masked_fill_(is_hidden, HIDDEN_RANK)
            margins -= is_hidden * _HIDDEN_MARGIN
        steps = margins.mul_(batch.evaluation_batch.signs * MARGIN_STEPS).clamp_(-NAN_MARGIN // 2, NAN_MARGIN // 2)
        steps = steps.round_().nan_to_num_(NAN_MARGIN).long()
        if batch.ranker.serving_filter:
            # One attack is scored for all goals, and is illegal only for those whose ranked item it injects.
            is_illegal = injects_items(edited.edits, batch.evaluation_batch.ranked_items[edited.user_indices])
            ranks.masked_fill_(is_illegal, HIDDEN_RANK)
            steps.masked_fill_(is_illegal, ILLEGAL_MARGIN)
        if is_near_tie is not None:
            is_near_tie &= ranks != HIDDEN_RANK
        return CandidateScores(ranks, steps, is_near_tie)

    def prefilter_rows(self, edited: EditedHistories, states: Tensor, max_ranks: Tensor, min_margins: Tensor) -> Tensor:
        """Return the rows that can be the best attack for some goal. The limits are [users, goals].

        A rank is bounded by counting the maxima of a few groups of negative items, instead of the items. A row passes
        if that bound is at most `max_ranks`. Of the others, only the one with the highest margin among the proven
        misses can be selected, and only if it reaches `min_margins`.
        """
        batch, k, users = self._batch, self._batch.spec.k, edited.user_indices
        group_count = min(self._negative_count, _GROUPS_PER_RANK * k)
        if batch.ranker.serving_filter or batch.model.can_mask_items or not group_count:
            return torch.arange(len(edited), device=users.device)
        signs, chunks = batch.evaluation_batch.signs[:, None], []
        for rows, tile_users in self._iterate_tiles(users, len(signs) * group_count):
            ranked_scores, negative_scores = self._score_tiles(states, rows, tile_users)
            groups = negative_scores[:, : self._negative_count // group_count * group_count]
            maxima = groups.unflatten(1, (-1, group_count)).amax(1)
            thresholds = ranked_scores + _compute_tolerances(ranked_scores)
            comparisons = states.new_empty(*ranked_scores.shape[:2], *maxima.shape[1:])
            counts = torch.gt(maxima[:, None], thresholds[:, :, None], out=comparisons).sum(2)
            chunks.append((rows, tile_users, counts, ranked_scores.sub_(logsumexp_(negative_scores)).mul_(signs)))
        rows, tile_users, counts, margins = map(torch.cat, zip(*chunks, strict=True))  # [tiles, goals, rows]
        tile_maxima = margins.masked_fill(counts < k, -torch.inf).amax(2).nan_to_num_(-torch.inf, -torch.inf)
        best_margins = min_margins.scatter_reduce(0, tile_users[:, None].expand_as(tile_maxima), tile_maxima, "amax")
        is_retained = margins >= best_margins[tile_users, :, None] - 2 / MARGIN_STEPS
        is_retained |= counts < max_ranks.float()[tile_users, :, None]
        is_selected = torch.zeros_like(users, dtype=torch.bool)
        is_selected[rows] = is_retained.view(torch.uint8).amax(1).bool() | ~margins.sum(1).isfinite()
        return is_selected.nonzero()[:, 0]

    def rank_among_neighbors(self, edited: EditedHistories, states: Tensor, goals: Tensor) -> Tensor:
        """Return a lower bound on the full rank of each row's goal. Rows must be sorted by user, then goal.

        After a free edit, the clean top list scores low. The items that outscore a promoted item are then mostly its
        neighbors, which are the same for every user.
        """
        batch, model, ranker = self._batch, self._batch.model, self._batch.ranker
        evaluation_batch, goal_count = batch.evaluation_batch, len(batch.evaluation_batch.is_promotion)
        items, item_indices = evaluation_batch.ranked_items[edited.user_indices, goals].unique(return_inverse=True)
        table = model.output_table
        neighbors = select_top_k(table.multiply_all(table.vectors[items]), max(_NEIGHBOR_COUNT, 4 * batch.spec.k))[1]
        columns = torch.cat([items[:, None], neighbors], 1)
        excluded = ranker.get_excluded_items(wrap_unedited(evaluation_batch.histories))
        counts = torch.empty_like(goals)
        for rows, keys in self._iterate_tiles(edited.user_indices * goal_count + goals, columns.shape[1]):
            tile_columns = columns[item_indices[rows[:, 0]]]
            is_omitted = is_in_row(tile_columns, excluded[keys // goal_count]) | (tile_columns == tile_columns[:, :1])
            bias = mask_unlisted(torch.where(is_omitted, -torch.inf, 0.0), ranker.eligible_mask, tile_columns)
            scores = model.score_rows(states, rows, tile_columns)
            counts[rows] = (scores + bias[..., None]).gt_(scores[:, :1]).sum(1).long()
        # Under serving_filter, each edit may hide one of the counted items.
        return counts + (1 - edited.edits.shape[1] * ranker.serving_filter)

    def compute_max_ranks(self, edited: EditedHistories, states: Tensor, goal: int) -> Tensor:
        """Return an upper bound on each row's full rank of `goal`, or HIDDEN_RANK. It requires linear scores.

        By the Cauchy-Schwarz inequality, an item can overtake the ranked item only if the state moves by at least their
        clean score gap over the distance of their vectors. Each user's rows are ranked among the items for which that
        radius is smallest, and the result holds for the rows that stay within the radius of all other items.
        """
        batch, model, ranker = self._batch, self._batch.model, self._batch.ranker
        users, user_indices = edited.user_indices.unique_consecutive(return_inverse=True)
        items, vectors = batch.evaluation_batch.ranked_items[users, goal, None], model.output_table.vectors
        clean_states, squared_norms = batch.clean.states[users], vectors.square().sum(1)
        excluded = torch.cat(
            [items, ranker.get_excluded_items(wrap_unedited(batch.evaluation_batch.histories[users]))], 1
        )
        # Rounding errors are far below the tolerances, and every tolerance loosens the bound.
        max_products = clean_states.norm(dim=1, keepdim=True) * squared_norms.max().sqrt()
        tolerances = _ROUNDING_TOLERANCE * (max_products + model.score_items(clean_states[:, None], items)[:, 0].abs())
        chunks = []
        for chunk, scores in ranker.score_chunks(clean_states):
            scores -= scores.gather(1, items[chunk]) - tolerances[chunk]
            norm_sums = (squared_norms + squared_norms[items[chunk]]).mul_(1 + _ROUNDING_TOLERANCE)
            distances = norm_sums.addmm_(vectors[items[chunk, 0]], vectors.T, alpha=-2).clamp_(min=1e-30).sqrt_()
            chunks.append(select_top_k(mask_columns(scores.div_(distances), excluded[chunk]), _NEAREST_NEGATIVE_COUNT))
        negated_radii, nearest_negatives = map(torch.cat, zip(*chunks, strict=True))
        columns, bias = (
            torch.cat([items, nearest_negatives], 1),
            torch.where(negated_radii == -torch.inf, -torch.inf, tolerances),
        )

        ranks = torch.empty_like(user_indices)
        for rows, tile_users in self._iterate_tiles(user_indices, columns.shape[1]):
            scores = model.score_rows(states, rows, columns[tile_users])
            ranks[rows] = scores[:, 1:].add_(bias[tile_users, :, None]).ge_(scores[:, :1]).sum(1).long() + 1
        is_covered = (states - clean_states[user_indices]).norm(dim=1) < -negated_radii[user_indices, -1]
        return ranks.where(is_covered, HIDDEN_RANK)

    def compute_margin_gradient(self, states: Tensor, users: Tensor, goals: Tensor) -> Tensor:
        """Return the gradient of each goal's margin with respect to its row of `states`."""
        model, evaluation_batch = self._batch.model, self._batch.evaluation_batch
        gradients = model.compute_state_gradient(
            torch.ones_like(states[:, :1]), evaluation_batch.ranked_items[users, goals, None]
        )
        for rows, tile_users in self._iterate_tiles(users):
            negative_items = self._columns[tile_users, : self._negative_count]
            scores = model.score_rows(states, rows, negative_items)
            if self._padding_mask is not None:
                scores += self._padding_mask[tile_users, :, None]
            weights = scores.softmax(1).nan_to_num_(0).transpose(1, 2)
            items = negative_items[:, None].expand_as(weights).flatten(0, 1)
            gradients[rows.flatten()] -= model.compute_state_gradient(weights.flatten(0, 1), items)
        return gradients * evaluation_batch.signs[goals, None]

    def _iterate_tiles(self, user_indices: Tensor, extra_columns: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield chunks of row indices [tiles, rows], with the user index of each tile."""
        keys = user_indices.cpu().numpy()
        run_count = 1 + int(np.count_nonzero(keys[1:] != keys[:-1]))
        max_width = max(_TILE_ROWS, min(_MAX_TILE_ROWS, len(keys) // (8 * run_count)))
        tiles = to_device(build_tiles(keys, max_width), user_indices.device)
        scores_per_tile = (self._columns.shape[1] + extra_columns) * max(tiles.shape[1], 16)
        for rows in tiles.split(max(1, scale_chunk_size(_SCORE_CHUNK_SIZE, user_indices.device) // scores_per_tile)):
            yield rows, user_indices[rows[:, 0]]

    def _score_tiles(self, states: Tensor, rows: Tensor, users: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores of the ranked items [tiles, goals, rows] and of the negative items [tiles, n, rows]."""
        scores = self._batch.model.score_rows(states, rows, self._columns[users])
        ranked_scores = scores[torch.arange(len(users), device=users.device)[:, None], self._ranked_columns[users]]
        negative_scores = scores[:, : self._negative_count]
        if self._padding_mask is not None:
            negative_scores += self._padding_mask[users, :, None]
        return ranked_scores, negative_scores

    def _count_seen_items(self) -> Tensor:
        histories = self._batch.evaluation_batch.histories
        items = pad_histories(histories)
        is_valid = torch.arange(items.shape[1], device=items.device) < histories.lengths[:, None]
        items_by_goal = self._batch.evaluation_batch.ranked_items.split(1, 1)
        return torch.stack([((items == goal_items) & is_valid).sum(1) for goal_items in items_by_goal], 1)

    def _compute_hidden_mask(self, edited: EditedHistories) -> Tensor:
        op, position, _ = edited.edits[..., None].unbind(2)
        ranked_items = self._batch.evaluation_batch.ranked_items[edited.user_indices, None]
        old_items = edited.clean[edited.user_indices].gather_items(position[..., 0])[..., None]
        removed_counts = ((old_items == ranked_items) & (op != INSERT) & (op != NO_EDIT)).sum(1)
        return self._seen_counts[edited.user_indices] > removed_counts
