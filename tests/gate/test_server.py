"""The gate over REST, and the client."""

import json
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import seqaudit
from seqaudit.client import Client
from seqaudit.client.client import Connection
from seqaudit.core import retry
from tests.gate.support import FAST_FLAGS, FAST_SPEC, read_report, write_file
from tests.service.support import (
    SLOW_AUDIT,
    cancel_all_jobs,
    get_job,
    get_problem_detail,
    get_report,
    strip_timing,
    wait_until,
)
from tests.shared import get_shared_path


@pytest.fixture
def client(server):
    with Client(server) as client:
        yield client


@pytest.fixture
def resource_ids(client, fragile_model, log):
    return {"model": client.upload_model(fragile_model), "dataset": client.upload_dataset(log)}


@pytest.fixture
def no_retry_delay(monkeypatch):
    monkeypatch.setattr(retry, "RETRY_DELAYS", (0, 0))


def count_resources(service):
    return [service.client.get(f"/{kind}").json()["total"] for kind in ("models", "datasets", "jobs")]


def test_the_client_sends_an_item_list_larger_than_a_text_field(client, resource_ids):
    eligible_items = [*map(str, range(200)), *(f"{index:0500}" for index in range(2500))]
    report = client.audit(**resource_ids, method="random", users=5, targets=0, eligible_items=eligible_items)
    assert report.pairing.item_lists == {"eligible_items": sorted(eligible_items)}


def test_the_remote_report_equals_the_local_one_and_uploads_are_reused(
    run_cli, service, server, fragile_model, log, baseline
):
    policy, titles = (
        write_file("p.toml", "[limits]\nmax_regression = 0.2"),
        write_file("t.csv", 'item_id,title\n1,"Ünö, <b>"\n'),
    )
    args = "audit", fragile_model, log, "--policy", policy, "--baseline", baseline, "--titles", titles, *FAST_FLAGS
    assert run_cli(*args, "--out", "local")[0] == run_cli(*args, "--out", "remote", "--server", server)[0] == 1
    assert strip_timing(read_report("remote")) == strip_timing(read_report("local"))
    assert json.loads(Path("remote/pairing.json").read_text())["titles"] == {"1": "Ünö, <b>"}
    for name in ("examples.jsonl", "pairing.json", "report.sarif"):
        assert Path("remote", name).read_bytes() == Path("local", name).read_bytes()

    model_count, dataset_count, job_count = count_resources(service)
    script = "import sys; from seqaudit.cli.main import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, *args, "--out", "again", "--server", server])
    assert output.split()[-2:] == [b"1", b"False"]
    assert count_resources(service) == [model_count, dataset_count, job_count + 1]


def test_different_read_options_create_a_separate_dataset(client, log):
    assert client.upload_dataset(log) == client.upload_dataset(log) != client.upload_dataset(log, k_core=10)


def test_a_baseline_is_a_job_an_object_or_a_file(service, client, resource_ids, baseline_model, audit_directory):
    first = service.post("/audit", json=resource_ids | FAST_SPEC | {"model": client.upload_model(baseline_model)})["id"]
    body = resource_ids | {"policy": FAST_SPEC | {"limits": {"max_regression": 0.2}}}
    get_report(service, first)
    jobs = [
        service.post("/audit", json=body | {"baseline": first}),
        service.post("/audit", json=body | {"baseline": read_report(audit_directory)}),
        service.post(
            "/audit",
            data={"spec": json.dumps(body)},
            files={"baseline": (audit_directory / "report.json").read_bytes()},
        ),
    ]
    reports = [get_report(service, job["id"]) for job in jobs]
    assert [report["verdict"] for report in reports] == ["fail"] * 3
    assert [report["baseline"]["paired"] for report in reports] == [True, False, False]
    assert reports[1]["checks"] == reports[2]["checks"]


def test_pairing_json_is_downloaded_and_enables_a_paired_comparison(
    run_cli, server, baseline_model, fragile_model, log
):
    assert run_cli("audit", baseline_model, log, "--out", "first", "--server", server, *FAST_FLAGS)[0] == 0
    arguments = "audit", fragile_model, log, "--baseline", "first", *FAST_FLAGS
    assert (
        run_cli(*arguments, "--out", "local")[0] == run_cli(*arguments, "--out", "remote", "--server", server)[0] == 1
    )
    assert read_report("remote")["baseline"]["paired"]
    assert read_report("remote")["checks"] == read_report("local")["checks"]


def test_an_invalid_policy_or_baseline_is_rejected_at_submission(service, resource_ids, audit_directory):
    initial_counts = count_resources(service)
    for fields, status, expected_message in [
        ({"policy": {"limits": {"max_drop": 1}}}, 422, "policy.limits.max_drop"),
        ({"policy": "/etc/policy.toml"}, 422, "policy"),
        ({"policy": {"k": 5}, "k": 10}, 422, "differ in k"),
        ({"policy": {"target": ["absent"]}}, 422, "'absent'"),
        ({"baseline": str(audit_directory)}, 404, "no job"),
        ({"baseline": {}}, 422, "report.json"),
        ({"baseline": read_report(audit_directory)}, 422, "different settings: method"),
        ({"titles": "/etc/titles.csv"}, 422, "titles"),
    ]:
        assert expected_message in get_problem_detail(service.client.post("/audit", json=resource_ids | fields), status)
    form = {"data": {"spec": json.dumps(resource_ids)}, "files": {"items": b"1"}}
    assert "items: omit it" in get_problem_detail(service.client.post("/audit", **form), 422)
    assert count_resources(service) == initial_counts


def test_an_idempotency_key_reuses_a_job_only_for_an_identical_request(service, resource_ids):
    def submit_audit(**fields):
        return service.post("/audit", json=resource_ids | FAST_SPEC | fields, headers={"Idempotency-Key": "same"})["id"]

    assert submit_audit(users=30) == submit_audit(users=30) != submit_audit(users=31)


def test_remote_exit_codes_match_local_exit_codes(run_cli, server, baseline_model, log, monkeypatch, no_retry_delay):
    unknown_items_log = write_file("unknown_items.csv", "user,item\n1,a\n1,b\n")
    for data, flags, expected_exit_code in [
        (unknown_items_log, [], 2),
        (log, ["--target=absent"], 2),
        (log, ["--users=5", "--targets=0"], 3),
    ]:
        args = "audit", baseline_model, data, "--out", "out", *flags
        assert run_cli(*args)[0] == run_cli(*args, "--server", server)[0] == expected_exit_code
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        assert run_cli(*args, "--server", f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}")[0] == 4
    assert not list(Path("out").glob("[!.]*"))
    assert run_cli(*args, "--server", "no scheme")[0] == 2
    for key in ("wrong", "", "two\nlines"):
        monkeypatch.setenv("SEQAUDIT_API_KEY", key)
        exit_code, output = run_cli(*args, "--server", server)
        assert (exit_code, "key" in output) == (2, True)


@contextmanager
def run_lossy_proxy(service):
    """Run a proxy that forwards every request, but replaces the first successful response per path with a 502."""
    dropped_paths = set()

    class Proxy(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            response = service.client.request(self.command, self.path, content=body, headers=dict(self.headers))
            is_dropped = self.path not in dropped_paths and response.is_success
            dropped_paths.update([self.path] if is_dropped else [])
            self.send_response(502 if is_dropped else response.status_code)
            self.send_header("content-type", response.headers["content-type"])
            self.end_headers()
            self.wfile.write(response.content)

        do_GET = do_POST = forward_request

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


def test_dropped_responses_do_not_duplicate_uploads_or_jobs(service, server, baseline_model, log, no_retry_delay):
    initial_counts = count_resources(service)
    with run_lossy_proxy(service) as url, Client(url) as client:
        dataset = client.upload_dataset(log, k_core=2)
        report = client.audit(client.upload_model(baseline_model, dataset=dataset), dataset, **FAST_SPEC)
    assert report.examples
    assert count_resources(service) == [total + 1 for total in initial_counts]


def test_an_interrupted_client_cancels_its_job(service, client, resource_ids):
    def raise_interrupt(stage, done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.audit(**resource_ids, progress=raise_interrupt, **SLOW_AUDIT)
    assert service.client.get("/jobs").json()["items"][0]["status"] == "cancelled"


def test_an_interruption_during_submission_cancels_the_job(service, client, resource_ids, monkeypatch):
    post, jobs = Connection.post, []

    def interrupt_first_response(self, *arguments):
        response = post(self, *arguments)
        if not jobs:
            jobs.append(json.loads(response)["id"])
            raise KeyboardInterrupt
        return response

    monkeypatch.setattr(Connection, "post", interrupt_first_response)
    with pytest.raises(KeyboardInterrupt):
        client.audit(**resource_ids, **SLOW_AUDIT)
    status = get_job(service, jobs[0])["status"]
    cancel_all_jobs(service.client)
    assert status == "cancelled"


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_a_terminated_command_cancels_its_job(service, server, baseline_model, log, tmp_path, signal_number):
    job_count = count_resources(service)[2]
    flags = ["--users=all", "--targets=60", "--budget=20", "--min-similarity=-1", f"--server={server}"]
    command = [sys.executable, "-m", "seqaudit", "audit", baseline_model, log, "--out", tmp_path, *flags]
    # The test runner may itself ignore the signal, as under nohup.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL)) as process:
        wait_until(lambda: count_resources(service)[2] > job_count)
        process.send_signal(signal_number)
    status = service.client.get("/jobs").json()["items"][0]["status"]
    cancel_all_jobs(service.client)
    assert (status, process.returncode) == ("cancelled", 128 + signal_number)


def test_the_client_accepts_numpy_values_tuples_and_ranges(client, baseline_model, log, resource_ids):
    assert client.upload_dataset(log, k_core=np.int64(3)) == client.upload_dataset(log, k_core=3)
    weights, items = baseline_model.with_suffix(".weights.pt"), baseline_model.with_suffix(".weights.items.txt")
    models = {client.upload_model(weights, items=items, settings={"heads": heads}) for heads in (np.int64(2), 2)}
    assert len(models) == 1
    fields = {"users": np.int64(20), "budget": range(1, 3), "edits": ("delete",), "target": np.array([1, 2])}
    settings = client.audit(**resource_ids, **fields).settings
    assert (settings.users, settings.budget, settings.edits, settings.target) == (20, [1, 2], ["delete"], ["1", "2"])


def test_the_server_infers_missing_checkpoint_settings_from_the_log(service, client):
    [checkpoint], log = (
        get_shared_path("checkpoints/recbole-sasrec").glob("*.pth"),
        get_shared_path("data/ml-100k.inter"),
    )
    expected, titles = seqaudit.load_model(checkpoint, data=log).summary, log.with_suffix(".item")
    with pytest.raises(seqaudit.InputError, match="does not save item ids"):
        client.upload_model(checkpoint)
    model = client.upload_model(checkpoint, extra=[titles], dataset=client.upload_dataset(log))
    assert service.client.get(f"/models/{model}").json()["assumptions"] == expected.assumptions

    files = {"checkpoint": checkpoint, "data": log, "extra": titles, "titles": titles}
    spec = json.dumps({"method": "random", "users": 50, "targets": 1})
    job = service.post(
        "/audit", files={name: (path.name, path.read_bytes()) for name, path in files.items()}, data={"spec": spec}
    )
    report = get_report(service, job["id"])
    assert report["model"] == expected.model_dump()
    assert report["results"][1]["target"] in report["titles"]


@pytest.mark.parametrize(
    ("name", "settings"), [("replay-sasrec", {"heads": 2, "activation": "relu"}), ("replay-sasrec-legacy", {})]
)
def test_replay_id_directories_are_uploaded_with_the_checkpoint(run_cli, server, name, settings):
    checkpoint, log = get_shared_path(f"checkpoints/{name}/model.ckpt"), get_shared_path("data/ml-100k.inter")
    flags = [
        "--method=random",
        "--users=50",
        "--targets=0",
        *(f"--set={key}={value}" for key, value in settings.items()),
    ]
    exit_code, output = run_cli("audit", checkpoint, log, *flags, "--out", "remote", "--server", server)
    assert exit_code in (0, 3), output  # with 50 users the verdict may be inconclusive
    assumptions = read_report("remote")["model"]["assumptions"]
    assert assumptions == seqaudit.load_model(checkpoint, settings=settings).summary.assumptions
    assert any(".replay/init_args.json" in assumption for assumption in assumptions)
