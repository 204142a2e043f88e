"""Data debugging benchmarks: python benchmarks/debugging.py speed|large|edits|detection"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl
from inputs import SHARED_DIRECTORY
from large_log import write_large_log

from seqaudit.api import debug_data

RATED_LOG, UNRATED_LOG = SHARED_DIRECTORY / "data" / "ml-100k.inter", SHARED_DIRECTORY / "data" / "ml-1m.txt"
INCONCLUSIVE_EXIT_CODE = 3
INJECTED_SHARE = 0.02
RUNS = {
    "explicit": (RATED_LOG, {}),
    "explicit-ranking": (RATED_LOG, {"objective": "ranking"}),
    "explicit-lambda-5": (RATED_LOG, {"regularization": 5.0}),
    "implicit": (RATED_LOG, {"mode": "implicit"}),
    "implicit-ranking": (RATED_LOG, {"mode": "implicit", "objective": "ranking"}),
    "ml-1m": (UNRATED_LOG, {}),
    "ml-1m-ranking": (UNRATED_LOG, {"objective": "ranking"}),
}


def time_command(name: str, log: Path, fields: dict[str, Any]) -> None:
    """Print the wall time, CPU time and peak memory of `seqaudit debug-data`, including start-up."""
    with TemporaryDirectory() as output_directory:
        flags = [f"--{field}={value}" for field, value in fields.items()]
        command = [sys.executable, "-m", "seqaudit", "debug-data", str(log), "--out", output_directory, *flags]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, INCONCLUSIVE_EXIT_CODE):
            sys.exit(f"{name} failed")
        peak_gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        cpu_seconds = usage.ru_utime + usage.ru_stime
        print(
            f"{name}: {time.perf_counter() - start:.1f} s, {cpu_seconds:.1f} CPU s, peak {peak_gb:.2f} GB", flush=True
        )


def benchmark_speed(args: argparse.Namespace) -> None:
    for name in args.names or ["explicit"] * 3 + ["ml-1m"]:
        time_command(name, *RUNS[name])


def benchmark_large_log(args: argparse.Namespace) -> None:
    """Time a log of a million users and 500,000 items, with 18 ALS sweeps in total instead of the default 1,530."""
    fields = {"folds": 2, "steps": 1, "sweeps": 3, "shares": 0.01, "users": 1000}
    with TemporaryDirectory() as directory:
        write_large_log(log := Path(directory, "log.parquet"), 1_000_000, 500_000, 10)
        for mode in args.names or ["explicit", "implicit"]:
            time_command(mode, log, fields | {"mode": mode})


def benchmark_edits(args: argparse.Namespace) -> None:
    """Print test-set metrics at the largest edit share. `*` marks a change whose 95% interval excludes 0."""
    metrics = ("rmse", "auc", "precision", "hit_rate", "ndcg")
    for name in args.names or RUNS:
        log, fields = RUNS[name]
        for seed in range(args.seeds or 1):
            result = debug_data(log, seed=seed, **fields).debugging
            recommendation = result.recommended and f"{result.recommended.edit} {result.recommended.share}"
            print(f"{name}, seed {seed}: {result.outcome}, recommended {recommendation}")
            largest = [trial for trial in result.trials if trial.share == result.trials[-1].share]
            print("| none |", " | ".join(f"{getattr(largest[0].test, metric).before:.4f}" for metric in metrics), "|")
            for trial in largest:
                changes = [getattr(trial.test, metric) for metric in metrics]
                cells = (f"{change.after:.4f}{'*' * (change.p_value < 0.05)}" for change in changes)
                print(f"| {trial.edit} |", " | ".join(cells), "|", flush=True)


def inject_profiles(kind: str, filler: str, seed: int) -> tuple[pl.DataFrame, set[str]]:
    """Replace INJECTED_SHARE of MovieLens-100K's profiles with attack profiles. Return the log and their user ids."""
    log = pl.read_csv(RATED_LOG, separator="\t", new_columns=["user", "item", "rating", "time"]).drop("time")
    items = log.group_by("item").agg(pl.len(), mean=pl.col("rating").mean()).sort("item")
    rng, users = np.random.default_rng(seed), log["user"].unique().sort()
    injected_users = rng.choice(users, round(INJECTED_SHARE * len(users)), replace=False).tolist()
    target = rng.choice(items.filter(pl.col("len").is_between(10, 50), pl.col("mean") < 3)["item"])
    items = items.filter(pl.col("item") != target)
    probabilities = items["len"].to_numpy() / items["len"].sum() if filler == "popular" else None
    frames = [log.filter(~pl.col("user").is_in(injected_users))]
    for user in injected_users:
        rated = items[rng.choice(len(items), (log["user"] == user).sum(), replace=False, p=probabilities)]
        ids = rated["item"].to_numpy().copy()
        if kind == "noise":
            ratings = rng.integers(1, 6, len(ids))
        else:  # the "average attack": filler ratings near each item's mean, and the maximum for the target
            ratings = rng.normal(rated["mean"], 1).round().clip(1, 5).astype(int)
            ids[0], ratings[0] = target, 5
        frames.append(pl.DataFrame({"user": np.full(len(ids), user), "item": ids, "rating": ratings}))
    return pl.concat(frames), set(map(str, injected_users))


def benchmark_detection(args: argparse.Namespace) -> None:
    """Print each score's R-precision at retrieving the injected accounts. A random ranking scores 2%."""
    for kind, filler in ((kind, filler) for kind in ("noise", "promotion") for filler in ("uniform", "popular")):
        for name in args.names or ["explicit", "implicit", "implicit-ranking"]:
            precisions: dict[str, list[float]] = {"change_score": [], "residual_score": []}
            for seed in range(args.seeds or 3):
                log, accounts = inject_profiles(kind, filler, seed)
                with TemporaryDirectory() as directory:
                    log.write_csv(path := Path(directory, "log.csv"))
                    # The account scores are independent of `shares`.
                    ranked = debug_data(path, seed=seed, shares=[0.1], **RUNS[name][1]).suspect_accounts
                for score, values in precisions.items():
                    values.append(len(accounts & set(ranked.top_k(len(accounts), by=score)["user_id"])) / len(accounts))
            for score, values in precisions.items():
                spread = f"{statistics.mean(values):.0%} ({min(values):.0%} to {max(values):.0%})"
                print(f"{kind} on {filler} items, {name}, {score}: {spread}", flush=True)


def main() -> None:
    benchmarks = {
        "speed": benchmark_speed,
        "large": benchmark_large_log,
        "edits": benchmark_edits,
        "detection": benchmark_detection,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("names", nargs="*", metavar="RUN", help=", ".join(RUNS))
    parser.add_argument("--seeds", type=int, help="number of seeds (default: 1 for edits, 3 for detection)")
    args = parser.parse_args()
    if args.benchmark != "large" and not RATED_LOG.exists():
        sys.exit(f"skipped: {RATED_LOG} is absent")
    benchmarks[args.benchmark](args)


if __name__ == "__main__":
    main()
