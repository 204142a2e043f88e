"""The threat model, and the validation of proposed attacks against it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.similarity import Similarity
from seqaudit.core.errors import SeqauditError
from seqaudit.core.specs import EditKind, EditOp, Moment, ThreatSpec
from seqaudit.evaluation.item_masks import build_item_mask
from seqaudit.models.chunking import to_device
from seqaudit.models.histories import DELETE, INSERT, NO_EDIT, SUBSTITUTE, EditedHistories, Histories
from seqaudit.models.recommender import Recommender

EDIT_KINDS: tuple[EditOp, ...] = ("insert", "substitute", "delete")  # in the order of their op codes

_COMPARISON_CHUNK_SIZE = 16_384


@dataclass(frozen=True)
class Threat:
    kinds: Sequence[EditKind]
    similarity: Similarity
    attacker_mask: Tensor | None = None  # bool [items]: the items that an edit may inject; None allows all
    eligible_mask: Tensor | None = None  # bool [items]: the items that can be recommended; None allows all
    # The number of the history's newest events that follow the attack, and so cannot be edited. If the window is
    # shorter, the attack precedes the whole window.
    later_event_count: int = 0

    @classmethod
    def from_spec(cls, model: Recommender, spec: ThreatSpec, similarity: Similarity) -> Self:
        return cls(
            spec.edits,
            similarity,
            attacker_mask=build_item_mask(model, spec.attacker_items, "attacker_items"),
            eligible_mask=build_item_mask(model, spec.eligible_items, "eligible_items"),
        )

    @property
    def moment(self) -> Moment:
        return "later" if self.later_event_count else "immediate"

    @property
    def can_insert(self) -> bool:
        return "insert" in self.kinds or "append" in self.kinds

    @property
    def can_backdate(self) -> bool:
        """Whether an insertion may precede an event that the user made before the attack."""
        return "insert" in self.kinds

    @property
    def only_appends(self) -> bool:
        return set(self.kinds) == {"append"}

    @property
    def allowed_ops(self) -> list[bool]:
        """Whether each op code is allowed."""
        return [self.can_insert if kind == "insert" else kind in self.kinds for kind in EDIT_KINDS]

    def validate_edits(
        self, model: Recommender, edited: EditedHistories, budget: int, forbidden_items: Tensor | None = None
    ) -> np.ndarray:
        """Return each edit's similarity (NaN where it injects nothing), or raise if any attack is illegal.

        `forbidden_items` [attacks, n] lists the items that each attack must not inject.
        """
        clean, device = edited.clean_rows, edited.edits.device
        # The checks run on the host, where each costs neither a kernel launch nor a synchronization.
        op, position, item = edited.edits.cpu().numpy().transpose(2, 0, 1)
        length = clean.host_lengths[:, None]
        window_start = length - model.get_window_lengths(length)
        end = np.maximum(length - self.later_event_count, window_start)
        is_edit, is_injection, is_insertion = op != NO_EDIT, op <= SUBSTITUTE, op == INSERT
        is_in_range = (position >= window_start) & (position < end + is_insertion)
        is_modification = is_edit & ~is_insertion
        is_duplicate = is_modification[:, 1:] & is_modification[:, :-1] & (position[:, 1:] == position[:, :-1])
        sort_keys = np.where(is_edit, position * NO_EDIT + op, np.iinfo(np.int64).max)
        _require_all(is_edit.sum(1) <= budget, "exceeds the budget")
        _require_all(np.array([*self.allowed_ops, True])[op], "uses a kind of edit that is not allowed")
        _require_all(is_in_range | ~is_edit, "edits outside the window")
        _require_all(~is_insertion | (position == end) | self.can_backdate, "inserts before the end of the history")
        _require_all(sort_keys[:, :-1] <= sort_keys[:, 1:], "lists its edits out of order")
        _require_all(~is_duplicate, "changes one position twice")
        _require_all(length[:, 0] + is_insertion.sum(1) > (op == DELETE).sum(1), "leaves an empty history")
        _require_all(((item >= 0) & (item < len(model.items))) | ~is_injection, "injects an unknown item")
        if self.attacker_mask is not None:
            injected_items = to_device(item[is_injection], device)
            _require_all(self.attacker_mask[injected_items], "injects an item that is not in attacker_items")
        if forbidden_items is not None:
            _require_all(~injects_items(edited.edits, forbidden_items), "injects the ranked item under serving_filter")

        cosines = np.full(op.shape, np.nan)
        if (is_substitution := op == SUBSTITUTE).any():
            rows, positions, new = to_device(
                np.stack([is_substitution.nonzero()[0], position[is_substitution], item[is_substitution]]), device
            )
            old = clean.items.take(clean.starts[rows] + positions)
            substitution_cosines = self.similarity.compute_cosines(old, new)
            checks = old != new, self.similarity.meets_threshold(old, substitution_cosines)
            is_changed, is_similar, cosines[is_substitution] = (
                torch.stack([*checks, substitution_cosines]).cpu().numpy()
            )
            _require_all(is_changed, "replaces an item with itself")
            _require_all(is_similar, "violates the similarity rule")
        if is_insertion.any():
            host_rows = is_insertion.nonzero()[0]
            rows, starts, new = to_device(np.stack([host_rows, window_start[host_rows, 0], item[is_insertion]]), device)
            cosines[is_insertion] = self._validate_insertions(clean[rows], starts[:, None], new[:, None]).cpu().numpy()
        return cosines

    def _validate_insertions(self, clean: Histories, window_start: Tensor, items: Tensor) -> Tensor:
        """Validate the inserted `items`, and return the maximum similarity of each to its window."""
        max_cosines = window_start.new_empty(len(items), dtype=torch.double)
        offsets = torch.arange(max([1, *(clean.lengths - window_start[:, 0]).tolist()]), device=items.device)
        for rows in torch.arange(len(items), device=items.device).split(max(1, _COMPARISON_CHUNK_SIZE // len(offsets))):
            window = clean[rows].gather_items(window_start[rows] + offsets)
            cosines = self.similarity.compute_cosines(window, items[rows])
            is_similar = self.similarity.meets_threshold(window, cosines) | (window == items[rows])
            _require_all(is_similar.any(1), "violates the similarity rule")
            max_cosines[rows] = cosines.amax(1)
        return max_cosines


def injects_items(edits: Tensor, items: Tensor) -> Tensor:
    """Return [attacks, n]: whether each attack of `edits` [attacks, budget, 3] injects its `items` [attacks, n]."""
    op, _, item = edits[..., None].unbind(2)
    return ((item == items[:, None]) & (op <= SUBSTITUTE)).any(1)


def _require_all(condition: Tensor | np.ndarray, violation: str) -> None:
    if not condition.all():
        raise SeqauditError(f"a proposed attack {violation}. This is a bug in seqaudit: no result was produced")
