"""Imports torch once and forks the workers, so that they share its memory and restart without importing it again.

Neither threads nor CUDA survive a fork, so the supervisor never computes with torch, initializes CUDA, or imports
Polars, which starts threads on import.

It does not use `rq.worker_pool.WorkerPool`, which polls its workers instead of blocking in `os.wait`. With six workers,
RQ 3.1 took 0.6 to 2.0 s to restart one, and cancellation and preemption can each require a restart. WorkerPool also
has no per-worker configuration, and its workers keep running if it is killed.
"""

import gc
import importlib
import json
import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from workers.logging_config import start_logging
from workers.settings import ENV_PREFIX, QueueName, Settings, WorkerConfig
from workers.worker import run_worker

_log = logging.getLogger("workers.supervisor")
_RESTART_DELAY = 0.25  # seconds
# Imported before the fork, so that the workers share them.
_SHARED_MODULES = (
    "torch",
    "seqaudit.checkpoints.loading",
    "workers.answers",
    "workers.audits",
    "workers.tasks",
    "workers.uploads",
    "seqaudit.operations.attack.run",
)


class Supervisor:
    def __init__(self) -> None:
        self._workers: dict[int, WorkerConfig] = {}
        self._stopping = False
        self._liveness_read_fd, self._liveness_write_fd = os.pipe()

    def supervise_workers(self, configs: list[WorkerConfig]) -> None:
        """Fork a worker per config and restart any that exits. On SIGTERM, forward it and wait for the workers."""
        signal.signal(signal.SIGTERM, self._stop_workers)
        for config in configs:
            self._fork_worker(config)
        while self._workers:
            pid, status = os.wait()
            config = self._workers.pop(pid)
            if not self._stopping:
                exit_code = os.waitstatus_to_exitcode(status)
                _log.warning("A %s worker exited with code %s; restarting it", config.queue_name, exit_code)
                time.sleep(_RESTART_DELAY)
                self._fork_worker(config)

    def _stop_workers(self, *_signal: object) -> None:
        self._stopping = True
        for pid in self._workers:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def _fork_worker(self, config: WorkerConfig) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # otherwise the child could miss the signal
        if not self._stopping:
            self._workers[os.fork() or self._run_child(config)] = config
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def _run_child(self, config: WorkerConfig) -> NoReturn:
        import torch  # already loaded as one of _SHARED_MODULES

        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            os.close(self._liveness_write_fd)
            with suppress(OSError):
                Path("/proc/self/comm").write_text(f"worker-{config.queue_name}")  # for ps and top
            threading.Thread(target=self._exit_with_supervisor, daemon=True).start()
            os.environ[f"{ENV_PREFIX}DEVICE"] = config.device
            torch.set_num_threads(config.threads)
            run_worker(config.queue_name)
            os._exit(0)
        except Exception:
            _log.exception("The worker crashed")
        finally:
            os._exit(1)

    def _exit_with_supervisor(self) -> None:
        os.read(self._liveness_read_fd, 1)  # returns at EOF, when the supervisor has exited
        os._exit(1)


if __name__ == "__main__":
    start_logging(Settings.load().log_level)
    gc.disable()  # collections during the imports would free almost nothing
    for module in _SHARED_MODULES:
        importlib.import_module(module)
    gc.freeze()  # otherwise a full collection during a request traverses torch's objects, and copies their pages
    gc.enable()
    Supervisor().supervise_workers(
        [WorkerConfig(QueueName(queue_name), *resources) for queue_name, *resources in json.loads(sys.argv[1])]
    )
    os._exit(0)  # skips interpreter shutdown, where torch takes a second to unload
