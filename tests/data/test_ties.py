"""The order of events with equal timestamps is inferred from the file's sort direction, or set by `tie_order`."""

import json
import random
from datetime import UTC, datetime

import pytest

from seqaudit.core.errors import InputError

SECONDS_PER_DAY = 86_400
FIRST_MIDNIGHT = 1_704_067_200
# User, item and day, oldest first. Each user has three events per day.
EVENTS = [(f"u{user}", f"i{step}", user + step // 3) for user in range(8) for step in range(12)]
EXPECTED = {f"u{user}": [f"i{step}" for step in range(12)] for user in range(8)}
TIME_FORMATS = {
    "iso": lambda day: datetime.fromtimestamp(FIRST_MIDNIGHT + day * SECONDS_PER_DAY, UTC).date(),
    "compact": lambda day: 20240101 + day,
    "epoch": lambda day: FIRST_MIDNIGHT + day * SECONDS_PER_DAY,
    "local midnight in milliseconds": lambda day: (
        1000 * (FIRST_MIDNIGHT + day * SECONDS_PER_DAY - 3600 * (1 + (day > 5)))
    ),
    "serial": lambda day: 45_292 + day,
    "days since 1970": lambda day: 19_700 + day,
    "day number": lambda day: day,
}


def format_log(events, format_time=TIME_FORMATS["iso"]):
    return "user,item,date\n" + "".join(f"{user},{item},{format_time(day)}\n" for user, item, day in events)


def format_precise_time(day):
    return FIRST_MIDNIGHT + day * 1234


def shuffle_days(events):
    """Shuffle each user's days, and keep the order within a day."""
    return sorted(events, key=lambda event: random.Random(f"{event[0]} {event[2]}").random())


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("format_time", [*TIME_FORMATS.values(), format_precise_time])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("sort_column", [0, 2])
def test_sorted_log_produces_the_same_histories_in_either_direction(read_histories, sort_column, step, format_time):
    events = sorted(EVENTS, key=lambda event: event[sort_column])[::step]
    assert read_histories(format_log(events, format_time)) == EXPECTED


def test_direction_is_inferred_despite_one_out_of_order_row(read_histories):
    events = [("u0", "first", 0), *((user, item, day + 1) for user, item, day in reversed(EVENTS))]
    assert read_histories(format_log(events)) == EXPECTED | {"u0": ["first", *EXPECTED["u0"]]}


@pytest.mark.parametrize("time_format", TIME_FORMATS)
@pytest.mark.parametrize(("step", "tie_order"), [(1, "oldest_first"), (-1, "newest_first")])
def test_an_unsorted_day_only_log_requires_tie_order(read_histories, step, tie_order, time_format):
    content = format_log(shuffle_days(EVENTS)[::step], TIME_FORMATS[time_format])
    with pytest.raises(InputError, match=r"equal for 8 of 8 users.*--tie-order"):
        read_histories(content)
    assert read_histories(content, tie_order=tie_order) == EXPECTED


def test_an_unsorted_log_with_precise_times_keeps_file_order(read_histories):
    assert read_histories(format_log(shuffle_days(EVENTS), format_precise_time)) == EXPECTED


def test_an_unsorted_day_only_log_without_ties_requires_no_flag(read_histories):
    events = [(user, item, day) for user, item, day in shuffle_days(EVENTS) if int(item[1:]) % 3 == 0]
    assert read_histories(format_log(events)) == {user: items[::3] for user, items in EXPECTED.items()}


def test_concatenated_newest_first_exports_require_tie_order(read_histories):
    events = [event for is_late in (False, True) for event in reversed(EVENTS) if (event[2] > 5) == is_late]
    with pytest.raises(InputError, match="--tie-order"):
        read_histories(format_log(events, format_precise_time))


def test_direction_is_inferred_across_users_with_one_timestamp_each(read_histories):
    events = [(user, item, int(user[1:])) for user, item, _ in EVENTS]
    assert read_histories(format_log(events)) == read_histories(format_log(events[::-1])) == EXPECTED
    with pytest.raises(InputError, match="--tie-order"):
        read_histories(format_log(shuffle_days(events)))


def test_tie_order_overrides_the_direction(read_histories):
    events = sorted(EVENTS, key=lambda event: -event[2])
    assert read_histories(format_log(events), tie_order="oldest_first") == EXPECTED


def test_tie_order_applies_to_a_log_without_times(read_histories):
    assert read_histories("user,item\nu,c\nv,e\nu,b\nv,d\n", tie_order="newest_first") == {
        "u": ["b", "c"],
        "v": ["d", "e"],
    }


def test_lists_are_reversed_only_if_their_items_have_times(read_histories):
    assert read_histories('{"user": 1, "items": [6, 5, 4], "timestamps": [2, 2, 1]}') == {"1": ["4", "5", "6"]}
    assert read_histories('{"user": 1, "items": [4, 5, 6], "timestamp": 2}') == {"1": ["4", "5", "6"]}
    rows = [{"user": 1, "items": items, "timestamp": time} for items, time in [([5, 6], 2), ([3, 4], 2), ([1, 2], 1)]]
    assert read_histories("\n".join(map(json.dumps, rows)), layout="sequences") == {"1": list("123456")}
