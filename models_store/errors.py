"""The store's exception types, and the translation of library errors into them."""

import errno

from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError

from seqaudit.core.errors import InputError, SeqauditError

_FULL_DISK_CODES = {errno.ENOSPC, errno.EDQUOT}
_SQLITE_FULL, _POSTGRESQL_DISK_FULL = 13, "53100"


class NotFoundError(InputError):
    """The record or file does not exist."""


class ConflictError(InputError):
    """The record exists, but its state does not allow the operation."""


class QuotaExceededError(InputError):
    """The tenant's storage quota would be exceeded."""


class RateLimitError(SeqauditError):
    """The tenant exceeded a request or job limit, and may retry after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class UnavailableError(SeqauditError):
    """A service dependency is unavailable. The request is retryable."""


class DiskFullError(SeqauditError):
    def __init__(self, message: str = "the service's disk is full: delete models, datasets or jobs, or free space"):
        super().__init__(message)


def translate_error(error: Exception) -> Exception:
    """Map a full disk (anywhere in the exception chain) or a database outage to a store error; else return `error`."""
    cause: BaseException | None = error
    while cause is not None:
        if _is_full_disk(cause):
            return DiskFullError()
        cause = cause.__cause__ or cause.__context__
    is_disconnected = isinstance(error, DBAPIError) and error.connection_invalidated
    if is_disconnected or isinstance(error, OperationalError | InterfaceError):
        return UnavailableError("the database cannot be reached")
    return error


def _is_full_disk(error: BaseException) -> bool:
    return (
        getattr(error, "errno", None) in _FULL_DISK_CODES
        or getattr(error, "sqlite_errorcode", None) == _SQLITE_FULL
        or getattr(error, "sqlstate", None) == _POSTGRESQL_DISK_FULL
    )
