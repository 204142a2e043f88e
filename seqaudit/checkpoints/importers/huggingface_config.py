"""Reads a Hugging Face config.json against an allow-list, so that no option that changes scores is ignored."""

import json
import re
from abc import abstractmethod
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, ConfigDict, Field

from seqaudit.checkpoints.importers.base import PRE_NORM, SavedConfig, build_unsupported_error
from seqaudit.checkpoints.side_files import read_side_file
from seqaudit.checkpoints.torch_file import EXPORT_ADVICE
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.models.architectures import POST_NORM, Activation

_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "swish"),
    "relu": "relu",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
}
# The options that cannot change a float32 forward pass in evaluation mode.
_INERT_OPTIONS = re.compile(
    # Metadata, and the selection of kernels and outputs.
    r"_name_or_path|_commit_hash|_?attn_implementation(_autoset)?|transformers_version|(torch_)?dtype|torchscript"
    r"|tokenizer_class|use_cache|use_bfloat16|return_dict|output_(attentions|hidden_states|past|scores)|n_ctx"
    r"|chunk_size_feed_forward|reorder_and_upcast_attn|pretraining_tp|(sep|decoder_start|cls|unk)_token_id"
    # Training, and the heads of other tasks.
    r"|\w+_pdrop|\w*dropout(_prob)?|initializer_range|gradient_checkpointing|tf_legacy_loss|loss_type|summary_\w+"
    r"|id2label|label2id|_?num_labels|problem_type|finetuning_task|task_specific_params"
    # Decoding by generate(), which version 4 stored in this file.
    r"|(max|min)_length|do_sample|early_stopping|num_(beams|beam_groups|return_sequences)|temperature|top_k|top_p"
    r"|typical_p|\w+_penalty|(encoder_)?no_repeat_ngram_size|bad_words_ids|forced_(bos|eos)_token_id|prefix"
    r"|(begin_)?suppress_tokens|remove_invalid_values|return_dict_in_generate"
)


def _convert_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise build_unsupported_error(f"the activation {quote_value(name)}, which is not implemented")
    return _ACTIVATIONS[name]


class ModelConfig(SavedConfig):
    """The options of all model types. A default is that of transformers, and a Literal is the supported value."""

    model_type: str
    vocab_size: int
    width: int = Field(ge=1, validation_alias=AliasChoices("hidden_size", "n_embd"))
    layers: int = Field(validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    heads: int = Field(ge=1, validation_alias=AliasChoices("num_attention_heads", "n_head"))
    max_len: int = Field(validation_alias=AliasChoices("max_position_embeddings", "n_positions"))
    tie_word_embeddings: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    mask_token_id: int | None = None
    add_cross_attention: Literal[False] = False
    cross_attention_hidden_size: None = None
    is_encoder_decoder: Literal[False] = False
    tie_encoder_decoder: Literal[False] = False
    pruned_heads: dict[str, Any] = Field({}, max_length=0)

    @property
    def special_tokens(self) -> set[int | None]:
        end_tokens = self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]
        return {self.pad_token_id, self.bos_token_id, *end_tokens}

    @abstractmethod
    def get_encoder_fields(self) -> dict[str, Any]:
        """Return the fields of TransformerSettings that depend on the model type."""


class _Gpt2Config(ModelConfig):
    architectures: list[Literal["GPT2LMHeadModel", "GPT2Model"]] | None = None
    is_decoder: bool = False
    is_causal: Literal[True] = True
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    def get_encoder_fields(self) -> dict[str, Any]:
        return {
            "causal": True,
            "norms": PRE_NORM,
            "feed_forward_width": self.n_inner or 4 * self.width,
            "activation": _convert_activation(self.activation_function),
            "norm_epsilon": self.layer_norm_epsilon,
            "final_norm_epsilon": self.layer_norm_epsilon,
            "scale_attention": self.scale_attn_weights,
            "scale_attention_by_layer": self.scale_attn_by_inverse_layer_idx,
        }


class _BertConfig(ModelConfig):
    architectures: list[Literal["BertForMaskedLM", "BertForPreTraining"]] | None = None
    is_decoder: Literal[False] = False
    position_embedding_type: Literal["absolute"] = "absolute"
    type_vocab_size: int = 2
    intermediate_size: int
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12

    def get_encoder_fields(self) -> dict[str, Any]:
        return {
            "causal": False,
            "norms": POST_NORM,
            "feed_forward_width": self.intermediate_size,
            **dict.fromkeys(("activation", "head_activation"), _convert_activation(self.hidden_act)),
            "norm_epsilon": self.layer_norm_eps,
            **dict.fromkeys(("embedding_norm", "head_norm", "score_bias"), True),
        }


class _RopeParameters(SavedConfig):
    model_config = ConfigDict(extra="forbid")

    rope_type: Literal["default"] = "default"
    rope_theta: float | None = None


class _LlamaConfig(ModelConfig):
    architectures: list[Literal["LlamaForCausalLM"]] | None = None
    is_decoder: bool = False
    is_causal: Literal[True] = True
    tie_word_embeddings: bool = False
    intermediate_size: int
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    head_dim: int | None = None
    num_key_value_heads: int | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_parameters: _RopeParameters | None = None
    # The equivalents of rope_parameters in version 4.
    rope_theta: float = 10_000.0
    rope_scaling: None = None

    def get_encoder_fields(self) -> dict[str, Any]:
        return {
            "causal": True,
            "norms": PRE_NORM,
            "norm_kind": "rms",
            "feed_forward_width": self.intermediate_size,
            "activation": _convert_activation(self.hidden_act),
            "norm_epsilon": self.rms_norm_eps,
            "final_norm_epsilon": self.rms_norm_eps,
            "gated_feed_forward": True,
            "feed_forward_bias": self.mlp_bias,
            "rotary": {
                "base": (self.rope_parameters and self.rope_parameters.rope_theta) or self.rope_theta,
                "head_size": self.head_dim or self.width // self.heads,
                "key_value_heads": self.num_key_value_heads or self.heads,
                "bias": self.attention_bias,
            },
        }


_CONFIG_CLASSES: dict[str, type[ModelConfig]] = {"gpt2": _Gpt2Config, "bert": _BertConfig, "llama": _LlamaConfig}


def read_config(path: Path) -> ModelConfig:
    options = _read_options(path)
    reject_unsupported_type(path)
    if (config_class := _CONFIG_CLASSES.get(options.get("model_type", ""))) is None:
        raise InputError(f"{path.name} has no model_type: use the file that save_pretrained wrote")
    known_names: set[object] = set()
    for name, field in config_class.model_fields.items():
        known_names.update(alias.choices if isinstance(alias := field.validation_alias, AliasChoices) else [name])
    for name in options:
        if name not in known_names and not _INERT_OPTIONS.fullmatch(name[:100]):
            raise InputError(
                f"{path.name} has the option {quote_value(name)}, which is not implemented and may change the scores. "
                f"If it does not, remove it from {path.name}. Otherwise: {EXPORT_ADVICE}"
            )
    return config_class.parse(options)


def reject_unsupported_type(path: Path) -> None:
    """Raise InputError if the config at `path` has a model_type that has no importer."""
    model_type = _read_options(path).get("model_type", "gpt2")
    if not (isinstance(model_type, str) and model_type in _CONFIG_CLASSES):
        raise InputError(
            f"the checkpoint is a Hugging Face model of type {quote_value(model_type)}, and only "
            f"{', '.join(_CONFIG_CLASSES)} are implemented. {EXPORT_ADVICE}"
        )


def _read_options(path: Path) -> dict[str, Any]:
    text = read_side_file(path)
    try:
        options = json.loads(text)
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise InputError(f"{path.name} is damaged: expected a JSON object")
    return options
