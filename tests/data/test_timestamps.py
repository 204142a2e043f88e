from datetime import UTC, datetime

import pytest

from seqaudit.core.errors import InputError
from seqaudit.data.reading import read_log
from seqaudit.data.spec import DataSpec
from seqaudit.data.timestamps import parse_timestamp
from workers.parsed_logs import read_parsed, write_parsed

TIMESTAMP = datetime(2024, 1, 31, 21, 30, tzinfo=UTC).timestamp()
MIDNIGHT = datetime(2024, 1, 31, tzinfo=UTC).timestamp()
TIMESTAMP_FORMATS = {
    **dict.fromkeys(
        [
            "1706736600",
            "1706736600.0",
            "1706736600,0",
            "1,706,736,600",
            "1.7067366E+09",
            "1706736600000",
            "1706736600000000",
            "1706736600000000000",
            "20240131213000",
            "2024-01-31T21:30:00Z",
            "2024-01-31 21:30",
            "2024-01-31 21:30:00.000000 UTC",
            "2024-01-31 22:30:00+01",
            "2024-02-01T03:00:00+05:30",
            "2024-01-31 16:30:00.000 -0500",
            "2024/01/31 21:30:00",
            "31.01.2024 21:30",
            "1/31/2024 9:30:00 PM",
            "31 Jan 2024 21:30",
            "January 31, 2024, 9:30 pm",
            "Wed Jan 31 21:30:00 +0000 2024",
            "Wed Jan 31 13:30:00 -0800 2024",
            "Wed Jan 31 21:30:00 2024",
            "Wed Jan 31 21:30:00 UTC 2024",
            "Thu Feb  1 06:30:00 +0900 2024",
            "Wed, 31 Jan 2024 21:30:00 GMT",
            "Wed Jan 31 2024 22:30:00 GMT+0100 (Central European Standard Time)",
            "Wednesday, January 31, 2024 9:30 PM",
        ],
        TIMESTAMP,
    ),
    **dict.fromkeys(["2024-01-31", "20240131", "31-Jan-24", "31/01/2024"], MIDNIGHT),
}


def make_log(*times):
    return "user;item;time\n" + "".join(f"u;{item};{time}\n" for item, time in enumerate(times))


@pytest.mark.parametrize("text", TIMESTAMP_FORMATS)
def test_log_and_option_parse_a_timestamp_identically(load_log, text):
    assert load_log(make_log(text)).last_times.tolist() == [TIMESTAMP_FORMATS[text]]
    assert parse_timestamp(text) == TIMESTAMP_FORMATS[text]


def test_parse_timestamp_accepts_numbers():
    assert parse_timestamp(TIMESTAMP) == parse_timestamp(TIMESTAMP * 1000) == TIMESTAMP
    assert parse_timestamp(20240131.0) == MIDNIGHT


@pytest.mark.parametrize("value", ["", "soon", "03/04/2024", "2024", 2024.0, "nan", "1,234", "2024-13-01"])
def test_parse_timestamp_rejects_invalid_and_ambiguous_values(value):
    with pytest.raises(InputError, match=r"such as 2024-01-31|for the year"):
        parse_timestamp(value)


@pytest.mark.parametrize(
    "ascending_times",
    [
        ["9", "10", "100"],
        ["-315000000000", "1700000000000", "1700000000001"],
        ["0", "1700000000000000001", "1700000000000000002"],
        ["86400000", "1700000000000", "1700000000001"],
        ["45392,5", "45392,75", "45393"],
        ["1700000000000000001", "1700000000000000002", "1700000000000000003"],
        ["1700000000000", "1700000001", "1700000002000000"],
        ["2024-01-31T12:00:00+09:00", "2024-01-31T04:00:00.5Z", "2024-02-01"],
        ["04/03/2024", "03/04/2024", "13/04/2024"],
        ["03/04/2024", "04/03/2024", "04/13/2024"],
        ["1/31/2024 12:05 AM", "1/31/2024 11:00 AM", "1/31/2024 1:00 PM"],
    ],
)
def test_timestamps_sort_chronologically(read_histories, ascending_times):
    assert read_histories(make_log(*reversed(ascending_times))) == {"u": ["2", "1", "0"]}


def test_mixed_date_orders_are_rejected(read_histories):
    with pytest.raises(InputError, match="--date-order"):
        read_histories(make_log("13/04/2024", "04/13/2024"))


def test_date_and_time_columns_are_joined(read_histories):
    rows = "u,c,2024-02-01,01:00\nu,b,2024-01-31,21:30\nu,a,2024-01-31,9:30\n"
    assert read_histories("user,item,Date,Time\n" + rows) == {"u": ["a", "b", "c"]}
    assert read_histories("user,item,tag,uhr\n" + rows, time_column="tag+uhr") == {"u": ["a", "b", "c"]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("user,item,time\nu,b,1700000300\nv,a,1700000200\nu,a,1700000100\n", [1700000100, 1700000300, 1700000200]),
        ("user,item\nu,b\nv,a\nu,a\n", None),
    ],
)
def test_event_times_align_with_codes_in_memory_and_in_stored_arrays(tmp_path, text, expected):
    (tmp_path / "log.csv").write_text(text)
    log = read_log(tmp_path / "log.csv", DataSpec())
    write_parsed(log, tmp_path / "log.npz")
    for times in (log.times, read_parsed(tmp_path / "log.npz").times):
        assert (None if times is None else times.tolist()) == expected
