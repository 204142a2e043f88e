"""The training loop: optimization, validation, early stopping and resuming of a Task."""

import copy
import math
import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqaudit.core.errors import InputError, SeqauditError
from seqaudit.core.files import replace_atomically
from seqaudit.core.progress import Progress
from seqaudit.models.devices import full_precision, training_precision
from seqaudit.models.network import Network
from seqaudit.training.report import Epoch, StopReason, Training
from seqaudit.training.spec import LoopSpec

_RESUME_FORMAT_VERSION = 1
_WARMUP_STEPS = 50
# Validation and checkpoints use a running average of the weights over about this fraction of the steps so far.
_AVERAGING_FRACTION = 0.1
# A large table is updated every item_count // _ITEMS_PER_DEFERRED_STEP steps, so the amortized cost per step and the
# fraction of rows with a gradient are independent of the catalog size.
_ITEMS_PER_DEFERRED_STEP = 32_768
_MIN_UPDATES_PER_EPOCH = 16


class Clock:
    """Measures elapsed wall-clock time against `time_limit`, in seconds."""

    def __init__(self, time_limit: float | None) -> None:
        self._time_limit = math.inf if time_limit is None else time_limit
        self._start_time = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def has_elapsed(self, fraction: float = 1.0) -> bool:
        return self.seconds >= fraction * self._time_limit

    def advance(self, seconds: float) -> None:
        self._start_time -= seconds


def build_parameter_groups(network: Network, spec: LoopSpec) -> list[dict[str, Any]]:
    """Return optimizer parameter groups that apply `spec.weight_decay` only to parameters with ndim > 1."""
    weights = list(network.parameters())
    return [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": spec.weight_decay or 0.0},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]


class Task[Batch](ABC):
    def __init__(self) -> None:
        self.state: dict[str, Any] = {}  # tensors and built-in values, saved in the resume file

    @abstractmethod
    def create_batches(self, network: Network, epoch: int) -> Sequence[Batch]:
        """Return the batches of `epoch`. Torch's generator has been seeded for that epoch."""

    @abstractmethod
    def compute_loss(self, network: Network, batch: Batch) -> Tensor: ...

    @abstractmethod
    def validate(self, network: Network) -> dict[str, float]:
        """Return the validation metrics of `network`, in eval mode. The epoch with the highest `score` is selected."""

    def create_optimizer(self, network: Network, spec: LoopSpec) -> torch.optim.Optimizer:
        return torch.optim.AdamW(build_parameter_groups(network, spec), spec.learning_rate, (0.9, 0.98), fused=True)

    def get_lr_multiplier(self, step_count: int) -> float:
        """Return the learning rate multiplier after `step_count` steps."""
        return 1.0

    def list_large_tables(self, network: Network) -> list[str]:
        """Return the names of parameters that are too expensive to update every step. Gradients may be sparse."""
        return []


@dataclass(frozen=True)
class ResumeFile:
    """Saved training state. `fingerprint` identifies the inputs and settings. If `path` is None, nothing is saved."""

    path: Path | None = None
    fingerprint: str = ""

    def read(self, device: torch.device) -> dict[str, Any] | None:
        """Return the saved state, or None if there is none or its format or fingerprint differs."""
        if self.path is None or not self.path.exists():
            return None
        try:
            payload = torch.load(self.path, device, weights_only=True)
            return (
                payload["state"]
                if (payload["format"], payload["identity"]) == (_RESUME_FORMAT_VERSION, self.fingerprint)
                else None
            )
        except (RuntimeError, OSError, EOFError, LookupError, TypeError, pickle.UnpicklingError):
            raise InputError(f"{self.path} is corrupt or is not a resume file: remove it to restart training") from None

    def write(self, state: dict[str, Any]) -> None:
        if self.path is not None:
            with replace_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
                torch.save({"format": _RESUME_FORMAT_VERSION, "identity": self.fingerprint, "state": state}, file)


class Trainer:
    """Runs optimizer steps and averages the weights. `frozen_masks` marks, by parameter name, constant entries."""

    def __init__(
        self, initial_network: Network, task: Task[Any], spec: LoopSpec, frozen_masks: Mapping[str, Tensor]
    ) -> None:
        self._task, self._spec = task, spec
        self.network = copy.deepcopy(initial_network).train().requires_grad_()
        self.average = copy.deepcopy(initial_network).eval().requires_grad_(False)
        for module in self.network.modules():
            if isinstance(module, nn.Dropout):
                module.p = spec.dropout or 0.0
        self.optimizer = task.create_optimizer(self.network, spec)
        self.step_count = 0
        self._weights: dict[str, Tensor] = dict(self.network.named_parameters())
        self._averages: dict[str, Tensor] = dict(self.average.named_parameters())
        self._frozen_entries = []
        for name, mask in frozen_masks.items():
            weight = self._weights[name].detach()
            indices = mask.to(weight.device).expand_as(weight).flatten().nonzero()[:, 0]
            self._frozen_entries.append((weight, indices, weight.take(indices)))
        self._deferred_gradients = {
            name: torch.zeros_like(self._averages[name]) for name in task.list_large_tables(self.network)
        }
        self._immediate_names = [name for name in self._weights if name not in self._deferred_gradients]
        self.deferred_steps = 0

    def step(self, batch: Any) -> Tensor:
        """Train on `batch` and return the loss. Large tables accumulate gradients until `apply_deferred_gradients`."""
        self.step_count += 1
        for group in self.optimizer.param_groups:
            group["lr"] = (
                self._spec.learning_rate
                * min(1, self.step_count / _WARMUP_STEPS)
                * self._task.get_lr_multiplier(self.step_count)
            )
        loss = self._task.compute_loss(self.network, batch)
        loss.backward()
        for name, accumulated in self._deferred_gradients.items():
            table = self._weights[name]
            assert table.grad is not None
            accumulated.add_(table.grad)
            table.grad = None
        self.deferred_steps += bool(self._deferred_gradients)
        self._update_weights(self._immediate_names, 1)
        return loss.detach()

    def apply_deferred_gradients(self) -> None:
        if self.deferred_steps:
            for name, accumulated in self._deferred_gradients.items():
                self._weights[name].grad = accumulated
            self._update_weights(self._deferred_gradients, self.deferred_steps)
            torch._foreach_zero_(list(self._deferred_gradients.values()))
            self.deferred_steps = 0

    @torch.no_grad()
    def _update_weights(self, names: Collection[str], step_count: int) -> None:
        """Update the parameters in `names`, whose gradients were accumulated over `step_count` steps."""
        self.optimizer.step()
        self.optimizer.zero_grad()
        for weight, indices, values in self._frozen_entries:
            weight.put_(indices, values)
        interpolation_weight = step_count / (step_count + _AVERAGING_FRACTION * (self.step_count - step_count))
        torch._foreach_lerp_(
            [self._averages[name] for name in names], [self._weights[name] for name in names], interpolation_weight
        )


@dataclass(frozen=True)
class Checkpointing:
    """How a run persists its best network and its resumable state."""

    on_best: Callable[[Network], None] = lambda network: None  # called with each new best network
    resume: ResumeFile = field(default_factory=ResumeFile)


class DivergenceError(SeqauditError):
    def __init__(self, epoch: int) -> None:
        super().__init__(f"the loss diverged in epoch {epoch}: lower learning_rate")
        self.epoch = epoch


def fit_network(
    network: Network,
    task: Task[Any],
    spec: LoopSpec,
    progress: Progress,
    checkpointing: Checkpointing | None = None,
    frozen_masks: Mapping[str, Tensor] | None = None,
    clock: Clock | None = None,
) -> tuple[Network, Training]:
    """Train a copy of `network`; return the best averaged network and the training history.

    `frozen_masks` marks, by parameter name, the entries that must stay constant.
    """
    checkpointing = checkpointing or Checkpointing()
    device = network.tokens.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), training_precision():
        run = _TrainingRun(
            Trainer(network, task, spec, frozen_masks or {}), task, spec, clock or Clock(spec.time_limit)
        )
        if saved_state := checkpointing.resume.read(device):
            run.restore(saved_state)
            checkpointing.on_best(run.best)
        del saved_state  # it holds five copies of the weights
        while (stop_reason := run.get_stop_reason()) is None:
            is_best = run.train_epoch(progress)
            # Write the resume file first: a model file without one is treated as finished.
            checkpointing.resume.write(run.get_state())
            if is_best:
                checkpointing.on_best(run.best)
    return run.best, Training(epochs=run.epochs, best_epoch=run.best_epoch, stopped_by=stop_reason)


class _TrainingRun:
    def __init__(self, trainer: Trainer, task: Task[Any], spec: LoopSpec, clock: Clock) -> None:
        self._trainer, self._task, self._spec, self._clock = trainer, task, spec, clock
        self.best = copy.deepcopy(trainer.average)
        self.epochs: list[Epoch] = []

    @property
    def best_epoch(self) -> int:
        return max(self.epochs, key=lambda epoch: epoch.validation["score"]).number

    def get_stop_reason(self) -> StopReason | None:
        if not self.epochs:
            return None
        if len(self.epochs) >= self._spec.epochs:
            return "epochs"
        if len(self.epochs) - self.best_epoch >= self._spec.patience:
            return "patience"
        return "time_limit" if self._clock.has_elapsed() else None

    def train_epoch(self, progress: Progress) -> bool:
        """Train and validate one epoch. Return True if it has the best score so far."""
        number, average = len(self.epochs) + 1, self._trainer.average
        torch.manual_seed(int(np.random.SeedSequence([self._spec.seed, number]).generate_state(1)[0]))
        loss = self._train_batches(number - 1, progress)
        if not (math.isfinite(loss) and torch.nn.utils.get_total_norm(average.parameters()).isfinite()):
            raise DivergenceError(number)
        with full_precision():
            validation = self._task.validate(average)
        self.epochs.append(Epoch(number=number, seconds=self._clock.seconds, loss=loss, validation=validation))
        if self.best_epoch == number:
            self.best.load_state_dict(average.state_dict())
        return self.best_epoch == number

    def _train_batches(self, epoch: int, progress: Progress) -> float:
        """Train on the batches of `epoch`, and return the mean loss."""
        trainer = self._trainer
        batches, losses = self._task.create_batches(trainer.network, epoch), []
        update_interval = min(
            trainer.network.item_count // _ITEMS_PER_DEFERRED_STEP, len(batches) // _MIN_UPDATES_PER_EPOCH
        )
        for batch_index, batch in enumerate(batches):
            progress("training", epoch * len(batches) + batch_index, self._spec.epochs * len(batches))
            losses.append(trainer.step(batch))
            if trainer.deferred_steps >= update_interval:
                trainer.apply_deferred_gradients()
            if self._clock.has_elapsed():
                break
        trainer.apply_deferred_gradients()
        return float(torch.stack(losses).mean())

    def _get_components(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "network": trainer.network,
            "average": trainer.average,
            "best": self.best,
            "optimizer": trainer.optimizer,
        }

    def get_state(self) -> dict[str, Any]:
        metadata = {
            "steps": self._trainer.step_count,
            "epochs": [epoch.model_dump() for epoch in self.epochs],
            "task": self._task.state,
        }
        return {name: component.state_dict() for name, component in self._get_components().items()} | metadata

    def restore(self, saved_state: Mapping[str, Any]) -> None:
        for name, component in self._get_components().items():
            component.load_state_dict(saved_state[name])
        self._trainer.step_count, self.epochs = (
            saved_state["steps"],
            [Epoch(**epoch) for epoch in saved_state["epochs"]],
        )
        self._task.state.update(saved_state["task"])
        self._clock.advance(self.epochs[-1].seconds)
