"""Requeues the tasks lost with a killed worker, server or broker, and runs the store's periodic maintenance."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from models_store.jobs import list_active_tasks, recover_task
from models_store.records import Task, get_utc_now
from models_store.repository import delete_expired
from models_store.store import Store
from workers.logging_config import log_failure
from workers.queues import Queues
from workers.settings import LONG, Settings

_log = logging.getLogger(__name__)
_SWEEP_INTERVAL = 0.5  # seconds, like the other intervals
_EXPIRY_INTERVAL = 10
_ORPHAN_SCAN_INTERVAL = 3600
# Seconds without a heartbeat before a task is lost. The longer covers a host that failed with its connections open.
_DISCONNECTED_TIMEOUT, _HEARTBEAT_TIMEOUT = 2.5, 30


class Recovery:
    """Safe to run in several processes concurrently."""

    def __init__(self, store: Store, queues: Queues, settings: Settings) -> None:
        self._store = store
        self._queues = queues
        self._settings = settings
        self._first_seen: dict[tuple[str | None, str, int], float] = {}

    def sweep(self) -> None:
        # Cleared first, so that the timeouts restart after a database outage, when workers cannot send heartbeats.
        previous_first_seen, self._first_seen = self._first_seen, {}
        tasks = {(task.lease_token, task.state, task.heartbeat_count): task for task in list_active_tasks(self._store)}
        now = time.monotonic()
        self._first_seen = {key: previous_first_seen.get(key, now) for key in tasks}
        for key, task in tasks.items():
            if self._is_lost(task, now - self._first_seen[key]):
                _log.warning("Recovering a task in state %s", task.state, extra={"job_id": task.job_id})
                recover_task(self._store, task, self._settings.max_tries)
                self._queues.delete_message(LONG, task.lease_token or "")
        self._queues.dispatch()
        self._queues.list_unserved()  # records when each queue last had a worker
        self._store.scratch.remove_abandoned()

    def _is_lost(self, task: Task, heartbeat_age: float) -> bool:
        if heartbeat_age < _DISCONNECTED_TIMEOUT:
            return False
        if task.state == "sent":
            return not self._queues.is_queued(LONG, task.lease_token or "")
        return heartbeat_age > _HEARTBEAT_TIMEOUT or not self._queues.is_alive(task.worker)

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        stop_event = threading.Event()

        def run_periodically(maintenance_task: Callable[[], None], interval: float) -> None:
            while not stop_event.is_set():
                try:
                    maintenance_task()
                except Exception as error:
                    log_failure(_log, "A maintenance task failed, and will be retried", error)
                stop_event.wait(interval)

        for maintenance_task, interval in (
            (self.sweep, _SWEEP_INTERVAL),
            (lambda: delete_expired(self._store, self._settings, get_utc_now()), _EXPIRY_INTERVAL),
            (self._store.retry_deletions, _EXPIRY_INTERVAL),
            (self._store.remove_orphaned_blobs, _ORPHAN_SCAN_INTERVAL),
        ):
            threading.Thread(target=run_periodically, args=(maintenance_task, interval), daemon=True).start()
        try:
            yield
        finally:
            stop_event.set()
