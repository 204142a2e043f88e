"""Stops work by a deadline, even inside a long call that reports no progress."""

import contextvars
import logging
import os
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Self

from workers.logging_config import log_failure

_log = logging.getLogger(__name__)
_POLL_INTERVAL = 0.2  # seconds
_EXIT_CODE = 70
_active_watchdogs: set["Watchdog"] = set()


class StopRequestedError(Exception):
    """A request to stop. The work has `grace` seconds to stop cooperatively."""

    def __init__(self, message: str, grace: float = 0.8) -> None:
        super().__init__(message)
        self.grace = grace


class LimitExceededError(StopRequestedError):
    """A stop request that fails the job, because it exceeded a resource limit."""


class Watchdog:
    """Polls `check` on a thread until the block exits. `raise_if_stopped` re-raises its StopRequestedError.

    If the grace period expires, `on_forced_exit` records the outcome and the process exits; the supervisor replaces it.
    """

    def __init__(self, check: Callable[[], None], on_forced_exit: Callable[[StopRequestedError], None]) -> None:
        self._check = check
        self._on_forced_exit = on_forced_exit
        self._stop_request: StopRequestedError | None = None
        self._deadline = float("inf")
        self._armed = True
        self._lock = threading.Lock()
        self._context = contextvars.copy_context()
        self._next_poll_time = float("inf")

    def __enter__(self) -> Self:
        self._next_poll_time = time.monotonic() + _POLL_INTERVAL
        _start_polling_thread()
        _active_watchdogs.add(self)
        return self

    def __exit__(self, *_error: object) -> None:
        self.disarm()
        _active_watchdogs.discard(self)

    def raise_if_stopped(self) -> None:
        if self._stop_request is not None:
            raise self._stop_request

    def disarm(self) -> None:
        """Disable the forced exit, so that storing the outcome is not interrupted."""
        with self._lock:
            self._armed = False

    def poll_if_due(self) -> float:
        """Run `check` if it is due, in the creator's context. Return the time.monotonic() at which it is due next."""
        if time.monotonic() >= self._next_poll_time:
            self._context.run(self._run_check)
            self._next_poll_time = time.monotonic() + _POLL_INTERVAL
        return self._next_poll_time

    def _run_check(self) -> None:
        try:
            self._check()
        except StopRequestedError as request:
            if time.monotonic() + request.grace < self._deadline:
                self._stop_request, self._deadline = request, time.monotonic() + request.grace
        except Exception as error:
            log_failure(_log, "The watchdog check failed", error)
        with self._lock:
            if self._armed and self._stop_request is not None and time.monotonic() >= self._deadline:
                self._force_exit(self._stop_request)

    def _force_exit(self, request: StopRequestedError) -> None:
        try:
            _log.warning("The grace period expired; exiting the worker: %s", request)
            self._on_forced_exit(request)
        finally:
            os._exit(_EXIT_CODE)


@cache
def _start_polling_thread() -> None:
    """Start the process's only polling thread. A thread per watchdog would add its startup time to every call."""

    def poll_forever() -> None:
        while True:
            idle_wake_time = time.monotonic() + _POLL_INTERVAL  # a watchdog that starts meanwhile is due after it
            wake_time = min([idle_wake_time, *(watchdog.poll_if_due() for watchdog in _active_watchdogs.copy())])
            time.sleep(max(0, wake_time - time.monotonic()))

    threading.Thread(target=poll_forever, daemon=True).start()
