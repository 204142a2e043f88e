"""Rebuilding RecBole's item id order by reapplying its dataset filters."""

import pytest

import seqaudit
from seqaudit.checkpoints.importers.recbole_ids import rebuild_ids
from seqaudit.data.lazy_log import LazyLog

COLUMNS = ["user_id", "item_id", "rating", "timestamp"]
CONFIG = {"USER_ID_FIELD": "user_id", "ITEM_ID_FIELD": "item_id", "TIME_FIELD": "timestamp"}
CONFIG["load_col"] = {"inter": COLUMNS}
WITH_ITEM_FILE = {"load_col": {"inter": COLUMNS, "item": ["item_id", "year"]}, "filter_inter_by_user_or_item": True}
ROWS = ["u1 d 1 70", "u2 c 5 60", "u2 b 5 50", "u3 a 4 40", "u3 b 2 30", "u2 d 4 20", "u3 c 3 10", "u3 c 3 80"]


@pytest.fixture
def log(tmp_path):
    lines = ["user_id:token item_id:token rating:float timestamp:float", *ROWS]
    (tmp_path / "shop.inter").write_text("\n".join(lines).replace(" ", "\t"))
    (tmp_path / "shop.item").write_text("item_id:token\tyear:token\nz\t1999\na\t1999\nb\t2001\nc\t1999\n")
    return LazyLog(tmp_path / "shop.inter")


@pytest.mark.parametrize(
    ("filters", "expected_ids"),
    [
        ({}, "dcba"),
        ({"user_inter_num_interval": "[2,inf)"}, "cbad"),
        ({"user_inter_num_interval": [1, 3]}, "dcb"),
        ({"user_inter_num_interval": "(0,1];[4,9)"}, "dabc"),
        ({"user_inter_num_interval": "[2,inf)", "item_inter_num_interval": "[2,inf)"}, "cb"),
        ({"val_interval": {"rating": "[4,inf)"}}, "cbad"),
        ({"rm_dup_inter": "first"}, "cdba"),
        ({"rm_dup_inter": "last"}, "dbac"),
        (WITH_ITEM_FILE, "cbaz"),
        (WITH_ITEM_FILE | {"item_inter_num_interval": "[0,inf)"}, "cbaz"),
        (WITH_ITEM_FILE | {"item_inter_num_interval": "[2,inf)"}, "cb"),
        (WITH_ITEM_FILE | {"val_interval": {"year": ["1999"]}}, "caz"),
        (WITH_ITEM_FILE | {"filter_inter_by_user_or_item": False}, "dcbaz"),
    ],
)
def test_ids_are_in_order_of_first_occurrence_after_filtering(log, filters, expected_ids):
    assert rebuild_ids(CONFIG | filters, len(expected_ids), log).values == list(expected_ids)


@pytest.mark.parametrize(
    ("filters", "expected_message"),
    [
        ({"item_inter_num_interval": "[2,inf)"}, "leave 3 items of shop.inter, but the checkpoint has 4"),
        ({"benchmark_filename": ["train", "test"]}, "cannot be reapplied"),
        ({"load_col": {"inter": COLUMNS, "user": ["user_id"]}}, "put shop.user in the directory of shop.inter"),
        ({"val_interval": {"price": "[1,2]"}}, "the column 'price'"),
        ({"user_inter_num_interval": "5"}, "not an interval"),
        ({"ITEM_ID_FIELD": "sku"}, "no column 'sku:token'"),
    ],
)
def test_irreproducible_filters_are_rejected(log, filters, expected_message):
    with pytest.raises(seqaudit.InputError, match=f"{expected_message}.*--items"):
        rebuild_ids(CONFIG | filters, 4, log)


def test_equal_timestamps_are_rejected_with_rm_dup_inter(log):
    log.source.write_text(log.source.read_text().replace("20", "10"))
    with pytest.raises(seqaudit.InputError, match="order of equal timestamps is undefined"):
        rebuild_ids(CONFIG | {"rm_dup_inter": "first"}, 4, log)


def test_parsed_log_is_accepted_only_if_no_row_is_filtered(log):
    parsed_log = LazyLog(log.interactions)
    assert rebuild_ids(CONFIG | {"user_inter_num_interval": "[0,inf)"}, 4, parsed_log).values == list("dcba")
    with pytest.raises(seqaudit.InputError, match="need the rows of the"):
        rebuild_ids(CONFIG | {"user_inter_num_interval": "[2,inf)"}, 4, parsed_log)
