import gzip
import shutil
from importlib.util import find_spec

import polars as pl
import pytest
import torch

import seqaudit
from app.local_service import run_local_service
from seqaudit.data.synthetic import write_synthetic_log
from tests.checkpoints.custom import PoolingModel, build_onnx_graph, save_graph

USER_COUNT, ITEM_COUNT, MAX_LEN = 80, 50, 50
HAS_ONNX = find_spec("onnxruntime") is not None


@pytest.fixture(scope="package")
def module():
    """The torch module that the pages assume the reader has."""
    pooling = PoolingModel(ITEM_COUNT)
    pooling.position_weights = torch.nn.Parameter(0.5 ** torch.arange(MAX_LEN).flip(0))
    vars(pooling)["item_embedding"] = pooling.embedding
    return pooling


@pytest.fixture(scope="package")
def user_files(tmp_path_factory, module):
    """A directory with a tiny model and log, under every name that the pages give them."""
    training_directory, directory = tmp_path_factory.mktemp("training"), tmp_path_factory.mktemp("user")
    write_synthetic_log(training_directory / "log.csv", user_count=USER_COUNT, item_count=ITEM_COUNT)
    sizes = {"width": 16, "layers": 1, "max_len": 3}
    seqaudit.train(
        training_directory / "log.csv",
        out=training_directory / "model.safetensors",
        epochs=10,
        learning_rate=0.02,
        **sizes,
    )
    for name in ("model.pth", "model.pkl"):
        shutil.copy(training_directory / "model.weights.pt", directory / name)

    # An item's id is its index, so that the state dict needs no --items.
    indices = {
        int(item): index
        for index, item in enumerate((training_directory / "model.weights.items.txt").read_text().split(), 1)
    }
    log = pl.read_csv(training_directory / "log.csv").with_columns(pl.col("item_id").replace_strict(indices))
    (directory / "items.txt").write_text("".join(f"{index}\n" for index in indices.values()))
    (directory / "titles.csv").write_text("item_id,title\n" + "".join(f"{item},Film {item}\n" for item in indices))
    for name in ("log.csv", "events.csv"):
        log.write_csv(directory / name)
    log.with_columns(rating=5 - pl.col("item_id") % 3).write_csv(directory / "ratings.csv")
    seen_at = pl.from_epoch("timestamp").dt.strftime("%d/%m/%Y %H:%M")
    log.select("user_id", sku="item_id", seen_at=seen_at).write_csv(directory / "export.csv")
    (directory / "events.csv.gz").write_bytes(gzip.compress(log.write_csv().encode()))

    model = seqaudit.load_model(directory / "model.pth", items=directory / "items.txt")
    for name in ("model", "released", "candidate"):
        seqaudit.save_model(model, directory / f"{name}.safetensors")
    if HAS_ONNX:
        save_graph(build_onnx_graph(module, sequence_length=MAX_LEN), directory)
    seqaudit.audit(model, directory / "log.csv", out=training_directory)
    shutil.copy(training_directory / "report.json", directory / "seqaudit-baseline.json")
    return directory


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    with run_local_service(tmp_path_factory.mktemp("service")) as service:
        service.wait_until_ready()
        yield service
