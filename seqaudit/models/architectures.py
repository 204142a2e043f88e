"""The settings of each encoder and the table of named architectures. Specs import this, so it must not import torch.

Settings are stored in native checkpoints: a new field requires a default, and is listed in `_FORMAT_3_FIELDS`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from seqaudit.core.validation import Spec

MAX_WINDOW = 100_000

Activation = Literal["relu", "gelu", "gelu_tanh", "swish", "tanh", "sigmoid", "hardsigmoid"]
# The locations of a block's norms. "input" feeds only the attention, while "query" also replaces the residual.
NormSite = Literal["input", "query", "attention", "feed_forward_input", "output"]

POST_NORM: list[NormSite] = ["attention", "output"]

Size = Annotated[int, Field(ge=1, le=65_536)]
Depth = Annotated[int, Field(ge=1, le=128)]
Epsilon = Annotated[float, Field(gt=0, le=1)]

# Serialized only if they differ from their defaults, so that a model without them remains a format 2 file.
_FORMAT_3_FIELDS = frozenset(
    {
        "start_token",
        "untied_output",
        "scale_attention",
        "scale_attention_by_layer",
        "gated_feed_forward",
        "feed_forward_bias",
        "gated_residuals",
        "rotary",
    }
)


class EncoderSettings(Spec):
    def get_changed_fields(self) -> set[str]:
        """Return the names of the fields that are required or differ from their defaults."""
        return {name for name, field in type(self).model_fields.items() if getattr(self, name) != field.default}

    @property
    def file_format(self) -> Literal[2, 3]:
        """The oldest native checkpoint format that can store these settings."""
        return 3 if self.get_changed_fields() & _FORMAT_3_FIELDS else 2

    @model_serializer(mode="wrap")
    def _omit_unused_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unused_fields = _FORMAT_3_FIELDS - self.get_changed_fields()
        return {name: value for name, value in serialize(self).items() if name not in unused_fields}


class RotaryAttention(Spec):
    """Llama's attention. Coordinates m and m + head_size / 2 of each query and key are rotated by their position."""

    base: float = Field(gt=0, allow_inf_nan=False)
    head_size: Size = Field(multiple_of=2)
    key_value_heads: Size  # each is shared by consecutive query heads
    bias: bool = False  # in the query, key, value and output projections


class TransformerSettings(EncoderSettings):
    encoder_class: ClassVar[str] = "seqaudit.models.transformer:Transformer"

    encoder: Literal["transformer"] = "transformer"
    width: Size
    max_len: int = Field(ge=1, le=MAX_WINDOW)
    layers: Depth
    heads: Size
    feed_forward_width: Size
    # A bidirectional model appends a mask token and reads its output there.
    causal: bool
    norms: list[NormSite]
    activation: Activation
    # "unbiased" divides by the unbiased standard deviation plus epsilon.
    norm_kind: Literal["standard", "unbiased", "rms"] = "standard"
    norm_epsilon: Epsilon = 1e-5
    embedding_scale: float = 1.0
    embedding_norm: bool = False
    # The position table has max_len + 1 rows. With "items", the window's oldest item takes row 1. With "slots",
    # index j of the left-padded window takes row j + 1. With "items" and "item_slots", padding takes row 0.
    positions: Literal["items", "slots", "item_slots"] = "items"
    attend_padding: bool = False
    zero_padding: bool = False  # before each block
    drop_oldest: bool = False  # even from a short history, after truncation to max_len
    final_norm_epsilon: Epsilon | None = None
    output_projection: bool = True
    head_activation: Activation | None = None
    head_norm: bool = False
    score_bias: bool = False
    cosine_scores: bool = False
    # Locker: the last heads convolve their values instead of attending.
    local_heads: int = Field(0, ge=0)
    kernel: Size = 3
    # One attended token before the oldest item. It takes position row 1, and the padding token's embedding.
    start_token: bool = False
    untied_output: bool = False  # scores use Network.output_table instead of the input embeddings
    scale_attention: bool = True  # divides the attention logits by sqrt(head size)
    scale_attention_by_layer: bool = False  # also divides them by the block's index + 1
    gated_feed_forward: bool = False  # contract(activation(expand(x)) * expand_linear(x))
    feed_forward_bias: bool = True
    gated_residuals: bool = False  # LiGR: each branch is multiplied by sigmoid(gate(residual))
    rotary: RotaryAttention | None = None  # replaces the position table

    @property
    def file_format(self) -> Literal[2, 3]:
        return 3 if self.norm_kind == "rms" else super().file_format

    @property
    def head_size(self) -> int:
        return self.rotary.head_size if self.rotary else self.width // self.heads

    @property
    def key_value_heads(self) -> int:
        return self.rotary.key_value_heads if self.rotary else self.heads

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.rotary and not (self.causal and self.output_projection and self.heads % self.key_value_heads == 0):
            raise ValueError("rotary requires causal=True, output_projection=True and key_value_heads dividing heads")
        if self.start_token and (self.positions != "items" or self.attend_padding or self.zero_padding):
            raise ValueError("start_token requires positions='items', attend_padding=False and zero_padding=False")
        if self.start_token and (self.local_heads or self.max_len < 3 - self.causal):
            raise ValueError(f"start_token requires local_heads=0 and max_len >= {3 - self.causal}")
        if self.untied_output and self.cosine_scores:
            raise ValueError("untied_output requires cosine_scores=False")
        if not self.rotary:
            _validate_head_count(self.heads, self.width)
        if self.local_heads and (self.causal or self.local_heads >= self.heads or self.kernel % 2 == 0):
            raise ValueError("local_heads requires causal=False, local_heads < heads and an odd kernel")
        if self.drop_oldest and self.causal:
            raise ValueError("drop_oldest requires causal=False")
        if not self.causal and self.max_len < 2:
            raise ValueError("a bidirectional model requires max_len >= 2, for an item and the mask token")
        return self


class RecurrentSettings(EncoderSettings):
    encoder_class: ClassVar[str] = "seqaudit.models.recurrent:RecurrentEncoder"
    # Network reads these from every settings class. They are constant for this encoder.
    causal: ClassVar[bool] = True
    positions: ClassVar[str] = "items"
    drop_oldest: ClassVar[bool] = False
    score_bias: ClassVar[bool] = False
    cosine_scores: ClassVar[bool] = False
    start_token: ClassVar[bool] = False
    untied_output: ClassVar[bool] = False

    encoder: Literal["recurrent"] = "recurrent"
    width: Size
    max_len: int = Field(ge=1, le=MAX_WINDOW)
    layers: Depth = 1
    hidden: Size
    gru_bias: bool = True
    # None disables the attention, so that only the last state is used.
    attention_activation: Activation | None = "hardsigmoid"
    attention_softmax: bool = True
    output_bias: bool = False


class HstuSettings(EncoderSettings):
    encoder_class: ClassVar[str] = "seqaudit.models.hstu:HstuEncoder"
    causal: ClassVar[bool] = True
    positions: ClassVar[str] = "slots"
    drop_oldest: ClassVar[bool] = False
    score_bias: ClassVar[bool] = False
    start_token: ClassVar[bool] = False
    untied_output: ClassVar[bool] = False

    encoder: Literal["hstu"] = "hstu"
    width: Size
    max_len: int = Field(ge=1, le=MAX_WINDOW)
    layers: Depth
    heads: Size
    norm_epsilon: Epsilon = 1e-6
    embedding_scale: float = 1.0
    cosine_scores: bool = True
    # The terms added to the attention logits: by the distance between two positions, and by the time between them.
    position_bias: bool
    time_bias: bool

    @property
    def file_format(self) -> Literal[2, 3]:
        return 3

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        _validate_head_count(self.heads, self.width)
        return self


def _validate_head_count(heads: int, width: int) -> None:
    if width % heads:
        raise ValueError(f"{heads} heads do not divide the width {width}")


Settings = Annotated[TransformerSettings | RecurrentSettings | HstuSettings, Field(discriminator="encoder")]


@dataclass(frozen=True)
class Preset:
    """A named architecture: an encoder, given by its settings class, and the field values that define it."""

    settings_class: type[Settings]
    fields: Mapping[str, object]
    width_multiples: Mapping[str, int]  # fields whose value is this multiple of `width`

    @property
    def causal(self) -> bool:
        return bool(self.fields.get("causal", True))


_TRANSFORMER = {"heads": 2, "norm_kind": "unbiased", "norm_epsilon": 1e-6}
_CAUSAL = _TRANSFORMER | {"causal": True, "norms": ["query", *POST_NORM], "activation": "relu"}
_BIDIRECTIONAL = _TRANSFORMER | {
    "causal": False,
    "norms": POST_NORM,
    "activation": "gelu_tanh",
    "embedding_norm": True,
    "score_bias": True,
}
_FEED_FORWARD = {"feed_forward_width": 4}

# Each entry is a value of `arch` in train, harden and extract.
PRESETS = {
    "sasrec": Preset(TransformerSettings, _CAUSAL | {"output_projection": False}, _FEED_FORWARD),
    "bert4rec": Preset(TransformerSettings, _BIDIRECTIONAL | {"head_activation": "gelu_tanh"}, _FEED_FORWARD),
    "narm": Preset(RecurrentSettings, {"layers": 1}, {"hidden": 2}),
    "locker": Preset(TransformerSettings, _BIDIRECTIONAL | {"heads": 4, "local_heads": 3}, _FEED_FORWARD),
}
# The presets that reproduce "Defending Substitution-Based Profile Pollution Attacks", in the order of its tables.
PAPER_ARCHITECTURES = ("narm", "sasrec", "bert4rec", "locker")

if TYPE_CHECKING:
    Architecture = str  # type checkers cannot evaluate a computed Literal
else:
    Architecture = Literal[*PRESETS]


def build_preset_settings(
    architecture: Architecture, width: int, max_len: int, layers: int, **overrides: object
) -> Settings:
    """Return the settings of `PRESETS[architecture]`, or raise InputError if they are invalid.

    A preset that fixes `layers` ignores that argument. `overrides` take precedence over the preset.
    """
    preset = PRESETS[architecture]
    sizes = {"width": width, "max_len": max_len, "layers": layers}
    sizes |= {name: multiple * width for name, multiple in preset.width_multiples.items()}
    return preset.settings_class.parse({**sizes, **preset.fields, **overrides})
