"""Child processes that terminate with their parent."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

_log = logging.getLogger(__name__)
_RESTART_DELAY = 0.5  # seconds


def build_module_command(module: str, *arguments: str) -> list[str]:
    # The working directory, PYTHONPATH or the venv may contain the user's own `app` or `workers` package.
    return [sys.executable, "-P", "-m", "seqaudit.service_packages", module, *arguments]


def count_usable_cores() -> int:
    # Not os.process_cpu_count, which Python 3.12 lacks: the GPU benchmarks run the service there.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def interrupt_on_termination() -> None:
    """Raise KeyboardInterrupt on SIGTERM as on SIGINT, so that cleanup removes temporary files."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)


class ProcessGroup:
    """A process group whose members are killed when the block exits or this process dies, even by SIGKILL."""

    def __enter__(self) -> Self:
        # Only this process has the pipe's write end, so `read` returns when it closes the pipe or dies.
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP; read _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0
        )
        self._members: list[subprocess.Popen[str]] = []
        self._monitor_threads: list[threading.Thread] = []
        self._closing = threading.Event()
        self._start_lock = threading.RLock()
        return self

    def __exit__(self, *_error: object) -> None:
        with self._start_lock:
            self._closing.set()
        os.killpg(self._leader.pid, signal.SIGKILL)
        self._leader.communicate()
        for member in self._members:
            member.wait()
        for monitor_thread in self._monitor_threads:
            monitor_thread.join()

    def drain(self, timeout: float) -> None:
        """Send SIGTERM to the members, and wait up to `timeout` seconds for them to exit."""
        with self._start_lock:
            self._closing.set()
        deadline = time.monotonic() + timeout
        for member in self._members:
            member.terminate()
        with suppress(subprocess.TimeoutExpired):
            for member in self._members:
                member.wait(max(0, deadline - time.monotonic()))

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[str]:
        with self._start_lock:
            member = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, process_group=self._leader.pid, text=True, **options
            )
            self._members = [*(other for other in self._members if other.returncode is None), member]
        return member

    def start_supervised(self, name: str, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        """Start a member, and restart it whenever it exits. `name` identifies it in the log."""

        def restart_forever(member: subprocess.Popen[str]) -> None:
            while True:
                exit_code = member.wait()
                self._closing.wait(_RESTART_DELAY)
                with self._start_lock:
                    if self._closing.is_set():
                        return
                    _log.warning("The %s exited with code %s; restarting it", name, exit_code)
                    member = self.start(command, env=env)

        monitor_thread = threading.Thread(target=restart_forever, args=[self.start(command, env=env)], daemon=True)
        self._monitor_threads.append(monitor_thread)
        monitor_thread.start()
