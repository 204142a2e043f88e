"""Each limit rejects requests that exceed it, names its setting, and leaves the service available."""

import asyncio
import errno
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import seqaudit
from app.dependencies import RateLimiter
from app.local_service import build_environment, run_local_service
from models_store.errors import DiskFullError, RateLimitError, translate_error
from models_store.settings import StoreSettings
from models_store.store import MB, Store
from tests.service.support import (
    FAST_AUDIT,
    HISTORY,
    SLOW_AUDIT,
    connect_with_new_key,
    get_problem_detail,
    get_report,
    snapshot_storage,
    upload_model_and_dataset,
    wait_for_job,
    wait_until,
)
from workers.settings import Limits
from workers.uploads import _convert_checkpoint, _parse_log, get_model_paths

LIMITS = {
    "max_sequence_length": 20,
    "max_budget": 19,
    "max_audit_gflop": 50_000,
    "max_training_rows": 1_000_000,
    "max_queued_jobs": 2,
    "max_storage_mb": 1,
    "max_job_seconds": 4,
    "max_open_requests": 2,
}
LONG_AUDIT = SLOW_AUDIT | {"budget": 19, "targets": 10}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("limited")


@pytest.fixture(scope="module")
def limited_service(data_directory):
    with run_local_service(data_directory, **{name: str(value) for name, value in LIMITS.items()}) as service:
        service.wait_until_ready()
        yield service


@pytest.fixture
def tenant(limited_service, data_directory):
    with connect_with_new_key(limited_service, Store(StoreSettings(data_dir=data_directory))) as tenant:
        yield tenant


def test_requests_above_a_limit_are_rejected_on_submission(tenant, data_directory, checkpoint, log):
    ids = upload_model_and_dataset(tenant, checkpoint, log)
    before, attack = snapshot_storage(tenant, data_directory), {"model": ids["model"], "sequence": HISTORY}
    for route, body, setting in [
        ("/recommend", attack | {"sequence": HISTORY * 5}, "SEQUENCE_LENGTH"),
        ("/attack", {"model": ids["model"], "sequences": [HISTORY, HISTORY * 5]}, "SEQUENCE_LENGTH"),
        ("/attack", attack | {"budget": 20}, "BUDGET"),
        ("/audit", ids | {"budget": [1, 20]}, "BUDGET"),
        ("/audit", ids | {"policy": {"budget": [20]}}, "BUDGET"),
        ("/train", {"dataset": ids["dataset"], "max_len": 21}, "SEQUENCE_LENGTH"),
        ("/train", {"dataset": ids["dataset"], "max_len": 20, "epochs": 10_000}, "TRAINING_ROWS"),
    ]:
        assert f"SEQAUDIT_MAX_{setting}" in get_problem_detail(tenant.client.post(route, json=body), 422)
    assert "SEQAUDIT_MAX_STORAGE_MB" in get_problem_detail(
        tenant.client.post("/datasets", files={"data": bytes(MB)}), 413
    )
    assert snapshot_storage(tenant, data_directory) == before
    assert tenant.post("/attack", json=attack | {"sequence": HISTORY * 4})["polluted"]


def test_full_queue_returns_429_and_jobs_fail_at_their_limits(tenant, limited_service, checkpoint, log):
    ids = upload_model_and_dataset(tenant, checkpoint, log)
    slow_job_id, oversized_job_id = (
        tenant.post("/audit", json=ids | LONG_AUDIT | overrides)["id"] for overrides in ({}, {"queries": 100_000})
    )
    rejected = tenant.client.post("/audit", json=ids | FAST_AUDIT)
    assert "SEQAUDIT_MAX_QUEUED_JOBS" in get_problem_detail(rejected, 429)
    assert int(rejected.headers["retry-after"]) > 0
    with (
        tenant.client.stream("GET", f"/jobs/{oversized_job_id}/events"),
        tenant.client.stream("GET", f"/jobs/{oversized_job_id}/events"),
    ):
        assert "SEQAUDIT_MAX_OPEN_REQUESTS" in get_problem_detail(tenant.client.get("/jobs"), 429)
        assert limited_service.client.get("/jobs").is_success

    wait_until(lambda: tenant.client.get("/jobs").is_success)
    assert "SEQAUDIT_MAX_JOB_SECONDS" in wait_for_job(tenant, slow_job_id, "failed")["error"]
    oversized_job = wait_for_job(tenant, oversized_job_id, "failed")
    assert ("GFLOP" in oversized_job["error"], oversized_job["bad_input"]) == (True, True)
    assert get_report(tenant, tenant.post("/audit", json=ids | FAST_AUDIT)["id"])["results"]


@pytest.mark.parametrize("setting", ["max_items", "max_tensors", "max_weights", "max_sequence_length"])
def test_model_above_a_limit_is_rejected(setting, checkpoint, tmp_path):
    with pytest.raises(seqaudit.InputError, match=f"SEQAUDIT_{setting.upper()}"):
        _convert_checkpoint(
            {"checkpoint": checkpoint}, {"settings": {}}, get_model_paths(tmp_path), Limits(**{setting: 2})
        )


def test_log_above_max_items_is_rejected(log, tmp_path):
    with pytest.raises(seqaudit.InputError, match="SEQAUDIT_MAX_ITEMS"):
        _parse_log({"log": log}, {"options": {}}, tmp_path / "parsed.npz", Limits(max_items=2))


def test_rate_limit_applies_per_tenant():
    async def send_requests(rate_limiter, *tenants):
        for tenant in tenants:
            async with rate_limiter.track_request(tenant):
                pass

    with pytest.raises(RateLimitError, match="SEQAUDIT_MAX_REQUESTS_PER_MINUTE") as rejected:
        asyncio.run(send_requests(rate_limiter := RateLimiter(Limits(max_requests_per_minute=2)), "a", "a", "a"))
    assert 0 < rejected.value.retry_after <= 60
    asyncio.run(send_requests(rate_limiter, "b", "b"))


def test_upload_parsing_has_time_and_memory_limits(tmp_path):
    script = """
import os, time
from models_store.store import Store
from workers.uploads import run_with_rlimits
from workers.settings import Settings
from workers.context import get_worker_context

Store.open(Settings())
for function in (lambda: time.sleep(120), lambda: bytearray(2**30), os.abort, lambda: str(len(bytearray(2**20)))):
    try:
        print(run_with_rlimits(get_worker_context(), function), flush=True)
    except ValueError as error:
        print(error, flush=True)
"""
    limits = {"max_upload_seconds": "2", "max_upload_memory_mb": "64"}
    environment = build_environment(data_dir=str(tmp_path), redis_url=f"unix://{tmp_path}/unused", **limits)
    timeout_message, memory_message, crash_message, result = subprocess.check_output(
        [sys.executable, "-c", script], env=environment, text=True
    ).splitlines()
    assert "SEQAUDIT_MAX_UPLOAD_SECONDS" in timeout_message
    assert memory_message.startswith("the file needs more memory than 64 MB")
    assert "crashed" in crash_message
    assert result == str(2**20)


def test_memory_limit_fails_a_job_and_a_full_disk_corrupts_nothing(tmp_path, checkpoint, log):
    with run_local_service(tmp_path, max_job_memory_mb="1") as service:
        ids = upload_model_and_dataset(service, checkpoint, log)
        job_id = service.post("/audit", json=ids | LONG_AUDIT)["id"]
        assert "SEQAUDIT_MAX_JOB_MEMORY_MB" in wait_for_job(service, job_id, "failed")["error"]

    with run_local_service(tmp_path, min_free_mb=str(2**40)) as service:
        before = snapshot_storage(service, tmp_path)[:2]
        assert "disk is full" in get_problem_detail(
            service.client.post("/datasets", files={"data": log.read_bytes()}), 507
        )
        job_id = service.post("/audit", json=ids | FAST_AUDIT)["id"]
        assert "disk is full" in wait_for_job(service, job_id, "failed")["error"]
        assert service.client.delete(f"/jobs/{job_id}").is_success
        assert snapshot_storage(service, tmp_path)[:2] == before
        assert service.post("/attack", json={"model": ids["model"], "sequence": HISTORY})["polluted"]


def test_full_disk_is_distinguished_from_other_errors(tmp_path):
    with closing(sqlite3.connect(tmp_path / "small")) as database, pytest.raises(sqlite3.Error) as raised:
        database.executescript("PRAGMA max_page_count = 2; CREATE TABLE t AS SELECT zeroblob(100000)")
    wrapped = RuntimeError()
    wrapped.__context__ = OSError(errno.ENOSPC, "No space left on device")
    assert all(isinstance(translate_error(error), DiskFullError) for error in (raised.value, wrapped))
    assert not isinstance(translate_error(OSError(errno.EIO, "Input/output error")), DiskFullError)
