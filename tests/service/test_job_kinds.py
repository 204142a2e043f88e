"""Jobs other than the audit return the same results as the Python API."""

import io
import json

import pytest
import torch

import seqaudit
from tests.service.support import (
    FAST_AUDIT,
    HISTORY,
    find_worker,
    get_job,
    get_problem_detail,
    get_report,
    strip_timing,
    upload_model_and_dataset,
    wait_for_job,
    wait_until,
)

TRAINING = {"epochs": 2, "width": 16, "max_len": 20}
LONG_TRAINING = TRAINING | {"epochs": 10_000, "patience": 10_000}


def fetch_bytes(service, path):
    return service.client.get(path).raise_for_status().content


def assert_scores_match(service, model_id, expected, tmp_path):
    """Assert that the stored model scores like `expected`, both over HTTP and after a download."""
    (tmp_path / "fetched.safetensors").write_bytes(fetch_bytes(service, f"/models/{model_id}/files/model.safetensors"))
    expected_scores = seqaudit.recommend(expected, HISTORY).scores
    assert service.post("/recommend", json={"model": model_id, "sequence": HISTORY})["scores"] == pytest.approx(
        expected_scores, abs=0.01
    )
    assert seqaudit.recommend(tmp_path / "fetched.safetensors", HISTORY).scores == pytest.approx(
        expected_scores, abs=0.01
    )


def test_multipart_train_stores_a_model_and_its_library_weights(service, inputs, log, checkpoint, tmp_path):
    files = {"data": (log.name, log.read_bytes())}
    job_id = service.post("/train", files=files, data={"spec": json.dumps(TRAINING)})["id"]
    assert get_report(service, job_id)
    model = get_job(service, job_id)["model"]
    assert_scores_match(service, model, checkpoint, tmp_path)
    assert torch.load(io.BytesIO(fetch_bytes(service, f"/models/{model}/files/model.weights.pt")), weights_only=True)
    assert [file["name"] for file in service.client.get(f"/jobs/{job_id}/files").json()] == ["report.json", "report.md"]
    assert service.client.delete(f"/jobs/{job_id}").is_success
    assert get_report(service, service.post("/audit", json=inputs | {"model": model} | FAST_AUDIT)["id"])["results"]


def test_training_is_preempted_resumes_after_a_kill_and_retains_its_model_on_cancel(
    service, connect_client, store, inputs, checkpoint, log
):
    def get_completed_steps():
        def get_training_progress():
            progress = get_job(service, job_id)["progress"]
            return progress and progress["stage"] == "training" and progress

        return wait_until(get_training_progress)["done"]

    other_tenant = connect_client()
    other_inputs = upload_model_and_dataset(other_tenant, checkpoint, log)
    job_id = service.post("/train", json={"dataset": inputs["dataset"]} | LONG_TRAINING)["id"]
    wait_for_job(service, job_id, "running")
    assert get_report(other_tenant, other_tenant.post("/audit", json=other_inputs | FAST_AUDIT)["id"])["results"]
    assert get_job(service, job_id)["status"] == "running"

    steps_before_kill = wait_until(lambda: get_completed_steps() > 3 and get_completed_steps())
    resume_blobs = set()
    wait_until(lambda: resume_blobs.add(store.get_files(f"{job_id}/work").get("resume")) or len(resume_blobs) == 3)
    find_worker(service.process, "long").kill()
    wait_until(lambda: get_job(service, job_id)["interruptions"])
    steps_after_kill = get_completed_steps()
    wait_until(lambda: get_completed_steps() != steps_after_kill)
    assert get_completed_steps() >= steps_before_kill

    job = service.post(f"/jobs/{job_id}/cancel")
    assert job["status"] == "cancelled"
    assert service.post("/recommend", json={"model": job["model"], "sequence": HISTORY})["items"]
    assert "cancelled" in get_problem_detail(service.client.get(f"/jobs/{job_id}/report"), 409)
    assert not store.get_files(f"{job_id}/work")


def test_debug_data_matches_the_python_api(service, inputs, log, tmp_path):
    fields = {"steps": 2, "sweeps": 3, "folds": 2, "shares": [0.01]}
    job_id = service.post("/debug-data", json={"dataset": inputs["dataset"]} | fields)["id"]
    seqaudit.debug_data(log, out=tmp_path, **fields)
    assert strip_timing(get_report(service, job_id)) == strip_timing(json.loads((tmp_path / "report.json").read_text()))
    file_names = {file["name"] for file in service.client.get(f"/jobs/{job_id}/files").json()}
    assert file_names == {path.name for path in tmp_path.glob("[!.]*")}
    assert (
        fetch_bytes(service, f"/jobs/{job_id}/files/suspect_rows.csv") == (tmp_path / "suspect_rows.csv").read_bytes()
    )
    assert "checkpoint" in get_problem_detail(service.client.post("/debug-data", files={"checkpoint": b"x"}), 422)


def test_harden_stores_the_new_model_and_its_report(service, inputs, checkpoint, log, tmp_path):
    fields = {"epochs": 1, "users": 50, "targets": 0, "nearest": 2, "comparison_users": 0}
    job_id = service.post("/harden", json=inputs | fields)["id"]
    expected = seqaudit.harden(checkpoint, log, **fields)
    assert get_report(service, job_id)["before"] == expected.report.before.model_dump(mode="json")
    for report_format in ("markdown", "html"):
        assert b"NDCG" in fetch_bytes(service, f"/jobs/{job_id}/report?format={report_format}")
    model = get_job(service, job_id)["model"]
    assert_scores_match(service, model, expected.model, tmp_path)
    assert torch.load(io.BytesIO(fetch_bytes(service, f"/models/{model}/files/model.weights.pt")), weights_only=True)


def test_extract_enforces_its_policy_and_rejects_an_llm_endpoint(service, inputs, checkpoint, log):
    fields = {"queries": 300, "epochs": 1, "length": 8, "width": 8, "users": 50, "transfer_users": 10, "targets": 1}
    policy = {"list_length": 10, "limits": {"max_extraction_agreement": 0.0}}
    job_id = service.post("/extract", json=inputs | fields | {"policy": policy})["id"]
    expected, report = seqaudit.extract(checkpoint, log, policy=policy, **fields), get_report(service, job_id)
    assert (report["verdict"], report["settings"]) == (expected.verdict, expected.settings)
    metrics = get_job(service, job_id)["summary"]["metrics"]
    assert metrics == {"agreement_at_10": report["extraction"]["agreement_at_10"]}
    assert report["checks"][0]["limit"] == "max_extraction_agreement"
    assert all(fetch_bytes(service, f"/jobs/{job_id}/files/{name}") for name in ("copy.safetensors", "report.html"))
    for invalid_fields, cause in [
        ({"generator": "llm"}, "titles"),
        ({"llm_url": "http://127.0.0.1:9"}, "llm_url"),
        ({"policy": policy, "list_length": 20}, "list_length"),
    ]:
        assert cause in get_problem_detail(service.client.post("/extract", json=inputs | invalid_fields), 422)
