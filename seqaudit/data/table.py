"""The interface shared by all table formats: column names, a sample, and batches of rows."""

import gzip
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from seqaudit.core.errors import InputError
from seqaudit.data.nested import Field

MAX_ROWS = 100_000_000
MAX_COLUMNS = 2000
ROW_NUMBER = "#"  # name of the column of 1-based row numbers, used in error messages
# Unicode spaces, NUL padding from fixed-width exports, and byte-order marks from concatenated files.
WHITESPACE = " \t\n\r\0\xa0\u2009\u202f\u3000\u200b\ufeff"
# Null representations written by databases, pandas, R, spreadsheets and Google Analytics.
NULL_VALUES = ["NULL", "null", "\\N", "None", "NaN", "nan", "NaT", "<NA>", "NA", "N/A", "n/a"]
NULL_VALUES += ["#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "(not set)"]


class Table(ABC):
    names: list[str]  # without a header, "1", "2" and so on
    sample: list[list[str]]  # the first rows that are not blank
    has_header = True
    row_label = "line"  # the unit of ROW_NUMBER
    preamble_line_count = 0
    detected_encoding: str | None = None
    fields: Sequence[Field] = ()  # aligned with `names`, in formats that can nest
    notes: Sequence[str] = ()

    @abstractmethod
    def read_batches(self, columns: Mapping[str, int]) -> Iterator[pl.DataFrame]:
        """Yield the non-blank rows in file order, as ROW_NUMBER and the `columns` (output name to index).

        Values are trimmed text, except that lists remain lists, JSON integers may remain integers, and Parquet types
        are preserved.
        """

    def format_location(self, row_number: int) -> str:
        """Return the prefix of an error message about `row_number`."""
        return f"{self.row_label} {row_number}: "

    def get_column_sample(self, column_index: int) -> list[str]:
        return [row[column_index] for row in self.sample if column_index < len(row) and row[column_index]]

    def get_list_path(self, column_index: int) -> tuple[str, ...] | None:
        """Return the path of the list of objects that contains the column, or None."""
        return self.fields[column_index].list_path if self.fields else None


def get_source_name(path: Path) -> str:
    return path.resolve().name if path.name in ("", "..") else path.name


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Raise read and parse errors as InputError, prefixed with the name of `path`."""
    name = get_source_name(path)
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise InputError(f"{name}: the gzip stream is corrupt or truncated") from None
    except UnicodeError:
        raise InputError(f"{name}: the text is not valid in its encoding. Pass --encoding") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or 'the file is corrupt'}") from None
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        # Polars' messages are omitted: they contain absolute paths and advice about its API.
        raise InputError(f"{name}: the file is corrupt or truncated, or a column has an unsupported type") from None


def check_size(row_count: int = 0, column_count: int = 0, max_rows: int | None = None) -> None:
    if row_count > (limit := max_rows or MAX_ROWS):
        raise InputError(f"the file exceeds the limit of {limit:,} rows. Export a sample of the users")
    if column_count > MAX_COLUMNS:
        raise InputError(f"the file exceeds the limit of {MAX_COLUMNS:,} columns: it has {column_count:,}")


def strip_whitespace(batch: pl.DataFrame) -> pl.DataFrame:
    return batch.with_columns(pl.col(pl.String).str.strip_chars(WHITESPACE))
