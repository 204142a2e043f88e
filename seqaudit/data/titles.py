"""Reads the item titles that reports display."""

import re
from pathlib import Path

import polars as pl

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.data.columns import ITEM_NAMES, NamePriorities, format_names, match_columns, normalize_column_name
from seqaudit.data.events import has_float_suffix
from seqaudit.data.formats import open_table, select_text_columns
from seqaudit.data.spec import DataSpec
from seqaudit.data.table import Table

_ID_NAMES: NamePriorities = (
    {"itemid"},
    {name for name in ITEM_NAMES[1] if name.endswith("id")},
    ITEM_NAMES[1],
    {"id"},
)
_ITEM_TYPES = ("item", "movie", "product", "book", "track", "song", "game", "article", "video")
_TITLE_NAMES: NamePriorities = (
    {"title"},
    {item_type + suffix for item_type in _ITEM_TYPES for suffix in ("title", "name")},
    {"name", "label"},
)
_TITLE_NAME_PATTERN = (
    r"t[ií]tu?l|titel|titre|titolo|tytu|name|naam|\bnom|nazwa|název|bezeichn|назв|наимен|名|标题|タイトル|제목"
)
_MIN_CHECKED_ROWS = 20
# Titles are decoded without validation, so a legacy encoding must be detected even if it first occurs late in the file.
_ENCODING_SAMPLE_BYTES = 2**27


def read_titles(path: Path) -> dict[str, str]:
    """Return the title of each item id. Without a header, the id is the first field and the title the second."""
    with open_table(path, DataSpec(), lambda names: _find_columns(names) is not None, _ENCODING_SAMPLE_BYTES) as table:
        columns = _find_columns(table.names) or _infer_columns(table)
        rows = select_text_columns(table, columns).drop_nulls().unique("id", keep="first", maintain_order=True)
        if rows.is_empty():
            raise InputError("the file has no titles")
        if not table.has_header or normalize_column_name(table.names[columns["title"]]) == "label":
            _check_title_values(rows["title"])
        if has_float_suffix(rows["id"]):
            # Store each id with and without ".0", because the log may be read with --verbatim-ids.
            rows = rows.vstack(rows.with_columns(rows["id"].str.strip_suffix(".0")))
        return dict(rows.iter_rows())


def _find_columns(names: list[str]) -> dict[str, int] | None:
    id_indices, title_indices = match_columns(names, _ID_NAMES), match_columns(names, _TITLE_NAMES)
    return {"id": id_indices[0], "title": title_indices[0]} if id_indices and title_indices else None


def _infer_columns(table: Table) -> dict[str, int]:
    """Return the first two columns if the table has no header, or its second name means "title" in some language."""
    names = table.names if table.has_header else next(iter(table.sample), [])
    # A header above ids without digits is not detected by its form.
    if table.has_header or match_columns(names[:1], _ID_NAMES):
        is_valid = table.has_header and len(names) == 2 and bool(re.search(_TITLE_NAME_PATTERN, names[1].casefold()))
    else:
        is_valid = len(table.names) > 1
    if not is_valid:
        raise InputError(f"expected columns named item_id and title, got {format_names(names)}")
    return {"id": 0, "title": 1}


def _check_title_values(titles: pl.Series) -> None:
    """Raise InputError if `titles` look like categories or numbers."""
    are_categories = len(titles) >= _MIN_CHECKED_ROWS and 2 * titles.n_unique() < len(titles)
    if are_categories or not titles.str.contains(r"\p{Alphabetic}").any():
        raise InputError(
            f"values such as {quote_value(titles[0])} look like categories or numbers, not titles. "
            "If they are titles, add a header with columns named item_id and title"
        )
