"""The HSTU encoder of "Actions Speak Louder than Words", as RecTools implements it.

Its attention has no softmax, so the output over a cached prefix and the output over the suffix are simply added.
"""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqaudit.models.architectures import HstuSettings
from seqaudit.models.encoder import Encoder, EncoderInput, Prefix
from seqaudit.models.layers import Dense, Dropout

_MAX_TIME_BUCKET = 128
_TIME_BUCKET_WIDTH = 0.301  # in ln(seconds)
_MASKED_LOGIT = -1e30  # SiLU maps it to 0, whereas it maps -inf to NaN
_TIME_BUCKET_FLOPS = 32  # the equivalent cost of one logarithm and table lookup


@dataclass(frozen=True)
class BiasIndices:
    """Indices [groups, queries, keys] into a block's bias tables. Position index `max_len` masks a key."""

    position: Tensor
    time: Tensor | None


class HstuBlock(nn.Module):
    def __init__(self, settings: HstuSettings, dropout: float) -> None:
        super().__init__()
        width, self._heads, self._max_len = settings.width, settings.heads, settings.max_len
        self.input_norm = nn.LayerNorm(width, settings.norm_epsilon)
        self.gate_query = Dense(width, 2 * width, "swish", bias=False)
        self.value_key = Dense(width, 2 * width, "swish", bias=False)
        # Entry max_len - 1 - d is for a key d positions before its query.
        self.position_bias = nn.Parameter(torch.zeros(settings.max_len)) if settings.position_bias else None
        self.time_bias = nn.Parameter(torch.zeros(_MAX_TIME_BUCKET + 1)) if settings.time_bias else None
        self.attention_norm = nn.LayerNorm(width, settings.norm_epsilon)
        self.projection = Dense(width, width)
        self.dropout = Dropout(dropout)

    def forward(
        self, x: Tensor, last_only: EncoderInput | None, indices: list[BiasIndices], memory: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and the concatenated values and keys at every position.

        `indices` has one entry for the keys of `x`, and one for those of `memory` if it is given. With `last_only`, the
        output is computed at each row's last position alone.
        """
        source = self.input_norm(x)
        value_key = self.value_key(source)
        if last_only is not None:
            x, source = last_only.select_last(x), last_only.select_last(source)
        gate, query = self.gate_query(source).chunk(2, -1)
        head_outputs = self._compute_attention(query, value_key, indices[0])
        if memory is not None:
            tile_query = query.reshape(len(memory), -1, query.shape[-1])
            head_outputs = head_outputs + self._compute_attention(tile_query, memory, indices[1]).view(query.shape)
        gated_outputs = gate * self.attention_norm(head_outputs / self._max_len)
        return x + self.projection(self.dropout(gated_outputs)), value_key

    def _compute_attention(self, query: Tensor, value_key: Tensor, indices: BiasIndices) -> Tensor:
        bias = self._gather_bias(indices)
        query, value, key = (part.unflatten(-1, (self._heads, -1)) for part in (query, *value_key.chunk(2, -1)))
        if query.shape[1] == 1:
            # With one query per group, elementwise products are faster than transposing for a matrix product.
            weights = F.silu((query * key).sum(-1, True) + bias[:, 0, :, None, None])
            return (weights * value).sum(1, True).flatten(2)
        weights = F.silu((query.transpose(1, 2) @ key.permute(0, 2, 3, 1)).add_(bias[:, None]), inplace=True)
        return (weights @ value.transpose(1, 2)).transpose(1, 2).flatten(2)

    def _gather_bias(self, indices: BiasIndices) -> Tensor:
        position_bias: Tensor | None = self.position_bias
        if position_bias is None:
            position_bias = self.projection.weight.new_zeros(self._max_len)
        bias = _gather_entries(F.pad(position_bias, (0, 1), value=_MASKED_LOGIT), indices.position)
        if self.time_bias is None or indices.time is None:
            return bias
        return bias + _gather_entries(self.time_bias, indices.time)


def _gather_entries(table: Tensor, indices: Tensor) -> Tensor:
    """Return table[indices]. index_select is fastest on a CPU, but its backward pass on a GPU is not deterministic."""
    if table.is_cpu:
        return table.index_select(0, indices.flatten()).view(indices.shape)
    return F.embedding(indices, table[:, None])[..., 0]


def _compute_time_buckets(query_times: Tensor, key_times: Tensor) -> Tensor:
    """Return [groups, queries, keys] buckets. Only the exact integer differences are rounded to float32."""
    intervals = (query_times[:, :, None] - key_times[:, None]).float().abs_().clamp_(min=1)
    return intervals.log_().div_(_TIME_BUCKET_WIDTH).clamp_(max=_MAX_TIME_BUCKET).int()


class HstuEncoder(Encoder):
    """With time bias, the last cached activation is the timestamps [rows, positions, 1], as int64."""

    causal = True

    def __init__(self, settings: HstuSettings, dropout: float) -> None:
        super().__init__()
        self.settings, self.uses_timestamps = settings, settings.time_bias
        self.positions = nn.Parameter(torch.zeros(settings.max_len + 1, settings.width))
        self.blocks = nn.ModuleList(HstuBlock(settings, dropout) for _ in range(settings.layers))
        self.dropout = Dropout(dropout)

    def forward(
        self, x: Tensor, inputs: EncoderInput, prefix: Prefix | None = None, all_positions: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        if self.uses_timestamps != (inputs.timestamps is not None):
            raise ValueError(f"inputs.timestamps must be set if and only if time_bias is ({self.uses_timestamps})")
        x = self.dropout(F.embedding(inputs.positions, self.positions).add(x, alpha=self.settings.embedding_scale))
        memory, indices = [], None
        for layer_index, block in enumerate(cast(list[HstuBlock], self.blocks)):
            last_only = None if all_positions or block is not self.blocks[-1] else inputs
            if last_only is not None:
                indices = self._build_bias_indices(inputs, prefix, inputs.last[:, None])
            elif indices is None:
                indices = self._build_bias_indices(inputs, prefix, torch.arange(x.shape[1], device=x.device)[None])
            x, value_key = block(x, last_only, indices, prefix and prefix.memory[layer_index])
            memory.append(value_key)
        if inputs.timestamps is not None:
            memory.append(inputs.timestamps[:, :-1, None])
        return F.normalize(x, dim=-1) if self.settings.cosine_scores else x, memory

    def _build_bias_indices(
        self, inputs: EncoderInput, prefix: Prefix | None, query_positions: Tensor
    ) -> list[BiasIndices]:
        """Return the indices for the suffix's keys, then any for the prefix's. `query_positions` is [rows or 1, n]."""
        max_len, timestamps, device = self.settings.max_len, inputs.timestamps, query_positions.device
        key_offsets = torch.arange(inputs.tokens.shape[1], device=device) + (max_len - 1)
        position_indices = (key_offsets - query_positions[..., None]).clamp_(0, max_len)
        time_indices = query_times = None
        if timestamps is not None:
            # A query uses the time of the event that it predicts.
            query_times = timestamps.take_along_dim(query_positions + 1, 1)
            time_indices = _compute_time_buckets(query_times, timestamps[:, :-1])
        suffix_indices = BiasIndices(position_indices, time_indices)
        if prefix is None:
            return [suffix_indices]

        tile_count, prefix_length = prefix.memory[0].shape[:2]
        key_offsets = torch.arange(prefix_length, device=device) + (max_len - 1)
        position_indices = (key_offsets - (prefix.lengths.view(-1, 1) + query_positions)[..., None]).clamp_(min=0)
        position_indices.masked_fill_(prefix.is_past_end.view(-1, 1, prefix_length), max_len)
        if query_times is not None:
            time_indices = _compute_time_buckets(query_times.view(tile_count, -1), prefix.memory[-1][..., 0])
        return [suffix_indices, BiasIndices(position_indices.view(tile_count, -1, prefix_length), time_indices)]

    def estimate_flops(self, suffix_lengths: Tensor, total_lengths: Tensor) -> Tensor:
        width, layers = self.settings.width, self.settings.layers
        query_flops = 6 * width * width + total_lengths * (4 * width + _TIME_BUCKET_FLOPS * self.uses_timestamps)
        # Every block projects the suffix to keys and values, but the last one has a single query.
        return suffix_lengths * layers * 4 * width * width + (suffix_lengths * (layers - 1) + 1) * query_flops
