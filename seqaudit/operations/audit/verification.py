"""Verifies a report: it describes the given model, each example replays, and no example is missing."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.examples import apply_edits
from seqaudit.attacks.payload_runner import rank_with_payloads
from seqaudit.attacks.similarity import ItemVectors, Similarity, StoredVectors
from seqaudit.attacks.threat import EDIT_KINDS, Threat
from seqaudit.core.errors import InputError, SeqauditError
from seqaudit.core.formatting import quote_value
from seqaudit.core.progress import Progress
from seqaudit.core.records import Example
from seqaudit.core.specs import ITEM_LIST_FIELDS, digest_item_list
from seqaudit.data.interactions import Interactions
from seqaudit.evaluation.batch import hash_user_id, sample_items
from seqaudit.evaluation.ranking import HIDDEN_RANK, NO_ITEM, TIE_TOLERANCE, Ranker
from seqaudit.evaluation.shorter_histories import encode_rankings
from seqaudit.models.devices import full_precision
from seqaudit.models.histories import NO_EDIT, EditedHistories, Histories, wrap_unedited
from seqaudit.models.item_map import UNKNOWN_INDEX
from seqaudit.models.recommender import Recommender
from seqaudit.operations.audit.baseline import COSINE_ERROR, require_pinned_vectors
from seqaudit.operations.audit.pairing import UserGains, unpack_thresholds
from seqaudit.operations.audit.reach_verification import ReachReplayer
from seqaudit.operations.audit.result import Report, Verification
from seqaudit.reports.ownership import PAIRING_FILE

_FLOAT32_ERROR = 1e-6
_BATCH_SIZE = 256


class ExampleReplayer:
    def __init__(self, model: Recommender, report: Report, reference: ItemVectors | None) -> None:
        self._model, self._spec = model, (spec := report.settings)
        # Audits of pairing format 1 were allowed to inject the ranked item.
        self._forbids_ranked_item = spec.serving_filter and report.pairing.format > 1 and not spec.universal
        # The audit may have used unquantized vectors, so relax the thresholds by the quantization error.
        is_quantized = isinstance(reference, StoredVectors)
        min_similarity = spec.min_similarity - COSINE_ERROR * is_quantized
        nearest = spec.nearest and spec.nearest + is_quantized
        if (thresholds := unpack_thresholds(report)) is not None:
            thresholds = thresholds - COSINE_ERROR * is_quantized
        similarity = Similarity(model, min_similarity, nearest, reference, thresholds)
        self.threat = Threat.from_spec(model, spec.model_copy(update=_require_item_lists(report)), similarity)
        if spec.universal:
            self.threat = replace(self.threat, kinds=["append"], similarity=Similarity(model, -1))
        self._payloads = {
            (result.budget, result.target): result.payload for result in report.results if not result.control
        }

    def find_faults(self, examples: Sequence[Example], offset: int = 0) -> Iterator[tuple[int, str]]:
        """Yield (offset + index, message) for each fault. A batch with illegal edits is bisected to locate them."""
        if (edited := self._validate_edits(examples)) is not None:
            yield from ((offset + row, fault) for row, fault in self._find_rank_faults(examples, edited))
        elif half := len(examples) // 2:
            yield from self.find_faults(examples[:half], offset)
            yield from self.find_faults(examples[half:], offset + half)
        else:
            yield offset, "its edits are not legal under the report's threat, or do not give its polluted history"

    def _validate_edits(self, examples: Sequence[Example]) -> EditedHistories | None:
        """Return the edited histories, or None if any example's edits are illegal or inconsistent."""
        if not all(map(self._is_consistent, examples)):
            return None
        model, similarity = self._model, self.threat.similarity
        try:
            edited = self._build_edited_histories(examples)
            if (
                self._spec.nearest and not self._spec.universal
            ):  # count_substitutes also computes each item's similarity threshold
                window_items = (item for example in examples for item in example.sequence[-model.summary.window :])
                replaced_items = (edit.old for example in examples for edit in example.edits if edit.old)
                item_indices = model.items.get_indices(window_items if self.threat.can_insert else replaced_items)
                similarity.count_substitutes(np.array(item_indices, dtype=int))
            forbidden_items = self._get_ranked_items(examples) if self._forbids_ranked_item else None
            cosines = self.threat.validate_edits(model, edited, max(self._spec.budget), forbidden_items)
        except SeqauditError:
            return None
        reported_cosines = np.array([edit.similarity for example in examples for edit in example.edits], dtype=float)
        actual_cosines = np.concatenate(
            [row[: len(example.edits)] for row, example in zip(cosines, examples, strict=True)]
        )
        # Without a similarity constraint, the report does not store the vectors that its cosines came from.
        cosines_match = similarity.is_unconstrained or np.allclose(
            reported_cosines, actual_cosines, rtol=0, atol=COSINE_ERROR, equal_nan=True
        )
        return edited if cosines_match else None

    def _is_consistent(self, example: Example) -> bool:
        sequence, edits = example.sequence, example.edits
        has_timestamps = example.query_timestamp is not None and len(example.timestamps or []) == len(sequence)
        return (
            bool(sequence)
            and (has_timestamps or not self._model.uses_timestamps)
            and example.budget in self._spec.budget
            and len(edits) <= example.budget
            and all(edit.op == "insert" or [edit.old] == sequence[edit.position : edit.position + 1] for edit in edits)
            and apply_edits(sequence, edits) == example.polluted
            and (not self._spec.universal or self._uses_payload(example))
        )

    def _uses_payload(self, example: Example) -> bool:
        """Return whether the example injects exactly its result's payload, which must not contain the target."""
        payload = [edit.new for edit in example.edits]
        return payload == self._payloads.get((example.budget, example.target)) and example.target not in payload

    def _build_edited_histories(self, examples: Sequence[Example]) -> EditedHistories:
        get_indices = self._model.items.get_indices
        rows, timestamps, query_timestamps = [get_indices(example.sequence) for example in examples], None, None
        if self._model.uses_timestamps:
            timestamps = [example.timestamps or [] for example in examples]
            query_timestamps = [example.query_timestamp or 0 for example in examples]
        clean = wrap_unedited(Histories.from_rows(rows, self._model.device, timestamps, query_timestamps))
        max_edit_count = max(1, *(len(example.edits) for example in examples))
        edits = [
            [
                (EDIT_KINDS.index(edit.op), edit.position, get_indices([edit.new])[0] if edit.new else 0)
                for edit in example.edits
            ]
            + [(NO_EDIT, 0, 0)] * (max_edit_count - len(example.edits))
            for example in examples
        ]
        return EditedHistories(clean.clean, clean.user_indices, clean.user_indices.new_tensor(edits))

    def _get_ranked_items(self, examples: Sequence[Example]) -> Tensor:
        indices = self._model.items.get_indices(example.target or example.next_item or "" for example in examples)
        return torch.tensor(indices, device=self._model.device)[:, None]

    def _find_rank_faults(self, examples: Sequence[Example], edited: EditedHistories) -> Iterator[tuple[int, str]]:
        model, spec = self._model, self._spec
        ranker = Ranker(model, spec.keep_seen, spec.serving_filter, self.threat.eligible_mask, spec.guard_depth)
        ranked_items = self._get_ranked_items(examples)
        negative_items = self._sample_negative_items(examples) if spec.protocol == "sampled" else None
        # Under label top, an example lacks the user's real next item, so one of the sampled items may differ.
        rank_tolerance = int(negative_items is not None and spec.label == "top")
        variants = {
            "clean": (wrap_unedited(edited.clean), [(example.clean_rank, example.top_before) for example in examples]),
            "attacked": (edited, [(example.attacked_rank, example.top_after) for example in examples]),
        }
        for variant, (histories, reported) in variants.items():
            states = encode_rankings(model, histories, spec.guard_depth)
            rank_items = (
                partial(rank_with_payloads, ranker) if spec.universal and variant == "attacked" else ranker.rank
            )
            ranking = rank_items(
                states.squeeze(1),
                histories,
                ranked_items,
                negative_items,
                top=max(1, *(len(top) for _, top in reported)),
            )
            ranks, top_lists = ranking.ranks[:, 0].tolist(), ranking.top.tolist()
            for row, (rank, top) in enumerate(reported):
                rank_error, actual_top = abs(ranks[row] - (rank or HIDDEN_RANK)), top_lists[row][: len(top)]
                reported_top = model.items.find_indices(top).tolist()
                if rank_error <= rank_tolerance and reported_top == actual_top and UNKNOWN_INDEX not in reported_top:
                    continue
                scores = torch.cat([scores for _, scores in ranker.score_chunks(states[row])])
                score_tolerance = TIE_TOLERANCE * ranking.score_range[row].diff()
                max_rank_error = _compute_rank_tolerance(scores, ranked_items[row], ranks[row], score_tolerance)
                if rank_error > max_rank_error + rank_tolerance * len(scores):
                    actual_rank = "hidden" if ranks[row] == HIDDEN_RANK else ranks[row]
                    yield row, f"its {variant} rank is {actual_rank}, not {rank or 'hidden'}"
                if UNKNOWN_INDEX in reported_top or NO_ITEM in actual_top:
                    is_same_list = False
                elif ranking.min_gaps is None:
                    is_same_list = bool(
                        ((scores[:, reported_top] - scores[:, actual_top]).abs() <= score_tolerance).all()
                    )
                else:
                    # A near-tie in one ranking reorders the interleaved list, but admits no item with a lower score.
                    min_scores = scores[:, top_lists[row]].amin(1, keepdim=True) - score_tolerance
                    is_same_list = reported_top == actual_top or bool(
                        ranking.min_gaps[row] <= score_tolerance
                        and (scores[:, reported_top] >= min_scores).any(0).all()
                    )
                if not is_same_list:
                    yield row, f"its {variant} top list is not the model's"

    def _sample_negative_items(self, examples: Sequence[Example]) -> Tensor:
        items, spec = self._model.items, self._spec
        keys = torch.tensor(
            [hash_user_id(example.user or "", spec.seed) for example in examples], device=self._model.device
        )
        sequences = (
            [*example.sequence, example.next_item or ""] if spec.label == "next" else example.sequence
            for example in examples
        )
        return sample_items(items, map(items.get_indices, sequences), keys, self.threat.eligible_mask)


def _compute_rank_tolerance(scores: Tensor, item: Tensor, rank: int, score_tolerance: Tensor) -> int:
    """Return how far near-ties can move the `rank` of `item`. `scores` is [the guard's rankings, items]."""
    tie_counts = (((scores - scores[:, item]).abs() <= score_tolerance).sum(1) - 1).clamp(min=0)
    if len(scores) == 1:
        return int(tie_counts)
    # Under the guard, a near-tie ahead of the item can also change which entries are duplicates.
    top_scores = scores.sort(descending=True).values[:, : rank + 1]
    return int(tie_counts.sum() * len(scores) + (-top_scores.diff() <= score_tolerance).any(1).sum())


def _require_item_lists(report: Report) -> dict[str, list[str]]:
    """Return the audit's item lists by field name. Raise InputError unless they match the digests in its settings."""
    item_lists = {name: ids for name, ids in report.pairing.item_lists.items() if name in ITEM_LIST_FIELDS}
    for name in ITEM_LIST_FIELDS:
        if digest_item_list(item_lists.get(name)) != getattr(report.settings, name):
            raise InputError(
                f"the audit's {name} are in its {PAIRING_FILE}, which is missing or lists other ids: "
                "put the original in the same directory as report.json"
            )
    return item_lists


type ResultKey = tuple[int, str | None]  # budget and target


class ExampleInventory:
    """Checks that each result has the expected number of examples, from distinct audited users."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._results = {(result.budget, result.target): result for result in report.results if not result.control}
        self._user_keys: dict[ResultKey, set[int]] = {key: set() for key in self._results}
        self._exact_counts: Counter[ResultKey] = Counter()
        self._gains = UserGains.from_report(report) if report.pairing.has_user_results else None
        self._rows = {key: row for row, key in enumerate(self._gains.keys.tolist())} if self._gains else {}
        self.expected_total = sum(self._count_expected_examples(target) for _, target in self._results)

    def _count_expected_examples(self, target: str | None) -> int:
        limit, user_count = self._report.settings.examples, self._report.count_sampled_users(is_promotion=bool(target))
        return user_count if limit == "all" else min(limit, user_count)

    def add(self, example: Example) -> str | None:
        """Record the example, and return its fault if it has one."""
        result_key = (example.budget, example.target)
        user_key = hash_user_id(example.user or "", self._report.settings.seed)
        if result_key not in self._results or example.method != self._results[result_key].method:
            return "the report has no result with its method, budget and target"
        if user_key in self._user_keys[result_key]:
            return "it repeats the user of an earlier example of the same result"
        self._user_keys[result_key].add(user_key)
        is_miss = example.target is None and (example.clean_rank or HIDDEN_RANK) > self._report.settings.k
        self._exact_counts[result_key] += example.exact and not is_miss  # exact_share omits the misses
        return self._compare_with_user_results(self._gains, example, user_key) if self._gains else None

    def _compare_with_user_results(self, gains: UserGains, example: Example, user_key: int) -> str | None:
        row = self._rows.get(user_key)
        if row is None or row >= self._report.count_sampled_users(is_promotion=bool(example.target)):
            return "its user was not audited"
        goal = 0 if example.target is None else 1 + gains.targets.index(example.target)
        rank, k = example.clean_rank, self._report.settings.k
        clean_ndcg = 1 / math.log2(rank + 1) if rank and 0 < rank <= k else 0
        # The stored value is NaN for a user who has seen the target, and then compares False.
        return "its clean rank is not its user's" if abs(gains.clean[row, goal] - clean_ndcg) > _FLOAT32_ERROR else None

    def find_count_faults(self) -> Iterator[str]:
        for (budget, target), result in self._results.items():
            goal = "untargeted result" if target is None else f"result for target {quote_value(target)}"
            name, expected = f"The {goal} at budget {budget}", self._count_expected_examples(target)
            if (count := len(self._user_keys[budget, target])) != expected:
                yield f"{name} should have {expected:,} distinct examples, and has {count:,}."
            user_count = self._report.count_sampled_users(is_promotion=bool(target))
            if self._exact_counts[budget, target] > round(result.exact_share * user_count):
                yield f"{name} has more examples that claim to be exact than its exact_share allows."


@full_precision()
def verify_examples(
    report: Report,
    examples: Iterable[Example],
    model: Recommender,
    similarity_from: Recommender | None,
    progress: Progress,
    data: Interactions | None = None,
) -> Verification:
    """Replay `examples` against `model` and check them against `report`, holding _BATCH_SIZE in memory at a time."""
    if model.summary.sha256 != report.model.sha256:
        mismatch = (
            f"The report is about another checkpoint: {quote_value(report.model.name)}, SHA-256 {report.model.sha256}."
        )
        return Verification(verdict="fail", examples=0, faults=[mismatch])
    pinned = report.pairing.similarity
    reference = require_pinned_vectors(pinned, model, similarity_from) if pinned and report.similarity_from else None
    if report.pairing.required_substitute_counts and not report.pairing.has_user_results:
        raise InputError(
            f"the audit's similarity thresholds are in its {PAIRING_FILE}: put it in the same directory as report.json"
        )
    replayer, inventory = ExampleReplayer(model, report, reference), ExampleInventory(report)
    example_count, faults = 0, []
    for batch in batched(examples, _BATCH_SIZE):
        progress("replaying", example_count, inventory.expected_total)
        batch_faults = [(row, fault) for row, example in enumerate(batch) if (fault := inventory.add(example))]
        # A replay fault is more specific, so it replaces an inventory fault in the same row.
        replay_faults = list(replayer.find_faults(batch))
        faulty_rows = {row for row, _ in replay_faults}
        batch_faults = replay_faults + [entry for entry in batch_faults if entry[0] not in faulty_rows]
        faults += [f"Example {example_count + row + 1}: {fault}." for row, fault in sorted(batch_faults)]
        example_count += len(batch)
    faults += inventory.find_count_faults() if example_count else []
    reach_replayer = ReachReplayer(model, report, replayer.threat, data)
    faults += reach_replayer.find_faults()
    return Verification(
        promotable_items=len(report.promotable_items),
        replayed_promotable_items=reach_replayer.replayed_count,
        verdict="fail" if faults else "pass" if example_count else "inconclusive",
        examples=example_count,
        faults=faults,
    )
