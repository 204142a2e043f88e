"""Samples the users and selects the targets of an audit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.runner import AttackRunner
from seqaudit.core.records import PopularityGroup
from seqaudit.core.specs import Label
from seqaudit.evaluation.batch import EvaluationBatch, sample_items
from seqaudit.evaluation.candidates import find_candidates
from seqaudit.evaluation.population import Population
from seqaudit.evaluation.ranking import find_top_recommendations
from seqaudit.models.histories import Histories

AUTO_USERS = 2000
AUTO_HITS = 400
POPULARITY_GROUPS: tuple[PopularityGroup, ...] = ("popular", "middle", "bottom")


@dataclass(frozen=True)
class Popularity:
    sorted_items: np.ndarray  # item indices, most popular first

    @classmethod
    def from_population(cls, population: Population) -> "Popularity":
        return cls(np.argsort(-population.item_counts, kind="stable"))

    def select_targets(self, count: int, is_candidate: np.ndarray | None = None) -> list[int]:
        """Return up to `count` items, evenly spaced by popularity among those that are True in `is_candidate`."""
        items = self.sorted_items
        items = items if is_candidate is None else items.compress(is_candidate.take(items))
        return list(dict.fromkeys(int(items[i * len(items) // count]) for i in range(count if len(items) else 0)))

    def get_group(self, item: int) -> PopularityGroup:
        # Rounded down as in `select_targets`, so that its targets are divided evenly among the groups.
        rank, item_count = int((self.sorted_items == item).argmax()), len(self.sorted_items)
        return POPULARITY_GROUPS[(rank >= item_count // 3) + (rank >= 2 * item_count // 3)]


def select_targets(runner: AttackRunner, batch: EvaluationBatch, popularity: Popularity, count: int) -> list[int]:
    """Return up to `count` targets among the candidates. Any other item would add a gain of 0 to the targets' mean."""
    is_candidate = runner.compute_once(lambda: find_candidates(runner.ranker, batch.histories).is_candidate)
    return popularity.select_targets(count, is_candidate)


def count_users(runner: AttackRunner, population: Population, users: int | Literal["auto", "all"], label: Label) -> int:
    """Resolve the setting `users`. For auto, this is the smallest sample: an audit may extend it for demotion."""
    if users == "auto":
        return runner.compute_once(lambda: np.array([_find_auto_user_count(runner, population, label)])).item()
    return len(population) if users == "all" else min(users, len(population))


def sample_users(runner: AttackRunner, population: Population, user_count: int, label: Label) -> EvaluationBatch:
    """Return the first `user_count` users of `population`, with only the untargeted goal."""
    batch = _build_population_batch(runner, population, label, slice(0, user_count))
    # Two processes may break a near-tie for the top recommendation differently.
    return replace(
        batch, ranked_items=batch.ranked_items.new_tensor(runner.compute_once(batch.ranked_items.cpu().numpy))
    )


def build_single_goal_batch(
    runner: AttackRunner,
    histories: Histories,
    keys: Tensor,
    ranked_items: Tensor | None,
    sequences: Iterable[Sequence[int]],
    *,
    is_promotion: bool = False,
) -> EvaluationBatch:
    """Return a batch that ranks `ranked_items` [users], or each user's top recommendation if that is None.

    Under the sampled protocol, each user's negative items are drawn from outside that user's entry of `sequences`.
    """
    if ranked_items is None:
        ranked_items = find_top_recommendations(runner.ranker, histories)
    sampled_items = (
        sample_items(runner.model.items, sequences, keys, runner.threat.eligible_mask)
        if runner.spec.protocol == "sampled"
        else None
    )
    return EvaluationBatch(
        histories, keys, ranked_items[:, None], torch.tensor([is_promotion], device=keys.device), sampled_items
    )


def add_targets(batch: EvaluationBatch, targets: Sequence[int]) -> EvaluationBatch:
    """Return a batch with the untargeted goal at index 0, followed by one promotion goal per target."""
    items = batch.ranked_items.new_tensor(targets).expand(len(batch), -1)
    is_promotion = torch.arange(1 + len(targets), device=items.device) > 0
    ranked_items = torch.cat([batch.ranked_items[:, :1], items], 1)
    return EvaluationBatch(batch.histories, batch.keys, ranked_items, is_promotion, batch.sampled_items)


def list_moment_runners(runner: AttackRunner) -> list[AttackRunner]:
    """Return a runner for each moment at which promotion is measured. The guard prolongs an injected item's effect."""
    return [runner, runner.with_moment("later")] if runner.spec.guard_depth else [runner]


def format_stage(stage: str, runner: AttackRunner) -> str:
    """Return the name of a progress stage at the moment of `runner`."""
    return f"{stage}, one action later" if runner.threat.moment == "later" else stage


def _find_auto_user_count(runner: AttackRunner, population: Population, label: Label) -> int:
    """Return the smallest user count of at least AUTO_USERS with AUTO_HITS clean hits, or the population size."""
    if len(population) <= AUTO_USERS:
        return len(population)
    hit_count = 0
    for start in range(0, len(population), AUTO_USERS):
        runner.progress("sampling users", min(hit_count, AUTO_HITS), AUTO_HITS)
        batch = _build_population_batch(runner, population, label, slice(start, start + AUTO_USERS))
        cumulative_hits = hit_count + (
            runner.compute_clean_ranks(batch, batch.ranked_items[:, 0]) <= runner.spec.k
        ).cumsum(0)
        hit_count = int(cumulative_hits[-1])
        if hit_count >= AUTO_HITS:
            return max(AUTO_USERS, start + int((cumulative_hits < AUTO_HITS).sum()) + 1)
    return len(population)


def _build_population_batch(
    runner: AttackRunner, population: Population, label: Label, users: slice
) -> EvaluationBatch:
    device, ranked_items = runner.model.device, None
    if label != "top":
        ranked_items = torch.as_tensor(population.get_next_items(users), dtype=torch.long, device=device)
    keys = torch.as_tensor(population.keys[users], device=device)
    sequences = map(population.get_sequence, range(len(population))[users])
    return build_single_goal_batch(runner, population.get_histories(users, device), keys, ranked_items, sequences)
