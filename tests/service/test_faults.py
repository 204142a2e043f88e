"""Processes are killed at random during job submission. FULL_FAULT_TEST=1 runs 50 kills over 200 jobs."""

import os
import random
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
from redis import Redis, RedisError

import seqaudit
from app.local_service import run_local_service
from models_store.records import StoredFile, Task
from models_store.settings import StoreSettings
from models_store.store import Store
from tests.service.servers import start_remote_worker
from tests.service.support import HISTORY, find_broker, find_worker, get_report, strip_timing, wait_until
from workers.processes import ProcessGroup

IS_FULL = bool(os.environ.get("FULL_FAULT_TEST"))
SEED = int(os.environ.get("FAULT_SEED", 0))
JOBS_PER_KILL = 4 if IS_FULL else 3
SETTINGS = {"api_key": "the-same-after-a-restart", "part_gflop": "1.3", "log_level": "error"}
WORKLOADS = [
    ("audit", {"method": "search", "users": 30, "targets": 1, "min_similarity": 0.0, "examples": 3}),
    ("audit", {"method": "paper", "users": 400, "targets": 2, "min_similarity": 0.0, "examples": 3}),
    ("attack", {"sequences": [HISTORY[:length] for length in range(1, 6)] * 20, "min_similarity": 0.0}),
]


class EmbeddedDeployment:
    """`seqaudit serve` with its embedded broker and workers."""

    def __init__(self, stack, directory, *flags, **settings):
        self._start = lambda: stack.enter_context(run_local_service(directory, *flags, **SETTINGS, **settings))
        self.api = self._start()
        self.store = Store(StoreSettings(data_dir=directory, **settings))
        stack.callback(self.store.database.engine.dispose)
        self.faults = [self.kill_worker, self.kill_worker, self.kill_broker, self.kill_api]

    def kill_api(self, _rng):
        self.api.process.kill()
        self.api.process.wait()
        self.api = self._start()

    def kill_worker(self, _rng):
        wait_until(lambda: find_worker(self.api.process, "long")).kill()

    def kill_broker(self, _rng):
        wait_until(lambda: find_broker(self.api.process)).kill()

    def flush_broker(self):
        broker = wait_until(lambda: find_broker(self.api.process))
        [socket] = {connection.laddr for connection in broker.net_connections("unix")}
        flush_redis(f"unix://{socket}")


class DistributedDeployment(EmbeddedDeployment):
    """The web process and two worker hosts, on Redis, PostgreSQL and S3."""

    def __init__(self, stack, directory, cluster):
        settings, group = cluster.create_settings(), stack.enter_context(ProcessGroup())
        super().__init__(stack, directory / "api", "--no-workers", **settings)
        self._broker = cluster.broker
        self._hosts = [
            start_remote_worker(group, directory / str(index), queues, **SETTINGS, **settings)
            for index, queues in enumerate([["long", "short", "uploads"], ["long"]])
        ]
        self.faults[0] = self.kill_host

    def kill_worker(self, rng):
        host = rng.choice(self._hosts)
        wait_until(lambda: find_worker(host.process, "long")).kill()

    def kill_host(self, rng):
        host = rng.choice(self._hosts)
        host.kill()
        host.start()

    def kill_broker(self, _rng):
        self._broker.kill()
        self._broker.start()

    def flush_broker(self):
        flush_redis(self._broker.url)


def flush_redis(url):
    def try_flush():
        with suppress(RedisError), Redis.from_url(url) as redis:
            return redis.flushall()

    wait_until(try_flush)


@pytest.fixture(params=["embedded", "distributed"])
def deployment(request, tmp_path):
    with ExitStack() as stack:
        if request.param == "embedded":
            yield EmbeddedDeployment(stack, tmp_path)
        else:
            yield DistributedDeployment(stack, tmp_path, request.getfixturevalue("cluster"))


@contextmanager
def run_in_thread(target):
    thread = threading.Thread(target=target)
    thread.start()
    try:
        yield
    finally:
        thread.join()


@pytest.fixture(scope="module")
def expected_reports(checkpoint, log):
    return [
        (seqaudit.audit(checkpoint, log, **fields) if kind == "audit" else seqaudit.attack(checkpoint, **fields))
        for kind, fields in WORKLOADS
    ]


def test_random_kills_neither_lose_nor_duplicate_jobs(deployment, expected_reports, checkpoint, log):
    rng, job_ids, recovery_times = random.Random(SEED), {}, []
    faults = rng.choices(deployment.faults, k=50) if IS_FULL else rng.sample(deployment.faults, len(deployment.faults))
    deployment.api.wait_until_ready()
    model = deployment.api.upload("/models", "checkpoint", checkpoint)
    dataset = deployment.api.upload("/datasets", "data", log)

    def submit_job(index):
        kind, fields = WORKLOADS[index % len(WORKLOADS)]
        body = fields | {"model": model} | ({"dataset": dataset} if kind == "audit" else {"wait": 0})
        with suppress(httpx.TransportError):
            return deployment.api.post(f"/{kind}", json=body, headers={"Idempotency-Key": str(index)})["id"]

    def submit_batch():
        for _ in range(JOBS_PER_KILL):
            index = len(job_ids)
            job_ids[index] = wait_until(lambda: submit_job(index))  # noqa: B023
            time.sleep(0.1)

    def list_running_jobs():
        with deployment.store.read_session() as session:
            return {task.job_id for task in session.query(Task).filter_by(state="running")}

    for fault_index, inject_fault in enumerate(faults):
        with run_in_thread(submit_batch):
            wait_until(list_running_jobs)
            time.sleep(rng.uniform(0, 0.3))
            affected_job_ids = list_running_jobs()
            inject_fault(rng)
            fault_time = time.monotonic()
            if fault_index % 5 == 1:
                deployment.flush_broker()
        if rng.random() < 0.7:  # otherwise the next fault is injected during recovery from this one
            for job_id in affected_job_ids:
                get_report(deployment.api, job_id)
            recovery_times.append(time.monotonic() - fault_time)

    for index, job_id in job_ids.items():
        assert submit_job(index) == job_id
        expected_report = expected_reports[index % len(WORKLOADS)].model_dump(mode="json")
        assert strip_timing(get_report(deployment.api, job_id)) == strip_timing(expected_report)
    jobs = deployment.api.client.get("/jobs?limit=1000").json()["items"]
    assert sorted(job["id"] for job in jobs) == sorted(job_ids.values())
    assert len(jobs) == JOBS_PER_KILL * len(faults)

    deployment.store.remove_orphaned_blobs()
    with deployment.store.read_session() as session:
        files, tasks = session.query(StoredFile).all(), session.query(Task).all()
    assert not tasks
    assert {file.owner for file in files} == {model, dataset, *job_ids.values()}
    assert {file.sha256 for file in files} == set(deployment.store.blobs.list_hashes())
    print(
        f"\n{len(jobs)} jobs, {dict(Counter(fault.__name__ for fault in faults))}, "
        f"{sum(job['interruptions'] for job in jobs)} interrupted tasks. "
        f"The affected jobs finished within {max(recovery_times, default=0):.1f} s of a kill"
    )
