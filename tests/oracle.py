"""A naive reference implementation over lists of ids. It shares only the full forward pass with the engine."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import torch

from seqaudit.models.histories import Histories

HIDDEN_RANK = math.inf


@dataclass
class Oracle:
    """An edit is (op, position, new). The fields have the same names as the spec's."""

    model: object
    edits: tuple = ("substitute",)
    min_similarity: float = 0.5
    nearest: int | None = None
    keep_seen: bool = False
    serving_filter: bool = False
    similarity_from: object = None
    eligible_items: list | None = None
    attacker_items: list | None = None

    @cached_property
    def ids(self):
        return list(self.model.items.ids)

    @cached_property
    def unit_embeddings(self):
        source = self.similarity_from or self.model
        table = source.embeddings.cpu().double().numpy()[source.items.get_indices(self.ids)]
        return table / np.linalg.norm(table, axis=1, keepdims=True).clip(1e-30)

    def get_index(self, item):
        return self.model.items.get_indices([item])[0]

    def compute_similarity(self, first, second):
        return float(self.unit_embeddings[self.get_index(first)] @ self.unit_embeddings[self.get_index(second)])

    def list_substitutes(self, item):
        cosines = self.unit_embeddings @ self.unit_embeddings[self.get_index(item)]
        others = np.argsort(-cosines)
        others = others[others != self.get_index(item)]
        if self.nearest is not None:
            others = others[: self.nearest]
        elif self.min_similarity != -1:
            others = others[cosines[others] >= self.min_similarity]
        return [self.ids[other] for other in others.tolist()]

    def list_single_edits(self, history, ranked_item=None):
        length = len(history)
        window_start = length - int(self.model.get_window_lengths(torch.tensor(length)))
        window = {position: self.list_substitutes(history[position]) for position in range(window_start, length)}
        insertable = sorted({*history[window_start:], *itertools.chain(*window.values())})
        if self.min_similarity == -1 and self.nearest is None:
            insertable = self.ids
        edits = [("substitute", position, new) for position, items in window.items() for new in items]
        edits += [("delete", position, None) for position in window]
        edits += [("insert", position, new) for position in range(window_start, length + 1) for new in insertable]
        forbidden = [ranked_item] if self.serving_filter and ranked_item is not None else []
        forbidden += [item for item in self.ids if self.attacker_items is not None and item not in self.attacker_items]
        return [
            (op, position, new)
            for op, position, new in edits
            if (op in self.edits or ("append" in self.edits and position == length)) and new not in forbidden
        ]

    @staticmethod
    def apply_edits(history, edits):
        """Return the polluted history, or None if the edits conflict or the result is empty."""
        polluted = []
        for position in range(len(history) + 1):
            position_edits = [edit for edit in edits if edit[1] == position]
            changes = [new for op, _, new in position_edits if op != "insert"]
            if len(changes) > 1:
                return None
            polluted += [new for op, _, new in position_edits if op == "insert"]
            polluted += [item for item in changes or history[position : position + 1] if item is not None]
        return polluted or None

    def list_reachable_histories(self, history, budget, ranked_item=None):
        single_edits = self.list_single_edits(history, ranked_item)
        attacks = (edits for size in range(budget + 1) for edits in itertools.product(single_edits, repeat=size))
        reachable = {tuple(self.apply_edits(history, edits) or ()) for edits in attacks}
        return [list(polluted) for polluted in reachable if polluted]

    @cached_property
    def score_histories(self):
        """A memoized function of a tuple of histories, since the goals of one user reach the same histories."""

        @lru_cache(maxsize=4)
        @torch.no_grad()
        def compute_rows_and_scores(histories):
            rows = [self.model.items.get_indices(history) for history in histories]
            states = self.model.encode(Histories.from_rows(rows, self.model.device))
            return rows, self.model.compute_scores(states).cpu().numpy()

        return compute_rows_and_scores

    def compute_ranks(self, history, polluted_histories, item, sampled=None):
        rows, scores = self.score_histories(tuple(map(tuple, polluted_histories)))
        ranked, clean, ranks = self.get_index(item), self.model.items.get_indices(history), []
        is_eligible = np.array([self.eligible_items is None or other in self.eligible_items for other in self.ids])
        for row, polluted in zip(scores, rows, strict=True):
            is_candidate = np.full(len(row), sampled is None)
            is_candidate[self.model.items.get_indices(sampled or [])] = True
            is_candidate[[] if self.keep_seen else polluted if self.serving_filter else clean] = False
            is_candidate[ranked] = False
            is_candidate &= is_eligible & (row != -np.inf)
            is_hidden = (
                (self.serving_filter and ranked in polluted) or not is_eligible[ranked] or row[ranked] == -np.inf
            )
            ranks.append(HIDDEN_RANK if is_hidden else 1 + int(np.count_nonzero(row[is_candidate] >= row[ranked])))
        return ranks

    def find_extreme_rank(self, history, item, budget, promote, sampled=None):
        """Return the minimum rank over all legal attacks if `promote`, else the maximum."""
        return (min if promote else max)(
            self.compute_ranks(history, self.list_reachable_histories(history, budget, item), item, sampled)
        )

    def assert_legal_and_replays(self, example, sampled=None, tolerance=0):
        """`tolerance` is the allowed rank difference, for the near-ties at low ranks of real catalogs."""
        edits = [(edit.op, edit.position, edit.new) for edit in example.edits]
        assert len(edits) <= example.budget
        assert set(edits) <= set(self.list_single_edits(example.sequence, example.target or example.next_item))
        assert self.apply_edits(example.sequence, edits) == example.polluted
        for edit in example.edits:
            assert edit.old == (None if edit.op == "insert" else example.sequence[edit.position])
            if edit.op == "substitute":
                assert abs(edit.similarity - self.compute_similarity(edit.old, edit.new)) < 1e-6
        replayed_ranks = self.compute_ranks(
            example.sequence, [example.sequence, example.polluted], example.target or example.next_item, sampled
        )
        for reported, replayed in zip([example.clean_rank, example.attacked_rank], replayed_ranks, strict=True):
            assert (reported or HIDDEN_RANK) == replayed or abs((reported or HIDDEN_RANK) - replayed) <= tolerance


@dataclass
class GuardedOracle(Oracle):
    """Builds each of the guard's rankings as a list, and interleaves the lists."""

    guard_depth: int = 0
    moment: str = "immediate"

    def list_single_edits(self, history, ranked_item=None):
        if self.moment == "immediate":
            return super().list_single_edits(history, ranked_item)
        newest = len(history) - min(1, int(self.model.get_window_lengths(torch.tensor(len(history)))))
        any_kind = replace(self, moment="immediate", edits=("insert", "substitute", "delete"))
        return [
            (op, position, new)
            for op, position, new in any_kind.list_single_edits(history, ranked_item)
            if (op in self.edits and position < newest + (op == "insert"))
            or ("append" in self.edits and (op, position) == ("insert", newest))
        ]

    def build_histories(self, histories):
        return Histories.from_rows([self.model.items.get_indices(history) for history in histories], self.model.device)

    def compute_scores(self, histories):
        with torch.no_grad():
            return self.model.compute_scores(self.model.encode(self.build_histories(histories))).tolist()

    def list_served_items(self, history, polluted_histories, item=None, sampled=None, excluded=()):
        """Return each polluted history's guarded list. `item` is a candidate even if seen, and follows its ties."""
        prefixes = [
            [polluted[:end] for end in range(len(polluted), 0, -1)][: self.guard_depth + 1]
            for polluted in polluted_histories
        ]
        score_rows, served_lists = iter(self.compute_scores(list(itertools.chain(*prefixes)))), []
        for polluted, shorter_histories in zip(polluted_histories, prefixes, strict=True):
            seen = [] if self.keep_seen else polluted if self.serving_filter else history
            candidates = {*(self.ids if sampled is None else sampled)} - {*seen, *excluded}
            candidates |= set() if self.serving_filter and item in polluted else {item}
            candidates &= set(self.eligible_items or self.ids)
            rankings = []
            for _ in shorter_histories:
                scores = dict(zip(self.ids, next(score_rows), strict=True))
                ranking = [other for other in self.ids if other in candidates and scores[other] != -math.inf]
                rankings.append(sorted(ranking, key=lambda other, scores=scores: (-scores[other], other == item)))
            served = []
            for index in range(len(self.ids)):
                for ranking in rankings:
                    if index < len(ranking) and ranking[index] not in served:
                        served.append(ranking[index])
            served_lists.append(served)
        return served_lists

    def compute_ranks(self, history, polluted_histories, item, sampled=None, excluded=()):
        served_lists = self.list_served_items(history, polluted_histories, item, sampled, excluded)
        return [served.index(item) + 1 if item in served else HIDDEN_RANK for served in served_lists]


class Event(str):
    """An item id with the timestamps of its event and of its history's query."""

    def __new__(cls, item, timestamp, query_timestamp):
        event = super().__new__(cls, item)
        event.timestamp, event.query_timestamp = timestamp, query_timestamp
        return event


class TimedOracle(GuardedOracle):
    """For a model that uses timestamps. Histories are lists of Event."""

    @staticmethod
    def apply_edits(history, edits):
        query_timestamp = history[0].query_timestamp
        timestamps = [*(event.timestamp for event in history), query_timestamp]
        timed_edits = [
            (op, position, new and Event(new, timestamps[position], query_timestamp)) for op, position, new in edits
        ]
        return Oracle.apply_edits(history, timed_edits)

    def list_reachable_histories(self, history, budget, ranked_item=None):
        single_edits = self.list_single_edits(history, ranked_item)
        attacks = (edits for size in range(budget + 1) for edits in itertools.product(single_edits, repeat=size))
        return [polluted for edits in attacks if (polluted := self.apply_edits(history, edits))]

    def build_histories(self, histories):
        return Histories.from_rows(
            [self.model.items.get_indices(history) for history in histories],
            self.model.device,
            [[event.timestamp for event in history] for history in histories],
            [history[0].query_timestamp for history in histories],
        )
