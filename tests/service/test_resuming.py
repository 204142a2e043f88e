"""An operation that is preempted after every step and resumed from the store returns the uninterrupted result."""

from functools import partial

import pytest

import seqaudit
from models_store.settings import StoreSettings
from models_store.store import Store
from seqaudit.core.step_cache import use_step_cache
from tests.service.support import HISTORY, strip_timing
from tests.service.test_store import acquire_next_lease, add_job
from workers.checkpointing import CachedSteps

EXTRACT_FIELDS = {"queries": 4000, "epochs": 2, "length": 8, "width": 8, "list_length": 10, "users": 50}
OPERATIONS = {
    "attack": lambda model, _log, **options: seqaudit.attack(
        model, sequences=[HISTORY[:length] for length in range(1, 6)] * 4, min_similarity=0.0, **options
    ),
    "extract": lambda model, log, **options: seqaudit.extract(
        model, log, **EXTRACT_FIELDS, real_histories=20, replaced_shares=[0.2], transfer_users=10, targets=1, **options
    ),
    "debug-data": lambda _model, log, **options: seqaudit.debug_data(
        log, steps=3, sweeps=3, folds=2, shares=[0.01], objective="ranking", **options
    ),
}


class PreemptedError(Exception):
    pass


def run_until_next_step(store, operation):
    """Return the operation's result, or None if it was preempted after a step."""
    lease = acquire_next_lease(store)
    with store.scratch.create_directory() as directory, use_step_cache(directory):
        steps = CachedSteps(store, lease, directory)
        steps.restore()

        def preempt_after_step(*_counts):
            if steps.can_pause():
                raise PreemptedError

        try:
            return operation(progress=preempt_after_step)
        except PreemptedError:
            steps.save()
            lease.requeue_task()
            return None


@pytest.mark.parametrize("kind", OPERATIONS)
def test_resuming_after_every_step_gives_the_same_result(kind, checkpoint, log, tmp_path, monkeypatch):
    monkeypatch.setattr("seqaudit.core.threads._POLL_SECONDS", 0.001)
    store = Store.open(StoreSettings(data_dir=tmp_path))
    add_job(store)
    operation, preemption_count = partial(OPERATIONS[kind], checkpoint, log), 0
    while (result := run_until_next_step(store, operation)) is None:
        preemption_count += 1
        assert preemption_count < 100
    assert preemption_count > 0
    assert strip_timing(result.model_dump()) == strip_timing(operation().model_dump())
