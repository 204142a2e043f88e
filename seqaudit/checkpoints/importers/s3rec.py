"""Importer for the SASRec encoder of S3-Rec, whose layout ICLRec, CoSeRec and ICSRec share."""

import re

from seqaudit.checkpoints.importers.base import (
    BlockKeys,
    Checkpoint,
    ImportedModel,
    StateDict,
    Weights,
    convert_padding_first_table,
    create_one_based_ids,
    prepend_padding_row,
    take_layers,
)
from seqaudit.checkpoints.settings import LIBRARY_SOURCE, SettingValues, list_head_counts
from seqaudit.checkpoints.side_files import find_training_log, read_side_file
from seqaudit.models.architectures import POST_NORM, Settings, TransformerSettings

SOURCE = "S3-Rec"
MARKER = r"item_encoder\.layer\.0\.attention\.query\.weight"

_TABLE, _POSITIONS = "item_embeddings.weight", "position_embeddings.weight"
_BLOCKS = BlockKeys(
    "item_encoder.layer.{}.",
    {
        "projection": "attention.dense",
        "attention_norm": "attention.LayerNorm",
        "expand": "intermediate.dense_1",
        "contract": "intermediate.dense_2",
        "output_norm": "intermediate.LayerNorm",
    },
    ("attention.query", "attention.key", "attention.value"),
)
# Only S3-Rec's pretraining losses use these.
_PRETRAINING_WEIGHTS = r"attribute_embeddings\.weight|(aap|mip|map|sp)_norm\.(weight|bias)"


def import_checkpoint(checkpoint: Checkpoint) -> ImportedModel:
    state, resolver = checkpoint.state, checkpoint.resolver
    row_count, width = state.take(_TABLE, 2).shape
    item_count = row_count - 2  # the first row is padding, and the last is the mask token of the augmentations
    state.retain_matches(_PRETRAINING_WEIGHTS)
    _record_logged_settings(checkpoint)
    resolver.record("max_len", len(state.take(_POSITIONS, 2)))
    resolver.require_one_of(
        "heads", list_head_counts(width), "the --num_attention_heads that it was trained with (2 by default)"
    )
    resolver.set_default("activation", "gelu", LIBRARY_SOURCE)

    def build_settings(setting_values: SettingValues) -> Settings:
        fields = {
            **{name: setting_values[name] for name in ("max_len", "heads", "activation")},
            "width": width,
            "layers": _BLOCKS.count_blocks(state),
            "feed_forward_width": _BLOCKS.get_feed_forward_width(state),
            "causal": True,
            "norms": POST_NORM,
            "norm_epsilon": 1e-12,
            "embedding_norm": True,
            "positions": "slots",
        }
        return TransformerSettings.parse(fields)

    return ImportedModel("sasrec", item_count, build_settings, create_one_based_ids(item_count))


def convert_weights(state: StateDict, _settings: Settings) -> Weights:
    return {
        **_BLOCKS.take(state),
        **take_layers(state, {"encoder.embedding_norm": "LayerNorm"}),
        "encoder.positions": prepend_padding_row(state.take(_POSITIONS, 2)),
        "tokens": convert_padding_first_table(state.take(_TABLE, 2), has_mask=True),
    }


def _record_logged_settings(checkpoint: Checkpoint) -> None:
    """Record the arguments in the training log. Every run appends its own, so a value counts only if all agree."""
    if (path := find_training_log(checkpoint.path)) is None:
        return
    text = read_side_file(path)
    if len(head_counts := set(re.findall(r"\bnum_attention_heads=([0-9]{1,9})\b", text))) == 1:
        checkpoint.resolver.record("heads", int(head_counts.pop()), path.name)
    if len(activations := set(re.findall(r"\bhidden_act='(\w{1,20})'", text))) == 1:
        checkpoint.resolver.record("activation", activations.pop(), path.name)
    elif activations:
        checkpoint.resolver.require_one_of("activation", sorted(activations), "the --hidden_act of its run")
