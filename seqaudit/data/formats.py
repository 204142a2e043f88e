"""Format detection for table files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

import polars as pl

from seqaudit.core.errors import InputError
from seqaudit.data import parquet
from seqaudit.data.delimited import DelimitedTable, HeaderPredicate
from seqaudit.data.json_lines import JsonLinesTable
from seqaudit.data.spec import DataSpec
from seqaudit.data.table import ROW_NUMBER, Table, check_size, translate_errors
from seqaudit.data.text import COMMENT_PATTERN, ENCODING_SAMPLE_BYTES, TextReader

_PREAMBLE_PATTERN = rf"((?:(?:{COMMENT_PATTERN}.*)?\n)*+)\s*"
_JSON_START = re.compile(_PREAMBLE_PATTERN + r'(\[\s*)?\{\s*"')
_PYTHON_LITERAL_START = re.compile(
    _PREAMBLE_PATTERN + r"""(\[\s*)?(\{\s*([ub]?'[^'\n]*'|\d+)\s*:|\((u?'[^'\n]*'|\d+), .*\)[,\]]?\n)"""
)
_ZIP_SIGNATURE = b"PK\x03\x04"
_UNSUPPORTED_SIGNATURES = {
    _ZIP_SIGNATURE: "a zip archive, a checkpoint, or a workbook that is not a valid .xlsx file",
    b"\xd0\xcf\x11\xe0": "an .xls workbook or an encrypted one",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"\x80\x04": "a pickle",
    b"\x80\x05": "a pickle",
    b"version https://git-lfs": "a Git LFS pointer, not the content",
}


@contextmanager
def open_table(
    path: Path, spec: DataSpec, is_header: HeaderPredicate, encoding_sample_bytes: int = ENCODING_SAMPLE_BYTES
) -> Iterator[Table]:
    """Open the file or the directory of Parquet parts `path` as a Table, detecting the format from its content.

    `is_header` selects the header among the first lines of delimited text. Read and parse errors inside the `with`
    block are raised as InputError, prefixed with the file name.
    """
    with translate_errors(path):
        if path.is_dir():
            yield parquet.ParquetTable(path)
            return
        if path.exists() and not path.is_file():
            raise InputError("the path is not a regular file")
        with path.open("rb") as file:
            yield _open_binary_table(path, file, spec, is_header) or _open_text_table(
                TextReader(file, spec.encoding, encoding_sample_bytes), spec, is_header
            )


def read_text_columns(path: Path) -> pl.DataFrame:
    """Return every named column as trimmed text, in file order. Lists are joined by spaces, and blanks are null."""
    with open_table(path, DataSpec(), lambda names: len(names) > 1) as table:
        columns = {name: index for index, name in enumerate(table.names) if name}
        if len(columns) < sum(map(bool, table.names)):
            raise InputError("two columns have the same name")
        return select_text_columns(table, columns)


def select_text_columns(table: Table, columns: dict[str, int]) -> pl.DataFrame:
    """Return the columns given by `columns` (output name to index), converted as in `read_text_columns`."""
    # Use numeric keys, because a name from the file could equal ROW_NUMBER or be parsed by Polars as a regex.
    indices = {str(number): index for number, index in enumerate(columns.values())}
    batches = [pl.DataFrame(schema=dict.fromkeys(indices, pl.String))]
    for batch in table.read_batches(indices):
        batch = batch.drop(ROW_NUMBER).with_columns(pl.selectors.list().cast(pl.List(pl.String)).list.join(" "))
        batches.append(batch.select(pl.all().cast(pl.String).replace("", None)))
        check_size(row_count=sum(map(len, batches)))
    return pl.concat(batches).rename(dict(zip(indices, columns, strict=True)))


def _open_binary_table(path: Path, file: BufferedReader, spec: DataSpec, is_header: HeaderPredicate) -> Table | None:
    """Return None if `file` has no signature of a binary format."""
    prefix = file.peek(32)
    if prefix.startswith(parquet.SIGNATURE):
        return parquet.ParquetTable(path)
    if prefix.startswith(_ZIP_SIGNATURE):
        from seqaudit.data.workbook import open_workbook  # lazily, because it loads the Excel parser

        if (table := open_workbook(path, spec, is_header)) is not None:
            return table
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if prefix.startswith(signature):
            raise InputError(
                f"the file is {description}. Pass CSV, TSV or JSON Lines, plain or gzipped, Parquet or .xlsx"
            )
    return None


def _open_text_table(text: TextReader, spec: DataSpec, is_header: HeaderPredicate) -> Table:
    text.skip_lines(spec.skip_lines)
    sample = "\n".join(text.sample)
    if json_start := _JSON_START.match(sample):
        return JsonLinesTable(text, json_start[1].count("\n"))
    if _PYTHON_LITERAL_START.match(sample):
        raise InputError(
            "the lines are Python literals, not JSON. Convert each dict with json.dumps(ast.literal_eval(line)), "
            "or export the log as CSV"
        )
    return DelimitedTable(text, spec, is_header)
