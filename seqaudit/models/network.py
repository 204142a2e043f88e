"""A model's weights, and the layout of a history as encoder input."""

from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqaudit.core.errors import InputError
from seqaudit.models.architectures import Settings
from seqaudit.models.encoder import Encoder, EncoderInput
from seqaudit.models.histories import AnyHistories


@dataclass(frozen=True)
class InputLayout:
    """Per row: `padding` padding tokens, `window_lengths` items from `window_start` on, then any mask token."""

    window_start: Tensor
    window_lengths: Tensor
    padding: Tensor
    total_lengths: Tensor  # the input length, including the padding and the mask token

    @cached_property
    def host_total_lengths(self) -> np.ndarray:
        return self.total_lengths.cpu().numpy()


class Network(nn.Module):
    def __init__(self, settings: Settings, item_count: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.settings, self.item_count = settings, item_count
        self.mask_token, self.padding_token = item_count, item_count + 1
        self.tokens = nn.Parameter(torch.zeros(item_count + 2, settings.width))
        self.encoder: Encoder = resolve_name(settings.encoder_class)(settings, dropout)
        self.score_bias = nn.Parameter(torch.zeros(item_count)) if settings.score_bias else None
        self.output_table = nn.Parameter(torch.zeros(item_count, settings.width)) if settings.untied_output else None
        self.positions, self.drop_oldest = settings.positions, settings.drop_oldest
        self.cosine_scores = settings.cosine_scores
        self.mask_length = 0 if self.encoder.causal else 1
        self.window = settings.max_len - self.mask_length - settings.start_token
        self.uses_timestamps = self.encoder.uses_timestamps

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.tokens)

    def compute_window_lengths[Lengths: (Tensor, np.ndarray)](self, lengths: Lengths) -> Lengths:
        return (lengths - 1 if self.drop_oldest else lengths).clip(0, self.window)

    def compute_layout(self, lengths: Tensor) -> InputLayout:
        window_lengths = self.compute_window_lengths(lengths)
        unpadded_lengths = window_lengths + self.mask_length if self.mask_length else window_lengths
        if not self.encoder.padding_context:
            return InputLayout(
                lengths - window_lengths, window_lengths, torch.zeros_like(window_lengths), unpadded_lengths
            )
        padding = (self.settings.max_len - unpadded_lengths).clamp(max=self.encoder.padding_context)
        return InputLayout(lengths - window_lengths, window_lengths, padding, padding + unpadded_lengths)

    def build_input(
        self,
        histories: AnyHistories,
        length: int,
        start: Tensor | int = 0,
        layout: InputLayout | None = None,
        is_dense: bool = False,
    ) -> EncoderInput:
        """Return `length` positions of each row's input, beginning at position `start`.

        `layout` is that of `histories`, if the caller has it. `is_dense` states that no row ends before the others.
        """
        layout = layout or self.compute_layout(histories.lengths)
        window_positions = (start - layout.padding)[:, None] + torch.arange(length, device=layout.padding.device)
        tokens = histories.gather_items(window_positions + layout.window_start[:, None])
        is_padding = window_positions < 0
        if self.mask_length:
            tokens.masked_fill_(window_positions == layout.window_lengths[:, None], self.mask_token)
        if self.encoder.padding_context:
            tokens.masked_fill_(is_padding, self.padding_token)
        positions = window_positions + (1 + self.settings.start_token)
        if self.positions != "items":
            positions += self.settings.max_len - self.mask_length - layout.window_lengths[:, None]
        if self.positions == "item_slots":
            positions.masked_fill_(is_padding, 0)
        positions.clamp_(0, self.settings.max_len)
        timestamps = None
        if self.uses_timestamps:
            if not histories.has_timestamps:
                raise InputError("this model requires a timestamp for each event, and a query timestamp")
            event_positions = torch.cat([window_positions, window_positions[:, -1:] + 1], 1)
            timestamps = histories.gather_timestamps(event_positions + layout.window_start[:, None]).floor_().long()
        return EncoderInput(tokens, positions, is_padding, layout.total_lengths - (start + 1), timestamps, is_dense)
