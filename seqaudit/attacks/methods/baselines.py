"""Baseline methods: Algorithm 1 of "Defending Substitution-Based Profile Pollution Attacks", SimAlter and random."""

import random

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.batch import AttackBatch
from seqaudit.attacks.edit_space import OP_COUNT
from seqaudit.evaluation.ranking import logsumexp_, select_top_k
from seqaudit.models.chunking import to_device
from seqaudit.models.histories import DELETE, INSERT, NO_EDIT, SUBSTITUTE, create_empty_edits, sort_edits


def propose_paper_edits(batch: AttackBatch, budget: int) -> Tensor:
    model, evaluation_batch = batch.model, batch.evaluation_batch
    signs, label_chunks, log_probabilities, normalizer_gradients = evaluation_batch.host_signs.tolist(), [], [], []
    for rows, scores in batch.ranker.score_chunks(batch.clean.states):
        labels = ranked_items = evaluation_batch.ranked_items[rows]
        if min(signs) < 0:
            labels = ranked_items.where(evaluation_batch.is_promotion, select_top_k(scores, 1)[1])
        label_chunks.append(labels)
        normalizer_gradients.append(model.compute_state_gradient(scores.softmax(1)))
        log_probabilities.append(scores.gather(1, ranked_items) - logsumexp_(scores))
    labels, normalizer_gradient = torch.cat(label_chunks), torch.cat(normalizer_gradients)
    clean_objectives = torch.cat(log_probabilities).cpu().numpy() * np.array(signs, np.float32)

    edits = []
    for goal, sign in enumerate(signs):
        # The direction for the state: descend the cross-entropy of a target, or ascend that of the top item.
        direction = sign * (
            model.compute_state_gradient(normalizer_gradient.new_ones(len(labels), 1), labels[:, goal, None])
            - normalizer_gradient
        )
        edits.append(_attack_goal(batch, budget, goal, direction, clean_objectives[:, goal]))
    return torch.stack(edits, 1)


def _attack_goal(batch: AttackBatch, budget: int, goal: int, direction: Tensor, clean_objective: np.ndarray) -> Tensor:
    """Return `goal`'s edits [users, budget, 3]. Indices stay in NumPy arrays, which avoids kernel launches."""
    model, edit_space, device = batch.model, batch.edit_space, batch.model.device
    user_count, position_count = len(direction), max(1, edit_space.site_count // OP_COUNT - 1)
    all_end_offsets = torch.arange(position_count, device=device).expand(user_count, -1)
    gradients = model.compute_input_gradients(
        batch.evaluation_batch.unedited, batch.clean, direction[:, None], all_end_offsets
    )[:, 0]
    sites = (edit_space.host_window_lengths[:, None] - 1 - np.arange(position_count)) * OP_COUNT + SUBSTITUTE
    counts = batch.count_legal_items_on_host(goal)[np.arange(user_count)[:, None], np.maximum(sites, 0)]
    can_edit, norms = (sites >= 0) & (counts > 0), torch.linalg.vector_norm(gradients, dim=-1).nan_to_num(0)
    sorted_end_offsets = np.where(can_edit, -norms.cpu().numpy(), 1).argsort(1, kind="stable")

    edits, best_objective = np.full((user_count, budget, 3), (NO_EDIT, 0, 0)), clean_objective.copy()
    history_lengths = batch.evaluation_batch.histories.host_lengths
    for edit_index in range(min(budget, position_count)):
        (host_users,) = (can_edit.sum(1) > edit_index).nonzero()
        if not len(host_users):
            break
        host_offsets = sorted_end_offsets[host_users, edit_index]
        users, end_offset, site = to_device(
            np.array([host_users, host_offsets, sites[host_users, host_offsets]]), device
        )
        old_embeddings = torch.embedding(model.embeddings, edit_space.get_clean_items(users, site))
        perturbed = old_embeddings + gradients[users, end_offset].nan_to_num(0).sign()
        cosines, items = batch.select_best_items(users, goal, site, perturbed, model.unit_table, batch.spec.candidates)
        candidates = edits[host_users, None].repeat(items.shape[1], 1)
        positions = history_lengths[host_users] - 1 - host_offsets
        candidates[:, :, edit_index, 0], candidates[:, :, edit_index, 1] = SUBSTITUTE, positions[:, None]
        candidates[:, :, edit_index, 2] = items.cpu().numpy()
        if batch.spec.candidates == 1:
            edits[host_users] = candidates[:, 0]
            continue
        rows, columns = (cosines.cpu().numpy() > -np.inf).nonzero()
        objectives = np.full(cosines.shape, -np.inf, best_objective.dtype)
        objectives[rows, columns] = _compute_objective(
            batch, goal, to_device(host_users[rows], device), to_device(candidates[rows, columns], device)
        )
        max_objectives, best_columns = objectives.max(1), objectives.argmax(1)
        (improved,) = (max_objectives > best_objective[host_users]).nonzero()
        edits[host_users[improved]] = candidates[improved, best_columns[improved]]
        best_objective[host_users[improved]] = max_objectives[improved]
    return sort_edits(to_device(edits, device))


def _compute_objective(batch: AttackBatch, goal: int, users: Tensor, edits: Tensor) -> np.ndarray:
    """Return the ranked item's log-probability after each attack, signed so that higher favors the attacker."""
    states = batch.encode(batch.apply_edits(users, sort_edits(edits)))
    ranked_items, log_probabilities = (
        batch.evaluation_batch.ranked_items[users, goal, None],
        states.new_empty(len(users), 1),
    )
    for rows, scores in batch.ranker.score_chunks(states):
        torch.sub(scores.gather(1, ranked_items[rows]), logsumexp_(scores), out=log_probabilities[rows])
    sign = batch.evaluation_batch.host_signs.item(goal)
    return log_probabilities.cpu().numpy().ravel() * sign


def propose_simalter_edits(batch: AttackBatch, budget: int) -> Tensor:
    model, edit_space, evaluation_batch = batch.model, batch.edit_space, batch.evaluation_batch
    edits = create_empty_edits(*evaluation_batch.ranked_items.shape, budget, device=model.device)
    for goal, is_promotion in enumerate(evaluation_batch.is_promotion.tolist()):
        is_editable = batch.count_legal_items(goal)[:, SUBSTITUTE::OP_COUNT] > 0
        edit_indices = is_editable.flip(1).cumsum(1).flip(1) - 1
        users, positions = (is_editable & (edit_indices < budget)).nonzero(as_tuple=True)
        sites = positions * OP_COUNT + SUBSTITUTE
        old_items = edit_space.get_clean_items(users, sites)
        directions = model.unit_embeddings[evaluation_batch.ranked_items[users, goal] if is_promotion else old_items]
        _, items = batch.select_best_items(users, goal, sites, directions, model.unit_table, 1)
        edits[users, goal, edit_indices[users, positions]] = edit_space.build_edits(users, sites, items[:, 0])
    return sort_edits(edits)


def propose_random_edits(batch: AttackBatch, budget: int) -> Tensor:
    # Only under serving_filter do the legal items depend on the goal.
    goal_count = len(batch.evaluation_batch.is_promotion) if batch.spec.serving_filter else 1
    return torch.stack([_draw_edits(batch, budget, goal) for goal in range(goal_count)], 1)


def _draw_edits(batch: AttackBatch, budget: int, goal: int) -> Tensor:
    edit_space, device, counts = batch.edit_space, batch.model.device, batch.count_legal_items(goal)
    # The seed is key + 1, because the key itself seeds the sampled protocol's negative items.
    generators = (random.Random(key + 1) for key in batch.evaluation_batch.keys.tolist())
    draws = [[generator.random() for _ in range(2 * budget)] for generator in generators]
    site = torch.arange(edit_space.site_count, device=device)
    is_available = counts > 0
    lengths = batch.evaluation_batch.histories.lengths.clone()

    edits = create_empty_edits(len(lengths), budget, device=device)
    for edit_index, uniforms in enumerate(torch.tensor(draws, dtype=torch.double, device=device).split(2, 1)):
        cumulative_counts = (is_available & ((site % OP_COUNT != DELETE) | (lengths[:, None] > 1))).cumsum(1)
        users = batch.users[cumulative_counts[:, -1] > 0]
        selected_sites = (cumulative_counts[users] <= (uniforms[users, :1] * cumulative_counts[users, -1:]).long()).sum(
            1
        )
        item_offsets = (uniforms[users, 1] * counts[users, selected_sites]).long()
        items = edit_space.get_nth_item(users, selected_sites, item_offsets)
        if batch.spec.serving_filter:
            # `item_offsets` excludes the site's last item, which replaces the ranked item so that the draw is uniform.
            last_items = edit_space.get_nth_item(users, selected_sites, edit_space.counts[users, selected_sites] - 1)
            items = items.where(items != batch.evaluation_batch.ranked_items[users, goal], last_items)
        edits[users, edit_index] = edit_space.build_edits(users, selected_sites, items)
        op = selected_sites % OP_COUNT
        lengths[users] += (op == INSERT).long() - (op == DELETE).long()
        is_conflicting = (
            (site // OP_COUNT == selected_sites[:, None] // OP_COUNT)
            & (site % OP_COUNT != INSERT)
            & (op[:, None] != INSERT)
        )
        is_available[users] &= ~is_conflicting
    return sort_edits(edits)
