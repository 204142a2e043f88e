"""Service startup, graceful shutdown and crash recovery."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from unittest.mock import patch

from app.local_service import build_environment, run_local_service
from seqaudit.cli.main import main
from tests.service.support import (
    FAST_AUDIT,
    HISTORY,
    MAX_TRIES,
    SLOW_AUDIT,
    count_running_tasks,
    find_broker,
    find_worker,
    get_metric,
    get_problem_detail,
    get_report,
    has_exited,
    list_descendants,
    upload_model_and_dataset,
    wait_for_job,
    wait_until,
)
from workers.processes import build_module_command


def accepts_connections(service):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", service.client.base_url.port)) == 0


def test_jobs_survive_sigkill_and_sigint_drains_requests(tmp_path, checkpoint, log):
    data_directory = tmp_path / ("deep" * 30)  # exceeds the Unix socket path limit
    with run_local_service(data_directory, api_key="") as first:
        assert first.client.base_url.host == "127.0.0.1"
        assert get_problem_detail(first.client.get("/jobs"), 401)
        key = re.search(r"sqa_\S+", first.startup_output)[0]
        first.client.headers["Authorization"] = f"Bearer {key}"
        inputs = upload_model_and_dataset(first, checkpoint, log)
        finished, running, queued = (
            first.post("/audit", json=inputs | spec)["id"] for spec in (FAST_AUDIT, SLOW_AUDIT, FAST_AUDIT)
        )
        report = get_report(first, finished)
        wait_for_job(first, running, "running")
        children = list_descendants(first.process)
        first.process.kill()
        wait_until(lambda: all(map(has_exited, children)))

    with run_local_service(data_directory, api_key="", drain_seconds="60") as second:
        assert "key" not in second.startup_output
        second.client.headers["Authorization"] = f"Bearer {key}"
        assert get_report(second, finished) == report
        wait_until(lambda: wait_for_job(second, running, "running")["interruptions"] == 1)
        second.post(f"/jobs/{running}/cancel")
        assert get_report(second, queued)["results"] == report["results"]

        children = list_descendants(second.process)
        body = json.dumps({"model": inputs["model"], "sequence": HISTORY}).encode()

        def stream_body_with_sigint():
            yield body[:9]
            wait_until(
                lambda: get_metric(second, "seqaudit_workers")
            )  # ensures that the server has read the first chunk
            second.process.send_signal(signal.SIGINT)
            wait_until(lambda: not accepts_connections(second))
            yield body[9:]

        assert second.post("/attack", content=stream_body_with_sigint())["polluted"]
        assert second.process.wait() == 0
        assert not any(child.is_running() for child in children)
    assert not list(data_directory.glob("scratch/*"))
    assert not any(key.encode() in path.read_bytes() for path in data_directory.rglob("*") if path.is_file())


def test_job_fails_after_max_tries_worker_crashes(service, inputs):
    job_id = service.post("/audit", json=inputs | SLOW_AUDIT)["id"]
    for interruption_count in range(MAX_TRIES):
        wait_until(lambda: service.client.get(f"/jobs/{job_id}").json()["interruptions"] == interruption_count)  # noqa: B023
        wait_until(lambda: count_running_tasks(service))
        find_worker(service.process, "long").kill()
    assert "worker stopped" in wait_for_job(service, job_id, "failed")["error"]
    service.wait_until_ready()


def test_killed_broker_is_restarted_and_its_jobs_are_requeued(service, inputs):
    find_broker(service.process).kill()
    job_id = service.post("/audit", json=inputs | FAST_AUDIT)["id"]
    assert get_report(service, job_id)["results"]
    service.wait_until_ready()
    assert service.post("/attack", json={"model": inputs["model"], "sequence": HISTORY})["polluted"]


def run_cli(*arguments, cwd, **settings):
    command = build_module_command("seqaudit", *map(str, arguments))
    return subprocess.run(command, cwd=cwd, env=build_environment(**settings), capture_output=True, text=True)


def test_startup_errors_name_their_cause(service, data_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for module in ("app.server", "workers.logging_config"):  # keeps pytest's log handlers
        monkeypatch.setattr(f"{module}.start_logging", lambda _level: None)
    for module in ("app.server", "workers.processes"):  # and its signal handlers
        monkeypatch.setattr(f"{module}.interrupt_on_termination", lambda: None)
    (tmp_path / "file").touch()
    for arguments, settings, cause in [
        (["serve", "--port", 0, "--data-dir", data_dir], {}, "another `seqaudit serve`"),
        (["serve", "--port", service.client.base_url.port], {}, "cannot listen"),
        (["serve", "--port", 0, "--data-dir", "file"], {}, "data directory"),
        (["serve", "--port", 0, "--no-workers"], {}, "SEQAUDIT_REDIS_URL"),
        (["serve", "--port", 0, "--device", "cuda:99"], {}, "cuda:99"),
        (["worker"], {}, "SEQAUDIT_REDIS_URL"),
        (["worker", "--device", "tpu"], {}, "device"),
        (["worker"], {"redis_url": "localhost"}, "redis://"),
    ]:
        with patch.dict(os.environ, build_environment(**settings), clear=True):
            assert main(list(map(str, arguments))) == 2
        stderr = capsys.readouterr().err
        assert cause in " ".join(stderr.split())
        assert "Traceback" not in stderr


def test_command_modules_import_no_slow_dependencies():
    code = "import sys, app.commands, workers.commands; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert not {"fastapi", "sqlalchemy", "redis", "rq", "pydantic", "torch"} & set(modules)


def test_demo_ignores_shadowing_modules_and_removes_its_files(tmp_path_factory, monkeypatch):
    cwd, temporary_directory = tmp_path_factory.mktemp("cwd"), tmp_path_factory.mktemp("t")
    (cwd / "app.py").write_text("raise SystemExit('the wrong app')")
    (cwd / "workers.py").write_text("raise SystemExit('the wrong workers')")
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    process = run_cli("demo", cwd=cwd, data_dir=str(cwd / "real-data"))
    assert process.returncode == 0, process.stderr
    assert all(fragment in process.stdout for fragment in ("generated data", "POST /attack", "POST /audit", "NDCG"))
    assert sorted(path.name for path in cwd.iterdir()) == ["app.py", "workers.py"]
    assert not list(temporary_directory.glob("seqaudit*"))
