"""The model interface used by attacks and audits."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqaudit.core.errors import InputError
from seqaudit.core.records import ModelSummary
from seqaudit.core.specs import ThreatSpec
from seqaudit.models.chunking import raise_mmap_threshold, scale_chunk_size
from seqaudit.models.histories import AnyHistories, EditedHistories, Histories
from seqaudit.models.item_map import ItemMap
from seqaudit.models.item_table import ItemBlock, ItemTable, get_full_chunk_rows

NO_GRADIENTS_MESSAGE = "this model gives no gradients: use method auto, search or exact"
_MAX_STATE_ELEMENTS = 4_000_000


@dataclass(frozen=True)
class EncodedHistories:
    """The states of clean histories, and the cached activations that speed up `encode_edited`."""

    states: Tensor
    memory: list[Tensor] = field(default_factory=list)
    graph: tuple[Tensor, Tensor] | None = None  # the input embeddings, and the states with their autograd graph


class Recommender(ABC):
    """Encodes a history as a state and scores items from it. Padding and mask tokens are not exposed."""

    has_gradients = False
    is_thread_safe = False
    has_linear_scores = False  # whether the scores are the products of a state with `output_table`
    uses_timestamps = False  # whether histories must have timestamps
    can_mask_items = False  # whether a score of -inf means "not a candidate", rather than an overflow
    top_k: int | None = None  # if set, the model reveals only its top_k items, and scores all others -inf

    def __init__(self, items: ItemMap, summary: ModelSummary, embeddings: Tensor) -> None:
        raise_mmap_threshold()
        self.items = items
        self.summary = summary
        self.embeddings = embeddings  # [items, width], without positions
        self.device = embeddings.device
        self.cache: dict[type, Any] = {}  # values that callers derive from the weights and reuse

    def prepare_run(self, spec: ThreatSpec) -> None:  # noqa: B027
        """Raise InputError if the model's outputs cannot determine the ranks that `spec` requires."""

    def refresh(self) -> "Recommender":
        """Return self, or a new instance with empty caches if the caller has modified the weights."""
        return self

    @property
    def state_width(self) -> int:
        return self.embeddings.shape[1]

    @property
    def max_states(self) -> int:
        """The maximum number of states to hold in memory: a multiple of `block_rows`."""
        return self.block_rows * max(
            1, scale_chunk_size(_MAX_STATE_ELEMENTS, self.device) // self.state_width // self.block_rows
        )

    @cached_property
    def unit_embeddings(self) -> Tensor:
        return F.normalize(self.embeddings, dim=1, eps=1e-30)

    @cached_property
    def table(self) -> ItemTable:
        return ItemTable(self.embeddings)

    @cached_property
    def unit_table(self) -> ItemTable:
        return ItemTable(self.unit_embeddings)

    @property
    def output_table(self) -> ItemTable:
        """The item vectors that produce the scores, or the input embeddings if those are unknown."""
        return self.table

    def get_window_lengths[Lengths: (Tensor, np.ndarray)](self, lengths: Lengths) -> Lengths:
        """Return the number of most recent items that the model reads from histories of `lengths`."""
        return lengths.clip(max=self.summary.window)

    @abstractmethod
    def encode(self, histories: AnyHistories) -> Tensor:
        """Return the states [rows, state_width], computed by a full forward pass."""

    def encode_with_cache(self, histories: Histories) -> EncodedHistories:
        return EncodedHistories(self.encode(histories))

    def encode_with_graph(self, histories: Histories) -> EncodedHistories:
        """Return the same as `encode_with_cache`. It may retain a graph that speeds up `compute_input_gradients`."""
        return self.encode_with_cache(histories)

    def encode_edited(self, edited: EditedHistories, clean: EncodedHistories) -> Tensor:
        """Return the same as `encode`. It may reuse `clean`, the result of `encode_with_cache(edited.clean)`."""
        return self.encode(edited)

    @abstractmethod
    def compute_scores(self, states: Tensor) -> Tensor:
        """Return the scores [rows, items] in a new tensor."""

    @property
    def block_rows(self) -> int:
        """The number of states to pass to `score_blocks` per call."""
        return get_full_chunk_rows(len(self.items), self.device)

    def score_blocks(self, states: Tensor, items: Tensor) -> tuple[Tensor, Iterable[ItemBlock]]:
        """Return the scores of `items` [rows, n], and the scores of all items in blocks."""
        scores = self.compute_scores(states)
        return scores.gather(1, items), [(0, scores)]

    @abstractmethod
    def score_items(self, states: Tensor, items: Tensor) -> Tensor:
        """Return scores [groups, m, rows] in a new tensor, for `states` [groups, rows, n] and `items` [groups, m]."""

    def score_rows(self, states: Tensor, rows: Tensor, items: Tensor) -> Tensor:
        """Apply `score_items` to the states indexed by `rows` [groups, rows]."""
        return self.score_items(F.embedding(rows, states), items)

    def compute_state_gradient(self, weights: Tensor, items: Tensor | None = None) -> Tensor:
        """Return the state's gradient of a weighted sum of the scores of all items, or of `items` [rows, m]."""
        raise InputError(NO_GRADIENTS_MESSAGE)

    def compute_input_gradients(
        self, edited: EditedHistories, clean: EncodedHistories, directions: Tensor, end_offsets: Tensor
    ) -> Tensor:
        """Return gradients [rows, m, n, width] along each row's m `directions`, at its n `end_offsets`.

        They are for the input embeddings. The newest item has offset 0. Offsets are clamped to the window.
        """
        raise InputError(NO_GRADIENTS_MESSAGE)

    @abstractmethod
    def estimate_flops(self, edited: EditedHistories) -> Tensor:
        """Return the FLOPs of `encode_edited` for each row."""


def compute_directional_gradients(outputs: Tensor, inputs: Tensor, directions: Tensor, positions: Tensor) -> Tensor:
    """Return gradients [rows, m, n, width] at `positions` [rows, n], by one backward pass per direction."""
    row_indices, gradients = torch.arange(len(positions), device=positions.device)[:, None], []
    for direction in directions.clone().unbind(1):  # autograd cannot save an inference tensor
        # Passing `direction` as grad_outputs would make autograd import sympy, which takes half a second.
        with torch.enable_grad():
            gradients.append(
                torch.autograd.grad((outputs * direction).sum(), inputs, retain_graph=True)[0][row_indices, positions]
            )
    return torch.stack(gradients, 1)


def hash_weights(module: nn.Module) -> str:
    """Return the SHA-256 of the bytes of the module's parameters and buffers."""
    digest = hashlib.sha256()
    for tensor in chain(module.parameters(), module.buffers()):
        values = tensor.detach().to_dense().cpu().flatten()
        digest.update((values.float() if values.is_floating_point() else values).contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()
