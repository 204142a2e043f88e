"""The train operation."""

from functools import partial

from seqaudit.core.progress import Progress
from seqaudit.data.interactions import Interactions
from seqaudit.evaluation.ranking import compute_ndcg
from seqaudit.models.architectures import build_preset_settings
from seqaudit.models.devices import choose_device, full_precision
from seqaudit.models.item_map import ItemMap
from seqaudit.models.network_recommender import NetworkRecommender
from seqaudit.operations.train.result import TrainReport
from seqaudit.operations.train.spec import TrainSpec
from seqaudit.operations.train.view import format_training_summary
from seqaudit.training.initialization import (
    compute_spectral_embeddings,
    create_network,
    fork_seeded_rng,
    summarize_network,
)
from seqaudit.training.loop import Clock
from seqaudit.training.next_item import (
    FitResult,
    apply_default_regularization,
    create_defense,
    fit_model,
    write_weights,
)
from seqaudit.training.outputs import TrainingOutputs
from seqaudit.training.split import Split, validate_training_data
from seqaudit.training.validation import VALIDATION_K, EvaluationSet, compute_clean_ranks, measure_accuracy

_MAX_VALIDATION_USERS = 4096
_SPECTRAL_NORM = 0.6


@full_precision()
def run_training(
    data: Interactions, spec: TrainSpec, device_name: str, outputs: TrainingOutputs | None, progress: Progress
) -> NetworkRecommender:
    validate_training_data(data)
    clock, device, items = Clock(spec.time_limit), choose_device(device_name), ItemMap(data.items)
    network = create_network(
        build_preset_settings(spec.arch, spec.width, spec.max_len, spec.layers), len(items), spec.seed
    )
    initial_model = NetworkRecommender(network.to(device), items, summarize_network(network, spec.arch))
    split = Split.from_log(initial_model, data, spec.seed, _MAX_VALIDATION_USERS, progress)
    with fork_seeded_rng(spec.seed):
        initial_model.embeddings.add_(
            compute_spectral_embeddings(split.cooccurrence, spec.width, clock, progress).to(device),
            alpha=_SPECTRAL_NORM,
        )

    spec = apply_default_regularization(spec, split.cooccurrence.sparsity, network)
    evaluation_set = EvaluationSet(split.validation, spec.time_limit, "validating", progress)
    defense = create_defense(initial_model, spec, progress)
    evaluate = partial(measure_accuracy, evaluation_set=evaluation_set)
    fit_result = fit_model(initial_model, split, spec, defense, evaluate, [evaluation_set], outputs, progress, clock)
    if outputs:
        write_training_report(fit_result, data, outputs, progress)
    return fit_result.model


def write_training_report(
    fit_result: FitResult, data: Interactions, outputs: TrainingOutputs, progress: Progress
) -> None:
    evaluation_set = fit_result.create_test_set(progress)
    ndcgs = {
        protocol: compute_ndcg(ranks, VALIDATION_K).mean()
        for protocol, ranks in compute_clean_ranks(fit_result.model, evaluation_set).items()
    }
    notes = write_weights(fit_result.model, outputs, progress)
    report = TrainReport(**fit_result.get_report_fields(data), test_users=len(evaluation_set), ndcg=ndcgs, notes=notes)
    outputs.write_report(report, format_training_summary(report))
