import numpy as np
import polars as pl
import torch

from seqaudit.operations.debug_data.als import Factors, Pairs

FAST_SPEC = {"factors": 4, "sweeps": 5, "steps": 6, "step_size": 0.15, "shares": [0.02, 0.1]}
USER_COUNT, ITEM_COUNT, NOISY_USER_COUNT = 300, 150, 10


def make_rated_log(seed=0):
    """Return low-rank ratings, sparse enough for ALS to overfit. The first NOISY_USER_COUNT users rate at random."""
    rng = np.random.default_rng(seed)
    ratings = 3 + rng.normal(size=(USER_COUNT, 2)) @ rng.normal(size=(2, ITEM_COUNT)) * 0.8
    ratings += rng.normal(size=ratings.shape) * 0.3
    ratings[:NOISY_USER_COUNT] = rng.choice([1, 5], (NOISY_USER_COUNT, ITEM_COUNT))
    users, items = np.nonzero(
        rng.random(ratings.shape) < np.where(np.arange(USER_COUNT) < NOISY_USER_COUNT, 0.6, 0.15)[:, None]
    )
    columns = {
        "user_id": [f"person-{user}" for user in users],
        "item_id": [f"sku-{item}" for item in items],
        "rating": ratings[users, items].round().clip(1, 5),
        "timestamp": 1_700_000_000 + rng.integers(5000, size=len(users)),
    }
    return pl.DataFrame(columns)


def mask_to_pairs(mask):
    return Pairs(*mask.nonzero().T, tuple(mask.shape))


def to_dense(pairs, values, fill_value=0.0):
    return torch.full(pairs.shape, fill_value, dtype=torch.float64).index_put((pairs.users, pairs.items), values)


def make_small_problem(user_count=12, item_count=9, factor_count=3):
    """Return training pairs, held-out pairs and a model. The last user has no training pair."""
    torch.manual_seed(0)
    uniform_samples = torch.rand(user_count, item_count)
    uniform_samples[-1] += 0.5
    model = Factors(*(torch.randn(count, factor_count, dtype=torch.float64) for count in (user_count, item_count)))
    return mask_to_pairs(uniform_samples < 0.5), mask_to_pairs(uniform_samples > 0.75), model
