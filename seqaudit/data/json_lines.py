"""JSON Lines tables."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import polars as pl

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.data.nested import MAX_OBJECT_DEPTH, MAX_OBJECT_FIELDS, flatten_schema, rename_to_indices
from seqaudit.data.table import ROW_NUMBER, Table, check_size, strip_whitespace
from seqaudit.data.text import SAMPLE_LINES, TextReader

FieldPath = tuple[str, ...]
# Text up to the next NaN or Infinity outside a string. Python writes these, though JSON has no such values.
_UNTIL_NON_FINITE = re.compile(r'((?:"(?:[^"\\\n]++|\\.)*+"?|[^"NI-]++|-(?!I))*+)(NaN|-?Infinity|.|\Z)')
_MAX_EMPTY_LIST_SEARCHES = 20


class JsonLinesTable(Table):
    def __init__(self, text: TextReader, start_index: int) -> None:
        self._text = text
        self.detected_encoding = text.detected_encoding
        self.preamble_line_count = sum(bool(line.strip()) for line in text.sample[:start_index])
        text.skip_lines(start_index)
        records = _parse_records(text.sample, text.first_line)
        check_size(column_count=len(set().union(*records)))
        self._schema = _infer_schema(records + self._find_list_examples(records), depth=0)
        self._parses_integers = True
        self.fields = flatten_schema(self._schema)
        self.names = [field.name for field in self.fields]
        check_size(column_count=len(self.names))
        self.sample = [[_format_value(record, field.path) for field in self.fields] for record in records]

    def read_batches(self, columns: Mapping[str, int]) -> Iterator[pl.DataFrame]:
        paths = {key: self.fields[index].path for key, index in columns.items()}
        for lines, block in self._text.read_blocks():
            if block.isspace():
                continue
            rows = self._parse_block(block, lines.start, list(paths.values()))
            line_numbers = pl.int_range(lines.start, lines.stop, dtype=pl.UInt32, eager=True)
            if len(rows) < len(line_numbers):
                line_numbers = line_numbers.filter([bool(line.strip(" \t")) for line in block.split("\n")[:-1]])
            expressions = {field.path: field.expression for field in flatten_schema(rows.schema)}
            selection = {key: expressions[path] for key, path in paths.items()}
            yield strip_whitespace(rename_to_indices(rows).select(line_numbers.alias(ROW_NUMBER), **selection))

    def _find_list_examples(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return a later record with objects in each list that is always empty in `records`, as GA4's items can be."""
        keys = {key for record in records for key, value in record.items() if value == []}
        keys -= {key for record in records for key, value in record.items() if value}
        if not keys:
            return []
        lines, examples = self._text.peek_lines(), []
        for key in sorted(keys)[:_MAX_EMPTY_LIST_SEARCHES]:
            pattern = re.compile(rf'"{re.escape(key)}"\s*:\s*\[\s*\{{')
            numbered_lines = (entry for entry in enumerate(lines, self._text.first_line) if pattern.search(entry[1]))
            examples += [{key: _parse_record(line, number).get(key)} for number, line in islice(numbered_lines, 10)]
        return examples

    def _parse_block(self, block: str, first_line: int, paths: list[FieldPath]) -> pl.DataFrame:
        if self._parses_integers:
            # Integers are much faster than text. Polars rejects any other value, and text then keeps every digit.
            with suppress(pl.exceptions.PolarsError):
                return pl.read_ndjson(
                    block.encode(errors="replace"), schema=_select_paths(self._schema, paths, pl.Int64())
                )
            self._parses_integers = False
        if "NaN" in block or "Infinity" in block:
            block = _UNTIL_NON_FINITE.sub(lambda match: match[1] + ("null" if len(match[2]) > 1 else match[2]), block)
        try:
            return pl.read_ndjson(
                block.encode(errors="replace"), schema=_select_paths(self._schema, paths, pl.String())
            )
        except pl.exceptions.PolarsError:
            _parse_records(block.split("\n"), first_line)  # raises InputError with the invalid line's number
            raise InputError(
                f"from line {first_line} on, a key mixes lists, objects and single values. Give each key one type"
            ) from None


def _infer_schema(objects: list[dict[str, Any]], depth: int) -> dict[str, pl.DataType]:
    values_by_key: dict[str, list[Any]] = {}
    for json_object in objects:
        for key, value in json_object.items():
            # Polars rejects a name with an unpaired surrogate.
            values_by_key.setdefault(key.encode(errors="replace").decode(), []).append(value)
    return {key: _infer_dtype(values, depth + 1) for key, values in values_by_key.items()}


def _infer_dtype(values: list[Any], depth: int, is_in_list: bool = False) -> pl.DataType:
    """Return Int64 for integers, List or Struct for containers, and String, which accepts any value, otherwise."""
    types = set(map(type, values)) - {type(None)}
    if list in types and not is_in_list:
        elements = [element for value in values if isinstance(value, list) for element in value]
        return pl.List(_infer_dtype(elements[: 10 * SAMPLE_LINES], depth, is_in_list=True))
    if types == {dict} and depth <= MAX_OBJECT_DEPTH:
        schema = _infer_schema([value for value in values if value], depth)
        if 0 < len(schema) <= MAX_OBJECT_FIELDS:
            return pl.Struct(schema)
    return pl.Int64() if types == {int} else pl.String()


def _select_paths(schema: Mapping[str, Any], paths: list[FieldPath], integer_dtype: pl.DataType) -> dict[str, Any]:
    """Return the part of `schema` that contains `paths`, with `integer_dtype` in place of Int64."""

    def select_dtype(dtype: Any, child_paths: list[FieldPath]) -> pl.DataType:
        if isinstance(dtype, pl.List):
            return pl.List(select_dtype(dtype.inner, child_paths))
        if isinstance(dtype, pl.Struct):
            return (
                pl.Struct(_select_paths(dtype.to_schema(), child_paths, integer_dtype)) if child_paths else pl.String()
            )
        return integer_dtype if dtype == pl.Int64 else dtype

    return {
        key: select_dtype(schema[key], [path[1:] for path in paths if path[0] == key and len(path) > 1])
        for key in dict.fromkeys(path[0] for path in paths)
    }


def _parse_records(lines: list[str], first_line: int) -> list[dict[str, Any]]:
    return [_parse_record(line, line_number) for line_number, line in enumerate(lines, first_line) if line.strip(" \t")]


def _parse_record(line: str, line_number: int) -> dict[str, Any]:
    try:
        record = json.loads(line, parse_constant=lambda name: None)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise InputError(
            f"line {line_number}, {quote_value(line)}, is not valid JSON Lines: expected one JSON object per line"
        )
    return record


def _format_value(record: dict[str, Any], path: FieldPath) -> str:
    """Return the value at `path` as text. Of a list of objects, the first object is used."""
    value: Any = record
    for key in path:
        value = value[0] if isinstance(value, list) and value else value
        value = value.get(key) if isinstance(value, dict) else None
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
