"""The attacker: queries the oracle and trains a surrogate in rounds, with no other access to the target model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from seqaudit.core.progress import Progress
from seqaudit.core.step_cache import Arrays, StepCache
from seqaudit.models.architectures import PRESETS, build_preset_settings
from seqaudit.models.histories import Histories
from seqaudit.models.item_map import ItemMap
from seqaudit.models.network_recommender import NetworkRecommender
from seqaudit.operations.extract.distillation import DistillationTask, wrap_surrogate
from seqaudit.operations.extract.generators import (
    MixedGenerator,
    RandomGenerator,
    compute_debiasing_fraction,
    plan_lengths,
    plan_mixed_lengths,
    replay_histories,
)
from seqaudit.operations.extract.oracle import Oracle, QueryCache, QueryGenerator, QueryLog
from seqaudit.operations.extract.result import LanguageModelUsage, QueryBreakdown
from seqaudit.operations.extract.spec import ExtractSpec
from seqaudit.training.initialization import create_network
from seqaudit.training.loop import Checkpointing, ResumeFile, fit_network
from seqaudit.training.report import Training
from seqaudit.training.spec import LoopSpec

_ROUND_GROWTH_FACTOR, _MAX_ROUNDS, _MIN_ROUND_QUERIES = 4, 4, 1000
_WEIGHT_DECAY = 0.01
_MIN_TIME_LIMIT_SECONDS = 1e-6


@dataclass(frozen=True)
class Round:
    surrogate: NetworkRecommender
    training: Training


class TrainingTimeBudget:
    """The remaining `time_limit`, shared by all surrogates. Unlike Clock, it counts only training time."""

    def __init__(self, seconds: float | None) -> None:
        self.remaining_seconds = seconds

    def consume_seconds(self, elapsed_seconds: float) -> bool:
        """Subtract `elapsed_seconds`, and return True if the budget is exhausted."""
        self.remaining_seconds = self.remaining_seconds and max(
            _MIN_TIME_LIMIT_SECONDS, self.remaining_seconds - elapsed_seconds
        )
        return self.remaining_seconds == _MIN_TIME_LIMIT_SECONDS


def plan_round_budgets(query_count: int) -> list[int]:
    """Return the cumulative query count at the end of each round."""
    earlier_budgets = (query_count // _ROUND_GROWTH_FACTOR**exponent for exponent in range(_MAX_ROUNDS - 1, 0, -1))
    return [*(budget for budget in earlier_budgets if budget >= _MIN_ROUND_QUERIES), query_count]


def _compute_learning_rate(query_count: int) -> float:
    """More queries allow a closer fit, which requires a lower learning rate."""
    return min(0.01, 0.04 * query_count ** (-1 / 6))


class Attacker:
    """The attacker knows `items`, the serving configuration, `length`, `width` and `real_histories`."""

    def __init__(
        self,
        oracle: Oracle,
        items: ItemMap,
        spec: ExtractSpec,
        *,
        length: int,
        width: int,
        real_histories: Histories | None = None,
        create_llm_generator: Callable[[RandomGenerator], QueryGenerator] | None = None,
        language_model_usage: LanguageModelUsage | None = None,
        progress: Progress,
        cache: StepCache | None = None,
    ) -> None:
        self._items, self._spec, self._length, self._width, self._progress = items, spec, length, width, progress
        self._cache, self._language_model_usage = cache or StepCache(), language_model_usage
        query_cache = QueryCache(
            self._cache.with_prefix("queries"), self._get_generator_state, self._set_generator_state
        )
        self.query_log = QueryLog(
            oracle, lambda query_count: progress("querying", query_count, spec.queries), query_cache
        )
        self._real_histories = real_histories
        self.query_breakdown = QueryBreakdown()
        rng = torch.Generator().manual_seed(spec.seed)
        self._uniform_generator, autoregressive = (
            RandomGenerator(len(items), rng, jump_probability) for jump_probability in (1.0, 0.0)
        )
        self._mixed_generator = MixedGenerator(len(items), rng)
        generators = {
            "mixed": self._mixed_generator,
            "random": self._uniform_generator,
            "autoregressive": autoregressive,
        }
        self._generator: QueryGenerator = (
            create_llm_generator(autoregressive) if create_llm_generator else generators[spec.generator]
        )

    def run_rounds(self, device: torch.device, time_budget: TrainingTimeBudget) -> Iterator[Round]:
        """Yield each round's result. Each surrogate is initialized from the previous round's."""
        spec = self._spec
        has_mask = not PRESETS[spec.resolved_arch].causal
        settings = build_preset_settings(spec.resolved_arch, self._width, self._length + has_mask, layers=2)
        network = create_network(settings, len(self._items), spec.seed).to(device)
        for budget in plan_round_budgets(spec.queries):
            self._run_queries(budget)
            loop_spec = LoopSpec(
                epochs=spec.epochs,
                patience=spec.epochs,
                time_limit=time_budget.remaining_seconds,
                learning_rate=_compute_learning_rate(budget),
                weight_decay=_WEIGHT_DECAY,
                dropout=0.0,
                seed=spec.seed,
            )
            progress = partial(self._report_training_progress, budget)
            checkpointing = Checkpointing(resume=ResumeFile(self._cache.get_path(f"training-{budget}")))
            task = DistillationTask(self.query_log, self._items, spec)
            network, training = fit_network(network, task, loop_spec, progress, checkpointing)
            if time_budget.consume_seconds(training.epochs[-1].seconds):
                # fit_network reports "epochs" even if the time limit truncated the last epoch.
                training.stopped_by = "time_limit"
            yield Round(wrap_surrogate(network, self._items, spec.resolved_arch), training)

    def _report_training_progress(self, budget: int, _stage: str, done: int, total: int) -> None:
        self._progress(f"training on {budget:,} lists", done, total)

    def _get_generator_state(self) -> Arrays:
        """Return the state of the query generators, which share one RNG."""
        state = {
            "player_random": self._mixed_generator.rng.get_state().numpy(),
            "plays": self._mixed_generator.item_counts.numpy(),
        }
        if self._language_model_usage:  # saved so that token_limit applies across resumes
            state["language_model_use"] = np.array(self._language_model_usage.model_dump_json())
        return state

    def _set_generator_state(self, state: Arrays) -> None:
        self._mixed_generator.rng.set_state(torch.from_numpy(state["player_random"]))
        self._mixed_generator.item_counts = torch.from_numpy(state["plays"])
        if self._language_model_usage:
            for name, value in LanguageModelUsage.model_validate_json(state["language_model_use"].item()):
                setattr(self._language_model_usage, name, value)

    def _run_queries(self, budget: int) -> None:
        """Query until the log has `budget` entries. Real histories, the most informative, are queried first."""
        spec, query_log = self._spec, self.query_log
        if self._real_histories is not None:
            lengths = self._real_histories.lengths.clamp(max=self._length)
            truncated = self._real_histories.keep_newest(lengths)
            history_count = int((lengths.cumsum(0) <= budget - len(query_log)).sum())
            replay_histories(truncated[:history_count], query_log)
            self._real_histories = self._real_histories[history_count:]
            self.query_breakdown.real_histories += history_count
            self.query_breakdown.real_queries += int(lengths[:history_count].sum())
        if spec.uses_debiasing:
            uniform_count = round(
                compute_debiasing_fraction(len(self._items), spec.queries) * (budget - len(query_log))
            )
            query_log.run_queries(plan_lengths(uniform_count, self._length), self._uniform_generator)
            self.query_breakdown.uniform_queries += uniform_count
        plan_sequence_lengths = plan_mixed_lengths if spec.generator == "mixed" else plan_lengths
        query_log.run_queries(plan_sequence_lengths(budget - len(query_log), self._length), self._generator)
