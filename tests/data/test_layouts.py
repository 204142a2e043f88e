"""Logs in the layouts of public datasets and analytics exports."""

import json
import random

import polars as pl
import pytest

from seqaudit.api import load_data
from seqaudit.core.errors import InputError
from tests.data.conftest import get_histories
from tests.data.test_formats import encode_parquet
from tests.shared import get_shared_path

ENCODERS = {
    "jsonl": lambda rows: "\n".join(map(json.dumps, rows)),
    "parquet": lambda rows: encode_parquet(pl.DataFrame(rows, infer_schema_length=None)),
    "csv": lambda rows: pl.DataFrame(rows).with_columns(pl.col("history").list.join(" ")).write_csv(),
}
EXPECTED = {"1": ["4", "5", "6"], "2": ["7", "4"]}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("file_format", ENCODERS)
@pytest.mark.parametrize("retained_rows", ["last", "all", "suffix", "window", "shuffled", "untimed", "with gaps"])
def test_history_and_next_item_columns_give_each_event_once(load_log, file_format, retained_rows):
    rng = random.Random(0)
    expected = {f"u{user}": [f"p{rng.randrange(5)}" for _ in range(rng.randint(3, 7))] for user in range(4)}
    rows = []
    for user, items in expected.items():
        first_index = {"last": len(items) - 1, "suffix": 2}.get(retained_rows, 0)
        for index in range(first_index, len(items)):
            if retained_rows != "with gaps" or index % 3 == 1 or index == len(items) - 1:
                history = items[max(0, index - 2) if retained_rows == "window" else 0 : index]
                time = {} if retained_rows == "untimed" else {"timestamp": 1700000000 + index // 2}
                rows.append({"user_id": user, "parent_asin": items[index], "history": history} | time)
    if retained_rows in ("shuffled", "untimed"):
        rng.shuffle(rows)
    log = load_log(ENCODERS[file_format](rows))
    assert get_histories(log) == expected
    if retained_rows != "untimed":
        assert log.last_times.tolist() == [1700000000 + (len(expected[user]) - 1) // 2 for user in log.users]
    # A time-aware model must not be given the time of a later row.
    assert (log.times is not None) == (retained_rows in ("all", "window", "shuffled"))


def test_one_time_for_a_whole_history_is_not_a_time_for_each_event(load_log):
    rows = [{"user_id": user, "items": items, "timestamp": 1700000000} for user, items in EXPECTED.items()]
    log = load_log(ENCODERS["jsonl"](rows))
    assert log.times is None and log.last_times.tolist() == [1700000000] * 2


@pytest.mark.parametrize(
    "content",
    [
        "session_id:token\titem_id_list:token_seq\titem_id:token\n1\t4 5\t6\n2\t7\t4\n",
        "user,prev_items,next_item\n1,['4' '5'],6\n2,['7'],4\n",
        'user,seq,next\n1,"[4, 5]",6\n2,[7],4\n',
        "user,history,item\n1,4 5 6,6\n2,7 4,4\n",
        "user,history,item\n1,nan,4\n1,4,5\n1,4 5,6\n2,7,4\n",
        "user,history,label\n1,4 5 6,0\n2,7 4,1\n",
        "user,item,items\n1,6,4 5\n2,4,7\n",
    ],
)
def test_history_column_is_recognized_by_name(read_histories, content):
    assert read_histories(content) == EXPECTED


def test_cumulative_histories_count_linearly_towards_the_row_limit(read_histories, monkeypatch):
    monkeypatch.setattr("seqaudit.data.table.MAX_ROWS", 100)
    items = [str(index) for index in range(50)]
    rows = "".join(f"1,{item},{' '.join(items[:index])}\n" for index, item in enumerate(items))
    assert read_histories("user,item,history\n" + rows) == {"1": items}


@pytest.mark.parametrize("file_format", ["jsonl", "parquet"])
def test_list_of_event_objects_is_sorted_by_their_times(load_log, file_format):
    rows = [
        {
            "session": user,
            "events": [{"aid": int(item), "ts": 1700000000000 + index} for index, item in enumerate(items)][::-1],
        }
        for user, items in EXPECTED.items()
    ]
    log = load_log(ENCODERS[file_format](rows))
    assert get_histories(log) == EXPECTED
    assert log.summary.columns == {"user": "session", "item": "events.aid", "time": "events.ts"}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("file_format", ["jsonl", "parquet"])
def test_ga4_export_has_an_event_for_each_listed_item(load_log, monkeypatch, file_format):
    monkeypatch.setattr("seqaudit.data.text.BLOCK_CHARACTERS", 2000)
    events = [("1", 0, []), ("2", 1, []), ("1", 9, ["6"]), ("2", 2, ["7", "4"]), ("1", 3, ["4", "5"])]
    rows = [
        {
            "event_date": "20231114",
            "event_timestamp": 1700000000000000 + time,
            "event_params": [{"key": "page", "value": {"string_value": "home", "int_value": None}}],
            "user_id": None,
            "user_pseudo_id": user,
            "device": {"category": "mobile", "time_zone_offset_seconds": 0},
            "items": [{"item_id": item, "item_name": "Tea", "item_params": [{"key": "size"}]} for item in items],
        }
        for user, time, items in events
    ]
    content = ENCODERS[file_format](rows)
    with pytest.raises(InputError, match=r"--user-column with a column that is complete: 'user_pseudo_id'$"):
        load_log(content)
    log = load_log(content, user_column="user_pseudo_id")
    assert get_histories(log) == EXPECTED
    assert "Rows with an empty list, and so no event: 2." in log.summary.notes


def test_list_of_objects_can_contain_the_users(read_histories):
    rows = [
        {"asin": "4", "reviews": [{"user": 1, "ts": 1}, {"user": 2, "ts": 5}]},
        {"asin": "5", "reviews": [{"user": 1, "ts": 2}, {"user": 2, "ts": 3}]},
    ]
    assert read_histories(ENCODERS["jsonl"](rows)) == {"1": ["4", "5"], "2": ["5", "4"]}


@pytest.mark.parametrize(
    ("template", "user_prefix", "item_prefix"),
    [
        ("{user},2024-01-0{day}T10:00:00Z,{item}", "", "31000010"),
        ("2024-01-0{day} 10:00,{user},{item}", "", ""),
        ("{user}\t{item}\tcafe\tMon Jan 0{day} 10:00:00 +0000 2024", "u", "p"),
        ("{user},{item},170000000{day}", "", "SKU-12-34"),
        ("{item},{user},5.0,170000000{day}", "A15F91ZZQ7TES", "B07048TST"),
        ("{item},{user},170000000{day}", "user_", "item_"),
    ],
)
def test_headerless_fields_are_identified_by_their_values(load_log, template, user_prefix, item_prefix):
    expected = {f"{user_prefix}{user}": [f"{item_prefix}{(user + day) % 3}" for day in (1, 2, 3)] for user in range(4)}
    lines = [
        template.format(user=user, item=items[day - 1], day=day)
        for day in (2, 3, 1)
        for user, items in expected.items()
    ]
    log = load_log("\n".join(lines))
    assert get_histories(log) == expected
    assert log.summary.notes[0].startswith("There is no header")


def test_headerless_release_date_is_not_used_as_the_time(load_log):
    content = "".join(f"{user},{item},199{item}-01-01\n" for user in range(5) for item in (5, 4))
    with pytest.raises(InputError, match="--time-column"):
        load_log(content, user_column="1", item_column="2")


@pytest.mark.parametrize(
    ("directory", "file_name", "error", "options"),
    [
        ("dates-with-weekday", "log.tsv", None, {}),
        ("dates-with-weekday", "log.tsv", None, {"user_column": "1", "item_column": "2"}),
        ("folder-of-parquet-parts", "log", None, {}),
        ("header-of-column-numbers", "log.csv", None, {}),
        ("history-beside-next-item", "log.csv", None, {}),
        ("history-repeated-on-every-row", "log.csv", None, {}),
        ("history-repeated-on-every-row", "log.csv", None, {"layout": "sequences", "skip_incomplete": True}),
        ("item-first-without-header", "log.csv", None, {}),
        ("item-first-without-header", "log.csv", None, {"user_column": "2", "item_column": "1", "time_column": "4"}),
        ("list-of-event-objects", "log.jsonl", None, {}),
        ("list-of-event-objects", "log.parquet", None, {}),
        ("one-odd-time-among-milliseconds", "log.inter", None, {}),
        ("python-dict-lines", "log.json", "Python literals, not JSON", None),
        ("time-second-without-header", "log.csv", None, {}),
        ("user-id-mostly-empty", "log.csv", "--user-column .* 'sessionId'$", {"user_column": "sessionId"}),
    ],
)
def test_field_input_gives_its_expected_histories(directory, file_name, error, options):
    path = get_shared_path(f"field-inputs/{directory}/{file_name}")
    if error:
        with pytest.raises(InputError, match=error):
            load_data(path)
    if options is not None:
        expected = json.loads(path.with_name("expected.json").read_text())["sequences"]
        assert get_histories(load_data(path, **options)) == expected
