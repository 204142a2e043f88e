"""Conversion of table rows to events with validated, integer-coded ids."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numpy as np
import polars as pl

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.core.validation import MAX_ID_LENGTH
from seqaudit.data.columns import LIST_ELEMENT_PATTERN, Layout, format_names, parse_ratings
from seqaudit.data.delimited import DelimitedTable
from seqaudit.data.history_column import expand_histories
from seqaudit.data.layouts import OBJECT_ADVICE, OBJECT_PATTERN, find_complete_user_columns
from seqaudit.data.spec import DataSpec
from seqaudit.data.table import NULL_VALUES, ROW_NUMBER, Table, check_size, strip_whitespace
from seqaudit.data.timestamps import LocationFormatter

_VERBATIM_HINT = "or pass --verbatim-ids if that is its real spelling"
_MAX_IDENTITY_CODE = 2**24
_MAX_RARE_SHARE = 0.1  # if more values are missing, the column is probably the wrong one
_ID_ROLES = ("user", "item")


def has_float_suffix(ids: pl.Series) -> bool:
    return ids.str.contains(r"^(0|-?[1-9]\d{0,14})\.0$").all()


def validate_ids(ids: pl.Series, verbatim: bool, format_location: LocationFormatter) -> pl.Series:
    """Validate a column's distinct `ids` and return them. If all end in ".0", strip it, unless `verbatim` is set."""

    def reject_ids(is_invalid: pl.Series, reason: str) -> None:
        if is_invalid.any():
            index = is_invalid.arg_true()[0]
            raise InputError(f"{format_location(index)}the {ids.name} id {quote_value(ids[index])} {reason}")

    reject_ids(ids.str.len_chars() > MAX_ID_LENGTH, f"is longer than {MAX_ID_LENGTH:,} characters")
    reject_ids(
        ids.str.contains("\ufffd"),
        "has bytes that are not valid in the file's encoding. Pass --encoding, such as cp1252",
    )
    reject_ids(ids.str.contains(r"[\x00-\x1f]"), "contains a control character. Check the quotes and --separator")
    if verbatim:
        return ids
    if has_float_suffix(ids):
        return ids.str.strip_suffix(".0")
    reject_ids(ids.str.contains(OBJECT_PATTERN), f"is an object. {OBJECT_ADVICE}")
    reject_ids(ids.str.contains(r"^\[.*,.*\]$"), f"is a list. Check --layout, {_VERBATIM_HINT}")
    is_reformatted = ids.str.contains(r"^\d([.,]\d+)?[Ee]\+\d+$")
    if ids.str.contains(r"^-?[\d.,'\s]+$").all():
        is_reformatted |= ids.str.contains(r"^-?\d+[.,]0+$|^\d{1,3}([,.'\s]\d{3})+$|[\d--0-9]")
    reject_ids(is_reformatted, f"was reformatted as a number. Export the column as text, {_VERBATIM_HINT}")
    return ids


class IdEncoder:
    """Encodes batches of ids as categoricals, which frees their text. Small integers are their own codes."""

    def __init__(self) -> None:
        self._categories = pl.Categorical(pl.Categories.random())

    def encode(self, ids: pl.Series) -> pl.Series:
        if ids.dtype.is_integer():
            codes = ids.cast(pl.UInt32, strict=False)
            if (codes <= _MAX_IDENTITY_CODE).all(ignore_nulls=False):
                return codes
        return self._cast_to_categorical(ids)

    def concatenate(self, batches: list[pl.Series]) -> pl.Series:
        if any(batch.dtype != pl.UInt32 for batch in batches):
            batches = [self._cast_to_categorical(batch) if batch.dtype == pl.UInt32 else batch for batch in batches]
        return pl.concat(batches)

    def _cast_to_categorical(self, ids: pl.Series) -> pl.Series:
        return ids.cast(pl.String).cast(self._categories)


def factorize_ids(column: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """Return the row index of each id's first occurrence, ascending, and each row's index into that series."""
    first_indices = column.to_physical().arg_unique()
    # The physical codes of a categorical depend on thread scheduling, so they are renumbered.
    codes = column.to_physical().to_numpy()
    index_by_code = np.empty(codes.max() + 1, np.int32)
    index_by_code[codes[first_indices.to_numpy()]] = np.arange(len(first_indices))
    return first_indices, index_by_code[codes]


def read_events(table: Table, layout: Layout, spec: DataSpec, max_rows: int | None) -> tuple[pl.DataFrame, list[str]]:
    """Return the events, and notes on the rows that were dropped.

    The columns are ROW_NUMBER, the encoded user and item, and time and rating if `layout` has them. If it has a
    history column, the events are those of `expand_histories`.
    """
    encoders = {role: IdEncoder() for role in _ID_ROLES}
    names = {role: table.names[index] for role, index in (layout.columns or {}).items()}
    batches, row_count, incomplete_count, empty_count = [], 0, 0, 0
    for batch, batch_empty_count in _prefetch_batches(_read_event_batches(table, layout)):
        if table.has_header and all(batch[role].dtype == pl.String for role in _ID_ROLES):
            # Concatenated exports repeat their header.
            batch = batch.remove(pl.col(role) == names[role] for role in _ID_ROLES)
        row_count += len(batch)
        complete_rows = _filter_complete_rows(batch, table, layout, spec)
        incomplete_count += len(batch) - len(complete_rows)
        empty_count += batch_empty_count
        if "history" in complete_rows:
            row_count -= len(complete_rows)
            complete_rows = _expand_history_column(complete_rows, table, layout, spec)
            row_count += len(complete_rows)
        check_size(row_count=row_count, max_rows=max_rows)
        if "rating" in complete_rows:
            complete_rows = complete_rows.with_columns(_parse_batch_ratings(complete_rows, table, names["rating"]))
        batches.append(complete_rows.with_columns(encoders[role].encode(complete_rows[role]) for role in _ID_ROLES))
    if not any(map(len, batches)):
        raise InputError("the file has no complete data rows")
    ids = [encoders[role].concatenate([batch.drop_in_place(role) for batch in batches]) for role in _ID_ROLES]
    counts = {"Rows with an empty list, and so no event": empty_count, "Incomplete rows dropped": incomplete_count}
    notes = [f"{label}: {count:,}." for label, count in counts.items() if count]
    # "vertical_relaxed", because the time column of JSON Lines can be Int64 in one batch and String in the next.
    return pl.concat(batches, how="vertical_relaxed").with_columns(ids), notes


def _read_event_batches(table: Table, layout: Layout) -> Iterator[tuple[pl.DataFrame, int]]:
    """Yield batches with one event per row, each with the number of rows whose list of objects was empty.

    Ids are integers or trimmed text; untyped timestamps are trimmed text.
    """
    if layout.columns is None:
        assert isinstance(table, DelimitedTable)
        batches = table.read_ragged_batches(*_ID_ROLES)
    else:
        batches = table.read_batches(layout.columns)
    for batch in batches:
        empty_count = 0
        if layout.has_object_lists:
            has_events = batch["item" if batch["item"].dtype.is_nested() else "user"].list.len() > 0
            batch, empty_count = batch.filter(has_events), len(batch) - int(has_events.sum())
        if layout.name == "sequences" and "history" not in batch:
            batch = _explode_lists(batch, table, layout)
        for role in batch.drop("history", strict=False).columns:
            if batch[role].dtype.is_nested():
                raise InputError(f"the {role} column holds lists or objects where single values are expected")
        if "clock" in batch:
            batch = batch.with_columns(pl.concat_str("time", "clock", separator=" ")).drop("clock")
        yield batch.cast({role: pl.String for role in _ID_ROLES if not batch[role].dtype.is_integer()}), empty_count


def _split_lists(column: pl.Series) -> pl.Series:
    """Return `column` as a List column, parsing text such as `4 8 15` or `['a', 'b']`."""
    if column.dtype.is_nested():
        return column.arr.to_list() if column.dtype == pl.Array else column
    elements = column.cast(pl.String).str.extract_all(LIST_ELEMENT_PATTERN)
    return elements.list.eval(pl.element().str.strip_chars("\"'"))


def _explode_lists(batch: pl.DataFrame, table: Table, layout: Layout) -> pl.DataFrame:
    if not layout.has_object_lists:
        batch = batch.with_columns(_split_lists(batch[role]) for role in ("item", "time")[: 1 + layout.has_time_lists])
    list_columns = [name for name in batch.columns if batch[name].dtype == pl.List]
    first_length, *other_lengths = (pl.col(name).list.len().fill_null(0) for name in list_columns)
    mismatches = batch.filter(pl.any_horizontal(False, *(length != first_length for length in other_lengths)))
    if len(mismatches):
        location = table.format_location(mismatches[ROW_NUMBER][0])
        raise InputError(f"{location}the {' and '.join(list_columns)} lists have different lengths")
    return strip_whitespace(batch.explode(list_columns, empty_as_null=True))


def _expand_history_column(rows: pl.DataFrame, table: Table, layout: Layout, spec: DataSpec) -> pl.DataFrame:
    histories = rows["history"]
    if histories.dtype == pl.String:
        histories = histories.replace(NULL_VALUES, [""] * len(NULL_VALUES))  # how pandas writes an empty history
    histories = _split_lists(histories)
    if cast(pl.List, histories.dtype).inner.is_nested():
        raise InputError("the history column holds lists or objects where item ids are expected")
    events = expand_histories(rows.with_columns(histories.cast(pl.List(pl.String))), layout.history_includes_item)
    if (is_missing := _find_missing(events["item"], spec.verbatim_ids)).any():
        raise InputError(
            f"{table.format_location(events[ROW_NUMBER].filter(is_missing)[0])}the history has a missing id"
        )
    return events


def _find_missing(values: pl.Series, is_verbatim: bool) -> pl.Series:
    if values.dtype != pl.String:
        return values.is_null()
    return values.is_null() | values.is_in([""] if is_verbatim else ["", *NULL_VALUES])


def _filter_complete_rows(batch: pl.DataFrame, table: Table, layout: Layout, spec: DataSpec) -> pl.DataFrame:
    """Drop rows with a missing value if `spec.skip_incomplete` is set; otherwise raise InputError for the first."""
    for role in batch.drop(ROW_NUMBER, "history", strict=False).columns:
        is_missing = _find_missing(batch[role], spec.verbatim_ids and role in _ID_ROLES)
        if not is_missing.any():
            continue
        if not spec.skip_incomplete:
            row_number, value = batch.filter(is_missing).select(ROW_NUMBER, role).row(0)
            value_suffix = f" ({quote_value(value)})" if value else ""
            advice = _format_missing_value_advice(table, layout, role, value, int(is_missing.sum()), len(batch))
            raise InputError(f"{table.format_location(row_number)}the {role} is missing{value_suffix}{advice}")
        batch = batch.filter(~is_missing)
    return batch


def _format_missing_value_advice(
    table: Table, layout: Layout, role: str, value: str | None, count: int, row_count: int
) -> str:
    """Return the end of the error message for a `role` that is missing in `count` of a batch's `row_count` rows."""
    if count > max(1, _MAX_RARE_SHARE * row_count):
        share = f", as in {count / row_count:.0%} of the rows near it"
        used_indices = set((layout.columns or {}).values())
        if role == "user" and (alternatives := find_complete_user_columns(table, used_indices)):
            return f"{share}. Pass --user-column with a column that is complete: {format_names(alternatives)}"
        return f"{share}. Pass another --{role}-column, or --skip-incomplete if such rows are not events"
    hint = ", or --verbatim-ids if it is a valid id" if value and role in _ID_ROLES else ""
    return f". Pass --skip-incomplete to drop such rows{hint}"


def _parse_batch_ratings(batch: pl.DataFrame, table: Table, column: str) -> pl.Series:
    return parse_ratings(batch["rating"], column, lambda index: table.format_location(batch[ROW_NUMBER][index]))


def _prefetch_batches[Batch](batches: Iterator[Batch]) -> Iterator[Batch]:
    """Yield from `batches`, parsing the next batch on a background thread."""
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, batches, None)
        while (batch := pending.result()) is not None:
            pending = pool.submit(next, batches, None)
            yield batch
