"""Every serialization of a log produces the same histories."""

import csv
import gzip
import hashlib
import io
import json
import random
from datetime import UTC, datetime

import polars as pl
import pytest

from seqaudit.api import load_data
from seqaudit.data.formats import open_table, read_text_columns, select_text_columns
from seqaudit.data.spec import DataSpec
from tests.data.conftest import get_histories
from tests.shared import get_shared_path

INT64_MAX_ID = "9223372036854775807"
ROWS = [
    ("1", "007", 1700000300),
    ("2", INT64_MAX_ID, 1700000100),
    ("1", "7", 1700000100),
    ("2", "9223372036854775806", 1700000100),
    ("1", "8", 1700000200),
]
EXPECTED = {"1": ["7", "8", "007"], "2": [INT64_MAX_ID, "9223372036854775806"]}


def format_rows(template):
    return "".join(template.format(*row) + "\n" for row in ROWS)


def encode_parquet(frame):
    buffer = io.BytesIO()
    frame.write_parquet(buffer)
    return buffer.getvalue()


BODY = format_rows("{},{},{}")
CSV = "user_id,item_id,timestamp\n" + BODY
JSONL = format_rows('{{"user_id": {}, "item_id": "{}", "timestamp": {}}}')
FRAME = pl.DataFrame(ROWS, schema=["user_id", "item_id", "timestamp"], orient="row")
HEADER_WITH_TITLE = "user_id,item_id,timestamp,title\n"

SERIALIZATIONS = {
    "csv": CSV,
    "semicolons": CSV.replace(",", ";"),
    "tabs": CSV.replace(",", "\t"),
    "pipes": CSV.replace(",", "|"),
    "aligned": CSV.replace(",", "   "),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "no final newline": CSV.rstrip(),
    "bom": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "cp1252 titles": (HEADER_WITH_TITLE + format_rows("{},{},{},Café")).encode("cp1252"),
    "gzip": gzip.compress(CSV.encode()),
    "blank rows": "\n" + CSV.replace("\n", "\n\n  \n,,\n"),
    "title": "Export of user item events\nMade by,Jo,2024\n\n" + CSV,
    "sep line": "sep=;\n" + CSV.replace(",", ";"),
    "spaces": CSV.replace(",", " , "),
    "spaced names": "User ID,ITEM-ID,Time Stamp\n" + BODY,
    "alias names": "visitorid,productId,event_time\n" + BODY,
    "quoted": '"user_id","item_id","timestamp"\n' + format_rows('"{}","{}","{}"'),
    "space before quotes": '"user_id", "item_id", "timestamp"\n' + format_rows('"{}", "{}", "{}"'),
    "trailing separator": "user_id,item_id,timestamp\n" + format_rows("{},{},{},"),
    "pandas index": ",user_id,item_id,timestamp\n" + format_rows("0,{},{},{}"),
    "reordered": "timestamp,session_id,item_id,user_id\n" + format_rows("{2},s,{1},{0}"),
    "line breaks in text": HEADER_WITH_TITLE + format_rows('{},{},{},"a, b\nc ""d"""'),
    "inch marks": HEADER_WITH_TITLE + format_rows('{},{},{},12" single'),
    "unquoted tsv": (HEADER_WITH_TITLE + format_rows('{},{},{},"Heroes" live')).replace(",", "\t"),
    "concatenated exports": CSV.replace("\n1,7,", "\n\ufeffuser_id,item_id,timestamp\n1,7,"),
    "users as floats": "user_id,item_id,timestamp\n" + format_rows("{}.0,{},{}.0"),
    "recbole": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n" + format_rows("{}\t{}\t4\t{}"),
    "ratings.dat": format_rows("{}::{}::5::{}"),
    "u.data": format_rows("{}\t{}\t3\t{}"),
    "headerless with a title": "My export\n# from the shop, today\n" + format_rows("{},{},4.5,{}"),
    "headerless times": BODY,
    "column numbers": "0,1,2\n" + BODY,
    "column numbers from 1": "1,2,3,4\n" + format_rows("{},{},5,{}"),
    "json objects": format_rows('{{"user": {{"id": {}}}, "data": {{"sku": "{}", "ts": {}}}}}'),
    "json lines": JSONL,
    "json with a comment and nan": "// export\n\n" + JSONL.replace("}", ', "rating": NaN}'),
    "json gzip": gzip.compress(JSONL.encode()),
    "parquet": encode_parquet(FRAME),
    "parquet names like regexes": encode_parquet(
        FRAME.hstack(pl.DataFrame({"^a$": [{"^b$": 1}] * len(ROWS)})),
    ),
    "parquet types": encode_parquet(
        FRAME.with_columns(
            pl.col("user_id").cast(pl.Int64),
            pl.col("item_id").cast(pl.Categorical),
            pl.from_epoch("timestamp").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo"),
        )
    ),
}


@pytest.mark.parametrize("serialization", SERIALIZATIONS)
def test_every_serialization_produces_the_same_histories(load_log, serialization):
    data = load_log(SERIALIZATIONS[serialization])
    assert get_histories(data) == EXPECTED
    assert (data.users, data.items[:3]) == (["1", "2"], ["007", INT64_MAX_ID, "7"])
    assert data.last_times.tolist() == [1700000300, 1700000100]


SEQUENCES = {
    "spaces": "u1 7 8 007\nu2 5 6\n",
    "ragged spaces": " u1  7 8 007 \n\nu2 5 6",
    "padded by a spreadsheet": "u1,7,8,007\nu2,5,6,\n",
    "quoted": '"u1","7","8","007"\n"u2","5","6"\n',
    "tab then commas": "u1\t7,8,007\nu2\t5,6\n",
    "pairs": "u1 7\nu2 5\nu1 8\nu1 007\nu2 6\n",
    "table without times": "user,item,rating\nu1,7,1\nu2,5,1\nu1,8,1\nu1,007,1\nu2,6,1\n",
    "lists from pandas": "user_id,item_id\nu1,\"['7', '8', '007']\"\nu2,\"['5', '6']\"\n",
    "column of histories": "user_id,items\nu1,7 8 007\nu2,5 6\n",
    "json lists": '{"user": "u1", "items": [7, 8, "007"]}\n{"user": "u2", "items": [5, 6]}\n',
    "parquet lists": encode_parquet(pl.DataFrame({"user": ["u1", "u2"], "item": [["7", "8", "007"], ["5", "6"]]})),
}


@pytest.mark.parametrize("serialization", SEQUENCES)
def test_logs_without_times_keep_file_order(load_log, serialization):
    data = load_log(SEQUENCES[serialization])
    assert get_histories(data) == {"u1": ["7", "8", "007"], "u2": ["5", "6"]}
    assert data.last_times is None


def test_ids_in_a_legacy_encoding_are_decoded_and_the_encoding_is_reported(load_log):
    items = ["зелёный чай", "чёрный кофе", "свежее молоко"]
    data = load_log(("user,item\n" + "".join(f"1,{item}\n" for item in items)).encode("cp1251"))
    assert data.items == items
    assert "decoded as Windows-1251" in data.summary.notes[0]


def test_the_encoding_option_overrides_detection(read_histories):
    assert read_histories("user,item\n1,é\n".encode("cp1252"), encoding="cp1251") == {"1": ["й"]}


def test_utf8_may_follow_an_ascii_sample(save_log):
    path = save_log("user,item\n1,a\n1,é\n")
    with open_table(path, DataSpec(), lambda names: "user" in names, encoding_sample_bytes=14) as table:
        assert select_text_columns(table, {"item": 1})["item"].to_list() == ["a", "é"]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("seed", range(5))
def test_lenient_quoting_matches_the_csv_module(save_log, seed, separator):
    choose_value = random.Random(seed).choice
    fields = ["a", '12" single', 'a "b"', '"a,b;c"', ' "a,b;c"', '"a""b"', '"two\nlines"']
    endings = ["", "", separator, separator * 3, f'{separator} {separator}""']
    rows = [
        separator.join([str(index), choose_value(fields), choose_value(fields)]) + choose_value(endings)
        for index in range(60)
    ]
    content = "\n".join([separator.join(["user", "item", "title"]), *rows])
    expected = csv.reader(io.StringIO(content), delimiter=separator, skipinitialspace=True)
    with open_table(save_log(content), DataSpec(), lambda names: "user" in names) as table:
        actual = select_text_columns(table, {"user": 0, "item": 1, "title": 2})
    assert actual.rows() == [tuple(row[:3]) for row in expected][1:]


def test_json_non_finite_numbers_are_null_only_outside_strings(read_histories):
    items = ['a "NaN", b', "-Infinity\\", "N"]
    rows = [{"user": -1, "item": item, "a": float("nan"), "b": float("-inf"), "c": float("inf")} for item in items]
    assert read_histories("\n".join(map(json.dumps, rows))) == {"-1": items}


def test_json_numbers_keep_every_digit(read_histories):
    assert read_histories(f'{{"user": {2**64 + 1}, "item": {INT64_MAX_ID}}}') == {str(2**64 + 1): [INT64_MAX_ID]}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("late_id", ["7", "007", "u7", -7, 2**40, 2**64])
def test_json_integer_column_can_change_type_in_later_blocks(read_histories, late_id):
    rows = [{"user": 7, "item": index, "ts": index} for index in range(30)]
    rows += [{"user": late_id, "item": late_id, "ts": 8.5}, {"user": 7, "item": 3, "ts": "-1"}]
    expected = {}
    for row in sorted(rows, key=lambda row: float(row["ts"])):
        expected.setdefault(str(row["user"]), []).append(str(row["item"]))
    assert read_histories("\n".join(map(json.dumps, rows))) == expected


@pytest.mark.parametrize("dtype", [pl.Int8, pl.UInt8, pl.Int32, pl.UInt64, pl.Int128])
def test_parquet_ids_support_every_integer_dtype(read_histories, dtype):
    max_id = pl.select(dtype.max()).item()
    frame = pl.DataFrame({"user": [5, 0, 5], "item": [max_id, 1, 0]}, schema={"user": dtype, "item": dtype})
    assert read_histories(encode_parquet(frame)) == {"5": [str(max_id), "0"], "0": ["1"]}


@pytest.mark.parametrize(
    "content",
    [
        '{"user": 1, "items": [4, 5, 6], "timestamps": [3, 1, 2]}',
        'user_id,sequence_item_ids,sequence_timestamps\n1,"4,5,6","978300763,978300761,978300762"',
    ],
)
def test_item_list_is_sorted_by_timestamp_list(read_histories, content):
    assert read_histories(content) == {"1": ["5", "6", "4"]}


def test_titles_as_ids_are_not_lists(read_histories):
    assert read_histories("user,item\n1,Toy Story 2\n1,Heat\n") == {"1": ["Toy Story 2", "Heat"]}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("file_format", ["csv", "jsonl"])
@pytest.mark.parametrize("seed", range(4))
def test_blockwise_reading_matches_a_stable_sort(read_histories, seed, file_format):
    choose_value = random.Random(seed).choice
    notes = ["", "plain", 'a "b"', "two\nlines", "x,\n\ny"]
    rows = [
        {
            "user": f"u{choose_value(range(9))}",
            "item": str(index),
            "ts": choose_value(range(9)),
            "note": choose_value(notes),
        }
        for index in range(120)
    ]
    text = io.StringIO()
    if file_format == "csv":
        csv.writer(text).writerows([rows[0].keys(), *(row.values() for row in rows)])
    else:
        text.writelines(json.dumps(row) + "\n" for row in rows)
    expected = {}
    for row in sorted(rows, key=lambda row: row["ts"]):
        expected.setdefault(row["user"], []).append(row["item"])
    assert read_histories(text.getvalue(), tie_order="oldest_first") == expected


def test_summary_reports_counts_columns_and_notes(load_log):
    content = "Export\n" + CSV + "3,,1700000000\n"
    assert load_log(content, skip_incomplete=True).summary.model_dump() == {
        "name": "log",
        "sha256": hashlib.sha256(content.encode()).hexdigest(),
        "layout": "table",
        "users": 2,
        "items": 5,
        "interactions": 5,
        "columns": {"user": "user_id", "item": "item_id", "time": "timestamp"},
        "notes": [
            "Lines ignored above the table: 1.",
            "Incomplete rows dropped: 1.",
            "Users whose last two times are equal, so that file order decides: 1.",
        ],
    }


def test_path_is_not_expanded_as_a_glob(save_log):
    assert get_histories(load_data(save_log(SERIALIZATIONS["parquet"], "log [1]*.parquet"))) == EXPECTED


@pytest.mark.parametrize("serialization", ["csv", "spaces", "blank rows", "json lines", "parquet"])
def test_text_columns_keep_file_order(save_log, serialization):
    assert read_text_columns(save_log(SERIALIZATIONS[serialization])).equals(FRAME.cast(pl.String))


@pytest.mark.parametrize(
    ("name", "layout", "counts", "first_items"),
    [
        ("beauty.txt", "sequences", (22363, 12101, 198502), ["1", "2", "3"]),
        ("ml-1m.txt", "sequences", (6040, 3416, 999611), ["3186", "1721", "1022"]),
        ("beauty-large.txt", "pairs", (40226, 54542, 353962), ["1", "2", "3"]),
        ("ml-100k.inter", "table", (943, 1682, 100000), ["242", "286", "269"]),
    ],
)
def test_published_logs_have_expected_layout_and_counts(name, layout, counts, first_items):
    data = load_data(get_shared_path(f"data/{name}"))
    summary = data.summary
    assert (summary.layout, (summary.users, summary.items, summary.interactions)) == (layout, counts)
    assert [data.items[code] for code in data.codes[:3]] == first_items


def test_movielens_5_core_has_its_published_size():
    data = load_data(get_shared_path("data/ml-100k.inter"), k_core=5)
    assert (len(data.users), len(data.items), len(data.codes)) == (943, 1349, 99287)
    assert datetime.fromtimestamp(data.last_times.max(), UTC).year == 1998
