"""A ReLU feed-forward network for groups of similar rows, which computes only the neurons that can be active.

Trained networks activate a few percent of their neurons, and the substitutes for one item change the other positions
only slightly. By the Cauchy-Schwarz inequality, a neuron that is inactive at a group's mean stays inactive within a
radius of -preactivation / norm(weights). The result therefore equals the dense one, up to rounding.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqaudit.models.layers import linear
from seqaudit.models.transformer import Block

_NEURON_FRACTIONS = 1 / 16, 1 / 8, 1 / 4  # the candidate fractions of the hidden width to compute
_SPARSE_COST_FACTOR = 2  # the time of a selected neuron, relative to a dense one
_MIN_GROUP_ROWS, _MIN_ROWS = 4, 512  # fewer do not amortize the selection of neurons


class SparseFeedForward:
    def __init__(self, block: Block) -> None:
        self._block, expand, contract, hidden_width = block, block.expand, block.contract, block.expand.out_features
        self._neuron_counts = np.array([int(hidden_width * fraction) for fraction in _NEURON_FRACTIONS]).clip(min=1)
        self._neuron_indices = np.arange(hidden_width, dtype=np.int32)
        self._index_mask = (1 << (hidden_width - 1).bit_length()) - 1
        bias = expand.weight.new_zeros(hidden_width) if expand.bias is None else expand.bias
        scales = -1 / expand.weight.norm(dim=1).clamp(min=1e-20)
        self._radius_weight, self._radius_bias = expand.weight * scales[:, None], bias * scales
        # An extra neuron, whose activation is always 1, adds the output bias.
        output_bias = expand.weight.new_zeros(expand.in_features) if contract.bias is None else contract.bias
        self._input_vectors, self._bias = F.pad(expand.weight, (0, 0, 0, 1)), F.pad(bias, (0, 1), value=1)
        self._output_vectors = torch.cat([contract.weight.T, output_bias[None]])

    @staticmethod
    def supports(block: Block) -> bool:
        """A GPU computes the dense product faster than it selects neurons."""
        is_relu = block.expand.activation == "relu" and block.expand_linear is None and block.feed_forward_gate is None
        return is_relu and block.expand.weight.is_cpu

    def __call__(self, x: Tensor) -> Tensor:
        """Return `block.add_feed_forward(x)`, and overwrite `x` [..., rows of a group, width]."""
        block, groups = self._block, x.flatten(0, -3).contiguous()
        if groups.shape[1] < _MIN_GROUP_ROWS or len(groups) * groups.shape[1] < _MIN_ROWS:
            return block.add_feed_forward(x)
        inputs, rows = block.feed_forward_input_norm(groups), groups.flatten(0, 1)
        neurons, dense_rows = self._select_neurons(inputs)
        if neurons is None:
            return block.add_feed_forward(x)
        dense_output = block.add_feed_forward(rows.index_select(0, dense_rows))
        hidden = (inputs @ F.embedding(neurons, self._input_vectors).mT).add_(self._bias.take(neurons)[:, None])
        groups.baddbmm_(hidden.relu_(), F.embedding(neurons, self._output_vectors))
        return rows.index_copy_(0, dense_rows, dense_output).view_as(x)

    def _select_neurons(self, groups: Tensor) -> tuple[Tensor | None, Tensor]:
        """Return each group's neurons, or None if the dense product is cheaper, and the rows that need all neurons."""
        centers = groups.mean(1)
        distances = torch.linalg.vector_norm(groups - centers[:, None], dim=2).numpy()
        # Non-negative floats sort as their bits do. Storing the neuron in the low bits is much faster than argsort,
        # and only rounds the radius down.
        keys = linear(centers, self._radius_weight, self._radius_bias, "relu").numpy().view(np.int32)
        keys &= np.iinfo(np.int32).max - self._index_mask
        keys |= self._neuron_indices
        keys.sort()
        # No omitted neuron is active within these radii. A row with NaN fails the comparison.
        radii = (keys[:, self._neuron_counts - 1] & ~self._index_mask).view(np.float32)
        is_covered = distances < radii.T[..., None]
        dense_fractions = 1 - np.array([np.count_nonzero(mask) for mask in is_covered]) / distances.size
        costs = _SPARSE_COST_FACTOR * self._neuron_counts / keys.shape[1] + dense_fractions
        choice = costs.argmin()
        neurons = torch.from_numpy(keys[:, : self._neuron_counts[choice]] & np.int64(self._index_mask))
        neurons[:, -1] = keys.shape[1]
        return neurons if costs[choice] < 1 else None, torch.from_numpy(np.flatnonzero(~is_covered[choice]))
