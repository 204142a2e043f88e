"""Tiny models with random weights, one per encoder variant."""

from functools import cache

import numpy as np
import torch

from seqaudit.core.records import ModelSummary
from seqaudit.data.interactions import Interactions
from seqaudit.data.spec import DataSummary
from seqaudit.models.architectures import HstuSettings, build_preset_settings
from seqaudit.models.devices import choose_device
from seqaudit.models.item_map import ItemMap
from seqaudit.models.network import Network
from seqaudit.models.network_recommender import NetworkRecommender

STANDARD_OPTIONS = {"norm_kind": "standard", "output_projection": True, "final_norm_epsilon": 1e-8}
PRE_NORM_OPTIONS = {**STANDARD_OPTIONS, "norms": ["input", "feed_forward_input"]}
SWIGLU_OPTIONS = {"activation": "swish", "gated_feed_forward": True, "feed_forward_bias": False}
ENCODER_VARIANTS = {
    **{name: (name, {}) for name in ("sasrec", "bert4rec", "narm", "locker")},
    "padding attended": (
        "sasrec",
        {**STANDARD_OPTIONS, "positions": "slots", "attend_padding": True, "zero_padding": True},
    ),
    "padding unzeroed": ("sasrec", {"positions": "item_slots", "attend_padding": True, "embedding_scale": 2.0}),
    "absolute positions": ("sasrec", {**PRE_NORM_OPTIONS, "positions": "slots"}),
    "oldest dropped": ("bert4rec", {"drop_oldest": True, "head_norm": True}),
    "wide kernel": ("locker", {"kernel": 5, "local_heads": 2}),
    "three blocks": ("sasrec", {"layers": 3}),
    "stacked gru": ("narm", {"layers": 2, "attention_activation": None, "gru_bias": False, "output_bias": True}),
    "no softmax": ("narm", {"attention_activation": "sigmoid", "attention_softmax": False}),
    "gpt2": (
        "sasrec",
        {**PRE_NORM_OPTIONS, "start_token": True, "scale_attention": False, "scale_attention_by_layer": True},
    ),
    "llama": (
        "sasrec",
        PRE_NORM_OPTIONS
        | SWIGLU_OPTIONS
        | {"norm_kind": "rms", "untied_output": True, "heads": 6}
        | {"rotary": {"base": 10.0, "head_size": 4, "key_value_heads": 2}},
    ),
    "esasrec": (
        "sasrec",
        PRE_NORM_OPTIONS | SWIGLU_OPTIONS | {"positions": "slots", "attend_padding": True, "gated_residuals": True},
    ),
    "hstu": ("hstu", {"time_bias": False}),
}
# These require histories with timestamps.
TIME_VARIANTS = {
    "hstu time": ("hstu", {}),
    "hstu time only": ("hstu", {"position_bias": False, "cosine_scores": False, "layers": 3}),
}
HSTU_OPTIONS = {"layers": 2, "heads": 2, "embedding_scale": 2.0, "position_bias": True, "time_bias": True}


@cache
def make_tiny_model(variant="sasrec", items=24, max_len=5, seed=0, width=8):
    architecture, overrides = (ENCODER_VARIANTS | TIME_VARIANTS)[variant]
    if architecture == "hstu":
        settings = HstuSettings(width=width, max_len=max_len, **HSTU_OPTIONS)
    else:
        settings = build_preset_settings(architecture, width, max_len, 2)
    network = Network(type(settings).parse(dict(settings) | overrides), items)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in network.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_table = name.endswith(("tokens", "output_table", "position_bias", "time_bias"))
        scale = 1.0 if is_table else 0.1 if name.endswith("bias") else width**-0.5
        parameter.data = noise * scale + name.endswith("norm.weight")
    return wrap_network(network, [f"i{index}" for index in range(items)])


def wrap_network(network, ids):
    summary = ModelSummary(
        name="tiny",
        sha256="",
        source="test",
        architecture="test",
        items=len(ids),
        window=network.window,
        own_ids=True,
        assumptions=[],
    )
    return NetworkRecommender(network.to(choose_device("auto")), ItemMap(ids), summary)


def make_random_sequences(model, lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.choice(model.items.ids, length).tolist() for length in lengths]


def make_random_timestamps(length, seed=0):
    """Return `length` ascending epoch seconds, with intervals from 0 seconds to 4 days."""
    intervals = np.expm1(np.random.default_rng(seed).uniform(0, 13, length)).astype(int)
    return (1_700_000_000 + intervals.cumsum()).tolist()


def make_log(sequences, last_times=None):
    """Return a log in which user `u{i}` has `sequences[i]`."""
    items = sorted({item for sequence in sequences for item in sequence})
    codes = np.array([items.index(item) for sequence in sequences for item in sequence], np.int32)
    offsets = np.cumsum([0, *map(len, sequences)])
    summary = DataSummary.model_construct(name="synthetic")
    return Interactions([f"u{user}" for user in range(len(sequences))], items, codes, offsets, last_times, summary)
