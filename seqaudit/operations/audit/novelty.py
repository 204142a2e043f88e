"""Decides which of a candidate's items are new since the baseline.

An item is new if the baseline's private data lacks it, or if its first event is later than the last event of the
baseline's log. Where neither can be evaluated, the item is undecided.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from seqaudit.data.interactions import Interactions
from seqaudit.models.item_map import UNKNOWN_INDEX
from seqaudit.operations.audit.pairing import unpack_ids
from seqaudit.operations.audit.plan import AuditPlan
from seqaudit.operations.audit.result import Novelty, Report

if TYPE_CHECKING:  # `seqaudit compare` must not import torch
    from seqaudit.models.recommender import Recommender


@dataclass(frozen=True)
class ItemNovelty:
    """Boolean masks over the model's items."""

    is_new: np.ndarray
    is_undecided: np.ndarray  # all True without a baseline
    gated: np.ndarray  # new or undecided, and not in `allowed_items`; all False without a baseline
    summary: Novelty | None  # None without a baseline

    @property
    def has_gated_new_items(self) -> bool:
        return bool((self.gated & self.is_new).any())

    def get_is_new(self, index: int) -> bool | None:
        return None if self.is_undecided[index] else bool(self.is_new[index])


def get_last_event_time(data: Interactions) -> float | None:
    return None if data.last_times is None else float(data.last_times.max())


def read_catalog(report: Report) -> list[str] | None:
    """Return the ids of the audited model's items, or None if the report has no private data that lists them."""
    pairing = report.pairing
    packed_ids = pairing.catalog
    # Reports without `catalog` list the ids with the pinned vectors, which may be those of another model.
    if packed_ids is None and pairing.similarity and pairing.similarity.model == report.model:
        packed_ids = pairing.similarity.items
    return None if packed_ids is None else unpack_ids(packed_ids, report.model.items)


def find_new_items(model: Recommender, data: Interactions, plan: AuditPlan) -> ItemNovelty:
    if plan.baseline is None:
        no_items = np.zeros(len(model.items), bool)
        return ItemNovelty(no_items, ~no_items, no_items, None)
    first_times = np.full(len(model.items), np.nan)
    if data.first_item_times is not None:
        indices = model.items.find_indices(data.items)
        first_times[indices[indices != UNKNOWN_INDEX]] = data.first_item_times[indices != UNKNOWN_INDEX]
    return classify_items(model.items.ids, model.summary.sha256, first_times, plan.baseline, plan.limits.allowed_items)


def classify_items(
    ids: Sequence[str], model_sha256: str, first_times: np.ndarray, baseline: Report, allowed_items: list[str]
) -> ItemNovelty:
    """Classify the candidate's `ids`. `first_times` holds each item's first event time, or NaN if it is unknown."""
    is_same_model = _is_baseline_model(model_sha256, baseline)
    is_new, is_decided = np.zeros(len(ids), bool), np.full(len(ids), is_same_model)
    last_time = baseline.last_event_time
    # If the log starts after the baseline's ends, every item's first event is later, old or new.
    if not is_same_model and last_time is not None and (first_times <= last_time).any():
        is_new = first_times > last_time
        # More old items than the baseline's model had prove that some new item has backdated events.
        has_backdated_items = (first_times <= last_time).sum() > baseline.model.items
        is_decided = is_new if has_backdated_items else ~np.isnan(first_times)
    if (catalog := read_catalog(baseline)) is not None:
        is_new, is_decided = is_new | ~_find_members(ids, catalog), np.ones(len(ids), bool)
    gated = (is_new | ~is_decided) & ~_find_members(ids, allowed_items)
    summary = Novelty(
        baseline_sha256=baseline.model.sha256,
        new_items=int((gated & is_new).sum()),
        undecided_items=int((gated & ~is_new).sum()),
        allowed_items=allowed_items,
    )
    return ItemNovelty(is_new, ~is_decided, gated, summary)


def reclassify_items(report: Report, baseline: Report, allowed_items: list[str]) -> Report:
    """Return the finished `report` with its novelty relative to `baseline`. Without the log, only catalogs are used."""
    previous = report.novelty
    is_same_baseline = previous is not None and previous.baseline_sha256 == baseline.model.sha256
    if previous and is_same_baseline and set(previous.allowed_items) <= set(allowed_items):
        return report.model_copy(update={"novelty": previous.model_copy(update={"allowed_items": allowed_items})})
    listed_ids = [entry.item for entry in report.promotable_items]
    ids = list(dict.fromkeys([*listed_ids, *(read_catalog(report) or [])]))
    novelty = classify_items(ids, report.model.sha256, np.full(len(ids), np.nan), baseline, allowed_items)
    assert novelty.summary is not None
    unknown_count = 0 if _is_baseline_model(report.model.sha256, baseline) else report.model.items - len(ids)
    unmeasured_count = int(novelty.gated[len(listed_ids) :].sum()) + unknown_count
    undecided_count = novelty.summary.undecided_items + unknown_count
    coverage = {"unconfirmed_new_items": unmeasured_count, "unscreened_new_payloads": 0, "unlisted_new_reach": None}
    return report.model_copy(
        update={
            "novelty": novelty.summary.model_copy(update={"undecided_items": undecided_count}),
            "reach_survey": report.reach_survey and report.reach_survey.model_copy(update=coverage),
            "promotable_items": [
                entry.model_copy(update={"is_new": novelty.get_is_new(index)})
                for index, entry in enumerate(report.promotable_items)
            ],
        }
    )


def _is_baseline_model(model_sha256: str, baseline: Report) -> bool:
    return bool(model_sha256) and model_sha256 == baseline.model.sha256


def _find_members(ids: Sequence[str], members: Sequence[str]) -> np.ndarray:
    member_set = set(members)
    return np.fromiter((item in member_set for item in ids), bool, len(ids))
