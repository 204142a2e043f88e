import polars as pl
import pytest

from seqaudit.api import load_data
from seqaudit.cli.main import main
from seqaudit.core.errors import InputError
from seqaudit.core.files import hash_file
from seqaudit.data.parquet import merge_parts
from tests.data.conftest import get_histories

PART = {"user": ["1"], "item": [4]}


@pytest.fixture
def save_parts(tmp_path):
    def write_directory(parts):
        for name, content in parts.items():
            path = tmp_path / "a=b" / "log" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content) if isinstance(content, str) else pl.DataFrame(content).write_parquet(path)
        return tmp_path / "a=b" / "log"

    return write_directory


def test_parts_are_read_in_natural_order_without_metadata_files(save_parts):
    directory = save_parts(
        {
            "part-10.parquet": {"item": pl.Series([5], dtype=pl.Int32), "user": ["1"]},
            "part-2": PART,
            "_temporary/part-3.parquet": PART,
            "_SUCCESS": "",
            ".part-2.crc": "crc",
            "README.md": "An export",
        }
    )
    log = load_data(directory)
    assert get_histories(log) == {"1": ["4", "5"]}
    assert load_data(save_parts({"part-2": {"user": ["1"], "item": [6]}})).summary.sha256 != log.summary.sha256


def test_partition_directories_are_text_columns_also_after_merging(save_parts):
    parts = {"user=007/date=2024-01-02/0.parquet": [5], "user=007/date=2024-01-01/0.parquet": [4]}
    parts["user=a%20b/date=2024-01-01/0.parquet"] = [4]
    directory = save_parts({name: {"item": items} for name, items in parts.items()})
    with merge_parts(directory) as merged_path, merge_parts(directory) as second_path:
        assert hash_file(merged_path) == hash_file(second_path)
        for log in map(load_data, (directory, merged_path)):
            assert get_histories(log) == {"007": ["4", "5"], "a b": ["4"]}
            assert log.summary.columns["time"] == "date"


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"1.parquet": {"item": [4], "title": ["Heat"]}}, "differ in the column 'title'"),
        ({"1.parquet": {"user": [1], "item": [4]}}, "differ in the column 'user'"),
        ({"1.parquet": {"user": ["1", "1"], "item": [4, None]}}, "'1.parquet', row 2: the item is missing"),
        ({"1.parquet": ""}, "'1.parquet' is not a Parquet file"),
        ({"1.parquet": "PAR1 and no more"}, "corrupt or truncated"),
        ({"_delta_log/0.json": "{}"}, "Delta Lake"),
        ({"train-0.parquet": PART, "test-0.parquet": PART}, "the splits test, train"),
    ],
)
def test_inconsistent_directory_is_rejected(save_parts, parts, message):
    with pytest.raises(InputError, match=f"^log: .*{message}"):
        load_data(save_parts({"0.parquet": PART} | parts))


def test_train_reads_a_directory_and_prints_how_it_read_it(save_parts, tmp_path, capsys):
    rows = {"user": [index // 5 for index in range(100)], "item": [index % 13 for index in range(100)]}
    directory = save_parts({"0.parquet": rows})
    assert main(["train", str(directory), "--epochs", "1", "--width", "8", "--out", str(tmp_path / "model")]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "20 users, 13 items, 100 interactions; user from column 'user'; item from column 'item'" in output
    assert "Note: No times were read" in output
