"""Reads a log file into per-user histories, optionally filtered to its k-core."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from seqaudit.core.errors import InputError
from seqaudit.core.files import hash_file
from seqaudit.core.formatting import quote_value
from seqaudit.data.columns import RatingOptions, add_rating_column, has_log_columns
from seqaudit.data.events import factorize_ids, read_events, validate_ids
from seqaudit.data.formats import open_table
from seqaudit.data.history_column import OMITTED_COUNT, merge_histories
from seqaudit.data.interactions import Interactions, LogRows
from seqaudit.data.layouts import find_layout
from seqaudit.data.parquet import hash_parts
from seqaudit.data.spec import DataSpec, DataSummary, TieOrder
from seqaudit.data.table import ROW_NUMBER, Table, get_source_name
from seqaudit.data.timestamps import MIN_EPOCH_SECONDS, Timestamps, parse_timestamps

_SORT_CHUNK_SIZE = 30_000
_OVERLAP_SAMPLE_ROWS = 1000
# Late events and concatenated exports make some steps of a sorted file run opposite to its sort direction.
MAX_OUT_OF_ORDER_SHARE = 0.05
# Among users with at least 2 events, the share whose last item may depend on an unknown tie order.
MAX_AMBIGUOUS_SHARE = 0.02
_MAX_UNSORTED_DECREASING_SHARE = 2 / 3
_SECONDS_PER_HOUR = 3600  # local midnights are whole hours apart, but not always whole days
# Real logs converge in a few dozen rounds. A log whose user-item graph is a path needs one round per edge.
MAX_K_CORE_ROUNDS = 300


def group_by_user(users: np.ndarray) -> np.ndarray:
    """Return the events' indices sorted by user, with each user's in file order."""
    # With the index in the low bits, a plain sort is stable, and several times faster than argsort.
    packed = users.astype(np.int64) << 32
    packed |= np.arange(len(users), dtype=np.uint32)
    packed.sort()
    return packed.astype(np.uint32)


def split_by_user(order: np.ndarray, offsets: np.ndarray) -> Iterator[np.ndarray]:
    """Yield views of `order`, split at user boundaries. Processing all events at once would double peak memory."""
    boundaries = offsets[offsets.searchsorted(np.arange(0, len(order), _SORT_CHUNK_SIZE))]
    return (order[start:stop] for start, stop in pairwise([*boundaries, len(order)]))


def sort_histories(order: np.ndarray, offsets: np.ndarray, users: np.ndarray, *keys: np.ndarray) -> None:
    """Sort each user's span `offsets[u]:offsets[u + 1]` of `order` by `keys`, stably and in place."""
    for chunk in split_by_user(order, offsets):
        chunk[:] = chunk[_argsort_stably([key[chunk] for key in (users, *keys)])]


def _argsort_stably(keys: list[np.ndarray]) -> np.ndarray:
    """Return the indices that sort by `keys`, of which the first is the most significant."""
    if len(keys[0]) and all(key.dtype.kind == "i" for key in keys):
        fields = [*keys, np.arange(len(keys[0]))]
        widths = [(int(field.max()) - int(field.min())).bit_length() for field in fields]
        if sum(widths) < 64:
            # As in `group_by_user`, a plain sort of packed integers is several times faster than argsort.
            packed = np.zeros(len(keys[0]), np.int64)
            for field, width in zip(fields, widths, strict=True):
                packed <<= width
                packed |= field.astype(np.int64) - field.min()
            packed.sort()
            return packed & (1 << widths[-1]) - 1
    columns = pl.DataFrame(keys, orient="col")
    return columns.select(pl.arg_sort_by(columns.columns, maintain_order=True))[:, 0].to_numpy()


@dataclass(frozen=True)
class TimeSteps:
    """Counts of the timestamp differences between consecutive rows of the same user."""

    increasing_count: int
    decreasing_count: int
    coarse_count: int  # nonzero multiples of an hour, or of 1 for day numbers

    @classmethod
    def from_events(cls, order: np.ndarray, offsets: np.ndarray, users: np.ndarray, times: Timestamps) -> Self:
        """Count the steps along `order`, the result of `group_by_user`."""
        increasing_count = decreasing_count = coarse_count = 0
        # Numbers this small are not epoch seconds, but counts of days or of some other period.
        period = 1 if times.seconds.max() < MIN_EPOCH_SECONDS else _SECONDS_PER_HOUR
        for chunk in split_by_user(order, offsets):
            keys, is_same_user = times.sort_keys[chunk], np.diff(users[chunk]) == 0
            increasing_count += int(np.count_nonzero(is_same_user & (keys[1:] > keys[:-1])))
            decreasing_count += int(np.count_nonzero(is_same_user & (keys[1:] < keys[:-1])))
            intervals = np.diff(times.seconds[chunk])[is_same_user] / period
            coarse_count += int(np.count_nonzero((intervals != 0) & (intervals == intervals.round())))
        return cls(increasing_count, decreasing_count, coarse_count)


def infer_tie_order(steps: TimeSteps, times: Timestamps) -> TieOrder | None:
    """Return the order of rows with equal timestamps, or None if it cannot be inferred."""
    step_count = steps.increasing_count + steps.decreasing_count
    if not step_count:
        return _infer_from_all_rows(times.sort_keys)
    if steps.decreasing_count <= MAX_OUT_OF_ORDER_SHARE * step_count:
        return "oldest_first"
    if steps.increasing_count <= MAX_OUT_OF_ORDER_SHARE * step_count:
        return "newest_first"
    # In an unsorted file with precise times, such as MovieLens, tied events were simultaneous: no order is lost.
    is_precise = 2 * steps.coarse_count < step_count
    return (
        "oldest_first" if is_precise and steps.decreasing_count <= _MAX_UNSORTED_DECREASING_SHARE * step_count else None
    )


def _infer_from_all_rows(keys: np.ndarray) -> TieOrder | None:
    """Infer the order from the sort direction across users, for a log with a single timestamp per user."""
    has_increase, has_decrease = (keys[1:] > keys[:-1]).any(), (keys[1:] < keys[:-1]).any()
    if has_increase == has_decrease:
        return None
    return "oldest_first" if has_increase else "newest_first"


def read_log(path: Path, spec: DataSpec) -> Interactions:
    """Read `path`. Users and items are in order of first occurrence, and ties follow the file's sort direction."""
    with open_table(path, spec, partial(has_log_columns, spec)) as table:
        return _LogReader(table, spec).read_log(path)


def read_rows(path: Path, spec: DataSpec, ratings: RatingOptions | None, max_rows: int) -> LogRows:
    """Read the same events as `read_log`, with row numbers, timestamps and ratings. Reject more than `max_rows`."""
    with open_table(path, spec, partial(has_log_columns, spec)) as table:
        return _LogReader(table, spec, ratings, max_rows).read_rows(path)


class _LogReader:
    def __init__(
        self, table: Table, spec: DataSpec, ratings: RatingOptions | None = None, max_rows: int | None = None
    ) -> None:
        self.table = table
        self.spec = spec
        self.max_rows = max_rows
        self.layout = find_layout(table, spec)
        if ratings is not None:
            self.layout = add_rating_column(self.layout, table, ratings)
        self.notes = list(table.notes)
        if (encoding := table.detected_encoding) and not encoding.lower().startswith("utf"):
            self.notes.append(f"The text was decoded as {encoding}. If its letters are wrong, pass --encoding.")
        if table.preamble_line_count:
            self.notes.append(f"Lines ignored above the table: {table.preamble_line_count}.")
        self.notes += self.layout.notes
        self.has_history = "history" in (self.layout.columns or {})

    def read_log(self, path: Path) -> Interactions:
        return self._build_histories(path, *self._read_timed_events())[0]

    def read_rows(self, path: Path) -> LogRows:
        events, times = self._read_timed_events()
        row_numbers = events[ROW_NUMBER].to_numpy()
        ratings = events["rating"].to_numpy() if "rating" in events else None
        log, order = self._build_histories(path, events, times)
        return LogRows(
            log=log,
            row_numbers=row_numbers[order],
            seconds=None if times is None else times.seconds[order],
            ratings=None if ratings is None else ratings[order],
        )

    def _read_timed_events(self) -> tuple[pl.DataFrame, Timestamps | None]:
        events, notes = read_events(self.table, self.layout, self.spec, self.max_rows)
        self.notes += notes
        if self.layout.name == "sequences" and self.spec.layout == "auto" and not self.has_history:
            self._check_repeated_users(events)
        times = self._parse_times(events.drop_in_place("time"), events[ROW_NUMBER]) if "time" in events else None
        if self.has_history:
            events, times = _select_events(events, times, self._merge_histories(events, times))
        elif times is None:
            direction = (self.spec.tie_order or "oldest_first").replace("_", " ")
            self.notes.append(f"No times were read: each user's items are taken as {direction}.")
        return self._filter_k_core(events, times) if self.spec.k_core > 1 else (events, times)

    def _build_histories(
        self, path: Path, events: pl.DataFrame, times: Timestamps | None
    ) -> tuple[Interactions, np.ndarray]:
        """Return the log and each interaction's index in `events`. Drops columns from `events` to free memory."""
        has_shared_row_times = self.has_history and events[ROW_NUMBER].is_duplicated().any()
        with ThreadPoolExecutor(1) as pool:
            # Concurrently, because the next steps leave a core idle.
            sha256 = pool.submit(hash_parts if path.is_dir() else hash_file, path)
            users, user_codes = self._encode_ids(events.drop_in_place("user"), events[ROW_NUMBER])
            items, item_codes = self._encode_ids(events.drop_in_place("item"), events[ROW_NUMBER])
            self._check_unsplit_lists(users, items, len(user_codes))
            offsets = np.concatenate([[0], np.bincount(user_codes).cumsum()])
            order = self._order_events(user_codes, offsets, times, events.drop_in_place(ROW_NUMBER).to_numpy())
        del user_codes  # lowers the peak memory of the gathers below
        event_times = None if times is None or has_shared_row_times else times.seconds[order]
        if event_times is not None and self.layout.name == "sequences" and _has_one_time_per_user(event_times, offsets):
            event_times = None
        log = Interactions(
            users=users.to_list(),
            items=items.to_list(),
            codes=item_codes[order],
            offsets=offsets,
            last_times=None if times is None else times.seconds[order[offsets[1:] - 1]],
            summary=DataSummary(
                name=get_source_name(path),
                sha256=sha256.result(),
                layout=self.layout.name,
                users=len(users),
                items=len(items),
                interactions=len(order),
                columns={role: self.table.names[index] for role, index in (self.layout.columns or {}).items()},
                notes=self.notes,
            ),
            first_item_times=None if times is None else _find_first_times(item_codes, times.seconds, len(items)),
            times=event_times,
        )
        return log, order

    def _check_repeated_users(self, events: pl.DataFrame) -> None:
        """Raise InputError if a user has several lists, unless they are distinct events with timestamps."""
        is_timed = self.layout.has_object_lists and "time" in events
        if self.layout.has_object_lists and (
            self.table.get_list_path((self.layout.columns or {})["user"])
            or (is_timed and not self.layout.has_time_lists)
        ):
            return
        rows = events.filter(pl.col(ROW_NUMBER).is_first_distinct())
        repeats = rows.filter(~pl.col("user").is_first_distinct())
        if repeats.is_empty():
            return
        message_prefix = (
            f"{self.table.format_location(repeats[ROW_NUMBER][0])}the user {quote_value(repeats['user'][0])} "
            "has a second list of items"
        )
        sampled_users = repeats["user"].to_physical().head(_OVERLAP_SAMPLE_ROWS).implode()
        if _have_overlapping_lists(events.filter(pl.col("user").to_physical().is_in(sampled_users))):
            raise InputError(
                f"{message_prefix}, and the lists overlap, so joining them would repeat events. "
                "Export one row with each user's whole history, or one row per event"
            )
        if not is_timed:
            raise InputError(
                f"{message_prefix}. Pass --layout sequences to join the lists. If a row is one event, pass "
                "--layout table and --item-column"
            )

    def _merge_histories(self, events: pl.DataFrame, times: Timestamps | None) -> np.ndarray:
        row_numbers = events[ROW_NUMBER].to_numpy()
        return merge_histories(
            row_numbers=row_numbers,
            users=factorize_ids(events["user"])[1],
            items=events["item"].to_physical().to_numpy(),
            omitted_counts=events.drop_in_place(OMITTED_COUNT).to_numpy(),
            sort_keys=None if times is None else times.sort_keys,
            is_newest_first=self.spec.tie_order == "newest_first",
            format_location=self.table.format_location,
        )

    def _parse_times(self, values: pl.Series, row_numbers: pl.Series) -> Timestamps:
        times = parse_timestamps(
            values, self.spec.date_order, lambda index: self.table.format_location(row_numbers[index])
        )
        if small_count := np.count_nonzero(times.seconds < MIN_EPOCH_SECONDS):
            self.notes.append(f"Times before 1973, which may be counters or placeholders: {small_count:,}.")
        return times

    def _filter_k_core(self, events: pl.DataFrame, times: Timestamps | None) -> tuple[pl.DataFrame, Timestamps | None]:
        users, items = (events[role].to_physical().to_numpy() for role in ("user", "item"))
        retained_indices = filter_k_core(users, items, self.spec.k_core)
        self.notes.append(f"Interactions outside the {self.spec.k_core}-core: {len(events) - len(retained_indices):,}.")
        return _select_events(events, times, retained_indices)

    def _encode_ids(self, column: pl.Series, row_numbers: pl.Series) -> tuple[pl.Series, np.ndarray]:
        """Return the distinct ids in order of first occurrence, and each event's index into them."""
        first_indices, codes = factorize_ids(column)
        raw_ids = column.gather(first_indices).cast(pl.String)
        ids = validate_ids(
            raw_ids, self.spec.verbatim_ids, lambda index: self.table.format_location(row_numbers[first_indices[index]])
        )
        if ids[0] != raw_ids[0]:
            self.notes.append(f"The {column.name} ids all end in .0, which was removed: 7.0 was read as 7.")
        return ids, codes

    def _check_unsplit_lists(self, users: pl.Series, items: pl.Series, event_count: int) -> None:
        if len(users) == event_count and self.spec.layout == "auto" and items.str.contains(r"[\s,;|]").any():
            raise InputError("every user has one item, so each may be a list. Pass --layout sequences or table")

    def _order_events(
        self, users: np.ndarray, offsets: np.ndarray, times: Timestamps | None, row_numbers: np.ndarray
    ) -> np.ndarray:
        """Return the events' indices by user, oldest first. Raise InputError if the tie order is ambiguous."""
        order = group_by_user(users)
        if self.has_history:
            return order  # `merge_histories` has ordered the events
        if times is None:
            if self.spec.tie_order == "newest_first":
                sort_histories(order, offsets, users, -np.arange(len(users), dtype=np.int32))
            return order

        # A list with a single timestamp is always oldest first. A list with per-item timestamps can have either
        # direction.
        if self.layout.name == "sequences" and np.diff(times.sort_keys)[np.diff(row_numbers) == 0].any():
            row_numbers = np.arange(len(users), dtype=np.int32)
        tie_order = self.spec.tie_order or infer_tie_order(TimeSteps.from_events(order, offsets, users, times), times)
        tie_keys = [-row_numbers.astype(np.int32)] if tie_order == "newest_first" else []
        sort_histories(order, offsets, users, times.sort_keys, *tie_keys)

        ends = offsets[1:][np.diff(offsets) > 1]
        last, previous = order[ends - 1], order[ends - 2]
        is_tied = (times.sort_keys[last] == times.sort_keys[previous]) & (row_numbers[last] != row_numbers[previous])
        tied_count = np.count_nonzero(is_tied)
        if tie_order is None and tied_count > MAX_AMBIGUOUS_SHARE * len(ends):
            raise InputError(
                f"the last two timestamps are equal for {tied_count:,} of {len(ends):,} users, and the rows are not "
                "sorted by time, so the next item is ambiguous. Pass a more precise --time-column, "
                "or --tie-order oldest_first or newest_first"
            )
        if tied_count:
            rule = "reverse file order" if tie_order == "newest_first" else "file order"
            self.notes.append(f"Users whose last two times are equal, so that {rule} decides: {tied_count:,}.")
        return order


def _select_events(
    events: pl.DataFrame, times: Timestamps | None, indices: np.ndarray
) -> tuple[pl.DataFrame, Timestamps | None]:
    return events[indices], times and Timestamps(times.seconds[indices], times.sort_keys[indices])


def _have_overlapping_lists(events: pl.DataFrame) -> bool:
    """Return True if most of a user's consecutive lists extend each other, or are a window shifted by one item."""
    rows = events.group_by(ROW_NUMBER, maintain_order=True).agg(pl.first("user"), pl.col("item").to_physical())
    pairs = rows.select("item", previous=pl.col("item").shift().over("user")).drop_nulls().head(_OVERLAP_SAMPLE_ROWS)
    overlap_count = sum(
        (len(first) > len(second) and first[: len(second)] == second) or (len(first) > 2 and first[:-1] == second[1:])
        for pair in pairs.iter_rows()
        for first, second in (pair, pair[::-1])
    )
    return 2 * overlap_count > len(pairs)


def _has_one_time_per_user(seconds: np.ndarray, offsets: np.ndarray) -> bool:
    """Return whether the times belong to whole histories, not to their events."""
    first_rows, last_rows = offsets[:-1], offsets[1:] - 1
    return len(seconds) >= len(offsets) and np.array_equal(seconds[first_rows], seconds[last_rows])


def _find_first_times(item_codes: np.ndarray, seconds: np.ndarray, item_count: int) -> np.ndarray:
    first_times = np.full(item_count, seconds.max())
    np.minimum.at(first_times, item_codes, seconds)
    return first_times


def filter_k_core(users: np.ndarray, items: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of the largest subset of events in which every user and item occurs at least `k` times."""
    retained_indices = np.arange(len(users))
    for _ in range(MAX_K_CORE_ROUNDS):
        is_frequent = (np.bincount(users) >= k)[users] & (np.bincount(items) >= k)[items]
        if not is_frequent.any():
            raise InputError(f"--k-core {k} leaves no interactions")
        if is_frequent.all():
            return retained_indices
        users, items, retained_indices = users[is_frequent], items[is_frequent], retained_indices[is_frequent]
    raise InputError(f"--k-core {k} does not converge within the limit of {MAX_K_CORE_ROUNDS} rounds")
