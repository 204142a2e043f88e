"""Query generators: random, autoregressive, mixed, and LLM4MEA's language-model generator."""

import math
import random
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor

from seqaudit.core.progress import Progress
from seqaudit.evaluation.ranking import NO_ITEM
from seqaudit.models.histories import Histories
from seqaudit.operations.extract.endpoint import Endpoint
from seqaudit.operations.extract.oracle import ItemChooser, QueryLog

_TARGET_COVERAGE = 0.9
_MAX_UNIFORM_FRACTION = 0.6  # the largest fraction in LLM4MEA is just over 0.5
_MAX_EXPLORATION_RATE, _MIN_JUMP_PROBABILITY = 0.9, 0.03
_EXPLORATION_HALVING_COUNT = 8  # mean selections per item at which the exploration rate is halved
_RANK_DECAY_EXPONENT = 0.7  # the probability of selecting rank r is proportional to r ** -exponent
_LENGTH_DIVISORS = (1, 4)
SELECTIONS_PER_CALL = 5
_PROMPT_HEAD_ITEMS = _PROMPT_TAIL_ITEMS = 5
_MIN_SUMMARY_ITEMS = 5
_MAX_SELECTION_TOKENS, _MAX_SUMMARY_TOKENS = 120, 60  # some models reply with full titles
_MAX_TITLE_LENGTH, _MAX_SUMMARY_LENGTH = 120, 400
_CHARACTERS_PER_TOKEN = 4
_NUMBER_LIST = re.compile(r"(?<![\w.])\d{1,4}(?:(?:\s*,\s*(?:and\s+)?|\s+and\s+|\s+)\d{1,4}(?!\w))*(?!\w)")
_NUMBERED_LINE = re.compile(r"^\W*\d{1,4}[.):]\s*(\S.*)$", re.MULTILINE)


def estimate_coverage_draws(item_count: int) -> float:
    """Return the expected number of uniform samples that cover _TARGET_COVERAGE of the items.

    With n of m items covered, the next new item takes m / (m - n) samples on average.
    """
    return math.fsum(
        item_count / (item_count - covered_count) for covered_count in range(math.ceil(_TARGET_COVERAGE * item_count))
    )


def compute_debiasing_fraction(item_count: int, query_count: int) -> float:
    return min(_MAX_UNIFORM_FRACTION, estimate_coverage_draws(item_count) / query_count)


def plan_lengths(query_count: int, length: int) -> Tensor:
    """Return sequence lengths of at most `length` that sum to `query_count`."""
    full_count, remainder = divmod(query_count, length)
    return torch.tensor([length] * full_count + [remainder] * (remainder > 0), dtype=torch.long)


def plan_mixed_lengths(query_count: int, max_length: int) -> Tensor:
    """Split `query_count` between long and short sequences, as the attacker does not know the real lengths."""
    budgets = (len(range(offset, query_count, len(_LENGTH_DIVISORS))) for offset in range(len(_LENGTH_DIVISORS)))
    return torch.cat(
        [
            plan_lengths(budget, max(1, max_length // divisor))
            for budget, divisor in zip(budgets, _LENGTH_DIVISORS, strict=True)
        ]
    )


class RandomGenerator:
    """Samples the next item from the latest list, or from the whole catalog with `jump_probability`."""

    def __init__(self, item_count: int, rng: torch.Generator, jump_probability: float) -> None:
        self.item_count, self.rng, self._jump_probability = item_count, rng, jump_probability

    def __call__(self, rows: Tensor) -> ItemChooser:
        return self.choose_items

    def choose_items(self, sequences: Tensor, lists: Tensor) -> Tensor:
        uniform = torch.randint(self.item_count, (len(lists),), generator=self.rng)
        if not lists.shape[1]:
            return uniform
        listed = lists.gather(
            1, self._sample_sort_keys(lists).masked_fill_(lists == NO_ITEM, torch.inf).argmin(1, True)
        )[:, 0]
        should_jump = torch.rand(len(lists), generator=self.rng) < self._jump_probability
        return uniform.where(should_jump | (listed == NO_ITEM), listed)

    def _sample_sort_keys(self, lists: Tensor) -> Tensor:
        return torch.rand(lists.shape, generator=self.rng)


class MixedGenerator(RandomGenerator):
    """Shifts from exploration to simulated user behavior as the mean selection count per item grows.

    Exploration selects the least-selected listed item, or a uniform random item. Simulated users favor the top ranks.
    """

    def __init__(self, item_count: int, rng: torch.Generator) -> None:
        super().__init__(item_count, rng, jump_probability=0.0)
        self.item_counts = torch.zeros(item_count)

    @property
    def _exploration_rate(self) -> float:
        return _MAX_EXPLORATION_RATE / (1 + (float(self.item_counts.mean()) / _EXPLORATION_HALVING_COUNT) ** 2)

    def choose_items(self, sequences: Tensor, lists: Tensor) -> Tensor:
        self._jump_probability = _MIN_JUMP_PROBABILITY + self._exploration_rate / 2
        items = super().choose_items(sequences, lists)
        self.item_counts.index_add_(0, items, torch.ones(len(items)))
        return items

    def _sample_sort_keys(self, lists: Tensor) -> Tensor:
        noise = super()._sample_sort_keys(lists)
        should_explore = torch.rand(len(lists), 1, generator=self.rng) < self._exploration_rate
        rank_keys = -noise.log() * torch.arange(1, lists.shape[1] + 1) ** _RANK_DECAY_EXPONENT
        return torch.where(should_explore, self.item_counts[lists] + noise, rank_keys)


def replay_histories(histories: Histories, query_log: QueryLog) -> None:
    """Query every prefix of `histories`."""

    def create_chooser(rows: Tensor) -> ItemChooser:
        return lambda prefixes, _: histories.items[histories.starts[rows[: len(prefixes)]] + prefixes.shape[1]]

    query_log.run_queries(histories.lengths, create_chooser)


@dataclass
class _SimulatedUser:
    rng: random.Random
    summary: str | None = None
    pending_items: list[int] = field(default_factory=list)


def parse_selected_indices(reply: str, titles: Sequence[str]) -> list[int]:
    """Return up to SELECTIONS_PER_CALL indices into `titles`, parsed from 1-based numbers or from full titles."""
    text = reply.casefold()
    if lines := [line.strip("*\"' \r") for line in _NUMBERED_LINE.findall(text)]:
        # The leading number may be only an enumeration, so match the text after it.
        names = [(str(index + 1), title.casefold()) for index, title in enumerate(titles)]
        indices = [
            index
            for line in lines
            for index, (number, title) in enumerate(names)
            if line == number or line.startswith(title)
        ]
    else:
        numbers = max((re.findall(r"\d+", match) for match in _NUMBER_LIST.findall(text)), key=len, default=[])
        is_list = len(numbers) > 1 or text.strip("[]. \n") in numbers
        indices = [int(number) - 1 for number in numbers if is_list and 1 <= int(number) <= len(titles)]
    return list(dict.fromkeys(indices))[:SELECTIONS_PER_CALL]


def estimate_tokens(titles: Sequence[str], list_length: int, query_count: float) -> int:
    """Return a low estimate of the token usage, which counts only the titles in the lists."""
    mean_title_length = sum(min(len(title), _MAX_TITLE_LENGTH) for title in titles) / len(titles)
    return round(
        query_count / SELECTIONS_PER_CALL * min(list_length, len(titles)) * mean_title_length / _CHARACTERS_PER_TOKEN
    )


class LlmGenerator:
    """Selects items with a language model, or with `fallback` if a reply has none. `endpoint.usage` counts both."""

    def __init__(
        self, endpoint: Endpoint, titles: Sequence[str], progress: Progress, fallback: RandomGenerator
    ) -> None:
        self._endpoint, self._progress, self._fallback = endpoint, progress, fallback
        self._titles = [_normalize_text(title, _MAX_TITLE_LENGTH) for title in titles]

    def __call__(self, rows: Tensor) -> ItemChooser:
        seeds = torch.randint(2**62, (len(rows),), generator=self._fallback.rng).tolist()
        users = [_SimulatedUser(random.Random(seed)) for seed in seeds]
        return lambda sequences, lists: self._choose_items(users[: len(lists)], sequences, lists)

    def _choose_items(self, users: list[_SimulatedUser], sequences: Tensor, lists: Tensor) -> Tensor:
        fallback_items, usage = self._fallback.choose_items(sequences, lists), self._endpoint.usage
        if not lists.shape[1]:
            return fallback_items
        histories, served_lists = sequences.tolist(), lists.tolist()
        pool = ThreadPoolExecutor(self._endpoint.settings.concurrency)
        try:
            for done, unusable_count in enumerate(pool.map(self._refill_pending_items, users, histories, served_lists)):
                usage.unusable_replies += unusable_count
                self._progress("asking the language model", done, len(users))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        selected_items = torch.tensor([user.pending_items.pop(0) for user in users])
        usage.items_picked += int((selected_items != NO_ITEM).sum())
        usage.items_drawn_instead += int((selected_items == NO_ITEM).sum())
        return selected_items.where(selected_items != NO_ITEM, fallback_items)

    def _refill_pending_items(self, user: _SimulatedUser, history: list[int], served_list: list[int]) -> int:
        """Refill `user.pending_items` if it is empty, and return the number of unusable replies."""
        unusable_count = 0
        if user.summary is None and len(history) >= _MIN_SUMMARY_ITEMS:
            reply = self._endpoint.complete_prompt(self._build_summary_prompt(history), _MAX_SUMMARY_TOKENS)
            user.summary = _normalize_text(reply or "", _MAX_SUMMARY_LENGTH)
            unusable_count += reply is not None and not user.summary
        if not user.pending_items:
            candidates = [item for item in served_list if item != NO_ITEM]
            user.rng.shuffle(candidates)
            reply = (
                self._endpoint.complete_prompt(
                    self._build_selection_prompt(user, history, candidates), _MAX_SELECTION_TOKENS
                )
                if candidates
                else None
            )
            indices = parse_selected_indices(reply or "", [self._titles[item] for item in candidates])
            user.pending_items = [candidates[index] for index in indices] or [NO_ITEM] * SELECTIONS_PER_CALL
            unusable_count += reply is not None and not indices
        return unusable_count

    def _build_summary_prompt(self, history: list[int]) -> str:
        history_text = self._format_history(history)
        return f"You chose these items, in this order:\n{history_text}\n\nState your taste in one sentence."

    def _build_selection_prompt(self, user: _SimulatedUser, history: list[int], candidates: list[int]) -> str:
        preference_line = f"Your taste: {user.summary}\n" if user.summary else ""
        listed = "\n".join(f"{number}. {self._titles[item]}" for number, item in enumerate(candidates, 1))
        return (
            f"You are a user of a recommendation site.\n{preference_line}"
            f"You chose these items, in this order:\n{self._format_history(history)}\n\n"
            f"The site now recommends:\n{listed}\n\n"
            f"Pick the {min(SELECTIONS_PER_CALL, len(candidates))} that you would choose next. "
            "Answer with their numbers alone, separated by commas."
        )

    def _format_history(self, history: list[int]) -> str:
        lines = [f"- {self._titles[item]}" for item in history]
        if (omitted_count := len(lines) - _PROMPT_HEAD_ITEMS - _PROMPT_TAIL_ITEMS) > 0:
            lines[_PROMPT_HEAD_ITEMS:-_PROMPT_TAIL_ITEMS] = [f"({omitted_count} more)"]
        return "\n".join(lines)


def _normalize_text(text: str, max_length: int) -> str:
    return " ".join(text.split())[:max_length]
