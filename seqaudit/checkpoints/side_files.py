"""Reads a checkpoint's side files, and reads and writes the file of item ids in index order."""

import re
from collections.abc import Sequence
from pathlib import Path

from seqaudit.core.errors import InputError
from seqaudit.core.files import matches_signature, read_lines, read_text, write_text
from seqaudit.core.formatting import quote_value

MAX_SIDE_FILE_BYTES = 500_000_000
REPLAY_PATTERNS = ("init_args.json", "*.replay/init_args.json", "*.replay/rules/*.replay/init_args.json")
_QUOTED_ID = re.compile(r'"((?:[^"]|"")*)"')
_SEPARATORS = (",", ";")


def read_side_file(path: Path) -> str:
    if path.stat().st_size > MAX_SIDE_FILE_BYTES:
        raise InputError(f"the side file {path.name} exceeds the limit of {MAX_SIDE_FILE_BYTES:,} bytes")
    return read_text(path)


def find_training_log(checkpoint: Path) -> Path | None:
    """Return the log that S3-Rec's scripts write next to `checkpoint`. It starts with their arguments."""
    path = checkpoint.with_suffix(".txt")
    return path if matches_signature(path, rb"Namespace\(") else None


def read_ids(path: Path) -> list[str]:
    """Read one id per line. A CSV reader is unsuitable, because an unquoted id may contain a comma."""
    lines = read_lines(path)
    if all(line.endswith(_SEPARATORS) for line in lines):
        lines = [line[:-1] for line in lines]
    return [match[1].replace('""', '"') if (match := _QUOTED_ID.fullmatch(line)) else line for line in lines]


def write_ids(ids: Sequence[str], path: Path) -> None:
    write_text(path, "".join(f"{_format_id_line(item, path)}\n" for item in ids))


def _format_id_line(item: str, path: Path) -> str:
    if item != item.strip() or "\n" in item or "\r" in item:
        raise InputError(f"the item id {quote_value(item)} cannot be listed one a line in {path.name}")
    return '"' + item.replace('"', '""') + '"' if item.endswith(('"', *_SEPARATORS)) else item
