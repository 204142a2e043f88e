"""Runs the stated threat. Demotion and promotion each have their own sample size and their own choice of method.

Only a user with a clean hit shows a demotion, so that goal needs many users, and most of them cost one forward pass.
Every user shows a promotion, so that goal needs few, and each costs a whole search.
"""

import ctypes
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import torch

from seqaudit.attacks.batch import AttackConfig
from seqaudit.attacks.examples import AttackRunResult
from seqaudit.attacks.runner import AttackOutcomes, AttackRunner, merge_outcomes
from seqaudit.attacks.sampling import add_targets, count_users, format_stage, list_moment_runners, sample_users
from seqaudit.attacks.universal import UserSplit, run_universal_attacks
from seqaudit.core.records import Example
from seqaudit.core.specs import Method
from seqaudit.core.statistics import compute_exposure, compute_sample_size
from seqaudit.evaluation.batch import EvaluationBatch
from seqaudit.evaluation.population import Population
from seqaudit.operations.audit.aggregation import AuditSample, find_worst_cases
from seqaudit.operations.audit.baseline import BaselineConstraints
from seqaudit.operations.audit.pairing import UserGains
from seqaudit.operations.audit.result import Result, TargetGroup
from seqaudit.operations.audit.sharding import create_payload_runner
from seqaudit.operations.audit.spec import AuditSpec

MIN_PROMOTION_USERS = 1000
PROMOTION_MARGIN = 0.025  # half the width of the 95% interval of each target's Recall and gain
MAX_PROMOTION_USERS = compute_sample_size(0.5, PROMOTION_MARGIN)
# Promotion that would cost over this share of exact_limit uses fewer users, down to a margin of 0.05 for each target.
_PROMOTION_COST_SHARE, MIN_REDUCED_PROMOTION_USERS = 0.25, 400
# max_regression compares the targets' mean, so its margin is at most the larger of these in a reduced sample.
_MEAN_MARGIN, _RELATIVE_MEAN_MARGIN = 0.005, 0.15
_ALL_USERS_EXACT_SHARE = 0.3  # of exact_limit, so that a costlier candidate is still exact on its baseline's users

_UNTARGETED, _TARGETS = slice(0, 1), slice(1, None)  # of the goals

type MethodPlan = dict[AttackConfig, Method]


@dataclass(frozen=True)
class SampleRuns:
    """The results of each config on one sample, in the order of the configs."""

    sample: AuditSample
    run_results: Sequence[AttackRunResult]
    later_results: Sequence[AttackRunResult] = ()  # under the guard, if there are targets

    @property
    def user_count(self) -> int:
        return len(self.sample.ranked_items)

    @property
    def main_results(self) -> list[AttackRunResult]:
        """The results of the requested method, by ascending budget."""
        return [result for result in self.run_results if result.config.method == self.sample.spec.method]

    def find_worst_cases(self) -> UserGains:
        return find_worst_cases(self.sample, self.run_results, self.later_results)


@dataclass(frozen=True)
class MainAttacks:
    """Goal 0 is read from `demotion`, and the targets from `promotion`, whose users are a prefix of the former's."""

    demotion: SampleRuns
    promotion: SampleRuns

    def build_results(self) -> list[Result]:
        method, results = self.demotion.sample.spec.method, []
        for untargeted, targeted in zip(self.demotion.run_results, self.promotion.run_results, strict=True):
            is_control = untargeted.config.method != method
            results += self.demotion.sample.build_results(untargeted, is_control, _UNTARGETED)
            results += self.promotion.sample.build_results(targeted, is_control, _TARGETS)
        return results

    def build_later_results(self) -> list[Result]:
        sample = self.promotion.sample
        return [
            result
            for later in self.promotion.later_results
            for result in sample.build_results(later, later.config.method != sample.spec.method, _TARGETS, "later")
        ]

    def build_target_groups(self) -> list[TargetGroup]:
        sample = self.promotion.sample
        return [group for result in self.promotion.run_results for group in sample.build_target_groups(result)]

    def build_examples(self) -> list[Example]:
        examples = []
        for untargeted, targeted in zip(self.demotion.main_results, self.promotion.main_results, strict=True):
            examples += self.demotion.sample.build_examples(untargeted, _UNTARGETED)
            examples += self.promotion.sample.build_examples(targeted, _TARGETS)
        return examples

    def find_worst_cases(self) -> UserGains:
        return self.demotion.find_worst_cases().replace_targets(self.promotion.find_worst_cases())


@dataclass(frozen=True)
class SamplePlan:
    """How many of the first sampled users each part of the audit uses. Demotion uses all of them."""

    survey_users: int
    min_promotion_users: int
    max_promotion_users: int
    demotion_methods: MethodPlan | None = None  # None if they are not resolved yet
    min_reduced_users: int | None = None  # for a costly promotion; None if cost must not reduce its sample


def plan_samples(
    runner: AttackRunner,
    population: Population,
    spec: AuditSpec,
    configs: Sequence[AttackConfig],
    constraints: BaselineConstraints,
    *,
    has_count_per_goal: bool,
    has_target_limit: bool,
) -> tuple[EvaluationBatch, SamplePlan]:
    """Sample at least the baseline's users. `has_count_per_goal` applies only under users auto.

    With `has_target_limit`, a check depends on a single target's Recall, so cost does not reduce the promotion sample.
    """
    requested_count = count_users(runner, population, spec.users, spec.label)
    # A universal audit reports half of its sample.
    user_count = max(requested_count, constraints.user_count * (2 if spec.universal else 1))
    batch, methods = sample_users(runner, population, user_count, spec.label), None
    if spec.universal:
        return batch, SamplePlan(len(batch), len(batch), len(batch))
    promotion_counts, min_reduced_users = (requested_count, requested_count), None
    if has_count_per_goal and spec.users == "auto":
        promotion_counts = MIN_PROMOTION_USERS, MAX_PROMOTION_USERS
        if not has_target_limit:
            min_reduced_users = max(MIN_REDUCED_PROMOTION_USERS, constraints.promotion_user_count)
        # More users than the baseline's would not narrow the paired intervals.
        if not constraints.user_count and len(batch) < len(population):
            methods = _resolve_methods(runner, batch, configs)
            if _can_demote_all_users(runner, batch, methods, len(population)):
                batch = sample_users(runner, population, len(population), spec.label)
    min_users, max_users = (min(len(batch), max(count, constraints.promotion_user_count)) for count in promotion_counts)
    return batch, SamplePlan(requested_count, min_users, max_users, methods, min_reduced_users)


def release_free_memory() -> None:
    """Return glibc's free heap to the system. A stage's large tensors are mapped separately, and cannot reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _resolve_methods(runner: AttackRunner, batch: EvaluationBatch, configs: Sequence[AttackConfig]) -> MethodPlan:
    return {config: runner.resolve_method(config, batch) for config in configs}


def _can_demote_all_users(runner: AttackRunner, batch: EvaluationBatch, plan: MethodPlan, user_count: int) -> bool:
    """Return whether exact demotion of `user_count` users like those of `batch` is within _ALL_USERS_EXACT_SHARE."""
    if any(method != "exact" for config, method in plan.items() if config.method == runner.spec.method):
        return False
    return _estimate_user_gflop(runner, batch, plan) * user_count <= runner.spec.exact_limit * _ALL_USERS_EXACT_SHARE


def _estimate_user_gflop(runner: AttackRunner, batch: EvaluationBatch, plan: MethodPlan) -> float:
    """Return the mean cost of `plan` for a user of `batch`."""
    flops = runner.compute_once(lambda: runner.create_cost_model(batch).estimate_attacks(plan).cpu().numpy())
    return float(flops.mean()) / 1e9


def attack_each_user(
    runner: AttackRunner,
    batch: EvaluationBatch,
    sample: AuditSample,
    configs: Sequence[AttackConfig],
    sample_plan: SamplePlan,
) -> MainAttacks:
    """Demote for every user of `batch`, and promote for as many as the intervals need, within `sample_plan`."""
    min_users, max_users = sample_plan.min_promotion_users, sample_plan.max_promotion_users
    demotion_plan = sample_plan.demotion_methods
    demotion_batch, has_targets = add_targets(batch, []), len(batch.is_promotion) > 1

    def collect_runs(*outcomes_by_moment: AttackOutcomes) -> SampleRuns:
        run_results = (
            [AttackRunResult(runner.model.items, config, clean, outcomes[config]) for config in configs]
            for clean, outcomes in outcomes_by_moment
        )
        return SampleRuns(sample.select(*outcomes_by_moment[0][0].ranks.shape), *run_results)

    if not has_targets:
        runs = collect_runs(
            runner.attack(batch, demotion_plan or _resolve_methods(runner, batch, configs), "attacking")
        )
        return MainAttacks(runs, runs)

    runners = list_moment_runners(runner)
    plans = [_resolve_methods(moment_runner, batch[:max_users], configs) for moment_runner in runners]
    affordable_users = max_users
    if (min_reduced_users := sample_plan.min_reduced_users) is not None and min_reduced_users < max_users:
        gflop = sum(map(_estimate_user_gflop, runners, repeat(batch[:min_users]), plans))
        affordable_users = int(
            max(min_reduced_users, min(max_users, runner.spec.exact_limit * _PROMOTION_COST_SHARE / gflop))
        )
        min_users = min(min_users, affordable_users)

    def attack_all_goals(users: slice, stage: str) -> list[AttackOutcomes]:
        release_free_memory()
        return [
            moment_runner.attack(batch[users], plan, format_stage(stage, moment_runner))
            for moment_runner, plan in zip(runners, plans, strict=True)
        ]

    is_one_sample = min_users == len(batch)
    if demotion_plan is None:
        # On the same users, demotion adds nothing to the cost of an exact promotion.
        unresolved_configs = [config for config in configs if not is_one_sample or plans[0][config] == "search"]
        demotion_plan = plans[0] | _resolve_methods(runner, demotion_batch, unresolved_configs)
    if is_one_sample and demotion_plan == plans[0]:
        runs = collect_runs(*attack_all_goals(slice(None), "attacking"))
        return MainAttacks(runs, runs)

    release_free_memory()
    demotion = collect_runs(runner.attack(demotion_batch, demotion_plan, "demoting"))
    outcomes = attack_all_goals(slice(min_users), "promoting")
    runs = collect_runs(*outcomes)
    user_count = min(max_users, _count_promotion_users(runs))
    if affordable_users < max_users:
        user_count = min(max_users, max(min(user_count, affordable_users), _count_users_for_target_mean(runs)))
    if user_count > min_users:
        more_outcomes = attack_all_goals(slice(min_users, user_count), "promoting for more users")
        users = torch.arange(user_count, device="cpu").tensor_split([min_users])
        outcomes = [
            merge_outcomes(list(zip(users, parts, strict=True))) for parts in zip(outcomes, more_outcomes, strict=True)
        ]
    return MainAttacks(demotion, collect_runs(*outcomes))


def _count_promotion_users(runs: SampleRuns) -> int:
    """Return the sample size at which each target's attacked Recall and gain have PROMOTION_MARGIN, given `runs`."""
    gains, user_counts = runs.find_worst_cases(), [0]
    for goal in range(1, gains.clean.shape[1]):
        if (is_counted := runs.sample.is_counted[:, goal]).any():
            hits = [attacked[is_counted, goal] > 0 for attacked in gains.attacked.values()]
            new_hits = [is_hit & (gains.clean[is_counted, goal] == 0) for is_hit in hits]
            required_count = max(compute_sample_size(share, PROMOTION_MARGIN) for share in np.mean(hits + new_hits, 1))
            user_counts.append(int(required_count / is_counted.mean()))
    return max(user_counts)


def _count_users_for_target_mean(runs: SampleRuns) -> int:
    """Return the sample size at which the targets' mean attacked Recall and gain have their margin, given `runs`."""
    gains, user_counts = runs.find_worst_cases(), [0]
    for attacked in gains.attacked.values():
        for estimate in compute_exposure(gains.clean[:, 1:], attacked[:, 1:]) or ():
            margin = max(_MEAN_MARGIN, _RELATIVE_MEAN_MARGIN * estimate.value)
            user_counts.append(int(runs.user_count * (estimate.summarize().margin / margin) ** 2))
    return max(user_counts)


def attack_with_payloads(
    runner: AttackRunner, batch: EvaluationBatch, sample: AuditSample, configs: Sequence[AttackConfig]
) -> MainAttacks:
    """Run the universal attack, whose results are about the first half of `batch`."""
    split = UserSplit.from_batch(batch)
    is_counted, priority = sample.is_counted[len(split.held_out) :], sample.popularity.sorted_items
    run_results = (
        run_universal_attacks(create_payload_runner(moment_runner), split, is_counted, priority, configs)
        for moment_runner in (list_moment_runners(runner) if batch.is_promotion.any() else [runner])
    )
    runs = SampleRuns(sample.select(len(split.held_out)), *run_results)
    return MainAttacks(runs, runs)
