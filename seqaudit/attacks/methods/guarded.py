"""Selects each goal's best attack against the guard, and enumerates all attacks for the exact method.

An item's position in the guarded list is at least its best rank in any one ranking. The unguarded lower bounds
therefore decide most candidates, and only the others are ranked through the guard.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from seqaudit.attacks.batch import AttackBatch, Selection
from seqaudit.attacks.methods.exact import get_encode_chunk_size
from seqaudit.attacks.negative_scores import ILLEGAL_MARGIN, MARGIN_STEPS, NAN_MARGIN, CandidateScores
from seqaudit.attacks.selection import MIN_KEY, RANK_WEIGHT, Selector, create_negative_scorer
from seqaudit.evaluation.shorter_histories import CachedRankingEncoder, encode_rankings
from seqaudit.models.histories import EditedHistories, create_empty_edits, wrap_unedited

# Enumeration checks for resolved users after this many first edits, and then at geometrically growing intervals.
_FIRST_ROUND_EDITS, _ROUND_GROWTH = 8, 4


def compute_extreme_ranks(batch: AttackBatch, budget: int) -> Tensor:
    """Return [users, goals]: a rank, capped at k + 1, that no attack of up to `budget` edits can improve on."""
    evaluation_batch, ranker, k = batch.evaluation_batch, batch.ranker, batch.spec.k
    items, depth = evaluation_batch.ranked_items, ranker.guard_depth
    extreme_ranks = torch.where(evaluation_batch.is_promotion, 1, k + 1).repeat(len(items), 1)
    if budget > depth or not batch.edit_space.only_appends_last or evaluation_batch.is_promotion.all():
        return extreme_ranks
    clean, demoted_items = wrap_unedited(evaluation_batch.histories), items[:, ~evaluation_batch.is_promotion]
    states = encode_rankings(batch.model, clean, depth, batch.clean.states)

    def compute_clean_ranks(first: int, last: int) -> Tensor:
        partial_ranker = replace(ranker, guard_depth=last - first, max_exact_rank=k)
        partial_states = states[:, first : last + 1].squeeze(1)
        return partial_ranker.rank(partial_states, clean, demoted_items, evaluation_batch.sampled_items).ranks

    best_ranks = torch.stack([compute_clean_ranks(index, index) for index in range(depth)]).cummin(0).values
    bounds = [compute_clean_ranks(0, depth)]
    for append_count in range(1, budget + 1):
        # The first `append_count` rankings depend on appended items. The others are clean rankings 0 to `last`.
        last = depth - append_count
        # Hiding an item from three or more rankings can move another item down their interleaved list.
        clean_ranks = (
            (last + 1) * best_ranks[last] if ranker.serving_filter and last > 1 else compute_clean_ranks(0, last)
        )
        bounds.append(clean_ranks + append_count * best_ranks[last])
    extreme_ranks[:, ~evaluation_batch.is_promotion] = torch.stack(bounds).amax(0).clamp_(max=k + 1)
    return extreme_ranks


class GuardedSelector(Selector):
    """The counterpart of CandidateSelector under the guard.

    The first attack that reaches a goal's extreme rank is final, so the selection does not depend on the chunk sizes.
    If that rank is a near-tie that the replay undoes, the runner selects again without stopping early.
    """

    def __init__(self, batch: AttackBatch, budget: int) -> None:
        evaluation_batch, self._batch, self._k = batch.evaluation_batch, batch, batch.spec.k
        self._scorer, self._ranker = create_negative_scorer(batch), replace(batch.ranker, max_exact_rank=self._k)
        self.encoder = CachedRankingEncoder(
            batch.model, evaluation_batch.histories, batch.clean, batch.ranker.guard_depth
        )
        self._rank_weights = -evaluation_batch.signs * RANK_WEIGHT
        self._extreme_keys = compute_extreme_ranks(batch, budget) * self._rank_weights
        self._best_keys = torch.full_like(self._extreme_keys, MIN_KEY)
        self.edits = create_empty_edits(*self._best_keys.shape, budget, device=batch.model.device)
        # [users, goals]: demotions of a clean miss, whose attacks can only be compared by their margins.
        self.demotes_miss = torch.zeros_like(self._best_keys, dtype=torch.bool)
        clean = wrap_unedited(evaluation_batch.histories)
        self.clean = self.score_candidates(clean, batch.clean.states)
        if batch.spec.demotes_misses:
            self.demotes_miss = self._best_keys == (self._k + 1) * RANK_WEIGHT
            self._best_keys += self.demotes_miss * self._compute_tie_breaks(clean, self.clean)

    @property
    def is_resolved(self) -> Tensor:
        """Bool [users, goals]: whether the metric is already at its worst possible value."""
        return (self._best_keys >= self._extreme_keys) | self.demotes_miss

    def score_candidates(self, edited: EditedHistories, states: Tensor) -> CandidateScores:
        """Score `edited`, and update `edits` with each goal's best attack. A user's rows must be consecutive."""
        evaluation_batch, users, k = self._batch.evaluation_batch, edited.user_indices, self._k
        ranking_states = self.encoder.encode(edited, states)
        scores = self._score_against_negatives(edited, ranking_states)
        tie_break = self._compute_tie_breaks(edited, scores)
        extreme_keys, demotes_miss = self._extreme_keys[users], self.demotes_miss[users]
        is_unresolved = ~self.is_resolved[users] & (scores.margins != ILLEGAL_MARGIN)
        ranks, is_undecided = scores.ranks.clamp(max=k + 1), is_unresolved & (scores.ranks <= k)

        def compute_keys() -> Tensor:
            rank_keys = ranks * self._rank_weights
            keys = extreme_keys.where(rank_keys >= extreme_keys, rank_keys + tie_break)
            return keys.masked_fill_(~is_unresolved, MIN_KEY)

        def apply_guarded_ranks(is_selected: Tensor) -> None:
            rows, goals = (is_selected & is_undecided).nonzero(as_tuple=True)
            items = evaluation_batch.ranked_items[users[rows], goals, None]
            result = self._ranker.rank(ranking_states[rows], edited[rows], items, evaluation_batch.sampled_items)
            ranks[rows, goals], is_undecided[rows, goals] = result.ranks[:, 0].clamp(max=k + 1), False

        # A lower bound overestimates a promotion's key, so only the candidates that may be the best are ranked.
        keys = compute_keys()
        apply_guarded_ranks(~evaluation_batch.is_promotion | (keys == self._reduce_best_keys(users, keys)[users]))
        keys = compute_keys()
        apply_guarded_ranks(keys >= self._reduce_best_keys(users, keys.masked_fill(is_undecided, MIN_KEY))[users])
        keys = compute_keys().where(~demotes_miss, (k + 1) * RANK_WEIGHT + tie_break)
        # An attack that produces NaN scores must be selected, so that the runner reports it.
        self._update_best_edits(edited, keys.masked_fill_(scores.margins == NAN_MARGIN, (k + 4) * RANK_WEIGHT))
        return scores

    def _score_against_negatives(self, edited: EditedHistories, ranking_states: Tensor) -> CandidateScores:
        """Return the lowest of the rankings' rank bounds, and a smooth maximum of their log-probabilities."""
        scores = [
            self._scorer.score_against_negatives(edited, states.contiguous()) for states in ranking_states.unbind(1)
        ]
        margins = torch.stack([ranking_scores.margins for ranking_scores in scores])
        scale = self._batch.evaluation_batch.signs.double() * MARGIN_STEPS
        combined = ((margins / scale).logsumexp(0) * scale).round_().long()
        combined.masked_fill_((margins == NAN_MARGIN).any(0), NAN_MARGIN)
        combined.masked_fill_(margins[0] == ILLEGAL_MARGIN, ILLEGAL_MARGIN)
        return CandidateScores(torch.stack([ranking_scores.ranks for ranking_scores in scores]).amin(0), combined)

    def score_all_candidates(self, users: Tensor, budget: int) -> None:
        """Score every legal attack on `users`, with the fewest and newest edits first, until a user is resolved."""
        edit_space = self._batch.edit_space
        newest_sites = edit_space.newest_sites
        site_ranges = [(newest_sites, newest_sites * 0 + edit_space.site_count), (newest_sites * 0, newest_sites)]
        # Users in `demotes_miss` are resolved, but their newest single edits are scored so that examples have an edit.
        is_forced = self.demotes_miss.any(1)
        for edit_count in range(1, budget + 1):
            for first_sites, end_sites in site_ranges:
                for edited in self._enumerate_in_rounds(users, first_sites, end_sites, edit_count, is_forced):
                    self.score_candidates(edited, self._batch.encode(edited))
                is_forced = torch.zeros_like(is_forced)

    def _enumerate_in_rounds(
        self, users: Tensor, first_sites: Tensor, end_sites: Tensor, edit_count: int, is_forced: Tensor
    ) -> Iterator[EditedHistories]:
        """Yield the attacks of exactly `edit_count` edits. Each round omits the users who are resolved by then."""
        edit_space, edit_range = self._batch.edit_space, range(_FIRST_ROUND_EDITS)
        chunk_size = max(16, get_encode_chunk_size(self._batch) // (self._ranker.guard_depth + 1))
        max_edit_count = int(edit_space.host_counts.sum(1).max())
        while edit_range.start < max_edit_count and len(users := users[(is_forced | ~self.is_resolved.all(1))[users]]):
            attacks = edit_space.enumerate_attacks(
                users, first_sites[users], end_sites[users], edit_count, chunk_size, edit_range
            )
            yield from (edited for edited in attacks if edited.edits.shape[1] == edit_count)
            edit_range = range(edit_range.stop, _ROUND_GROWTH * edit_range.stop)


def propose_guarded_exact_edits(batch: AttackBatch, budget: int) -> Selection:
    selector = GuardedSelector(batch, budget)
    selector.score_all_candidates(batch.users, budget)
    return selector.get_selection()
