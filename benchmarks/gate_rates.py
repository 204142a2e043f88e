"""False-positive and false-negative rates of the default baseline gate, over weekly retrainings on two public logs.

Week 0's report.json, without its pairing.json, is the baseline of every other audit. Those audits therefore share
their targets and minimum substitute counts, so any two of them also make a pair for the regression checks.
"""

import argparse
import sys
import tomllib
from collections import Counter
from collections.abc import Iterable
from itertools import permutations, product
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from inputs import SHARED_DIRECTORY

import seqaudit
from seqaudit.gate.policy import DEFAULT_MAX_REGRESSION
from seqaudit.models.item_map import ItemMap
from seqaudit.models.recommender import Recommender
from seqaudit.operations.audit.comparison import compare_reports, get_inconclusive_findings
from seqaudit.operations.audit.output import load_report
from seqaudit.operations.audit.reach_limits import check_reach_limits
from seqaudit.operations.audit.regressions import check_regressions
from seqaudit.operations.audit.result import Report
from seqaudit.operations.audit.spec import Policy
from seqaudit.operations.audit.starter_policy import render_starter_policy
from seqaudit.operations.audit.verdict import check_limits

WEEK_COUNT = 6
WEEK_SECONDS = 7 * 86_400
WEEKLY_USER_GROWTH = 0.02
EPOCHS = {"ml-100k": 40, "beauty": 12}
RETRAINED_WEEKS = {"ml-100k": range(6), "beauty": range(4)}
DEGRADED_WEEKS = {
    "ml-100k": {"last-item": (2, 5), "spread": (5,), "scrambled": (5,)},
    "beauty": {"last-item": (3,), "spread": (3,), "scrambled": (3,)},
}


def write_weekly_log(dataset: str, week: int, path: Path) -> None:
    """Truncate MovieLens by timestamp. Beauty has no timestamps, so each week adds WEEKLY_USER_GROWTH of its users."""
    remaining_weeks = WEEK_COUNT - 1 - week
    if dataset == "beauty":
        lines = (SHARED_DIRECTORY / "data" / "beauty.txt").read_text().splitlines()
        lines = lines[: round(len(lines) * (1 - WEEKLY_USER_GROWTH * remaining_weeks))]
    else:
        header, *rows = (SHARED_DIRECTORY / "data" / "ml-100k.inter").read_text().splitlines()
        timestamps = [float(row.split()[-1]) for row in rows]
        cutoff = max(timestamps) - WEEK_SECONDS * remaining_weeks
        lines = [header, *(row for row, timestamp in zip(rows, timestamps, strict=True) if timestamp <= cutoff)]
    path.write_text("\n".join(lines) + "\n")


def get_log(cache_directory: Path, dataset: str, week: int) -> Path:
    path = cache_directory / f"{dataset}-{week}.{'txt' if dataset == 'beauty' else 'inter'}"
    if not path.exists():
        write_weekly_log(dataset, week, path)
    return path


def get_checkpoint(cache_directory: Path, dataset: str, week: int, max_len: int) -> Path:
    """Train a SASRec on the week's log, with the week as its seed, unless it is cached."""
    path = cache_directory / f"{dataset}-{week}-len{max_len}.safetensors"
    if not path.exists():
        model = seqaudit.train(
            get_log(cache_directory, dataset, week), epochs=EPOCHS[dataset], max_len=max_len, seed=week
        )
        seqaudit.save_model(model, path)
    return path


def load_variant(cache_directory: Path, dataset: str, week: int, variant: str) -> Recommender:
    """Load a model variant. `spread` is the last-item model with noise added to its similarity embeddings."""
    model = seqaudit.load_model(
        get_checkpoint(cache_directory, dataset, week, 2 if variant in ("last-item", "spread") else 50)
    )
    if variant == "scrambled":
        model.items = ItemMap(np.random.default_rng(0).permutation(model.items.ids).tolist())
    elif variant == "spread":
        noise = torch.randn(model.embeddings.shape, generator=torch.Generator().manual_seed(0))
        model.embeddings = model.unit_embeddings = F.normalize(
            model.unit_embeddings + F.normalize(noise).to(model.device)
        )
    return model


def get_report(cache_directory: Path, dataset: str, week: int, variant: str = "retrained") -> Report:
    """Run the default audit, unless its report.json is cached."""
    path = cache_directory / f"{dataset}-{week}-{variant}.json"
    if not path.exists():
        model, baseline = (
            load_variant(cache_directory, dataset, week, variant),
            get_report(cache_directory, dataset, 0) if week else None,
        )
        report = seqaudit.audit(model, get_log(cache_directory, dataset, week), baseline=baseline, examples=0)
        path.write_text(report.model_dump_json())
    return load_report(path)


def combine_statuses(statuses: Iterable[str]) -> str:
    return min(statuses, key=["fail", "inconclusive", "pass"].index)


def evaluate_pair(baseline: Report, candidate: Report) -> tuple[str, str]:
    """Return the verdicts of the default gate and of the starter policy, both without max_new_item_reach.

    Novelty is known only relative to week 0, so `print_rates` counts that limit separately.
    """
    checks, _ = check_regressions(compare_reports(baseline, candidate)[0].regressions, DEFAULT_MAX_REGRESSION)
    statuses = [check.status for check in checks] + [finding.level for finding in get_inconclusive_findings(candidate)]
    limits = Policy.parse(tomllib.loads(render_starter_policy(baseline))).limits
    limits = limits.model_copy(update={"max_new_item_reach": None})
    starter_checks = [*check_limits(candidate, limits), *check_reach_limits(candidate, limits, has_baseline=False)[0]]
    return combine_statuses(statuses), combine_statuses([*statuses, *(check.status for check in starter_checks)])


def format_counts(verdicts: Iterable[str]) -> str:
    counts = Counter(verdicts)
    return f"{counts['pass']} / {counts['inconclusive']} / {counts['fail']}"


def print_rates(cache_directory: Path, dataset: str) -> None:
    retrained = [get_report(cache_directory, dataset, week) for week in RETRAINED_WEEKS[dataset]]
    print_row(dataset, "retrained", permutations(retrained, 2), retrained[1:])
    for variant, weeks in DEGRADED_WEEKS[dataset].items():
        degraded = [get_report(cache_directory, dataset, week, variant) for week in weeks]
        print_row(dataset, variant, product(retrained, degraded), degraded)


def print_row(dataset: str, variant: str, pairs: Iterable[tuple[Report, ...]], candidates: list[Report]) -> None:
    default_verdicts, starter_verdicts = zip(*(evaluate_pair(*pair) for pair in pairs), strict=True)
    new_item_statuses = [
        check.status for report in candidates for check in report.checks if check.limit == "max_new_item_reach"
    ]
    cells = map(format_counts, (default_verdicts, starter_verdicts, new_item_statuses))
    print(f"| {dataset} | {variant} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "cache",
        type=Path,
        help="a directory for logs, models and reports, which a rerun reuses; delete *.json to audit again",
    )
    parser.add_argument("--dataset", choices=EPOCHS, action="append", help="default: both")
    args = parser.parse_args()
    if not (SHARED_DIRECTORY / "data").exists():
        sys.exit(f"skipped: {SHARED_DIRECTORY / 'data'} is absent")
    args.cache.mkdir(parents=True, exist_ok=True)
    print(
        "Pass / inconclusive / fail\n\n| Log | Candidate | Default gate | Starter policy | New items |\n"
        + "|---" * 5
        + "|"
    )
    for name in args.dataset or EPOCHS:
        print_rates(args.cache, name)
