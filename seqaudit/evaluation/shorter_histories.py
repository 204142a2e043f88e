"""Encodes the histories that the guard ranks for: each history without its 0 to `depth` newest items.

States are [rows, depth + 1, state_width]. A history is never shortened below one item, so the states of rankings that
do not exist repeat the last one that does.
"""

from dataclasses import replace

import torch
from torch import Tensor

from seqaudit.models.forward_passes import PassPlanner
from seqaudit.models.histories import INSERT, NO_EDIT, SUBSTITUTE, EditedHistories, Histories
from seqaudit.models.network_recommender import NetworkRecommender
from seqaudit.models.recommender import EncodedHistories, Recommender


def _shorten_edits(edited: EditedHistories, drop_count: int) -> tuple[Tensor, Tensor]:
    """Return the clean prefix lengths and the edits that give `edited` without its `drop_count` newest items."""
    lengths = (edited.lengths - drop_count).clamp_(min=1)
    if not edited.edits.shape[1]:
        return lengths, edited.edits
    op, position, _ = edited.edits.unbind(2)
    is_retained = (op != NO_EDIT) & (edited.edited_positions < lengths[:, None])
    edits = edited.edits * is_retained[..., None]
    # A backdated insertion that is now the newest item becomes a substitution of the clean event after it. It thus
    # keeps that event's timestamp, and the clean prefix is never empty.
    is_backdated = (op == INSERT) & (position < edited.clean.lengths[edited.user_indices, None])
    is_converted = is_backdated & (edited.edited_positions == lengths[:, None] - 1)
    edits[..., 0] = op.masked_fill(is_converted, SUBSTITUTE).masked_fill_(~is_retained, NO_EDIT)
    return lengths - (edited.length_changes * (is_retained & ~is_converted)).sum(1), edits


def drop_newest_items(edited: EditedHistories, drop_count: int) -> EditedHistories:
    """Return `edited` without its `drop_count` newest items. Each row has its own clean history in the result."""
    clean_lengths, edits = _shorten_edits(edited, drop_count)
    clean = replace(edited.clean[edited.user_indices], lengths=clean_lengths)
    return EditedHistories(clean, torch.arange(len(edited), device=edits.device), edits)


@torch.no_grad()
def encode_rankings(model: Recommender, edited: EditedHistories, depth: int, newest: Tensor | None = None) -> Tensor:
    """Return the states by full forward passes. `newest` holds the states of the whole histories, if they are known."""
    states = model.embeddings.new_empty(len(edited), depth + 1, model.state_width)
    rows = torch.arange(len(edited), device=model.device)
    if newest is None and isinstance(model, NetworkRecommender) and _has_prefix_states(model):
        # A longer history's window starts later than those of its shorter versions.
        fits_window = model.get_window_lengths(edited.lengths) == edited.lengths
        states[fits_window] = _encode_in_one_pass(model, edited[fits_window], depth)
        rows = rows[~fits_window]
    if len(rows):
        states[rows, 0] = model.encode(edited[rows]) if newest is None else newest
        for drop_count in range(1, depth + 1):
            states[rows, drop_count] = model.encode(drop_newest_items(edited[rows], drop_count))
    return states


def _has_prefix_states(model: NetworkRecommender) -> bool:
    """Return True if the encoder's output at each position is the state of the history that ends there."""
    network = model.network
    is_position_invariant = network.positions == "items" and not network.encoder.padding_context
    # A model with timestamps conditions each position on the time of the next event, not on the query time.
    return network.encoder.causal and is_position_invariant and not network.uses_timestamps


def _encode_in_one_pass(model: NetworkRecommender, edited: EditedHistories, depth: int) -> Tensor:
    network, states = model.network, model.embeddings.new_empty(len(edited), depth + 1, model.state_width)
    drop_counts = torch.arange(depth + 1, device=model.device)
    for forward_pass in PassPlanner(network).plan_full_passes(edited) if len(edited) else ():
        inputs = forward_pass.inputs
        outputs, _ = network.encoder(network.embed(inputs.tokens), inputs, all_positions=True)
        positions = (inputs.last[:, None] - drop_counts).clamp_(min=0)
        states[forward_pass.rows] = outputs.take_along_dim(positions[..., None], 1)
    return states


class CachedRankingEncoder:
    """Encodes many edited versions of `histories`, reusing the activations of their clean prefixes."""

    def __init__(self, model: Recommender, histories: Histories, clean: EncodedHistories, depth: int) -> None:
        self._model, self._histories, self._depth = model, histories, depth
        self._prefixes = {0: (histories, clean)}  # by the number of clean items dropped

    def encode(self, edited: EditedHistories, newest: Tensor) -> Tensor:
        """Return the states, given the states `newest` [rows, state_width] of the whole edited histories."""
        states = newest.new_empty(len(edited), self._depth + 1, newest.shape[1])
        states[:, 0] = newest
        for drop_count in range(1, self._depth + 1):
            for rows, shorter, clean in self.group_by_prefix(edited, drop_count):
                # The state of an unedited prefix is cached. Every append within the depth leaves one.
                group_states = clean.states[shorter.user_indices]
                if len(changed := (shorter.edits[..., 0] != NO_EDIT).any(1).nonzero()[:, 0]):
                    group_states[changed] = self._model.encode_edited(shorter[changed], clean)
                states[rows, drop_count] = group_states
        return states

    def group_by_prefix(
        self, edited: EditedHistories, drop_count: int
    ) -> list[tuple[Tensor, EditedHistories, EncodedHistories]]:
        """Return (rows, those rows without `drop_count` items, their clean cache) for each clean prefix in use."""
        clean_lengths, edits = _shorten_edits(edited, drop_count)
        clean_drop_counts, groups = self._histories.lengths[edited.user_indices] - clean_lengths, []
        for count in clean_drop_counts.unique().tolist():
            if count not in self._prefixes:
                prefixes = replace(self._histories, lengths=(self._histories.lengths - count).clamp_(min=1))
                self._prefixes[count] = prefixes, self._model.encode_with_cache(prefixes)
            rows, (prefixes, clean) = (clean_drop_counts == count).nonzero()[:, 0], self._prefixes[count]
            groups.append((rows, EditedHistories(prefixes, edited.user_indices[rows], edits[rows]), clean))
        return groups
