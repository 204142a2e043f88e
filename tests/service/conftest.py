from contextlib import ExitStack

import pytest

import seqaudit
from app.local_service import run_local_service
from models_store.settings import StoreSettings
from models_store.store import Store
from seqaudit.data.synthetic import write_synthetic_log
from tests.service.servers import run_cluster
from tests.service.support import MAX_TRIES, cancel_all_jobs, connect_with_new_key


@pytest.fixture(scope="package")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("inputs") / "generated log.csv"
    write_synthetic_log(path, user_count=1500, item_count=100, seed=0)
    return path


@pytest.fixture(scope="package")
def checkpoint(log):
    path = log.with_name("small.safetensors")
    seqaudit.train(log, out=path, arch="sasrec", epochs=2, width=16, max_len=20)
    return path


@pytest.fixture(scope="package")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("service")


@pytest.fixture(scope="package")
def service_log(tmp_path_factory):
    return tmp_path_factory.mktemp("logs") / "service.log"


@pytest.fixture(scope="package")
def service(data_dir, service_log):
    settings = {"max_upload_mb": "8", "max_json_mb": "1", "max_tries": str(MAX_TRIES), "turn_seconds": "0"}
    settings["threads"] = ""  # the default, one per core
    with service_log.open("a") as file, run_local_service(data_dir, log=file, log_level="debug", **settings) as service:
        service.wait_until_ready()
        yield service


@pytest.fixture(scope="package")
def store(service, data_dir):
    return Store(StoreSettings(data_dir=data_dir))


@pytest.fixture
def connect_client(service, store):
    """A factory of connections with a new API key. It takes the `tenant` and `access` of connect_with_new_key."""
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(connect_with_new_key(service, store, *arguments))


@pytest.fixture(scope="package")
def model(service, checkpoint):
    return service.upload("/models", "checkpoint", checkpoint)


@pytest.fixture(scope="package")
def dataset(service, log):
    return service.upload("/datasets", "data", log)


@pytest.fixture(scope="package")
def cluster():
    with run_cluster() as cluster:
        yield cluster


@pytest.fixture
def inputs(service, model, dataset):
    yield {"model": model, "dataset": dataset}
    cancel_all_jobs(service.client)
