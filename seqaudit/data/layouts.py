"""Detection of a table's layout: what a row holds, and which column has which role."""

import re

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.data.columns import (
    HISTORY_NAMES,
    ITEM_NAMES,
    LIST_ELEMENT_PATTERN,
    LIST_NAMES,
    NEXT_ITEM_NAMES,
    USER_NAMES,
    Layout,
    find_column,
    find_time_columns,
    format_names,
    is_determined_by,
    match_columns,
    normalize_column_name,
    normalize_field_name,
)
from seqaudit.data.spec import DataSpec
from seqaudit.data.table import NULL_VALUES, Table
from seqaudit.data.timestamps import are_dates, are_recent_times, are_timestamps

OBJECT_PATTERN = r"""^\[?\s*\{\s*u?["'][^"']*["']\s*:"""
OBJECT_ADVICE = "Export the log as JSON Lines or Parquet, in which the fields of objects are columns, or flatten it"
_POSSIBLE_NEXT_ITEM_PATTERN = r"^(next|target|label|answer|groundtruth|heldout|y$)|^(test|valid|val|pos)(item|$)"
_BINARY_VALUES = {"0", "1", "0.0", "1.0", "-1", "true", "false"}
_VISITOR_NAMES = {"anonymousid", "cookieid", "deviceid", "fullvisitorid"}.union(*USER_NAMES)
_PLACEHOLDER_USERS = {"-1", "anonymous", "guest", "unknown", "undefined"}
_MAX_PLACEHOLDER_SHARE = 0.1
_MAX_INSPECTED_FIELDS = 50  # of a row without a header
_MIN_COMPLETE_SHARE = 0.95
# (item pattern, user pattern): the ids of Amazon's review datasets, and ids with a prefix.
_ID_PATTERNS = (
    (r"B0[0-9A-Z]{8}|\d{9}[\dX]", r"A[0-9A-Z]{10,}"),
    (r"(?i)(i|p|item|product|sku)[-_]?\d+", r"(?i)(u|user|customer)[-_]?\d+"),
)


def find_layout(table: Table, spec: DataSpec) -> Layout:
    if not table.sample:
        raise InputError("the file has no data rows")
    if table.has_header or spec.user_column or spec.item_column or spec.layout == "table":
        return _find_layout_by_columns(table, spec)
    if spec.layout == "auto":
        return _infer_headerless_layout(table, spec)

    column_count = len(table.names)
    if spec.layout == "sequences":
        return _create_sequences_layout(table)
    if column_count < (4 if spec.layout == "ratings" else 2) or (spec.layout == "pairs" and column_count > 2):
        raise InputError(
            f"the rows have {column_count} fields, which does not match --layout {spec.layout}. Check --separator"
        )
    time_indices = [3] if spec.layout == "ratings" and not spec.file_order else []
    if spec.time_column:
        time_indices = find_time_columns(table, spec, 1, {0, 1})
    return Layout(spec.layout, _assign_roles(0, 1, time_indices))


def find_complete_user_columns(table: Table, used_indices: set[int]) -> list[str]:
    """Return the names of the unused columns that identify a user, a device or a session in nearly every row."""
    return [
        name
        for index, name in enumerate(table.names)
        if index not in used_indices
        and {normalize_column_name(name), normalize_field_name(name)} & _VISITOR_NAMES
        and len(_get_present_values(table, index)) >= _MIN_COMPLETE_SHARE * len(table.sample)
    ]


def _get_present_values(table: Table, column_index: int) -> list[str]:
    return [value for value in table.get_column_sample(column_index) if value not in NULL_VALUES]


def _assign_roles(user: int, item: int, time_indices: list[int]) -> dict[str, int]:
    if len({user, item, *time_indices}) < 2 + len(time_indices):
        raise InputError("--user-column, --item-column and --time-column must be different columns")
    return dict(zip(("user", "item", "time", "clock"), (user, item, *time_indices), strict=False))


def _create_sequences_layout(table: Table, notes: tuple[str, ...] = ()) -> Layout:
    return Layout("sequences", {"user": 0, "item": 1} if len(table.names) == 2 else None, notes)


def _find_layout_by_columns(table: Table, spec: DataSpec) -> Layout:
    if not table.has_header and not (spec.user_column and spec.item_column):
        raise InputError("the file has no header. Pass both --user-column and --item-column as 1-based numbers")
    user = find_column(table, "user", spec.user_column, USER_NAMES)
    if spec.user_column is None:
        _check_placeholder_users(table, user)
    histories = [index for index in range(len(table.names)) if index != user and _is_history_column(table, index)]
    item = _find_item_column(table, spec, user, histories)
    if not spec.verbatim_ids and _are_objects(table.get_column_sample(item)):
        raise InputError(f"the column {quote_value(table.names[item])} holds objects, not item ids. {OBJECT_ADVICE}")
    has_lists = _has_list_name(table, item) or _are_lists(table.get_column_sample(item))
    is_next_item = bool(histories) and item not in histories and not has_lists and not table.get_list_path(item)
    used_indices = {user, item, *histories}
    if is_next_item:
        used_indices |= {index for index in range(len(table.names)) if _contains_time_lists(table, index)}
    columns = _assign_roles(user, item, find_time_columns(table, spec, item, used_indices))

    if list_paths := set(filter(None, map(table.get_list_path, columns.values()))):
        if len(list_paths) > 1 or not (table.get_list_path(user) or table.get_list_path(item)):
            raise InputError("--user-column, --item-column and --time-column must not be fields of different lists")
        has_time_lists = "time" in columns and table.get_list_path(columns["time"]) is not None
        return Layout("sequences", columns, has_object_lists=True, has_time_lists=has_time_lists)
    if is_next_item and spec.layout in ("auto", "sequences"):
        return _create_history_layout(table, columns, histories)
    notes = []
    if not table.has_header and "time" in columns and spec.time_column is None:
        notes.append(f"There is no header: field {columns['time'] + 1} was read as the time.")
    if item in histories and (ignored := _match_next_item_columns(table, {user, *histories})):
        notes.append(f"The column {quote_value(table.names[ignored[0]])}, which may hold the next item, was not read.")
    if spec.layout == "sequences" or (spec.layout == "auto" and has_lists):
        has_time_lists = "time" in columns and _contains_time_lists(table, columns["time"])
        return Layout("sequences", columns, tuple(notes), has_time_lists=has_time_lists)
    return Layout("table", columns, tuple(notes))


def _check_placeholder_users(table: Table, user: int) -> None:
    placeholders = [value for value in table.get_column_sample(user) if value.casefold() in _PLACEHOLDER_USERS]
    if len(placeholders) > max(1, _MAX_PLACEHOLDER_SHARE * len(table.sample)) and (
        alternatives := find_complete_user_columns(table, {user})
    ):
        raise InputError(
            f"the user is {quote_value(placeholders[0])} in {len(placeholders) / len(table.sample):.0%} of the first "
            f"rows, which would merge all anonymous users. Pass --user-column with a column that is complete: "
            f"{format_names(alternatives)}"
        )


def _has_list_name(table: Table, index: int) -> bool:
    return normalize_column_name(table.names[index]) in LIST_NAMES | HISTORY_NAMES


def _is_history_column(table: Table, index: int) -> bool:
    name = normalize_column_name(table.names[index])
    if table.get_list_path(index):
        return False
    # A column named `items` or `seq` can also be a count or a position.
    return name in HISTORY_NAMES or (
        name in LIST_NAMES | {"seq"}
        and any(value[0] == "[" or len(_split_list(value)) > 1 for value in table.get_column_sample(index))
    )


def _match_next_item_columns(table: Table, used_indices: set[int]) -> list[int]:
    names = [
        "" if index in used_indices or _has_list_name(table, index) else name for index, name in enumerate(table.names)
    ]
    return sorted({*match_columns(names, (NEXT_ITEM_NAMES,)), *match_columns(names, ITEM_NAMES)})


def _find_item_column(table: Table, spec: DataSpec, user: int, histories: list[int]) -> int:
    """Return the index of the item column. With a history column, that is the next-item column, if any."""
    names = table.names
    if spec.item_column is None:
        _check_object_histories(table, user)
    if spec.item_column is None and histories:
        next_items = _match_next_item_columns(table, {user, *histories})
        if len(next_items) > 1:
            candidates = format_names(names[index] for index in next_items)
            raise InputError(f"the item column is ambiguous: {candidates}. Pass --item-column")
        if next_items:
            _check_single_items(table, next_items[0], histories[0])
            return next_items[0]
        for index in sorted(set(range(len(names))) - {user, *histories}):
            if _may_be_next_item(table, index, histories[0]):
                _check_single_items(table, index, histories[0])
                raise InputError(
                    f"the column {quote_value(names[index])} may hold the item that follows the history. Pass "
                    f"--item-column {quote_value(names[index])} if it does, or else {quote_value(names[histories[0]])}"
                )
    if spec.item_column is None and not match_columns(names, ITEM_NAMES):
        other_indices = [index for index in range(len(names)) if index != user]
        if len(other_indices) == 1 and _are_objects(table.get_column_sample(other_indices[0])):
            return other_indices[0]  # the caller rejects it with advice that applies, unlike --item-column
    return find_column(table, "item", spec.item_column, ITEM_NAMES)


def _check_object_histories(table: Table, user: int) -> None:
    """Raise InputError if a list of event objects is a history, and another column holds the next item."""
    list_indices = {index for index in range(len(table.names)) if table.get_list_path(index)}
    if not list_indices or not (next_items := _match_next_item_columns(table, {user, *list_indices})):
        return
    next_name = table.names[next_items[0]]
    field_names = [name if index in list_indices else "" for index, name in enumerate(table.names)]
    for index in match_columns(field_names, ITEM_NAMES):
        list_name = ".".join(table.get_list_path(index) or ())
        if normalize_column_name(list_name) in HISTORY_NAMES or normalize_column_name(next_name) in NEXT_ITEM_NAMES:
            raise InputError(
                f"{quote_value(list_name)} is a list of objects, and {quote_value(next_name)} may be the item that "
                "follows it. Append that item to the list, or pass --item-column if one of them has every event"
            )


def _check_single_items(table: Table, item: int, history: int) -> None:
    if _are_lists(table.get_column_sample(item)):
        raise InputError(
            f"the columns {format_names([table.names[history], table.names[item]])} both hold lists. Join them into "
            "one column, or pass --item-column if one of them is the whole history"
        )


def _may_be_next_item(table: Table, index: int, history: int) -> bool:
    values = set(_get_present_values(table, index))
    if {value.casefold() for value in values} <= _BINARY_VALUES:
        return False
    if re.search(_POSSIBLE_NEXT_ITEM_PATTERN, normalize_column_name(table.names[index])):
        return True
    # Numbers can equal an id by chance, as a length or a rating does.
    history_items = {item for value in table.get_column_sample(history) for item in _split_list(value)}
    return any(re.search(r"[^\d.]", value) for value in values & history_items)


def _create_history_layout(table: Table, columns: dict[str, int], histories: list[int]) -> Layout:
    item, history = columns["item"], histories[0]
    if len(histories) > 1:
        raise InputError(
            f"the history column is ambiguous: {format_names(table.names[index] for index in histories)}. "
            "Remove all but one, or pass --layout table to ignore them if every event has its own row"
        )
    history_name, item_name = quote_value(table.names[history]), quote_value(table.names[item])
    if _are_objects(table.get_column_sample(history)):
        raise InputError(f"the column {history_name} holds objects, not item ids. {OBJECT_ADVICE}")
    has_unquoted_lists = any(value[0] not in "[{" for value in table.get_column_sample(history))
    if has_unquoted_lists and any(len(_split_list(value)) > 1 for value in table.get_column_sample(item)):
        raise InputError(
            f"the ids in {item_name} contain spaces or separators, so {history_name} cannot be split into ids. "
            "Write it as a list of quoted ids, or pass --layout table to ignore it if every event has its own row"
        )
    includes_item = all(
        len(row) > max(item, history) and _split_list(row[history])[-1:] == [row[item]] for row in table.sample
    )
    note = (
        f"Each row was read as the items in {history_name}, {'ending with' if includes_item else 'then'} {item_name}."
    )
    return Layout("sequences", columns | {"history": history}, (note,), history_includes_item=includes_item)


def _infer_headerless_layout(table: Table, spec: DataSpec) -> Layout:
    rows = table.sample
    field_counts = {len(row) for row in rows if len(row) > 1}
    first_fields = table.get_column_sample(0)
    if not field_counts or (
        all(" " in field and _all_contain_digits(field.split()) for field in first_fields)
        and not are_dates(first_fields)
    ):
        raise InputError(
            f"cannot split the first row, {format_names(rows[0])}, into a user and items. "
            "Pass --separator, or --user-column and --item-column"
        )
    if spec.time_column:
        time_indices = find_time_columns(table, spec, 1, set())
    else:
        time_indices = _detect_time_fields(table) if max(field_counts) > 2 else []
    # A first row without digits may be a header with unrecognized column names.
    if re.search(r"\d", "".join(rows[0])):
        if field_counts == {2} and not any(are_dates(table.get_column_sample(index)) for index in (0, 1)):
            if _are_lists(table.get_column_sample(1)):
                return _create_sequences_layout(table, (_describe_fields({"user": 0, "items": 1}),))
            return _create_event_layout(table, "pairs", 0, 1, time_indices)
        if (spec.time_column or len(time_indices) == 1) and (layout := _infer_timed_layout(table, spec, time_indices)):
            return layout
        if len(field_counts) > 1 and not _has_repeats(first_fields) and len(time_indices) != 1:
            return _create_sequences_layout(table, (_describe_fields({"user": 0}),))
    raise InputError(
        f"no header is recognized, and rows such as {format_names(rows[0], 6)} match more than one layout. "
        + _format_layout_advice(table, time_indices)
    )


def _detect_time_fields(table: Table) -> list[int]:
    """Return the fields that may hold the time, by the strongest evidence that any field has."""
    samples = {index: table.get_column_sample(index) for index in range(min(len(table.names), _MAX_INSPECTED_FIELDS))}
    samples = {index: values for index, values in samples.items() if 2 * len(values) > len(table.sample)}
    # A long number in the first field is the user, unless the field holds dates.
    matches = (
        [index for index, values in samples.items() if predicate(values) and (index or predicate is are_dates)]
        for predicate in (are_dates, are_recent_times, are_timestamps)
    )
    time_indices = next(filter(None, matches), [])
    # In the ratings layout, the field of ratings identifies the time even if the ids are long numbers.
    is_ratings = len(table.names) == 4 and 3 in time_indices and _are_ratings(table.get_column_sample(2))
    return [3] if is_ratings else time_indices


def _infer_timed_layout(table: Table, spec: DataSpec, time_indices: list[int]) -> Layout | None:
    """Return the layout in which the first two fields other than `time_indices` are the ids, if it is plausible."""
    other_indices = [index for index in range(len(table.names)) if index not in time_indices]
    if len(other_indices) < 2:
        return None
    user, item, *extra_indices = other_indices
    used_time_indices = [] if spec.file_order else time_indices
    if extra_indices == [2] and _are_ratings(table.get_column_sample(2)):
        return _create_event_layout(table, "ratings", user, item, used_time_indices)
    # A long number between the others can be the item, in a row of user, item and count.
    time_values = table.get_column_sample(time_indices[0])
    is_certain = spec.time_column or are_dates(time_values) or time_indices == [len(table.names) - 1]
    if not is_certain or not _has_repeats(table.get_column_sample(user)):
        return None
    # Further fields must be attributes of the item, such as its category. Otherwise one of them may be the item.
    if all(is_determined_by(table, index, item) for index in extra_indices):
        return _create_event_layout(table, "table", user, item, used_time_indices)
    return None


def _create_event_layout(table: Table, name: str, user: int, item: int, time_indices: list[int]) -> Layout:
    """Return the layout, with `user` and `item` swapped if the form of the ids shows that the item comes first."""
    for patterns in _ID_PATTERNS:
        if all(
            re.fullmatch(pattern, value)
            for pattern, index in zip(patterns, (user, item), strict=True)
            for value in table.get_column_sample(index)
        ):
            user, item = item, user
            break
    columns = _assign_roles(user, item, time_indices)
    return Layout(name, columns, (_describe_fields(columns),))


def _describe_fields(columns: dict[str, int]) -> str:
    roles = ", ".join(f"field {index + 1} as the {role}" for role, index in columns.items())
    return f"There is no header: read {roles}. To change that, pass --user-column and --item-column."


def _format_layout_advice(table: Table, time_indices: list[int]) -> str:
    """Return advice that names only the layouts that the sample can have."""
    advice = "Pass --user-column, --item-column and --time-column as numbers counted from 1"
    time_values = table.get_column_sample(time_indices[0]) if len(time_indices) == 1 else []
    if are_dates(time_values) or are_recent_times(time_values):
        advice += f" (field {time_indices[0] + 1} looks like a time)"
    if any(are_dates(table.get_column_sample(index)) for index in range(min(len(table.names), _MAX_INSPECTED_FIELDS))):
        return advice
    if len(table.names) == 2:
        return f"{advice}, or --layout pairs if a row is a user and an item"
    if len(table.names) == 4 and not time_indices and _are_ratings(table.get_column_sample(2)):
        advice += ", or --layout ratings if a row is a user, an item, a rating and a time"
    if not _has_repeats(table.get_column_sample(0)):
        advice += ", or --layout sequences if a row is a user and all their items"
    return advice


def _has_repeats(values: list[str]) -> bool:
    return len(set(values)) < len(values)


def _are_ratings(values: list[str]) -> bool:
    return all(re.fullmatch(r"(\d|10)([.,]\d+)?", value) for value in values)


def _are_objects(values: list[str]) -> bool:
    return any(re.match(OBJECT_PATTERN, value) for value in values)


def _all_contain_digits(words: list[str]) -> bool:
    return all(re.search(r"\d", word) for word in words)


def _split_list(value: str) -> list[str]:
    return [element.strip("\"'") for element in re.findall(LIST_ELEMENT_PATTERN, value)]


def _are_lists(values: list[str]) -> bool:
    """Return True if `values` are bracketed, or lists of ids with digits. "Toy Story" and "SKU 12" are single ids."""
    if values and all(value[0] + value[-1] in ("[]", "{}") and '":' not in value for value in values):
        return True
    element_lists = list(map(_split_list, values))
    return max(map(len, element_lists), default=0) > 2 and all(map(_all_contain_digits, element_lists))


def _contains_time_lists(table: Table, index: int) -> bool:
    """Return True if the column holds bracketed lists, or lists of epoch numbers."""
    return any(re.match(r"\[|\d{8,}(\.\d+)?[\s,;|]+\d{8}", value) for value in table.get_column_sample(index))
