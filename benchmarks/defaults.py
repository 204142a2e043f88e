"""Wall time of `seqaudit audit` with default settings, including start-up and reports, per sample checkpoint."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.checkpoints.samples import ALL_SETTINGS, Sample


def measure_audit(sample: Sample, output_directory: Path, flags: list[str]) -> str:
    command = [
        "-m",
        "seqaudit",
        "audit",
        sample.checkpoint,
        sample.log_file,
        "--out",
        output_directory,
        *sample.flags,
        *flags,
    ]
    start, first_estimate = time.perf_counter(), "none"
    with subprocess.Popen(
        [sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        for line in process.stderr:
            if first_estimate == "none" and line.endswith(" left\n"):
                first_estimate = f"after {time.perf_counter() - start:.0f} s, {line.strip()}"
        peak_kb = os.wait4(process.pid, 0)[2].ru_maxrss
    seconds, report = time.perf_counter() - start, json.loads((output_directory / "report.json").read_text())
    return (
        f"{sample.name:25} {report['users']:6,} users, exact for {report['results'][0]['exact_share']:4.0%}, "
        f"{report['verdict']:12} {seconds:5.1f} s, {peak_kb / 1024:4.0f} MB; estimate: {first_estimate}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags, written --flag=value, go to the audit.")
    parser.add_argument("names", nargs="*", default=list(ALL_SETTINGS))
    args, flags = parser.parse_known_args()
    for name in args.names:
        with tempfile.TemporaryDirectory() as directory:
            print(measure_audit(Sample(name), Path(directory), flags), flush=True)
