"""A batch of users' histories, with the items to rank for each user."""

import hashlib
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from seqaudit.evaluation.ranking import NO_ITEM
from seqaudit.models.chunking import to_device
from seqaudit.models.histories import EditedHistories, Histories, wrap_unedited
from seqaudit.models.item_map import ItemMap

SAMPLED_ITEM_COUNT = 100


def hash_user_id(user: str, seed: int) -> int:
    """Return a stable 63-bit hash, which seeds every random choice for the user."""
    digest = hashlib.blake2b(f"{seed}:{user}".encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


@dataclass(frozen=True)
class EvaluationBatch:
    histories: Histories
    keys: Tensor  # [users]: from hash_user_id
    ranked_items: Tensor  # [users, goals]: the item that each goal ranks
    is_promotion: Tensor  # [goals]: True to promote the item, False to demote it
    sampled_items: Tensor | None  # [users, up to SAMPLED_ITEM_COUNT] under the sampled protocol

    def __len__(self) -> int:
        return len(self.histories)

    def __getitem__(self, users: Tensor | slice) -> "EvaluationBatch":
        sampled = None if self.sampled_items is None else self.sampled_items[users]
        return EvaluationBatch(
            self.histories[users], self.keys[users], self.ranked_items[users], self.is_promotion, sampled
        )

    @cached_property
    def unedited(self) -> EditedHistories:
        return wrap_unedited(self.histories)

    @cached_property
    def signs(self) -> Tensor:
        """[goals]: 1 for a promotion goal, and -1 for a demotion goal."""
        return to_device(self.host_signs, self.is_promotion.device)

    @cached_property
    def host_signs(self) -> np.ndarray:
        return np.array([1 if is_promotion else -1 for is_promotion in self.is_promotion.tolist()], np.int64)


def sample_items(
    items: ItemMap, sequences: Iterable[Sequence[int]], keys: Tensor, eligible_mask: Tensor | None = None
) -> Tensor:
    """Return the sampled protocol's candidates: random eligible items not in each sequence, padded with NO_ITEM."""
    sampled = np.full((len(keys), SAMPLED_ITEM_COUNT), NO_ITEM)
    indices = items.indices_sorted_by_id
    sorted_indices = (
        indices if eligible_mask is None else indices.compress(eligible_mask.cpu().numpy().take(indices))
    ).tolist()
    for row, (sequence, key) in enumerate(zip(sequences, keys.tolist(), strict=True)):
        seen = set(sequence)
        candidates = random.Random(key).sample(sorted_indices, min(len(sorted_indices), SAMPLED_ITEM_COUNT + len(seen)))
        unseen = [item for item in candidates if item not in seen][:SAMPLED_ITEM_COUNT]
        sampled[row, : len(unseen)] = unseen
    return torch.as_tensor(sampled, device=keys.device)
