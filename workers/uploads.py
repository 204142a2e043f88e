"""Parses uploaded files in a child process, under time and memory limits.

The child is forked, to avoid importing torch again. That is safe only in a worker that has never computed with
torch or Polars, whose thread pools do not survive a fork.
"""

import errno
import json
import math
import multiprocessing
import os
import resource
import signal
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

import seqaudit
from models_store.blobs import Blob
from models_store.records import Dataset, Model
from models_store.store import MB, Store, TemporaryReference
from seqaudit.core.errors import InputError
from seqaudit.core.progress import Progress
from seqaudit.data.spec import DataSpec
from workers.calls import decode_reply, encode_failure, encode_success
from workers.context import WorkerContext
from workers.parsed_logs import PARSED_NAME, StoredLog, write_parsed
from workers.settings import Limits

if TYPE_CHECKING:
    from seqaudit.models.recommender import Recommender

_FIRST_NON_STDIO_FD = 3
_OUT_OF_MEMORY_EXIT_CODE = 71


def run_with_rlimits(context: WorkerContext, function: Callable[[], str]) -> str:
    """Call `function` in a forked child, and return its result or raise its sanitized error.

    Raise InputError if the child crashes, or exceeds max_upload_seconds or max_upload_memory_mb.
    """
    with context.store.scratch.create_directory() as directory:
        child = multiprocessing.get_context("fork").Process(
            target=_run_child, args=(context, function, directory / "reply")
        )
        child.start()
        child.join()
        if child.exitcode == 0:
            return decode_reply((directory / "reply").read_text("utf-8"))
    if child.exitcode == -signal.SIGALRM:
        raise InputError(
            f"parsing the file takes longer than {context.settings.describe_limit('max_upload_seconds', 's')}"
        )
    context.store.require_disk_space()
    # Native code aborts when an allocation fails, which is indistinguishable from any other crash.
    cause = "needs" if child.exitcode == _OUT_OF_MEMORY_EXIT_CODE else "crashed the parser, or needs"
    raise InputError(
        f"the file {cause} more memory than {context.settings.describe_limit('max_upload_memory_mb', 'MB')}"
    )


def _run_child(context: WorkerContext, function: Callable[[], str], reply_path: Path) -> None:
    # The child needs no broker or database socket, and an inherited one would make a dead worker appear alive.
    os.closerange(_FIRST_NON_STDIO_FD, min(os.sysconf("SC_OPEN_MAX"), 2**16))
    for signal_number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_DFL)
    signal.alarm(context.settings.max_upload_seconds)
    inherited_bytes = getattr(psutil.Process().memory_info(), "data", 0)
    data_limit = inherited_bytes + context.settings.max_upload_memory_mb * MB
    resource.setrlimit(resource.RLIMIT_DATA, (data_limit, data_limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        try:
            reply = encode_success(function())
        except Exception as error:
            if _is_out_of_memory(error):
                os._exit(_OUT_OF_MEMORY_EXIT_CODE)
            reply = encode_failure(context.sanitize_error(error))
        reply_path.write_text(reply, "utf-8")
        os._exit(0)
    finally:
        os._exit(1)


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Return True if `error`, or an error in its context chain, is an allocation failure."""
    match error:
        case None:
            return False
        case MemoryError() | OSError(errno=errno.ENOMEM):
            return True
        # Native libraries have no type for it: torch's CPU allocator and mmap raise a plain RuntimeError.
        case RuntimeError() | OSError(errno=None) if "allocate" in str(error):
            return True
        case _:
            return _is_out_of_memory(error.__context__)


def get_model_paths(directory: Path) -> dict[str, Path]:
    return {Model.FILE: directory / "model.safetensors", Model.IDS: directory / "ids.json"}


def write_ids(model: "Recommender", path: Path) -> None:
    path.write_text(json.dumps(model.items.ids), "utf-8")


def read_model(context: WorkerContext, inputs: dict[str, Any], spec: dict[str, Any], _progress: Progress) -> str:
    """Convert an uploaded checkpoint. Settings that it does not record are inferred from the log, if one is given."""
    with ExitStack() as stack:
        paths = _fetch_blobs(context.store, stack, inputs)
        log_path = paths.get(Dataset.FILE)
        for blob in (Blob(**blob) for blob in spec["extra"]):
            context.store.fetch(blob, paths["checkpoint"].parent)
            # RecBole's ids come from the .item and .user files that share the log's name.
            if log_path and Path(blob.name).with_suffix("") == Path(log_path.stem) and blob.name != log_path.name:
                context.store.fetch(blob, log_path.parent)
        output_paths = get_model_paths(stack.enter_context(context.store.scratch.create_directory()))
        return _run_and_store(
            context, spec, output_paths, lambda: _convert_checkpoint(paths, spec, output_paths, context.settings)
        )


def read_dataset(context: WorkerContext, inputs: dict[str, Any], spec: dict[str, Any], _progress: Progress) -> str:
    with ExitStack() as stack:
        paths = _fetch_blobs(context.store, stack, inputs)
        output_directory, parts_directory = (
            stack.enter_context(context.store.scratch.create_directory()) for _ in range(2)
        )
        output_paths = {Dataset.PARSED: output_directory / PARSED_NAME}
        part_paths = [context.store.fetch(Blob(**blob), parts_directory) for blob in spec["parts"]]
        root = parts_directory / part_paths[0].relative_to(parts_directory).parts[0] if part_paths else None
        if root:
            paths[Dataset.FILE] = output_paths[Dataset.FILE] = output_directory / f"{root.name}.parquet"

        def merge_and_parse() -> str:
            if root:
                _merge_parts(root, paths[Dataset.FILE])
            return _parse_log(paths, spec, output_paths[Dataset.PARSED], context.settings)

        return _run_and_store(context, spec, output_paths, merge_and_parse)


def _merge_parts(directory: Path, path: Path) -> None:
    """Write the Parquet directory's rows to `path`. Call it only in the child process, whose tempdir it changes."""
    from seqaudit.data.parquet import merge_parts

    tempfile.tempdir = str(directory.parent)  # scratch space is cleaned up even if the child is killed
    with merge_parts(directory) as merged_path:
        merged_path.rename(path)


def _run_and_store(
    context: WorkerContext, spec: dict[str, Any], output_paths: dict[str, Path], function: Callable[[], str]
) -> str:
    """Run `function`, which writes `output_paths` and returns a JSON summary. Return the summary and stored blobs."""
    summary = json.loads(run_with_rlimits(context, function))
    files = TemporaryReference(context.store, spec["hold"]).put(output_paths)
    return json.dumps({"summary": summary, "files": {role: asdict(blob) for role, blob in files.items()}})


def _fetch_blobs(store: Store, stack: ExitStack, blobs: dict[str, Any]) -> dict[str, Path]:
    return {role: stack.enter_context(store.fetch_temporarily(Blob(**blob))) for role, blob in blobs.items()}


def _convert_checkpoint(
    paths: dict[str, Path], spec: dict[str, Any], output_paths: dict[str, Path], limits: Limits
) -> str:
    import safetensors

    log = None
    if Dataset.FILE in paths:
        log = StoredLog(paths[Dataset.FILE], DataSpec.parse(spec["options"]), paths.get(Dataset.PARSED))
    model = seqaudit.load_model(
        paths["checkpoint"], items=paths.get("items"), settings=spec["settings"], data=log, device="cpu"
    )
    limits.require_within_limit("max_items", len(model.items), "the model's item count")
    limits.require_within_limit("max_sequence_length", model.summary.window, "the model's window length")
    seqaudit.save_model(model, output_paths[Model.FILE])
    with safetensors.safe_open(output_paths[Model.FILE], "pt") as file:
        sizes = [math.prod(file.get_slice(name).get_shape()) for name in file.keys()]  # noqa: SIM118
    limits.require_within_limit("max_tensors", len(sizes), "the model's tensor count")
    limits.require_within_limit("max_weights", sum(sizes), "the model's parameter count")
    write_ids(model, output_paths[Model.IDS])
    return model.summary.model_dump_json()


def _parse_log(paths: dict[str, Path], spec: dict[str, Any], parsed_path: Path, limits: Limits) -> str:
    from seqaudit.data.titles import read_titles

    if Dataset.TITLES in paths:
        read_titles(paths[Dataset.TITLES])
    log = seqaudit.load_data(paths[Dataset.FILE], **spec["options"])
    limits.require_within_limit("max_items", log.summary.items, "the log's item count")
    write_parsed(log, parsed_path)
    return log.summary.model_dump_json()
