"""Forward passes of a two-block transformer over many substitutes for one position.

In the first block, a substitution changes one key and one value. Each other position's attention over the remaining
keys is the same for every substitute, so it is computed once, then interpolated with the substitute's value by the
substitute's attention weight.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqaudit.models.chunking import group_runs, to_device
from seqaudit.models.encoder import EncoderInput, Prefix
from seqaudit.models.forward_passes import PassPlanner
from seqaudit.models.histories import INSERT, NO_EDIT, SUBSTITUTE, AnyHistories, EditedHistories
from seqaudit.models.layers import linear
from seqaudit.models.network import Network
from seqaudit.models.recommender import EncodedHistories
from seqaudit.models.sparse_feed_forward import SparseFeedForward
from seqaudit.models.transformer import Block, LocalHeads, Transformer, build_attention_bias

_MIN_SUBSTITUTES_PER_ITEM = 12  # the mean needed to amortize the computation per edited position
_MAX_INPUT_LENGTH = 1024  # bounds the memory of the materialized attention weights
_CAPACITY_FACTOR = 8  # a substitution pass has more operations, and each contends for the GIL
_MAX_CAPACITY_CORES = 4  # up to this many cores per thread, the pass capacity scales with the core count
_TILE_WIDTH, _WIDE_TILE_WIDTH = 64, 512  # the latter if the mean position has that many substitutes
_LAST_BLOCK_POSITIONS = 3  # the memory of an attack's substitute and last block, in unedited positions
_BASE_POSITIONS = 16  # of an insertion's base, per _MIN_SUBSTITUTES_PER_ITEM attacks
_MASKED_LOGIT = -1e30  # finite, because an edited position may have no other to attend to


@dataclass(frozen=True)
class _Tiles:
    """Each tile is a set of substitutes for one position of one base history."""

    base_indices: Tensor  # [tiles]
    items: Tensor  # [tiles, substitutes]
    inputs: EncoderInput  # of the base history, from `starts` on
    starts: Tensor  # [tiles]
    edited_positions: Tensor  # [tiles]
    max_prefix_length: int
    max_length: int

    @cached_property
    def edit_offsets(self) -> Tensor:
        return self.edited_positions - self.starts

    @cached_property
    def edit_index(self) -> tuple[Tensor, Tensor]:
        """Selects the edited position in a tensor [positions, tiles, ...]."""
        return self.edit_offsets, torch.arange(len(self.starts), device=self.starts.device)

    @cached_property
    def is_past_prefix(self) -> Tensor:
        return torch.arange(self.max_prefix_length, device=self.starts.device) >= self.starts[:, None]


class SubstitutionEncoder:
    """Encodes attacks that inject one item. The insertions at one position are substitutes for any one of them."""

    def __init__(self, network: Network, encoder: Transformer, planner: PassPlanner) -> None:
        self._network, self._encoder, self._planner = network, encoder, planner
        self._first_block, self._second_block = blocks = cast(list[Block], encoder.blocks)
        self._first_feed_forward, self._second_feed_forward = (
            SparseFeedForward(block) if SparseFeedForward.supports(block) else None for block in blocks
        )

    def select_supported(self, edited: EditedHistories) -> list[Tensor]:
        """Return the rows that this class encodes faster than a suffix pass, in one tensor per edit op."""
        layout, (ops, positions, _) = self._network.compute_layout(edited.lengths), edited.edits[:, 0].unbind(1)
        is_supported = (positions >= layout.window_start) & (layout.total_lengths <= _MAX_INPUT_LENGTH)
        is_supported &= (edited.edits[:, 1:, 0] == NO_EDIT).all(1)
        sites = edited.user_indices * _MAX_INPUT_LENGTH + positions - layout.window_start
        row_groups = []
        for op in INSERT, SUBSTITUTE:
            if len(rows := (is_supported & (ops == op)).nonzero()[:, 0]):
                # An insertion's base requires a full pass, which must cost at most about one position per attack.
                length_factor = max(1, int(layout.total_lengths.max()) // _BASE_POSITIONS) if op == INSERT else 1
                site_count = len(sites[rows].unique_consecutive().unique())
                if len(rows) >= _MIN_SUBSTITUTES_PER_ITEM * length_factor * site_count:
                    row_groups.append(rows)
        return row_groups

    def encode(self, edited: EditedHistories, clean: EncodedHistories) -> Tensor:
        """Return the states of one of the row groups from `select_supported`."""
        layout, (ops, positions, items) = self._network.compute_layout(edited.lengths), edited.edits[:, 0].unbind(1)
        positions, device = layout.padding + positions - layout.window_start, items.device
        # The rows of a site form a run. Only one entry per run is transferred to the host, which plans the tiles.
        sites, order = (edited.user_indices * _MAX_INPUT_LENGTH + positions).sort(stable=True)
        counts = sites.unique_consecutive(return_counts=True)[1]
        first_rows = order[counts.cumsum(0) - counts]
        columns = [column[first_rows] for column in (ops, edited.user_indices, positions, layout.total_lengths)]
        run_lengths, host_ops, base_indices, host_positions, host_lengths = (
            torch.stack([counts, *columns]).cpu().numpy()
        )
        bases: AnyHistories = edited.clean
        if host_ops[0] == INSERT:
            bases, base_indices = edited[first_rows], np.arange(len(first_rows))
            clean = self._planner.encode_with_cache(bases)
        starts = host_positions * self._encoder.causal
        suffix_lengths = host_lengths - starts

        core_count = min(torch.get_num_threads(), _MAX_CAPACITY_CORES) if items.is_cpu else 1

        def get_capacity(runs: np.ndarray) -> int:
            # The last block and a long prefix also count against the capacity, however short the suffix.
            row_size = suffix_lengths[runs].max() + _LAST_BLOCK_POSITIONS + starts[runs].max() // 32
            return _CAPACITY_FACTOR * core_count * self._planner.capacity // row_size

        # Where one position has more attacks than there are items, users share the projections of the whole catalog.
        layout_keys, item_count = host_positions * (1 + _MAX_INPUT_LENGTH) + host_lengths, self._network.item_count
        shared_projections: dict[int, list[Tensor]] = {}  # by the index of the position embedding
        is_wide = len(edited) >= _WIDE_TILE_WIDTH * len(run_lengths)
        max_width = _WIDE_TILE_WIDTH if is_wide else _TILE_WIDTH
        states = clean.states.new_empty(len(edited), clean.states.shape[1])
        for runs, offsets, widths in group_runs(run_lengths, suffix_lengths, get_capacity, max_width):
            max_suffix_length, max_prefix_length, max_length = (
                int(sizes[runs].max()) for sizes in (suffix_lengths, starts, host_lengths)
            )
            tile_bases, tile_starts, tile_positions, first_offsets, last_offsets = to_device(
                np.stack([base_indices[runs], starts[runs], host_positions[runs], offsets, offsets + widths - 1]),
                device,
            )
            # Short tiles repeat their last row.
            rows = order.take(
                (first_offsets[:, None] + torch.arange(int(widths[0]), device=device)).minimum(last_offsets[:, None])
            )
            inputs = self._network.build_input(bases[tile_bases], max_suffix_length, tile_starts)
            tiles = _Tiles(tile_bases, items[rows], inputs, tile_starts, tile_positions, max_prefix_length, max_length)
            positions = inputs.positions.gather(1, tiles.edit_offsets[:, None])
            is_common = is_wide and run_lengths[layout_keys == layout_keys[runs[0]]].sum() > item_count
            if is_common and len(distinct_positions := set(positions.flatten().tolist())) == 1:
                if (position := distinct_positions.pop()) not in shared_projections:
                    catalog = torch.arange(item_count, device=device)
                    shared_projections = {position: self._project_items(catalog, positions[0])}
                projections = [F.embedding(tiles.items, table) for table in shared_projections[position]]
            else:
                projections = self._project_items(tiles.items, positions)
            states.index_copy_(0, rows.flatten(), self._encode_tiles(tiles, projections, clean.memory))
        return states

    def _project_items(self, items: Tensor, positions: Tensor) -> list[Tensor]:
        return _project_inputs(self._first_block, self._encoder.add_positions(self._network.embed(items), positions))

    def _encode_tiles(self, tiles: _Tiles, projections: list[Tensor], memory: list[Tensor]) -> Tensor:
        encoder, block, tile_shape = self._encoder, self._second_block, tiles.items.shape
        x = self._apply_first_block(tiles, projections, memory[0])
        prefix_activations = memory[1][:, : tiles.max_prefix_length].index_select(0, tiles.base_indices)
        if encoder.causal and len(x) == 1:
            query, residual, value_key = _project_inputs(block, x[0])
            prefix_value_key = block.project_values_and_keys(prefix_activations)
            head_outputs = _attend_from_substitutes(block, query, value_key, prefix_value_key, tiles.is_past_prefix)
            return encoder.apply_head(block.apply_output_layers(residual, head_outputs)).flatten(0, 1)

        inputs = tiles.inputs.repeat_rows(tile_shape[1])
        prefix = (
            Prefix([prefix_activations], tiles.starts[:, None].expand(tile_shape)) if tiles.max_prefix_length else None
        )
        x = encoder.zero_padding(x.flatten(1, 2).transpose(0, 1), inputs)
        residual, head_outputs, _ = block.attend_last(x, inputs, encoder.get_ignored_mask(inputs), prefix)
        x = block.add_attention(residual, head_outputs).view(*tile_shape, -1)
        return encoder.apply_head(block.apply_position_layers(x, self._second_feed_forward)).flatten(0, 1)

    def _apply_first_block(self, tiles: _Tiles, projections: list[Tensor], memory: Tensor) -> Tensor:
        """Return the block's output [positions, tiles, substitutes, width]."""
        encoder, block, (query, residual, value_key) = self._encoder, self._first_block, projections
        base_value_key = memory[:, : tiles.max_length].index_select(0, tiles.base_indices)
        is_masked = torch.arange(tiles.max_length, device=memory.device) == tiles.edited_positions[:, None]
        if encoder.causal:
            prefix_value_key = base_value_key[:, : tiles.max_prefix_length]
            head_outputs = _attend_from_substitutes(block, query, value_key, prefix_value_key, tiles.is_past_prefix)
        else:
            is_masked |= encoder.get_ignored_mask(tiles.inputs)
            head_outputs = _attend_from_substitutes(block, query, value_key, base_value_key, is_masked)
        local_output = None
        if block.local is not None:
            local_columns = slice(block.attention_width, residual.shape[-1])
            local_output = _convolve_substitutes(
                block.local, tiles, base_value_key[..., local_columns], value_key[..., local_columns]
            )
            head_outputs = torch.cat([head_outputs, local_output[tiles.edit_index]], -1)
        edited_sum = block.add_attention(residual, head_outputs)
        if encoder.causal and tiles.inputs.tokens.shape[1] == 1:
            return block.apply_position_layers(edited_sum)[None]

        residual, head_outputs = self._attend_from_unedited(tiles, value_key, base_value_key, is_masked)
        if local_output is not None:
            head_outputs = torch.cat([head_outputs, local_output], -1)
        x = block.add_attention(residual, head_outputs)
        x[0 if encoder.causal else tiles.edit_index] = edited_sum
        return block.apply_position_layers(x, self._first_feed_forward)

    def _attend_from_unedited(
        self, tiles: _Tiles, value_key: Tensor, base_value_key: Tensor, is_masked: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the residuals and head outputs [positions, tiles, substitutes, n], except at the edited position.

        `value_key` is the substitutes'. `is_masked` [tiles, max_length] marks the base positions to ignore.
        """
        encoder, block, inputs = self._encoder, self._first_block, tiles.inputs
        (key, value), (base_keys, base_values) = map(block._split_keys_and_values, (value_key, base_value_key))
        x = encoder.add_positions(self._network.embed(inputs.tokens), inputs.positions)
        x = encoder.zero_padding(x, inputs)
        query, residual = block.project_queries(x, block.input_norm(x))
        query = block.split_heads(query) * block.head_size**-0.5
        is_masked = is_masked[:, None]
        if encoder.causal:
            offsets = torch.arange(tiles.max_length, device=x.device)
            is_masked = is_masked | ((offsets - tiles.starts[:, None])[:, None] > offsets[: x.shape[1], None])
        logits = (query @ base_keys.mT).add_(torch.where(is_masked, _MASKED_LOGIT, 0.0)[:, None])
        weights = logits.softmax(-1)
        log_normalizers = logits.amax(-1, True) - weights.amax(-1, True).log_()
        substitute_weights = (query @ key.mT).sub_(log_normalizers).sigmoid_()
        # On a CPU, three broadcasts of contiguous operands take half the time of torch.lerp.
        base_outputs = (weights @ base_values).permute(2, 0, 1, 3)[:, :, None].contiguous()
        head_outputs = value.transpose(1, 2).contiguous() - base_outputs
        head_outputs.mul_(substitute_weights.permute(2, 0, 3, 1)[..., None].contiguous()).add_(base_outputs)
        return residual.transpose(0, 1)[:, :, None], head_outputs.flatten(3)


def _project_inputs(block: Block, x: Tensor) -> list[Tensor]:
    """Return the queries, the residuals, and the concatenated values and keys."""
    source = block.input_norm(x)
    return [*block.project_queries(x, source), block.project_values_and_keys(source)]


def _attend_from_substitutes(
    block: Block, query: Tensor, value_key: Tensor, base_value_key: Tensor, is_masked: Tensor
) -> Tensor:
    """Return the head outputs [tiles, substitutes, n] of attending to itself and the unmasked base positions."""
    (key, value), (base_keys, base_values) = map(block._split_keys_and_values, (value_key, base_value_key))
    query = block.split_heads(query)
    # The substitutes are the innermost dimension, so that the softmax vectorizes over them.
    logits = (base_keys @ query.mT).add_(build_attention_bias(is_masked)[:, None, :, None])
    weights = torch.cat([logits, (key * query).sum(-1)[:, :, None]], 2).mul_(block.head_size**-0.5).softmax(2)
    head_outputs = (weights[:, :, :-1].mT @ base_values).addcmul_(weights[:, :, -1, :, None], value)
    return head_outputs.transpose(1, 2).flatten(2)


def _convolve_substitutes(heads: LocalHeads, tiles: _Tiles, clean_values: Tensor, substitute_values: Tensor) -> Tensor:
    """Return the local heads' output [positions, tiles, substitutes, n].

    The convolution is linear before the ReLU, so a substitute adds a delta to the positions within the kernel's radius.
    """
    radius, tile_indices = heads.radius, torch.arange(len(clean_values), device=clean_values.device)[:, None]
    edited_positions = tiles.edited_positions[:, None]
    deltas = linear(
        substitute_values - clean_values[tile_indices, edited_positions],
        heads.dense_weight.flip(1).transpose(0, 1).flatten(0, 1),
    )
    clean_output = F.pad(heads(clean_values, tiles.inputs, None), (0, 0, radius, radius))
    output = clean_output[:, None].repeat(1, substitute_values.shape[1], 1, 1)
    affected_positions = edited_positions + torch.arange(2 * radius + 1, device=clean_values.device)
    output[tile_indices, :, affected_positions] += deltas.unflatten(2, (-1, clean_values.shape[2])).transpose(1, 2)
    return output.relu_()[:, :, radius : radius + clean_values.shape[1]].permute(2, 0, 1, 3)
