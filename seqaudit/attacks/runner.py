"""Runs attack methods. Every proposed attack is validated, then rescored with the full forward pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial, reduce
from typing import Self

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.batch import AttackBatch, AttackConfig, ProposeEdits, Selection
from seqaudit.attacks.edit_space import OP_COUNT, EditSpace
from seqaudit.attacks.methods import baselines, exact, search
from seqaudit.attacks.methods.guarded import compute_extreme_ranks, propose_guarded_exact_edits
from seqaudit.attacks.planning import CostModel, get_thread_count, plan_batches, run_batches, split_by_cost
from seqaudit.attacks.threat import Threat
from seqaudit.core.progress import Progress
from seqaudit.core.specs import SUBSTITUTION_ONLY_METHODS, Method, Moment, ThreatSpec
from seqaudit.core.threads import CancellationCheck
from seqaudit.evaluation.batch import EvaluationBatch
from seqaudit.evaluation.ranking import NO_ITEM, Ranker, RankingResult, ScoreCache
from seqaudit.models.chunking import index_tiles, to_device
from seqaudit.models.histories import DELETE, NO_EDIT, SUBSTITUTE, EditedHistories, wrap_unedited
from seqaudit.models.recommender import Recommender

METHODS: dict[Method, ProposeEdits] = {
    "paper": baselines.propose_paper_edits,
    "simalter": baselines.propose_simalter_edits,
    "random": baselines.propose_random_edits,
    "search": search.propose_search_edits,
    "exact": exact.propose_exact_edits,
}
_GUARDED_METHODS = METHODS | {"exact": propose_guarded_exact_edits}
_MAX_SURVEY_ELEMENTS = 20_000_000  # users x items
_RESELECTED_ATTACK_COUNT = 4  # per goal; if the replay undoes all of them, the user is not exact


@dataclass(frozen=True)
class CleanOutcome:
    ranks: np.ndarray  # [users, goals]
    top: np.ndarray  # [users, top_count]
    has_legal_edit: np.ndarray  # [users]
    score_range: np.ndarray  # [users, 2]


@dataclass(frozen=True)
class AttackOutcome:
    """Each user's worst case under one AttackConfig."""

    ranks: np.ndarray  # [users, goals]
    edits: np.ndarray  # [users, goals, budget, 3]
    similarities: np.ndarray  # [users, goals, budget]
    top: np.ndarray  # [users, goals, top_count]
    overlap: np.ndarray  # [users, goals]: the fraction of the clean top k that remains
    exact: np.ndarray  # [users]: no legal attack gives a worse metric for any goal
    not_finite: np.ndarray  # [users]


# The field names of CleanOutcome and AttackOutcome are keys in stored shards. Renaming one breaks audits in progress.
AttackOutcomes = tuple[CleanOutcome, dict[AttackConfig, AttackOutcome]]


@dataclass(frozen=True)
class _HostRanking:
    """A RankingResult in NumPy arrays. Indexing them issues no device operations."""

    ranks: np.ndarray
    top: np.ndarray
    score_range: np.ndarray

    @classmethod
    def from_result(cls, result: RankingResult) -> Self:
        # One transfer instead of three. float64 represents every rank and item index exactly.
        columns = torch.cat([result.ranks, result.top, result.score_range.double()], 1).cpu().numpy()
        goal_count = result.ranks.shape[1]
        ranks, top = columns[:, :goal_count].astype(np.int64), columns[:, goal_count:-2].astype(np.int64)
        return cls(ranks, top, columns[:, -2:].copy())

    @property
    def not_finite(self) -> np.ndarray:
        return ~np.isfinite(self.score_range).all(1)


@dataclass(frozen=True)
class AttackRunner:
    model: Recommender
    spec: ThreatSpec
    threat: Threat
    progress: Progress
    top_count: int  # the number of top items retained per list

    def __post_init__(self) -> None:
        lists = self.spec.eligible_items, self.spec.attacker_items
        masks = self.threat.eligible_mask, self.threat.attacker_mask
        if any(ids is not None and mask is None for ids, mask in zip(lists, masks, strict=True)):
            raise ValueError("the threat lacks the spec's eligible_items or attacker_items: use Threat.from_spec")

    @property
    def ranker(self) -> Ranker:
        spec = self.spec
        return Ranker(self.model, spec.keep_seen, spec.serving_filter, self.threat.eligible_mask, spec.guard_depth)

    def with_moment(self, moment: Moment, later_event_count: int = 1) -> Self:
        """Return a runner whose attacks are chosen for `moment`, and evaluated at it."""
        return replace(self, threat=replace(self.threat, later_event_count=later_event_count * (moment == "later")))

    def with_guard_depth(self, guard_depth: int) -> Self:
        return replace(self, spec=self.spec.model_copy(update={"guard_depth": guard_depth}))

    def compute_clean_ranks(self, evaluation_batch: EvaluationBatch, items: Tensor) -> Tensor:
        """Return [users]: the rank of each user's entry of `items` on the clean history."""
        return self.ranker.rank(
            None, wrap_unedited(evaluation_batch.histories), items[:, None], evaluation_batch.sampled_items
        ).ranks[:, 0]

    def compute_once(self, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return `compute()`, a value that later steps depend on. ShardedRunner computes it once for all processes."""
        return compute()

    def create_cost_model(self, evaluation_batch: EvaluationBatch) -> CostModel:
        return CostModel(self.model, self.spec, self.threat, evaluation_batch, self.progress)

    def resolve_method(self, config: AttackConfig, evaluation_batch: EvaluationBatch) -> Method:
        return self.create_cost_model(evaluation_batch).resolve_method(config)

    def run(
        self, evaluation_batch: EvaluationBatch, configs: Sequence[AttackConfig], stage: str = "attacking"
    ) -> AttackOutcomes:
        """Resolve and run `configs`, which must list each method's budgets in ascending order."""
        return self.attack(
            evaluation_batch, {config: self.resolve_method(config, evaluation_batch) for config in configs}, stage
        )

    def attack(self, evaluation_batch: EvaluationBatch, plan: dict[AttackConfig, Method], stage: str) -> AttackOutcomes:
        """Run `plan`, which maps each config to its resolved method."""
        if len(evaluation_batch) == 1:
            # Planning and merging would only add latency.
            self.progress(stage, 0, 1)
            run_batch = partial(self._run_batch, plan=plan)
            outcomes = self._process_batch(
                evaluation_batch, run_batch, lambda: self.progress(stage, 0, 1), "paper" in plan.values()
            )
            self.progress(stage, 1, 1)
            return outcomes
        flops = self.create_cost_model(evaluation_batch).estimate_attacks(plan)
        return merge_outcomes(
            list(self._map_batches(evaluation_batch, stage, lambda batch: self._run_batch(batch, plan), flops))
        )

    def survey_catalog(
        self,
        evaluation_batch: EvaluationBatch,
        stage: str,
        count_items: Callable[[AttackBatch], Tensor],
        all_sites: bool,
    ) -> Tensor:
        """Sum the per-item counts of `count_items` over batches. `all_sites` selects the cost estimate."""
        max_users = max(1, _MAX_SURVEY_ELEMENTS // len(self.model.items))
        flops = self.create_cost_model(evaluation_batch).estimate_survey(all_sites)
        return reduce(
            torch.add,
            (counts for _, counts in self._map_batches(evaluation_batch, stage, count_items, flops, max_users)),
        )

    def _map_batches[T](
        self,
        evaluation_batch: EvaluationBatch,
        stage: str,
        process_batch: Callable[[AttackBatch], T],
        flops: Tensor,
        max_users: int | None = None,
    ) -> Iterator[tuple[Tensor, T]]:
        """Yield (users, `process_batch` result) for each batch. Progress weights each user by `flops`."""
        model, user_count, completed_fraction = self.model, len(evaluation_batch), 0.0

        def process_users(users: Tensor, check_cancelled: CancellationCheck) -> T:
            return self._process_batch(evaluation_batch[users], process_batch, check_cancelled)

        def report_progress() -> None:
            self.progress(stage, round(completed_fraction * user_count), user_count)

        groups = list(plan_batches(model, evaluation_batch.histories, self.threat, self.progress))
        groups = list(split_by_cost(groups, flops, get_thread_count(model, user_count)))
        cost_fractions = flops / flops.sum()
        report_progress()
        batches = (subset for group in groups for subset in group.split(max_users or user_count))
        for users, result in run_batches(model, batches, user_count, process_users, report_progress):
            completed_fraction += float(cost_fractions[users.to(cost_fractions.device)].sum())
            report_progress()
            yield users, result

    def _process_batch[T](
        self,
        evaluation_batch: EvaluationBatch,
        process: Callable[[AttackBatch], T],
        check_cancelled: CancellationCheck,
        needs_gradients: bool = False,
    ) -> T:
        model, histories, ranker = self.model, evaluation_batch.histories, self.ranker
        # inference_mode has less per-op overhead, but a user-supplied module may cache tensors, which must not be
        # inference tensors.
        with torch.inference_mode() if model.is_thread_safe else torch.no_grad():
            encoded = model.encode_with_graph(histories) if needs_gradients else model.encode_with_cache(histories)
            if len(histories) == 1:
                ranker = replace(ranker, score_cache=ScoreCache(encoded.states))
            edit_space = EditSpace(model, histories, self.threat)
            return process(
                AttackBatch(model, self.spec, ranker, evaluation_batch, encoded, edit_space, check_cancelled)
            )

    def _run_batch(self, batch: AttackBatch, plan: dict[AttackConfig, Method]) -> AttackOutcomes:
        evaluation_batch = batch.evaluation_batch
        result = batch.ranker.rank(
            batch.clean.states,
            evaluation_batch.unedited,
            evaluation_batch.ranked_items,
            evaluation_batch.sampled_items,
            self.spec.k,
        )
        batch, clean = replace(batch, clean_ranks=result.ranks), _HostRanking.from_result(result)
        signs = evaluation_batch.host_signs
        outcomes: dict[AttackConfig, AttackOutcome] = {}
        previous: dict[Method, AttackOutcome] = {}
        for config, method in plan.items():
            proposed = (_GUARDED_METHODS if self.spec.guard_depth else METHODS)[method](batch, config.budget)
            if isinstance(proposed, Selection):
                outcome = self._replay_selection(batch, clean, signs, proposed, method)
            else:
                outcome = self._replay_attacks(batch, clean, signs, proposed, config.budget)
            if config.method in previous:
                _merge_stronger_attacks(outcome, previous[config.method], signs)
            outcomes[config] = previous[config.method] = outcome
        clean_top = clean.top[:, : self.top_count]
        return CleanOutcome(clean.ranks, clean_top, _has_legal_edit(batch), clean.score_range), outcomes

    def _replay_selection(
        self, batch: AttackBatch, clean: _HostRanking, signs: np.ndarray, selection: Selection, method: Method
    ) -> AttackOutcome:
        """Replay `selection`, and set `exact` for the users for whom no other attack can be stronger."""
        budget, max_rank = selection.edits.shape[2], self.spec.k + 1
        outcome = self._replay_attacks(batch, clean, signs, selection.edits, budget)

        def find_weaker_replays(selected_ranks: np.ndarray) -> np.ndarray:
            return (np.minimum(outcome.ranks, max_rank) - selected_ranks) * signs > 0

        outcome.exact[:] = method == "exact" or search.is_exhaustive(batch, budget).cpu().numpy()
        # If the replay undoes a near-tie, an attack that the selector discarded or skipped may be stronger.
        is_weaker = find_weaker_replays(selection.ranks) & (outcome.exact & ~outcome.not_finite)[:, None]
        if is_weaker.any():
            selections = exact.find_strongest_attacks(batch, budget, clean.ranks, is_weaker, _RESELECTED_ATTACK_COUNT)
            for alternative in selections:
                replayed = self._replay_attacks(batch, clean, signs, alternative.edits, budget)
                _merge_stronger_attacks(outcome, replayed, signs)
                outcome.not_finite[replayed.not_finite] = True
            # No attack that was not replayed is stronger than the last selection.
            outcome.exact[find_weaker_replays(selections[-1].ranks).any(1)] = False
        if method == "search" and self.spec.guard_depth:
            # An attack that reaches the guard's bound is exact, however it was found.
            extreme_ranks = compute_extreme_ranks(batch, budget).cpu().numpy()
            outcome.exact[(np.minimum(outcome.ranks, max_rank) == extreme_ranks).all(1)] = True
        outcome.exact[outcome.not_finite] = False
        return outcome

    def _replay_attacks(
        self, batch: AttackBatch, clean: _HostRanking, signs: np.ndarray, proposed: Tensor, budget: int
    ) -> AttackOutcome:
        evaluation_batch, device, host_proposed = batch.evaluation_batch, self.model.device, proposed.cpu().numpy()
        (user_count, goal_count), proposals_per_user = clean.ranks.shape, proposed.shape[1]
        outcome = AttackOutcome(
            ranks=clean.ranks.copy(),
            edits=np.full((user_count, goal_count, budget, 3), (NO_EDIT, 0, 0), np.int32),
            similarities=np.full((user_count, goal_count, budget), np.nan),
            top=clean.top[:, None, : self.top_count].repeat(goal_count, 1).astype(np.int32),
            overlap=np.ones((user_count, goal_count), np.float32),
            exact=np.zeros(user_count, bool),
            not_finite=clean.not_finite,
        )
        users, proposal_indices = (host_proposed[..., 0] != NO_EDIT).any(2).nonzero()
        if not len(users):
            return outcome
        edits = host_proposed[users, proposal_indices]
        goals = np.arange(goal_count).reshape(proposals_per_user, -1)[proposal_indices]
        edited = batch.apply_edits(to_device(users, device), to_device(edits, device))
        ranked_items = evaluation_batch.ranked_items.take(to_device(users[:, None] * goal_count + goals, device))
        forbidden_items = ranked_items if self.spec.serving_filter else None
        cosines = self.threat.validate_edits(self.model, edited, budget, forbidden_items)
        attacked = self._rank_attacks(batch, edited, ranked_items)
        outcome.not_finite[users[attacked.not_finite]] = True
        # The empty attack is legal, so an attack is retained only where it improves on the clean rank.
        rows, columns = ((clean.ranks[users[:, None], goals] - attacked.ranks) * signs[goals] > 0).nonzero()
        improved = users[rows], goals[rows, columns]
        outcome.ranks[improved] = attacked.ranks[rows, columns]
        outcome.edits[improved], outcome.similarities[improved] = edits[rows], cosines[rows]
        outcome.top[improved] = attacked.top[rows, : self.top_count]
        outcome.overlap[improved] = compute_overlap(clean.top[users], attacked.top)[rows]
        return outcome

    def _rank_attacks(self, batch: AttackBatch, edited: EditedHistories, items: Tensor) -> _HostRanking:
        """Rank `items` [rows, n] after a full forward pass. Equal rows of `edited` share one pass and one top list."""
        sampled_items, k = batch.evaluation_batch.sampled_items, self.spec.k
        if len(edited) <= self.model.block_rows or items.shape[1] > 1:
            return _HostRanking.from_result(batch.ranker.rank(None, edited, items, sampled_items, k))
        keys = torch.column_stack([edited.user_indices, edited.edits.flatten(1)]).cpu().numpy()
        order = np.lexsort(keys.T[::-1])  # many times faster than np.unique along an axis
        starts = np.flatnonzero(np.diff(keys[order], axis=0, prepend=-1).any(1))
        counts = np.diff(starts, append=len(keys))
        widths, row_groups, rankings = 2 ** np.ceil(np.log2(counts)).astype(int), [], []
        for width in np.unique(widths):
            is_selected = widths == width
            host_rows = order.take(index_tiles(starts.compress(is_selected), counts.compress(is_selected), width))
            rows = to_device(host_rows, items.device)
            ranking = _HostRanking.from_result(
                self.ranker.rank(None, edited[rows[:, 0]], items[rows, 0], sampled_items, k)
            )
            row_groups.append(host_rows.ravel())
            rankings.append(
                (ranking.ranks.reshape(-1, 1), ranking.top.repeat(width, 0), ranking.score_range.repeat(width, 0))
            )
        first_indices = np.unique(np.concatenate(row_groups), return_index=True)[1]
        return _HostRanking(*(np.concatenate(column)[first_indices] for column in zip(*rankings, strict=True)))


def _has_legal_edit(batch: AttackBatch) -> np.ndarray:
    """Return bool [users]: whether goal 0 has a legal edit of a kind that `spec.method` proposes."""
    counts = batch.count_legal_items_on_host(0)
    kinds = counts.reshape(len(counts), -1, OP_COUNT).any(1)
    if kinds[:, DELETE].any():
        kinds[:, DELETE] &= batch.evaluation_batch.histories.host_lengths > 1
    return kinds[:, SUBSTITUTE] if batch.spec.method in SUBSTITUTION_ONLY_METHODS else kinds.any(1)


def compute_overlap(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the fraction of each row of the top lists `before` that is in the same row of `after`."""
    combined = np.sort(np.concatenate([before, after], 1))
    common_count = ((combined[:, 1:] == combined[:, :-1]) & (combined[:, 1:] != NO_ITEM)).sum(1)
    return (common_count / (before != NO_ITEM).sum(1).clip(min=1)).astype(np.float32)


def _merge_stronger_attacks(outcome: AttackOutcome, previous: AttackOutcome, signs: np.ndarray) -> None:
    """Copy into `outcome` the stronger attacks of `previous`, whose budget must not be larger."""
    is_stronger = (outcome.ranks - previous.ranks) * signs > 0
    budget = previous.edits.shape[2]
    outcome.edits[is_stronger], outcome.similarities[is_stronger] = (NO_EDIT, 0, 0), np.nan
    outcome.edits[is_stronger, :budget] = previous.edits[is_stronger]
    outcome.similarities[is_stronger, :budget] = previous.similarities[is_stronger]
    outcome.ranks[is_stronger], outcome.top[is_stronger] = previous.ranks[is_stronger], previous.top[is_stronger]
    outcome.overlap[is_stronger] = previous.overlap[is_stronger]


def merge_outcomes(batch_outcomes: Sequence[tuple[Tensor, AttackOutcomes]]) -> AttackOutcomes:
    """Concatenate (user indices, outcomes) pairs into outcomes that are ordered by user index."""
    order = torch.cat([users for users, _ in batch_outcomes]).argsort().cpu().numpy()
    clean_outcomes, outcomes = zip(*(result for _, result in batch_outcomes), strict=True)
    merged = {
        config: _concatenate_outcomes([batch_outcome[config] for batch_outcome in outcomes], order)
        for config in outcomes[0]
    }
    return _concatenate_outcomes(clean_outcomes, order), merged


def _concatenate_outcomes[Outcome: (CleanOutcome, AttackOutcome)](
    batch_outcomes: Sequence[Outcome], order: np.ndarray
) -> Outcome:
    columns = (
        np.concatenate([getattr(batch_outcome, field.name) for batch_outcome in batch_outcomes])
        for field in fields(batch_outcomes[0])
    )
    return type(batch_outcomes[0])(*(column[order] for column in columns))
