"""Timestamps reach a model that uses them through every operation."""

import json
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

import seqaudit
from seqaudit.cli.main import main
from seqaudit.evaluation.population import find_population
from tests.engine.tiny_models import make_log, make_random_sequences, make_random_timestamps, make_tiny_model
from tests.extract.support import FAST_SPEC
from tests.oracle import Event, TimedOracle

HISTORY = ["i3", "i1", "i4", "i9"]
TIMES = {"timestamps": [1_700_000_000, 1_700_000_005, 1_700_009_000, 1_700_009_000], "query_timestamp": 1_700_500_000}


@pytest.fixture
def timed_model():
    return make_tiny_model("hstu time")


def make_timed_log(sequences):
    times = [make_random_timestamps(len(sequence), user) for user, sequence in enumerate(sequences)]
    log = make_log(sequences, np.array([row[-1] for row in times], float))
    return replace(log, times=np.concatenate(times).astype(float))


def test_recommend_and_attack_use_the_timestamps(timed_model):
    oracle = TimedOracle(timed_model, guard_depth=1)
    events = [Event(*pair, TIMES["query_timestamp"]) for pair in zip(HISTORY, TIMES["timestamps"], strict=True)]
    expected = oracle.list_served_items(events, [events])[0][:10]
    assert seqaudit.recommend(timed_model, HISTORY, k=10, guard_depth=1, **TIMES).items == expected
    assert seqaudit.attack(timed_model, HISTORY, guard_depth=1, **TIMES).top_before == expected
    query_timestamps = [TIMES["query_timestamp"], TIMES["timestamps"][-1]]
    first, second = seqaudit.attack(
        timed_model,
        sequences=[HISTORY] * 2,
        timestamps=[TIMES["timestamps"]] * 2,
        query_timestamp=query_timestamps,
        guard_depth=1,
    ).results
    assert first.top_before == expected != second.top_before


def test_dates_equal_epoch_seconds(timed_model):
    dates = [datetime.fromtimestamp(timestamp, UTC) for timestamp in TIMES["timestamps"]]
    recommendation = seqaudit.recommend(timed_model, HISTORY, timestamps=dates, query_timestamp="2023-11-20T17:06:40")
    assert recommendation == seqaudit.recommend(timed_model, HISTORY, **TIMES)


def test_other_models_ignore_timestamps():
    assert seqaudit.recommend(make_tiny_model(), HISTORY, **TIMES) == seqaudit.recommend(make_tiny_model(), HISTORY)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"timestamps": None}, "needs timestamps"),
        ({"query_timestamp": None}, "and query_timestamp"),
        ({"timestamps": [1, 2]}, "has 2 entries"),
        ({"timestamps": [1, 2, 4, 3]}, "must not decrease"),
        ({"timestamps": [[1], [2], [3], [4]]}, "timestamps"),
        ({"query_timestamp": 5}, "must not precede"),
        ({"query_timestamp": [1_800_000_000] * 2}, "query_timestamp"),
        ({"query_timestamp": 1_700_500_000_000}, "not in milliseconds"),
        ({"timestamps": ["1701011201234"] * 4}, "as a number"),
        ({"query_timestamp": "soon"}, "ISO 8601"),
        ({"query_timestamp": float("nan")}, "finite"),
    ],
)
def test_invalid_timestamps_are_rejected(timed_model, fields, message):
    for operation in seqaudit.recommend, seqaudit.attack:
        with pytest.raises(seqaudit.InputError, match=message):
            operation(timed_model, HISTORY, **TIMES | fields)


def test_command_line(timed_model, tmp_path, capsys):
    model_path, lines_path = tmp_path / "model.safetensors", tmp_path / "histories.jsonl"
    seqaudit.save_model(timed_model, model_path)
    lines_path.write_text(json.dumps({"sequence": HISTORY, **TIMES}))
    expected = seqaudit.recommend(timed_model, HISTORY, k=10, **TIMES).items
    flags = ["--timestamps", ",".join(map(str, TIMES["timestamps"])), "--query-timestamp", "2023-11-20T17:06:40Z"]
    for command, key in ("recommend", "items"), ("attack", "top_before"):
        for source in ["--sequences", str(lines_path)], ["--sequence", ",".join(HISTORY), *flags]:
            assert main([command, str(model_path), *source, "--k", "10", "--json"]) == 0
            assert json.loads(capsys.readouterr().out)[key] == expected
        assert main([command, str(model_path), "--sequence", "i1"]) == 2
        assert "needs timestamps" in capsys.readouterr().err


def test_population_drops_the_timestamps_of_unknown_items(timed_model):
    log = make_timed_log([["i1", "unknown", "i2", "i3"]])
    population, (first, _, second, last) = find_population(timed_model, log), log.times.tolist()
    histories = population.get_histories(slice(None), timed_model.device)
    assert (histories.timestamps.tolist(), histories.query_timestamps.tolist()) == ([first, second], [last])
    assert population.get_time_fields(0) == {"timestamps": [first, second], "query_timestamp": last}
    with pytest.raises(seqaudit.InputError, match="no time column"):
        find_population(timed_model, make_log([HISTORY]))


def test_guarded_extraction_of_a_model_that_uses_timestamps(timed_model):
    log = make_timed_log(make_random_sequences(timed_model, [3, 5, 8] * 8))
    fields = FAST_SPEC | {"queries": 100, "transfer_users": 4, "targets": 1, "real_histories": 2, "guard_depth": 1}
    report = seqaudit.extract(timed_model, log, **fields)
    assert report.extraction.transfer.users == 4
    assert {"guard_not_modeled", "time_not_modeled"} <= {finding.code for finding in report.findings}
