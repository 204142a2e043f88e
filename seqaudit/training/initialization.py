"""Initial weights of a new network, including spectral item embeddings."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqaudit.core.progress import Progress
from seqaudit.core.records import ModelSummary
from seqaudit.models.architectures import Settings
from seqaudit.models.histories import Histories
from seqaudit.models.network import Network
from seqaudit.models.recommender import hash_weights
from seqaudit.training.loop import Clock
from seqaudit.training.split import Cooccurrence

_INITIAL_STD = 0.02
_OVERSAMPLING_COLUMNS = 16
_ITERATION_COUNT = 9
_TIME_LIMIT_FRACTION = 0.5
_STAGE = "initializing embeddings"


@contextmanager
def fork_seeded_rng(seed: int) -> Iterator[None]:
    """Seed the CPU generator with `seed`, and restore its state on exit."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


def create_network(settings: Settings, item_count: int, seed: int) -> Network:
    """Initialize a network on the CPU, so that `seed` gives the same weights for every device."""
    with fork_seeded_rng(seed), torch.inference_mode(False):
        network = Network(settings, item_count)
        for module in network.modules():
            if not isinstance(module, nn.Linear | nn.LayerNorm):
                for parameter in module.parameters(recurse=False):
                    nn.init.normal_(parameter, std=_INITIAL_STD)
    return network


def summarize_network(network: Network, architecture: str) -> ModelSummary:
    return ModelSummary(
        name=f"trained {architecture}",
        sha256=hash_weights(network),
        source="seqaudit",
        architecture=architecture,
        items=network.item_count,
        window=network.window,
        own_ids=True,
        assumptions=[],
    )


def compute_spectral_embeddings(cooccurrence: Cooccurrence, width: int, clock: Clock, progress: Progress) -> Tensor:
    """Return [items, width] unit vectors that are similar for items with common users."""
    by_user, by_item = cooccurrence.items_of_users, cooccurrence.users_of_items
    basis = torch.randn(len(by_item), min(width + _OVERSAMPLING_COLUMNS, len(by_item), len(by_user)))
    operators = [(by_user, _compute_edge_weights(by_user, by_item)), (by_item, _compute_edge_weights(by_item, by_user))]
    # Subspace iteration. torch.svd_lowrank reports no progress, cannot stop early and is several times slower.
    for step in range(2 * _ITERATION_COUNT):
        progress(_STAGE, step, 2 * _ITERATION_COUNT)
        adjacency, weights = operators[step % 2]
        basis = F.embedding_bag(adjacency.items, basis, adjacency.starts, per_sample_weights=weights, mode="sum")
        basis = _compute_left_singular_vectors(basis)
        if adjacency is by_item and clock.has_elapsed(_TIME_LIMIT_FRACTION):
            break
    # The first singular vector encodes only popularity. A random rotation spreads the others over all dimensions.
    vectors = basis[:, 1 : width + 1]
    # Fix the signs of the singular vectors, which otherwise depend on the thread count.
    vectors *= (torch.randn(len(vectors)) @ vectors).sign()
    return F.normalize(vectors, dim=1) @ torch.linalg.qr(torch.randn(width, width))[0][: vectors.shape[1]]


def _compute_edge_weights(adjacency: Histories, transposed: Histories) -> Tensor:
    return (adjacency.lengths.repeat_interleave(adjacency.lengths) * transposed.lengths[adjacency.items]).rsqrt()


def _compute_left_singular_vectors(matrix: Tensor) -> Tensor:
    """Order by descending singular value. Decomposing the Gram matrix is much faster than an SVD of `matrix`."""
    eigenvalues, eigenvectors = torch.linalg.eigh((matrix.T @ matrix).double())
    return matrix @ (eigenvectors * eigenvalues.clamp(min=1e-7 * eigenvalues[-1]).rsqrt()).flip(1).float()
