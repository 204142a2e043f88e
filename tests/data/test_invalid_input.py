"""An ambiguous or corrupt file raises InputError with the cause, and the flag in the message resolves it."""

import gzip
import re

import polars as pl
import pytest

from seqaudit.api import load_data
from seqaudit.core.errors import InputError
from tests.data.test_formats import CSV, SERIALIZATIONS, encode_parquet

EXPECTED = {"1": ["4", "5"]}
HEADER = "user_id,item_id\n"

# (file content, error pattern, options that resolve the error, expected histories)
AMBIGUOUS_CASES = [
    ("1 4 5\n2 6 7\n", "more than one layout", {"layout": "sequences"}, {**EXPECTED, "2": ["6", "7"]}),
    ("1,5,9\n1,4,8\n", "more than one layout", {"user_column": "1", "item_column": "2", "time_column": "3"}, EXPECTED),
    ("ann,tea\nann,jam\n", "more than one layout", {"layout": "pairs"}, {"ann": ["tea", "jam"]}),
    ("1|4\n1|5\n", "cannot split the first row", {"separator": "|"}, EXPECTED),
    ("u1 4,5,6\nu2 7,8\n", "cannot split the first row", {"separator": " "}, {"u1": ["4", "5", "6"], "u2": ["7", "8"]}),
    ("Two words\n1 4\n1 5\n", "no user column", {"skip_lines": 1}, EXPECTED),
    ("what,user\n4,1\n5,1\n", "no item column .* 'what', 'user'", {"item_column": "What"}, EXPECTED),
    ("who,item\n1,4\n1,5\n", "no user column", {"user_column": "1"}, EXPECTED),
    ("user,sku,product_id\n1,4,0\n1,5,0\n", "is ambiguous: 'sku', 'product_id'", {"item_column": "sku"}, EXPECTED),
    ("user,item,seen\n1,5,2024-01-02\n1,4,2024-01-01\n", "may be defined by 'seen'", {"time_column": "seen"}, EXPECTED),
    ("user,item,position\n1,5,2\n1,4,1\n", "may be defined by 'position'", {"time_column": "position"}, EXPECTED),
    ("user,item,release_date\n1,4,1999\n1,5,1980\n", "may be defined by", {"file_order": True}, EXPECTED),
    ("user,item,date,click_ts\n1,5,1,2\n1,4,1,1\n", "'date', 'click_ts'", {"time_column": "click_ts"}, EXPECTED),
    ("user,item,date\n1,5,03/04/2024\n1,4,04/03/2024\n", "line 2: .*03/04/2024", {"date_order": "dmy"}, EXPECTED),
    ("user,item,date\n1,4,03/04/2024\n1,5,04/03/2024\n", "is ambiguous", {"date_order": "mdy"}, EXPECTED),
    ("user,item,date\n1,5,24/02/01\n1,4,23/03/02\n", "is ambiguous", {"date_order": "ymd"}, EXPECTED),
    ("user,item,ts\n1,4,1.7E+12\n1,5,1.7E+12\n", "rounded by a spreadsheet", {"file_order": True}, EXPECTED),
    (HEADER + "1,4\n\n1,\n1,5\n", "line 4: the item is missing", {"skip_incomplete": True}, EXPECTED),
    (HEADER + "1,4\n\\N,9\n1,5\n", "line 3: the user is missing", {"skip_incomplete": True}, EXPECTED),
    (HEADER + "1,NA\n", r"missing \('NA'\)", {"verbatim_ids": True}, {"1": ["NA"]}),
    (HEADER + "1,4\n1,4.0\n", "line 3: .*'4.0' was reformatted", {"verbatim_ids": True}, {"1": ["4", "4.0"]}),
    (HEADER + "1,1.2E+18\n", "reformatted", {"verbatim_ids": True}, {"1": ["1.2E+18"]}),
    (HEADER + '1,"1,014"\n1,7\n', "reformatted", {"verbatim_ids": True}, {"1": ["1,014", "7"]}),
    (HEADER + "1,tea jam\n", "may be a list", {"layout": "sequences"}, {"1": ["tea", "jam"]}),
    ("user,items\n1,4\n1,5\n", "line 3: the user '1' has a second list", {"layout": "sequences"}, EXPECTED),
    ('user,item,title\n1,4,"a\n1,5,b\n', "line 2 has a quote", {"literal_quotes": True}, EXPECTED),
    ('user,item,title\n1,4,"a\n1,5,7"\n', "quote on line 2 encloses", {"literal_quotes": True}, EXPECTED),
    ('user\titem\ttitle\n1\t4\t"a\n1\t5\tb\n', "quote on line 2 encloses", {"literal_quotes": True}, EXPECTED),
    ("1,1700000002,5\n1,1700000001,4\n", "field 2 looks like a time", {"time_column": "2"}, EXPECTED),
    (
        "1,2024-01-02,0.5,5\n1,2024-01-01,0.7,4\n",
        "field 2 looks like a time\\)$",
        {"user_column": "1", "item_column": "4", "time_column": "2"},
        EXPECTED,
    ),
    ("NA,9,1700000000\n1,4,1700000001\n1,5,1700000002\n", "line 1: the user is", {"skip_incomplete": True}, EXPECTED),
    ("0,1\n1,4\n1,5\n", "header of column numbers", {"skip_lines": 1}, EXPECTED),
    ("0,1\n1,4\n1,5\n", "header of column numbers", {"layout": "pairs"}, {"0": ["1"], **EXPECTED}),
    (",0,1\n0,1,4\n1,1,5\n", "counted from 1, including", {"user_column": "2", "item_column": "3"}, EXPECTED),
    ("session,user_id,item\n1,NA,4\n1,,5\n", "100% of .* complete: 'session'$", {"user_column": "session"}, EXPECTED),
    ("cookie_id,user_id,item\n1,-1,4\n1,-1,5\n", "merge all anonymous", {"user_column": "cookie_id"}, EXPECTED),
    ("user,history,label\n1,4,5\n", "follows the history", {"item_column": "label"}, EXPECTED),
    ("user,history,label\n1,4 5,7\n", "follows the history", {"item_column": "history"}, EXPECTED),
    ("user,history,item\n1,8 9,4\n1,8 9,5\n", "line 3: .* does not continue", {"layout": "table"}, EXPECTED),
]


@pytest.mark.parametrize(("content", "message", "options", "expected"), AMBIGUOUS_CASES)
def test_ambiguous_file_error_names_the_resolving_flag(read_histories, content, message, options, expected):
    with pytest.raises(InputError, match=f"^log: .*{message}") as error:
        read_histories(content)
    assert all("--" + option.replace("_", "-") in str(error.value) for option in options)
    assert read_histories(content, **options) == expected


INVALID_FILES = {
    "the file is empty": " \n",
    "no data rows": HEADER,
    "line 3 has 3 fields where 2": HEADER + "1,4\n1,Heat, the film\n",
    "line 2: cannot parse the timestamp 'soon'": "user,item,time\n1,4,soon\n",
    "line 3: cannot parse the timestamp '2024-02-30'": "user,item,time\n1,4,2024-02-28\n1,4,2024-02-30\n",
    "line 3: the timestamp 0 is inconsistent": "user,item,time\n1,4,1700000000000\n1,5,0\n",
    "line 2, '{\"user\": 1', is not valid": '{"user": 1, "item": 4}\n{"user": 1\n',
    "line 1, '[', is not valid JSON Lines": '[\n{"user": 1, "item": 4}\n]',
    "line 3: the item is missing": '{"user": 1, "item": 4}\n\n{"user": 1}\n',
    "holds objects, not item ids": '{"user": 1, "item": {"id": 4}}\n{"user": 1, "item": 5}',
    "the column 'events' holds objects": 'session,events\n1,"[{""aid"": 4, ""ts"": 1}]"\n',
    "Python literals, not JSON": "{u'username': u'ann', u'product_id': u'4', u'early': False}\n",
    "the lines are Python literals": "(1, 4)\n(1, 5)\n",
    "line 1: the item and time lists have different lengths": '{"user": 1, "items": [4, 5], "timestamps": [1]}',
    "the lists overlap": "user,history\n1,4\n1,4 5\n1,4 5 6\n",
    "joining them would repeat events": "user,history\n1,4 5 6\n1,5 6 7\n",
    "both hold lists": 'user,history,labels\n1,"[4, 5]","[6, 7]"\n',
    "line 2: the history has a missing id": "user,history,item\n1,4 NULL,5\n",
    "cannot be split into ids": "user,history,item\n1,Toy Story|Heat,The Wall\n",
    "may be the item that follows it": '{"user": 1, "history": [{"item_id": 4}], "next_item": 5}',
    "cannot parse the timestamp 'May 1": "user,item,time\n1,4,Sun May 1 21:23:31 PDT 2022\n",
    "line 4: the timestamp 253402300799 is": "user,item,ts\n1,4,1700000000\n1,5,1700000001\n1,6,253402300799",
    "longer than 1,000 characters": HEADER + "1," + "x" * 1001,
    "row 2: the item is missing": encode_parquet(pl.DataFrame({"user": [1, 1], "item": [4, None]})),
    "was reformatted as a number": encode_parquet(pl.DataFrame({"user": [1], "item": [2.0**60]})),
    "gzip stream is corrupt": SERIALIZATIONS["gzip"][:-10],
    "corrupt or truncated": SERIALIZATIONS["parquet"][:-10],
    "a zip archive": b"PK\x03\x04 and so on",
    "the file is not text": bytes(range(256)) * 4,
    "times its size": gzip.compress((HEADER + "1,4\n" * 4_000_000).encode()),
    "a line is longer than the limit": HEADER + "1" * 5_000_000,
    "limit of 2,000 columns": "user,item" + ",x" * 2000 + "\n1,4\n",
    "most lines have fewer than 1002 fields": "user,item" + ",x" * 1000 + "\n" + "1,4\n" * 10_000,
    "rows per byte": encode_parquet(pl.select(user=pl.repeat(1, 3_000_000), item=1)),
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_file_error_names_the_cause(load_log, tmp_path, message):
    with pytest.raises(InputError, match=f"^log: .*{re.escape(message)}") as error:
        load_log(INVALID_FILES[message])
    assert str(tmp_path) not in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"item_column": "sku"}, "--item-column 'sku' is not among the columns 'user_id'"),
        ({"item_column": "1"}, "must be different columns"),
        ({"encoding": "klingon"}, "not a known text encoding"),
        ({"separator": "ab"}, "separator"),
        ({"time_column": "3", "file_order": True}, "not both"),
        ({"k_core": 3}, "leaves no interactions"),
    ],
)
def test_invalid_option_is_rejected(load_log, options, message):
    with pytest.raises(InputError, match=message):
        load_log(CSV, **options)


@pytest.mark.usefixtures("small_blocks")
def test_line_numbers_count_blank_lines_and_quoted_newlines(load_log):
    with pytest.raises(InputError, match="line 303: the item is missing"):
        load_log("Title\nuser,item,note\n" + '1,4,"a\nb"\n\n' * 100 + "1,,c\n")


def test_file_over_the_row_limit_is_rejected(load_log, monkeypatch):
    monkeypatch.setattr("seqaudit.data.table.MAX_ROWS", 4)
    with pytest.raises(InputError, match="limit of 4 rows"):
        load_log(CSV)


def test_missing_file_and_empty_directory_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"^absent\.csv: No such file"):
        load_data(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="has no Parquet files"):
        load_data(tmp_path)
