"""Run every operation and architecture on a device, from Python and through `seqaudit serve`, on generated data.

Each row gives the time, the peak GPU memory of this process, and the agreement with the CPU where that applies.
A failure is printed and the run continues. The exit code is 1 if any row failed.
"""

import argparse
import copy
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

import seqaudit
from app.local_service import LocalService, run_local_service
from seqaudit.data.synthetic import write_synthetic_log
from seqaudit.models.architectures import Architecture
from seqaudit.models.devices import choose_device
from seqaudit.models.recommender import Recommender
from seqaudit.training.spec import Defense

MAX_LEN = 20
MIN_AGREEMENT = 0.99  # near-ties may differ between devices, so that a heuristic selects another edit
ALL_EDITS = ["substitute", "insert", "delete"]
AUDITS: dict[str, dict[str, Any]] = {
    "auto": {},
    "exact, every edit kind": {"method": "exact", "edits": ALL_EDITS, "nearest": 3, "serving_filter": True},
    "search, budget 2": {"method": "search", "budget": 2, "edits": ALL_EDITS, "min_similarity": -1},
    "paper, sampled": {"method": "paper", "protocol": "sampled", "controls": ["simalter"]},
    "targets all": {"targets": "all", "label": "top"},
}
DEBUG_FIELDS = {"steps": 3, "folds": 2, "sweeps": 3, "shares": [0.02]}


class ConvGru(torch.nn.Module):
    """A user's module with the two cuDNN layers that default to TF32."""

    def __init__(self, item_count: int, width: int = 32) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(item_count + 1, width)
        self.convolution = torch.nn.Conv1d(width, width, 3)
        self.gru = torch.nn.GRU(width, width, batch_first=True)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        states, _ = self.gru(self.convolution(self.embedding(ids).mT).mT)
        return states[:, -1] @ self.embedding.weight.T


class Benchmark:
    def __init__(self, device: torch.device, user_count: int, directory: Path) -> None:
        self.device, self.directory, self.failure_count = device, directory, 0
        self.log = directory / "log.csv"
        write_synthetic_log(self.log, user_count=5 * user_count, item_count=user_count)
        self.data = seqaudit.load_data(self.log)
        self.history = [self.data.items[code] for code in self.data.codes[: self.data.offsets[1]]]
        sample = {"users": user_count, "targets": 3}
        self.fields: dict[str, dict[str, Any]] = {
            "audit": sample | {"examples": "all"},
            "train": {"epochs": 15, "width": 32, "max_len": MAX_LEN},
            "harden": sample | {"epochs": 1},
            "extract": sample | {"queries": 10 * user_count, "epochs": 2, "transfer_users": 20, "list_length": 20},
            "debug-data": DEBUG_FIELDS,
        }

    def measure_call[T](self, name: str, call: Callable[[], T], compare: Callable[[T], str] | None = None) -> T | None:
        """Time `call`, pass its result to `compare`, and print a row. Return None if either raises."""
        is_gpu = self.device.type == "cuda"
        try:
            if is_gpu:
                torch.cuda.reset_peak_memory_stats(self.device)
            start = time.perf_counter()
            result = call()
            seconds = time.perf_counter() - start
            memory = f"{torch.cuda.max_memory_allocated(self.device) / 2**20:,.0f}" if is_gpu else ""
            print(f"| {name} | {seconds:.2f} | {memory} | {compare(result) if compare else 'ok'} |", flush=True)
            return result
        except Exception as error:
            self.failure_count += 1
            traceback.print_exc()
            print(f"| {name} | | | FAILED: {str(error).partition('\n')[0]} |", flush=True)
            return None

    def run_attacks(self, name: str, model: Recommender, cpu_model: Recommender) -> None:
        """Recommend, attack, audit with every method and verify, each compared with `cpu_model`."""
        for operation, compare in (seqaudit.recommend, compare_scores), (seqaudit.attack, compare_attacks):
            self.measure_call(
                f"{name}: {operation.__name__}",
                partial(operation, model, self.history),
                partial(compare, operation(cpu_model, self.history)),
            )
        output_directory = self.directory / f"audit-{name}"
        for label, fields in AUDITS.items():
            audit = partial(seqaudit.audit, data=self.data, **self.fields["audit"] | fields)
            self.measure_call(
                f"{name}: audit, {label}",
                partial(audit, model, out=output_directory),
                lambda report, audit=audit: compare_audits(report if model is cpu_model else audit(cpu_model), report),
            )
        self.measure_call(f"{name}: verify", partial(seqaudit.verify, output_directory, model), check_verification)

    def run_architecture(self, arch: str) -> None:
        checkpoint = self.directory / f"{arch}.safetensors"
        train = partial(seqaudit.train, self.data, arch=arch, device=str(self.device), **self.fields["train"])
        if (model := self.measure_call(f"{arch}: train", partial(train, out=checkpoint))) is None:
            return
        is_cpu = self.device.type == "cpu"
        self.run_attacks(arch, model, model if is_cpu else seqaudit.load_model(checkpoint, device="cpu"))
        for defense in get_args(Defense)[1:]:
            harden = partial(seqaudit.harden, model, self.data, defense=defense, **self.fields["harden"])
            self.measure_call(f"{arch}: harden, {defense}", harden)
        self.measure_call(f"{arch}: extract", partial(seqaudit.extract, model, self.data, **self.fields["extract"]))

    def run_module(self) -> None:
        torch.manual_seed(0)
        module = ConvGru(len(self.data.items))
        signature = {"max_len": MAX_LEN, "padding": "left", "padding_index": 0, "first_item": 1}

        def adapt_on_device(device: torch.device | str) -> Recommender:
            device_module = copy.deepcopy(module).to(device)
            return seqaudit.from_module(
                device_module, embedding=device_module.embedding, items=self.data.items, **signature
            )

        if model := self.measure_call("module: from_module", partial(adapt_on_device, self.device)):
            self.run_attacks("module", model, model if self.device.type == "cpu" else adapt_on_device("cpu"))

    def run_data_operations(self) -> None:
        rng, ratings = np.random.default_rng(0), self.directory / "ratings.csv"
        header, *rows = self.log.read_text().splitlines()
        ratings.write_text("\n".join([f"{header},rating", *(f"{row},{rng.integers(1, 6)}" for row in rows)]))
        for mode, objective in ("explicit", "loss"), ("implicit", "ranking"):
            fields = {"mode": mode, "objective": objective, "device": str(self.device), **DEBUG_FIELDS}
            self.measure_call(f"debug_data, {mode}", partial(seqaudit.debug_data, ratings, **fields))
        fields = {"arch": "sasrec", "defense": "consistency", "users": 50, "time_limit": 1, "defense_time_limit": 1}
        tables = partial(seqaudit.tables, self.data, device=str(self.device), max_len=MAX_LEN, **fields)
        self.measure_call("tables", partial(tables, out=self.directory / "tables"))

    def run_service(self, service: LocalService, checkpoint: Path) -> None:
        service.wait_until_ready()
        model_id = service.upload("/models", "checkpoint", checkpoint)
        ids = {"model": model_id, "dataset": service.upload("/datasets", "data", self.log)}
        for route in "/recommend", "/attack":
            body = {"model": model_id, "sequence": self.history}
            self.measure_call(f"POST {route}", partial(service.post, route, json=body))
        expected = seqaudit.audit(seqaudit.load_model(checkpoint, device="cpu"), self.data, **self.fields["audit"])
        for operation, fields in self.fields.items():
            inputs = {"dataset": ids["dataset"]} if operation in ("train", "debug-data") else ids
            self.measure_call(
                f"POST /{operation}",
                partial(service.run_job, f"/{operation}", inputs | fields),
                partial(self.check_job_report, expected if operation == "audit" else None),
            )

    def check_job_report(self, expected: Any, report: dict[str, Any]) -> str:
        if report["device"] != self.device.type:
            raise AssertionError(f"the job ran on {report['device']}")
        if expected is None:
            return f"ran on {report['device']}"
        pairs = zip(expected.results, report["results"], strict=True)
        difference = max(abs(left.ndcg.attacked - right["ndcg"]["attacked"]) for left, right in pairs)
        if difference > 1 - MIN_AGREEMENT:
            raise AssertionError(f"attacked NDCG differs from the CPU's by {difference:.4f}")
        return f"ran on {report['device']}, attacked NDCG within {difference:.0e}"


def compare_scores(expected: Any, actual: Any) -> str:
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-5, atol=1e-5)
    return f"scores within {np.abs(np.subtract(actual.scores, expected.scores)).max():.0e}"


def compare_attacks(expected: Any, actual: Any) -> str:
    np.testing.assert_equal(actual.ndcg.model_dump(), expected.ndcg.model_dump())
    return "equal NDCG"


def compare_audits(expected: Any, actual: Any) -> str:
    """Compare the clean and attacked rank of every user and goal. Ranks past k need not be extreme, so they tie."""

    def get_ranks(report: Any) -> set[tuple[Any, ...]]:
        miss_rank = report.settings.k + 1
        return {
            (
                example.user,
                example.target,
                min(example.clean_rank or miss_rank, miss_rank),
                min(example.attacked_rank or miss_rank, miss_rank),
            )
            for example in report.examples
        }

    expected_ranks = get_ranks(expected)
    equal_count = len(expected_ranks & get_ranks(actual))
    summary = f"{equal_count:,} of {len(expected_ranks):,} ranks equal"
    if equal_count < MIN_AGREEMENT * len(expected_ranks):
        raise AssertionError(summary)
    return summary


def check_verification(verification: Any) -> str:
    if verification.verdict != "pass":
        raise AssertionError(f"verdict {verification.verdict}: {verification.faults[:1]}")
    return f"{verification.examples:,} examples replayed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu (default: %(default)s)")
    parser.add_argument("--arch", nargs="+", default=get_args(Architecture), choices=get_args(Architecture))
    parser.add_argument("--users", type=int, default=300, help="users in each audit; the log has 5 times as many")
    args = parser.parse_args()
    device = choose_device(args.device)
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'the CPU'}")
    print("| Operation | Seconds | Peak GPU MB | Result |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        benchmark = Benchmark(device, args.users, Path(name))
        for arch in args.arch:
            benchmark.run_architecture(arch)
        benchmark.run_module()
        benchmark.run_data_operations()
        with run_local_service(Path(name, "service"), "--device", args.device) as service:
            checkpoint = Path(name, f"{args.arch[0]}.safetensors")
            benchmark.measure_call("serve, in total", partial(benchmark.run_service, service, checkpoint))
    print(f"{benchmark.failure_count} failed")
    return int(benchmark.failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
