"""Counts the torch operations and host synchronizations of a GPU run, on a CPU with the GPU's chunk sizes.

python benchmarks/operation_counts.py [attack] [audit] [--name sasrec-beauty] [--by-function 30]
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from inputs import load_inputs
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import seqaudit
from seqaudit.attacks import planning
from seqaudit.models import chunking, item_table, layers, sparse_feed_forward

# Functions that read a tensor on the host, and operators whose output shape depends on the data.
HOST_READS = {"cpu", "item", "tolist", "equal", "__bool__", "__int__", "__float__", "__index__"}
DYNAMIC_SHAPES = {"nonzero", "nonzero_numpy", "masked_select", "bincount", "_unique2", "unique_consecutive"}
INDEXING = {"index", "index_put", "index_put_"}
WARMUP_ATTACK_COUNT, ATTACK_COUNT = 60, 20


class Counts:
    """The counts of each kind, by the innermost function of seqaudit on the stack."""

    def __init__(self) -> None:
        self.by_kind: dict[str, Counter[str]] = {
            kind: Counter() for kind in ("operations", "views", "synchronizations")
        }

    def add(self, kind: str) -> None:
        frame = sys._getframe()
        while frame.f_back and not frame.f_globals["__name__"].startswith("seqaudit."):
            frame = frame.f_back
        self.by_kind[kind][frame.f_code.co_qualname] += 1


class OperationCounter(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self._counts.add("views" if func.is_view else "operations")
        has_mask = name in INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
        if has_mask or name in DYNAMIC_SHAPES:
            self._counts.add("synchronizations")
        return func(*args, **kwargs or {})


class HostReadCounter(TorchFunctionMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self._counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in HOST_READS:
            self._counts.add("synchronizations")
        return func(*args, **kwargs or {})


def use_gpu_chunk_sizes() -> None:
    scale = chunking.scale_chunk_size(1, torch.device("cuda"))
    for name, module in list(sys.modules.items()):
        if name.startswith("seqaudit.") and hasattr(module, "scale_chunk_size"):
            vars(module)["scale_chunk_size"] = lambda size, _device: size * scale
    planning.BATCH_POSITIONS *= scale // 8
    # These optimizations apply only to a CPU.
    item_table._HAS_ONEDNN = False
    layers._IN_PLACE_ACTIVATIONS.clear()
    layers._CHUNK_ACTIVATIONS = sparse_feed_forward._MIN_GROUP_ROWS = sys.maxsize
    torch.set_num_threads(1)  # modes are local to a thread, and a GPU runs one batch at a time


def print_counts(label: str, calls: Sequence[Callable[[], object]], function_count: int) -> None:
    counts = Counts()
    with HostReadCounter(counts), OperationCounter(counts):
        for call in calls:
            call()
    means = (f"{counter.total() / len(calls):,.0f} {kind}" for kind, counter in counts.by_kind.items())
    print(f"{label}: {', '.join(means)}", flush=True)
    for function, _ in (counts.by_kind["operations"] + counts.by_kind["synchronizations"]).most_common(function_count):
        print(*(f"{counter[function] / len(calls):8.1f}" for counter in counts.by_kind.values()), function)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", choices=["attack", "audit"])
    parser.add_argument("--name", default="sasrec-beauty")
    parser.add_argument("--methods", nargs="+", default=["auto", "paper"], help="methods of the attack workload")
    parser.add_argument("--users", type=int, default=4096)
    parser.add_argument("--by-function", type=int, default=0, help="number of functions to list")
    args = parser.parse_args()
    workloads = args.workloads or ["attack", "audit"]

    use_gpu_chunk_sizes()
    model, data = load_inputs(args.name, "cpu")
    for method in args.methods if "attack" in workloads else []:
        bounds = zip(data.offsets[:ATTACK_COUNT], data.offsets[1:], strict=False)
        sequences = [[data.items[code] for code in data.codes[start:end]] for start, end in bounds]
        attacks = [partial(seqaudit.attack, model, ids[:-1], next_item=ids[-1], method=method) for ids in sequences]
        for _ in range(WARMUP_ATTACK_COUNT):
            attacks[0]()  # each call lists the substitutes of more items
        print_counts(f"One attack, {method}, mean of {ATTACK_COUNT}", attacks, args.by_function)
    if "audit" in workloads:
        audit = partial(seqaudit.audit, model, data, method="exact", users=args.users)
        print_counts(f"An exact audit of {args.users:,} users", [audit], args.by_function)


if __name__ == "__main__":
    main()
