"""Universal attacks: one payload per goal, chosen on the selection users and replayed on the held-out users."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from seqaudit.attacks.batch import AttackConfig
from seqaudit.attacks.examples import AttackRunResult
from seqaudit.attacks.payload_runner import (
    MIN_SCREENING_USERS,
    EncodedBlock,
    PayloadRunner,
    concatenate_arrays,
    rank_with_payloads,
)
from seqaudit.attacks.runner import AttackOutcome, CleanOutcome, compute_overlap
from seqaudit.core.errors import InputError
from seqaudit.core.progress import Progress
from seqaudit.core.step_cache import Arrays
from seqaudit.evaluation.batch import EvaluationBatch
from seqaudit.evaluation.ranking import HIDDEN_RANK, NO_ITEM
from seqaudit.models.histories import wrap_unedited

_GAIN_STEPS = 2**24  # gains are summed as integers, so that the sum is independent of the batching
_USER_GROWTH = 4  # between rounds of successive halving
_ROUND_COUNT = 4  # each round may use 1 / _ROUND_COUNT of the passes
_EXTENSION_USERS = 32  # the users on which the first round scores each extension of a payload
_ILLEGAL = np.iinfo(np.int64).min // 4
_NOT_FINITE = -_ILLEGAL  # a payload that causes NaN scores must be selected, so that the replay reports it


@dataclass(frozen=True)
class UserSplit:
    """The two halves of a sample. The held-out half is its prefix."""

    held_out: EvaluationBatch
    selection: EvaluationBatch

    @classmethod
    def from_batch(cls, batch: EvaluationBatch) -> "UserSplit":
        if len(batch) < 2:
            raise InputError("universal needs at least 2 users: one half chooses the payload, the other measures it")
        held_out_count = len(batch) // 2
        return cls(batch[:held_out_count], batch[held_out_count:])


@dataclass(frozen=True)
class PayloadChoice:
    payloads: np.ndarray  # [goals, budget]; all NO_ITEM for a goal that has no legal payload
    is_exact: bool  # every legal payload was scored on every selection user


@dataclass(frozen=True)
class UniversalRunResult(AttackRunResult):
    choice: PayloadChoice

    def get_payload(self, goal: int) -> list[str]:
        return self.items.get_ids(item for item in self.choice.payloads[goal].tolist() if item != NO_ITEM)


class PayloadSearch:
    """Finds the payload with the worst NDCG for each goal of `batch`. `items` are the legal ones, by priority.

    Of two payloads with equal NDCG, the one with the worse NDCG without a cut-off is selected, then the shorter one.
    """

    def __init__(
        self, payload_runner: PayloadRunner, batch: EvaluationBatch, is_counted: np.ndarray, items: np.ndarray
    ) -> None:
        self._payload_runner, self._runner, self._items = payload_runner, payload_runner.runner, items
        # Only a user with a clean hit shows the effect of a demotion, so the early rounds use the best-ranked users.
        order = self._runner.compute_once(
            lambda: self._runner.compute_clean_ranks(batch, batch.ranked_items[:, 0]).argsort(stable=True).cpu().numpy()
        )
        self._batch = batch[batch.keys.new_tensor(order)]
        self._weights = batch.signs * torch.as_tensor(is_counted[order], device=batch.keys.device)
        self._targets = batch.ranked_items[0].where(batch.is_promotion, NO_ITEM - 1).cpu().numpy()

    def choose_payloads(self, budget: int, max_flops: float, min_passes: int = 0) -> list[PayloadChoice]:
        """Return a choice for each budget from 1 to `budget`. Each may cost `max_flops`, or `min_passes` if more."""
        goal_count, item_count, user_count = len(self._targets), len(self._items), len(self._batch)
        best, is_exact, choices = np.empty((0, 0), int), True, []
        ranked_items = np.tile(self._items, (goal_count, 1))
        for length in range(1, budget + 1):
            pass_flops = self._payload_runner.estimate_pass_flops(self._batch, length, goal_count)
            pass_count = max(max_flops / pass_flops, min_passes)
            is_exact &= item_count**length * user_count <= pass_count
            if is_exact:
                candidates = self._items[np.indices([item_count] * length).reshape(length, -1).T]
            elif length == 1:
                candidates = self._items[: max(2, int(pass_count / _ROUND_COUNT / MIN_SCREENING_USERS)), None]
            else:
                pool_size = max(2, int(pass_count / _ROUND_COUNT / _EXTENSION_USERS / 2 / goal_count))
                candidates = _extend_payloads(best, ranked_items[:, :pool_size])
            incumbents = np.pad(best, [(0, 0), (0, length - best.shape[1])], constant_values=NO_ITEM)
            best, order = self._select_best(candidates, incumbents, math.inf if is_exact else pass_count)
            if length == 1:
                ranked_items = candidates[order.T, 0]
            choices.append(PayloadChoice(best, is_exact))
        return choices

    def _select_best(
        self, candidates: np.ndarray, incumbents: np.ndarray, pass_count: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each goal's best payload by successive halving, and the first round's order [candidates, goals].

        The `incumbents`, which are the best payloads of the smaller budget, enter only the last round.
        """
        total_users, round_passes = len(self._batch), pass_count / _ROUND_COUNT
        user_count = int(min(total_users, max(MIN_SCREENING_USERS, round_passes / len(candidates))))
        orders, sums = [], self._score_payloads(candidates, slice(user_count))
        while user_count < total_users:
            # On few users the NDCG at k is mostly tied, so the NDCG without a cut-off has equal weight.
            orders.append(np.argsort(-sums.sum(0), axis=0, kind="stable"))
            scored_count = user_count
            user_count = min(total_users, max(_USER_GROWTH * user_count, total_users // _USER_GROWTH**2))
            survivor_count = max(2, int(round_passes / user_count / len(self._targets)))
            if 2 * user_count > total_users:  # a further round would eliminate too little work
                user_count = total_users
            survivors = np.unique(orders[-1][:survivor_count])
            candidates = candidates[survivors]
            sums = sums[:, survivors] + self._score_payloads(candidates, slice(scored_count, user_count))
            sums = sums.clip(_ILLEGAL, _NOT_FINITE)
        if len(incumbents):
            candidates = np.concatenate([incumbents, candidates])
            sums = np.concatenate([self._score_payloads(incumbents, slice(None)), sums], 1)
        ndcg, uncut_ndcg = sums
        orders.append(np.lexsort((-uncut_ndcg, -ndcg), axis=0))
        best_indices = orders[-1][0]
        has_legal_payload = ndcg[best_indices, np.arange(len(best_indices))] != _ILLEGAL
        return np.where(has_legal_payload[:, None], candidates[best_indices], NO_ITEM), orders[0]

    def _score_payloads(self, payloads: np.ndarray, user_range: slice) -> np.ndarray:
        """Return [2, payloads, goals]: the summed NDCG with and without the cut-off. Higher favors the attacker."""
        batch, weights, k = self._batch[user_range], self._weights[user_range], self._runner.spec.k
        goal_count, ranker = len(self._targets), replace(self._runner.ranker, max_exact_rank=k)

        def sum_gains(indices: np.ndarray, blocks: Iterator[EncodedBlock]) -> Arrays:
            sums = weights.new_zeros(len(indices), 2, goal_count)
            not_finite = torch.zeros(len(indices), dtype=torch.bool, device=weights.device)
            for block in blocks:
                users = batch[block.users]
                ranked_items = users.ranked_items[block.edited.user_indices]
                result = rank_with_payloads(ranker, block.states, block.edited, ranked_items, users.sampled_items)
                ranks = result.ranks.view(len(users), len(indices), goal_count)
                gains = (
                    (_GAIN_STEPS / (ranks + 1.0).log2()).long() * (ranks != HIDDEN_RANK) * weights[block.users, None]
                )
                sums += torch.stack([(gains * (ranks <= k)).sum(0), gains.sum(0)], 1)
                not_finite |= result.not_finite.view(len(users), -1).any(0)
            return {"indices": indices, "sums": sums.masked_fill_(not_finite[:, None, None], _NOT_FINITE).cpu().numpy()}

        arrays = self._payload_runner.map_payloads("choosing payloads", batch, payloads, sum_gains, goal_count)
        is_illegal = (payloads[..., None] == self._targets).any(1) | (payloads[:, :1] == NO_ITEM)
        return np.where(is_illegal, _ILLEGAL, arrays["sums"][arrays["indices"].argsort()].swapaxes(0, 1))


def _extend_payloads(payloads: np.ndarray, pools: np.ndarray) -> np.ndarray:
    """Return each of `payloads` [goals, length] with an item of its row of `pools` added before it, and after it."""
    width, extended = payloads.shape[1] + 1, []
    for padded, pool in zip(payloads.tolist(), pools.tolist(), strict=True):
        payload = [item for item in padded if item != NO_ITEM]
        padding = [NO_ITEM] * (width - len(payload) - 1)
        extended += [row for item in pool for row in ([item, *payload, *padding], [*payload, item, *padding])]
    return np.unique(extended, axis=0)


def draw_random_payloads(batch: EvaluationBatch, items: np.ndarray, budget: int, seed: int) -> PayloadChoice:
    """Return `budget` random `items` for each goal, other than its target. A smaller budget gives a prefix."""
    payloads, sorted_items = np.full((len(batch.is_promotion), budget), NO_ITEM), np.sort(items)
    for goal, target in enumerate(batch.ranked_items[0].where(batch.is_promotion, NO_ITEM).tolist()):
        if len(legal_items := sorted_items[sorted_items != target]):
            generator = random.Random(f"{seed}:{target}")
            payloads[goal] = [legal_items[generator.randrange(len(legal_items))] for _ in range(budget)]
    return PayloadChoice(payloads, is_exact=False)


def run_universal_attacks(
    payload_runner: PayloadRunner,
    split: UserSplit,
    is_counted: np.ndarray,
    priority: np.ndarray,
    configs: Sequence[AttackConfig],
) -> list[UniversalRunResult]:
    """Run `configs`, whose methods are `spec.method` or random. `is_counted` is [selection users, goals].

    If the limits do not allow every item to be tried, those that come first in `priority` are.
    """
    spec, items = payload_runner.runner.spec, payload_runner.list_legal_items(priority)
    budget, (user_count, goal_count) = max(config.budget for config in configs), is_counted.shape
    if spec.method == "exact" and budget > 1 and (count := len(items) ** budget * user_count) > spec.max_candidates:
        raise InputError(
            f"method exact would try {count:,} candidate attacks at budget {budget}, "
            f"but max_candidates is {spec.max_candidates:,}. Use method auto, or fewer users or attacker_items"
        )
    choices = []
    if spec.method != "random":
        max_flops = {"exact": math.inf, "auto": spec.exact_limit * 1e9}.get(spec.method, 0)
        search = PayloadSearch(payload_runner, split.selection, is_counted, items)
        choices = search.choose_payloads(budget, max_flops, spec.queries * user_count * goal_count)
    return [
        replay_payloads(
            payload_runner,
            split.held_out,
            config,
            draw_random_payloads(split.held_out, items, config.budget, spec.seed)
            if config.method == "random"
            else choices[config.budget - 1],
        )
        for config in configs
    ]


def replay_payloads(
    payload_runner: PayloadRunner, batch: EvaluationBatch, config: AttackConfig, choice: PayloadChoice
) -> UniversalRunResult:
    """Append each goal's payload to every history of `batch`, and rank with the full forward pass."""
    runner, stage = payload_runner.runner, "replaying payloads"
    model, ranker, k = runner.model, runner.ranker, runner.spec.k
    payloads = batch.ranked_items.new_tensor(choice.payloads)

    @torch.no_grad()
    def replay_range(rows: slice, progress: Progress) -> Arrays:
        users = batch[rows]
        unedited, columns = wrap_unedited(users.histories), []
        clean = ranker.rank(None, unedited, users.ranked_items, users.sampled_items, k)
        for goal, payload in enumerate(payloads):
            progress(stage, goal, len(payloads))
            edited = payload_runner.append_payloads(
                users.histories, unedited.user_indices, payload.expand(len(users), -1)
            )
            after = rank_with_payloads(ranker, None, edited, users.ranked_items[:, goal, None], users.sampled_items, k)
            top = after.top[:, : runner.top_count].int()
            overlap = torch.from_numpy(compute_overlap(clean.top.cpu().numpy(), after.top.cpu().numpy()))
            columns.append((after.ranks[:, 0], edited.edits.int(), top, overlap, after.not_finite | clean.not_finite))
        progress(stage, len(payloads), len(payloads))
        names = "ranks", "edits", "top", "overlap", "not_finite"
        tensors = {name: torch.stack(column, 1) for name, column in zip(names, zip(*columns, strict=True), strict=True)}
        tensors |= {"clean_ranks": clean.ranks, "clean_top": clean.top[:, : runner.top_count]}
        return {name: tensor.cpu().numpy() for name, tensor in (tensors | {"score_range": clean.score_range}).items()}

    flops = (1 + len(payloads)) * payload_runner.estimate_pass_flops(batch, payloads.shape[1], 1)
    arrays = concatenate_arrays(payload_runner.map_range(stage, len(batch), flops, replay_range, runner.progress))
    has_legal_edit = np.full(len(batch), choice.payloads[0, 0] != NO_ITEM)
    outcome = AttackOutcome(
        ranks=arrays["ranks"],
        edits=arrays["edits"],
        similarities=np.full(arrays["edits"].shape[:3], np.nan),
        top=arrays["top"],
        overlap=arrays["overlap"],
        exact=np.zeros(len(batch), bool),  # another payload may be worse for one user, so none is certified
        not_finite=arrays["not_finite"].any(1),
    )
    clean_outcome = CleanOutcome(arrays["clean_ranks"], arrays["clean_top"], has_legal_edit, arrays["score_range"])
    return UniversalRunResult(model.items, config, clean_outcome, outcome, choice)
