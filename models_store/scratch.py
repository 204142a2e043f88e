"""Scratch directories. Each is locked while in use, so an unlocked one was abandoned by a killed process."""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# Only directories that match are removed: the root may also contain the user's files.
_DIRECTORY_NAME = re.compile(r"seqaudit_[0-9a-f]{16}")


@contextmanager
def _lock_directory(directory: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


class ScratchSpace:
    def __init__(self, root: Path) -> None:
        root.mkdir(mode=0o700, exist_ok=True)
        self.root = root

    @contextmanager
    def create_directory(self) -> Iterator[Path]:
        with ExitStack() as stack:
            with _lock_directory(
                self.root, fcntl.LOCK_SH
            ):  # prevents remove_abandoned from deleting it before it is locked
                directory = self.root / f"seqaudit_{secrets.token_hex(8)}"
                directory.mkdir(mode=0o700)
                stack.enter_context(_lock_directory(directory, fcntl.LOCK_EX))
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            yield directory

    def remove_abandoned(self) -> None:
        with _lock_directory(self.root, fcntl.LOCK_EX):
            for directory in self.root.iterdir():
                if _DIRECTORY_NAME.fullmatch(directory.name):
                    with suppress(OSError), _lock_directory(directory, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        shutil.rmtree(directory)
