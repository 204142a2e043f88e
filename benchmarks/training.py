"""Time and peak memory of training, each run in a new process: epochs on Beauty, or large synthetic logs."""

import argparse
import resource
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from inputs import SHARED_DIRECTORY, run_in_new_process
from large_log import write_large_log

import seqaudit
from seqaudit.operations.train.result import TrainReport

BEAUTY_LOG = SHARED_DIRECTORY / "data" / "beauty.txt"
DEFENSES = ["none", "dirichlet", "advtrain", "consistency"]
LOG_SIZES = {"wide": (1_000_000, 500_000, 10), "long": (2000, 20_000, 1000)}  # (users, items, rows per user)
HARDEN_FIELDS = {"time_limit": 15, "users": 50, "targets": 0, "method": "search", "protocol": "sampled"}
# A run with a `defense` field hardens the model that the "catalog" run trained.
LARGE_RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "catalog": ("wide", {"time_limit": 30}),
    "histories": ("long", {"time_limit": 10, "max_len": 1000, "width": 256, "layers": 4}),
    **{name: ("wide", HARDEN_FIELDS | {"defense": name}) for name in DEFENSES[1:]},
    "unconstrained": ("wide", HARDEN_FIELDS | {"defense": "consistency", "min_similarity": -1}),
}


def get_peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def benchmark_epochs(defense: str, args: argparse.Namespace, directory: Path) -> None:
    fields = {"arch": args.arch, "defense": defense, "epochs": args.epochs, "device": args.device}
    seqaudit.train(BEAUTY_LOG, out=directory / "model", **fields)
    report = TrainReport.model_validate_json((directory / "model.report.json").read_bytes())
    epoch_end_times = [0, *(epoch.seconds for epoch in report.training.epochs)]
    median_seconds = statistics.median(end - start for start, end in pairwise(epoch_end_times))
    print(
        f"{args.arch} {defense:11}: {median_seconds:5.2f} s per epoch, "
        f"{epoch_end_times[-1]:5.1f} s in total, {get_peak_mb():4.0f} MB, sampled NDCG@10 {report.ndcg['sampled']:.3f}"
    )


def benchmark_large_log(name: str, args: argparse.Namespace, directory: Path) -> None:
    (log, fields), events = LARGE_RUNS[name], []
    data = seqaudit.load_data(directory / f"{log}.parquet")

    def record_progress(stage: str, done: int = 0, total: int = 0) -> None:
        events.append((stage, time.perf_counter()))

    record_progress("start")
    if "defense" in fields:
        model = seqaudit.load_model(directory / "catalog", device=args.device)
        seqaudit.harden(model, data, out=directory / name, progress=record_progress, **fields)
    else:
        seqaudit.train(
            data, out=directory / name, arch=args.arch, device=args.device, progress=record_progress, **fields
        )
    record_progress("end")
    gaps = [(end - start, stage) for (stage, start), (_, end) in pairwise(events)]
    step_seconds, (max_gap, stage) = [seconds for seconds, stage in gaps if stage == "training"], max(gaps)
    print(
        f"{name:11}: {events[-1][1] - events[0][1]:3.0f} s in total with a limit of {fields['time_limit']}, "
        f"{len(step_seconds):,} steps of {1000 * statistics.mean(step_seconds):.0f} ms, {get_peak_mb():.0f} MB, "
        f"at most {max_gap:.1f} s without progress ({stage})"
    )


def main(directory: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"defenses, or with --large some of {', '.join(LARGE_RUNS)}")
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--arch", default="sasrec")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    if args.large:
        for log, sizes in LOG_SIZES.items():
            run_in_new_process(write_large_log, directory / f"{log}.parquet", *sizes)
        for name in dict.fromkeys(["catalog", *(args.names or ["histories"])]):
            run_in_new_process(benchmark_large_log, name, args, directory)
    elif BEAUTY_LOG.exists():
        for defense in args.names or DEFENSES:
            run_in_new_process(benchmark_epochs, defense, args, directory)
    else:
        sys.exit(f"skipped: {BEAUTY_LOG} is absent")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
