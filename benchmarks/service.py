"""Load tests of the service, with Beauty SASRec. Each benchmark starts its own service on the loopback interface.

python benchmarks/service.py [scale] [throughput] [contention] [all]
"""

import argparse
import asyncio
import os
import ssl
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
from inputs import SHARED_DIRECTORY
from latency import sample_cases

from app.local_service import MINIMAL_SETTINGS, LocalService, run_local_service

MODEL, LOG = SHARED_DIRECTORY / "checkpoints/paper-sasrec-beauty/model.pth", SHARED_DIRECTORY / "data/beauty.txt"
DEFAULT_SETTINGS = dict.fromkeys(MINIMAL_SETTINGS, "")
WARMUP_REQUEST_COUNT = 1000
CONCURRENT_CLIENT_COUNT = 32
SSL_CONTEXT = ssl.create_default_context()  # shared, because each httpx client would otherwise create one, slowly


@contextmanager
def start_service(**settings: str) -> Iterator[tuple[LocalService, dict[str, str]]]:
    with (
        tempfile.TemporaryDirectory() as directory,
        tempfile.TemporaryFile() as log,
        run_local_service(Path(directory), log=log, **DEFAULT_SETTINGS | settings) as service,
    ):
        service.wait_until_ready()
        model, dataset = service.upload("/models", "checkpoint", MODEL), service.upload("/datasets", "data", LOG)
        yield service, {"model": model, "dataset": dataset}


def benchmark_scaling(args: argparse.Namespace) -> None:
    """Time an audit from POST to report with 1 and 2 workers, each pinned to its own core."""
    cores, seconds, reports = sorted(os.sched_getaffinity(0)), [], []
    for worker_count in (1, 2):
        with start_service(long_workers=str(worker_count), threads=str(worker_count)) as (service, ids):
            processes = psutil.Process(service.process.pid).children(recursive=True)
            workers = [process for process in processes if process.name() == "worker-long"]
            for worker, core in zip(workers, reversed(cores), strict=False):
                for thread in worker.threads():
                    os.sched_setaffinity(thread.id, {core})
            start = time.perf_counter()
            report = service.run_job("/audit", ids | {"users": args.users})
            seconds.append(time.perf_counter() - start)
            cpu_seconds = sum(sum(worker.cpu_times()[:2]) for worker in workers)
        reports.append(report | {"timing": None})
        print(
            f"{worker_count} one-core workers: {report['users']:,} users in {seconds[-1]:.1f} s "
            f"({cpu_seconds:.1f} CPU seconds)"
        )
    print(f"Speedup with 2 workers: {seconds[0] / seconds[1]:.2f}x. Reports equal: {reports[0] == reports[1]}")


async def send_requests(
    service: LocalService, bodies: list[dict[str, Any]], client_count: int
) -> tuple[Counter[int], list[float]]:
    statuses, latencies_ms, pending_bodies = Counter[int](), [], iter(bodies)

    async def run_client() -> None:
        client_options = {"base_url": service.client.base_url, "headers": service.client.headers}
        async with httpx.AsyncClient(**client_options, timeout=120, trust_env=False, verify=SSL_CONTEXT) as client:
            for body in pending_bodies:
                start = time.perf_counter()
                status = (await client.post("/attack", json=body)).status_code
                statuses[status] += 1
                latencies_ms.append(1000 * (time.perf_counter() - start))

    await asyncio.gather(*(run_client() for _ in range(client_count)))
    return statuses, latencies_ms


def measure_requests(service: LocalService, bodies: list[dict[str, Any]], client_count: int) -> str:
    start = time.perf_counter()
    statuses, latencies_ms = asyncio.run(send_requests(service, bodies, client_count))
    rate, p95 = len(bodies) / (time.perf_counter() - start), statistics.quantiles(latencies_ms, n=20)[-1]
    return (
        f"{rate:.0f} requests/s, median {statistics.median(latencies_ms):.0f} ms, "
        f"p95 {p95:.0f} ms, statuses {dict(statuses)}"
    )


def get_rss_mb(service: LocalService) -> dict[str, float]:
    web_process, sizes = psutil.Process(service.process.pid), Counter[str]()
    for process in (web_process, *web_process.children(recursive=True)):
        if process is web_process or process.name().endswith(("-short", "-server")):
            sizes["web" if process is web_process else process.name()] += process.memory_info().rss
    return {name: round(size / 2**20, 1) for name, size in sizes.items()}


def build_attack_bodies(model: str, count: int) -> list[dict[str, Any]]:
    return [case | {"model": model, "method": "paper"} for case in sample_cases(LOG, count)]


def benchmark_throughput(args: argparse.Namespace) -> None:
    """Measure /attack throughput with no audit running. The clients run on the same machine as the service."""
    with start_service() as (service, ids):
        bodies, interval_size = (
            build_attack_bodies(ids["model"], WARMUP_REQUEST_COUNT + args.requests),
            args.requests // 5,
        )
        print(
            f"Warming up: {measure_requests(service, bodies[:WARMUP_REQUEST_COUNT], args.clients)}; "
            f"MB {get_rss_mb(service)}"
        )
        for start in range(WARMUP_REQUEST_COUNT, len(bodies), interval_size):
            summary = measure_requests(service, bodies[start : start + interval_size], args.clients)
            print(
                f"Up to request {start + interval_size - WARMUP_REQUEST_COUNT:,}: {summary}; MB {get_rss_mb(service)}",
                flush=True,
            )


def benchmark_contention(_args: argparse.Namespace) -> None:
    """Measure /attack latency with CONCURRENT_CLIENT_COUNT clients during an audit, then the time to cancel it."""
    with start_service() as (service, ids):
        bodies, job = build_attack_bodies(ids["model"], 2000), service.post("/audit", json=ids | {"users": "all"})["id"]
        while (service.client.get(f"/jobs/{job}").json()["progress"] or {}).get("stage") != "attacking":
            time.sleep(0.1)
        print(
            f"{CONCURRENT_CLIENT_COUNT} clients during an audit: "
            f"{measure_requests(service, bodies, CONCURRENT_CLIENT_COUNT)}"
        )
        print("The audit:", service.client.get(f"/jobs/{job}").json()["progress"])
        workers = [
            process for process in psutil.Process(service.process.pid).children(True) if process.name() == "worker-long"
        ]
        start = time.perf_counter()
        service.post(f"/jobs/{job}/cancel")
        with suppress(psutil.NoSuchProcess):
            while any(worker.cpu_percent(0.1) > 10 for worker in workers):
                pass
        print(f"After cancellation, the worker was idle in {time.perf_counter() - start:.1f} s")


def main() -> None:
    benchmarks = {"scale": benchmark_scaling, "throughput": benchmark_throughput, "contention": benchmark_contention}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=[*benchmarks, "all"])
    parser.add_argument("--users", type=lambda text: int(text) if text.isdecimal() else text, default="auto")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=8)
    args = parser.parse_args()
    if not MODEL.exists():
        raise SystemExit(f"skipped: {MODEL} is absent")
    for name in benchmarks if "all" in args.parts else args.parts:
        benchmarks[name](args)


if __name__ == "__main__":
    main()
