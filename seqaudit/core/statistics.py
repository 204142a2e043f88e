"""Means, paired estimates and their confidence intervals."""

import math
from dataclasses import dataclass

import numpy as np

from seqaudit.core.records import Change, Estimate, Statistic

MIN_HITS = 20  # the minimum number of clean hits to estimate a relative drop
_Z_95 = 1.959964


def compute_change(clean: np.ndarray, attacked: np.ndarray) -> Change:
    return Change(clean=clean.mean(), attacked=attacked.mean(), delta=(attacked - clean).mean())


def estimate_change(clean: np.ndarray, attacked: np.ndarray) -> Estimate:
    """Return the mean change over users, with a 95% t interval from the paired differences."""
    means, margin = compute_change(clean, attacked), compute_margin_of_error(attacked - clean)
    return Estimate(**dict(means), ci95=(max(-1, means.delta - margin), min(1, means.delta + margin)))


def compute_margin_of_error(values: np.ndarray) -> float:
    """Return the half-width of the 95% t interval of the mean."""
    if (count := len(values)) < 2:
        return math.inf
    # The first two terms of the expansion of Student's quantile.
    quantile = _Z_95 + (_Z_95**3 + _Z_95) / (4 * (count - 1))
    return quantile * float(values.std(ddof=1)) / math.sqrt(count)


def compute_sample_size(proportion: float, margin: float) -> int:
    """Return the number of users at which the 95% interval of `proportion` has the half-width `margin`."""
    return math.ceil(proportion * (1 - proportion) * (_Z_95 / margin) ** 2)


def compute_wilson_interval(proportion: float, count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval, which keeps its coverage for proportions near 0 and 1."""
    shrinkage = _Z_95**2 / count
    center, margin = proportion + shrinkage / 2, math.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4)
    return max(0, (center - margin) / (1 + shrinkage)), min(1, (center + margin) / (1 + shrinkage))


@dataclass(frozen=True)
class PairedEstimate:
    value: float
    influence: np.ndarray  # [users]: to first order, `value` varies as the mean of these does

    def __sub__(self, other: "PairedEstimate") -> "PairedEstimate":
        return PairedEstimate(self.value - other.value, self.influence - other.influence)

    def summarize(self) -> Statistic:
        # Every metric lies in [0, 1], and JSON cannot hold the infinite margin of a single user.
        return Statistic(value=self.value, margin=min(1, compute_margin_of_error(self.influence)))

    def compute_interval(self) -> tuple[float, float]:
        return get_interval(self.summarize())


def get_interval(statistic: Statistic) -> tuple[float, float]:
    return max(0, statistic.value - statistic.margin), min(1, statistic.value + statistic.margin)


def estimate_mean(values: np.ndarray) -> PairedEstimate:
    return PairedEstimate(float(values.mean(dtype=float)), values.astype(float))


def estimate_relative_drop(clean: np.ndarray, attacked: np.ndarray) -> PairedEstimate | None:
    """Return 1 - mean(attacked) / mean(clean), or None if the clean mean is 0."""
    before, after = estimate_mean(clean), estimate_mean(attacked)
    if not before.value:
        return None
    ratio = after.value / before.value
    return PairedEstimate(1 - ratio, (ratio * before.influence - after.influence) / before.value)


def compute_exposure(clean: np.ndarray, attacked: np.ndarray) -> tuple[PairedEstimate, PairedEstimate] | None:
    """Return the mean gain in Recall and the mean attacked Recall, from [users, targets] NDCGs.

    A user is excluded from a target's means where `clean` is NaN. Return None if no user remains.
    """
    mask = ~np.isnan(clean)
    if not mask.any():
        return None
    before, after = (estimate_mean(average_over_targets((ndcg > 0).astype(float), mask)) for ndcg in (clean, attacked))
    return after - before, after


def average_over_targets(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Reduce `values` [users, targets] to one pseudo-value per user, using only the entries where `mask`.

    The mean of the result is the mean of the targets' means, and its variance is that mean's to first order, so
    paired intervals apply to it. Targets with no counted user are omitted; if none remains, the result is zero.
    """
    has_users = mask.any(0)
    if not has_users.any():
        return np.zeros(len(values))
    values, mask = values[:, has_users], mask[:, has_users]
    means = values.mean(0, dtype=float, where=mask)
    return (means + np.where(mask, values - means, 0) / mask.mean(0)).mean(1)
