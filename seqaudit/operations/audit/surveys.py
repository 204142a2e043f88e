"""Auxiliary attacks of an audit: the catalog survey for promotable items, and the wider threat models."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.batch import AttackBatch, AttackConfig
from seqaudit.attacks.examples import AttackRunResult
from seqaudit.attacks.methods.exact import get_encode_chunk_size
from seqaudit.attacks.reach import count_users_by_item
from seqaudit.attacks.runner import AttackRunner, merge_outcomes
from seqaudit.attacks.sampling import add_targets, format_stage, list_moment_runners
from seqaudit.attacks.similarity import Similarity
from seqaudit.core.specs import EditKind, excludes_seen_targets
from seqaudit.evaluation.batch import EvaluationBatch
from seqaudit.evaluation.ranking import gather_sampled_scores, mask_columns, select_top_k
from seqaudit.models.chunking import scale_chunk_size
from seqaudit.models.histories import EditedHistories, pad_histories, wrap_unedited
from seqaudit.operations.audit.aggregation import AuditSample, find_worst_cases
from seqaudit.operations.audit.pairing import summarize_worst_cases
from seqaudit.operations.audit.result import WiderThreats

PROMOTABLE_ITEM_COUNT = 15
WIDER_THREAT_USER_COUNT = 300
_APPEND_EXACT_SHARE = 1 / 8  # of exact_limit, so that the free append costs less than the main attack
_FILTER_EXACT_SHARE = 1 / 32  # each certified user repeats the main attack's full enumeration
_APPEND_CONFIG = AttackConfig("auto", 1)
_APPEND_CHUNK_USERS = 100  # a search with no similarity rule holds scores for each user, goal and item


def find_most_promotable(runner: AttackRunner, evaluation_batch: EvaluationBatch) -> list[int]:
    """Return the items to audit as targets. If exact is too expensive, only the newest item is edited."""
    all_sites = (
        runner.resolve_method(AttackConfig("exact" if runner.spec.method == "exact" else "auto", 1), evaluation_batch)
        == "exact"
    )
    count_items = partial(_count_new_hits, all_sites)
    gains = torch.stack(
        [
            moment_runner.survey_catalog(
                evaluation_batch, format_stage("surveying the catalogue", moment_runner), count_items, all_sites
            )
            for moment_runner in list_moment_runners(runner)
        ]
    ).amax(0)
    if excludes_seen_targets(runner.spec):
        user_counts = len(evaluation_batch) - count_users_by_item(evaluation_batch.histories, len(gains)).to(
            gains.device
        )
        gains = gains.double() / user_counts.clamp(min=1)
    items, eligible_mask = gains.argsort(descending=True, stable=True), runner.threat.eligible_mask
    if eligible_mask is not None:
        items = items[eligible_mask.to(items.device)[items]]
    return items[:PROMOTABLE_ITEM_COUNT].tolist()


def _count_new_hits(all_sites: bool, batch: AttackBatch) -> Tensor:
    """Return [items]: the number of counted users for whom one edit turns the item from a miss into a hit."""
    clean_hits = torch.zeros(
        len(batch.evaluation_batch), len(batch.model.items), dtype=torch.bool, device=batch.model.device
    )
    _mark_hits(clean_hits, batch, wrap_unedited(batch.evaluation_batch.histories), batch.clean.states)
    attacked_hits, edit_space = clean_hits.clone(), batch.edit_space
    first_sites = torch.zeros_like(batch.users) if all_sites else edit_space.newest_sites
    for edited in edit_space.enumerate_attacks(
        batch.users, first_sites, torch.full_like(first_sites, edit_space.site_count), 1, get_encode_chunk_size(batch)
    ):
        _mark_hits(attacked_hits, batch, edited, batch.encode(edited))
    if excludes_seen_targets(batch.spec):
        attacked_hits.scatter_(1, pad_histories(batch.evaluation_batch.histories), False)
    return (attacked_hits & ~clean_hits).sum(0)


def _mark_hits(hits: Tensor, batch: AttackBatch, edited: EditedHistories, states: Tensor) -> None:
    """Set `hits` [users, items] for each item that any history in `edited` ranks within the top k.

    The sampled protocol has no list of all items to interleave, so it uses the unguarded ranking.
    """
    ranker, k, sampled_items = batch.ranker, batch.spec.k, batch.evaluation_batch.sampled_items
    if ranker.guard_depth and sampled_items is None:
        result = ranker.rank_top_items(states, edited, k)
        is_hit = result.ranks <= k
        hits[edited.user_indices[:, None].expand_as(is_hit)[is_hit], result.top[is_hit]] = True
        return
    for rows, scores in ranker.score_chunks(states):
        user_indices = edited.user_indices[rows]
        if ranker.serving_filter:
            mask_columns(scores, ranker.get_excluded_items(edited[rows]))
        if sampled_items is None:
            top_scores, items = select_top_k(mask_columns(scores, ranker.get_excluded_items(edited[rows])), k)
            is_candidate = top_scores > -torch.inf
            hits[user_indices[:, None].expand_as(items)[is_candidate], items[is_candidate]] = True
        else:
            scores -= select_top_k(gather_sampled_scores(scores, sampled_items[user_indices]), k)[0][:, -1:]
            users, counts = user_indices.unique_consecutive(return_counts=True)
            hits[users] |= torch.stack([user_scores.amax(0) for user_scores in scores.split(counts.tolist())]) >= 0


def create_unconstrained_runner(runner: AttackRunner, kind: EditKind) -> AttackRunner:
    """Return a runner for edits of `kind` with no similarity rule, and a smaller exact_limit."""
    return replace(
        runner,
        spec=runner.spec.model_copy(update={"exact_limit": runner.spec.exact_limit * _APPEND_EXACT_SHARE}),
        threat=replace(runner.threat, kinds=[kind], similarity=Similarity(runner.model, -1)),
    )


def attack_certified_users(
    runner: AttackRunner, evaluation_batch: EvaluationBatch, main_result: AttackRunResult
) -> WiderThreats:
    """Count the certified users who lose their hit to a wider threat. `add_free_append` sets the other fields."""
    k, model = runner.spec.k, runner.model
    certified_users = np.flatnonzero((main_result.outcome.ranks[:, 0] <= k) & main_result.outcome.exact)[
        :WIDER_THREAT_USER_COUNT
    ]
    certified_batch = add_targets(evaluation_batch[torch.as_tensor(certified_users, device=model.device)], [])

    def count_demoted_users(threat_runner: AttackRunner, config: AttackConfig) -> int:
        if not len(certified_batch):
            return 0
        # A next item that serving_filter hides on the clean history does not count as demoted.
        before, after = threat_runner.run(certified_batch, [config], "testing certified users")
        return int(((before.ranks <= k) & (after[config].ranks > k)).sum())

    filter_fields = {
        "serving_filter": True,
        "keep_seen": False,
        "exact_limit": runner.spec.exact_limit * _FILTER_EXACT_SHARE,
    }
    filter_runner = replace(runner, spec=runner.spec.model_copy(update=filter_fields))
    append_runner = create_unconstrained_runner(runner, "append")
    return WiderThreats(
        users=0,
        free_append=[],
        certified_users=len(certified_batch),
        certified_robbed_by_free_append=count_demoted_users(append_runner, _APPEND_CONFIG),
        certified_robbed_by_serving_filter=count_demoted_users(filter_runner, main_result.config),
    )


def add_free_append(
    wider_threats: WiderThreats, runner: AttackRunner, evaluation_batch: EvaluationBatch, sample: AuditSample
) -> WiderThreats:
    """Return `wider_threats` with the results of one freely chosen appended item, for every goal."""
    model, config, append_runner = runner.model, _APPEND_CONFIG, create_unconstrained_runner(runner, "append")
    append_batch, append_sample = evaluation_batch[:WIDER_THREAT_USER_COUNT], sample.select(WIDER_THREAT_USER_COUNT)

    def append_free_item(moment_runner: AttackRunner) -> AttackRunResult:
        plan = {config: moment_runner.resolve_method(config, append_batch)}
        stage = format_stage("appending a free item", moment_runner)
        chunks = torch.arange(len(append_batch), device=model.device).split(
            scale_chunk_size(_APPEND_CHUNK_USERS, model.device)
        )
        clean, outcomes = merge_outcomes(
            [(users, moment_runner.attack(append_batch[users], plan, stage)) for users in chunks]
        )
        return AttackRunResult(model.items, config, clean, outcomes[config])

    append_result, *later_results = map(append_free_item, list_moment_runners(append_runner))
    append_gains = find_worst_cases(append_sample, [append_result], later_results)
    fields = {
        "users": len(append_batch),
        "free_append": append_sample.build_results(append_result),
        "later_free_append": [
            result for later in later_results for result in append_sample.build_results(later, moment="later")[1:]
        ],
        "append_worst_case": summarize_worst_cases(append_gains, [config.method])[0],
    }
    return wider_threats.model_copy(update=fields)
