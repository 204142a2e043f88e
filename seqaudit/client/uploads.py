"""An upload's fingerprint and side files, which the client and the server must compute identically."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

from seqaudit.checkpoints.side_files import REPLAY_PATTERNS, find_training_log
from seqaudit.checkpoints.weight_files import CONFIG_FILE, find_weight_files, reject_adapter
from seqaudit.core.files import MODEL_SIGNATURE, matches_signature

_SIDE_FILE_PATTERNS = ("args.txt", *REPLAY_PATTERNS)


def compute_fingerprint(
    files: Iterable[tuple[str, str, str]], options: Mapping[str, Any], log_fingerprint: str | None = None
) -> str:
    """Return the SHA-256 that identifies an upload. `files` contains tuples of (form field, file name, SHA-256).

    The same checkpoint with other ids, settings, side files or inference log is a different model.
    """
    return hashlib.sha256(json.dumps([sorted(files), options, log_fingerprint], sort_keys=True).encode()).hexdigest()


def list_checkpoint_files(checkpoint: Path) -> list[Path]:
    """Return the weight files of `checkpoint`, followed by their Hugging Face config, if there is one."""
    files = find_weight_files(checkpoint)
    config = files[0].with_name(CONFIG_FILE)
    # Other programs also have a config.json, which may hold secrets.
    if matches_signature(files[0], MODEL_SIGNATURE) or not matches_signature(config, rb'.*"model_type"\s*:'):
        return files
    reject_adapter(config.parent)
    return [*files, config]


def find_side_files(checkpoint: Path, log: Path) -> list[Path]:
    if checkpoint.is_dir():
        return []
    checkpoint_side_files = [
        path for pattern in _SIDE_FILE_PATTERNS for path in sorted(checkpoint.parent.glob(pattern))
    ]
    checkpoint_side_files += filter(None, [find_training_log(checkpoint)])
    log_side_files = [log.with_suffix(".item"), log.with_suffix(".user")] if log.suffix == ".inter" else []
    return [path for path in (*checkpoint_side_files, *log_side_files) if path.is_file()]


def get_side_file_name(path: PurePath) -> str:
    """Return the path relative to the checkpoint's directory at which an importer expects this file."""
    depth = max((len(PurePath(pattern).parts) for pattern in _SIDE_FILE_PATTERNS if path.match(pattern)), default=1)
    return "/".join(path.parts[-depth:])
