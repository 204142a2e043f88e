"""Formatting of numbers and untrusted text for messages and reports."""

import re

# Characters that are invalid in XML, line separators and bidirectional controls.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_controls(text: str) -> str:
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_score(value: float, sign: str = "") -> str:
    """Format with three decimals, or with two significant digits if 0 < abs(value) < 0.001."""
    return f"{value:{sign}.2g}" if 0 < abs(value) < 0.001 else f"{value:{sign}.3f}"


def format_signed(value: float) -> str:
    return format_score(value, "+")


def format_interval(bounds: tuple[float, float]) -> str:
    return f"{format_signed(bounds[0])} to {format_signed(bounds[1])}"


def format_percent(fraction: float) -> str:
    """Format as a percentage. Only exactly 0 gives 0%, and only exactly 1 gives 100%."""
    if 0 < fraction < 0.001:
        return "<0.1%"
    if 0.999 < fraction < 1:
        return ">99.9%"
    return f"{fraction:.1%}" if 0 < fraction < 0.1 or 0.99 < fraction < 1 else f"{fraction:.0%}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quote_value(text: object, limit: int = 60) -> str:
    """Return the repr of untrusted `text` for a message, truncated to `limit` characters."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "...")
