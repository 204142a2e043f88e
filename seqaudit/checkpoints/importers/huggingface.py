"""Importer for the GPT-2, BERT and Llama of Hugging Face transformers, with one token per item."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from seqaudit.checkpoints.importers.base import (
    BlockKeys,
    Checkpoint,
    ImportedModel,
    ItemIds,
    StateDict,
    Weights,
    build_token_table,
    prepend_padding_row,
    strip_wrapper_prefix,
    take_layers,
)
from seqaudit.checkpoints.importers.huggingface_config import ModelConfig, read_config
from seqaudit.checkpoints.settings import SettingsResolver, SettingValues
from seqaudit.checkpoints.weight_files import CONFIG_FILE, find_config_file, reject_adapter
from seqaudit.core.errors import InputError
from seqaudit.models.architectures import MAX_WINDOW, Settings, TransformerSettings
from seqaudit.models.signature import MAX_SPECIAL_TOKENS

SOURCE = "Hugging Face transformers"
MARKER = (
    r"(transformer\.)?h\.0\.attn\.c_attn\.weight|bert\.encoder\.layer\.0\.attention\.self\.query\.weight"
    r"|model\.layers\.0\.self_attn\.q_proj\.weight"
)

# Constant buffers that older versions of transformers saved, and that all versions recompute.
_BUFFERS = re.compile(r".*(\.attn\.(masked_)?bias|\.position_ids|\.rotary_emb\.inv_freq)")
_UNPREFIXED_GPT2_KEY = re.compile(r"^(?=(wte|wpe|h|ln_f)\.)")
_TOKEN_TYPES = "bert.embeddings.token_type_embeddings.weight"
_DECODER_BIAS, _HEAD_BIAS = "cls.predictions.decoder.bias", "cls.predictions.bias"
_NEXT_SENTENCE_WEIGHTS = r"(bert\.pooler\.dense|cls\.seq_relationship)\.(weight|bias)"
_SPECIAL_SETTINGS = ("mask_index", "start_index")


class _Gpt2BlockKeys(BlockKeys):
    """GPT-2 stores a matrix as [inputs, outputs], and packs the query, key and value in one layer."""

    def take(self, state: StateDict) -> Weights:
        transposed = tuple(f".{name}.weight" for name in ("projection", "expand", "contract"))
        weights = super().take(state)
        return {name: weight.t() if name.endswith(transposed) else weight for name, weight in weights.items()}

    def take_projections(self, state: StateDict, index: int, parameter: str) -> Sequence[Tensor]:
        return state.take(f"{self.prefix}{self.attention}.{parameter}".format(index)).t().tensor_split(3)


@dataclass(frozen=True)
class _ModelKeys:
    """The state dict keys of one model type."""

    blocks: BlockKeys
    input_table: str
    output_table: str
    positions: str | None = None
    layers: Mapping[str, str] = field(default_factory=dict)  # Network layer name -> source layer name


_MODEL_KEYS = {
    "gpt2": _ModelKeys(
        _Gpt2BlockKeys(
            "transformer.h.{}.",
            {
                "input_norm": "ln_1",
                "projection": "attn.c_proj",
                "feed_forward_input_norm": "ln_2",
                "expand": "mlp.c_fc",
                "contract": "mlp.c_proj",
            },
            "attn.c_attn",
        ),
        "transformer.wte.weight",
        "lm_head.weight",
        "transformer.wpe.weight",
        {"encoder.final_norm": "transformer.ln_f"},
    ),
    "bert": _ModelKeys(
        BlockKeys(
            "bert.encoder.layer.{}.",
            {
                "projection": "attention.output.dense",
                "attention_norm": "attention.output.LayerNorm",
                "expand": "intermediate.dense",
                "contract": "output.dense",
                "output_norm": "output.LayerNorm",
            },
            ("attention.self.query", "attention.self.key", "attention.self.value"),
        ),
        "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.weight",
        "bert.embeddings.position_embeddings.weight",
        {
            "encoder.embedding_norm": "bert.embeddings.LayerNorm",
            "encoder.head": "cls.predictions.transform.dense",
            "encoder.head_norm": "cls.predictions.transform.LayerNorm",
        },
    ),
    "llama": _ModelKeys(
        BlockKeys(
            "model.layers.{}.",
            {
                "input_norm": "input_layernorm",
                "projection": "self_attn.o_proj",
                "feed_forward_input_norm": "post_attention_layernorm",
                "expand": "mlp.gate_proj",
                "expand_linear": "mlp.up_proj",
                "contract": "mlp.down_proj",
            },
            ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        ),
        "model.embed_tokens.weight",
        "lm_head.weight",
        layers={"encoder.final_norm": "model.norm"},
    ),
}


def normalize_keys(tensors: Mapping[str, Tensor]) -> Weights:
    """Return `tensors` under the keys of the current model classes, so that those load an exported state dict."""
    names = {name: _UNPREFIXED_GPT2_KEY.sub("transformer.", strip_wrapper_prefix(name)) for name in tensors}
    if len(set(names.values())) < len(names):
        raise InputError("the state dict has duplicate keys, with and without a prefix")
    return {new_name: tensors[name] for name, new_name in names.items() if not _BUFFERS.fullmatch(new_name)}


def import_checkpoint(checkpoint: Checkpoint) -> ImportedModel:
    state, resolver = checkpoint.state, checkpoint.resolver
    reject_adapter(checkpoint.path.parent)
    config = read_config(find_config_file(checkpoint.path))
    _record_tied_weights(state, config)
    state.retain_matches(_NEXT_SENTENCE_WEIGHTS)
    if (row_count := len(state.take(_MODEL_KEYS[config.model_type].input_table, 2))) != config.vocab_size:
        raise InputError(f"{CONFIG_FILE} has vocab_size {config.vocab_size}, but the weights have {row_count} tokens")
    resolver.record("heads", config.heads)
    _resolve_input_layout(resolver, config)
    item_count = _resolve_item_tokens(resolver, config, checkpoint.listed_item_count)

    def build_settings(setting_values: SettingValues) -> Settings:
        is_right_aligned = config.model_type != "llama" and setting_values["padding"] == "left"
        fields = {
            **config.model_dump(include={"width", "layers", "heads"}),
            **config.get_encoder_fields(),
            "max_len": setting_values["max_len"],
            "positions": "slots" if is_right_aligned else "items",
            "start_token": "start_index" in setting_values,
            "untied_output": not config.tie_word_embeddings,
        }
        return TransformerSettings.parse(fields)

    def get_token_layout(setting_values: SettingValues) -> dict[str, int]:
        names = [name for name in ("first_item", *_SPECIAL_SETTINGS) if name in setting_values]
        return {name: setting_values[name] for name in names} | {"item_count": item_count}

    def create_token_ids(_log: object) -> ItemIds:
        tokens = range(resolver.get("first_item"), resolver.get("first_item") + item_count)
        return ItemIds(list(map(str, tokens)), "an item's id is its token id")

    assumptions = [f"{item_count:,} of the {config.vocab_size:,} tokens are items"]
    if resolver.get("start_index") is None:
        assumptions.append("the input has no start token, since start_index is not set")
    return ImportedModel(config.model_type, item_count, build_settings, create_token_ids, get_token_layout, assumptions)


def convert_weights(
    state: StateDict,
    settings: TransformerSettings,
    *,
    first_item: int,
    item_count: int,
    mask_index: int | None = None,
    start_index: int | None = None,
) -> Weights:
    keys = _MODEL_KEYS["llama" if settings.rotary else "gpt2" if settings.causal else "bert"]
    weights, items = (
        keys.blocks.take(state) | take_layers(state, keys.layers),
        range(first_item, first_item + item_count),
    )
    item_rows, table = slice(items.start, items.stop), state.take(keys.input_table, 2)
    # Without a start token the padding row is free. Storing a non-item token there can avoid retaining the table.
    unused_rows = (row for row in (0, 1, len(table) - 1) if row not in items and row != mask_index)
    padding_row = next(unused_rows, None) if start_index is None else start_index
    if len(table) > item_count + (mask_index is not None) + (padding_row is not None):
        state.retain(keys.input_table, 2)
    weights["tokens"] = build_token_table(table, item_rows, padding_row, mask_index)
    if settings.untied_output:
        weights["output_table"] = state.retain(keys.output_table, 2)[item_rows]
    if keys.positions:
        positions = state.retain(keys.positions, 2)[: settings.max_len]
        if not settings.causal:
            # Every token has type 0. It is detached, so that an export assigns the whole change to the positions.
            positions = positions + state.retain(_TOKEN_TYPES, 2).detach()[0]
        weights["encoder.positions"] = prepend_padding_row(positions)
    if settings.score_bias:
        weights["score_bias"] = state.retain(_DECODER_BIAS, 1)[item_rows]
    return weights


def _record_tied_weights(state: StateDict, config: ModelConfig) -> None:
    """Restore the tied weights that safetensors omits, and validate those that the file holds twice."""
    keys = _MODEL_KEYS[config.model_type]
    if config.tie_word_embeddings:
        state.restore_tie(keys.output_table, keys.input_table)
    if config.model_type != "bert":
        return
    # An untied BERT has two biases since transformers 5, and scores with the decoder's.
    has_both = _HEAD_BIAS in state and _DECODER_BIAS in state
    if has_both and not config.tie_word_embeddings and not torch.equal(*map(state.take, (_HEAD_BIAS, _DECODER_BIAS))):
        state.retain(_HEAD_BIAS, 1)
    else:
        state.restore_tie(_HEAD_BIAS, _DECODER_BIAS)


def _resolve_input_layout(resolver: SettingsResolver, config: ModelConfig) -> None:
    resolver.set_default("max_len", config.max_len, f"the number of positions in {CONFIG_FILE}")
    if resolver.get("max_len") > MAX_WINDOW:
        raise InputError(
            f"{CONFIG_FILE} allows {config.max_len:,} positions, and the limit is {MAX_WINDOW:,}. "
            "Specify the input length used in training with --set max_len=N"
        )
    if config.model_type == "llama":
        resolver.get("padding")  # rotary attention gives the same scores for both values
    elif resolver.get("max_len") > config.max_len:
        raise InputError(f"max_len is {resolver.get('max_len')}, but the model has {config.max_len} positions")
    else:
        resolver.set_default("padding", "right", "the default, which counts positions from the oldest item")
    if config.model_type == "bert":
        if config.mask_token_id is not None:
            resolver.record("mask_index", config.mask_token_id, CONFIG_FILE)
        if resolver.get("mask_index") is None:
            raise InputError(
                "a BERT model does not record its mask token. Specify its token id with --set mask_index=N"
                + (", and the first item's with --set first_item=N" if resolver.get("first_item") is None else "")
            )


def _resolve_item_tokens(resolver: SettingsResolver, config: ModelConfig, listed_item_count: int | None) -> int:
    """Resolve or restrict first_item, and return the item count. The items are consecutive tokens."""
    special_names = _SPECIAL_SETTINGS if config.model_type == "bert" else ("start_index",)
    special_tokens = {name: token for name in special_names if (token := resolver.get(name)) is not None}
    for name, token in special_tokens.items():
        if not 0 <= token < config.vocab_size or list(special_tokens.values()).count(token) > 1:
            raise InputError(f"{name} is {token}, but must be a distinct token id below {config.vocab_size:,}")
    first_item, item_count = resolver.get("first_item"), listed_item_count
    if item_count is None:
        if first_item is None:
            raise InputError(
                "a Hugging Face model does not record which tokens are items. Specify the first item's token id with "
                "--set first_item=N. Unless the item ids are the token ids, also pass them with --items"
            )
        end, non_items = config.vocab_size, config.special_tokens | set(special_tokens.values())
        while end - 1 in non_items:
            end -= 1
        item_count = max(end - first_item, 0)
    non_item_count = config.vocab_size - item_count
    if first_item is None and non_item_count > MAX_SPECIAL_TOKENS:
        raise InputError(
            f"the model has {config.vocab_size:,} tokens for {item_count:,} ids. "
            "Specify the first item's token id with --set first_item=N"
        )
    options = [
        first
        for first in (range(non_item_count + 1) if first_item is None else [first_item])
        if first <= non_item_count and not any(first <= token < first + item_count for token in special_tokens.values())
    ]
    if not options:
        values = special_tokens if first_item is None else {"first_item": first_item} | special_tokens
        raise InputError(
            f"{item_count:,} consecutive items do not fit among the model's {config.vocab_size:,} tokens"
            f"{''.join(f', with {name}={value}' for name, value in values.items())}. "
            "Check the settings, and that --items lists no padding, mask or start token"
        )
    resolver.require_one_of("first_item", options, "the token id of the first listed item")
    return item_count
