"""The recurrent encoder for every library's NARM and GRU4Rec."""

from collections.abc import Iterable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seqaudit.models.architectures import RecurrentSettings
from seqaudit.models.chunking import scale_chunk_size
from seqaudit.models.encoder import Encoder, EncoderInput, Prefix
from seqaudit.models.layers import Dense, Dropout, apply_activation_

_ATTENTION_CHUNK_SIZE, _TRAINING_ATTENTION_CHUNK_SIZE = 500_000, 16_000_000


class GruLayer(nn.Module):
    """Replaces cuDNN's GRU, which has no backward pass in evaluation mode and rounds to TF32."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        self.from_input = Dense(input_size, 3 * hidden_size, bias=bias)
        self.from_state = Dense(hidden_size, 3 * hidden_size, bias=bias)

    def forward(self, projected_inputs: Iterable[Tensor], state: Tensor, projected_state: Tensor) -> Tensor:
        """Return the states [rows, positions, hidden], given `from_input` at each position and `from_state(state)`."""
        sizes = (2 * state.shape[-1], state.shape[-1])
        states: list[Tensor] = []
        for projected_input in projected_inputs:
            gates, candidate = projected_input.split(sizes, -1)
            state_gates, state_candidate = (self.from_state(state) if states else projected_state).split(sizes, -1)
            reset, update = (gates + state_gates).sigmoid_().chunk(2, -1)
            state = torch.lerp(apply_activation_("tanh", candidate.addcmul(reset, state_candidate)), state, update)
            states.append(state)
        return torch.stack(states, 1)


class RecurrentEncoder(Encoder):
    causal = True

    def __init__(self, settings: RecurrentSettings, dropout: float) -> None:
        super().__init__()
        self.settings, hidden = settings, settings.hidden
        self.layers = nn.ModuleList(
            GruLayer(hidden if layer_index else settings.width, hidden, settings.gru_bias)
            for layer_index in range(settings.layers)
        )
        self.has_attention = settings.attention_activation is not None
        if self.has_attention:
            self.query = Dense(hidden, hidden, bias=False)
            self.key = Dense(hidden, hidden, bias=False)
            self.weighting = nn.Parameter(torch.zeros(hidden))
        # Projects the last state, concatenated with the attention output, to the item embedding space.
        self.output = Dense((1 + self.has_attention) * hidden, settings.width, bias=settings.output_bias)
        self.dropout = Dropout(dropout)

    def forward(
        self, x: Tensor, inputs: EncoderInput, prefix: Prefix | None = None, all_positions: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        projected_inputs = self._gru_layers[0].from_input(self.dropout(x)).unbind(1)
        return self._encode_projections(projected_inputs, inputs, prefix, all_positions)

    def encode_tokens(self, table: Tensor, inputs: EncoderInput, prefix: Prefix | None) -> Tensor:
        """A user's attacks share most of their items, so each distinct token is projected once."""
        if prefix is None or inputs.tokens.shape[1] == 1:
            return super().encode_tokens(table, inputs, prefix)
        tokens, token_indices = inputs.tokens.T.unique(return_inverse=True)
        projections = self._gru_layers[0].from_input(torch.embedding(table, tokens))
        projected_inputs = (projections.index_select(0, indices) for indices in token_indices)
        return self._encode_projections(projected_inputs, inputs, prefix, False)[0]

    @property
    def _gru_layers(self) -> list[GruLayer]:
        return cast(list[GruLayer], self.layers)

    def _encode_projections(
        self, projected_inputs: Iterable[Tensor], inputs: EncoderInput, prefix: Prefix | None, all_positions: bool
    ) -> tuple[Tensor, list[Tensor]]:
        memory: list[Tensor] = []
        for layer_index, layer in enumerate(self._gru_layers):
            projected_inputs = layer.from_input(memory[-1]).unbind(1) if memory else projected_inputs
            memory.append(layer(projected_inputs, *self._compute_initial_state(prefix, layer_index, len(inputs.last))))
        x = memory[-1]
        last_states = x if all_positions else inputs.select_last(x)
        if not self.has_attention:
            return self.output(last_states), memory
        keys = self.key(x)
        positions = torch.arange(x.shape[1], device=x.device)
        is_masked = positions > positions[:, None] if all_positions else inputs.is_past_end[:, None]
        context = self._compute_attention(self.query(last_states), keys, x, is_masked, prefix)
        return self.output(self.dropout(torch.cat([last_states, context], -1))), [*memory, keys]

    def _compute_initial_state(self, prefix: Prefix | None, layer_index: int, row_count: int) -> tuple[Tensor, Tensor]:
        """Return the state before each row's suffix, and its projection. Rows with the same prefix share both."""
        from_state = self._gru_layers[layer_index].from_state
        if prefix is None:
            state = from_state.weight.new_zeros(1, self.settings.hidden)
            return state.expand(row_count, -1), from_state(state).expand(row_count, -1)
        padded_states = F.pad(prefix.memory[layer_index], (0, 0, 1, 0))
        tile_offsets = torch.arange(len(padded_states), device=padded_states.device) * padded_states.shape[1]
        indices, inverse = (prefix.lengths + tile_offsets[:, None]).flatten().unique_consecutive(return_inverse=True)
        states = padded_states.flatten(0, 1).index_select(0, indices)
        return states.index_select(0, inverse), from_state(states).index_select(0, inverse)

    def _compute_attention(
        self, query: Tensor, keys: Tensor, states: Tensor, is_masked: Tensor, prefix: Prefix | None
    ) -> Tensor:
        logits = self._compute_logits(query, keys, is_masked)
        if prefix is None:
            return self._compute_weights(logits) @ states
        *_, prefix_states, prefix_keys = prefix.memory
        tile_shape = (*prefix.lengths.shape, -1)
        prefix_logits = self._compute_logits(query.reshape(tile_shape), prefix_keys, prefix.is_past_end)
        weights = self._compute_weights(torch.cat([prefix_logits, logits.reshape(tile_shape)], -1))
        prefix_weights, suffix_weights = weights.split([prefix_logits.shape[-1], logits.shape[-1]], -1)
        prefix_context = (prefix_weights @ prefix_states).view_as(query)
        return prefix_context + (suffix_weights.flatten(0, 1)[..., None] * states).sum(1, True)

    def _compute_weights(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self.settings.attention_softmax else logits.masked_fill(logits == -torch.inf, 0)

    def _compute_logits(self, query: Tensor, keys: Tensor, is_masked: Tensor) -> Tensor:
        activation = self.settings.attention_activation

        def compute_chunk(queries: Tensor) -> Tensor:
            return apply_activation_(activation, queries[:, :, None] + keys[:, None]) @ self.weighting

        chunk_size = _TRAINING_ATTENTION_CHUNK_SIZE if self.training else _ATTENTION_CHUNK_SIZE
        chunks = query.split(max(1, scale_chunk_size(chunk_size, keys.device) // keys.numel()), 1)
        if len(chunks) == 1:
            return compute_chunk(query).masked_fill(is_masked, -torch.inf)
        # Storing a vector per pair of positions uses too much memory, so the backward pass recomputes each chunk.
        logits = [
            checkpoint(compute_chunk, chunk, use_reentrant=False) if self.training else compute_chunk(chunk)
            for chunk in chunks
        ]
        return torch.cat(logits, 1).masked_fill(is_masked, -torch.inf)

    def estimate_flops(self, suffix_lengths: Tensor, total_lengths: Tensor) -> Tensor:
        width, hidden, layers = self.settings.width, self.settings.hidden, self.settings.layers
        flops_per_position = 6 * hidden * (width + (2 * layers - 1) * hidden) + 2 * hidden * hidden
        return suffix_lengths * flops_per_position + total_lengths * 8 * hidden + 2 * hidden * (hidden + 2 * width)
