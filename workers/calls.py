"""Synchronous calls through the broker: the encoding of replies, and the web process's asynchronous caller.

A reply is a list entry, not an `rq.results.Result`. BLPOP deletes it on read, whereas XREAD leaves a Result, which can
contain a history, in the broker until its TTL expires or an extra round trip deletes it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import redis
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.client import Pipeline
from rq.job import Job

from models_store.errors import DiskFullError, UnavailableError
from seqaudit.core.errors import InputError, SeqauditError
from workers.logging_config import get_request_id
from workers.queues import FlowLimiter, Queues, make_call_id, make_flow_id
from workers.settings import QueueName

_POLL_INTERVAL = 0.5  # seconds; below the socket timeout, and each poll releases its pooled connection
_WORKER_STARTUP_TIMEOUT = 30  # seconds
_MAX_ATTEMPTS = 3
_MAX_INLINE_COMPRESSION_BYTES = 8192  # up to this size, compression is faster than dispatching to a thread
_WORKER_COUNT_TTL = 1.0  # seconds
_REPLY_TTL = 60  # seconds
_MESSAGE_FIELDS = ("data", "origin", "status")  # nothing reads the other fields of an RQ job
CancelCheck = Callable[[], Awaitable[None]]  # awaited while a call waits; it cancels the call by raising


class CallTimeoutError(UnavailableError):
    """No reply arrived within the timeout, or the estimated run time exceeds it."""


class PreemptedError(CallTimeoutError):
    """The call was stopped so that its worker could serve another flow."""


# A reply is "<status> <result JSON or error message>". An error gets the status of the first matching type.
_ERROR_TYPES: dict[str, type[SeqauditError]] = {
    "refused": InputError,
    "preempted": PreemptedError,
    "slow": CallTimeoutError,
    "unavailable": UnavailableError,
    "full": DiskFullError,
    "failed": SeqauditError,
}


def encode_success(body: str) -> str:
    return f"ok {body}"


def encode_failure(error: SeqauditError) -> str:
    return f"{next(status for status, error_type in _ERROR_TYPES.items() if isinstance(error, error_type))} {error}"


def decode_reply(reply: str) -> str:
    status, _, payload = reply.partition(" ")
    if status in _ERROR_TYPES:
        raise _ERROR_TYPES[status](payload)
    return payload


def get_reply_key(call_id: str) -> str:
    return f"seqaudit:reply:{call_id}"


def finish_message(connection: redis.Redis, message_id: str, reply: str | None) -> None:
    """Send `reply`, unless it is None, and delete the message, in one transaction."""
    with connection.pipeline() as pipeline:
        if reply is not None:
            pipeline.rpush(get_reply_key(message_id), reply)
            pipeline.expire(get_reply_key(message_id), _REPLY_TTL)
        pipeline.delete(Job.key_for(message_id))
        pipeline.execute()


async def _never_cancel() -> None:
    """The CancelCheck for a call that must complete even if its client disconnects."""


class CallClient:
    def __init__(self, url: str, queues: Queues) -> None:
        self._queues = queues
        self._redis = Redis.from_pool(BlockingConnectionPool.from_url(url, max_connections=256, timeout=None))
        self._limiters = {queue_name: FlowLimiter() for queue_name in QueueName}
        self._workers_counted_at = dict.fromkeys(QueueName, -_WORKER_COUNT_TTL)

    async def close(self) -> None:
        await self._redis.aclose()

    async def call(
        self,
        queue_name: QueueName,
        kind: str,
        inputs: dict[str, Any],
        spec: dict[str, Any],
        timeout: float,
        *,
        tenant: str,
        check_cancelled: CancelCheck = _never_cancel,
    ) -> str:
        """Run the handler for `kind` on a worker, and return its JSON result or raise its error.

        `timeout` is in seconds. A call lost by a worker or the broker is sent again, for _MAX_ATTEMPTS in total.
        """
        deadline, flow_id = time.monotonic() + timeout, make_flow_id(tenant, kind)
        with self._limiters[queue_name].register_call(flow_id) as admitted:
            await self._wait_for_admission(queue_name, admitted, deadline, check_cancelled)
            for _ in range(_MAX_ATTEMPTS):
                call_id, reply = make_call_id(flow_id), None
                pipeline = await self._prepare_send(queue_name, call_id, get_request_id(), kind, inputs, spec, timeout)
                try:
                    if reply := await self._wait_for_reply(pipeline, queue_name, call_id, deadline, check_cancelled):
                        return decode_reply(reply)
                finally:
                    if reply is None:  # a worker that is running the call detects the deletion, and stops
                        await asyncio.to_thread(self._queues.delete_message, queue_name, call_id)
        raise UnavailableError(f"the worker exited without a reply in {_MAX_ATTEMPTS} attempts, possibly out of memory")

    async def _wait_for_admission(
        self, queue_name: QueueName, admitted: asyncio.Event, deadline: float, check_cancelled: CancelCheck
    ) -> None:
        while not admitted.is_set():
            if (now := time.monotonic()) >= deadline:
                raise _make_timeout_error(queue_name)
            if now - self._workers_counted_at[queue_name] >= _WORKER_COUNT_TTL:
                self._workers_counted_at[queue_name] = now
                self._limiters[queue_name].set_worker_count(
                    await asyncio.to_thread(self._queues.count_workers, queue_name)
                )
            with suppress(TimeoutError):
                await asyncio.wait_for(admitted.wait(), min(deadline - now, _POLL_INTERVAL))
            await check_cancelled()

    async def _prepare_send(self, queue_name: QueueName, call_id: str, *arguments: object) -> Pipeline:
        """Return an unexecuted pipeline that enqueues the call. RQ's own `enqueue_job` blocks, so it needs a thread."""
        message = self._queues.create_message(queue_name, call_id, "workers.answers.answer_call", *arguments)
        is_small = len(message.data) <= _MAX_INLINE_COMPRESSION_BYTES
        fields = message.to_dict() if is_small else await asyncio.to_thread(message.to_dict)
        pipeline = self._redis.pipeline(transaction=False)  # BLPOP does not block in a transaction
        pipeline.hset(message.key, mapping={name: fields[name] for name in _MESSAGE_FIELDS})
        pipeline.rpush(self._queues.get_queue(queue_name).key, call_id)
        return pipeline

    async def _wait_for_reply(
        self, pipeline: Pipeline, queue_name: QueueName, call_id: str, deadline: float, check_cancelled: CancelCheck
    ) -> str | None:
        """Return the encoded reply, or None if the call was not pending at two consecutive polls.

        The first poll also executes the commands in `pipeline`, in the same round trip.
        """
        was_pending, worker_seen_at = True, time.monotonic()
        while (remaining := deadline - time.monotonic()) > 0:
            block_timeout = max(0.01, min(remaining, _POLL_INTERVAL))  # 0 would block indefinitely
            pipeline.blpop([get_reply_key(call_id)], block_timeout)
            if popped := (await pipeline.execute())[-1]:
                return popped[1].decode()
            await check_cancelled()
            is_pending = await asyncio.to_thread(self._queues.is_pending, queue_name, call_id)
            if not is_pending and not was_pending:
                return None
            was_pending = is_pending
            if await asyncio.to_thread(self._queues.count_workers, queue_name):
                worker_seen_at = time.monotonic()
            elif time.monotonic() - worker_seen_at > _WORKER_STARTUP_TIMEOUT:
                raise UnavailableError(f"no worker serves the {queue_name} queue: start one with `seqaudit worker`")
        raise _make_timeout_error(queue_name)


def _make_timeout_error(queue_name: QueueName) -> CallTimeoutError:
    return CallTimeoutError(f"timed out waiting for a reply from the workers of the {queue_name} queue")
