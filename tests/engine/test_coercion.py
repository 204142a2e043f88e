"""Every operation accepts NumPy values, tuples and ranges where its spec has built-in numbers and lists."""

import json

import numpy as np
import pytest

import seqaudit
from seqaudit.gate.policy import Limits
from seqaudit.operations.attack.spec import AttackSpec
from seqaudit.operations.audit.spec import Policy
from seqaudit.operations.harden.spec import HardenSpec
from seqaudit.operations.train.spec import TrainSpec
from tests.debug_data.support import FAST_SPEC, make_rated_log
from tests.engine.tiny_models import make_log, make_random_sequences, make_tiny_model


def test_recommend_accepts_numpy_values():
    model = make_tiny_model()
    sequence = list(model.items.ids[:3])
    report = seqaudit.recommend(model, np.array(sequence), k=np.int64(3), keep_seen=np.True_)
    assert report == seqaudit.recommend(model, sequence, k=3, keep_seen=True)


def test_train_accepts_numpy_values():
    log = make_log(make_random_sequences(make_tiny_model(), [8] * 30))
    model = seqaudit.train(log, epochs=np.int64(1), width=np.int32(8), dropout=np.float32(0.5))
    assert model.summary == seqaudit.train(log, epochs=1, width=8, dropout=0.5).summary


def test_debug_data_accepts_arrays_and_tuples(tmp_path):
    make_rated_log().write_csv(tmp_path / "log.csv")
    fields = FAST_SPEC | {"shares": np.array([0.1]), "edits": ("delete",), "folds": np.int64(2), "steps": 1}
    settings = seqaudit.debug_data(tmp_path / "log.csv", **fields).model_dump()["settings"]
    assert (settings["shares"], settings["edits"], settings["folds"]) == ([0.1], ["delete"], 2)


def test_nested_values_are_coerced():
    policy = Policy.parse({"budget": range(1, 3), "limits": {"max_ndcg_drop": np.float32(0.5)}})
    assert policy == Policy.parse({"budget": [1, 2], "limits": Limits(max_ndcg_drop=0.5)})
    assert AttackSpec.parse({"sequences": (np.arange(2), range(1))}).sequences == [["0", "1"], ["0"]]
    assert HardenSpec.parse({"users": np.uint8(9)}).users == 9


@pytest.mark.parametrize("epochs", [np.float64(2), np.True_, "2", json.loads("[" * 900 + "]" * 900)], ids=type)
def test_coercion_keeps_validation_strict(epochs):
    with pytest.raises(seqaudit.InputError, match="epochs"):
        TrainSpec.parse({"epochs": epochs})
