"""Dirichlet neighborhood sampling: equations 7 and 8 of "Defending Substitution-Based Profile Pollution Attacks"."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqaudit.core.progress import Progress, ignore_progress
from seqaudit.evaluation.ranking import NO_ITEM, select_top_k
from seqaudit.models.chunking import scale_chunk_size
from seqaudit.models.layers import linear
from seqaudit.models.network import Network
from seqaudit.training import large_catalog
from seqaudit.training.defenses.base import REBUILD_EPOCHS, BaseDefense
from seqaudit.training.large_catalog import find_neighbors, has_large_catalog
from seqaudit.training.step import Step

PERTURBED_FRACTION = 0.5
NEIGHBORS_PER_HOP = 25
FALLBACK_NEIGHBOR_COUNT = 2
_VALUES_PER_CHUNK = 3_200_000


class Dirichlet(BaseDefense):
    def __init__(self, min_similarity: float, progress: Progress = ignore_progress) -> None:
        self._min_similarity, self._progress = min_similarity, progress

    def start_epoch(self, network: Network, epoch: int, state: dict[str, Any]) -> None:
        if epoch % REBUILD_EPOCHS == 0:
            state["neighbours"] = build_neighborhoods(
                network.tokens[: network.item_count], self._min_similarity, self._progress
            )
        self._neighbors: Tensor = state["neighbours"]

    def compute_loss(self, step: Step) -> Tensor:
        positions = step.sample_item_positions(PERTURBED_FRACTION)
        neighbors = self._neighbors[step.gather_items(positions)]
        weights = sample_weights(neighbors).type_as(step.inputs)
        mixed = F.embedding_bag(
            neighbors.clamp(min=0),
            step.network.tokens,
            per_sample_weights=weights,
            mode="sum",
            sparse=has_large_catalog(step.network),
        )
        return step.compute_loss(step.inputs.index_copy(0, positions, mixed))


def sample_weights(neighbors: Tensor) -> Tensor:
    """Sample Dirichlet weights per row: alpha 1 for the first hop, 0.5 for the second, and weight 0 for NO_ITEM."""
    # Twice Gamma(1/2) is a squared normal, and twice Gamma(1) the sum of two.
    squares = torch.randn(len(neighbors), 3, NEIGHBORS_PER_HOP, device=neighbors.device).square_()
    gammas = torch.cat([squares[:, 0] + squares[:, 1], squares[:, 2]], 1).clamp_(min=1e-30)
    return F.normalize(gammas.masked_fill_(neighbors == NO_ITEM, 0), p=1, eps=1e-30)


@torch.no_grad()
def build_neighborhoods(embeddings: Tensor, min_similarity: float, progress: Progress = ignore_progress) -> Tensor:
    """Return [items, 2 * NEIGHBORS_PER_HOP]: 1-hop neighbors, then 2-hop neighbors, each padded with NO_ITEM."""
    unit_vectors, device = F.normalize(embeddings, dim=1), embeddings.device
    items, chunk_capacity = torch.arange(len(unit_vectors), device=device), scale_chunk_size(_VALUES_PER_CHUNK, device)
    neighborhoods = items.new_empty(len(items), 2 * NEIGHBORS_PER_HOP)
    first_hop, second_hop = neighborhoods.split(NEIGHBORS_PER_HOP, 1)
    if len(items) >= large_catalog.LARGE_CATALOG_SIZE:
        first_hop[:] = _filter_neighbors(
            *find_neighbors(unit_vectors, NEIGHBORS_PER_HOP, min_similarity, None, progress)
        )
    else:
        for rows in items.split(max(1, chunk_capacity // len(items))):
            progress("listing neighbors", int(rows[0]), len(items))
            first_hop[rows] = _find_first_hop(unit_vectors, rows, min_similarity)
    for rows in items.split(chunk_capacity // NEIGHBORS_PER_HOP**2):
        progress("listing second-hop neighbors", int(rows[0]), len(items))
        second_hop[rows] = _sample_second_hop(first_hop, rows)
    return neighborhoods


def _find_first_hop(unit_vectors: Tensor, items: Tensor, min_similarity: float) -> Tensor:
    cosines = linear(unit_vectors[items], unit_vectors).scatter_(1, items[:, None], -torch.inf)
    values, nearest = select_top_k(cosines, NEIGHBORS_PER_HOP)
    is_similar = values >= min_similarity
    # Rows with at least NEIGHBORS_PER_HOP similar items get a uniform sample of them.
    overflow_rows = is_similar[:, -1].nonzero()[:, 0]
    sort_keys = torch.rand(len(overflow_rows), len(unit_vectors), device=unit_vectors.device) + (
        cosines[overflow_rows] >= min_similarity
    )
    nearest[overflow_rows] = select_top_k(sort_keys, NEIGHBORS_PER_HOP)[1]
    return _filter_neighbors(nearest.masked_fill_(values == -torch.inf, NO_ITEM), is_similar)


def _filter_neighbors(nearest: Tensor, is_similar: Tensor) -> Tensor:
    """Return [items, NEIGHBORS_PER_HOP]: the similar entries, or the first FALLBACK_NEIGHBOR_COUNT if none is."""
    is_similar[:, :FALLBACK_NEIGHBOR_COUNT] |= ~is_similar[:, :1]
    return F.pad(nearest.masked_fill_(~is_similar, NO_ITEM), (0, NEIGHBORS_PER_HOP - nearest.shape[1]), value=NO_ITEM)


def _sample_second_hop(first_hop: Tensor, items: Tensor) -> Tensor:
    neighbors = first_hop[items]
    reachable = first_hop[neighbors].masked_fill_((neighbors == NO_ITEM)[..., None], NO_ITEM).flatten(1)
    # A stable sort puts the item and its 1-hop neighbors before their duplicates, so a first occurrence from a later
    # column is a new item.
    sorted_items, source_columns = torch.cat([items[:, None], neighbors, reachable], 1).sort(stable=True)
    is_new = (sorted_items != F.pad(sorted_items, (1, -1), value=NO_ITEM)) & (source_columns > NEIGHBORS_PER_HOP)
    sort_keys, columns = (torch.rand(sorted_items.shape, device=first_hop.device) + is_new).topk(
        NEIGHBORS_PER_HOP, sorted=False
    )
    return sorted_items.gather(1, columns).masked_fill_(sort_keys < 1, NO_ITEM)
