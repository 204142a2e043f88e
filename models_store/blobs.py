"""Content-addressed blob storage: the protocol and its local directory implementation."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol, Self

from seqaudit.core.errors import SeqauditError
from seqaudit.core.files import hash_file

BLOB_NAME = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Blob:
    name: str  # the file name, from which readers infer the format
    sha256: str
    size: int

    @classmethod
    def from_path(cls, path: Path) -> Self:
        return cls(path.name, hash_file(path), path.stat().st_size)


class MissingBlobError(SeqauditError):
    def __init__(self) -> None:
        super().__init__("a stored file is missing: it was just deleted, or SEQAUDIT_STORAGE_URL has changed")


class BlobStorage(Protocol):
    """Never modify a file in place after `put` or `copy_to`: it may be a hard link to the stored blob."""

    def put(self, path: Path, sha256: str) -> None: ...

    def open(self, sha256: str) -> IO[bytes]: ...

    def copy_to(self, sha256: str, destination: Path) -> None: ...

    def remove(self, sha256: str) -> None:
        """Succeeds if the blob is already absent."""

    def list_hashes(self) -> Iterator[str]:
        """Skips every entry that is not named as a blob."""

    def check_health(self) -> None:
        """Raise if the storage is unreachable."""


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        destination.hardlink_to(source)
    except FileExistsError:
        raise  # it may be a hard link to a stored blob, which copying would overwrite
    except OSError:
        shutil.copyfile(source, destination)


class DirectoryBlobStorage:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, exist_ok=True)
        self._directory = directory

    def put(self, path: Path, sha256: str) -> None:
        temporary_path = path.with_name(
            f".{secrets.token_hex(16)}"
        )  # random, since clients control the sibling file names
        _link_or_copy(path, temporary_path)
        # The blob must be durable before any record that references it.
        _fsync_path(temporary_path)
        temporary_path.replace(self._directory / sha256)
        temporary_path.unlink(missing_ok=True)  # rename is a no-op if both paths link to the same inode
        _fsync_path(self._directory)

    def open(self, sha256: str) -> IO[bytes]:
        return self._get_existing_path(sha256).open("rb")

    def copy_to(self, sha256: str, destination: Path) -> None:
        _link_or_copy(self._get_existing_path(sha256), destination)

    def remove(self, sha256: str) -> None:
        (self._directory / sha256).unlink(missing_ok=True)

    def list_hashes(self) -> Iterator[str]:
        return (path.name for path in self._directory.iterdir() if BLOB_NAME.fullmatch(path.name) and path.is_file())

    def check_health(self) -> None:
        self._directory.stat()

    def _get_existing_path(self, sha256: str) -> Path:
        if not (path := self._directory / sha256).exists():
            raise MissingBlobError
        return path
