"""Evaluates a surrogate on real histories: agreement with the target model, and transfer of attacks to it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.batch import AttackConfig
from seqaudit.attacks.resumable import ResumableRunner
from seqaudit.attacks.runner import AttackOutcome, AttackRunner
from seqaudit.attacks.sampling import Popularity, add_targets, sample_users
from seqaudit.attacks.similarity import Similarity
from seqaudit.attacks.threat import Threat
from seqaudit.core.formatting import format_count
from seqaudit.core.progress import Progress
from seqaudit.core.specs import Method, ThreatSpec
from seqaudit.core.statistics import average_over_targets, estimate_change, estimate_mean
from seqaudit.evaluation.batch import EvaluationBatch
from seqaudit.evaluation.population import Population
from seqaudit.evaluation.ranking import compute_ndcg, compute_recall, select_top_k
from seqaudit.models.histories import SUBSTITUTE, EditedHistories, Histories, pad_histories
from seqaudit.models.recommender import Recommender
from seqaudit.operations.extract.attacker import Round
from seqaudit.operations.extract.metrics import compute_agreement, compute_next_item_ndcg
from seqaudit.operations.extract.oracle import QueryLog, ServingConfig, get_served_lists, replace_random_items
from seqaudit.operations.extract.result import CurvePoint, Mitigation, OrderSensitivity, Route, Transfer, TransferRow
from seqaudit.operations.extract.spec import AGREEMENT_K, ExtractSpec

ORDER_K = 100
_USER_CHUNK_SIZE = 256
# The surrogate's ranks only approximate the target model's, so the attack optimizes for a larger cutoff than k.
_SURROGATE_K_MULTIPLIER = 5
_REPLAY_CHUNK_SIZE = 256


@dataclass(frozen=True)
class SurrogateEvaluator:
    model: Recommender
    population: Population
    user_count: int  # taken from the start of the population
    spec: ExtractSpec
    progress: Progress

    def evaluate_round(self, queries: int, result: Round) -> CurvePoint:
        predicted, training = self._compute_lists(result.surrogate, self._histories, AGREEMENT_K), result.training
        agreement = estimate_mean(compute_agreement(predicted, self._target_lists, AGREEMENT_K).numpy())
        return CurvePoint(
            queries=queries,
            agreement_at_1=float(compute_agreement(predicted, self._target_lists, 1).mean()),
            agreement_at_10=agreement.value,
            agreement_at_10_ci95=agreement.compute_interval(),
            validation_ndcg=training.epochs[training.best_epoch - 1].validation["score"],
            stopped_by=training.stopped_by,
        )

    def measure_one_list_agreement(self, query_log: QueryLog) -> float:
        """Return the agreement of a model-free baseline that recommends the most frequent top-10 items."""
        counts, lists = query_log.count_listings(AGREEMENT_K).float(), []
        for chunk in self._iterate_chunks(self._histories):
            scores = counts.repeat(len(chunk), 1)
            if not self.spec.keep_seen:
                scores.scatter_(1, pad_histories(chunk).cpu(), -1)
            lists.append(select_top_k(scores, AGREEMENT_K)[1])
        return float(compute_agreement(torch.cat(lists), self._target_lists, AGREEMENT_K).mean())

    def measure_order_sensitivity(self, surrogate: Recommender) -> OrderSensitivity | None:
        histories = self._histories[self.model.get_window_lengths(self._histories.lengths) > 1]
        if not len(histories):
            return None
        shuffled = self._shuffle_windows(histories)

        def compute_overlap(model: Recommender) -> float:
            after, before = (self._compute_lists(model, variant, ORDER_K) for variant in (shuffled, histories))
            return float(compute_agreement(after, before, ORDER_K).mean())

        return OrderSensitivity(
            k=ORDER_K, users=len(histories), model=compute_overlap(self.model), copied=compute_overlap(surrogate)
        )

    def evaluate_mitigation(self, serving_config: ServingConfig, point: CurvePoint) -> Mitigation:
        before, rng = self._target_lists[:, : self.spec.list_length], torch.Generator().manual_seed(self.spec.seed)
        chunks = zip(
            before[:, : serving_config.list_length].split(_USER_CHUNK_SIZE),
            self._iterate_chunks(self._histories),
            strict=True,
        )
        after = torch.cat([replace_random_items(lists, chunk, serving_config, rng) for lists, chunk in chunks])
        next_items = torch.as_tensor(self.population.get_next_items(slice(0, self.user_count)))
        at_k, whole_list = (
            estimate_change(*(compute_next_item_ndcg(lists[:, :k], next_items).numpy() for lists in (before, after)))
            for k in (self.spec.k, None)
        )
        return Mitigation(
            **dict(point),
            kind="replaced_share" if serving_config.replaced_share else "shorter_list",
            list_length=serving_config.list_length,
            replaced_share=serving_config.replaced_share,
            ndcg_at_k=at_k,
            ndcg_of_whole_list=whole_list,
        )

    @cached_property
    def _histories(self) -> Histories:
        return self.population.get_histories(slice(0, self.user_count), self.model.device)

    @cached_property
    def _target_lists(self) -> Tensor:
        return self._compute_lists(self.model, self._histories, max(AGREEMENT_K, self.spec.list_length))

    def _compute_lists(self, model: Recommender, histories: Histories, length: int) -> Tensor:
        # A surrogate is trained on the served lists, so it already imitates the guard.
        serving_args = length, self.spec.keep_seen, self.spec.guard_depth if model is self.model else 0
        chunks = self._iterate_chunks(histories)
        return torch.cat([get_served_lists(model, None, chunk, *serving_args) for chunk in chunks])

    def _iterate_chunks(self, histories: Histories) -> Iterator[Histories]:
        for start in range(0, len(histories), _USER_CHUNK_SIZE):
            self.progress("evaluating the surrogate", start, len(histories))
            yield histories[start : start + _USER_CHUNK_SIZE]

    def _shuffle_windows(self, histories: Histories) -> Histories:
        """Shuffle only the input window, so that the model reads the same items."""
        items, rng = histories.items.cpu().clone(), torch.Generator().manual_seed(self.spec.seed)
        ends, windows = histories.starts + histories.lengths, self.model.get_window_lengths(histories.lengths)
        for end, window in zip(ends.tolist(), windows.tolist(), strict=True):
            items[end - window : end] = items[end - window + torch.randperm(window, generator=rng)]
        return replace(histories, items=items.to(self.model.device))


def measure_transfer(
    model: Recommender,
    surrogate: Recommender,
    population: Population,
    user_count: int,
    spec: ExtractSpec,
    progress: Progress,
) -> Transfer:
    def create_runner(attacked: Recommender, similarity_source: Recommender, k: int) -> AttackRunner:
        similarity = Similarity(
            attacked, spec.min_similarity, spec.nearest, None if similarity_source is attacked else similarity_source
        )
        guard_depth = spec.guard_depth if attacked is model else 0
        settings = ThreatSpec(method="search", k=k, keep_seen=spec.keep_seen, guard_depth=guard_depth, seed=spec.seed)
        return ResumableRunner(attacked, settings, Threat(["substitute"], similarity), progress, top_count=1)

    white_box_runner, same_rule_runner = create_runner(model, model, spec.k), create_runner(model, surrogate, spec.k)
    popularity = Popularity.from_population(population)
    targets = popularity.select_targets(spec.targets)
    batch = add_targets(sample_users(white_box_runner, population, user_count, "next"), targets)
    is_eligible = ~population.find_seen_items(batch.ranked_items.cpu().numpy())[:, 1:] | spec.keep_seen
    search_config, random_config = AttackConfig("search", spec.budget), AttackConfig("random", spec.budget)
    surrogate_outcome = create_runner(surrogate, surrogate, _SURROGATE_K_MULTIPLIER * spec.k).run(
        batch, [search_config], "attacking the surrogate"
    )[1][search_config]
    clean, controls = same_rule_runner.run(
        batch, [search_config, random_config], "attacking the model, under the surrogate's similarity"
    )
    white_box = white_box_runner.run(batch, [search_config], "attacking the model")[1][search_config]

    def build_row(route: Route, method: Method, ranks: np.ndarray) -> TransferRow:
        paired_ranks = clean.ranks, ranks
        target_recalls = (
            average_over_targets(compute_recall(condition_ranks[:, 1:], spec.k), is_eligible)
            for condition_ranks in paired_ranks
        )
        return TransferRow(
            route=route,
            method=method,
            similarity_of="model" if route == "white_box" else "copy",
            untargeted=estimate_change(
                *(compute_ndcg(condition_ranks[:, 0], spec.k) for condition_ranks in paired_ranks)
            ),
            targeted=estimate_change(*target_recalls) if is_eligible.any() else None,
        )

    return Transfer(
        users=user_count,
        clean_hits=int((clean.ranks[:, 0] <= spec.k).sum()),
        targets=model.items.get_ids(targets),
        rule=_format_similarity_rule(spec),
        without_legal_edit=int((~clean.has_legal_edit).sum()),
        legal_for_model=_compute_legal_fraction(white_box_runner.threat.similarity, batch, surrogate_outcome),
        rows=[
            build_row("transfer", "search", compute_replayed_ranks(white_box_runner, batch, surrogate_outcome)),
            build_row("white_box_same_rule", "search", controls[search_config].ranks),
            build_row("white_box", "search", white_box.ranks),
            build_row("random", "random", controls[random_config].ranks),
        ],
    )


def compute_replayed_ranks(runner: AttackRunner, batch: EvaluationBatch, outcome: AttackOutcome) -> np.ndarray:
    """Return [users, goals] ranks after the edits. Counterproductive edits count: the attacker cannot revert them."""
    model, goal_count = runner.model, batch.ranked_items.shape[1]
    edits = torch.as_tensor(outcome.edits, dtype=torch.long, device=model.device).flatten(0, 1)
    ranks = []
    for rows in torch.arange(len(edits), device=model.device).split(_REPLAY_CHUNK_SIZE):
        runner.progress("replaying the edits on the model", int(rows[0]), len(edits))
        edited, ranked = (
            EditedHistories(batch.histories, rows // goal_count, edits[rows]),
            batch.ranked_items.take(rows)[:, None],
        )
        ranks.append(runner.ranker.rank(None, edited, ranked, None).ranks)
    return torch.cat(ranks).view(-1, goal_count).cpu().numpy()


def _compute_legal_fraction(similarity: Similarity, batch: EvaluationBatch, outcome: AttackOutcome) -> float | None:
    operations, positions, items = (
        torch.as_tensor(outcome.edits, dtype=torch.long, device=similarity.device).flatten(1, 2).unbind(2)
    )
    original_items, substitutes = (
        batch.histories.gather_items(positions)[operations == SUBSTITUTE],
        items[operations == SUBSTITUTE],
    )
    if not len(original_items):
        return None
    similarity.count_substitutes(original_items.cpu().numpy())
    return float(
        similarity.meets_threshold(original_items, similarity.compute_cosines(original_items, substitutes))
        .double()
        .mean()
    )


def _format_similarity_rule(spec: ExtractSpec) -> str:
    budget_sentence = f"At most {format_count(spec.budget, 'substitution')} in each history."
    if spec.nearest is None and spec.min_similarity <= -1:
        return f"{budget_sentence} A substitute may be any item."
    rule = (
        f"is among the {spec.nearest:,} most similar"
        if spec.nearest
        else f"has similarity {spec.min_similarity:g} or more"
    )
    return (
        f"{budget_sentence} A substitute {rule} to the item that it replaces, in the surrogate's embeddings: "
        "the attacker does not have the model's."
    )
