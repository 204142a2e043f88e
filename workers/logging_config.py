"""JSON Lines logging to stderr. Records contain ids, and never API keys, histories or file names."""

import logging
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pythonjsonlogger.json import JsonFormatter
from redis import RedisError

from models_store.errors import DiskFullError, UnavailableError, translate_error

_FIRST_PARTY_PACKAGES = ("app", "workers", "models_store", "seqaudit")
_context: ContextVar[Mapping[str, str | None]] = ContextVar("log context")


class _Formatter(JsonFormatter):
    def add_fields(self, log_data: dict[str, Any], record: logging.LogRecord, message_dict: dict[str, Any]) -> None:
        super().add_fields(log_data, record, message_dict)
        log_data.update({name: value for name, value in _context.get({}).items() if value is not None})

    def formatException(self, ei: Any) -> str:
        """Format exception types and frames but not messages, because a library's message may quote user data."""
        lines, error, visited_ids = [], ei[1], set()
        while error is not None and id(error) not in visited_ids:
            visited_ids.add(id(error))
            lines += [f"{type(error).__name__}\n", *traceback.format_tb(error.__traceback__)]
            error = error.__cause__ or error.__context__
        return "".join(lines)


def start_logging(level: str) -> None:
    handler = logging.StreamHandler()
    field_renames = {"levelname": "level", "name": "logger", "process": "pid", "exc_info": "traceback"}
    fields = ["levelname", "name", "process", "message"]
    handler.setFormatter(_Formatter(fields, timestamp="time", rename_fields=field_renames))
    # Third-party loggers stay at WARNING: at lower levels they log queries, headers and bodies.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for package in _FIRST_PARTY_PACKAGES:
        logging.getLogger(package).setLevel(level.upper())


def log_failure(log: logging.Logger, message: str, error: Exception) -> None:
    """Log `error`. Outages recur on every retry, so they are logged as warnings with a cause and no traceback."""
    if isinstance(cause := translate_error(error), UnavailableError | DiskFullError):
        log.warning("%s: %s", message, cause)
    elif isinstance(error, RedisError):
        log.warning("%s: the broker cannot be reached (%s)", message, type(error).__name__)
    else:
        log.error(message, exc_info=error)


@contextmanager
def bind_log_context(**ids: str | None) -> Iterator[None]:
    """Add `ids` to every record logged within the block."""
    token = _context.set({**_context.get({}), **ids})
    try:
        yield
    finally:
        _context.reset(token)


def get_request_id() -> str | None:
    return _context.get({}).get("request_id")
