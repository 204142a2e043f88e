"""The Recommender backed by a Network."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqaudit.core.records import ModelSummary
from seqaudit.models.forward_passes import ForwardPass, PassPlanner
from seqaudit.models.histories import AnyHistories, EditedHistories, Histories
from seqaudit.models.item_map import ItemMap
from seqaudit.models.item_table import ItemBlock, ItemTable
from seqaudit.models.network import Network
from seqaudit.models.recommender import EncodedHistories, Recommender, compute_directional_gradients
from seqaudit.models.substitution_passes import SubstitutionEncoder
from seqaudit.models.transformer import Transformer

_MIN_TILED_ATTACKS = 256  # fewer do not amortize the planning of tiles


class SupportsRounding(Protocol):
    """The part of a checkpoint's source layout that a model uses."""

    def round_weights(self, network: Network) -> Network:
        """Return `network` with its weights rounded to the source library's dtypes."""


class NetworkRecommender(Recommender):
    has_gradients = True
    is_thread_safe = True
    has_linear_scores = True

    def __init__(
        self, network: Network, items: ItemMap, summary: ModelSummary, source_layout: SupportsRounding | None = None
    ) -> None:
        self.source_layout = source_layout  # the tensor layout of the library that it was imported from
        self.network = network.eval().requires_grad_(False)
        super().__init__(items, summary, network.tokens[: len(items)])
        self.uses_timestamps = network.uses_timestamps
        if network.output_table is None:
            self._output_table = self.unit_table if network.cosine_scores else self.table
        else:
            self._output_table = ItemTable(network.output_table)
        if network.score_bias is not None:
            self._output_table = ItemTable(self._output_table.vectors, network.score_bias)
        self._planner, encoder = PassPlanner(network), network.encoder
        self._substitution_encoder = None
        if isinstance(encoder, Transformer) and encoder.supports_fast_paths and len(encoder.blocks) == 2:
            self._substitution_encoder = SubstitutionEncoder(network, encoder, self._planner)

    def with_network(self, network: Network, summary: ModelSummary) -> "NetworkRecommender":
        """Return a model with the same items and source layout, and `network` rounded to the source's dtypes."""
        return NetworkRecommender(
            self.source_layout.round_weights(network) if self.source_layout else network,
            self.items,
            summary,
            self.source_layout,
        )

    @property
    def output_table(self) -> ItemTable:
        return self._output_table

    def get_window_lengths[Lengths: (Tensor, np.ndarray)](self, lengths: Lengths) -> Lengths:
        return self.network.compute_window_lengths(lengths)

    @torch.inference_mode()
    def encode(self, histories: AnyHistories) -> Tensor:
        return self._run_passes(len(histories), self._planner.plan_full_passes(histories))

    def encode_with_cache(self, histories: Histories) -> EncodedHistories:
        uses_cache = self.network.encoder.causal or self._substitution_encoder is not None
        return self._planner.encode_with_cache(histories) if uses_cache else super().encode_with_cache(histories)

    @torch.inference_mode(False)
    def encode_with_graph(self, histories: Histories) -> EncodedHistories:
        if len(histories) > 1:  # a batch's graph would use several times the memory of its cached activations
            return self.encode_with_cache(histories)
        x, states, memory = self._run_pass_with_graph(next(self._planner.plan_full_passes(histories)))
        return EncodedHistories(states.detach(), [activation.detach() for activation in memory], (x, states))

    @torch.inference_mode()
    def encode_edited(self, edited: EditedHistories, clean: EncodedHistories) -> Tensor:
        if self._substitution_encoder is None or len(edited) < _MIN_TILED_ATTACKS or not edited.edits.shape[1]:
            return self._encode_suffixes(edited, clean)
        row_groups = self._substitution_encoder.select_supported(edited)
        if not row_groups:
            return self._encode_suffixes(edited, clean)
        if len(row_groups[0]) == len(edited):
            return self._substitution_encoder.encode(edited, clean)
        states = clean.states.new_empty(len(edited), clean.states.shape[1])
        is_remaining = torch.ones_like(edited.user_indices, dtype=torch.bool)
        for rows in row_groups:
            states[rows] = self._substitution_encoder.encode(edited[rows], clean)
            is_remaining.index_fill_(0, rows, False)
        if len(rows := is_remaining.nonzero()[:, 0]):
            states[rows] = self._encode_suffixes(edited[rows], clean)
        return states

    def compute_scores(self, states: Tensor) -> Tensor:
        return self._output_table.multiply_all(states)

    @property
    def block_rows(self) -> int:
        return self._output_table.block_rows

    def score_blocks(self, states: Tensor, items: Tensor) -> tuple[Tensor, Iterable[ItemBlock]]:
        if not self._output_table.is_blocked:
            return super().score_blocks(states, items)
        return self._output_table.multiply_items_and_blocks(states, items)

    def score_items(self, states: Tensor, items: Tensor) -> Tensor:
        return self._output_table.multiply_items(states, items)

    def compute_state_gradient(self, weights: Tensor, items: Tensor | None = None) -> Tensor:
        if items is None:
            return weights @ self._output_table.vectors
        return F.embedding_bag(items, self._output_table.vectors, per_sample_weights=weights, mode="sum")

    @torch.inference_mode(False)
    def compute_input_gradients(
        self, edited: EditedHistories, clean: EncodedHistories, directions: Tensor, end_offsets: Tensor
    ) -> Tensor:
        layout = self.network.compute_layout(edited.lengths)
        positions = layout.padding[:, None] + (layout.window_lengths[:, None] - 1 - end_offsets.clamp(min=0)).clamp(
            min=0
        )
        if clean.graph is not None and len(edited) == 1 and not edited.edits.shape[1]:
            x, states = clean.graph
            return compute_directional_gradients(states, x, directions, positions)
        gradients = self.embeddings.new_empty(*directions.shape[:2], end_offsets.shape[1], self.embeddings.shape[1])
        for forward_pass in self._planner.plan_suffix_passes(edited, clean, positions.amin(1)):
            x, states, _ = self._run_pass_with_graph(forward_pass)
            gradients[forward_pass.rows] = compute_directional_gradients(
                states, x, directions[forward_pass.rows], positions[forward_pass.rows] - forward_pass.start
            )
        return gradients

    def estimate_flops(self, edited: EditedHistories) -> Tensor:
        total_lengths = self.network.compute_layout(edited.lengths).total_lengths
        return self.network.encoder.estimate_flops(
            total_lengths - self._planner.find_first_changes(edited), total_lengths
        )

    def _encode_suffixes(self, edited: EditedHistories, clean: EncodedHistories) -> Tensor:
        return self._run_passes(len(edited), self._planner.plan_suffix_passes(edited, clean))

    @torch.enable_grad()
    def _run_pass_with_graph(self, forward_pass: ForwardPass) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the input embeddings, the states and the activations."""
        x = self.network.embed(forward_pass.inputs.tokens).requires_grad_()
        states, activations = self.network.encoder(x, forward_pass.inputs, forward_pass.prefix)
        return x, states[:, 0], activations

    def _run_passes(self, row_count: int, passes: Iterator[ForwardPass]) -> Tensor:
        states = self.embeddings.new_empty(row_count, self.embeddings.shape[1])
        for forward_pass in passes:
            pass_states = self.network.encoder.encode_tokens(
                self.network.tokens, forward_pass.inputs, forward_pass.prefix
            )
            if isinstance(forward_pass.rows, slice):
                return pass_states[:, 0]
            states[forward_pass.rows] = pass_states[:, 0]
        return states
