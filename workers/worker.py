"""The RQ worker that `seqaudit serve` and `seqaudit worker` run for one queue.

QueueWorker overrides RQ's per-job bookkeeping. Measured on RQ 3.1, a call takes 4 broker round trips, versus 22 with
an unmodified SimpleWorker. RQ's `execute_job` also retains a job's arguments, which contain histories, for as long as
its result.
"""

import logging
import os
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from redis import Redis
from redis.client import Pipeline
from rq import Queue, SimpleWorker
from rq.job import Job, JobStatus
from rq.utils import as_text, now
from rq.worker import WorkerStatus

from workers.calls import finish_message
from workers.context import get_worker_context
from workers.logging_config import log_failure
from workers.queues import SERIALIZER
from workers.settings import SHORT, QueueName

_log = logging.getLogger("workers.worker")
_HEARTBEAT_INTERVAL = timedelta(seconds=10)
_MESSAGE_TTL = timedelta(hours=3)
_RECONNECT_DELAY = 0.5  # seconds
_MAINTENANCE_INTERVAL = 10  # seconds
_SUSPENSION_CHECK_INTERVAL = 1  # seconds
_RQ_TTL_MARGIN = 15  # seconds; RQ's dequeue timeout is worker_ttl minus this


class _ClaimingQueue(Queue):
    @classmethod
    def dequeue_any(
        cls, queues: Iterable[Queue], timeout: int | None, connection: Redis, *_arguments: Any, **_options: Any
    ) -> tuple[Job, Queue] | None:
        """Dequeue from the only queue. One round trip both reads the job and marks it as started by this worker."""
        [queue] = queues
        while dequeued := cls.lmove(connection, queue.key, timeout):
            job = Job(as_text(dequeued[1]), connection, SERIALIZER)
            with connection.pipeline() as pipeline:
                pipeline.hget(job.key, "data")
                pipeline.hset(job.key, mapping={"status": JobStatus.STARTED, "worker_name": get_worker_context().name})
                pipeline.lrem(queue.intermediate_queue_key, 1, job.id)
                pipeline.expire(job.key, _MESSAGE_TTL)  # in case both this worker and the caller are killed
                data = pipeline.execute()[0]
            if data is not None:
                job.restore({b"data": data})
                return job, queue
            connection.delete(job.key)  # the caller had deleted it, and HSET has created it again
        return None


class QueueWorker(SimpleWorker):
    """Runs jobs in-process: a fork can deadlock torch, and RQ's SpawnWorker exposes the broker password in argv."""

    pubsub_thread: Any
    max_connection_wait_time = 2.0
    _next_suspension_check = 0.0

    def subscribe(self) -> None:
        """Also subscribe to the queue's name, whose subscribers `Queues.count_workers` counts."""
        channels = [self.pubsub_channel_name, *self.queue_names()]
        self.pubsub = self.connection.pubsub()
        self.pubsub.subscribe(**dict.fromkeys(channels, self.handle_payload))
        # RQ's 60 s poll can delay an exit, and its thread terminates on a timeout.
        self.pubsub_thread = self.pubsub.run_in_thread(
            sleep_time=0.2, daemon=True, exception_handler=lambda *_: time.sleep(_RECONNECT_DELAY)
        )

    def heartbeat(self, timeout: int | None = None, pipeline: Pipeline | None = None) -> None:
        """Throttle heartbeats: RQ sends three between jobs, at three round trips each."""
        if pipeline is not None or self.last_heartbeat is None or now() - self.last_heartbeat > _HEARTBEAT_INTERVAL:
            super().heartbeat(timeout, pipeline)

    def check_for_suspension(self, burst: bool) -> None:
        """Throttle the check for `rq suspend`, a round trip that RQ makes before every job."""
        if time.monotonic() >= self._next_suspension_check:
            super().check_for_suspension(burst)
            self._next_suspension_check = time.monotonic() + _SUSPENSION_CHECK_INTERVAL

    def set_state(self, state: str, pipeline: Pipeline | None = None) -> None:
        """Skip the round trip, because nothing reads a worker's state from the broker."""
        self._state = state

    def execute_job(self, job: Job, queue: Queue) -> None:
        """Run the job, send its return value as the reply, and delete it. Store no record, and log no arguments."""
        self.set_state(WorkerStatus.BUSY)
        try:
            finish_message(self.connection, job.id, job.perform())
        except Exception as error:
            log_failure(_log, "Could not process a message", error)
        self._stop_requested |= get_worker_context().needs_restart
        self.set_state(WorkerStatus.IDLE)

    def handle_warm_shutdown_request(self) -> None:
        get_worker_context().drain_deadline = time.monotonic() + get_worker_context().settings.drain_seconds

    def set_shutdown_requested_date(self) -> None:
        """Do nothing: RQ calls this in the signal handler, where a broker outage would raise into the job."""

    def run_maintenance_tasks(self) -> None:
        super().run_maintenance_tasks()
        try:
            get_worker_context().store.scratch.remove_abandoned()
            get_worker_context().cache.evict_stale_entries()
        except Exception as error:
            log_failure(_log, "Worker maintenance failed", error)


def run_worker(queue_name: QueueName) -> None:
    context = get_worker_context()
    if queue_name is not SHORT:
        os.nice(context.settings.niceness)  # gives CPU priority to the synchronous calls of the short queue
    QueueWorker(
        [context.queues.get_queue(queue_name).name],
        name=context.name,
        connection=context.queues.redis,
        serializer=SERIALIZER,
        queue_class=_ClaimingQueue,
        log_job_description=False,
        maintenance_interval=_MAINTENANCE_INTERVAL,
        worker_ttl=_MAINTENANCE_INTERVAL + _RQ_TTL_MARGIN,
    ).work(logging_level="WARNING")
