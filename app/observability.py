"""Request ids, access logs and Prometheus metrics."""

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from redis import RedisError
from sqlalchemy import func, select
from sqlalchemy.exc import DBAPIError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.problems import build_problem_response
from models_store.records import Job, StoredFile, Task
from models_store.store import Store
from workers.logging_config import bind_log_context
from workers.queues import Queues
from workers.settings import QueueName

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120)
_GAUGE_QUERIES = {
    "jobs": ("Stored jobs", select(Job.kind, Job.status, func.count()).group_by(Job.kind, Job.status)),
    "job_worker_seconds": (
        "Worker time spent on stored jobs",
        select(Job.tenant, func.sum(Job.worker_seconds)).group_by(Job.tenant),
    ),
    "job_interruptions": ("Worker crashes during stored jobs", select(func.sum(Job.interruptions))),
    "tasks": ("Jobs and audit shards that need a worker", select(Task.state, func.count()).group_by(Task.state)),
    "stored_bytes": (
        "Bytes that count against the storage limit",
        select(StoredFile.tenant, func.sum(StoredFile.size))
        .where(StoredFile.tenant.is_not(None))
        .group_by(StoredFile.tenant),
    ),
}
_log = logging.getLogger(__name__)


class Metrics:
    def __init__(self, store: Store, queues: Queues) -> None:
        self._store = store
        self._queues = queues
        self.registry = registry = CollectorRegistry()
        self._request_counter = Counter(
            "seqaudit_requests", "Completed requests", ["route", "status"], registry=registry
        )
        self._latency_histogram = Histogram(
            "seqaudit_request_seconds", "Request latency", ["route"], buckets=_LATENCY_BUCKETS, registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def record_request(self, route: str, status: int, seconds: float) -> None:
        self._request_counter.labels(route, status).inc()
        self._latency_histogram.labels(route).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        """Skip the gauges of an unavailable database or broker, so that the others are still exported in an outage."""
        with suppress(DBAPIError), self._store.read_session() as session:
            for name, (description, query) in _GAUGE_QUERIES.items():
                rows = session.execute(query)
                gauge = GaugeMetricFamily(f"seqaudit_{name}", description, labels=list(rows.keys())[:-1])
                for *labels, value in rows:
                    gauge.add_metric(labels, float(value or 0))
                yield gauge
        with suppress(RedisError):
            workers = GaugeMetricFamily("seqaudit_workers", "Live workers", labels=["queue"])
            queued = GaugeMetricFamily("seqaudit_queued", "Messages in the broker", labels=["queue"])
            for queue_name in QueueName:
                workers.add_metric([queue_name], self._queues.count_workers(queue_name))
                queued.add_metric([queue_name], self._queues.get_queue(queue_name).count)
            yield from (workers, queued)


class ObservabilityMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id, start_time, status = secrets.token_hex(8), time.perf_counter(), 0

        async def send_with_request_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        with bind_log_context(request_id=request_id):
            try:
                await self._app(scope, receive, send_with_request_id)
            except Exception as error:
                if status:
                    raise
                await build_problem_response(error)(scope, receive, send_with_request_id)
            finally:
                self._record_request(scope, status, time.perf_counter() - start_time)

    def _record_request(self, scope: Scope, status: int, seconds: float) -> None:
        # Log the route template, never the path or the query string, whose contents the caller controls.
        route = scope.get("route")
        is_known = route is not None and scope["method"] in getattr(route, "methods", ())
        name = f"{scope['method']} {route.path}" if route and is_known else "other"
        self._metrics.record_request(name, status, seconds)
        log_fields = {"route": name, "status": status, "ms": round(1000 * seconds, 1)}
        log_fields |= scope["state"].get("caller", {})
        if status < 300 and "id" in scope.get("path_params", ()):
            log_fields["id"] = scope["path_params"]["id"]
        _log.info("Answered", extra=log_fields)
