"""Converts one user's worst-case attack from item indices to item ids."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqaudit.attacks.batch import AttackConfig
from seqaudit.attacks.runner import AttackOutcome, CleanOutcome
from seqaudit.attacks.threat import EDIT_KINDS
from seqaudit.core.records import Edit
from seqaudit.evaluation.ranking import HIDDEN_RANK, NO_ITEM
from seqaudit.models.histories import DELETE, INSERT, NO_EDIT
from seqaudit.models.item_map import ItemMap


@dataclass(frozen=True)
class AttackRunResult:
    """The clean and attacked outcomes of one AttackConfig, with the item map that decodes them."""

    items: ItemMap
    config: AttackConfig
    clean: CleanOutcome
    outcome: AttackOutcome

    def build_example(self, user: int, goal: int, sequence: list[str]) -> dict[str, Any]:
        """Return the `Example` fields that depend on the attack outcome."""
        edits = self._decode_edits(user, goal, sequence)
        return {
            "method": self.config.method,
            "budget": self.config.budget,
            "sequence": sequence,
            "polluted": apply_edits(sequence, edits),
            "edits": edits,
            "clean_rank": _decode_rank(self.clean.ranks[user, goal]),
            "attacked_rank": _decode_rank(self.outcome.ranks[user, goal]),
            "exact": bool(self.outcome.exact[user]),
            "top_before": self._decode_items(self.clean.top[user]),
            "top_after": self._decode_items(self.outcome.top[user, goal]),
        }

    def _decode_edits(self, user: int, goal: int, sequence: list[str]) -> list[Edit]:
        rows = zip(
            self.outcome.edits[user, goal].tolist(),
            self.outcome.similarities[user, goal].tolist(),
            strict=True,
        )
        return [
            Edit(
                op=EDIT_KINDS[op],
                position=position,
                old=None if op == INSERT else sequence[position],
                new=None if op == DELETE else self.items.ids[item],
                similarity=None if math.isnan(similarity) else round(similarity, 9),
            )
            for (op, position, item), similarity in rows
            if op != NO_EDIT
        ]

    def _decode_items(self, top: np.ndarray) -> list[str]:
        return self.items.get_ids(item for item in top.tolist() if item != NO_ITEM)


def apply_edits(sequence: list[str], edits: list[Edit]) -> list[str]:
    polluted = list(sequence)
    # Reverse order keeps the remaining positions valid, since they index the clean history.
    for edit in reversed(edits):
        polluted[edit.position : edit.position + (edit.op != "insert")] = [] if edit.new is None else [edit.new]
    return polluted


def _decode_rank(rank: np.integer) -> int | None:
    return None if rank == HIDDEN_RANK else int(rank)
