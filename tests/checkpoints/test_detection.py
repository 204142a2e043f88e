"""The S3-Rec layout, wrapped state dicts, and the errors for files that have no importer."""

import json

import pytest
import safetensors.torch
import torch

import seqaudit
from seqaudit.cli.main import main
from tests.checkpoints.synthetic import (
    HISTORIES,
    MAX_LEN,
    WIDTH,
    compute_scores,
    get_load_error,
    make_paper_weights,
    make_s3rec_weights,
    save_checkpoint,
)
from tests.shared import get_shared_path

WEIGHTS = make_paper_weights()["model_state_dict"]


def compute_s3rec_scores(weights, history):
    """Reference implementation of a one-block S3-Rec encoder with 4 heads and ReLU."""
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, 0, layer_norm_eps=1e-12)
    names = {"self_attn.out_proj": "attention.dense", "norm1": "attention.LayerNorm", "norm2": "intermediate.LayerNorm"}
    names |= {"linear1": "intermediate.dense_1", "linear2": "intermediate.dense_2"}
    state = {}
    for parameter in "weight", "bias":
        key = "item_encoder.layer.0.{}." + parameter
        state |= {f"{name}.{parameter}": weights[key.format(source)] for name, source in names.items()}
        projections = [weights[key.format(f"attention.{name}")] for name in ("query", "key", "value")]
        state[f"self_attn.in_proj_{parameter}"] = torch.cat(projections)
    layer.load_state_dict(state)
    table, ids = weights["item_embeddings.weight"], list(map(int, history[-MAX_LEN:]))
    x = table[ids] + weights["position_embeddings.weight"][-len(ids) :]
    x = torch.layer_norm(x, (WIDTH,), weights["LayerNorm.weight"], weights["LayerNorm.bias"], 1e-12)
    return table[1:-1] @ layer(x)[-1].detach()


def test_s3rec_settings_are_read_from_the_training_log(tmp_path):
    weights = make_s3rec_weights()
    path = save_checkpoint(weights, tmp_path, "ICLRec-Beauty-1.pt")
    assert "--set heads=1|2|4|8" in get_load_error(path)
    arguments = "Namespace(num_attention_heads=4, hidden_act='relu')\n"
    path.with_suffix(".txt").write_text(arguments)
    expected = torch.stack([compute_s3rec_scores(weights, history) for history in HISTORIES])
    torch.testing.assert_close(compute_scores(seqaudit.load_model(path)), expected)
    path.with_suffix(".txt").write_text(arguments + "Namespace(num_attention_heads=2, hidden_act='gelu')\n")
    assert "--set activation=gelu|relu --set heads=1|2|4|8" in get_load_error(path)


@pytest.mark.parametrize(
    "contents",
    [[{"item_num": 30}, WEIGHTS], {"model": WEIGHTS, "epoch": 3}, ({"run": {"net": WEIGHTS}}, None), WEIGHTS],
    ids=["list", "key", "nested", "safetensors"],
)
def test_wrapped_state_dict_is_found(tmp_path, contents):
    expected = compute_scores(seqaudit.load_model(save_checkpoint(WEIGHTS, tmp_path)))
    (safetensors.torch.save_file if contents is WEIGHTS else torch.save)(contents, tmp_path / "wrapped")
    assert torch.equal(compute_scores(seqaudit.load_model(tmp_path / "wrapped")), expected)


def test_one_of_several_state_dicts_must_be_selected(tmp_path):
    averaged = {name: weight / 2 for name, weight in WEIGHTS.items()}
    path = save_checkpoint({"model": WEIGHTS, "ema": averaged}, tmp_path)
    assert "under the keys 'model', 'ema'. Specify the served one with --set state_dict=KEY" in get_load_error(path)
    model = seqaudit.load_model(path, settings={"state_dict": "ema"})
    assert torch.equal(model.embeddings.cpu(), averaged["embedding.token.weight"][1:])
    path = save_checkpoint([WEIGHTS, averaged], tmp_path)
    assert torch.equal(seqaudit.load_model(path, settings={"state_dict": 1}).embeddings, model.embeddings)


def test_cyclic_container_is_rejected(tmp_path):
    cycle = []
    cycle += [cycle] * 1000
    assert "has no state dict" in get_load_error(save_checkpoint(cycle, tmp_path))


@pytest.mark.parametrize(
    ("names", "expected_message"),
    [
        (["item_embedding.weight", "transformer_blocks.0.multihead_attention.val_proj.weight"], "from gSASRec"),
        (["item_embedding.weight", "mix.weight"], "2 tensors, such as 'item_embedding.weight', 'mix.weight'"),
        (["item_emb.weight", "gru.weight_ih_l0"], "has no importer"),
        (["embedding.token.weight"], "from other code with similar keys"),
    ],
)
def test_other_code_is_described_and_not_attributed_to_a_library(tmp_path, names, expected_message):
    message = get_load_error(save_checkpoint({"model": dict.fromkeys(names, torch.ones(4, 2))}, tmp_path))
    assert expected_message in message
    assert "ONNX" in message
    assert "RecBole" not in message


def test_other_file_types_are_named(tmp_path):
    assert "pickled module" in get_load_error(save_checkpoint({"model": torch.nn.Linear(2, 2)}, tmp_path))
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in get_load_error(tmp_path)
    safetensors.torch.save_file({"shared.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    assert "Hugging Face model of type 't5'" in get_load_error(tmp_path)


def test_python_traceback_translates_the_flags(tmp_path):
    with pytest.raises(seqaudit.InputError, match=r"--set heads=.*\nIn Python, .*settings=\{KEY: VALUE\}"):
        seqaudit.load_model(save_checkpoint(make_s3rec_weights(), tmp_path))


@pytest.mark.parametrize("name", ["s3rec-family-layout", "wrapped-state-dict"])
def test_field_input_gives_the_expected_scores(name, capsys):
    directory = get_shared_path(f"field-inputs/{name}")
    expected = json.loads((directory / "expected.json").read_text())
    command = ["recommend", str(directory / expected["input"]), *expected["with_flags"].split(), "--keep-seen"]
    for case in expected["cases"]:
        assert main([*command, "--sequence", ",".join(case["history"]), "--k", "5", "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        assert (result["items"], result["scores"]) == (case["top"], pytest.approx(case["scores"], abs=1e-4))


def test_field_input_from_other_code_is_rejected():
    message = get_load_error(get_shared_path("field-inputs/other-code-taken-for-a-known-library/model.pt"))
    assert all(word in message for word in ("ONNX", "from_module"))
    assert not any(word in message for word in ("RecBole", "missing"))
