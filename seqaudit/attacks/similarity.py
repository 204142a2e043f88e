"""The similarity constraint on substitutions. Substitute lists are computed on demand, never as a full matrix."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqaudit.core.errors import InputError
from seqaudit.core.progress import Progress, ignore_progress
from seqaudit.core.records import ModelSummary
from seqaudit.core.threads import CancellationCheck, map_on_threads
from seqaudit.evaluation.ranking import get_catalog_chunk_rows, mask_columns, select_top_k
from seqaudit.models.item_map import UNKNOWN_INDEX, ItemMap
from seqaudit.models.item_table import ItemBlock, ItemTable
from seqaudit.models.recommender import Recommender

_MAX_CACHED_SUBSTITUTES = 50_000_000
_SUBSTITUTE_CHUNK_SIZE = 4_000_000
_ITEMS_PER_TASK = 1024
_MAX_PREFETCH_ITEM_COUNT = 20_000  # the largest catalog for which get_cached prefetches
# Cosines within _FLOAT32_TOLERANCE of a threshold are recomputed in float64, so that results do not depend on the
# batch.
_FLOAT32_TOLERANCE = 1e-4
_FLOAT64_TOLERANCE = 1e-12


class ItemVectors(Protocol):
    """The attributes of a model that determine item similarities."""

    @property
    def items(self) -> ItemMap: ...

    @property
    def embeddings(self) -> Tensor: ...

    @property
    def summary(self) -> ModelSummary: ...


class Similarity:
    """Item b is a legal substitute for item a if their cosine similarity is at least a's threshold."""

    def __init__(
        self,
        model: Recommender,
        min_similarity: float,
        nearest: int | None = None,
        reference: ItemVectors | None = None,
        thresholds: np.ndarray | None = None,
    ) -> None:
        """`thresholds` [items] replaces `min_similarity` for each item where it is not NaN."""
        self.item_count, self.device = len(model.items), model.device
        self._model, self._nearest = model, nearest
        self.is_unconstrained = min_similarity <= -1 if nearest is None else nearest >= self.item_count - 1
        self._thresholds = torch.full((self.item_count,), min_similarity, dtype=torch.double, device=self.device)
        if thresholds is not None:
            self._thresholds = self._thresholds.new_tensor(thresholds).nan_to_num(min_similarity)
        self._substitute_counts = np.full(self.item_count, self.item_count - 1 if self.is_unconstrained else -1)
        self._cached_substitutes: dict[int, np.ndarray] = {}
        self._cache_capacity = _MAX_CACHED_SUBSTITUTES
        self._reference: Tensor | None = None
        self.missing_from_reference = 0
        if reference is not None:
            self._set_reference(reference)

    @classmethod
    def get_cached(cls, model: Recommender, min_similarity: float, nearest: int | None) -> "Similarity":
        """Return an instance for repeated small requests.

        `model.cache` holds the most recent one, and each cache hit prefetches the substitutes of a few more items.
        """
        cached_parameters, similarity = model.cache.get(cls, (None, None))
        if cached_parameters != (min_similarity, nearest):
            similarity = cls(model, min_similarity, nearest)
            model.cache[cls] = (min_similarity, nearest), similarity
        elif len(similarity._cached_substitutes) < similarity.item_count <= _MAX_PREFETCH_ITEM_COUNT:
            similarity.count_substitutes(
                np.flatnonzero(similarity._substitute_counts < 0)[: 2 * get_catalog_chunk_rows(model)]
            )
        return similarity

    def _set_reference(self, reference: ItemVectors) -> None:
        indices = torch.as_tensor(reference.items.find_indices(self._model.items.ids), device=self.device)
        self._in_reference = indices != UNKNOWN_INDEX
        self._reference = reference.embeddings.to(self.device)[indices]
        self.missing_from_reference = int((~self._in_reference).sum())
        if 2 * self.missing_from_reference > self.item_count:
            raise InputError(
                f"the baseline or similarity_from model lacks {self.missing_from_reference:,} of this model's "
                f"{self.item_count:,} items, so the two models use different item ids"
            )

    def get_pinned_mask(self) -> np.ndarray:
        """Return bool [items]: whether the reference has the item. There must be a reference."""
        return self._in_reference.cpu().numpy()

    def compute_cosines(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the float64 cosine similarities of the item indices `first` and `second`, with broadcasting."""

        def compute_cosine(table: Tensor) -> Tensor:
            first_vectors, second_vectors = (
                vectors.div_(torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp_(min=1e-30))
                for vectors in (torch.embedding(table, items).double() for items in (first, second))
            )
            return (first_vectors * second_vectors).sum(-1).clamp_(-1, 1)

        if self._reference is None:
            return compute_cosine(self._model.embeddings)
        # Items missing from the reference use the model's embeddings. Otherwise they would have no substitutes and
        # appear robust.
        both_in_reference = self._in_reference[first] & self._in_reference[second]
        return torch.where(both_in_reference, compute_cosine(self._reference), compute_cosine(self._model.embeddings))

    def meets_threshold(self, old: Tensor, cosines: Tensor) -> Tensor:
        """Return whether `cosines` meet the thresholds of `old`. With `nearest`, call `count_substitutes` first."""
        return (cosines >= self._thresholds[old] - _FLOAT64_TOLERANCE) | self.is_unconstrained

    def count_substitutes(self, items: np.ndarray, progress: Progress = ignore_progress) -> np.ndarray:
        """Return the number of legal substitutes of each of `items`."""
        missing = np.unique(items[self._substitute_counts[items] < 0])

        def report_progress(*_: int) -> None:
            progress("listing substitutes", int((self._substitute_counts[missing] >= 0).sum()), len(missing))

        @torch.no_grad()
        def list_part(part: np.ndarray, check_cancelled: CancellationCheck) -> None:
            for chunk in self._iterate_chunks(part):
                check_cancelled()
                self._compute_substitutes(chunk)

        # NumPy scans the cosines on one core, so parts run on threads. The first fills the caches that they share.
        parts = np.array_split(missing, max(1, len(missing) // _ITEMS_PER_TASK))
        list_part(parts[0], report_progress)
        if len(parts) > 1:
            map_on_threads(list_part, parts[1:], self.device, report_progress)
        return self._substitute_counts[items]

    def find_thresholds(self, items: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return each item's cosine with its nth most similar item, for n in `counts` (1 to item_count - 1)."""
        thresholds, chunk_size = np.empty(len(items)), get_catalog_chunk_rows(self._model)
        for start in range(0, len(items), chunk_size):
            chunk = slice(start, start + chunk_size)
            indices, ranks = (torch.as_tensor(values[chunk], device=self.device) for values in (items, counts))
            nearest_items = select_top_k(
                torch.cat([block for _, block in self._compute_float32_cosines(indices)], 1), int(ranks.max())
            )[1]
            thresholds[chunk] = (
                self.compute_cosines(indices, nearest_items.gather(1, ranks[:, None] - 1)[:, 0]).cpu().numpy()
            )
        return thresholds

    def list_substitutes(self, items: np.ndarray) -> list[np.ndarray]:
        """Return the legal substitutes of each of `items`, in index order."""
        missing = [item for item in items.tolist() if item not in self._cached_substitutes]
        computed = {}
        for chunk in self._iterate_chunks(np.array(missing)) if missing else ():
            computed.update(self._compute_substitutes(chunk))
        return [computed[item] if item in computed else self._cached_substitutes[item] for item in items.tolist()]

    def _iterate_chunks(self, items: np.ndarray) -> Iterator[np.ndarray]:
        """Yield chunks of `items`. Chunks grow to the table's block size if the previous chunk's lists were short."""
        offset, min_size = 0, get_catalog_chunk_rows(self._model)
        max_size = self._model.unit_table.block_rows if self._nearest is None else min_size
        chunk_size = min_size
        while offset < len(items):
            chunk = items[offset : offset + chunk_size]
            yield chunk
            offset += len(chunk)
            chunk_size = max(
                min_size, min(max_size, _SUBSTITUTE_CHUNK_SIZE // max(1, int(self._substitute_counts[chunk].max())))
            )

    def _compute_substitutes(self, host_items: np.ndarray) -> dict[int, np.ndarray]:
        items = torch.as_tensor(host_items, device=self.device)
        blocks: Iterable[ItemBlock] = self._compute_float32_cosines(items)
        if self._nearest is not None:
            blocks = list(blocks)
            nearest_items = select_top_k(torch.cat([block for _, block in blocks], 1), self._nearest)[1]
            self._thresholds[items] = self.compute_cosines(items[:, None], nearest_items).amin(1)
        thresholds = self._thresholds[items].float()
        rows, candidates, cosines = _select_above_threshold(blocks, thresholds - _FLOAT32_TOLERANCE)
        is_legal = cosines >= (thresholds + _FLOAT32_TOLERANCE).index_select(0, rows)
        (borderline,) = (~is_legal).nonzero(as_tuple=True)
        old = items[rows[borderline]]
        is_legal[borderline] = self.meets_threshold(old, self.compute_cosines(old, candidates[borderline]))

        # NumPy applies a boolean mask several times faster than torch.
        legal_rows, flat = (tensor.int().cpu().numpy()[is_legal.cpu().numpy()] for tensor in (rows, candidates))
        counts = np.diff(legal_rows.searchsorted(np.arange(len(items) + 1, dtype=np.int32)))
        ends = counts.cumsum().tolist()
        substitutes = {
            item: flat[start:end] for item, start, end in zip(host_items.tolist(), [0, *ends[:-1]], ends, strict=True)
        }
        self._substitute_counts[host_items] = counts
        if len(flat) <= self._cache_capacity:
            self._cache_capacity -= len(flat)
            self._cached_substitutes.update(substitutes)
        return substitutes

    def _compute_float32_cosines(self, items: Tensor) -> Iterator[ItemBlock]:
        """Yield blocks of float32 cosine similarities between `items` and every other item."""
        unit_table = self._model.unit_table if self._reference is None else self._unit_reference
        model_blocks = (
            self._model.unit_table.multiply_blocks(self._model.unit_embeddings[items])
            if self.missing_from_reference
            else None
        )
        for block_start, cosines in unit_table.multiply_blocks(unit_table.vectors[items]):
            if model_blocks is not None:
                both_in_reference = (
                    self._in_reference[items, None] & self._in_reference[block_start : block_start + cosines.shape[1]]
                )
                cosines = cosines.where(both_in_reference, next(model_blocks)[1])
            yield block_start, mask_columns(cosines, items[:, None] - block_start)

    @cached_property
    def _unit_reference(self) -> ItemTable:
        assert self._reference is not None
        return ItemTable(F.normalize(self._reference, dim=1, eps=1e-30))


def _select_above_threshold(blocks: Iterable[ItemBlock], thresholds: Tensor) -> list[Tensor]:
    """Return the rows, columns and values of the entries that meet their row's threshold, in row-major order."""
    block_entries = []
    for block_start, values in blocks:
        if values.is_cpu:
            # NumPy scans a sparse mask several times faster than torch.
            flat = np.flatnonzero(values.numpy() >= thresholds.numpy()[:, None])
            host_rows = flat // values.shape[1]  # vectorized, unlike np.divmod
            rows, columns = map(torch.from_numpy, (host_rows, flat - host_rows * values.shape[1]))
            selected_values = torch.from_numpy(values.numpy().take(flat))
        else:
            rows, columns = (values >= thresholds[:, None]).nonzero(as_tuple=True)
            selected_values = values[rows, columns]
        block_entries.append([rows, columns + block_start, selected_values])
    if len(block_entries) == 1:
        return block_entries[0]
    merged = [torch.cat(field) for field in zip(*block_entries, strict=True)]
    order = merged[0].argsort(stable=True)
    return [field[order] for field in merged]


@dataclass(frozen=True)
class StoredVectors:
    items: ItemMap
    embeddings: Tensor
    summary: ModelSummary
