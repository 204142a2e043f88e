"""Embedding lookup, item sampling and neighbor search whose cost is independent of the catalog size."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqaudit.core.progress import Progress
from seqaudit.evaluation.ranking import select_top_k
from seqaudit.models.chunking import scale_chunk_size
from seqaudit.models.layers import linear
from seqaudit.models.network import Network

# With at least this many items, training avoids per-step passes over the catalog and all-pairs comparisons.
LARGE_CATALOG_SIZE = 65_536
_CLUSTER_SIZE = 512
_CLUSTERS_PER_ITEM = 6
_POOL_SIZE = 4096  # candidates per item; a fixed shape avoids recompiling CPU kernels
_MIN_RANDOM_ITEMS = 512
_ROW_CHUNK_SIZE = 256
_STAGE = "finding similar items"


def has_large_catalog(network: Network) -> bool:
    return network.item_count >= LARGE_CATALOG_SIZE


def embed_tokens(network: Network, tokens: Tensor) -> Tensor:
    """Look up the embeddings of `tokens`, with a sparse gradient if the catalog is large."""
    return F.embedding(tokens, network.tokens, sparse=has_large_catalog(network))


def sample_distinct_items(item_count: int, sample_size: int, device: torch.device) -> Tensor:
    """Sample up to `sample_size` of `item_count` items without replacement, seeded by torch's generator."""
    if item_count < LARGE_CATALOG_SIZE:
        return torch.randperm(item_count, device=device)[:sample_size]
    rng = np.random.default_rng(int(torch.randint(2**62, ())))
    return torch.from_numpy(rng.choice(item_count, min(sample_size, item_count), replace=False)).to(
        device, non_blocking=True
    )


def find_neighbors(
    unit_vectors: Tensor, neighbor_count: int, min_similarity: float, nearest: int | None, progress: Progress
) -> tuple[Tensor, Tensor]:
    """Return [items, neighbor_count] neighbors, and a mask of those that satisfy the similarity constraint.

    Those come first, followed by the nearest other candidates. Randomly sampled candidates have priority, so that a low
    `min_similarity` does not select only the nearest items.

    The search is approximate: each item is compared with those in or near its cluster, and with a random sample. Only
    training uses it; audits use exact similarity.
    """
    neighbors = torch.empty(len(unit_vectors), neighbor_count, dtype=torch.long, device=unit_vectors.device)
    is_similar, processed_count = torch.empty_like(neighbors, dtype=torch.bool), 0
    # The step of 4 exceeds any difference between two cosines.
    priorities = 4.0 * torch.arange(min(_POOL_SIZE, len(unit_vectors)), 0, -1, device=unit_vectors.device)
    for members, pool in _iterate_candidate_pools(unit_vectors, progress):
        vectors, (sorted_pool, pool_order) = unit_vectors[pool], pool.sort()
        for items in members.split(scale_chunk_size(_ROW_CHUNK_SIZE, unit_vectors.device)):
            progress(_STAGE, processed_count, len(unit_vectors))
            cosines = linear(unit_vectors[items], vectors)
            self_columns = pool_order[torch.searchsorted(sorted_pool, items).clamp_(max=len(pool) - 1), None]
            cosines.scatter_(
                1,
                self_columns,
                cosines.gather(1, self_columns).masked_fill_(pool[self_columns] == items[:, None], -torch.inf),
            )
            threshold = min_similarity if nearest is None else select_top_k(cosines, nearest)[0][:, -1:].clamp_(min=-2)
            cosines.addcmul_(torch.ge(cosines, threshold, out=torch.empty_like(cosines)), priorities)
            values, columns = select_top_k(cosines, neighbor_count)
            neighbors[items], is_similar[items] = pool[columns], values > 2
            processed_count += len(items)
    return neighbors, is_similar


def _iterate_candidate_pools(unit_vectors: Tensor, progress: Progress) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each cluster's items with their distinct candidates: random items, then nearby items in random order."""
    device, pool_size = unit_vectors.device, min(_POOL_SIZE, len(unit_vectors))
    centroids = unit_vectors[sample_distinct_items(len(unit_vectors), -(-len(unit_vectors) // _CLUSTER_SIZE), device)]
    assignments = _find_nearest_centroids(unit_vectors, centroids, 1, progress)[:, 0]
    centroids = F.normalize(torch.zeros_like(centroids).index_add_(0, assignments, unit_vectors))
    # Sort by cluster, then by the cluster's rank among the item's nearest centroids.
    nearest_clusters = _find_nearest_centroids(unit_vectors, centroids, _CLUSTERS_PER_ITEM, progress).T
    clusters = (
        nearest_clusters.flatten()
        .argsort(stable=True)
        .split(nearest_clusters.flatten().bincount(minlength=len(centroids)).tolist())
    )
    for entries in clusters:
        members = entries[entries < len(unit_vectors)]
        neighbor_capacity = pool_size - min(_MIN_RANDOM_ITEMS, pool_size // 2)
        for chunk in members[torch.randperm(len(members), device=device)].split(neighbor_capacity):
            nearby = torch.cat([chunk, entries[len(members) :] % len(unit_vectors)])[:neighbor_capacity]
            random_items = sample_distinct_items(len(unit_vectors), pool_size, device)
            random_items = random_items[~torch.isin(random_items, nearby)][: pool_size - len(nearby)]
            yield chunk, torch.cat([random_items, nearby[torch.randperm(len(nearby), device=device)]])


def _find_nearest_centroids(unit_vectors: Tensor, centroids: Tensor, count: int, progress: Progress) -> Tensor:
    """Return [items, count] centroid indices, nearest first."""
    chunks, chunk_size = [], scale_chunk_size(4 * _ROW_CHUNK_SIZE, unit_vectors.device)
    for start in range(0, len(unit_vectors), chunk_size):
        progress("clustering items", start, len(unit_vectors))
        chunks.append(select_top_k(linear(unit_vectors[start : start + chunk_size], centroids), count)[1])
    return torch.cat(chunks)
