"""Imports an ONNX file, which records neither item ids nor its input's padding scheme."""

import torch
from torch import Tensor

from seqaudit.checkpoints.importers.base import ItemIds, ModelCandidates, require_finite
from seqaudit.checkpoints.settings import SettingsResolver, SettingValues
from seqaudit.core.errors import InputError
from seqaudit.core.records import ModelSummary
from seqaudit.data.lazy_log import LazyLog
from seqaudit.models.black_box import OnnxRecommender
from seqaudit.models.cooccurrence import compute_cooccurrence_vectors
from seqaudit.models.item_map import ItemMap
from seqaudit.models.onnx_graph import OnnxGraph
from seqaudit.models.signature import MAX_SPECIAL_TOKENS, Signature, get_item_range

COOCCURRENCE = "cooccurrence"


def list_onnx_candidates(
    graph: OnnxGraph,
    ids: ItemIds,
    items: ItemMap,
    summary: ModelSummary,
    resolver: SettingsResolver,
    log: LazyLog | None,
    device: torch.device,
) -> ModelCandidates:
    """Record the graph's settings in `resolver`, and return the combinations with which the graph runs."""
    if graph.max_len is not None:
        resolver.record("max_len", graph.max_len)
    if resolver.get("max_len") is None:
        raise InputError("the graph's sequence length is dynamic. Specify it with --set max_len=N")
    resolver.require_one_of("padding", ["left", "right"], "the side on which a short history is padded")
    resolver.require_one_of("first_item", range(MAX_SPECIAL_TOKENS + 1), "the input index of the first id")
    resolver.get("padding_index")
    vectors = _load_similarity_vectors(graph, items, resolver, log)
    resolver.require_all_used()
    if resolver.get("embedding") == COOCCURRENCE:
        summary = summary.model_copy(update={"similarity": COOCCURRENCE})

    def build_model(setting_values: SettingValues) -> OnnxRecommender:
        first_item = setting_values["first_item"]
        fields = {name: value for name, value in setting_values.items() if name in Signature.model_fields}
        # Default to the unused index adjacent to the item range.
        fields.setdefault("padding_index", 0 if first_item else len(items))
        signature = Signature.parse(
            fields | {"takes_lengths": graph.takes_lengths, "takes_timestamps": graph.takes_timestamps}
        )
        embeddings = vectors[get_item_range("embeddings", len(vectors), len(items), first_item)].to(device)
        assumptions = (
            []
            if "padding_index" in setting_values
            else [f"padding_index = {signature.padding_index}, which no item has"]
        )
        assumptions.append("the scores follow the input indices, unless there is exactly one for each id")
        model_summary = summary.model_copy(update={"window": signature.max_len, "assumptions": assumptions})
        return OnnxRecommender(graph, items, model_summary, embeddings, signature)

    # Cache the models: they share the graph, so they use little memory, but are expensive to validate again.
    candidates, errors = [], []
    for setting_values in resolver.list_combinations():
        try:
            candidates.append((setting_values, build_model(setting_values)))
        except InputError as error:
            errors.append(error)
    if not candidates:
        raise errors[0]
    settings = [setting_values for setting_values, _ in candidates]
    return ModelCandidates(ids, settings, lambda setting_values: candidates[settings.index(setting_values)][1])


def _load_similarity_vectors(
    graph: OnnxGraph, items: ItemMap, resolver: SettingsResolver, log: LazyLog | None
) -> Tensor:
    sizes = graph.find_input_tables()
    # If no table fits the ids, a single one is still selected, so that the error reports its size.
    tables = [name for name, size in sizes.items() if 0 <= size - len(items) <= MAX_SPECIAL_TOKENS]
    if len(tables := tables or (list(sizes) if log is None else [])) == 1:
        resolver.set_default("embedding", tables[0], "the graph, which looks up its input there")
    if log is not None:
        resolver.set_default("embedding", COOCCURRENCE, "the default where no single table holds the input items")
    name = resolver.get("embedding")
    if name not in (None, COOCCURRENCE):
        require_finite({name: (table := graph.read_table(name))})
        return table
    if log is None:
        raise InputError(
            "similarity requires item embeddings. Specify their table with --set embedding=NAME, or pass a log with "
            "--data to compute them from co-occurrence"
        )
    return compute_cooccurrence_vectors(items, log.interactions)
