"""Rebuilds a RecBole checkpoint's item ids, which RecBole does not save, by reapplying its filters to the log."""

import operator
import re
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
from pydantic import Field

from seqaudit.checkpoints.importers.base import ItemIds, SavedConfig
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.data.formats import read_text_columns
from seqaudit.data.lazy_log import LazyLog
from seqaudit.data.reading import MAX_K_CORE_ROUNDS

_NUMBER = r"\s*([-+]?(?:inf|[0-9]+\.?[0-9]*(?:e[-+]?[0-9]+)?))\s*"
_INTERVAL = re.compile(rf"\s*([\[(]){_NUMBER},{_NUMBER}([\])])\s*")
_ATOMIC_HEADER = re.compile(r"(.+):(token|float)(_seq)?")
# YAML parses "[5, 130]" as a list.
Intervals = str | list[int | float | str]


class _Filters(SavedConfig):
    user: str = Field(alias="USER_ID_FIELD")
    item: str = Field(alias="ITEM_ID_FIELD")
    time: str | None = Field(None, alias="TIME_FIELD")
    load_col: dict[str, list[str] | str | None] | None = None
    unload_col: dict[str, list[str]] | None = None
    rm_dup_inter: Literal["first", "last"] | None = None
    val_interval: dict[str, Intervals] | None = None
    filter_inter_by_user_or_item: bool | None = None
    user_inter_num_interval: Intervals | None = None
    item_inter_num_interval: Intervals | None = None
    # Unsupported: these options assign item indices from other files and columns.
    benchmark_filename: None = None
    alias_of_item_id: None = None

    def is_column_loaded(self, file_type: str, column: str) -> bool:
        requested = "*" if self.load_col is None else self.load_col.get(file_type) or []
        return (requested == "*" or column in requested) and column not in (self.unload_col or {}).get(file_type, [])


def rebuild_ids(config: Mapping[Any, Any], item_count: int, log: LazyLog | None) -> ItemIds:
    if log is None:
        raise _build_missing_ids_error("pass the .inter file of the training data with --data")
    try:
        filters = _Filters.parse(config)
    except InputError:
        raise _build_missing_ids_error("the saved filters cannot be reapplied") from None
    name, headers = log.interactions.summary.name, log.interactions.summary.columns.values()
    if isinstance(log.source, Path) and any(map(_ATOMIC_HEADER.fullmatch, headers)):
        interaction_ids, feature_ids = _filter_item_ids(
            _read_atomic_file(log.source, filters, "inter"), _read_feature_tables(log.source, filters), filters
        )
    else:
        interaction_ids, feature_ids = _get_unfiltered_ids(log, filters), []
    ids = list(dict.fromkeys(interaction_ids + feature_ids))
    if len(ids) != item_count:
        raise _build_missing_ids_error(
            f"the saved filters leave {len(ids):,} items of {name}, but the checkpoint has {item_count:,}"
        )
    return ItemIds(ids, f"the ids were rebuilt from {name} and RecBole's saved filters", is_inferred=True)


def _build_missing_ids_error(reason: str) -> InputError:
    return InputError(
        f"RecBole does not save item ids, and they cannot be rebuilt: {reason}. Or pass them with --items; "
        "docs/checkpoints.md has the command that exports them"
    )


def _read_atomic_file(path: Path, filters: _Filters, file_type: str) -> pl.DataFrame:
    """Read the columns of an atomic file that RecBole loaded, in file order."""
    table, columns = read_text_columns(path), []
    for header in table.columns:
        if (regex_match := _ATOMIC_HEADER.fullmatch(header)) and filters.is_column_loaded(file_type, regex_match[1]):
            is_number = regex_match[2] == "float" and not regex_match[3]
            columns.append(
                table[header].cast(pl.Float64 if is_number else pl.String, strict=False).alias(regex_match[1])
            )
    rows = pl.DataFrame({column.name: column for column in columns})
    keys = {"inter": [filters.user, filters.item], "user": [filters.user], "item": [filters.item]}[file_type]
    for key in keys:
        if rows.schema.get(key) != pl.String:
            raise _build_missing_ids_error(f"{path.name} has no column {quote_value(key + ':token')}")
    # Categorical is faster, because the k-core filter recounts the ids in every round.
    return rows.drop_nulls(keys).cast(dict.fromkeys(keys, pl.Categorical))


def _read_feature_tables(inter_path: Path, filters: _Filters) -> dict[str, pl.DataFrame]:
    """Read the .user and .item files in the log's directory, keyed by the name of their id column."""
    tables = {}
    for file_type, key in (("user", filters.user), ("item", filters.item)):
        path = inter_path.with_suffix(f".{file_type}")
        if filters.is_column_loaded(file_type, key) and path.is_file():
            tables[key] = _read_atomic_file(path, filters, file_type).unique(key, keep="first", maintain_order=True)
        elif filters.is_column_loaded(file_type, key) and filters.load_col is not None:
            raise _build_missing_ids_error(
                f"training used a .{file_type} file, so put {path.name} in the directory of {inter_path.name}"
            )
    return tables


def _get_unfiltered_ids(log: LazyLog, filters: _Filters) -> list[str]:
    """Return the items in order of first appearance, which is RecBole's order only if no filter drops a row."""
    data = log.interactions
    users = np.repeat(np.arange(len(data.users)), np.diff(data.offsets))
    rows = pl.DataFrame({filters.user: users, filters.item: data.codes})
    uses_files = filters.load_col is not None and filters.load_col.keys() & {"user", "item"}
    if (
        filters.rm_dup_inter
        or filters.val_interval
        or uses_files
        or len(_filter_by_counts(rows, {}, filters)) < len(rows)
    ):
        raise _build_missing_ids_error("the saved filters need the rows of the .inter file, so pass that file's path")
    return data.items


def _filter_item_ids(
    rows: pl.DataFrame, features: dict[str, pl.DataFrame], filters: _Filters
) -> tuple[list[str], list[str]]:
    """Apply `filters`, and return the item ids that remain in `rows` and those that remain in the .item file."""
    sorted_by = filters.time if filters.rm_dup_inter and filters.time in rows.columns else None
    if sorted_by:
        rows = rows.sort(sorted_by, maintain_order=True, nulls_last=True)
    if filters.rm_dup_inter:
        rows = rows.unique([filters.user, filters.item], keep=filters.rm_dup_inter, maintain_order=True)
    for column, allowed in (filters.val_interval or {}).items():
        if not any(column in table.columns for table in (rows, *features.values())):
            raise _build_missing_ids_error(
                f"the saved filters use the column {quote_value(column)}, which the log lacks"
            )
        rows = _filter_by_value(rows, column, allowed)
        features = {key: _filter_by_value(table, column, allowed) for key, table in features.items()}
    if filters.filter_inter_by_user_or_item:
        for key, table in features.items():
            rows = rows.filter(rows[key].is_in(table[key].implode()))
    rows = _filter_by_counts(rows, features, filters)
    first_occurrences = rows.unique(filters.item, keep="first", maintain_order=True)
    if sorted_by and first_occurrences[sorted_by].is_duplicated().any():
        raise _build_missing_ids_error(
            "rm_dup_inter sorted the rows by time, and RecBole's order of equal timestamps is undefined"
        )
    feature_ids = features[filters.item][filters.item].to_list() if filters.item in features else []
    return first_occurrences[filters.item].to_list(), feature_ids


def _filter_by_value(table: pl.DataFrame, column: str, allowed: Intervals) -> pl.DataFrame:
    if column not in table.columns:
        return table
    if table[column].dtype == pl.Float64:
        return table.filter(_is_in_intervals(table[column], allowed))
    return table.filter(table[column].is_in([token for token in allowed if isinstance(token, str)]))


def _filter_by_counts(rows: pl.DataFrame, features: dict[str, pl.DataFrame], filters: _Filters) -> pl.DataFrame:
    """Drop users and items whose row count is out of range until convergence. Also updates `features` in place."""
    limits = {filters.user: filters.user_inter_num_interval, filters.item: filters.item_inter_num_interval}
    for _ in range(MAX_K_CORE_ROUNDS):
        remaining = rows
        for key, allowed in limits.items():
            if allowed is None:
                continue
            ids, counts = rows[key].value_counts(name=f"{key} count")
            excluded_ids = ids.filter(~_is_in_intervals(counts, allowed)).implode()
            remaining = remaining.filter(~remaining[key].is_in(excluded_ids))
            if key in features:
                # An id with no interactions is retained only if the first interval starts at 0.
                feature_ids = features[key][key]
                frequent_ids = ids.filter(counts >= (min_count := _parse_intervals(allowed)[0][0])).implode()
                features[key] = features[key].filter(
                    ~feature_ids.is_in(excluded_ids) & (feature_ids.is_in(frequent_ids) | (min_count <= 0))
                )
        if len(remaining) == len(rows):
            return rows
        rows = remaining
    raise _build_missing_ids_error(f"the saved filters do not converge within {MAX_K_CORE_ROUNDS} rounds")


def _is_in_intervals(values: pl.Series, allowed: Intervals) -> pl.Series:
    return reduce(operator.or_, (values.is_between(*interval) for interval in _parse_intervals(allowed)))


def _parse_intervals(allowed: Intervals) -> list[tuple[float, float, Any]]:
    closed = {"[]": "both", "[)": "left", "(]": "right", "()": "none"}
    intervals = []
    for text in str(allowed).split(";"):
        if not (regex_match := _INTERVAL.fullmatch(text)):
            raise _build_missing_ids_error(f"the saved filter {quote_value(text)} is not an interval")
        intervals.append((float(regex_match[2]), float(regex_match[3]), closed[regex_match[1] + regex_match[4]]))
    return intervals
