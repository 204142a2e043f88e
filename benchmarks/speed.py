"""Throughput (users per second) and peak memory of audits, including the random control, each in a new process."""

import argparse
import resource
import time

from inputs import CHECKPOINT_NAMES, load_inputs, run_in_new_process

import seqaudit


def measure_audit(name: str, args: argparse.Namespace) -> None:
    model, data = load_inputs(name, args.device)
    budget = args.budget or (2 if name.endswith("ml1m") else 1)
    fields = {"method": args.method, "users": args.users, "targets": args.targets, "protocol": args.protocol}
    fields |= {"edits": args.edits, "min_similarity": args.min_similarity}
    started = time.process_time()
    report = seqaudit.audit(model, data, budget=budget, **fields)
    cpu_seconds = time.process_time() - started
    users_per_second, goal_count = report.users / report.timing.attack_seconds, 1 + args.targets
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{name:16} {args.method} budget {budget}, {goal_count:2} goals: {users_per_second:8.1f} users/s "
        f"({users_per_second * goal_count:7.0f} per goal), {cpu_seconds:.2f} CPU s, {peak_mb:4.0f} MB, "
        f"untargeted NDCG change {report.results[0].ndcg.delta:+.4f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=CHECKPOINT_NAMES)
    parser.add_argument("--method", default="paper")
    parser.add_argument("--users", type=int, default=2000)
    parser.add_argument("--targets", type=int, default=0)
    parser.add_argument("--budget", type=int, help="by default the paper's: 2 on MovieLens, else 1")
    parser.add_argument("--edits", nargs="+", default=["substitute"])
    parser.add_argument("--min-similarity", type=float, default=0.5, help="-1 allows any item")
    parser.add_argument("--protocol", default="full")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    for name in args.names:
        run_in_new_process(measure_audit, name, args)
