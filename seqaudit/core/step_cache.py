"""Results of an operation's finished steps, from which another process can resume it.

An operation runs the same steps in the same order for the same inputs, so it resumes by running again from the start
and reading each finished step. The cache is a context variable because only the service's workers set it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from seqaudit.core.files import replace_atomically

Arrays = dict[str, np.ndarray]

STEP_SUFFIX = ".step"


@dataclass(frozen=True)
class StepCache:
    """One file per step in `directory`, replaced atomically. With no directory, nothing is cached."""

    directory: Path | None = None
    prefix: str = ""

    def with_prefix(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}-")

    def get_path(self, name: str) -> Path | None:
        return self.directory and self.directory / f"{self.prefix}{name}{STEP_SUFFIX}"

    def read_step(self, name: str) -> Arrays | None:
        if (path := self.get_path(name)) is None or not path.exists():
            return None
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)

    def write_step(self, name: str, get_arrays: Callable[[], Arrays]) -> None:
        """`get_arrays` is called only if there is a directory."""
        if path := self.get_path(name):
            with replace_atomically(path) as temporary, temporary.open("wb") as file:
                np.savez(file, allow_pickle=False, **get_arrays())


_current_cache: ContextVar[StepCache] = ContextVar("step cache")


def get_step_cache() -> StepCache:
    return _current_cache.get(StepCache())


@contextmanager
def use_step_cache(directory: Path) -> Iterator[None]:
    """Cache one operation's steps in `directory`, which must be empty or hold steps for the same inputs."""
    token = _current_cache.set(StepCache(directory))
    try:
        yield
    finally:
        _current_cache.reset(token)
