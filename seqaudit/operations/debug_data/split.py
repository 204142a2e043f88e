"""Deduplicates a log into user-item pairs, and splits them into training, validation and test partitions."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from seqaudit.core.errors import InputError
from seqaudit.data.interactions import LogRows
from seqaudit.operations.debug_data.als import Pairs
from seqaudit.operations.debug_data.spec import DebugSpec, Mode

_TEST_TENTHS = 2
_VALIDATION_TENTHS = 1
_MIN_TRAINING_ROWS = 100


@dataclass(frozen=True)
class Partition:
    pairs: Pairs
    values: Tensor  # ratings, or confidences
    relevant: Tensor
    pair_indices: Tensor  # each pair's index among all distinct pairs, as in `Split.row_pair_indices`

    def __len__(self) -> int:
        return len(self.pairs)

    def select(self, mask: Tensor) -> "Partition":
        return Partition(self.pairs.select(mask), self.values[mask], self.relevant[mask], self.pair_indices[mask])


@dataclass(frozen=True)
class Split:
    """Users and items are indexed from the training rows only, so held-out rows cannot affect a fit."""

    training: Partition  # fitted, scored for harm and edited
    validation: Partition  # selects among the edits; not used to compute them
    test: Partition  # used only for reporting
    user_codes: np.ndarray  # each user's index in the log
    row_pair_indices: np.ndarray  # the pair index of each log row
    last_row_indices: np.ndarray  # the index of each pair's last log row
    unscored_count: int  # held-out pairs whose user or item has no training row


def split_log(rows: LogRows, mode: Mode, spec: DebugSpec, device: torch.device) -> Split:
    log = rows.log
    row_keys = np.repeat(np.arange(len(log.users)), np.diff(log.offsets)) * len(log.items) + log.codes
    # Repeated rows become one pair with the last rating. Splitting them separately would leak test pairs into training.
    keys, reversed_indices, row_pair_indices = np.unique(row_keys[::-1], return_index=True, return_inverse=True)
    last_row_indices = len(row_keys) - 1 - reversed_indices
    users, items = np.divmod(keys, len(log.items))
    ratings = np.full(len(keys), spec.relevant_rating) if rows.ratings is None else rows.ratings[last_row_indices]
    relevant = ratings >= spec.relevant_rating
    if not relevant.any():
        raise InputError(
            f"no row is relevant: the maximum rating is {ratings.max():g}, below relevant_rating="
            f"{spec.relevant_rating:g}. Pass --relevant-rating, or --ignore-ratings"
        )
    if mode == "explicit" and ratings.min() == ratings.max():
        raise InputError(f"every rating is {ratings[0]:g}, so there is nothing to fit. Pass --mode implicit")
    values, is_used = (
        (ratings, np.ones_like(relevant)) if mode == "explicit" else (relevant * (1 + spec.alpha), relevant)
    )

    buckets = np.random.default_rng([spec.seed, 1]).permutation(len(keys)) % 10
    is_test, is_training = is_used & (buckets < _TEST_TENTHS), is_used & (buckets >= _TEST_TENTHS + _VALIDATION_TENTHS)
    if is_training.sum() < _MIN_TRAINING_ROWS:
        raise InputError(
            f"{log.summary.name} is too small: it has {is_training.sum()} training rows, "
            f"and at least {_MIN_TRAINING_ROWS} are required"
        )
    user_codes, users = _reindex_codes(users, is_training)
    item_codes, items = _reindex_codes(items, is_training)
    is_scorable = (users >= 0) & (items >= 0)

    def build_partition(mask: np.ndarray) -> Partition:
        indices = np.flatnonzero(mask & is_scorable)
        user, item, value, is_relevant = (
            torch.from_numpy(array[indices]).to(device) for array in (users, items, values, relevant)
        )
        pairs = Pairs(user, item, (len(user_codes), len(item_codes)))
        return Partition(pairs, value, is_relevant, torch.from_numpy(indices).to(device))

    return Split(
        training=build_partition(is_training),
        validation=build_partition(is_used & ~is_training & ~is_test),
        test=build_partition(is_test),
        user_codes=user_codes,
        row_pair_indices=row_pair_indices[::-1],
        last_row_indices=last_row_indices,
        unscored_count=int((is_used & ~is_scorable).sum()),
    )


def _reindex_codes(codes: np.ndarray, is_training: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct codes of the training rows, and each row's index into them, or -1 if absent."""
    is_present = np.bincount(codes[is_training], minlength=codes.max() + 1) > 0
    return np.flatnonzero(is_present), np.where(is_present, is_present.cumsum() - 1, -1)[codes]
