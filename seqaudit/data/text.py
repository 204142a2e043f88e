"""Reads a plain or gzipped text file in blocks of whole lines."""

import gzip
import io
import re
from collections.abc import Iterator

import chardet

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value

BLOCK_CHARACTERS = 2**22
MAX_LINE_CHARACTERS = 2**22
# Real logs compress by a factor of 3 to 50; gzip's maximum is about 1,000.
MAX_COMPRESSION_RATIO = 200
SAMPLE_CHARACTERS = 2**17
SAMPLE_LINES = 1000
COMMENT_PATTERN = r"(?:#|//|--|```|sep=)"  # prefixes of lines that are not data
ENCODING_SAMPLE_BYTES = 2**22
_MIN_EVIDENCE_LINES = 20


def _select_encoding_evidence(sample: bytes) -> bytes:
    """Return the non-ASCII lines of `sample` if they suffice to detect its encoding, or else all of it.

    Among many English titles, a few Cyrillic ones would be detected as cp1252. For a few accented letters, however,
    the language of the other lines is the better evidence.
    """
    if sample.isascii() or b"\0" in sample:
        return sample
    lines = [line for line in sample.splitlines() if not line.isascii()]
    is_sufficient = len(lines) >= _MIN_EVIDENCE_LINES or re.search(rb"[\x80-\xff]{3}", sample)
    return b"\n".join(lines) if is_sufficient else sample


def _detect_encoding(sample: bytes) -> str | None:
    """Return a codec's name, or None for binary data. An ASCII sample may be followed by UTF-8, its superset."""
    sample = _select_encoding_evidence(sample)
    codec = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=ENCODING_SAMPLE_BYTES + 1)[
        "encoding"
    ]
    return "utf-8" if codec == "ascii" else codec


class TextReader:
    """Decodes `file` with universal newlines. `sample` holds the first lines."""

    def __init__(
        self, file: io.BufferedReader, encoding: str | None, sample_bytes: int = ENCODING_SAMPLE_BYTES
    ) -> None:
        self._file = file
        source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        self.detected_encoding = None if encoding else _detect_encoding(source.read(sample_bytes))
        codec = encoding or self.detected_encoding
        if codec is None:
            raise InputError("the file is not text, gzipped text, Parquet or .xlsx. If it is text, pass --encoding")
        source.seek(0)
        try:
            # An invalid byte matters only in an id, where `validate_ids` rejects the replacement character.
            self._stream = io.TextIOWrapper(source, codec, errors="replace")
        except (LookupError, ValueError):
            raise InputError(f"--encoding {quote_value(codec)} is not a known text encoding") from None
        self._characters_read = self._lines_read = 0
        self.first_line = 1
        self._head = self.read(SAMPLE_CHARACTERS).removeprefix("\ufeff")
        if not self._head.strip():
            raise InputError("the file is empty")

    @property
    def sample(self) -> list[str]:
        return self._head.split("\n", SAMPLE_LINES)[:SAMPLE_LINES]

    def peek_lines(self) -> list[str]:
        """Return the lines from `first_line` to the end of the next block, without consuming them."""
        self._head += self.read(BLOCK_CHARACTERS)
        return self._head.split("\n")

    def skip_lines(self, line_count: int) -> None:
        """Remove the first `line_count` lines from `sample` and from the output of `read_blocks`."""
        *skipped, self._head = self._head.split("\n", line_count)
        self.first_line += len(skipped)

    def read_blocks(self) -> Iterator[tuple[range, str]]:
        """Yield (line numbers, text) for each block. The file can be iterated only once."""
        first_line, block = self.first_line, self._head or self.read(BLOCK_CHARACTERS)
        while block:
            yield range(first_line, self._lines_read + 1), block
            first_line, block = self._lines_read + 1, self.read(BLOCK_CHARACTERS)

    def read(self, character_count: int) -> str:
        """Return `character_count` characters and the rest of the last line with its line feed, or "" at EOF."""
        block = self._stream.read(character_count)
        rest = self._stream.readline(MAX_LINE_CHARACTERS)
        if len(rest) == MAX_LINE_CHARACTERS:
            raise InputError(f"a line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
        block += rest
        if block and not block.endswith("\n"):
            block += "\n"
        self._lines_read += block.count("\n")
        self._characters_read += len(block)
        if self._characters_read > BLOCK_CHARACTERS + MAX_COMPRESSION_RATIO * self._file.tell():
            raise InputError(
                f"the file expands to more than {MAX_COMPRESSION_RATIO} times its size. Decompress it first"
            )
        return block
