"""Latency of POST /attack with warm caches, for real histories, on a temporary local service.

python benchmarks/latency.py MODEL DATA [--method paper auto] [--requests 500] [--baseline CHECKOUT]

With --baseline, a second service runs the code of another checkout, and the requests alternate between the two.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import Any, get_args
from unittest.mock import patch

import psutil

import seqaudit
from app.local_service import LocalService, run_local_service
from seqaudit.core.specs import Method

WARMUP_REQUEST_COUNT = 70  # each request also caches the substitutes of a few hundred items
REQUESTS_PER_ROUND = 10


def sample_cases(data_path: Path, count: int) -> list[dict[str, Any]]:
    """Sample `count` users with replacement, and return each one's `sequence` and `next_item` fields."""
    data = seqaudit.load_data(data_path)
    sequences = [data.codes[start:end] for start, end in zip(data.offsets, data.offsets[1:], strict=False)]
    sampled_codes = random.Random(0).choices([codes for codes in sequences if len(codes) > 1], k=count)
    sampled_ids = [[data.items[code] for code in codes] for codes in sampled_codes]
    return [{"sequence": items[:-1], "next_item": items[-1]} for items in sampled_ids]


def time_attack(service: LocalService, body: dict[str, Any]) -> float:
    start = time.perf_counter()
    service.post("/attack", json=body | {"wait": 100})
    return 1000 * (time.perf_counter() - start)


def get_cpu_ms(service: LocalService) -> float:
    """Return the total CPU time of the web process, the broker and the workers."""
    server = psutil.Process(service.process.pid)
    return 1000 * sum(sum(process.cpu_times()[:2]) for process in [server, *server.children(recursive=True)])


def start_service(stack: ExitStack, checkout: Path) -> LocalService:
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    with patch.dict(os.environ, PYTHONPATH=str(checkout.resolve())):
        return stack.enter_context(run_local_service(directory))


def compare_latencies(services: dict[str, tuple[LocalService, str]], method: str, cases: list[dict[str, Any]]) -> None:
    """Print the times of each of `services`, which maps a label to a service and the id of its model."""
    latencies_ms: dict[str, list[float]] = {label: [] for label in services}
    start_cpu_ms = {label: get_cpu_ms(service) for label, (service, _) in services.items()}
    for start in range(0, len(cases), REQUESTS_PER_ROUND):
        for label, (service, model) in services.items():
            bodies = (case | {"model": model, "method": method} for case in cases[start : start + REQUESTS_PER_ROUND])
            latencies_ms[label] += [time_attack(service, body) for body in bodies]
    medians, cpu_times = [], []
    for label, (service, _) in services.items():
        medians.append(statistics.median(latencies_ms[label]))
        cpu_times.append((get_cpu_ms(service) - start_cpu_ms[label]) / len(cases))
        p95 = statistics.quantiles(latencies_ms[label], n=20)[-1]
        print(f"{method}, {label}: median {medians[-1]:.1f} ms, p95 {p95:.1f} ms, CPU {cpu_times[-1]:.1f} ms")
    if len(services) > 1:
        print(f"{method}, ratio: median {medians[0] / medians[1]:.2f}, CPU {cpu_times[0] / cpu_times[1]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--method", nargs="+", choices=get_args(Method), default=["paper", "auto"])
    parser.add_argument("--budget", type=int, default=1)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="a checkout of another commit")
    args = parser.parse_args()

    cases = [case | {"budget": args.budget} for case in sample_cases(args.data, WARMUP_REQUEST_COUNT + args.requests)]
    checkouts = {"current": Path(__file__).parent.parent, "baseline": args.baseline}
    with ExitStack() as stack:
        services = {}
        for label, checkout in checkouts.items():
            if checkout is not None:
                service = start_service(stack, checkout)
                service.wait_until_ready()
                model = service.upload("/models", "checkpoint", args.model)
                for case, method in zip(cases[:WARMUP_REQUEST_COUNT], cycle(args.method)):
                    time_attack(service, case | {"model": model, "method": method})
                services[label] = service, model
        for method in args.method:
            compare_latencies(services, method, cases[WARMUP_REQUEST_COUNT:])


if __name__ == "__main__":
    main()
