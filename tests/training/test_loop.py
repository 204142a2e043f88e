import json
from collections import Counter

import pytest
import torch

import seqaudit
from seqaudit.cli.main import main
from seqaudit.core.errors import InputError, SeqauditError
from seqaudit.core.progress import ignore_progress
from seqaudit.models.histories import Histories
from seqaudit.models.layers import Dropout
from seqaudit.training.initialization import compute_spectral_embeddings
from seqaudit.training.loop import Clock
from seqaudit.training.next_item import NextItemTask
from seqaudit.training.split import Cooccurrence
from seqaudit.training.step import bucket_by_length, build_examples, split_into_windows
from tests.engine.test_audit import get_sequences
from tests.engine.tiny_models import ENCODER_VARIANTS, make_log, make_tiny_model

SMALL_SPEC = {"width": 16, "max_len": 10, "batch_size": 64}
CPU_DEVICE = torch.device("cpu")


class CancelledError(Exception):
    pass


def cancel_at(fraction):
    def cancel_training(stage, done, total):
        if stage == "training" and done >= fraction * total:
            raise CancelledError

    return cancel_training


def has_same_weights(first, second):
    return all(map(torch.equal, first.network.parameters(), second.network.parameters()))


@pytest.mark.parametrize(
    ("arch", "fields"),
    [
        ("sasrec", {"negatives": 50}),
        ("bert4rec", {"negatives": "all"}),
        ("narm", {"defense": "dirichlet"}),
        ("locker", {"defense": "consistency"}),
        ("sasrec", {"defense": "advtrain", "epochs": 4}),
    ],
)
def test_each_architecture_and_defense_exceeds_chance_recall(log, arch, fields):
    model = seqaudit.train(log, arch=arch, learning_rate=0.01, **SMALL_SPEC | {"epochs": 8} | fields)
    result = seqaudit.audit(model, log, method="random", targets=0).results[0]
    assert result.recall.clean > 0.25  # chance is about 0.055


def test_training_is_deterministic_and_independent_of_held_out_items(log):
    sequences = [sequence for sequence in get_sequences(log)[:80] if len(sequence) > 3]
    swapped = [[*sequence[:-2], *other[-2:]] for sequence, other in zip(sequences, reversed(sequences), strict=True)]
    # Train for one epoch, so that validation cannot affect which epoch is selected.
    first, second = (
        seqaudit.train(make_log(variant), epochs=1, device="cpu", **SMALL_SPEC) for variant in (sequences, swapped)
    )
    assert has_same_weights(first, second)


@pytest.mark.parametrize("variant", ENCODER_VARIANTS)
def test_training_inputs_match_inference_inputs(variant):
    model = make_tiny_model(variant)
    network, rows = model.network, [[3, 1], [5, 9, 2, 7], list(range(4, 5 + model.network.window))]
    examples = build_examples(Histories.from_rows(rows, CPU_DEVICE), network)
    encoder_input = examples.inputs
    is_last = (
        examples.predicted % encoder_input.tokens.shape[1]
        == encoder_input.last[examples.predicted // encoder_input.tokens.shape[1]]
    )
    assert examples.labels[is_last, 0].tolist() == [row[-1] for row in rows]
    inference_input = network.build_input(
        Histories.from_rows([row[:-1] for row in rows], model.device), encoder_input.tokens.shape[1]
    )
    unmasked = encoder_input.tokens.flatten().clone()
    if not network.encoder.causal:
        unmasked[examples.predicted[~is_last]] = examples.labels[~is_last, 0]
    assert torch.equal(unmasked, inference_input.tokens.flatten())
    try:
        states, _ = network.train().encoder(network.embed(inference_input.tokens), inference_input, all_positions=True)
    finally:
        network.eval()
    expected = model.encode(Histories.from_rows([row[:-1] for row in rows], model.device))
    torch.testing.assert_close(inference_input.select_last(states)[:, 0], expected, atol=1e-4, rtol=1e-4)


def test_every_item_of_a_long_sequence_is_predicted_once_per_epoch():
    network, sequences = make_tiny_model().network, [list(range(length)) for length in (2, 6, 7, 11, 12, 24)]
    rows = split_into_windows(Histories.from_rows(sequences, CPU_DEVICE), network)
    batches = [build_examples(rows[bucket], network) for bucket in bucket_by_length(rows.lengths - 1, 3)]
    assert Counter(torch.cat([batch.labels[:, 0] for batch in batches]).tolist()) == Counter(
        item for sequence in sequences for item in sequence[1:]
    )
    assert all(torch.equal(batch.inputs.tokens.flatten()[batch.predicted] + 1, batch.labels[:, 0]) for batch in batches)


def test_cooccurring_items_are_sampled_and_get_similar_initial_embeddings():
    torch.manual_seed(0)
    cooccurrence = Cooccurrence(
        Histories.from_rows([[0, 1, 2], [2, 1], [3, 4], [4, 5, 3], [0, 2], [2, 3]], CPU_DEVICE), 7
    )
    assert set(cooccurrence.sample_related(torch.tensor([1] * 100)).tolist()) == {0, 2}
    directions = compute_spectral_embeddings(cooccurrence, 1, Clock(None), ignore_progress)[:, 0]
    assert directions[0] * directions[1] > 0 > directions[0] * directions[5]
    assert directions[6] == 0


def test_dropout_zeroes_the_given_fraction_and_preserves_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.3)(torch.ones(301, 333))
    assert float((dropped == 0).float().mean()) == pytest.approx(0.3, abs=0.01)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("defense", ["dirichlet", "consistency"])
def test_a_cancelled_run_keeps_its_best_model_and_resumes_to_the_same_one(log, tmp_path, defense):
    output_path, fields = (
        tmp_path / "model.safetensors",
        SMALL_SPEC | {"epochs": 4, "defense": defense, "device": "cpu"},
    )
    with pytest.raises(CancelledError):
        seqaudit.train(log, out=output_path, progress=cancel_at(0.6), **fields)
    assert len(seqaudit.load_model(output_path).items) == len(log.items)
    steps = []
    resumed = seqaudit.train(log, out=output_path, progress=lambda *step: steps.append(step), **fields)
    assert next(done / total for stage, done, total in steps if stage == "training") == 0.5
    assert has_same_weights(resumed, seqaudit.train(log, **fields))
    assert has_same_weights(resumed, seqaudit.load_model(output_path, device="cpu"))
    assert not (tmp_path / "model.resume").exists()


def test_a_mismatched_resume_file_is_ignored_and_a_corrupt_one_raises(log, tmp_path):
    output_path, fields = tmp_path / "model.safetensors", SMALL_SPEC | {"epochs": 2, "device": "cpu"}
    with pytest.raises(CancelledError):
        seqaudit.train(log, out=output_path, progress=cancel_at(0.6), seed=1, **fields)
    truncated = (tmp_path / "model.resume").read_bytes()[:2000]
    assert has_same_weights(seqaudit.train(log, out=output_path, **fields), seqaudit.train(log, **fields))
    (tmp_path / "model.partial.resume").write_bytes(truncated)
    with pytest.raises(InputError, match=r"model\.partial\.resume is corrupt"):
        seqaudit.train(log, out=output_path, **fields)


def test_divergence_raises_and_preserves_the_best_model(log, tmp_path, monkeypatch):
    progress_fractions, compute_loss = [0.0], NextItemTask.compute_loss
    monkeypatch.setattr(
        NextItemTask,
        "compute_loss",
        lambda *args: compute_loss(*args) * (torch.nan if progress_fractions[-1] > 0.5 else 1),
    )
    output_path = tmp_path / "model.safetensors"
    with pytest.raises(SeqauditError, match=r"diverged in epoch 3.*model\.safetensors"):
        seqaudit.train(
            log,
            out=output_path,
            epochs=4,
            progress=lambda _, done, total: progress_fractions.append(done / total),
            **SMALL_SPEC,
        )
    assert seqaudit.load_model(output_path).embeddings.isfinite().all()


@pytest.mark.parametrize(
    ("fields", "reason"), [({"time_limit": 1e-6}, "time_limit"), ({"patience": 1, "learning_rate": 0.1}, "patience")]
)
def test_training_stops_early_and_keeps_the_best_epoch(log, tmp_path, fields, reason):
    seqaudit.train(log, out=tmp_path / "m", **SMALL_SPEC | fields)
    training = json.loads((tmp_path / "m.report.json").read_text())["training"]
    scores = [epoch["validation"]["score"] for epoch in training["epochs"]]
    assert (training["stopped_by"], training["best_epoch"]) == (reason, scores.index(max(scores)) + 1)


def test_the_command_writes_weights_that_the_papers_importer_reads(log_path, tmp_path, capsys):
    output_path = tmp_path / "m.safetensors"
    assert main(["train", str(log_path), "--out", str(output_path), "--epochs", "1", "--width", "8"]) == 0
    assert "sampled" in capsys.readouterr().out
    native_model = seqaudit.load_model(output_path)
    imported_model = seqaudit.load_model(tmp_path / "m.weights.pt", items=tmp_path / "m.weights.items.txt")
    history = native_model.items.ids[:3]
    assert seqaudit.recommend(imported_model, history).scores == pytest.approx(
        seqaudit.recommend(native_model, history).scores
    )


def test_insufficient_data_and_invalid_output_paths_are_rejected(log_path, tmp_path):
    with pytest.raises(InputError, match="insufficient data"):
        seqaudit.train(make_log([["a", "b", "c"]]))
    with pytest.raises(InputError, match="is a directory"):
        seqaudit.train(log_path, out=tmp_path)
    with pytest.raises(InputError, match="would be overwritten"):
        seqaudit.train(log_path, out=log_path)


@pytest.mark.parametrize("defense", ["none", "dirichlet", "advtrain", "consistency"])
def test_the_smallest_log_trains(defense):
    model = seqaudit.train(make_log([["a", "b", "a", "b"]]), epochs=1, defense=defense)
    assert model.embeddings.isfinite().all()


def test_spectral_embeddings_match_the_cosines_of_a_dense_svd():
    torch.manual_seed(0)
    rows = [(torch.randint(12, (6,)) + 8 * (user % 5)).tolist() for user in range(200)]
    counts = torch.stack([torch.tensor(row).bincount(minlength=44) for row in rows], 1).double()
    vectors = torch.linalg.svd(counts / (counts.sum(1, True) * counts.sum(0)).sqrt()).U[:, 1:5]
    expected = torch.nn.functional.normalize(vectors).float()
    actual = compute_spectral_embeddings(
        Cooccurrence(Histories.from_rows(rows, CPU_DEVICE), 44), 4, Clock(None), ignore_progress
    )
    torch.testing.assert_close(actual @ actual.T, expected @ expected.T, atol=1e-3, rtol=0)
