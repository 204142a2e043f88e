"""Importer for "Defending Substitution-Based Profile Pollution Attacks on Sequential Recommenders" (paper code)."""

import torch

from seqaudit.checkpoints.importers.base import (
    BlockKeys,
    Checkpoint,
    ImportedModel,
    StateDict,
    Weights,
    convert_padding_first_table,
    create_one_based_ids,
    take_gru,
    take_layers,
)
from seqaudit.checkpoints.settings import LIBRARY_SOURCE, SettingsResolver, SettingValues
from seqaudit.core.errors import InputError
from seqaudit.models.architectures import (
    PRESETS,
    Architecture,
    RecurrentSettings,
    Settings,
    TransformerSettings,
    build_preset_settings,
)
from seqaudit.models.network import Network

SOURCE = "RecSys-Substitution-Defense"
MARKER = "embedding.token.weight"

_BLOCK = "model.transformer_blocks.{}."
_POSITIONS = "embedding.position.pe.weight"
_CONV = "attention.attention.convs.{}.0"
_ATTENTION = ("attention.linear_layers.0", "attention.linear_layers.1", "attention.linear_layers.2")
_SASREC_BLOCKS = BlockKeys(
    _BLOCK,
    {
        "query_norm": "layer_norm",
        "attention_norm": "attention.layer_norm",
        "expand": "feed_forward.conv1",
        "contract": "feed_forward.conv2",
        "output_norm": "feed_forward.layer_norm",
    },
    _ATTENTION,
)
_BERT_BLOCKS = BlockKeys(
    _BLOCK,
    {
        "projection": "attention.output_linear",
        "attention_norm": "input_sublayer.layer_norm",
        "expand": "feed_forward.w_1",
        "contract": "feed_forward.w_2",
        "output_norm": "output_sublayer.layer_norm",
    },
    _ATTENTION,
)


def import_checkpoint(checkpoint: Checkpoint) -> ImportedModel:
    state, resolver = checkpoint.state, checkpoint.resolver
    architecture = _detect_architecture(state)
    row_count, width = state.take(MARKER, 2).shape
    preset = PRESETS[architecture]
    item_count = row_count - 1 - (not preset.causal)  # excludes the padding row and any mask row
    fields = (
        _read_narm_fields(state, resolver)
        if preset.settings_class is RecurrentSettings
        else _read_transformer_fields(state, resolver, architecture)
    )

    def build_settings(setting_values: SettingValues) -> Settings:
        values = {name: setting_values[name] for name in ("max_len", "heads") if name in setting_values}
        return build_preset_settings(architecture, width, **fields, **values)

    return ImportedModel(architecture, item_count, build_settings, create_one_based_ids(item_count))


def convert_weights(state: StateDict, settings: TransformerSettings | RecurrentSettings) -> Weights:
    if isinstance(settings, RecurrentSettings):
        return _take_narm_weights(state)
    weights = _get_block_keys(settings.causal).take(state) | take_layers(state, _get_outer_layer_names(settings))
    weights["tokens"] = convert_padding_first_table(state.take(MARKER, 2), has_mask=not settings.causal)
    weights["encoder.positions"] = state.take(_POSITIONS, 2)
    if settings.score_bias:
        weights["score_bias"] = state.retain("model.bias", 1)[1:-1]
    for block_index in range(settings.layers if settings.local_heads else 0):
        weights |= _take_local_heads(state, block_index)
    return weights


def get_tensor_shapes(network: Network) -> dict[str, tuple[int, ...]]:
    """Return the tensor shapes of the paper code's state dict for `network`, which must match a paper preset."""
    settings, width = network.settings, network.settings.width
    shapes: dict[str, tuple[int, ...]] = {MARKER: (network.item_count + 1 + network.mask_length, width)}
    if isinstance(settings, RecurrentSettings):
        hidden = settings.hidden
        gru = torch.nn.GRU(width, hidden, device="meta").state_dict(prefix="model.gru.")
        dense = {
            "a_global": (hidden, hidden),
            "a_local": (hidden, hidden),
            "v_vector": (1, hidden),
            "b_vetor": (2 * hidden, width),
        }
        shapes |= {name: tuple(weight.shape) for name, weight in gru.items()}
        return shapes | {f"model.{name}.weight": shape for name, shape in dense.items()}
    assert isinstance(settings, TransformerSettings)
    network_weights, head_size = network.state_dict(), width // settings.heads
    shapes[_POSITIONS] = (settings.max_len + 1, width)
    if settings.score_bias:
        shapes["model.bias"] = shapes[MARKER][:1]
    layers = {
        source_name: tuple(network_weights[f"{network_name}.weight"].shape)
        for network_name, source_name in _get_outer_layer_names(settings).items()
    }
    for block_index in range(settings.layers):
        for network_name, source_name in _get_block_keys(settings.causal).get_layer_names(block_index).items():
            layers[source_name] = (
                *network_weights[f"{network_name}.weight"].shape,
                *([1] if ".conv" in source_name else []),
            )
        block = _BLOCK.format(block_index)
        layers |= {block + name: (width, width) for name in _ATTENTION}
        layers |= {
            block + _CONV.format(head): (head_size, head_size, settings.kernel) for head in range(settings.local_heads)
        }
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def _detect_architecture(state: StateDict) -> Architecture:
    if "model.gru.weight_ih_l0" in state:
        return "narm"
    if f"{_BLOCK}{_CONV}.weight".format(0, 0) in state:
        return "locker"
    return "bert4rec" if "model.bias" in state else "sasrec"


def _read_narm_fields(state: StateDict, resolver: SettingsResolver) -> dict[str, int]:
    if resolver.get("max_len") is None:
        raise InputError(
            "a NARM checkpoint does not record its maximum sequence length. Specify it with --set max_len=N. "
            "Its library's defaults are 50, and 200 for MovieLens-1M"
        )
    return {"layers": 1, "hidden": state.take("model.v_vector.weight", 2).numel()}


def _take_narm_weights(state: StateDict) -> Weights:
    return take_gru(state, "model.gru", 1, has_bias=True) | {
        "tokens": convert_padding_first_table(state.take(MARKER, 2), has_mask=False),
        "encoder.query.weight": state.take("model.a_global.weight"),
        "encoder.key.weight": state.take("model.a_local.weight"),
        "encoder.weighting": state.take("model.v_vector.weight", 2).flatten(),
        "encoder.output.weight": state.take("model.b_vetor.weight", 2).T,
    }


def _read_transformer_fields(
    state: StateDict, resolver: SettingsResolver, architecture: Architecture
) -> dict[str, int]:
    blocks = _get_block_keys(causal=PRESETS[architecture].causal)
    fields = {"layers": blocks.count_blocks(state), "feed_forward_width": blocks.get_feed_forward_width(state)}
    resolver.record("max_len", len(state.take(_POSITIONS, 2)) - 1)
    if architecture == "locker":
        convs = _take_local_heads(state, 0)["encoder.blocks.0.local.weight"]
        fields["local_heads"], head_size, _, fields["kernel"] = convs.shape
        resolver.record("heads", state.take(MARKER, 2).shape[1] // head_size)
    resolver.set_default("heads", 2, LIBRARY_SOURCE)
    return fields


def _get_block_keys(causal: bool) -> BlockKeys:
    return _SASREC_BLOCKS if causal else _BERT_BLOCKS


def _get_outer_layer_names(settings: TransformerSettings) -> dict[str, str]:
    layers = {"encoder.embedding_norm": "embedding.layer_norm"} if settings.embedding_norm else {}
    return layers | ({"encoder.head": "model.linear"} if settings.head_activation else {})


def _take_local_heads(state: StateDict, block_index: int) -> Weights:
    network_prefix, source_pattern = f"encoder.blocks.{block_index}.local.", _BLOCK.format(block_index) + _CONV
    convs = [source_pattern.format(head) for head in range(state.count_layers(source_pattern + ".weight"))]
    return {
        network_prefix + "weight": torch.stack([state.take(conv + ".weight", 3) for conv in convs]),
        network_prefix + "bias": torch.cat([state.take(conv + ".bias") for conv in convs]),
    }
