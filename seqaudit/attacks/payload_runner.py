"""Scores payloads, the items that a universal attack appends to every history, in bounded memory and in shards."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from seqaudit.attacks.planning import BATCH_POSITIONS, get_thread_count, run_batches
from seqaudit.attacks.runner import AttackRunner
from seqaudit.core.progress import Progress
from seqaudit.core.step_cache import Arrays
from seqaudit.core.threads import CancellationCheck
from seqaudit.evaluation.batch import EvaluationBatch
from seqaudit.evaluation.ranking import HIDDEN_RANK, NO_ITEM, Ranker, RankingResult, is_in_row
from seqaudit.evaluation.shorter_histories import CachedRankingEncoder
from seqaudit.models.chunking import scale_chunk_size
from seqaudit.models.histories import INSERT, NO_EDIT, EditedHistories, Histories, pad_histories

MIN_SCREENING_USERS = 8
_PAYLOADS_PER_CHUNK = 512  # amortizes the encoding of the clean histories
_ROWS_PER_BLOCK = 8192
_MAX_BLOCK_FLOPS = 5e10  # bounds the time between cancellation checks
_SELECTION_FLOPS_PER_ITEM = 20  # masking and top-k selection, in equivalents of a matrix product's FLOPs
_COMPARISON_FLOPS_PER_ITEM = 10  # for each ranked item
_FLOPS_PER_PASS, _FLOPS_PER_TOP_ITEM = 100_000, 10_000  # overheads


def append_payloads(
    histories: Histories, user_indices: Tensor, payloads: Tensor, later_event_count: int = 0
) -> EditedHistories:
    """Return the histories of `user_indices` [rows], each followed by its row of `payloads` [rows, length].

    Shorter payloads are padded with NO_ITEM. The `later_event_count` newest events of a history follow the payload.
    """
    is_item = payloads != NO_ITEM
    positions = (histories.lengths[user_indices, None] - later_event_count).clamp_(min=0) * is_item
    edits = torch.stack([torch.where(is_item, INSERT, NO_EDIT), positions, payloads.clamp(min=0)], 2)
    return EditedHistories(histories, user_indices, edits)


class _PayloadRanker(Ranker):
    def get_excluded_items(self, edited: EditedHistories) -> Tensor:
        op, _, items = edited.edits.unbind(2)
        return torch.cat([super().get_excluded_items(edited), items.masked_fill(op == NO_EDIT, NO_ITEM)], 1)


def create_payload_ranker(ranker: Ranker) -> Ranker:
    """Return `ranker`, except that appended items are not candidates and that no ranked item is hidden as seen."""
    return _PayloadRanker(**vars(replace(ranker, serving_filter=False)))


def rank_with_payloads(
    ranker: Ranker, states: Tensor | None, edited: EditedHistories, items: Tensor, sampled: Tensor | None, top: int = 0
) -> RankingResult:
    """Return `ranker.rank`, except that the items that `edited` appends are not candidates.

    A ranked item that is in the payload is still ranked under serving_filter, because hiding it measures nothing.
    """
    result = create_payload_ranker(ranker).rank(states, edited, items, sampled, top)
    if ranker.serving_filter and items.shape[1]:
        for start in range(0, len(edited), ranker.model.block_rows):
            rows = slice(start, start + ranker.model.block_rows)
            is_seen = is_in_row(items[rows], pad_histories(edited.clean[edited.user_indices[rows]]))
            result.ranks[rows].masked_fill_(is_seen, HIDDEN_RANK)
    return result


type RangeFunction = Callable[[slice, Progress], Arrays]
# Maps (stage, size, FLOPs per element, function, progress) to the function's results on a partition of range(size).
type RangeMapper = Callable[[str, int, float, RangeFunction, Progress], list[Arrays]]


def map_whole_range(stage: str, size: int, flops: float, compute: RangeFunction, progress: Progress) -> list[Arrays]:
    """The RangeMapper of an audit that runs in one process."""
    return [compute(slice(0, size), progress)]


def concatenate_arrays(parts: list[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@dataclass(frozen=True)
class EncodedBlock:
    """Some users with each of a chunk's payloads. Row r has the user r // payloads and the payload r % payloads."""

    users: Tensor
    edited: EditedHistories  # its user indices are relative to `users`
    states: Tensor  # under the guard, [rows, guard_depth + 1, width]


@dataclass(frozen=True)
class PayloadRunner:
    runner: AttackRunner
    map_range: RangeMapper = map_whole_range

    def list_legal_items(self, priority: np.ndarray) -> np.ndarray:
        """Return the items of `priority` that the attacker may append, in the same order."""
        attacker_mask = self.runner.threat.attacker_mask
        return priority if attacker_mask is None else priority.compress(attacker_mask.cpu().numpy().take(priority))

    def append_payloads(self, histories: Histories, user_indices: Tensor, payloads: Tensor) -> EditedHistories:
        """Return `append_payloads` at the runner's moment."""
        return append_payloads(histories, user_indices, payloads, self.runner.threat.later_event_count)

    def estimate_pass_flops(self, batch: EvaluationBatch, payload_length: int, goal_count: int = 0) -> float:
        """Return the mean cost of ranking the catalog for one user of `batch` and one payload."""
        model = self.runner.model
        users = torch.arange(len(batch), device=model.device)
        edited = self.append_payloads(batch.histories, users, users.new_zeros(len(batch), payload_length))
        encoder_flops = int(model.estimate_flops(edited).long().sum()) / len(batch)
        ranking_flops = len(model.items) * (_SELECTION_FLOPS_PER_ITEM + goal_count * _COMPARISON_FLOPS_PER_ITEM)
        overhead_flops = _FLOPS_PER_PASS + self.runner.spec.k * _FLOPS_PER_TOP_ITEM
        ranking_count = self.runner.spec.guard_depth + 1
        return (encoder_flops + 2 * model.embeddings.numel() + ranking_flops + overhead_flops) * ranking_count

    def map_payloads(
        self,
        stage: str,
        batch: EvaluationBatch,
        payloads: np.ndarray,
        summarize: Callable[[np.ndarray, Iterator[EncodedBlock]], Arrays],
        goal_count: int = 0,
    ) -> Arrays:
        """Append each of `payloads` [payloads, length] to each history, and concatenate the summaries in any order.

        `summarize` receives a chunk's row indices in `payloads`, and blocks that cover every user of `batch`.
        """
        model, pass_flops = self.runner.model, self.estimate_pass_flops(batch, payloads.shape[1], goal_count)
        guard_depth = self.runner.spec.guard_depth
        max_rows = min(model.max_states // (guard_depth + 1), scale_chunk_size(_ROWS_PER_BLOCK, model.device))
        max_rows = max(1, min(max_rows, int(scale_chunk_size(1, model.device) * _MAX_BLOCK_FLOPS / pass_flops)))
        chunk_size = min(max_rows, max(_PAYLOADS_PER_CHUNK, max_rows // len(batch)))
        # A block is padded to its longest history, so its users have similar lengths.
        user_order = batch.histories.lengths.argsort(descending=True, stable=True)
        window_lengths = model.get_window_lengths(batch.histories.lengths[user_order]).tolist()

        def encode_blocks(chunk: Tensor, check_cancelled: CancellationCheck) -> Iterator[EncodedBlock]:
            start = 0
            while start < len(batch):
                check_cancelled()
                max_users = max(1, BATCH_POSITIONS // max(1, window_lengths[start]))
                users = user_order[start : start + min(max_users, max_rows // len(chunk))]
                histories, start = batch.histories[users], start + len(users)
                user_indices = torch.arange(len(histories), device=model.device).repeat_interleave(len(chunk))
                edited = self.append_payloads(histories, user_indices, chunk.repeat(len(histories), 1))
                clean = model.encode_with_cache(histories)
                states = model.encode_edited(edited, clean)
                if guard_depth:
                    states = CachedRankingEncoder(model, histories, clean, guard_depth).encode(edited, states)
                yield EncodedBlock(users, edited, states)

        # A user-supplied module may cache tensors, which must not be inference tensors.
        @torch.inference_mode() if model.is_thread_safe else torch.no_grad()
        def process_chunk(indices: Tensor, check_cancelled: CancellationCheck) -> Arrays:
            chunk = torch.as_tensor(payloads[indices.numpy()], dtype=torch.long, device=model.device)
            return summarize(indices.numpy(), encode_blocks(chunk, check_cancelled))

        def process_range(rows: slice, progress: Progress) -> Arrays:
            indices, summaries, completed_count = torch.arange(rows.start, rows.stop, device="cpu"), [], 0

            def report_progress() -> None:
                progress(stage, completed_count, len(indices))

            chunks = indices.split(chunk_size * get_thread_count(model, len(indices)))
            for chunk, summary in run_batches(model, chunks, len(indices), process_chunk, report_progress):
                completed_count += len(chunk)
                summaries.append(summary)
                report_progress()
            return concatenate_arrays(summaries)

        return concatenate_arrays(
            self.map_range(stage, len(payloads), pass_flops * len(batch), process_range, self.runner.progress)
        )
