"""Time each operation through Python, the CLI and REST, on a synthetic log and a SASRec trained on it.

Python calls receive a loaded model and log, and REST calls their stored ids. Each CLI call starts a new process and
loads both.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

import seqaudit
from app.local_service import MINIMAL_SETTINGS, LocalService, run_local_service
from seqaudit.data.synthetic import write_synthetic_log
from workers.processes import build_module_command

USER_COUNT, ITEM_COUNT, BATCH_SIZE = 5000, 1000, 200
JOB_SPECS: dict[str, dict[str, Any]] = {
    "audit": {"users": 500},
    "train": {"epochs": 3},
    "harden": {"epochs": 1, "users": 300, "targets": 3, "comparison_users": 0},
    "extract": {"queries": 5000, "epochs": 2, "users": 300, "transfer_users": 50},
    "debug-data": {"steps": 5, "folds": 2},
}
Call = Callable[[], object]


def get_cpu_seconds() -> float:
    processes = psutil.Process(), *psutil.Process().children(recursive=True)
    return sum(sum(process.cpu_times()[:4]) for process in processes)


class TimingTable:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        print("| Operation | Python | CLI | REST |\n|---|---|---|---|")

    def time_call(self, call: Call | None, repeats: int = 1) -> str:
        if call is None:
            return ""
        if repeats > 1:
            call()
        start = self._clock()
        for _ in range(repeats):
            call()
        seconds = (self._clock() - start) / repeats
        return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"

    def print_row(self, name: str, python: Call | None, cli: Call | None, rest: Call | None, repeats: int = 1) -> None:
        print(
            f"| {name} | {self.time_call(python, repeats)} | {self.time_call(cli)} | {self.time_call(rest, repeats)} |",
            flush=True,
        )


def create_cli_call(*arguments: object, api_key: str = "", **fields: object) -> Call:
    flags = [argument for name, value in fields.items() for argument in (f"--{name.replace('_', '-')}", value)]

    def run_command() -> None:
        argv = build_module_command("seqaudit", *map(str, [*arguments, *flags]))
        completed = subprocess.run(argv, capture_output=True, text=True, env=os.environ | {"SEQAUDIT_API_KEY": api_key})
        if completed.returncode not in (0, 3):  # 3 is inconclusive, as expected of so small an extraction
            raise SystemExit(completed.stderr)

    return run_command


def compare_interfaces(
    table: TimingTable, service: LocalService, checkpoint: Path, log: Path, directory: Path, runs_local_jobs: bool
) -> None:
    ids, model, data = {}, seqaudit.load_model(checkpoint), seqaudit.load_data(log)
    for kind, field, path, load in (
        ("model", "checkpoint", checkpoint, seqaudit.load_model),
        ("dataset", "data", log, seqaudit.load_data),
    ):
        ids[kind] = service.upload(f"/{kind}s", field, path)
        table.print_row(
            f"Read the {kind}", partial(load, path), None, partial(service.upload, f"/{kind}s", field, path)
        )

    offsets = data.offsets[: BATCH_SIZE + 1]
    histories = [[data.items[code] for code in data.codes[start:end]] for start, end in pairwise(offsets)]
    (histories_path := directory / "histories.jsonl").write_text("\n".join(map(json.dumps, histories)))
    single_fields, batch_fields = {"sequence": histories[0]}, {"sequences": histories}
    for name, operation, fields, flags, repeats in (
        ("recommend", "recommend", single_fields, {"sequence": ",".join(histories[0])}, 100),
        ("attack, 1 history", "attack", single_fields, {"sequence": ",".join(histories[0])}, 100),
        (f"attack, {BATCH_SIZE} histories", "attack", batch_fields, {"sequences": histories_path}, 2),
    ):
        python, cli = (
            partial(getattr(seqaudit, operation), model, **fields),
            create_cli_call(operation, checkpoint, "--json", **flags),
        )
        table.print_row(
            name, python, cli, partial(service.post, f"/{operation}", json=fields | {"model": ids["model"]}), repeats
        )

    for operation, fields in JOB_SPECS.items():
        inputs = ("dataset",) if operation in ("train", "debug-data") else ("model", "dataset")
        loaded = {"model": model, "dataset": log if operation == "debug-data" else data}
        python = getattr(seqaudit, operation.replace("-", "_"))
        suffix = ".safetensors" if operation in ("train", "harden") else ""
        local_calls = (
            partial(python, *map(loaded.get, inputs), out=directory / f"python-{operation}{suffix}", **fields),
            create_cli_call(
                operation, *[checkpoint, log][-len(inputs) :], out=directory / f"cli-{operation}{suffix}", **fields
            ),
        )
        rest = partial(service.run_job, f"/{operation}", {name: ids[name] for name in inputs} | fields)
        table.print_row(operation, *(local_calls if runs_local_jobs else (None, None)), rest)
    if not runs_local_jobs:
        return

    for resource in ("model", "dataset"):  # otherwise the client would skip the uploads
        for record in service.client.get(f"/{resource}s").json()["items"]:
            service.client.delete(f"/{resource}s/{record['id']}")
    api_key = service.client.headers["Authorization"].split()[1]
    fields = JOB_SPECS["audit"] | {"out": directory / "remote", "server": service.client.base_url}
    table.print_row(
        "audit --server, with its uploads",
        None,
        create_cli_call("audit", checkpoint, log, api_key=api_key, **fields),
        None,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu", action="store_true", help="count all the processes' CPU time, for a busy machine")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the log's user and item counts")
    parser.add_argument("--rest-jobs", action="store_true", help="run the long operations through REST only")
    args = parser.parse_args()
    clock = get_cpu_seconds if args.cpu else time.perf_counter
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile() as service_log, ExitStack() as stack:
        directory = Path(name)
        log, checkpoint = directory / "log.csv", directory / "model.safetensors"
        write_synthetic_log(log, user_count=USER_COUNT * args.scale, item_count=ITEM_COUNT * args.scale)
        seqaudit.train(log, out=checkpoint, epochs=3)
        table, start = TimingTable(clock), clock()
        service = stack.enter_context(
            run_local_service(directory / "service", log=service_log, **dict.fromkeys(MINIMAL_SETTINGS, ""))
        )
        service.wait_until_ready()
        print(f"| Start the service | | | {clock() - start:.1f} s |")
        compare_interfaces(table, service, checkpoint, log, directory, not args.rest_jobs)


if __name__ == "__main__":
    main()
