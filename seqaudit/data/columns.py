"""Detection of a table's user, item, timestamp and rating columns."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import polars as pl

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.data.spec import DataSpec
from seqaudit.data.table import Table
from seqaudit.data.timestamps import LocationFormatter, are_clock_times, are_dates, are_timestamps

NamePriorities = tuple[set[str], ...]  # sets of normalized column names, highest priority first
LIST_NAMES = {"items", "itemids", "itemlist", "itemidlist", "itemseq", "sequence", "history", "sequenceitemids"}
# Names of a list of the items before a row's own item.
HISTORY_NAMES = {"hist", "history", "itemhistory", "previtems", "previousitems", "pastitems"}
HISTORY_NAMES |= {
    prefix + noun + suffix
    for prefix in ("hist", "history")
    for noun in ("item", "movie", "product")
    for suffix in ("", "s", "id", "ids")
}
NEXT_ITEM_NAMES = {prefix + suffix for prefix in ("next", "target") for suffix in ("item", "itemid", "id")} | {"next"}
_EXACT_TIME_NAMES = {"timestamp", "timestamps", "ts", "datetime", "eventtimestamp", "unixreviewtime"}
_EXACT_TIME_NAMES |= {"timestampms", "timestamputc", "unixtime", "unixtimestamp", "eventts", "eventtime"}
_EXACT_TIME_NAMES |= {"timestamplist", "sequencetimestamps"}
_GENERIC_TIME_NAMES = {"time", "date", "createdat", "eventdate", "dt"}
_ORDER_NAME_PATTERN = r"time|date|day|when|(_|\b)(at|ts|order|seq|sequence|pos|position|step|rank|turn)$"
LIST_ELEMENT_PATTERN = r""""[^"]*"|'[^']*'|[^\s,;|\[\]{}]+"""
MAX_RATING = 1_000_000
_RATING_NAMES: NamePriorities = ({"rating", "ratings"}, {"stars", "starrating", "userrating", "bookrating", "overall"})
_HEADERLESS_RATING_INDEX = 2
_MIN_KEY_REPEATS = 5


def _add_id_suffixes(words: str) -> set[str]:
    """Return each of the space-separated `words`, with and without the suffix "id"."""
    return {word + suffix for word in words.split() for suffix in ("", "id")}


# The first set with a match is used. Two matches in one set are ambiguous, and `find_column` raises InputError.
USER_NAMES: NamePriorities = (
    {"userid"},
    _add_id_suffixes("customer visitor reviewer client member account profile")
    | {"user", "uid", "username", "useridx", "userpseudoid"},
    _add_id_suffixes("session") | {"usersession"},
)
ITEM_NAMES: NamePriorities = (
    {"itemid"} | LIST_NAMES - {"sequence"},
    _add_id_suffixes("product movie article sku track song video book game content business")
    | {"item", "iid", "itemidx", "asin", "parentasin", "isbn", "sequence"},
    {"aid"} | HISTORY_NAMES,
)


def normalize_column_name(name: str) -> str:
    """Return `name` in canonical form: `User ID`, `userId` and RecBole's `user_id:token` all become `userid`."""
    return re.sub(r"[\W_]", "", _strip_recbole_type(name))


def normalize_field_name(name: str) -> str:
    return normalize_column_name(name.rpartition(".")[2])


def has_log_columns(spec: DataSpec, names: list[str]) -> bool:
    """Return True if `names` contains both a user column and an item column."""
    normalized = set(map(normalize_column_name, names))
    return all(
        normalized
        & ({normalize_column_name(requested)} if requested and not requested.isdecimal() else set().union(*priorities))
        for requested, priorities in ((spec.user_column, USER_NAMES), (spec.item_column, ITEM_NAMES))
    )


def match_columns(names: list[str], priorities: NamePriorities) -> list[int]:
    """Return the indices of the `names` in the first set of `priorities` that has a match.

    If no whole name matches, the part after the last dot is matched: `events.item_id` is then `item_id`.
    """
    matches = (
        [index for index, name in enumerate(normalized) if name in aliases]
        for normalized in (list(map(normalize_column_name, names)), list(map(normalize_field_name, names)))
        for aliases in priorities
    )
    return next(filter(None, matches), [])


def find_column(table: Table, role: str, requested: str | None, priorities: NamePriorities = ()) -> int:
    """Return the index of the `requested` column (a name or 1-based number), or of the match in `priorities`."""
    names = table.names
    if requested is None:
        indices = match_columns(names, priorities)
    elif requested.isdecimal() and len(requested) < 10:
        indices = [int(requested) - 1] if 1 <= int(requested) <= len(names) else []
    else:
        indices = [index for index, name in enumerate(names) if name == requested]
        indices = indices or match_columns(names, ({normalize_column_name(requested)},))
    if len(indices) > 1:
        raise InputError(
            f"the {role} column is ambiguous: {format_names(names[i] for i in indices)}. Pass --{role}-column"
        )
    if not indices and requested is not None:
        raise InputError(f"--{role}-column {quote_value(requested)} is not among the columns {format_names(names)}")
    if not indices:
        raise InputError(
            f"no {role} column is recognized among {format_names(names)}. {_format_column_advice(table, role)}"
        )
    return indices[0]


def _format_column_advice(table: Table, role: str) -> str:
    if all(name.isdecimal() for name in table.names if name):
        return "Pass --user-column and --item-column as positions counted from 1, including any index column"
    if table.fields or match_columns(table.names, USER_NAMES + ITEM_NAMES):
        return f"Pass --{role}-column"
    return f"Pass --{role}-column, or --skip-lines if that line is a title"


def find_time_columns(table: Table, spec: DataSpec, item_index: int, used_indices: set[int]) -> list[int]:
    """Return the indices of no column, one timestamp column, or a date and a time-of-day column.

    File order is assumed only if no column outside `used_indices` may define another order.
    """
    if spec.file_order:
        return []
    if (requested := spec.time_column) is not None:
        requested_names = [requested] if requested in table.names else requested.split("+", 1)
        return [find_column(table, "time", name) for name in requested_names]

    names = table.names
    list_paths = {table.get_list_path(index) for index in used_indices} - {None}
    unused_indices = [index for index in range(len(names)) if index not in used_indices]
    nested_indices = [index for index in unused_indices if table.fields and len(table.fields[index].path) > 1]
    # An event's own field takes precedence over the row's columns, and those over the fields of other objects.
    groups = (
        [index for index in nested_indices if table.get_list_path(index) in list_paths],
        [index for index in unused_indices if index not in nested_indices],
        [index for index in nested_indices if table.get_list_path(index) is None],
    )
    field_names = [field.path[-1] for field in table.fields] or names
    exact_matches = [
        [index for index in group if normalize_column_name(field_names[index]) in _EXACT_TIME_NAMES] for group in groups
    ]
    possible_matches = (
        exact_match
        or [index for index in group if _may_define_order(field_names[index], table.get_column_sample(index))]
        for group, exact_match in zip(groups, exact_matches, strict=True)
    )
    candidates = exact_matches[0] or exact_matches[1] or next(filter(None, possible_matches), [])
    index_by_name = {normalize_column_name(field_names[index]): index for index in candidates}
    if not table.has_header and len(candidates) == 1:
        is_date = are_dates(table.get_column_sample(candidates[0]))
        # A date that is constant for each item is its release date.
        if is_date and not is_determined_by(table, candidates[0], item_index):
            return candidates
    is_date_and_time = len(candidates) == 2 and index_by_name.keys() == {"date", "time"}
    if is_date_and_time and are_clock_times(table.get_column_sample(index_by_name["time"])):
        return [index_by_name["date"], index_by_name["time"]]
    if len(candidates) > 1 or index_by_name.keys() - _EXACT_TIME_NAMES - _GENERIC_TIME_NAMES:
        raise InputError(
            f"the event order may be defined by {format_names(names[index] for index in candidates)}. "
            "Pass --time-column, or --file-order if the rows are oldest first"
        )
    return candidates


def _may_define_order(name: str, values: list[str]) -> bool:
    return (
        normalize_column_name(name) in _GENERIC_TIME_NAMES
        or re.search(_ORDER_NAME_PATTERN, _strip_recbole_type(name)) is not None
        or are_timestamps(values)
    )


def is_determined_by(table: Table, value_index: int, key_index: int) -> bool:
    """Return True if keys repeat in the sample, and rows with the same key always have the same value."""
    pairs = [(row[key_index], row[value_index]) for row in table.sample if len(row) > max(key_index, value_index)]
    key_count = len({key for key, _ in pairs})
    return len(set(pairs)) == key_count <= len(pairs) - _MIN_KEY_REPEATS


def format_names(names: Iterable[str], limit: int = 12) -> str:
    quoted_names = [quote_value(name, 30) for name in names]
    return ", ".join(quoted_names[:limit]) + (", ..." if len(quoted_names) > limit else "")


def _strip_recbole_type(name: str) -> str:
    return re.sub(r":(token|float)(_seq)?$", "", name.casefold())


@dataclass(frozen=True)
class Layout:
    name: str
    # Column index by role: user, item and optionally time, clock, history and rating. None if the field count varies.
    columns: dict[str, int] | None
    notes: tuple[str, ...] = ()
    has_object_lists: bool = False  # the user or the item is a field of the objects in a list
    has_time_lists: bool = False  # a row has one timestamp for each of its items
    history_includes_item: bool = False  # the history column ends with the row's item


@dataclass(frozen=True)
class RatingOptions:
    column: str | None = None  # a name or a 1-based number; None matches _RATING_NAMES
    required: bool = False


def add_rating_column(layout: Layout, table: Table, options: RatingOptions) -> Layout:
    """Return `layout` with the rating column added, or unchanged if there is none and `options` requires none."""
    is_required = options.required or options.column is not None
    if layout.columns is None or layout.name == "sequences":
        if is_required:
            raise InputError("the file has no rating column: its rows hold lists of items. Pass --mode implicit")
        return layout
    if options.column is not None or match_columns(table.names, _RATING_NAMES):
        column = find_column(table, "rating", options.column, _RATING_NAMES)
    elif layout.name == "ratings":
        column = _HEADERLESS_RATING_INDEX
    elif is_required:
        raise InputError(
            f"no rating column is recognized among {format_names(table.names)}. Pass --rating-column, "
            "or --mode implicit"
        )
    else:
        return layout
    if column in layout.columns.values():
        raise InputError("--rating-column must not be the user, item or time column")
    return replace(layout, columns=layout.columns | {"rating": column})


def parse_ratings(values: pl.Series, column: str, format_location: LocationFormatter) -> pl.Series:
    """Parse non-null `values` as Float64. A decimal comma is accepted, except in ambiguous values such as 1,234."""
    text = values.cast(pl.String)
    numbers = text.str.replace(r"^(-?\d+),(\d{1,2})$", "$1.$2").cast(pl.Float64, strict=False)
    is_invalid = ~(numbers.abs() <= MAX_RATING).fill_null(False)
    if is_invalid.any():
        index = is_invalid.arg_true()[0]
        raise InputError(
            f"{format_location(index)}the rating {quote_value(text[index])} in the column {quote_value(column)} "
            f"is not a number between -{MAX_RATING:,} and {MAX_RATING:,}. "
            "Correct it, or pass another --rating-column"
        )
    return numbers
