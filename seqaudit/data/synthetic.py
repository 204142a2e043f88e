"""A synthetic log for the demo and tests, with structure that a small model learns in seconds."""

import csv
from pathlib import Path

import numpy as np

ITEMS_PER_CLUSTER = 25
SUCCESSOR_WEIGHTS = (0.5, 0.3, 0.2)
MIN_HISTORY_LENGTH, MAX_HISTORY_LENGTH = 6, 30
START_TIMESTAMP = 1_700_000_000
SECONDS_PER_DAY = 86_400


def write_synthetic_log(path: Path, user_count: int = 2000, item_count: int = 300, seed: int = 0) -> None:
    """Write a CSV of user_id, item_id and timestamp, with 1-based ids.

    Items are partitioned into clusters and have power-law popularity. The next item is usually a successor of the
    previous one, otherwise from the user's cluster, and occasionally from the whole catalog. No history repeats an
    item.
    """
    rng = np.random.default_rng(seed)
    cluster_count = max(1, item_count // ITEMS_PER_CLUSTER)
    item_clusters = np.arange(item_count) % cluster_count
    popularity = rng.permutation(np.arange(1, item_count + 1) ** -0.7)
    popularity /= popularity.sum()
    cluster_popularity = popularity * (item_clusters == np.arange(cluster_count)[:, None])
    cluster_popularity /= cluster_popularity.sum(axis=1, keepdims=True)
    successors = [
        rng.choice(np.flatnonzero(item_clusters == cluster), len(SUCCESSOR_WEIGHTS)) for cluster in item_clusters
    ]

    with Path(path).open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["user_id", "item_id", "timestamp"])
        for user in range(1, user_count + 1):
            user_weights = 0.3 * cluster_popularity[rng.integers(cluster_count)] + 0.05 * popularity
            timestamp = START_TIMESTAMP + int(rng.integers(300 * SECONDS_PER_DAY))
            history: list[int] = []
            for _ in range(min(item_count, int(rng.integers(MIN_HISTORY_LENGTH, MAX_HISTORY_LENGTH + 1)))):
                weights = user_weights.copy()
                if history:
                    weights[successors[history[-1]]] += SUCCESSOR_WEIGHTS
                    weights[history] = 0
                cumulative = weights.cumsum()
                history.append(int(cumulative.searchsorted(rng.random() * cumulative[-1], "right")))
                timestamp += int(rng.integers(60, 2 * SECONDS_PER_DAY))
                writer.writerow([user, history[-1] + 1, timestamp])
