"""Synchronous calls that search a dataset's items and read a user's history, so that the web process parses no log."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import nsmallest
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

import seqaudit
from models_store.records import Dataset
from seqaudit.core.formatting import quote_value
from seqaudit.core.progress import Progress
from seqaudit.core.records import Record
from workers.context import WorkerContext, load_parsed_log, load_titles

if TYPE_CHECKING:
    from seqaudit.data.interactions import Interactions


class Item(Record):
    id: str
    title: str | None


class Items(Record):
    items: list[Item]


class UserHistory(Record):
    user: str
    sequence: list[Item] = Field(description="oldest first, without the user's last item")
    next_item: Item = Field(description="the user's last item")
    timestamps: list[float] | None = Field(description="of `sequence`, in epoch seconds; null if the log has none")
    query_timestamp: float | None = Field(description="the time of `next_item`")


@dataclass(frozen=True)
class _Catalog:
    log: "Interactions"
    titles: dict[str, str]
    item_counts: dict[str, int]

    def get_item(self, item_id: str) -> Item:
        return Item(id=item_id, title=self.titles.get(item_id))


def _get_catalog(context: WorkerContext, dataset_id: str) -> _Catalog:
    store, catalogs = context.store, context.cache.catalogs
    if dataset_id not in catalogs:
        if (log := load_parsed_log(store, dataset_id)) is None:
            with store.read_session() as session:
                options = session.get_one(Dataset, dataset_id).options
            with store.fetch_temporarily(store.get_file(dataset_id, Dataset.FILE)) as path:
                log = seqaudit.load_data(path, **options)
        item_counts = dict(zip(log.items, np.bincount(log.codes, minlength=len(log.items)).tolist(), strict=True))
        catalogs[dataset_id] = _Catalog(log, load_titles(store, dataset_id), item_counts)
    return catalogs[dataset_id]


def _get_item_ids(context: WorkerContext, inputs: dict[str, Any], catalog: _Catalog) -> list[str]:
    """Return the model's item ids if `inputs` has a model, and otherwise the log's."""
    return list(context.cache.get_model(inputs["model"]).items.ids) if "model" in inputs else catalog.log.items


def search_items(context: WorkerContext, inputs: dict[str, Any], spec: dict[str, Any], _progress: Progress) -> str:
    """Return the items in spec["ids"], or else those whose id and title contain every word of spec["query"]."""
    catalog, query = _get_catalog(context, inputs["dataset"]), spec["query"].strip().casefold()
    words = query.split()

    def find_matches() -> Iterator[tuple[bool, int, str]]:
        for item_id in _get_item_ids(context, inputs, catalog):
            names = item_id.casefold(), catalog.titles.get(item_id, "").casefold()
            if all(word in names[0] or word in names[1] for word in words):
                yield not (query and query in names), -catalog.item_counts.get(item_id, 0), item_id

    item_ids = spec["ids"] or [item_id for *_, item_id in nsmallest(spec["limit"], find_matches())]
    return Items(items=[catalog.get_item(item_id) for item_id in item_ids]).model_dump_json()


def read_history(context: WorkerContext, inputs: dict[str, Any], spec: dict[str, Any], _progress: Progress) -> str:
    """Return the history of spec["user"], or of a random user, without the items that the model does not know."""
    catalog, user = _get_catalog(context, inputs["dataset"]), spec["user"]
    log, known_ids = catalog.log, set(_get_item_ids(context, inputs, catalog))
    if user is not None and user not in log.users:
        raise seqaudit.InputError(f"user: the log has no user {quote_value(user)}")
    is_known = np.array([item_id in known_ids for item_id in log.items])[log.codes]
    has_history = np.add.reduceat(is_known, log.offsets[:-1], dtype=np.int64) >= 2
    if user is None and not has_history.any():
        raise seqaudit.InputError("no user in the log has two items that the model knows")
    index = np.random.default_rng().choice(np.flatnonzero(has_history)) if user is None else log.users.index(user)
    if not has_history[index]:
        raise seqaudit.InputError(f"user: {quote_value(user)} has fewer than two items that the model knows")
    rows = log.offsets[index] + np.flatnonzero(is_known[log.offsets[index] : log.offsets[index + 1]])
    *sequence, next_item = (catalog.get_item(log.items[code]) for code in log.codes[rows])
    times = None if log.times is None else log.times[rows].tolist()
    return UserHistory(
        user=log.users[index],
        sequence=sequence,
        next_item=next_item,
        timestamps=times and times[:-1],
        query_timestamp=times and times[-1],
    ).model_dump_json()


LOOKUP_HANDLERS = {"search_items": search_items, "read_history": read_history}
