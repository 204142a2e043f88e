"""Batches of clean and edited histories. Neither is materialized: callers gather the positions that they need."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

# An edit is (op, position, item). A row's edits are sorted by position, then op, with NO_EDIT last.
INSERT, SUBSTITUTE, DELETE, NO_EDIT = range(4)


def create_empty_edits(*shape: int, device: torch.device) -> Tensor:
    edits = torch.zeros(*shape, 3, dtype=torch.long, device=device)
    edits[..., 0] = NO_EDIT
    return edits


def sort_edits(edits: Tensor) -> Tensor:
    if edits.shape[-2] == 1:
        return edits
    op, position, _ = edits.unbind(-1)
    key = torch.where(op == NO_EDIT, torch.iinfo(torch.long).max, position * NO_EDIT + op)
    return edits.take_along_dim(key.argsort(dim=-1, stable=True)[..., None], -2)


@dataclass(frozen=True)
class Histories:
    """Row r is `items[starts[r]:starts[r] + lengths[r]]`, oldest first, and is never empty.

    Timestamps are float64 seconds, because float32 rounds an epoch time to 128 seconds. Set them only for a model that
    uses them.
    """

    items: Tensor
    starts: Tensor
    lengths: Tensor
    timestamps: Tensor | None = None  # parallel to `items`
    query_timestamps: Tensor | None = None  # [rows]

    def __post_init__(self) -> None:
        if self.timestamps is None and self.query_timestamps is None:
            return
        for name, shape in ("timestamps", self.items.shape), ("query_timestamps", self.lengths.shape):
            tensor = getattr(self, name)
            if tensor is None or tensor.dtype != torch.float64 or tensor.shape != shape:
                raise ValueError(f"{name} must be a float64 tensor of shape {tuple(shape)}")

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[Sequence[int]],
        device: torch.device,
        timestamps: Sequence[Sequence[float]] | None = None,
        query_timestamps: Sequence[float] | None = None,
    ) -> Self:
        lengths = np.fromiter(map(len, rows), np.int64)
        items = torch.as_tensor(np.fromiter(chain.from_iterable(rows), np.int64), device=device)
        event_times, query_times = (
            None if values is None else torch.as_tensor(np.fromiter(values, np.float64), device=device)
            for values in (None if timestamps is None else chain.from_iterable(timestamps), query_timestamps)
        )
        starts = torch.as_tensor(lengths.cumsum() - lengths, device=device)
        histories = cls(items, starts, torch.as_tensor(lengths, device=device), event_times, query_times)
        vars(histories)["host_lengths"] = lengths  # initializes the cached property
        return histories

    @property
    def has_timestamps(self) -> bool:
        return self.timestamps is not None

    @cached_property
    def host_lengths(self) -> np.ndarray:
        return self.lengths.cpu().numpy()

    @cached_property
    def padded_items(self) -> Tensor:
        return pad_histories(self)

    def __len__(self) -> int:
        return self.lengths.shape[0]

    def __getitem__(self, rows: Tensor | slice) -> "Histories":
        query_timestamps = None if self.query_timestamps is None else self.query_timestamps[rows]
        return Histories(self.items, self.starts[rows], self.lengths[rows], self.timestamps, query_timestamps)

    def to(self, device: torch.device) -> "Histories":
        tensors = {field.name: getattr(self, field.name) for field in fields(self)}
        return Histories(**{name: tensor.to(device) for name, tensor in tensors.items() if tensor is not None})

    def keep_newest(self, lengths: Tensor) -> "Histories":
        """Return the last `lengths` [rows] events of each row, with the same query timestamp."""
        return replace(self, starts=self.starts + self.lengths - lengths, lengths=lengths)

    def keep_oldest(self, lengths: Tensor) -> "Histories":
        """Return the first `lengths` [rows] events of each row. The first dropped event gives the query timestamp."""
        query_timestamps = self.gather_timestamps(lengths[:, None])[:, 0] if self.has_timestamps else None
        return replace(self, lengths=lengths, query_timestamps=query_timestamps)

    def gather_items(self, positions: Tensor) -> Tensor:
        """Return the items at `positions` [rows, n], which are clamped to each history's range."""
        return self.items.take(self._get_flat_indices(positions))

    def gather_timestamps(self, positions: Tensor) -> Tensor:
        """Return the timestamps at `positions` [rows, n]. Positions past the end give the query timestamp."""
        if self.timestamps is None or self.query_timestamps is None:
            raise ValueError("the histories have no timestamps")
        event_timestamps = self.timestamps.take(self._get_flat_indices(positions))
        return event_timestamps.where(positions < self.lengths[:, None], self.query_timestamps[:, None])

    def _get_flat_indices(self, positions: Tensor) -> Tensor:
        first_indices, last_indices = self._index_bounds
        return (positions + first_indices).clamp_(first_indices, last_indices)

    @cached_property
    def _index_bounds(self) -> tuple[Tensor, Tensor]:
        """The flat indices [rows, 1] of each row's oldest item, and of its newest."""
        return self.starts[:, None], (self.starts + self.lengths).sub_(1)[:, None]


@dataclass(frozen=True)
class EditedHistories:
    """Row r is the history `clean[user_indices[r]]` after `edits[r]`."""

    clean: Histories
    user_indices: Tensor
    edits: Tensor  # [rows, budget, 3]

    def __len__(self) -> int:
        return self.user_indices.shape[0]

    def __getitem__(self, rows: Tensor | slice) -> "EditedHistories":
        return EditedHistories(self.clean, self.user_indices[rows], self.edits[rows])

    @property
    def has_timestamps(self) -> bool:
        return self.clean.has_timestamps

    @cached_property
    def length_changes(self) -> Tensor:
        """[rows, budget]: each edit's change to the length (1, 0 or -1)."""
        # INSERT, SUBSTITUTE and DELETE give 1, 0 and -1. NO_EDIT gives -2, whose remainder is 0.
        return (SUBSTITUTE - self.edits[..., 0]).fmod_(2)

    @cached_property
    def clean_rows(self) -> Histories:
        # Returning the only history itself reuses its cached properties.
        return self.clean if len(self) == len(self.clean) == 1 else self.clean[self.user_indices]

    @cached_property
    def lengths(self) -> Tensor:
        lengths = self.clean_rows.lengths
        return lengths + self.length_changes.sum(1) if self.edits.shape[1] else lengths

    @cached_property
    def host_lengths(self) -> np.ndarray:
        return self.lengths.cpu().numpy() if self.edits.shape[1] else self.clean_rows.host_lengths

    @cached_property
    def edited_positions(self) -> Tensor:
        """[rows, budget]: each edit's position in the edited history."""
        positions = self.edits[..., 1]
        return (
            positions if self.edits.shape[1] == 1 else positions + self.length_changes.cumsum(1) - self.length_changes
        )

    @property
    def first_change(self) -> Tensor:
        """[rows]: the first position whose item, timestamp or next event's timestamp can differ from the clean one."""
        if not self.edits.shape[1]:
            return self.lengths
        op, position, _ = self.edits[:, 0].unbind(-1)
        if self.has_timestamps:
            position = (position - (op == DELETE).long()).clamp_(min=0)
        return torch.where(op == NO_EDIT, self.lengths, position)

    def gather_items(self, positions: Tensor) -> Tensor:
        """Return the items at `positions` [rows, n], which are clamped to each edited history's range."""
        clean = self.clean_rows
        if not self.edits.shape[1]:
            return clean.gather_items(positions)
        positions = clean_positions = positions.clamp(min=0).minimum(self.lengths[:, None] - 1)
        edit_positions = self.edited_positions.split(1, 1)
        for edit_position, length_change in zip(edit_positions, self.length_changes.split(1, 1), strict=True):
            clean_positions = clean_positions - length_change * (positions >= edit_position)
        items = clean.gather_items(clean_positions)
        for edit_position, edit in zip(edit_positions, self.edits.unbind(1), strict=True):
            items = torch.where((positions == edit_position) & (edit[:, :1] <= SUBSTITUTE), edit[:, 2:], items)
        return items

    def gather_timestamps(self, positions: Tensor) -> Tensor:
        """Return the timestamps at `positions` [rows, n]. Positions past the end give the query timestamp.

        An injected item takes the timestamp at its edit's position in the clean history: that of the event that it
        replaces or precedes, or the query timestamp if it is appended.
        """
        positions, length_changes = positions.clamp(min=0), self.length_changes[..., None]
        is_after_edit = positions[:, None] >= self.edited_positions[..., None] + length_changes.clamp(min=0)
        return self.clean_rows.gather_timestamps(positions - (length_changes * is_after_edit).sum(1))


AnyHistories = Histories | EditedHistories


def pad_histories(histories: AnyHistories) -> Tensor:
    """Return all items as [rows, max_length]. Shorter histories are padded with their last item."""
    max_length = int(histories.host_lengths.max())
    return histories.gather_items(torch.arange(max_length, device=histories.lengths.device)[None])


def pad_timestamps(histories: AnyHistories) -> Tensor:
    """Return all timestamps as [rows, max_length + 1]. Each row is padded with its query timestamp."""
    max_length = int(histories.host_lengths.max())
    return histories.gather_timestamps(torch.arange(max_length + 1, device=histories.lengths.device)[None])


def wrap_unedited(histories: Histories) -> EditedHistories:
    device = histories.lengths.device
    no_edits = histories.lengths.new_empty(len(histories), 0, 3)
    unedited = EditedHistories(histories, torch.arange(len(histories), device=device), no_edits)
    vars(unedited)["clean_rows"] = histories  # initializes the cached property, which would copy every row
    return unedited
