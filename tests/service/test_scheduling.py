"""Tenants share one worker, and finished shards survive a worker crash."""

import json

from tests.service.support import (
    FAST_AUDIT,
    find_worker,
    get_job,
    get_report,
    upload_model_and_dataset,
    wait_for_job,
    wait_until,
)

LONG_AUDIT = {"method": "search", "users": "all", "targets": 15, "budget": 2, "examples": 0}


def list_started_shards(service_log, job_id):
    lines = map(json.loads, service_log.read_text().splitlines())
    return [
        line["part"]
        for line in lines
        if line["message"] == "Task started" and line["job_id"] == job_id and "part" in line
    ]


def test_long_audit_yields_to_another_tenant_and_resumes_after_a_kill(
    service, connect_client, inputs, service_log, checkpoint, log
):
    other_tenant = connect_client()
    other_inputs = upload_model_and_dataset(other_tenant, checkpoint, log)
    long_job_id = service.post("/audit", json=inputs | LONG_AUDIT)["id"]
    queued_job_id = service.post("/audit", json=inputs | FAST_AUDIT)["id"]
    wait_for_job(service, long_job_id, "running")
    assert get_report(other_tenant, other_tenant.post("/audit", json=other_inputs | FAST_AUDIT)["id"])["results"]
    assert [get_job(service, job_id)["status"] for job_id in (long_job_id, queued_job_id)] == ["running", "queued"]

    completed_users = wait_until(lambda: (get_job(service, long_job_id)["progress"] or {}).get("done"))
    assert wait_until(lambda: get_job(service, long_job_id)["progress"]["seconds_left"]) > 0
    find_worker(service.process, "long").kill()
    shards_before_kill = list_started_shards(service_log, long_job_id)
    wait_until(
        lambda: (
            get_job(service, long_job_id)["progress"]["done"] > completed_users
            and len(list_started_shards(service_log, long_job_id)) > len(shards_before_kill)
        )
    )
    shards_after_kill = list_started_shards(service_log, long_job_id)[len(shards_before_kill) :]
    assert not set(shards_after_kill) & set(shards_before_kill[:-1])
