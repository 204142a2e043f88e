"""Gating through the REST API with curl: `require_pass`, `require_gate` and policy uploads."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.gate.support import FAST_SPEC
from tests.service.support import (
    SLOW_AUDIT,
    get_problem_detail,
    get_report,
    upload_model_and_dataset,
    wait_for_job,
    wait_until,
)

API_DOCS_PATH = Path(__file__).parents[2] / "docs/api.md"
SETTINGS_TOML = "".join(f"{name} = {json.dumps(value)}\n" for name, value in FAST_SPEC.items())
LENIENT_POLICY = SETTINGS_TOML + "[limits]\nmin_clean_ndcg = 0.0\n"


@pytest.fixture(scope="module")
def resource_ids(service, baseline_model, log):
    return upload_model_and_dataset(service, baseline_model, log)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize(
    ("policy", "exit_code", "expected"),
    [
        (LENIENT_POLICY, 0, '"verdict":"pass"'),
        (SETTINGS_TOML + "[limits]\nmin_clean_ndcg = 1.0\n", 22, "verdict is fail"),
        ("users = 5\ntargets = 0\n[limits]\nmax_ndcg_drop = 1.0\n", 22, "verdict is inconclusive"),
        (SETTINGS_TOML, 22, "would be not_gated"),
        ('since = "2999-01-01"\n' + LENIENT_POLICY, 22, '"status":422'),
    ],
    ids=["pass", "fail", "inconclusive", "not gated", "failed job"],
)
def test_the_documented_command_succeeds_only_on_a_pass(
    server, baseline_model, log, tmp_path, policy, exit_code, expected
):
    [command] = re.findall(r"```sh\n(curl [^`]*require_pass[^`]*)```", API_DOCS_PATH.read_text())
    shutil.copy(baseline_model, tmp_path / "model.safetensors")
    shutil.copy(log, tmp_path / "log.csv")
    (tmp_path / "seqaudit.toml").write_text(policy)
    assert "http://127.0.0.1:8000" in command
    command = command.replace("http://127.0.0.1:8000", server.rstrip("/")).replace("curl ", "curl --disable ")
    result = subprocess.run(["sh", "-c", command], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, expected in result.stdout) == (exit_code, True), result.stdout


def test_an_uploaded_policy_sets_the_jobs_verdict(service, resource_ids):
    files = {"policy": ("seqaudit.toml", SETTINGS_TOML + "[limits]\nmin_clean_ndcg = 1.0\n")}
    job = service.post("/audit", data={"spec": json.dumps(resource_ids), "require_gate": "true"}, files=files)
    assert job["verdict"] is None
    assert (
        wait_for_job(service, job["id"], "succeeded")["verdict"] == get_report(service, job["id"])["verdict"] == "fail"
    )


@pytest.mark.parametrize(
    ("spec", "fields", "policy", "expected_message"),
    [
        ({"require_gate": True}, {}, SETTINGS_TOML, "not_gated"),
        ({}, {"require_gate": "maybe"}, LENIENT_POLICY, "true or false"),
        ({"require_gate": False}, {"require_gate": "true"}, LENIENT_POLICY, "not both"),
        ({"policy": FAST_SPEC}, {}, LENIENT_POLICY, "not both"),
        ({}, {}, "[limits", "seqaudit.toml"),
        ({}, {}, "", "empty"),
        ({}, {}, "#" * 2**21, "1 MB"),
    ],
    ids=range(7),
)
def test_invalid_gate_fields_are_rejected(service, resource_ids, spec, fields, policy, expected_message):
    data, files = {"spec": json.dumps(resource_ids | spec)} | fields, {"policy": ("seqaudit.toml", policy)}
    assert expected_message in get_problem_detail(service.client.post("/audit", data=data, files=files), 422)


def test_require_gate_is_accepted_in_a_json_body(service, resource_ids):
    assert "not_gated" in get_problem_detail(
        service.client.post("/audit", json=resource_ids | {"require_gate": True}), 422
    )


def test_a_disconnect_cancels_the_awaited_job(service, resource_ids):
    job_count = service.client.get("/jobs").json()["total"]
    body = resource_ids | SLOW_AUDIT | {"policy": {"limits": {"min_clean_ndcg": 0.0}}, "require_pass": True}
    with pytest.raises(httpx.ReadTimeout):
        service.client.post("/audit", json=body, timeout=httpx.Timeout(120, read=1))
    wait_until(lambda: service.client.get("/jobs").json()["total"] > job_count)
    assert wait_for_job(service, service.client.get("/jobs").json()["items"][0]["id"], "cancelled")["verdict"] is None
