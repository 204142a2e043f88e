"""Fine-tunes a model with a defense, keeping the most robust epoch among those that retain clean accuracy."""

from functools import cached_property

import numpy as np

from seqaudit.attacks.batch import AttackConfig
from seqaudit.attacks.runner import AttackRunner
from seqaudit.attacks.similarity import Similarity
from seqaudit.attacks.threat import Threat
from seqaudit.core.errors import InputError
from seqaudit.core.progress import Progress
from seqaudit.data.interactions import Interactions
from seqaudit.evaluation.batch import EvaluationBatch
from seqaudit.evaluation.ranking import compute_ndcg
from seqaudit.models.network_recommender import NetworkRecommender
from seqaudit.models.recommender import Recommender
from seqaudit.operations.audit.spec import AuditSpec
from seqaudit.operations.harden.spec import TRAINED_THREAT_FIELDS, HardenSpec
from seqaudit.training.next_item import (
    FitResult,
    apply_default_regularization,
    apply_defaults,
    create_defense,
    fit_model,
)
from seqaudit.training.outputs import TrainingOutputs
from seqaudit.training.split import Split
from seqaudit.training.validation import VALIDATION_K, EvaluationSet, measure_accuracy

_MAX_ATTACKED_USERS = 1024
MIN_CLEAN_USERS = 512  # regardless of time_limit: fewer users give too few hits to detect an accuracy loss
# Validation items directly follow the training rows. Later items lose more accuracy, in proportion to the reduction of
# the NDCG drop, so the accuracy constraint includes this margin.
_MARGIN_PER_DROP_REDUCTION = 0.16
_MAX_VALIDATION_USERS = 25_000


class RobustnessEvaluator:
    """Scores an epoch under the threat of `spec`, with the legal edits of `original`."""

    def __init__(
        self, original: NetworkRecommender, batch: EvaluationBatch, spec: HardenSpec, progress: Progress
    ) -> None:
        self._original, self._spec = original, spec
        self._attack_spec = AuditSpec(protocol="sampled", **spec.model_dump(include=TRAINED_THREAT_FIELDS))
        similarity = Similarity(original, spec.min_similarity, spec.nearest)
        self.threat = Threat.from_spec(original, self._attack_spec, similarity)
        self._clean_set = EvaluationSet(batch, spec.time_limit, "validating", progress, MIN_CLEAN_USERS)
        self._attacked_set = EvaluationSet(
            batch[:_MAX_ATTACKED_USERS], spec.time_limit, "validating under attack", progress
        )
        self.evaluation_sets = self._clean_set, self._attacked_set

    @cached_property
    def _baseline_metrics(self) -> dict[str, float]:
        """The original model's metrics. Lazy, so that a resumed run first restores the evaluation sets' sizes."""
        return measure_accuracy(self._original, self._clean_set) | {"drop": self._measure_attack(self._original)[1]}

    def __call__(self, model: NetworkRecommender) -> dict[str, float]:
        """Return the validation metrics of `model`.

        `slack` is the fraction of the original accuracy that may still be lost. `score` is the attacked NDCG if `slack`
        >= 0, and `slack` otherwise.
        """
        metrics, (attacked, drop) = measure_accuracy(model, self._clean_set), self._measure_attack(model)
        retained_accuracy = min(
            metrics[name] / self._baseline_metrics[name] if self._baseline_metrics[name] else 1
            for name in ("full", "sampled")
        )
        drop_reduction = max(0, 1 - drop / self._baseline_metrics["drop"]) if self._baseline_metrics["drop"] else 0
        slack = retained_accuracy - 1 + self._spec.max_accuracy_loss - _MARGIN_PER_DROP_REDUCTION * drop_reduction
        return metrics | {"attacked": attacked, "slack": slack, "score": attacked if slack >= 0 else slack}

    def _measure_attack(self, model: NetworkRecommender) -> tuple[float, float]:
        """Return the attacked NDCG and its drop. The sampled protocol leaves enough hits to compare epochs."""
        config = AttackConfig("search", self._spec.budget)

        def compute_ndcgs(batch: EvaluationBatch, progress: Progress) -> dict[str, np.ndarray]:
            runner = AttackRunner(model, self._attack_spec, self.threat, progress, 0)
            clean, outcomes = runner.run(batch, [config])
            return {
                "clean": compute_ndcg(clean.ranks, VALIDATION_K),
                "attacked": compute_ndcg(outcomes[config].ranks, VALIDATION_K),
            }

        means = {
            name: float(values.mean()) for name, values in self._attacked_set.compute_metrics(compute_ndcgs).items()
        }
        return means["attacked"], means["clean"] - means["attacked"]


def fine_tune(
    model: Recommender, data: Interactions, spec: HardenSpec, outputs: TrainingOutputs | None, progress: Progress
) -> FitResult:
    original, split = require_trainable(model), Split.from_log(model, data, spec.seed, _MAX_VALIDATION_USERS, progress)
    sparsity = split.cooccurrence.sparsity
    if spec.defense == "consistency":
        # Distillation from the original model regularizes training; more noise would only reduce accuracy.
        spec = apply_defaults(spec, dropout=0, weight_decay=0.4 * sparsity, smoothing=0)
    spec = apply_default_regularization(spec, sparsity, original.network)
    evaluator = RobustnessEvaluator(original, split.validation, spec, progress)
    initial_model = original.with_network(
        original.network, model.summary.model_copy(update={"name": f"hardened {model.summary.name}"})
    )
    defense = create_defense(original, spec, progress, evaluator.threat, spec.budget)
    return fit_model(initial_model, split, spec, defense, evaluator, evaluator.evaluation_sets, outputs, progress)


def require_trainable(model: Recommender) -> NetworkRecommender:
    if not isinstance(model, NetworkRecommender):
        raise InputError(
            "model must be a library's torch checkpoint; an ONNX graph, a module or a function cannot be hardened"
        )
    return model
