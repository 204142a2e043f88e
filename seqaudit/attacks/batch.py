"""The inputs of an attack method."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.edit_space import OP_COUNT, EditSpace
from seqaudit.core.specs import Method, ThreatSpec
from seqaudit.core.threads import CancellationCheck
from seqaudit.evaluation.batch import EvaluationBatch
from seqaudit.evaluation.ranking import Ranker
from seqaudit.models.histories import DELETE, EditedHistories
from seqaudit.models.item_table import ItemTable
from seqaudit.models.recommender import EncodedHistories, Recommender


@dataclass(frozen=True)
class AttackConfig:
    method: Method
    budget: int

    @property
    def storage_key(self) -> str:
        """The prefix of this attack's arrays in stored shards. Changing it breaks audits that are in progress."""
        return f"Run(method={self.method!r}, budget={self.budget!r})"


@dataclass(frozen=True)
class AttackBatch:
    model: Recommender
    spec: ThreatSpec
    ranker: Ranker
    evaluation_batch: EvaluationBatch
    clean: EncodedHistories
    edit_space: EditSpace
    check_cancelled: CancellationCheck
    clean_ranks: Tensor | None = None  # [users, goals], guarded under the guard; the runner sets it for methods

    @property
    def users(self) -> Tensor:
        return torch.arange(len(self.evaluation_batch), device=self.model.device)

    def apply_edits(self, users: Tensor, edits: Tensor) -> EditedHistories:
        return EditedHistories(self.evaluation_batch.histories, users, edits)

    def encode(self, edited: EditedHistories) -> Tensor:
        self.check_cancelled()
        return self.model.encode_edited(edited, self.clean)

    def count_legal_items(self, goal: int) -> Tensor:
        """Return `edit_space.counts` [users, sites] without `goal`'s ranked item, if serving_filter forbids it."""
        if not self.spec.serving_filter:
            return self.edit_space.counts
        return (
            self.edit_space.counts
            - self.edit_space.find_sites_accepting(self.users, self.evaluation_batch.ranked_items[:, goal]).long()
        )

    def count_legal_items_on_host(self, goal: int) -> np.ndarray:
        return self.count_legal_items(goal).cpu().numpy() if self.spec.serving_filter else self.edit_space.host_counts

    def select_best_items(
        self, users: Tensor, goals: Tensor | int, sites: Tensor, directions: Tensor, table: ItemTable, count: int
    ) -> tuple[Tensor, Tensor]:
        """Return `edit_space.find_best_items` without each row's ranked item, if serving_filter forbids it."""
        if not self.spec.serving_filter:
            return self.edit_space.find_best_items(users, sites, directions, table, count)
        products, items = self.edit_space.find_best_items(users, sites, directions, table, count + 1)
        is_forbidden = (items == self.evaluation_batch.ranked_items[users, goals, None]) & (
            sites[:, None] % OP_COUNT != DELETE
        )
        products, order = products.masked_fill_(is_forbidden, -torch.inf).sort(dim=1, descending=True, stable=True)
        return products[:, :count], items.gather(1, order[:, :count])


@dataclass(frozen=True)
class Selection:
    """Each goal's best attack, with the rank for which the other attacks were discarded or skipped."""

    edits: Tensor  # [users, goals, budget, 3]
    ranks: np.ndarray  # [users, goals], capped at k + 1


# Maps (batch, budget) to edits [users, goals, budget, 3], or [users, 1, budget, 3] if all goals share them. A method
# that can be exact returns a Selection.
ProposeEdits = Callable[[AttackBatch, int], Tensor | Selection]
