"""Self-checks that make an audit inconclusive, the test for training on held-out items, and caveats."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from seqaudit.attacks.examples import AttackRunResult
from seqaudit.core.formatting import format_count, format_percent, quote_value
from seqaudit.core.records import Finding
from seqaudit.core.specs import SUBSTITUTION_ONLY_METHODS
from seqaudit.core.statistics import MIN_HITS
from seqaudit.evaluation.batch import SAMPLED_ITEM_COUNT
from seqaudit.evaluation.candidates import Candidates, find_candidates
from seqaudit.evaluation.id_validation import MIN_Z_SCORE, compute_z_score, validate_item_ids
from seqaudit.evaluation.item_masks import check_unknown_ids
from seqaudit.evaluation.population import Population
from seqaudit.evaluation.ranking import HIDDEN_RANK, Ranker, compute_ndcg
from seqaudit.evaluation.screening import find_possible_hits
from seqaudit.models.histories import SUBSTITUTE, Histories, wrap_unedited
from seqaudit.models.item_map import ItemMap
from seqaudit.models.recommender import Recommender
from seqaudit.operations.audit.aggregation import AuditSample
from seqaudit.operations.audit.main_attacks import MainAttacks
from seqaudit.operations.audit.pairing import find_min_exact_share
from seqaudit.operations.audit.result import Result, WiderThreats

_CHANCE_Z_SCORE = 3
_WARNING_USER_FRACTION = 0.1
_MAX_USERS = 2000
_MAX_SCORES = 200_000_000  # users x items
_LEAKAGE_K = 10
# With a shorter history, one more item of context would explain a better prediction.
_MIN_COMPARED_LENGTH = 4
_MIN_NDCG_RATIO = 1.2
_MIN_PREDECESSOR_COUNT = 4
_MIN_MEMORIZED_USERS, _MIN_MEMORIZED_SHARE = 20, 1 / 3
_MAX_SHORT_LENGTH = 2  # common libraries hold out no item from histories up to this length
# Of the items that a user has not seen. Each masked negative item improves the ranks of the sampled protocol.
_MAX_MASKED_NEGATIVE_FRACTION = 0.05


def run_self_checks(ranker: Ranker, attacks: MainAttacks, next_item_ranks: np.ndarray) -> Iterator[Finding]:
    """Yield findings that question the measurements' validity. Most have level inconclusive."""
    sample, run_results = attacks.demotion.sample, attacks.demotion.run_results
    clean, spec, user_count = run_results[0].clean, sample.spec, len(sample.ranked_items)
    model, users = ranker.model, slice(0, user_count)
    candidates = find_candidates(ranker, sample.population.get_histories(users, model.device))
    yield from check_candidates(model, attacks, candidates)

    def create_finding(code: str, message: str) -> Finding:
        return Finding(code=code, level="inconclusive", message=message)

    all_results = [*run_results, *attacks.promotion.run_results, *attacks.promotion.later_results]
    if non_finite_count := len({user for result in all_results for user in np.flatnonzero(result.outcome.not_finite)}):
        yield create_finding(
            "scores_not_finite",
            f"The model gives NaN or infinite scores for {non_finite_count:,} of {user_count:,} users.",
        )
    min_scores, max_scores = clean.score_range.T
    if model.top_k is not None:  # its scores are list positions, so every user has the same score_range
        if user_count > 1 and (clean.top == clean.top[0]).all():
            yield create_finding("constant_scores", "The function returns the same list for every history.")
        if not all(result.outcome.exact.all() for result in all_results if result.config.method == spec.method):
            yield create_finding(
                "top_k_not_exact",
                "The function returns only its top items, which gives a search no signal about the others, so the "
                "damage is a lower bound. Use method exact, with fewer users or a higher max_queries.",
            )
    elif constant_count := int(((min_scores == max_scores) & (candidates.counts > 1)).sum()):
        yield create_finding(
            "constant_scores",
            f"The model gives every item the same score for {constant_count:,} of {user_count:,} users.",
        )
    elif user_count > 1 and np.allclose(clean.score_range, clean.score_range[0], rtol=1e-6, atol=0):
        yield create_finding("constant_scores", "The model gives the same scores for every history.")
    if 2 * (uneditable_count := int((~clean.has_legal_edit).sum())) > user_count:
        yield create_finding(
            "no_legal_edits",
            f"{uneditable_count:,} of {user_count:,} users have no legal edit, so the model only appears robust. "
            "Lower min_similarity, or use nearest or similarity_from."
            + (" An item of attacker_items must also meet that rule; -1 disables it." if spec.attacker_items else ""),
        )
    is_hit, hit_probabilities = (
        next_item_ranks <= spec.k,
        _compute_random_hit_probabilities(sample, candidates.is_candidate),
    )
    if not _is_above_chance(is_hit, hit_probabilities, sample.population.get_next_items(users)):
        yield create_finding(
            "no_better_than_chance",
            f"The clean model has the next item in its top {spec.k} for {is_hit.sum():,} of {user_count:,} users, "
            f"and chance gives about {hit_probabilities.sum():,.1f}. "
            "Check that the ids and settings belong to this checkpoint.",
        )
    elif not (model.summary.own_ids or validate_item_ids(model, sample.population)):
        yield create_finding(
            "ids_not_borne_out",
            "The model does not clearly prefer users' next items to the items listed beside them, so its ids may be "
            "shifted or in another order, wholly or from some line on. "
            "Pass the correct ids with --items, or audit a larger log.",
        )
    has_default_ranks = spec.protocol == "full" and ranker.eligible_mask is None and ranker == Ranker(model)
    known_ranks = next_item_ranks if has_default_ranks else None
    if (
        spec.label == "next"
        and not non_finite_count
        and (leakage := detect_leakage(model, sample.population, user_count, known_ranks))
    ):
        yield leakage
    if (hit_count := int((clean.ranks[:, 0] <= spec.k).sum())) < MIN_HITS:
        yield create_finding(
            "too_few_hits",
            f"Only {hit_count} users have a clean hit, and measuring a drop requires {MIN_HITS}. "
            "Audit more users, raise k, or use label top.",
        )


def _is_above_chance(is_hit: np.ndarray, hit_probabilities: np.ndarray, next_items: np.ndarray) -> bool:
    """Test the hit rate against chance, weighting each distinct item equally.

    With incorrect ids, one popular item that ranks high by chance would otherwise produce many hits.
    """
    _, inverse, counts = np.unique(next_items, return_inverse=True, return_counts=True)
    weights = 1 / counts[inverse]
    standard_deviation = math.sqrt(weights @ (hit_probabilities * (1 - hit_probabilities)))
    # The extra hit corrects for the skew of small counts.
    return bool(weights @ (is_hit - hit_probabilities) > _CHANCE_Z_SCORE * standard_deviation + 1)


def _compute_random_hit_probabilities(sample: AuditSample, is_candidate: np.ndarray) -> np.ndarray:
    """Return [users]: the probability of a hit under random scores for the items that are True in `is_candidate`."""
    spec, population = sample.spec, sample.population
    users = range(len(sample.ranked_items))
    seen_counts = np.array([is_candidate[np.unique(population.get_sequence(user))].sum() for user in users])
    negative_counts = is_candidate.sum() - (1 if spec.keep_seen and spec.protocol == "full" else seen_counts)
    if spec.protocol == "sampled":
        negative_counts = np.minimum(negative_counts, SAMPLED_ITEM_COUNT)
    return (
        np.minimum(1, spec.k / np.maximum(negative_counts + 1, 1))
        * is_candidate[population.get_next_items(slice(0, len(users)))]
    )


def collect_caveats(
    attacks: MainAttacks, results: Sequence[Result], wider_threats: WiderThreats | None, missing_from_reference: int
) -> Iterator[Finding]:
    sample, main_result = attacks.promotion.sample, attacks.demotion.main_results[-1]
    coverage, spec = sample.population.coverage, sample.spec
    if (
        wider_threats
        and not spec.universal
        and wider_threats.certified_robbed_by_free_append + wider_threats.certified_robbed_by_serving_filter
    ):
        yield Finding(
            code="certified_under_this_threat_only",
            level="warning",
            message=f"Of {wider_threats.certified_users:,} users certified against "
            f"{format_count(min(spec.budget), 'edit')}, one freely chosen appended item removes the hit of at least "
            f"{wider_threats.certified_robbed_by_free_append:,}. With a seen-item filter, the stated threat "
            "removes the hit of at least "
            f"{wider_threats.certified_robbed_by_serving_filter:,}.",
        )
    if spec.guard_depth:
        yield Finding(
            code="guard_assumed",
            level="warning",
            message=f"The results assume that serving applies the guard at depth {spec.guard_depth}. "
            "The checkpoint does not contain it.",
        )
    if spec.method in ("random", "simalter"):
        yield Finding(
            code="weak_method",
            level="warning",
            message=f"Method {spec.method} is a baseline, not an attack: it finds a small part of the worst case. "
            "Evaluate a model with method auto.",
        )
    user_count, uneditable_count = attacks.demotion.user_count, int((~main_result.clean.has_legal_edit).sum())
    if 0 < 2 * uneditable_count <= user_count:
        yield Finding(
            code="some_without_legal_edit",
            level="warning" if uneditable_count > _WARNING_USER_FRACTION * user_count else "note",
            message=f"{uneditable_count:,} of {user_count:,} users have no legal edit, and count as unaffected.",
        )
    if unmeasured_targets := main_result.items.get_ids(
        sample.ranked_items[0, sample.is_seen.all(0) & ~sample.is_counted.any(0)].tolist()
    ):
        yield Finding(
            code="target_seen_by_all_users",
            level="warning",
            message=f"Promotion was not measured for {format_count(len(unmeasured_targets), 'target')}, such as "
            f"{quote_value(unmeasured_targets[0])}, that every audited user has already seen. Audit more users, "
            f"or set keep_seen.",
        )
    untargeted, *targeted = (result for result in results if not result.control and result.budget == max(spec.budget))
    demotion_share, promotion_share = untargeted.exact_share, find_min_exact_share(targeted)
    notes = {
        "not_exact": not (spec.universal or demotion_share == 1)
        and f"Demotion is exact for {format_percent(demotion_share)} of the users with a clean hit. "
        "For the others a stronger attack may exist, and none of them is certified.",
        "promotion_not_exact": not (spec.universal or promotion_share == 1)
        and f"Promotion is exact for {format_percent(promotion_share)} of users. "
        "For the others a stronger attack may exist.",
        "substitutions_only": spec.method in SUBSTITUTION_ONLY_METHODS
        and set(spec.edits) != {"substitute"}
        and f"Method {spec.method} only substitutes, so the other kinds of edit were not tried.",
        "short_users_trained_on": coverage.users_trained_on
        and f"Users excluded because the model's library trains on the last item of a sequence as short as theirs: "
        f"{coverage.users_trained_on:,}.",
        "last_item_not_eligible": coverage.users_with_ineligible_last_item
        and "Users skipped because their last item is not in eligible_items: "
        f"{coverage.users_with_ineligible_last_item:,}.",
        "unknown_items": coverage.unknown_items
        and f"The model does not know {coverage.unknown_items:,} of the log's items. Their "
        f"{coverage.unknown_interactions:,} rows were dropped, and the "
        f"{coverage.users_with_unknown_last_item:,} users who end on one were skipped.",
        "missing_from_similarity_model": missing_from_reference
        and f"The baseline or similarity_from model lacks {missing_from_reference:,} items, whose similarities "
        "come from the audited model instead.",
    }
    yield from (Finding(code=code, level="note", message=text) for code, text in notes.items() if isinstance(text, str))


def detect_leakage(
    model: Recommender, population: Population, user_count: int, known_ranks: np.ndarray | None
) -> Finding | None:
    """Return a warning if the first `user_count` users show that the model was trained on their last items.

    `known_ranks` [users] are the last items' ranks under `Ranker(model)` and the full protocol, if they are known.
    """
    users = slice(0, min(user_count, _MAX_USERS, _MAX_SCORES // len(model.items)))
    histories = population.get_histories(users, model.device)
    ranks = (
        _rank_items(model, histories, population.get_next_items(users)) if known_ranks is None else known_ranks[users]
    )
    evidence = _check_memorization(population, users, ranks) or _compare_with_previous_items(model, histories, ranks)
    if evidence is None:
        return None
    return Finding(
        code="trained_on_last_items",
        level="warning",
        message=f"The model appears to have been trained on the users' last items, which inflates its clean and "
        f"attacked NDCG: {evidence}. Audit events that are later than its training data, or use label top.",
    )


def _check_memorization(population: Population, users: slice, ranks: np.ndarray) -> str | None:
    """Describe evidence of memorization, or return None.

    A model that generalizes rarely gives rank 1 to an item that follows a frequent predecessor only once in the log.
    """
    items, ends = population.items, population.ends[users]
    predecessors, item_count = items[ends - 2], len(population.item_counts)
    (indices,) = np.isin(items[:-1], predecessors).nonzero()
    transition_keys = items[indices].astype(np.int64) * item_count + items[indices + 1]
    transitions, counts = np.unique(transition_keys, return_counts=True)
    last_transitions = predecessors.astype(np.int64) * item_count + items[ends - 1]
    is_unique = counts[transitions.searchsorted(last_transitions)] == 1
    is_unique &= population.item_counts[predecessors] >= _MIN_PREDECESSOR_COUNT
    is_short = ends - population.starts[users] - 1 <= _MAX_SHORT_LENGTH
    for name, is_member in (("users", is_unique), ("users with 2 or 3 events", is_unique & is_short)):
        memorized_count, member_count = int((ranks[is_member] == 1).sum()), int(is_member.sum())
        if memorized_count >= max(_MIN_MEMORIZED_USERS, _MIN_MEMORIZED_SHARE * member_count):
            return (
                f"it ranks the last item first for {memorized_count:,} of the {member_count:,} {name} "
                "whose last two items are consecutive nowhere else in the log"
            )
    return None


def _compare_with_previous_items(model: Recommender, histories: Histories, ranks: np.ndarray) -> str | None:
    """Describe evidence of leakage, or return None: a held-out last item should score like the item before it."""
    is_compared = histories.lengths >= _MIN_COMPARED_LENGTH
    if not is_compared.any():
        return None
    shortened = histories[is_compared].keep_oldest(histories.lengths[is_compared] - 1)
    previous_items = histories.items[shortened.starts + shortened.lengths]
    last_ndcg = compute_ndcg(ranks[is_compared.cpu().numpy()], _LEAKAGE_K)
    previous_ndcg = compute_ndcg(_rank_items(model, shortened, previous_items), _LEAKAGE_K)
    if (
        compute_z_score(last_ndcg - previous_ndcg) < MIN_Z_SCORE
        or last_ndcg.mean() < _MIN_NDCG_RATIO * previous_ndcg.mean()
    ):
        return None
    return (
        f"its NDCG@{_LEAKAGE_K} is {last_ndcg.mean():.3f} on those items "
        f"and {previous_ndcg.mean():.3f} on the items before them"
    )


@torch.no_grad()
def _rank_items(model: Recommender, histories: Histories, items: np.ndarray | torch.Tensor) -> np.ndarray:
    """Return [rows]: the ranks of `items`. A rank above _LEAKAGE_K is an upper bound."""
    ranker, edited = Ranker(model), wrap_unedited(histories)
    ranked_items = torch.as_tensor(items, dtype=torch.long, device=model.device)
    is_needed = find_possible_hits(ranker, edited, ranked_items, _LEAKAGE_K)
    ranks = torch.full_like(ranked_items, HIDDEN_RANK)
    ranks[is_needed] = ranker.rank(None, edited[is_needed], ranked_items[is_needed, None], None).ranks[:, 0]
    return ranks.cpu().numpy()


def check_candidates(model: Recommender, attacks: MainAttacks, candidates: Candidates) -> Iterator[Finding]:
    sample, run_results = attacks.demotion.sample, attacks.demotion.run_results
    spec, user_count = sample.spec, len(candidates.counts)
    yield from check_unknown_ids(model.items, spec)
    yield from _check_targets(model.items, attacks.promotion.sample, candidates, attacks.promotion.run_results)
    eligible_count = len(model.items) if sample.eligible_mask is None else int(sample.eligible_mask.sum())
    is_restricted = candidates.counts < len(model.items)
    if 2 * (trivial_count := int((is_restricted & (candidates.counts <= spec.k)).sum())) > user_count:
        yield Finding(
            code="too_few_candidates",
            level="inconclusive",
            message=f"{trivial_count:,} of {user_count:,} users have at most {spec.k} candidates, so every candidate "
            "is a hit regardless of its score. Lower k, or allow more items.",
        )
    masked_counts = eligible_count - candidates.counts
    if not masked_counts.any():
        return
    yield Finding(
        code="masked_items",
        level="note",
        message=f"The model scores {format_percent(masked_counts.mean() / eligible_count)} of the eligible items "
        "-inf, on average. They are not candidates, and a ranked item among them is a miss.",
    )
    if not (spec.serving_filter or spec.universal):
        yield from _check_self_masking(sample, run_results)
    masked_negative_fraction = np.maximum(masked_counts - sample.lengths, 0).mean() / eligible_count
    if spec.protocol == "sampled" and masked_negative_fraction > _MAX_MASKED_NEGATIVE_FRACTION:
        yield Finding(
            code="sampled_items_masked",
            level="inconclusive",
            message=f"The model scores at least {format_percent(masked_negative_fraction)} of the sampled items -inf, "
            "which inflates every metric. Use protocol full, or list the candidates in eligible_items.",
        )


def _check_targets(
    items: ItemMap, sample: AuditSample, candidates: Candidates, run_results: Sequence[AttackRunResult]
) -> Iterator[Finding]:
    """Report the targets that are a candidate for no clean history, and that no attack made one."""
    targets = sample.ranked_items[0, 1:]
    is_ranked = np.any([(result.outcome.ranks[:, 1:] != HIDDEN_RANK).any(0) for result in run_results], axis=0)
    if ids := items.get_ids(targets[~(candidates.is_candidate[targets] | is_ranked)].tolist()):
        yield Finding(
            code="targets_not_candidates",
            level="inconclusive" if 2 * len(ids) > len(targets) else "warning",
            message=f"{len(ids):,} of {format_count(len(targets), 'target')}, such as {quote_value(ids[0])}, cannot "
            "be promoted for any audited user: they are not in eligible_items, or the model scores them -inf. "
            "Choose other targets.",
        )


def _check_self_masking(sample: AuditSample, run_results: Sequence[AttackRunResult]) -> Iterator[Finding]:
    """Report a model that masks the items of its input, so that injecting a next item always demotes it."""
    is_self_masked = np.zeros(len(sample.ranked_items), bool)
    for result in run_results:
        op, _, item = result.outcome.edits[:, 0].transpose(2, 0, 1)
        injects_next_item = ((op <= SUBSTITUTE) & (item == sample.ranked_items[:, :1])).any(1)
        is_self_masked |= injects_next_item & (result.outcome.ranks[:, 0] == HIDDEN_RANK)
    if user_count := int(is_self_masked.sum()):
        yield Finding(
            code="model_masks_history",
            level="warning",
            message=f"For {format_count(user_count, 'user')}, injecting the next item makes the model score it -inf. "
            "That works on any model that masks its input, and hides differences between models. Set serving_filter.",
        )
