"""Checks of the Dockerfile and docker-compose.yml that need no container engine."""

from pathlib import Path

import yaml

from app.local_service import build_environment, run_local_service
from tests.service.servers import find_free_ports
from tests.service.support import (
    FAST_AUDIT,
    HISTORY,
    get_problem_detail,
    get_report,
    has_exited,
    list_descendants,
    wait_until,
)
from workers.broker import find_server_binary
from workers.processes import ProcessGroup, build_module_command

ROOT = Path(__file__).resolve().parents[2]


def test_dockerfile_copies_exactly_the_existing_paths_of_the_build_context():
    lines = [line.split() for line in (ROOT / "Dockerfile").read_text().splitlines()]
    copy_sources = [tokens[1:-1] for tokens in lines if tokens[:1] == ["COPY"] and "--from" not in tokens[1]]
    sources = {source for paths in copy_sources for source in paths}
    allowed = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line[:1] == "!"}
    assert sources == allowed
    assert all((ROOT / source).exists() for source in sources)


def test_compose_commands_run_as_local_processes(tmp_path, checkpoint, log):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    commands = {name: service["command"] for name, service in services.items() if "profiles" not in service}
    [port], data_directory = find_free_ports(1), tmp_path / "data"
    redis_url = f"redis://:test-password@127.0.0.1:{port}/0"
    environment = build_environment(redis_url=redis_url, data_dir=str(data_directory), device="cpu")
    loopback_flags = ["--bind", "127.0.0.1", "--port", str(port), "--requirepass", "test-password"]
    with ProcessGroup() as group:
        broker = group.start([find_server_binary(), *commands.pop("redis")[1:], *loopback_flags], cwd=tmp_path)
        subcommand, *flags = commands.pop("api")
        assert subcommand == "serve"
        with run_local_service(data_directory, *flags, "--host", "127.0.0.1", redis_url=redis_url) as api:
            assert "no worker" in get_problem_detail(api.client.get("/readyz"), 503)
            workers = [
                group.start(build_module_command("seqaudit", *command), env=environment)
                for command in commands.values()
            ]
            api.wait_until_ready()
            model = api.upload("/models", "checkpoint", checkpoint)
            inputs = {"model": model, "dataset": api.upload("/datasets", "data", log)}
            job_id = api.post("/audit", json=inputs | FAST_AUDIT)["id"]
            assert api.post("/attack", json={"model": model, "sequence": HISTORY})["polluted"]
            assert get_report(api, job_id)["results"]

            children = [child for worker in workers for child in list_descendants(worker)]
            assert not any("test-password" in " ".join(child.cmdline()) for child in children)
            for worker in workers:
                worker.terminate()
                assert worker.wait() == 0
            assert all(map(has_exited, children))
            wait_until(lambda: api.client.get("/readyz").status_code == 503)

            broker.kill()
            broker.wait()
            response = api.client.post("/attack", json={"model": model, "sequence": HISTORY})
            assert "broker" in get_problem_detail(response, 503)
