"""Gradient descent on the training values, fold by fold, against a held-out ALS or pairwise ranking loss."""

import json
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from seqaudit.core.progress import Progress
from seqaudit.core.step_cache import Arrays, get_step_cache
from seqaudit.core.threads import CancellationCheck, map_on_threads, skip_work_units
from seqaudit.operations.debug_data.als import Als, ExplicitAls, Factors, Pairs, compute_pair_scores
from seqaudit.operations.debug_data.spec import DebugSpec
from seqaudit.operations.debug_data.split import Partition

NEGATIVE_COUNT = 8  # per relevant row, resampled at each step


@dataclass(frozen=True)
class PairwiseLoss:
    """BPR: `weight` times the sum, over relevant rows, of the mean of softplus((negative - positive) / temperature)."""

    temperature: float
    weight: float
    observed_keys: Tensor  # sorted `Pairs.keys` of the pairs that are excluded as negatives

    def compute_gradient(self, model: Factors, relevant: Pairs, rng: np.random.Generator) -> Factors:
        users, scores = relevant.users, relevant.compute_scores(model)
        item_count, user_vectors = relevant.shape[1], model.users[users]
        total_gradient = torch.zeros_like(scores)
        user_gradient = torch.zeros_like(user_vectors)
        item_gradient = torch.zeros_like(model.items)
        for sampled_items in rng.integers(item_count, size=(NEGATIVE_COUNT, len(relevant))):
            items = torch.from_numpy(sampled_items).to(users.device)
            margins = (compute_pair_scores(model, users, items) - scores) / self.temperature
            score_gradient = margins.sigmoid() * self._are_unobserved(users * item_count + items)
            score_gradient *= self.weight / (self.temperature * NEGATIVE_COUNT)
            total_gradient += score_gradient
            user_gradient.addcmul_(score_gradient[:, None], model.items.index_select(0, items))
            item_gradient.index_add_(0, items, score_gradient[:, None] * user_vectors)
        positive_gradient = relevant.backpropagate(-total_gradient, model)
        return Factors(
            positive_gradient.users.index_add_(0, users, user_gradient), positive_gradient.items + item_gradient
        )

    def _are_unobserved(self, keys: Tensor) -> Tensor:
        return (
            self.observed_keys[torch.searchsorted(self.observed_keys, keys).clamp(max=len(self.observed_keys) - 1)]
            != keys
        )


@dataclass(frozen=True)
class ValueChanges:
    """The result of the descent, with one element per training row."""

    change: Tensor  # change of the value, averaged over the folds that trained on the row
    residual: Tensor  # squared residual under the unedited fit of the fold that held the row out

    def find_most_changed(self, count: int) -> Tensor:
        """Return up to `count` row indices by descending absolute change, excluding unchanged rows."""
        magnitudes, order = self.change.abs().sort(descending=True, stable=True)
        return order[:count][magnitudes[:count] > 0]


def find_changes(als: Als, training: Partition, spec: DebugSpec, progress: Progress) -> ValueChanges:
    values = training.values
    folds = torch.from_numpy(np.random.default_rng([spec.seed, 3]).permutation(len(training)) % spec.folds)
    folds = folds.to(values.device)
    is_explicit = isinstance(als, ExplicitAls)
    # A confidence may only decrease: a row whose upweighting lowers the held-out loss is not harmful.
    min_value, max_value = float(values.min()) if is_explicit else 0.0, float(values.max())
    pairwise_loss = _create_pairwise_loss(training, max_value - min_value if is_explicit else None)

    cache = get_step_cache().with_prefix("fold")

    def compute_loss_gradient(model: Factors, held_out: Partition, rng: np.random.Generator) -> Factors:
        if spec.objective == "loss":
            return als.compute_loss_gradient(model, held_out.pairs, held_out.values)
        return pairwise_loss.compute_gradient(model, held_out.pairs, rng)

    def descend_fold(fold: int, check_cancelled: CancellationCheck) -> tuple[Tensor, Tensor]:
        fold_training, held_out = training.select(folds != fold), training.select(folds == fold)
        objective_rows = held_out if spec.objective == "loss" else held_out.select(held_out.relevant)
        rng, current_values = np.random.default_rng([spec.seed, 4, fold]), fold_training.values
        first_step = 0
        if arrays := cache.read_step(str(fold)):
            current_values, residual = (
                torch.from_numpy(arrays[name]).to(values.device) for name in ("moved", "residual")
            )
            first_step, rng.bit_generator.state = int(arrays["step_count"]), json.loads(arrays["random"].item())
            skip_work_units(check_cancelled, first_step * spec.sweeps)
        for step in range(first_step, spec.steps):
            model = als.fit(fold_training.pairs, current_values, check_cancelled)
            if step == 0:
                residual = als.compute_residuals(model, held_out.pairs, held_out.values) ** 2
            loss_gradient = compute_loss_gradient(model, objective_rows, rng)
            value_gradient = als.compute_value_gradient(fold_training.pairs, current_values, model, loss_gradient)
            current_values = (current_values - spec.step_size * value_gradient).clamp(min_value, max_value)
            cache.write_step(str(fold), partial(_serialize_fold, step + 1, current_values, residual, rng))
        return current_values - fold_training.values, residual

    total_sweeps = spec.folds * spec.steps * spec.sweeps
    fold_results = map_on_threads(
        descend_fold,
        range(spec.folds),
        values.device,
        lambda completed: progress("tracing rows", completed, total_sweeps),
    )
    changes = ValueChanges(torch.zeros_like(values), torch.zeros_like(values))
    for fold, (change, residual) in enumerate(fold_results):
        changes.change[folds != fold] += change / (spec.folds - 1)
        changes.residual[folds == fold] = residual
    return changes


def _serialize_fold(step_count: int, current_values: Tensor, residual: Tensor, rng: np.random.Generator) -> Arrays:
    return {
        "step_count": np.array(step_count),
        "moved": current_values.cpu().numpy(),
        "residual": residual.cpu().numpy(),
        "random": np.array(json.dumps(rng.bit_generator.state)),
    }


def _create_pairwise_loss(training: Partition, rating_range: float | None) -> PairwiseLoss:
    """Scale the loss so that a given `step_size` changes the values about as much as under the ALS loss."""
    if rating_range is None:
        return PairwiseLoss(temperature=0.2, weight=60, observed_keys=training.pairs.keys)
    rating_step = rating_range / 4
    return PairwiseLoss(temperature=rating_step or 1, weight=10 * rating_step**2, observed_keys=training.pairs.keys)
