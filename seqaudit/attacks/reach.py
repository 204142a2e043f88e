"""Measures the reach of every item: its Recall at k under the best one-item universal attack for it.

One forward pass with a payload gives a top k, and so scores that payload for all items at once. Only the pairs of an
item and a payload that occur in some top k are counted, and only each item's best few are retained.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.payload_runner import (
    MIN_SCREENING_USERS,
    EncodedBlock,
    PayloadRunner,
    concatenate_arrays,
    create_payload_ranker,
)
from seqaudit.attacks.sampling import format_stage, list_moment_runners
from seqaudit.attacks.universal import UserSplit
from seqaudit.core.step_cache import Arrays
from seqaudit.evaluation.batch import EvaluationBatch
from seqaudit.evaluation.ranking import NO_ITEM, RankingResult
from seqaudit.models.histories import Histories, wrap_unedited

MAX_USERS_PER_HALF = 300
PROMOTABLE_REACH = 0.5
MIN_SHORTLIST_REACH = 0.25  # an item with a lower screened reach is measured only in the confirmation step
_PAYLOADS_PER_ITEM = 4
_PRIORITY_COUNT = 25
_MAX_CONFIRMED_OLD_ITEMS = 100  # five times as many as a report lists; an exact survey confirms all
_ELIMINATION_Z = 2.58  # a one-sided error rate of about 0.5% per round
_MIN_PAYLOADS_PER_STEP = 8
_MIN_ESTIMATION_USERS = 11  # odd, so that a reach of exactly 0.5 cannot bias the promotable share upwards
_HIT_WEIGHT = 1 << 32  # a score is hits * _HIT_WEIGHT - the sum of the hits' ranks
# The fraction of the passes that each step may use.
_SCREENING_SHARE, _REFINEMENT_SHARE, _CONFIRMATION_SHARE, _ESTIMATION_SHARE = 0.5, 0.1, 0.15, 0.25


@dataclass(frozen=True)
class ReachTable:
    """Each array is [items]. A reach is measured on held-out users, and a screened reach on selection users."""

    payloads: np.ndarray  # NO_ITEM if no screened payload is legal for the item
    screened_reach: np.ndarray
    reach_by_moment: np.ndarray  # [moments, items]; 0 if it was not measured
    is_measured: np.ndarray
    is_confirmed: np.ndarray  # measured on all held-out users
    clean_recall: np.ndarray
    user_counts: np.ndarray  # the held-out users that count for the item
    screened_payloads: np.ndarray  # [screened payloads]
    screening_users: int
    confirming_users: int
    is_exact: bool
    has_non_finite_scores: bool

    @cached_property
    def reach(self) -> np.ndarray:
        return self.reach_by_moment.max(0)


def count_users_by_item(histories: Histories, item_count: int) -> Tensor:
    """Return [item_count]: how many of `histories` contain each item."""
    lengths = histories.lengths
    users = torch.repeat_interleave(lengths)
    offsets = torch.arange(len(users), device=users.device) + (histories.starts - lengths.cumsum(0) + lengths)[users]
    return ((users * item_count + histories.items[offsets]).unique() % item_count).bincount(minlength=item_count)


class ReachSurveyor:
    """Ranks among the whole catalog under either protocol. `is_new` [items] marks the items to measure first."""

    def __init__(self, payload_runner: PayloadRunner, split: UserSplit, is_new: np.ndarray) -> None:
        self._payload_runner, self._runner, self._is_new = payload_runner, payload_runner.runner, is_new
        self._moment_runners = [replace(payload_runner, runner=runner) for runner in list_moment_runners(self._runner)]
        self._selection, self._held_out = split.selection[:MAX_USERS_PER_HALF], split.held_out[:MAX_USERS_PER_HALF]
        self._item_count, self._has_non_finite_scores = len(is_new), False

    def measure_reach(self, legal_items: np.ndarray, max_flops: float) -> ReachTable:
        """Survey within about `max_flops` per moment. If that does not cover all `legal_items`, the first are used."""
        selection, held_out = self._selection, self._held_out
        pass_count = max_flops / self._payload_runner.estimate_pass_flops(selection, 1)
        if len(legal_items) * (len(selection) + len(held_out)) <= pass_count:
            pass_count = np.inf
        screening_users, screened = _allocate_passes(
            legal_items, pass_count * _SCREENING_SHARE, MIN_SCREENING_USERS, len(selection)
        )
        pairs = self._find_best_pairs("screening payloads", selection[:screening_users], screened)
        # An item that no payload brings into a top k has the first legal payload.
        first_payload, second_payload, *_ = *np.sort(screened)[:2], NO_ITEM
        payloads = np.where(np.arange(self._item_count) == first_payload, second_payload, first_payload)
        screened_reach = np.zeros(self._item_count)
        self._apply_best_pairs(pairs, selection[:screening_users], payloads, screened_reach)

        if screening_users < len(selection) and len(pairs["items"]):
            order = self._prioritize_items(screened_reach).argsort()[pairs["items"]].argsort(kind="stable")
            _, candidates = _allocate_passes(pairs["payloads"][order], pass_count * _REFINEMENT_SHARE, len(selection))
            # An item is updated only if its best payload so far is among the candidates.
            is_refined, pairs = (
                np.isin(payloads, candidates),
                self._find_best_pairs("refining reach", selection, candidates),
            )
            self._apply_best_pairs(_filter_rows(pairs, is_refined[pairs["items"]]), selection, payloads, screened_reach)

        items = self._prioritize_items(screened_reach)
        items = items[payloads[items] != NO_ITEM]
        is_listable = self._is_new[items] | ((~self._is_new[items]).cumsum() <= _MAX_CONFIRMED_OLD_ITEMS)
        _, confirmed = _allocate_passes(
            payloads[items[is_listable | np.isinf(pass_count)]], pass_count * _CONFIRMATION_SHARE, len(held_out)
        )
        is_confirmed = np.isin(payloads, confirmed)
        hit_counts = self._count_hits("confirming reach", held_out, confirmed, payloads)
        reach = hit_counts / self._count_users(held_out).clip(min=1)
        items = items[~is_confirmed[items] & (screened_reach[items] >= MIN_SHORTLIST_REACH)]
        user_count, estimated = _allocate_passes(
            payloads[items], pass_count * _ESTIMATION_SHARE, _MIN_ESTIMATION_USERS, len(held_out)
        )
        is_measured = is_confirmed | np.isin(payloads, estimated)
        completed = self._estimate_reach(held_out[:user_count], estimated, payloads, reach)
        if user_count == len(held_out):
            is_confirmed |= np.isin(payloads, completed)

        user_counts = self._count_users(held_out)
        is_exhaustive = len(screened) == len(legal_items) and screening_users == len(selection)
        return ReachTable(
            payloads=payloads,
            screened_reach=screened_reach,
            reach_by_moment=reach,
            is_measured=is_measured,
            is_confirmed=is_confirmed & (user_counts > 0),
            clean_recall=self._runner.compute_once(self._count_clean_hits) / user_counts.clip(min=1),
            user_counts=user_counts,
            screened_payloads=screened,
            screening_users=screening_users,
            confirming_users=len(held_out),
            is_exact=is_exhaustive and bool((is_confirmed | (payloads == NO_ITEM)).all()),
            has_non_finite_scores=self._has_non_finite_scores,
        )

    def _prioritize_items(self, screened_reach: np.ndarray) -> np.ndarray:
        """Return the leading new items, the leading old items, the other new items, then the other old items."""
        order = np.argsort(-screened_reach, kind="stable")
        is_new = self._is_new[order]
        new, old = order[is_new], order[~is_new]
        return np.concatenate(
            [new[:_PRIORITY_COUNT], old[:_PRIORITY_COUNT], new[_PRIORITY_COUNT:], old[_PRIORITY_COUNT:]]
        )

    def _apply_best_pairs(self, pairs: Arrays, batch: EvaluationBatch, payloads: np.ndarray, reach: np.ndarray) -> None:
        """For each item in `pairs`, write its best payload to `payloads` and its Recall on `batch` to `reach`."""
        best = _select_best_pairs(pairs, 1)
        payloads[best["items"]] = best["payloads"]
        reach[best["items"]] = _decode_hit_counts(best["scores"]) / self._count_users(batch)[best["items"]]

    def _count_hits(self, stage: str, batch: EvaluationBatch, measured: np.ndarray, payloads: np.ndarray) -> np.ndarray:
        """Return [moments, items]: the hits of each item whose entry of `payloads` is in `measured`, and else 0."""
        hit_counts = np.zeros((len(self._moment_runners), self._item_count), np.int64)
        for moment, payload_runner in enumerate(self._moment_runners if len(measured) else ()):
            pairs = self._score_pairs(payload_runner, stage, batch, measured, payloads)
            hit_counts[moment, pairs["items"]] = _decode_hit_counts(pairs["scores"])
        return hit_counts

    def _estimate_reach(
        self, batch: EvaluationBatch, measured: np.ndarray, payloads: np.ndarray, reach: np.ndarray
    ) -> np.ndarray:
        """Write to `reach` [moments, items] the Recall of each item whose entry of `payloads` is in `measured`.

        A payload is dropped once none of its items is new, and each is significantly above or below PROMOTABLE_REACH.
        Return the payloads that were scored on all of `batch`.
        """
        hit_counts, start, stop = np.zeros_like(reach), 0, _MIN_ESTIMATION_USERS
        while len(measured):
            hit_counts += self._count_hits("estimating reach", batch[start:stop], measured, payloads)
            user_counts, is_active = self._count_users(batch[:stop]).clip(min=1), np.isin(payloads, measured)
            reach[:, is_active] = (hit_counts / user_counts)[:, is_active]
            if stop >= len(batch):
                break
            margins = _ELIMINATION_Z * np.sqrt(PROMOTABLE_REACH * (1 - PROMOTABLE_REACH) / user_counts)
            is_undecided = self._is_new | (np.abs(reach.max(0) - PROMOTABLE_REACH) < margins)
            measured, start, stop = measured[np.isin(measured, payloads[is_undecided])], stop, 2 * stop + 1
        return measured

    def _find_best_pairs(self, stage: str, batch: EvaluationBatch, payloads: np.ndarray) -> Arrays:
        """Return each item's best pairs over all moments."""
        pairs = [self._score_pairs(payload_runner, stage, batch, payloads) for payload_runner in self._moment_runners]
        return _select_best_pairs(concatenate_arrays(pairs), _PAYLOADS_PER_ITEM)

    def _score_pairs(
        self,
        payload_runner: PayloadRunner,
        stage: str,
        batch: EvaluationBatch,
        payloads: np.ndarray,
        assigned: np.ndarray | None = None,
    ) -> Arrays:
        """Return the items, payloads and scores of each item's best pairs, or of its pair in `assigned` [items]."""
        ranker, k, item_count = create_payload_ranker(self._runner.ranker), self._runner.spec.k, self._item_count

        def score_chunk(indices: np.ndarray, blocks: Iterator[EncodedBlock]) -> Arrays:
            keys, not_finite = [], False
            for block in blocks:
                result = ranker.rank_top_items(block.states, block.edited, k)
                rows, items, hit_ranks = _find_hits(result, k)
                # One integer per hit uses the least memory, and sorts fastest.
                keys.append((rows % len(indices) * item_count + items) * (k + 1) + hit_ranks)
                not_finite |= bool(result.not_finite.any())
            unique_keys, hit_counts = np.unique(np.concatenate(keys), return_counts=True)
            codes, ranks = np.divmod(unique_keys, k + 1)
            starts = np.flatnonzero(np.diff(codes, prepend=-1))
            scores = np.add.reduceat(hit_counts * (_HIT_WEIGHT - ranks), starts)
            chunk_rows, items = np.divmod(codes[starts], item_count)
            pairs = {"items": items, "payloads": payloads[indices[chunk_rows]], "scores": scores}
            if assigned is not None:
                pairs = _filter_rows(pairs, assigned[items] == pairs["payloads"])
            return _select_best_pairs(pairs, _PAYLOADS_PER_ITEM) | {"not_finite": np.array([not_finite])}

        pairs = payload_runner.map_payloads(
            format_stage(stage, payload_runner.runner), batch, payloads[:, None], score_chunk
        )
        self._has_non_finite_scores |= bool(pairs.pop("not_finite").any())
        return _select_best_pairs(pairs, _PAYLOADS_PER_ITEM)

    def _count_users(self, batch: EvaluationBatch) -> np.ndarray:
        """Return [items]: the users of `batch` that count for each item."""
        if self._runner.spec.keep_seen:
            return np.full(self._item_count, len(batch))
        return len(batch) - count_users_by_item(batch.histories, self._item_count).cpu().numpy()

    @torch.no_grad()
    def _count_clean_hits(self) -> np.ndarray:
        k = self._runner.spec.k
        result = self._runner.ranker.rank_top_items(None, wrap_unedited(self._held_out.histories), k)
        return np.bincount(_find_hits(result, k)[1], minlength=self._item_count)


def _find_hits(result: RankingResult, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row, item and rank of each hit in a result of `rank_top_items`."""
    ranks, top = result.ranks.cpu().numpy(), result.top.cpu().numpy()
    is_hit = (ranks <= k) & ~result.not_finite.cpu().numpy()[:, None]
    return is_hit.nonzero()[0], top[is_hit], ranks[is_hit]


def _decode_hit_counts(scores: np.ndarray) -> np.ndarray:
    return -(-scores // _HIT_WEIGHT)


def _allocate_passes(
    payloads: np.ndarray, pass_count: float, min_users: int, max_users: int | None = None
) -> tuple[int, np.ndarray]:
    """Return a user count, and the first distinct `payloads` that `pass_count` covers on that many users."""
    distinct = payloads[np.sort(np.unique(payloads, return_index=True)[1])]
    user_count = int(min(max_users or min_users, max(min_users, pass_count / max(1, len(distinct)))))
    return user_count, distinct[: int(min(len(distinct), max(_MIN_PAYLOADS_PER_STEP, pass_count / user_count)))]


def _filter_rows(arrays: Arrays, rows: np.ndarray) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def _select_best_pairs(pairs: Arrays, count: int) -> Arrays:
    """Return each item's `count` best pairs, by descending score and then by ascending payload."""
    order = np.lexsort((pairs["payloads"], -pairs["scores"], pairs["items"]))
    items = pairs["items"][order]
    return _filter_rows(pairs, order[np.arange(len(items)) - items.searchsorted(items) < count])
