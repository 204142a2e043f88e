"""The worker's and the web process's handling of one synchronous call."""

import threading

from tests.service.support import HISTORY
from workers.logging_config import bind_log_context, get_request_id
from workers.watchdog import Watchdog


def test_each_watchdog_is_polled_in_its_own_context_and_only_until_it_exits(monkeypatch):
    monkeypatch.setattr("workers.watchdog._POLL_INTERVAL", 0.01)
    polled_ids, polls = [], threading.Semaphore(0)

    def record_poll():
        polled_ids.append(get_request_id())
        if polled_ids.count(polled_ids[-1]) == 3:
            polls.release()

    for request_id in "first", "second":
        with bind_log_context(request_id=request_id), Watchdog(record_poll, print):
            assert polls.acquire(timeout=60)
    assert (polled_ids[:3], polled_ids[-2:]) == (["first"] * 3, ["second"] * 2)


def test_attack_reads_and_documents_the_idempotency_key(service, inputs):
    body = {"model": inputs["model"], "sequence": HISTORY, "wait": 0}
    job_ids = [service.post("/attack", json=body, headers={"Idempotency-Key": key})["id"] for key in "aab"]
    assert job_ids[0] == job_ids[1] != job_ids[2]
    operation = service.client.get("/openapi.json").json()["paths"]["/attack"]["post"]
    assert [(parameter["in"], parameter["name"]) for parameter in operation["parameters"]] == [
        ("header", "idempotency-key")
    ]
