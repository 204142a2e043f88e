"""Time and peak memory of a default audit of a synthetic model, scaling up one dimension at a time."""

import argparse
import resource
import time
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from inputs import run_in_new_process

import seqaudit
from seqaudit.data.interactions import Interactions
from seqaudit.data.spec import DataSummary
from seqaudit.models.architectures import build_preset_settings
from seqaudit.models.item_map import ItemMap
from seqaudit.models.network_recommender import NetworkRecommender
from seqaudit.training.initialization import create_network, summarize_network


@dataclass(frozen=True)
class Case:
    item_count: int = 12_000
    cluster_size: int = 20  # items per cluster of similar embeddings
    user_count: int = 20_000  # in the log
    history_length: int = 10
    width: int = 64
    layers: int = 2
    audited_user_count: int = 1000
    spec: dict[str, object] = field(default_factory=dict)


CASES = {
    "default": Case(),
    "items": Case(item_count=500_000),
    "users": Case(user_count=1_000_000),
    "histories": Case(history_length=1000, user_count=2000, audited_user_count=100),
    "model": Case(width=256, layers=4),
    "substitutes": Case(cluster_size=3000),
    "unconstrained": Case(spec={"min_similarity": -1}),
    "edits": Case(spec={"edits": ["substitute", "insert", "delete"], "budget": 2}),
}


def create_synthetic_inputs(case: Case, arch: str) -> tuple[NetworkRecommender, Interactions]:
    ids = [f"item{index}" for index in range(case.item_count)]
    codes = np.random.default_rng(0).integers(
        case.item_count, size=case.user_count * (case.history_length + 1), dtype=np.int32
    )
    offsets, summary = (
        np.arange(case.user_count + 1) * (case.history_length + 1),
        DataSummary.model_construct(name="synthetic"),
    )
    data = Interactions([f"user{index}" for index in range(case.user_count)], ids, codes, offsets, None, summary)

    torch.manual_seed(0)
    network = create_network(
        build_preset_settings(arch, case.width, max(50, case.history_length), case.layers), case.item_count, seed=0
    )
    centroids = torch.randn(case.item_count // case.cluster_size, case.width).repeat_interleave(case.cluster_size, 0)
    network.tokens.data[: case.item_count] = 0.1 * centroids + 0.06 * torch.randn_like(centroids)
    return NetworkRecommender(network, ItemMap(ids), summarize_network(network, arch)), data


def measure_audit(name: str, arch: str, method: str, users: int | None) -> None:
    case = replace(CASES[name], audited_user_count=users or CASES[name].audited_user_count)
    model, data = create_synthetic_inputs(case, arch)
    start = time.perf_counter()
    report = seqaudit.audit(model, data, users=case.audited_user_count, label="top", method=method, **case.spec)
    print(
        f"{name:12} {arch:8} {report.users:5,} users, exact for {report.results[0].exact_share:4.0%}: "
        f"{time.perf_counter() - start:5.1f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--arch", default="sasrec")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--users", type=int, help="number of users to audit")
    args = parser.parse_args()
    for name in args.cases:
        run_in_new_process(measure_audit, name, args.arch, args.method, args.users)
