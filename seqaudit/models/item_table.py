"""Dot products of query vectors with a table of item vectors.

On a CPU, reading a large table is amortized only over many rows, whose products would exceed the cache. Such a table is
therefore multiplied in blocks of BLOCK_ITEMS items.
"""

from collections.abc import Iterator
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from seqaudit.models.chunking import scale_chunk_size

BLOCK_ITEMS = 4096
_BLOCK_ROWS = 256
_MIN_BLOCKED_ITEMS = 100_000
_CHUNK_PRODUCTS = 1_600_000
_PACKING_BATCH_SIZE = 64
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")

ItemBlock = tuple[int, Tensor]  # the first item's index, and the products [rows, items] in a new tensor


def get_full_chunk_rows(item_count: int, device: torch.device) -> int:
    """Return the number of rows to multiply with all items in one call. It is a power of two."""
    return 1 << max(4, (scale_chunk_size(_CHUNK_PRODUCTS, device) // item_count).bit_length() - 1)


def can_use_onednn(x: Tensor) -> bool:
    return _HAS_ONEDNN and x.is_cpu and not torch.is_grad_enabled()


class ItemTable:
    """`vectors` and `bias` must not be modified afterwards, because packed copies are cached."""

    def __init__(self, vectors: Tensor, bias: Tensor | None = None) -> None:
        self.vectors, self._bias = vectors, bias
        self.is_blocked = vectors.is_cpu and len(vectors) > max(_MIN_BLOCKED_ITEMS, BLOCK_ITEMS)
        self.block_rows = _BLOCK_ROWS if self.is_blocked else get_full_chunk_rows(len(vectors), vectors.device)

    def __len__(self) -> int:
        return len(self.vectors)

    def __reduce__(self) -> tuple[type, tuple[Tensor, Tensor | None]]:
        """Omit the packed weights, which cannot be copied or pickled."""
        return type(self), (self.vectors, self._bias)

    def multiply_all(self, x: Tensor) -> Tensor:
        """Return the products [rows, items] for `x` [rows, width]."""
        if self.is_blocked:
            return torch.cat([block for _, block in self.multiply_blocks(x)], 1)
        if not (can_use_onednn(x) and len(x)):
            return F.linear(x, self.vectors, self._bias)
        # oneDNN compiles a kernel per shape, so the row count is padded to limit the number of distinct shapes.
        row_count = len(x)
        if padding_rows := -row_count % (1 << max(0, row_count.bit_length() - 3)):
            x = torch.cat([x, x[:padding_rows]])
        # On a packed table, this private operator is up to 1.5 times faster than F.linear. It is also used for one row,
        # where F.linear's rounding depends on the item's index, so that equal vectors would not tie.
        return torch.ops.mkldnn._linear_pointwise(x, self._packed_vectors, self._bias, "none", [], "")[:row_count]

    def multiply_items(self, x: Tensor, items: Tensor) -> Tensor:
        """Return the products [groups, n, rows] for `x` [groups, rows, width] and `items` [groups, n]."""
        products = F.embedding(items, self.vectors) @ x.mT
        return products if self._bias is None else products.add_(self._bias[items][..., None])

    def multiply_blocks(self, x: Tensor) -> Iterator[ItemBlock]:
        """Yield the products with each block of items. `x` should have at most `block_rows` rows."""
        for start, block_table in self._block_tables if self.is_blocked else [(0, self)]:
            yield start, block_table.multiply_all(x)[:, : len(self) - start]

    def multiply_items_and_blocks(self, x: Tensor, items: Tensor) -> tuple[Tensor, Iterator[ItemBlock]]:
        """Return the products with `items` [rows, n], and an iterator over the products with each block.

        Both use the same kernel and therefore the same rounding, so equal vectors tie.
        """
        unique_items, inverse_indices = items.unique(return_inverse=True)
        item_products = torch.cat(
            [self._build_padded_block(chunk).multiply_all(x) for chunk in unique_items.split(BLOCK_ITEMS)], 1
        ).gather(1, inverse_indices)

        def generate_blocks() -> Iterator[ItemBlock]:
            for start, block in self.multiply_blocks(x):
                # An item must tie with itself, regardless of the kernel's rounding.
                rows, columns = (items // BLOCK_ITEMS == start // BLOCK_ITEMS).nonzero(as_tuple=True)
                block[rows, items[rows, columns] - start] = item_products[rows, columns]
                yield start, block

        return item_products, generate_blocks()

    @cached_property
    def _block_tables(self) -> list[tuple[int, "ItemTable"]]:
        tail_start = len(self) - len(self) % BLOCK_ITEMS
        tables = [
            (start, self._select_items(slice(start, start + BLOCK_ITEMS)))
            for start in range(0, tail_start, BLOCK_ITEMS)
        ]
        if tail_start < len(self):
            tables.append((tail_start, self._build_padded_block(torch.arange(tail_start, len(self)))))
        return tables

    def _build_padded_block(self, items: Tensor) -> "ItemTable":
        """Pad `items` to BLOCK_ITEMS, so that every block has the same shape and uses the same kernel."""
        return self._select_items(F.pad(items, (0, BLOCK_ITEMS - len(items))))

    def _select_items(self, items: Tensor | slice) -> "ItemTable":
        return ItemTable(self.vectors[items], None if self._bias is None else self._bias[items])

    @cached_property
    def _packed_vectors(self) -> Tensor:
        """Cached because oneDNN otherwise reorders the table in each call, which dominates the cost for few rows."""
        return torch.ops.mkldnn._reorder_linear_weight(self.vectors.contiguous(), _PACKING_BATCH_SIZE)
