import shutil

import pytest

import seqaudit
from app.local_service import run_local_service
from seqaudit.cli.main import main
from seqaudit.data.synthetic import write_synthetic_log
from tests.gate.support import FAST_SPEC, TRAINING_SPEC


@pytest.fixture(scope="package")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("gate") / "log.csv"
    write_synthetic_log(path, user_count=600, item_count=200)
    return path


@pytest.fixture(scope="package")
def train_model(log):
    def train(name, **fields):
        path = log.with_name(f"{name}.safetensors")
        seqaudit.train(log, out=path, **TRAINING_SPEC | fields)
        return path

    return train


@pytest.fixture(scope="package")
def baseline_model(train_model):
    return train_model("baseline")


@pytest.fixture(scope="package")
def retrained_model(train_model):
    return train_model("retrained", seed=1)


@pytest.fixture(scope="package")
def fragile_model(train_model):
    """No defense or regularization, and max_len=2, so one edit determines its recommendations."""
    return train_model("fragile", max_len=2, defense="none", dropout=0.0, weight_decay=0.0)


@pytest.fixture(scope="package")
def audit_directory(baseline_model, log):
    """The output directory of an audit of `baseline_model`."""
    seqaudit.audit(baseline_model, log, out=log.with_name("audited"), examples=10, **FAST_SPEC)
    return log.with_name("audited")


@pytest.fixture(scope="package")
def baseline(audit_directory, log):
    """A copy of that audit's report.json, without pairing.json."""
    return shutil.copy(audit_directory / "report.json", log.with_name("baseline.json"))


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    with run_local_service(tmp_path_factory.mktemp("service")) as service:
        service.wait_until_ready()
        yield service


@pytest.fixture
def server(service, monkeypatch):
    """The base URL of `service`. Also sets SEQAUDIT_API_KEY."""
    monkeypatch.setenv("SEQAUDIT_API_KEY", service.client.headers["Authorization"].removeprefix("Bearer "))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return str(service.client.base_url)


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """A function that runs the CLI in `tmp_path`, and returns the exit code and whitespace-normalized output."""
    monkeypatch.chdir(tmp_path)

    def invoke_cli(*args):
        exit_code = main([str(arg) for arg in args])
        return exit_code, " ".join("".join(capsys.readouterr()).split())

    return invoke_cli
