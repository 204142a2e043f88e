"""A private `seqaudit serve` on a free port, for the demo, the benchmarks and the tests."""

import os
import secrets
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import httpx

from app.server import ADDRESS_PREFIX
from seqaudit.core.errors import SeqauditError
from workers.processes import ProcessGroup, build_module_command
from workers.settings import ENV_PREFIX

_STARTUP_TIMEOUT_SECONDS = 120
_SHUTDOWN_TIMEOUT_SECONDS = 15
# Minimal logging, few workers, and fast startup and shutdown. An empty value restores a setting's default.
MINIMAL_SETTINGS = {"log_level": "warning", "drain_seconds": "1", "short_workers": "1", "niceness": "0"}


@dataclass(frozen=True)
class LocalService:
    process: subprocess.Popen[str]
    client: httpx.Client  # configured with the base URL and the API key
    startup_output: str  # the server's stdout, up to the line with its address

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
        while not (response := self.client.get("/readyz")).is_success:
            if time.monotonic() > deadline:
                raise SeqauditError(f"the service is not ready: {response.json()['detail']}")
            time.sleep(0.05)

    def post(self, route: str, **options: Any) -> Any:
        return _parse_json_response(self.client.post(route, **options))

    def run_job(self, route: str, body: dict[str, Any]) -> Any:
        """Start a job, wait for it, and return its report."""
        job_id = self.post(route, json=body)["id"]
        self.client.get(f"/jobs/{job_id}/events")
        return _parse_json_response(self.client.get(f"/jobs/{job_id}/report"))

    def upload(self, route: str, field: str, path: Path) -> str:
        with path.open("rb") as file:
            return self.post(route, files={field: file})["id"]


def _parse_json_response(response: httpx.Response) -> Any:
    if not response.is_success:
        request_line = f"{response.request.method} {response.request.url.path}"
        raise SeqauditError(f"{request_line} returned {response.status_code}: {response.json()['detail']}")
    return response.json()


def build_environment(**settings: str) -> dict[str, str]:
    """Return os.environ with its SEQAUDIT_* variables replaced by `settings`. The user's may name a real service."""
    inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith(ENV_PREFIX)}
    return inherited | {f"{ENV_PREFIX}{name.upper()}": value for name, value in settings.items()}


def _read_startup_output(process: subprocess.Popen[str]) -> str:
    startup_output = ""
    for line in process.stdout or ():
        startup_output += line
        if line.startswith(ADDRESS_PREFIX):
            return startup_output
    raise SeqauditError(f"the service did not start (exit code {process.wait()})")


@contextmanager
def run_local_service(
    data_dir: Path, *flags: str, log: IO[Any] | None = None, **settings: str
) -> Iterator[LocalService]:
    """Run `seqaudit serve` for the duration of the context. Its workers may still be starting on entry."""
    settings = {"api_key": secrets.token_urlsafe(32), "data_dir": str(data_dir), **MINIMAL_SETTINGS, **settings}
    command = build_module_command("seqaudit", "serve", "--port", "0", *flags)
    with ProcessGroup() as group:
        process = group.start(command, env=build_environment(**settings), stdout=subprocess.PIPE, stderr=log)
        try:
            startup_output = _read_startup_output(process)
            url = startup_output.rpartition(ADDRESS_PREFIX)[2].split()[0]
            headers = {"Authorization": f"Bearer {settings['api_key']}".strip()}
            # trust_env: a proxy must not receive the key, and cannot reach a loopback address.
            with httpx.Client(
                base_url=url, headers=headers, timeout=_STARTUP_TIMEOUT_SECONDS, trust_env=False
            ) as client:
                yield LocalService(process, client, startup_output)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_SHUTDOWN_TIMEOUT_SECONDS)
