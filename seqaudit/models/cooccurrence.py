"""Item vectors from a log, which define similarity for a model that exposes no embeddings."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqaudit.core.errors import InputError
from seqaudit.data.interactions import Interactions
from seqaudit.models.item_map import UNKNOWN_INDEX, ItemMap

COOCCURRENCE_WINDOW = 5
COOCCURRENCE_WIDTH = 64
_POWER_ITERATIONS = 4


def compute_cooccurrence_vectors(items: ItemMap, data: Interactions) -> Tensor:
    """Return the leading factors of the items' positive PMI matrix, over pairs within COOCCURRENCE_WINDOW steps."""
    rows, columns, pmi = _compute_positive_pmi(items, data)
    row_offsets = torch.searchsorted(rows, torch.arange(len(items)))

    def multiply_by_pmi(vectors: Tensor) -> Tensor:
        # A sparse-dense matrix product, several times faster than torch.sparse's.
        return F.embedding_bag(columns, vectors.contiguous(), row_offsets, mode="sum", per_sample_weights=pmi)

    basis = torch.randn(len(items), min(COOCCURRENCE_WIDTH, len(items)), generator=torch.Generator().manual_seed(0))
    for _ in range(_POWER_ITERATIONS):
        basis = torch.linalg.qr(multiply_by_pmi(basis)).Q
    return multiply_by_pmi(basis)


def _compute_positive_pmi(items: ItemMap, data: Interactions) -> tuple[Tensor, Tensor, Tensor]:
    """Return the positive pointwise mutual information as (rows, columns, values), sorted by row."""
    keys, counts = np.unique(_encode_item_pairs(items, data), return_counts=True)
    if not len(keys):
        raise InputError("no user in the log has two of the listed ids: check --items and the log's item column")
    rows, columns = np.divmod(keys, len(items))
    totals = np.bincount(rows, counts, len(items))
    pmi = np.log(counts * totals.sum() / (totals[rows] * totals[columns])).clip(min=0)
    return torch.from_numpy(rows), torch.from_numpy(columns), torch.from_numpy(pmi).float()


def _encode_item_pairs(items: ItemMap, data: Interactions) -> np.ndarray:
    """Return row * len(items) + column for both orders of each pair of known items within COOCCURRENCE_WINDOW."""
    indices = items.find_indices(data.items)[data.codes]
    users = np.repeat(np.arange(len(data.users)), np.diff(data.offsets))[indices != UNKNOWN_INDEX]
    indices, keys = indices[indices != UNKNOWN_INDEX], []
    for step in range(1, COOCCURRENCE_WINDOW + 1):
        same_user = users[step:] == users[:-step]
        later, earlier = indices[step:][same_user], indices[:-step][same_user]
        keys += [later * len(items) + earlier, earlier * len(items) + later]
    return np.concatenate(keys)
