"""File operations and output path guards: a single writer, and no overwriting of unrecognized files."""

import hashlib
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from filelock import FileLock, Timeout

from seqaudit.core.errors import InputError

# A safetensors header with seqaudit's metadata key, after its 8-byte length.
MODEL_SIGNATURE = rb'.{8}\{"__metadata__":\{"seqaudit":'
_HEAD_BYTES = 2**20


def require_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} {'is a directory, not a file' if path.is_dir() else 'does not exist'}")


def is_safetensors(path: Path) -> bool:
    """Return True if the file starts with an 8-byte length followed by a JSON object."""
    require_file(path)
    with path.open("rb") as file:
        return file.read(9)[7:] == b"\0{"


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_text(path: Path) -> str:
    require_file(path)
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path.name} is not UTF-8 text: save it as UTF-8") from None


def read_lines(path: Path) -> list[str]:
    """Return the non-blank lines, stripped."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def make_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create the directory {path}: {error.strerror}") from None


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block exits without an exception."""
    make_directory(path.parent)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary:
        temporary.write_text(text, "utf-8")


def matches_signature(path: Path, signature: bytes) -> bool:
    """Return True if `path` is a file that starts with a match of the regular expression `signature`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(signature, file.read(_HEAD_BYTES), re.DOTALL) is not None


def is_missing_or_empty(path: Path) -> bool:
    """Return True if `path` is missing or an empty file, so that writing it destroys nothing."""
    return path.stat().st_size == 0 if path.is_file() else not path.exists(follow_symlinks=False)


def reject_foreign_files(paths: Iterable[Path]) -> None:
    """Raise InputError unless all `paths`, which are not recognized as seqaudit's output, are missing or empty."""
    if foreign_paths := [str(path) for path in paths if not is_missing_or_empty(path)]:
        raise InputError(
            f"refusing to overwrite {', '.join(foreign_paths)}: not recognized as seqaudit's output. "
            "Choose another output path, or move the existing files"
        )


def reject_foreign_model(path: Path) -> None:
    if not matches_signature(path, MODEL_SIGNATURE):
        reject_foreign_files([path])


def reject_input_overwrite(output_paths: Iterable[Path], inputs: Iterable[object]) -> None:
    """Raise InputError if an output is the same file as one of `inputs`. Inputs that are not paths are ignored."""
    input_paths = [path for path in inputs if isinstance(path, str | PathLike) and Path(path).exists()]
    for path in output_paths:
        if path.exists() and any(map(path.samefile, input_paths)):
            raise InputError(f"{path} is an input, and would be overwritten: copy it, or choose another output path")


@contextmanager
def lock_output(lock_path: Path, output_path: Path) -> Iterator[None]:
    """Hold `lock_path` exclusively, or raise InputError. The kernel releases the lock if the process dies."""
    make_directory(lock_path.parent)
    try:
        lock = FileLock(lock_path, blocking=False).acquire()
    except Timeout:
        raise InputError(
            f"{output_path} is locked by another seqaudit run: wait for it, or choose another output path"
        ) from None
    with lock:
        try:
            yield
        finally:
            # Safe while the lock is held: filelock discards a lock that it acquires on an unlinked file.
            lock_path.unlink(missing_ok=True)
