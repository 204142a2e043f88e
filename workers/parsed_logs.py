"""Stores the arrays of an interaction log, parsed once at upload. Loading them is much faster than parsing."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from seqaudit.data.interactions import Interactions
from seqaudit.data.lazy_log import LazyLog
from seqaudit.data.spec import DataSummary
from workers.settings import RELEASE

# Increment whenever parsing or storage changes. A log whose arrays are not named PARSED_NAME is parsed again.
_FORMAT_VERSION = 4
_TIME_FIELDS = ("last_times", "first_item_times", "times")  # None, and not stored, if the log has no timestamps
PARSED_NAME = f"{RELEASE}-{_FORMAT_VERSION}.npz"


@dataclass
class StoredLog(LazyLog):
    """A LazyLog that loads `parsed` if it is current. Importers also read the source file and its siblings."""

    parsed: Path | None = None

    @cached_property
    def interactions(self) -> Interactions:
        return read_parsed(self.parsed) if self.parsed and self.parsed.name == PARSED_NAME else super().interactions


def write_parsed(log: Interactions, path: Path) -> None:
    names = json.dumps([log.users, log.items, log.summary.model_dump()]).encode()
    arrays = {"names": np.frombuffer(names, np.uint8), "codes": log.codes, "offsets": log.offsets}
    times = {name: getattr(log, name) for name in _TIME_FIELDS}
    np.savez(path, allow_pickle=False, **arrays | {name: array for name, array in times.items() if array is not None})


def read_parsed(path: Path) -> Interactions:
    with np.load(path, allow_pickle=False) as arrays:
        users, items, summary = json.loads(arrays["names"].tobytes())
        times = {name: arrays.get(name) for name in _TIME_FIELDS}
        return Interactions(users, items, arrays["codes"], arrays["offsets"], summary=DataSummary(**summary), **times)
