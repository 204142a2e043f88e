"""A runner that attacks its users in shards and caches each, so that a job can be preempted between shards."""

import time
from dataclasses import dataclass, fields, replace

import numpy as np
import torch

from seqaudit.attacks.batch import AttackConfig
from seqaudit.attacks.runner import AttackOutcome, AttackOutcomes, AttackRunner, CleanOutcome, merge_outcomes
from seqaudit.core.progress import Progress
from seqaudit.core.specs import Method
from seqaudit.core.step_cache import Arrays, get_step_cache
from seqaudit.evaluation.batch import EvaluationBatch

_SHARD_SECONDS = 5.0
_MAX_SHARD_GROWTH = 8


def pack_results(results: AttackOutcomes) -> Arrays:
    clean, outcomes = results
    tables = [("clean", clean), *((config.storage_key, outcome) for config, outcome in outcomes.items())]
    return {f"{table}.{name}": array for table, columns in tables for name, array in vars(columns).items()}


def unpack_results(arrays: Arrays, plan: dict[AttackConfig, Method]) -> AttackOutcomes:
    def read_table[Outcome: (CleanOutcome, AttackOutcome)](outcome_type: type[Outcome], table: str) -> Outcome:
        return outcome_type(*(arrays[f"{table}.{field.name}"] for field in fields(outcome_type)))

    return read_table(CleanOutcome, "clean"), {config: read_table(AttackOutcome, config.storage_key) for config in plan}


@dataclass(frozen=True)
class ResumableRunner(AttackRunner):
    """If no step cache is set, it equals AttackRunner. Each call within one operation needs a distinct `stage`."""

    def attack(self, evaluation_batch: EvaluationBatch, plan: dict[AttackConfig, Method], stage: str) -> AttackOutcomes:
        cache = get_step_cache().with_prefix(stage)
        if cache.directory is None:
            return super().attack(evaluation_batch, plan, stage)
        # Users of similar length batch most efficiently.
        order = self.model.get_window_lengths(evaluation_batch.histories.lengths).argsort(descending=True, stable=True)
        shards: list[tuple[torch.Tensor, AttackOutcomes]] = []
        start, shard_size = 0, 1
        while start < len(order):
            if arrays := cache.read_step(str(start)):
                results, shard_size = unpack_results(arrays, plan), int(arrays["next_shard_size"])
            else:
                runner = replace(self, progress=self._offset_progress(stage, start, len(order)))
                started = time.perf_counter()
                results = AttackRunner.attack(runner, evaluation_batch[order[start : start + shard_size]], plan, stage)
                growth = min(_MAX_SHARD_GROWTH, _SHARD_SECONDS / (time.perf_counter() - started))
                shard_size = max(1, int(shard_size * growth))
                cache.write_step(str(start), (pack_results(results) | {"next_shard_size": np.array(shard_size)}).copy)
            end = start + len(results[0].ranks)
            shards.append((order[start:end], results))
            start = end
        return merge_outcomes(shards)

    def _offset_progress(self, stage: str, offset: int, user_count: int) -> Progress:
        """Map a shard's progress to progress over all users. Its setup stages report zero progress."""
        return lambda name, done, _total: self.progress(stage, offset + (done if name == stage else 0), user_count)
