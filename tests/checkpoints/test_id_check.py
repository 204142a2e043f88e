"""Item id validation rejects a partially wrong id list, and accepts the correct list of an undertrained model."""

import numpy as np
import pytest

import seqaudit
from seqaudit.data.synthetic import write_synthetic_log
from seqaudit.evaluation.id_validation import validate_item_ids
from seqaudit.evaluation.population import find_population
from tests.checkpoints.samples import Sample
from tests.checkpoints.synthetic import write_ids
from tests.engine.tiny_models import wrap_network


def shuffle_range(ids, start, stop):
    start, stop = int(start * len(ids)), int(stop * len(ids))
    return [*ids[:start], *np.random.default_rng(0).permutation(ids[start:stop]).tolist(), *ids[stop:]]


def move_middle_id_to_end(ids):
    middle = len(ids) // 2
    return [*ids[:middle], *ids[middle + 1 :], ids[middle]]


ID_CORRUPTIONS = {
    "last 70%": lambda ids: shuffle_range(ids, 0.3, 1),
    "last 50%": lambda ids: shuffle_range(ids, 0.5, 1),
    "first 30%": lambda ids: shuffle_range(ids, 0, 0.3),
    "one line missing": move_middle_id_to_end,
}


@pytest.fixture(scope="module")
def undertrained_model_and_log(tmp_path_factory):
    path = tmp_path_factory.mktemp("generated") / "log.csv"
    write_synthetic_log(path, user_count=1000, item_count=700)
    log = seqaudit.load_data(path)
    return seqaudit.train(log, epochs=1, width=16, layers=1, max_len=8, learning_rate=0.01, batch_size=64), log


@pytest.mark.parametrize("corruption", [None, *ID_CORRUPTIONS])
def test_validation_detects_corrupted_ids_after_one_epoch(undertrained_model_and_log, corruption):
    trained, log = undertrained_model_and_log
    model = wrap_network(trained.network, ID_CORRUPTIONS.get(corruption, list)(trained.items.ids))
    assert validate_item_ids(model, find_population(model, log)) == (corruption is None)


@pytest.mark.parametrize("corruption", ID_CORRUPTIONS)
def test_audit_with_corrupted_ids_is_inconclusive(tmp_path, corruption):
    sample = Sample("recbole-sasrec")
    items = write_ids(tmp_path, ID_CORRUPTIONS[corruption](sample.model.items.ids))
    model = seqaudit.load_model(sample.checkpoint, items=items)
    report = seqaudit.audit(model, sample.log, method="random", targets=0, nearest=5, label="top")
    assert report.verdict == "inconclusive"
    assert {"ids_not_borne_out", "no_better_than_chance"} & {finding.code for finding in report.findings}
