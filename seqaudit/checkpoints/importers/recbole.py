"""Importer for RecBole's SASRec, BERT4Rec, NARM and GRU4Rec."""

from typing import Any, Literal

import torch
from pydantic import Field

from seqaudit.checkpoints.importers.base import (
    BlockKeys,
    Checkpoint,
    ImportedModel,
    ItemIds,
    SavedConfig,
    StateDict,
    Weights,
    build_unrecognized_error,
    build_unsupported_error,
    convert_padding_first_table,
    prepend_padding_row,
    take_gru,
    take_layers,
)
from seqaudit.checkpoints.inert_pickle import as_dict, get_attributes, get_qualified_name
from seqaudit.checkpoints.torch_file import EXPORT_ADVICE
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.data.lazy_log import LazyLog
from seqaudit.models.architectures import POST_NORM, RecurrentSettings, Settings, TransformerSettings

SOURCE = "RecBole"
MARKER = "item_embedding.weight"
# Much other code also has a weight named MARKER.
_DISTINCTIVE_KEYS = r"trm_encoder\..*|gru_layers\..*|v_t\.weight"
_BLOCKS = BlockKeys(
    "trm_encoder.layer.{}.",
    {
        "projection": "multi_head_attention.dense",
        "attention_norm": "multi_head_attention.LayerNorm",
        "expand": "feed_forward.dense_1",
        "contract": "feed_forward.dense_2",
        "output_norm": "feed_forward.LayerNorm",
    },
    ("multi_head_attention.query", "multi_head_attention.key", "multi_head_attention.value"),
)
_NARM_GRU, _GRU4REC_GRU = "gru", "gru_layers"
_BERT_HEAD = {"encoder.head": "output_ffn", "encoder.head_norm": "output_ln"}


class _Config(SavedConfig):
    model: Literal["SASRec", "BERT4Rec", "NARM", "GRU4Rec"]
    max_len: int = Field(alias="MAX_ITEM_LIST_LENGTH")


class _TransformerConfig(_Config):
    n_layers: int
    n_heads: int
    hidden_act: Literal["gelu", "relu", "swish", "tanh", "sigmoid"]
    # YAML parses a value such as 1e-12 as a string unless RecBole's loader is used.
    layer_norm_eps: float = Field(strict=False)


def import_checkpoint(checkpoint: Checkpoint) -> ImportedModel:
    state, saved = checkpoint.state, _read_saved_config(checkpoint)
    config = _Config.parse(saved)
    row_count, width = state.take(MARKER, 2).shape
    item_count = row_count - 1 - (config.model == "BERT4Rec")
    checkpoint.resolver.record("max_len", config.max_len)
    if config.model in ("SASRec", "BERT4Rec"):
        settings = _build_transformer_settings(checkpoint, width, _TransformerConfig.parse(saved))
    else:
        settings = _build_recurrent_settings(state, width, config)

    def get_ids(log: LazyLog | None) -> ItemIds:
        from seqaudit.checkpoints.importers.recbole_ids import rebuild_ids  # deferred, because it imports Polars

        return rebuild_ids(saved, item_count, log)

    return ImportedModel(config.model.lower(), item_count, lambda _: settings, get_ids)


def convert_weights(state: StateDict, settings: TransformerSettings | RecurrentSettings) -> Weights:
    if isinstance(settings, TransformerSettings):
        weights, has_mask = _take_transformer_weights(state, settings), not settings.causal
    else:
        weights, has_mask = _take_recurrent_weights(state, settings), False
    return weights | {"tokens": convert_padding_first_table(state.take(MARKER, 2), has_mask)}


def _read_saved_config(checkpoint: Checkpoint) -> dict[Any, Any]:
    config = get_attributes(checkpoint.saved.get("config"))
    if "final_config_dict" not in config:
        if not checkpoint.state.find_matches(_DISTINCTIVE_KEYS):
            raise build_unrecognized_error(list(checkpoint.state.raw_tensors))
        raise InputError(
            "the state dict has RecBole's keys, but the checkpoint lacks RecBole's settings (final_config_dict). "
            f"Pass the file that RecBole's trainer saved, not a bare state dict. For other code: {EXPORT_ADVICE}"
        )
    if not (model_class := get_qualified_name(config.get("model_class"))).startswith(
        "recbole.model.sequential_recommender."
    ):
        raise build_unsupported_error(
            f"the model class {quote_value(model_class, 120)}, not one of RecBole's sequential ones"
        )
    return as_dict(config["final_config_dict"])


def _build_transformer_settings(checkpoint: Checkpoint, width: int, config: _TransformerConfig) -> Settings:
    state = checkpoint.state
    checkpoint.resolver.record("heads", config.n_heads)
    checkpoint.resolver.record("activation", config.hidden_act)
    fields = {
        "width": width,
        "max_len": config.max_len,
        "layers": config.n_layers,
        "heads": config.n_heads,
        "feed_forward_width": _BLOCKS.get_feed_forward_width(state),
        "causal": config.model == "SASRec",
        "norms": POST_NORM,
        "activation": config.hidden_act,
        "norm_epsilon": config.layer_norm_eps,
        "embedding_norm": True,
    }
    if config.model == "BERT4Rec" and "output_bias" in state:
        fields |= {"drop_oldest": True, "head_activation": "gelu", "head_norm": True, "score_bias": True}
    elif config.model == "BERT4Rec":
        # In RecBole <= 1.1.1 the mask token occupies an extra position.
        fields["max_len"] = config.max_len + 1
    return TransformerSettings.parse(fields)


def _take_transformer_weights(state: StateDict, settings: TransformerSettings) -> Weights:
    weights = _BLOCKS.take(state) | take_layers(state, {"encoder.embedding_norm": "LayerNorm"})
    weights["encoder.positions"] = prepend_padding_row(state.take("position_embedding.weight", 2))
    if settings.score_bias:
        weights |= take_layers(state, _BERT_HEAD) | {"score_bias": state.retain("output_bias", 1)[1:]}
    return weights


def _build_recurrent_settings(state: StateDict, width: int, config: _Config) -> Settings:
    gru = _NARM_GRU if config.model == "NARM" else _GRU4REC_GRU
    layers, hidden = state.count_layers(gru + ".weight_ih_l{}"), state.take(f"{gru}.weight_hh_l0", 2).shape[1]
    fields = {"width": width, "max_len": config.max_len, "layers": layers, "hidden": hidden, "gru_bias": False}
    if config.model == "GRU4Rec":
        return RecurrentSettings.parse(fields | {"attention_activation": None, "output_bias": True})
    return RecurrentSettings.parse(fields | {"attention_activation": "sigmoid", "attention_softmax": False})


def _take_recurrent_weights(state: StateDict, settings: RecurrentSettings) -> Weights:
    if settings.attention_activation is None:
        return take_gru(state, _GRU4REC_GRU, settings.layers, has_bias=False) | take_layers(
            state, {"encoder.output": "dense"}
        )
    return take_gru(state, _NARM_GRU, settings.layers, has_bias=False) | {
        "encoder.key.weight": state.take("a_1.weight"),
        "encoder.query.weight": state.take("a_2.weight"),
        "encoder.weighting": state.take("v_t.weight", 2).flatten(),
        # RecBole concatenates the attention output first; Network concatenates it last.
        "encoder.output.weight": torch.roll(state.take("b.weight", 2), settings.hidden, 1),
    }
