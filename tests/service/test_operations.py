"""Each operation returns the same result over HTTP as through the Python API."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import seqaudit
from seqaudit.cli.main import main
from tests.service.support import (
    FAST_AUDIT,
    HISTORY,
    SLOW_AUDIT,
    get_metric,
    get_problem_detail,
    get_report,
    snapshot_storage,
    strip_timing,
    wait_for_job,
)
from tests.shared import get_shared_path


def test_recommend_matches_the_python_api(service, model, checkpoint):
    response = service.post("/recommend", json={"model": model, "sequence": [3, "9", 14], "k": 5})
    expected = seqaudit.recommend(checkpoint, ["3", "9", "14"], k=5)
    assert response["items"] == expected.items
    assert response["scores"] == pytest.approx(expected.scores, abs=1e-5)


@pytest.mark.parametrize("goal", [{}, {"next_item": "7"}, {"target": "7"}])
def test_attack_matches_the_python_api(service, model, checkpoint, goal):
    fields = {"sequence": HISTORY, "method": "paper", "budget": 2, "min_similarity": -1, **goal}
    response = service.post("/attack", json={"model": model, **fields})
    assert response == seqaudit.attack(checkpoint, **fields).model_dump(mode="json")
    assert response["edits"]


def test_appends_and_item_lists_match_the_python_api(service, inputs, checkpoint, log):
    fields = {"edits": ["append"], "min_similarity": -1}
    fields |= {"eligible_items": list(range(1, 80)), "attacker_items": list(range(60, 100))}
    response = service.post("/attack", json={"model": inputs["model"], "sequence": HISTORY, **fields})
    assert response == seqaudit.attack(checkpoint, HISTORY, **fields).model_dump(mode="json")
    assert [edit["position"] for edit in response["edits"]] == [len(HISTORY)]

    fields |= {"method": "exact", "users": 40, "targets": 2}
    job = service.post("/audit", json=inputs | fields)
    expected = seqaudit.audit(checkpoint, log, **fields).model_dump(mode="json")
    assert strip_timing(get_report(service, job["id"])) == strip_timing(expected)
    response = service.client.post("/audit", json=inputs | {"attacker_items": ["unknown"]})
    assert "knows none of attacker_items" in get_problem_detail(response, 422)


def test_attack_on_several_histories_with_another_models_similarity(service, model, checkpoint, log):
    similarity_checkpoint = log.with_name("other.safetensors")
    seqaudit.train(log, out=similarity_checkpoint, epochs=1, width=16, max_len=20, seed=1)
    fields = {"sequences": [HISTORY, HISTORY[:2]], "nearest": 3}
    similarity_model_id = service.upload("/models", "checkpoint", similarity_checkpoint)
    response = service.post("/attack", json={"model": model, "similarity_from": similarity_model_id, **fields})
    assert response == seqaudit.attack(checkpoint, similarity_from=similarity_checkpoint, **fields).model_dump(
        mode="json"
    )
    assert response != service.post("/attack", json={"model": model, **fields})


def test_the_guard_matches_the_python_api(service, model, checkpoint):
    fields = {"sequence": HISTORY, "guard_depth": 1}
    assert (
        service.post("/recommend", json={"model": model, **fields})
        == seqaudit.recommend(checkpoint, **fields).model_dump()
    )
    fields |= {"edits": ["append"], "min_similarity": -1}
    expected = seqaudit.attack(checkpoint, **fields).model_dump(mode="json")
    assert service.post("/attack", json={"model": model, **fields}) == expected


def test_json_requires_no_content_type(service, model):
    body = json.dumps({"model": model, "sequence": HISTORY})
    curl_headers = {"content-type": "application/x-www-form-urlencoded"}
    assert service.post("/recommend", content=body, headers=curl_headers)["items"]


def test_short_calls_store_nothing(service, model, data_dir):
    before = snapshot_storage(service, data_dir)
    for route in ("/recommend", "/attack"):
        service.post(route, json={"model": model, "sequence": HISTORY})
    assert snapshot_storage(service, data_dir) == before


@pytest.mark.parametrize("wait", [0, 1e-9])
def test_attack_that_exceeds_wait_becomes_a_job(service, model, wait):
    body = {"model": model, "sequences": [HISTORY] * 10}
    accepted = service.client.post("/attack", json=body | {"wait": wait})
    assert accepted.status_code == 202
    job_id = accepted.json()["id"]
    assert accepted.headers["location"] == f"/jobs/{job_id}"
    assert get_report(service, job_id) == service.post("/attack", json=body)
    assert "examples" in get_problem_detail(service.client.get(f"/jobs/{job_id}/examples"), 404)


def test_attack_whose_eta_exceeds_wait_becomes_a_job_early(service, inputs):
    # No rank exceeds this k, so the search never stops early.
    slow_fields = {"sequences": [HISTORY * 4] * 10_000, "method": "search", "k": 1000}
    slow_fields |= {"budget": 20, "queries": 2000, "min_similarity": -1}
    # wait=150 exceeds the HTTP client's timeout, so only an early 202 passes.
    accepted = service.client.post("/attack", json={"model": inputs["model"], "wait": 150} | slow_fields)
    assert accepted.status_code == 202
    service.post(f"/jobs/{accepted.json()['id']}/cancel")


def test_audit_matches_the_python_api(service, inputs, checkpoint, log, tmp_path):
    job = service.post("/audit", json=inputs | FAST_AUDIT)
    expected = seqaudit.audit(checkpoint, log, out=tmp_path, **FAST_AUDIT)
    assert strip_timing(get_report(service, job["id"])) == strip_timing(expected.model_dump(mode="json"))
    examples = service.client.get(f"/jobs/{job['id']}/examples")
    assert examples.content == (tmp_path / "examples.jsonl").read_bytes() != b""
    assert "json" in get_problem_detail(service.client.get(f"/jobs/{job['id']}/report?format=pdf"), 422)
    assert "already ended" in get_problem_detail(service.client.post(f"/jobs/{job['id']}/cancel"), 409)


def test_multipart_audit_stores_the_parsing_options(service, checkpoint, log):
    files = {"checkpoint": (checkpoint.name, checkpoint.read_bytes()), "data": (log.name, log.read_bytes())}
    form = {"spec": json.dumps(FAST_AUDIT), "options": '{"k_core": 20}'}
    job = service.post("/audit", files=files, data=form)
    data = seqaudit.load_data(log, k_core=20)
    expected = seqaudit.audit(checkpoint, data, **FAST_AUDIT).model_dump(mode="json")
    assert strip_timing(get_report(service, job["id"])) == strip_timing(expected)
    dataset = service.client.get(f"/datasets/{job['inputs']['dataset']}").json()
    assert (dataset["options"], dataset["users"]) == ({"k_core": 20}, data.summary.users)


def test_failed_audit_has_an_error_and_no_report(service, inputs):
    job_id = service.post("/audit", json=inputs | {"since": "2100-01-01"})["id"]
    job = wait_for_job(service, job_id, "failed")
    assert ("since" in job["error"], job["bad_input"]) == (True, True)
    assert "since" in get_problem_detail(service.client.get(f"/jobs/{job_id}/report"), 409)


def test_event_stream_ends_with_the_final_job_state(service, inputs):
    job_id = service.post("/audit", json=inputs | FAST_AUDIT)["id"]
    lines = service.client.get(f"/jobs/{job_id}/events").text.splitlines()
    events = [json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data:")]
    assert events[-1] == service.client.get(f"/jobs/{job_id}").json()
    assert events[-1]["status"] == "succeeded"
    assert "job-0" in get_problem_detail(service.client.get("/jobs/job-0/events"), 404)


def test_running_audit_blocks_no_other_queue_and_can_be_cancelled(service, inputs, log):
    running, queued = (service.post("/audit", json=inputs | SLOW_AUDIT)["id"] for _ in range(2))
    wait_for_job(service, running, "running")
    assert service.post("/attack", json={"model": inputs["model"], "sequence": HISTORY})["polluted"]
    assert service.upload("/datasets", "data", log)
    assert service.client.get(f"/jobs/{running}").json()["status"] == "running"
    assert "running" in get_problem_detail(service.client.get(f"/jobs/{running}/report"), 409)
    for path in (f"/jobs/{running}", f"/models/{inputs['model']}", f"/datasets/{inputs['dataset']}"):
        assert "cancel that job" in get_problem_detail(service.client.delete(path), 409)

    for job_id in (queued, running, running):
        assert service.post(f"/jobs/{job_id}/cancel")["status"] == "cancelled"
    assert service.client.delete(f"/jobs/{running}").status_code == 204
    assert get_report(service, service.post("/audit", json=inputs | FAST_AUDIT)["id"])["results"]
    assert service.client.get(f"/jobs/{queued}").json()["status"] == "cancelled"


def test_beauty_report_equals_the_cli_report(service, tmp_path):
    checkpoint, log = get_shared_path("checkpoints/paper-sasrec-beauty/model.pth"), get_shared_path("data/beauty.txt")
    with checkpoint.open("rb") as checkpoint_file, log.open("rb") as log_file:
        spec = json.dumps({"method": "paper", "users": 300, "targets": 1})
        job = service.post("/audit", files={"checkpoint": checkpoint_file, "data": log_file}, data={"spec": spec})
    http_report = get_report(service, job["id"])
    flags = ["--method", "paper", "--users", "300", "--targets", "1", "--out", str(tmp_path)]
    assert main(["audit", str(checkpoint), str(log), *flags]) == 0
    assert strip_timing(http_report) == strip_timing(json.loads((tmp_path / "report.json").read_text()))
    assert service.client.get(f"/jobs/{job['id']}/examples").content == (tmp_path / "examples.jsonl").read_bytes()
    assert http_report["coverage"]["eligible_users"] > 20_000


def test_metrics_count_requests_by_route_and_jobs_by_status(service, inputs):
    def get_counts():
        request_count = get_metric(service, "seqaudit_requests_total", route="GET /models/{id}", status="404")
        return request_count, get_metric(service, "seqaudit_jobs", kind="audit", status="succeeded")

    before = get_counts()
    service.client.get("/models/absent")
    get_report(service, service.post("/audit", json=inputs | FAST_AUDIT)["id"])
    assert get_counts() == (before[0] + 1, before[1] + 1)
    assert get_metric(service, "seqaudit_workers", queue="long") == 1
    assert get_metric(service, "seqaudit_stored_bytes", tenant="default") > 0


def test_concurrent_calls_succeed_during_an_audit(service, inputs):
    wait_for_job(service, service.post("/audit", json=inputs | SLOW_AUDIT)["id"], "running")
    body = {"model": inputs["model"], "sequence": HISTORY, "method": "paper"}
    with ThreadPoolExecutor(32) as clients:
        responses = list(clients.map(lambda _: service.post("/attack", json=body | {"wait": 100}), range(64)))
    assert all(response == responses[0] and response["polluted"] for response in responses)
