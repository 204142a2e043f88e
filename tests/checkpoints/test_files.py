"""Checkpoint file formats: valid variants load, and corrupt or unsafe files are rejected."""

import json
import os
import pickle
import zipfile

import pytest
import torch

import seqaudit
from seqaudit.cli.main import main
from tests.checkpoints import synthetic
from tests.checkpoints.synthetic import IDS, ITEM_COUNT, compute_scores, get_load_error, save_checkpoint, write_ids

HISTORY = ["3", "9", "4"]


@pytest.fixture
def checkpoint(tmp_path):
    return save_checkpoint(synthetic.make_paper_weights(), tmp_path)


@pytest.fixture
def native_checkpoint(checkpoint):
    path = checkpoint.with_name("native.safetensors")
    seqaudit.save_model(seqaudit.load_model(checkpoint), path)
    return path


def test_native_format_round_trips(checkpoint, native_checkpoint):
    assert seqaudit.recommend(native_checkpoint, HISTORY) == seqaudit.recommend(checkpoint, HISTORY)
    assert "stores its item ids and settings" in get_load_error(native_checkpoint, settings={"heads": 1})


@pytest.mark.parametrize("retained_fraction", [0.1, 0.5, 0.99])
def test_truncated_file_is_rejected(checkpoint, native_checkpoint, retained_fraction, tmp_path):
    for path in (
        checkpoint,
        native_checkpoint,
        save_checkpoint(synthetic.make_paper_weights(), tmp_path, "old.pth", legacy=True),
    ):
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * retained_fraction)])
        assert "truncated or damaged" in get_load_error(path)


@pytest.mark.parametrize("content", [b"", b"user,item\n1,2\n", pickle.dumps([1, 2])])
def test_non_checkpoint_file_exits_with_code_2(tmp_path, capsys, content):
    (tmp_path / "model.pth").write_bytes(content)
    assert main(["recommend", str(tmp_path / "model.pth"), "--sequence", "1"]) == 2
    assert "not a checkpoint" in capsys.readouterr().err


class MkdirPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickle_with_unsafe_global_is_rejected_without_execution(tmp_path):
    payload = synthetic.make_paper_weights() | {"extra": MkdirPayload(tmp_path / "ran")}
    (tmp_path / "bare.pkl").write_bytes(pickle.dumps(payload["extra"]))
    for path in (save_checkpoint(payload, tmp_path), tmp_path / "bare.pkl"):
        assert "references the unsafe global" in get_load_error(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_must_be_finite(tmp_path, value):
    contents = synthetic.make_paper_weights()
    contents["model_state_dict"]["embedding.token.weight"][3, 1] = value
    assert "'embedding.token.weight' holds NaN or infinite" in get_load_error(save_checkpoint(contents, tmp_path))


def test_an_ids_file_must_list_each_item_once(checkpoint, tmp_path):
    assert f"has {ITEM_COUNT} items, but the ids file lists 5" in get_load_error(
        checkpoint, items=write_ids(tmp_path, range(5))
    )
    assert "'0' is listed more than once" in get_load_error(
        checkpoint, items=write_ids(tmp_path, [*range(ITEM_COUNT - 1), 0])
    )
    assert "unprintable" in get_load_error(checkpoint, items=write_ids(tmp_path, [f"{item}\t0" for item in IDS]))


def test_ids_file_accepts_bom_and_crlf(checkpoint, tmp_path):
    (tmp_path / "items.txt").write_text("\r\n".join(f" 00{item} " for item in IDS) + "\r\n\r\n", "utf-8-sig")
    assert seqaudit.load_model(checkpoint, items=tmp_path / "items.txt").items.ids == tuple(f"00{i}" for i in IDS)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
def test_scores_are_independent_of_format_dtype_and_key_prefix(tmp_path, legacy, dtype, prefix):
    weights = {name: tensor.to(dtype) for name, tensor in synthetic.make_paper_weights()["model_state_dict"].items()}
    reference_path = save_checkpoint({name: tensor.float() for name, tensor in weights.items()}, tmp_path, "plain.pth")
    variant_path = save_checkpoint(
        {prefix + name: torch.nn.Parameter(weight) for name, weight in weights.items()}, tmp_path, legacy=legacy
    )
    assert torch.equal(
        compute_scores(seqaudit.load_model(variant_path)), compute_scores(seqaudit.load_model(reference_path))
    )


@pytest.mark.parametrize("legacy", [False, True])
def test_tensors_may_be_strided_views_of_one_storage_on_a_gpu(checkpoint, tmp_path, monkeypatch, legacy):
    weights = synthetic.make_paper_weights()["model_state_dict"]
    flat = torch.cat([tensor.transpose(0, -1).flatten() for tensor in weights.values()])
    parts = flat.split([tensor.numel() for tensor in weights.values()])
    views = {
        name: part.view(tensor.transpose(0, -1).shape).transpose(0, -1)
        for (name, tensor), part in zip(weights.items(), parts, strict=True)
    }
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    path = save_checkpoint(views, tmp_path, "views.pth", legacy=legacy)
    assert b"cuda:3" in path.read_bytes()
    assert torch.equal(compute_scores(seqaudit.load_model(path)), compute_scores(seqaudit.load_model(checkpoint)))


def test_a_checkpoint_saved_without_checksums_loads(checkpoint, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = save_checkpoint(synthetic.make_paper_weights(), tmp_path, "no_crc.pth")
    finally:
        torch.serialization.set_crc32_options(True)
    assert torch.equal(compute_scores(seqaudit.load_model(path)), compute_scores(seqaudit.load_model(checkpoint)))


def test_wrong_checksum_is_rejected(checkpoint):
    weights = synthetic.make_paper_weights()["model_state_dict"]["embedding.token.weight"].numpy().tobytes()
    checkpoint.write_bytes(checkpoint.read_bytes().replace(weights, bytes(len(weights))))
    assert "Bad CRC-32" in get_load_error(checkpoint)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["TorchScript", ".pt2", "pickled module", "no importer"])
def test_programs_and_unknown_models_are_rejected_with_export_advice(tmp_path, kind):
    module, path = torch.nn.Linear(2, 2), tmp_path / "model.pt2"
    if kind == "TorchScript":
        # Torch no longer writes this format: the members of a torch.save archive, with code and constants.pkl.
        torch.save(module.state_dict(), path)
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("model/code/__torch__.py", "")
            archive.writestr("model/constants.pkl", pickle.dumps((), 2))
    elif kind == ".pt2":
        torch.export.save(torch.export.export(module, (torch.ones(2),)), path)
    else:
        torch.save(module if "module" in kind else module.state_dict(), path)
    assert kind in (message := get_load_error(path))
    assert "torch.onnx.export" in message


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x02Nr\xff\xff\xff\x7f.",
        b"\x80\x02})" + b"q\x00h\x00\x86" * 60 + b"Ns.",
        b"\x80\x02})" + b"\x85" * 500_000 + b"Ns.",
    ],
    ids=["an oversized memo", "a key that doubles 60 times", "a deep key"],
)
def test_pickle_that_exceeds_size_limits_is_rejected(tmp_path, content):
    (tmp_path / "model.pth").write_bytes(content)
    assert "too large, or damaged" in get_load_error(tmp_path / "model.pth")


def test_oversized_tensor_and_zip_bomb_are_rejected(tmp_path):
    contents = synthetic.make_paper_weights()
    contents["model_state_dict"]["embedding.token.weight"] = torch.ones(1, 1).expand(10**6, 10**6)
    assert "exceeds its storage" in get_load_error(save_checkpoint(contents, tmp_path))
    with zipfile.ZipFile(tmp_path / "model.pth", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data.pkl", bytes(10**7))
    assert "decompresses to over" in get_load_error(tmp_path / "model.pth")


def test_inspect_prints_settings_and_assumptions(checkpoint, capsys):
    assert main(["inspect", str(checkpoint)]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert all(expected in output for expected in ("architecture sasrec", f"items {ITEM_COUNT}", "Assumed: heads = 2"))
    assert main(["inspect", str(checkpoint), "--json", "--set", "heads=4"]) == 0
    description = json.loads(capsys.readouterr().out)
    assert description["settings"]["heads"] == 4
    assert "heads = 4, according to the caller" in description["assumptions"]


def test_convert_never_overwrites_its_input(checkpoint):
    before = checkpoint.read_bytes()
    assert main(["convert", str(checkpoint), "--out", str(checkpoint)]) == 2
    assert checkpoint.read_bytes() == before
