"""The hooks through which a defense modifies the training loop."""

from typing import Any

from torch import Tensor

from seqaudit.models.network import Network
from seqaudit.training.step import Step

REBUILD_EPOCHS = 10  # epochs between rebuilds of the neighbor lists


class BaseDefense:
    """The default hooks, which train without a defense."""

    def start_epoch(self, network: Network, epoch: int, state: dict[str, Any]) -> None:
        """Prepare for `epoch`. Entries of `state` are saved in the resume file."""

    def end_epoch(self, network: Network, validation: dict[str, float], state: dict[str, Any]) -> None:
        """Process the `validation` metrics of `network`. Overrides may add entries."""

    def compute_loss(self, step: Step) -> Tensor:
        return step.compute_loss(step.inputs)
