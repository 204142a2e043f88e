"""Exporting fine-tuned weights as the source library's state dict, and importing them again."""

import copy
import io
import json
from unittest.mock import patch

import pytest
import safetensors.torch
import torch

import seqaudit
from seqaudit.checkpoints.export import get_export_error, get_frozen_masks, write_library_weights
from seqaudit.checkpoints.inert_pickle import as_dict
from seqaudit.checkpoints.torch_file import TorchFile
from seqaudit.core.records import ModelSummary
from seqaudit.models.architectures import PAPER_ARCHITECTURES, build_preset_settings
from seqaudit.models.item_map import ItemMap
from seqaudit.models.network import Network
from seqaudit.models.network_recommender import NetworkRecommender
from tests.checkpoints import synthetic
from tests.checkpoints.samples import parametrize_samples
from tests.checkpoints.synthetic import (
    IDS,
    ITEM_COUNT,
    MAX_LEN,
    PMIXER_NAME,
    WIDTH,
    compute_scores,
    get_load_error,
    save_checkpoint,
    write_ids,
)

RECTOOLS_IDS = "torch_model.item_model.item_net_blocks.0.ids_emb.weight"
RECTOOLS_POSITIONS = "torch_model.pos_encoding_layer.pos_emb.weight"


def remove_weight(contents, name):
    del contents["state_dict"][name]
    return contents


def make_checkpoint_with_two_id_tables():
    contents = synthetic.make_rectools_checkpoint()
    weights = {name: tensor for name, tensor in contents["state_dict"].items() if "item_net_blocks.1" not in name}
    return contents | {"state_dict": weights | {RECTOOLS_IDS.replace(".0.", ".1."): weights[RECTOOLS_IDS].flip(0)}}


def cast_weights(contents, dtype, prefix=""):
    return {prefix + name: tensor.to(dtype) for name, tensor in contents["model_state_dict"].items()}


# Each factory receives a directory, and returns a checkpoint's path and settings.
SYNTHETIC_CHECKPOINTS = {
    "paper": lambda directory: (save_checkpoint(synthetic.make_paper_weights(), directory), {}),
    "wrapped": lambda directory: (
        save_checkpoint(cast_weights(synthetic.make_paper_weights(), torch.float32, "module._orig_mod."), directory),
        {},
    ),
    "float16": lambda directory: (
        save_checkpoint(cast_weights(synthetic.make_paper_weights(), torch.float16), directory),
        {},
    ),
    "bfloat16": lambda directory: (
        save_checkpoint(cast_weights(synthetic.make_paper_weights(), torch.bfloat16), directory),
        {},
    ),
    "float64": lambda directory: (
        save_checkpoint(cast_weights(synthetic.make_paper_weights(), torch.float64), directory),
        {},
    ),
    "pmixer": lambda directory: (
        save_checkpoint(synthetic.make_pmixer_weights(), directory, PMIXER_NAME),
        {"variant": "pre_norm"},
    ),
    "pmixer original": lambda directory: (
        save_checkpoint(synthetic.make_pmixer_weights(MAX_LEN), directory, PMIXER_NAME),
        {},
    ),
    "s3rec": lambda directory: (save_checkpoint(synthetic.make_s3rec_weights(), directory), {"heads": 2}),
    "recbole": lambda directory: (synthetic.save_recbole(directory), {}),
    "replay": lambda directory: (
        save_checkpoint(synthetic.make_replay_weights(), directory),
        {"heads": 2, "activation": "relu"},
    ),
    "rectools": lambda directory: (synthetic.save_rectools_pickle(directory), {}),
    "two id tables": lambda directory: (save_checkpoint(make_checkpoint_with_two_id_tables(), directory), {}),
    "features only": lambda directory: (
        save_checkpoint(remove_weight(synthetic.make_rectools_checkpoint(), RECTOOLS_IDS), directory),
        {},
    ),
    "no positions": lambda directory: (
        save_checkpoint(
            remove_weight(synthetic.make_rectools_checkpoint(use_pos_emb=False), RECTOOLS_POSITIONS), directory
        ),
        {},
    ),
}


def load_checkpoint(kind, directory):
    path, settings = SYNTHETIC_CHECKPOINTS[kind](directory)
    return seqaudit.load_model(path, items=write_ids(directory), settings=settings)


def perturb_weights(model, seed=0):
    """Return a copy of `model` with noise added to every entry that is not frozen."""
    network, frozen_masks = copy.deepcopy(model.network), get_frozen_masks(model)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in network.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator).to(parameter.device) / 20
        parameter += noise.masked_fill(frozen_masks[name], 0) if name in frozen_masks else noise
    return model.with_network(network, model.summary)


def reload_as_native(model, path):
    seqaudit.save_model(model, path)
    return seqaudit.load_model(path)


def export_state_dict(model, directory):
    assert write_library_weights(model, directory / "weights.pt") == [directory / "weights.pt"]
    return torch.load(directory / "weights.pt", weights_only=True)


def read_source_weights(path):
    file = TorchFile(io.BytesIO(path.read_bytes()))
    saved = as_dict(file.contents)
    return file.read_state_dict(saved.get("state_dict", saved.get("model_state_dict", saved)))


def list_tensor_metadata(weights):
    return [(name, tensor.shape, tensor.dtype) for name, tensor in weights.items()]


def compute_top_scores(model):
    ids = model.items.ids
    histories = [ids[:1], ids[3:8], ids[::-1][:250]]
    recommendations = [seqaudit.recommend(model, list(history), k=30, keep_seen=True) for history in histories]
    return torch.tensor([result.scores for result in recommendations])


def assert_round_trip(path, directory, **options):
    model, original = seqaudit.load_model(path, **options), read_source_weights(path)
    unmodified = export_state_dict(reload_as_native(model, directory / "model.safetensors"), directory)
    assert list_tensor_metadata(unmodified) == list_tensor_metadata(original)
    for name, tensor in original.items():
        # RecTools' item embeddings are sums; subtracting the category embeddings introduces rounding error.
        assert torch.allclose(unmodified[name], tensor, rtol=0, atol=1e-6 * (name == RECTOOLS_IDS)), name

    tuned_once = reload_as_native(perturb_weights(model), directory / "once.safetensors")
    tuned_twice = reload_as_native(perturb_weights(tuned_once, seed=1), directory / "twice.safetensors")
    weights = export_state_dict(tuned_twice, directory)
    assert list_tensor_metadata(weights) == list_tensor_metadata(original)
    # Reload the original settings with the exported weights. Writing a real checkpoint would require the library.
    with patch.object(TorchFile, "read_state_dict", return_value=weights):
        reimported = seqaudit.load_model(path, **options)
    torch.testing.assert_close(reimported.network.state_dict(), tuned_twice.network.state_dict(), rtol=0, atol=1e-6)
    torch.testing.assert_close(compute_top_scores(reimported), compute_top_scores(tuned_twice), rtol=0, atol=1e-4)
    assert not torch.allclose(compute_top_scores(reimported), compute_top_scores(model), atol=1e-2)


@parametrize_samples
def test_sample_round_trip_preserves_scores(sample, tmp_path):
    assert_round_trip(sample.checkpoint, tmp_path, items=sample.items, settings=sample.settings)


@parametrize_samples
def test_only_padding_and_unused_mask_rows_are_frozen(sample):
    frozen_masks, network = get_frozen_masks(sample.model), sample.model.network
    rows = {name: mask.flatten().nonzero().flatten().tolist() for name, mask in frozen_masks.items()}
    assert rows.pop("tokens") == [network.mask_token, network.padding_token][network.mask_length :]
    assert rows == ({"encoder.positions": [0]} if network.settings.encoder == "transformer" else {})


@parametrize_samples
def test_source_layout_adds_under_25_percent_to_file_size(sample, tmp_path):
    model = sample.model
    seqaudit.save_model(model, tmp_path / "with")
    seqaudit.save_model(NetworkRecommender(model.network, model.items, model.summary), tmp_path / "without")
    assert (tmp_path / "with").stat().st_size < 1.25 * (tmp_path / "without").stat().st_size


@pytest.mark.parametrize("kind", SYNTHETIC_CHECKPOINTS)
def test_synthetic_round_trip_preserves_scores(kind, tmp_path):
    path, settings = SYNTHETIC_CHECKPOINTS[kind](tmp_path)
    assert_round_trip(path, tmp_path, items=write_ids(tmp_path), settings=settings)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_export_is_independent_of_grad_mode(mode, tmp_path):
    expected = export_state_dict(perturb_weights(load_checkpoint("rectools", tmp_path)), tmp_path)
    with mode():
        torch.testing.assert_close(
            export_state_dict(perturb_weights(load_checkpoint("rectools", tmp_path)), tmp_path), expected
        )


@pytest.mark.parametrize(
    ("kind", "name", "row"),
    [
        ("no positions", "encoder.positions", 3),
        ("features only", "tokens", 4),
        ("pmixer original", "encoder.positions", 0),
        ("replay", "tokens", -1),
    ],
)
def test_unmapped_entries_are_frozen_and_rejected_if_modified(kind, name, row, tmp_path):
    model = load_checkpoint(kind, tmp_path)
    assert get_frozen_masks(model)[name][row].all()
    network = copy.deepcopy(model.network)
    network.get_parameter(name)[row, 0] += 0.001
    (tmp_path / "weights.pt").write_text("earlier")
    with pytest.raises(seqaudit.InputError, match=f"no way to hold 1 values? of {name}"):
        write_library_weights(model.with_network(network, model.summary), tmp_path / "weights.pt")
    assert (tmp_path / "weights.pt").read_text() == "earlier"


def test_weights_not_representable_in_float16_are_rejected(tmp_path):
    model = load_checkpoint("float16", tmp_path)
    model.network.tokens[0] = 1.0001
    with pytest.raises(seqaudit.InputError, match="no way to hold"):
        export_state_dict(model, tmp_path)
    model.network.tokens[0] = 1e6
    with pytest.raises(seqaudit.InputError, match="infinite"):
        export_state_dict(model, tmp_path)


def create_paper_model(architecture, ids=IDS, **overrides):
    network = Network(build_preset_settings(architecture, WIDTH, MAX_LEN, 2, **overrides), ITEM_COUNT)
    network.load_state_dict(
        synthetic.make_random_weights({name: tensor.shape for name, tensor in network.state_dict().items()})
    )
    fields = {"name": "trained", "sha256": "", "own_ids": True, "assumptions": [], "items": ITEM_COUNT}
    summary = ModelSummary(source="seqaudit", architecture=architecture, window=network.window, **fields)
    return NetworkRecommender(network, ItemMap(ids), summary)


@pytest.mark.parametrize("architecture", PAPER_ARCHITECTURES)
def test_native_model_is_exported_in_the_paper_layout(architecture, tmp_path):
    model = reload_as_native(
        perturb_weights(create_paper_model(architecture, IDS[::-1])), tmp_path / "model.safetensors"
    )
    weights, ids = write_library_weights(model, tmp_path / "model.pth")
    assert ids.name == "model.items.txt"
    reimported = seqaudit.load_model(weights, items=ids, settings={"max_len": MAX_LEN})
    assert reimported.network.settings == model.network.settings
    assert reimported.items.ids == model.items.ids
    assert torch.equal(compute_scores(reimported), compute_scores(model))


def test_export_rejects_ids_with_newlines(tmp_path):
    with pytest.raises(seqaudit.InputError, match="one a line"):
        write_library_weights(create_paper_model("sasrec", ["two\nlines", *IDS[1:]]), tmp_path / "model.pth")
    assert not list(tmp_path.iterdir())


def test_model_without_a_source_layout_is_not_exported(tmp_path):
    model = create_paper_model("sasrec", activation="gelu")
    assert write_library_weights(model, tmp_path / "model.pth") == []
    assert "none that seqaudit knows" in get_export_error(model)
    assert get_export_error(create_paper_model("sasrec")) is None


def save_with_modified_header(model, directory, change):
    """Save `model` in the native format, apply `change` to its header, and return the path."""
    path = directory / "model.safetensors"
    seqaudit.save_model(model, path)
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["seqaudit"])
    change(header)
    path.write_bytes(
        safetensors.torch.save(safetensors.torch.load(path.read_bytes()), {"seqaudit": json.dumps(header)})
    )
    return path


def test_format_1_loads_but_cannot_be_exported(tmp_path):
    def downgrade_to_format_1(header):
        header["format"] = 1
        del header["origin"]

    model = load_checkpoint("recbole", tmp_path)
    format_1_model = seqaudit.load_model(save_with_modified_header(model, tmp_path, downgrade_to_format_1))
    assert torch.equal(compute_scores(format_1_model), compute_scores(model))
    assert write_library_weights(perturb_weights(format_1_model), tmp_path / "weights.pt") == []
    assert "Start again from the checkpoint that RecBole saved" in get_export_error(format_1_model)


@pytest.mark.parametrize(
    "change",
    [{"shape": [10**9, 10**9]}, {"shape": [-1]}, {"dtype": "load"}, {"same_as": "nothing"}, {"same_as": RECTOOLS_IDS}],
    ids=str,
)
def test_corrupt_source_layout_is_rejected_on_load(change, tmp_path):
    model = load_checkpoint("rectools", tmp_path)
    path = save_with_modified_header(
        model, tmp_path, lambda header: header["origin"]["tensors"][RECTOOLS_IDS].update(change)
    )
    assert "damaged" in get_load_error(path)


@pytest.mark.parametrize("library", ["RePlay", "RecTools", "pmixer/SASRec.pytorch", "RecSys-Substitution-Defense"])
def test_layout_of_another_library_is_rejected_before_training(library, tmp_path):
    path = save_with_modified_header(
        load_checkpoint("recbole", tmp_path), tmp_path, lambda header: header["origin"].update(library=library)
    )
    with pytest.raises(seqaudit.InputError, match="does not match its weights"):
        get_frozen_masks(seqaudit.load_model(path))
