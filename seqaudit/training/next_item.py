"""Fits a model on the next-item task, with or without a defense. Training and hardening share it."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain
from typing import Any

from torch import Tensor

from seqaudit.attacks.threat import Threat
from seqaudit.checkpoints.export import get_export_error, get_frozen_masks, write_library_weights
from seqaudit.checkpoints.native import write_native
from seqaudit.core.errors import InputError
from seqaudit.core.progress import Progress
from seqaudit.core.specs import ITEM_LIST_FIELDS, ItemListDigest, digest_item_list
from seqaudit.data.interactions import Interactions
from seqaudit.models.histories import Histories
from seqaudit.models.network import Network
from seqaudit.models.network_recommender import NetworkRecommender
from seqaudit.models.recommender import hash_weights
from seqaudit.training.defenses.advtrain import AdvTrain
from seqaudit.training.defenses.base import BaseDefense
from seqaudit.training.defenses.consistency import Consistency
from seqaudit.training.defenses.dirichlet import Dirichlet
from seqaudit.training.large_catalog import has_large_catalog
from seqaudit.training.loop import Checkpointing, Clock, DivergenceError, ResumeFile, Task, fit_network
from seqaudit.training.outputs import RESUME_SUFFIX, WEIGHTS_SUFFIX, TrainingOutputs
from seqaudit.training.report import Training
from seqaudit.training.spec import NextItemSpec
from seqaudit.training.split import Split
from seqaudit.training.step import Step, bucket_by_length, build_examples, sample_candidates, split_into_windows
from seqaudit.training.validation import MIN_USERS, EvaluationSet

_MAX_BATCH_POSITIONS = 16_384
_MAX_BATCH_LOGITS = 2**28
Evaluator = Callable[[Network], dict[str, float]]


class NextItemTask(Task[Histories]):
    """Next-item prediction. `evaluation_sets` are the sets that `evaluate` uses; the first is for clean accuracy."""

    def __init__(
        self,
        split: Split,
        spec: NextItemSpec,
        defense: BaseDefense,
        evaluate: Evaluator,
        evaluation_sets: Sequence[EvaluationSet],
    ) -> None:
        super().__init__()
        self._evaluation_sets = evaluation_sets
        self._split, self._spec, self._defense, self._evaluate = split, spec, defense, evaluate

    def create_batches(self, network: Network, epoch: int) -> list[Histories]:
        self._defense.start_epoch(network, epoch, self.state)
        rows = split_into_windows(self._split.sequences, network)
        buckets = bucket_by_length(rows.lengths - 1, self._spec.batch_size)
        # If the model attends to padding, every row has the full width regardless of its history length.
        widths = network.compute_layout(rows.lengths - 1).total_lengths
        candidate_count = network.item_count if self._spec.negatives == "all" else self._spec.negatives
        capacity = min(_MAX_BATCH_POSITIONS, _MAX_BATCH_LOGITS // min(candidate_count, network.item_count))
        split_buckets = (bucket.split(max(1, capacity // int(widths[bucket[0]]))) for bucket in buckets)
        return [rows[bucket] for bucket in (buckets if self._spec.batch_size else chain.from_iterable(split_buckets))]

    def compute_loss(self, network: Network, batch: Histories) -> Tensor:
        negatives, smoothing = self._spec.negatives, self._spec.smoothing or 0.0
        examples = build_examples(batch, network, self._split.cooccurrence if smoothing else None)
        candidate_items = sample_candidates(network, None if negatives == "all" else negatives)
        return self._defense.compute_loss(Step(network, examples, candidate_items, smoothing))

    def list_large_tables(self, network: Network) -> list[str]:
        if not has_large_catalog(network):
            return []
        return [name for name in ("tokens", "output_table", "score_bias") if getattr(network, name) is not None]

    def validate(self, network: Network) -> dict[str, float]:
        # A resumed run must be validated on the same users as its earlier epochs.
        for evaluation_set in self._evaluation_sets:
            if evaluation_set.stage in self.state:
                evaluation_set.fix_user_count(self.state[evaluation_set.stage])
        metrics = self._evaluate(network) | {"users": len(self._evaluation_sets[0])}
        self.state |= {evaluation_set.stage: len(evaluation_set) for evaluation_set in self._evaluation_sets}
        self._defense.end_epoch(network, metrics, self.state)
        return metrics


def apply_default_regularization[SpecT: NextItemSpec](spec: SpecT, sparsity: float, network: Network) -> SpecT:
    # Smoothing improves the ranking of the whole catalog and degrades the top ranks. Masked training gets more of it
    # because it has fewer labels per row.
    smoothing = (0.15 if network.encoder.causal else 0.45) * sparsity
    return apply_defaults(spec, dropout=0.1 + 0.4 * sparsity, weight_decay=0.6 * sparsity, smoothing=smoothing)


def apply_defaults[SpecT: NextItemSpec](spec: SpecT, **defaults: float) -> SpecT:
    unset = {name: round(float(value), 3) for name, value in defaults.items() if getattr(spec, name) is None}
    return spec.model_copy(update=unset)


def create_defense(
    initial_model: NetworkRecommender,
    spec: NextItemSpec,
    progress: Progress,
    threat: Threat | None = None,
    budget: int = 1,
) -> BaseDefense:
    match spec.defense:
        case "dirichlet":
            return Dirichlet(spec.min_similarity, progress)
        case "advtrain":
            return AdvTrain(spec.step_size)
        case "consistency":
            return Consistency(initial_model, spec, progress, threat, budget)
        case "none":
            return BaseDefense()


@dataclass(frozen=True)
class FitResult:
    model: NetworkRecommender
    training: Training
    spec: NextItemSpec  # with defaults resolved
    split: Split

    def create_test_set(self, progress: Progress, min_users: int = MIN_USERS) -> EvaluationSet:
        return EvaluationSet(
            self.split.build_test_batch(self.model, progress), self.spec.time_limit, "testing", progress, min_users
        )

    def get_report_fields(self, data: Interactions) -> dict[str, Any]:
        """Return the fields of a `RunReport` that require no evaluation."""
        item_list_digests = {
            name: digest.model_dump()
            for name in ITEM_LIST_FIELDS
            if isinstance(digest := digest_item_list(getattr(self.spec, name, None)), ItemListDigest)
        }
        return {
            "model": self.model.summary,
            "data": data.summary.model_dump(),
            "settings": self.spec.model_dump() | item_list_digests,
            "training": self.training,
            "version": version("seqaudit"),
            "device": self.model.device.type,
        }


def fit_model(
    initial_model: NetworkRecommender,
    split: Split,
    spec: NextItemSpec,
    defense: BaseDefense,
    evaluate: Callable[[NetworkRecommender], dict[str, float]],
    evaluation_sets: Sequence[EvaluationSet],
    outputs: TrainingOutputs | None,
    progress: Progress,
    clock: Clock | None = None,
) -> FitResult:
    """Train `initial_model`. The resulting model has the same summary, except for `sha256`."""

    def wrap_network(network: Network) -> NetworkRecommender:
        return initial_model.with_network(
            network, initial_model.summary.model_copy(update={"sha256": hash_weights(network)})
        )

    def save_best(network: Network) -> None:
        if outputs:
            outputs.remove_sidecars()
            write_native(wrap_network(network), outputs.model)

    resume = (
        ResumeFile(outputs.get_sibling_path(RESUME_SUFFIX), _compute_fingerprint(initial_model, split, spec))
        if outputs
        else ResumeFile()
    )
    task = NextItemTask(split, spec, defense, lambda network: evaluate(wrap_network(network)), evaluation_sets)
    try:
        best, training = fit_network(
            initial_model.network,
            task,
            spec,
            progress,
            Checkpointing(save_best, resume),
            get_frozen_masks(initial_model),
            clock,
        )
    except DivergenceError as error:
        if outputs and error.epoch > 1:
            error.args = (f"{error}. The best earlier checkpoint is {outputs.model}",)
        raise
    return FitResult(wrap_network(best), training, spec, split)


def write_weights(model: NetworkRecommender, outputs: TrainingOutputs | None, progress: Progress) -> list[str]:
    """Write the source library's state dict. Return a failure as a report note, so that it does not fail the run."""
    if outputs is None:
        return []
    progress("writing the state dict", 0, 1)
    try:
        reason = (
            None if write_library_weights(model, outputs.get_sibling_path(WEIGHTS_SUFFIX)) else get_export_error(model)
        )
    except InputError as error:
        reason = str(error)
    return [f"No state dict was written: {reason}."] if reason else []


def _compute_fingerprint(initial_model: NetworkRecommender, split: Split, spec: NextItemSpec) -> str:
    digest = hashlib.sha256(
        (spec.model_dump_json(exclude=spec.list_unfingerprinted_fields()) + initial_model.summary.sha256).encode()
    )
    digest.update(initial_model.network.settings.model_dump_json().encode())
    for tensor in (split.sequences.items, split.sequences.lengths, split.sequences.timestamps):
        if tensor is not None:
            digest.update(tensor.numpy().data)
    return digest.hexdigest()
