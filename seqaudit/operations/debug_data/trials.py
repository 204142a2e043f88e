"""Refits the model after each edit, and compares its held-out metrics with the unedited model's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import torch

from seqaudit.core.errors import InputError
from seqaudit.core.progress import Progress
from seqaudit.core.statistics import compute_margin_of_error
from seqaudit.core.step_cache import Arrays, get_step_cache
from seqaudit.core.threads import CancellationCheck, map_on_threads, skip_work_units
from seqaudit.evaluation.ranking import compute_ndcg
from seqaudit.operations.debug_data.als import Als, Factors, Pairs
from seqaudit.operations.debug_data.descent import ValueChanges
from seqaudit.operations.debug_data.result import MetricChange, MetricChanges, Trial, TrialEdit
from seqaudit.operations.debug_data.spec import DebugSpec
from seqaudit.operations.debug_data.split import Partition

_SCORE_CHUNK_SIZE = 250_000
_MIN_USER_CHUNK_SIZE = 8  # users per chunk, which amortizes a pass over the item vectors
_Z_95 = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class HeldOutMetrics:
    squared_errors: np.ndarray  # per user with at least one term in the loss
    term_counts: np.ndarray
    ranking: dict[str, np.ndarray]  # by metric name; one value per sampled user with a relevant row

    @property
    def rmse(self) -> float:
        return float(np.sqrt(self.squared_errors.sum() / self.term_counts.sum()))


class RankingEvaluator:
    """Ranks each user's relevant held-out items among all items outside their unedited training rows."""

    def __init__(self, als: Als, training: Pairs, partitions: Sequence[Partition], k: int, max_users: int) -> None:
        self._als, self._partitions, self._k = als, partitions, k
        self._users = np.random.default_rng([als.seed, 2]).permutation(training.shape[0])[:max_users]
        self._training_items = _UserItems(training, self._users)
        self._relevant_items = [
            _UserItems(partition.pairs.select(partition.relevant), self._users) for partition in partitions
        ]
        self._candidate_counts = training.shape[1] - self._training_items.counts
        self._user_chunk_size = max(_MIN_USER_CHUNK_SIZE, _SCORE_CHUNK_SIZE // training.shape[1])
        if min(self._get_evaluable_mask(relevant).sum() for relevant in self._relevant_items) < 2:
            raise InputError("fewer than 2 users have a relevant held-out row and an unseen item to rank it against")

    @property
    def chunk_count(self) -> int:
        """The number of `check_cancelled` calls that `evaluate_model` makes."""
        return -(-len(self._users) // self._user_chunk_size)

    def evaluate_model(
        self, model: Factors, check_cancelled: Callable[[], None] = lambda: None
    ) -> list[HeldOutMetrics]:
        """Return the metrics of `model` on each partition."""
        partition_metrics = []
        for partition, relevant, ranks in zip(
            self._partitions, self._relevant_items, self._compute_ranks(model, check_cancelled), strict=True
        ):
            errors, term_counts = (
                tensor.cpu().numpy()
                for tensor in self._als.compute_squared_errors(model, partition.pairs, partition.values)
            )
            partition_metrics.append(
                HeldOutMetrics(
                    errors[term_counts > 0],
                    term_counts[term_counts > 0],
                    self._compute_ranking_metrics(relevant, *ranks),
                )
            )
        return partition_metrics

    def _compute_ranks(self, model: Factors, check_cancelled: Callable[[], None]) -> list[np.ndarray]:
        """Return each partition's (2, relevant row count) array of best and worst ranks, which differ on ties."""
        users, items = model.users.cpu()[torch.from_numpy(self._users)].float(), model.items.cpu().float()
        ranks = [np.empty((2, len(relevant.items)), np.int64) for relevant in self._relevant_items]
        for start in range(0, len(users), self._user_chunk_size):
            costs = (-users[start : start + self._user_chunk_size] @ items.T).numpy()
            _, rows, training_items = self._training_items.get_chunk(start, len(costs))
            costs[rows, training_items] = np.inf
            sorted_costs = np.sort(costs)  # NumPy's vectorized sort is many times faster than torch's
            for relevant, partition_ranks in zip(self._relevant_items, ranks, strict=True):
                span, rows, relevant_items = relevant.get_chunk(start, len(costs))
                partition_ranks[:, span] = _search_ranks(sorted_costs, rows, costs[rows, relevant_items])
            check_cancelled()
        return ranks

    def _get_evaluable_mask(self, relevant: "_UserItems") -> np.ndarray:
        return (relevant.counts > 0) & (relevant.counts < self._candidate_counts)

    def _compute_ranking_metrics(
        self, relevant: "_UserItems", best_ranks: np.ndarray, worst_ranks: np.ndarray
    ) -> dict[str, np.ndarray]:
        is_evaluable = self._get_evaluable_mask(relevant)
        relevant_counts = relevant.counts[is_evaluable]
        negative_counts = (self._candidate_counts - relevant.counts)[is_evaluable]

        def sum_by_user(values: np.ndarray) -> np.ndarray:
            return np.bincount(relevant.user_indices, values, len(is_evaluable))[is_evaluable]

        # As in an audit, a tie takes the worst rank. In AUC it counts one half, by convention.
        hits = sum_by_user(worst_ranks <= self._k)
        ideal_dcg = compute_ndcg(np.arange(1, self._k + 1), self._k).cumsum()[np.minimum(relevant_counts, self._k) - 1]
        return {
            "auc": 1
            - (sum_by_user((best_ranks + worst_ranks) / 2) - relevant_counts * (relevant_counts + 1) / 2)
            / (relevant_counts * negative_counts),
            "precision": hits / self._k,
            "hit_rate": (hits > 0).astype(float),
            "ndcg": sum_by_user(compute_ndcg(worst_ranks, self._k)) / ideal_dcg,
        }


class _UserItems:
    """CPU arrays of the items of each of `users`. A user is identified by its index in `users`."""

    def __init__(self, pairs: Pairs, users: np.ndarray) -> None:
        index_by_user = np.full(pairs.shape[0], -1)
        index_by_user[users] = np.arange(len(users))
        user_indices = index_by_user[pairs.users.cpu().numpy()]
        selected = np.flatnonzero(user_indices >= 0)
        selected = selected[user_indices[selected].argsort(kind="stable")]
        self.user_indices, self.items = user_indices[selected], pairs.items.cpu().numpy()[selected]
        self.counts = np.bincount(self.user_indices, minlength=len(users))

    def get_chunk(self, start: int, count: int) -> tuple[slice, np.ndarray, np.ndarray]:
        """Return the slice, user indices relative to `start`, and items of the `count` users from `start`."""
        span = slice(*self.user_indices.searchsorted([start, start + count]))
        return span, self.user_indices[span] - start, self.items[span]


def _search_ranks(sorted_costs: np.ndarray, rows: np.ndarray, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and last 1-based rank of each of `costs` in its row of `sorted_costs`.

    `rows` must be non-decreasing.
    """
    positions = np.arange(len(rows)) - rows.searchsorted(rows)
    padded = np.zeros((len(sorted_costs), positions.max(initial=0) + 1), sorted_costs.dtype)
    padded[rows, positions] = costs
    lower_bounds, upper_bounds = (
        torch.searchsorted(torch.from_numpy(sorted_costs), torch.from_numpy(padded), side=side).numpy()[rows, positions]
        for side in ("left", "right")
    )
    return lower_bounds + 1, upper_bounds


def run_trials(
    als: Als,
    training: Partition,
    evaluator: RankingEvaluator,
    changes: ValueChanges,
    spec: DebugSpec,
    progress: Progress,
) -> list[Trial]:
    suspect_indices = changes.find_most_changed(count_rows(max(spec.shares), training))
    random_indices = torch.from_numpy(np.random.default_rng([spec.seed, 5]).permutation(len(training))).to(
        suspect_indices.device
    )
    edits: list[TrialEdit] = [*dict.fromkeys(spec.edits), "random"]
    trial_configs = [
        (edit, share, min(len(suspect_indices), count_rows(share, training)))
        for edit in edits
        for share in sorted(set(spec.shares))
    ]

    def refit_model(edit: TrialEdit, row_count: int, check_cancelled: CancellationCheck) -> Factors:
        is_edited = torch.zeros_like(training.relevant)
        is_edited[(random_indices if edit == "random" else suspect_indices)[:row_count]] = True
        if edit == "modify":
            return als.fit(training.pairs, training.values + is_edited * changes.change, check_cancelled)
        return als.fit(training.pairs.select(~is_edited), training.values[~is_edited], check_cancelled)

    cache, work_units_per_trial = get_step_cache().with_prefix("trial"), spec.sweeps + evaluator.chunk_count

    def run_trial(task: tuple[TrialEdit, int], check_cancelled: CancellationCheck) -> list[HeldOutMetrics]:
        name = "{}-{}".format(*task)
        if arrays := cache.read_step(name):
            skip_work_units(check_cancelled, work_units_per_trial)
            return _deserialize_metrics(arrays)
        partition_metrics = evaluator.evaluate_model(refit_model(*task, check_cancelled), check_cancelled)
        cache.write_step(name, lambda: _serialize_metrics(partition_metrics))
        return partition_metrics

    tasks: list[tuple[TrialEdit, int]] = [("modify", 0), *((edit, row_count) for edit, _, row_count in trial_configs)]
    total_work_units = len(tasks) * work_units_per_trial
    before, *edited_metrics = map_on_threads(
        run_trial,
        tasks,
        suspect_indices.device,
        lambda completed: progress("trying edits", completed, total_work_units),
    )
    return [
        Trial(
            edit=edit,
            share=share,
            rows=row_count,
            validation=compute_metric_changes(before[0], after[0]),
            test=compute_metric_changes(before[1], after[1]),
        )
        for (edit, share, row_count), after in zip(trial_configs, edited_metrics, strict=True)
    ]


def _serialize_metrics(partition_metrics: list[HeldOutMetrics]) -> Arrays:
    return {
        f"{index}.{name}": array
        for index, metrics in enumerate(partition_metrics)
        for name, array in (
            {"squared_errors": metrics.squared_errors, "terms": metrics.term_counts} | metrics.ranking
        ).items()
    }


def _deserialize_metrics(arrays: Arrays) -> list[HeldOutMetrics]:
    tables: dict[str, Arrays] = {}
    for key, array in arrays.items():
        index, _, name = key.partition(".")
        tables.setdefault(index, {})[name] = array
    return [HeldOutMetrics(table.pop("squared_errors"), table.pop("terms"), table) for table in tables.values()]


def count_rows(share: float, training: Partition) -> int:
    return max(1, round(share * len(training)))


def compute_metric_changes(before: HeldOutMetrics, after: HeldOutMetrics) -> MetricChanges:
    ranking = {
        name: _estimate_change(values.mean(), after.ranking[name].mean(), after.ranking[name] - values)
        for name, values in before.ranking.items()
    }
    # A user's rows are not independent, so RMSE is also paired by user, by linearizing the ratio of sums.
    error_differences = (
        after.squared_errors - before.squared_errors - (after.rmse**2 - before.rmse**2) * before.term_counts
    )
    rmse_differences = error_differences / (before.term_counts.mean() * (after.rmse + before.rmse) or 1)
    return MetricChanges(
        users=len(before.ranking["auc"]), rmse=_estimate_change(before.rmse, after.rmse, rmse_differences), **ranking
    )


def _estimate_change(before: float, after: float, differences: np.ndarray) -> MetricChange:
    """Return the change with its 95% interval and p-value, estimated from the per-user `differences`."""
    delta, margin = after - before, compute_margin_of_error(differences)
    p_value = 2 * NormalDist().cdf(-_Z_95 * abs(delta) / margin) if margin else float(delta == 0)
    return MetricChange(before=before, after=after, delta=delta, ci95=(delta - margin, delta + margin), p_value=p_value)
