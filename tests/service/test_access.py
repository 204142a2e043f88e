"""Every route in the OpenAPI document is requested with no key, another tenant's key, and each restricted key."""

import json
import re
import socket

import httpx
import pytest

from seqaudit.cli.main import main
from tests.service.support import (
    FAST_AUDIT,
    HISTORY,
    get_problem_detail,
    get_report,
    upload_model_and_dataset,
    wait_for_job,
    wait_until,
)
from workers.kinds import JOB_KINDS

PUBLIC_ROUTES = {"/healthz", "/readyz"}
LIST_ROUTES = {"/models", "/datasets", "/jobs"}


@pytest.fixture(scope="module")
def routes(service):
    paths = service.client.get("/openapi.json").json()["paths"]
    assert paths.keys() >= {"/models/{id}", "/metrics", *PUBLIC_ROUTES, *(f"/{kind}" for kind in JOB_KINDS)}
    return [(method.upper(), path) for path in paths for method in paths[path]]


@pytest.fixture(scope="module")
def records(service, model, dataset):
    """A record of each kind, keyed by its route."""
    job = service.post("/audit", json={"model": model, "dataset": dataset} | FAST_AUDIT)["id"]
    get_report(service, job)
    ids = {"models": model, "datasets": dataset, "jobs": job}
    return {kind: service.client.get(f"/{kind}/{id}").json() for kind, id in ids.items()}


def format_path(path, records):
    kind = path.split("/")[1]
    return path.format(**records.get(kind, {}) | {"name": "ids.json" if kind == "models" else "report.json"})


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic eDp5"}])
def test_non_public_routes_require_a_key(service, routes, records, headers):
    with httpx.Client(base_url=service.client.base_url, headers=headers, trust_env=False) as unauthenticated_client:
        for method, path in routes:
            response = unauthenticated_client.request(method, format_path(path, records), content=b"{not json")
            if path in PUBLIC_ROUTES:
                assert response.status_code == 200
            else:
                assert "key" in get_problem_detail(response, 401).lower()


def test_missing_key_is_rejected_before_the_body_is_sent(service, routes, records):
    for path in (format_path(path, records) for method, path in routes if method == "POST"):
        with socket.create_connection(("127.0.0.1", service.client.base_url.port), timeout=60) as connection:
            headers = "Host: here\r\nContent-Type: multipart/form-data; boundary=x\r\nContent-Length: 1000"
            connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
            assert connection.recv(12) == b"HTTP/1.1 401"


def test_records_of_another_tenant_are_indistinguishable_from_missing_ones(
    service, connect_client, routes, records, checkpoint, log
):
    other_tenant = connect_client()
    foreign_ids = {"model": records["models"]["id"], "dataset": records["datasets"]["id"]}
    absent = {kind: {"id": "absent", "fingerprint": "absent"} for kind in records}

    def get_404_detail(method, path, **options):
        """Return the detail of the 404 response, with ids masked."""
        detail = get_problem_detail(other_tenant.client.request(method, path, **options), 404)
        return re.sub(r"\w+-[0-9a-f]{24}", "absent", detail)

    for method, path in routes:
        if "{" in path:
            assert get_404_detail(method, format_path(path, records)) == get_404_detail(
                method, format_path(path, absent)
            )
            assert method != "GET" or service.client.get(format_path(path, records)).is_success
        elif path in LIST_ROUTES:
            assert other_tenant.client.get(path).json() == {"items": [], "total": 0}
        elif path == "/key":
            assert other_tenant.client.get(path).json()["tenant"] != "default"
        elif path == "/metrics":
            get_problem_detail(other_tenant.client.get(path), 403)
        elif path in ("/recommend", "/attack"):
            assert get_404_detail(method, path, json={"model": foreign_ids["model"], "sequence": HISTORY})
        elif path not in PUBLIC_ROUTES:
            assert get_404_detail(
                method, path, json={field: foreign_ids[field] for field in JOB_KINDS[path[1:]].inputs}
            )

    own_ids = upload_model_and_dataset(other_tenant, checkpoint, log)
    for kind in JOB_KINDS.keys() - {"attack"}:
        for field in JOB_KINDS[kind].inputs:
            body = {name: own_ids[name] for name in JOB_KINDS[kind].inputs} | {field: foreign_ids[field]}
            assert get_404_detail("POST", f"/{kind}", json=body)
            assert get_404_detail("POST", f"/{kind}", files={"spec": (None, json.dumps(body))})
    for foreign_fields in ({"similarity_from": foreign_ids["model"]}, {"baseline": records["jobs"]["id"]}):
        assert get_404_detail("POST", "/audit", json=own_ids | foreign_fields)
    for wait in (0, 30):
        body = {"model": own_ids["model"], "sequence": HISTORY, "similarity_from": foreign_ids["model"], "wait": wait}
        assert get_404_detail("POST", "/attack", json=body)
    assert get_404_detail("POST", "/models", files={"checkpoint": b"x"}, data={"dataset": foreign_ids["dataset"]})

    # Identical blobs are deduplicated, but a deletion by one tenant does not affect the other.
    assert other_tenant.client.delete(f"/models/{own_ids['model']}").status_code == 204
    assert service.client.get(f"/models/{foreign_ids['model']}/files/model.safetensors").is_success
    assert all(service.client.get(f"/{kind}/{record['id']}").json() == record for kind, record in records.items())


def test_read_and_metrics_keys_are_restricted_to_their_routes(connect_client, routes, records):
    reader, scraper = connect_client("default", "read"), connect_client("default", "metrics")
    for method, path in routes:
        if path not in PUBLIC_ROUTES:
            reader_response, scraper_response = (
                connection.client.request(method, format_path(path, records)) for connection in (reader, scraper)
            )
            is_readable = method == "GET" and path not in ("/metrics", "/datasets/{id}/history")
            assert reader_response.status_code == (200 if is_readable else 403), path
            assert scraper_response.status_code == (200 if path == "/metrics" else 403)


def test_idempotency_keys_are_scoped_by_tenant_and_cover_uploads(service, connect_client, checkpoint, log):
    def post_twice(connection, route, **options):
        first, second = (connection.post(route, headers={"Idempotency-Key": "same"}, **options)["id"] for _ in range(2))
        assert first == second
        return first

    other_tenant, data = connect_client(), {"data": ("log.csv", log.read_bytes())}
    assert post_twice(other_tenant, "/datasets", files=data) != post_twice(service, "/datasets", files=data)
    model = post_twice(other_tenant, "/models", files={"checkpoint": checkpoint.read_bytes()})
    post_twice(other_tenant, "/attack", json={"model": model, "sequence": HISTORY, "wait": 0})
    post_twice(other_tenant, "/audit", files=data, data={"spec": json.dumps({"model": model} | FAST_AUDIT)})
    assert [other_tenant.client.get(f"/{kind}").json()["total"] for kind in ("models", "datasets", "jobs")] == [1, 2, 2]


def test_keys_are_created_listed_and_revoked_on_a_running_service(service, data_dir, capsys):
    def run_keys_command(*arguments):
        exit_code = main(["keys", *arguments, "--data-dir", str(data_dir)])
        return exit_code, "".join(capsys.readouterr()).strip()

    _, key = run_keys_command("create", "dashboard", "--tenant", "search-team", "--read-only")
    headers = {"Authorization": f"Bearer {key}"}
    assert service.client.get("/jobs", headers=headers).json()["total"] == 0
    assert "dashboard\tsearch-team\tread\t" in run_keys_command("list")[1]
    assert key not in run_keys_command("list")[1]
    for arguments in (["create", "dashboard"], ["create", "two words"], ["revoke", "absent"]):
        assert run_keys_command(*arguments)[0] == 2
    assert run_keys_command("revoke", "dashboard")[0] == 0
    get_problem_detail(service.client.get("/jobs", headers=headers), 401)
    assert "dashboard\tsearch-team\trevoked\t" in run_keys_command("list")[1]


def test_log_is_json_with_ids_and_contains_no_key_or_history(service, service_log, model):
    key = service.client.headers["Authorization"].removeprefix("Bearer ")
    body = {"model": model, "sequence": ["3", "private-item"]}
    assert "private-item" in get_problem_detail(service.client.post("/attack", json=body), 422)
    for path in (f"/{key}", f"/jobs/{key}", f"/jobs?key={key}"):
        service.client.get(path)
    accepted = service.client.post("/attack", json=body | {"wait": 0})
    job_id, request_id = accepted.json()["id"], accepted.headers["x-request-id"]
    assert "private-item" in wait_for_job(service, job_id, "failed")["error"]

    wait_until(lambda: re.search(f"The job failed.*{job_id}", service_log.read_text()))
    text = service_log.read_text()
    assert key not in text
    assert "private-item" not in text
    lines = [json.loads(line) for line in text.splitlines()]
    submission_record, response_record = (line for line in lines if line.get("request_id") == request_id)
    assert submission_record["job_id"] == job_id
    assert [response_record[name] for name in ("route", "status", "tenant")] == ["POST /attack", 202, "default"]
    assert len({line["pid"] for line in lines if line.get("job_id") == job_id}) == 2
