"""One next-item training step: its batch of examples, and the loss terms that defenses combine.

Batches are planned on the host, to avoid GPU synchronization.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from seqaudit.models.encoder import EncoderInput
from seqaudit.models.histories import AnyHistories, Histories
from seqaudit.models.network import Network
from seqaudit.training.large_catalog import embed_tokens, has_large_catalog, sample_distinct_items
from seqaudit.training.split import Cooccurrence

_ITEMS_PER_BATCH = 2048
_MIN_BATCHES_PER_EPOCH = 16
_MASKED_FRACTION = 0.4
_RELATED_ITEM_COUNT = 2
# Unscaled cosines lie in [-1, 1], which is too narrow for a peaked softmax.
_COSINE_SCALE = 16.0
_TEACHER_LOSS_WEIGHT = 0.8


@dataclass(frozen=True)
class Examples:
    """A padded batch. `predicted` and `items` index its flattened positions."""

    inputs: EncoderInput
    predicted: Tensor
    labels: Tensor  # [predicted, n]: the true item, then any co-occurring items
    items: Tensor  # the positions that hold an item, not a mask or padding
    histories: Histories  # on the host: each row without its last label


def split_into_windows(sequences: Histories, network: Network) -> Histories:
    """Split each sequence, from its end, into rows of up to `network.window` input items plus the next item.

    Every item except a sequence's first is a label in exactly one row.
    """
    window_counts = (sequences.lengths - 2) // network.window + 1
    user_indices = torch.repeat_interleave(window_counts)
    window_indices = torch.arange(len(user_indices)) - (window_counts.cumsum(0) - window_counts)[user_indices]
    ends = sequences.lengths[user_indices] - window_indices * network.window
    lengths = ends.clamp(max=network.window + 1)
    return sequences[user_indices].keep_oldest(ends).keep_newest(lengths)


def bucket_by_length(lengths: Tensor, batch_size: int | None) -> list[Tensor]:
    """Return batches of row indices, bucketed by length and shuffled.

    Batches have about equal item counts, and `batch_size` rows on average. Their shapes recur, which avoids recompiling
    CPU kernels.
    """
    total_length = int(lengths.sum())
    capacity = (
        min(_ITEMS_PER_BATCH, total_length // _MIN_BATCHES_PER_EPOCH)
        if batch_size is None
        else batch_size * total_length // len(lengths)
    )
    shuffled = torch.randperm(len(lengths))
    remaining, buckets = shuffled[lengths[shuffled].argsort(descending=True, stable=True)], []
    while len(remaining):
        bucket, remaining = remaining.tensor_split([max(1, capacity // int(lengths[remaining[0]]))])
        buckets.append(bucket)
    return [buckets[index] for index in torch.randperm(len(buckets)).tolist()]


def build_examples(rows: Histories, network: Network, cooccurrence: Cooccurrence | None = None) -> Examples:
    """Build next-item examples for a causal encoder, or else masked-item examples that always mask the last item."""
    inputs = rows.keep_oldest(rows.lengths - 1)
    layout = network.compute_layout(inputs.lengths)
    encoder_input = network.build_input(inputs, int(layout.total_lengths.max()))
    columns = torch.arange(encoder_input.tokens.shape[1])
    labels = rows.gather_items((layout.window_start - layout.padding)[:, None] + columns + network.encoder.causal)
    tokens, predicted = encoder_input.tokens, ~(encoder_input.is_past_end | encoder_input.is_padding)
    if not network.encoder.causal:
        sort_keys = (
            (torch.rand(tokens.shape) + (columns == encoder_input.last[:, None])).masked_fill_(~predicted, -1).flatten()
        )
        masked_count = len(rows) + int(_MASKED_FRACTION * len(rows) * int(layout.window_lengths.max()))
        is_masked = torch.zeros_like(sort_keys, dtype=torch.bool).scatter_(
            0, sort_keys.topk(masked_count, sorted=False).indices, True
        )
        predicted &= is_masked.view_as(predicted)
        tokens = tokens.masked_fill(predicted, network.mask_token)
    is_item = (tokens < network.item_count) & ~encoder_input.is_past_end
    labels = labels[predicted][:, None]
    if cooccurrence:
        labels = torch.cat([labels, cooccurrence.sample_related(labels.expand(-1, _RELATED_ITEM_COUNT))], 1)

    device = network.tokens.device
    predicted, labels, item_positions = (
        tensor.to(device, non_blocking=True)
        for tensor in (predicted.flatten().nonzero()[:, 0], labels, is_item.flatten().nonzero()[:, 0])
    )
    return Examples(replace(encoder_input, tokens=tokens).to(device), predicted, labels, item_positions, inputs)


def sample_candidates(network: Network, negatives: int | None) -> Tensor:
    """Return the softmax candidates of a batch: `negatives` random items, or all items if it is None."""
    item_count, device = network.item_count, network.tokens.device
    if negatives is None or negatives >= item_count:
        return torch.arange(item_count, device=device)
    return sample_distinct_items(item_count, negatives, device)


class Step:
    """The forward pass and loss of one batch. `smoothing` is the loss weight of the co-occurring items."""

    def __init__(self, network: Network, examples: Examples, candidate_items: Tensor, smoothing: float = 0.0) -> None:
        self.network, self.examples, self.candidate_items, self._smoothing = (
            network,
            examples,
            candidate_items,
            smoothing,
        )
        self.inputs = embed_tokens(network, examples.inputs.tokens.flatten())  # [positions, width]
        # A label uses its own column if it is among candidate_items, and column 0 otherwise.
        columns = torch.arange(len(candidate_items), device=candidate_items.device)
        self._label_columns = candidate_items.new_zeros(network.item_count).scatter_(0, candidate_items, columns)[
            examples.labels[:, :1]
        ]
        items = torch.cat([candidate_items, examples.labels.flatten()])
        vectors = get_output_vectors(network, items, is_sparse=has_large_catalog(network))
        self.candidates, label_vectors = vectors.split([len(candidate_items), examples.labels.numel()])
        self._label_vectors = label_vectors.unflatten(0, examples.labels.shape)

    def compute_states(self, inputs: Tensor) -> Tensor:
        """Encode flattened input embeddings as [predicted, n] states. Their products with `candidates` are scores."""
        encoder_input = self.examples.inputs
        states, _ = self.network.encoder(
            inputs.view(*encoder_input.tokens.shape, -1), encoder_input, all_positions=True
        )
        return append_bias_column(self.network, states.flatten(0, 1).index_select(0, self.examples.predicted))

    def compute_logits(self, states: Tensor) -> Tensor:
        """Return [predicted, candidates] logits."""
        return (states @ self.candidates.T).scatter_(
            1, self._label_columns, (self._label_vectors[:, 0] * states).sum(1, True)
        )

    def compute_state_loss(self, states: Tensor, teacher_probabilities: Tensor | None = None) -> Tensor:
        """Return the cross-entropy, mixed with a distillation term if `teacher_probabilities` is given."""
        log_probabilities = self.compute_logits(states).log_softmax(1)
        losses = -log_probabilities.gather(1, self._label_columns)
        loss = losses.mean()
        if teacher_probabilities is not None:
            loss = loss.lerp(-(teacher_probabilities * log_probabilities).sum(1).mean(), _TEACHER_LOSS_WEIGHT)
        if self._smoothing:
            # Each co-occurring item is scored against the same candidates as the label.
            scores = (self._label_vectors * states[:, None]).sum(2)
            loss = loss.lerp(F.softplus(losses + scores[:, :1] - scores[:, 1:]).mean(), self._smoothing)
        return loss

    def compute_loss(self, inputs: Tensor) -> Tensor:
        return self.compute_state_loss(self.compute_states(inputs))

    def sample_item_positions(self, fraction: float) -> Tensor:
        """Sample `fraction` of the positions that hold an item."""
        items = self.examples.items
        return items[torch.randperm(len(items), device=items.device)[: round(fraction * len(items))]]

    def gather_items(self, positions: Tensor) -> Tensor:
        return self.examples.inputs.tokens.flatten()[positions]


def encode_histories(network: Network, histories: AnyHistories) -> Tensor:
    """Return the differentiable states [rows, n] that inference computes for `histories`, which are on the host."""
    length = int(network.compute_layout(histories.lengths).total_lengths.max())
    encoder_input = network.build_input(histories, length).to(network.tokens.device)
    states, _ = network.encoder(embed_tokens(network, encoder_input.tokens), encoder_input)
    return append_bias_column(network, states[:, 0])


def get_output_vectors(network: Network, items: Tensor, *, is_sparse: bool = False) -> Tensor:
    """Return vectors whose products with `append_bias_column` states are logits. A score bias is an extra column.

    With `is_sparse`, the table's gradient is sparse.
    """
    table = network.tokens if network.output_table is None else network.output_table
    vectors = F.embedding(items, table, sparse=is_sparse)
    if network.cosine_scores:
        vectors = F.normalize(vectors, dim=-1) * _COSINE_SCALE
    return vectors if network.score_bias is None else torch.cat([vectors, network.score_bias[items][..., None]], -1)


def append_bias_column(network: Network, states: Tensor) -> Tensor:
    return states if network.score_bias is None else F.pad(states, (0, 1), value=1.0)
