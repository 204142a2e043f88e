"""Exhaustive search over all legal attacks. Candidates do not depend on the goal, so all goals share one pass."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.batch import AttackBatch, Selection
from seqaudit.attacks.edit_space import OP_COUNT
from seqaudit.attacks.selection import CandidateSelector
from seqaudit.attacks.threat import injects_items
from seqaudit.models.chunking import scale_chunk_size
from seqaudit.models.histories import EditedHistories, create_empty_edits

_ENCODE_CHUNK_VALUES = 1 << 23


class _LikelyEditStage(NamedTuple):
    position_count: int  # the newest
    item_count: int  # per site and goal
    min_legal_items: int  # smaller sites are left to the exhaustive stages, which score these edits again


_ONE_GOAL_STAGES = _LikelyEditStage(1, 16, 33), _LikelyEditStage(12, 4, 9)
# With several goals, a user is rarely resolved, but each goal's best rank so far prunes most later attacks.
_MANY_GOAL_STAGES = (_LikelyEditStage(1, 4, 4096),)


def get_encode_chunk_size(batch: AttackBatch) -> int:
    """Return the number of attacks to encode per call."""
    values_per_attack = batch.model.state_width + 4 * len(batch.evaluation_batch.is_promotion)
    return max(16, scale_chunk_size(_ENCODE_CHUNK_VALUES, batch.model.device) // values_per_attack)


def propose_exact_edits(batch: AttackBatch, budget: int) -> Selection:
    selector = CandidateSelector(batch, budget, needs_deep_ranks=False)
    score_all_candidates(batch, selector, batch.users, budget)
    return selector.get_selection()


def score_all_candidates(batch: AttackBatch, selector: CandidateSelector, users: Tensor, budget: int) -> None:
    """Score the legal attacks of `users` in stages, and drop each user once all goals are resolved.

    The stages depend only on the user, so the selected attack does not depend on the batch.
    """
    edit_space, is_promotion = batch.edit_space, batch.evaluation_batch.is_promotion

    def drop_resolved(users: Tensor) -> Tensor:
        return users[~selector.is_resolved.all(1)[users]]

    # Edits to the newest item are the cheapest and strongest. Each stage ends this many positions before that item.
    stage_offsets = [0, edit_space.site_count]
    if not batch.spec.demotes_misses:
        users = drop_resolved(users)
        if len(is_promotion) == 1:
            stage_offsets = [4**exponent - 1 for exponent in range(edit_space.site_count.bit_length() // 2 + 2)]
        for stage in _ONE_GOAL_STAGES if len(is_promotion) == 1 else _MANY_GOAL_STAGES:
            if len(users) and len(edited := _find_likely_edits(batch, users, stage)):
                selector.add_candidates(edited, batch.encode(edited))
                users = drop_resolved(users)

    newest_sites, end_sites = edit_space.newest_sites, torch.full_like(batch.users, edit_space.site_count)
    for offset in stage_offsets:
        users = drop_resolved(users) if offset else users
        if not len(users):
            return
        first_sites = (newest_sites - offset * OP_COUNT).clamp_(min=0)
        chunk_size = get_encode_chunk_size(batch)
        for edited in edit_space.enumerate_attacks(users, first_sites[users], end_sites[users], budget, chunk_size):
            selector.add_candidates(edited, batch.encode(edited))
        end_sites = first_sites


def find_strongest_attacks(
    batch: AttackBatch, budget: int, clean_ranks: np.ndarray, is_included: np.ndarray, count: int
) -> list[Selection]:
    """Return the `count` strongest attacks, in that order, of the goals that are True in `is_included` [users, goals].

    Every legal attack is ranked in full, with no bound and no early stop. Other goals get the empty attack.
    """
    evaluation_batch, device, k = batch.evaluation_batch, batch.model.device, batch.spec.k
    ranker, chunk_size = replace(batch.ranker, max_exact_rank=k), get_encode_chunk_size(batch)
    edits = create_empty_edits(count, *clean_ranks.shape, budget, device=device)
    ranks = batch.users.new_tensor(clean_ranks).repeat(count, 1, 1)
    for user, goal in np.argwhere(is_included).tolist():
        users, first_sites, end_sites = batch.users.new_tensor([[user], [0], [batch.edit_space.site_count]])
        for edited in batch.edit_space.enumerate_attacks(users, first_sites, end_sites, budget, chunk_size):
            items = evaluation_batch.ranked_items[edited.user_indices, goal, None]
            new_ranks = ranker.rank(batch.encode(edited), edited, items, evaluation_batch.sampled_items).ranks[:, 0]
            new_edits = create_empty_edits(len(edited), budget, device=device)
            new_edits[:, : edited.edits.shape[1]] = edited.edits
            is_legal = ~(injects_items(edited.edits, items)[:, 0] & ranker.serving_filter)
            all_ranks = torch.cat([ranks[:, user, goal], new_ranks[is_legal]])
            order = (all_ranks * evaluation_batch.signs[goal]).argsort(stable=True)[:count]
            ranks[:, user, goal] = all_ranks[order]
            edits[:, user, goal] = torch.cat([edits[:, user, goal], new_edits[is_legal]])[order]
    return list(map(Selection, edits, ranks.clamp_(max=k + 1).cpu().numpy()))


def _find_likely_edits(batch: AttackBatch, users: Tensor, stage: _LikelyEditStage) -> EditedHistories:
    """Return the injections that are most similar to each promoted item, and least similar to each demoted one."""
    edit_space, evaluation_batch, table = batch.edit_space, batch.evaluation_batch, batch.model.unit_table
    all_sites = torch.arange(edit_space.site_count, device=users.device)
    is_selected = all_sites > edit_space.newest_sites[users, None] - (stage.position_count - 1) * OP_COUNT
    is_selected &= edit_space.counts[users] >= stage.min_legal_items
    rows, sites, goals = is_selected[..., None].expand(-1, -1, len(evaluation_batch.signs)).nonzero(as_tuple=True)
    users = users[rows]
    directions = table.vectors[evaluation_batch.ranked_items[users, goals]] * evaluation_batch.signs[goals, None]
    cosines, items = batch.select_best_items(users, goals, sites, directions, table, stage.item_count)
    rows, columns = (cosines > -torch.inf).nonzero(as_tuple=True)
    return batch.apply_edits(
        users[rows], edit_space.build_edits(users[rows], sites[rows], items[rows, columns])[:, None]
    )
