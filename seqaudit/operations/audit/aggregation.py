"""Aggregates each user's worst case into the report's results, examples and titles."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from seqaudit.attacks.examples import AttackRunResult
from seqaudit.attacks.sampling import POPULARITY_GROUPS, Popularity
from seqaudit.attacks.threat import EDIT_KINDS
from seqaudit.attacks.universal import UniversalRunResult
from seqaudit.core.records import Estimate, Example
from seqaudit.core.specs import Moment, excludes_seen_targets
from seqaudit.core.statistics import average_over_targets, compute_change, estimate_change
from seqaudit.evaluation.population import Population
from seqaudit.evaluation.ranking import compute_ndcg, compute_recall
from seqaudit.models.histories import INSERT, NO_EDIT, SUBSTITUTE
from seqaudit.operations.audit.pairing import UserGains
from seqaudit.operations.audit.result import AttackProfile, LengthBand, Report, Result, TargetGroup
from seqaudit.operations.audit.spec import AuditSpec

_ALL_GOALS = slice(None)
_MAX_INJECTED_ITEMS = 10
MIN_BAND_USERS = 20  # the mean of a smaller band would disclose its users' results


@dataclass(frozen=True)
class AuditSample:
    """The audited users, which are a prefix of `population`, and their goals."""

    spec: AuditSpec
    population: Population
    popularity: Popularity
    ranked_items: np.ndarray  # [users, goals]: the untargeted goal, then the targets
    eligible_mask: Tensor | None = None  # bool [items]

    @cached_property
    def lengths(self) -> np.ndarray:
        return (self.population.ends - self.population.starts - 1)[: len(self.ranked_items)]

    @cached_property
    def is_seen(self) -> np.ndarray:
        """[users, goals]: whether the clean history contains the ranked item."""
        return self.population.find_seen_items(self.ranked_items)

    @cached_property
    def is_counted(self) -> np.ndarray:
        """[users, goals]: whether the user is included in the goal's means. The untargeted goal includes all."""
        is_target = np.arange(self.ranked_items.shape[1]) > 0
        is_skipped = self.is_seen & excludes_seen_targets(self.spec)
        if self.eligible_mask is not None:
            is_skipped |= ~self.eligible_mask.cpu().numpy()[self.ranked_items]
        return ~(is_skipped & is_target)

    def select(self, user_count: int, goal_count: int | None = None) -> "AuditSample":
        """Return the first `user_count` users, with the first `goal_count` goals or with all."""
        return replace(self, ranked_items=self.ranked_items[:user_count, :goal_count])

    def build_results(
        self,
        run_result: AttackRunResult,
        control: bool = False,
        goals: slice = _ALL_GOALS,
        moment: Moment = "immediate",
    ) -> list[Result]:
        return [
            self._build_result(run_result, goal, control, moment) for goal in range(self.ranked_items.shape[1])[goals]
        ]

    def build_target_groups(self, run_result: AttackRunResult) -> list[TargetGroup]:
        targets = self.ranked_items[0, 1:].tolist()
        groups: dict[Any, list[int]] = {"all": [], **{name: [] for name in POPULARITY_GROUPS}}
        for goal, item in enumerate(targets, 1):
            if self.is_counted[:, goal].any():
                groups["all"].append(goal)
                groups[self.popularity.get_group(item)].append(goal)

        def estimate_group_change(metric: Callable[[np.ndarray, int], np.ndarray], goals: list[int]) -> Estimate:
            clean, attacked = (
                average_over_targets(metric(ranks[:, goals], self.spec.k), self.is_counted[:, goals])
                for ranks in (run_result.clean.ranks, run_result.outcome.ranks)
            )
            return estimate_change(clean, attacked)

        return [
            TargetGroup(
                method=run_result.config.method,
                budget=run_result.config.budget,
                group=name,
                targets=run_result.items.get_ids(self.ranked_items[0, goals].tolist()),
                ndcg=estimate_group_change(compute_ndcg, goals),
                recall=estimate_group_change(compute_recall, goals),
            )
            for name, goals in groups.items()
            if goals
        ]

    def build_examples(self, run_result: AttackRunResult, goals: slice) -> list[Example]:
        """Return each goal's examples, sorted by NDCG change and then by rank change. Uncounted users are last."""
        examples, ids = [], run_result.items.ids
        for goal in range(self.ranked_items.shape[1])[goals]:
            before, after = run_result.clean.ranks[:, goal], run_result.outcome.ranks[:, goal]
            ndcg_change = np.abs(compute_ndcg(after, self.spec.k) - compute_ndcg(before, self.spec.k))
            rank_change, is_counted = np.abs(np.log(after / before)), self.is_counted[:, goal]
            order = np.lexsort((-rank_change, -ndcg_change, ~is_counted))
            for user in order[: None if self.spec.examples == "all" else self.spec.examples].tolist():
                history = run_result.items.get_ids(self.population.get_sequence(user)[:-1])
                examples.append(
                    Example(
                        **run_result.build_example(user, goal, history),
                        **self.population.get_time_fields(user),
                        user=self.population.users[user],
                        target=ids[self.ranked_items[user, goal]] if goal else None,
                        next_item=ids[self.ranked_items[user, 0]],
                    )
                )
        return examples

    def _build_result(self, run_result: AttackRunResult, goal: int, control: bool, moment: Moment) -> Result:
        k, users = self.spec.k, np.flatnonzero(self.is_counted[:, goal])
        is_exact = run_result.outcome.exact[users]
        before, after = run_result.clean.ranks[users, goal], run_result.outcome.ranks[users, goal]
        ndcg = compute_ndcg(before, k), compute_ndcg(after, k)
        hit_count, certified_count = int((before <= k).sum()), int(((after <= k) & is_exact).sum())
        target = int(self.ranked_items[0, goal]) if goal else None
        # A demotion of a miss is trivially exact, and would hide that the hits were only searched.
        attacked_users = users if goal or not hit_count else users[before <= k]
        overlap = run_result.outcome.overlap[attacked_users if goal or hit_count else [], goal]
        return Result(
            method=run_result.config.method,
            control=control,
            goal="targeted" if goal else "untargeted",
            target=None if target is None else run_result.items.ids[target],
            popularity=None if target is None else self.popularity.get_group(target),
            budget=run_result.config.budget,
            moment=moment,
            protocol=self.spec.protocol,
            k=k,
            ndcg=_estimate_change(*ndcg),
            recall=_estimate_change(compute_recall(before, k), compute_recall(after, k)),
            exact_share=run_result.outcome.exact[attacked_users].mean() if len(users) else 0,
            clean_hits=hit_count,
            certified_users=None if goal else certified_count,
            certified_share=None if goal or not hit_count else certified_count / hit_count,
            ranked_item_seen=int(self.is_seen[:, goal].sum()),
            counted_users=len(users),
            lost_hits=int(((before <= k) & (after > k)).sum()),
            top_k_replaced=1 - overlap.mean(dtype=float) if len(overlap) else None,
            payload=run_result.get_payload(goal) if isinstance(run_result, UniversalRunResult) else None,
            payload_exact=run_result.choice.is_exact if isinstance(run_result, UniversalRunResult) else None,
            profile=self._build_profile(run_result, goal, users[ndcg[0] != ndcg[1]]),
            by_history_length=self._build_length_bands(users, *ndcg),
        )

    def _build_profile(self, run_result: AttackRunResult, goal: int, changed_users: np.ndarray) -> AttackProfile:
        op, position, item = run_result.outcome.edits[changed_users, goal].transpose(2, 0, 1)
        end_offsets = self.lengths[changed_users, None] - position - (op != INSERT)
        is_injection = op <= SUBSTITUTE
        injects_ranked_item = (is_injection & (item == self.ranked_items[changed_users, goal, None])).any(1)
        injection_counts = Counter(run_result.items.get_ids(item[is_injection].tolist()))
        return AttackProfile(
            users=len(op),
            top_k_overlap=float(run_result.outcome.overlap[changed_users, goal].mean(dtype=float)) if len(op) else None,
            edit_kinds={kind: int((op == code).sum()) for code, kind in enumerate(EDIT_KINDS)},
            positions_from_end={
                str(end_offset): n for end_offset, n in sorted(Counter(end_offsets[op != NO_EDIT].tolist()).items())
            },
            planted_items=dict(injection_counts.most_common(_MAX_INJECTED_ITEMS)),
            target_planted_share=injects_ranked_item.mean() if goal and len(op) else None,
        )

    def _build_length_bands(self, users: np.ndarray, clean: np.ndarray, attacked: np.ndarray) -> list[LengthBand]:
        lengths, bands = self.lengths[users], []
        for start, stop in pairwise(_find_band_edges(lengths)):
            in_band = (start <= lengths) & (lengths < stop)
            means = compute_change(clean[in_band], attacked[in_band])
            bands.append(LengthBand(min_length=start, max_length=stop - 1, users=int(in_band.sum()), ndcg=means))
        return bands


def find_worst_cases(
    sample: AuditSample, run_results: Sequence[AttackRunResult], later_results: Sequence[AttackRunResult] = ()
) -> UserGains:
    """Return the NDCG of each user and goal under the method that is strongest for that pair.

    A target's column comes from `later_results` at each budget where its Recall is higher in those.
    """
    k, attacked = sample.spec.k, {}
    for budget in sorted({run_result.config.budget for run_result in run_results}):
        ranks = np.stack([run_result.outcome.ranks for run_result in run_results if run_result.config.budget == budget])
        attacked[budget] = compute_ndcg(np.column_stack([ranks[..., 0].max(0), ranks[..., 1:].min(0)]), k)
    clean = np.where(sample.is_counted, compute_ndcg(run_results[0].clean.ranks, k), np.nan)
    targets = run_results[0].items.get_ids(sample.ranked_items[0, 1:].tolist())
    later_targets = set()
    for budget, later in find_worst_cases(sample, later_results).attacked.items() if later_results else ():
        hit_counts, later_hit_counts = (((gains > 0) & sample.is_counted).sum(0) for gains in (attacked[budget], later))
        for goal in 1 + np.flatnonzero((later_hit_counts > hit_counts)[1:]):
            attacked[budget][:, goal] = later[:, goal]
            later_targets.add((budget, targets[goal - 1]))
    return UserGains(sample.population.keys[: len(clean)], targets, clean, attacked, frozenset(later_targets))


def _find_band_edges(lengths: np.ndarray) -> list[int]:
    """Return powers of two that split `lengths` into bands of at least MIN_BAND_USERS, or into a single band."""
    if not len(lengths):
        return []
    exponents, user_counts = np.unique_counts(np.log2(lengths).astype(int))
    edges, band_users, remaining_users = [2 ** int(exponents.min())], 0, len(lengths)
    for exponent, user_count in sorted(zip(exponents.tolist(), user_counts.tolist(), strict=True)):
        band_users, remaining_users = band_users + user_count, remaining_users - user_count
        if not remaining_users or min(band_users, remaining_users) >= MIN_BAND_USERS:
            edges.append(2 ** (exponent + 1))
            band_users = 0
    return edges


def _estimate_change(clean: np.ndarray, attacked: np.ndarray) -> Estimate:
    """Return `estimate_change`, or zeros with the widest interval if there are no users."""
    return estimate_change(clean, attacked) if len(clean) else Estimate(clean=0, attacked=0, delta=0, ci95=(-1, 1))


def select_titles(report: Report, titles: Mapping[str, str]) -> dict[str, str]:
    # Sorted, because the order of first occurrence would disclose a history.
    return (
        {item: titles[item] for item in sorted(titles.keys() & set(_iterate_referenced_items(report)))}
        if titles
        else {}
    )


def _iterate_referenced_items(report: Report) -> Iterator[str | None]:
    yield from report.collect_public_items()
    for example in report.examples:
        yield from (example.next_item, *example.sequence, *example.polluted, *example.top_before, *example.top_after)
