"""Importer for `replay.nn.sequential.SasRec` and the deprecated SasRec in `replay.models.nn`."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from seqaudit.checkpoints.importers.base import (
    QUERY_NORM,
    Checkpoint,
    ImportedModel,
    ItemIds,
    SavedConfig,
    StateDict,
    Weights,
    build_listed_block_keys,
    build_token_table,
    build_unsupported_error,
    prepend_padding_row,
    take_layers,
)
from seqaudit.checkpoints.inert_pickle import as_dict
from seqaudit.checkpoints.settings import LIBRARY_SOURCE, SettingValues, list_head_counts
from seqaudit.checkpoints.side_files import REPLAY_PATTERNS, read_side_file
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.data.lazy_log import LazyLog
from seqaudit.models.architectures import Settings, TransformerSettings

SOURCE = "RePlay"
_EMBEDDER = r"model\.body\.embedder\.feature_embedders\.(.+)\.emb\.weight"
_DEPRECATED_TABLE = "_model.item_embedder.item_emb.weight"
MARKER = f"{_EMBEDDER}|{_DEPRECATED_TABLE}"


@dataclass(frozen=True)
class _Layout:
    blocks: str
    positions: str
    final_norm: str
    final_norm_epsilon: float
    attends_to_zeroed_padding: bool


_CURRENT = _Layout(
    "model.body.encoder.", "model.body.embedding_aggregator.pe.weight", "model.body.output_normalization", 1e-5, False
)
_DEPRECATED = _Layout(
    "_model.sasrec_layers.",
    "_model.item_embedder.pos_emb.pe.weight",
    "_model.output_normalization.last_layernorm",
    1e-8,
    True,
)


class _DeprecatedParameters(SavedConfig):
    head_count: int | None = None
    ti_modification: Literal[False] = False


def import_checkpoint(checkpoint: Checkpoint) -> ImportedModel:
    state, resolver = checkpoint.state, checkpoint.resolver
    layout = _DEPRECATED if _DEPRECATED_TABLE in state else _CURRENT
    table, feature = (
        (_take_deprecated_table(checkpoint), None) if layout is _DEPRECATED else _take_current_table(checkpoint)
    )
    item_count, width = len(table) - 1, table.shape[1]
    blocks, positions = build_listed_block_keys(layout.blocks, QUERY_NORM), state.take(layout.positions, 2)
    resolver.record("max_len", len(positions))
    resolver.require_one_of("heads", list_head_counts(width), "the num_heads that the model was built with")
    resolver.require_one_of("activation", ["relu", "gelu", "sigmoid"], "relu if SasRec.from_params built it")
    resolver.set_default("final_norm_epsilon", layout.final_norm_epsilon, LIBRARY_SOURCE)
    fields = {
        "width": width,
        "layers": blocks.count_blocks(state),
        "feed_forward_width": blocks.get_feed_forward_width(state),
        "causal": True,
        "norms": QUERY_NORM,
        "norm_epsilon": 1e-8,
        "embedding_scale": math.sqrt(width),
        "positions": "slots",
        "attend_padding": layout.attends_to_zeroed_padding,
        "zero_padding": layout.attends_to_zeroed_padding,
    }

    def build_settings(setting_values: SettingValues) -> Settings:
        return TransformerSettings.parse({**fields, **setting_values})

    return ImportedModel(
        "sasrec", item_count, build_settings, partial(find_ids, checkpoint.path.parent, feature, item_count)
    )


def convert_weights(state: StateDict, _: Settings) -> Weights:
    if _DEPRECATED_TABLE in state:
        layout, tokens = _DEPRECATED, build_token_table(state.take(_DEPRECATED_TABLE, 2), slice(-1), -1)
    else:
        # The padding row must remain zero, because it is the only record of the padding index.
        table = state.take(state.find_matches(_EMBEDDER)[0][0], 2)
        layout, tokens = _CURRENT, build_token_table(table, slice(-1), None)
    weights = build_listed_block_keys(layout.blocks, QUERY_NORM).take(state)
    weights |= take_layers(state, {"encoder.final_norm": layout.final_norm})
    return weights | {"tokens": tokens, "encoder.positions": prepend_padding_row(state.take(layout.positions, 2))}


def _take_current_table(checkpoint: Checkpoint) -> tuple[Tensor, str]:
    first_match, *other_matches = checkpoint.state.find_matches(_EMBEDDER)
    if other_matches:
        raise build_unsupported_error(
            f"more inputs than item ids: {quote_value(first_match[1])} and {quote_value(other_matches[0][1])}"
        )
    table = checkpoint.state.take(first_match[0], 2)
    # The padding index is not saved, but its row is zero-initialized and never receives a gradient.
    if table[-1].any():
        raise build_unsupported_error(
            "a padding_value other than the number of items, which shifts RePlay's own scores"
        )
    return table, first_match[1]


def _take_deprecated_table(checkpoint: Checkpoint) -> Tensor:
    state, parameters = checkpoint.state, _DeprecatedParameters.parse(as_dict(checkpoint.saved.get("hyper_parameters")))
    if parameters.head_count is not None:
        checkpoint.resolver.record("heads", parameters.head_count)
    checkpoint.resolver.record("activation", "relu", LIBRARY_SOURCE)
    for name in (_DEPRECATED_TABLE, _DEPRECATED.positions):
        state.tie(name.replace("_model.", "_model._head._"), name)
    return state.take(_DEPRECATED_TABLE, 2)


class _Rule(BaseModel):
    column: str = ""
    mapping: dict[str, int] = Field(default_factory=dict)


class _Encoder(BaseModel):
    features_columns: dict[str, list[str]] = Field(default_factory=dict)
    encoding_rules: dict[str, _Rule] = Field(default_factory=dict)


class _SideFile(BaseModel):
    init_args: _Rule = _Rule()
    encoder: _Encoder = _Encoder()


def find_ids(directory: Path, feature: str | None, item_count: int, log: LazyLog | None) -> ItemIds:
    """Read the item ids from side files in `directory`, or infer them from `log`.

    `feature` is the name of the item column, or None if the checkpoint does not record it.
    """
    matching_rules = [
        (path, rule) for path, rule in _iter_item_rules(directory, feature) if _covers_all_indices(rule, item_count)
    ]
    if matching_rules:
        path, rule = matching_rules[0]
        if any(other.mapping != rule.mapping for _, other in matching_rules):
            raise InputError("the *.replay directories contain differing ids. Pass the model's ids with --items")
        source = f"the ids are the column {rule.column[:60]} of {path.relative_to(directory)}"
        return ItemIds(sorted(rule.mapping, key=rule.mapping.__getitem__), source)
    if log is not None and len(items := log.interactions.items) == item_count:
        are_integers = all(re.fullmatch("-?[0-9]{1,30}", item) for item in items)
        source = f"the ids are those of {log.interactions.summary.name} in ascending order"
        return ItemIds(sorted(items, key=int) if are_integers else sorted(items), source, is_inferred=True)
    raise InputError(
        f"RePlay saves item ids separately, and the checkpoint's directory has no mapping of {item_count:,} items. "
        "Copy the encoder's or tokenizer's *.replay directory there, or pass the ids with --items, "
        "or the training log with --data"
    )


def _covers_all_indices(rule: _Rule, item_count: int) -> bool:
    return sorted(rule.mapping.values()) == list(range(item_count))


def _iter_item_rules(directory: Path, feature: str | None) -> Iterator[tuple[Path, _Rule]]:
    """Yield the encoding rules of item columns. Rules of other columns have the same structure, and are skipped."""
    for path in sorted(path for pattern in REPLAY_PATTERNS for path in directory.glob(pattern) if path.is_file()):
        try:
            saved = _SideFile.model_validate_json(read_side_file(path))
        except ValidationError:
            raise InputError(f"{path.relative_to(directory)} is damaged: restore it, or pass --items") from None
        if saved.init_args.column == feature:
            yield path, saved.init_args
        for column in saved.encoder.features_columns.get("ITEM_ID", []):
            yield path, saved.encoder.encoding_rules.get(column, _Rule())
