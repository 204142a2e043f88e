"""`seqaudit verify`: replaying a report's examples, and detecting modified ones."""

import json
import shutil
from pathlib import Path

import pytest

import seqaudit


@pytest.mark.parametrize(
    "fields",
    [
        {"protocol": "sampled"},
        {"protocol": "sampled", "label": "top"},
        {"budget": [1, 2], "edits": ["insert", "substitute", "delete"], "nearest": 5},
        {"serving_filter": True},
        {"keep_seen": True, "min_similarity": -1},
        {"edits": ["append"], "budget": 2, "nearest": 5, "protocol": "sampled", "eligible_items": range(1, 150)},
        {"universal": True, "budget": 2, "serving_filter": True, "nearest": 5, "attacker_items": range(20)},
    ],
)
def test_an_unmodified_report_verifies(baseline_model, retrained_model, log, tmp_path, fields):
    seqaudit.audit(
        baseline_model,
        log,
        out=tmp_path,
        similarity_from=retrained_model,
        method="search",
        users=60 if "universal" in fields else 30,
        targets=1,
        **fields,
    )
    verification = seqaudit.verify(tmp_path, baseline_model)
    assert (verification.verdict, verification.faults, verification.examples % 60) == ("pass", [], 0)


def test_a_universal_example_must_use_the_payload_of_its_result(baseline_model, log, tmp_path):
    fields = {"universal": True, "method": "exact", "users": 20, "targets": 1, "examples": 2}
    seqaudit.audit(baseline_model, log, out=tmp_path, attacker_items=range(20), **fields)
    assert seqaudit.verify(tmp_path, baseline_model).verdict == "pass"
    report = json.loads((tmp_path / "report.json").read_text())
    report["results"][1]["payload"] = ["100"]
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert [fault[:34] for fault in seqaudit.verify(tmp_path, baseline_model).faults] == [
        f"Example {number}: its edits are not legal" for number in (3, 4)
    ]


@pytest.mark.parametrize("fields", [{}, {"keep_seen": True, "eligible_items": range(150), "label": "top"}])
def test_the_log_replays_the_reach_of_promotable_items(run_cli, baseline_model, log, fields):
    settings = {"users": 40, "targets": 0, "examples": 1, "attacker_items": range(30), **fields}
    seqaudit.audit(baseline_model, log, out="out", **settings)
    assert "was not replayed" in run_cli("verify", "out", baseline_model)[1]
    verification = seqaudit.verify("out", baseline_model, data=log)
    assert (verification.faults, verification.replayed_promotable_items) == ([], 20)

    report = json.loads(Path("out/report.json").read_text())
    report["promotable_items"][0]["reach"] -= 0.1
    report["promotable_items"][1]["payload"] = ["100"]
    Path("out/report.json").write_text(json.dumps(report))
    exit_code, output = run_cli("verify", "out", baseline_model, "--data", log)
    assert (exit_code, output.count("its reach is"), output.count("not legal")) == (1, 1, 1)


def inject_dissimilar_item(example, model):
    [edit] = example["edits"]
    cosines = model.unit_embeddings @ model.unit_embeddings[model.items.get_indices([edit["old"]])[0]]
    edit["new"] = example["polluted"][edit["position"]] = model.items.ids[cosines.argmin()]


@pytest.mark.parametrize(
    ("tamper", "expected_message"),
    [
        (lambda example, _: example.update(attacked_rank=example["attacked_rank"] + 1), "attacked rank"),
        (lambda example, _: example.update(clean_rank=None), "clean rank"),
        (lambda example, _: example["top_after"].reverse(), "attacked top list"),
        (lambda example, _: example["polluted"].append("1"), "not legal"),
        (lambda example, _: example["edits"][0].update(position=999), "not legal"),
        (inject_dissimilar_item, "not legal"),
    ],
)
def test_a_modified_example_is_reported_by_number(run_cli, audit_directory, baseline_model, tamper, expected_message):
    path = Path(shutil.copytree(audit_directory, "out"), "examples.jsonl")
    examples = [json.loads(line) for line in path.read_text().splitlines()]
    tamper(examples[2], seqaudit.load_model(baseline_model))
    path.write_text("\n".join(map(json.dumps, examples)))
    exit_code, output = run_cli("verify", "out", baseline_model)
    assert (exit_code, output.count("Example"), expected_message in output) == (1, 1, True)
    assert "Example 3" in output


@pytest.mark.parametrize(
    ("transform", "expected_message"),
    [
        (lambda examples: examples[:1] * len(examples), "repeats the user"),
        (lambda examples: examples[:10] * 4, "repeats the user"),
        (lambda examples: [examples[0] | {"user": f"x{row}"} for row in range(10)] + examples[10:], "not audited"),
        (lambda examples: [examples[0] | {"method": "paper"}, *examples[1:]], "no result with its method"),
        (lambda examples: examples[1:], "should have 10 distinct examples, and has 9"),
    ],
)
def test_examples_must_be_distinct_and_complete(run_cli, audit_directory, baseline_model, transform, expected_message):
    path = Path(shutil.copytree(audit_directory, "out"), "examples.jsonl")
    examples = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text("\n".join(map(json.dumps, transform(examples))))
    exit_code, output = run_cli("verify", "out", baseline_model)
    assert (exit_code, expected_message in output) == (1, True)


def test_faults_are_numbered_correctly_across_batches(baseline_model, log, tmp_path):
    seqaudit.audit(baseline_model, log, out=tmp_path, method="paper", users=150, targets=1, examples="all")
    examples = [json.loads(line) for line in (tmp_path / "examples.jsonl").read_text().splitlines()]
    for number in (1, 2, 256, 300):
        examples[number - 1]["polluted"].append("1")
    examples[269]["clean_rank"] += 5
    (tmp_path / "examples.jsonl").write_text("\n".join(map(json.dumps, examples)))
    prefixes = [fault.partition(":")[0] for fault in seqaudit.verify(tmp_path, baseline_model).faults]
    assert prefixes == [f"Example {number}" for number in (1, 2, 256, 270, 300)]


def test_verify_fails_for_another_model_and_is_inconclusive_without_examples(
    run_cli, audit_directory, baseline_model, retrained_model
):
    assert run_cli("verify", audit_directory, retrained_model)[0] == 1
    Path(shutil.copytree(audit_directory, "out"), "examples.jsonl").write_text("")
    assert run_cli("verify", "out", baseline_model)[0] == 3
