"""Users whose last item was in the training data are excluded if the source library is known, else reported."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import seqaudit
from seqaudit.core.errors import InputError
from tests.checkpoints import synthetic
from tests.engine.tiny_models import make_log
from tests.shared import get_shared_path

ITEM_COUNT = 200
ITEM_IDS = [str(index) for index in range(1, ITEM_COUNT + 1)]


class TransitionModel(nn.Module):
    """Scores an item by how often it follows the last two items in `sequences`."""

    def __init__(self, sequences):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.embedding = nn.Embedding.from_pretrained(torch.randn(ITEM_COUNT + 1, 4, generator=generator))
        self.register_buffer("counts", torch.zeros(3 * [ITEM_COUNT + 1], dtype=torch.uint8))
        for sequence in sequences:
            tokens = [0, *map(int, sequence)]
            for index in range(len(tokens) - 2):
                self.counts[tuple(tokens[index : index + 3])] += 1

    def forward(self, tokens):
        tie_break = self.embedding(tokens)[:, -1] @ self.embedding.weight.T / 100
        return self.counts[tokens[:, -2], tokens[:, -1]] + tie_break


def generate_sequences(lengths, ids=ITEM_IDS):
    generator = np.random.default_rng(0)
    return [generator.choice(ids, length, replace=False).tolist() for length in lengths]


def audit_transition_model(training_sequences, log, **fields):
    module = TransitionModel(training_sequences)
    model = seqaudit.from_module(
        module, embedding=module.embedding, items=ITEM_IDS, max_len=2, padding="left", padding_index=0, first_item=1
    )
    return seqaudit.audit(model, log, method="random", targets=0, **fields)


def get_leakage_message(report):
    return next((finding.message for finding in report.findings if finding.code == "trained_on_last_items"), None)


def load_library_model(library, directory):
    if library == "pmixer":
        path = synthetic.save_checkpoint(synthetic.make_pmixer_weights(), directory, synthetic.PMIXER_NAME)
        return seqaudit.load_model(path, settings={"variant": "post_norm"})
    return seqaudit.load_model(synthetic.save_recbole(directory), items=synthetic.write_ids(directory))


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize(("library", "min_length"), [("pmixer", 4), ("recbole", 3)])
def test_short_sequences_in_the_training_data_are_excluded_and_counted(tmp_path, library, min_length, is_converted):
    model = load_library_model(library, tmp_path)
    if is_converted:
        seqaudit.save_model(model, tmp_path / "model.safetensors")
        model = seqaudit.load_model(tmp_path / "model.safetensors")
    sequences = generate_sequences([1, 2, 3, 4, 5], synthetic.IDS)
    sequences[1].insert(0, "unknown to the model")
    report = seqaudit.audit(model, make_log(sequences), method="random", targets=0)
    assert sorted(len(example.sequence) + 1 for example in report.examples) == list(range(min_length, 6))
    assert (report.coverage.users_trained_on, report.coverage.users_too_short) == (min_length - 2, 1)
    assert "short_users_trained_on" in {finding.code for finding in report.findings}


def test_log_of_short_sequences_requires_label_top(tmp_path):
    model, log = load_library_model("pmixer", tmp_path), make_log(generate_sequences([2, 3], synthetic.IDS))
    with pytest.raises(InputError, match=r"no eligible user has 4 items.*label top"):
        seqaudit.audit(model, log)
    assert seqaudit.audit(model, log, method="random", targets=0, label="top").users == 2


def test_third_party_checkpoint_reproduces_the_held_out_ndcg():
    directory = get_shared_path("field-inputs/short-users-were-trained-on")
    expected = json.loads((directory / "expected.json").read_text())
    report = seqaudit.audit(directory / expected["input"], directory / "log.txt", method="random", targets=0)
    assert report.results[0].ndcg.clean == pytest.approx(expected["held_out"]["clean_ndcg"], abs=5e-4)
    assert report.coverage.users_trained_on == expected["trained_on"]["users"]


def test_memorized_last_items_produce_a_finding_in_every_format(tmp_path):
    sequences = generate_sequences([6] * 300)
    log = tmp_path / "log.csv"
    log.write_text("user,items\n" + "".join(f"{user},{' '.join(items)}\n" for user, items in enumerate(sequences)))
    assert get_leakage_message(audit_transition_model(sequences, log, out=tmp_path / "report"))
    for name in ("report.json", "report.html", "report.md", "report.sarif", "junit.xml"):
        assert "appears to have been trained on" in (tmp_path / "report" / name).read_text(), name
    assert not get_leakage_message(audit_transition_model(sequences, log, label="top"))


def test_memorized_short_sequences_of_an_unknown_library_produce_a_finding():
    sequences = generate_sequences([6] * 300 + [3] * 40)
    training_sequences = [sequence if len(sequence) < 4 else sequence[:-2] for sequence in sequences]
    assert "with 2 or 3 events" in get_leakage_message(audit_transition_model(training_sequences, make_log(sequences)))


def test_higher_ndcg_on_last_items_than_on_previous_items_produces_a_finding():
    sequences = generate_sequences([6] * 300)
    training_sequences = [sequence[-3:] for sequence in sequences[:60]]
    assert "on the items before them" in get_leakage_message(
        audit_transition_model(training_sequences, make_log(sequences))
    )


@pytest.mark.parametrize("held_out_count", [1, 2])
def test_held_out_last_items_produce_no_finding(held_out_count):
    sequences = generate_sequences([6] * 300)
    training_sequences = [sequence[:-held_out_count] for sequence in sequences]
    assert not get_leakage_message(audit_transition_model(training_sequences, make_log(sequences)))


def test_accurate_model_of_a_predictable_log_produces_no_finding():
    sequences = [ITEM_IDS[start : start + 6] for start in range(0, ITEM_COUNT - 6, 2)]
    report = audit_transition_model([ITEM_IDS], make_log(sequences))
    assert report.results[0].ndcg.clean == 1
    assert not get_leakage_message(report)
