import pytest

from seqaudit.api import debug_data
from tests.debug_data.support import FAST_SPEC, make_rated_log


@pytest.fixture(scope="package")
def log_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("debugging") / "ratings.csv"
    make_rated_log().write_csv(path)
    return path


@pytest.fixture(scope="package")
def output_directory(log_path):
    return log_path.parent / "out"


@pytest.fixture(scope="package")
def report(log_path, output_directory):
    return debug_data(log_path, out=output_directory, **FAST_SPEC)


@pytest.fixture
def run_debug_data(tmp_path):
    """Return a function that runs debug-data on a DataFrame and writes to tmp_path / "out"."""

    def run_on_table(table, **fields):
        table.write_csv(tmp_path / "log.csv")
        return debug_data(tmp_path / "log.csv", out=tmp_path / "out", **FAST_SPEC | fields)

    return run_on_table
