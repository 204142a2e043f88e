"""Parquet tables: a single file, or a directory of parts as Spark, Hive, Dask and BigQuery write them."""

import hashlib
import json
import re
import tempfile
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from seqaudit.core.errors import InputError
from seqaudit.core.files import hash_file, matches_signature
from seqaudit.core.formatting import quote_value
from seqaudit.data.nested import Field, flatten_schema, rename_to_indices
from seqaudit.data.table import ROW_NUMBER, Table, check_size, strip_whitespace, translate_errors
from seqaudit.data.text import SAMPLE_LINES

SIGNATURE = b"PAR1"
# A constant Parquet column compresses to almost nothing, so a small file can expand to any number of rows.
MAX_ROWS_PER_BYTE = 20
MAX_DIRECTORY_FILES = 20_000
_SAMPLE_LIST_LENGTH = 20
# These formats keep deleted and replaced rows in files that only their metadata marks as obsolete.
_TABLE_FORMAT_MARKERS = {"_delta_log": "Delta Lake", "metadata/*.metadata.json": "Iceberg", ".hoodie": "Hudi"}
_DATA_SUFFIXES = {".parquet", ".pq", ".csv", ".tsv", ".jsonl", ".gz"}  # other files, such as a README, are ignored
_SPLIT_PATTERN = r"(?<![a-z])(train|val|valid|validation|dev|test)(?![a-z])"
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def find_parts(directory: Path) -> list[Path]:
    """Return the Parquet files below `directory` in natural order, so that part-2 precedes part-10."""
    for pattern, table_format in _TABLE_FORMAT_MARKERS.items():
        if any(directory.glob(pattern)):
            raise InputError(
                f"the directory has the {table_format} table format, whose files include deleted rows. "
                "Export the table as Parquet"
            )
    parts = []
    for file_count, path in enumerate(_list_visible_files(directory), 1):
        if file_count > MAX_DIRECTORY_FILES:
            raise InputError(f"the directory exceeds the limit of {MAX_DIRECTORY_FILES:,} files")
        if matches_signature(path, SIGNATURE):
            parts.append(path)
        elif path.suffix in _DATA_SUFFIXES:
            raise InputError(
                f"{quote_value(path.name)} is not a Parquet file. Pass one file, or a directory of Parquet parts"
            )
    if not parts:
        raise InputError("the directory has no Parquet files")
    names = {path: path.relative_to(directory).as_posix() for path in parts}
    if len(splits := {split for name in names.values() for split in re.findall(_SPLIT_PATTERN, name)}) > 1:
        raise InputError(
            f"the directory holds the splits {', '.join(sorted(splits))}, whose rows may overlap. "
            "Pass one split, or combine them into one log"
        )
    return sorted(parts, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(30), names[path]))


def _list_visible_files(directory: Path) -> Iterator[Path]:
    """Yield the files below `directory`, except for metadata and temporary files such as _SUCCESS."""
    for path in directory.iterdir():
        if path.is_dir() and (path.name[0] not in "._" or "=" in path.name):
            yield from _list_visible_files(path)
        elif path.name[0] not in "._":
            yield path


def hash_parts(directory: Path) -> str:
    """Return the SHA-256 of the relative paths and contents of the parts."""
    hashes = [(path.relative_to(directory).as_posix(), hash_file(path)) for path in find_parts(directory)]
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()


@contextmanager
def merge_parts(path: Path) -> Iterator[Path]:
    """Yield a temporary Parquet file with the rows of the directory `path`, or `path` itself if it is no directory."""
    if not path.is_dir():
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        merged_path = Path(directory, path.resolve().name).with_suffix(".parquet")
        with translate_errors(path):
            # A fixed row group size makes the bytes reproducible, so that a server recognizes a repeated upload.
            ParquetTable(path).scan.sink_parquet(merged_path, row_group_size=500_000)
        yield merged_path


class ParquetTable(Table):
    row_label = "row"

    def __init__(self, path: Path) -> None:
        is_directory = path.is_dir()
        parts = find_parts(path) if is_directory else [path]
        self._part_names = [part.relative_to(path) for part in parts] if is_directory else []
        scans = [pl.scan_parquet(part.resolve(), glob=False, hive_partitioning=False) for part in parts]
        self._part_offsets = [0, *accumulate(scan.select(pl.len()).collect().item() for scan in scans)]
        check_size(row_count=self._part_offsets[-1])
        if self._part_offsets[-1] > 10**6 + MAX_ROWS_PER_BYTE * sum(part.stat().st_size for part in parts):
            raise InputError(f"the file expands to more than {MAX_ROWS_PER_BYTE} rows per byte. Export it as CSV")
        self.scan = _concatenate_parts(dict(zip(self._part_names, scans, strict=True))) if is_directory else scans[0]
        self.notes = [f"Parquet parts read, in name order: {len(parts):,}."] if is_directory else []
        self.fields = flatten_schema(self.scan.collect_schema())
        self.names = [field.name for field in self.fields]
        check_size(column_count=len(self.names))
        head = rename_to_indices(self.scan).head(SAMPLE_LINES).collect()
        self.sample = [list(row) for row in zip(*(_format_field(head, field) for field in self.fields), strict=True)]

    def read_batches(self, columns: Mapping[str, int]) -> Iterator[pl.DataFrame]:
        selection = rename_to_indices(self.scan).select(
            **{key: self.fields[index].expression for key, index in columns.items()}
        )
        return map(strip_whitespace, selection.with_row_index(ROW_NUMBER, 1).collect().iter_slices(1_000_000))

    def format_location(self, row_number: int) -> str:
        if not self._part_names:
            return super().format_location(row_number)
        part_index = bisect_left(self._part_offsets, row_number) - 1
        return f"{quote_value(self._part_names[part_index])}, row {row_number - self._part_offsets[part_index]}: "


def _concatenate_parts(scans: dict[Path, pl.LazyFrame]) -> pl.LazyFrame:
    """Concatenate `scans` (by relative path), with a text column for each directory level named key=value."""
    scans = {name: _add_partition_columns(scan, name) for name, scan in scans.items()}
    first_name, first_scan = next(iter(scans.items()))
    dtypes = dict(first_scan.collect_schema())
    for name, scan in scans.items():
        schema = scan.collect_schema()
        differing_columns = sorted(dtypes.keys() ^ schema.keys()) or [
            column for column, dtype in schema.items() if not _are_compatible(dtype, dtypes[column])
        ]
        if differing_columns:
            raise InputError(
                f"the parts {quote_value(first_name)} and {quote_value(name)} differ in the column "
                f"{quote_value(differing_columns[0])}. All parts must have the same columns and types"
            )
        dtypes |= {column: dtype for column, dtype in schema.items() if dtype != pl.Null}
    return pl.concat(scans.values(), how="diagonal_relaxed")


def _add_partition_columns(scan: pl.LazyFrame, relative_path: Path) -> pl.LazyFrame:
    # Polars' hive_partitioning would read the id 007 as the integer 7, and parse the levels above the directory.
    levels = (level.partition("=") for level in relative_path.parent.parts)
    partitions = {unquote(key): unquote(value) for key, separator, value in levels if separator}
    return scan.with_columns(
        pl.lit(None if value == _NULL_PARTITION else value, pl.String).alias(key)
        for key, value in partitions.items()
        if key not in scan.collect_schema()
    )


def _are_compatible(first: pl.DataType, second: pl.DataType) -> bool:
    """Return True if both types mean the same. pandas writes integers as floats in a part that has a null."""
    is_numeric = first.is_numeric() and second.is_numeric()
    return is_numeric or first.base_type() == second.base_type() or pl.Null in (first, second)


def _format_field(rows: pl.DataFrame, field: Field) -> list[str]:
    column = rows.select(field.expression).to_series()
    if field.list_path:
        column = column.list.first()
    if isinstance(column.dtype, pl.List | pl.Array):
        if not _has_text_form(column.dtype.inner):
            return ["[]"] * len(column)
        lists = column.cast(pl.List(pl.String)).list.tail(_SAMPLE_LIST_LENGTH)
        return [json.dumps(values or [], ensure_ascii=False) for values in lists.to_list()]
    return column.cast(pl.String).fill_null("").to_list() if _has_text_form(column.dtype) else [""] * len(column)


def _has_text_form(dtype: pl.DataType | pl.datatypes.DataTypeClass) -> bool:
    return not dtype.is_nested() and dtype not in (pl.Binary, pl.Duration)
