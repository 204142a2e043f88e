"""Selects each goal's best candidate attack without scoring the full catalog for most candidates.

An item's rank among a few hundred negative items is a lower bound on its full rank. The bound proves most demotions and
excludes most promotions. Only the candidates that it leaves undecided are ranked against the full catalog.
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.batch import AttackBatch, Selection
from seqaudit.attacks.edit_space import OP_COUNT
from seqaudit.attacks.negative_scores import ILLEGAL_MARGIN, MARGIN_STEPS, NAN_MARGIN, CandidateScores, NegativeScorer
from seqaudit.evaluation.ranking import HIDDEN_RANK
from seqaudit.models.histories import INSERT, NO_EDIT, EditedHistories, create_empty_edits

_MIN_NEGATIVE_ITEMS = 192
# Ranks up to k need this many times fewer negative items, after a similar substitute and after any other edit.
_SIMILAR_EDIT_DIVISOR, _FREE_EDIT_DIVISOR = 3, 2
# Below these numbers of (attack, goal) pairs, a filter is a net slowdown. No filter changes the selection.
_MIN_PREFILTER_PAIRS = 4096
_MIN_NEIGHBOR_PAIRS = 128
_MIN_UPPER_BOUND_ROWS = 24  # of one user

# A sort key orders attacks by rank, then near-ties last, then margin, then fewest edits.
RANK_WEIGHT = 1 << 40
_MARGIN_WEIGHT = 64
_NEAR_TIE_PENALTY = 1 << 37  # exceeds every margin
MIN_KEY = torch.iinfo(torch.long).min


def _decode_signed_ranks[Keys: (Tensor, np.ndarray)](sort_keys: Keys) -> Keys:
    """Return the rank in each of `sort_keys`, which is negated for a promotion goal."""
    return (sort_keys + RANK_WEIGHT // 2) // RANK_WEIGHT


def find_attacked_goals(batch: AttackBatch) -> Tensor:
    """Return bool [users, goals]. Unless the spec demotes misses, it is False where a demoted item is a clean miss."""
    if batch.spec.demotes_misses or batch.clean_ranks is None:
        return torch.ones_like(batch.evaluation_batch.ranked_items, dtype=torch.bool)
    return batch.evaluation_batch.is_promotion | (batch.clean_ranks <= batch.spec.k)


def create_negative_scorer(batch: AttackBatch, users: Tensor | None = None, divisor: int = 1) -> NegativeScorer:
    """Use the sampled items, or else the top of each clean ranking. Given `users`, only those may be scored."""
    evaluation_batch, count = batch.evaluation_batch, max(_MIN_NEGATIVE_ITEMS // divisor, 4 * batch.spec.k)
    if evaluation_batch.sampled_items is not None:
        return NegativeScorer(batch, evaluation_batch.sampled_items)
    clean, ranker = evaluation_batch.unedited, batch.ranker.unguarded
    if users is None:
        return NegativeScorer(batch, ranker.find_top_items(batch.clean.states, clean, count).top)
    top = ranker.find_top_items(batch.clean.states[users], clean[users], count).top
    return NegativeScorer(batch, top.new_zeros(len(clean), top.shape[1]).index_copy_(0, users, top))


class Selector:
    """Retains each goal's attack with the highest sort key. Of equal keys, the first is retained."""

    edits: Tensor  # [users, goals, budget, 3]
    _best_keys: Tensor  # [users, goals]
    _scorer: NegativeScorer
    _k: int

    def get_selection(self) -> Selection:
        ranks = np.abs(_decode_signed_ranks(self._best_keys.cpu().numpy()))
        return Selection(self.edits, np.minimum(ranks, self._k + 1))

    def compute_margin_gradient(self, states: Tensor, users: Tensor, goals: Tensor) -> Tensor:
        return self._scorer.compute_margin_gradient(states, users, goals)

    @staticmethod
    def _compute_tie_breaks(edited: EditedHistories, scores: CandidateScores) -> Tensor:
        return scores.margins * _MARGIN_WEIGHT - (edited.edits[..., 0] != NO_EDIT).sum(1, True)

    def _reduce_best_keys(self, user_indices: Tensor, sort_keys: Tensor) -> Tensor:
        return self._best_keys.scatter_reduce(0, user_indices[:, None].expand_as(sort_keys), sort_keys, "amax")

    def _update_best_edits(self, edited: EditedHistories, sort_keys: Tensor) -> None:
        best_keys = self._reduce_best_keys(edited.user_indices, sort_keys)
        row = torch.arange(len(sort_keys), device=sort_keys.device)[:, None]
        best_rows = torch.full_like(best_keys, len(sort_keys) - 1).scatter_reduce_(
            0,
            edited.user_indices[:, None].expand_as(sort_keys),
            row.where(sort_keys == best_keys[edited.user_indices], len(sort_keys)),
            "amin",
        )
        padding = create_empty_edits(
            *best_rows.shape, self.edits.shape[2] - edited.edits.shape[1], device=sort_keys.device
        )
        is_improved = (best_keys > self._best_keys)[..., None, None]
        self.edits = torch.where(is_improved, torch.cat([edited.edits[best_rows], padding], 2), self.edits)
        self._best_keys = best_keys


class CandidateSelector(Selector):
    def __init__(self, batch: AttackBatch, budget: int, needs_deep_ranks: bool = True) -> None:
        """Without `needs_deep_ranks`, the rank bounds that `score_candidates` returns may be loose beyond 4 k.

        In that case `clean` may also be unset, and candidates must be passed to `add_candidates`.
        """
        is_similar = batch.spec.min_similarity > -1 and not batch.edit_space.host_counts[:, INSERT::OP_COUNT].any()
        divisor = 1 if needs_deep_ranks else _SIMILAR_EDIT_DIVISOR if is_similar else _FREE_EDIT_DIVISOR
        self._batch, self._k, evaluation_batch = batch, batch.spec.k, batch.evaluation_batch
        self._rank_weights = evaluation_batch.signs * -RANK_WEIGHT
        self.edits = create_empty_edits(*evaluation_batch.ranked_items.shape, budget, device=batch.model.device)
        self._is_attacked = find_attacked_goals(batch)
        # Only an attack that produces NaN scores exceeds the key of a goal that is not attacked.
        self._best_keys = torch.where(self._is_attacked, MIN_KEY, (self._k + 3) * RANK_WEIGHT + RANK_WEIGHT // 4)
        clean = evaluation_batch.unedited
        # Scoring one row costs as much as scoring a few hundred, so it joins the first call of `add_candidates`.
        self._is_clean_pending = not needs_deep_ranks and batch.spec.demotes_misses and len(clean) == 1
        if batch.spec.demotes_misses:
            self._scorer = create_negative_scorer(batch, None, divisor)
            if not self._is_clean_pending:
                self.clean = self.score_candidates(clean, batch.clean.states)
            return
        users = self._is_attacked.any(1).nonzero()[:, 0]
        self._scorer = create_negative_scorer(batch, users, divisor)
        self.clean = CandidateScores(torch.full_like(self._best_keys, HIDDEN_RANK), torch.zeros_like(self._best_keys))
        if len(users):
            scores = self.score_candidates(clean[users], batch.clean.states[users])
            self.clean.ranks[users], self.clean.margins[users] = scores.ranks, scores.margins

    @property
    def is_resolved(self) -> Tensor:
        """Bool [users, goals]: whether the metric is already at its worst possible value, and not by a near-tie."""
        if self._is_clean_pending:
            self._is_clean_pending = False
            self.score_candidates(self._batch.evaluation_batch.unedited, self._batch.clean.states)
        extreme_keys = torch.where(self._batch.evaluation_batch.is_promotion, -RANK_WEIGHT, (self._k + 2) * RANK_WEIGHT)
        return self._best_keys > extreme_keys - _NEAR_TIE_PENALTY // 2

    def add_candidates(self, edited: EditedHistories, states: Tensor) -> None:
        """Update `edits` as `score_candidates` does, without scoring most attacks for each goal."""
        if self._is_clean_pending:
            self._is_clean_pending, user_indices = False, edited.user_indices.new_zeros(1 + len(edited))
            edits = torch.cat([self.edits[0, :1, : edited.edits.shape[1]], edited.edits])
            edited, states = self._batch.apply_edits(user_indices, edits), torch.cat([self._batch.clean.states, states])
        goal_count = self._best_keys.shape[1]
        if goal_count > 1 and len(edited) * goal_count >= _MIN_PREFILTER_PAIRS:
            rows = self._scorer.prefilter_rows(edited, states, *self._get_prefilter_limits())
            edited, states = edited[rows], states[rows]
        if len(edited):
            self.score_candidates(edited, states)

    def score_candidates(self, edited: EditedHistories, states: Tensor) -> CandidateScores:
        """Score `edited`, and update `edits` with each goal's best attack. A user's rows must be consecutive."""
        batch, k, scores = self._batch, self._k, self._scorer.score_against_negatives(edited, states, True)
        is_near_tie = cast(Tensor, scores.is_near_tie)
        # A miss that the lower bound proves without a near-tie sorts above any other miss, so the selection is
        # independent of the candidate order.
        capped_ranks = scores.ranks.masked_fill(scores.ranks > k, k + 2).masked_fill_(
            scores.ranks == HIDDEN_RANK, k + 3
        )
        capped_ranks.masked_fill_(is_near_tie & (capped_ranks > k), k + 1)
        tie_breaks = self._compute_tie_breaks(edited, scores).sub_(is_near_tie.long(), alpha=_NEAR_TIE_PENALTY)
        sort_keys = tie_breaks.addcmul(capped_ranks, self._rank_weights)
        if batch.ranker.serving_filter:
            sort_keys.masked_fill_(scores.margins == ILLEGAL_MARGIN, MIN_KEY)
        if batch.evaluation_batch.sampled_items is None:
            self._apply_full_ranks(edited, states, capped_ranks, tie_breaks, sort_keys)
        # An attack that produces NaN scores must be selected, so that the runner reports it.
        self._update_best_edits(edited, sort_keys.masked_fill_(scores.margins == NAN_MARGIN, (k + 4) * RANK_WEIGHT))
        return scores

    def _get_prefilter_limits(self) -> tuple[Tensor, Tensor]:
        """Return the rank that a promotion needs to replace the best attack, and the margin that a miss needs."""
        is_promotion = self._batch.evaluation_batch.is_promotion
        max_ranks = _decode_signed_ranks(self._best_keys).neg_().clamp_(max=self._k) * is_promotion
        tie_breaks = self._best_keys.clamp(min=MIN_KEY // 2) - (self._k + 2) * self._rank_weights
        return max_ranks, tie_breaks / (_MARGIN_WEIGHT * MARGIN_STEPS)

    def _apply_full_ranks(
        self, edited: EditedHistories, states: Tensor, bounds: Tensor, tie_breaks: Tensor, sort_keys: Tensor
    ) -> None:
        """Replace the lower `bounds` in `sort_keys` with full ranks, wherever that can change a goal's best attack."""
        batch, k, users = self._batch, self._k, edited.user_indices
        is_promotion, is_undecided = batch.evaluation_batch.is_promotion, bounds <= k
        if not is_undecided.any():
            return

        def set_ranks(rows: Tensor, goals: Tensor, ranks: Tensor) -> None:
            sort_keys[rows, goals] = ranks.clamp(max=k + 1) * self._rank_weights[goals] + tie_breaks[rows, goals]

        def rank_in_full(is_selected: Tensor) -> None:
            rows, goals = (is_selected & is_undecided).nonzero(as_tuple=True)
            if len(rows):
                items = batch.evaluation_batch.ranked_items[users[rows], goals]
                set_ranks(rows, goals, batch.ranker.rank(states[rows], edited[rows], items[:, None], None).ranks[:, 0])
                is_undecided[rows, goals] = False

        if bounds.numel() >= _MIN_NEIGHBOR_PAIRS:
            rows, goals = (is_undecided & is_promotion & (sort_keys >= self._best_keys[users])).nonzero(as_tuple=True)
            if len(rows) >= _MIN_NEIGHBOR_PAIRS:
                order = (users[rows] * len(is_promotion) + goals).argsort(stable=True)
                rows, goals = rows[order], goals[order]
                ranks = self._scorer.rank_among_neighbors(edited[rows], states[rows], goals)
                set_ranks(rows, goals, ranks.maximum(bounds[rows, goals]))
                is_undecided[rows, goals] = ranks <= k
        best_keys = self._reduce_best_keys(users, sort_keys)[users]
        is_selected = torch.where(is_promotion, sort_keys == best_keys, best_keys < (k + 1.5) * RANK_WEIGHT)
        if len(edited) >= _MIN_UPPER_BOUND_ROWS and batch.model.has_linear_scores and not batch.ranker.serving_filter:
            # If no attack causes a miss, every attack needs its full rank. For most, the upper bound equals `bounds`.
            for goal in (~is_promotion).nonzero()[:, 0].tolist():
                is_open = is_selected[:, goal] & is_undecided[:, goal]
                is_open &= users.bincount(is_open.float())[users] >= _MIN_UPPER_BOUND_ROWS
                if len(rows := is_open.nonzero()[:, 0]):
                    max_ranks = self._scorer.compute_max_ranks(edited[rows], states[rows], goal)
                    is_undecided[rows, goal] = max_ranks > bounds[rows, goal]
        rank_in_full(is_selected)
        decided_keys = self._reduce_best_keys(users, sort_keys.masked_fill(is_undecided, MIN_KEY))
        rank_in_full(is_promotion & (sort_keys >= decided_keys[users]))
