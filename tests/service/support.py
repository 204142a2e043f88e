"""Helpers that poll and inspect a running service."""

import contextlib
import secrets
import time
from dataclasses import replace

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from models_store.keys import create_key

# An audit that takes minutes, for tests that act while it runs.
SLOW_AUDIT = {"users": "all", "targets": 60, "budget": list(range(1, 21)), "min_similarity": -1.0}
FAST_AUDIT = {"method": "paper", "users": 50, "targets": 2}
MAX_TRIES = 2
HISTORY = ["3", "9", "14", "27", "5"]


def wait_until(condition):
    """Poll `condition` and return its first truthy value. The timeout only bounds the run time of a failing test."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition was not met within 120 s"
        time.sleep(0.05)
    return value


@contextlib.contextmanager
def connect_with_new_key(service, store, tenant=None, access="write"):
    """Yield the service with a new API key. Without `tenant`, use a new one and cancel its unfinished jobs on exit."""
    key = create_key(store, secrets.token_hex(4), tenant or secrets.token_hex(4), access)
    headers = {"Authorization": f"Bearer {key}"}
    with httpx.Client(base_url=service.client.base_url, headers=headers, timeout=120, trust_env=False) as client:
        yield replace(service, client=client)
        if tenant is None and access == "write":
            cancel_all_jobs(client)


def cancel_all_jobs(client):
    """Cancel unfinished jobs, which would otherwise block later tests after a failure."""
    for job in client.get("/jobs").json().get("items", ()):
        if job["finished_at"] is None:
            client.post(f"/jobs/{job['id']}/cancel")


def upload_model_and_dataset(service, checkpoint, log):
    return {
        "model": service.upload("/models", "checkpoint", checkpoint),
        "dataset": service.upload("/datasets", "data", log),
    }


def get_job(service, job_id):
    return service.client.get(f"/jobs/{job_id}").json()


def wait_for_job(service, job_id, *statuses):
    def poll_job():
        job = get_job(service, job_id)
        assert job["status"] in ("queued", "running", *statuses), job
        return job["status"] in statuses and job

    return wait_until(poll_job)


def get_report(service, job_id):
    wait_for_job(service, job_id, "succeeded")
    return service.client.get(f"/jobs/{job_id}/report").json()


def strip_timing(report):
    return {name: value for name, value in report.items() if name != "timing"}


def get_problem_detail(response, status):
    """Assert that `response` is a problem document with `status`, and return its detail."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    document = response.json()
    assert document["status"] == status
    return document["detail"]


def snapshot_storage(service, data_directory):
    """Return the record counts, blobs and scratch files, to detect what a request leaks."""
    totals = [service.client.get(f"/{kind}").json()["total"] for kind in ("models", "datasets", "jobs")]
    return totals, sorted(data_directory.glob("blobs/*")), sorted(data_directory.glob("scratch/*"))


def get_metric(service, name, **labels):
    families = text_string_to_metric_families(service.client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def count_running_tasks(service):
    return get_metric(service, "seqaudit_tasks", state="running")


def list_descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def find_worker(process, queue_name):
    for child in list_descendants(process):
        with contextlib.suppress(psutil.Error):
            if child.name() == f"worker-{queue_name}" and not has_exited(child):
                return child
    return None


def find_broker(process):
    for child in list_descendants(process):
        with contextlib.suppress(psutil.Error):
            if child.name().endswith("-server") and child.net_connections("unix"):
                return child
    return None


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
