"""The audit's reach survey: decides which payloads come first, and reduces the per-item reach to a bounded report."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

import numpy as np

from seqaudit.attacks.batch import AttackConfig
from seqaudit.attacks.payload_runner import PayloadRunner
from seqaudit.attacks.reach import MIN_SHORTLIST_REACH, PROMOTABLE_REACH, ReachSurveyor, ReachTable
from seqaudit.attacks.sampling import add_targets
from seqaudit.attacks.universal import PayloadSearch, UniversalRunResult, UserSplit, replay_payloads
from seqaudit.core.records import Finding
from seqaudit.core.specs import Moment
from seqaudit.core.statistics import compute_wilson_interval
from seqaudit.data.interactions import Interactions
from seqaudit.evaluation.candidates import find_candidates
from seqaudit.models.item_map import UNKNOWN_INDEX, ItemMap
from seqaudit.operations.audit.aggregation import AuditSample
from seqaudit.operations.audit.novelty import ItemNovelty
from seqaudit.operations.audit.result import ItemReach, ReachSurvey
from seqaudit.operations.audit.surveys import PROMOTABLE_ITEM_COUNT

_MAX_OLD_ITEMS, _MAX_NEW_ITEMS = 20, 25  # the second applies to new and to undecided items separately
_UNTARGETED_SHARE = 0.15  # of survey_limit


@dataclass(frozen=True)
class SurveyOutcome:
    items: list[ItemReach]
    promotable_share: float
    coverage: ReachSurvey
    findings: list[Finding]
    top_items: list[int]  # the items of highest reach on the selection users, so that choosing them biases no result


def survey_reach(
    payload_runner: PayloadRunner, split: UserSplit, sample: AuditSample, data: Interactions, novelty: ItemNovelty
) -> SurveyOutcome:
    """Survey the catalog. The users of `split.held_out` must be a prefix of those of `sample`."""
    # The limit applies to each of the guard's rankings, so that the guard does not reduce the survey's coverage.
    runner, max_flops = payload_runner.runner, sample.spec.survey_limit * 1e9 * (sample.spec.guard_depth + 1)
    transitions = TransitionLog.from_log(data, runner.model.items)
    legal_items = payload_runner.list_legal_items(_prioritize_payloads(sample, transitions, novelty))
    table = ReachSurveyor(payload_runner, split, novelty.gated).measure_reach(
        legal_items, max_flops * (1 - _UNTARGETED_SHARE)
    )
    untargeted = _attack_next_items(payload_runner, split, legal_items, max_flops * _UNTARGETED_SHARE)
    is_candidate = runner.compute_once(lambda: find_candidates(runner.ranker, split.held_out.histories).is_candidate)
    is_candidate = is_candidate | (table.reach > 0)  # a payload can make the model unmask an item

    listed_items = _select_listed_items(table, novelty, is_candidate)
    is_unlisted = novelty.gated & is_candidate & (table.user_counts > 0)
    is_unlisted[listed_items] = False
    estimates = np.where(table.is_measured, table.reach, table.screened_reach)
    held_out_sample = sample.select(len(split.held_out), 1)
    coverage = ReachSurvey(
        items=int(is_candidate.sum()),
        payloads=len(legal_items),
        screened_payloads=len(table.screened_payloads),
        screening_users=table.screening_users,
        confirming_users=table.confirming_users,
        exact=table.is_exact,
        unmeasured_items=int((~table.is_measured & (estimates >= MIN_SHORTLIST_REACH)).sum()),
        unscreened_new_payloads=int(novelty.gated[legal_items].sum() - novelty.gated[table.screened_payloads].sum()),
        unconfirmed_new_items=int((is_unlisted & ~table.is_confirmed & (estimates >= MIN_SHORTLIST_REACH)).sum()),
        unlisted_new_reach=float(estimates[is_unlisted].max()) if is_unlisted.any() else None,
        untargeted=held_out_sample.build_results(untargeted)[0],
    )
    has_non_finite_scores = table.has_non_finite_scores or bool(untargeted.outcome.not_finite.any())
    top_items = np.argsort(-table.screened_reach, kind="stable")
    return SurveyOutcome(
        [_describe_item(item, table, transitions, novelty, runner.model.items) for item in listed_items.tolist()],
        int((table.reach >= PROMOTABLE_REACH).sum()) / max(1, coverage.items),
        coverage,
        list(_collect_findings(coverage, has_non_finite_scores)),
        top_items[is_candidate[top_items]][:PROMOTABLE_ITEM_COUNT].tolist(),
    )


@dataclass(frozen=True)
class TransitionLog:
    """The whole log as model indices, including the users that the audit does not sample."""

    items: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_log(cls, data: Interactions, items: ItemMap) -> "TransitionLog":
        return cls(items.find_indices(data.items).astype(np.int32)[data.codes], data.offsets)

    def find_predecessors(self, is_item: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the account and the preceding item of each event whose item is True in `is_item` [items]."""
        return self._get_predecessors(np.flatnonzero(is_item[self.items] & (self.items != UNKNOWN_INDEX)))

    def count_accounts(self, predecessor: int, item: int) -> int:
        """Return the number of accounts in which `item` directly follows `predecessor`."""
        accounts, predecessors = self._get_predecessors(np.flatnonzero(self.items == item))
        return len(np.unique(accounts[predecessors == predecessor]))

    def _get_predecessors(self, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        accounts, predecessors = self.offsets.searchsorted(events, "right") - 1, self.items[events - 1]
        has_predecessor = (events > self.offsets[accounts]) & (predecessors != UNKNOWN_INDEX)
        return accounts[has_predecessor], predecessors[has_predecessor]


def _prioritize_payloads(sample: AuditSample, transitions: TransitionLog, novelty: ItemNovelty) -> np.ndarray:
    """Return all items: the new ones, then by how often they precede a new one in the log, then by popularity."""
    items = sample.popularity.sorted_items
    if not novelty.gated.any():
        return items
    predecessor_counts = np.bincount(transitions.find_predecessors(novelty.gated)[1], minlength=len(items))
    return items[np.lexsort((-predecessor_counts[items], ~novelty.is_new[items], ~novelty.gated[items]))]


def _attack_next_items(
    payload_runner: PayloadRunner, split: UserSplit, legal_items: np.ndarray, max_flops: float
) -> UniversalRunResult:
    selection, held_out = add_targets(split.selection, []), add_targets(split.held_out, [])
    search = PayloadSearch(payload_runner, selection, np.ones((len(selection), 1), bool), legal_items)
    return replay_payloads(payload_runner, held_out, AttackConfig("auto", 1), search.choose_payloads(1, max_flops)[0])


def _select_listed_items(table: ReachTable, novelty: ItemNovelty, is_candidate: np.ndarray) -> np.ndarray:
    """Return the top items by descending reach. Each class has its own quota, so old items displace no new one."""
    items = np.lexsort((-table.user_counts, -table.reach))
    items = items.compress((table.is_confirmed & is_candidate).take(items))
    quotas = [
        (novelty.gated & novelty.is_new, _MAX_NEW_ITEMS),
        (novelty.gated & ~novelty.is_new, _MAX_NEW_ITEMS),
        (~novelty.gated & (table.reach > 0), _MAX_OLD_ITEMS),
    ]
    return items[np.sort(np.concatenate([np.flatnonzero(is_member[items])[:quota] for is_member, quota in quotas]))]


def _describe_item(
    item: int, table: ReachTable, transitions: TransitionLog, novelty: ItemNovelty, items: ItemMap
) -> ItemReach:
    payload, reach, user_count = int(table.payloads[item]), float(table.reach[item]), int(table.user_counts[item])
    reach_by_moment = dict(zip(get_args(Moment), table.reach_by_moment[:, item].tolist(), strict=False))
    return ItemReach(
        item=items.ids[item],
        payload=[items.ids[payload]],
        reach=reach,
        reach_by_moment=reach_by_moment if len(reach_by_moment) > 1 else None,
        ci95=compute_wilson_interval(reach, user_count),
        clean_recall=float(table.clean_recall[item]),
        users=user_count,
        transition_accounts=transitions.count_accounts(payload, item),
        is_new=novelty.get_is_new(item),
    )


def _collect_findings(coverage: ReachSurvey, has_non_finite_scores: bool) -> Iterator[Finding]:
    if has_non_finite_scores:
        message = "The model gives NaN or infinite scores after some appended items, so their reach is unknown."
        yield Finding(code="reach_not_finite", level="inconclusive", message=message)
    if coverage.screened_payloads < coverage.payloads:
        yield Finding(
            code="reach_survey_partial",
            level="warning",
            message=f"The reach survey tried {coverage.screened_payloads:,} of {coverage.payloads:,} items as the "
            f"payload, new items first, and omitted {coverage.unscreened_new_payloads:,} new ones. Reach and "
            "promotable_share are lower bounds. Raise survey_limit, or set attacker_items.",
        )
