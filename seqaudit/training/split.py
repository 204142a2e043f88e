"""A log's leave-one-out split for training, and the item co-occurrence index of its training rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from seqaudit.core.errors import InputError
from seqaudit.core.progress import Progress
from seqaudit.data.interactions import Interactions
from seqaudit.evaluation.batch import EvaluationBatch, sample_items
from seqaudit.evaluation.population import Population, find_population
from seqaudit.models.histories import Histories
from seqaudit.models.recommender import Recommender

_MAX_COOCCURRENCE_DISTANCE = 10  # positions
_HALF_SPARSITY_ROWS = 50  # rows per item at which sparsity is 0.5
_MIN_SEQUENCE_LENGTH = 4
_MAX_TEST_USERS = 25_000
_PROGRESS_INTERVAL = 1000  # users


class Cooccurrence:
    """The user-item interactions in compressed sparse form, by user and by item. An unused item has an empty row."""

    def __init__(self, sequences: Histories, item_count: int) -> None:
        users, starts = torch.repeat_interleave(sequences.lengths), sequences.lengths.cumsum(0) - sequences.lengths
        positions = torch.arange(len(users)) - starts[users]
        items = sequences.items[sequences.starts[users] + positions]
        order, counts = items.argsort(stable=True), items.bincount(minlength=item_count)
        self.items_of_users = Histories(items, starts, sequences.lengths)
        self.users_of_items = Histories(users[order], counts.cumsum(0) - counts, counts)
        self._positions = positions[order]

    @property
    def sparsity(self) -> float:
        """A value near 1 for a few rows per item, and near 0 for thousands."""
        return _HALF_SPARSITY_ROWS / (
            _HALF_SPARSITY_ROWS + len(self._positions) / int(self.users_of_items.lengths.count_nonzero())
        )

    def sample_related(self, items: Tensor) -> Tensor:
        """For each of `items`, sample an item within _MAX_COOCCURRENCE_DISTANCE of it in some user's sequence."""
        users = self.users_of_items[items]
        rows = users.starts + sample_integers(users.lengths)
        sequences, positions = self.items_of_users[users.items[rows]], self._positions[rows]
        first, last = (
            (positions - _MAX_COOCCURRENCE_DISTANCE).clamp(min=0),
            (positions + _MAX_COOCCURRENCE_DISTANCE).minimum(sequences.lengths - 1),
        )
        sampled_positions = first + sample_integers(last - first)
        return sequences.items[sequences.starts + sampled_positions + (sampled_positions >= positions)]


def sample_integers(upper_bounds: Tensor) -> Tensor:
    return torch.randint(2**62, upper_bounds.shape) % upper_bounds


@dataclass(frozen=True)
class Split:
    sequences: Histories  # on the host, without the held-out items
    cooccurrence: Cooccurrence
    validation: EvaluationBatch
    population: Population

    @classmethod
    def from_log(
        cls, model: Recommender, data: Interactions, seed: int, max_validation_users: int, progress: Progress
    ) -> Self:
        validate_training_data(data)
        progress("splitting the log", 0, 2)
        population = find_population(model, data, seed=seed)
        histories = population.get_histories(slice(None), torch.device("cpu"))
        (users,) = (histories.lengths >= _MIN_SEQUENCE_LENGTH - 1).nonzero(as_tuple=True)
        if not len(users):
            raise InputError(f"insufficient data: no user has {_MIN_SEQUENCE_LENGTH} items in the model's catalog")
        sequences = histories[users].keep_oldest(histories.lengths[users] - 1)
        progress("splitting the log", 1, 2)
        cooccurrence = Cooccurrence(sequences, len(model.items))
        # Audits sample from the start of the population, so validation users are taken from its end.
        validation = _build_evaluation_batch(
            model, population, users.flip(0)[:max_validation_users].tolist(), 1, progress
        )
        return cls(sequences, cooccurrence, validation, population)

    def build_test_batch(self, model: Recommender, progress: Progress) -> EvaluationBatch:
        """Build the batch of users and items that an audit ranks. It is used for reporting, never for selection."""
        return _build_evaluation_batch(
            model, self.population, list(range(len(self.population))[:_MAX_TEST_USERS]), 0, progress
        )


def validate_training_data(data: Interactions) -> None:
    """Raise InputError unless `data` has 2 items and a sequence of _MIN_SEQUENCE_LENGTH."""
    item_count, max_length = len(data.items), int((data.offsets[1:] - data.offsets[:-1]).max(initial=0))
    if item_count < 2 or max_length < _MIN_SEQUENCE_LENGTH:
        raise InputError(
            f"insufficient data: training requires 2 distinct items and a sequence of length {_MIN_SEQUENCE_LENGTH}; "
            f"got {item_count=}, {max_length=}"
        )


def _build_evaluation_batch(
    model: Recommender, population: Population, users: list[int], dropped_count: int, progress: Progress
) -> EvaluationBatch:
    """Build a batch that ranks the last item of each user's sequence without its `dropped_count` newest items."""
    subset = replace(population, starts=population.starts[users], ends=population.ends[users] - dropped_count)
    keys = torch.as_tensor(population.keys[users], device=model.device)

    def iterate_with_progress() -> Iterator[list[int]]:
        for index in range(len(users)):
            if index % _PROGRESS_INTERVAL == 0:
                progress("sampling items", index, len(users))
            yield subset.get_sequence(index)

    return EvaluationBatch(
        subset.get_histories(slice(None), model.device),
        keys,
        keys.new_tensor(subset.get_next_items(slice(None)))[:, None],
        torch.zeros(1, dtype=torch.bool, device=model.device),
        sample_items(model.items, iterate_with_progress(), keys),
    )
