"""The guard's cost in clean NDCG@10, and the NDCG@10 that it retains under an exact attack of one free append."""

import argparse
import time

from inputs import load_inputs

import seqaudit

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["sasrec-beauty", "sasrec-ml1m"])
    parser.add_argument("--guard-depth", type=int, default=1)
    args = parser.parse_args()
    fields = {"edits": "append", "min_similarity": -1, "users": "all", "targets": 0, "examples": 0}
    for name in args.names:
        model, data = load_inputs(name)
        unguarded = seqaudit.audit(model, data, method="random", **fields).results[0].ndcg.clean
        started = time.process_time()
        report = seqaudit.audit(model, data, method="exact", guard_depth=args.guard_depth, **fields)
        guarded = report.results[0].ndcg
        print(
            f"{name:16} {report.users} users  unguarded {unguarded:.4f}  "
            f"guarded {guarded.clean:.4f} ({guarded.clean / unguarded - 1:+.1%})  "
            f"attacked {guarded.attacked:.4f} ({guarded.attacked / unguarded:.1%} of unguarded)  "
            f"{time.process_time() - started:.0f} CPU s",
            flush=True,
        )
