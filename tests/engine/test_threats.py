"""Appended edits, `eligible_items` and `attacker_items`."""

import json

import pytest
import torch

import seqaudit
from seqaudit.attacks import runner
from seqaudit.cli.main import main
from seqaudit.core.errors import InputError, SeqauditError
from seqaudit.models.histories import INSERT
from tests.engine.support import assert_exact, get_audit_examples, get_sampled_items, make_hit_sequences
from tests.engine.tiny_models import ENCODER_VARIANTS, make_log, make_tiny_model
from tests.oracle import Oracle

pytestmark = pytest.mark.usefixtures("minimal_negative_items")

# The tiny models read 5 items, so an append to the longer histories slides the window.
LENGTHS = [1, 3, 4, 5, 7]
LISTS = {
    "eligible_items": [f"i{index}" for index in range(24) if index % 4],
    "attacker_items": [f"i{index}" for index in range(0, 24, 3)],
}
FREE_APPEND = {"edits": ["append"], "min_similarity": -1}


def get_findings(report):
    return {finding.code: finding.level for finding in report.findings}


@pytest.mark.parametrize("variant", ENCODER_VARIANTS)
@pytest.mark.parametrize(("budget", "lists"), [(1, {}), (1, LISTS), (2, LISTS)], ids=["1", "1-lists", "2-lists"])
def test_an_exact_free_append_matches_brute_force(variant, budget, lists):
    model = make_tiny_model(variant)
    assert_exact(model, make_hit_sequences(model, LENGTHS, lists.get("eligible_items")), budget, **FREE_APPEND, **lists)


@pytest.mark.parametrize(
    "options",
    [
        {"edits": ["append"], "min_similarity": 0.5, "budget": 2},
        {"edits": ["append", "substitute", "delete"], "min_similarity": 0.3, "budget": 2, **LISTS},
        {"edits": ["append", "insert"], "nearest": 3, **LISTS},
        {"edits": ["substitute"], "min_similarity": -1, **LISTS},
        {"edits": ["substitute", "insert"], "min_similarity": -1, "attacker_items": ["i5"]},
        {**FREE_APPEND, "serving_filter": True, **LISTS},
        {**FREE_APPEND, "keep_seen": True, **LISTS},
        {**FREE_APPEND, "protocol": "sampled", **LISTS},
    ],
)
def test_exact_matches_brute_force_under_each_option(options):
    model = make_tiny_model()
    assert_exact(model, make_hit_sequences(model, LENGTHS, options.get("eligible_items")), **options)


@pytest.mark.parametrize(
    ("method", "edits"),
    [
        *((method, ["substitute"]) for method in ("paper", "simalter")),
        *((method, edits) for method in ("random", "search") for edits in (["append"], ["append", "substitute"])),
    ],
)
@pytest.mark.parametrize("options", [{"min_similarity": -1, "serving_filter": True}, {"min_similarity": 0.2}])
def test_every_method_respects_both_lists(method, edits, options):
    model = make_tiny_model(items=60)
    ids = model.items.ids
    threat = {"edits": edits, "eligible_items": list(ids[::2]), "attacker_items": list(ids[::3]), **options}
    sequences = make_hit_sequences(model, LENGTHS, threat["eligible_items"])
    examples = get_audit_examples(model, sequences, method=method, budget=3, queries=10, **threat)
    for example in examples:
        Oracle(model, **threat).assert_legal_and_replays(example)
        assert {*example.top_before, *example.top_after} <= set(threat["eligible_items"])
    assert {example.target is None for example in examples if example.edits} == {True, False}


def test_the_sampled_protocol_samples_100_eligible_items():
    model = make_tiny_model(items=300)
    eligible_items = list(model.items.ids[::2])
    sequences = make_hit_sequences(model, [3], eligible_items)
    for example in get_audit_examples(model, sequences, protocol="sampled", eligible_items=eligible_items):
        sampled = get_sampled_items(model, example, "sampled", eligible_items)
        assert len(set(sampled) & set(eligible_items)) == 100
        Oracle(model, eligible_items=eligible_items).assert_legal_and_replays(example, sampled)


@pytest.mark.parametrize(("position", "item", "violation"), [(1, 3, "before the end"), (2, 4, "not in attacker_items")])
def test_the_runner_rejects_a_backdated_or_unlisted_item(monkeypatch, position, item, violation):
    model = make_tiny_model()
    edits = torch.tensor([[[[INSERT, position, item]]]], device=model.device)
    monkeypatch.setitem(runner.METHODS, "random", lambda *_: edits)
    with pytest.raises(SeqauditError, match=violation):
        seqaudit.attack(model, ["i0", "i1"], method="random", attacker_items=["i3"], **FREE_APPEND)


@pytest.mark.parametrize("length", [10, 60])
def test_auto_estimates_the_flops_of_an_append_at_one_position(length):
    """The limit covers an append, and not as many substitutions, which encode half of the window on average."""
    model = make_tiny_model(items=2000, max_len=50, width=32)
    fields = {"sequence": model.items.ids[:length], "min_similarity": -1, "exact_limit": 0.4, "queries": 10}
    assert seqaudit.attack(model, edits="append", **fields).exact
    attacker_items = model.items.ids[-2000 // min(length, 50) :]
    assert not seqaudit.attack(model, edits="substitute", attacker_items=attacker_items, **fields).exact


def test_users_with_an_ineligible_next_item_are_skipped_and_counted():
    model, log = make_tiny_model(), make_log([["i1", "i2"], ["i2", "i4"], ["i4", "i3"], ["i3", "i8"]])
    report = seqaudit.audit(model, log, method="exact", k=3, **LISTS)
    assert {example.user for example in report.examples} == {"u0", "u2"}
    assert (report.users, report.coverage.users_with_ineligible_last_item) == (2, 2)
    assert "last_item_not_eligible" in get_findings(report)
    assert {result.target for result in report.results[1:]} <= {None, *LISTS["eligible_items"]}
    assert seqaudit.audit(model, log, method="exact", label="top", **LISTS).users == 4
    with pytest.raises(InputError, match="no user's last item is in eligible_items"):
        seqaudit.audit(model, log, eligible_items=["i1"])


@pytest.mark.parametrize(("targets", "level"), [(["i4"], "inconclusive"), (["i4", "i5"], "warning")])
def test_an_ineligible_target_is_not_measured(targets, level):
    report = seqaudit.audit(make_tiny_model(), make_log([["i1", "i2"]]), method="exact", target=targets, **LISTS)
    assert report.results[1].counted_users == 0
    assert get_findings(report)["targets_not_candidates"] == level


def test_the_catalog_survey_selects_eligible_targets():
    model, eligible_items = make_tiny_model(), LISTS["eligible_items"][:6]
    log = make_log(make_hit_sequences(model, [1, 2], eligible_items))
    report = seqaudit.audit(model, log, method="exact", targets="all", k=6, eligible_items=eligible_items)
    assert {entry.item for entry in report.most_promotable} == set(eligible_items)
    assert get_findings(report)["too_few_candidates"] == "inconclusive"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"eligible_items": []}, "eligible_items: .* at least 1"),
        ({"attacker_items": "ids.txt"}, "attacker_items: .* valid list"),
        ({"attacker_items": ["1", "2"]}, "knows none of attacker_items"),
        ({"target": "i4", **LISTS}, "target .* is not in eligible_items"),
        ({"method": "paper", "edits": "append"}, "only substitutes"),
    ],
)
def test_invalid_input_is_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        seqaudit.attack(make_tiny_model(), ["i1"], **fields)


def test_the_cli_reads_each_list_from_a_file(model, model_path, tmp_path, capsys):
    lists = {"eligible_items": model.items.ids[::2], "attacker_items": model.items.ids[:5]}
    (tmp_path / "stock.txt").write_text("\n".join(lists["eligible_items"]))
    (tmp_path / "own.csv").write_text("\r\n".join(["item_id", "", *lists["attacker_items"]]), "utf-8-sig")
    flags = [f"--eligible-items={tmp_path / 'stock.txt'}", f"--attacker-items={tmp_path / 'own.csv'}"]
    flags += ["--edits=append", "--min-similarity=-1", "--json"]
    assert main(["attack", str(model_path), "--sequence=4,8,15", *flags]) == 0
    output, errors = capsys.readouterr()
    expected = seqaudit.attack(model, [4, 8, 15], **FREE_APPEND, **lists)
    assert json.loads(output) | {"findings": []} == expected.model_dump(mode="json")
    assert expected.edits
    assert "1 of the 6 ids in attacker_items, such as 'item_id'" in errors


def test_the_report_contains_digests_and_verify_reads_the_lists(model, log, tmp_path):
    unknown_ids = [f"unknown-{index}" for index in range(1000)]
    lists = {"eligible_items": [*model.items.ids[::2], *unknown_ids], "attacker_items": model.items.ids[::3]}
    report = seqaudit.audit(model, log, out=tmp_path, users=40, targets=1, method="exact", **FREE_APPEND, **lists)
    assert (report.settings.eligible_items.count, get_findings(report)["unknown_eligible_items"]) == (
        len(lists["eligible_items"]),
        "warning",
    )
    assert [path.name for path in tmp_path.iterdir() if "unknown-999" in path.read_text()] == ["pairing.json"]
    assert seqaudit.verify(tmp_path, model).verdict == "pass"

    examples_path = tmp_path / "examples.jsonl"
    first_line, *other_lines = examples_path.read_text().splitlines()
    example = json.loads(first_line)
    example["edits"][0]["new"] = example["polluted"][-1] = model.items.ids[1]
    examples_path.write_text("\n".join([json.dumps(example), *other_lines]))
    [error_message] = seqaudit.verify(tmp_path, model).faults
    assert "not legal" in error_message

    pairing_path = tmp_path / "pairing.json"
    pairing_path.write_text(pairing_path.read_text().replace("unknown-999", "other"))
    with pytest.raises(InputError, match=r"eligible_items are in its pairing\.json"):
        seqaudit.verify(tmp_path, model)
