import pytest

from tests.engine.conftest import log, log_path, model, model_path

__all__ = ["log", "log_path", "model", "model_path"]


@pytest.fixture(scope="package", autouse=True)
def _limit_attacked_users():
    """Hardening attacks its validation users after each epoch, which takes longer than an epoch of these tests."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("seqaudit.operations.harden.fine_tuning._MAX_ATTACKED_USERS", 64)
        yield
