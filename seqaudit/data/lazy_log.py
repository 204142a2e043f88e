"""A lazily loaded log, from which importers infer the ids and settings that a checkpoint does not record."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from seqaudit.data.spec import DataSpec

if TYPE_CHECKING:
    from seqaudit.data.interactions import Interactions


@dataclass
class LazyLog:
    """Reads `source` on the first access to `interactions`, and caches the result."""

    source: Path | Interactions
    spec: DataSpec = field(default_factory=DataSpec)

    @cached_property
    def interactions(self) -> Interactions:
        from seqaudit.data.reading import read_log

        return read_log(self.source, self.spec) if isinstance(self.source, Path) else self.source
