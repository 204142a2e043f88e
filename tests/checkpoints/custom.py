"""An architecture without an importer, as a torch module and as an ONNX graph."""

import numpy as np
import pytest
import torch

from tests.checkpoints.synthetic import ITEM_COUNT, MAX_LEN, WIDTH, make_random_weights

SIGNATURE = {"max_len": MAX_LEN, "padding": "left", "padding_index": 0, "first_item": 1}
ONNX_SETTINGS = {"padding": "left", "first_item": 1}


class PoolingModel(torch.nn.Module):
    """Pools embeddings with weights that increase with recency, and predicts item i + 1 after item i."""

    def __init__(self, item_count=ITEM_COUNT, width=WIDTH):
        super().__init__()
        table = make_random_weights({"table": (item_count + 1, width)})["table"]
        self.embedding = torch.nn.Embedding.from_pretrained(table, freeze=False)
        self.position_weights = torch.nn.Parameter(0.5 ** torch.arange(MAX_LEN).flip(0))
        self.output = torch.nn.Parameter(table.roll(1, 0).T.clone())

    def forward(self, ids):
        return (self.position_weights @ self.embedding(ids)).tanh() @ self.output


def write_sequential_log(directory):
    """Write a log of 200 items in which each is followed by the next, as `PoolingModel` predicts."""
    starts = np.random.default_rng(0).integers(1, 195, 300)
    lines = [" ".join(map(str, [f"u{user}", *range(start, start + 4 + user % 3)])) for user, start in enumerate(starts)]
    (directory / "log.txt").write_text("\n".join(lines))
    return directory / "log.txt"


def import_onnx():
    """Skip the calling test unless the `onnx` extra is installed."""
    pytest.importorskip("onnxruntime")
    return pytest.importorskip("onnx")


def build_onnx_graph(module, batch_size="rows", sequence_length=MAX_LEN):
    onnx = import_onnx()
    helper = onnx.helper
    nodes = [
        helper.make_node("Gather", ["embedding.weight", "ids"], ["embedded"]),
        helper.make_node("MatMul", ["position_weights", "embedded"], ["pooled"]),
        helper.make_node("Tanh", ["pooled"], ["state"]),
        helper.make_node("MatMul", ["state", "output"], ["scores"]),
    ]
    graph = helper.make_graph(
        nodes,
        "pooling",
        [helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, [batch_size, sequence_length])],
        [helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, [batch_size, module.output.shape[1]])],
        [onnx.numpy_helper.from_array(weight.numpy(), name) for name, weight in module.state_dict().items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


def save_graph(model, directory, **options):
    import_onnx().save(model, directory / "model.onnx", **options)
    return directory / "model.onnx"


def compute_module_scores(module, histories):
    ids = torch.tensor([[*[0] * MAX_LEN, *map(int, history)][-MAX_LEN:] for history in histories])
    return module(ids)[:, 1:].detach()
