"""The metric changes caused by one free appended item: chosen for each user, and as one payload for all users."""

import argparse
import time

from inputs import CHECKPOINT_NAMES, load_inputs

import seqaudit

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=CHECKPOINT_NAMES)
    parser.add_argument(
        "--users",
        type=int,
        default=300,
        help="number of reported users; the same number of other users select the payloads",
    )
    parser.add_argument("--targets", type=int, default=6)
    args = parser.parse_args()
    for name in args.names:
        model, data = load_inputs(name)
        started, fields = time.process_time(), {"method": "search", "targets": args.targets, "examples": 0}
        append = seqaudit.audit(model, data, edits="append", min_similarity=-1, users=args.users, **fields)
        # A limit on promotable_share makes every method run the reach survey.
        policy = {"limits": {"max_promotable_share": 1}}
        universal = seqaudit.audit(model, data, universal=True, users=2 * args.users, policy=policy, **fields)
        for threat, report in (("append", append), ("universal", universal)):
            untargeted, targeted = report.results[0], report.target_groups[0].recall
            print(
                f"{name:16} {threat:10}"
                f"lost hits {untargeted.lost_hits}/{untargeted.clean_hits}  "
                f"NDCG {untargeted.ndcg.clean:.3f} -> {untargeted.ndcg.attacked:.3f}  "
                f"top k replaced {untargeted.top_k_replaced:.2f}  "
                f"target Recall {targeted.clean:.3f} -> {targeted.attacked:.3f} "
                f"({targeted.ci95[0]:+.3f} to {targeted.ci95[1]:+.3f})"
            )
        survey = universal.reach_survey
        assert survey is not None
        print(
            f"{name:16} survey    promotable_share {universal.promotable_share:.3f}  "
            f"highest reach {universal.promotable_items[0].reach:.2f}  "
            f"{survey.screened_payloads}/{survey.payloads} payloads on {survey.screening_users} users  "
            f"{survey.unmeasured_items} unmeasured  "
            f"{time.process_time() - started:.0f} CPU s in total",
            flush=True,
        )
