"""A synthetic log of any size, for the training and data debugging benchmarks."""

from pathlib import Path

import numpy as np
import polars as pl

ITEMS_PER_CLUSTER = 200
OUT_OF_CLUSTER_PROBABILITY = 0.1


def write_large_log(path: Path, user_count: int, item_count: int, length: int) -> None:
    """Write a Parquet log with `length` rated interactions per user.

    Each user draws items from one cluster, except with OUT_OF_CLUSTER_PROBABILITY. Within a cluster, items with lower
    indices are more popular and have higher ratings.
    """
    rng, cluster_count = np.random.default_rng(0), item_count // ITEMS_PER_CLUSTER
    shape = user_count, length
    clusters = np.where(
        rng.random(shape) < OUT_OF_CLUSTER_PROBABILITY,
        rng.integers(cluster_count, size=shape),
        rng.integers(cluster_count, size=(user_count, 1)),
    )
    relative_ranks = rng.random(shape) ** 2
    columns = {
        "user_id": np.arange(user_count).repeat(length),
        "item_id": (clusters + cluster_count * (relative_ranks * ITEMS_PER_CLUSTER).astype(int)).ravel(),
        "rating": rng.normal(4.5 - 2 * relative_ranks).round().clip(1, 5).ravel(),
        "timestamp": 1_700_000_000 + np.arange(user_count * length),
    }
    pl.DataFrame(columns).write_parquet(path)
