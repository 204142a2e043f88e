"""Verifies a report's `promotable_items`. They have no examples, so replaying them requires the audit's log."""

from collections.abc import Iterator
from typing import get_args

import numpy as np
import torch

from seqaudit.attacks.payload_runner import append_payloads, rank_with_payloads
from seqaudit.attacks.threat import Threat
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.core.specs import Moment
from seqaudit.data.interactions import Interactions
from seqaudit.evaluation.population import Population, find_population
from seqaudit.evaluation.ranking import TIE_TOLERANCE, Ranker
from seqaudit.models.item_map import UNKNOWN_INDEX
from seqaudit.models.recommender import Recommender
from seqaudit.operations.audit.pairing import UserGains
from seqaudit.operations.audit.result import ItemReach, Report
from seqaudit.reports.ownership import PAIRING_FILE


class ReachReplayer:
    def __init__(self, model: Recommender, report: Report, threat: Threat, data: Interactions | None) -> None:
        """Unless `data` is the audit's log, only the legality of the payloads is checked."""
        self._model, self._report, self._threat = model, report, threat
        self._user_count = report.reach_survey.confirming_users if report.reach_survey else 0
        self._population = None
        if data is not None and self._user_count and dict(data.summary).get("sha256") == report.data.get("sha256"):
            self._population = self._find_population(data)

    @property
    def replayed_count(self) -> int:
        return 0 if self._population is None else len(self._report.promotable_items)

    def find_faults(self) -> Iterator[str]:
        for entry in self._report.promotable_items:
            if not self._is_legal(entry):
                yield f"Promotable item {quote_value(entry.item)}: it is not legal under the report's threat."
            elif self._population is not None:
                for fault in self._replay_entry(entry, self._population):
                    yield f"Promotable item {quote_value(entry.item)}: {fault}."

    def _find_population(self, data: Interactions) -> Population:
        """Return the population with the survey's held-out users first."""
        report, spec = self._report, self._report.settings
        if report.baseline and not report.pairing.has_user_results:
            raise InputError(
                f"the audit's users are in its {PAIRING_FILE}: put it in the same directory as report.json"
            )
        return find_population(
            self._model,
            data,
            seed=spec.seed,
            since=spec.since,
            first_keys=UserGains.from_report(report).keys[: self._user_count] if report.baseline else (),
            include_trained_on=spec.label == "top",
            eligible_mask=self._threat.eligible_mask if spec.label == "next" else None,
        )

    def _is_legal(self, entry: ItemReach) -> bool:
        item, *payload = self._model.items.find_indices([entry.item, *entry.payload]).tolist()
        eligible_mask, attacker_mask = self._threat.eligible_mask, self._threat.attacker_mask
        return (
            len(payload) == 1
            and item != payload[0]
            and UNKNOWN_INDEX not in (item, payload[0])
            and (eligible_mask is None or bool(eligible_mask[item]))
            and (attacker_mask is None or bool(attacker_mask[payload[0]]))
        )

    def _replay_entry(self, entry: ItemReach, population: Population) -> Iterator[str]:
        model, spec = self._model, self._report.settings
        item, payload = model.items.get_indices([entry.item, *entry.payload])
        histories = population.get_histories(slice(0, self._user_count), model.device)
        is_skipped = population.find_seen_items(np.full((len(histories), 1), item))[:, 0] & (not spec.keep_seen)
        users = torch.as_tensor(np.flatnonzero(~is_skipped), device=model.device)
        if len(users) != entry.users:
            yield f"it has {len(users):,} users, not {entry.users:,}"
            return
        ranker = Ranker(model, spec.keep_seen, spec.serving_filter, self._threat.eligible_mask, spec.guard_depth)
        items = users.new_full((len(users), 1), item)
        # Each variant has its reported value, its payload's length, and the number of events after the payload.
        variants = {"clean_recall": (entry.clean_recall, 0, 0), "reach": (entry.reach, 1, 0)}
        if spec.guard_depth:
            reaches = entry.reach_by_moment or {}
            if len(reaches) != len(get_args(Moment)) or max(reaches.values()) != entry.reach:
                yield "its reach is not the higher of its reach at the two moments"
                return
            variants |= {"reach": (reaches["immediate"], 1, 0), "reach one action later": (reaches["later"], 1, 1)}
        for name, (reported, payload_length, later_event_count) in variants.items():
            payloads = users.new_full((len(users), payload_length), payload)
            edited = append_payloads(histories, users, payloads, later_event_count)
            result = rank_with_payloads(ranker, None, edited, items, None, spec.k + 1)
            hit_count = int((result.ranks <= spec.k).sum())
            # A near-tie at the cut-off can resolve differently in another batch or on another device.
            gaps = -result.top_scores[:, spec.k - 1 :].diff() if result.min_gaps is None else result.min_gaps[:, None]
            is_near_tie = gaps <= TIE_TOLERANCE * result.score_range.diff()
            if not abs(hit_count - reported * len(users)) < int(is_near_tie.sum()) + 0.5:
                yield f"its {name} is {hit_count / max(1, len(users)):.3f}, not {reported:.3f}"
