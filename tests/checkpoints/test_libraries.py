"""Each importer's settings, side files and validation errors, on synthetic checkpoints."""

import json
import math

import pytest
import torch
import torch.nn.functional as F

import seqaudit
from tests.checkpoints import synthetic
from tests.checkpoints.synthetic import (
    HISTORIES,
    IDS,
    ITEM_COUNT,
    MAX_LEN,
    PMIXER_NAME,
    WIDTH,
    compute_scores,
    get_load_error,
    save_checkpoint,
    save_recbole,
    write_ids,
)

ARGUMENTS = f"hidden_units,{WIDTH}\nmaxlen,{MAX_LEN}\nnum_blocks,1\nnum_heads,2\n"
REPLAY_SETTINGS = {"heads": 2, "activation": "relu"}


def compute_pmixer_scores(weights, variant, history):
    """Reference implementation of each pmixer variant on the padded window, using torch's MultiheadAttention."""

    def apply_layer(name, x):
        if "norm" in name:
            return F.layer_norm(x, (WIDTH,), weights[f"{name}.weight"], weights[f"{name}.bias"], 1e-8)
        return F.linear(x, weights[f"{name}.weight"][..., 0], weights[f"{name}.bias"])

    def apply_feed_forward(x):
        return apply_layer("forward_layers.0.conv2", apply_layer("forward_layers.0.conv1", x).relu())

    def apply_attention(query, x):
        attention = torch.nn.MultiheadAttention(WIDTH, 2)
        attention.load_state_dict({name: weights[f"attention_layers.0.{name}"] for name in attention.state_dict()})
        return attention(query, x, x, attn_mask=torch.ones(MAX_LEN, MAX_LEN).triu(1).bool())[0]

    ids = torch.tensor([*[0] * MAX_LEN, *map(int, history)][-MAX_LEN:])
    x, positions = weights["item_emb.weight"][ids] * math.sqrt(WIDTH), weights["pos_emb.weight"]
    is_item = ids != 0
    x = (x + positions) * is_item[:, None] if variant == "original" else x + positions[torch.arange(1, 7) * is_item]
    attention_norm, feed_forward_norm = "attention_layernorms.0", "forward_layernorms.0"
    if variant == "post_norm":
        x = apply_layer(attention_norm, x + apply_attention(x, x))
        x = apply_layer(feed_forward_norm, x + apply_feed_forward(x))
    elif variant == "pre_norm":
        x = x + apply_attention(apply_layer(attention_norm, x), apply_layer(attention_norm, x))
        x = x + apply_feed_forward(apply_layer(feed_forward_norm, x))
    else:
        x = apply_layer(
            feed_forward_norm, apply_layer(attention_norm, x) + apply_attention(apply_layer(attention_norm, x), x)
        )
        x = x + apply_feed_forward(x)
    return weights["item_emb.weight"][1:] @ apply_layer("last_layernorm", x)[-1]


@pytest.mark.parametrize(
    ("variant", "extra_line"),
    [("original", ""), ("query_norm", ""), ("post_norm", "norm_first,False"), ("pre_norm", "norm_first,True")],
)
def test_pmixer_variant_is_read_from_args_file(tmp_path, variant, extra_line):
    weights = synthetic.make_pmixer_weights(MAX_LEN + (variant != "original"))
    (tmp_path / "args.txt").write_text(ARGUMENTS + extra_line)
    model = seqaudit.load_model(save_checkpoint(weights, tmp_path))
    torch.testing.assert_close(
        compute_scores(model), torch.stack([compute_pmixer_scores(weights, variant, history) for history in HISTORIES])
    )
    assert "heads = 2, according to args.txt" in model.summary.assumptions
    assert any(line.startswith(f"variant = {variant}") for line in model.summary.assumptions)


def test_error_lists_flags_for_unrecorded_settings(tmp_path):
    path_with_settings = save_checkpoint(synthetic.make_pmixer_weights(), tmp_path, PMIXER_NAME)
    path_without_settings = save_checkpoint(synthetic.make_pmixer_weights(), tmp_path)
    assert "record variant. Pass --set variant=post_norm|pre_norm|query_norm" in get_load_error(path_with_settings)
    assert "--set heads=1|2|4|8 --set variant=original|" in get_load_error(path_without_settings)
    replay = save_checkpoint(synthetic.make_replay_weights(), tmp_path)
    assert "--set heads=1|2|4|8 --set activation=gelu|relu|sigmoid" in get_load_error(replay, items=write_ids(tmp_path))


@pytest.mark.parametrize(
    ("settings", "arguments", "expected_message"),
    [
        ({"heads": 4}, "", "heads is 4 according to the caller, but 2 according to the file name"),
        ({}, ARGUMENTS.replace("heads,2", "heads,1"), "2 according to the file name, but 1 according to args.txt"),
        ({}, ARGUMENTS.replace("blocks,1", "blocks,3"), "layers is 1 according to the checkpoint"),
        ({}, "num_heads;2", "has no line `num_heads,N`"),
        ({"variant": "post_norm"}, ARGUMENTS, "supports only query_norm"),
        ({"variant": "original"}, "", "supports only query_norm, post_norm, pre_norm"),
        ({"variant": "pre_norm", "padding": "right"}, "", "padding does not apply"),
        ({"haeds": 2}, "", "'haeds' is not a setting: choose from heads"),
    ],
)
def test_conflicting_settings_are_rejected(tmp_path, settings, arguments, expected_message):
    (tmp_path / "args.txt").write_text(arguments)
    assert expected_message in get_load_error(
        save_checkpoint(synthetic.make_pmixer_weights(), tmp_path, PMIXER_NAME), settings=settings
    )


def test_unused_missing_or_invalid_weight_is_rejected(tmp_path):
    def get_weights_error(weights):
        return get_load_error(save_checkpoint(weights, tmp_path, PMIXER_NAME), settings={"variant": "pre_norm"})

    weights = synthetic.make_pmixer_weights()
    assert "does not use, such as 'time_emb.weight'" in get_weights_error(weights | {"time_emb.weight": torch.ones(2)})
    assert "has shape (3,)" in get_weights_error(weights | {"last_layernorm.bias": torch.ones(3)})
    assert "wrong type" in get_weights_error(weights | {"last_layernorm.bias": torch.ones(WIDTH, dtype=torch.int8)})
    del weights["last_layernorm.bias"]
    assert "'encoder.final_norm.bias' is missing" in get_weights_error(weights)


def test_recbole_gru4rec_matches_torch_gru(tmp_path):
    table, gru, dense = (
        torch.nn.Embedding(ITEM_COUNT + 1, WIDTH),
        torch.nn.GRU(WIDTH, 5, 3, False),
        torch.nn.Linear(5, WIDTH),
    )
    module = torch.nn.ModuleDict({"item_embedding": table, "gru_layers": gru, "dense": dense})
    module.load_state_dict(
        synthetic.make_random_weights({name: weight.shape for name, weight in module.state_dict().items()})
    )
    model = seqaudit.load_model(save_recbole(tmp_path, module.state_dict()), items=write_ids(tmp_path))
    inputs = [table(torch.tensor([int(item) for item in history[-MAX_LEN:]])) for history in HISTORIES]
    torch.testing.assert_close(
        compute_scores(model), torch.stack([table.weight[1:] @ dense(gru(x)[0][-1]) for x in inputs])
    )


def test_recbole_requires_ids_config_and_a_supported_model(tmp_path):
    assert "RecBole does not save item ids" in get_load_error(save_recbole(tmp_path))
    assert "model: Input should be 'SASRec'" in get_load_error(save_recbole(tmp_path, model="STAMP"))
    assert "lacks RecBole's settings" in get_load_error(
        save_checkpoint(dict.fromkeys(["item_embedding.weight", "v_t.weight"], torch.ones(3, 2)), tmp_path)
    )


def test_rectools_pickle_and_ckpt_load_the_same_model(tmp_path):
    model = seqaudit.load_model(synthetic.save_rectools_pickle(tmp_path))
    assert (list(model.items.ids), model.summary.assumptions) == (IDS, [])
    assert torch.equal(
        compute_scores(model),
        compute_scores(seqaudit.load_model(save_checkpoint(synthetic.make_rectools_checkpoint(), tmp_path))),
    )
    id_embeddings, categories, *_ = synthetic.make_rectools_checkpoint()["state_dict"].values()
    torch.testing.assert_close(model.embeddings[1].cpu(), id_embeddings[2] + categories[1] + categories[2])


def test_rectools_cosine_distance_normalizes_scores(tmp_path):
    dot = seqaudit.load_model(save_checkpoint(synthetic.make_rectools_checkpoint(), tmp_path))
    cosine = seqaudit.load_model(
        save_checkpoint(synthetic.make_rectools_checkpoint(similarity_module_kwargs={"distance": "cosine"}), tmp_path)
    )
    directions = F.normalize(compute_scores(dot) / dot.embeddings.norm(dim=1).cpu())
    torch.testing.assert_close(F.normalize(compute_scores(cosine)), directions)
    assert compute_scores(cosine).abs().max() <= 1


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ({"transformer_layers_type": synthetic.RECTOOLS_PREFIX + "hstu.STULayers"}, "STULayers"),
        ({"similarity_module_type": "custom.Tower"}, "'custom.Tower'"),
        ({"item_net_block_types": ["custom.Images"]}, "'custom.Images'"),
        ({"pos_encoding_kwargs": {"rotary": True}}, "pos_encoding_kwargs.rotary"),
        ({"use_causal_attn": False}, "use_causal_attn=False"),
        ({"cls": "CustomModel"}, "cls: Input should be"),
    ],
)
def test_rectools_unsupported_components_are_rejected(tmp_path, config, expected_message):
    assert expected_message in get_load_error(save_checkpoint(synthetic.make_rectools_checkpoint(**config), tmp_path))


def write_mapping(path, ids, column="item_id"):
    path.parent.mkdir(parents=True, exist_ok=True)
    mapping = dict(sorted(zip(ids, range(ITEM_COUNT), strict=True)))
    path.write_text(json.dumps({"init_args": {"column": column, "mapping": mapping}}))


@pytest.mark.parametrize("subdirectory", ["", "encoder.replay/rules/item_id.replay"])
def test_replay_ids_are_read_from_side_files(tmp_path, subdirectory):
    path = save_checkpoint(synthetic.make_replay_weights(), tmp_path)
    assert "RePlay saves item ids separately" in get_load_error(path, settings=REPLAY_SETTINGS)
    write_mapping(tmp_path / subdirectory / "init_args.json", IDS[::-1])
    write_mapping(tmp_path / "encoder.replay/rules/a_user.replay/init_args.json", IDS, "user_id")
    assert list(seqaudit.load_model(path, settings={"num_heads": 2, "activation": "relu"}).items.ids) == IDS[::-1]
    write_mapping(tmp_path / "older.replay/init_args.json", IDS)
    assert "differing ids" in get_load_error(path, settings=REPLAY_SETTINGS)
    assert list(seqaudit.load_model(path, items=write_ids(tmp_path), settings=REPLAY_SETTINGS).items.ids) == IDS


def test_replay_ignores_the_user_id_mapping(tmp_path):
    write_mapping(tmp_path / "init_args.json", IDS, "user_id")
    assert "RePlay saves item ids separately" in get_load_error(
        save_checkpoint(synthetic.make_replay_weights(), tmp_path), settings=REPLAY_SETTINGS
    )


def test_replay_with_another_padding_index_is_rejected(tmp_path):
    assert "padding_value" in get_load_error(
        save_checkpoint(synthetic.make_replay_weights(padding=0), tmp_path), settings=REPLAY_SETTINGS
    )
