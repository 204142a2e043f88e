import gc

import pytest
import torch

from app.local_service import MINIMAL_SETTINGS

# These run last, and their files are distributed individually so that the xdist workers finish together.
SPLIT_PACKAGES = {"service", "training"}


def pytest_configure():
    MINIMAL_SETTINGS["threads"] = "1"  # on tiny models, more threads only contend with the other xdist worker
    if not torch.cuda.is_available():
        MINIMAL_SETTINGS["device"] = "cpu"  # with `auto`, every service and worker imports torch once more to find GPUs


@pytest.hookimpl(tryfirst=True)  # xdist reads the marks in the same hook
def pytest_collection_modifyitems(items):
    """Assign each other package to one xdist worker, so that its models and servers are set up only once."""
    for item in items:
        package = item.path.parent.name
        group = f"{package}.{item.path.stem}" if package in SPLIT_PACKAGES else package
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    gc.freeze()  # otherwise each full collection traverses every imported library and collected test


@pytest.fixture(autouse=True)
def _check_thread_count():
    """A leaked intra-op thread count makes every later test in the process contend with the other xdist worker."""
    thread_count = torch.get_num_threads()
    yield
    assert torch.get_num_threads() == thread_count
