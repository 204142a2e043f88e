"""The constraints that a baseline puts on a candidate's audit: its users, targets and legal substitutes.

Under its own cosine similarities, a model with widely spread embeddings has few legal edits and appears robust.
pairing.json therefore stores the directions of the item vectors that the audit used. Substitute lists would be
smaller for some models, but would not cover the items that a newer log adds to the users' windows.

A report also records percentiles of the substitute count over the items in its users' windows. The candidate's items
are sorted by that count, and each item's threshold is lowered until it has the baseline's count at its percentile.
"""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.similarity import ItemVectors, Similarity, StoredVectors
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.core.progress import Progress
from seqaudit.gate.policy import TARGET_SETTINGS, describe_differences
from seqaudit.models.histories import Histories
from seqaudit.models.item_map import UNKNOWN_INDEX, ItemMap
from seqaudit.models.recommender import Recommender
from seqaudit.operations.audit.comparison import is_catalog_survey
from seqaudit.operations.audit.pairing import UserGains, list_targets, pack_bytes, unpack_array, unpack_ids
from seqaudit.operations.audit.plan import AuditPlan
from seqaudit.operations.audit.result import PERCENTILE_COUNT, Pairing, PinnedSimilarity, Report

MAX_STORED_VALUES = 4_000_000  # 11 MB of text
COSINE_ERROR = 1e-4  # upper bound on the error that int16 quantization adds to a cosine
_VECTOR_DTYPE = "<i2"
_FLOAT32_ERROR = 1e-6  # thresholds are stored as float32, and rounding must not exclude the last substitute


def pin_similarity(vectors: ItemVectors, missing_items: int = 0) -> PinnedSimilarity:
    """Return the hash of the quantized `vectors`, with the packed data if it has at most MAX_STORED_VALUES values."""
    ids = json.dumps(vectors.items.ids, separators=(",", ":")).encode()
    directions = _quantize_vectors(vectors.embeddings)
    digest = hashlib.sha256(ids)
    digest.update(directions.data)
    is_stored = directions.size <= MAX_STORED_VALUES
    return PinnedSimilarity(
        model=vectors.summary,
        sha256=digest.hexdigest(),
        width=directions.shape[1],
        missing_items=missing_items,
        items=pack_bytes(ids) if is_stored else None,
        vectors=pack_bytes(directions.tobytes(), compress=False) if is_stored else None,
    )


def find_pinned_vectors(
    pinned: PinnedSimilarity, model: Recommender, similarity_from: Recommender | None
) -> ItemVectors | None:
    """Return the vectors that `pinned` identifies, from a model with the same hash or from its packed data, or None."""
    if pin_similarity(similarity_from or model).sha256 == pinned.sha256:
        return similarity_from or model
    if similarity_from is not None:
        name = quote_value(pinned.model.name)
        raise InputError(f"similarity_from must be the model whose similarities the report used, which is {name}")
    if pinned.items is None or pinned.vectors is None:
        return None
    ids = unpack_ids(pinned.items, pinned.model.items)
    directions = unpack_array(pinned.vectors, _VECTOR_DTYPE, len(ids), pinned.width)
    return StoredVectors(ItemMap(ids), torch.from_numpy(directions.astype(np.float32)), pinned.model)


def require_pinned_vectors(
    pinned: PinnedSimilarity, model: Recommender, similarity_from: Recommender | None
) -> ItemVectors:
    if (vectors := find_pinned_vectors(pinned, model, similarity_from)) is None:
        raise InputError(
            f"the item vectors of {quote_value(pinned.model.name)} are not stored with the report (pairing.json is "
            f"missing, or they exceed {MAX_STORED_VALUES:,} values): pass that model as --similarity-from"
        )
    return vectors


def _quantize_vectors(embeddings: Tensor) -> np.ndarray:
    """Scale each row to the int16 range and round. Idempotent, so the hash is stable across a chain of baselines."""
    rows = embeddings.detach().float().cpu().numpy()
    max_magnitudes = np.abs(rows).max(1, keepdims=True).clip(min=np.finfo(np.float32).tiny)
    return np.rint(rows / max_magnitudes * np.float32(np.iinfo(_VECTOR_DTYPE).max)).astype(_VECTOR_DTYPE, order="C")


@dataclass(frozen=True)
class WindowItems:
    """The distinct items in the users' windows. Attacks favor recent items, so the nth newest has weight 1 / n."""

    indices: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_histories(cls, model: Recommender, histories: Histories) -> Self:
        items, ends = histories.items.cpu().numpy(), (histories.starts + histories.lengths).cpu().numpy()
        window_lengths = model.get_window_lengths(histories.lengths).cpu().numpy()
        weights = np.zeros(len(model.items))
        for offset_from_end in range(1, int(window_lengths.max()) + 1):
            item_indices = ends[window_lengths >= offset_from_end] - offset_from_end
            np.add.at(weights, items.take(item_indices), 1 / offset_from_end)
        indices = np.flatnonzero(weights)
        return cls(indices, weights[indices])

    def select(self, mask: np.ndarray) -> Self:
        """Keep the items for which `mask` [catalog] is True."""
        selected = mask[self.indices]
        return type(self)(self.indices[selected], self.weights[selected])

    def compute_percentiles(self, similarity: Similarity, progress: Progress) -> list[int]:
        counts = similarity.count_substitutes(self.indices, progress)
        quantiles = np.arange(PERCENTILE_COUNT) / PERCENTILE_COUNT
        return np.quantile(counts, quantiles, weights=self.weights, method="inverted_cdf").tolist()

    def compute_thresholds(self, similarity: Similarity, percentiles: list[int], progress: Progress) -> np.ndarray:
        """Return float32 [catalog] thresholds that reach `percentiles`, with NaN where `min_similarity` suffices."""
        counts = similarity.count_substitutes(self.indices, progress)
        order = counts.argsort(kind="stable")
        weights = self.weights[order] / self.weights.sum()
        midpoints = weights.cumsum() - weights / 2
        required_counts = np.array(percentiles)[(midpoints * len(percentiles)).astype(int)].clip(
            max=similarity.item_count - 1
        )
        has_too_few = counts[order] < required_counts
        items = self.indices[order][has_too_few]
        thresholds = np.full(similarity.item_count, np.nan, np.float32)
        thresholds[items] = similarity.find_thresholds(items, required_counts[has_too_few]) - _FLOAT32_ERROR
        return thresholds


@dataclass(frozen=True)
class BaselineConstraints:
    reference: ItemVectors | None  # the vectors that define similarity; None means the audited model's
    user_count: int = 0
    promotion_user_count: int = 0
    user_keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # empty without pairing.json
    targets: list[int] = field(default_factory=list)
    chooses_targets: bool = True  # whether the audit adds targets by its own settings
    is_pinned: bool = False  # whether similarities come from the baseline's vectors


def get_baseline_constraints(
    model: Recommender, similarity_from: Recommender | None, plan: AuditPlan
) -> BaselineConstraints:
    if (baseline := plan.baseline) is None:
        return BaselineConstraints(similarity_from)
    vectors = _find_reference_vectors(baseline.pairing, model, similarity_from)
    user_keys = UserGains.from_report(baseline).keys if baseline.pairing.has_user_results else np.empty(0, np.int64)
    has_other_targets = bool(describe_differences(baseline.settings, plan.spec, TARGET_SETTINGS))
    targets = [] if is_catalog_survey(plan.spec) and not has_other_targets else list_targets(baseline)
    target_indices = [index for index in model.items.find_indices(targets).tolist() if index != UNKNOWN_INDEX]
    reference = None if vectors is model else vectors
    return BaselineConstraints(
        reference,
        baseline.users,
        baseline.count_sampled_users(is_promotion=True) if list_targets(baseline) else 0,
        user_keys,
        target_indices,
        has_other_targets or not target_indices,
        vectors is not None,
    )


def _find_reference_vectors(
    pairing: Pairing, model: Recommender, similarity_from: Recommender | None
) -> ItemVectors | None:
    """Return the baseline's vectors, or None if its `substitute_counts` must be used instead."""
    if pairing.similarity is None:
        return similarity_from
    if pairing.substitute_counts is None:
        return require_pinned_vectors(pairing.similarity, model, similarity_from)
    vectors = find_pinned_vectors(pairing.similarity, model, similarity_from)
    if vectors is None:
        return None
    missing_count = (vectors.items.find_indices(model.items.ids) == UNKNOWN_INDEX).sum()
    return None if 2 * missing_count > len(model.items) else vectors


def find_required_counts(
    baseline: Report | None,
    constraints: BaselineConstraints,
    similarity: Similarity,
    window_items: WindowItems,
    progress: Progress,
) -> list[int] | None:
    """Return the substitute count percentiles to reach, or None if pinned vectors or `nearest` fix the counts."""
    if baseline is None or baseline.settings.nearest is not None:
        return None
    pairing = baseline.pairing
    if constraints.is_pinned and not similarity.missing_from_reference and pairing.required_substitute_counts is None:
        return None
    if pairing.substitute_counts is not None:
        return pairing.substitute_counts
    # Pairing format 1 has vectors and no counts, so the pinned items set the counts for the new ones.
    pinned_items = window_items.select(similarity.get_pinned_mask())
    return pinned_items.compute_percentiles(similarity, progress) if len(pinned_items.indices) else None
