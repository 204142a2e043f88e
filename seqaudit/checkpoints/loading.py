"""Loads a checkpoint as a Recommender: format detection, import, item ids and settings inference."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from seqaudit.checkpoints.detection import import_weight_files
from seqaudit.checkpoints.importers.base import ImportedModel, ItemIds, ModelCandidates
from seqaudit.checkpoints.native import is_native, read_native
from seqaudit.checkpoints.settings import SettingsResolver, SettingValues
from seqaudit.checkpoints.side_files import read_ids
from seqaudit.checkpoints.weight_files import find_weight_files
from seqaudit.core.errors import InputError
from seqaudit.core.files import hash_file, is_safetensors, require_file
from seqaudit.core.formatting import escape_controls, quote_value
from seqaudit.core.records import ModelSummary
from seqaudit.core.validation import MAX_ID_LENGTH
from seqaudit.data.lazy_log import LazyLog
from seqaudit.models.devices import choose_device
from seqaudit.models.item_map import ItemMap
from seqaudit.models.network_recommender import NetworkRecommender
from seqaudit.models.recommender import Recommender

_PYTHON_NOTE = "In Python, --set KEY=VALUE, --items and --data are load_model's settings={KEY: VALUE}, items and data."


@torch.inference_mode(False)  # tensors created in inference mode do not support autograd
def load_checkpoint(
    path: Path, items_path: Path | None, settings: Mapping[str, Any], log: LazyLog | None, device_name: str
) -> Recommender:
    device = choose_device(device_name)
    if not path.is_dir():
        require_file(path)
    explicit_ids = ItemIds(read_ids(items_path), f"the ids are those of {items_path.name}") if items_path else None
    name = path.absolute().name
    try:
        files = find_weight_files(path)
        if is_native(files[0]):
            if path.is_dir():
                raise InputError(f"{files[0].name} in it is a seqaudit model: pass that file")
            model = read_native(files[0], device)
            if settings or (explicit_ids and tuple(explicit_ids.values) != model.items.ids):
                raise InputError("a native checkpoint stores its item ids and settings: omit --items and --set")
            return model
        resolver = SettingsResolver(settings)
        if _is_onnx(files[0]):
            candidates = _import_onnx(files[0], explicit_ids, resolver, log, device)
        else:
            candidates = _import_weights(
                name if path.is_dir() else files[0].name, files, explicit_ids, resolver, log, device
            )
        return _resolve_model(candidates, resolver, log)
    except InputError as error:
        load_error = InputError(f"cannot load {name}: {error}")
        if any(flag in str(error) for flag in ("--set", "--items", "--data")):
            load_error.add_note(_PYTHON_NOTE)  # only a traceback shows it
        raise load_error from None


def _is_onnx(path: Path) -> bool:
    """Return True if the file starts with the protobuf tag of ModelProto.ir_version."""
    with path.open("rb") as file:
        return file.read(1) == b"\x08" and not is_safetensors(path)


def _import_onnx(
    path: Path, ids: ItemIds | None, resolver: SettingsResolver, log: LazyLog | None, device: torch.device
) -> ModelCandidates:
    from seqaudit.checkpoints.importers.onnx import list_onnx_candidates
    from seqaudit.models.onnx_graph import OnnxGraph

    graph = OnnxGraph(path.read_bytes())
    if ids is None:
        raise InputError("an ONNX file does not record item ids. Pass them with --items, in index order")
    summary = _create_summary(path.name, [path], "ONNX", "custom", ids)
    return list_onnx_candidates(graph, ids, _create_item_map(ids), summary, resolver, log, device)


def _import_weights(
    name: str,
    files: list[Path],
    explicit_ids: ItemIds | None,
    resolver: SettingsResolver,
    log: LazyLog | None,
    device: torch.device,
) -> ModelCandidates:
    checkpoint = import_weight_files(files, resolver, len(explicit_ids.values) if explicit_ids else None)
    imported, layout = checkpoint.imported, checkpoint.source_layout
    ids = _resolve_ids(imported, explicit_ids, log)
    items, summary = _create_item_map(ids), _create_summary(name, files, layout.library, imported.architecture, ids)

    def build_model(setting_values: SettingValues) -> Recommender:
        network = checkpoint.build_network(setting_values).to(device)
        model_summary = summary.model_copy(update={"window": network.window, "assumptions": imported.assumptions})
        return NetworkRecommender(
            network, items, model_summary, replace(layout, arguments=imported.arguments(setting_values))
        )

    return ModelCandidates(ids, resolver.list_combinations(), build_model)


def _resolve_ids(imported: ImportedModel, explicit_ids: ItemIds | None, log: LazyLog | None) -> ItemIds:
    if explicit_ids is not None and len(explicit_ids.values) != imported.item_count:
        raise InputError(
            f"the checkpoint has {imported.item_count:,} items, but the ids file lists {len(explicit_ids.values):,}. "
            "List one id per line, with no header and no padding or mask token"
        )
    if callable(imported.ids):
        return explicit_ids or imported.ids(log)
    if explicit_ids is not None and explicit_ids.values != imported.ids:
        raise InputError("the checkpoint stores its item ids, and the ids file differs from them: omit --items")
    return ItemIds(imported.ids)


def _create_item_map(ids: ItemIds) -> ItemMap:
    for item in ids.values:
        # str.isprintable is only a fast path: it also rejects no-break spaces and zero-width joiners, which are valid.
        if not (0 < len(item) <= MAX_ID_LENGTH and (item.isprintable() or escape_controls(item) == item)):
            raise InputError(
                f"the item id {quote_value(item)} is empty, unprintable or longer than {MAX_ID_LENGTH} characters. "
                "List one id per line"
            )
    return ItemMap(ids.values)


def _create_summary(name: str, files: list[Path], source: str, architecture: str, ids: ItemIds) -> ModelSummary:
    """Return a summary with window=0. Each candidate sets the window, which can depend on its settings."""
    hashes = list(map(hash_file, files))
    return ModelSummary(
        name=name,
        sha256=hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest(),
        source=source,
        architecture=architecture,
        items=len(ids.values),
        window=0,
        own_ids=ids.source is None,
        assumptions=[],
    )


def _resolve_model(candidates: ModelCandidates, resolver: SettingsResolver, log: LazyLog | None) -> Recommender:
    """Build the only candidate, or the one that `log` significantly favors, and record the assumptions made."""
    ids, best_settings = candidates.ids, candidates.settings[0]
    id_assumptions = [ids.source] if ids.source else []
    if log is not None and (candidates.is_ambiguous or ids.is_inferred):
        # Imported lazily, because it imports Polars.
        from seqaudit.checkpoints.settings_inference import infer_settings

        best_settings, model = infer_settings(candidates, resolver, log.interactions)
        log_name = log.interactions.summary.name
        id_assumptions.append(f"the ids belong to this model, since it clearly predicts {log_name} with them")
    elif candidates.is_ambiguous:
        unresolved = resolver.describe_unresolved(candidates.settings)
        raise InputError(f"the checkpoint does not record {unresolved}. Or pass --data to infer from a log")
    else:
        model = candidates.build(best_settings)
    assumptions = (
        resolver.list_assumptions()
        + model.summary.assumptions
        + id_assumptions
        + resolver.describe_inferred(best_settings, candidates.settings)
    )
    model.summary = model.summary.model_copy(update={"assumptions": assumptions})
    return model
