import os

import pytest

import seqaudit
from seqaudit.data.synthetic import write_synthetic_log
from tests.gate.conftest import run_cli  # noqa: F401
from tests.gate.support import TRAINING_SPEC


@pytest.fixture(scope="package")
def log_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("extraction") / "log.csv"
    write_synthetic_log(path, user_count=400, item_count=100)
    return path


@pytest.fixture(scope="package")
def model_path(log_path):
    seqaudit.train(log_path, out=log_path.with_name("model.safetensors"), **TRAINING_SPEC)
    return log_path.with_name("model.safetensors")


@pytest.fixture(scope="package")
def log(log_path):
    return seqaudit.load_data(log_path)


@pytest.fixture(scope="package")
def model(model_path):
    return seqaudit.load_model(model_path)


@pytest.fixture
def no_endpoint(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SEQAUDIT_LLM_")]:
        monkeypatch.delenv(name)
