"""ONNX checkpoints: the documented export call, settings inference and graph validation."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import seqaudit
from tests.checkpoints.custom import (
    ONNX_SETTINGS,
    PoolingModel,
    build_onnx_graph,
    compute_module_scores,
    import_onnx,
    save_graph,
    write_sequential_log,
)
from tests.checkpoints.synthetic import (
    HISTORIES,
    IDS,
    MAX_LEN,
    compute_scores,
    get_load_error,
    save_checkpoint,
    write_ids,
)
from tests.oracle import Oracle

onnx = import_onnx()
TensorProto, helper = onnx.TensorProto, onnx.helper


@pytest.fixture
def options(tmp_path):
    return {"items": write_ids(tmp_path), "settings": ONNX_SETTINGS}


class PoolingWithLengths(PoolingModel):
    def forward(self, ids, lengths):
        return super().forward(ids) * lengths[:, None]


@pytest.mark.filterwarnings("ignore")  # warnings from torch's ONNX exporter
@pytest.mark.parametrize("takes_lengths", [False, True])
@pytest.mark.parametrize("source", ["docs", "error message"])
def test_documented_export_call_produces_a_loadable_file(tmp_path, monkeypatch, options, source, takes_lengths):
    pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    if source == "docs":
        advice = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text("utf-8")
        code = re.search(r"^(dynamic_shapes = .*\n)?torch\.onnx\.export.*", advice, re.MULTILINE)[0]
    else:
        advice = get_load_error(save_checkpoint(torch.nn.Linear(2, 2), tmp_path))
        code = re.search(r"torch\.onnx\.export\(.*?\)\)(?=,)", advice)[0]
    assert "onnxscript" in advice
    ids, expected = torch.ones(2, MAX_LEN, dtype=torch.long), compute_module_scores(PoolingModel(), HISTORIES)
    module, inputs = PoolingModel(), (ids,)
    if takes_lengths:
        module, inputs = PoolingWithLengths(), (ids, torch.tensor([MAX_LEN, 3]))
        expected *= torch.tensor([[min(len(history), MAX_LEN)] for history in HISTORIES])
    exec(code, {"torch": torch, "module": module, "inputs": inputs})
    torch.testing.assert_close(compute_scores(seqaudit.load_model("model.onnx", **options)), expected)


def test_missing_or_invalid_settings_are_reported(tmp_path, options):
    path = save_graph(build_onnx_graph(PoolingModel()), tmp_path)
    assert "Pass them with --items" in get_load_error(path)
    assert "--set padding=left|right --set first_item=0|1" in get_load_error(path, items=options["items"])
    assert "are 'output', 'embedding.weight'" in get_load_error(path, **options | {"settings": {"embedding": "items"}})
    assert "--set max_len=N" in get_load_error(
        save_graph(build_onnx_graph(PoolingModel(), sequence_length="positions"), tmp_path), **options
    )
    assert "fixed number of rows" in get_load_error(
        save_graph(build_onnx_graph(PoolingModel(), batch_size=2), tmp_path), **options
    )
    assert "does not fit 20 ids" in get_load_error(
        save_graph(build_onnx_graph(PoolingModel()), tmp_path),
        items=write_ids(tmp_path, IDS[:20]),
        settings=ONNX_SETTINGS,
    )


def make_external_tensor():
    tensor = TensorProto(name="external", data_type=TensorProto.UINT8, dims=[8], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="items.txt")
    return tensor


def make_if_node(node):
    graph = helper.make_graph([node], "branch", [], [])
    return helper.make_node("If", ["flag"], ["branch_output"], then_branch=graph, else_branch=graph)


@pytest.mark.parametrize(
    ("node", "expected_message"),
    [
        (helper.make_node("Python", ["state"], ["x"], domain="custom"), "custom operator 'custom.Python'"),
        (helper.make_node("RandomNormalLike", ["state"], ["x"]), "random numbers"),
        (helper.make_node("Loop", [], ["x"]), "control flow"),
        (make_if_node(helper.make_node("MatMul", ["state", "output"], ["x"])), "control flow"),
        (make_if_node(helper.make_node("Constant", [], ["x"], value=make_external_tensor())), "external_data=False"),
    ],
)
def test_unsupported_operators_and_external_data_are_rejected(tmp_path, options, node, expected_message):
    graph = build_onnx_graph(PoolingModel())
    graph.graph.node.append(node)
    (tmp_path / "model.onnx").write_bytes(graph.SerializeToString())
    assert expected_message in get_load_error(tmp_path / "model.onnx", **options)


def test_graph_that_exceeds_the_memory_limit_is_rejected(tmp_path, options):
    graph = build_onnx_graph(PoolingModel())
    graph.graph.node[-1].output[0] = "base_scores"
    graph.graph.node.extend(
        [
            helper.make_node("Constant", [], ["size"], value_ints=[2**27, 1, 1]),
            helper.make_node("Expand", ["base_scores", "size"], ["expanded"]),
            helper.make_node("Constant", [], ["axes"], value_ints=[0]),
            helper.make_node("ReduceMax", ["expanded", "axes"], ["scores"], keepdims=0),
        ]
    )
    assert "needs under 8 GiB" in get_load_error(save_graph(graph, tmp_path), **options)


@pytest.fixture
def sequential_log(tmp_path):
    return write_sequential_log(tmp_path)


def test_padding_is_inferred_from_the_log_unless_ids_are_wrong(tmp_path, sequential_log):
    path = save_graph(build_onnx_graph(PoolingModel(200, 32)), tmp_path)
    model = seqaudit.load_model(
        path, items=write_ids(tmp_path, range(1, 201)), settings={"first_item": 1}, data=sequential_log
    )
    assert model.signature.padding == "left"
    assert "padding = left, which clearly predicts the log best" in model.summary.assumptions
    shuffled = write_ids(tmp_path, np.random.default_rng(0).permutation(200) + 1)
    assert "item id validation failed on log.txt" in get_load_error(
        path, items=shuffled, settings={"first_item": 1}, data=sequential_log
    )


def test_similarity_can_come_from_cooccurrence(tmp_path, sequential_log):
    path = save_graph(build_onnx_graph(PoolingModel(200, 32)), tmp_path)
    options = {"items": write_ids(tmp_path, range(1, 201)), "settings": ONNX_SETTINGS | {"embedding": "cooccurrence"}}
    assert "--data" in get_load_error(path, **options)
    oracle = Oracle(model := seqaudit.load_model(path, data=sequential_log, **options))
    assert model.summary.similarity == "cooccurrence"
    assert oracle.compute_similarity("100", "101") > 0.5 > oracle.compute_similarity("100", "150")


def test_item_table_is_found_behind_a_reshape(tmp_path, options):
    graph = build_onnx_graph(PoolingModel())
    graph.graph.node[0].input[1] = "reshaped"
    graph.graph.node.insert(0, helper.make_node("Reshape", ["ids", "shape"], ["reshaped"]))
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1, MAX_LEN]), "shape"))
    model = seqaudit.load_model(save_graph(graph, tmp_path), **options)
    assert torch.equal(model.embeddings.cpu(), PoolingModel().embedding.weight[1:])


def test_graph_receives_timestamps(tmp_path, options):
    graph = build_onnx_graph(PoolingModel())
    graph.graph.node[-1].output[0] = "base_scores"
    graph.graph.node.extend(
        [
            helper.make_node("Constant", [], ["axes"], value_ints=[1]),
            helper.make_node("ReduceMax", ["timestamps", "axes"], ["newest"]),
            helper.make_node("Unsqueeze", ["query_timestamps", "axes"], ["query"]),
            helper.make_node("Sub", ["query", "newest"], ["integer_gap"]),
            helper.make_node("Cast", ["integer_gap"], ["gap"], to=TensorProto.FLOAT),
            helper.make_node("Mul", ["base_scores", "gap"], ["scores"]),
        ]
    )
    graph.graph.input.insert(0, helper.make_tensor_value_info("query_timestamps", TensorProto.INT64, ["rows"]))
    graph.graph.input.append(helper.make_tensor_value_info("timestamps", TensorProto.INT64, ["rows", MAX_LEN]))
    seqaudit.save_model(seqaudit.load_model(save_graph(graph, tmp_path), **options), tmp_path / "native")
    times = {"timestamps": [1_700_000_000, 1_700_000_001], "query_timestamp": 1_700_000_004}
    result = seqaudit.recommend(tmp_path / "native", ["1", "2"], k=1, keep_seen=True, **times)
    assert result.scores == pytest.approx([3 * float(compute_module_scores(PoolingModel(), [["1", "2"]]).max())])
    graph.graph.input[-1].type.tensor_type.elem_type = TensorProto.FLOAT
    assert "timestamps must be an int64 or float64 tensor" in get_load_error(save_graph(graph, tmp_path), **options)
