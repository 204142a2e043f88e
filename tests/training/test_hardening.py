import json
import random
import tarfile
from pathlib import Path

import pytest
import torch

import seqaudit
from seqaudit.checkpoints.export import write_library_weights
from seqaudit.checkpoints.importers.base import StateDict
from seqaudit.cli.main import main
from seqaudit.core.errors import InputError
from seqaudit.core.progress import ignore_progress
from seqaudit.operations.harden.fine_tuning import fine_tune
from seqaudit.operations.harden.spec import HardenSpec
from seqaudit.training.outputs import TrainingOutputs
from tests.checkpoints.custom import SIGNATURE, PoolingModel
from tests.checkpoints.samples import Sample
from tests.checkpoints.synthetic import IDS
from tests.checkpoints.test_export import SYNTHETIC_CHECKPOINTS, load_checkpoint
from tests.engine.test_audit import get_sequences
from tests.engine.tiny_models import make_log, make_random_sequences
from tests.training.test_loop import CancelledError, has_same_weights

FAST_SPEC = {
    "targets": 0,
    "batch_size": 64,
    "learning_rate": 0.01,
    "users": 100,
    "method": "exact",
    "comparison_users": 0,
}


@pytest.fixture(scope="module")
def hardened(model, log):
    fields = {"targets": 3, "max_accuracy_loss": 0.3, "strength": 8, "users": "all"}
    return seqaudit.harden(model, log, epochs=8, **FAST_SPEC | fields)


def test_consistency_raises_accuracy_under_attack(hardened, model, model_path):
    report = hardened.report
    assert report.after.ndcg.attacked > report.before.ndcg.attacked
    assert report.drop_cut > 0.2
    assert report.accuracy["full"].after > 0.7 * report.accuracy["full"].before
    assert has_same_weights(model, seqaudit.load_model(model_path))


def test_report_matches_separate_audits_of_both_models(hardened, model, log):
    report, fields = hardened.report, {"method": "exact", "targets": 3, "users": "all"}
    for reported, audited, reference in (
        (report.before, model, None),
        (report.after, hardened.model, model),
        (report.after_own_similarity, hardened.model, None),
    ):
        audit = seqaudit.audit(audited, log, similarity_from=reference, **fields)
        assert reported.ndcg == audit.results[0].ndcg
    assert report.accuracy["full"].after == pytest.approx(report.after.ndcg.clean)


def test_the_held_out_items_are_never_trained_on(model_path, log):
    sequences = [sequence for sequence in get_sequences(log) if len(sequence) > 3]
    swapped = [[*sequence[:-2], sequence[-1], sequence[-2]] for sequence in sequences]
    cpu_model = seqaudit.load_model(model_path, device="cpu")
    first, second = (
        seqaudit.harden(cpu_model, make_log(variant), epochs=1, **FAST_SPEC).model for variant in (sequences, swapped)
    )
    assert has_same_weights(first, second)


def test_notes_report_excess_accuracy_loss_and_no_improvement(model, log):
    report = seqaudit.harden(model, log, epochs=1, **FAST_SPEC | {"defense": "none", "learning_rate": 1}).report
    assert "more than max_accuracy_loss" in report.notes[0]
    assert not any("higher max_accuracy_loss" in note for note in report.notes)
    report = seqaudit.harden(model, log, epochs=1, **FAST_SPEC | {"defense": "none", "learning_rate": 1e-12}).report
    assert any("no more accurate under attack" in note for note in report.notes)


def test_wrong_ids_no_legal_edits_and_custom_modules_are_rejected(model, log):
    ids = dict(zip(log.items, random.Random(0).sample(log.items, len(log.items)), strict=True))
    with pytest.raises(InputError, match="chance"):
        seqaudit.harden(
            model, make_log([[ids[item] for item in sequence] for sequence in get_sequences(log)]), **FAST_SPEC
        )
    with pytest.raises(InputError, match="no legal edit"):
        seqaudit.harden(model, log, min_similarity=1, **FAST_SPEC)
    module = PoolingModel()
    with pytest.raises(InputError, match="must be a library's torch checkpoint"):
        seqaudit.harden(seqaudit.from_module(module, embedding=module.embedding, items=IDS, **SIGNATURE), log)


def test_the_command_resumes_and_never_overwrites_the_original(model_path, log_path, tmp_path, capsys):
    def cancel_halfway(stage, done, total):
        if stage == "training" and done > total / 2:
            raise CancelledError

    output_path = tmp_path / "hard.safetensors"
    with pytest.raises(CancelledError):
        seqaudit.harden(model_path, log_path, out=output_path, epochs=2, targets=0, users=200, progress=cancel_halfway)
    assert seqaudit.load_model(output_path).summary.name == "hardened trained sasrec"
    command = ["harden", str(model_path), str(log_path), "--epochs", "2", "--targets", "0", "--users", "200"]
    command += ["--comparison-users", "0", "--out"]
    assert main([*command, str(output_path)]) == 0
    assert "its own substitutes" in capsys.readouterr().out
    report = json.loads((tmp_path / "hard.report.json").read_text())
    assert report["model"] == seqaudit.load_model(output_path).summary.model_dump()
    assert main([*command, str(model_path)]) == 2


def test_the_fingerprint_matches_the_resume_files_of_the_first_release(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "release" / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    model, log = seqaudit.load_model(tmp_path / "model.safetensors"), seqaudit.load_data(tmp_path / "log.csv")

    def compute_fingerprint(**fields):
        spec = HardenSpec(epochs=1, time_limit=1e-6, targets=0, **fields)
        fine_tune(model, log, spec, TrainingOutputs(tmp_path / "m"), ignore_progress)
        return torch.load(tmp_path / "m.resume")["identity"]

    released_fingerprint = "5b2e7f84d29b36691976fc933b76d0215d74c3b77d17f0581343cc47b8cef6e9"
    assert compute_fingerprint(comparison_users=7) == released_fingerprint
    assert compute_fingerprint(guard_depth=1) != released_fingerprint


@pytest.mark.parametrize("kind", SYNTHETIC_CHECKPOINTS)
def test_fine_tuned_weights_remain_exportable(kind, tmp_path):
    original = load_checkpoint(kind, tmp_path)
    log = make_log(make_random_sequences(original, range(4, 24)))
    fit_result = fine_tune(
        original, log, HardenSpec(epochs=2, min_similarity=0, learning_rate=0.1), None, ignore_progress
    )
    assert not has_same_weights(fit_result.model, original)
    assert write_library_weights(fit_result.model, tmp_path / "exported.pt") == [tmp_path / "exported.pt"]


def test_recbole_checkpoint_is_exported_with_recbole_keys(tmp_path):
    sample = Sample("recbole-sasrec")
    seqaudit.harden(
        sample.model,
        sample.log,
        out=tmp_path / "m",
        time_limit=0.5,
        users=200,
        targets=0,
        nearest=3,
        comparison_users=0,
    )
    exported = StateDict(torch.load(tmp_path / "m.weights.pt"))
    assert torch.equal(exported.take("item_embedding.weight")[1:], seqaudit.load_model(tmp_path / "m").embeddings.cpu())


def test_tables_resumes_and_rejects_different_settings(log, tmp_path):
    fields = {"arch": ["sasrec"], "max_len": 8, "users": 100, "time_limit": 1e-6, "defense_time_limit": 1e-6}
    seqaudit.tables(log, out=tmp_path, defense=["dirichlet"], **fields)
    stages = set()
    text = seqaudit.tables(
        log, out=tmp_path, defense=["dirichlet", "advtrain"], progress=lambda stage, *_: stages.add(stage), **fields
    )
    assert {stage.partition(":")[0] for stage in stages} == {"sasrec, advtrain"}
    original, defended = (seqaudit.load_model(tmp_path / f"sasrec-{name}.safetensors") for name in ("none", "advtrain"))
    audit = seqaudit.audit(defended, log, similarity_from=original, method="paper", protocol="sampled", users=100)
    assert (
        f"| sasrec (U) | advtrain | {audit.results[0].ndcg.delta:+.3f} / {audit.results[0].recall.delta:+.3f} |" in text
    )
    assert text == (tmp_path / "tables.md").read_text() and text.count("### Table") == 4
    report = json.loads((tmp_path / "sasrec-advtrain.report.json").read_text())
    assert (report["schema"], report["model"]) == (1, defended.summary.model_dump())
    with pytest.raises(InputError, match="different data or settings"):
        seqaudit.tables(log, out=tmp_path, **fields | {"users": 50})
