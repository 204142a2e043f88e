"""The transformer encoder for every library's SASRec, BERT4Rec and Locker, and for eSASRec, GPT-2, BERT and Llama."""

from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqaudit.models.architectures import Activation, RotaryAttention, TransformerSettings
from seqaudit.models.encoder import Encoder, EncoderInput, Prefix
from seqaudit.models.layers import Dense, Dropout, UnbiasedNorm, apply_norm_, can_overwrite, linear

_MIN_MATMUL_MULTIPLICATIONS = 400
_CHUNK_ACTIVATIONS, _MIN_CHUNK_ROWS = 1 << 18, 256
_NORM_CLASSES = {"standard": nn.LayerNorm, "unbiased": UnbiasedNorm, "rms": nn.RMSNorm}
# The settings under which SubstitutionEncoder is tested against the full forward pass. Any other disables it.
_FAST_PATH_FIELDS = frozenset(
    """
    width max_len layers heads feed_forward_width causal norms activation norm_kind norm_epsilon embedding_scale
    embedding_norm positions attend_padding zero_padding drop_oldest final_norm_epsilon output_projection
    head_activation head_norm score_bias cosine_scores local_heads kernel start_token untied_output scale_attention
    scale_attention_by_layer gated_feed_forward feed_forward_bias gated_residuals
    """.split()  # noqa: SIM905
)


def _identity(x: Tensor) -> Tensor:
    """Replaces nn.Identity, whose attribute lookup and call cost as much as an operation on a short history."""
    return x


def _create_norm(
    settings: TransformerSettings, is_enabled: bool, epsilon: float | None = None
) -> Callable[[Tensor], Tensor]:
    norm_class = _NORM_CLASSES[settings.norm_kind]
    return norm_class(settings.width, epsilon or settings.norm_epsilon) if is_enabled else _identity


def build_attention_bias(is_masked: Tensor) -> Tensor:
    """Return the additive attention mask: -inf where `is_masked`, else 0."""
    return torch.where(is_masked, -torch.inf, 0.0)


class LocalHeads(nn.Module):
    """Locker's heads: a zero-padded convolution of each head's values, then ReLU."""

    def __init__(self, heads: int, head_size: int, kernel: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(heads, head_size, head_size, kernel))
        self.bias = nn.Parameter(torch.zeros(heads * head_size))

    @property
    def radius(self) -> int:
        return self.weight.shape[3] // 2

    @property
    def dense_weight(self) -> Tensor:
        """The weight as [outputs, kernel, inputs]. At these sizes a dense product is faster than a grouped one."""
        identity = torch.eye(len(self.weight), device=self.weight.device)
        return torch.einsum("hoik,hg->hokgi", self.weight, identity).flatten(0, 1).flatten(2)

    def forward(self, values: Tensor, inputs: EncoderInput, activation: Activation | None = "relu") -> Tensor:
        padded = F.pad(values * ~inputs.is_past_end[..., None], (0, 0, self.radius, self.radius))
        shifted = [padded[:, shift : shift + values.shape[1]] for shift in range(2 * self.radius + 1)]
        return linear(torch.cat(shifted, -1), self.dense_weight.flatten(1), self.bias, activation)

    def forward_last(self, source: Tensor, inputs: EncoderInput, weight: Tensor, bias: Tensor) -> Tensor:
        """Return the output at the last position. `weight` and `bias` project `source` to values."""
        positions = inputs.last[:, None] + torch.arange(-self.radius, 1, device=source.device)
        values = (
            linear(source.take_along_dim(positions.clamp(min=0)[..., None], 1), weight, bias)
            * (positions >= 0)[..., None]
        )
        return linear(values.flatten(1)[:, None], self.dense_weight[:, : self.radius + 1].flatten(1), self.bias, "relu")


class Block(nn.Module):
    def __init__(self, settings: TransformerSettings, dropout: float, layer_index: int) -> None:
        super().__init__()
        width, self.head_size = settings.width, settings.head_size
        query_width, has_bias = settings.heads * self.head_size, settings.rotary is None or settings.rotary.bias
        self.attention_width = query_width - settings.local_heads * self.head_size
        # Applied to the queries, in addition to the attention's own factor of head_size ** -0.5.
        self.query_scale = 1.0 if settings.scale_attention else self.head_size**0.5
        if settings.scale_attention_by_layer:
            self.query_scale /= layer_index + 1
        self.input_norm = _create_norm(settings, "input" in settings.norms)
        self.query_norm = _create_norm(settings, "query" in settings.norms)
        self.query = nn.Linear(width, query_width, has_bias)
        # Values come first, so that the local heads' unused keys can be sliced off.
        self.value_key = nn.Linear(width, 2 * settings.key_value_heads * self.head_size, has_bias)
        self.local = LocalHeads(settings.local_heads, self.head_size, settings.kernel) if settings.local_heads else None
        self.projection = Dense(query_width, width, bias=has_bias) if settings.output_projection else _identity
        self.attention_norm = _create_norm(settings, "attention" in settings.norms)
        self.feed_forward_input_norm = _create_norm(settings, "feed_forward_input" in settings.norms)
        hidden_width, has_bias = settings.feed_forward_width, settings.feed_forward_bias
        self.expand = Dense(width, hidden_width, settings.activation, has_bias)
        self.expand_linear = Dense(width, hidden_width, bias=has_bias) if settings.gated_feed_forward else None
        self.contract = Dense(hidden_width, width, bias=has_bias)
        self.attention_gate = Dense(width, width, "sigmoid") if settings.gated_residuals else None
        self.feed_forward_gate = Dense(width, width, "sigmoid") if settings.gated_residuals else None
        self.output_norm = _create_norm(settings, "output" in settings.norms)
        self.dropout = Dropout(dropout)

    def forward(
        self, x: Tensor, inputs: EncoderInput, mask: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the output at every position, and the concatenated values and keys."""
        source = self.input_norm(x)
        value_key = self.project_values_and_keys(source)
        query, residual = self.project_queries(x, source)
        head_outputs = self._compute_attention(query, value_key, mask, memory)
        if self.local is not None:
            head_outputs = torch.cat(
                [head_outputs, self.local(value_key[..., self.attention_width : x.shape[-1]], inputs)], -1
            )
        return self.apply_output_layers(residual, head_outputs), value_key

    def forward_last(
        self, x: Tensor, inputs: EncoderInput, is_masked: Tensor | None, prefix: Prefix | None
    ) -> tuple[Tensor, Tensor]:
        """Return the output at the last position, and the attention's input at every position."""
        residual, head_outputs, source = self.attend_last(x, inputs, is_masked, prefix)
        return self.apply_output_layers(residual, head_outputs), source

    def attend_last(
        self, x: Tensor, inputs: EncoderInput, is_masked: Tensor | None, prefix: Prefix | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the last position's residual and head outputs, and the attention's input at every position.

        With one query per row, keys and values are not materialized: the key weights are applied to the query, and the
        value weights to the attention-weighted average of the input. The key bias shifts all logits equally, so it
        cancels in the softmax.
        """
        width, attention_width, head_size = x.shape[-1], self.attention_width, self.head_size
        weight, bias = self.value_key.weight, self.value_key.bias
        source, last_input = self.input_norm(x), inputs.select_last(x)
        query, residual = self.project_queries(last_input, last_input if source is x else inputs.select_last(source))
        head_count, row_count = attention_width // head_size, x.shape[0]
        head_weights = weight.view(-1, head_size, width)
        key_weight = head_weights[width // head_size :][:head_count] * head_size**-0.5
        projected_query = query.view(row_count, -1, head_size).transpose(0, 1).bmm(key_weight)  # [heads, rows, width]
        average = _attend_single_query(projected_query.transpose(0, 1), source, is_masked, prefix)
        head_outputs = average.transpose(0, 1).bmm(head_weights[:head_count].mT).transpose(0, 1)
        head_outputs = head_outputs.reshape(query.shape) + bias[:attention_width]
        if self.local is not None:
            local_output = self.local.forward_last(
                source, inputs, weight[attention_width:width], bias[attention_width:width]
            )
            head_outputs = torch.cat([head_outputs, local_output], -1)
        return residual, head_outputs, source

    def project_values_and_keys(self, source: Tensor) -> Tensor:
        return self._apply_sliced_linear(self.value_key, source, source.shape[-1] + self.attention_width)

    def project_queries(self, x: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        """Return the queries, and the residual to which the attention's output is added."""
        query_input = self.query_norm(source)
        query = self._apply_sliced_linear(self.query, query_input, self.attention_width)
        return query if self.query_scale == 1 else query * self.query_scale, query_input if source is x else x

    def apply_output_layers(self, residual: Tensor, head_outputs: Tensor) -> Tensor:
        """Apply the output projection, the feed-forward network, and their residual connections and norms."""
        return self.apply_position_layers(self.add_attention(residual, head_outputs))

    def add_attention(self, residual: Tensor, head_outputs: Tensor) -> Tensor:
        """Add the projection of `head_outputs` to `residual`, which may broadcast. Inference overwrites the former."""
        return self._add_branch(residual, self.projection(head_outputs), self.attention_gate)

    def apply_position_layers(self, x: Tensor, add_feed_forward: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Apply the layers after `add_attention`. `add_feed_forward` replaces that method. Inference overwrites `x`."""
        x = (add_feed_forward or self.add_feed_forward)(apply_norm_(self.attention_norm, x))
        return apply_norm_(self.output_norm, x)

    def add_feed_forward(self, x: Tensor) -> Tensor:
        """CPU inference overwrites a large `x`, in chunks of rows whose hidden activations stay in the cache."""
        chunk_rows = max(_MIN_CHUNK_ROWS, _CHUNK_ACTIVATIONS // self.expand.out_features)
        if x.numel() <= 2 * chunk_rows * x.shape[-1] or not can_overwrite(x):
            return self._add_branch(x, self._apply_feed_forward(x), self.feed_forward_gate)
        for chunk in x.view(-1, x.shape[-1]).split(chunk_rows):
            chunk.add_(self._scale_branch(chunk, self._apply_feed_forward(chunk), self.feed_forward_gate))
        return x

    def _apply_feed_forward(self, x: Tensor) -> Tensor:
        x = self.feed_forward_input_norm(x)
        return self.contract(self.expand(x) if self.expand_linear is None else self.expand(x) * self.expand_linear(x))

    def _add_branch(self, residual: Tensor, branch: Tensor, gate: Dense | None) -> Tensor:
        branch = self._scale_branch(residual, branch, gate)
        return residual + branch if torch.is_grad_enabled() else branch.add_(residual)

    def _scale_branch(self, residual: Tensor, branch: Tensor, gate: Dense | None) -> Tensor:
        branch = self.dropout(branch) if self.training else branch
        return branch if gate is None else gate(residual) * branch

    def split_heads(self, x: Tensor) -> Tensor:
        """Reshape [rows, positions, n] to [rows, heads, positions, head_size]."""
        return torch.unflatten(x, -1, (-1, self.head_size)).transpose(1, 2)

    @staticmethod
    def _apply_sliced_linear(layer: nn.Linear, x: Tensor, output_count: int) -> Tensor:
        weight, bias = layer.weight, layer.bias
        return (
            linear(x, weight, bias)
            if output_count == layer.out_features
            else linear(x, weight[:output_count], bias[:output_count])
        )

    def _compute_attention(
        self, query: Tensor, value_key: Tensor, mask: Tensor | None, memory: Tensor | None
    ) -> Tensor:
        shape, attention_width = query.shape, self.attention_width
        if memory is not None:
            # A tile is laid out as one sequence, after the prefix that its rows share.
            query = query.reshape(len(memory), -1, attention_width)
            value_key = torch.cat([memory, value_key.reshape(len(memory), -1, memory.shape[-1])], 1)
        query, (key, value) = self.split_heads(query), self._split_keys_and_values(value_key)
        if self.training and query.is_cpu:
            # Under training_precision(), the fused kernel is up to ten times slower than this.
            mask = torch.full((key.shape[2],) * 2, -torch.inf).triu_(1) if mask is None else mask
            head_outputs = mask.add(query @ key.mT, alpha=self.head_size**-0.5).softmax(-1) @ value
        else:
            head_outputs = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        return head_outputs.transpose(1, 2).reshape(shape)

    def _split_keys_and_values(self, value_key: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the values, each as [rows, heads, positions, head_size]."""
        width = self.attention_width
        return self.split_heads(value_key[..., -width:]), self.split_heads(value_key[..., :width])


class RotaryBlock(Block):
    """A block with rotary positions and grouped key/value heads. Its cached activations hold the rotated keys."""

    def __init__(self, settings: TransformerSettings, dropout: float, layer_index: int) -> None:
        super().__init__(settings, dropout, layer_index)
        self._base = cast(RotaryAttention, settings.rotary).base
        self._group_size = settings.heads // settings.key_value_heads

    def forward(
        self, x: Tensor, inputs: EncoderInput, mask: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        source, rotations = self.input_norm(x), self._compute_rotations(inputs.positions)
        value_key = self._project_rotated(source, rotations)
        query, residual = self.project_queries(x, source)
        head_outputs = self._compute_attention(self._rotate(query, rotations), value_key, mask, memory)
        return self.apply_output_layers(residual, head_outputs), value_key

    def forward_last(
        self, x: Tensor, inputs: EncoderInput, is_masked: Tensor | None, prefix: Prefix | None
    ) -> tuple[Tensor, Tensor]:
        source, rotations = self.input_norm(x), self._compute_rotations(inputs.positions)
        value_key, last_input = self._project_rotated(source, rotations), inputs.select_last(x)
        query, residual = self.project_queries(last_input, last_input if source is x else inputs.select_last(source))
        query = self._rotate(query, inputs.select_last(rotations)) * self.head_size**-0.5
        # Each query head is zero-padded to the width of `value_key`, so that it multiplies only its own key head.
        group_count = value_key.shape[-1] // (2 * self.head_size)
        selector = torch.eye(2 * group_count, device=x.device)[:, None, :, None]
        padded_query = query.view(len(x), group_count, self._group_size, 1, -1) * selector[group_count:]
        average = _attend_single_query(padded_query.flatten(3).flatten(1, 2), value_key, is_masked, prefix)
        head_outputs = (average.view_as(padded_query) * selector[:group_count]).sum(3)
        return self.apply_output_layers(residual, head_outputs.view_as(query)), value_key

    def _split_keys_and_values(self, value_key: Tensor) -> tuple[Tensor, Tensor]:
        value, key = self.split_heads(value_key).repeat_interleave(self._group_size, 1).chunk(2, 1)
        return key, value

    def _project_rotated(self, source: Tensor, rotations: Tensor) -> Tensor:
        value, key = linear(source, self.value_key.weight, self.value_key.bias).chunk(2, -1)
        return torch.cat([value, self._rotate(key, rotations)], -1)

    def _compute_rotations(self, positions: Tensor) -> Tensor:
        """Return [rows, positions, 2 * query width]: the cosines, then the sines. Position 1 is not rotated."""
        distinct_positions, inverse = positions.unique(return_inverse=True)
        exponents = torch.arange(0, self.head_size, 2, device=positions.device) / self.head_size
        angles = (distinct_positions[:, None] - 1) * (1 / self._base**exponents)
        angles = angles.repeat(1, 2 * self.attention_width // self.head_size)
        return F.embedding(inverse, torch.cat([angles.cos(), angles.sin()], -1))

    def _rotate(self, x: Tensor, rotations: Tensor) -> Tensor:
        """A product maps each head's halves (a, b) to (-b, a). On a CPU, operations on such short slices are slow."""
        swap = torch.eye(self.head_size, device=x.device).roll(self.head_size // 2, 1)
        swap[:, : self.head_size // 2] *= -1
        cosines, sines = (factors[..., : x.shape[-1]] for factors in rotations.chunk(2, -1))
        return torch.addcmul(x * cosines, (x.reshape(-1, self.head_size) @ swap).view(x.shape), sines)


def _attend_single_query(query: Tensor, source: Tensor, is_masked: Tensor | None, prefix: Prefix | None) -> Tensor:
    """Return each head's attention-weighted average of `prefix` and `source`, for `query` [rows, heads, width]."""
    logits = _multiply_small_matrices(query, source.mT)
    if is_masked is not None:
        logits += build_attention_bias(is_masked)[:, None]
    if prefix is None:
        return _multiply_small_matrices(logits.softmax(-1), source)
    prefix_source, (row_count, head_count, width) = prefix.memory[-1], query.shape
    prefix_logits = (query.reshape(len(prefix_source), -1, width) @ prefix_source.mT).view(row_count, head_count, -1)
    prefix_bias = build_attention_bias(prefix.is_past_end).view(row_count, 1, -1)
    weights = torch.cat([prefix_logits + prefix_bias, logits], -1).softmax(-1)
    prefix_weights, suffix_weights = weights.split([prefix_source.shape[1], source.shape[1]], -1)
    prefix_output = prefix_weights.reshape(len(prefix_source), -1, prefix_source.shape[1]) @ prefix_source
    return prefix_output.view_as(query) + _multiply_small_matrices(suffix_weights, source)


def _multiply_small_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right. On a CPU, torch multiplies very small matrices in a slow loop, which this avoids."""
    if left.shape[1] * right.shape[1] * right.shape[2] >= _MIN_MATMUL_MULTIPLICATIONS:
        return left.bmm(right)
    if right.stride(2) == 1:
        return (left[..., None] * right[:, None]).sum(2)
    return (left[:, :, None] * right.mT[:, None]).sum(3)


class Transformer(Encoder):
    def __init__(self, settings: TransformerSettings, dropout: float) -> None:
        super().__init__()
        self.settings, self.causal = settings, settings.causal
        if settings.attend_padding:
            self.padding_context = settings.max_len
        elif settings.local_heads:
            self.padding_context = settings.layers * (settings.kernel // 2)
        elif settings.start_token:
            self.padding_context = 1
        self._attends_padding = settings.attend_padding or settings.start_token
        self.supports_fast_paths = settings.get_changed_fields() <= _FAST_PATH_FIELDS
        width, block_class = settings.width, RotaryBlock if settings.rotary else Block
        self.positions = None if settings.rotary else nn.Parameter(torch.zeros(settings.max_len + 1, width))
        self.embedding_norm = _create_norm(settings, settings.embedding_norm)
        self.blocks = nn.ModuleList(block_class(settings, dropout, index) for index in range(settings.layers))
        self.final_norm = _create_norm(settings, settings.final_norm_epsilon is not None, settings.final_norm_epsilon)
        self.head_norm = _create_norm(settings, settings.head_norm)
        self.head = Dense(width, width, settings.head_activation) if settings.head_activation else _identity
        self.dropout = Dropout(dropout)

    def forward(
        self, x: Tensor, inputs: EncoderInput, prefix: Prefix | None = None, all_positions: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        x, mask, memory = self.add_positions(x, inputs.positions), self._build_mask(inputs, prefix), []
        is_unmasked = inputs.is_dense and (not self.padding_context or self._attends_padding)
        for layer_index, block in enumerate(cast(list[Block], self.blocks)):
            x = self.zero_padding(x, inputs)
            if all_positions or layer_index < self.settings.layers - 1:
                x, activations = block(x, inputs, mask, prefix and prefix.memory[layer_index])
            else:
                is_masked = None if is_unmasked else self.get_ignored_mask(inputs)
                x, activations = block.forward_last(x, inputs, is_masked, prefix)
            memory.append(activations)
        return self.apply_head(x), memory

    def add_positions(self, x: Tensor, positions: Tensor) -> Tensor:
        scale = self.settings.embedding_scale
        x = x * scale if self.positions is None else F.embedding(positions, self.positions).add(x, alpha=scale)
        return self.dropout(self.embedding_norm(x))

    def zero_padding(self, x: Tensor, inputs: EncoderInput) -> Tensor:
        return x * ~inputs.is_padding[..., None] if self.settings.zero_padding and self.padding_context else x

    def get_ignored_mask(self, inputs: EncoderInput) -> Tensor:
        """Return a mask [rows, positions] of the positions that the last one does not attend to."""
        return inputs.is_past_end if self._attends_padding else inputs.is_past_end | inputs.is_padding

    def apply_head(self, x: Tensor) -> Tensor:
        """Convert the last block's output to states."""
        x = self.head_norm(self.head(self.final_norm(x)))
        return F.normalize(x, dim=-1) if self.settings.cosine_scores else x

    def _build_mask(self, inputs: EncoderInput, prefix: Prefix | None) -> Tensor | None:
        """Return the additive attention mask, or None for standard causal attention."""
        if not self.causal:
            return build_attention_bias(self.get_ignored_mask(inputs))[:, None, None]
        if prefix is None:
            return None
        (tile_count, tile_width), suffix_length, device = (
            prefix.lengths.shape,
            inputs.tokens.shape[1],
            inputs.last.device,
        )
        positions, row_indices = torch.arange(suffix_length, device=device), torch.arange(tile_width, device=device)
        # [query row, query position, key row, key position]
        suffix_bias = build_attention_bias(
            (positions > positions[:, None])[:, None]
            | (row_indices != row_indices[:, None]).view(tile_width, 1, tile_width, 1)
        ).flatten(2)
        shape = (tile_count, tile_width, suffix_length, -1)
        prefix_bias = build_attention_bias(prefix.is_past_end)[:, :, None]
        return torch.cat([prefix_bias.expand(shape), suffix_bias.expand(shape)], -1).flatten(1, 2)[:, None]

    def estimate_flops(self, suffix_lengths: Tensor, total_lengths: Tensor) -> Tensor:
        settings, width = self.settings, self.settings.width
        query_width = settings.heads * settings.head_size
        value_key_flops = 4 * width * settings.key_value_heads * settings.head_size
        block_flops = (
            value_key_flops
            + 4 * query_width * (width + total_lengths)
            + 2 * width * settings.feed_forward_width * (2 + settings.gated_feed_forward)
            + 4 * width * width * settings.gated_residuals
        )
        flops = (suffix_lengths * (settings.layers - 1) + 1) * block_flops
        # The last block computes one position, but rotary attention needs the keys of all.
        return flops + (suffix_lengths - 1) * value_key_flops if settings.rotary else flops
