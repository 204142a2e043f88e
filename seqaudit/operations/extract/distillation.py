"""The task and the ranking losses that distill a query log into a surrogate."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqaudit.evaluation.ranking import NO_ITEM, is_in_row
from seqaudit.models.histories import Histories, pad_histories
from seqaudit.models.item_map import ItemMap
from seqaudit.models.network import Network
from seqaudit.models.network_recommender import NetworkRecommender
from seqaudit.operations.extract.metrics import compute_list_ndcg
from seqaudit.operations.extract.oracle import QueryLog, get_query_indices, get_served_lists
from seqaudit.operations.extract.soap import Soap
from seqaudit.operations.extract.spec import AGREEMENT_K, ExtractSpec
from seqaudit.training.initialization import summarize_network
from seqaudit.training.loop import Task, build_parameter_groups
from seqaudit.training.spec import LoopSpec
from seqaudit.training.step import append_bias_column, bucket_by_length, get_output_vectors

_HOLDOUT_INTERVAL = 50  # sequences
_BATCH_SIZE_SCALE = 2  # batch size = this * sqrt(query count), so that a small query log still gives many steps
_MIN_BATCH_QUERIES = 100
_MAX_BATCH_POSITIONS = 4096
_NEGATIVE_COUNT = 512
_UNIFORM_NEGATIVE_FRACTION = 0.25  # the rest are sampled by listing frequency, which favors hard negatives
# The lists are noise-free, so fitting them requires large logits. Scaling provides these without large weights.
_SCORE_SCALE = 3.0
HINGE_MARGIN = 0.5
_MAX_LOGIT_GAP = 600.0  # exp(-600) does not underflow in float64


@dataclass(frozen=True)
class DistillationBatch:
    rows: Histories  # whole sequences for a causal surrogate, otherwise one prefix per query
    queries: Tensor


def wrap_surrogate(network: Network, items: ItemMap, architecture: str) -> NetworkRecommender:
    summary = summarize_network(network, architecture).model_copy(update={"name": f"extracted {architecture}"})
    return NetworkRecommender(network, items, summary)


class DistillationTask(Task[DistillationBatch]):
    def __init__(self, query_log: QueryLog, items: ItemMap, spec: ExtractSpec) -> None:
        super().__init__()
        self._query_log, self._items, self._spec, self._serving_config = (
            query_log,
            items,
            spec,
            query_log.serving_config,
        )
        sequences = query_log.sequences
        # With few sequences, holding one out would remove much of the query budget and understate agreement.
        is_held_out = (torch.arange(len(sequences)) % _HOLDOUT_INTERVAL == 1) & (len(sequences) >= _HOLDOUT_INTERVAL)
        self._training_sequences = sequences[~is_held_out]
        self._validation_sequences = sequences[is_held_out] if is_held_out.any() else sequences
        frequencies = F.normalize(query_log.count_listings().float(), p=1, dim=0)
        frequencies = (1 - _UNIFORM_NEGATIVE_FRACTION) * frequencies + _UNIFORM_NEGATIVE_FRACTION / len(items)
        self._inclusion_probabilities = (_NEGATIVE_COUNT * frequencies).clamp(max=1)
        self._total_steps = 1

    def create_optimizer(self, network: Network, spec: LoopSpec) -> Soap:
        return Soap(build_parameter_groups(network, spec), network.settings.width)

    def get_lr_multiplier(self, step_count: int) -> float:
        return max(0.01, 1 - step_count / self._total_steps)

    def create_batches(self, network: Network, epoch: int) -> list[DistillationBatch]:
        batches = self._build_batches(self._training_sequences, network)
        self._total_steps = self._spec.epochs * len(batches)
        return batches

    def compute_loss(self, network: Network, batch: DistillationBatch) -> Tensor:
        device = network.tokens.device
        states = append_bias_column(network, _encode_batch(network, batch)) * _SCORE_SCALE
        vectors: Tensor = network.tokens  # avoids copying a large table at each step
        if network.score_bias is not None:
            vectors = get_output_vectors(network, torch.arange(network.item_count, device=device))
        lists = self._query_log.lists[batch.queries].to(device).long()
        is_valid, lists = lists != NO_ITEM, lists.where(lists != NO_ITEM, lists[:, :1].clamp(min=0))
        seen = (
            lists[:, :0]
            if self._serving_config.keep_seen
            else pad_histories(self._query_log.get_prefixes(batch.queries)).to(device)
        )
        listed_scores, excluded_items = compute_listed_scores(states, vectors, lists), torch.cat([lists, seen], 1)
        if self._spec.resolved_loss == "hinge":
            negatives = torch.randint(network.item_count, lists.shape, device=device)
            return compute_hinge_loss(
                listed_scores,
                is_valid,
                compute_listed_scores(states, vectors, negatives),
                ~is_in_row(negatives, excluded_items),
            )
        if replaced_count := min(round(self._serving_config.replaced_share * lists.shape[1]), lists.shape[1] - 1):
            # The attacker knows replaced_share, and excludes that fraction of the lowest-scoring listed items.
            is_valid = is_valid.scatter(
                1, listed_scores.detach().topk(replaced_count, largest=False, sorted=False).indices, False
            )
        return compute_listwise_loss(
            listed_scores, is_valid, self._estimate_unlisted_logsumexp(states, vectors, excluded_items)
        )

    def validate(self, network: Network) -> dict[str, float]:
        surrogate, ndcgs = wrap_surrogate(network, self._items, self._spec.resolved_arch), []
        for batch in self._build_batches(self._validation_sequences, network):
            expected = self._query_log.lists[batch.queries, :AGREEMENT_K]
            prefixes = self._query_log.get_prefixes(batch.queries).to(surrogate.device)
            predicted = get_served_lists(
                surrogate, _encode_batch(network, batch), prefixes, expected.shape[1], self._serving_config.keep_seen
            )
            ndcgs.append(compute_list_ndcg(predicted, expected))
        return {"score": float(torch.cat(ndcgs).mean())}

    def _build_batches(self, sequences: Histories, network: Network) -> list[DistillationBatch]:
        queries = get_query_indices(sequences)
        batch_size = max(_MIN_BATCH_QUERIES, _BATCH_SIZE_SCALE * len(self._query_log) ** 0.5)
        rows = sequences if network.encoder.causal else self._query_log.get_prefixes(queries)
        batch_count = max(len(queries) / batch_size, int(rows.lengths.sum()) / _MAX_BATCH_POSITIONS)
        buckets = bucket_by_length(rows.lengths, max(1, round(len(rows) / batch_count)))
        return [
            DistillationBatch(
                rows[bucket], get_query_indices(rows[bucket]) if network.encoder.causal else queries[bucket]
            )
            for bucket in buckets
        ]

    def _estimate_unlisted_logsumexp(self, states: Tensor, vectors: Tensor, excluded_items: Tensor) -> Tensor:
        """Estimate the log-sum-exp of all scores except `excluded_items`, from negatives shared by the batch."""
        negatives = torch.multinomial(
            self._inclusion_probabilities, min(_NEGATIVE_COUNT, len(self._inclusion_probabilities))
        )
        offsets, negatives = (
            -self._inclusion_probabilities[negatives].log().to(states.device),
            negatives.to(states.device),
        )
        # Excluded items that were not sampled map to the dummy column 0.
        columns = negatives.new_zeros(len(vectors)).scatter_(
            0, negatives, torch.arange(1, len(negatives) + 1, device=negatives.device)
        )
        logits = torch.addmm(F.pad(offsets, (1, 0), value=-1e4), states, F.pad(vectors[negatives], (0, 0, 1, 0)).T)
        with torch.no_grad():
            logits.scatter_(1, columns.take(excluded_items), -1e4)
            probabilities = logits.softmax(1)
            logsumexp = logits.amax(1) - probabilities.amax(1).log()
        # The same value and gradient as logsumexp, in a third of the passes.
        mean_logit = (logits * probabilities).sum(1)
        return logsumexp + (mean_logit - mean_logit.detach())


def _encode_batch(network: Network, batch: DistillationBatch) -> Tensor:
    """Return [queries, width] states."""
    device, is_causal = network.tokens.device, network.encoder.causal
    host_input = network.build_input(batch.rows, int(network.compute_layout(batch.rows.lengths).total_lengths.max()))
    device_input = host_input.to(device)
    states, _ = network.encoder(network.embed(device_input.tokens), device_input, all_positions=is_causal)
    if not is_causal:
        return states[:, 0]
    return states.flatten(0, 1).index_select(0, (~host_input.is_past_end).flatten().nonzero()[:, 0].to(device))


def compute_listed_scores(states: Tensor, vectors: Tensor, items: Tensor) -> Tensor:
    """Return [rows, n] dot products of each state with the vectors of its row of `items`."""
    return _ListedScores.apply(states, vectors, items)


class _ListedScores(torch.autograd.Function):
    """Avoids the per-item vectors and gradients that autograd would store for every listed item."""

    @staticmethod
    def forward(context: Any, states: Tensor, vectors: Tensor, items: Tensor) -> Tensor:
        context.save_for_backward(states, vectors, items)
        chunk_size = 64 if states.is_cpu else len(states)
        chunks = zip(states.split(chunk_size), items.split(chunk_size), strict=True)
        return torch.cat(
            [
                F.embedding(chunk_items, vectors).mul_(chunk_states[:, None]).sum(2)
                for chunk_states, chunk_items in chunks
            ]
        )

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        states, vectors, items = context.saved_tensors
        sorted_items, order = items.flatten().int().sort()
        offsets = torch.searchsorted(sorted_items, torch.arange(len(vectors), device=items.device, dtype=torch.int32))
        row_indices, weights = order // items.shape[1], gradient.take(order)
        return (
            F.embedding_bag(items, vectors, per_sample_weights=gradient.contiguous(), mode="sum"),
            F.embedding_bag(row_indices, states, offsets, per_sample_weights=weights, mode="sum"),
            None,
        )


def compute_listwise_loss(listed_scores: Tensor, is_valid: Tensor, unlisted_logsumexp: Tensor) -> Tensor:
    """Return the Plackett-Luce negative log-likelihood of the lists, with unlisted items ranked last.

    `listed_scores` is [rows, n] in list order, masked by `is_valid`. `unlisted_logsumexp` is [rows], the log-sum-exp of
    the unlisted items' scores.
    """
    reversed_scores = torch.cat(
        [unlisted_logsumexp[:, None], listed_scores.masked_fill(~is_valid, -torch.inf).flip(1)], 1
    )
    max_scores = reversed_scores.detach().amax(1, True)
    log_denominators = (reversed_scores - max_scores).clamp(min=-_MAX_LOGIT_GAP).double().exp().cumsum(
        1
    ).log().float() + max_scores
    return ((log_denominators[:, 1:].flip(1) - listed_scores) * is_valid).mean()


def compute_hinge_loss(listed_scores: Tensor, is_valid: Tensor, negative_scores: Tensor, is_negative: Tensor) -> Tensor:
    """Return Yue et al.'s loss: each listed item must outscore its successor and a negative by HINGE_MARGIN."""
    adjacent_losses = F.relu(listed_scores[:, 1:] - listed_scores[:, :-1] + HINGE_MARGIN) * is_valid[:, 1:]
    negative_losses = F.relu(negative_scores - listed_scores + HINGE_MARGIN) * (is_valid & is_negative)
    return adjacent_losses.sum() / max(1, adjacent_losses.numel()) + negative_losses.mean()
