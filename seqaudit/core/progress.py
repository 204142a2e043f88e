"""The callback through which an operation reports progress and is cancelled."""

import time
from collections.abc import Callable

# Called often, with (stage, done, total). An exception raised in it cancels the operation.
Progress = Callable[[str, int, int], None]

_MIN_OBSERVED_SECONDS = 2


def ignore_progress(stage: str, done: int, total: int) -> None:
    """The no-op Progress callback."""


def prefix_progress(progress: Progress, stage: str) -> Progress:
    """Return a callback that forwards to `progress`, with `stage` prefixed to each stage name."""
    return lambda substage, done, total: progress(f"{stage}: {substage}", done, total)


class EtaEstimator:
    """Called with each progress report, it returns the stage's remaining seconds at its mean rate so far.

    It returns None until the stage has advanced over _MIN_OBSERVED_SECONDS.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._stage: tuple[str, int] | None = None
        self._first = self._latest = (0.0, 0)  # (time, done)

    def __call__(self, stage: str, done: int, total: int) -> float | None:
        now = self._clock()
        if (stage, total) != self._stage or done < self._latest[1]:
            self._stage, self._first, self._latest = (stage, total), (now, done), (now, done)
        elif done > self._latest[1]:
            self._latest = now, done
        seconds, completed = self._latest[0] - self._first[0], self._latest[1] - self._first[1]
        if seconds < _MIN_OBSERVED_SECONDS:
            return None
        return (total - done) * seconds / completed
