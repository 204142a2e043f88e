"""Forward passes over edited histories that reuse the activations of the clean history's prefix."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from seqaudit.models.chunking import (
    build_tiles,
    count_fitting_rows,
    group_by_size,
    scale_chunk_size,
    to_device,
)
from seqaudit.models.encoder import EncoderInput, Prefix
from seqaudit.models.histories import AnyHistories, EditedHistories
from seqaudit.models.network import InputLayout, Network
from seqaudit.models.recommender import EncodedHistories

_CHUNK_ELEMENTS = 4096 * 64  # positions times width
_TILE_POSITIONS = 24
_MIN_PREFIX_POSITIONS = 128  # up to this total, a full pass is cheaper than setting up a prefix


@dataclass(frozen=True)
class ForwardPass:
    """One encoder call for `rows` of a batch, covering each row's input from position `start` on."""

    rows: Tensor | slice  # a slice if the pass covers all rows, in order
    inputs: EncoderInput
    start: Tensor | int = 0
    prefix: Prefix | None = None


class PassPlanner:
    def __init__(self, network: Network) -> None:
        self._network, self._device = network, network.tokens.device
        self.capacity = scale_chunk_size(max(512, _CHUNK_ELEMENTS // network.settings.width), self._device)

    def plan_full_passes(self, histories: AnyHistories, layout: InputLayout | None = None) -> Iterator[ForwardPass]:
        layout = layout or self._network.compute_layout(histories.lengths)
        total_lengths = layout.host_total_lengths
        max_length = int(total_lengths.max(initial=0))
        if len(total_lengths) == 1 or 0 < len(total_lengths) * max_length <= _MIN_PREFIX_POSITIONS:
            is_dense = bool(total_lengths.min() == max_length)
            yield ForwardPass(slice(None), self._network.build_input(histories, max_length, 0, layout, is_dense))
            return
        for group, max_length in group_by_size(total_lengths, self.capacity):
            rows = to_device(group, self._device)
            yield ForwardPass(rows, self._network.build_input(histories[rows], max_length))

    @torch.inference_mode()
    def encode_with_cache(self, histories: AnyHistories) -> EncodedHistories:
        """Return the states, and the cached activations from which edited histories are encoded."""
        network = self._network
        states = network.tokens.new_empty(len(histories), network.settings.width)
        memory: list[Tensor] = []
        for forward_pass in self.plan_full_passes(histories):
            pass_states, activations = network.encoder(network.embed(forward_pass.inputs.tokens), forward_pass.inputs)
            if isinstance(forward_pass.rows, slice):
                return EncodedHistories(pass_states[:, 0], activations)
            states[forward_pass.rows] = pass_states[:, 0]
            # The first pass holds the longest rows.
            memory = memory or [
                activation.new_zeros(len(histories), *activation.shape[1:]) for activation in activations
            ]
            for buffer, activation in zip(memory, activations, strict=True):
                buffer[forward_pass.rows, : activation.shape[1]] = activation
        return EncodedHistories(states, memory)

    def find_first_changes(self, edited: EditedHistories) -> Tensor:
        """Return each row's first input position whose activations differ from those of the clean history."""
        if not self._network.encoder.causal:
            return torch.zeros_like(edited.user_indices)
        layout = self._network.compute_layout(edited.lengths)
        # The output is read at the last position, which is therefore always computed.
        return torch.minimum(
            layout.padding + (edited.first_change - layout.window_start).clamp(min=0), layout.total_lengths - 1
        )

    def plan_suffix_passes(
        self, edited: EditedHistories, clean: EncodedHistories, max_starts: Tensor | None = None
    ) -> Iterator[ForwardPass]:
        """Yield passes that begin at each row's first changed position, or at `max_starts` [rows] if earlier."""
        edited_layout = self._network.compute_layout(edited.lengths)
        starts = None
        if edited_layout.host_total_lengths.sum() > _MIN_PREFIX_POSITIONS:
            starts = self.find_first_changes(edited)
            starts = starts if max_starts is None else starts.minimum(max_starts)
        if starts is None or not starts.any():
            yield from self.plan_full_passes(edited, edited_layout)
            return
        clean_layout = self._network.compute_layout(edited.clean_rows.lengths)
        is_shifted = clean_layout.window_start != edited_layout.window_start
        is_shifted |= clean_layout.padding != edited_layout.padding
        if self._network.positions != "items":
            is_shifted |= clean_layout.window_lengths != edited_layout.window_lengths
        (shifted_rows,) = is_shifted.nonzero(as_tuple=True)
        if len(shifted_rows):
            yield from self._plan_tiled_passes(
                edited, shifted_rows, starts, *self._encode_shared_bases(edited[shifted_rows])
            )
        (rows,) = (~is_shifted).nonzero(as_tuple=True)
        yield from self._plan_tiled_passes(edited, rows, starts, edited.user_indices[rows], clean.memory)

    def _encode_shared_bases(self, edited: EditedHistories) -> tuple[Tensor, list[Tensor]]:
        """Return each row's base index and the bases' cached activations, for rows whose window has shifted.

        The shift invalidates the clean prefix. But a user's attacks of equal length share a prefix with the one whose
        first edit is latest, so that one is encoded as their base.
        """
        key_stride = int(edited.lengths.max()) + 1
        group_keys, base_indices = (edited.user_indices * key_stride + edited.lengths).unique(return_inverse=True)
        sort_keys = edited.first_change * len(edited) + torch.arange(len(edited), device=self._device)
        base_rows = torch.zeros_like(group_keys).scatter_reduce_(0, base_indices, sort_keys, "amax") % len(edited)
        return base_indices, self.encode_with_cache(edited[base_rows]).memory

    def _plan_tiled_passes(
        self, edited: EditedHistories, rows: Tensor, starts: Tensor, base_indices: Tensor, memory: list[Tensor]
    ) -> Iterator[ForwardPass]:
        suffix_lengths = self._network.compute_layout(edited.lengths[rows]).total_lengths - starts[rows]
        plan = torch.stack([rows, suffix_lengths, starts[rows], base_indices]).cpu().numpy()
        plan = plan[:, np.argsort(plan[3] - plan[1] * len(memory[0]), kind="stable")]
        while plan.size:
            host_rows, host_lengths, host_starts, host_bases = plan
            max_suffix_length = int(host_lengths[0])
            # A long prefix also counts against the capacity, however short the suffix.
            row_count = count_fitting_rows(host_lengths, self.capacity, memory[0].shape[1] // 16)
            max_prefix_length = int(host_starts[:row_count].max())
            max_tile_width = (
                min(row_count, max(_TILE_POSITIONS, max_prefix_length // 2) // max_suffix_length)
                if max_prefix_length
                else 1
            )
            tiles = build_tiles(host_bases[:row_count], max_tile_width)
            tiles = tiles[: max(1, self.capacity // max_suffix_length // tiles.shape[1])]
            plan = plan[:, tiles[-1, -1] + 1 :]

            tile_rows = to_device(host_rows[tiles].ravel(), self._device)
            tile_starts = to_device(host_starts[tiles], self._device)
            tile_bases = to_device(host_bases[tiles[:, 0]], self._device)
            prefix = None
            if max_prefix_length:
                prefix_memory = [activation[:, :max_prefix_length].index_select(0, tile_bases) for activation in memory]
                prefix = Prefix(prefix_memory, tile_starts)
            inputs = self._network.build_input(edited[tile_rows], max_suffix_length, tile_starts.flatten())
            yield ForwardPass(tile_rows, inputs, tile_starts.view(-1, 1), prefix)
