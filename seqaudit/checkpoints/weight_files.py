"""Finds the files of a checkpoint, which may be a Hugging Face directory or sharded. It must not import torch."""

import re
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from seqaudit.checkpoints.side_files import read_side_file
from seqaudit.core.errors import InputError
from seqaudit.core.files import require_file
from seqaudit.core.formatting import quote_value

CONFIG_FILE, ADAPTER_FILE = "config.json", "adapter_config.json"
_INDEX_SUFFIX = ".index.json"
# In the order in which transformers looks for them.
_ENTRY_FILES = [name + suffix for name in ("model.safetensors", "pytorch_model.bin") for suffix in ("", _INDEX_SUFFIX)]
_SHARD_NAME = re.compile(r"(.+)-[0-9]{5}-of-([0-9]{5})(\.safetensors|\.bin)")
_DIRECTORY_ADVICE = "Pass the whole directory that save_pretrained wrote, or upload its other files as `extra`"


class _ShardIndex(BaseModel):
    weight_map: dict[str, str] = Field(min_length=1)  # tensor name -> file name


def find_weight_files(path: Path) -> list[Path]:
    """Return the files that hold the weights of `path`: a checkpoint, a Hugging Face directory, or a file in one."""
    if path.is_dir():
        path = _find_entry_file(path)
    require_file(path)
    if path.name in (CONFIG_FILE, ADAPTER_FILE):
        path = _find_entry_file(path.parent)
    if path.name.endswith(_INDEX_SUFFIX):
        names = _read_shard_names(path)
    elif shard := _SHARD_NAME.fullmatch(path.name):
        names = [f"{shard[1]}-{number:05}-of-{shard[2]}{shard[3]}" for number in range(1, int(shard[2]) + 1)]
    else:
        return [path]
    for name in names:
        if not path.with_name(name).is_file():
            raise InputError(f"the shard {quote_value(name, 120)} is missing. {_DIRECTORY_ADVICE}")
    return [path.with_name(name) for name in names] or [path]


def find_config_file(weight_file: Path) -> Path:
    """Return the path of the Hugging Face config of `weight_file`. Raise InputError if there is none."""
    if not (path := weight_file.with_name(CONFIG_FILE)).is_file():
        raise InputError(
            f"the file holds a Hugging Face model's weights, without its {CONFIG_FILE}. {_DIRECTORY_ADVICE}"
        )
    return path


def reject_adapter(directory: Path) -> None:
    if (directory / ADAPTER_FILE).is_file():
        raise InputError(
            f"the directory holds a PEFT adapter ({ADAPTER_FILE}). "
            "Save the merged model with model.merge_and_unload().save_pretrained(NEW_DIRECTORY)"
        )


def _find_entry_file(directory: Path) -> Path:
    reject_adapter(directory)
    for name in _ENTRY_FILES:
        if (directory / name).is_file():
            return directory / name
    shards = [path for path in directory.iterdir() if _SHARD_NAME.fullmatch(path.name)]
    if len({_SHARD_NAME.sub(r"\1\2\3", path.name) for path in shards}) == 1:
        return min(shards)
    if nested_config := max(directory.glob(f"*/{CONFIG_FILE}"), default=None):
        advice = f"Pass the subdirectory of one model, such as {quote_value(nested_config.parent.name)}"
    else:
        advice = _DIRECTORY_ADVICE if (directory / CONFIG_FILE).is_file() else "Pass the checkpoint file itself"
    raise InputError(f"the directory has no model.safetensors, pytorch_model.bin or index of their shards. {advice}")


def _read_shard_names(index_path: Path) -> list[str]:
    try:
        names = sorted(set(_ShardIndex.model_validate_json(read_side_file(index_path)).weight_map.values()))
    except ValidationError:
        raise InputError(f"{index_path.name} is damaged: expected a JSON object with a weight_map") from None
    for name in names:
        if not re.fullmatch(r"\w[\w.-]{0,200}", name, re.ASCII):
            raise InputError(f"{index_path.name} lists {quote_value(name, 120)}, which is not a file in its directory")
    return names
