"""The users of a log that a model can be audited on, in the order in which they are sampled."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.core.records import Coverage
from seqaudit.data.interactions import Interactions
from seqaudit.evaluation.batch import hash_user_id
from seqaudit.models.histories import Histories
from seqaudit.models.item_map import UNKNOWN_INDEX
from seqaudit.models.recommender import Recommender

# By `ModelSummary.source`: the library trains on the last item of any user with fewer events than this.
MIN_HELD_OUT_LENGTHS = {"pmixer/SASRec.pytorch": 4, "RecBole": 3}


@dataclass(frozen=True)
class Population:
    """Each user's sequence of known items, as model indices: a history, then the next item."""

    users: list[str]
    keys: np.ndarray
    items: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    item_counts: np.ndarray  # over the whole log
    coverage: Coverage
    timestamps: np.ndarray | None = None  # parallel to `items`; None unless the model uses timestamps

    def __len__(self) -> int:
        return len(self.users)

    def get_sequence(self, user: int) -> list[int]:
        return self.items[self._get_rows(user)].tolist()

    def _get_rows(self, user: int) -> slice:
        return slice(self.starts.item(user), self.ends.item(user))

    def get_history_items(self, users: slice) -> np.ndarray:
        """Return the concatenated histories of `users`."""
        return self.items[self._get_history_indices(users)]

    def _get_history_indices(self, users: slice) -> np.ndarray:
        lengths = self.ends[users] - self.starts[users] - 1
        return np.arange(lengths.sum()) + np.repeat(self.ends[users] - 1 - lengths.cumsum(), lengths)

    def get_time_fields(self, user: int) -> dict[str, Any]:
        """Return the `timestamps` and `query_timestamp` of the user's history, if the model uses timestamps."""
        if self.timestamps is None:
            return {}
        *timestamps, query_timestamp = self.timestamps[self._get_rows(user)].tolist()
        return {"timestamps": timestamps, "query_timestamp": query_timestamp}

    def get_histories(self, users: slice, device: torch.device) -> Histories:
        """Return the histories of `users`. A history's query timestamp is that of its next item."""
        lengths, indices = self.ends[users] - self.starts[users] - 1, self._get_history_indices(users)
        arrays = [array.astype(np.int64) for array in (self.items[indices], lengths.cumsum() - lengths, lengths)]
        if self.timestamps is not None:
            arrays += [self.timestamps[indices], self.timestamps[self.ends[users] - 1]]
        return Histories(*(torch.as_tensor(array, device=device) for array in arrays))

    def find_seen_items(self, items: np.ndarray) -> np.ndarray:
        """Return whether each of `items` [users, goals] is in its user's history, for the first len(items) users."""
        lengths = (self.ends - self.starts - 1)[: len(items)]
        history_items, starts = self.get_history_items(slice(0, len(items))), lengths.cumsum() - lengths
        return np.stack([np.logical_or.reduceat(history_items == goal.repeat(lengths), starts) for goal in items.T], 1)

    def get_next_items(self, users: slice) -> np.ndarray:
        return self.items[self.ends[users] - 1]


def find_population(
    model: Recommender,
    data: Interactions,
    *,
    seed: int = 0,
    since: float | str | None = None,
    first_keys: ArrayLike = (),
    include_trained_on: bool = False,
    eligible_mask: torch.Tensor | None = None,
) -> Population:
    """Return the eligible users, with those of `first_keys` first.

    Users whose last item the model's library trains on are omitted, unless `include_trained_on`. So are users whose
    last item is False in `eligible_mask` [items].
    """
    if model.uses_timestamps and data.times is None:
        raise InputError(
            "this model uses the time of each event, and the log has no time column, or only one time for a whole "
            "history. Export one row per event, with its timestamp"
        )
    indices = model.items.find_indices(data.items).astype(np.int32)
    items = indices[data.codes]
    is_known = items != UNKNOWN_INDEX
    unknown_count = len(items) - int(is_known.sum())
    if 2 * unknown_count > len(items):
        known_user_share = (model.items.find_indices(data.users) != UNKNOWN_INDEX).mean()
        # Integer user ids can all be item ids by chance, so this is only a hint.
        swap_hint = (
            f". {known_user_share:.0%} of the log's user ids are item ids of the model: if the columns are swapped, "
            "pass --user-column and --item-column"
            if known_user_share > 0.5
            else ""
        )
        raise InputError(
            f"the model does not know the item in {unknown_count / len(items):.0%} of the log's rows: the log has ids "
            f"like {quote_value(data.items[int(indices.argmin())])} and the model like "
            f"{quote_value(model.items.ids[0])}. "
            f"Give the model's ids with --items, or check the log's item column{swap_hint}"
        )
    offsets = data.offsets - np.searchsorted(np.flatnonzero(~is_known), data.offsets)
    is_recent = _find_recent_users(data, since)
    has_next = is_recent & is_known[data.offsets[1:] - 1]
    eligible = np.flatnonzero(has_next & (np.diff(offsets) >= 2))
    if not len(eligible):
        since_clause = "" if since is None else ", the last of them later than `since`"
        raise InputError(f"no user in the log has two items that the model knows{since_clause}")

    min_length = 0 if include_trained_on else MIN_HELD_OUT_LENGTHS.get(model.summary.source, 0)
    is_trained_on = np.diff(offsets)[eligible] < min_length
    if is_trained_on.all():
        raise InputError(
            f"no eligible user has {min_length} items that the model knows, and {model.summary.source} trains on the "
            "last item of shorter sequences. Give a log with longer sequences, or audit with label top"
        )
    eligible = eligible[~is_trained_on]

    is_listed = np.ones(len(eligible), bool)
    if eligible_mask is not None:
        is_listed = eligible_mask.cpu().numpy()[items[data.offsets[eligible + 1] - 1]]
    if not is_listed.any():
        raise InputError("no user's last item is in eligible_items: list more items, or audit with label top")
    eligible = eligible[is_listed]

    keys = np.array([hash_user_id(data.users[user], seed) for user in eligible.tolist()])
    order = np.lexsort((keys, ~np.isin(keys, first_keys)))
    users, known_items = eligible[order], items[is_known]
    coverage = Coverage(
        eligible_users=len(users),
        users_too_short=int(has_next.sum()) - len(is_trained_on),
        users_trained_on=int(is_trained_on.sum()),
        users_with_ineligible_last_item=int((~is_listed).sum()),
        users_with_unknown_last_item=int((is_recent & ~has_next).sum()),
        users_before_since=int((~is_recent).sum()),
        unknown_items=int((indices == UNKNOWN_INDEX).sum()),
        unknown_interactions=unknown_count,
    )
    counts = np.bincount(known_items, minlength=len(model.items))
    user_ids = [data.users[user] for user in users.tolist()]
    timestamps = data.times[is_known] if model.uses_timestamps and data.times is not None else None
    starts, ends = offsets[users], offsets[users + 1]
    return Population(user_ids, keys[order], known_items, starts, ends, counts, coverage, timestamps)


def _find_recent_users(data: Interactions, since: float | str | None) -> np.ndarray:
    if since is None:
        return np.ones(len(data.users), bool)
    if data.last_times is None:
        raise InputError("`since` requires timestamps, and the log has no time column")
    from seqaudit.data.timestamps import parse_timestamp  # imports Polars, which attacks do not need

    return data.last_times > parse_timestamp(since)
