"""Splits an audit into shards. Each process replays the audit, reading completed steps from a shard store.

The sequence of steps is deterministic, so a step is identified by its index.
"""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.batch import AttackBatch, AttackConfig
from seqaudit.attacks.payload_runner import PayloadRunner, RangeFunction
from seqaudit.attacks.planning import CostModel
from seqaudit.attacks.resumable import pack_results, unpack_results
from seqaudit.attacks.runner import METHODS, AttackOutcomes, AttackRunner, merge_outcomes
from seqaudit.core.errors import InputError
from seqaudit.core.progress import Progress
from seqaudit.core.specs import Method
from seqaudit.core.step_cache import Arrays
from seqaudit.evaluation.batch import EvaluationBatch
from seqaudit.models.chunking import scale_chunk_size
from seqaudit.models.devices import full_precision

ShardFunction = Callable[[int, Progress], Arrays]
_SECONDS_KEY = "seconds"
MAX_SHARDS = 1000


class ShardsPendingError(Exception):
    """The audit reached a step with missing shards. Any process may compute them, in any order."""

    def __init__(self, stage: str, names: Sequence[str], user_counts: Sequence[int], compute: ShardFunction) -> None:
        super().__init__(stage)
        self.stage = stage
        self.user_counts = dict(zip(names, user_counts, strict=True))  # by shard name
        self._compute = compute

    def compute_shard(self, name: str, progress: Progress) -> Arrays:
        start_time = time.perf_counter()
        arrays = self._compute(list(self.user_counts).index(name), progress)
        return arrays | {_SECONDS_KEY: np.array([time.perf_counter() - start_time])}


class ShardStore:
    """The shards of one replay. `read` returns a stored shard or None. A process's replays share `setup_cache`."""

    def __init__(
        self, read: Callable[[str], Arrays | None], shard_gflop: float, max_gflop: float, setup_cache: dict[str, Any]
    ) -> None:
        self.setup_cache = setup_cache
        self.shard_gflop = shard_gflop
        self.max_gflop = max_gflop
        self.new_shards: dict[str, Arrays] = {}  # computed in this replay; store them before any later step's shard
        self.seconds = 0.0  # total compute time of the shards read
        self._read = read
        self._step_indices = itertools.count()

    def run_step(
        self, stage: str, user_counts: Sequence[int], compute: ShardFunction, progress: Progress
    ) -> list[Arrays]:
        """Return the next step's shards, which have `user_counts` users each.

        Raises ShardsPendingError if any is missing, except that a step with a single shard is computed inline.
        """
        step_index = next(self._step_indices)
        names = [f"{step_index}.{index}" for index in range(len(user_counts))]
        step, shards = ShardsPendingError(stage, names, user_counts, compute), []
        for name in reversed(names):  # the last is most likely missing, which avoids reading the others
            if (shard := self._read(name)) is not None:
                self.seconds += shard[_SECONDS_KEY].item()
            elif len(names) == 1:
                shard = self.new_shards[name] = step.compute_shard(name, progress)
            else:
                raise step
            shards.append(shard)
        return shards[::-1]

    def compute_shard_sizes(self, costs: np.ndarray, device: torch.device) -> np.ndarray:
        """Return the size of each shard, so that shards have about equal cost. `costs` are in GFLOP."""
        gflop = costs.sum()
        if gflop > self.max_gflop:
            raise InputError(
                f"the audit would take about {gflop:.3g} GFLOP, and the limit for a job is "
                f"{self.max_gflop:.3g}: use fewer users, targets or budgets"
            )
        shard_count = min(MAX_SHARDS, math.ceil(gflop / self.shard_gflop / scale_chunk_size(1, device)))
        return np.unique_counts((costs.cumsum() - costs) * shard_count // gflop).counts


def get_or_compute[T](shard_store: ShardStore | None, name: str, compute: Callable[[], T]) -> T:
    """Return `compute()`, cached across this process's replays. `compute` must not call `run_step`."""
    if shard_store is None:
        return compute()
    if name not in shard_store.setup_cache:
        shard_store.setup_cache[name] = compute()
    return shard_store.setup_cache[name]


@dataclass(frozen=True)
class ShardedRunner(AttackRunner):
    shard_store: ShardStore

    def compute_once(self, compute: Callable[[], np.ndarray]) -> np.ndarray:
        return self.shard_store.run_step("planning", [0], lambda *_: {"choice": compute()}, self.progress)[0]["choice"]

    def resolve_method(self, config: AttackConfig, evaluation_batch: EvaluationBatch) -> Method:
        methods, resolve = list(METHODS), super().resolve_method
        if config.method not in ("auto", "exact"):
            return resolve(config, evaluation_batch)
        return methods[self.compute_once(lambda: np.array([methods.index(resolve(config, evaluation_batch))])).item()]

    def attack(self, evaluation_batch: EvaluationBatch, plan: dict[AttackConfig, Method], stage: str) -> AttackOutcomes:
        def compute_shard(runner: AttackRunner, shard_batch: EvaluationBatch) -> Arrays:
            return pack_results(runner.attack(shard_batch, plan, stage))

        shards = self._run_sharded(
            evaluation_batch, stage, lambda cost_model: cost_model.estimate_attacks(plan), compute_shard
        )
        return merge_outcomes([(users, unpack_results(arrays, plan)) for users, arrays in shards])

    def survey_catalog(
        self,
        evaluation_batch: EvaluationBatch,
        stage: str,
        count_items: Callable[[AttackBatch], Tensor],
        all_sites: bool,
    ) -> Tensor:
        def compute_shard(runner: AttackRunner, shard_batch: EvaluationBatch) -> Arrays:
            return {"counts": runner.survey_catalog(shard_batch, stage, count_items, all_sites).int().cpu().numpy()}

        shards = self._run_sharded(
            evaluation_batch, stage, lambda cost_model: cost_model.estimate_survey(all_sites), compute_shard
        )
        return torch.as_tensor(sum(arrays["counts"] for _, arrays in shards))

    def _run_sharded(
        self,
        evaluation_batch: EvaluationBatch,
        stage: str,
        estimate_flops: Callable[[CostModel], Tensor],
        compute_shard: Callable[[AttackRunner, EvaluationBatch], Arrays],
    ) -> list[tuple[Tensor, Arrays]]:
        # Users of similar length batch most efficiently.
        order = self.model.get_window_lengths(evaluation_batch.histories.lengths).argsort(descending=True, stable=True)
        sizes = self.compute_once(
            lambda: self.shard_store.compute_shard_sizes(
                estimate_flops(self.create_cost_model(evaluation_batch))[order].cpu().numpy() / 1e9, self.model.device
            )
        ).tolist()
        groups = order.split(sizes)

        @full_precision()
        def compute_by_index(index: int, progress: Progress) -> Arrays:
            return compute_shard(
                AttackRunner(self.model, self.spec, self.threat, progress, self.top_count),
                evaluation_batch[groups[index]],
            )

        return list(zip(groups, self.shard_store.run_step(stage, sizes, compute_by_index, self.progress), strict=True))

    def map_range(
        self, stage: str, size: int, flops: float, compute: RangeFunction, progress: Progress
    ) -> list[Arrays]:
        """The RangeMapper that runs each slice of range(size) as a shard."""
        sizes = self.compute_once(
            lambda: self.shard_store.compute_shard_sizes(np.full(size, flops / 1e9), self.model.device)
        ).tolist()
        bounds = [0, *itertools.accumulate(sizes)]

        @full_precision()
        def compute_by_index(index: int, shard_progress: Progress) -> Arrays:
            return compute(slice(bounds[index], bounds[index + 1]), shard_progress)

        shards = self.shard_store.run_step(stage, sizes, compute_by_index, progress)
        return [{name: array for name, array in shard.items() if name != _SECONDS_KEY} for shard in shards]


def create_payload_runner(runner: AttackRunner) -> PayloadRunner:
    return PayloadRunner(runner, runner.map_range) if isinstance(runner, ShardedRunner) else PayloadRunner(runner)
