"""Partitioning of variable-length rows into cache-sized padded chunks. Plans are computed on the host."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

_GPU_SCALE = 64
_MAX_PADDING_FRACTION = 0.05  # of the capacity; this much padding costs about as much as one more call
_BUCKET_SIZE_RATIO = 1.3


def scale_chunk_size(cpu_chunk_size: int, device: torch.device) -> int:
    """Return the chunk size for `device`: cache-sized on a CPU, and larger on a GPU to reduce kernel launches."""
    return cpu_chunk_size if device.type == "cpu" else cpu_chunk_size * _GPU_SCALE


@cache
def raise_mmap_threshold() -> None:
    """After glibc frees a block this large, it serves smaller ones from the heap, which avoids page faults."""
    np.empty(32_000_000, np.uint8)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def count_fitting_rows(descending_sizes: np.ndarray, capacity: int, min_size: int = 1) -> int:
    """Return how many leading rows form a group of `capacity` elements, each row counting at least `min_size`.

    The group also ends before its padding exceeds _MAX_PADDING_FRACTION of `capacity`.
    """
    max_size = int(descending_sizes[0])
    padding = (max_size - descending_sizes[: max(1, capacity // max(max_size, min_size))]).cumsum()
    return int(padding.searchsorted(_MAX_PADDING_FRACTION * capacity, "right"))


def group_by_size(sizes: np.ndarray, capacity: int, min_size: int = 1) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the row indices and maximum size of each size bucket. Rows of equal size keep their order."""
    order = np.argsort(-sizes, kind="stable")
    descending_sizes = sizes[order]
    while len(order):
        row_count = count_fitting_rows(descending_sizes, capacity, min_size)
        yield order[:row_count], int(descending_sizes[0])
        order, descending_sizes = order[row_count:], descending_sizes[row_count:]


def build_tiles(keys: np.ndarray, max_width: int) -> np.ndarray:
    """Return [tiles, width] row indices such that a tile's rows share a key. Short tiles repeat their last row.

    Only consecutive rows share a tile. A key may recur after other keys.
    """
    if len(keys) <= max_width and (keys == keys[0]).all():
        return np.arange(len(keys))[None]
    run_starts = np.flatnonzero(np.diff(keys, prepend=-1))
    run_lengths = np.diff(run_starts, append=len(keys))
    # On average half a tile is padding at the end of each run, so short runs get narrow tiles.
    is_uniform = run_lengths.min() == run_lengths.max()
    width = max(1, min(max_width, int(run_lengths[0]) if is_uniform else len(keys) // (2 * len(run_lengths))))
    tile_counts = -(-run_lengths // width)
    run_indices = np.repeat(np.arange(len(run_lengths)), tile_counts)
    index_in_run = np.arange(len(run_indices)) - (tile_counts.cumsum() - tile_counts)[run_indices]
    starts = run_starts[run_indices] + width * index_in_run
    return index_tiles(starts, (run_starts + run_lengths).take(run_indices) - starts, width)


def group_runs(
    run_lengths: np.ndarray, sizes: np.ndarray, get_capacity: Callable[[np.ndarray], int], max_width: int = 64
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Split runs of consecutive rows into tiles. Yield each group's tiles: their runs, first rows and widths.

    Groups are bucketed by the runs' `sizes`, and their widest tile comes first. `get_capacity` receives the run of each
    tile in a bucket and returns the maximum number of rows per group.
    """
    tile_counts = -(-run_lengths // max_width)
    runs = np.arange(len(run_lengths)).repeat(tile_counts)
    index_in_run = np.arange(len(runs)) - (tile_counts.cumsum() - tile_counts)[runs]
    starts = (run_lengths.cumsum() - run_lengths)[runs] + index_in_run * run_lengths[runs] // tile_counts[runs]
    widths = np.diff(starts, append=run_lengths.sum())
    buckets = (np.log(sizes[runs]) / np.log(_BUCKET_SIZE_RATIO)).astype(int)
    for bucket in np.unique(buckets):
        (bucket_tiles,) = (buckets == bucket).nonzero()
        for group, _ in group_by_size(widths[bucket_tiles], get_capacity(runs[bucket_tiles])):
            tiles = bucket_tiles[group]
            yield runs[tiles], starts[tiles], widths[tiles]


def index_tiles(starts: np.ndarray, widths: np.ndarray, max_width: int) -> np.ndarray:
    """Return the indices [tiles, max_width] from each of `starts` on. Short tiles repeat their last index."""
    ends = starts + widths - 1
    return np.minimum(np.add.outer(starts, np.arange(max_width)), ends.reshape(-1, 1))


def group_tiles(keys: np.ndarray, sizes: np.ndarray, get_capacity: Callable[[np.ndarray], int]) -> Iterator[np.ndarray]:
    """Yield the groups of `group_runs` as row indices [tiles, width]. Short tiles repeat their last row.

    A tile's rows share a key, and therefore a size. `get_capacity` receives one row of each tile in a bucket.
    """
    order = np.argsort(keys, kind="stable")
    run_starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    run_lengths, first_rows = np.diff(run_starts, append=len(keys)), order[run_starts]
    for _, starts, widths in group_runs(run_lengths, sizes[first_rows], lambda runs: get_capacity(first_rows[runs])):
        yield order.take(index_tiles(starts, widths, widths.max()))
