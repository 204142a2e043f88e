"""Synthetic checkpoints with random weights and each source library's state dict keys."""

import json
import pickle
import sys
from contextlib import contextmanager
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.torch
import torch

import seqaudit

ITEM_COUNT, WIDTH, MAX_LEN = 30, 8, 6
IDS = [str(index) for index in range(1, ITEM_COUNT + 1)]
HISTORIES = [IDS[:1], IDS[4:7], IDS[10 : 10 + MAX_LEN], IDS[::-2]]
PMIXER_NAME = f"SASRec.epoch=9.lr=0.001.layer=1.head=2.hidden={WIDTH}.maxlen={MAX_LEN}.pth"
RECTOOLS_PREFIX = "rectools.models.nn.transformers."


class ModelSize:
    """The dimensions of a synthetic model, and the tensor shapes that follow from them."""

    def __init__(self, item_count, width, max_len, layer_count):
        self.item_count, self.width, self.max_len, self.layer_count = item_count, width, max_len, layer_count
        self.table_shape, self.norm_shape = (item_count + 1, width), (width,)
        self.dense_shape, self.conv_shape = (width, width), (width, width, 1)


DEFAULT_SIZE = ModelSize(ITEM_COUNT, WIDTH, MAX_LEN, 1)


def make_random_weights(shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) / 2 for name, shape in shapes.items()}


def make_layer_shapes(prefix, shape, *names):
    parts = {"weight": shape, "bias": shape[:1]}
    return {f"{prefix}{name}.{part}": size for name in names for part, size in parts.items()}


def make_attention_shapes(name, size):
    packed = {f"{name}.in_proj_weight": (3 * size.width, size.width), f"{name}.in_proj_bias": (3 * size.width,)}
    return packed | make_layer_shapes(name, size.dense_shape, ".out_proj")


def make_listed_block_shapes(prefix, size):
    shapes = {}
    for index in range(size.layer_count):
        shapes |= make_attention_shapes(f"{prefix}attention_layers.{index}", size)
        shapes |= make_layer_shapes(f"{prefix}forward_layers.{index}.", size.conv_shape, "conv1", "conv2")
        shapes |= make_layer_shapes(
            prefix, size.norm_shape, f"attention_layernorms.{index}", f"forward_layernorms.{index}"
        )
    return shapes


def make_paper_weights(size=DEFAULT_SIZE):
    shapes = {
        "embedding.token.weight": size.table_shape,
        "embedding.position.pe.weight": (size.max_len + 1, size.width),
    }
    for index in range(size.layer_count):
        block = f"model.transformer_blocks.{index}."
        shapes |= make_layer_shapes(
            block, size.norm_shape, "layer_norm", "attention.layer_norm", "feed_forward.layer_norm"
        )
        shapes |= make_layer_shapes(block + "attention.linear_layers.", size.dense_shape, "0", "1", "2")
        shapes |= make_layer_shapes(block, size.conv_shape, "feed_forward.conv1", "feed_forward.conv2")
    return {"model_state_dict": make_random_weights(shapes)}


def make_pmixer_weights(position_count=MAX_LEN + 1, size=DEFAULT_SIZE):
    shapes = {"item_emb.weight": size.table_shape, "pos_emb.weight": (position_count, size.width)}
    return make_random_weights(
        shapes | make_listed_block_shapes("", size) | make_layer_shapes("", size.norm_shape, "last_layernorm")
    )


def make_s3rec_weights():
    size, block = DEFAULT_SIZE, "item_encoder.layer.0."
    shapes = {"item_embeddings.weight": (ITEM_COUNT + 2, WIDTH), "position_embeddings.weight": (MAX_LEN, WIDTH)}
    shapes |= make_layer_shapes(block + "attention.", size.dense_shape, "query", "key", "value", "dense")
    shapes |= make_layer_shapes(block + "intermediate.", size.dense_shape, "dense_1", "dense_2")
    shapes |= make_layer_shapes(block, size.norm_shape, "attention.LayerNorm", "intermediate.LayerNorm")
    shapes |= make_layer_shapes("", size.norm_shape, "LayerNorm") | make_layer_shapes("", size.dense_shape, "aap_norm")
    return make_random_weights(shapes | {"attribute_embeddings.weight": (5, WIDTH)})


def make_huggingface_model(model_type, **options):
    """Return the config and weights of a one-block model. Tokens 0, 1 and the last are not items."""
    table, positions, dense, norm = (ITEM_COUNT + 3, WIDTH), (MAX_LEN, WIDTH), (WIDTH, WIDTH), (WIDTH,)
    size_names, head = ("hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"), "lm_head"
    config = {"model_type": model_type, "vocab_size": table[0], "tie_word_embeddings": True, "intermediate_size": WIDTH}
    if model_type == "gpt2":
        size_names, block = ("n_embd", "n_layer", "n_head", "n_positions"), "transformer.h.0."
        del config["intermediate_size"]
        shapes = {"transformer.wte.weight": table, "transformer.wpe.weight": positions}
        shapes |= make_layer_shapes("transformer.", norm, "h.0.ln_1", "h.0.ln_2", "ln_f")
        multiples = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
        for name, (inputs, outputs) in multiples.items():
            shapes[f"{block}{name}.weight"] = (inputs * WIDTH, outputs * WIDTH)
            shapes[f"{block}{name}.bias"] = (outputs * WIDTH,)
    elif model_type == "bert":
        block, head = "bert.encoder.layer.0.", "cls.predictions.decoder"
        embeddings = {"word": table, "position": positions, "token_type": (2, WIDTH)}
        shapes = {f"bert.embeddings.{name}_embeddings.weight": shape for name, shape in embeddings.items()}
        shapes |= make_layer_shapes(block + "attention.", dense, "self.query", "self.key", "self.value", "output.dense")
        shapes |= make_layer_shapes(block, dense, "intermediate.dense", "output.dense")
        shapes |= make_layer_shapes(block, norm, "attention.output.LayerNorm", "output.LayerNorm")
        shapes |= make_layer_shapes("", norm, "bert.embeddings.LayerNorm", "cls.predictions.transform.LayerNorm")
        shapes |= make_layer_shapes("cls.predictions.", dense, "transform.dense") | {"cls.predictions.bias": table[:1]}
    else:
        layers = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
        shapes = {f"model.layers.0.{name}.weight": dense for name in layers} | {"model.embed_tokens.weight": table}
        norms = "layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"
        shapes |= {f"model.{name}.weight": norm for name in norms}
    config |= dict(zip(size_names, (WIDTH, 1, 2, MAX_LEN), strict=True)) | options
    return config, make_random_weights(shapes | ({} if config["tie_word_embeddings"] else {f"{head}.weight": table}))


def save_huggingface_directory(directory, config, weights, file_name="model.safetensors", shard_count=1):
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    save, weight_map = torch.save if file_name.endswith(".bin") else safetensors.torch.save_file, {}
    for index in range(shard_count):
        shard = dict(list(weights.items())[index::shard_count])
        name = file_name.replace(".", f"-{index + 1:05}-of-{shard_count:05}.") if shard_count > 1 else file_name
        save(shard, directory / name)
        weight_map |= dict.fromkeys(shard, name)
    if shard_count > 1:
        (directory / f"{file_name}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return directory


def make_replay_weights(padding=-1, size=DEFAULT_SIZE):
    table_key = "model.body.embedder.feature_embedders.item_id.emb.weight"
    shapes = {table_key: size.table_shape, "model.body.embedding_aggregator.pe.weight": (size.max_len, size.width)}
    shapes |= make_listed_block_shapes("model.body.encoder.", size) | make_layer_shapes(
        "model.body.", size.norm_shape, "output_normalization"
    )
    weights = make_random_weights(shapes)
    weights[table_key][padding] = 0
    return {"state_dict": weights}


def make_rectools_checkpoint(size=DEFAULT_SIZE, ids=None, **config):
    item_prefix = "torch_model.item_model.item_net_blocks."
    shapes = {
        item_prefix + "0.ids_emb.weight": size.table_shape,
        item_prefix + "1.embedding_bag.weight": (3, size.width),
    }
    shapes["torch_model.pos_encoding_layer.pos_emb.weight"] = (size.max_len, size.width)
    for index in range(size.layer_count):
        block = f"torch_model.transformer_layers.transformer_blocks.{index}."
        shapes |= make_attention_shapes(block + "multi_head_attn", size) | make_layer_shapes(
            block, size.norm_shape, "q_layer_norm", "ff_layer_norm"
        )
        shapes |= make_layer_shapes(block + "feed_forward.", size.dense_shape, "ff_linear_1", "ff_linear_2")
    weights = make_random_weights(
        shapes | make_layer_shapes("torch_model.transformer_layers.", size.norm_shape, "last_layernorm")
    )
    lengths = torch.arange(size.item_count + 1) % 3
    weights[item_prefix + "1.input_lengths"], weights[item_prefix + "1.offsets"] = lengths, lengths.cumsum(0) - lengths
    weights[item_prefix + "1.emb_bag_inputs"] = torch.arange(lengths.sum()) % 3
    defaults = {"cls": "SASRecModel", "n_blocks": size.layer_count, "n_heads": 2, "session_max_len": size.max_len}
    defaults |= {"use_pos_emb": True, "use_causal_attn": True, "use_key_padding_mask": False}
    defaults["transformer_layers_type"] = RECTOOLS_PREFIX + "sasrec.SASRecTransformerLayers"
    ids = np.array(["PAD", *(ids or range(1, size.item_count + 1))], object)
    return {"state_dict": weights, "hyper_parameters": {"model_config": defaults | config, "item_external_ids": ids}}


@contextmanager
def create_stub_class(qualified_name):
    """Yield a class that pickles as `qualified_name`. It cannot be imported after the context exits."""
    parts = qualified_name.split(".")
    modules = {name: ModuleType(name) for name in (".".join(parts[:end]) for end in range(1, len(parts)))}
    module = modules[".".join(parts[:-1])]
    setattr(module, parts[-1], type(parts[-1], (), {"__module__": module.__name__}))
    with patch.dict(sys.modules, modules):
        yield getattr(module, parts[-1])


def save_recbole(directory, weights=None, size=DEFAULT_SIZE, **config):
    shapes = {"item_embedding.weight": size.table_shape} | make_layer_shapes("", size.dense_shape, "dense")
    shapes |= dict.fromkeys(["gru_layers.weight_ih_l0", "gru_layers.weight_hh_l0"], (3 * size.width, size.width))
    with (
        create_stub_class("recbole.config.configurator.Config") as config_class,
        create_stub_class("recbole.model.sequential_recommender.gru4rec.GRU4Rec") as model_class,
    ):
        saved = config_class()
        saved.model_class = model_class
        saved.final_config_dict = {"model": "GRU4Rec", "MAX_ITEM_LIST_LENGTH": size.max_len} | config
        return save_checkpoint(
            {"config": saved, "state_dict": weights or make_random_weights(shapes)}, directory, pickle_protocol=4
        )


def save_rectools_pickle(directory, **options):
    with create_stub_class(RECTOOLS_PREFIX + "sasrec.SASRecModel") as model_class:
        model = model_class()
        model.fitted_checkpoint = save_checkpoint(
            make_rectools_checkpoint(**options), directory, "inner.ckpt"
        ).read_bytes()
        (directory / "model.pkl").write_bytes(pickle.dumps(model, 5))
    return directory / "model.pkl"


def save_checkpoint(contents, directory, name="model.pth", legacy=False, **options):
    torch.save(contents, directory / name, _use_new_zipfile_serialization=not legacy, **options)
    return directory / name


def write_ids(directory, ids=IDS):
    (directory / "items.txt").write_text("".join(f"{item}\n" for item in ids))
    return directory / "items.txt"


def compute_scores(model, histories=HISTORIES):
    """Return [histories, items] scores, with items in the model's index order."""
    recommendations = [seqaudit.recommend(model, history, k=len(model.items), keep_seen=True) for history in histories]
    return torch.tensor(
        [[result.scores[result.items.index(item)] for item in model.items.ids] for result in recommendations]
    )


def get_load_error(path, **options):
    with pytest.raises(seqaudit.InputError) as exception_info:
        seqaudit.load_model(path, **options)
    return str(exception_info.value)
