"""A Recommender that calls a Python function, which maps histories of item ids to scores or to top-k lists."""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.core.records import ModelSummary
from seqaudit.core.specs import ThreatSpec
from seqaudit.core.validation import Id, Spec, coerce_to_builtin
from seqaudit.data.lazy_log import LazyLog
from seqaudit.models.architectures import MAX_WINDOW
from seqaudit.models.black_box import BlackBoxRecommender
from seqaudit.models.cooccurrence import compute_cooccurrence_vectors
from seqaudit.models.histories import INSERT, AnyHistories, EditedHistories, pad_histories
from seqaudit.models.item_map import ItemMap

# Method auto may use this fraction of max_queries for the exact method. The surveys and controls use the rest.
_EXACT_QUERY_FRACTION = 0.5
_FINGERPRINT_ITEMS = 20


class FunctionSpec(Spec):
    items: list[Id] = Field(min_length=2, description="the catalog, in the order of the score columns")
    max_len: int = Field(ge=1, le=MAX_WINDOW, description="the number of newest items that the function receives")
    top_k: int | None = Field(None, ge=1, description="the function returns up to this many ids, instead of scores")
    takes_timestamps: bool = Field(False, description="the function also receives event and query timestamps")
    batch_size: int = Field(256, ge=1, description="the maximum number of histories per call")
    max_queries: int = Field(20_000_000, ge=100, description="the maximum number of histories per attack or audit")


class FunctionRecommender(BlackBoxRecommender):
    """In a top-k list, the item at index i has the score top_k - i, and an unlisted item has -inf."""

    def __init__(
        self,
        function: Callable[..., Any],
        spec: FunctionSpec,
        items: ItemMap,
        summary: ModelSummary,
        embeddings: Tensor,
    ) -> None:
        super().__init__(items, summary, embeddings, spec.takes_timestamps)
        self._function, self._spec, self.top_k = function, spec, spec.top_k
        self._ids = np.array(items.ids, object)
        self._threat: ThreatSpec | None = None
        self._is_eligible: Tensor | None = None
        self._required_count = 0  # of candidates in a full list
        self.query_count = 0
        # A function's actual FLOP count is unknown. With this value, the planner's FLOP limits scale with max_queries.
        exact_flops = 1e9 * ThreatSpec.model_fields["exact_limit"].default
        self.forward_flops = exact_flops / (_EXACT_QUERY_FRACTION * spec.max_queries)
        self.require_deterministic()
        # A function has no weights to hash, so its catalog and its rankings of the probe histories identify it.
        rankings = self.encode(self.create_probe_histories()).argsort(dim=1, descending=True, stable=True)
        fingerprint = self._ids.tolist(), self._ids[rankings[:, :_FINGERPRINT_ITEMS]].tolist()
        summary.sha256 = hashlib.sha256(repr(fingerprint).encode()).hexdigest()

    def refresh(self) -> Self:
        """Return a copy for one run, with its own query count."""
        model = copy.copy(self)
        model.query_count, model._threat, model._is_eligible = 0, None, None
        return model

    def prepare_run(self, spec: ThreatSpec) -> None:
        if self.top_k is None:
            return
        if spec.k > self.top_k:
            raise InputError(f"k is {spec.k}, but the function returns only top_k={self.top_k} items. Lower k")
        if spec.protocol == "sampled":
            raise InputError(
                "protocol sampled requires the scores of unlisted items. Use protocol full, or return scores"
            )
        self._threat, self._is_eligible, self._required_count = spec, None, spec.k
        if spec.guard_depth and not spec.keep_seen:
            # The guard also removes the items that it dropped from the history, which `encode` does not receive.
            self._required_count += spec.guard_depth + int(np.max(getattr(spec, "budget", 1)))
        if spec.eligible_items is not None:
            self._is_eligible = torch.from_numpy(np.isin(self._ids.astype(str), spec.eligible_items))

    def encode(self, histories: AnyHistories) -> Tensor:
        self.query_count += len(histories)
        if self.query_count > self._spec.max_queries:
            raise InputError(
                f"the run requires more than max_queries={self._spec.max_queries:,} histories. "
                "Increase it in from_function, or lower users, targets, budget or queries"
            )
        states = torch.empty(len(histories), len(self.items))
        for start in range(0, len(histories), self._spec.batch_size):
            rows = slice(start, start + self._spec.batch_size)
            batch = histories[rows]
            output = self._function(*self._build_arguments(batch))
            if self.top_k is None:
                states[rows] = _convert_to_matrix(
                    output, (len(batch), len(self.items)), "the function must return scores"
                )
            else:
                states[rows] = self._convert_lists(output, len(batch), self.top_k)
                self._require_known_ranks(states[rows], batch)
        return states

    def _build_arguments(self, histories: AnyHistories) -> list[list[Any]]:
        lengths = self.get_window_lengths(histories.lengths)
        positions = (histories.lengths - lengths)[:, None] + torch.arange(int(lengths.max()))

        def trim_rows(padded: np.ndarray | Tensor) -> list[list[Any]]:
            return [row[:length] for row, length in zip(padded.tolist(), lengths.tolist(), strict=True)]

        arguments = [trim_rows(self._ids[histories.gather_items(positions).numpy()])]
        if self.uses_timestamps:
            arguments.append(trim_rows(histories.gather_timestamps(positions)))
            arguments.append(histories.gather_timestamps(histories.lengths[:, None])[:, 0].tolist())
        return arguments

    def _convert_lists(self, output: Any, row_count: int, top_k: int) -> Tensor:
        lists = coerce_to_builtin(output, depth=2)
        is_valid = isinstance(lists, list) and len(lists) == row_count
        if not (is_valid and all(isinstance(ids, list) and len(ids) <= top_k for ids in lists)):
            raise InputError(f"the function must return one list of at most {top_k=} ids per history")
        scores = np.full((row_count, len(self.items)), -np.inf, np.float32)
        for row, ids in enumerate(lists):
            try:
                indices = self.items.get_indices(map(str, ids))
            except InputError as error:
                raise InputError(f"the function returned an {error}. Drop such ids, or add them to items") from None
            if len(set(indices)) < len(indices):
                raise InputError(f"the function returned a list with a repeated id: {quote_value(ids, 200)}")
            scores[row, indices] = top_k - np.arange(len(indices))
        return torch.from_numpy(scores)

    def _require_known_ranks(self, scores: Tensor, histories: AnyHistories) -> None:
        """Raise InputError if an unlisted item could be in the top k, once the non-candidates are removed.

        A list shorter than top_k is complete. A full one may have been truncated.
        """
        if (threat := self._threat) is None:
            return
        is_listed = scores != -torch.inf
        is_full = is_listed.sum(1) == self.top_k
        if self._is_eligible is not None:
            is_listed &= self._is_eligible
        if isinstance(histories, EditedHistories):
            # The items of a universal payload are not candidates, and an insertion may belong to one.
            rows, columns = (histories.edits[..., 0] == INSERT).nonzero(as_tuple=True)
            is_listed[rows, histories.edits[rows, columns, 2]] = False
        if not threat.keep_seen:
            if isinstance(histories, EditedHistories) and not threat.serving_filter:
                histories = histories.clean[histories.user_indices]
            is_listed.scatter_(1, pad_histories(histories), False)
        counts = is_listed.sum(1)[is_full]
        if self.top_k != len(self.items) and (counts < self._required_count).any():
            raise InputError(
                f"only {int(counts.min())} of a list's top_k={self.top_k} items are eligible, unseen and not inserted, "
                f"so the top k={threat.k} is unknown. Return longer lists"
                + ("" if threat.keep_seen else ", or set keep_seen if they are served as is")
            )


def _convert_to_matrix(values: Any, shape: tuple[int, int | None], requirement: str) -> Tensor:
    """Return `values` as a float32 tensor of `shape`, in which None matches any size."""
    try:
        matrix = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, np.float32))
    except (TypeError, ValueError):
        matrix = None
    if matrix is None or matrix.ndim != 2 or len(matrix) != shape[0] or shape[1] not in (None, matrix.shape[1]):
        actual = type(values).__name__ if matrix is None else list(matrix.shape)
        hint = ". If it returns item ids, set top_k" if shape[1] else ""
        raise InputError(f"{requirement} of shape [{shape[0]}, {shape[1] or 'width'}]; got {actual}{hint}")
    return matrix.to("cpu", torch.float32)


def adapt_function(
    function: Callable[..., Any],
    ids: Sequence[str | int],
    embeddings: Any,
    log: LazyLog | None,
    fields: Mapping[str, Any],
) -> FunctionRecommender:
    if not callable(function):
        raise InputError(f"`function` must be callable; got {type(function).__name__}")
    spec = FunctionSpec.parse({"items": ids, **fields})
    items = ItemMap(spec.items)
    if embeddings is not None:
        vectors = _convert_to_matrix(embeddings, (len(items), None), "`embeddings` must be an array").clone()
        if not (vectors.numel() and vectors.isfinite().all()):
            raise InputError("`embeddings` is empty, or contains NaN or infinite values")
    elif log is not None:
        vectors = compute_cooccurrence_vectors(items, log.interactions)
    else:
        raise InputError("similarity requires item vectors: pass `embeddings`, or a log as `data` for co-occurrence")
    summary = ModelSummary(
        name=getattr(function, "__name__", type(function).__name__),
        sha256="",
        source="a Python function",
        architecture="custom",
        items=len(items),
        window=spec.max_len,
        own_ids=spec.top_k is not None,
        assumptions=[f"{name} = {value}, according to the caller" for name, value in fields.items()],
        similarity="cooccurrence" if embeddings is None else "embeddings",
    )
    return FunctionRecommender(function, spec, items, summary, vectors)
