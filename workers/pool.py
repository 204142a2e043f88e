"""Assigns devices and threads to workers, and runs their supervisor."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from itertools import cycle

from seqaudit.core.errors import InputError
from workers.processes import ProcessGroup, build_module_command, count_usable_cores
from workers.settings import ENV_PREFIX, LONG, SHORT, UPLOADS, QueueName, Settings, WorkerConfig

_MAX_DEFAULT_SHORT_WORKERS = 4
_REQUEUE_TIMEOUT = 10  # seconds after drain_seconds, to save and requeue a task


def find_gpus(device: str) -> list[str]:
    """Return the usable GPUs that `device` selects. Raise InputError if it names a GPU and none is usable.

    The probe runs in a child process, to keep torch and CUDA out of the caller.
    """
    if device == "cpu" or (device == "auto" and version("torch").endswith("+cpu")):
        return []
    probe = subprocess.run(build_module_command("workers.pool", device), stdout=subprocess.PIPE, text=True)
    if probe.returncode:
        raise InputError(probe.stdout.strip() or f"the probe of device {device} exited with code {probe.returncode}")
    return json.loads(probe.stdout)


if __name__ == "__main__":
    from seqaudit.models.devices import resolve_devices
    from workers.logging_config import start_logging

    start_logging("warning")
    try:
        print(json.dumps([str(device) for device in resolve_devices(sys.argv[1]) if device.type == "cuda"]))
    except InputError as error:
        print(error)
        sys.exit(1)


def plan_workers(
    settings: Settings, queue_names: Sequence[QueueName], core_count: int, gpus: Sequence[str]
) -> list[WorkerConfig]:
    """Return a config per entry of `queue_names`, or the defaults if empty. Long workers divide the GPUs and cores."""
    if not queue_names:
        short_count = settings.short_workers or min(core_count, _MAX_DEFAULT_SHORT_WORKERS)
        queue_names = [*[SHORT] * short_count, UPLOADS, *[LONG] * (settings.long_workers or len(gpus) or 1)]
    long_count, devices = queue_names.count(LONG), cycle(gpus or ["cpu"])
    thread_counts = iter(max(1, (core_count + index) // long_count) for index in range(long_count))
    short_uses_gpu = not long_count and settings.device != "auto"  # so that no GPU gets two workers

    def create_config(queue_name: QueueName) -> WorkerConfig:
        device = next(devices) if queue_name is LONG or (queue_name is SHORT and short_uses_gpu) else "cpu"
        return WorkerConfig(queue_name, device, next(thread_counts) if queue_name is LONG else 1)

    return list(map(create_config, queue_names))


@contextmanager
def run_worker_pool(settings: Settings, redis_url: str, queue_names: Sequence[QueueName] = ()) -> Iterator[None]:
    """Run the workers for the duration of the block. On exit, each finishes or requeues its task."""
    configs = plan_workers(settings, queue_names, settings.threads or count_usable_cores(), find_gpus(settings.device))
    # Settings are passed in the environment, because other OS users can read a command line.
    environment = {
        # By default OpenMP threads busy-wait at barriers, which is very slow when one of them is descheduled.
        "OMP_WAIT_POLICY": "PASSIVE",
        **os.environ,
        "OPENBLAS_NUM_THREADS": "1",  # otherwise importing NumPy starts threads in the process that forks
        **dict.fromkeys(("OMP_NUM_THREADS", "POLARS_MAX_THREADS"), str(max(config.threads for config in configs))),
        f"{ENV_PREFIX}DATA_DIR": str(settings.data_dir.resolve()),
        f"{ENV_PREFIX}REDIS_URL": redis_url,
        f"{ENV_PREFIX}API_KEY": "",
    }
    with ProcessGroup() as group:
        group.start_supervised(
            "supervisor", build_module_command("workers.supervisor", json.dumps(configs)), environment
        )
        try:
            yield
        finally:
            group.drain(settings.drain_seconds + _REQUEUE_TIMEOUT)
