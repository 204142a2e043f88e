"""Time and peak memory of reading large files, imports included: python benchmarks/loading.py [--checkpoints]"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl
from inputs import run_in_new_process

import seqaudit

_DATES = pl.from_epoch("timestamp").dt.to_string("%Y-%m-%dT%H:%M:%SZ")
_LONG_IDS = pl.col("user_id", "item_id").hash().cast(pl.String).str.pad_start(36, "f")

LOG_WRITERS: dict[str, Callable[[pl.LazyFrame, Path], object]] = {
    "csv": lambda log, path: log.sink_csv(path),
    "gzip": lambda log, path: log.sink_csv(path, compression="gzip", check_extension=False),
    "dates": lambda log, path: log.with_columns(_DATES).sink_csv(path),
    "long-ids": lambda log, path: log.with_columns(_LONG_IDS).sink_csv(path),
    "quoted": lambda log, path: log.sink_csv(path, quote_style="always", line_terminator="\r\n"),
    "ratings.dat": lambda log, path: log.select(pl.concat_str(pl.all(), separator="::")).sink_csv(
        path, include_header=False
    ),
    "pairs": lambda log, path: log.select("user_id", "item_id").sink_csv(path, separator=" ", include_header=False),
    "sequences": lambda log, path: (
        log.group_by("user_id")
        .agg(pl.col("item_id").cast(pl.String))
        .select(pl.concat_str("user_id", pl.col("item_id").list.join(" "), separator=" "))
        .sink_csv(path, include_header=False)
    ),
    "jsonl": lambda log, path: log.sink_ndjson(path),
    "parquet": lambda log, path: log.sink_parquet(path),
}


def write_log(log_format: str, row_count: int, path: Path) -> None:
    """Write a log with MovieLens-20M's proportions and unsorted rows, which is the slowest case."""
    rng = np.random.default_rng(0)
    log = pl.LazyFrame(
        {
            "user_id": rng.integers(1, max(2, row_count // 145), row_count),
            "item_id": (27_000 * rng.random(row_count) ** 3).astype(int) + 1,
            "rating": rng.integers(1, 11, row_count) / 2,
            "timestamp": rng.integers(800_000_000, 1_400_000_000, row_count),
        }
    )
    LOG_WRITERS[log_format](log, path)


def read_log(path: Path) -> str:
    return f"{seqaudit.load_data(path).summary.interactions:,} rows"


def call_checkpoint_helper(function_name: str, *arguments: Any) -> Any:
    """Import large_checkpoints lazily, so that torch counts towards checkpoint measurements but not log ones."""
    return getattr(import_module("large_checkpoints"), function_name)(*arguments)


def measure_load(name: str, path: Path, load: Callable[[], str]) -> None:
    start, cpu_start = time.perf_counter(), time.process_time()
    description = load()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    size = path.stat().st_size
    print(
        f"{name:12} {description:>16} {size / 1e6:6.0f} MB "
        f"{seconds:5.1f} s ({cpu_seconds:.1f} s of CPU), peak {peak_bytes / 1e9:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"{', '.join(LOG_WRITERS)}; or a case of large_checkpoints.py"
    )
    parser.add_argument("--checkpoints", action="store_true", help="time checkpoints instead of logs")
    parser.add_argument("--rows", type=int, default=20_000_000, help="row count of a log")
    parser.add_argument(
        "--items", type=int, default=500_000, help="item count of a checkpoint, with width 256 and 4 layers"
    )
    args = parser.parse_args()
    for name in args.names or (
        run_in_new_process(call_checkpoint_helper, "list_case_names") if args.checkpoints else LOG_WRITERS
    ):
        with TemporaryDirectory() as directory:
            if args.checkpoints:
                options = run_in_new_process(
                    call_checkpoint_helper, "write_checkpoint", name, args.items, Path(directory)
                )
                run_in_new_process(
                    measure_load, name, options["path"], partial(call_checkpoint_helper, "run_case", name, options)
                )
            else:
                path = Path(directory, "log")
                run_in_new_process(write_log, name, args.rows, path)
                run_in_new_process(measure_load, name, path, partial(read_log, path))


if __name__ == "__main__":
    main()
