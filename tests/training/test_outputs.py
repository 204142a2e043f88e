"""Training outputs: only a finished run replaces a finished result, and foreign files are never overwritten."""

import json
from dataclasses import replace

import pytest

import seqaudit
from seqaudit.cli.main import main
from seqaudit.training.next_item import NextItemTask
from tests.training.test_loop import SMALL_SPEC, CancelledError, cancel_at, has_same_weights

FIELDS = SMALL_SPEC | {"device": "cpu"}
MODEL_FILES = ["m.safetensors", "m.weights.pt", "m.weights.items.txt", "m.report.json", "m.report.md"]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(params=["train", "harden"])
def run_operation(request, log, model):
    if request.param == "train":
        return lambda **fields: seqaudit.train(log, **FIELDS | fields)
    return lambda **fields: (
        seqaudit.harden(model, log, targets=0, users=30, nearest=2, comparison_users=0, **fields).model
    )


def test_an_interrupted_rerun_keeps_the_finished_result_and_resumes(run_operation, tmp_path):
    output_path = tmp_path / "m.safetensors"
    run_operation(out=output_path, epochs=1)
    finished_files = read_files(tmp_path)
    with pytest.raises(CancelledError):
        run_operation(out=output_path, epochs=2, seed=1, progress=cancel_at(0.6))
    assert finished_files.items() <= read_files(tmp_path).items()
    assert seqaudit.load_model(tmp_path / "m.partial.safetensors").embeddings.isfinite().all()

    steps = []
    resumed = run_operation(out=output_path, epochs=2, seed=1, progress=lambda *step: steps.append(step))
    assert next(done / total for stage, done, total in steps if stage == "training") == 0.5
    assert has_same_weights(resumed, seqaudit.load_model(output_path, device=resumed.device.type))
    assert read_files(tmp_path).keys() - {"m.report.html"} == set(MODEL_FILES)
    assert json.loads((tmp_path / "m.report.json").read_text())["model"] == resumed.summary.model_dump()
    assert (tmp_path / "m.weights.pt").read_bytes() != finished_files["m.weights.pt"]


def test_a_converted_model_is_unchanged_by_repeated_interruptions(log, model, tmp_path):
    seqaudit.save_model(model, output_path := tmp_path / "m.safetensors")
    converted = output_path.read_bytes()
    for fraction in (0.3, 0.6):
        with pytest.raises(CancelledError):
            seqaudit.train(log, out=output_path, epochs=4, progress=cancel_at(fraction), **FIELDS)
        assert output_path.read_bytes() == converted


def test_keyboard_interrupt_prints_the_partial_model_path(log_path, model, tmp_path, monkeypatch, capsys):
    seqaudit.save_model(model, output_path := tmp_path / "m.safetensors")
    create_batches = NextItemTask.create_batches

    def interrupt_second_epoch(task, network, epoch):
        if epoch == 1:
            raise KeyboardInterrupt
        return create_batches(task, network, epoch)

    monkeypatch.setattr(NextItemTask, "create_batches", interrupt_second_epoch)
    assert main(["train", str(log_path), "--out", str(output_path), "--width=8"]) == 130
    message = capsys.readouterr().err
    assert "m.partial.safetensors" in message and f"{output_path} is unchanged" in message


@pytest.mark.parametrize("name", [*MODEL_FILES, "m.report.html", "m.resume"])
def test_a_foreign_file_is_not_overwritten(run_operation, tmp_path, name):
    (tmp_path / name).write_text("user content")
    with pytest.raises(seqaudit.InputError, match=f"refusing to overwrite .*{name}"):
        run_operation(out=tmp_path / "m.safetensors", epochs=1)
    assert read_files(tmp_path) == {name: b"user content"}


def test_a_finished_model_at_the_partial_path_is_not_overwritten(log, model, tmp_path):
    for name in ("m.safetensors", "m.partial.safetensors"):
        seqaudit.save_model(model, tmp_path / name)
    with pytest.raises(seqaudit.InputError, match="has no resume file"):
        seqaudit.train(log, out=tmp_path / "m.safetensors", epochs=1, **FIELDS)


def test_convert_replaces_only_a_seqaudit_model(model_path, tmp_path):
    (tmp_path / "foreign.pth").write_text("user content")
    assert main(["convert", str(model_path), "--out", str(tmp_path / "foreign.pth")]) == 2
    assert read_files(tmp_path) == {"foreign.pth": b"user content"}
    for _ in range(2):
        assert main(["convert", str(model_path), "--out", str(tmp_path / "m.safetensors")]) == 0


def test_a_concurrent_run_with_the_same_output_path_is_rejected(log, tmp_path):
    output_path = tmp_path / "m.safetensors"
    with pytest.raises(seqaudit.InputError, match="locked by another"):
        seqaudit.train(
            log,
            out=output_path,
            epochs=1,
            progress=lambda *step: seqaudit.train(log, out=output_path, epochs=1, **FIELDS),
        )


@pytest.mark.parametrize("name", ["tables.md", "sasrec-none.safetensors", "narm-dirichlet.report.md"])
def test_tables_does_not_overwrite_a_foreign_file(log, tmp_path, name):
    (tmp_path / name).write_text("user content")
    with pytest.raises(seqaudit.InputError, match="refusing to overwrite"):
        seqaudit.tables(log, out=tmp_path, arch="sasrec", defense=[], users=30, time_limit=1e-6)
    assert read_files(tmp_path) == {name: b"user content"}


def test_tables_locks_its_directory(log, tmp_path):
    fields = {"out": tmp_path, "arch": "sasrec", "defense": [], "users": 30, "time_limit": 1e-6}
    with pytest.raises(seqaudit.InputError, match="locked by another"):
        seqaudit.tables(log, progress=lambda *step: seqaudit.tables(log, **fields), **fields)


def test_tables_resumes_an_experiment_that_lacks_later_notes_and_fields(log, tmp_path):
    fields = {"out": tmp_path, "arch": "sasrec", "defense": [], "max_len": 4, "users": 30, "time_limit": 1e-6}
    text = seqaudit.tables(log, **fields)
    record = json.loads((tmp_path / "experiment.json").read_text())
    del record["settings"]["seed"], record["data"]["columns"]
    (tmp_path / "experiment.json").write_text(json.dumps(record))
    annotated_log = replace(log, summary=log.summary.model_copy(update={"notes": ["A later note."]}))
    assert seqaudit.tables(annotated_log, **fields) == text
    for other_log, seed in [(log, 1), (replace(log, summary=log.summary.model_copy(update={"sha256": "0"})), 0)]:
        with pytest.raises(seqaudit.InputError, match="different data or settings"):
            seqaudit.tables(other_log, seed=seed, **fields)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_save_model_refuses_the_path_of_a_training_run(log, model, tmp_path, is_interrupted):
    output_path = tmp_path / "m.safetensors"
    if is_interrupted:
        with pytest.raises(CancelledError):
            seqaudit.train(log, **FIELDS | {"out": output_path, "epochs": 2, "progress": cancel_at(0.6)})
    else:
        seqaudit.train(log, **FIELDS | {"out": output_path, "epochs": 1})
    expected = read_files(tmp_path)
    with pytest.raises(seqaudit.InputError, match=r"m\.resume" if is_interrupted else r"m\.weights\.pt"):
        seqaudit.save_model(model, output_path)
    assert read_files(tmp_path) == expected
