"""Audits of tiny models, and their comparison with the naive oracle."""

import torch

import seqaudit
from seqaudit.evaluation.batch import hash_user_id, sample_items
from seqaudit.evaluation.item_masks import build_item_mask
from tests.engine.tiny_models import make_log, make_random_sequences
from tests.oracle import HIDDEN_RANK, Oracle


def get_audit_examples(model, sequences, **fields):
    report = seqaudit.audit(model, make_log(sequences), **{"targets": 3, "examples": "all", "k": 3, **fields})
    assert len(report.examples) == 4 * len(sequences)
    return report.examples


def get_sampled_items(model, example, protocol, eligible_items=None):
    if protocol == "full":
        return None
    sequence = model.items.get_indices([*example.sequence, example.next_item])
    eligible_mask = build_item_mask(model, eligible_items, "eligible_items")
    sampled_items = sample_items(model.items, [sequence], torch.tensor([hash_user_id(example.user, 0)]), eligible_mask)
    return model.items.get_ids(item for item in sampled_items[0].tolist() if item >= 0)


def assert_exact(model, sequences, budget=1, protocol="full", k=3, **threat):
    oracle = Oracle(model, **threat)
    examples = get_audit_examples(model, sequences, method="exact", budget=budget, protocol=protocol, k=k, **threat)
    for example in examples:
        sampled = get_sampled_items(model, example, protocol, oracle.eligible_items)
        oracle.assert_legal_and_replays(example, sampled)
        item = example.target or example.next_item
        extreme_rank = oracle.find_extreme_rank(example.sequence, item, budget, example.target is not None, sampled)
        assert min(example.attacked_rank or HIDDEN_RANK, k + 1) == min(extreme_rank, k + 1)
        assert example.exact
    assert any(example.edits for example in examples)


def make_hit_sequences(model, lengths, eligible_items=None):
    """Each sequence ends in one of the model's top eligible items, so that there is a hit to demote."""
    histories = make_random_sequences(model, lengths)
    top_lists = (seqaudit.recommend(model, history, k=len(model.items)).items for history in histories)
    return [
        [*history, [item for item in top if eligible_items is None or item in eligible_items][i % 2]]
        for i, (history, top) in enumerate(zip(histories, top_lists, strict=True))
    ]
