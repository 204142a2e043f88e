"""The optimizer of "SOAP: Improving and Stabilizing Shampoo using Adam": Adam in the preconditioner's eigenbasis.

A surrogate must fit its lists far more closely than a recommender fits its log, for which AdamW needs several times as
many steps.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_BETAS = (0.9, 0.98)
_BASIS_UPDATE_INTERVAL = 10
_WARMUP_STEPS = 5


class Soap(torch.optim.Optimizer):
    """Rotates only matrix dimensions of size <= `max_dimension`. With none, this is Adam with clipped updates."""

    def __init__(self, groups: Iterable[dict[str, Any]], max_dimension: int) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0, "step_count": 0})
        self._max_dimension = max_dimension

    @property
    def _step_count(self) -> int:
        """Stored in the parameter groups, so that `state_dict` includes it."""
        return self.param_groups[0]["step_count"]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        self.param_groups[0]["step_count"] += 1
        for group in self.param_groups:
            learning_rate = group["lr"]
            for weight in group["params"]:
                if weight.grad is not None:
                    update = self._compute_update(weight.grad, self.state[weight])
                    weight.mul_(1 - learning_rate * group["weight_decay"]).sub_(update, alpha=learning_rate)

    def _compute_update(self, gradient: Tensor, state: dict[str, Any]) -> Tensor:
        if not state:
            dimensions = [
                dimension
                for dimension, size in enumerate(gradient.shape)
                if gradient.ndim == 2 and size <= self._max_dimension
            ]
            state |= {"mean": torch.zeros_like(gradient), "square": torch.zeros_like(gradient), "axes": {}}
            state["spread"] = {
                dimension: gradient.new_zeros(2 * [gradient.shape[dimension]]) for dimension in dimensions
            }
        bases = state["axes"]  # both moment estimates are stored in these eigenbases
        for dimension, covariance in state["spread"].items():
            covariance.lerp_(gradient.T @ gradient if dimension else gradient @ gradient.T, 1 - _BETAS[1])
            if dimension not in bases:
                bases[dimension] = _update_eigenbasis(covariance, None)
            elif self._step_count < _WARMUP_STEPS or self._step_count % _BASIS_UPDATE_INTERVAL == 0:
                previous_basis, bases[dimension] = bases[dimension], _update_eigenbasis(covariance, bases[dimension])
                state["mean"] = _rotate_matrix(state["mean"], {dimension: previous_basis.T @ bases[dimension]})
        rotated = _rotate_matrix(gradient, bases)
        state["mean"].lerp_(rotated, 1 - _BETAS[0])
        state["square"].mul_(_BETAS[1]).addcmul_(rotated, rotated, value=1 - _BETAS[1])
        bias_correction = (1 - _BETAS[1] ** self._step_count) ** 0.5 / (1 - _BETAS[0] ** self._step_count)
        denominator = state["square"].sqrt().add_(1e-12)
        # Clip the update: after a basis change, the second moment is stale and the ratio can be very large.
        step = torch.div(state["mean"], denominator, out=denominator).mul_(bias_correction).clamp_(-1, 1)
        return _rotate_matrix(step, {dimension: basis.T for dimension, basis in bases.items()})


def _update_eigenbasis(covariance: Tensor, basis: Tensor | None) -> Tensor:
    """Return the eigenvectors of `covariance`. Given `basis`, one power iteration preserves their order."""
    scaled = (covariance / covariance.trace().clamp(min=1e-30)).nan_to_num_()
    scaled.diagonal().add_(1e-7)
    if basis is None:
        return torch.linalg.eigh(scaled.double()).eigenvectors.flip(1).float()
    return torch.linalg.qr(scaled @ basis).Q


def _rotate_matrix(matrix: Tensor, bases: dict[int, Tensor]) -> Tensor:
    for dimension, basis in bases.items():
        matrix = matrix @ basis if dimension else basis.T @ matrix
    return matrix
