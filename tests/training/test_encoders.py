"""Training on every encoder: its inputs, timestamps and output table are those of inference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from seqaudit.core.errors import InputError
from seqaudit.core.progress import ignore_progress
from seqaudit.models.histories import Histories, pad_timestamps
from seqaudit.operations.harden.fine_tuning import fine_tune
from seqaudit.operations.harden.spec import HardenSpec
from seqaudit.training import large_catalog
from seqaudit.training.split import Split
from seqaudit.training.step import Step, build_examples, sample_candidates, split_into_windows
from tests.engine.tiny_models import make_log, make_random_sequences, make_random_timestamps, make_tiny_model

LENGTHS = (4, 6, 9, 15)


def make_timed_log(model):
    """Return the log, and each user's (item indices, timestamps)."""
    sequences = make_random_sequences(model, LENGTHS)
    timestamps = [make_random_timestamps(length, seed=length) for length in LENGTHS]
    log = replace(make_log(sequences), times=np.concatenate(timestamps, dtype=float))
    rows = zip(log.users, sequences, timestamps, strict=True)
    return log, {user: (model.items.get_indices(sequence), times) for user, sequence, times in rows}


@pytest.mark.parametrize("variant", ["hstu time", "gpt2", "llama", "esasrec"])
def test_training_logits_match_inference_scores_at_each_rows_last_position(variant):
    model = make_tiny_model(variant)
    log, events = make_timed_log(model)
    split, window = Split.from_log(model, log, 0, 10, ignore_progress), model.network.window
    examples = build_examples(split_into_windows(split.sequences, model.network), model.network)
    step = Step(model.network, examples, sample_candidates(model.network, None))
    width = examples.inputs.tokens.shape[1]
    is_last = examples.predicted % width == examples.inputs.last[examples.predicted // width]

    rows, timestamps, query_timestamps = [], [], []
    for items, times in map(events.get, split.population.users):
        for label_index in range(len(items) - 3, 0, -window):
            rows.append(items[:label_index][-window:])
            timestamps.append(times[:label_index][-window:])
            query_timestamps.append(times[label_index])
    histories = Histories.from_rows(rows, model.device, timestamps, query_timestamps)
    expected = model.compute_scores(model.encode(histories)) * (16 if model.network.cosine_scores else 1)
    actual = step.compute_logits(step.compute_states(step.inputs))[is_last]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


def test_validation_and_test_batches_query_at_the_held_out_events_timestamp():
    model = make_tiny_model("hstu time")
    log, events = make_timed_log(model)
    split = Split.from_log(model, log, 0, 10, ignore_progress)
    users = split.population.users
    for batch, batch_users, end in (
        (split.validation, users[::-1], -1),
        (split.build_test_batch(model, ignore_progress), users, None),
    ):
        for row, user in zip(pad_timestamps(batch.histories).tolist(), batch_users, strict=True):
            expected = events[user][1][:end]
            assert row[: len(expected)] == expected


def test_a_time_aware_model_requires_a_log_with_timestamps():
    model = make_tiny_model("hstu time")
    with pytest.raises(InputError, match="no time column"):
        fine_tune(model, make_log(make_random_sequences(model, LENGTHS)), HardenSpec(), None, ignore_progress)


@pytest.mark.parametrize(
    ("variant", "parameter_name", "defense", "is_large_catalog"),
    [
        ("hstu time", "encoder.blocks.0.time_bias", "consistency", False),
        ("hstu time", "encoder.blocks.0.time_bias", "advtrain", False),
        ("llama", "output_table", "dirichlet", False),
        ("llama", "output_table", "consistency", True),
    ],
)
def test_fine_tuning_updates_the_encoders_own_parameters(
    variant, parameter_name, defense, is_large_catalog, monkeypatch
):
    if is_large_catalog:
        monkeypatch.setattr(large_catalog, "LARGE_CATALOG_SIZE", 1)
    model = make_tiny_model(variant)
    spec = HardenSpec(
        defense=defense, epochs=1, weight_decay=0, min_similarity=0, edits=["substitute", "insert", "delete"]
    )
    hardened = fine_tune(model, make_timed_log(model)[0], spec, None, ignore_progress).model
    assert not torch.equal(*(candidate.network.get_parameter(parameter_name) for candidate in (model, hardened)))
