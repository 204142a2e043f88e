import pytest

import seqaudit
from seqaudit.attacks import selection
from seqaudit.data.synthetic import write_synthetic_log


@pytest.fixture(scope="session")
def log_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("generated") / "log.csv"
    write_synthetic_log(path, user_count=600, item_count=200)
    return path


@pytest.fixture(scope="session")
def model_path(log_path):
    path = log_path.with_name("model.safetensors")
    seqaudit.train(log_path, out=path, epochs=12, width=16, max_len=12, learning_rate=0.01, batch_size=64)
    return path


@pytest.fixture(scope="session")
def log(log_path):
    return seqaudit.load_data(log_path)


@pytest.fixture(scope="session")
def model(model_path):
    return seqaudit.load_model(model_path)


@pytest.fixture
def minimal_negative_items(monkeypatch):
    """Otherwise the negative items would cover a tiny catalog, and the rank bound would always be tight."""
    monkeypatch.setattr(selection, "_MIN_NEGATIVE_ITEMS", 1)
