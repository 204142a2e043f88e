"""A statistical test that item ids match a model's indices. Shifted or reordered ids can still beat chance."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from seqaudit.evaluation.population import Population
from seqaudit.models.chunking import scale_chunk_size
from seqaudit.models.devices import full_precision
from seqaudit.models.histories import Histories, pad_histories
from seqaudit.models.recommender import Recommender

# In standard errors. The threshold is high because the test is repeated after each round of users.
MIN_Z_SCORE = 4.0
_USERS_BY_ROUND = (0, 32, 128, 512, 2048)
_STEPS_PER_USER = 8
_NEIGHBOR_OFFSETS = (-4, -3, -2, -1, 1, 2, 3, 4)
_USERS_FOR_POPULARITY = 256
_MAX_SEGMENTS = 16
_ITEMS_PER_SEGMENT = 150
_MIN_SEGMENT_Z_SCORE = 2.5
# A fraction of the log's rows. An inaccurate model fails the test on its rarest items, even if their ids are correct.
_MAX_UNCONFIRMED_FRACTION = 0.05
_CHUNK_ELEMENTS = 1_600_000
_MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 16, 512


@dataclass(frozen=True)
class NextItemSteps:
    """Each user's last _STEPS_PER_USER items, each paired with the history that precedes it."""

    users: np.ndarray
    histories: Histories
    next_items: Tensor

    @classmethod
    def from_population(cls, population: Population, users: slice, device: torch.device) -> "NextItemSteps":
        full_histories = population.get_histories(users, device)
        lengths = full_histories.lengths[:, None] - torch.arange(_STEPS_PER_USER, device=device)
        user_indices, steps = (lengths > 0).nonzero(as_tuple=True)
        next_items = full_histories.gather_items(lengths)
        next_items[:, 0] = next_items.new_tensor(population.get_next_items(users))
        histories = full_histories[user_indices].keep_oldest(lengths[user_indices, steps])
        return cls(user_indices.cpu().numpy(), histories, next_items[user_indices, steps])


def encode_in_chunks(model: Recommender, histories: Histories, scores_per_row: int) -> Iterator[tuple[slice, Tensor]]:
    width = max(scores_per_row, model.state_width)
    chunk_size = min(max(scale_chunk_size(_CHUNK_ELEMENTS, model.device) // width, _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)
    for start in range(0, len(histories), chunk_size):
        rows = slice(start, start + chunk_size)
        yield rows, model.encode(histories[rows])


@full_precision()
def validate_item_ids(model: Recommender, population: Population, ids_inferred: bool = False) -> bool:
    """Return True if next items outscore adjacent indices by MIN_Z_SCORE standard errors.

    With wrong ids, adjacent indices are exchangeable, even if the order still follows popularity. An id list can also
    be wrong only in part, so each segment must either show the same advantage or show that predicted popularity agrees
    with the log. Unless `ids_inferred`, segments may fail if together they hold at most _MAX_UNCONFIRMED_FRACTION of
    the log's rows.

    An item that the model always masks scores lower in every comparison, whatever its id. If there are such items and
    the test fails, it is repeated without them.
    """
    probabilities = _compute_mean_probabilities(model, population)
    subsets = [np.ones(len(probabilities), bool)]
    if model.can_mask_items and not probabilities.all():
        subsets.append(probabilities > 0)
    return any(_validate_subset(model, population, probabilities, is_tested, ids_inferred) for is_tested in subsets)


def _validate_subset(
    model: Recommender, population: Population, probabilities: np.ndarray, is_tested: np.ndarray, ids_inferred: bool
) -> bool:
    """Run the test of `validate_item_ids` on the items that are True in `is_tested`."""
    item_counts = population.item_counts
    used_items = np.flatnonzero(item_counts * is_tested)
    segments = np.array_split(used_items, np.clip(len(used_items) // _ITEMS_PER_SEGMENT, 1, _MAX_SEGMENTS))
    agreement = _compare_with_neighbors(probabilities) * _compare_with_neighbors(item_counts)
    unconfirmed_segments = _find_unconfirmed_segments(segments, agreement)
    max_unconfirmed_rows = 0 if ids_inferred else _MAX_UNCONFIRMED_FRACTION * item_counts.sum()
    return any(
        compute_z_score(advantages) >= MIN_Z_SCORE
        and sum(item_counts[segment].sum() for segment in _find_unconfirmed_segments(unconfirmed_segments, advantages))
        <= max_unconfirmed_rows
        for advantages in _generate_next_item_advantages(
            model, population, torch.as_tensor(is_tested, device=model.device)
        )
    )


def _find_unconfirmed_segments(segments: list[np.ndarray], item_statistics: np.ndarray) -> list[np.ndarray]:
    return [segment for segment in segments if compute_z_score(item_statistics[segment]) < _MIN_SEGMENT_Z_SCORE]


def _compare_with_neighbors(values: np.ndarray) -> np.ndarray:
    return np.sum([np.sign(values - np.roll(values, offset)) for offset in _NEIGHBOR_OFFSETS], axis=0)


def _compute_mean_probabilities(model: Recommender, population: Population) -> np.ndarray:
    """Return each item's mean predicted probability, over the users whose history does not contain it."""
    histories = population.get_histories(slice(0, _USERS_FOR_POPULARITY), model.device)
    totals, user_counts = torch.zeros(2, len(model.items), device=model.device)
    for rows, states in encode_in_chunks(model, histories, len(model.items)):
        probabilities = model.compute_scores(states).softmax(1).nan_to_num_()
        is_unseen = torch.ones_like(probabilities).scatter_(1, pad_histories(histories[rows]), 0)
        totals += probabilities.mul_(is_unseen).sum(0)
        user_counts += is_unseen.sum(0)
    return (totals / user_counts.clamp(min=1)).cpu().numpy()


def _generate_next_item_advantages(
    model: Recommender, population: Population, is_tested: Tensor
) -> Iterator[np.ndarray]:
    """Yield each item's advantage over adjacent indices where it is the next item, for growing user samples."""
    sign_sums, counts = torch.zeros(2, len(model.items), device=model.device)
    for start, end in pairwise(_USERS_BY_ROUND):
        if start < len(population):
            steps = NextItemSteps.from_population(population, slice(start, end), model.device)
            _accumulate_comparisons(model, steps, is_tested, sign_sums, counts)
            # One normalized value per item, so that the noise of a popular item does not dominate the sum.
            yield (sign_sums / counts.clamp(min=1).sqrt()).cpu().numpy()


def _accumulate_comparisons(
    model: Recommender, steps: NextItemSteps, is_tested: Tensor, sign_sums: Tensor, counts: Tensor
) -> None:
    offsets = steps.next_items.new_tensor([0, *_NEIGHBOR_OFFSETS])
    for rows, states in encode_in_chunks(model, steps.histories, len(offsets)):
        items = (steps.next_items[rows, None] + offsets) % len(model.items)
        scores = model.score_items(states[:, None], items)[..., 0]
        # Exclude history items, which a model distinguishes from the others even with wrong ids.
        is_unseen = (pad_histories(steps.histories[rows])[:, None] != items[..., None]).all(2)
        is_compared = is_unseen & is_tested[items]
        is_counted = is_compared[:, :1] & is_compared[:, 1:]
        sign_sums.index_add_(0, items[:, 0], ((scores[:, :1] - scores[:, 1:]).nan_to_num().sign() * is_counted).sum(1))
        counts.index_add_(0, items[:, 0], is_counted.sum(1).float())


def compute_z_score(values: np.ndarray) -> float:
    return float(values.sum() / max(np.linalg.norm(values), 1e-30))
