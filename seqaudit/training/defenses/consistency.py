"""Consistency regularization: penalizes score differences between a history and a legally edited version of it."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqaudit.attacks.similarity import Similarity, StoredVectors
from seqaudit.attacks.threat import Threat
from seqaudit.core.progress import Progress, ignore_progress
from seqaudit.models.devices import full_precision
from seqaudit.models.histories import DELETE, INSERT, NO_EDIT, EditedHistories, Histories, sort_edits
from seqaudit.models.network import Network
from seqaudit.models.network_recommender import NetworkRecommender
from seqaudit.training.defenses.base import REBUILD_EPOCHS, BaseDefense
from seqaudit.training.large_catalog import embed_tokens, find_neighbors, has_large_catalog
from seqaudit.training.spec import NextItemSpec
from seqaudit.training.split import sample_integers
from seqaudit.training.step import Step, encode_histories

EDITED_FRACTION = 0.5
SHORTLIST_SIZE = 16
_CONTROLLER_GAIN, _MAX_LOG_STEP = 8.0, 0.4
_MIN_STRENGTH, _MAX_STRENGTH = 0.5, 1000.0
_ITEM_CHUNK_SIZE = 1024
_LENGTH_EDIT_WEIGHT = 0.5  # of the loss for insertions and deletions, relative to that for substitutions


class Consistency(BaseDefense):
    """The consistency defense.

    With `threat`, the edits are legal under it and `initial_model` is also the distillation teacher. Otherwise they
    are substitutions, by the embeddings of the network that is being trained. `budget` is the number of insertions and
    deletions per history.
    """

    def __init__(
        self,
        initial_model: NetworkRecommender,
        spec: NextItemSpec,
        progress: Progress,
        threat: Threat | None = None,
        budget: int = 1,
    ) -> None:
        self._initial_model, self._spec, self._progress = initial_model, spec, progress
        self._threat, self._budget, self._has_teacher = threat, budget, threat is not None
        self._similarity = threat.similarity if threat else None

    def start_epoch(self, network: Network, epoch: int, state: dict[str, Any]) -> None:
        initial_model, spec = self._initial_model, self._spec
        if not self._has_teacher and epoch % REBUILD_EPOCHS == 0:
            state["embeddings"], self._similarity = network.tokens[: network.item_count].detach().clone(), None
        if self._similarity is None:
            vectors = StoredVectors(initial_model.items, state["embeddings"], initial_model.summary)
            self._similarity = Similarity(initial_model, spec.min_similarity, spec.nearest, vectors)
        attacker_mask = self._threat.attacker_mask if self._threat else None
        with full_precision():
            if self._similarity.is_unconstrained or not has_large_catalog(network):
                self._shortlists = sample_shortlists(self._similarity, self._progress, attacker_mask)
            else:
                self._shortlists = find_shortlists(
                    state.get("embeddings", initial_model.embeddings), spec, self._progress, attacker_mask
                )
        self._edit_sampler = None
        if self._threat and set(self._threat.kinds) != {"substitute"}:
            self._edit_sampler = LengthEditSampler(network, self._threat, self._shortlists, self._budget)
        self._strength: float = state.setdefault("strength", spec.strength)

    def end_epoch(self, network: Network, validation: dict[str, float], state: dict[str, Any]) -> None:
        """Increase the regularization strength if `validation["slack"]` is positive, and decrease it if negative."""
        validation["strength"] = self._strength
        if "slack" in validation:
            log_step = np.clip(_CONTROLLER_GAIN * validation["slack"], -_MAX_LOG_STEP, _MAX_LOG_STEP)
            state["strength"] = float(np.clip(self._strength * np.exp(log_step), _MIN_STRENGTH, _MAX_STRENGTH))

    def compute_loss(self, step: Step) -> Tensor:
        if self._threat is None or "substitute" in self._threat.kinds:
            clean, edited = self._encode_with_substitutions(step)
        else:
            clean, edited = step.compute_states(step.inputs), None
        loss = step.compute_state_loss(clean, self._compute_teacher_probabilities(step))
        if edited is not None:
            loss = loss + self._strength * compute_consistency_loss(step, clean, edited)
        if self._edit_sampler:
            loss = loss + self._strength * _LENGTH_EDIT_WEIGHT * self._compute_length_edit_loss(step)
        return loss

    def _compute_length_edit_loss(self, step: Step) -> Tensor:
        """Insertions and deletions shift the positions, so only the states after whole histories are compared."""
        assert self._edit_sampler is not None
        rows = step.examples.histories
        # A random prefix varies the newest item from epoch to epoch.
        clean = rows.keep_oldest(rows.lengths - sample_integers((rows.lengths + 1) // 2))
        edited = self._edit_sampler.sample_edits(clean)
        return compute_consistency_loss(step, *(encode_histories(step.network, variant) for variant in (clean, edited)))

    def _encode_with_substitutions(self, step: Step) -> tuple[Tensor, Tensor]:
        """Return the states of the clean batch, and of a copy with EDITED_FRACTION of its items substituted."""
        positions = step.sample_item_positions(EDITED_FRACTION)
        shortlists = self._shortlists[step.gather_items(positions)]
        substitutes = shortlists.gather(1, torch.randint_like(shortlists[:, :1], SHORTLIST_SIZE))[:, 0]
        device = step.inputs.device
        # Both passes use the same dropout masks, so that their states differ only by the edits.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            clean = step.compute_states(step.inputs)
        edited = step.compute_states(step.inputs.index_copy(0, positions, embed_tokens(step.network, substitutes)))
        return clean, edited

    @torch.no_grad()
    def _compute_teacher_probabilities(self, step: Step) -> Tensor | None:
        if not self._has_teacher:
            return None
        teacher_step = Step(self._initial_model.network, step.examples, step.candidate_items)
        return teacher_step.compute_logits(teacher_step.compute_states(teacher_step.inputs)).softmax(1)


class LengthEditSampler:
    """Samples the insertions, appends and deletions that `threat` allows, on the host."""

    def __init__(self, network: Network, threat: Threat, shortlists: Tensor, budget: int) -> None:
        self._network, self._shortlists, self._budget = network, shortlists.cpu(), budget
        self._can_backdate = threat.can_backdate
        self._ops = torch.tensor([op for op in (INSERT, DELETE) if threat.allowed_ops[op]])
        self._attacker_mask = None if threat.attacker_mask is None else threat.attacker_mask.cpu()

    def sample_edits(self, histories: Histories) -> EditedHistories:
        """Return `histories` with up to `budget` edits each. Like real attacks, most edits are near the newest item."""
        shape, lengths = (len(histories), self._budget), histories.lengths[:, None]
        window_lengths = self._network.compute_layout(lengths).window_lengths.expand(shape)
        ops = self._ops[torch.randint(len(self._ops), shape)]
        is_deletion = ops == DELETE
        end_offsets = (torch.empty(shape).geometric_(0.5).long() - 1) * (is_deletion | self._can_backdate)
        positions = (lengths - end_offsets - is_deletion.long()).maximum(lengths - window_lengths)
        window_items = histories.gather_items(lengths - 1 - sample_integers(window_lengths.clamp(min=1)))
        items = self._shortlists[window_items, torch.randint(SHORTLIST_SIZE, shape)]

        is_illegal = window_lengths == 0
        # A position is deleted at most once, and one item must remain.
        is_same_deletion = (positions[:, :, None] == positions[:, None]) & is_deletion[:, None]
        is_illegal |= is_deletion & (is_same_deletion.tril(-1).any(2) | (is_deletion.cumsum(1) >= lengths))
        if self._attacker_mask is not None:
            is_illegal |= ~(is_deletion | self._attacker_mask[items])
        edits = torch.stack([ops.masked_fill(is_illegal, NO_EDIT), positions, items], 2)
        return EditedHistories(histories, torch.arange(len(histories)), sort_edits(edits))


def compute_consistency_loss(step: Step, clean: Tensor, edited: Tensor) -> Tensor:
    """Return half the variance, over the candidates, of the score change from `clean` to `edited`.

    A divergence between the two softmax distributions would penalize mainly the top items, which determine clean
    accuracy.
    """
    candidates = step.candidates.detach()
    centered, change = candidates - candidates.mean(0), edited - clean
    return ((change @ (centered.T @ centered)) * change).sum(1).mean() / (2 * len(centered))


def sample_shortlists(
    similarity: Similarity, progress: Progress = ignore_progress, attacker_mask: Tensor | None = None
) -> Tensor:
    """Return [items, SHORTLIST_SIZE] legal substitutes, by systematic sampling from a random offset.

    The row of an item without substitutes repeats the item itself.
    """
    item_count = similarity.item_count
    is_allowed = np.ones(item_count, bool) if attacker_mask is None else attacker_mask.cpu().numpy()
    if similarity.is_unconstrained:
        allowed_items = torch.from_numpy(np.flatnonzero(is_allowed))
        return allowed_items[torch.randint(len(allowed_items), (item_count, SHORTLIST_SIZE))].to(similarity.device)
    quantiles, chunks = (torch.rand(item_count, 1).numpy() + np.arange(SHORTLIST_SIZE) / SHORTLIST_SIZE) % 1, []
    for items in np.array_split(np.arange(item_count), -(-item_count // _ITEM_CHUNK_SIZE)):
        progress("listing substitutes", int(items[0]), item_count)
        lists = [
            allowed if len(allowed := substitutes.compress(is_allowed.take(substitutes))) else [item]
            for item, substitutes in zip(items, similarity.list_substitutes(items), strict=True)
        ]
        sizes = np.array([len(substitutes) for substitutes in lists])[:, None]
        chunks.append(np.concatenate(lists)[sizes.cumsum(0) - sizes + (quantiles[items] * sizes).astype(int)])
    return torch.as_tensor(np.concatenate(chunks), dtype=torch.long, device=similarity.device)


def find_shortlists(
    embeddings: Tensor, spec: NextItemSpec, progress: Progress = ignore_progress, attacker_mask: Tensor | None = None
) -> Tensor:
    """Approximate `sample_shortlists` with `find_neighbors`, which avoids all-pairs comparison."""
    neighbors, is_legal = find_neighbors(
        F.normalize(embeddings), SHORTLIST_SIZE, spec.min_similarity, spec.nearest, progress
    )
    if attacker_mask is not None:
        is_legal, order = (is_legal & attacker_mask[neighbors]).sort(dim=1, descending=True, stable=True)
        neighbors = neighbors.gather(1, order)
    legal_counts, items = is_legal.sum(1, True), torch.arange(len(neighbors), device=neighbors.device)
    cyclic_columns = torch.arange(SHORTLIST_SIZE, device=neighbors.device) % legal_counts.clamp(min=1)
    return neighbors.gather(1, cyclic_columns).where(legal_counts > 0, items[:, None])
