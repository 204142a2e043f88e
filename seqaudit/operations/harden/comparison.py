"""Compares the original and the hardened model, each with and without the guard, under three attackers."""

from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import torch

from seqaudit.attacks.batch import AttackConfig
from seqaudit.attacks.payload_runner import PayloadRunner
from seqaudit.attacks.runner import AttackRunner
from seqaudit.attacks.sampling import Popularity, add_targets, sample_users
from seqaudit.attacks.similarity import Similarity
from seqaudit.attacks.threat import Threat
from seqaudit.attacks.universal import PayloadSearch, replay_payloads
from seqaudit.core.progress import Progress, prefix_progress
from seqaudit.core.specs import Moment
from seqaudit.core.statistics import average_over_targets, estimate_change
from seqaudit.data.interactions import Interactions
from seqaudit.evaluation.batch import EvaluationBatch
from seqaudit.evaluation.population import find_population
from seqaudit.evaluation.ranking import NO_ITEM, compute_ndcg, compute_recall, compute_top_lists
from seqaudit.models.recommender import Recommender
from seqaudit.operations.audit.aggregation import AuditSample
from seqaudit.operations.audit.spec import AuditSpec
from seqaudit.operations.harden.result import (
    AttackEffect,
    Attacker,
    AttackSummary,
    Configuration,
    ConfigurationSummary,
    DefenseComparison,
)

MAX_PROMOTION_USERS = 100
_EXACT_LIMIT_SHARE = 1 / 64  # per attack; the comparison runs 48 of them
_ATTACK = AttackConfig("auto", 1)


def compare_defenses(
    original: Recommender,
    hardened: Recommender,
    data: Interactions,
    spec: AuditSpec,
    max_users: int,
    targets: list[str],
    progress: Progress,
) -> DefenseComparison | None:
    """Return the comparison on the first `max_users` users, or None if that is 0.

    It uses at most half of the log's users, because payloads are chosen on as many others. Substitutes are those of
    `original`, under the similarity rule of `spec`, or under the default rule if `spec` has none.
    """
    similarity = Similarity(original, spec.min_similarity, spec.nearest)
    if similarity.is_unconstrained:
        similarity = Similarity(original, AuditSpec.model_fields["min_similarity"].default)
    threat = replace(Threat.from_spec(original, spec, similarity), kinds=["substitute"])
    population = find_population(original, data, seed=spec.seed, eligible_mask=threat.eligible_mask)
    if not (user_count := min(max_users, len(population) // 2)):
        return None
    spec = spec.model_copy(update={"method": "auto", "exact_limit": spec.exact_limit * _EXACT_LIMIT_SHARE})
    runner = AttackRunner(original, spec, threat, progress, 0)
    batch = add_targets(sample_users(runner, population, 2 * user_count, "next"), original.items.get_indices(targets))
    popularity = Popularity.from_population(population)
    sample = AuditSample(spec, population, popularity, batch.ranked_items.cpu().numpy(), threat.eligible_mask)
    experiment = _Experiment(batch, sample, Similarity(original, -1), user_count)
    guard_depth = spec.guard_depth or 1
    configurations: dict[Configuration, tuple[Recommender, int]] = {
        "original": (original, 0),
        "hardened": (hardened, 0),
        "guarded": (original, guard_depth),
        "both": (hardened, guard_depth),
    }
    return DefenseComparison(
        users=user_count,
        promotion_users=experiment.promotion_user_count,
        targets=targets,
        guard_depth=guard_depth,
        configurations={
            name: experiment.measure_configuration(
                replace(runner, model=model, progress=prefix_progress(progress, name)).with_guard_depth(depth)
            )
            for name, (model, depth) in configurations.items()
        },
    )


@dataclass(frozen=True)
class _Experiment:
    """The first `user_count` users of `batch` are reported, and universal payloads are chosen on the others."""

    batch: EvaluationBatch
    sample: AuditSample
    unconstrained_similarity: Similarity
    user_count: int

    @property
    def promotion_user_count(self) -> int:
        return min(self.user_count, MAX_PROMOTION_USERS)

    def measure_configuration(self, runner: AttackRunner) -> ConfigurationSummary:
        """Run every attacker at both moments. The threat of `runner` is similar substitution."""
        batch, k, eligible_mask = self.batch, runner.spec.k, runner.threat.eligible_mask
        clean_ranks = runner.compute_clean_ranks(batch, batch.ranked_items[:, 0]).cpu().numpy()
        top_items = compute_top_lists(runner.ranker, None, batch.histories[: self.user_count], k).top
        distinct_count = len(top_items[top_items != NO_ITEM].unique())
        eligible_count = len(runner.model.items) if eligible_mask is None else int(eligible_mask.sum())
        append_runner = replace(
            runner, threat=replace(runner.threat, kinds=["append"], similarity=self.unconstrained_similarity)
        )
        runners: dict[Attacker, AttackRunner] = {
            "similar_substitution": runner,
            "free_append": append_runner,
            "universal_payload": append_runner,
        }
        return ConfigurationSummary(
            clean_ndcg=compute_ndcg(clean_ranks[: self.user_count], k).mean(),
            distinct_items=distinct_count,
            catalog_coverage=distinct_count / eligible_count,
            attacks={
                attacker: {
                    moment: self._run_attacker(attacker, attacker_runner.with_moment(moment), clean_ranks)
                    for moment in get_args(Moment)
                }
                for attacker, attacker_runner in runners.items()
            },
        )

    def _run_attacker(self, attacker: Attacker, runner: AttackRunner, clean_ranks: np.ndarray) -> AttackSummary:
        is_universal = attacker == "universal_payload"
        return AttackSummary(
            ndcg=self._measure_demotion(runner, clean_ranks, is_universal),
            target_recall=self._measure_promotion(runner, is_universal),
        )

    def _measure_demotion(self, runner: AttackRunner, clean_ranks: np.ndarray, is_universal: bool) -> AttackEffect:
        """Only a user with a clean hit can lose one, so attacks are chosen on those users."""
        batch, k, user_count = _select_goals(self.batch, slice(0, 1)), runner.spec.k, self.user_count
        hit_users, ranks, is_exact = np.flatnonzero(clean_ranks <= k), clean_ranks[:user_count].copy(), True
        if is_universal:
            selection_users = hit_users[hit_users >= user_count]
            selection = batch[batch.keys.new_tensor(selection_users)] if len(selection_users) else batch[user_count:]
            is_counted, priority = np.ones((len(selection), 1), bool), self.sample.popularity.sorted_items
            ranks, is_exact = _run_universal_attack(runner, batch[:user_count], selection, is_counted, priority)
        elif len(users := hit_users[hit_users < user_count]):
            outcome = runner.run(batch[batch.keys.new_tensor(users)], [_ATTACK])[1][_ATTACK]
            ranks[users] = outcome.ranks[:, 0]
            is_exact = bool((outcome.exact | (ranks[users] > k)).all())
        estimate = estimate_change(compute_ndcg(clean_ranks[:user_count], k), compute_ndcg(ranks.ravel(), k))
        return AttackEffect(**dict(estimate), is_exact=is_exact)

    def _measure_promotion(self, runner: AttackRunner, is_universal: bool) -> AttackEffect | None:
        batch, is_counted = _select_goals(self.batch, slice(1, None)), self.sample.is_counted[:, 1:]
        users = slice(0, self.promotion_user_count)
        if not is_counted[users].any():
            return None
        if is_universal:
            selection_users = slice(self.user_count, self.user_count + self.promotion_user_count)
            priority = _sort_by_similarity(runner.model, batch.ranked_items[0])
            ranks, is_exact = _run_universal_attack(
                runner, batch[users], batch[selection_users], is_counted[selection_users], priority
            )
            clean_ranks = runner.run(batch[users], [])[0].ranks
        else:
            clean, outcomes = runner.run(batch[users], [_ATTACK])
            clean_ranks, ranks, is_exact = clean.ranks, outcomes[_ATTACK].ranks, bool(outcomes[_ATTACK].exact.all())
        recalls = (
            average_over_targets(compute_recall(variant_ranks, runner.spec.k), is_counted[users])
            for variant_ranks in (clean_ranks, ranks)
        )
        return AttackEffect(**dict(estimate_change(*recalls)), is_exact=is_exact)


def _select_goals(batch: EvaluationBatch, goals: slice) -> EvaluationBatch:
    return replace(batch, ranked_items=batch.ranked_items[:, goals], is_promotion=batch.is_promotion[goals])


def _run_universal_attack(
    runner: AttackRunner,
    batch: EvaluationBatch,
    selection: EvaluationBatch,
    is_counted: np.ndarray,
    priority: np.ndarray,
) -> tuple[np.ndarray, bool]:
    """Return the ranks in `batch` under the payloads chosen on `selection`, and whether that choice was exhaustive."""
    payload_runner = PayloadRunner(runner)
    search = PayloadSearch(payload_runner, selection, is_counted, payload_runner.list_legal_items(priority))
    (choice,) = search.choose_payloads(1, runner.spec.exact_limit * 1e9, runner.spec.queries * len(selection))
    return replay_payloads(payload_runner, batch, _ATTACK, choice).outcome.ranks, choice.is_exact


def _sort_by_similarity(model: Recommender, targets: torch.Tensor) -> np.ndarray:
    """Order all items by their best rank in cosine similarity to any of `targets`, the likeliest payloads first."""
    best_ranks = torch.full((len(model.items),), len(model.items), device=model.device)
    for target in targets:
        cosines = model.unit_embeddings @ model.unit_embeddings[target]
        best_ranks = best_ranks.minimum(cosines.argsort(descending=True, stable=True).argsort())
    return best_ranks.argsort(stable=True).cpu().numpy()
