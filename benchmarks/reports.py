"""Time and peak memory of writing, comparing and verifying very large reports.

The results of an audit of a synthetic SASRec, with histories of length 1,000, are tiled to the requested user count.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
from inputs import run_in_new_process

import seqaudit
from seqaudit.evaluation.batch import hash_user_id
from seqaudit.models.architectures import build_preset_settings
from seqaudit.models.item_map import ItemMap
from seqaudit.models.network_recommender import NetworkRecommender
from seqaudit.operations.audit.output import write_report
from seqaudit.operations.audit.pairing import UserGains
from seqaudit.operations.audit.result import Report
from seqaudit.training.initialization import create_network, summarize_network

AUDITED_USER_COUNT, HISTORY_LENGTH, WIDTH = 25, 1000, 32


def create_base_report(item_count: int, checkpoint: str) -> Report:
    rows = np.random.default_rng(0).integers(item_count, size=(AUDITED_USER_COUNT, HISTORY_LENGTH + 1))
    Path("log.txt").write_text("".join(f"user{user} {' '.join(map(str, row))}\n" for user, row in enumerate(rows)))
    network = create_network(build_preset_settings("sasrec", WIDTH, 50, 2), item_count, seed=0)
    model = NetworkRecommender(
        network, ItemMap(list(map(str, range(item_count)))), summarize_network(network, "sasrec")
    )
    seqaudit.save_model(model, checkpoint)
    data = seqaudit.load_data("log.txt", layout="sequences")
    report = seqaudit.audit(checkpoint, data, method="random", label="top", examples="all", min_similarity=0.6)
    # `init` rejects a report with an untrained model's findings or with a weak attack method.
    settings = report.settings.model_copy(update={"method": "search"})
    return report.model_copy(update={"findings": [], "settings": settings})


def write_tiled_report(item_count: int, user_count: int, directory: str, with_examples: bool) -> None:
    report, repeat_count = create_base_report(item_count, f"{directory}.safetensors"), user_count // AUDITED_USER_COUNT
    gains = UserGains.from_report(report)
    clean, attacked = np.tile([gains.clean, gains.attacked[1]], (1, repeat_count, 1))
    # `verify` requires distinct users, so each repetition gets its own ids.
    user_ids = {hash_user_id(example.user, 0): example.user for example in report.examples}
    keys = np.array(
        [
            hash_user_id(f"{user_ids[key]}-{repetition}", 0)
            for repetition in range(repeat_count)
            for key in gains.keys.tolist()
        ]
    )
    report.examples = [
        example.model_copy(update={"user": f"{example.user}-{repetition}"})
        for repetition in range(repeat_count if with_examples else 0)
        for example in report.examples
    ]
    start, report.users = time.process_time(), repeat_count * AUDITED_USER_COUNT
    report.pairing = report.pairing.model_copy(
        update=UserGains(keys, gains.targets, clean, {1: attacked}).pack_fields()
    )
    write_report(report, Path(directory))
    size_mb = sum(path.stat().st_size for path in Path(directory).iterdir()) / 1e6
    print(f"write {report.users:,} users, {len(report.examples):,} examples ({size_mb:.0f} MB): ", end="")
    print(f"{time.process_time() - start:.1f} CPU s", flush=True)


def time_command(command_line: str) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "seqaudit", *command_line.split()], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    print(
        f"seqaudit {command_line}: exit {os.waitstatus_to_exitcode(status)}, {time.perf_counter() - start:.2f} s, "
        f"{usage.ru_utime + usage.ru_stime:.2f} CPU s, {usage.ru_maxrss / 1024:.0f} MB",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--users", type=int, default=1_000_000, help="user count of the compared report")
    parser.add_argument("--items", type=int, default=500_000)
    parser.add_argument(
        "--verified-users", type=int, default=200, help="user count of the verified report (16 examples each)"
    )
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        if args.users:
            run_in_new_process(write_tiled_report, args.items, args.users, "many", False)
            time_command("compare many many")
            time_command("init many")
        if args.verified_users:
            run_in_new_process(write_tiled_report, args.items, args.verified_users, "long", True)
            time_command("verify long long.safetensors")
