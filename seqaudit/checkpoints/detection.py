"""Finds the state dict in a checkpoint's files, detects its source library, and runs that library's importer."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors
import safetensors.torch

from seqaudit.checkpoints.importers import huggingface, paper, pmixer, recbole, rectools, replay, s3rec
from seqaudit.checkpoints.importers.base import (
    Checkpoint,
    ImportedModel,
    StateDict,
    Weights,
    build_network,
    build_unrecognized_error,
    strip_wrapper_prefix,
)
from seqaudit.checkpoints.importers.huggingface_config import reject_unsupported_type
from seqaudit.checkpoints.inert_pickle import Stub, as_dict
from seqaudit.checkpoints.settings import SettingsResolver, SettingValues
from seqaudit.checkpoints.source_layout import SourceLayout, create_source_layout
from seqaudit.checkpoints.torch_file import TorchFile, reject_pickled_module
from seqaudit.checkpoints.weight_files import CONFIG_FILE, reject_adapter
from seqaudit.core.errors import InputError
from seqaudit.core.files import is_safetensors
from seqaudit.core.formatting import quote_value
from seqaudit.models.network import Network

# Each importer defines SOURCE (the library's name), MARKER (a regex that matches one of its state dict keys),
# `import_checkpoint` (reads the settings and item ids) and `convert_weights` (maps the state dict to Network's).
# See source_layout.py for the operations that `convert_weights` may use.
IMPORTERS = (paper, recbole, rectools, replay, pmixer, s3rec, huggingface)
_STANDARD_LOCATIONS = ("state_dict", "model_state_dict", "")
_MAX_NESTING_DEPTH = 3


@dataclass(frozen=True)
class RecognizedCheckpoint:
    imported: ImportedModel
    state: StateDict
    source_layout: SourceLayout

    def build_network(self, setting_values: SettingValues) -> Network:
        settings = self.imported.settings(setting_values)
        weights = self.source_layout.convert_weights(self.state, settings, **self.imported.arguments(setting_values))
        return build_network(settings, weights, self.imported.item_count)


def import_weight_files(
    paths: Sequence[Path], resolver: SettingsResolver, listed_item_count: int | None
) -> RecognizedCheckpoint:
    """Import a checkpoint from one file, or from its shards."""
    saved, tensors = _read_state_dict(paths, resolver)
    if (importer := _detect_importer(tensors)) is None:
        raise _describe_unrecognized(paths[0], tensors)
    state = StateDict(huggingface.normalize_keys(tensors) if importer is huggingface else tensors)
    try:
        imported = importer.import_checkpoint(Checkpoint(paths[0], saved, state, resolver, listed_item_count))
        resolver.require_all_used()
        setting_values = resolver.list_combinations()[0]
        importer.convert_weights(state, imported.settings(setting_values), **imported.arguments(setting_values))
    except (RuntimeError, IndexError) as error:  # raised by tensor slicing and concatenation
        raise InputError(f"the checkpoint's weights have incompatible shapes ({quote_value(error, 200)})") from None
    state.require_all_taken()
    return RecognizedCheckpoint(imported, state, create_source_layout(state, importer.SOURCE, importer.convert_weights))


@contextmanager
def convert_safetensors_errors() -> Iterator[None]:
    try:
        yield
    except safetensors.SafetensorError as error:
        raise InputError(f"the file is truncated or damaged ({quote_value(error, 200)})") from None


def _read_state_dict(paths: Sequence[Path], resolver: SettingsResolver) -> tuple[dict[Any, Any], Weights]:
    """Return the unpickled object, if it is a dict, and the tensors of all files."""
    saved: dict[Any, Any] = {}
    tensors: Weights = {}
    for path in paths:
        if is_safetensors(path):
            with convert_safetensors_errors():
                shard = safetensors.torch.load_file(path)
        else:
            with path.open("rb") as stream:
                torch_file = TorchFile(stream)
                saved = as_dict(torch_file.contents)
                shard = torch_file.read_state_dict(
                    saved if len(paths) > 1 else _select_state_dict(path, torch_file.contents, resolver)
                )
        if duplicates := shard.keys() & tensors.keys():
            raise InputError(f"the weight {quote_value(min(duplicates), 120)} is in more than one shard")
        tensors |= shard
    return saved, tensors


def _select_state_dict(path: Path, contents: Any, resolver: SettingsResolver) -> dict[Any, Any]:
    """Return the state dict in `contents`, which may wrap it in dicts and lists."""
    containers = dict(_walk_containers(contents))
    state_dicts = {
        location: value for location, value in containers.items() if _detect_importer(_list_tensor_names(value))
    }
    if not state_dicts:
        for value in containers.values():
            reject_pickled_module(value)
        names: list[str] = max(map(_list_tensor_names, containers.values()), key=len, default=[])
        raise _describe_unrecognized(path, names)
    if (location := resolver.get("state_dict")) is None:
        defaults = (
            state_dicts if len(state_dicts) == 1 else [name for name in _STANDARD_LOCATIONS if name in state_dicts]
        )
        location = next(iter(defaults), None)
    if location not in state_dicts:
        options = ", ".join(map(quote_value, list(state_dicts)[:10]))
        raise InputError(
            f"the file has state dicts under the keys {options}. Specify the served one with --set state_dict=KEY"
        )
    return as_dict(state_dicts[location])


def _walk_containers(contents: Any) -> Iterator[tuple[str, Any]]:
    """Yield the dicts, lists and objects in `contents`, breadth first, each with its dot-separated keys."""
    level, visited_ids = [("", contents)], set()
    for _ in range(_MAX_NESTING_DEPTH + 1):
        children = []
        for location, value in level:
            if isinstance(value, dict | list | tuple | Stub) and id(value) not in visited_ids:
                visited_ids.add(id(value))
                yield location, value
                entries = enumerate(value) if isinstance(value, list | tuple) else as_dict(value).items()
                children += [
                    (f"{location}.{key}" if location else str(key), child)
                    for key, child in entries
                    if isinstance(child, dict | list | tuple | Stub) and _is_short_key(key) and not _is_tensor(child)
                ]
        level = children


def _is_short_key(key: object) -> bool:
    return len(key) <= 100 if isinstance(key, str) else isinstance(key, int) and 0 <= key < 100


def _is_tensor(value: object) -> bool:
    return isinstance(value, Stub) and value.name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild"))


def _list_tensor_names(container: Any) -> list[str]:
    return [name for name, value in as_dict(container).items() if isinstance(name, str) and _is_tensor(value)]


def _detect_importer(names: Iterable[str]) -> ModuleType | None:
    keys = list(map(strip_wrapper_prefix, names))
    return next((importer for importer in IMPORTERS if any(re.fullmatch(importer.MARKER, key) for key in keys)), None)


def _describe_unrecognized(path: Path, names: Iterable[str]) -> InputError:
    """Return the error for a state dict that has no importer. Raise a more specific one for a Hugging Face model."""
    reject_adapter(path.parent)
    if path.suffix in (".safetensors", ".bin") and path.with_name(CONFIG_FILE).is_file():
        reject_unsupported_type(path.with_name(CONFIG_FILE))
    return build_unrecognized_error(list(names))
