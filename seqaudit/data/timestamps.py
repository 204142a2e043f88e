"""Parsing of epoch numbers and formatted dates into epoch seconds. Timestamps without a time zone are UTC."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import polars as pl

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value
from seqaudit.data.spec import DateOrder

# Maps a value's index to an error message prefix, such as "line 12: ".
LocationFormatter = Callable[[int], str]

MIN_EPOCH_SECONDS = 1e8  # 1973; smaller numbers are probably counters
_UNIT_LIMITS = (1e11, 1e14, 1e17)  # upper bounds for seconds, milliseconds and microseconds; above: nanoseconds
_PLAUSIBLE_SECONDS = (3e8, 4.1e9)  # 1979 to 2099
_PLAUSIBLE_DATES = (datetime(1900, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC))
_COMPACT_FORMATS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_CLOCK_PATTERN = r"\d\d?:\d\d(?P<seconds>:\d\d(?P<fraction>\.\d+)?)?(?P<meridiem> ?[AaPp][Mm])?"
_DATE = re.compile(
    r"(?P<first>\d{1,4}|[A-Za-z]{3,9})(?P<separator1>[-/. ]|\. )(?P<second>\d\d?|[A-Za-z]{3,9})"
    r"(?P<separator2>[-/. ]|[,.] )(?P<third>\d{1,4})"
    rf"((?P<separator3>[Tt]|,? +){_CLOCK_PATTERN})?(?P<zone> ?(Z|z|UTC|GMT|[+-]\d\d(:?\d\d)?))?",
    re.ASCII,
)
_WEEKDAY_PATTERN = r"^(?i:mon|tue|wed|thu|fri|sat|sun)[A-Za-z]{0,6}[.,]* +"
# Rewrites that convert a date with a weekday to a form that _DATE matches.
_WEEKDAY_DATE_REWRITES = {
    _WEEKDAY_PATTERN: "",
    r" +": " ",  # ctime pads the day with a space
    r"^([A-Za-z]+ \d\d?) (\d\d?:\d\d.*) (\d{4})$": "$1 $3 $2",  # ctime and Twitter put the year last
    r"(?:GMT|UTC)([+-]\d\d:?\d\d)": "$1",  # JavaScript
    r"([+-]\d\d:?\d\d) \(.*\)$": "$1",  # the zone's name after its offset
}
# Distinguishes dates from other matches of _DATE: ids such as SKU-12-345, and lists such as "12 5 31".
_DATE_EVIDENCE = re.compile(
    r"^(19|20)\d\d[-/.]|^[0-3]?\d[-/.] ?[0-3]?\d[-/., ]+(19|20)?\d\d(?!\d)|^\d\d? \d\d?, \d{4}"
    r"|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec",
    re.IGNORECASE,
)
# A year and a time of day, in a format that may not be supported.
_DATE_LIKE = re.compile(r"(?=.{12,60}$)(?=.*(?<!\d)(19|20)\d\d(?!\d)).*\d:\d\d")
_RECENT_SECONDS = (8e8, 2.2e9)  # 1995 to 2039


@dataclass(frozen=True)
class Timestamps:
    seconds: np.ndarray
    sort_keys: np.ndarray  # same order as `seconds`, with the precision that float64 seconds lose


def parse_timestamp(value: str | float) -> float:
    """Return an epoch number or a date as epoch seconds, using the same rules as `parse_timestamps`."""
    text = str(value).strip().removesuffix(".0")
    if re.fullmatch(r"(19|20)\d\d", text):
        raise InputError(f"{text} could be a year or a number of seconds. Write {text}-01-01 for the year")
    try:
        return float(parse_timestamps(pl.Series([text]), None, lambda index: "").seconds[0])
    except InputError:
        raise InputError(
            f"{quote_value(value)} is not an epoch number or an unambiguous date such as 2024-01-31"
        ) from None


def parse_timestamps(values: pl.Series, date_order: DateOrder | None, format_location: LocationFormatter) -> Timestamps:
    """Parse non-null `values`. Raise InputError for the first invalid or ambiguous one."""
    if values.dtype in (pl.Date, pl.Datetime):
        return _convert_dates(values)
    if values.dtype.is_integer() or values.dtype == pl.Float64:
        return _convert_numbers(values.cast(pl.Int64 if values.dtype.is_integer() else pl.Float64), format_location)
    values = values.cast(pl.String)
    if re.match(_WEEKDAY_PATTERN, values[0]):
        dates = values
        for pattern, replacement in _WEEKDAY_DATE_REWRITES.items():
            dates = dates.str.replace_all(pattern, replacement)
        return _convert_dates(_parse_dates(dates, date_order, format_location))
    if _DATE.fullmatch(values[0]):
        return _convert_dates(_parse_dates(values, date_order, format_location))
    return _convert_numbers(_parse_numbers(values, format_location), format_location)


def are_timestamps(values: list[str]) -> bool:
    """Return True if most `values` are dates, or numbers large enough to be epoch timestamps."""
    return _is_majority([_is_date(value) or re.fullmatch(r"\d{8,19}(\.\d+)?", value) for value in values])


def are_dates(values: list[str]) -> bool:
    """Return True if most `values` are formatted dates, which, unlike numbers, cannot be ids."""
    return _is_majority([_is_date(value) for value in values])


def are_recent_times(values: list[str]) -> bool:
    """Return True if most `values` are epoch numbers in any unit, or dates such as 20240131, from 1995 to 2039."""
    return _is_majority([_is_recent_time(value) for value in values])


def _is_majority(conditions: list[object]) -> bool:
    return 2 * sum(map(bool, conditions)) > len(conditions)


def _is_date(value: str) -> bool:
    date = re.sub(_WEEKDAY_PATTERN, "", value)
    return bool((_DATE.fullmatch(date) and _DATE_EVIDENCE.search(date)) or _DATE_LIKE.match(value))


def _is_recent_time(value: str) -> bool:
    if re.fullmatch(r"(199|20[0-3])\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?", value):
        return True
    is_number = re.fullmatch(r"\d{9,19}(\.\d+)?", value, re.ASCII) is not None
    return is_number and any(_RECENT_SECONDS[0] <= float(value) / 1000**unit <= _RECENT_SECONDS[1] for unit in range(4))


def are_clock_times(values: list[str]) -> bool:
    return all(re.match(_CLOCK_PATTERN, value) for value in values)


def _require_all_parsed(parsed: pl.Series, values: pl.Series, format_location: LocationFormatter) -> pl.Series:
    """Return `parsed`, or raise InputError with the entry of `values` at its first null."""
    if not parsed.has_nulls():
        return parsed
    index = parsed.is_null().arg_true()[0]
    raise InputError(
        f"{format_location(index)}cannot parse the timestamp {quote_value(values[index])}. "
        "Write all timestamps as epoch numbers, or all as dates such as 2024-01-31 09:30:00"
    )


def _convert_dates(dates: pl.Series) -> Timestamps:
    return Timestamps(dates.dt.epoch("us").to_numpy() / 1e6, dates.to_physical().to_numpy())


def _parse_numbers(values: pl.Series, format_location: LocationFormatter) -> pl.Series:
    numbers = values.cast(pl.Int64, strict=False)
    if not numbers.has_nulls():
        return numbers
    numbers = values.cast(pl.Float64, strict=False)
    if numbers.has_nulls():
        text = pl.first()
        # 1,234 becomes null, because the comma could be a thousands separator or a decimal separator.
        normalized = (
            pl.when(text.str.contains(r"^\d{1,3}([,.'\s]\d{3}){2,}$"))
            .then(text.str.replace_all(r"\D", ""))
            .when(~text.str.contains(r"^\d{1,3},\d{3}$"))
            .then(text.str.replace(",", ".", literal=True))
        )
        numbers = values.to_frame().select(normalized).to_series().cast(pl.Float64, strict=False)
    elif values.str.contains(r"^\d(\.\d{1,5})?[Ee]\+?(0?9|1\d)$").all() and len(values) > 1:
        raise InputError(
            f"{format_location(0)}the timestamp {quote_value(values[0])} was rounded by a spreadsheet, "
            "which loses the order. Export the log again, or pass --file-order if its rows are oldest first"
        )
    return _require_all_parsed(numbers, values, format_location)


def _convert_numbers(values: pl.Series, format_location: LocationFormatter) -> Timestamps:
    numbers = values.to_numpy()
    if not (is_finite := np.isfinite(numbers)).all():
        _require_all_parsed(values.clone().scatter(np.flatnonzero(~is_finite), None), values, format_location)
    minimum, maximum = numbers.min(), numbers.max()
    digit_count = len(str(int(maximum)))
    if digit_count in _COMPACT_FORMATS and minimum >= 19 * 10 ** (digit_count - 2) and (numbers % 1 == 0).all():
        dates = _parse_with_format(values.cast(pl.Int64).cast(pl.String), _COMPACT_FORMATS[digit_count])
        if not dates.has_nulls():
            return _convert_dates(dates)

    units = np.searchsorted(_UNIT_LIMITS, [minimum, maximum], side="right")
    if units[0] == units[1]:
        return Timestamps(numbers / 1000.0 ** units[0], numbers)
    # Logs merged from several sources can mix units, so infer each value's unit from its magnitude.
    value_units = np.searchsorted(_UNIT_LIMITS, numbers, side="right").astype(np.int8)
    seconds = numbers / 1000.0**value_units
    is_outlier = (seconds < _PLAUSIBLE_SECONDS[0]) | (seconds > _PLAUSIBLE_SECONDS[1])
    unit_counts = np.bincount(value_units[~is_outlier], minlength=1)
    # A placeholder such as 0, or a time near or before 1970, has the unit of most other values.
    outlier_seconds = numbers[is_outlier] / 1000.0 ** unit_counts.argmax()
    is_invalid = (outlier_seconds >= _PLAUSIBLE_SECONDS[0]) | (2 * len(outlier_seconds) >= len(numbers))
    if is_invalid.any():
        index = int(np.flatnonzero(is_outlier)[is_invalid.argmax()])
        raise InputError(
            f"{format_location(index)}the timestamp {values[index]} is inconsistent with the others, which range "
            f"from {minimum} to {maximum}. Correct it, or remove its row"
        )
    seconds[is_outlier] = outlier_seconds
    return Timestamps(seconds, numbers if np.count_nonzero(unit_counts) == 1 else seconds)


def _parse_dates(values: pl.Series, date_order: DateOrder | None, format_location: LocationFormatter) -> pl.Series:
    dates = _parse_dates_in_order(values, date_order or "dmy", allow_short_years=date_order is not None)
    if date_order is None and len(ambiguous_indices := values.str.contains(r"^\d\d?[-/. ]+\d").arg_true()):
        alternative = _parse_dates_in_order(values, "mdy", allow_short_years=False)
        if alternative.null_count() < dates.null_count():
            dates, alternative = alternative, dates
        is_unresolved = (dates.is_null() if alternative.has_nulls() else dates != alternative).gather(ambiguous_indices)
        if is_unresolved.any():
            index = ambiguous_indices.filter(is_unresolved)[0]
            raise InputError(
                f"{format_location(index)}the order of day, month and year in {quote_value(values[index])} "
                "is ambiguous. Pass --date-order dmy, mdy or ymd, or write dates as 2024-01-31"
            )
    return _require_all_parsed(dates, values, format_location)


def _parse_dates_in_order(values: pl.Series, order: DateOrder, allow_short_years: bool) -> pl.Series:
    """Parse `values`, applying the first unparsed value's format to all unparsed ones until one matches no format."""
    dates = _parse_with_format(values, _infer_date_format(values[0], order, allow_short_years))
    attempted_index = None
    while len(unparsed_indices := dates.is_null().arg_true()) and unparsed_indices[0] != attempted_index:
        attempted_index = unparsed_indices[0]
        pattern = _infer_date_format(values[attempted_index], order, allow_short_years)
        dates = dates.scatter(unparsed_indices, _parse_with_format(values.gather(unparsed_indices), pattern))
    return dates


def _infer_date_format(value: str, order: DateOrder, allow_short_years: bool) -> str:
    """Return the strftime format inferred from `value`, or the ISO date format if it is not a date."""
    parts = _DATE.fullmatch(value)
    if parts is None:
        return "%Y-%m-%d"
    first, second, third = parts["first"], parts["second"], parts["third"]
    has_month_name = first.isalpha() or second.isalpha()
    if first.isalpha():
        order = "mdy"
    elif len(first) == 4:
        order = "ymd"
    elif has_month_name:
        order = "dmy"
    has_long_year = 4 in (len(first), len(third)) or not (allow_short_years or has_month_name)
    directives = {"d": "%d", "m": "%B" if has_month_name else "%m", "y": "%Y" if has_long_year else "%y"}
    pattern = (
        directives[order[0]] + parts["separator1"] + directives[order[1]] + parts["separator2"] + directives[order[2]]
    )
    if parts["separator3"]:
        pattern += parts["separator3"] + ("%I:%M" if parts["meridiem"] else "%H:%M")
        pattern += ":%S%.f" if parts["fraction"] else ":%S" if parts["seconds"] else ""
        pattern += parts["meridiem"][:-2] + "%p" if parts["meridiem"] else ""
    return pattern + re.sub(r"[+-].*", "%#z", parts["zone"] or "")


def _parse_with_format(values: pl.Series, pattern: str) -> pl.Series:
    dates = pl.first().str.to_datetime(pattern, time_unit="us", time_zone="UTC", strict=False, cache=False)
    # %Y parses the 24 of 1/2/24 as the year 24, so implausible dates become null.
    plausible = pl.when(pl.first().is_between(*_PLAUSIBLE_DATES)).then(pl.first())
    return values.to_frame().lazy().select(dates).select(plausible).collect().to_series()
