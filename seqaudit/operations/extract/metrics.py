"""Agreement and NDCG of top-k lists. Lists are [rows, n] items, padded with NO_ITEM."""

import torch
from torch import Tensor

from seqaudit.evaluation.ranking import NO_ITEM, is_in_row


def compute_agreement(predicted: Tensor, expected: Tensor, k: int) -> Tensor:
    """Return, per row, the fraction of the top `k` of `expected` in the top `k` of `predicted`; 1 if it is empty."""
    predicted, expected = predicted[:, :k], expected[:, :k]
    expected_counts = (expected != NO_ITEM).sum(1)
    return (_mark_matches(predicted, expected).sum(1).double() / expected_counts).where(expected_counts > 0, 1.0)


def compute_list_ndcg(predicted: Tensor, expected: Tensor) -> Tensor:
    """Return the NDCG of each row of `predicted`, with the items of `expected` as relevant. The shapes must match."""
    discounts = _compute_discounts(predicted)
    return (
        _mark_matches(predicted, expected).double()
        @ discounts
        / ((expected != NO_ITEM).double() @ discounts).clamp(min=1)
    )


def compute_next_item_ndcg(lists: Tensor, next_items: Tensor) -> Tensor:
    return (lists == next_items[:, None]).double() @ _compute_discounts(lists)


def _compute_discounts(lists: Tensor) -> Tensor:
    return 1 / torch.arange(2, lists.shape[1] + 2, dtype=torch.double).log2()


def _mark_matches(predicted: Tensor, expected: Tensor) -> Tensor:
    return is_in_row(predicted, expected.long()) & (predicted != NO_ITEM)
