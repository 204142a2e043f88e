"""Adversarial training with mixed representations.

Implements equations 9 and 10 of "Defending Substitution-Based Profile Pollution Attacks". A mixture has one weight per
item, but is determined by its initial item and ASCENT_STEPS gradient updates. Only those are stored, and the weights
are recomputed in chunks on demand. For a large catalog, a random sample approximates the items outside the batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seqaudit.models.chunking import scale_chunk_size
from seqaudit.models.network import Network
from seqaudit.training.defenses.base import BaseDefense
from seqaudit.training.large_catalog import embed_tokens, has_large_catalog, sample_distinct_items
from seqaudit.training.step import Step

PERTURBED_FRACTION = 0.5
ASCENT_STEPS = 3
_SAMPLE_SIZE = 8192
_WEIGHTS_PER_CHUNK = 400_000
_MIN_CHUNK_SIZE = 16


class AdvTrain(BaseDefense):
    def __init__(self, step_size: float) -> None:
        self._step_size = step_size

    def compute_loss(self, step: Step) -> Tensor:
        return (
            step.compute_loss(step.inputs)
            + step.compute_loss(self.perturb_inputs(step, step.sample_item_positions(PERTURBED_FRACTION)))
        ) / 2

    def perturb_inputs(self, step: Step, positions: Tensor) -> Tensor:
        """Return `step.inputs` with adversarial mixtures at `positions`."""
        weighted_table, mixtures = _initialize_mixtures(step.network, step.gather_items(positions))
        clean = step.inputs.detach()
        gram, mixed = mixtures.weighted_table.T @ mixtures.table, clean[positions]
        for _ in range(ASCENT_STEPS):
            (gradient,) = torch.autograd.grad(
                step.compute_loss(clean.index_copy(0, positions, mixed.requires_grad_())), mixed
            )
            # The gradient of a mixture's weights is table @ gradient. The Gram matrix gives its norm without a pass
            # over the table.
            gradient = torch.nn.functional.normalize(gradient, dim=1, eps=1e-30)
            norms = ((gradient @ gram) * gradient).sum(1, True).clamp(min=1e-30).sqrt()
            mixtures.updates.append(gradient * (self._step_size / norms))
            mixed = mixtures.compute_embeddings()
        return step.inputs.index_copy(0, positions, _MixedEmbeddings.apply(weighted_table, mixed, mixtures))


@dataclass(frozen=True)
class _Mixtures:
    table: Tensor
    row_weights: Tensor | None  # the number of items that each table row represents; None means 1
    weighted_table: Tensor  # table * row_weights
    items: Tensor  # the table row of each mixture's initial item
    updates: list[Tensor]  # one [mixtures, width] tensor per ascent step

    def iterate_weight_chunks(self) -> Iterator[tuple[slice, Tensor]]:
        chunk_size = max(_MIN_CHUNK_SIZE, scale_chunk_size(_WEIGHTS_PER_CHUNK, self.table.device) // len(self.table))
        for start in range(0, len(self.items), chunk_size):
            rows = slice(start, start + chunk_size)
            items = self.items[rows, None]
            weights = self.table.new_zeros(len(items), len(self.table)).scatter_(1, items, 1.0)
            for update in self.updates:
                weights.addmm_(update[rows], self.table.T).clamp_(0, 1)
                totals = weights.sum(1, True) if self.row_weights is None else weights @ self.row_weights
                weights.div_(totals.clamp_(min=1e-30))
            yield rows, weights

    def compute_embeddings(self) -> Tensor:
        mixed = torch.empty_like(self.updates[0])
        for rows, weights in self.iterate_weight_chunks():
            torch.mm(weights, self.weighted_table, out=mixed[rows])
        return mixed


def _initialize_mixtures(network: Network, items: Tensor) -> tuple[Tensor, _Mixtures]:
    """Return the differentiable weighted table, and one-hot mixtures of `items`."""
    if not has_large_catalog(network):
        table = network.tokens[: network.item_count]
        return table, _Mixtures(table.detach(), None, table.detach(), items, [])
    sample = sample_distinct_items(network.item_count, _SAMPLE_SIZE, items.device)
    table = embed_tokens(network, torch.cat([items, sample]))
    row_weights = table.new_ones(len(table), 1)
    row_weights[len(items) :] = network.item_count / len(sample)
    weighted_table, rows = table * row_weights, torch.arange(len(items), device=items.device)
    return weighted_table, _Mixtures(table.detach(), row_weights, weighted_table.detach(), rows, [])


class _MixedEmbeddings(torch.autograd.Function):
    """Return `mixed`, and backpropagate as if it were constant mixture weights @ `table`."""

    @staticmethod
    def forward(context: Any, table: Tensor, mixed: Tensor, mixtures: _Mixtures) -> Tensor:
        context.mixtures = mixtures
        return mixed.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        table_gradient = torch.zeros_like(context.mixtures.table)
        for rows, weights in context.mixtures.iterate_weight_chunks():
            table_gradient.addmm_(weights.T, gradients[0][rows])
        return table_gradient, None, None
