"""Delimited text tables: dialect detection and parsing."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import polars as pl

from seqaudit.core.errors import InputError
from seqaudit.data.spec import DataSpec
from seqaudit.data.table import NULL_VALUES, ROW_NUMBER, WHITESPACE, Table, check_size, strip_whitespace
from seqaudit.data.text import COMMENT_PATTERN, MAX_LINE_CHARACTERS, TextReader
from seqaudit.data.timestamps import are_dates, are_recent_times

QUOTES_HINT = "If quotes are ordinary characters in this file, pass --literal-quotes"
_QUOTED_TEXT = r'[^"]*+(?:""[^"]*+)*+'
HeaderPredicate = Callable[[list[str]], bool]
_HEADER_SEARCH_LINES = 50  # number of leading lines searched for a header
_SEPARATORS = ("\t", ",", ";", "|", "::", " ")
_UNIT_SEPARATOR = "\x1f"  # replaces "::", because the parsers require a single-character delimiter


def normalize_quotes(block: str, delimiter: str, first_line: int, read_more: Callable[[int], str]) -> str:
    """Return `block` without spaces around quoted fields, and with fields such as `12" single` quoted.

    If a quoted field runs past the end of `block`, `read_more(character_count)` supplies further lines.
    Raises InputError for a quote that is not closed at the end of a field.
    """
    end = re.escape(delimiter) + r"\n"
    indent = "" if delimiter == " " else " *+"
    valid_fields = re.compile(rf'(?:(?:"{_QUOTED_TEXT}"|[^"{end}]*+)[{end}])*+')
    lenient_field = re.compile(rf'{indent}(?:"(?P<quoted>{_QUOTED_TEXT})"|(?!"))(?P<bare>[^{end}]*+)')
    # Tab-separated files are often written without quoting, so `"Heroes" (live)` is accepted in them.
    is_strict = delimiter != "\t"
    closing_at_end = "" if is_strict else '"\n'
    parts, start = [], 0
    while (valid := valid_fields.match(block, start)) and (stop := valid.end()) < len(block):
        parts.append(block[start:stop])
        field = lenient_field.match(block, stop)
        may_close_later = field is None and len(block) - stop < 2 * MAX_LINE_CHARACTERS
        if may_close_later and (continuation := read_more(len(block) - stop) or closing_at_end):
            block, start = block[stop:] + continuation, 0
            continue
        if field is None or (is_strict and field["quoted"] is not None and field["bare"].strip()):
            line = first_line + sum(part.count("\n") for part in parts)
            raise InputError(f"line {line} has a quote that is not closed. {QUOTES_HINT}")
        escaped = field["bare"].replace('"', '""')
        parts.append(f'"{field["quoted"] or ""}{escaped}"{block[field.end()]}')
        start = field.end() + 1
    return "".join([*parts, block[start:]])


class Dialect:
    def __init__(self, separator: str, literal_quotes: bool) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_CHARACTERS))
        self.separator = separator
        self.delimiter = _UNIT_SEPARATOR if separator == "::" else separator
        self.quote = None if literal_quotes or separator == "::" else '"'

    def normalize_separators(self, text: str) -> str:
        """Return `text` with each separator replaced by a single `delimiter`."""
        if self.separator == "::":
            return text.replace("::", _UNIT_SEPARATOR)
        if self.separator == " ":
            text = re.sub("  +", " ", text.replace("\t", " ").replace("\xa0", " "))
            return text.replace("\n ", "\n").removeprefix(" ")
        return text

    def create_reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self.delimiter, quotechar=self.quote, skipinitialspace=True)

    def split_line(self, line: str) -> list[str]:
        """Return the trimmed fields of `line`, without trailing empty fields."""
        fields = [field.strip(WHITESPACE) for field in next(self.create_reader([self.normalize_separators(line)]))]
        while fields and not fields[-1]:
            fields.pop()
        return fields


@dataclass(frozen=True)
class TableStart:
    """The dialect and first line of a table, below any preamble."""

    dialect: Dialect
    line_index: int  # in the sample
    is_header: bool


def find_table_start(sample: list[str], spec: DataSpec, is_header: HeaderPredicate) -> TableStart:
    requested_separator = "\t" if spec.separator == "tab" else spec.separator
    for separator in (requested_separator,) if requested_separator else _SEPARATORS:
        dialect = Dialect(separator, spec.literal_quotes)
        if (header_index := _find_header(sample, dialect, is_header)) is not None:
            return TableStart(dialect, header_index, is_header=True)
    dialect = Dialect(requested_separator or _infer_separator(sample), spec.literal_quotes)
    line_index = _find_first_row(sample, dialect)
    return TableStart(
        dialect, line_index, spec.layout in ("auto", "table") and _starts_with_header(sample[line_index:], dialect)
    )


def _find_header(lines: list[str], dialect: Dialect, is_header: HeaderPredicate) -> int | None:
    rows = [
        (index, row) for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]) if (row := dialect.split_line(line))
    ]
    for (index, row), (_, next_row) in zip(rows, rows[1:] + rows[-1:], strict=True):
        # A title such as "user item log" matches the column names, but not the next row's field count.
        if is_header(row) and (dialect.separator != " " or len(next_row) == len(row)):
            return index
    return None


def _find_first_row(lines: list[str], dialect: Dialect) -> int:
    """Return the index of the first line that is neither a comment nor a single-field title."""
    for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        if len(dialect.split_line(line)) > 1 and not re.match(COMMENT_PATTERN + r"(\s|\W*$|[a-z]*$)", line):
            return index
    return 0


def _starts_with_header(lines: list[str], dialect: Dialect) -> bool:
    """Return True if some column is non-numeric in the first row, and numeric or has digits in all other rows."""
    rows = [row for line in lines if len(row := dialect.split_line(line)) > 1]
    return len(rows) > 1 and any(
        not re.search(pattern, first_value) and all(re.search(pattern, value) for value in other_values)
        for first_value, *other_values in zip(*rows, strict=False)
        if first_value not in NULL_VALUES
        for pattern in (r"^[\d.]+$", r"\d")
    )


def _infer_separator(lines: list[str]) -> str:
    """Return the most frequent leftmost separator. "|" is excluded, because ids such as auth0|42 contain it."""
    counts = Counter(match[0] if (match := re.search(r"::|[\t,;]", line)) else " " for line in lines if line.strip())
    return max(counts, key=counts.__getitem__, default=" ")


class DelimitedTable(Table):
    def __init__(self, text: TextReader, spec: DataSpec, is_header: HeaderPredicate) -> None:
        lines = text.sample
        start = find_table_start(lines, spec, is_header)
        self._text, self._dialect = text, start.dialect
        self.has_header, self.detected_encoding = start.is_header, text.detected_encoding
        self.preamble_line_count = sum(bool(self._dialect.split_line(line)) for line in lines[: start.line_index])
        has_number_header = not self.has_header and self._check_number_header(start.line_index, spec)
        text.skip_lines(start.line_index + (self.has_header or has_number_header))
        self.sample = [row for line in text.sample if (row := self._dialect.split_line(line))]
        default_names = [str(index + 1) for index in range(max(map(len, self.sample), default=0))]
        self.names = self._dialect.split_line(lines[start.line_index]) if self.has_header else default_names

    def read_batches(self, columns: Mapping[str, int]) -> Iterator[pl.DataFrame]:
        check_size(column_count=len(self.names))
        selection = {key: pl.nth(index) for key, index in columns.items()}
        for line_numbers, block in self._text.read_blocks():
            block, first_line = self._dialect.normalize_separators(block), line_numbers.start
            line_count = len(line_numbers)
            if self._dialect.quote and '"' in block:
                block = normalize_quotes(block, self._dialect.delimiter, first_line, self._read_more)
                line_count = block.count("\n")
            rows = self._parse_block(block, first_line, line_count)
            rows = rows.with_columns(self._compute_line_numbers(rows, first_line, line_count).alias(ROW_NUMBER))
            # Most files need no trimming, and the substring search is much faster than `strip_whitespace`.
            spaces = set(WHITESPACE) - (set() if '"' in block else {self._dialect.delimiter, "\n"})
            if any(space in block for space in spaces):
                rows = strip_whitespace(rows)
            yield rows.filter(pl.any_horizontal(pl.exclude(ROW_NUMBER) != "")).select(ROW_NUMBER, **selection)

    def read_ragged_batches(self, first_key: str, rest_key: str) -> Iterator[pl.DataFrame]:
        """Yield the non-blank lines as ROW_NUMBER, `first_key` (the first field) and `rest_key` (the others)."""
        fields = pl.col("fields")
        for line_numbers, block in self._text.read_blocks():
            lines = self._dialect.normalize_separators(block).split("\n")
            if '"' in block:
                split_lines = pl.Series([self._dialect.split_line(line) for line in lines], dtype=pl.List(pl.String))
            else:
                split_lines = pl.Series(lines).str.split(self._dialect.delimiter)
            yield (
                pl.DataFrame({"fields": split_lines.list.eval(pl.element().str.strip_chars(WHITESPACE + "[]'"))})
                .with_row_index(ROW_NUMBER, line_numbers.start)
                .select(
                    ROW_NUMBER,
                    fields.list.first().alias(first_key),
                    fields.list.slice(1).list.filter(pl.element() != "").alias(rest_key),
                )
                .filter((pl.col(first_key) != "") | (pl.col(rest_key).list.len() > 0))
            )

    def _check_number_header(self, line_index: int, spec: DataSpec) -> bool:
        """Return True if the sample's line is a header of column numbers, as pandas writes for unnamed columns."""
        lines, line_number = self._text.sample[line_index:], self._text.first_line + line_index
        first_row, *rows = [row for line in lines if (row := self._dialect.split_line(line))] or [[]]
        first_row = [field.removesuffix(".0") for field in first_row]
        first_numbers = [
            number for number in (0, 1) if first_row == [str(number + index) for index in range(len(first_row))]
        ]
        if not (first_numbers and rows and len(first_row) == max(map(len, rows)) > 1):
            return False
        columns = ([row[index] for row in rows if index < len(row)] for index in range(len(first_row)))
        if len(first_row) > 2 and any(are_dates(column) or are_recent_times(column) for column in columns):
            self.notes = ["The first row holds column numbers, and was ignored."]
            return True
        if first_numbers != [0] or spec.layout != "auto" or self._dialect.separator in (" ", "::"):
            return False
        if any(row[0] == "0" for row in rows):
            self.notes = [
                f"Line {line_number} was read as data. If it numbers the columns, pass --skip-lines {line_number}."
            ]
            return False
        has_repeated_users = len({row[0] for row in rows}) < len(rows)
        layout = "pairs" if len(first_row) == 2 else "table" if spec.user_column or has_repeated_users else "sequences"
        raise InputError(
            f"line {line_number} may be a header of column numbers. Pass --skip-lines {line_number} if it is, "
            f"or --layout {layout} if it is data"
        )

    def _read_more(self, character_count: int) -> str:
        return self._dialect.normalize_separators(self._text.read(character_count))

    def _parse_block(self, block: str, first_line: int, line_count: int) -> pl.DataFrame:
        """Return a row for each record of `block`, whose quoting follows RFC 4180."""
        # The extra columns receive the blank fields after trailing separators. Counting those is slow, and one
        # column usually suffices.
        column_count = len(self.names)
        try:
            rows = self._read_csv(block, first_line, line_count, column_count + 1)
        except pl.exceptions.PolarsError:
            extra_count = _count_trailing_fields(block, self._dialect.delimiter)
            check_size(column_count=extra_count)
            try:
                rows = self._read_csv(block, first_line, line_count, column_count + extra_count)
            except pl.exceptions.PolarsError:
                self._raise_for_extra_fields(block, first_line)
                raise
        extra_columns = rows.columns[column_count:]
        if any((rows[column].drop_nulls().str.strip_chars(WHITESPACE) != "").any() for column in extra_columns):
            self._raise_for_extra_fields(block, first_line)
        return rows.drop(extra_columns)

    def _read_csv(self, block: str, first_line: int, line_count: int, column_count: int) -> pl.DataFrame:
        # A short line is padded to the full column count, so many of them could exhaust memory.
        if line_count * column_count > 4 * len(block) + 10**6:
            raise InputError(f"from line {first_line} on, most lines have fewer than {len(self.names)} fields")
        header = self._dialect.delimiter.join(map(str, range(column_count)))
        return pl.read_csv(
            f"{header}\n{block}".encode(errors="replace"),
            separator=self._dialect.delimiter,
            quote_char=self._dialect.quote,
            infer_schema=False,
        )

    def _raise_for_extra_fields(self, block: str, first_line: int) -> None:
        """Raise InputError with the line number of the first record that is too long, which Polars does not give."""
        column_count, line = len(self.names), first_line
        for record in self._dialect.create_reader(io.StringIO(block)):
            if "".join(record[column_count:]).strip(WHITESPACE):
                raise InputError(
                    f"line {line} has {len(record)} fields where {column_count} are expected. Quote values that "
                    "contain the separator, or pass --layout sequences if a line is a whole history"
                )
            line += 1 + "".join(record).count("\n")

    def _compute_line_numbers(self, rows: pl.DataFrame, first_line: int, line_count: int) -> pl.Series:
        """Return the line number at which each of `rows` starts. Quoted fields may span lines."""
        line_numbers = pl.int_range(first_line, first_line + len(rows), dtype=pl.UInt32, eager=True)
        if len(rows) == line_count:
            return line_numbers
        newline_counts = rows.select(pl.all().str.count_matches("\n", literal=True)).sum_horizontal()
        line_numbers += newline_counts.cum_sum() - newline_counts
        # Two unbalanced quotes parse without error, and merge all rows between them into one field.
        delimiter = f"\\x{ord(self._dialect.delimiter):02x}"
        first_field = "[^\n\t]*" if self._dialect.separator == "\t" else rf"[^\s{delimiter}]*\d[^\n{delimiter}]*"
        row_pattern = rf"\n{first_field}({delimiter}[^\n{delimiter}]*){{{len(self.names) - 1}}}(\n|$)"
        merged_line_numbers = line_numbers.filter(
            rows.select(pl.any_horizontal(pl.all().str.contains(row_pattern)))[:, 0]
        )
        if len(merged_line_numbers):
            raise InputError(f"a quote on line {merged_line_numbers[0]} encloses the rows below it. {QUOTES_HINT}")
        return line_numbers


def _count_trailing_fields(block: str, delimiter: str) -> int:
    """Return an upper bound on the number of blank fields at the end of any line of `block`."""
    separator, padding = f"\\x{ord(delimiter):02x}", WHITESPACE.replace("\n", "")
    endings = pl.Series([block]).str.extract_all(f'{separator}[{separator}{padding}"]*\n').explode(empty_as_null=True)
    return endings.str.count_matches(separator).to_frame().max().item() or 0
