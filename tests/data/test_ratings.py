import polars as pl
import pytest

from seqaudit.core.errors import InputError
from seqaudit.data.columns import RatingOptions
from seqaudit.data.reading import read_rows
from seqaudit.data.spec import DataSpec


@pytest.fixture
def read_rated_rows(save_log):
    def read_content(content, column=None, required=True, max_rows=100, **options):
        return read_rows(save_log(content), DataSpec(**options), RatingOptions(column, required), max_rows)

    return read_content


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("user,item,rating,ts\na,x,4.5,1700000002\na,y,1,1700000001\n", {}),
        ("User ID;Item ID;Stars;ts\na;x;4,5;1700000002\na;y;1;1700000001\n", {}),
        ("user,item,mark,rating,ts\na,x,4.5,2,1700000002\na,y,1,2,1700000001\n", {"column": "mark"}),
        ("\n1::7::4.5::1700000002\n1::8::1::1700000001\n", {}),
        ('\n{"user":1,"item":7,"overall":4.5,"ts":2}\n{"user":1,"item":8,"overall":1,"ts":1}\n', {}),
    ],
)
def test_ratings_and_row_numbers_stay_aligned_after_sorting(read_rated_rows, content, options):
    rows = read_rated_rows(content, **options)
    assert (rows.ratings.tolist(), rows.row_numbers.tolist()) == ([1, 4.5], [3, 2])
    assert rows.seconds[0] + 1 == rows.seconds[1]


def test_ratings_stay_aligned_after_filtering(read_rated_rows, small_blocks):
    lines = [f"u{user},i{item},{user + item / 10}" for user in range(1, 9) for item in range(user)]
    rows = read_rated_rows("\n".join(["user,item,rating", "u9,i1,", *lines]), k_core=3, skip_incomplete=True)
    assert 0 < len(rows.row_numbers) < len(lines)
    assert rows.ratings.tolist() == [float(lines[row_number - 3].split(",")[2]) for row_number in rows.row_numbers]


def test_rating_column_is_optional_unless_required(read_rated_rows):
    for content in ("user,item\na,x\n", "1 2 3 4\n2 3 4\n"):
        assert read_rated_rows(content, required=False).ratings is None
        with pytest.raises(InputError, match="no rating column"):
            read_rated_rows(content)


@pytest.mark.parametrize("rating", ["good", "inf", "-nan", "1e9", '"1,234"', "4/5", "", "NULL"])
def test_invalid_rating_is_rejected_with_its_line_number(read_rated_rows, rating):
    with pytest.raises(InputError, match="line 3: the rating"):
        read_rated_rows(f"user,item,rating\na,x,1\na,y,{rating}\n")


def test_parquet_ratings_are_validated(tmp_path):
    pl.DataFrame({"user": [1, 1], "item": [1, 2], "rating": [1.0, float("nan")]}).write_parquet(tmp_path / "log")
    with pytest.raises(InputError, match="row 2: the rating 'NaN'"):
        read_rows(tmp_path / "log", DataSpec(), RatingOptions(), 100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column": "mark"}, "'mark' is not among"),
        ({"column": "2"}, "must not be"),
        ({"max_rows": 1}, "limit of 1 rows"),
    ],
)
def test_invalid_column_or_excess_rows_are_rejected(read_rated_rows, options, message):
    with pytest.raises(InputError, match=message):
        read_rated_rows("user,item,rating\na,x,1\na,y,2\n", **options)
