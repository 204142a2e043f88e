"""The attacker's only access to the target model: a query-counting oracle, and the log of its responses."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from seqaudit.core.errors import SeqauditError
from seqaudit.core.step_cache import Arrays, StepCache
from seqaudit.evaluation import ranking
from seqaudit.evaluation.ranking import NO_ITEM, Ranker
from seqaudit.models.devices import full_precision
from seqaudit.models.histories import INSERT, EditedHistories, Histories, pad_histories
from seqaudit.models.recommender import EncodedHistories, Recommender

_MAX_CACHED_APPENDS = 10
# A batch of new sessions. Each call appends one item to each of the first len(items) histories, and returns their
# lists.
SessionBatch = Callable[[Tensor], Tensor]
_SESSION_BATCH_SIZE = 256
_COUNT_CHUNK_SIZE = 10_000
# Maps the sequences [rows, step] and their latest lists [rows, n] to the next items. At step 0, n is 0.
ItemChooser = Callable[[Tensor, Tensor], Tensor]
# Creates the ItemChooser for a batch of sequences, given their indices in the `lengths` of QueryLog.run_queries.
QueryGenerator = Callable[[Tensor], ItemChooser]


@dataclass(frozen=True)
class ServingConfig:
    """How the target model's ranking is served. The attacker knows every field."""

    item_count: int
    list_length: int
    keep_seen: bool = False
    replaced_share: float = 0.0
    guard_depth: int = 0
    event_interval: float = 0.0  # seconds between a session's events, for a model that uses timestamps


def get_served_lists(
    model: Recommender, states: Tensor | None, histories: Histories, length: int, keep_seen: bool, guard_depth: int = 0
) -> Tensor:
    """Return [rows, up to length] lists on the CPU, padded with NO_ITEM if there are too few candidates."""
    return ranking.compute_top_lists(
        Ranker(model, keep_seen, guard_depth=guard_depth), states, histories, length
    ).top.cpu()


def replace_random_items(
    lists: Tensor, histories: Histories, serving_config: ServingConfig, rng: torch.Generator
) -> Tensor:
    """Replace each list entry, with probability `replaced_share`, by a random eligible item that is not listed."""
    if not serving_config.replaced_share:
        return lists
    should_replace = torch.rand(lists.shape, generator=rng) < serving_config.replaced_share
    excluded_items = lists if serving_config.keep_seen else torch.cat([lists, pad_histories(histories).cpu()], 1)
    candidates = torch.randint(serving_config.item_count, (len(lists), 4 * lists.shape[1]), generator=rng)
    values, order = torch.cat([excluded_items, candidates], 1).sort(stable=True)
    is_first = values.diff(prepend=values[:, :1] - 1) != 0
    is_new = torch.empty_like(is_first).scatter_(1, order, is_first)[:, excluded_items.shape[1] :]
    replacement_numbers = should_replace.cumsum(1)
    replacements = candidates.gather(1, (~is_new).argsort(stable=True)).gather(
        1, (replacement_numbers - 1).clamp(min=0)
    )
    return torch.where(should_replace & (replacement_numbers <= is_new.sum(1, True)), replacements, lists)


class Oracle:
    """Returns item lists without scores, counts each list as one query, and enforces `budget`."""

    def __init__(self, model: Recommender, serving_config: ServingConfig, budget: int, seed: int) -> None:
        self.serving_config, self.budget, self.query_count = serving_config, budget, 0
        self._model, self.rng = model, torch.Generator().manual_seed(seed)

    def open_sessions(self) -> SessionBatch:
        config = self.serving_config
        encoder = _IncrementalEncoder(self._model, config)

        @full_precision()
        def append_items(items: Tensor) -> Tensor:
            if self.query_count + len(items) > self.budget:
                raise SeqauditError(
                    f"the attacker exceeded the query budget of {self.budget}. This is a bug in seqaudit"
                )
            self.query_count += len(items)
            states, histories = encoder.append_items(items)
            lists = get_served_lists(
                self._model, states, histories, config.list_length, config.keep_seen, config.guard_depth
            )
            return replace_random_items(lists, histories, config, self.rng)

        return append_items


class _IncrementalEncoder:
    """Encodes histories that grow by one item per call. New items are insertions, which reuses the prefix cache."""

    def __init__(self, model: Recommender, serving_config: ServingConfig) -> None:
        self._model, self._serving_config = model, serving_config
        self._recent_states: deque[Tensor] = deque(maxlen=serving_config.guard_depth + 1)  # newest first
        self._columns: list[Tensor] = []
        self._base: tuple[Histories, EncodedHistories] | None = None
        self._base_length = 0

    def append_items(self, items: Tensor) -> tuple[Tensor | None, Histories]:
        """Return the states for Ranker, or None if no earlier computation can be reused, and the histories."""
        self._columns.append(items.to(self._model.device))
        item_matrix = torch.stack([column[: len(items)] for column in self._columns], 1)
        rows, length = torch.arange(len(item_matrix), device=item_matrix.device), item_matrix.shape[1]
        histories = Histories(item_matrix.flatten(), rows * length, torch.full_like(rows, length))
        if self._model.uses_timestamps:
            times = (
                torch.arange(length + 1, dtype=torch.double, device=rows.device) * self._serving_config.event_interval
            )
            return None, replace(
                histories, timestamps=times[:-1].repeat(len(rows)), query_timestamps=times[-1].repeat(len(rows))
            )
        states = self._encode_matrix(item_matrix, histories)
        if not self._serving_config.guard_depth:
            return states, histories
        # The guard's shorter histories are those of the previous calls. Ranker ignores the states of empty histories.
        self._recent_states.extendleft([states] * (1 if self._recent_states else self._serving_config.guard_depth + 1))
        return torch.stack([recent[: len(rows)] for recent in self._recent_states], 1), histories

    def _encode_matrix(self, item_matrix: Tensor, histories: Histories) -> Tensor:
        rows, length = torch.arange(len(item_matrix), device=item_matrix.device), item_matrix.shape[1]
        if self._base is None or length - self._base_length > _MAX_CACHED_APPENDS:
            self._base, self._base_length = (histories, self._model.encode_with_cache(histories)), length
            return self._base[1].states
        appended_items = item_matrix[:, self._base_length :]
        edits = torch.stack(
            [
                torch.full_like(appended_items, INSERT),
                torch.full_like(appended_items, self._base_length),
                appended_items,
            ],
            -1,
        )
        return self._model.encode_edited(EditedHistories(self._base[0], rows, edits), self._base[1])


@dataclass(frozen=True)
class QueryCache:
    """Caches each batch of queries, with the state of the query generators after it."""

    steps: StepCache
    get_generator_state: Callable[[], Arrays]
    set_generator_state: Callable[[Arrays], None]


class QueryLog:
    """Query q is the prefix of its sequence that ends at `items[q]`, and `lists[q]` is its response."""

    def __init__(self, oracle: Oracle, on_query: Callable[[int], None], cache: QueryCache | None = None) -> None:
        self._cache = cache or QueryCache(StepCache(), dict, lambda _state: None)
        self._oracle, self._on_query, self.serving_config = oracle, on_query, oracle.serving_config
        self._items = torch.zeros(oracle.budget, dtype=torch.long)
        self._starts = torch.zeros(oracle.budget, dtype=torch.long)
        self._lists = torch.empty(
            oracle.budget, min(self.serving_config.list_length, self.serving_config.item_count), dtype=torch.int32
        )
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def items(self) -> Tensor:
        return self._items[: len(self)]

    @property
    def lists(self) -> Tensor:
        return self._lists[: len(self)]

    @property
    def sequences(self) -> Histories:
        starts, lengths = self._starts[: len(self)].unique_consecutive(return_counts=True)
        return Histories(self.items, starts, lengths)

    def get_prefixes(self, queries: Tensor) -> Histories:
        starts = self._starts[queries]
        return Histories(self.items, starts, queries - starts + 1)

    def count_listings(self, top_count: int | None = None) -> Tensor:
        """Return, per item, the number of lists that contain it in their first `top_count` entries."""
        counts = torch.zeros(self.serving_config.item_count + 1, dtype=torch.long)
        for chunk in self.lists[:, :top_count].split(_COUNT_CHUNK_SIZE):
            counts += (chunk - NO_ITEM).flatten().bincount(minlength=len(counts))
        return counts[1:]

    def run_queries(self, lengths: Tensor, generator: QueryGenerator) -> None:
        """Generate and query sequences of `lengths`, each in a new session."""
        if not len(lengths):
            return
        for rows in lengths.argsort(descending=True, stable=True).split(_SESSION_BATCH_SIZE):
            start = len(self)
            if arrays := self._cache.steps.read_step(str(start)):
                self._restore_batch(arrays)
            else:
                self._run_session_batch(lengths[rows], generator(rows))
                self._cache.steps.write_step(str(start), partial(self._dump_batch, start))

    @property
    def _columns(self) -> dict[str, Tensor]:
        return {"items": self._items, "starts": self._starts, "lists": self._lists}

    def _dump_batch(self, start: int) -> Arrays:
        batch = {name: column[start : len(self)].numpy() for name, column in self._columns.items()}
        return batch | {"oracle_random": self._oracle.rng.get_state().numpy()} | self._cache.get_generator_state()

    def _restore_batch(self, arrays: Arrays) -> None:
        query_count = len(arrays["items"])
        for name, column in self._columns.items():
            column[len(self) : len(self) + query_count] = torch.from_numpy(arrays[name])
        self._count += query_count
        self._oracle.query_count += query_count
        self._oracle.rng.set_state(torch.from_numpy(arrays["oracle_random"]))
        self._cache.set_generator_state(arrays)

    def _run_session_batch(self, lengths: Tensor, choose_items: ItemChooser) -> None:
        starts, append_items = len(self) + lengths.cumsum(0) - lengths, self._oracle.open_sessions()
        lists = torch.empty(len(lengths), 0, dtype=torch.long)
        for step in range(int(lengths[0])):
            self._on_query(self._oracle.query_count)
            active_starts = starts[lengths > step]
            items = choose_items(self._items[active_starts[:, None] + torch.arange(step)], lists[: len(active_starts)])
            lists = append_items(items)
            self._items[active_starts + step], self._starts[active_starts + step] = items, active_starts
            self._lists[active_starts + step] = lists.int()
        self._count += int(lengths.sum())


def get_query_indices(sequences: Histories) -> Tensor:
    """Return the query indices of `sequences`, a subset of QueryLog.sequences, concatenated in order."""
    shifts = sequences.starts - (sequences.lengths.cumsum(0) - sequences.lengths)
    return shifts.repeat_interleave(sequences.lengths) + torch.arange(int(sequences.lengths.sum()))
