"""Beam search over edits, with candidates shortlisted by their first-order gain.

Each goal adds one edit per step. An edit moves an embedding too far for a single linearization to be accurate, so the
beam's injected items are then refined with gradients at the edited histories. Every scored attack is a candidate for
every goal.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqaudit.attacks.batch import AttackBatch, Selection
from seqaudit.attacks.edit_space import OP_COUNT
from seqaudit.attacks.methods.exact import get_encode_chunk_size, score_all_candidates
from seqaudit.attacks.methods.guarded import GuardedSelector
from seqaudit.attacks.negative_scores import ILLEGAL_MARGIN
from seqaudit.attacks.selection import CandidateSelector
from seqaudit.evaluation.ranking import HIDDEN_RANK
from seqaudit.models.chunking import scale_chunk_size
from seqaudit.models.histories import (
    DELETE,
    INSERT,
    NO_EDIT,
    SUBSTITUTE,
    EditedHistories,
    create_empty_edits,
    sort_edits,
)
from seqaudit.models.recommender import EncodedHistories

type _Selector = CandidateSelector | GuardedSelector

BEAM_WIDTH = 2
# Demotion gets a wider beam: it is a single goal, and it determines whether the model is reported as robust.
DEMOTION_BEAM_WIDTH = 4 * BEAM_WIDTH
REFINEMENT_ROUNDS = 2
EXTENSION_QUERY_FRACTION = 0.7
HEAD_FRACTION = 0.25
# At the last edit, a target whose best rank exceeds 2 * k plus this slack is pruned.
FULL_RANK_SLACK, SAMPLED_RANK_SLACK = 130, 10
_ATTACK_CHUNK_SIZE = 250_000
_MAX_GRADIENT_VALUES = 16_000_000
_HASH_MULTIPLIER = 6364136223846793005
CANDIDATE_POSITION_COUNT = 10
# A position this far from the end needs twice the gradient norm of the newest position to rank above it.
_OFFSET_DECAY_SCALE = 8
_GAIN_STEPS = 1024


def is_exhaustive(batch: AttackBatch, budget: int) -> Tensor:
    """Return bool [users]: whether the query limit covers all of the user's legal attacks."""
    return batch.edit_space.count_attacks(budget).sum(1) <= batch.spec.queries * budget


def propose_search_edits(batch: AttackBatch, budget: int) -> Selection:
    is_covered = is_exhaustive(batch, budget)
    selector = (GuardedSelector if batch.ranker.guard_depth else CandidateSelector)(batch, budget)
    if isinstance(selector, GuardedSelector):
        selector.score_all_candidates(batch.users[is_covered], budget)
    else:
        score_all_candidates(batch, selector, batch.users[is_covered], budget)
    goal_count, model = len(batch.evaluation_batch.is_promotion), batch.model
    capacity = min(
        scale_chunk_size(_ATTACK_CHUNK_SIZE, model.device) // batch.spec.queries, model.max_states // BEAM_WIDTH
    )
    # Each goal also stores a gradient for its user's whole window.
    capacity = min(
        capacity,
        scale_chunk_size(_MAX_GRADIENT_VALUES, model.device)
        // (batch.edit_space.site_count * model.embeddings.shape[1] // OP_COUNT),
    )
    users, chunk_size = batch.users[~is_covered], max(1, capacity // goal_count)
    for start in range(0, len(users), chunk_size):
        _BeamSearch(batch, selector, budget).run(users[start : start + chunk_size])
    return selector.get_selection()


@dataclass(frozen=True)
class _ScoredAttacks:
    edited: EditedHistories
    ranks: Tensor  # [attacks, goals]
    margins: Tensor  # [attacks, goals]

    def __add__(self, other: "_ScoredAttacks") -> "_ScoredAttacks":
        first, second = self.edited, other.edited
        edited = EditedHistories(
            first.clean, torch.cat([first.user_indices, second.user_indices]), torch.cat([first.edits, second.edits])
        )
        pairs = (self.ranks, other.ranks), (self.margins, other.margins)
        return _ScoredAttacks(edited, *map(torch.cat, pairs))


@dataclass(frozen=True)
class _Beam:
    """The attacks to extend, each for one goal, sorted by user."""

    edited: EditedHistories
    goals: Tensor

    def __len__(self) -> int:
        return len(self.goals)


class _BeamSearch:
    def __init__(self, batch: AttackBatch, selector: _Selector, budget: int) -> None:
        self._batch, self._selector, self._budget = batch, selector, budget
        self._generator = _CandidateGenerator(batch, selector, budget)
        self._scored_hashes = self._refined_hashes = batch.users[:0]

    def run(self, users: Tensor) -> None:
        batch, selector, generator = self._batch, self._selector, self._generator
        is_promotion, query_limit = batch.evaluation_batch.is_promotion, batch.spec.queries
        clean = batch.apply_edits(users, create_empty_edits(len(users), self._budget, device=users.device))
        scored = _ScoredAttacks(clean, selector.clean.ranks[users], selector.clean.margins[users])

        for edit_count in range(self._budget):
            # With `spec.demotes_misses`, a resolved demotion goal still runs one step, so that its example has an edit.
            demotes_misses = edit_count == 0 and batch.spec.demotes_misses
            beam = self._select_beam(scored, ~selector.is_resolved | (~is_promotion & demotes_misses))
            if not beam:
                return
            extension_queries = int(query_limit * EXTENSION_QUERY_FRACTION)
            count = extension_queries // BEAM_WIDTH if edit_count else extension_queries
            extensions = (generator.propose_next_edits if edit_count else generator.propose_first_edits)(beam, count)
            # The scores of each shortlist's head determine which goals score the remainder.
            is_head = extensions.shortlist_ranks < count * HEAD_FRACTION
            scored = self._score_new_attacks(extensions.edited[is_head])
            scored += self._score_new_attacks(
                extensions.edited[
                    ~is_head
                    & self._find_active_goals(scored, edit_count)[extensions.edited.user_indices, extensions.goals]
                ]
            )
            count = (query_limit - extension_queries) // (REFINEMENT_ROUNDS * BEAM_WIDTH * (edit_count + 1))
            for _ in range(REFINEMENT_ROUNDS if count else 0):
                if beam := self._drop_refined(self._select_beam(scored, self._find_active_goals(scored, edit_count))):
                    scored += self._score_new_attacks(generator.propose_replacements(beam, count))

    def _drop_refined(self, beam: _Beam) -> _Beam:
        """Drop the entries that were already refined: a gradient costs several queries and is deterministic."""
        hashes = _hash_attacks(beam.edited.user_indices, beam.edited.edits) * _HASH_MULTIPLIER + beam.goals
        is_new = ~torch.isin(hashes, self._refined_hashes)
        self._refined_hashes = torch.cat([self._refined_hashes, hashes[is_new]])
        return _Beam(beam.edited[is_new], beam.goals[is_new])

    def _find_active_goals(self, scored: _ScoredAttacks, edit_count: int) -> Tensor:
        """Return bool [users, goals]: whether more queries may still change the metric."""
        if edit_count + 1 < self._budget:
            return ~self._selector.is_resolved
        batch, user_indices = self._batch, scored.edited.user_indices[:, None].expand_as(scored.ranks)
        best_ranks = torch.full_like(self._selector.clean.ranks, HIDDEN_RANK).scatter_reduce_(
            0, user_indices, scored.ranks, "amin"
        )
        rank_slack = SAMPLED_RANK_SLACK if batch.spec.protocol == "sampled" else FULL_RANK_SLACK
        return ~self._selector.is_resolved & (best_ranks <= 2 * batch.spec.k + rank_slack)

    def _select_beam(self, scored: _ScoredAttacks, is_active: Tensor) -> _Beam:
        """Return the best attacks of each active goal, deduplicated by the sites that they edit."""
        rows, goals = (is_active[scored.edited.user_indices] & (scored.margins != ILLEGAL_MARGIN)).nonzero(
            as_tuple=True
        )
        group_ids = scored.edited.user_indices[rows] * is_active.shape[1] + goals
        # All appends share one site, so deduplicating them by site would leave a beam of one.
        edits = scored.edited.edits if self._batch.edit_space.only_appends else scored.edited.edits[..., :2]
        site_hashes = _hash_attacks(scored.edited.user_indices, edits)[rows]
        # The key packs the margin and, to break ties, the row index.
        sort_keys = scored.margins[rows, goals] * len(scored.edited) - rows
        beam_widths = torch.where(self._batch.evaluation_batch.is_promotion, BEAM_WIDTH, DEMOTION_BEAM_WIDTH)[goals]
        remaining, selections = torch.arange(len(rows), device=rows.device), [rows[:0]]
        while len(remaining):
            groups, remaining_keys = group_ids[remaining], sort_keys[remaining]
            group_maxima = sort_keys.new_empty(is_active.numel()).scatter_reduce_(
                0, groups, remaining_keys, "amax", include_self=False
            )
            selections.append(remaining[remaining_keys == group_maxima[groups]])
            group_maxima[group_ids[selections[-1]]] = site_hashes[selections[-1]]
            remaining = remaining[
                (site_hashes[remaining] != group_maxima[groups]) & (beam_widths[remaining] >= len(selections))
            ]
        selected_indices = torch.cat(selections)
        selected_indices = selected_indices[group_ids[selected_indices].argsort(stable=True)]
        return _Beam(scored.edited[rows[selected_indices]], goals[selected_indices])

    def _score_new_attacks(self, proposed: EditedHistories) -> _ScoredAttacks:
        """Score the attacks in `proposed` that were not scored before, preserving their order."""
        hashes, order = torch.cat([self._scored_hashes, _hash_attacks(proposed.user_indices, proposed.edits)]).sort(
            stable=True
        )
        is_first = hashes != torch.cat([~hashes[:1], hashes[:-1]])
        rows = order[is_first] - len(self._scored_hashes)
        self._scored_hashes = hashes[is_first]
        edited = proposed[rows[rows >= 0].sort().values]
        clean, chunk_size = self._selector.clean, get_encode_chunk_size(self._batch)
        chunk_scores = [(clean.ranks[:0], clean.margins[:0])]
        for start in range(0, len(edited), chunk_size):
            chunk = edited[start : start + chunk_size]
            scores = self._selector.score_candidates(chunk, self._batch.encode(chunk))
            chunk_scores.append((scores.ranks, scores.margins))
        return _ScoredAttacks(edited, *map(torch.cat, zip(*chunk_scores, strict=True)))


def _hash_attacks(users: Tensor, edits: Tensor) -> Tensor:
    hashes = users + 1
    for column in edits.flatten(1).T:
        hashes = hashes * _HASH_MULTIPLIER + column
    return hashes


@dataclass(frozen=True)
class _Extensions:
    """Candidate attacks that extend a beam by one edit, sorted by user."""

    edited: EditedHistories
    goals: Tensor
    shortlist_ranks: Tensor  # each candidate's rank in the shortlist of its beam entry


class _CandidateGenerator:
    """Generates candidate attacks, ranked by their first-order gain."""

    def __init__(self, batch: AttackBatch, selector: _Selector, budget: int) -> None:
        self._batch, self._selector, self._edit_space = batch, selector, batch.edit_space
        model = batch.model
        self._table = model.table if model.has_gradients else model.unit_table
        self._ops = torch.arange(OP_COUNT, device=model.device)
        # Positions before the oldest legal edit need no gradient, so a causal model differentiates only a suffix.
        users, sites = self._edit_space.host_counts.nonzero()
        self._offset_count = 1 + int((self._edit_space.host_window_lengths[users] - sites // OP_COUNT).max(initial=0))
        position_count = min(CANDIDATE_POSITION_COUNT + budget - 1, self._offset_count)
        # [users, goals, position_count]: the positions that each goal may edit, as clean end offsets.
        self._clean_end_offsets = batch.users.new_zeros(*batch.evaluation_batch.ranked_items.shape, position_count)

    def propose_first_edits(self, clean: _Beam, count: int) -> _Extensions:
        """Select the positions that each goal may edit, and return up to `count` single edits at them."""
        users = clean.edited.user_indices
        end_offsets = torch.arange(self._offset_count, device=users.device).expand(len(users), -1)
        gradients = self._compute_gradients(clean, end_offsets, are_clean=True)
        importance = gradients.norm(dim=-1) / (1 + end_offsets / _OFFSET_DECAY_SCALE)
        importance.masked_fill_(~self._get_sites(users, end_offsets)[1].any(2), -1)
        clean_end_offsets = importance.argsort(dim=1, descending=True, stable=True)[
            :, : self._clean_end_offsets.shape[2]
        ]
        self._clean_end_offsets[users, clean.goals] = clean_end_offsets
        return self._extend_beam(
            clean, clean_end_offsets, gradients.take_along_dim(clean_end_offsets[..., None], 1), count
        )

    def propose_next_edits(self, beam: _Beam, count: int) -> _Extensions:
        """Return up to `count` extensions of each beam entry by one edit."""
        edited = beam.edited
        clean_end_offsets = self._clean_end_offsets[edited.user_indices, beam.goals]
        is_newer = edited.edits[:, None, :, 1] > self._get_positions(edited, clean_end_offsets)[..., None]
        end_offsets = clean_end_offsets + (edited.length_changes[:, None] * is_newer).sum(2)
        if self._edit_space.only_appends:
            # The next append follows the previous one, so it is estimated at the newest item of the edited history.
            end_offsets = clean_end_offsets
        return self._extend_beam(beam, clean_end_offsets, self._compute_gradients(beam, end_offsets), count)

    def propose_replacements(self, beam: _Beam, count: int) -> EditedHistories:
        """Return up to `count` replacements for each item that a beam entry injects."""
        edited, edit_space = beam.edited, self._edit_space
        op, position, item = edited.edits.unbind(-1)
        rows, columns = (op <= SUBSTITUTE).nonzero(as_tuple=True)
        directions = self._compute_gradients(
            beam, (edited.lengths[:, None] - 1 - edited.edited_positions) * (op <= SUBSTITUTE)
        )
        if not self._batch.model.has_gradients:
            # Without gradients, search the neighborhood of the currently injected item.
            directions = directions / 2 + self._table.vectors[item]
        users = edited.user_indices[rows]
        sites = (position[rows, columns] - edit_space.window_start[users]) * OP_COUNT + op[rows, columns]
        gains, items = self._batch.select_best_items(
            users, beam.goals[rows], sites, directions[rows, columns], self._table, count
        )
        injection_indices, item_columns = (gains > -torch.inf).nonzero(as_tuple=True)
        candidates = edited[rows[injection_indices]]
        candidate_rows = torch.arange(len(candidates), device=users.device)
        candidates.edits[candidate_rows, columns[injection_indices], 2] = items[injection_indices, item_columns]
        return candidates

    def _compute_gradients(self, beam: _Beam, end_offsets: Tensor, are_clean: bool = False) -> Tensor:
        batch = self._batch
        if not batch.model.has_gradients:
            return self._compute_heuristic(beam).expand(*end_offsets.shape, -1)
        gradients = self._compute_ranking_gradients(beam, batch.clean, end_offsets, are_clean)
        if isinstance(self._selector, GuardedSelector):
            # An item affects each of the guard's rankings whose history contains it.
            for drop_count in range(1, batch.ranker.guard_depth + 1):
                for rows, shorter, clean in self._selector.encoder.group_by_prefix(beam.edited, drop_count):
                    offsets = end_offsets[rows] - drop_count
                    shorter_beam = _Beam(shorter, beam.goals[rows])
                    shorter_gradients = self._compute_ranking_gradients(shorter_beam, clean, offsets, are_clean)
                    gradients[rows] += shorter_gradients * (offsets >= 0)[..., None]
        return gradients

    def _compute_heuristic(self, beam: _Beam) -> Tensor:
        """Return directions [rows, 1, width], assuming that items similar to the ranked item raise its score."""
        evaluation_batch = self._batch.evaluation_batch
        ranked_items = evaluation_batch.ranked_items[beam.edited.user_indices, beam.goals, None]
        return self._table.vectors[ranked_items] * evaluation_batch.signs[beam.goals, None, None]

    def _compute_ranking_gradients(
        self, beam: _Beam, clean: EncodedHistories, end_offsets: Tensor, are_clean: bool
    ) -> Tensor:
        """Return the gradients of the margins in one ranking. `clean` is the cache of `beam.edited.clean`."""
        batch, users = self._batch, beam.edited.user_indices
        batch.check_cancelled()
        # Re-encoding the beam is cheaper than caching the state of every attack.
        states = clean.states[users] if are_clean else batch.model.encode_edited(beam.edited, clean)
        directions = self._selector.compute_margin_gradient(states, users, beam.goals)
        # All goals of a user share the clean history, so they share one forward pass.
        history_ids = users if are_clean else torch.arange(len(users), device=users.device)
        _, group_indices, counts = history_ids.unique_consecutive(return_inverse=True, return_counts=True)
        group_starts = counts.cumsum(0) - counts
        group_offsets = torch.arange(len(users), device=users.device) - group_starts[group_indices]
        stacked = directions.new_zeros(len(counts), int(counts.max()), directions.shape[1])
        stacked[group_indices, group_offsets] = directions
        gradients = batch.model.compute_input_gradients(
            beam.edited[group_starts], clean, stacked, end_offsets[group_starts]
        )
        gradients = gradients[group_indices, group_offsets].nan_to_num_(0, 0, 0)
        if batch.model.can_mask_items:
            # The gradient does not show which edit would make a masked item a candidate.
            ranked_items = batch.evaluation_batch.ranked_items[users, beam.goals, None]
            is_candidate = batch.model.score_items(states[:, None], ranked_items) != -torch.inf
            return gradients.where(is_candidate, self._compute_heuristic(beam))
        return gradients

    @staticmethod
    def _get_positions(edited: EditedHistories, clean_end_offsets: Tensor) -> Tensor:
        return edited.clean.lengths[edited.user_indices, None] - 1 - clean_end_offsets

    def _get_sites(self, users: Tensor, clean_end_offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sites at `clean_end_offsets` and whether each has a legal edit, both [rows, end_offsets, ops]."""
        sites = self._edit_space.get_site(users[:, None, None], clean_end_offsets[..., None], self._ops)
        return sites, (sites >= 0) & (self._edit_space.counts[users[:, None, None], sites.clamp(min=0)] > 0)

    def _extend_beam(self, beam: _Beam, clean_end_offsets: Tensor, gradients: Tensor, count: int) -> _Extensions:
        """Shortlist one more edit. An insertion's gain is estimated as a substitution at the same end offset."""
        edited = beam.edited
        users, positions = edited.user_indices, self._get_positions(edited, clean_end_offsets)
        sites, is_legal = self._get_sites(users, clean_end_offsets)
        existing_op, existing_position, _ = edited.edits[:, None].unbind(-1)
        is_changed = (
            (existing_position == positions[..., None]) & (existing_op != INSERT) & (existing_op != NO_EDIT)
        ).any(2)
        is_legal &= ~is_changed[..., None] | (self._ops == INSERT)
        is_legal &= (edited.lengths > 1)[:, None, None] | (self._ops != DELETE)

        rows, offset_indices, ops = is_legal.nonzero(as_tuple=True)
        sites, directions = sites[rows, offset_indices, ops], gradients[rows, offset_indices]
        gains, items = self._batch.select_best_items(
            users[rows], beam.goals[rows], sites, directions, self._table, count
        )
        old_items = edited.clean[users].gather_items(positions)[rows, offset_indices]
        gains -= (directions * self._table.vectors[old_items]).sum(1, True)
        if not self._batch.model.has_gradients:
            gains /= 1 + clean_end_offsets[rows, offset_indices, None]
        gains[ops == DELETE, 0] = 0

        selected, item_columns, shortlist_ranks = _select_top_per_row(gains, rows, len(edited), count)
        candidates = edited[rows[selected]]
        candidates.edits[:, -1] = self._edit_space.build_edits(
            candidates.user_indices, sites[selected], items[selected, item_columns]
        )
        return _Extensions(
            EditedHistories(candidates.clean, candidates.user_indices, sort_edits(candidates.edits)),
            beam.goals[rows[selected]],
            shortlist_ranks,
        )


def _select_top_per_row(gains: Tensor, rows: Tensor, row_count: int, count: int) -> tuple[Tensor, ...]:
    """Return the site, column and rank of each row's `count` largest `gains` [sites, n].

    Column 0 of every site ranks before all other columns.
    """
    site_counts = rows.bincount(minlength=row_count)
    group_starts = site_counts.cumsum(0) - site_counts
    site_offsets = torch.arange(len(rows), device=rows.device) - group_starts[rows]
    flat_indices = site_offsets[:, None] * gains.shape[1] + torch.arange(gains.shape[1], device=rows.device)
    # Ties are common, so gains are quantized and ordered by index: floating-point noise must not break ties.
    steps = (gains.double() * _GAIN_STEPS).round_() - flat_indices.double() / (1 << 24)
    steps[:, 0] += 1 << 24
    priority = steps.new_full((row_count, max(1, int(site_counts.max())), gains.shape[1]), -torch.inf)
    priority[rows, site_offsets] = steps
    top_priorities, top_indices = priority.flatten(1).topk(count)
    row, ranks = (top_priorities > -torch.inf).nonzero(as_tuple=True)
    return (
        group_starts[row] + top_indices[row, ranks] // gains.shape[1],
        top_indices[row, ranks] % gains.shape[1],
        ranks,
    )
