"""Importer for RecTools' SASRec, eSASRec, BERT4Rec and HSTU with the library's standard components."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import ConfigDict, Field
from torch import Tensor

from seqaudit.checkpoints.importers.base import (
    PRE_NORM,
    QUERY_NORM,
    BlockKeys,
    Checkpoint,
    ImportedModel,
    SavedConfig,
    StateDict,
    Weights,
    build_token_table,
    build_unsupported_error,
    map_norm_layers,
    prepend_padding_row,
    take_layers,
)
from seqaudit.checkpoints.inert_pickle import Stub, as_dict
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.models.architectures import MAX_WINDOW, Activation, HstuSettings, TransformerSettings

SOURCE = "RecTools"
MARKER = r"torch_model\.item_model\..*"

_MODULE_PREFIX = "rectools.models.nn."
_ITEM_BLOCK = "torch_model.item_model.item_net_blocks.{}."
_POSITIONS = "torch_model.pos_encoding_layer.pos_emb.weight"
_SASREC_LAYERS = "transformers.sasrec.SASRecTransformerLayers"
_LIGR_LAYERS = "transformers.ligr.LiGRLayers"
_SOFTMAX_LAYERS = [_SASREC_LAYERS, _LIGR_LAYERS, "transformers.net_blocks.PreLNTransformerLayers"]
_CAUSAL_PREPARATOR = "transformers.sasrec.SASRecDataPreparator"
# The supported import paths for each component. Any other class could compute different scores.
_COMPONENTS = {
    "item_net_block_types": ["item_net.IdEmbeddingsItemNet", "item_net.CatFeaturesItemNet"],
    "item_net_constructor_type": ["item_net.SumOfEmbeddingsConstructor"],
    "pos_encoding_type": ["transformers.net_blocks.LearnableInversePositionalEncoding"],
    "lightning_module_type": ["transformers.lightning.TransformerLightningModule"],
    "similarity_module_type": ["transformers.similarity.DistanceSimilarityModule"],
    "backbone_type": ["transformers.torch_backbone.TransformerTorchBackbone"],
}
_MODEL_COMPONENTS = {
    "SASRecModel": {"transformer_layers_type": _SOFTMAX_LAYERS, "data_preparator_type": [_CAUSAL_PREPARATOR]},
    "BERT4RecModel": {
        "transformer_layers_type": _SOFTMAX_LAYERS,
        "data_preparator_type": ["transformers.bert4rec.BERT4RecDataPreparator"],
    },
    "HSTUModel": {
        "transformer_layers_type": ["transformers.hstu.STULayers"],
        "data_preparator_type": [_CAUSAL_PREPARATOR],
    },
}
_SHARED_LAYERS = {
    "projection": "multi_head_attn.out_proj",
    "expand": "feed_forward.ff_linear_1",
    "contract": "feed_forward.ff_linear_2",
}
_BLOCK = "torch_model.transformer_layers.transformer_blocks.{}."
_SASREC_BLOCKS = BlockKeys(
    _BLOCK, _SHARED_LAYERS | map_norm_layers(QUERY_NORM, "q_layer_norm", "ff_layer_norm"), "multi_head_attn"
)
_PRE_NORM_BLOCKS = BlockKeys(
    _BLOCK, _SHARED_LAYERS | map_norm_layers(PRE_NORM, "layer_norm_1", "layer_norm_2"), "multi_head_attn"
)
_LIGR_GATES = {"attention_gate": "gating_linear_1", "feed_forward_gate": "gating_linear_2"}
_LIGR_ACTIVATIONS: dict[str, Activation] = {"swiglu": "swish", "gelu": "gelu", "relu": "relu"}
_HSTU_BLOCK = "torch_model.transformer_layers.stu_blocks.{}."
_HSTU_LAYERS = {"input_norm": "norm_input", "attention_norm": "norm_attn_output", "projection": "output_mlp"}

type _Settings = TransformerSettings | HstuSettings


class _Keywords(SavedConfig):
    """Rejects unknown keyword arguments, which could change the scores in another RecTools version."""

    model_config = ConfigDict(extra="forbid")


class _PositionKeywords(_Keywords):
    use_scale_factor: bool | None = None  # by default, only HSTU scales


class _SimilarityKeywords(_Keywords):
    distance: Literal["dot", "cosine"] | None = None  # by default, cosine for HSTU and dot for the others


class _LayerKeywords(_Keywords):
    ff_factors_multiplier: int = 4


class _LigrKeywords(_LayerKeywords):
    bias_in_ff: bool = False
    ff_activation: Literal["swiglu", "gelu", "relu"] = "swiglu"


class _HstuKeywords(_Keywords):
    epsilon: float = 1e-6
    attn_dropout_rate: float = 0.0


class _HstuConfig(SavedConfig):
    relative_pos_attention: bool
    relative_time_attention: bool


class _Config(SavedConfig):
    cls: Literal["SASRecModel", "BERT4RecModel", "HSTUModel"]
    n_blocks: int
    n_heads: int
    session_max_len: int = Field(ge=1, le=MAX_WINDOW)
    use_pos_emb: bool
    use_causal_attn: bool
    use_key_padding_mask: bool
    transformer_layers_type: str
    pos_encoding_kwargs: _PositionKeywords | None = None
    similarity_module_kwargs: _SimilarityKeywords | None = None
    transformer_layers_kwargs: dict[str, Any] | None = None  # the valid keys depend on transformer_layers_type
    item_net_constructor_kwargs: _Keywords | None = None
    backbone_kwargs: _Keywords | None = None


def import_checkpoint(checkpoint: Checkpoint) -> ImportedModel:
    state, parameters = checkpoint.state, as_dict(checkpoint.saved.get("hyper_parameters"))
    if "model_config" not in parameters:
        raise InputError(
            "the checkpoint lacks RecTools' model_config: pass the whole .ckpt file, or the output of model.save()"
        )
    saved_config = as_dict(parameters["model_config"])
    config = _parse_config(saved_config)
    checkpoint.resolver.record("heads", config.n_heads)
    checkpoint.resolver.record("max_len", config.session_max_len)
    has_mask = config.cls == "BERT4RecModel"
    ids = _extract_item_ids(parameters.get("item_external_ids"), ["PAD", "MASK"] if has_mask else ["PAD"])
    if config.use_pos_emb != (_POSITIONS in state):
        raise InputError(f"the saved use_pos_emb={config.use_pos_emb} contradicts the state dict")
    shared_fields = _build_shared_fields(config, _take_item_table(state).shape[1])
    settings: _Settings
    if config.cls == "HSTUModel":
        architecture, settings = "hstu", HstuSettings.parse(shared_fields | _build_hstu_fields(config, saved_config))
    else:
        settings = TransformerSettings.parse(shared_fields | _build_transformer_fields(config, state))
        architecture = "bert4rec" if has_mask else "esasrec" if settings.gated_residuals else "sasrec"
    return ImportedModel(architecture, len(ids), lambda _: settings, ids)


def convert_weights(state: StateDict, settings: _Settings) -> Weights:
    if isinstance(settings, HstuSettings):
        weights = _take_hstu_blocks(state, settings)
    elif settings.gated_residuals:
        layers = {**_PRE_NORM_BLOCKS.layers, **_LIGR_GATES}
        if settings.gated_feed_forward:
            layers["expand_linear"] = "feed_forward.ff_linear_3"
        weights = BlockKeys(_BLOCK, layers, _PRE_NORM_BLOCKS.attention).take(state)
    elif settings.norms == QUERY_NORM:
        final_norm = {"encoder.final_norm": "torch_model.transformer_layers.last_layernorm"}
        weights = _SASREC_BLOCKS.take(state) | take_layers(state, final_norm)
    else:
        weights = _PRE_NORM_BLOCKS.take(state)
    has_mask = not settings.causal
    weights["tokens"] = build_token_table(
        _take_item_table(state), slice(1 + has_mask, None), 0, 1 if has_mask else None
    )
    return weights | {"encoder.positions": _take_positions(state, settings)}


def _parse_config(saved: dict[Any, Any]) -> _Config:
    config = _Config.parse(saved)
    for key, supported in (_COMPONENTS | _MODEL_COMPONENTS[config.cls]).items():
        # Older versions omit the keys of components that were not yet configurable.
        import_paths = saved.get(key, [])
        for path in import_paths if isinstance(import_paths, list | tuple) else [import_paths]:
            if path not in [_MODULE_PREFIX + name for name in supported]:
                raise build_unsupported_error(
                    f"the component {quote_value(path if isinstance(path, str) else key, 120)}"
                )
    if config.use_causal_attn == (config.cls == "BERT4RecModel"):
        raise build_unsupported_error(f"a {config.cls} with use_causal_attn={config.use_causal_attn}")
    return config


def _build_shared_fields(config: _Config, width: int) -> dict[str, object]:
    is_hstu = config.cls == "HSTUModel"
    distance = (config.similarity_module_kwargs or _SimilarityKeywords()).distance
    position_keywords = config.pos_encoding_kwargs or _PositionKeywords()
    is_scaled = position_keywords.use_scale_factor if position_keywords.model_fields_set else is_hstu
    return {
        "width": width,
        "max_len": config.session_max_len,
        "layers": config.n_blocks,
        "heads": config.n_heads,
        "embedding_scale": math.sqrt(width) if is_scaled else 1.0,
        "cosine_scores": distance == "cosine" if distance else is_hstu,
    }


def _build_transformer_fields(config: _Config, state: StateDict) -> dict[str, object]:
    fields: dict[str, object] = {
        "feed_forward_width": _PRE_NORM_BLOCKS.get_feed_forward_width(state),
        "causal": config.use_causal_attn,
        "norms": PRE_NORM,
        "activation": "gelu",
        "positions": "slots",
        "attend_padding": not config.use_key_padding_mask,
    }
    layers_type = config.transformer_layers_type.removeprefix(_MODULE_PREFIX)
    if layers_type == _LIGR_LAYERS:
        keywords = _LigrKeywords.parse(config.transformer_layers_kwargs or {})
        return fields | {
            "gated_residuals": True,
            "activation": _LIGR_ACTIVATIONS[keywords.ff_activation],
            "gated_feed_forward": keywords.ff_activation == "swiglu",
            "feed_forward_bias": keywords.bias_in_ff,
        }
    _LayerKeywords.parse(config.transformer_layers_kwargs or {})
    if layers_type == _SASREC_LAYERS:
        fields |= {"norms": QUERY_NORM, "activation": "relu", "zero_padding": True, "final_norm_epsilon": 1e-8}
    return fields


def _build_hstu_fields(config: _Config, saved_config: Mapping[Any, Any]) -> dict[str, object]:
    flags = _HstuConfig.parse(saved_config)
    return {
        "norm_epsilon": _HstuKeywords.parse(config.transformer_layers_kwargs or {}).epsilon,
        "position_bias": flags.relative_pos_attention,
        "time_bias": flags.relative_time_attention,
    }


def _take_hstu_blocks(state: StateDict, settings: HstuSettings) -> Weights:
    weights: Weights = {}
    for index in range(settings.layers):
        source, block = _HSTU_BLOCK.format(index), f"encoder.blocks.{index}."
        weights |= take_layers(state, {block + name: source + key for name, key in _HSTU_LAYERS.items()})
        gate, value, query, key = state.take(source + "uvqk_proj", 2).T.tensor_split(4)
        weights[block + "gate_query.weight"] = torch.cat([gate, query])
        weights[block + "value_key.weight"] = torch.cat([value, key])
        if settings.position_bias:
            # Its last max_len - 1 entries are for keys after the query, which are masked.
            position_bias = state.retain(source + "rel_attn.pos_weights", 1)
            weights[block + "position_bias"] = position_bias[: len(position_bias) - settings.max_len + 1]
        if settings.time_bias:
            weights[block + "time_bias"] = state.take(source + "rel_attn.time_weights", 1)
    return weights


def _extract_item_ids(array: Any, extra_tokens: list[str]) -> list[str]:
    """Extract the item ids from a pickled NumPy object array that starts with `extra_tokens`."""
    match array:
        case Stub(state=(*_, list(values))) if values[: len(extra_tokens)] == extra_tokens:
            ids = values[len(extra_tokens) :]
            if all(isinstance(item, str) or (type(item) is int and item.bit_length() <= 128) for item in ids):
                return [str(item) for item in ids]
    raise InputError("item_external_ids is damaged, or contains values other than strings and integers")


def _take_item_table(state: StateDict) -> Tensor:
    """Return the item embeddings: the sum of each item's id embedding and its category embeddings."""
    tables, has_id_table = [], False
    for index in range(len(_COMPONENTS["item_net_block_types"])):
        block = _ITEM_BLOCK.format(index)
        if (id_table_key := block + "ids_emb.weight") in state:
            # Only the first id embedding table receives updates on export; later ones are constants.
            tables.append(state.retain(id_table_key, 2).detach() if has_id_table else state.take(id_table_key, 2))
            has_id_table = True
        elif block + "embedding_bag.weight" in state:
            tables.append(_sum_category_embeddings(state, block))
    if len({table.shape for table in tables}) != 1:
        raise InputError("the item embedding tables are missing, or have different shapes")
    return reduce(torch.add, tables)


def _sum_category_embeddings(state: StateDict, block: str) -> Tensor:
    # Detached: items share these rows, so export writes an item's update to its id embedding only.
    rows = state.retain(block + "embedding_bag.weight", 2).detach()
    inputs, offsets, lengths = (
        state.retain(block + name, 1, torch.int64) for name in ("emb_bag_inputs", "offsets", "input_lengths")
    )
    if not (
        0 <= inputs.min() <= inputs.max() < len(rows)
        and 0 <= lengths.min() <= lengths.max() <= len(inputs) == lengths.sum()
        and torch.equal(offsets, lengths.cumsum(0) - lengths)
    ):
        raise InputError("the item features are damaged: emb_bag_inputs, offsets and input_lengths are inconsistent")
    return F.embedding_bag(inputs, rows, offsets, mode="sum")


def _take_positions(state: StateDict, settings: _Settings) -> Tensor:
    """Return the position table in Network order. RecTools indexes positions backwards from the newest item."""
    if _POSITIONS not in state:
        return torch.zeros(()).expand(settings.max_len + 1, settings.width)
    return prepend_padding_row(state.take(_POSITIONS, 2).flip(0))
