"""Synthetic checkpoints of any size for each source library, and the load or export call that is timed."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import seqaudit
from seqaudit.checkpoints.export import write_library_weights
from tests.checkpoints import custom, synthetic
from tests.checkpoints.synthetic import ModelSize, save_checkpoint, write_ids

WIDTH, MAX_LEN, LAYER_COUNT = 256, 50, 4
ROWS_PER_ITEM = 6
REPLAY_SETTINGS = {"heads": 2, "activation": "relu"}

Options = dict[str, Any]  # keyword arguments of load_model


def make_long_ids(size: ModelSize) -> list[str]:
    return [f"{index:036x}" for index in range(size.item_count)]


def write_inter(directory: Path, size: ModelSize) -> Path:
    """Write a RecBole .inter log that contains every item, with about twice as many users as items."""
    rng, row_count = np.random.default_rng(0), ROWS_PER_ITEM * size.item_count
    columns = {
        "user_id:token": rng.integers(2 * size.item_count, size=row_count),
        "item_id:token": pl.Series(make_long_ids(size)).gather(rng.permutation(row_count) % size.item_count),
        "timestamp:float": rng.integers(800_000_000, 1_400_000_000, row_count),
    }
    pl.DataFrame(columns).write_csv(directory / "log.inter", separator="\t")
    return directory / "log.inter"


def write_paper_case(directory: Path, size: ModelSize, legacy: bool = False) -> Options:
    return {
        "path": save_checkpoint(synthetic.make_paper_weights(size), directory, legacy=legacy),
        "items": write_ids(directory, make_long_ids(size)),
    }


def write_pmixer_case(directory: Path, size: ModelSize) -> Options:
    settings = {"heads": 2, "variant": "pre_norm"}
    return {"path": save_checkpoint(synthetic.make_pmixer_weights(MAX_LEN + 1, size), directory), "settings": settings}


def write_recbole_case(directory: Path, size: ModelSize) -> Options:
    filters = {"USER_ID_FIELD": "user_id", "ITEM_ID_FIELD": "item_id", "user_inter_num_interval": "[1,inf)"}
    return {"path": synthetic.save_recbole(directory, size=size, **filters), "data": write_inter(directory, size)}


def write_rectools_case(directory: Path, size: ModelSize) -> Options:
    return {"path": synthetic.save_rectools_pickle(directory, size=size, ids=make_long_ids(size))}


def write_replay_case(directory: Path, size: ModelSize) -> Options:
    mapping = {item: index for index, item in enumerate(make_long_ids(size))}
    (directory / "init_args.json").write_text(json.dumps({"init_args": {"column": "item_id", "mapping": mapping}}))
    return {"path": save_checkpoint(synthetic.make_replay_weights(size=size), directory), "settings": REPLAY_SETTINGS}


def write_inference_case(directory: Path, size: ModelSize) -> Options:
    return write_replay_case(directory, size) | {"settings": {}, "data": write_inter(directory, size)}


def write_native_case(directory: Path, size: ModelSize) -> Options:
    seqaudit.save_model(seqaudit.load_model(**write_paper_case(directory, size)), directory / "model.safetensors")
    return {"path": directory / "model.safetensors"}


def write_onnx_case(directory: Path, size: ModelSize) -> Options:
    path = custom.save_graph(custom.build_onnx_graph(custom.PoolingModel(size.item_count, WIDTH)), directory)
    return {"path": path, "items": write_ids(directory, make_long_ids(size)), "settings": dict(custom.ONNX_SETTINGS)}


def write_cooccurrence_case(directory: Path, size: ModelSize) -> Options:
    options = write_onnx_case(directory, size)
    options["settings"]["embedding"] = "cooccurrence"
    return options | {"data": write_inter(directory, size)}


CASES: dict[str, Callable[[Path, ModelSize], Options]] = {
    "ours": write_native_case,
    "paper": write_paper_case,
    "pmixer": write_pmixer_case,
    "recbole": write_recbole_case,
    "rectools": write_rectools_case,
    "replay": write_replay_case,
    "onnx": write_onnx_case,
    "cooccurrence": write_cooccurrence_case,
    "inference": write_inference_case,
    "legacy": partial(write_paper_case, legacy=True),
    "convert": write_paper_case,
    "export": write_paper_case,
}
_WRITERS: dict[str, Callable[[Any, Path], object]] = {"convert": seqaudit.save_model, "export": write_library_weights}


def list_case_names() -> list[str]:
    return list(CASES)


def write_checkpoint(case: str, item_count: int, directory: Path) -> Options:
    return CASES[case](directory, ModelSize(item_count, WIDTH, MAX_LEN, LAYER_COUNT))


def run_case(case: str, options: Options) -> str:
    try:
        model = seqaudit.load_model(**options)
    except seqaudit.InputError as error:
        # Random weights cannot predict the log, so these cases run the full inference and are then rejected.
        if "item id validation failed" not in str(error) and "does not determine" not in str(error):
            raise
        return "checked"
    if case in _WRITERS:
        _WRITERS[case](model, options["path"].with_name("written"))
    return f"{len(model.items):,} items"
