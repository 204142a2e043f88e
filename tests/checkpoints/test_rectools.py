"""RecTools' HSTU and eSASRec: scores against the library and against naive formulas, export, and rejected options."""

import json
import math

import pytest
import safetensors
import torch
import torch.nn.functional as F

import seqaudit
from seqaudit.checkpoints.export import write_library_weights
from seqaudit.models.histories import Histories
from tests.checkpoints import synthetic
from tests.checkpoints.samples import assert_case_matches
from tests.checkpoints.synthetic import MAX_LEN, RECTOOLS_PREFIX, WIDTH, get_load_error, save_checkpoint
from tests.checkpoints.test_export import RECTOOLS_IDS, RECTOOLS_POSITIONS, perturb_weights, reload_as_native
from tests.engine.tiny_models import make_random_timestamps
from tests.shared import get_shared_path

HSTU_BLOCK = "torch_model.transformer_layers.stu_blocks.0."
LIGR_BLOCK = "torch_model.transformer_layers.transformer_blocks.0."
SIZE = synthetic.DEFAULT_SIZE


def make_checkpoint(block_shapes, config):
    checkpoint = synthetic.make_rectools_checkpoint(**config)
    shapes = {RECTOOLS_IDS: SIZE.table_shape, RECTOOLS_POSITIONS: (MAX_LEN, WIDTH)}
    return checkpoint | {"state_dict": synthetic.make_random_weights(shapes | block_shapes)}


def make_hstu_checkpoint(**overrides):
    config = {"cls": "HSTUModel", "transformer_layers_type": RECTOOLS_PREFIX + "hstu.STULayers"}
    config |= {"relative_pos_attention": True, "relative_time_attention": True} | overrides
    shapes = synthetic.make_layer_shapes(HSTU_BLOCK, SIZE.norm_shape, "norm_input", "norm_attn_output")
    shapes |= synthetic.make_layer_shapes(HSTU_BLOCK, SIZE.dense_shape, "output_mlp")
    shapes[HSTU_BLOCK + "uvqk_proj"] = (WIDTH, 4 * WIDTH)
    if config["relative_pos_attention"]:
        shapes[HSTU_BLOCK + "rel_attn.pos_weights"] = (2 * MAX_LEN - 1,)
    if config["relative_time_attention"]:
        shapes[HSTU_BLOCK + "rel_attn.time_weights"] = (129,)
    return make_checkpoint(shapes, config)


def make_ligr_checkpoint(**keywords):
    shapes = synthetic.make_attention_shapes(LIGR_BLOCK + "multi_head_attn", SIZE)
    shapes |= synthetic.make_layer_shapes(LIGR_BLOCK, SIZE.norm_shape, "layer_norm_1", "layer_norm_2")
    shapes |= synthetic.make_layer_shapes(LIGR_BLOCK + "gating_linear_", SIZE.dense_shape, "1", "2")
    suffixes = "12" if "ff_activation" in keywords else "123"
    feed_forward = synthetic.make_layer_shapes(LIGR_BLOCK + "feed_forward.ff_linear_", SIZE.dense_shape, *suffixes)
    shapes |= {name: shape for name, shape in feed_forward.items() if "weight" in name or keywords.get("bias_in_ff")}
    config = {"transformer_layers_type": RECTOOLS_PREFIX + "ligr.LiGRLayers", "transformer_layers_kwargs": keywords}
    return make_checkpoint(shapes, config)


def apply_layer(weights, name, x, epsilon=1e-5):
    weight, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
    return F.layer_norm(x, (WIDTH,), weight, bias, epsilon) if weight.ndim == 1 else F.linear(x, weight, bias)


def compute_hstu_reference(weights, config, rows, times):
    """Compute the last position of one block, one key per iteration. `times` ends with the query timestamp."""
    is_scaled = config.get("pos_encoding_kwargs", {}).get("use_scale_factor", True)
    epsilon = config.get("transformer_layers_kwargs", {}).get("epsilon", 1e-6)
    table, rows = weights[RECTOOLS_IDS], rows[-MAX_LEN:]
    x = table[rows] * (math.sqrt(WIDTH) if is_scaled else 1) + weights[RECTOOLS_POSITIONS][: len(rows)].flip(0)
    projected = F.silu(apply_layer(weights, HSTU_BLOCK + "norm_input", x, epsilon) @ weights[HSTU_BLOCK + "uvqk_proj"])
    gate, value, query, key = projected.view(len(rows), 4, 2, -1).unbind(1)
    head_outputs = 0
    for index in range(-len(rows), 0):
        logits = (query[-1] * key[index]).sum(1, True)
        if config["relative_pos_attention"]:
            logits += weights[HSTU_BLOCK + "rel_attn.pos_weights"][MAX_LEN + index]
        if config["relative_time_attention"]:
            bucket = int(math.log(max(1, times[-1] - times[index - 1])) / 0.301)
            logits += weights[HSTU_BLOCK + "rel_attn.time_weights"][bucket]
        head_outputs += F.silu(logits) / MAX_LEN * value[index]
    normalized = apply_layer(weights, HSTU_BLOCK + "norm_attn_output", head_outputs.flatten(), epsilon)
    state = x[-1] + apply_layer(weights, HSTU_BLOCK + "output_mlp", gate[-1].flatten() * normalized)
    return table[1:] @ state if "similarity_module_kwargs" in config else F.cosine_similarity(table[1:], state)


def compute_ligr_reference(weights, config, rows):
    def apply_block_layer(name, x):
        return apply_layer(weights, LIGR_BLOCK + name, x)

    x = weights[RECTOOLS_IDS][([0] * MAX_LEN + rows)[-MAX_LEN:]] + weights[RECTOOLS_POSITIONS].flip(0)
    attention, source = torch.nn.MultiheadAttention(WIDTH, 2), apply_block_layer("layer_norm_1", x)
    attention.load_state_dict({name: weights[f"{LIGR_BLOCK}multi_head_attn.{name}"] for name in attention.state_dict()})
    x = x[-1] + apply_block_layer("gating_linear_1", x[-1]).sigmoid() * attention(source, source, source)[0][-1]
    source = apply_block_layer("layer_norm_2", x)
    hidden = apply_block_layer("feed_forward.ff_linear_1", source)
    if activation := config["transformer_layers_kwargs"].get("ff_activation"):
        hidden = getattr(F, activation)(hidden)
    else:
        hidden = F.silu(hidden) * apply_block_layer("feed_forward.ff_linear_3", source)
    state = x + apply_block_layer("gating_linear_2", x).sigmoid() * apply_block_layer(
        "feed_forward.ff_linear_2", hidden
    )
    return weights[RECTOOLS_IDS][1:] @ state


def compute_scores(model, history, times):
    time_arguments = ([times[:-1]], [times[-1]]) if model.uses_timestamps else ()
    histories = Histories.from_rows([model.items.get_indices(history)], model.device, *time_arguments)
    return model.compute_scores(model.encode(histories))[0].cpu()


def assert_matches_reference(model, weights, config):
    for history in synthetic.HISTORIES:
        rows, times = list(map(int, history)), make_random_timestamps(len(history) + 1)
        if config["cls"] == "HSTUModel":
            expected = compute_hstu_reference(weights, config, rows, times)
        else:
            expected = compute_ligr_reference(weights, config, rows)
        torch.testing.assert_close(compute_scores(model, history, times), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["rectools-hstu", "rectools-hstu-time", "rectools-esasrec"])
def test_sample_matches_library_scores(name):
    directory = get_shared_path(f"checkpoints/{name}")
    model = seqaudit.load_model(directory / "model.pkl")
    assert model.summary.architecture == name.split("-")[1]
    assert model.uses_timestamps == name.endswith("time")
    for case in json.loads((directory / "expected.json").read_text())["cases"]:
        times = [*case.get("timestamps", []), case.get("query_timestamp")]
        scores, indices = compute_scores(model, list(map(str, case["history"])), times).topk(40)
        assert_case_matches(case, model.items.get_ids(indices.tolist()), scores.tolist())


@pytest.mark.parametrize(
    ("create_checkpoint", "options"),
    [
        (make_hstu_checkpoint, {}),
        (make_hstu_checkpoint, {"relative_time_attention": False, "pos_encoding_kwargs": {}}),
        (make_hstu_checkpoint, {"relative_pos_attention": False, "transformer_layers_kwargs": {"epsilon": 0.01}}),
        (make_hstu_checkpoint, {"similarity_module_kwargs": {"distance": "dot"}}),
        (make_hstu_checkpoint, {"pos_encoding_kwargs": {"use_scale_factor": False}}),
        (make_ligr_checkpoint, {}),
        (make_ligr_checkpoint, {"bias_in_ff": True}),
        (make_ligr_checkpoint, {"ff_activation": "gelu"}),
        (make_ligr_checkpoint, {"ff_activation": "relu", "bias_in_ff": True}),
    ],
)
def test_import_and_export_match_reference(create_checkpoint, options, tmp_path):
    checkpoint = create_checkpoint(**options)
    weights, config = checkpoint["state_dict"], checkpoint["hyper_parameters"]["model_config"]
    model = seqaudit.load_model(save_checkpoint(checkpoint, tmp_path))
    assert_matches_reference(model, weights, config)

    tuned = reload_as_native(perturb_weights(model), tmp_path / "tuned")
    with safetensors.safe_open(tmp_path / "tuned", "pt") as file:
        assert json.loads(file.metadata()["seqaudit"])["format"] == 3
    write_library_weights(tuned, tmp_path / "weights.pt")
    exported = torch.load(tmp_path / "weights.pt", weights_only=True)
    assert {name: tensor.shape for name, tensor in exported.items()} == {name: weights[name].shape for name in weights}
    assert not any(torch.equal(exported[name], weights[name]) for name in weights)
    assert_matches_reference(tuned, exported, config)


@pytest.mark.parametrize(
    ("create_checkpoint", "overrides", "expected_message"),
    [
        (make_hstu_checkpoint, {"use_causal_attn": False}, "use_causal_attn=False"),
        (make_hstu_checkpoint, {"transformer_layers_kwargs": {"num_buckets": 64}}, "num_buckets"),
        (make_hstu_checkpoint, {"transformer_layers_type": RECTOOLS_PREFIX + "ligr.LiGRLayers"}, "LiGRLayers"),
        (make_hstu_checkpoint, {"cls": "SASRecModel"}, "STULayers"),
        (make_hstu_checkpoint, {"relative_time_attention": False}, "time_weights"),
        (make_hstu_checkpoint, {"session_max_len": MAX_LEN - 1}, "position_bias"),
        (make_hstu_checkpoint, {"n_heads": 3}, "3 heads do not divide"),
        (make_ligr_checkpoint, {"transformer_layers_kwargs": {"ff_activation": "tanh"}}, "ff_activation"),
        (make_ligr_checkpoint, {"transformer_layers_kwargs": {"ff_activation": "gelu"}}, "ff_linear_3"),
        (make_ligr_checkpoint, {"transformer_layers_kwargs": {"bias_in_ff": True}}, "bias"),
    ],
)
def test_unsupported_or_inconsistent_config_is_rejected(create_checkpoint, overrides, expected_message, tmp_path):
    checkpoint = create_checkpoint()
    checkpoint["hyper_parameters"]["model_config"] |= overrides
    assert expected_message in get_load_error(save_checkpoint(checkpoint, tmp_path))
