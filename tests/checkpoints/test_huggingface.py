"""Hugging Face directories: file layouts, token layouts, the config's allow-list, and export."""

import json

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import seqaudit
from seqaudit.checkpoints.export import write_library_weights
from tests.checkpoints.synthetic import (
    HISTORIES,
    IDS,
    ITEM_COUNT,
    MAX_LEN,
    WIDTH,
    compute_scores,
    get_load_error,
    make_huggingface_model,
    save_huggingface_directory,
    write_ids,
)
from tests.checkpoints.test_export import perturb_weights, reload_as_native

TOKEN_SETTINGS = {"gpt2": {"first_item": 2}, "llama": {"first_item": 2}, "bert": {"first_item": 2, "mask_index": 1}}
TOKEN_TABLE = "transformer.wte.weight"


def load_directory(directory, model_type="gpt2", **settings):
    return seqaudit.load_model(directory, items=write_ids(directory), settings=TOKEN_SETTINGS[model_type] | settings)


def compute_gpt2_scores(weights, history, max_len=MAX_LEN, start_index=None, padding="right"):
    """Reference implementation of a one-block GPT-2, using torch's TransformerEncoderLayer."""
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0, torch.nn.GELU("tanh"), norm_first=True)
    names = {"self_attn.in_proj_": "attn.c_attn", "self_attn.out_proj.": "attn.c_proj", "linear1.": "mlp.c_fc"}
    names |= {"linear2.": "mlp.c_proj", "norm1.": "ln_1", "norm2.": "ln_2"}
    layer.load_state_dict(
        {
            prefix + parameter: weights[f"transformer.h.0.{name}.{parameter}"].t()
            for prefix, name in names.items()
            for parameter in ("weight", "bias")
        }
    )
    start = [] if start_index is None else [start_index]
    tokens = start + [int(item) + 1 for item in history[len(start) - max_len :]]
    positions = torch.arange(len(tokens)) + (max_len - len(tokens) if padding == "left" else 0)
    x = weights[TOKEN_TABLE][tokens] + weights["transformer.wpe.weight"][positions]
    x = layer(x, torch.ones(len(x), len(x)).triu(1).bool())[-1]
    x = F.layer_norm(x, (WIDTH,), weights["transformer.ln_f.weight"], weights["transformer.ln_f.bias"])
    return weights.get("lm_head.weight", weights[TOKEN_TABLE])[2 : 2 + ITEM_COUNT] @ x.detach()


def assert_matches_gpt2(model, weights, **settings):
    weights = {name: weight.float() for name, weight in weights.items()}
    expected = torch.stack([compute_gpt2_scores(weights, history, **settings) for history in HISTORIES])
    torch.testing.assert_close(compute_scores(model), expected)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("settings", [{}, {"start_index": 1}, {"padding": "left", "max_len": 4}], ids=str)
def test_gpt2_matches_the_reference_before_and_after_export(tmp_path, is_tied, settings):
    config, weights = make_huggingface_model("gpt2", tie_word_embeddings=is_tied)
    model = load_directory(save_huggingface_directory(tmp_path, config, weights), **settings)
    assert_matches_gpt2(model, weights, **settings)
    assert torch.equal(model.embeddings.cpu(), weights[TOKEN_TABLE][2:-1])
    trained = perturb_weights(reload_as_native(model, tmp_path / "native"))
    write_library_weights(trained, tmp_path / "weights.pt")
    exported = torch.load(tmp_path / "weights.pt")
    assert_matches_gpt2(trained, exported, **settings)
    assert exported.keys() == {*weights, "lm_head.weight"}
    assert torch.equal(exported[TOKEN_TABLE][[0, 1, -1]], weights[TOKEN_TABLE][[0, 1, -1]])


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_exported_weights_import_with_the_same_scores(tmp_path, model_type, is_tied):
    config, weights = make_huggingface_model(model_type, tie_word_embeddings=is_tied)
    model = load_directory(save_huggingface_directory(tmp_path, config, weights), model_type)
    trained = perturb_weights(reload_as_native(model, tmp_path / "native"))
    with safetensors.safe_open(tmp_path / "native", "pt") as file:
        assert json.loads(file.metadata()["seqaudit"])["format"] == 3
    (tmp_path / "model.safetensors").unlink()
    write_library_weights(trained, tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(compute_scores(load_directory(tmp_path, model_type)), compute_scores(trained))
    assert not torch.allclose(compute_scores(trained), compute_scores(model), atol=1e-3)


@pytest.mark.parametrize("file_name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(("shard_count", "dtype"), [(1, torch.float16), (3, torch.bfloat16)])
def test_any_file_of_the_directory_loads_the_model(tmp_path, file_name, shard_count, dtype):
    config, weights = make_huggingface_model("gpt2")
    weights = {name: weight.to(dtype) for name, weight in weights.items()}
    save_huggingface_directory(tmp_path, config, weights, file_name, shard_count)
    for path in [tmp_path, *tmp_path.iterdir()]:
        model = seqaudit.load_model(path, items=write_ids(tmp_path), settings={"first_item": 2})
        assert_matches_gpt2(model, weights)


def test_older_and_accelerate_key_layouts_are_normalized(tmp_path):
    config, weights = make_huggingface_model("gpt2", torch_dtype="float32", n_ctx=MAX_LEN, num_beams=1)
    unprefixed = {name.removeprefix("transformer."): weight for name, weight in weights.items()}
    buffers = {"h.0.attn.bias": torch.ones(1, 1, 6, 6, dtype=torch.bool), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    head_only = {f"_orig_mod.{name.replace(TOKEN_TABLE, 'lm_head.weight')}": weight for name, weight in weights.items()}
    for saved in unprefixed | buffers, head_only:
        assert_matches_gpt2(load_directory(save_huggingface_directory(tmp_path, config, saved)), weights)


def test_default_ids_are_token_ids_without_trailing_special_tokens(tmp_path):
    save_huggingface_directory(tmp_path, *make_huggingface_model("gpt2", eos_token_id=ITEM_COUNT + 2))
    model = seqaudit.load_model(tmp_path, settings={"first_item": 2})
    assert model.items.ids == tuple(map(str, range(2, ITEM_COUNT + 2)))
    assert "the input has no start token, since start_index is not set" in model.summary.assumptions


@pytest.mark.parametrize(
    ("model_type", "options", "expected_message"),
    [
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention: Input should be False"),
        ("gpt2", {"is_causal": False}, "is_causal"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("gpt2", {"activation_function": "mish"}, "activation 'mish'"),
        ("gpt2", {"auto_map": {}}, "option 'auto_map'"),
        ("gpt2", {"architectures": ["CustomGPT2"]}, "architectures"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "rope_type"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling"),
        ("llama", {"sliding_window": 3}, "option 'sliding_window'"),
        ("llama", {"model_type": "mistral"}, "Hugging Face model of type 'mistral'"),
    ],
)
def test_unimplemented_option_is_rejected(tmp_path, model_type, options, expected_message):
    config, weights = make_huggingface_model(model_type)
    save_huggingface_directory(tmp_path, config | options, weights)
    message = get_load_error(tmp_path, settings=TOKEN_SETTINGS[model_type])
    assert expected_message in message
    assert "from_function" in message


@pytest.mark.parametrize(
    ("model_type", "ids", "settings", "expected_message"),
    [
        ("gpt2", None, {}, "--set first_item=N"),
        ("gpt2", IDS, {}, "--set first_item=0|1|2|3"),
        ("gpt2", IDS[:9], {}, "33 tokens for 9 ids"),
        ("gpt2", IDS, {"first_item": 4}, "30 consecutive items do not fit"),
        ("gpt2", IDS, {"first_item": 2, "mask_index": 1}, "mask_index does not apply"),
        ("gpt2", IDS, {"first_item": 2, "max_len": 7}, "the model has 6 positions"),
        ("bert", IDS, {"first_item": 2}, "--set mask_index=N"),
        ("bert", IDS, {"first_item": 1, "mask_index": 1}, "with first_item=1, with mask_index=1"),
        ("bert", IDS, {"first_item": 2, "mask_index": 33}, "distinct token id below 33"),
    ],
)
def test_invalid_token_layout_is_rejected(tmp_path, model_type, ids, settings, expected_message):
    save_huggingface_directory(tmp_path, *make_huggingface_model(model_type))
    assert expected_message in get_load_error(tmp_path, items=ids and write_ids(tmp_path, ids), settings=settings)


def test_incomplete_or_inconsistent_directory_is_rejected(tmp_path):
    config, weights = make_huggingface_model("gpt2", tie_word_embeddings=False)
    directory, options = tmp_path / "checkpoint-500", {"settings": {"first_item": 2}}
    save_huggingface_directory(directory, config | {"tie_word_embeddings": True}, weights, shard_count=2)
    assert "subdirectory of one model, such as 'checkpoint-500'" in get_load_error(tmp_path)
    assert "differs from its tied weight" in get_load_error(directory, **options)
    (directory / "config.json").write_text("[]")
    assert "config.json is damaged" in get_load_error(directory, **options)
    (directory / "config.json").unlink()
    assert "without its config.json" in get_load_error(directory, **options)
    (directory / "model-00002-of-00002.safetensors").unlink()
    assert "shard 'model-00002-of-00002.safetensors' is missing" in get_load_error(directory)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {TOKEN_TABLE: "../model.bin"}}))
    assert "not a file in its directory" in get_load_error(directory)
    (directory / "adapter_config.json").write_text("{}")
    assert "merge_and_unload" in get_load_error(directory)
