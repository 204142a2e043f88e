"""Corrupt checkpoints either load or raise a printable InputError. SEQAUDIT_FUZZ_CASES sets the case count."""

import io
import os
import random
import zipfile

import pytest
import torch

import seqaudit
from tests.checkpoints import synthetic
from tests.checkpoints.custom import ONNX_SETTINGS, PoolingModel, build_onnx_graph, save_graph
from tests.checkpoints.synthetic import save_checkpoint, write_ids

# Python warns about invalid escape sequences while parsing a corrupt pickle.
pytestmark = pytest.mark.filterwarnings("ignore:invalid .*escape sequence:DeprecationWarning")

CASE_COUNT = int(os.environ.get("SEQAUDIT_FUZZ_CASES", "60"))
INVALID_VALUES = [None, 0, -1, 10**30, 1e300, float("nan"), True, "", "x" * 5000, b"\xff", [], [[1]], {}, {1: 2}, (1,)]
INVALID_TENSORS = [
    torch.ones(()),
    torch.ones(1),
    torch.ones(1, 1),
    torch.ones(3, 2, 1),
    torch.ones(31, 8, dtype=torch.long),
]


def convert_to_native(path, **options):
    seqaudit.save_model(seqaudit.load_model(path, **options), path.with_name("native"))
    return path.with_name("native")


FILE_FACTORIES = {
    "zip": (lambda directory: save_checkpoint(synthetic.make_paper_weights(), directory), {}),
    "legacy": (
        lambda directory: save_checkpoint(synthetic.make_pmixer_weights(), directory, synthetic.PMIXER_NAME, True),
        {"variant": "pre_norm"},
    ),
    "recbole": (synthetic.save_recbole, {}),
    "rectools": (lambda directory: save_checkpoint(synthetic.make_rectools_checkpoint(), directory), {}),
    "rectools pickle": (synthetic.save_rectools_pickle, {}),
    "onnx": (lambda directory: save_graph(build_onnx_graph(PoolingModel()), directory), ONNX_SETTINGS),
    "native": (lambda directory: convert_to_native(save_checkpoint(synthetic.make_paper_weights(), directory)), {}),
    "native onnx": (
        lambda directory: convert_to_native(
            save_graph(build_onnx_graph(PoolingModel()), directory), items=write_ids(directory), settings=ONNX_SETTINGS
        ),
        {},
    ),
}
CONTENT_FACTORIES = {
    "paper": (synthetic.make_paper_weights, {}),
    "pmixer": (synthetic.make_pmixer_weights, {"heads": 2, "variant": "post_norm"}),
    "rectools": (synthetic.make_rectools_checkpoint, {}),
    "replay": (synthetic.make_replay_weights, {"heads": 2, "activation": "gelu"}),
}


def corrupt_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        # Biased towards both ends of the file, where the metadata is; the middle is mostly weights.
        offset = rng.choice([1, -1]) * int(len(data) * rng.random() ** 2)
        kind = rng.random()
        if kind < 0.8:
            data[offset] = rng.choice([rng.randrange(256), data[offset] ^ 1, 255, 0])
        else:
            data[offset : offset + rng.randint(0, 8)] = rng.randbytes(rng.randint(1, 8))
    return bytes(data)


def corrupt_zipped_pickle(data, rng):
    """Corrupt the archive's pickle and recompute its CRC, so that the corruption reaches the unpickler."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            target.writestr(name, corrupt_bytes(source.read(name), rng) if name.endswith(".pkl") else source.read(name))
    return buffer.getvalue()


def mutate_random_entry(contents, rng):
    key = rng.choice(list(contents))
    if isinstance(contents[key], dict) and rng.random() < 0.9:
        return contents | {key: mutate_random_entry(contents[key], rng)}
    other_entries = {name: value for name, value in contents.items() if name != key}
    return other_entries | rng.choice(
        [{}, {key: rng.choice(INVALID_VALUES)}, {key: rng.choice(INVALID_TENSORS)}, {7: contents[key]}]
    )


def is_rejected(path, settings):
    """Return True if loading or scoring raises InputError. Any other exception propagates and fails the test."""
    try:
        model = seqaudit.load_model(path, items=path.with_name("items.txt"), settings=settings)
        seqaudit.recommend(model, model.items.ids[:3])
    except seqaudit.InputError as error:
        assert len(str(error)) < 2000 and str(error).isprintable()
        return True
    return False


@pytest.mark.parametrize("kind", FILE_FACTORIES)
def test_corrupt_bytes_raise_only_input_errors(tmp_path, kind):
    factory, settings = FILE_FACTORIES[kind]
    write_ids(tmp_path)
    path = factory(tmp_path)
    assert not is_rejected(path, settings)
    original_bytes, rejection_count = path.read_bytes(), 0
    for seed in range(CASE_COUNT):
        corrupt = corrupt_zipped_pickle if original_bytes.startswith(b"PK") and seed % 3 else corrupt_bytes
        path.write_bytes(corrupt(original_bytes, random.Random(seed)))
        rejection_count += is_rejected(path, settings)
    assert rejection_count


@pytest.mark.parametrize("library", CONTENT_FACTORIES)
def test_mutated_contents_raise_only_input_errors(tmp_path, library):
    factory, settings = CONTENT_FACTORIES[library]
    write_ids(tmp_path)
    mutants = (mutate_random_entry(factory(), random.Random(seed)) for seed in range(CASE_COUNT))
    assert sum(is_rejected(save_checkpoint(contents, tmp_path), settings) for contents in mutants) > CASE_COUNT // 2
