"""The NDCG change that each method causes on the same users, untargeted and over 15 targets."""

import argparse

from inputs import CHECKPOINT_NAMES, load_inputs

import seqaudit

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=CHECKPOINT_NAMES[:4])
    parser.add_argument("--methods", default="exact,search,paper,simalter,random", help="compared with the first")
    parser.add_argument("--users", type=int, default=1000)
    parser.add_argument("--budget", type=int, default=1)
    parser.add_argument("--protocol", default="full")
    args = parser.parse_args()
    for name in args.names:
        model, data = load_inputs(name)
        reference_deltas = None
        for method in args.methods.split(","):
            fields = {"users": args.users, "budget": args.budget, "protocol": args.protocol, "examples": 0}
            report = seqaudit.audit(model, data, method=method, **fields)
            untargeted, targeted = report.results[0].ndcg, report.target_groups[0].ndcg
            reference_deltas = reference_deltas or (untargeted.delta, targeted.delta)
            print(
                f"{name:16} {method:9}"
                f"untargeted {untargeted.clean:.3f} {untargeted.delta:+.5f} "
                f"({untargeted.delta / reference_deltas[0]:.3f}x)  "
                f"targeted {targeted.clean:.3f} {targeted.delta:+.5f} ({targeted.delta / reference_deltas[1]:.3f}x)",
                flush=True,
            )
