"""Sends work through RQ, with fair queuing of calls across tenants. The broker is only transport."""

import asyncio
import hashlib
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from redis import Redis, RedisError
from rq import Queue
from rq.command import PUBSUB_CHANNEL_TEMPLATE
from rq.job import Job, JobStatus

from models_store.jobs import issue_lease_tokens
from models_store.store import Store
from workers.settings import LONG, RELEASE, QueueName

SERIALIZER = "json"
_RESTART_GRACE = 5  # seconds


class Queues:
    def __init__(self, url: str, store: Store) -> None:
        self._store = store
        self._served_until = dict.fromkeys(QueueName, 0.0)
        self.redis = Redis.from_url(url, health_check_interval=10)
        # Includes RELEASE, so that a worker never dequeues a message from another release.
        prefix = f"seqaudit-{store.installation_id}-{RELEASE}"
        self._queues = {
            queue_name: Queue(f"{prefix}-{queue_name}", connection=self.redis, serializer=SERIALIZER)
            for queue_name in QueueName
        }

    def get_queue(self, queue_name: QueueName) -> Queue:
        return self._queues[queue_name]

    def create_message(self, queue_name: QueueName, message_id: str, function: str, *arguments: object) -> Job:
        return self.get_queue(queue_name).create_job(
            function,
            args=(message_id, *arguments),
            job_id=message_id,
            description=function,  # the default includes the arguments, which contain histories
        )

    def send(self, queue_name: QueueName, message_id: str, function: str, *arguments: object) -> None:
        message = self.create_message(queue_name, message_id, function, *arguments)
        pipeline = self.redis.pipeline()  # one round trip instead of RQ's two
        self.get_queue(queue_name).enqueue_job(message, pipeline=pipeline)
        pipeline.execute()

    def dispatch(self) -> None:
        """Enqueue a task for each idle worker. If the broker is unavailable, recovery enqueues them later."""
        with suppress(RedisError):
            for lease_token in issue_lease_tokens(self._store, self.count_workers(LONG)):
                self.send(LONG, lease_token, "workers.tasks.run_task")

    def delete_message(self, queue_name: QueueName, message_id: str) -> None:
        if message := self.get_queue(queue_name).fetch_job(message_id):
            message.delete()

    def move_to_front(self, queue_name: QueueName, message_id: str) -> bool:
        """Move a message to the front of its queue. Return False if it is no longer queued."""
        was_queued = bool(self.get_queue(queue_name).remove(message_id))
        if was_queued:
            self.get_queue(queue_name).push_job_id(message_id, at_front=True)
        return was_queued

    def is_deleted(self, message_id: str) -> bool:
        # A worker that dequeues a message during its deletion rewrites its status, but never its "data" field.
        return not self.redis.hexists(Job.key_for(message_id), "data")

    def is_queued(self, queue_name: QueueName, message_id: str) -> bool:
        return self.get_queue(queue_name).get_job_position(message_id) is not None

    def is_pending(self, queue_name: QueueName, message_id: str) -> bool:
        """Return True if the message is queued or a live worker runs it. Briefly False between those states."""
        message = self.get_queue(queue_name).fetch_job(message_id)
        if message is not None and message.get_status(refresh=False) == JobStatus.STARTED:
            return self.is_alive(message.worker_name)
        return self.is_queued(queue_name, message_id)

    def is_alive(self, worker_name: str | None) -> bool:
        return self._count_subscribers(PUBSUB_CHANNEL_TEMPLATE % worker_name) > 0

    def count_workers(self, queue_name: QueueName) -> int:
        return self._count_subscribers(self.get_queue(queue_name).name)

    def list_unserved(self) -> list[QueueName]:
        """Return the queues with no worker for _RESTART_GRACE seconds. Cancelling a job can restart its worker."""
        now = time.monotonic()
        self._served_until |= {
            queue_name: now + _RESTART_GRACE for queue_name in QueueName if self.count_workers(queue_name)
        }
        return [queue_name for queue_name, expiry in self._served_until.items() if expiry < now]

    def _count_subscribers(self, channel: str) -> int:
        # Unlike RQ's worker registry, a subscription ends with its process and survives a flush of the broker.
        [(_, subscriber_count)] = self.redis.pubsub_numsub(channel)
        return subscriber_count


def make_flow_id(tenant: str, kind: str) -> str:
    return hashlib.sha256(f"{tenant}/{kind}".encode()).hexdigest()[:16]


def make_call_id(flow_id: str) -> str:
    """Return a unique id prefixed by `flow_id`, so that a worker can identify queued flows from message ids alone."""
    return f"{flow_id}-{secrets.token_hex(12)}"


def find_other_flow_call(call_id: str, queued_ids: Iterable[str]) -> str | None:
    """Return the first of `queued_ids` that is in another flow than `call_id`."""
    flow_id = call_id.partition("-")[0]
    return next((queued_id for queued_id in queued_ids if not queued_id.startswith(flow_id)), None)


class FlowLimiter:
    """Bounds each flow's calls in one of the broker's FIFO queues. The flow's other calls wait here, oldest first."""

    def __init__(self) -> None:
        self._worker_count = 1
        self._calls: defaultdict[str, list[asyncio.Event]] = defaultdict(list)

    def set_worker_count(self, worker_count: int) -> None:
        self._worker_count = worker_count
        for calls in self._calls.values():
            self._admit_calls(calls)

    @contextmanager
    def register_call(self, flow_id: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set once the call may be sent."""
        calls, admitted = self._calls[flow_id], asyncio.Event()
        calls.append(admitted)
        self._admit_calls(calls)
        try:
            yield admitted
        finally:
            calls.remove(admitted)
            self._admit_calls(calls)

    def _admit_calls(self, calls: list[asyncio.Event]) -> None:
        # One more than the workers, so that a worker that finishes finds the next call already queued.
        for admitted in calls[: self._worker_count + 1]:
            admitted.set()
