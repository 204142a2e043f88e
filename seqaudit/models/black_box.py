"""Recommenders of any architecture, as a function from histories to scores, such as torch modules and ONNX graphs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqaudit.core.errors import InputError
from seqaudit.core.records import ModelSummary
from seqaudit.core.validation import Id, Spec
from seqaudit.models.chunking import scale_chunk_size
from seqaudit.models.devices import disable_cudnn, disable_jit_kernels, full_precision
from seqaudit.models.histories import AnyHistories, EditedHistories, Histories
from seqaudit.models.item_map import ItemMap
from seqaudit.models.recommender import EncodedHistories, Recommender, compute_directional_gradients, hash_weights
from seqaudit.models.signature import Signature, get_item_range

if TYPE_CHECKING:
    from seqaudit.models.onnx_graph import OnnxGraph

_CHUNK_POSITIONS = 4096
# The approximate cost of copying one score.
_FLOPS_PER_SCORE = 50
_PROBE_TIMESTAMP = 1_700_000_000


class BlackBoxRecommender(Recommender):
    """A model whose encoder is not accessible. The state of a history is its vector of item scores."""

    can_mask_items = True
    forward_flops: float  # per row

    def __init__(self, items: ItemMap, summary: ModelSummary, embeddings: Tensor, uses_timestamps: bool) -> None:
        super().__init__(items, summary, embeddings)
        self.uses_timestamps = uses_timestamps
        if len(items) < 2:
            raise InputError("the model has fewer than 2 items")

    @property
    def state_width(self) -> int:
        return len(self.items)

    def compute_scores(self, states: Tensor) -> Tensor:
        return states.clone()

    def score_items(self, states: Tensor, items: Tensor) -> Tensor:
        return states.transpose(1, 2).take_along_dim(items[..., None], 1)

    def score_rows(self, states: Tensor, rows: Tensor, items: Tensor) -> Tensor:
        return states[rows[..., None], items[:, None]].mT.contiguous()

    def estimate_flops(self, edited: EditedHistories) -> Tensor:
        flops_per_row = int(self.forward_flops) + _FLOPS_PER_SCORE * len(self.items)
        return torch.full((len(edited),), flops_per_row, device=self.device)

    def create_probe_histories(self) -> Histories:
        """Return short and full-length histories that contain the first and the last item index."""
        item_count = len(self.items)
        rows = [[item_count - 1], [1, 0], [position % item_count for position in range(self.summary.window)]]
        if not self.uses_timestamps:
            return Histories.from_rows(rows, self.device)
        timestamps = [range(_PROBE_TIMESTAMP - len(row), _PROBE_TIMESTAMP) for row in rows]
        return Histories.from_rows(rows, self.device, timestamps, [_PROBE_TIMESTAMP] * len(rows))

    def require_deterministic(self) -> None:
        """Raise InputError unless the scores are finite or -inf, and independent of the call and the batch."""
        histories = self.create_probe_histories()
        batched_scores = self.encode(histories)
        unbatched_scores = torch.cat([self.encode(histories[row : row + 1]) for row in range(len(histories))])
        finite_scores = batched_scores[batched_scores != -torch.inf]
        if not ((len(finite_scores) or self.top_k) and finite_scores.isfinite().all()):
            raise InputError(
                "the model returns NaN or infinite scores. "
                "Return finite scores, and -inf only for an item that is not a candidate"
            )
        tolerance = 0 if self.top_k else 1e-3 * float(finite_scores.abs().max())
        if not torch.allclose(batched_scores, unbatched_scores, rtol=0, atol=tolerance):
            raise InputError(
                "the model's scores change between calls or with the batch. "
                "Disable dropout and sampling, and use float32"
            )


class PaddedRecommender(BlackBoxRecommender):
    """A black-box model that accepts padded token ids, as its `signature` describes."""

    def __init__(self, items: ItemMap, summary: ModelSummary, embeddings: Tensor, signature: Signature) -> None:
        super().__init__(items, summary, embeddings, signature.takes_timestamps)
        self.signature = signature
        if 0 <= signature.padding_index - signature.first_item < len(items):
            raise InputError(f"padding_index {signature.padding_index} is also an item's index: check first_item")

    @abstractmethod
    def forward(self, *inputs: Tensor) -> Tensor:
        """Return the raw output for ids [rows, max_len], and the other inputs that `signature` enables."""

    def build_inputs(self, histories: AnyHistories) -> list[Tensor]:
        signature, window_lengths = self.signature, self.get_window_lengths(histories.lengths)
        window_positions = torch.arange(signature.max_len, device=self.device).expand(len(window_lengths), -1)
        if signature.padding == "left":
            window_positions = window_positions - (signature.max_len - window_lengths)[:, None]
        positions = window_positions + (histories.lengths - window_lengths)[:, None]
        is_padding = (window_positions < 0) | (window_positions >= window_lengths[:, None])
        ids = (histories.gather_items(positions) + signature.first_item).masked_fill_(
            is_padding, signature.padding_index
        )
        inputs = [ids, window_lengths] if signature.takes_lengths else [ids]
        if signature.takes_timestamps:
            inputs.append(histories.gather_timestamps(positions).masked_fill(is_padding, 0))
            inputs.append(histories.gather_timestamps(histories.lengths[:, None])[:, 0])
        return inputs

    def compute_item_scores(self, inputs: list[Tensor]) -> Tensor:
        output = self.forward(*inputs)
        if not (isinstance(output, Tensor) and output.is_floating_point() and output.shape[:-1] == (len(inputs[0]),)):
            raise InputError("the model must return one floating-point tensor of scores, [rows, items]")
        return output[:, get_item_range("scores", output.shape[1], len(self.items), self.signature.first_item)].float()

    def split_rows(self, row_count: int) -> Iterator[slice]:
        chunk_size = max(1, scale_chunk_size(_CHUNK_POSITIONS, self.device) // self.signature.max_len)
        return (slice(start, start + chunk_size) for start in range(0, row_count, chunk_size))

    @torch.no_grad()
    def encode(self, histories: AnyHistories) -> Tensor:
        states = torch.empty(len(histories), len(self.items), device=self.device)
        for rows in self.split_rows(len(histories)):
            states[rows] = self.compute_item_scores(self.build_inputs(histories[rows]))
        return states


class _ItemIds(Spec):
    items: list[Id]


class ModuleRecommender(PaddedRecommender):
    has_gradients = True

    def __init__(
        self, module: nn.Module, embedding: nn.Embedding, items: ItemMap, summary: ModelSummary, signature: Signature
    ) -> None:
        if len(embedding.weight) < signature.first_item + len(items):
            raise InputError(
                f"`embedding` has too few rows for {len(items):,} items with first_item={signature.first_item}"
            )
        rows = get_item_range("embeddings", len(embedding.weight), len(items), signature.first_item)
        super().__init__(items, summary, embedding.weight.detach()[rows].float(), signature)
        self._module, self._embedding = module, embedding
        self.require_deterministic()
        self.forward_flops = self._count_flops()

    @full_precision()
    def refresh(self) -> ModuleRecommender:
        if (sha256 := hash_weights(self._module)) == self.summary.sha256:
            return self
        summary = self.summary.model_copy(update={"sha256": sha256})
        return ModuleRecommender(self._module, self._embedding, self.items, summary, self.signature)

    def forward(self, *inputs: Tensor) -> Tensor:
        # The caller may have switched the module to training mode since the last call.
        return self._module.eval()(*inputs)

    def compute_state_gradient(self, weights: Tensor, items: Tensor | None = None) -> Tensor:
        if items is None:
            return weights
        return weights.new_zeros(len(weights), len(self.items)).scatter_add_(1, items, weights)

    def compute_input_gradients(
        self, edited: EditedHistories, clean: EncodedHistories, directions: Tensor, end_offsets: Tensor
    ) -> Tensor:
        gradients = self.embeddings.new_empty(*directions.shape[:2], end_offsets.shape[1], self.embeddings.shape[1])
        for rows in self.split_rows(len(edited)):
            with torch.enable_grad():
                scores, ids, embedded = self._trace_embeddings(self.build_inputs(edited[rows]))
            # The module may shift its input or add a mask, so offsets are counted over the items that it embedded.
            index = ids - self.signature.first_item
            cumulative_item_counts = ((index >= 0) & (index < len(self.items))).cumsum(1)
            positions = torch.searchsorted(
                cumulative_item_counts, (cumulative_item_counts[:, -1:] - end_offsets[rows].clamp(min=0)).clamp(min=1)
            )
            gradients[rows] = compute_directional_gradients(
                scores, embedded, directions[rows], positions.clamp(max=ids.shape[1] - 1)
            )
        return gradients

    def _trace_embeddings(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scores, the ids passed to `embedding`, and its output as a leaf tensor of the autograd graph."""
        calls: list[tuple[Tensor, Tensor]] = []

        def capture_embeddings(_: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if calls or output.ndim != 3 or len(output) != len(inputs[0]):
                return output
            calls.append((arguments[0], output.detach().requires_grad_()))
            return calls[0][1].clone()  # The module may modify it in place.

        # cuDNN's recurrent layers have no backward pass in evaluation mode.
        with self._embedding.register_forward_hook(capture_embeddings), disable_cudnn():
            scores = self.compute_item_scores(inputs)
        if not calls or not scores.requires_grad:
            raise InputError(
                "the module must call `embedding` on ids [rows, positions], and must not disable gradients"
            )
        return scores, *calls[0]

    def _count_flops(self) -> float:
        """FlopCounterMode omits fused recurrent layers, which use each weight once per position."""
        from torch.utils.flop_counter import FlopCounterMode  # deferred, because it imports Triton

        inputs = self.build_inputs(self.create_probe_histories()[-1:])
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self._trace_embeddings(inputs)
        recurrent_layers = [layer for layer in self._module.modules() if isinstance(layer, nn.RNNBase)]
        weight_count = sum(weight.numel() for layer in recurrent_layers for weight in layer.parameters())
        # Doubled to cover the other omitted operations: normalization, activations and matrix-vector products.
        return 2 * (counter.get_total_flops() + 2 * weight_count * self.signature.max_len)


@full_precision()
def adapt_module(
    module: nn.Module, embedding: nn.Embedding, ids: Sequence[str | int], fields: Mapping[str, Any]
) -> ModuleRecommender:
    if not (isinstance(module, nn.Module) and isinstance(embedding, nn.Embedding)):
        raise InputError("`module` must be a torch.nn.Module, and `embedding` its torch.nn.Embedding of items")
    if embedding.weight.is_cuda:
        disable_jit_kernels()
    signature, items = Signature.parse(fields), ItemMap(_ItemIds.parse({"items": ids}).items)
    summary = ModelSummary(
        name=type(module).__name__,
        sha256=hash_weights(module),
        source="a torch module",
        architecture="custom",
        items=len(items),
        window=signature.max_len,
        own_ids=False,
        assumptions=[f"{name} = {value}, according to the caller" for name, value in signature.model_dump().items()],
    )
    return ModuleRecommender(module, embedding, items, summary, signature)


class OnnxRecommender(PaddedRecommender):
    def __init__(
        self, graph: OnnxGraph, items: ItemMap, summary: ModelSummary, embeddings: Tensor, signature: Signature
    ) -> None:
        super().__init__(items, summary, embeddings, signature)
        has_same_inputs = (signature.takes_lengths, signature.takes_timestamps) == (
            graph.takes_lengths,
            graph.takes_timestamps,
        )
        if embeddings.ndim != 2 or len(embeddings) != len(items) or not has_same_inputs:
            raise InputError("the ONNX graph, item ids and similarity vectors have inconsistent shapes")
        self.graph = graph
        self.require_deterministic()
        self.forward_flops = graph.estimate_flops(
            [tensor.cpu().numpy() for tensor in self.build_inputs(self.create_probe_histories()[-1:])]
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        output = self.graph.run([tensor.cpu().numpy() for tensor in inputs])
        if getattr(output, "dtype", None) not in ("float16", "float32", "float64"):
            raise InputError("the ONNX graph must return floating-point scores")
        return torch.from_numpy(output).to(self.device)
