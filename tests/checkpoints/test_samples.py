"""Sample checkpoints, compared with the scores that their source libraries computed."""

import json
import re
import shutil

import numpy as np
import pytest

import seqaudit
from seqaudit.cli.main import main
from tests.checkpoints.samples import (
    ALL_SETTINGS,
    HUGGINGFACE_SETTINGS,
    SETTINGS,
    Sample,
    assert_case_matches,
    get_request_fields,
    parametrize_names,
    parametrize_samples,
)
from tests.checkpoints.synthetic import get_load_error, write_ids
from tests.oracle import Oracle
from tests.shared import get_shared_path


@parametrize_samples
def test_single_history_scores_match_the_source_library(sample):
    sample.assert_matches(sample.model)


@parametrize_names(ALL_SETTINGS)
def test_batched_cli_scores_match_the_source_library(sample, tmp_path, capsys):
    cases = sample.cases[::-1] + sample.cases[::3] * 9
    histories = tmp_path / "histories.jsonl"
    histories.write_text("\n".join(json.dumps(get_request_fields(case)) for case in cases))
    command = ["recommend", str(sample.checkpoint), *sample.flags, "--sequences", str(histories)]
    assert main([*command, "--k", "40", "--keep-seen", "--json"]) == 0
    for case, line in zip(cases, capsys.readouterr().out.splitlines(), strict=True):
        assert_case_matches(case, **json.loads(line))


@parametrize_names(ALL_SETTINGS)
def test_converted_checkpoint_is_self_contained(sample, tmp_path):
    output_path = tmp_path / "converted.safetensors"
    assert main(["convert", str(sample.checkpoint), *sample.flags, "--out", str(output_path)]) == 0
    converted = seqaudit.load_model(output_path)
    assert converted.summary == sample.model.summary
    sample.assert_matches(converted)


@pytest.mark.parametrize("name", [name for name in SETTINGS if name.startswith(("rectools", "replay", "pmixer"))])
def test_ids_are_found_without_an_ids_file(name):
    sample = Sample(name)
    for path in [sample.checkpoint, *sample.directory.glob("*.pkl")]:
        sample.assert_matches(seqaudit.load_model(path, settings=sample.settings))


@parametrize_names(SETTINGS | HUGGINGFACE_SETTINGS)
def test_exact_matches_brute_force(sample):
    model, threat = sample.model, {"edits": ["substitute", "insert", "delete"], "nearest": 2}
    oracle = Oracle(model, **threat)
    # With insertions, the cost of brute force is quadratic in the history length.
    max_length = model.summary.window + 2 if model.summary.window <= 20 else 6
    for case in sample.cases[1], max(sample.cases, key=lambda case: len(case["history"])):
        history = [str(item) for item in case["history"][-max_length:]]
        top = seqaudit.recommend(model, history, k=8).items
        reachable = oracle.list_reachable_histories(history, 1)
        for goal, item, extreme in ("next_item", top[0], max), ("target", top[-1], min):
            result = seqaudit.attack(model, history, method="exact", k=50, **threat, **{goal: item})
            oracle.assert_legal_and_replays(result, tolerance=1)
            assert min(result.attacked_rank, 51) == min(extreme(oracle.compute_ranks(history, reachable, item)), 51)


@parametrize_names(SETTINGS | HUGGINGFACE_SETTINGS)
@pytest.mark.parametrize("method", ["paper", "simalter", "random", "search"])
def test_every_method_makes_valid_edits(sample, method):
    oracle = Oracle(sample.model, nearest=5)
    histories = [case["history"] for case in sample.cases[::5]]
    for result in seqaudit.attack(sample.model, sequences=histories, method=method, budget=2, nearest=5).results:
        oracle.assert_legal_and_replays(result, tolerance=2)


@parametrize_samples
def test_shuffled_ids_are_detected(sample, tmp_path):
    ids = np.random.default_rng(0).permutation(sample.model.items.ids)
    options = {"items": write_ids(tmp_path, ids), "settings": sample.settings}
    if sample.name.startswith("rectools"):
        assert "stores its item ids" in get_load_error(sample.checkpoint, **options)
        return
    model = seqaudit.load_model(sample.checkpoint, **options)
    report = seqaudit.audit(model, sample.log, method="random", targets=0, users=400, nearest=5)
    assert report.verdict == "inconclusive"
    assert "no_better_than_chance" in [finding.code for finding in report.findings]


@pytest.mark.parametrize("name", ["paper-sasrec-beauty", "paper-sasrec-ml1m", "recbole-sasrec", "recbole-gru4rec"])
def test_shifted_or_sorted_ids_make_the_audit_inconclusive(name, tmp_path):
    sample = Sample(name)
    ids = sample.model.items.ids
    sorted_orders = [tuple(sorted(ids, key=key)) for key in (str, int)]
    for order in dict.fromkeys([ids, ids[1:] + ids[:1], ids[-1:] + ids[:-1], *sorted_orders]):
        model = seqaudit.load_model(sample.checkpoint, items=write_ids(tmp_path, order))
        report = seqaudit.audit(model, sample.log, method="random", targets=0, users=400, nearest=5, label="top")
        assert report.verdict == ("not_gated" if order == ids else "inconclusive")


@pytest.mark.parametrize("negative_item_count", [500, 20_000], ids=["a sample of the items", "all items"])
def test_variant_is_inferred_only_with_a_sufficient_margin(tmp_path, monkeypatch, negative_item_count):
    monkeypatch.setattr("seqaudit.checkpoints.settings_inference.MAX_NEGATIVE_ITEMS", negative_item_count)

    def load_without_side_files(sample):
        path = shutil.copyfile(sample.checkpoint, tmp_path / "bare.pth")
        return seqaudit.load_model(path, settings={"heads": 2}, data=sample.log)

    unambiguous_sample = Sample("pmixer-sasrec-prenorm")
    unambiguous_sample.assert_matches(load_without_side_files(unambiguous_sample))
    # For this sample a wrong variant scores higher than the true one by a small but statistically significant margin.
    with pytest.raises(seqaudit.InputError, match=r"does not determine variant. Pass --set variant=.*post_norm"):
        load_without_side_files(Sample("pmixer-sasrec-postnorm"))


@pytest.mark.parametrize("name", [name for name in SETTINGS if SETTINGS[name]])
def test_error_lists_the_correct_setting_among_the_options(name):
    sample = Sample(name)
    message = get_load_error(sample.checkpoint, data=sample.log if name.startswith("replay") else None)
    setting, value = next(iter(sample.settings.items()))
    assert re.search(rf"--set {setting}=((\w+\|)*|N\. .* defaults are ){value}\b", message)


@pytest.mark.parametrize("name", [name for name in SETTINGS if name.startswith("recbole")])
def test_recbole_ids_are_rebuilt_from_the_log(name):
    sample = Sample(name)
    model = seqaudit.load_model(sample.checkpoint, data=get_shared_path("data/ml-100k.inter"))
    assert model.items.ids == sample.model.items.ids
    assert "rebuilt from ml-100k.inter" in model.summary.assumptions[0]


@pytest.mark.parametrize("unchanged_row_count", [0, 3000])
def test_ids_rebuilt_from_reordered_rows_are_rejected(tmp_path, unchanged_row_count):
    header, *rows = get_shared_path("data/ml-100k.inter").read_text().splitlines()
    (tmp_path / "log.inter").write_text(
        "\n".join([header, *rows[:unchanged_row_count], *reversed(rows[unchanged_row_count:])])
    )
    assert "item id validation failed" in get_load_error(
        Sample("recbole-sasrec").checkpoint, data=tmp_path / "log.inter"
    )


def test_audit_passes_its_log_to_the_checkpoint_loader(tmp_path):
    command = ["audit", str(Sample("recbole-narm").checkpoint), str(get_shared_path("data/ml-100k.inter"))]
    assert main([*command, "--method", "random", "--targets", "0", "--nearest", "5", "--out", str(tmp_path)]) == 0
    assert "rebuilt from" in json.loads((tmp_path / "report.json").read_text())["model"]["assumptions"][0]
