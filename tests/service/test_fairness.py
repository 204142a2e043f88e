"""One tenant's expensive calls and jobs do not block another tenant."""

import json
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import pytest

import seqaudit
from tests.service.support import (
    FAST_AUDIT,
    HISTORY,
    get_job,
    get_metric,
    get_report,
    upload_model_and_dataset,
    wait_for_job,
    wait_until,
)
from workers.kinds import JOB_KINDS
from workers.queues import FlowLimiter

SEQUENCES = [[str(1 + (7 * row + index) % 90) for index in range(50)] for row in range(10)]
EXPENSIVE_ATTACK = {"budget": 20, "k": 1000, "min_similarity": -1.0, "method": "search", "queries": 100_000}
# Each takes many minutes, in steps of under a few seconds.
LONG_JOBS = {
    "attack": EXPENSIVE_ATTACK | {"sequences": [HISTORY] * 5000, "queries": 2000, "budget": 4, "wait": 0},
    "extract": {"queries": 200_000, "epochs": 300, "length": 8, "width": 8, "list_length": 10},
    "debug-data": {"steps": 100, "sweeps": 20, "folds": 10},
}


@contextmanager
def send_attacks(service, model, count):
    """Yield the connections of `count` unanswered expensive attacks, and disconnect them at the end."""
    body = json.dumps(EXPENSIVE_ATTACK | {"model": model, "sequences": SEQUENCES, "wait": 600})
    url, headers = service.client.base_url, {"Authorization": service.client.headers["Authorization"]}
    with ExitStack() as stack:
        connections = [stack.enter_context(closing(HTTPConnection(url.host, url.port))) for _ in range(count)]
        for connection in connections:
            connection.request("POST", "/attack", body, headers)
        wait_until(lambda: get_metric(service, "seqaudit_queued", queue="short"))
        yield connections


def count_jobs(service):
    return service.client.get("/jobs").json()["total"]


def test_a_disconnect_cancels_running_and_queued_calls(service, inputs):
    job_count, disconnect_count = count_jobs(service), get_metric(service, "seqaudit_requests_total", status="400")
    with send_attacks(service, inputs["model"], 4):
        pass
    wait_until(lambda: get_metric(service, "seqaudit_requests_total", status="400") == disconnect_count + 4)
    # A call of the same flow preempts nothing, so it is answered only if the worker has stopped.
    assert service.post("/attack", json={"model": inputs["model"], "sequence": HISTORY, "wait": 60})["polluted"]
    assert count_jobs(service) == job_count


def test_expensive_calls_do_not_block_another_tenant(service, connect_client, inputs, checkpoint):
    other_tenant, job_count = connect_client(), count_jobs(service)
    body = {"model": other_tenant.upload("/models", "checkpoint", checkpoint), "sequence": HISTORY}
    with send_attacks(service, inputs["model"], 12) as connections:
        assert other_tenant.post("/recommend", json=body)["items"]
        assert other_tenant.post("/attack", json=body | {"wait": 100})["polluted"]
        assert not select.select([connection.sock for connection in connections], [], [], 0)[0]
        assert count_jobs(service) - job_count < len(connections)  # no head-of-line blocking of the other tenant
    wait_until(lambda: count_jobs(service) == job_count)


def test_a_preempted_attack_returns_the_same_result_and_stores_nothing(service, connect_client, inputs, checkpoint):
    other_tenant, job_count = connect_client(), count_jobs(service)
    body = {"model": other_tenant.upload("/models", "checkpoint", checkpoint), "sequence": HISTORY}
    fields = EXPENSIVE_ATTACK | {"sequences": SEQUENCES[:2], "queries": 10_000, "budget": 6}
    with ThreadPoolExecutor() as pool:
        response = pool.submit(service.client.post, "/attack", json=fields | {"model": inputs["model"], "wait": 600})
        wait_until(lambda: other_tenant.post("/recommend", json=body) and count_jobs(service) > job_count)
    assert response.result().status_code == 200
    assert response.result().json() == seqaudit.attack(checkpoint, **fields).model_dump(mode="json")
    assert count_jobs(service) == job_count


def test_a_flow_has_one_more_call_admitted_than_there_are_workers():
    limiter = FlowLimiter()
    with ExitStack() as stack:
        with limiter.register_call("a"):
            calls = [stack.enter_context(limiter.register_call(flow_id)) for flow_id in "aaaab"]
            assert [call.is_set() for call in calls] == [True, False, False, False, True]
            limiter.set_worker_count(2)
            assert [call.is_set() for call in calls] == [True, True, False, False, True]
        assert [call.is_set() for call in calls] == [True, True, True, False, True]


@pytest.mark.parametrize("kind", LONG_JOBS)
def test_a_long_job_yields_to_another_tenant_and_retains_its_steps(
    service, connect_client, store, inputs, checkpoint, log, kind
):
    other_tenant = connect_client()
    other_inputs = upload_model_and_dataset(other_tenant, checkpoint, log)
    ids = {name: inputs[name] for name in JOB_KINDS[kind].inputs}
    job_id = service.post(f"/{kind}", json=ids | LONG_JOBS[kind])["id"]
    wait_for_job(service, job_id, "running")
    assert get_report(other_tenant, other_tenant.post("/audit", json=other_inputs | FAST_AUDIT)["id"])["results"]
    saved_files = store.get_files(f"{job_id}/work")
    assert saved_files

    wait_until(lambda: store.get_files(f"{job_id}/work") != saved_files)
    job = get_job(service, job_id)
    assert (job["status"], job["interruptions"]) == ("running", 0)
    assert service.post(f"/jobs/{job_id}/cancel")["status"] == "cancelled"
    assert not store.get_files(f"{job_id}/work")
