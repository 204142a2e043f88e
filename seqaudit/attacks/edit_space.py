"""An index of the legal single edits of a batch of users, which never materializes them.

A site is a (window position, op) pair. Site s of a user is op `s % 3` at window position `s // 3`, so site order equals
the sort order of edits. A site's legal items are a contiguous range of one shared item pool.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.threat import EDIT_KINDS, Threat
from seqaudit.evaluation.item_masks import mask_unlisted
from seqaudit.evaluation.ranking import NO_ITEM, StreamingTopK, mask_columns, select_top_k
from seqaudit.models.chunking import group_tiles, scale_chunk_size, to_device
from seqaudit.models.histories import DELETE, INSERT, SUBSTITUTE, EditedHistories, Histories
from seqaudit.models.item_table import ItemTable
from seqaudit.models.recommender import Recommender

OP_COUNT = len(EDIT_KINDS)

_ITEM_CHUNK_SIZE = 65_536


class EditSpace:
    def __init__(self, model: Recommender, histories: Histories, threat: Threat) -> None:
        self.histories, self.device, self.only_appends = histories, model.device, threat.only_appends
        self.only_appends_last = threat.only_appends and not threat.later_event_count
        self._similarity, self._attacker_mask = threat.similarity, threat.attacker_mask
        self.host_window_lengths = window_lengths = model.get_window_lengths(histories.host_lengths)
        offsets = np.arange(window_lengths.max() + 1)
        self._host_window_start = histories.host_lengths - window_lengths
        self._window_items = histories.gather_items(to_device(self._host_window_start[:, None] + offsets, self.device))
        pool, pool_offsets, counts = _build_item_pool(threat, self._window_items.cpu().numpy(), window_lengths)

        self._editable_lengths = (window_lengths - threat.later_event_count).clip(min=0)
        is_editable = offsets < self._editable_lengths[:, None]
        counts[..., SUBSTITUTE:] *= is_editable[..., None]
        counts[..., INSERT] *= (np.less_equal if threat.can_backdate else np.equal)(
            offsets, self._editable_lengths[:, None]
        )
        # [users, sites]. Plans are made from the host copies, which avoids synchronizing with the device.
        self.host_counts = (counts * threat.allowed_ops).reshape(len(counts), -1)
        self._host_pool_offsets = pool_offsets.reshape(self.host_counts.shape)
        self._item_pool, self.site_count = to_device(pool, self.device), self.host_counts.shape[1]

    @cached_property
    def counts(self) -> Tensor:
        return to_device(self.host_counts, self.device)

    @cached_property
    def window_lengths(self) -> Tensor:
        return to_device(self.host_window_lengths, self.device)

    @cached_property
    def window_start(self) -> Tensor:
        return to_device(self._host_window_start, self.device)

    @cached_property
    def _pool_offsets(self) -> Tensor:
        return to_device(self._host_pool_offsets, self.device)

    @cached_property
    def newest_sites(self) -> Tensor:
        """[users]: the first site at each user's newest editable item."""
        return to_device((self._editable_lengths - 1).clip(min=0) * OP_COUNT, self.device)

    def get_site(self, users: Tensor, end_offset: Tensor | int, op: Tensor | int) -> Tensor:
        """Return the site of `op` on the item `end_offset` before the newest. An insertion follows that item."""
        return (self.window_lengths[users] - end_offset) * OP_COUNT + (op - (op != INSERT) * OP_COUNT)

    def get_clean_items(self, users: Tensor, sites: Tensor) -> Tensor:
        return self._window_items[users, sites // OP_COUNT]

    def build_edits(self, users: Tensor, sites: Tensor, items: Tensor) -> Tensor:
        ops = sites % OP_COUNT
        columns = ops, self.window_start[users] + sites // OP_COUNT, items * (ops != DELETE)
        return torch.stack(torch.broadcast_tensors(*columns), -1)

    def get_nth_item(self, users: Tensor, sites: Tensor, item_offsets: Tensor) -> Tensor:
        return self._item_pool[
            (self._pool_offsets[users, sites] + item_offsets).clamp_(max=len(self._item_pool) - 1)
        ].long()

    def find_sites_accepting(self, users: Tensor, items: Tensor) -> Tensor:
        """Return bool [users, sites]: whether each site may inject the user's entry of `items`."""
        window, items = self._window_items[users], items[:, None]
        is_similar = self._similarity.meets_threshold(window, self._similarity.compute_cosines(window, items))
        can_insert = (is_similar | (window == items)).any(1, True).expand_as(window)
        is_accepted = torch.stack([can_insert, is_similar & (window != items), torch.zeros_like(can_insert)], -1)
        if self._attacker_mask is not None:
            is_accepted &= self._attacker_mask[items, None]
        return is_accepted.flatten(1) & (self.counts[users] > 0)

    def find_best_items(
        self, users: Tensor, sites: Tensor, directions: Tensor, table: ItemTable, count: int
    ) -> tuple[Tensor, Tensor]:
        """Find each site's `count` legal items whose `table` rows have the largest dot product with `directions`.

        Returns (products, items) in descending order. Sites with fewer legal items are padded with -inf products.
        """
        host_users, host_sites = torch.stack([users, sites]).cpu().numpy()
        sizes, pool_offsets = self.host_counts[host_users, host_sites], self._host_pool_offsets[host_users, host_sites]
        products = directions.new_full((len(users), count), -torch.inf)
        items = users.new_zeros(len(users), count)
        # Without a similarity constraint, every item of the attacker except the replaced one is legal.
        is_unconstrained = (host_sites % OP_COUNT != DELETE) & (sizes > 0) & self._similarity.is_unconstrained
        constrained_rows = np.flatnonzero(~is_unconstrained & (sizes > 0))
        pool_offsets, lengths = pool_offsets[constrained_rows], sizes[constrained_rows]
        capacity = scale_chunk_size(_ITEM_CHUNK_SIZE, self.device)
        # Rows with the same legal items share one copy of their vectors.
        groups: Iterable[np.ndarray] = np.zeros((len(lengths), 1, 1), np.int64)
        if len(lengths) > 1:
            groups = group_tiles(
                2 * pool_offsets + (lengths > 1), lengths, lambda rows: capacity // lengths[rows].max()
            )
        for group in groups:
            rows, size = to_device(constrained_rows[group], self.device), int(lengths[group].max())
            pool_indices = (pool_offsets[group[:, :1]] + np.arange(size)).clip(max=len(self._item_pool) - 1)
            legal_items = self._item_pool.take(to_device(pool_indices, self.device)).long()
            tile_products = directions[rows] @ torch.embedding(table.vectors, legal_items).mT
            if (is_padding := np.arange(size) >= lengths[group[:, :1, None]]).any():
                tile_products.masked_fill_(to_device(is_padding, self.device), -torch.inf)
            top_products, top_indices = select_top_k(tile_products.flatten(0, 1), count)
            products[rows, :size] = top_products.view(*rows.shape, -1)
            items[rows, :size] = legal_items.gather(1, top_indices.view(len(rows), -1)).view(*rows.shape, -1)
        if is_unconstrained.any():
            for rows in to_device(np.flatnonzero(is_unconstrained), self.device).split(table.block_rows):
                catalog_top = self._find_best_in_catalog(users[rows], sites[rows], directions[rows], table, count)
                products[rows, : len(table)], items[rows, : len(table)] = catalog_top
        return products, items

    def _find_best_in_catalog(
        self, users: Tensor, sites: Tensor, directions: Tensor, table: ItemTable, count: int
    ) -> tuple[Tensor, Tensor]:
        old_items = self.get_clean_items(users, sites).masked_fill_(sites % OP_COUNT != SUBSTITUTE, NO_ITEM)[:, None]

        def rescore_items(rows: slice, items: Tensor) -> Tensor:
            products = table.multiply_items(directions[rows, None], items)[..., 0]
            return mask_unlisted(products, self._attacker_mask, items).masked_fill_(
                items == old_items[rows], -torch.inf
            )

        top_k = StreamingTopK(count, len(table), rescore_items)
        for block_start, products in table.multiply_blocks(directions):
            mask_unlisted(products, self._attacker_mask, slice(block_start, block_start + products.shape[1]))
            top_k.add(mask_columns(products, old_items - block_start))
        return top_k.get_result()

    def count_attacks(self, budget: int) -> Tensor:
        """Return float64 [users, sites]: the number of attacks of up to `budget` edits that start at each site."""
        single_edit_counts = self.counts.double()
        attack_counts = single_edit_counts
        for _ in range(budget - 1):
            suffix_sums = torch.cat([attack_counts.flip(1).cumsum(1).flip(1), attack_counts[:, :1] * 0], 1)
            attack_counts = single_edit_counts * (1 + suffix_sums[:, self._next_sites])
        return attack_counts

    @cached_property
    def _next_sites(self) -> Tensor:
        """[sites]: the first site that is legal for the edit that follows an edit at each site."""
        site = np.arange(self.site_count)
        return to_device(np.where(site % OP_COUNT == INSERT, site, (site // OP_COUNT + 1) * OP_COUNT), self.device)

    @cached_property
    def _edit_starts(self) -> Tensor:
        """Single edits have consecutive indices across the batch. Those of flattened site s begin at entry s."""
        return to_device(np.concatenate([[0], self.host_counts.cumsum()]), self.device)

    def enumerate_attacks(
        self,
        users: Tensor,
        first_sites: Tensor,
        end_sites: Tensor,
        budget: int,
        chunk_size: int,
        edit_range: range | None = None,
    ) -> Iterator[EditedHistories]:
        """Yield every legal attack whose first edit is in [first_sites, end_sites), in chunks of `chunk_size`.

        `edit_range` selects among each user's first edits by their index in that interval.
        """
        starts, can_delete = self._edit_starts, self.host_counts[:, DELETE::OP_COUNT].any()

        def extend_attacks(
            parent_users: Tensor, parent_edits: Tensor, start: Tensor, end: Tensor
        ) -> Iterator[EditedHistories]:
            base = parent_users * self.site_count
            first_edits, end_edits = starts[base + start], starts[base + end]
            if edit_range is not None and not parent_edits.shape[1]:
                first_edits, end_edits = (
                    end_edits.minimum(first_edits + i) for i in (edit_range.start, edit_range.stop)
                )
            for parents, edit_indices in _iterate_ranges(first_edits, end_edits, chunk_size):
                flat_sites = torch.searchsorted(starts, edit_indices, right=True) - 1
                user_indices, sites = parent_users[parents], flat_sites % self.site_count
                edit = self.build_edits(
                    user_indices, sites, self.get_nth_item(user_indices, sites, edit_indices - starts[flat_sites])
                )
                edited = EditedHistories(
                    self.histories, user_indices, torch.cat([parent_edits[parents], edit[:, None]], 1)
                )
                if not can_delete or (is_non_empty := edited.lengths > 0).all():
                    yield edited
                elif is_non_empty.any():
                    yield edited[is_non_empty]
                if edited.edits.shape[1] < budget:
                    yield from extend_attacks(
                        user_indices,
                        edited.edits,
                        self._next_sites[sites],
                        torch.full_like(user_indices, self.site_count),
                    )

        return extend_attacks(users, users.new_empty(len(users), 0, 3), first_sites, end_sites)


def _iterate_ranges(starts: Tensor, ends: Tensor, chunk_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (range indices, values) for all values of the ranges [starts, ends), in chunks of `chunk_size`."""
    cumulative_sizes = (ends - starts).cumsum(0)
    total = int(cumulative_sizes[-1]) if len(cumulative_sizes) else 0
    for chunk_start in range(0, total, chunk_size):
        flat_indices = torch.arange(chunk_start, min(chunk_start + chunk_size, total), device=starts.device)
        range_indices = torch.searchsorted(cumulative_sizes, flat_indices, right=True)
        yield range_indices, flat_indices + (ends - cumulative_sizes)[range_indices]


def _build_item_pool(
    threat: Threat, items: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the item pool, and each site's offset and length in it, for the windows `items` [users, positions]."""
    similarity, item_count = threat.similarity, threat.similarity.item_count
    pool_offsets, counts = np.zeros((2, *items.shape, OP_COUNT), np.int64)
    counts[..., DELETE] = 1
    is_injectable = np.ones(item_count, bool) if threat.attacker_mask is None else threat.attacker_mask.cpu().numpy()
    if similarity.is_unconstrained:
        # The pool is the injectable items repeated twice, so each of them is followed by all the others.
        injectable_items = np.flatnonzero(is_injectable)
        pool_offsets[..., SUBSTITUTE] = injectable_items.searchsorted(items, side="right")
        counts[..., SUBSTITUTE] = len(injectable_items) - is_injectable[items]
        counts[..., INSERT] = len(injectable_items)
        return np.tile(injectable_items.astype(np.int32), 2), pool_offsets, counts

    unique_items, inverse = np.unique(items, return_inverse=True)
    item_lists = similarity.list_substitutes(unique_items)
    if threat.attacker_mask is not None:
        item_lists = [item_list.compress(is_injectable.take(item_list)) for item_list in item_lists]
    if threat.can_insert:
        for user, length in enumerate(lengths):
            is_legal = np.zeros(item_count, bool)
            window, list_indices = items[user, :length], inverse[user, :length].tolist()
            is_legal.put(np.concatenate([window, *(item_lists[index] for index in list_indices)]), True)
            item_lists.append(np.flatnonzero(is_legal & is_injectable).astype(np.int32))
    sizes = np.array([len(item_list) for item_list in item_lists])
    starts = sizes.cumsum() - sizes
    pool_offsets[..., SUBSTITUTE], counts[..., SUBSTITUTE] = starts[inverse], sizes[inverse]
    if threat.can_insert:
        pool_offsets[..., INSERT], counts[..., INSERT] = (
            starts[len(unique_items) :, None],
            sizes[len(unique_items) :, None],
        )
    # One padding item guarantees a non-empty pool.
    return np.concatenate([*item_lists, np.zeros(1, np.int32)]), pool_offsets, counts
