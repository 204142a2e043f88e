"""The Encoder interface and its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class EncoderInput:
    """A padded batch of encoder input. Positions after a row's `last` hold arbitrary tokens and must be ignored."""

    tokens: Tensor  # [rows, positions]
    positions: Tensor  # [rows, positions], indices into the position embeddings
    is_padding: Tensor  # [rows, positions]
    last: Tensor  # [rows]
    # [rows, positions + 1] in whole seconds, if the encoder uses them. Column `last + 1` holds the query timestamp.
    timestamps: Tensor | None = None
    is_dense: bool = False  # if True, every row's `last` is the final position

    @property
    def is_past_end(self) -> Tensor:
        return torch.arange(self.tokens.shape[1], device=self.last.device) > self.last[:, None]

    def repeat_rows(self, repeat_count: int) -> "EncoderInput":
        return self._map_tensors(lambda tensor: tensor.repeat_interleave(repeat_count, 0))

    def to(self, device: torch.device) -> "EncoderInput":
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> "EncoderInput":
        tensors: dict[str, Any] = {
            name: function(value) for name, value in vars(self).items() if torch.is_tensor(value)
        }
        return replace(self, **tensors)

    def select_last(self, x: Tensor) -> Tensor:
        """Select each row's last position: [rows, positions, n] -> [rows, 1, n]."""
        if self.is_dense:
            return x[:, -1:].contiguous()
        rows = torch.arange(len(x), device=x.device)
        if x.stride(0) < x.stride(1):  # the positions are the outermost dimension in memory
            return x.transpose(0, 1).flatten(0, 1).index_select(0, rows.add_(self.last, alpha=len(x)))[:, None]
        return x.flatten(0, 1).index_select(0, self.last.add(rows, alpha=x.shape[1]))[:, None]


@dataclass(frozen=True)
class Prefix:
    """A causal encoder's cached activations for earlier positions. A tile of consecutive rows shares one entry."""

    memory: list[Tensor]  # each [tiles, max_length, n]
    lengths: Tensor  # [tiles, rows per tile]

    @property
    def is_past_end(self) -> Tensor:
        """[tiles, rows per tile, max_length]: True at the positions beyond each row's prefix length."""
        return torch.arange(self.memory[0].shape[1], device=self.lengths.device) >= self.lengths[..., None]


class Encoder(nn.Module, ABC):
    causal: bool
    # The number of padding positions before the oldest item that affect the output.
    padding_context: int = 0
    uses_timestamps: bool = False
    # Whether code outside the encoder may recompute the attention of its blocks, as SubstitutionEncoder does.
    supports_fast_paths: bool = False

    @abstractmethod
    def forward(
        self, x: Tensor, inputs: EncoderInput, prefix: Prefix | None = None, all_positions: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the states for embeddings `x` [rows, positions, width], and the activations to cache for a `Prefix`.

        The states are [rows, 1, width], at the last position, unless `all_positions` is set.
        """

    def encode_tokens(self, table: Tensor, inputs: EncoderInput, prefix: Prefix | None) -> Tensor:
        """Return the states of `forward` for the embeddings of `inputs.tokens` in `table`, in evaluation mode."""
        return self(torch.embedding(table, inputs.tokens), inputs, prefix)[0]

    @abstractmethod
    def estimate_flops(self, suffix_lengths: Tensor, total_lengths: Tensor) -> Tensor:
        """Return the FLOPs for rows of `total_lengths` positions, of which the last `suffix_lengths` are not cached."""
