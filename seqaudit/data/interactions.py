"""In-memory representation of an interaction log, grouped by user."""

from dataclasses import dataclass

import numpy as np

from seqaudit.data.spec import DataSummary


@dataclass(frozen=True)
class Interactions:
    """User u's items, oldest first, are `items[code] for code in codes[offsets[u]:offsets[u + 1]]`."""

    users: list[str]
    items: list[str]
    codes: np.ndarray
    offsets: np.ndarray
    last_times: np.ndarray | None  # epoch seconds of each user's last item; None if the log has no timestamps
    summary: DataSummary
    first_item_times: np.ndarray | None = None  # epoch seconds of each item's first event, aligned with `items`
    # Epoch seconds (float64), aligned with `codes`. None unless the log has a time for each event.
    times: np.ndarray | None = None


@dataclass(frozen=True)
class LogRows:
    """A log with per-interaction metadata. The arrays are aligned with `log.codes`."""

    log: Interactions
    row_numbers: np.ndarray  # 1-based line of a text file, or row of a Parquet file
    seconds: np.ndarray | None
    ratings: np.ndarray | None
