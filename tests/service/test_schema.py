"""Schemathesis builds requests from the OpenAPI document. With FULL_SCHEMA_TEST=1 it builds many more."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from tests.service.support import FAST_AUDIT, HISTORY, cancel_all_jobs, get_report, upload_model_and_dataset

IS_FULL = bool(os.environ.get("FULL_SCHEMA_TEST"))


def substitute_real_ids(document, ids, job_id):
    """Restrict ids to existing ones: generated ids all return 404, which leaves most of each route untested."""
    ids_by_route = {"models": ids["model"], "datasets": ids["dataset"], "jobs": job_id}
    real_schemas = {field: {"enum": [id]} for field, id in ids.items()} | {"sequence": {"enum": [HISTORY]}}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            for parameter in operation.get("parameters", ()):
                if parameter["name"] == "id" and method != "delete":
                    parameter["schema"] = {"enum": [ids_by_route[path.split("/")[1]], "absent"]}
            if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
                fields = body["schema"]["properties"]
                fields |= {field: real_schemas[field] for field in real_schemas if field in fields}
                if "wait" in fields:
                    fields["wait"]["maximum"] = 1
                    body["schema"]["required"] += ["sequence", "wait"]
    return document


@contextmanager
def cancel_jobs_periodically(tenant):
    """Cancel the jobs that Schemathesis submits, which would compete with it for the CPU."""

    def cancel_until_done():
        while not done.wait(1):
            cancel_all_jobs(tenant.client)

    done = threading.Event()
    thread = threading.Thread(target=cancel_until_done)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_schemathesis_finds_no_server_error(connect_client, checkpoint, log, tmp_path):
    tenant = connect_client()
    ids = upload_model_and_dataset(tenant, checkpoint, log)
    job_id = tenant.post("/audit", json=ids | FAST_AUDIT)["id"]
    get_report(tenant, job_id)
    document = substitute_real_ids(tenant.client.get("/openapi.json").json(), ids, job_id)
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    options = {
        "--url": tenant.client.base_url,
        "--checks": "not_a_server_error",
        "--phases": "coverage,fuzzing" if IS_FULL else "fuzzing",
        "--mode": "all" if IS_FULL else "positive",
        "--max-examples": 25 if IS_FULL else 4,
        "--seed": 0,
        "--header": f"Authorization: {tenant.client.headers['Authorization']}",
        "--request-timeout": 120,
        "--suppress-health-check": "all",
        "--generation-database": "none",
    }
    command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json"]
    command += [f"{name}={value}" for name, value in options.items()]
    with cancel_jobs_periodically(tenant):
        process = subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"NO_PROXY": "127.0.0.1"}, capture_output=True, text=True
        )
    print(process.stdout, process.stderr)
    assert process.returncode == 0
