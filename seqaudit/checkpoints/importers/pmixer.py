"""Importer for pmixer/SASRec.pytorch, whose four variants share the same state dict keys."""

import math
import re

from seqaudit.checkpoints.importers.base import (
    PRE_NORM,
    QUERY_NORM,
    Checkpoint,
    ImportedModel,
    StateDict,
    Weights,
    build_listed_block_keys,
    convert_padding_first_table,
    create_one_based_ids,
    prepend_padding_row,
    take_layers,
)
from seqaudit.checkpoints.settings import LIBRARY_SOURCE, SettingsResolver, SettingValues, list_head_counts
from seqaudit.checkpoints.side_files import read_side_file
from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.models.architectures import POST_NORM, Settings, TransformerSettings

SOURCE = "pmixer/SASRec.pytorch"
MARKER = r"attention_layernorms\.0\.weight"

_NORMS_BY_VARIANT = {"original": QUERY_NORM, "query_norm": QUERY_NORM, "post_norm": POST_NORM, "pre_norm": PRE_NORM}
_VARIANT_HINT = (
    "original for code from before June 2024, query_norm until May 2025, then post_norm, or pre_norm with --norm_first"
)
_TABLE, _POSITIONS = "item_emb.weight", "pos_emb.weight"
_ARGUMENTS_FILE = "args.txt"
# Setting name -> (key in the checkpoint's file name, key in args.txt).
_SETTING_KEYS = {
    "heads": ("head", "num_heads"),
    "max_len": ("maxlen", "maxlen"),
    "width": ("hidden", "hidden_units"),
    "layers": ("layer", "num_blocks"),
}


def import_checkpoint(checkpoint: Checkpoint) -> ImportedModel:
    state, resolver = checkpoint.state, checkpoint.resolver
    table, positions = state.take(_TABLE, 2), state.take(_POSITIONS, 2)
    item_count, width = len(table) - 1, table.shape[1]
    resolver.record("width", width)
    resolver.record("layers", build_listed_block_keys("", POST_NORM).count_blocks(state))
    variants = _read_recorded_settings(checkpoint)
    resolver.require_one_of("heads", list_head_counts(width), "the --num_heads that it was trained with")
    resolver.set_default("activation", "relu", LIBRARY_SOURCE)
    _restrict_variants(resolver, variants, len(positions))

    def build_settings(setting_values: SettingValues) -> Settings:
        is_original, norms = setting_values["variant"] == "original", _NORMS_BY_VARIANT[setting_values["variant"]]
        fields = {
            **{name: setting_values[name] for name in ("width", "layers", "heads", "activation")},
            "max_len": len(positions) - (not is_original),
            "feed_forward_width": build_listed_block_keys("", norms).get_feed_forward_width(state),
            "causal": True,
            "norms": norms,
            "norm_epsilon": 1e-8,
            "final_norm_epsilon": 1e-8,
            "embedding_scale": math.sqrt(width),
            "positions": "slots" if is_original else "item_slots",
            "attend_padding": True,
            "zero_padding": is_original,
        }
        return TransformerSettings.parse(fields)

    return ImportedModel("sasrec", item_count, build_settings, create_one_based_ids(item_count))


def convert_weights(state: StateDict, settings: TransformerSettings) -> Weights:
    weights = build_listed_block_keys("", settings.norms).take(state) | take_layers(
        state, {"encoder.final_norm": "last_layernorm"}
    )
    positions = state.take(_POSITIONS, 2)
    weights["encoder.positions"] = prepend_padding_row(positions) if settings.positions == "slots" else positions
    return weights | {"tokens": convert_padding_first_table(state.take(_TABLE, 2), has_mask=False)}


def _read_recorded_settings(checkpoint: Checkpoint) -> list[str]:
    """Record the settings found in the file name and args.txt, and return the compatible variants."""
    side_file = checkpoint.path.with_name(_ARGUMENTS_FILE)
    lines = read_side_file(side_file).strip().splitlines() if side_file.is_file() else []
    arguments = {key.strip(): value.strip() for key, _, value in (line.partition(",") for line in lines)}
    for name, (file_name_key, argument_key) in _SETTING_KEYS.items():
        if name_match := re.search(rf"(?<![^._]){file_name_key}=([0-9]{{1,9}})(?![0-9])", checkpoint.path.name):
            checkpoint.resolver.record(name, int(name_match[1]), "the file name")
        if lines:
            if not re.fullmatch("[0-9]{1,9}", arguments.get(argument_key, "")):
                raise InputError(
                    f"the side file {_ARGUMENTS_FILE} has no line `{argument_key},N`: restore or remove the file"
                )
            checkpoint.resolver.record(name, int(arguments[argument_key]), _ARGUMENTS_FILE)
    match arguments.get("norm_first"):
        case None:
            return ["original", "query_norm"] if lines else list(_NORMS_BY_VARIANT)
        case "True" | "False" as norm_first:
            variant = "pre_norm" if norm_first == "True" else "post_norm"
            checkpoint.resolver.record("variant", variant, _ARGUMENTS_FILE)
            return [variant]
    raise InputError(
        f"norm_first in {_ARGUMENTS_FILE} must be True or False; got {quote_value(arguments['norm_first'])}"
    )


def _restrict_variants(resolver: SettingsResolver, variants: list[str], position_count: int) -> None:
    """Restrict the variant by the position table's row count: max_len for "original", max_len + 1 for the rest."""
    max_len = resolver.get("max_len")
    compatible = [variant for variant in variants if max_len in (None, position_count - (variant != "original"))]
    if not compatible:
        raise InputError(
            f"the position table has {position_count} rows, which does not match {max_len=} "
            f"and variant {' or '.join(variants)}"
        )
    resolver.require_one_of("variant", compatible, _VARIANT_HINT)
