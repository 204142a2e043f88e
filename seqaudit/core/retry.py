"""Retries of HTTP requests that fail with a transient error."""

import time
from collections.abc import Callable

import httpx

from seqaudit.core.errors import SeqauditError

RETRY_DELAYS = (0.5, 1, 2, 4, 8)
_MAX_DELAY_SECONDS = 60  # caps the Retry-After header
_TRANSIENT_STATUSES = {408, 429, 502, 503, 504}


class RetryableError(SeqauditError):
    """The same request may succeed later."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def get_retryable_error(response: httpx.Response, message: str) -> RetryableError | None:
    """Return a RetryableError if the status of `response` is transient, else None."""
    if response.status_code not in _TRANSIENT_STATUSES:
        return None
    retry_after = response.headers.get("retry-after", "")
    return RetryableError(message, min(int(retry_after), _MAX_DELAY_SECONDS) if retry_after.isdecimal() else 0)


def call_with_retries[T](attempt: Callable[[], T]) -> T:
    """Call `attempt`, retrying a RetryableError after each of RETRY_DELAYS. `attempt` must be idempotent."""
    for seconds in RETRY_DELAYS:
        try:
            return attempt()
        except RetryableError as error:
            time.sleep(max(seconds, error.retry_after))
    return attempt()
