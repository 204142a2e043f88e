"""Excel workbooks (.xlsx). Polars loads a whole sheet into memory, so its size is checked first."""

import io
import re
import zipfile
import zlib
from collections import Counter
from pathlib import Path
from typing import NoReturn
from xml.parsers import expat

import fastexcel
import polars as pl

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.data.columns import format_names
from seqaudit.data.delimited import DelimitedTable, HeaderPredicate
from seqaudit.data.spec import DataSpec
from seqaudit.data.text import BLOCK_CHARACTERS, MAX_COMPRESSION_RATIO, TextReader

MAX_XML_BYTES = 2**29  # also the limit on the text of all cells, which can repeat one shared string
MAX_CELLS = 20_000_000  # rows x columns of a sheet, including the empty cells
MAX_SHEETS = 50
_MAX_EXACT_NUMBER = 1e15  # Excel keeps 15 significant digits
_CELL_REFERENCE = re.compile(r"([A-Za-z]{1,3})([0-9]{1,9})")
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, expat.ExpatError, RuntimeError, ValueError, LookupError, EOFError)
_CORRUPT_MESSAGE = "the workbook is corrupt or truncated"


def open_workbook(path: Path, spec: DataSpec, is_header: HeaderPredicate) -> DelimitedTable | None:
    """Return the sheet `spec.sheet`, or else the only sheet with a recognized header, or the only one with rows.

    Return None if `path` is not a zip archive that contains a workbook.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            archive.getinfo("xl/workbook.xml")
    except _ARCHIVE_ERRORS:
        return None
    scanner = _WorkbookScanner()
    content = _repack_workbook(path, scanner)
    if spec.sheet is not None and spec.sheet not in scanner.sheet_names:
        raise InputError(
            f"--sheet {quote_value(spec.sheet)} is not among the sheets {format_names(scanner.sheet_names)}"
        )
    text_spec = spec.model_copy(update={"separator": ",", "literal_quotes": False})
    selected_table, names_by_has_header = None, {True: list[str](), False: list[str]()}
    for name in scanner.sheet_names if spec.sheet is None else [spec.sheet]:
        if not (csv_bytes := _convert_sheet(content, name, scanner.rounded_numbers)).strip(b',"\n '):
            continue
        text = TextReader(io.BufferedReader(io.BytesIO(csv_bytes)), "utf-8")
        text.skip_lines(spec.skip_lines)
        table = DelimitedTable(text, text_spec, is_header)
        has_header = is_header(table.names) and table.has_header
        names_by_has_header[has_header].append(name)
        if has_header or selected_table is None:
            selected_table = table
    candidates = names_by_has_header[True] or names_by_has_header[False]
    if selected_table is None:
        raise InputError("the workbook has no data rows")
    if len(candidates) > 1:
        raise InputError(f"the sheet is ambiguous: {format_names(candidates)}. Pass --sheet, or save one sheet as CSV")
    selected_table.row_label = "row"
    if len(scanner.sheet_names) > 1:
        selected_table.notes = [f"Only the sheet {quote_value(candidates[0])} was read."]
    return selected_table


def _convert_sheet(content: bytes, sheet_name: str, rounded_numbers: dict[str, str]) -> bytes:
    """Return the sheet as CSV with one line per row, so that titles and headers are detected as in a text file."""
    try:
        cells = pl.read_excel(
            content,
            sheet_name=sheet_name,
            has_header=False,
            infer_schema_length=0,
            drop_empty_rows=False,
            raise_if_empty=False,
            read_options={"skip_rows": 0},
        )
    except fastexcel.FastExcelError:
        raise InputError(_CORRUPT_MESSAGE) from None
    text = (
        pl.all()
        .cast(pl.String)
        .replace(rounded_numbers)
        .str.replace_all(r"[\r\n]", " ")
        # A time of day is parsed with Excel's day 0, and a date with the time 00:00:00.
        .str.replace(r"^1899-12-3[01] ", "")
        .str.replace(r"^(\d{4}-\d\d-\d\d) 00:00:00$", "$1")
    )
    return cells.select(text).write_csv(include_header=False).encode() if cells.width else b""


def _repack_workbook(path: Path, scanner: "_WorkbookScanner") -> bytes:
    """Return the XML members as an uncompressed archive, so that Polars reads exactly what `scanner` has checked."""
    buffer = io.BytesIO()
    try:
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(buffer, "w") as target:
            members = {info.filename: info for info in source.infolist() if info.filename.endswith((".xml", ".rels"))}
            limit = min(MAX_XML_BYTES, BLOCK_CHARACTERS + MAX_COMPRESSION_RATIO * path.stat().st_size)
            if sum(info.file_size for info in members.values()) > limit:
                _reject_size(f"expands to more than {limit:,} bytes")
            for name, info in members.items():
                if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise InputError(_CORRUPT_MESSAGE)
                with source.open(info) as member:
                    # With a size, decompression stops there even if the archive understates `file_size`.
                    xml = member.read(info.file_size + 1)
                scanner.scan_member(xml)
                target.writestr(name, xml)
    except InputError:
        raise
    except _ARCHIVE_ERRORS:
        raise InputError(_CORRUPT_MESSAGE) from None
    scanner.check_text_size()
    return buffer.getvalue()


def _reject_size(reason: str) -> NoReturn:
    raise InputError(f"the workbook {reason}. Save the sheet as CSV")


class _WorkbookScanner:
    """Measures a workbook's XML without building its cells, and raises InputError if it exceeds a limit."""

    def __init__(self) -> None:
        self.sheet_names: list[str] = []
        # Maps each number that may have lost digits to scientific notation, which `validate_ids` rejects.
        self.rounded_numbers: dict[str, str] = {}
        self._string_lengths: list[int] = []
        self._string_use_counts: Counter[int] = Counter()
        self._column_numbers: dict[str, int] = {}
        self._cell_type = ""
        self._text_chunks: list[str] = []
        self._row = self._column = self._row_count = self._column_count = self._cell_count = 0

    def scan_member(self, xml: bytes) -> None:
        self._row = self._column = self._row_count = self._column_count = 0
        self._cell_type = ""
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._start_element, self._end_element
        parser.CharacterDataHandler = self._text_chunks.append
        parser.StartDoctypeDeclHandler = lambda *_: _reject_size("has a document type declaration")
        parser.Parse(xml, True)

    def check_text_size(self) -> None:
        size = sum(length * self._string_use_counts[index] for index, length in enumerate(self._string_lengths))
        if size > MAX_XML_BYTES:
            _reject_size(f"has more than {MAX_XML_BYTES:,} characters in its cells")

    def _start_element(self, name: str, attributes: dict[str, str]) -> None:
        match name.rpartition(":")[2]:
            case "c":
                self._cell_type = attributes.get("t", "n")
                self._add_cell(attributes.get("r", ""))
            case "v" | "si":
                self._text_chunks.clear()
            case "row":
                self._row, self._column = int(attributes.get("r", self._row + 1)), 0
            case "sst" if int(attributes.get("uniqueCount", 0)) > MAX_CELLS:
                _reject_size(f"has more than {MAX_CELLS:,} strings")
            case "sheet" if "name" in attributes:
                self.sheet_names.append(attributes["name"])
                if len(self.sheet_names) > MAX_SHEETS:
                    _reject_size(f"has more than {MAX_SHEETS} sheets")

    def _add_cell(self, reference: str) -> None:
        row, self._column = self._row, self._column + 1
        if reference:
            if not (parts := _CELL_REFERENCE.fullmatch(reference)):
                raise InputError(_CORRUPT_MESSAGE)
            if parts[1] not in self._column_numbers:
                letters = enumerate(reversed(parts[1].upper()))
                self._column_numbers[parts[1]] = sum((ord(letter) - 64) * 26**power for power, letter in letters)
            row, self._column = int(parts[2]), self._column_numbers[parts[1]]
        self._row_count, self._column_count = max(self._row_count, row, 1), max(self._column_count, self._column)
        self._cell_count += 1
        if max(self._row_count * self._column_count, self._cell_count) > MAX_CELLS:
            _reject_size(f"spans more than {MAX_CELLS:,} cells")

    def _end_element(self, name: str) -> None:
        match name.rpartition(":")[2]:
            case "si":
                self._string_lengths.append(sum(map(len, self._text_chunks)))
            case "v" if text := "".join(self._text_chunks).strip():
                if self._cell_type == "s":
                    self._string_use_counts[int(text)] += 1
                elif self._cell_type == "n" and abs(number := float(text)) >= _MAX_EXACT_NUMBER:
                    self.rounded_numbers[f"{number:.0f}"] = f"{number:.16E}"
            case _:
                return
        self._text_chunks.clear()
