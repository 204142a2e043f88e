"""Cost estimates for attacks, and the batching and scheduling of users that follow from them."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.batch import AttackConfig
from seqaudit.attacks.edit_space import EditSpace
from seqaudit.attacks.threat import Threat
from seqaudit.core.errors import InputError
from seqaudit.core.progress import Progress
from seqaudit.core.specs import Method, ThreatSpec
from seqaudit.core.threads import BatchFunction, CancellationCheck, choose_thread_count
from seqaudit.evaluation.batch import EvaluationBatch
from seqaudit.evaluation.ranking import Ranker
from seqaudit.models.chunking import scale_chunk_size
from seqaudit.models.histories import INSERT, SUBSTITUTE, EditedHistories, Histories, pad_histories, wrap_unedited
from seqaudit.models.recommender import Recommender

BATCH_POSITIONS = 16_384
_MIN_POSITIONS_PER_USER = 32
_MAX_BATCH_SUBSTITUTES = 30_000_000
_FIRST_BATCH_GFLOP, _MAX_BATCH_GFLOP = 100, 3200
_FLOPS_PER_SCORE = 2  # per embedding dimension
_PASS_OVERHEAD_FLOPS = 100_000  # scoring one candidate against the negative items
_DEMOTION_QUERY_FACTOR = 4  # relative to a promotion goal
_PASSES_PER_GRADIENT = 6
_DEMOTION_EXACT_SHARE = 0.5  # the mean fraction of a hit's attacks that are scored before one causes a miss
_THREADS_PER_BATCH = 4  # more threads get a proportionally larger batch to divide
_MIN_USERS_PER_THREAD = 8
_POLL_SECONDS = 0.1


def plan_batches(model: Recommender, histories: Histories, threat: Threat, progress: Progress) -> Iterator[Tensor]:
    """Yield user indices bucketed by length, in batches whose windows and substitute lists fit in memory."""
    lengths = model.get_window_lengths(histories.lengths)
    capacity = BATCH_POSITIONS if model.device.type == "cpu" else scale_chunk_size(BATCH_POSITIONS, model.device) // 8
    capacity *= max(1, get_thread_count(model, len(histories)) // _THREADS_PER_BATCH)
    remaining, groups = lengths.argsort(descending=True, stable=True), []
    while len(remaining):
        max_length = int(lengths[remaining[0]])
        batch_size = min(capacity // max(max_length, _MIN_POSITIONS_PER_USER), model.max_states)
        users, remaining = remaining.tensor_split([max(1, batch_size)])
        groups.append(users)
    if threat.similarity.is_unconstrained or len(histories) == 1:
        yield from groups
        return
    windows = histories.keep_newest(lengths.clamp(min=1))
    # For a large catalog this is a separate stage, run before the thread pool so that it uses all cores.
    is_in_window = np.zeros(len(model.items), bool)
    for users in groups:
        is_in_window[pad_histories(windows[users]).cpu().numpy()] = True
    threat.similarity.count_substitutes(np.flatnonzero(is_in_window), progress)
    for users in groups:
        substitute_counts = threat.similarity.count_substitutes(pad_histories(windows[users]).cpu().numpy()).sum(1)
        yield from users.split(np.unique_counts(substitute_counts.cumsum() // _MAX_BATCH_SUBSTITUTES).counts.tolist())


def split_by_cost(groups: Iterable[Tensor], flops: Tensor, min_users: int) -> Iterator[Tensor]:
    """Split `groups` into batches that each take seconds. The first are smaller, to give an early ETA."""
    gflop = _FIRST_BATCH_GFLOP
    for remaining in groups:
        while len(remaining):
            costs = flops[remaining].cumsum(0) / 1e9
            batch_count = (costs[-1] / scale_chunk_size(gflop, flops.device)).ceil()
            users, remaining = remaining.tensor_split([max(min_users, int((costs <= costs[-1] / batch_count).sum()))])
            gflop = min(_MAX_BATCH_GFLOP, 4 * gflop)
            yield users


@dataclass(frozen=True)
class CostModel:
    """Estimates costs in FLOP, with shape [users]. They depend only on the inputs, never on measured time."""

    model: Recommender
    spec: ThreatSpec
    threat: Threat
    evaluation_batch: EvaluationBatch
    progress: Progress

    def resolve_method(self, config: AttackConfig) -> Method:
        """Resolve `auto` to `exact` or `search`. Raise InputError if `exact` would exceed max_candidates.

        Both limits apply to all legal attacks of the attacked users, as if none stopped early.
        """
        if config.method != "auto" and (config.method != "exact" or config.budget == 1):
            return config.method
        # Under the guard, the limit applies to each ranking, so that the guard does not change the method.
        attack_count, flops, max_flops = 0.0, 0.0, self.spec.exact_limit * 1e9 * self._ranking_count
        if config.budget == len(self.evaluation_batch) == 1 and self._estimate_max_single_edit_flops() <= max_flops:
            return "exact"
        for _, batch_attacks, batch_flops in self._iterate_exact_costs(config.budget, self._attacked_users):
            attack_count, flops = attack_count + float(batch_attacks.sum()), flops + float(batch_flops.sum())
            if config.method == "auto" and flops > max_flops:
                return "search"
        if config.method == "exact" and attack_count > self.spec.max_candidates:
            raise InputError(
                f"method exact would try {attack_count:,.0f} candidate attacks at budget {config.budget}, "
                f"but max_candidates is {self.spec.max_candidates:,}. Use method search, or fewer users"
            )
        return "exact"

    def estimate_attacks(self, plan: Mapping[AttackConfig, Method]) -> Tensor:
        # The clean history is ranked once, and each goal's attack once per config.
        replay_flops = (1 + len(plan) * len(self.evaluation_batch.is_promotion)) * self._ranked_pass_flops
        return sum((self.estimate_method(method, config.budget) for config, method in plan.items()), replay_flops)

    def estimate_survey(self, all_sites: bool) -> Tensor:
        # The sites at the newest item include every append.
        divisor = 1 if all_sites or self.threat.only_appends else self._window_lengths.clamp(min=1)
        return (1 + self._estimate_exact(1, self._users)[0] / divisor) * self._ranked_pass_flops

    def estimate_method(self, method: Method, budget: int) -> Tensor:
        goal_count = len(self.evaluation_batch.is_promotion)
        if method == "exact":
            share = _DEMOTION_EXACT_SHARE if self._attacks_only_hits else 1
            return share * self._estimate_exact(budget, self._attacked_users)[1]
        if method == "search":
            flops = self.spec.queries * (goal_count - 1 + _DEMOTION_QUERY_FACTOR) * budget * self._pass_flops
            return torch.zeros_like(flops).index_copy_(0, self._attacked_users, flops[self._attacked_users])
        pass_count = 0 if method == "random" else self.spec.candidates * budget + _PASSES_PER_GRADIENT
        return goal_count * pass_count * self._ranked_pass_flops

    @cached_property
    def _users(self) -> Tensor:
        return torch.arange(len(self.evaluation_batch), device=self.model.device)

    @cached_property
    def _attacks_only_hits(self) -> bool:
        return not (self.spec.demotes_misses or self.evaluation_batch.is_promotion.any())

    @cached_property
    def _attacked_users(self) -> Tensor:
        """The users that `exact` and `search` attack."""
        if not self._attacks_only_hits:
            return self._users
        spec, batch = self.spec, self.evaluation_batch
        ranker = Ranker(self.model, spec.keep_seen, spec.serving_filter, self.threat.eligible_mask, spec.guard_depth)
        ranks = ranker.rank(None, wrap_unedited(batch.histories), batch.ranked_items, batch.sampled_items).ranks
        return self._users[(ranks <= spec.k).any(1)]

    @cached_property
    def _ranking_count(self) -> int:
        """The number of histories to encode per attack. Under the guard, an append shares the shorter ones."""
        return 1 if self.threat.only_appends and self.threat.moment == "immediate" else 1 + self.spec.guard_depth

    @cached_property
    def _window_lengths(self) -> Tensor:
        return self.model.get_window_lengths(self.evaluation_batch.histories.lengths)

    @cached_property
    def _pass_flops(self) -> Tensor:
        """The cost of one forward pass, for an append if only those are legal, else for a substitution mid-window."""
        histories, users = self.evaluation_batch.histories, self._users
        op, positions = SUBSTITUTE, histories.lengths - (self._window_lengths + 1) // 2
        if self.threat.only_appends:
            op, positions = INSERT, histories.lengths - self.threat.later_event_count
        edits = torch.stack([torch.full_like(users, op), positions, torch.zeros_like(users)], 1)
        return self._estimate_passes(EditedHistories(histories, users, edits[:, None]))

    def _estimate_passes(self, edited: EditedHistories) -> Tensor:
        return (self.model.estimate_flops(edited).double() + _PASS_OVERHEAD_FLOPS) * self._ranking_count

    @cached_property
    def _ranked_pass_flops(self) -> Tensor:
        return self._pass_flops + _FLOPS_PER_SCORE * self.model.embeddings.numel() * (1 + self.spec.guard_depth)

    def _estimate_max_single_edit_flops(self) -> float:
        """Return an upper bound for the only user that needs no edit space: every item at every site, uncached."""
        histories = self.evaluation_batch.histories
        # All histories longer than the window have the same bound.
        length = min(int(histories.host_lengths[0]), self.model.summary.window + 2)
        bounds, key = self.model.cache.setdefault(CostModel, {}), (length, self._ranking_count)
        if key not in bounds:
            # The zeros are an insertion before the oldest item.
            longest = EditedHistories(histories, self._users, self._users.new_zeros(1, 1, 3))
            bounds[key] = float(self._estimate_passes(longest)) * (int(self._window_lengths) + 1)
        return bounds[key] * sum(self.threat.allowed_ops) * len(self.model.items)

    def _estimate_exact(self, budget: int, included_users: Tensor) -> Tensor:
        """Return [2, users]: the number of legal attacks, and their cost in FLOP. Other users have 0."""
        estimates = self._pass_flops.new_zeros(2, len(self.evaluation_batch))
        for users, attacks, flops in self._iterate_exact_costs(budget, included_users):
            estimates[0, users], estimates[1, users] = attacks, flops
        return estimates

    def _iterate_exact_costs(self, budget: int, included_users: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield (users, attack counts, FLOP) per batch. An attack's cost is estimated from its first edit."""
        model, histories, completed_count = self.model, self.evaluation_batch.histories[included_users], 0
        if not len(histories):
            return
        for users in plan_batches(model, histories, self.threat, self.progress):
            self.progress("planning", completed_count, len(histories))
            edit_space = EditSpace(model, histories[users], self.threat)
            counts, completed_count = edit_space.count_attacks(budget), completed_count + len(users)
            attack_count, (user_indices, sites) = counts.sum(1), counts.nonzero(as_tuple=True)
            first_edits = EditedHistories(
                edit_space.histories,
                user_indices,
                edit_space.build_edits(user_indices, sites, torch.zeros_like(sites))[:, None],
            )
            counts[user_indices, sites] *= self._estimate_passes(first_edits)
            yield included_users[users], attack_count, counts.sum(1)


def get_thread_count(model: Recommender, user_count: int) -> int:
    if not model.is_thread_safe or model.device.type != "cpu":
        return 1
    return choose_thread_count(user_count // _MIN_USERS_PER_THREAD)


def run_batches[T](
    model: Recommender,
    batches: Iterable[Tensor],
    user_count: int,
    process_batch: BatchFunction[T],
    check_cancelled: CancellationCheck,
) -> Iterator[tuple[Tensor, T]]:
    """Yield (users, result) for each sub-batch, in any order. Only the calling thread calls `check_cancelled`."""
    core_count, thread_count = torch.get_num_threads(), get_thread_count(model, user_count)
    if thread_count > 1:
        torch.set_num_threads(core_count // thread_count)
        try:
            yield from run_in_parallel(batches, process_batch, check_cancelled, thread_count)
        finally:
            torch.set_num_threads(core_count)
    else:
        yield from run_sequentially(batches, process_batch, check_cancelled, user_count)


def run_sequentially[T](
    batches: Iterable[Tensor], process_batch: BatchFunction[T], check_cancelled: CancellationCheck, max_users: int
) -> Iterator[tuple[Tensor, T]]:
    """Process up to `max_users` users per call, and halve that limit after each OutOfMemoryError."""
    for remaining in batches:
        while len(remaining):
            users = remaining[:max_users]
            try:
                result = process_batch(users, check_cancelled)
            except torch.OutOfMemoryError:
                max_users = len(users) // 2
                if not max_users:
                    raise
                continue
            remaining = remaining[len(users) :]
            yield users, result


def run_in_parallel[T](
    batches: Iterable[Tensor], process_batch: BatchFunction[T], check_cancelled: CancellationCheck, thread_count: int
) -> Iterator[tuple[Tensor, T]]:
    stopped = threading.Event()

    def raise_if_stopped() -> None:
        if stopped.is_set():
            raise CancelledError

    # A batch is sorted by length, so its strided slices have about equal cost.
    sub_batches = (batch[offset::thread_count] for batch in batches for offset in range(min(thread_count, len(batch))))
    running: dict[Future[T], Tensor] = {}
    with ThreadPoolExecutor(thread_count, initializer=torch.set_grad_enabled, initargs=(False,)) as pool:
        try:
            while (users := next(sub_batches, None) if len(running) <= thread_count else None) is not None or running:
                if users is not None:
                    running[pool.submit(process_batch, users, raise_if_stopped)] = users
                    continue
                for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                    yield running.pop(future), future.result()
                check_cancelled()
        finally:
            stopped.set()
