"""Measures the guard: its certificate, its cost on clean histories, and the attacks that it does not cover."""

from dataclasses import replace

import numpy as np
import torch

from seqaudit.attacks.batch import AttackConfig
from seqaudit.attacks.examples import AttackRunResult
from seqaudit.attacks.runner import AttackRunner
from seqaudit.attacks.sampling import AUTO_USERS, add_targets
from seqaudit.core.progress import Progress
from seqaudit.core.statistics import estimate_mean, estimate_relative_drop
from seqaudit.core.step_cache import Arrays
from seqaudit.evaluation.batch import EvaluationBatch
from seqaudit.evaluation.guard import compute_certified_ranks
from seqaudit.evaluation.ranking import HIDDEN_RANK, compute_ndcg, compute_recall
from seqaudit.evaluation.screening import find_possible_hits
from seqaudit.models.histories import wrap_unedited
from seqaudit.operations.audit.aggregation import AuditSample
from seqaudit.operations.audit.result import GuardAssessment, RankingQuality, Result, UncoveredAttack
from seqaudit.operations.audit.sharding import create_payload_runner
from seqaudit.operations.audit.surveys import create_unconstrained_runner

_PROPOSED_DEPTH = 1  # assessed if the audit has no guard


def assess_guard(runner: AttackRunner, batch: EvaluationBatch, clean_ranks: np.ndarray) -> GuardAssessment:
    """Compare the model with and without the guard. `clean_ranks` [users] are those of `runner`, for goal 0."""
    k, is_applied = runner.spec.k, runner.spec.guard_depth > 0
    depth = runner.spec.guard_depth or _PROPOSED_DEPTH
    other_ranks = _rank_clean_histories(runner.with_guard_depth(0 if is_applied else depth), batch, clean_ranks <= k)
    unguarded, guarded = (other_ranks, clean_ranks) if is_applied else (clean_ranks, other_ranks)

    def summarize_ranks(ranks: np.ndarray) -> RankingQuality:
        ndcg, recall = (estimate_mean(metric(ranks, k)).summarize() for metric in (compute_ndcg, compute_recall))
        return RankingQuality(ndcg=ndcg, recall=recall)

    ndcg_cost = estimate_relative_drop(compute_ndcg(unguarded, k), compute_ndcg(guarded, k))
    return GuardAssessment(
        depth=depth,
        is_applied=is_applied,
        unguarded=summarize_ranks(unguarded),
        guarded=summarize_ranks(guarded),
        certified=summarize_ranks(compute_certified_ranks(unguarded, depth)),
        ndcg_cost=ndcg_cost.summarize() if ndcg_cost else None,
    )


def _rank_clean_histories(runner: AttackRunner, batch: EvaluationBatch, is_hit: np.ndarray) -> np.ndarray:
    """Return [users]: the clean ranks of goal 0. A rank above k is an upper bound.

    If `runner` has a guard, `is_hit` [users] must be True for every unguarded hit.
    """
    k, depth, stage = runner.spec.k, runner.spec.guard_depth, "assessing the guard"
    payload_runner, ranker = create_payload_runner(runner), replace(runner.ranker, max_exact_rank=k)

    def rank_users(users: EvaluationBatch, is_known_hit: np.ndarray) -> np.ndarray:
        edited, items = wrap_unedited(users.histories), users.ranked_items[:, 0]
        is_needed = torch.tensor(is_known_hit | (users.sampled_items is not None), device=items.device)
        # A guarded hit is a hit in at least one ranking, and `is_known_hit` covers that of the whole history.
        for drop_count in range(1, depth + 1) if depth else [0]:
            is_open = ~is_needed
            is_needed[is_open] = find_possible_hits(ranker, edited[is_open], items[is_open], k, drop_count)
        ranks = torch.full_like(items, HIDDEN_RANK)
        ranks[is_needed] = ranker.rank(None, edited[is_needed], items[is_needed, None], users.sampled_items).ranks[:, 0]
        return ranks.cpu().numpy()

    @torch.no_grad()
    def rank_range(rows: slice, progress: Progress) -> Arrays:
        ranks, user_count = [], rows.stop - rows.start
        for start in range(0, user_count, AUTO_USERS):
            progress(stage, start, user_count)
            chunk = slice(start, start + AUTO_USERS)
            ranks.append(rank_users(batch[rows][chunk], is_hit[rows][chunk]))
        return {"ranks": np.concatenate(ranks)}

    flops = payload_runner.estimate_pass_flops(batch, 1, 1)
    shards = payload_runner.map_range(stage, len(batch), flops, rank_range, runner.progress)
    return np.concatenate([shard["ranks"] for shard in shards])


def measure_uncovered_attacks(
    runner: AttackRunner, batch: EvaluationBatch, sample: AuditSample
) -> dict[UncoveredAttack, Result]:
    """Demote with each attack that the certificate excludes, on the first AUTO_USERS users."""
    append_runner = create_unconstrained_runner(runner, "append")
    attacks: dict[UncoveredAttack, tuple[AttackRunner, int, str]] = {
        "more_appends": (append_runner, runner.spec.guard_depth + 1, "appending past the guard"),
        "substitution": (create_unconstrained_runner(runner, "substitute"), 1, "substituting a free item"),
        "later_action": (append_runner.with_moment("later"), 1, "demoting one action later"),
    }
    batch, sample, results = add_targets(batch[:AUTO_USERS], []), sample.select(AUTO_USERS, 1), {}
    for name, (attack_runner, budget, stage) in attacks.items():
        config = AttackConfig("auto", budget)
        clean, outcomes = attack_runner.run(batch, [config], stage)
        run_result = AttackRunResult(runner.model.items, config, clean, outcomes[config])
        [results[name]] = sample.build_results(run_result, moment=attack_runner.threat.moment)
    return results
