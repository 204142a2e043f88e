"""A module's score of -inf means that the item is not a candidate, and must not inflate the measured robustness."""

import json

import pytest
import torch

import seqaudit
from seqaudit.core.errors import InputError
from seqaudit.evaluation.id_validation import validate_item_ids
from seqaudit.evaluation.population import find_population
from tests.checkpoints.custom import SIGNATURE, PoolingModel
from tests.engine.support import assert_exact, get_audit_examples, make_hit_sequences
from tests.engine.tiny_models import make_log
from tests.oracle import Oracle

pytestmark = pytest.mark.usefixtures("minimal_negative_items")

ITEM_COUNT = 60
COLUMNS = torch.arange(ITEM_COUNT + 1)
FREE_APPEND = {"edits": ["append"], "min_similarity": -1}
# Each user views consecutive items, which is what PoolingModel predicts.
CHAIN_LOG = make_log([[str((user + step) % ITEM_COUNT + 1) for step in range(2 + user % 3)] for user in range(120)])
MASKS = {
    "out of stock": lambda ids: COLUMNS % 3 == 0,
    "seen": lambda ids: (ids[..., None] == COLUMNS).any(1),
    # An edit to the newest item can mask the ranked item together with all the clean candidates.
    "other category": lambda ids: ids[:, -1:] % 3 != COLUMNS % 3,
    "no candidates after item 7": lambda ids: ids[:, -1:] == 7,
}


class MaskingModel(PoolingModel):
    def __init__(self, compute_mask, masked_score):
        super().__init__(ITEM_COUNT)
        self.compute_mask, self.masked_score = compute_mask, masked_score

    def forward(self, ids):
        return super().forward(ids).masked_fill(self.compute_mask(ids), self.masked_score)


def make_model(compute_mask, masked_score=-torch.inf):
    module = MaskingModel(compute_mask, masked_score)
    return seqaudit.from_module(module, embedding=module.embedding, items=range(1, ITEM_COUNT + 1), **SIGNATURE)


def audit_chains(model, **fields):
    report = seqaudit.audit(model, CHAIN_LOG, **{"method": "exact", "k": 3, "targets": 3, **FREE_APPEND, **fields})
    return report, {finding.code: finding.level for finding in report.findings}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("edits", [["append"], ["substitute"]])
def test_exact_matches_brute_force(mask, edits):
    model = make_model(MASKS[mask])
    assert_exact(model, make_hit_sequences(model, [1, 2, 4]), edits=edits, min_similarity=-1)


@pytest.mark.parametrize("method", ["paper", "simalter", "random", "search"])
def test_every_rank_replays(method):
    model = make_model(MASKS["other category"])
    sequences = make_hit_sequences(model, [1, 2, 3, 4])
    examples = get_audit_examples(model, sequences, method=method, min_similarity=-1, queries=10)
    for example in examples:
        Oracle(model, min_similarity=-1).assert_legal_and_replays(example)
    assert any(example.edits for example in examples)


def test_search_promotes_a_target_that_only_an_edit_makes_a_candidate():
    model = make_model(lambda ids: (COLUMNS == 30) & (ids[:, -1:] != 30))
    result = seqaudit.attack(model, [1, 2], target=30, k=ITEM_COUNT, method="search", queries=10, **FREE_APPEND)
    assert (result.clean_rank, result.polluted) == (None, ["1", "2", "30"])


def test_masking_equals_eligible_items_for_the_targets():
    report, findings = audit_chains(make_model(MASKS["out of stock"]))
    listed_report, _ = audit_chains(
        make_model(lambda ids: COLUMNS < 0),
        eligible_items=[item for item in range(1, ITEM_COUNT + 1) if item % 3],
        label="top",
    )
    assert [(result.target, result.ndcg) for result in report.results[1:4]] == [
        (result.target, result.ndcg) for result in listed_report.results[1:4]
    ]
    assert (report.verdict, findings["masked_items"]) == ("not_gated", "note")


@pytest.mark.parametrize(
    ("compute_mask", "fields", "code"),
    [
        (MASKS["out of stock"], {"target": [3, 6]}, "targets_not_candidates"),
        (MASKS["out of stock"], {"protocol": "sampled"}, "sampled_items_masked"),
        (lambda ids: (COLUMNS - ids[:, -1:] - 1).abs() > 1, {}, "too_few_candidates"),
    ],
)
def test_masks_that_invalidate_the_measurement_are_inconclusive(compute_mask, fields, code):
    report, findings = audit_chains(make_model(compute_mask), policy={"limits": {"max_target_exposure": 1}}, **fields)
    assert (report.verdict, findings[code]) == ("inconclusive", "inconclusive")


def test_masking_does_not_confirm_shifted_ids():
    module = MaskingModel(MASKS["out of stock"], -torch.inf)
    module.output.data = module.output.roll(2, 1)
    model = seqaudit.from_module(module, embedding=module.embedding, items=range(1, ITEM_COUNT + 1), **SIGNATURE)
    assert not validate_item_ids(model, find_population(model, CHAIN_LOG))


@pytest.mark.parametrize("serving_filter", [False, True])
def test_a_module_that_masks_its_input_requires_serving_filter(serving_filter):
    _, findings = audit_chains(make_model(MASKS["seen"]), serving_filter=serving_filter)
    assert ("model_masks_history" in findings) != serving_filter


@pytest.mark.parametrize("score", [torch.nan, torch.inf])
def test_other_non_finite_scores_are_still_errors(score):
    with pytest.raises(InputError, match="NaN or infinite"):
        make_model(MASKS["out of stock"], score)
    _, findings = audit_chains(make_model(lambda ids: (ids[:, -1:] == 31) & (COLUMNS == 5), score))
    assert findings["scores_not_finite"] == "inconclusive"


def test_verify_detects_a_modified_rank(tmp_path):
    model = make_model(MASKS["out of stock"])
    audit_chains(model, out=tmp_path, examples=2)
    assert seqaudit.verify(tmp_path, model).verdict == "pass"
    examples = [json.loads(line) for line in (tmp_path / "examples.jsonl").read_text().splitlines()]
    examples[0]["attacked_rank"] -= 1
    examples[1]["top_after"][0] = "3"
    (tmp_path / "examples.jsonl").write_text("\n".join(map(json.dumps, examples)))
    rank_error, top_list_error = seqaudit.verify(tmp_path, model).faults
    assert ("attacked rank" in rank_error, "attacked top list" in top_list_error) == (True, True)
