"""Logs whose rows hold an item and the history before it, as Amazon Reviews 2023 and RecBole's benchmark files do.

A user may have one row, or a row for each event. The histories may be truncated to a window.
"""

from collections.abc import Callable

import numpy as np
import polars as pl

from seqaudit.core.errors import InputError
from seqaudit.data.table import strip_whitespace

OMITTED_COUNT = "omitted_count"  # name of the column that counts the leading items omitted from a row's history


def expand_histories(rows: pl.DataFrame, history_includes_item: bool) -> pl.DataFrame:
    """Return an event for each item of a row's `history` list, then one for its `item`, all with the row's values.

    Of a history that only extends the previous row's, the last item suffices. This keeps the result linear in size.
    """
    history, item = pl.col("history"), pl.col("item")
    rows = rows.with_columns(history.fill_null([]), item.cast(pl.String))
    if history_includes_item:
        without_last = history.list.head((history.list.len().cast(pl.Int64) - 1).clip(0))
        rows = rows.with_columns(pl.when(history.list.last() == item).then(without_last).otherwise(history))
    rows = rows.with_columns(item=history.list.concat(item))
    is_extension = (pl.col("user") == pl.col("user").shift()) & (history == item.shift())
    rows = rows.with_columns(
        pl.when(is_extension).then(item.list.tail(2)).otherwise(item),
        pl.when(is_extension).then(history.list.len() - 1).otherwise(0).alias(OMITTED_COUNT),
    )
    return strip_whitespace(rows.drop("history").explode("item", empty_as_null=True))


def merge_histories(
    row_numbers: np.ndarray,
    users: np.ndarray,
    items: np.ndarray,
    omitted_counts: np.ndarray,
    sort_keys: np.ndarray | None,
    is_newest_first: bool,
    format_location: Callable[[int], str],
) -> np.ndarray:
    """Return the indices of the distinct events of `expand_histories`, by user and oldest first.

    A row contributes its item, and the items of its history that no earlier row has contributed. Raises InputError
    unless every history equals the events that then precede its row's item.
    """
    starts = np.flatnonzero(np.diff(row_numbers, prepend=0))
    sizes = np.diff(starts, append=len(items))
    history_lengths = sizes - 1 + omitted_counts[starts]
    time_keys = [] if sort_keys is None else [sort_keys[starts]]
    order = np.lexsort([-starts if is_newest_first else starts, history_lengths, *time_keys, users[starts]])
    starts, sizes, history_lengths = starts[order], sizes[order], history_lengths[order]

    # The user's event count after a row is 1 + the greater of the previous count and the history's length.
    rank = pl.int_range(pl.len())
    event_count = rank + 1 + (pl.col("length") - rank).cum_max()
    rows = pl.DataFrame({"user": users[starts], "length": history_lengths})
    counts = rows.select(event_count.diff().fill_null(event_count).over("user")).to_series().to_numpy()
    is_conflict = counts > sizes
    counts = np.minimum(counts, sizes)
    indices = _concatenate_ranges(starts + sizes - counts, counts)

    if not is_conflict.any():
        expected_items = items[indices][_concatenate_ranges(counts.cumsum() - sizes, sizes)]
        differs = items[_concatenate_ranges(starts, sizes)] != expected_items
        is_conflict = np.logical_or.reduceat(differs, sizes.cumsum() - sizes)
    if is_conflict.any():
        raise InputError(
            f"{format_location(int(row_numbers[starts[is_conflict.argmax()]]))}the history, read oldest first, "
            "does not continue the user's earlier rows. Keep each user's last row, or pass --layout table "
            "to ignore the histories if every event has its own row"
        )
    return indices


def _concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
