"""Progress reports and estimates of the remaining time."""

from itertools import pairwise

import pytest

import seqaudit
from seqaudit.attacks import planning
from seqaudit.core.progress import EtaEstimator
from tests.engine.tiny_models import make_log, make_random_sequences, make_tiny_model


def test_eta_uses_the_rate_of_the_current_stage():
    reports = [("a", 0), ("a", 1), ("a", 1), ("a", 25), ("a", 25), ("b", 50), ("b", 60)]
    estimator = EtaEstimator(iter([0, 1, 4, 5, 9, 10, 14]).__next__)
    assert [estimator(stage, done, 100) for stage, done in reports] == [None, None, None, 15, 15, None, 16]


@pytest.mark.parametrize("method", ["exact", "search"])
def test_progress_is_weighted_by_history_length(method, monkeypatch):
    monkeypatch.setattr(planning, "BATCH_POSITIONS", 64)
    model, done = make_tiny_model(max_len=60, width=64), []

    def record_progress(stage, count, total):
        done.extend([count] * (stage == "attacking"))

    log = make_log(make_random_sequences(model, [61] + [3] * 14))
    seqaudit.audit(model, log, method=method, nearest=5, targets=0, progress=record_progress)
    assert all(earlier <= later for earlier, later in pairwise(done))
    assert (done[0], done[-1]) == (0, 15)
    assert min(count for count in done if count) > 5
