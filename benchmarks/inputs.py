"""The checkpoints and logs that the benchmarks use, which are stored outside the repository."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import seqaudit

if TYPE_CHECKING:  # loading.py measures log reading without importing torch.
    from seqaudit.data.interactions import Interactions
    from seqaudit.models.recommender import Recommender

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"
CHECKPOINT_NAMES = ["sasrec-beauty", "bert4rec-beauty", "locker-beauty", "narm-beauty", "sasrec-ml1m"]


def load_inputs(name: str, device: str = "auto") -> tuple[Recommender, Interactions]:
    directory = SHARED_DIRECTORY / "checkpoints" / f"paper-{name}"
    if not directory.exists():
        sys.exit(f"skipped: {directory} is absent")
    items = directory / "items.txt"
    model = seqaudit.load_model(
        directory / "model.pth",
        items=items if items.exists() else None,
        settings={"max_len": 50} if name.startswith("narm") else {},
        device=device,
    )
    return model, seqaudit.load_data(
        SHARED_DIRECTORY / "data" / ("ml-1m.txt" if name.endswith("ml1m") else "beauty.txt")
    )


def run_in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a spawned process, so that caches are cold and peak memory is measured in isolation."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
