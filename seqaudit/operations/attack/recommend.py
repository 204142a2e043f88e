"""The recommend operation: the list that a site would serve for each given history."""

from collections.abc import Sequence

from seqaudit.core.errors import InputError
from seqaudit.core.records import Recommendation
from seqaudit.evaluation.ranking import NO_ITEM, Ranker, compute_top_lists
from seqaudit.models.devices import full_precision
from seqaudit.models.histories import Histories
from seqaudit.models.recommender import Recommender
from seqaudit.operations.attack.spec import Query, RecommendSpec


def build_histories(model: Recommender, rows: Sequence[Sequence[int]], queries: Sequence[Query]) -> Histories:
    """Return `rows`, the item indices of `queries`, with their timestamps if the model uses them."""
    if not model.uses_timestamps:
        return Histories.from_rows(rows, model.device)
    timestamps = [query.timestamps for query in queries if query.timestamps is not None]
    query_timestamps = [query.query_timestamp for query in queries if query.query_timestamp is not None]
    if min(len(timestamps), len(query_timestamps)) < len(queries):
        raise InputError(
            "this model uses time, so every history needs timestamps (one for each item) and query_timestamp "
            "(the time of the recommendation)"
        )
    return Histories.from_rows(rows, model.device, timestamps, query_timestamps)


@full_precision()
def run_recommend(model: Recommender, queries: Sequence[Query], spec: RecommendSpec) -> list[Recommendation]:
    """Return a recommendation for each of `queries`. The history in `spec` is not used."""
    histories = build_histories(model, [model.items.get_indices(query.sequence) for query in queries], queries)
    result = compute_top_lists(Ranker(model, spec.keep_seen, guard_depth=spec.guard_depth), None, histories, spec.k)
    counts = (result.top != NO_ITEM).sum(1).tolist()
    return [
        Recommendation(items=model.items.get_ids(items[:count]), scores=scores[:count])
        for count, items, scores in zip(counts, result.top.tolist(), result.top_scores.tolist(), strict=True)
    ]
